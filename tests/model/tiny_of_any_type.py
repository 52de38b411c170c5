"""Makes a tiny random model of any causal type of transformers, by shrinking its default config."""

import torch
import transformers

import tiny

SIZES = {
    tiny.VOCAB: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
    64: "hidden_size n_embd d_model embedding_size word_embed_proj_dim emb_dim embed_dim hidden_dim",
    48: """intermediate_size ffn_dim n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff dim_ff
        intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size""",
    24: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank""",
    16: "head_dim kv_channels global_head_dim swa_head_dim qk_head_dim",
    12: "v_head_dim swa_v_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input laurel_rank",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads
        attention_heads swa_num_attention_heads num_hidden_layers n_layer n_layers num_layers decoder_layers
        encoder_layers num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num""",
    2: "num_key_value_heads swa_num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group first_k_dense_replace num_dense_layers",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
WINDOW = 20  # longer than the check at loading, so that only the trace can have found it
DECODER = {"is_decoder": True, "is_encoder_decoder": False}
PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
SPECIAL_TOKENS = {"pad_token_id": tiny.START, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}

# The settings that a type needs beyond those, since its default config is incomplete or its sizes are linked.
EXTRA = {
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": tiny.rope("default", mrope_section=[4, 2, 2])["rope_parameters"]
        }
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 500.0, "clip_qkv": 2.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 48, "moe_top_k": 2},
    },
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "ministral": {"head_dim": 16},
    "xmod": {"default_language": "en_XX"},
}


def shrink(config):
    """Return the settings of a tiny model that has each kind of layer that the config has."""
    stored = config.to_dict()
    depth = getattr(config, "num_hidden_layers", None) if "num_hidden_layers" not in config.sub_configs else 0
    settings = {}
    for name, value in stored.items():
        if name in config.sub_configs and value is not None:
            settings[name] = shrink(getattr(config, name)) | {"model_type": value.get("model_type", "")}
        elif isinstance(value, list) and len(value) == depth:
            kinds = [each for at, each in enumerate(value) if each not in value[:at]]
            settings[name] = [SMALL.get(name, kinds[at % len(kinds)]) for at in range(4)]
        elif name in SMALL and (value or (value is None and not name.endswith(("rank", "head_dim", "dim")))):
            settings[name] = SMALL[name]
        elif name in ("sliding_window", "sliding_window_size") and value:
            settings[name] = WINDOW
    settings |= {name: value for name, value in (DECODER | SPECIAL_TOKENS).items() if name in stored}
    if "kv_lora_rank" in settings:  # latent attention
        settings |= {"num_key_value_heads": 4}
        settings.pop("head_dim", None)
    return settings


def tiny_config(model_type, **changes):
    kind = transformers.CONFIG_MAPPING[model_type]
    settings = shrink(kind())
    text = settings.get("text_config", settings)
    text |= EXTRA.get(text.get("model_type", model_type), {}) | changes
    return kind(**settings)


def build(model_type, **changes):
    """Its weights are far from their initial values, so that whatever is left out shows."""
    config = tiny_config(model_type, **changes)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config, **PLAIN).num_parameters()
    if size > 30_000_000:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, **PLAIN)
    with torch.no_grad():
        for parameter in model.parameters():
            noise = torch.randn(parameter.shape)
            if parameter.dim() < 2:
                parameter.add_(0.3 * noise * (parameter.abs().max() or 1))
            else:
                parameter.copy_(noise / parameter.shape[-1] ** 0.5)
    return model.eval()


def load(folder):
    """Return the model as a user of transformers gets it, which is the reference."""
    return transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False, **PLAIN)
