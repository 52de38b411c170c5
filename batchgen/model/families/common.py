"""The parts of a config that most families spell alike."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from batchgen.core.errors import Refused
from batchgen.model.config import IF_HARMLESS, TRY_TRANSFORMERS, ConfigReader
from batchgen.model.rope import read_rope, yarn_length
from batchgen.model.spec import AttentionSpec, LayerSpec, Mixer, MoeSpec, Spec

QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
NORMS_OUT = ("post_attention_layernorm", "post_feedforward_layernorm")
# Which layers have the sliding window, if the config sets one. `listed` follows its `layer_types`.
Windows = Literal["none", "all", "listed"]


def rotary(
    config: ConfigReader, windows: Windows = "none", activation: str = "hidden_act", partial: bool = False
) -> Spec:
    """Return the spec of a model like Llama: rotary embeddings, RMS norms and a gated MLP.

    `activation` is the name of the setting that holds it. `partial` allows a `partial_rotary_factor`.
    """
    kinds = layer_types(config, windows)
    head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
    attentions = {
        kind: rotary_attention(config, kind, config.num_key_value_heads, head_dim, partial)
        for kind in set(kinds)
    }
    return from_attentions(config, [attentions[kind] for kind in kinds], activation)


def layer_types(config: ConfigReader, windows: Windows) -> list[str]:
    """Return `full_attention` or `sliding_attention` for each layer."""
    kinds = ["sliding_attention" if windows == "all" else "full_attention"] * config.num_hidden_layers
    if windows == "listed":
        kinds = config.layer_types or kinds
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise Refused(
            f"it has layers of the kind {min(unknown)}, which the decoder lacks; {TRY_TRANSFORMERS}"
        )
    config.mark_read("sliding_window", "use_sliding_window", "max_window_layers")
    return kinds


def rotary_attention(
    config: ConfigReader, kind: str, kv_heads: int, head_dim: int, partial: bool = False
) -> AttentionSpec:
    """Return the attention of the layers of one kind, which may have RoPE parameters of their own."""
    parameters = config.rope_parameters.get(kind, config.rope_parameters)
    if not partial and parameters.get("partial_rotary_factor", 1) != 1:
        raise Refused(
            f"its config sets partial_rotary_factor, which this family does not have; {IF_HARMLESS}"
        )
    rope = read_rope(parameters, head_dim, config.max_position_embeddings)
    window = (config.sliding_window or 0) if kind == "sliding_attention" else 0
    return AttentionSpec(config.num_attention_heads, kv_heads, head_dim, head_dim**-0.5, rope, window)


def from_attentions(
    config: ConfigReader, attentions: Sequence[Mixer], activation: str = "hidden_act"
) -> Spec:
    """Return the spec of a model with a layer for each of these, and with Llama's names for its settings."""
    return Spec(
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        max_length=max(config.max_position_embeddings, yarn_length(config.rope_parameters)),
        layers=tuple(LayerSpec(attention, config.intermediate_size) for attention in attentions),
        tied=config.tie_word_embeddings,
        eps=config.rms_norm_eps,
        activation=config.activation(activation),
    )


def with_attention_bias(spec: Spec, config: ConfigReader) -> Spec:
    return replace(spec, qkv_bias=config.attention_bias, out_bias=config.attention_bias)


def with_experts(
    spec: Spec, mixture: MoeSpec, shared: int = 0, where: Callable[[int], bool] = lambda depth: True
) -> Spec:
    """Replace the MLP by a mixture at the depths that `where` picks. `shared` is a shared expert's width."""
    layers = [
        replace(layer, mixture=mixture, intermediate=shared) if where(depth) else layer
        for depth, layer in enumerate(spec.layers)
    ]
    return replace(spec, layers=tuple(layers))
