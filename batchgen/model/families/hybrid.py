"""The hybrid families, in which most layers are recurrent and a few have attention."""

import math
from collections.abc import Mapping
from dataclasses import replace

from batchgen.core.errors import Refused
from batchgen.model.config import ConfigReader
from batchgen.model.families.common import (
    QK_NORMS,
    from_attentions,
    rotary_attention,
    with_attention_bias,
    with_experts,
)
from batchgen.model.families.deepseek import grouped_mixture
from batchgen.model.families.llama import with_granite_multipliers
from batchgen.model.families.qwen import SHARED_EXPERT, with_qwen_experts
from batchgen.model.recurrent_spec import LinearAttentionSpec, NoAttention, ShortConvSpec
from batchgen.model.spec import AttentionSpec, LayerSpec, Mixer, MoeSpec, Spec, TensorNames

# These layers predict further tokens, for a kind of speculation that is not used here.
MULTI_TOKEN_PREDICTION = r"mtp\..*"


def qwen3_5(config: ConfigReader, stored_by_head: bool = False) -> Spec:
    _require_silu(config, "hidden_act")
    config.require_if_stated(attn_output_gate=[True], output_gate_type=["swish", "silu"])
    delta_net = LinearAttentionSpec(
        "delta",
        heads=config.linear_num_value_heads,
        key_heads=config.linear_num_key_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
        stored_by_head=stored_by_head,
    )
    attention = rotary_attention(config, "full_attention", config.num_key_value_heads, config.head_dim, True)
    kinds: dict[str, Mixer] = {
        "full_attention": replace(attention, gated=True),
        "linear_attention": delta_net,
    }
    spec = with_attention_bias(from_attentions(config, _mixers(config, kinds)), config)
    names = replace(SHARED_EXPERT, qk_norms=QK_NORMS, recurrent="linear_attn")
    return replace(spec, norm="rms_plus_one", names=names.ignoring(MULTI_TOKEN_PREDICTION))


def qwen3_5_moe(config: ConfigReader) -> Spec:
    return with_qwen_experts(qwen3_5(config), config, True, config.shared_expert_intermediate_size)


def qwen3_next(config: ConfigReader) -> Spec:
    spec = qwen3_5(config, stored_by_head=True)
    return with_qwen_experts(spec, config, config.norm_topk_prob, config.shared_expert_intermediate_size)


def lfm2(config: ConfigReader) -> Spec:
    kinds: dict[str, Mixer] = {
        "full_attention": _rotary_attention(config),
        "conv": ShortConvSpec(config.hidden_size, config.conv_L_cache, config.conv_bias),
    }
    config.mark_read("full_attn_idxs")
    config.require_if_stated(block_use_swiglu=[True], use_pos_enc=[True])
    intermediate = _lfm2_intermediate(config)
    return Spec(
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        max_length=config.max_position_embeddings,
        layers=tuple(LayerSpec(mixer, intermediate) for mixer in _mixers(config, kinds)),
        tied=config.tie_word_embeddings,
        eps=config.norm_eps,
        names=TensorNames(
            final_norm="embedding_norm",
            qk_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
            attention_out="self_attn.out_proj",
            recurrent="conv",
            up=("feed_forward.w1", "feed_forward.w3"),
            down="feed_forward.w2",
            norms_in=("operator_norm", "ffn_norm"),
        ),
    )


def _lfm2_intermediate(config: ConfigReader) -> int:
    """Return the MLP's width. The config may state that of an ungated MLP with as many weights."""
    width, factor, step = config.intermediate_size, config.block_ffn_dim_multiplier, config.block_multiple_of
    if not config.block_auto_adjust_ff_dim:
        return width
    width = 2 * width // 3
    return width if factor is None else math.ceil(int(factor * width) / step) * step


def granitemoehybrid(config: ConfigReader) -> Spec:
    attention = _rotary_attention(config)
    if config.position_embedding_type != "rope":
        attention = replace(attention, rope=None)
    mamba = LinearAttentionSpec(
        "mamba2",
        heads=config.mamba_n_heads,
        key_heads=config.mamba_n_groups,
        key_dim=config.mamba_d_state,
        value_dim=config.mamba_d_head,
        taps=config.mamba_d_conv,
        conv_bias=config.mamba_conv_bias,
        bias=config.mamba_proj_bias,
    )
    _check_mamba(config, "hidden_act")
    config.require_if_stated(normalization_function=["rmsnorm"])
    config.mark_read("mamba_expand", "mamba_chunk_size")
    spec = from_attentions(config, _mixers(config, {"full_attention": attention, "linear_attention": mamba}))
    up, down = ("shared_mlp.input_linear",), "shared_mlp.output_linear"
    names = TensorNames(
        recurrent="mamba",
        up=up,
        down=down,
        shared_up=up,
        shared_down=down,
        router="block_sparse_moe.router",
        experts="block_sparse_moe.experts",
        aliases=(
            (r"block_sparse_moe\.input_linear\.weight", "block_sparse_moe.experts.gate_up_proj"),
            (r"block_sparse_moe\.output_linear\.weight", "block_sparse_moe.experts.down_proj"),
            (r"\.router\.layer\.", ".router."),
        ),
    )
    shared = config.shared_intermediate_size
    layers = tuple(replace(layer, intermediate=shared) for layer in spec.layers)
    spec = with_attention_bias(replace(spec, layers=layers, names=names), config)
    mixture = MoeSpec(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size, True)
    return with_granite_multipliers(with_experts(spec, mixture, shared) if mixture.experts else spec, config)


