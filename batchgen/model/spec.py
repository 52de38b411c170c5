"""Describes a model as a choice of mechanisms, together with the names that its tensors have on disk."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from batchgen.model.recurrent_spec import NoAttention, RecurrentSpec
from batchgen.model.rope import Rope
from batchgen_kernels.interface import Activation
from batchgen_kernels.packed import PackedFormat


@dataclass(frozen=True)
class TensorNames:
    """The names of a family's tensors, without `.weight` or a leading `model.`. The defaults are Llama's.

    A name of None means that the family has no such part. Where a part has several names, their tensors are
    concatenated.
    """

    embedding: str = "embed_tokens"
    positions: str | None = None  # learned position embeddings
    project_in: str | None = None  # maps the embedding's width to the hidden size
    project_out: str | None = None  # maps it back for the head
    final_norm: str | None = "norm"
    head: str = "lm_head"

    layer: str = "layers.{}"  # The names from here to the norms are relative to this one.
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    qk_norms: tuple[str, str] | None = None
    sinks: str | None = None  # a whole tensor name; each head has a score that its softmax includes
    attention_out: str = "self_attn.o_proj"
    recurrent: str = "linear_attn"  # the module that a recurrent layer has in place of attention
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    router: str = "mlp.gate"
    router_bias: str | None = None  # a whole tensor name; it shifts the choice of experts, not their weights
    experts: str = "mlp.experts"  # Expert 0 is `mlp.experts.0`.
    expert_up: tuple[str, ...] = ("gate_proj", "up_proj")
    expert_down: str = "down_proj"
    interleaved_gate: bool = False  # whether the outputs of stacked experts' gate and up projection alternate
    latent: tuple[str, ...] = ()  # the projections into the experts' narrower space, and out of it
    shared_up: tuple[str, ...] = ("mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj")
    shared_down: str = "mlp.shared_experts.down_proj"
    shared_gate: str | None = None  # gives one number for each token, whose sigmoid scales the shared expert
    # Each pair is for the attention and for the MLP: x = norm_sum(x + norm_out(f(norm_in(x))))
    norms_in: tuple[str, str] | None = ("input_layernorm", "post_attention_layernorm")
    norms_out: tuple[str, str] | None = None
    norms_sum: tuple[str, str] | None = None
    layer_scale: str | None = None  # a whole tensor name; its one number multiplies the layer's result

    transposed: bool = False  # whether a layer's matrices are stored as [inputs, outputs]
    # Patterns and replacements, which turn the other spellings of a checkpoint's names into those above.
    aliases: tuple[tuple[str, str], ...] = ()
    unused: str = r".*rotary_emb\.inv_freq"  # a pattern for tensors that have no part in generating text

    def ignoring(self, pattern: str) -> "TensorNames":
        """Return these names with more tensors marked as unused."""
        return replace(self, unused=f"{self.unused}|{pattern}")


@dataclass(frozen=True)
class AttentionSpec:
    """The attention of one layer."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # multiplies the attention scores
    rope: Rope | None
    window: int = 0  # the number of keys that a query sees, its own included; 0 means all
    gated: bool = False  # whether a sigmoid gate, which is stored with the queries, scales the output
    keys_as_values: bool = False  # whether the values come from the keys' projection, before norm and RoPE
    # A layer may have no keys or values, and read those of an earlier one: an index into `attention_layers`.
    kv_source: int | None = None

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        kv = self.kv_heads * self.head_dim if self.kv_source is None else 0
        return self.heads * self.head_dim, kv, kv

    @property
    def kv_shape(self) -> tuple[int, int, int]:
        """The planes, heads and dimensions of a token in the KV cache. Keys are a plane, and values one."""
        return 2, self.kv_heads, self.head_dim

    @property
    def cached_value_dim(self) -> int:
        return self.head_dim

    @property
    def output_width(self) -> int:
        """The number of inputs of the output projection."""
        return self.heads * self.head_dim

    @property
    def kv_elements(self) -> int:
        """The number of elements that one token takes in this layer's KV cache."""
        return math.prod(self.kv_shape) if self.kv_source is None else 0

    @property
    def activation_elements(self) -> int:
        return sum(self.qkv_widths) + self.output_width * (1 + 2 * self.gated)

    def parameters(self, hidden: int) -> int:
        return hidden * (sum(self.qkv_widths) + self.output_width * (1 + self.gated))


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(AttentionSpec):
    """Latent attention, which latent_attention.py explains. It has one KV head, of `rank + rotary_dim`."""

    rank: int  # the size of the latent from which the keys and values are computed
    query_rank: int  # the same for the queries, or 0 if they are computed directly
    plain_dim: int  # the dimensions of a head's query and key that are not rotated
    value_dim: int

    @property
    def rotary_dim(self) -> int:
        return self.head_dim - self.rank

    @property
    def expanded_width(self) -> int:
        """The size of all heads' keys and values, as they are computed from the latent."""
        return self.heads * (self.plain_dim + self.value_dim)

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        return self.heads * (self.plain_dim + self.rotary_dim), self.head_dim, 0

    @property
    def kv_shape(self) -> tuple[int, int, int]:
        return 1, 1, self.head_dim

    @property
    def cached_value_dim(self) -> int:
        return self.rank

    @property
    def output_width(self) -> int:
        return self.heads * self.value_dim

    @property
    def activation_elements(self) -> int:
        return super().activation_elements + self.heads * (self.head_dim + self.rank)

    def parameters(self, hidden: int) -> int:
        queries = hidden * self.query_rank + (self.query_rank or hidden) * self.qkv_widths[0]
        return queries + hidden * (self.head_dim + self.output_width) + self.rank * self.expanded_width


