"""DeepSeek-V3 and GLM, whose experts have grouped routing, a shared expert, and dense layers before them."""

import math
from dataclasses import replace

from batchgen.core.errors import Refused
from batchgen.model.config import DAMAGED, IF_HARMLESS, ConfigReader
from batchgen.model.families.common import (
    QK_NORMS,
    from_attentions,
    rotary,
    rotary_attention,
    with_attention_bias,
    with_experts,
)
from batchgen.model.spec import LatentAttentionSpec, MoeSpec, Spec, TensorNames


def deepseek_v3(config: ConfigReader) -> Spec:
    if config.num_key_value_heads != config.num_attention_heads:
        raise Refused(f"in latent attention, num_key_value_heads must equal num_attention_heads; {DAMAGED}")
    spec = from_attentions(config, [_latent_attention(config)] * config.num_hidden_layers)
    return with_deepseek_experts(with_attention_bias(spec, config), config)


def _latent_attention(config: ConfigReader) -> LatentAttentionSpec:
    config.mark_read("head_dim", "qk_head_dim")
    rank, plain_dim, rotary_dim = config.kv_lora_rank, config.qk_nope_head_dim, config.qk_rope_head_dim
    rope, parameters = rotary_attention(config, "full_attention", 1, rotary_dim).rope, config.rope_parameters
    assert rope is not None
    if rope.query_scale_length:
        raise Refused(f"its config sets llama_4_scaling_beta, which this family does not have; {IF_HARMLESS}")
    # YaRN's gain for the rotated dimensions is in the angles. This one applies to the whole score.
    factor = 1 if parameters["rope_type"] == "default" else max(parameters.get("factor") or 1, 1)
    gain = 1 + 0.1 * (parameters.get("mscale_all_dim") or 0) * math.log(factor)
    return LatentAttentionSpec(
        heads=config.num_attention_heads,
        kv_heads=1,
        head_dim=rank + rotary_dim,
        scale=(plain_dim + rotary_dim) ** -0.5 * gain**2,
        rope=replace(rope, pairs="interleaved") if config.rope_interleave else rope,
        rank=rank,
        query_rank=config.q_lora_rank or 0,
        plain_dim=plain_dim,
        value_dim=config.v_head_dim,
    )


def glm4_moe(config: ConfigReader) -> Spec:
    names = TensorNames(qk_norms=QK_NORMS if config.use_qk_norm else None)
    spec = replace(rotary(config, partial=True), qkv_bias=config.attention_bias, names=names)
    return with_deepseek_experts(spec, config)


def with_deepseek_experts(spec: Spec, config: ConfigReader) -> Spec:
    # The layers past the last predict further tokens, for a kind of speculation that is not used here.
    config.mark_read("num_mtp_layers", "num_nextn_predict_layers")
    depths = range(len(spec.layers), len(spec.layers) + (config.num_nextn_predict_layers or 0))
    names = replace(spec.names, router_bias="mlp.gate.e_score_correction_bias")
    for depth in depths:
        names = names.ignoring(rf"layers\.{depth}\..*")
    config.require_if_stated(scoring_func=["sigmoid"], topk_method=["noaux_tc"], moe_layer_freq=[1])
    kinds = config.mlp_layer_types or ["dense"] * config.first_k_dense_replace + ["sparse"] * len(spec.layers)
    mixture, shared = grouped_mixture(config), config.moe_intermediate_size * config.n_shared_experts
    return with_experts(replace(spec, names=names), mixture, shared, lambda depth: kinds[depth] == "sparse")


def grouped_mixture(config: ConfigReader) -> MoeSpec:
    """Return a mixture that scores its experts with a sigmoid, and chooses them within the best groups."""
    experts, top_k = config.n_routed_experts, config.num_experts_per_tok
    groups, top_groups = config.n_group or 1, config.topk_group or 1
    size, spare = divmod(experts, groups)
    if spare or size < 2 or top_groups > groups or top_k > top_groups * size:
        raise Refused(
            f"it cannot choose {top_k} of {experts} experts within {top_groups} of {groups} groups; {DAMAGED}"
        )
    return MoeSpec(
        experts,
        top_k,
        config.moe_intermediate_size,
        renormalize=bool(config.norm_topk_prob),
        scoring="sigmoid",
        groups=groups,
        top_groups=top_groups,
        scale=config.routed_scaling_factor,
    )
