"""How each family's config maps onto the decoder's mechanisms."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from batchgen.core.errors import Refused
from batchgen.model.config import ConfigReader
from batchgen.model.rope import read_rope, yarn_length
from batchgen.model.spec import LayerSpec, MoeSpec, Spec, TensorNames

QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
NORMS_OUT = ("post_attention_layernorm", "post_feedforward_layernorm")
Windows = Literal["none", "all", "listed"]  # which layers have the sliding window, if the config sets one


def rotary(
    config: ConfigReader, windows: Windows = "none", activation: str = "hidden_act", partial: bool = False
) -> Spec:
    """What Llama and its descendants have in common."""
    head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
    kinds = ["sliding_attention" if windows == "all" else "full_attention"] * config.num_hidden_layers
    if windows == "listed":
        kinds = config.layer_types
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise Refused(f"it has layers of the kind {min(unknown)}, which is not supported")

    def layer(kind: str) -> LayerSpec:
        parameters = config.rope_parameters.get(kind, config.rope_parameters)
        if not partial and parameters.get("partial_rotary_factor", 1) != 1:
            raise Refused("its config sets partial_rotary_factor, which this family does not have")
        rope = read_rope(parameters, head_dim, config.max_position_embeddings)
        return LayerSpec(
            head_dim**-0.5, rope, (config.sliding_window or 0) if kind == "sliding_attention" else 0
        )

    layers = {kind: layer(kind) for kind in set(kinds)}
    config.mark_read("sliding_window", "use_sliding_window", "max_window_layers")
    return Spec(
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        max_length=max(config.max_position_embeddings, yarn_length(config.rope_parameters)),
        layers=tuple(layers[kind] for kind in kinds),
        tied=config.tie_word_embeddings,
        eps=config.rms_norm_eps,
        activation=config.activation(activation),
    )


def with_attention_bias(spec: Spec, config: ConfigReader) -> Spec:
    return replace(spec, qkv_bias=config.attention_bias, out_bias=config.attention_bias)


def llama(config: ConfigReader) -> Spec:
    return replace(with_attention_bias(rotary(config), config), mlp_bias=config.mlp_bias)


def qwen2(config: ConfigReader) -> Spec:
    return replace(rotary(config, "listed"), qkv_bias=True)


def qwen3(config: ConfigReader) -> Spec:
    return replace(
        with_attention_bias(rotary(config, "listed"), config), names=TensorNames(qk_norms=QK_NORMS)
    )


def mistral(config: ConfigReader) -> Spec:
    return rotary(config, "listed" if config.layer_types else "all")


def smollm3(config: ConfigReader) -> Spec:
    spec = replace(with_attention_bias(rotary(config, "listed"), config), mlp_bias=config.mlp_bias)
    config.mark_read("no_rope_layer_interval")
    uses_rope = config.no_rope_layers  # despite its name
    layers = [
        layer if uses_rope[depth] else replace(layer, rope=None) for depth, layer in enumerate(spec.layers)
    ]
    return replace(spec, layers=tuple(layers))


def olmo2(config: ConfigReader) -> Spec:
    names = TensorNames(qk_norms=QK_NORMS, norms_in=None, norms_out=NORMS_OUT)
    return replace(with_attention_bias(rotary(config), config), qk_norm_width="projection", names=names)


def phi3(config: ConfigReader) -> Spec:
    config.mark_read("original_max_position_embeddings")
    names = TensorNames(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",))
    return replace(rotary(config, "all", partial=True), names=names)


def gemma2(config: ConfigReader) -> Spec:
    spec = with_attention_bias(rotary(config, "listed", "hidden_activation"), config)
    return replace(
        spec,
        layers=tuple(replace(layer, scale=config.query_pre_attn_scalar**-0.5) for layer in spec.layers),
        norm="rms_plus_one",
        embedding_scale=spec.hidden**0.5,
        attention_softcap=config.attn_logit_softcapping or 0.0,
        logit_softcap=config.final_logit_softcapping or 0.0,
        overflows_float16=True,
        names=TensorNames(norms_in=("input_layernorm", "pre_feedforward_layernorm"), norms_out=NORMS_OUT),
    )


def gemma3(config: ConfigReader) -> Spec:
    """transformers reads its attn_logit_softcapping, and does not apply it."""
    spec = gemma2(config)
    unused = rf"{spec.names.unused}|(vision_tower|multi_modal_projector)\..*"
    return replace(spec, attention_softcap=0.0, names=replace(spec.names, qk_norms=QK_NORMS, unused=unused))


def mixtral(config: ConfigReader) -> Spec:
    spec = rotary(config, "all")
    mixture = MoeSpec(
        config.num_local_experts, config.num_experts_per_tok, spec.intermediate, renormalize=True
    )
    names = TensorNames(
        router="block_sparse_moe.gate", expert="block_sparse_moe.experts.{}", expert_parts=("w1", "w3", "w2")
    )
    return replace(spec, layers=tuple(replace(layer, mixture=mixture) for layer in spec.layers), names=names)


def qwen3_moe(config: ConfigReader) -> Spec:
    spec = with_attention_bias(rotary(config, "all"), config)
    mixture = MoeSpec(
        config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, config.norm_topk_prob
    )
    dense, every = config.mlp_only_layers or (), config.decoder_sparse_step
    layers = [
        layer
        if depth in dense or (depth + 1) % every or not mixture.experts
        else replace(layer, mixture=mixture)
        for depth, layer in enumerate(spec.layers)
    ]
    return replace(spec, layers=tuple(layers), names=TensorNames(qk_norms=QK_NORMS))


def opt(config: ConfigReader) -> Spec:
    hidden, heads, before = config.hidden_size, config.num_attention_heads, config.do_layer_norm_before
    projects, norms = config.word_embed_proj_dim != hidden, ("self_attn_layer_norm", "final_layer_norm")
    return Spec(
        vocab=config.vocab_size,
        hidden=hidden,
        intermediate=config.ffn_dim,
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        max_length=config.max_position_embeddings,
        layers=(LayerSpec((hidden // heads) ** -0.5, None),) * config.num_hidden_layers,
        tied=config.tie_word_embeddings,
        eps=1e-5,
        norm="layer",
        activation=config.activation("activation_function"),
        gated=False,
        qkv_bias=config.enable_bias,
        out_bias=config.enable_bias,
        mlp_bias=config.enable_bias,
        embedding_width=config.word_embed_proj_dim,
        position_offset=2,
        names=TensorNames(
            embedding="decoder.embed_tokens",
            positions="decoder.embed_positions",
            project_in="decoder.project_in" if projects else None,
            project_out="decoder.project_out" if projects else None,
            final_norm="decoder.final_layer_norm" if before and not config._remove_final_layer_norm else None,
            layer="decoder.layers.{}",
            attention_out="self_attn.out_proj",
            up=("fc1",),
            down="fc2",
            norms_in=norms if before else None,
            norms_sum=None if before else norms,
            unused=r"decoder\.(version|final_layer_norm\..*)",
        ),
    )


def gpt2(config: ConfigReader) -> Spec:
    head_dim = config.n_embd // config.n_head
    scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
    by_depth = config.scale_attn_by_inverse_layer_idx
    return Spec(
        vocab=config.vocab_size,
        hidden=config.n_embd,
        intermediate=config.n_inner or 4 * config.n_embd,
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
        names=TensorNames(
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


FAMILIES: dict[str, Callable[[ConfigReader], Spec]] = {
    "gemma2": gemma2,
    "gemma3": gemma3,
    "gemma3_text": gemma3,
    "gpt2": gpt2,
    "llama": llama,
    "ministral": mistral,
    "mistral": mistral,
    "mixtral": mixtral,
    "olmo2": olmo2,
    "opt": opt,
    "phi3": phi3,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "smollm3": smollm3,
}
