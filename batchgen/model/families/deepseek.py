"""The families with DeepSeek's kind of experts: grouped routing, a shared expert, and dense first layers."""

from dataclasses import replace

from batchgen.core.errors import Refused
from batchgen.model.config import ConfigReader
from batchgen.model.families.common import QK_NORMS, rotary, with_experts
from batchgen.model.spec import MoeSpec, Spec, TensorNames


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
    shared, dense = config.moe_intermediate_size * config.n_shared_experts, config.first_k_dense_replace
    mixture = grouped_mixture(config)
    return with_experts(replace(spec, names=names), mixture, shared, lambda depth: depth >= dense)


def grouped_mixture(config: ConfigReader) -> MoeSpec:
    """Return a mixture that scores its experts with a sigmoid, and chooses them within the best groups."""
    experts, top_k = config.n_routed_experts, config.num_experts_per_tok
    groups, top_groups = config.n_group or 1, config.topk_group or 1
    size, spare = divmod(experts, groups)
    if spare or size < 2 or top_groups > groups or top_k > top_groups * size:
        raise Refused(f"it cannot choose {top_k} of {experts} experts within {top_groups} of {groups} groups")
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
