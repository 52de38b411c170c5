"""Tiny random models of each family, made and saved by transformers."""

import copy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

VOCAB = 331
BOS, EOS, START = 0, 1, 2
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
TEXT = (
    "hello world, the user asks and the assistant answers: one two three four five six seven eight nine ten"
)
LEARNED_BUFFERS = ("e_score_correction_bias", "layer_scalar")

COMMON = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
ROTARY = COMMON | {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


GEMMA = ROTARY | {"head_dim": 16, "query_pre_attn_scalar": 9, "sliding_window": 20}
GEMMA_3 = GEMMA | {
    "layer_types": ["sliding_attention", "full_attention"],
    "attn_logit_softcapping": 2.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
    },
}
OPT = COMMON | {
    "hidden_size": 48,
    "ffn_dim": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 512,
}
MINISTRAL_3 = (
    ROTARY
    | {"head_dim": 16}
    | rope(
        "yarn", factor=16.0, original_max_position_embeddings=32, mscale=1.0, mscale_all_dim=1.0,
        llama_4_scaling_beta=0.3,
    )
)  # fmt: skip
QWEN_EXPERTS = {
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "mlp_only_layers": [1],
}
DEEPSEEK_EXPERTS = {
    "n_routed_experts": 9,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "moe_intermediate_size": 20,
    "routed_scaling_factor": 1.7,
    "first_k_dense_replace": 1,
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_VISION = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 48}
QWEN3_VISION = QWEN_VISION | {"deepstack_visual_indexes": [0], "num_position_embeddings": 4, "patch_size": 2}
QWEN3_VL = ROTARY | {"head_dim": 16} | rope("default", mrope_section=[4, 2, 2], mrope_interleaved=True)

DELTA_NET = (
    ROTARY
    | rope("default", partial_rotary_factor=0.25, mrope_section=[1, 1, 1])
    | {
        "head_dim": 24,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 12,
        "linear_value_head_dim": 20,
    }
)
DELTA_NET_EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}
GRANITE_HYBRID = ROTARY | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "mamba_n_heads": 4,
    "mamba_d_state": 20,
    "mamba_chunk_size": 32,
    "shared_intermediate_size": 56,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
}
NEMOTRON_H = COMMON | {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "mamba_num_heads": 6,
    "mamba_head_dim": 10,
    "n_groups": 2,
    "ssm_state_size": 12,
    "chunk_size": 32,
}
GEMMA_4 = ROTARY | {
    "pad_token_id": BOS,
    "head_dim": 8,
    "global_head_dim": 24,
    "sliding_window": 20,
    "layer_types": ["sliding_attention", "full_attention"],
    "final_logit_softcapping": 4.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.25},
    },
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
LATENT = (
    ROTARY
    | DEEPSEEK_EXPERTS
    | {
        "num_key_value_heads": 6,
        "kv_lora_rank": 20,
        "qk_rope_head_dim": 6,
        "qk_nope_head_dim": 10,
        "v_head_dim": 12,
    }
)

