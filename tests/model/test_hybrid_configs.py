"""The settings of published hybrid checkpoints, in the spellings that their config.json files have."""

import math

import pytest
import torch

from batchgen.device.precision import Precision
from batchgen.model.checkpoint import read_config, read_spec


def sizes(family, layers, hidden, heads, kv_heads, vocab, **more):
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "max_position_embeddings": 131_072,
    } | more


DELTA_NET = {"full_attention_interval": 4, "head_dim": 256, "linear_num_key_heads": 16, "mlp_only_layers": []}
QWEN3_5 = DELTA_NET | {
    "attn_output_gate": True,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10**7, "partial_rotary_factor": 0.25}
    | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
}
NEMOTRON = {
    "auto_map": {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"},
    "time_step_limit": [0.0, math.inf],
    "mamba_proj_bias": False,
    "partial_rotary_factor": 1.0,
    "rope_theta": 10_000,
    "sliding_window": None,
    "n_shared_experts": 1,
}

# name -> its config, the billions of parameters in its name, and the MiB of a state in bfloat16
PUBLISHED = {
    "Qwen3.5-27B": (
        {
            "model_type": "qwen3_5",
            "text_config": sizes("qwen3_5_text", 64, 5120, 24, 4, 248_320, intermediate_size=17408)
            | QWEN3_5
            | {"linear_num_value_heads": 48},
        },
        27,
        147,
    ),
    "Qwen3.5-122B-A10B": (
        {
            "model_type": "qwen3_5_moe",
            "text_config": sizes("qwen3_5_moe_text", 48, 3072, 32, 2, 248_320, linear_num_value_heads=64)
            | QWEN3_5
            | {"num_experts": 256, "moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024},
            "vision_config": {"model_type": "qwen3_5_moe", "deepstack_visual_indexes": []},
        },
        122,
        147,
    ),
    "Qwen3-Next-80B-A3B": (
        sizes("qwen3_next", 48, 2048, 16, 2, 151_936, intermediate_size=5120, use_sliding_window=False)
        | DELTA_NET
        | {"partial_rotary_factor": 0.25, "rope_scaling": None, "rope_theta": 10**7, "norm_topk_prob": True}
        | {"num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512},
        80,
        74,
    ),
    "LFM2-1.2B": (
        sizes("lfm2", 16, 2048, 32, 8, 65_536, full_attn_idxs=[2, 5, 8, 10, 12, 14], rope_theta=1e6)
        | {"block_ff_dim": 12288, "block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0}
        | {"block_use_swiglu": True, "use_pos_enc": True, "conv_dim": 2048, "tie_embedding": True},
        1.2,
        0,
    ),
    "granite-4.0-h-tiny": (
        sizes("granitemoehybrid", 40, 1536, 12, 4, 100_352, intermediate_size=512, tie_word_embeddings=True)
        | {"layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4}
        | {"mamba_n_heads": 48, "mamba_d_head": 64, "mamba_d_state": 128, "position_embedding_type": "nope"}
        | {"num_local_experts": 64, "num_experts_per_tok": 6, "shared_intermediate_size": 1024}
        | {"normalization_function": "rmsnorm", "rope_scaling": None, "rope_theta": 10_000},
        7,
        55,
    ),
    "Nemotron-Nano-9B-v2": (
        sizes("nemotron_h", 56, 4480, 40, 8, 131_072, intermediate_size=15680, head_dim=128)
        | NEMOTRON
        | {"hybrid_override_pattern": "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-"}
        | {"mamba_num_heads": 128, "mamba_head_dim": 80, "mamba_num_groups": 8, "mamba_state_dim": 128},
        9,
        137,
    ),
    "Nemotron-3-Nano-30B-A3B": (
        sizes("nemotron_h", 52, 2688, 32, 2, 131_072, intermediate_size=1856, head_dim=128)
        | NEMOTRON
        | {"hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"}
        | {"mamba_num_heads": 64, "mamba_head_dim": 64, "n_routed_experts": 128, "num_experts_per_tok": 6}
        | {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712}
        | {"routed_scaling_factor": 2.5, "mamba_ssm_cache_dtype": "float32"},
        30,
        47,
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_is_read_at_its_known_size(name):
    config, billions, state_mib = PUBLISHED[name]
    spec = read_spec(read_config(config))
    assert spec.parameters / 1e9 == pytest.approx(billions, rel=0.06)
    assert round(Precision(torch.bfloat16).state_bytes(spec) / 2**20) == state_mib
