"""Llama, and the dense families that differ from it in a few details."""

from dataclasses import replace

from batchgen.model.config import ConfigReader
from batchgen.model.families.common import NORMS_OUT, QK_NORMS, Windows, rotary, with_attention_bias
from batchgen.model.spec import Spec, TensorNames


def llama(config: ConfigReader, windows: Windows = "none") -> Spec:
    return replace(with_attention_bias(rotary(config, windows), config), mlp_bias=config.mlp_bias)


def smollm3(config: ConfigReader) -> Spec:
    config.mark_read("no_rope_layer_interval")
    uses_rope = config.no_rope_layers  # Despite its name, a 1 means that the layer has RoPE.
    return llama(config, "listed").with_attention(lambda depth, _: {} if uses_rope[depth] else {"rope": None})


def granite(config: ConfigReader) -> Spec:
    return with_granite_multipliers(llama(config), config)


def with_granite_multipliers(spec: Spec, config: ConfigReader) -> Spec:
    return replace(
        spec.with_attention(lambda *_: {"scale": config.attention_multiplier}),
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def olmo2(config: ConfigReader, windows: Windows = "none") -> Spec:
    names = TensorNames(qk_norms=QK_NORMS, norms_in=None, norms_out=NORMS_OUT)
    spec = with_attention_bias(rotary(config, windows), config)
    return replace(spec, qk_norm_width="projection", names=names)


def olmo3(config: ConfigReader) -> Spec:
    return olmo2(config, "listed")


def phi3(config: ConfigReader) -> Spec:
    config.mark_read("original_max_position_embeddings")
    names = TensorNames(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",))
    return replace(rotary(config, "all", partial=True), names=names)