def nemotron_h(config: ConfigReader) -> Spec:
    """Each layer is one thing only: Mamba-2, attention, an MLP or a mixture of experts."""
    hidden, heads, head_dim = config.hidden_size, config.num_attention_heads, config.head_dim
    mamba = LinearAttentionSpec(
        "mamba2",
        heads=config.mamba_num_heads,
        key_heads=config.n_groups,
        key_dim=config.ssm_state_size,
        value_dim=config.mamba_head_dim,
        taps=config.conv_kernel,
        conv_bias=config.use_conv_bias,
        bias=config.use_bias,
    )
    _check_mamba(config, "mamba_hidden_act")
    attention = AttentionSpec(heads, config.num_key_value_heads, head_dim, head_dim**-0.5, rope=None)
    kinds: dict[str, Mixer] = {"full_attention": attention, "linear_attention": mamba}
    mixers = _mixers(config, kinds | dict.fromkeys(("mlp", "moe"), NoAttention(hidden)))
    widths = {"mlp": config.intermediate_size, "moe": config.moe_shared_expert_intermediate_size}
    mixture = None
    if "moe" in config.layer_types:
        if config.mlp_bias:
            raise Refused("its experts have biases (mlp_bias), which is not supported")
        mixture = replace(grouped_mixture(config), latent=config.moe_latent_size or 0)
    # These are for initialization, for other kernels, for unused layers, or ignored by transformers too.
    config.mark_read(
        *("time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual", "expand"),
        *("chunk_size", "use_mamba_kernels", "mamba_ssm_cache_dtype", "moe_shared_expert_overlap"),
        *("num_logits_to_keep", "num_nextn_predict_layers", "mtp_layers_block_type", "residual_in_fp32"),
        *("n_routed_experts", "num_experts_per_tok", "moe_intermediate_size", "moe_latent_size"),
        *("n_group", "topk_group", "norm_topk_prob", "routed_scaling_factor"),
    )
    names = TensorNames(
        embedding="embeddings",
        final_norm="norm_f",
        qkv=("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"),
        attention_out="mixer.o_proj",
        recurrent="mixer",
        up=("mixer.up_proj",),
        down="mixer.down_proj",
        router="mixer.gate",
        router_bias="mixer.gate.e_score_correction_bias",
        experts="mixer.experts",
        expert_up=("up_proj",),
        latent=("mixer.fc1_latent_proj", "mixer.fc2_latent_proj"),
        shared_up=("mixer.shared_experts.up_proj",),
        shared_down="mixer.shared_experts.down_proj",
        norms_in=("norm", "norm"),
        aliases=((r"^backbone\.", ""),),
    )
    return Spec(
        vocab=config.vocab_size,
        hidden=hidden,
        max_length=config.max_position_embeddings,
        layers=tuple(
            LayerSpec(mixer, widths.get(kind, 0), mixture if kind == "moe" else None)
            for mixer, kind in zip(mixers, config.layer_types, strict=True)
        ),
        tied=config.tie_word_embeddings,
        eps=config.layer_norm_epsilon,
        activation=config.activation("mlp_hidden_act"),
        gated=False,
        mlp_bias=config.mlp_bias,
        names=names.ignoring(MULTI_TOKEN_PREDICTION),
    )


def _mixers(config: ConfigReader, kinds: Mapping[str, Mixer]) -> list[Mixer]:
    """Return what each layer has for its attention, given what each name in `layer_types` stands for."""
    if unknown := set(config.layer_types) - set(kinds):
        raise Refused(f"it has layers of the kind {min(unknown)}, which this family does not have here")
    config.mark_read("num_hidden_layers")  # transformers checks that it is the length of `layer_types`.
    if "full_attention" not in config.layer_types:
        raise Refused("none of its layers has attention, and a hybrid model needs at least one that does")
    mixers = [kinds[kind] for kind in config.layer_types]
    for mixer in set(mixers):
        if isinstance(mixer, ShortConvSpec | LinearAttentionSpec) and mixer.taps < 2:
            raise Refused(f"its convolution has a length of {mixer.taps}, and the least is 2")
        if isinstance(mixer, LinearAttentionSpec) and (mixer.key_heads < 1 or mixer.heads % mixer.key_heads):
            raise Refused(f"its {mixer.heads} recurrent heads cannot form {mixer.key_heads} equal groups")
    return mixers


def _rotary_attention(config: ConfigReader) -> AttentionSpec:
    head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
    return rotary_attention(config, "full_attention", config.num_key_value_heads, head_dim)


def _check_mamba(config: ConfigReader, activation: str) -> None:
    low, high = config.time_step_limit or (0, math.inf)
    if "linear_attention" not in config.layer_types:
        return
    _require_silu(config, activation)
    # transformers applies the limit to a prompt and not to generated tokens, so there is nothing to equal.
    if low > 0 or high < math.inf:
        raise Refused(f"its config limits the time step to [{low}, {high}], which is not supported")


def _require_silu(config: ConfigReader, name: str) -> None:
    if config.activation(name) != "silu":
        raise Refused(
            f"its config sets {name} to {getattr(config, name)!r}, and recurrent layers have only silu"
        )
