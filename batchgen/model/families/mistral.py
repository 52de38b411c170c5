"""Mistral, Ministral and Mixtral."""

from dataclasses import replace

from batchgen.model.config import ConfigReader
from batchgen.model.families.common import rotary, with_experts
from batchgen.model.spec import MoeSpec, Spec, TensorNames


def mistral(config: ConfigReader) -> Spec:
    return rotary(config, "listed" if config.layer_types else "all")


def ministral3(config: ConfigReader) -> Spec:
    """Its RoPE parameters also scale the queries by their position, which `read_rope` takes care of."""
    return rotary(config, "all")


def mixtral(config: ConfigReader) -> Spec:
    mixture = MoeSpec(
        config.num_local_experts, config.num_experts_per_tok, config.intermediate_size, renormalize=True
    )
    names = TensorNames(expert_up=("w1", "w3"), expert_down="w2", aliases=(("block_sparse_moe", "mlp"),))
    return replace(with_experts(rotary(config, "all"), mixture), names=names)
