"""How each family's config maps onto the decoder's mechanisms."""

from collections.abc import Callable
from dataclasses import replace

from batchgen.model.config import Config
from batchgen.model.rope import read_rope
from batchgen.model.spec import LayerSpec, Names, Spec

QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


def rotary(config: Config, activation: str = "hidden_act") -> Spec:
    """What Llama and its descendants have in common."""
    head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
    kinds = config.layer_types or ["full_attention"] * config.num_hidden_layers

    def layer(kind: str) -> LayerSpec:
        parameters = config.rope_parameters.get(kind, config.rope_parameters)
        rope = read_rope(parameters, head_dim, config.max_position_embeddings)
        return LayerSpec(head_dim**-0.5, rope, config.sliding_window if kind == "sliding_attention" else 0)

    layers = {kind: layer(kind) for kind in set(kinds)}
    config.settled("num_hidden_layers", "sliding_window", "use_sliding_window", "max_window_layers")
    return Spec(
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        inner=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        max_length=config.max_position_embeddings,
        layers=tuple(layers[kind] for kind in kinds),
        tied=config.tie_word_embeddings,
        eps=config.rms_norm_eps,
        activation=config.activation(activation),
    )


def with_attention_bias(spec: Spec, config: Config) -> Spec:
    return replace(spec, qkv_bias=config.attention_bias, out_bias=config.attention_bias)


def llama(config: Config) -> Spec:
    return replace(with_attention_bias(rotary(config), config), mlp_bias=config.mlp_bias)


def qwen2(config: Config) -> Spec:
    return replace(rotary(config), qkv_bias=True)


def qwen3(config: Config) -> Spec:
    return replace(with_attention_bias(rotary(config), config), names=Names(qk_norms=QK_NORMS))


def gpt2(config: Config) -> Spec:
    head_dim = config.n_embd // config.n_head
    scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
    by_depth = config.scale_attn_by_inverse_layer_idx
    return Spec(
        vocab=config.vocab_size,
        hidden=config.n_embd,
        inner=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=head_dim,
        max_length=config.n_positions,
        layers=tuple(
            LayerSpec(scale / (depth + 1 if by_depth else 1), None) for depth in range(config.n_layer)
        ),
        tied=config.tie_word_embeddings,
        eps=config.layer_norm_epsilon,
        norm="layer",
        activation=config.activation("activation_function"),
        gated=False,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        names=Names(
            embedding="wte",
            positions="wpe",
            final_norm="ln_f",
            layer="h.{}",
            qkv=("attn.c_attn",),
            attention_out="attn.c_proj",
            up=("mlp.c_fc",),
            down="mlp.c_proj",
            norms_in=("ln_1", "ln_2"),
            transposed=True,
            unused=r"h\.\d+\.attn\.(masked_)?bias",
        ),
    )


FAMILIES: dict[str, Callable[[Config], Spec]] = {
    "gpt2": gpt2,
    "llama": llama,
    "qwen2": qwen2,
    "qwen3": qwen3,
}