# What a layer has before its MLP. It is the only place where a token learns of earlier ones.
Mixer = AttentionSpec | RecurrentSpec | NoAttention


@dataclass(frozen=True)
class MoeSpec:
    """A mixture of experts, and the rule by which its router chooses them."""

    experts: int
    top_k: int  # the number of experts that each token uses
    intermediate: int  # the width of one expert
    renormalize: bool  # whether the weights of the chosen experts are scaled to add up to 1
    scoring: Literal["softmax", "sigmoid"] = "softmax"  # turns the router's logits into weights
    # Grouped routing divides the experts into `groups`, and chooses only within a token's best `top_groups`.
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0  # multiplies the weights in the end
    latent: int = 0  # the width of the experts' inputs and outputs, if that is not the hidden size
    parallel: bool = False  # whether it runs beside the layer's MLP with norms of its own, as in Gemma 4
    bias: bool = False  # whether the router and the experts' matrices have biases


@dataclass(frozen=True)
class LayerSpec:
    """One layer: attention or a recurrent layer, and then an MLP or a mixture of experts."""

    attention: Mixer
    intermediate: int  # the width of the MLP, or with a mixture that of its shared expert; 0 if there is none
    mixture: MoeSpec | None = None


@dataclass(frozen=True)
class Packing:
    """Which of a model's weights are kept in 4 or 8 bits. Only their size and the self-check depend on it."""

    formats: tuple[PackedFormat, ...]
    dense_share: float = 1.0  # the packed fraction of `Spec.dense_parameters`
    expert_share: float = 1.0  # and of `Spec.expert_parameters`


