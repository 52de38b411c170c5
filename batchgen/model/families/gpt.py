"""GPT-2 and OPT, which have learned positions, LayerNorm and an MLP without a gate."""

from batchgen.model.config import ConfigReader
from batchgen.model.spec import AttentionSpec, LayerSpec, Spec, TensorNames


def opt(config: ConfigReader) -> Spec:
    hidden, heads, before = config.hidden_size, config.num_attention_heads, config.do_layer_norm_before
    projects, norms = config.word_embed_proj_dim != hidden, ("self_attn_layer_norm", "final_layer_norm")
    attention = AttentionSpec(heads, heads, hidden // heads, (hidden // heads) ** -0.5, rope=None)
    return Spec(
        vocab=config.vocab_size,
        hidden=hidden,
        max_length=config.max_position_embeddings,
        layers=(LayerSpec(attention, config.ffn_dim),) * config.num_hidden_layers,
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
    by_depth, intermediate = config.scale_attn_by_inverse_layer_idx, config.n_inner or 4 * config.n_embd
    attentions = [
        AttentionSpec(config.n_head, config.n_head, head_dim, scale / (depth + 1 if by_depth else 1), None)
        for depth in range(config.n_layer)
    ]
    return Spec(
        vocab=config.vocab_size,
        hidden=config.n_embd,
        max_length=config.n_positions,
        layers=tuple(LayerSpec(attention, intermediate) for attention in attentions),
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
