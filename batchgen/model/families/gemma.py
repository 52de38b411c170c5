"""Gemma, whose layers have a norm both before and after each sublayer."""

from dataclasses import replace

from batchgen.core.errors import Refused
from batchgen.model.config import DAMAGED, ConfigReader
from batchgen.model.families.common import (
    NORMS_OUT,
    QK_NORMS,
    from_attentions,
    layer_types,
    rotary,
    rotary_attention,
    with_attention_bias,
)
from batchgen.model.spec import AttentionSpec, MoeSpec, Spec, TensorNames

NAMES = TensorNames(norms_in=("input_layernorm", "pre_feedforward_layernorm"), norms_out=NORMS_OUT)


def gemma2(config: ConfigReader) -> Spec:
    spec = with_attention_bias(rotary(config, "listed", "hidden_activation"), config)
    return replace(
        spec.with_attention(lambda *_: {"scale": config.query_pre_attn_scalar**-0.5}),
        norm="rms_plus_one",
        embedding_scale=spec.hidden**0.5,
        attention_softcap=config.attn_logit_softcapping or 0.0,
        logit_softcap=config.final_logit_softcapping or 0.0,
        overflows_float16=True,
        names=NAMES,
    )


def gemma3(config: ConfigReader) -> Spec:
    """Its config has `attn_logit_softcapping`, but transformers does not apply it."""
    return replace(gemma2(config), attention_softcap=0.0, names=replace(NAMES, qk_norms=QK_NORMS))


def gemma4(config: ConfigReader) -> Spec:
    config.mark_read("use_bidirectional_attention")  # It is for images, or else it sets `is_causal`.
    attentions = _gemma4_attentions(config)
    spec = with_attention_bias(from_attentions(config, attentions, "hidden_activation"), config)
    if config.vocab_size_per_layer_input != spec.vocab and config.hidden_size_per_layer_input:
        raise Refused(f"its per-layer embeddings do not have the same vocabulary as the model; {DAMAGED}")

    experts = config.num_experts, config.top_k_experts, config.moe_intermediate_size
    mixture = MoeSpec(*experts, renormalize=True, parallel=True) if config.enable_moe_block else None
    wide = spec.layers[0].intermediate * (2 if config.use_double_wide_mlp else 1)
    names = replace(
        NAMES, qk_norms=QK_NORMS, router="router.proj", experts="experts", layer_scale="layer_scalar"
    )
    layers = [replace(layer, mixture=mixture) for layer in spec.layers]
    for depth, attention in enumerate(attentions):
        if attention.kv_source is not None:
            layers[depth] = replace(layers[depth], intermediate=wide)
            names = names.ignoring(rf"layers\.{depth}\.self_attn\.[kv]_(proj|norm)\..*")
    return replace(
        spec,
        layers=tuple(layers),
        value_norm=True,
        embedding_scale=spec.hidden**0.5,
        per_layer_width=config.hidden_size_per_layer_input or 0,
        logit_softcap=config.final_logit_softcapping or 0.0,
        overflows_float16=True,
        names=names,
    )


def _gemma4_attentions(config: ConfigReader) -> list[AttentionSpec]:
    """The full-attention layers have larger heads. The last layers may read the keys of earlier ones."""
    kinds, attentions = layer_types(config, "listed"), list[AttentionSpec]()
    with_own_keys = kinds[: max(len(kinds) - config.num_kv_shared_layers, 0)]
    for depth, kind in enumerate(kinds):
        if kind not in with_own_keys:
            raise Refused(f"its {kind} layers have no keys of their own, as in a draft model; run its target")
        if depth >= len(with_own_keys):
            source = max(at for at, other in enumerate(with_own_keys) if other == kind)
            attentions.append(replace(attentions[source], kv_source=source))
            continue
        shape = config.of_layer(depth, "num_key_value_heads"), config.of_layer(depth, "head_dim")
        keys_as_values = config.attention_k_eq_v and kind == "full_attention"
        attention = rotary_attention(config, kind, *shape, partial=True)
        attentions.append(replace(attention, scale=1.0, keys_as_values=keys_as_values))
    return attentions
