"""Qwen 2, 2.5 and 3, dense and with experts. The text models of Qwen-VL are the same."""

from dataclasses import replace

from batchgen.model.config import ConfigReader
from batchgen.model.families.common import QK_NORMS, rotary, with_attention_bias, with_experts
from batchgen.model.spec import MoeSpec, Spec, TensorNames

SHARED_EXPERT = TensorNames(
    shared_up=("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
    shared_down="mlp.shared_expert.down_proj",
    shared_gate="mlp.shared_expert_gate",
)


def qwen2(config: ConfigReader) -> Spec:
    return replace(rotary(config, "listed"), qkv_bias=True)


def qwen3(config: ConfigReader) -> Spec:
    spec = with_attention_bias(rotary(config, "listed"), config)
    return replace(spec, names=TensorNames(qk_norms=QK_NORMS))


def qwen2_moe(config: ConfigReader) -> Spec:
    spec = replace(rotary(config, "listed"), qkv_bias=config.qkv_bias, names=SHARED_EXPERT)
    return with_qwen_experts(spec, config, config.norm_topk_prob, config.shared_expert_intermediate_size)


def qwen3_moe(config: ConfigReader) -> Spec:
    spec = replace(with_attention_bias(rotary(config, "all"), config), names=TensorNames(qk_norms=QK_NORMS))
    return with_qwen_experts(spec, config, config.norm_topk_prob)


def qwen3_vl_moe(config: ConfigReader) -> Spec:
    return with_qwen_experts(qwen3(config), config, renormalize=True)


def with_qwen_experts(spec: Spec, config: ConfigReader, renormalize: bool, shared: int = 0) -> Spec:
    mixture = MoeSpec(
        config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, renormalize
    )
    dense, every = config.mlp_only_layers or (), config.decoder_sparse_step or 1

    def has_experts(depth: int) -> bool:
        return mixture.experts > 0 and depth not in dense and (depth + 1) % every == 0

    return with_experts(spec, mixture, shared, has_experts)
