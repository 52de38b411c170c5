"""Tiny random vision-language models with their processors, pictures for them, and transformers' answers."""

import copy
import io

import numpy as np
import torch
import transformers
from PIL import Image

import tiny

TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<boi>", "<eoi>", "<video>", "<audio>"]
IMAGE, BOI, EOI, VIDEO, AUDIO = (
    tiny.VOCAB - 10 + TOKENS.index(f"<{each}>") for each in ("image", "boi", "eoi", "video", "audio")
)
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIGLIP = tiny.VISION | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
IDEFICS = {
    "text_config": tiny.ROTARY | {"model_type": "llama"},
    "vision_config": SIGLIP,
    "scale_factor": 2,
    "pad_token_id": 0,
}
TILES = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
QWEN = {"video_token_id": VIDEO, "vision_start_token_id": BOI, "vision_end_token_id": EOI}
QWEN_TOWER = tiny.QWEN_VISION | {"patch_size": 2, "depth": 2}
QWEN3_TOWER = tiny.QWEN3_VISION | {"depth": 3, "deepstack_visual_indexes": [0, 1]}
QWEN_PIXELS = {"patch_size": 2, "size": {"shortest_edge": 16, "longest_edge": 400}}
QWEN_MARKER = "<boi><image><eoi>"


def settings_of(variant):
    settings = tiny.VARIANTS[variant][1]
    return settings.get("text_config", settings)


def gemma4(text_variant, **text):
    tower = tiny.VISION | {"num_key_value_heads": 1, "head_dim": 8, "patch_size": 2, "pooling_kernel_size": 2}
    return (
        "gemma4",
        {
            "text_config": settings_of(text_variant) | text,
            "vision_config": tower | {"position_embedding_size": 200},
        }
        | {"boi_token_id": BOI, "eoi_token_id": EOI, "video_token_id": VIDEO, "audio_token_id": AUDIO},
        ("Gemma4", "Gemma4", {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70}, {}),
        "<image>",
    )


# name -> the family, its config, (the names of its processors, and the settings of each), and the marker
VARIANTS = {
    "idefics3": ("idefics3", IDEFICS, ("Idefics3", "Idefics3", TILES, {"image_seq_len": 4}), "<image>"),
    "smolvlm": ("smolvlm", IDEFICS, ("SmolVLM", "Idefics3", TILES, {"image_seq_len": 4}), "<image>"),
    "qwen2.5-vl": (
        "qwen2_5_vl",
        QWEN
        | {"text_config": settings_of("qwen2.5-vl")}
        | {"vision_config": QWEN_TOWER | {"window_size": 8, "fullatt_block_indexes": [1]}},
        ("Qwen2VL", "Qwen2_5_VL", QWEN_PIXELS, {}),
        QWEN_MARKER,
    ),
    "qwen3-vl": (
        "qwen3_vl",
        QWEN | {"text_config": tiny.QWEN3_VL | {"num_hidden_layers": 3}, "vision_config": QWEN3_TOWER},
        ("Qwen2VL", "Qwen3VL", QWEN_PIXELS, {}),
        QWEN_MARKER,
    ),
    "qwen3.5": (
        "qwen3_5",
        QWEN
        | {
            "text_config": settings_of("qwen3.5"),
            "vision_config": QWEN_TOWER | {"num_position_embeddings": 4},
        },
        ("Qwen2VL", "Qwen3VL", QWEN_PIXELS, {}),
        QWEN_MARKER,
    ),
    "gemma3": (
        "gemma3",
        {"text_config": tiny.GEMMA_3, "vision_config": SIGLIP | {"vision_use_head": False}}
        | {"mm_tokens_per_image": 16, "boi_token_index": BOI, "eoi_token_index": EOI},
        ("Gemma3", "Gemma3", {"size": {"height": 16, "width": 16}}, {"image_seq_length": 16}),
        "<boi>",
    ),
    "gemma4-causal": gemma4("gemma4-moe"),
    "gemma4": gemma4("gemma4-e", use_bidirectional_attention="vision"),
}


class Tiny:
    """A saved model, with transformers' own model and processor for it."""

    def __init__(self, variant, folder):
        family, settings, (pixels_name, name, pixel_settings, own_settings), marker = VARIANTS[variant]
        self.model = tiny.build((family, copy.deepcopy(settings) | {"image_token_id": IMAGE}))
        # A trained model never writes these tokens, and transformers would take them for placeholders.
        self.model.lm_head.weight.data[[IMAGE, VIDEO, AUDIO]] = 0
        self.folder = tiny.save(self.model, folder)
        tokenizer = tiny.tokenizer()
        tokenizer.add_special_tokens({"additional_special_tokens": TOKENS})
        named = {f"{each}_token": f"<{each}>" for each in ("image", "boi", "eoi", "video", "audio")}
        self.tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer.backend_tokenizer,
            bos_token="<|begin|>",
            eos_token="<|end|>",
            pad_token="<|begin|>",
            chat_template=TEMPLATE.replace("MARKER", marker),
            extra_special_tokens=named | {"boa_token": "<boi>", "eoa_token": "<eoi>"},
        )
        self.tokenizer.save_pretrained(folder)
        pixels = getattr(transformers, f"{pixels_name}ImageProcessorPil")(**pixel_settings)
        pixels.save_pretrained(folder)
        self.processor = without_video(
            getattr(transformers, f"{name}Processor"), pixels, self.tokenizer, own_settings
        )

    def inputs(self, chat, **options):
        return inputs(self.processor, self.tokenizer, chat, **options)


def without_video(kind, image_processor, tokenizer, settings):
    """transformers' processor, without its parts for video and sound, which need more libraries."""
    lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    absent = dict.fromkeys(set(kind.get_attributes()) - {"image_processor", "tokenizer"})
    return lenient(image_processor=image_processor, tokenizer=tokenizer, **absent, **settings)


def inputs(processor, renderer, chat, **options):
    """The model's arguments for a chat whose image parts hold PIL images."""
    parts = [part for each in chat if isinstance(each["content"], list) for part in each["content"]]
    images = [transformers.image_utils.load_image(part["image"]) for part in parts if "image" in part]
    text = renderer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    nested = {"images": [images]} if images else {}
    return processor(text=[text], **nested, return_tensors="pt", add_special_tokens=False, **options)


def generate(model, given, eos, max_tokens, **options):
    """Each returned sequence's tokens, and its score: a beam's own, or else the sum of log-probabilities."""
    with torch.no_grad():
        output = model.generate(
            **given,
            max_new_tokens=max_tokens,
            do_sample=False,
            eos_token_id=eos,
            pad_token_id=0,
            return_dict_in_generate=True,
            output_scores=True,
            **options,
        )
    tokens = output.sequences[:, given["input_ids"].shape[1] :]
    if "num_beams" in options:
        lengths = (output.beam_indices >= 0).sum(1).tolist()
        rows = [row[:length] for row, length in zip(tokens.tolist(), lengths, strict=True)]
        return rows, output.sequences_scores.tolist()
    logprobs = torch.cat(output.scores).log_softmax(1).gather(1, tokens.T)
    return tokens.tolist(), [logprobs.sum().item()]


def picture(seed, width=24, height=18):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def chat(*parts):
    """A user's message of texts and images."""
    content = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "image": each}
        for each in parts
    ]
    return [{"role": "user", "content": content}]