@dataclass(frozen=True)
class Spec:
    """Everything that the decoder needs to know about a model, apart from the values of its weights."""

    vocab: int
    hidden: int
    max_length: int
    layers: tuple[LayerSpec, ...]
    tied: bool  # whether the head uses the embedding's weights
    eps: float
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    qk_norm_width: Literal["head", "projection"] = "head"  # whether each head is normalized by itself
    value_norm: bool = False  # whether each head of the values gets an RMS norm without weights
    activation: Activation = "silu"
    gated: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    embedding_width: int | None = None  # only where it differs from `hidden`
    embedding_scale: float = 1.0
    per_layer_width: int = 0  # the size of the embedding that a token has for each layer, if it has any
    residual_scale: float = 1.0  # multiplies each sublayer's output before it is added to the hidden state
    logit_scale: float = 1.0
    position_offset: int = 0  # the row of the learned position embeddings that position 0 uses
    attention_softcap: float = 0.0
    logit_softcap: float = 0.0
    overflows_float16: bool = False  # whether the family's activations are known to exceed 65,504
    names: TensorNames = field(default_factory=TensorNames)
    packing: Packing | None = None  # of a quantized checkpoint

    def with_attention(self, change: Callable[[int, AttentionSpec], dict[str, Any]]) -> "Spec":
        """Return this spec with other values in each layer's attention. `change` also gets the depth."""
        layers = [
            replace(layer, attention=replace(layer.attention, **change(depth, layer.attention)))
            if isinstance(layer.attention, AttentionSpec)
            else layer
            for depth, layer in enumerate(self.layers)
        ]
        return replace(self, layers=tuple(layers))

    @property
    def attentions(self) -> list[AttentionSpec]:
        """The different kinds of attention among the layers, in the order in which they first appear."""
        return list(dict.fromkeys(self.attention_layers))

    @property
    def attention_layers(self) -> list[AttentionSpec]:
        return [layer.attention for layer in self.layers if isinstance(layer.attention, AttentionSpec)]

    @property
    def recurrent_layers(self) -> list[RecurrentSpec]:
        return [layer.attention for layer in self.layers if isinstance(layer.attention, RecurrentSpec)]

    @property
    def kv_elements(self) -> int:
        """The number of elements that one token takes in the KV cache, over all layers."""
        return sum(layer.attention.kv_elements for layer in self.layers)

    @property
    def short_length(self) -> int:
        """The length past which LongRoPE changes its frequencies, or 0 if that never happens."""
        longest = max((each.rope.short_length for each in self.attentions if each.rope), default=0)
        return longest if longest < self.max_length else 0

    @property
    def activation_elements(self) -> int:
        """The peak number of activation elements per token in one layer."""

        def peak(layer: LayerSpec) -> int:
            mixture = layer.mixture
            routed = mixture.top_k * (mixture.intermediate + self.hidden) if mixture else 0
            return 4 * self.hidden + layer.attention.activation_elements + 3 * layer.intermediate + routed

        return max(map(peak, self.layers)) + 3 * len(self.layers) * self.per_layer_width

    @property
    def parameters(self) -> int:
        """The number of parameters in the matrices. The vectors add about a thousandth."""
        return self._parameters(lambda mixture: mixture.experts)

    @property
    def active_parameters(self) -> int:
        """The number of parameters that one token uses, which leaves out the experts that it skips."""
        return self._parameters(lambda mixture: mixture.top_k)

    @property
    def expert_parameters(self) -> int:
        """The number of parameters in the routed experts."""
        return self._parameters(lambda mixture: mixture.experts) - self._parameters(lambda mixture: 0)

    @property
    def dense_parameters(self) -> int:
        """The number of parameters in the layers, apart from the routed experts."""
        return self.parameters - self.embedding_parameters - self.expert_parameters

    @property
    def embedding_parameters(self) -> int:
        """The number of parameters in the embeddings and the head."""
        return self.vocab * (self.embedding_width or self.hidden) + self.lookup_parameters

    @property
    def lookup_parameters(self) -> int:
        """The number of parameters in tables that are only indexed, and never multiplied."""
        untied = 0 if self.tied else self.embedding_width or self.hidden
        return self.vocab * (untied + len(self.layers) * self.per_layer_width)

    def _parameters(self, experts: Callable[[MoeSpec], int]) -> int:
        attention = sum(layer.attention.parameters(self.hidden) for layer in self.layers)
        mixtures = [layer.mixture for layer in self.layers if layer.mixture]
        dense = self.hidden * sum(layer.intermediate for layer in self.layers)
        routed = sum((each.latent or self.hidden) * each.intermediate * experts(each) for each in mixtures)
        latent = sum(2 * self.hidden * each.latent for each in mixtures)
        per_layer = 3 * self.hidden * self.per_layer_width * len(self.layers)
        mlps = (dense + routed) * (3 if self.gated else 2) + latent + per_layer
        return attention + mlps + self.embedding_parameters