# name -> the family, and its config
VARIANTS = {
    "llama": ("llama", ROTARY),
    "llama-3": (
        "llama",
        ROTARY
        | {"head_dim": 16, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}
        | rope(
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=64,
        ),
    ),
    "qwen2": (
        "qwen2",
        ROTARY
        | {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}
        | rope("linear", factor=4.0),
    ),
    "qwen3": (
        "qwen3",
        ROTARY | {"head_dim": 24} | rope("yarn", factor=4.0, original_max_position_embeddings=128),
    ),
    "mistral": ("mistral", ROTARY | {"sliding_window": 20}),
    "smollm3": (
        "smollm3",
        ROTARY | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 20},
    ),
    "olmo2": ("olmo2", ROTARY),
    "phi3": (
        "phi3",
        ROTARY
        | {
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "sliding_window": 50,
            "original_max_position_embeddings": 76,
        }
        | rope(
            "longrope",
            partial_rotary_factor=0.5,
            short_factor=[1.0, 1.2, 1.4, 1.6],
            long_factor=[1.5, 3.0, 5.0, 7.0],
        ),
    ),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}),
    "gemma3": ("gemma3_text", GEMMA_3),
    "gemma3-multimodal": (
        "gemma3",
        {
            "text_config": GEMMA_3,
            "vision_config": {
                "hidden_size": 8,
                "intermediate_size": 8,
                "num_hidden_layers": 1,
                "num_attention_heads": 1,
                "image_size": 16,
                "patch_size": 8,
            },
            "mm_tokens_per_image": 4,
        },
    ),
    "mixtral": ("mixtral", ROTARY | {"num_local_experts": 4, "sliding_window": 20}),
    "qwen3-moe": (
        "qwen3_moe",
        ROTARY | QWEN_EXPERTS,
    ),
    "qwen2-moe": ("qwen2_moe", ROTARY | QWEN_EXPERTS | {"shared_expert_intermediate_size": 36}),
    "glm4-moe": (
        "glm4_moe",
        ROTARY | DEEPSEEK_EXPERTS | {"head_dim": 24, "use_qk_norm": True, "attention_bias": True},
    ),
    "granite": (
        "granite",
        ROTARY
        | {"embedding_multiplier": 3.0, "residual_multiplier": 0.22, "attention_multiplier": 0.2}
        | {"logits_scaling": 0.7, "rms_norm_eps": 0.1, "tie_word_embeddings": True},
    ),
    "olmo3": (
        "olmo3",
        ROTARY
        | {"sliding_window": 20}
        | {name: GEMMA_3[name] for name in ("layer_types", "rope_parameters")},
    ),
    "mistral3": (
        "mistral3",
        {
            "text_config": MINISTRAL_3 | {"model_type": "ministral3"},
            "vision_config": VISION | {"model_type": "pixtral", "image_size": 16, "patch_size": 8},
            "image_token_index": VOCAB,
        },
    ),
    "qwen2.5-vl": (
        "qwen2_5_vl",
        {"text_config": ROTARY | rope("default", mrope_section=[2, 1, 1]), "vision_config": QWEN_VISION},
    ),
    "qwen3-vl": (
        "qwen3_vl",
        {"text_config": QWEN3_VL, "vision_config": QWEN3_VISION, "tie_word_embeddings": True},
    ),
    "qwen3-vl-moe": ("qwen3_vl_moe", {"text_config": QWEN3_VL | QWEN_EXPERTS, "vision_config": QWEN3_VISION}),
    "qwen3.5": (
        "qwen3_5",
        {"text_config": DELTA_NET | {"attention_bias": True}, "vision_config": QWEN3_VISION},
    ),
    "qwen3.5-moe": ("qwen3_5_moe_text", DELTA_NET | DELTA_NET_EXPERTS | {"linear_conv_kernel_dim": 2}),
    "qwen3-next": (
        "qwen3_next",
        DELTA_NET | DELTA_NET_EXPERTS | rope("default") | {"mlp_only_layers": [1], "norm_topk_prob": False},
    ),
    "lfm2": (
        "lfm2",
        ROTARY | {"num_hidden_layers": 3, "full_attn_idxs": [1], "conv_bias": True, "block_multiple_of": 8},
    ),
    "granite-hybrid": (
        "granitemoehybrid",
        GRANITE_HYBRID | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_proj_bias": True},
    ),
    "granite-hybrid-moe": ("granitemoehybrid", GRANITE_HYBRID | {"num_local_experts": 5}),
    "nemotron-h": ("nemotron_h", NEMOTRON_H | {"hybrid_override_pattern": "M--M*-", "mlp_bias": True}),
    "nemotron-h-moe": (
        "nemotron_h",
        NEMOTRON_H
        | {"hybrid_override_pattern": "ME*EM", "n_routed_experts": 6, "routed_scaling_factor": 2.5}
        | {"moe_intermediate_size": 24, "moe_shared_expert_intermediate_size": 40, "moe_latent_size": 32},
    ),
    "gemma4-e": (
        "gemma4",
        {
            "text_config": GEMMA_4
            | {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
            | {
                "layer_types": [
                    f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding", "full")
                ]
            }
            | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": VOCAB},
            "vision_config": VISION | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4},
        },
    ),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA_4
        | KEYS_AS_VALUES
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 20}
        | {"hidden_size_per_layer_input": 0},
    ),
    "gemma4-unified": (
        "gemma4_unified",
        {"text_config": GEMMA_4 | KEYS_AS_VALUES | {"attention_bias": True}},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        LATENT
        | {"q_lora_rank": 28, "attention_bias": True}
        | rope("yarn", factor=4.0, original_max_position_embeddings=128, mscale=0.7, mscale_all_dim=1.2),
    ),
    "glm4-moe-lite": ("glm4_moe_lite", LATENT | {"q_lora_rank": None, "rope_interleave": False}),
    "gpt-oss": (
        "gpt_oss",
        ROTARY
        | {"hidden_size": 64, "intermediate_size": 96, "head_dim": 24, "sliding_window": 21}
        | {"num_local_experts": 5, "num_experts_per_tok": 3, "swiglu_limit": 1.5, "swiglu_alpha": 1.3}
        | rope("yarn", factor=4.0, original_max_position_embeddings=128, truncate=False),
    ),
    "opt": ("opt", OPT),
    "opt-350m": ("opt", OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 32}),
    "gpt2": (
        "gpt2",
        COMMON
        | {
            "n_embd": 48,
            "n_head": 3,
            "n_layer": 2,
            "n_positions": 512,
            "scale_attn_by_inverse_layer_idx": True,
        },
    ),
}


def build(variant, seed=0, **changes):
    """Its weights are far from their initial values, so that a norm or a bias that is left out shows."""
    family, settings = VARIANTS[variant] if isinstance(variant, str) else variant
    settings = copy.deepcopy(settings)
    settings.get("text_config", settings).update(changes)
    config = transformers.AutoConfig.for_model(family, **settings)
    kind = "AutoModelForImageTextToText" if "text_config" in settings else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        learned = [each for name, each in model.named_buffers() if name.endswith(LEARNED_BUFFERS)]
        for parameter in [*model.parameters(), *learned]:
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.dim() == 1:
                parameter.add_(0.3 * noise)
            else:
                parameter.copy_(noise * 1.5 / parameter.shape[-1] ** 0.5)
        # As initialized, recurrent layers forget within a token or two, so a lost state would not show.
        for name, parameter in model.named_parameters():
            if name.endswith(".A_log"):
                parameter.copy_(torch.linspace(-5, 0, len(parameter)))
            if name.endswith(".sinks"):  # and sinks are too small to show beside many keys
                parameter.copy_(torch.linspace(-1, 6, len(parameter)))
    return model.eval()


def tokenizer():
    """Byte-level, so that any text has tokens, with a few merges."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB - 10,  # real models have spare rows too
        special_tokens=["<|begin|>", "<|end|>", "<|start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([TEXT], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|begin|>", eos_token="<|end|>", chat_template=CHAT_TEMPLATE
    )


def save(model, folder, **options):
    """Save a model, or the variant of that name, with the tokenizer."""
    transformers.utils.logging.disable_progress_bar()
    (build(model) if isinstance(model, str) else model).save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return folder
