"""A model as a choice of mechanisms, with the names that its tensors have on disk."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from batchgen.model.rope import Rope
from batchgen_kernels.interface import Activation


@dataclass(frozen=True)
class TensorNames:
    """Tensor names, without `.weight` or a leading `model.`. The defaults are Llama's.

    A part that is None does not exist. Several names for a part are concatenated.
    """

    embedding: str = "embed_tokens"
    positions: str | None = None  # learned ones
    project_in: str | None = None  # from the embedding's width to the layers', and back
    project_out: str | None = None
    final_norm: str | None = "norm"
    head: str = "lm_head"

    layer: str = "layers.{}"  # the rest are inside it
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    qk_norms: tuple[str, str] | None = None
    attention_out: str = "self_attn.o_proj"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    router: str = "mlp.gate"
    expert: str = "mlp.experts.{}"
    expert_parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    # Around the attention and around the MLP: x = norm_sum(x + norm_out(f(norm_in(x))))
    norms_in: tuple[str, str] | None = ("input_layernorm", "post_attention_layernorm")
    norms_out: tuple[str, str] | None = None
    norms_sum: tuple[str, str] | None = None

    transposed: bool = False  # a layer's matrices are stored as [inputs, outputs]
    unused: str = r".*rotary_emb\.inv_freq"  # a pattern for tensors that have no part in generating text


@dataclass(frozen=True)
class MoeSpec:
    experts: int
    top_k: int  # for each token
    intermediate: int  # an expert's width
    renormalize: bool  # the chosen experts' shares add up to 1


@dataclass(frozen=True)
class LayerSpec:
    scale: float  # of attention scores
    rope: Rope | None
    window: int = 0  # keys that a query sees, its own included; 0 is all
    mixture: MoeSpec | None = None  # in place of the MLP


@dataclass(frozen=True)
class Spec:
    vocab: int
    hidden: int
    intermediate: int  # the MLP's width
    heads: int
    kv_heads: int
    head_dim: int
    max_length: int
    layers: tuple[LayerSpec, ...]
    tied: bool  # the head is the embedding
    eps: float
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    qk_norm_width: Literal["head", "projection"] = "head"
    activation: Activation = "silu"
    gated: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    embedding_width: int | None = None  # where it is not `hidden`
    embedding_scale: float = 1.0
    position_offset: int = 0  # the row of the learned positions that position 0 uses
    attention_softcap: float = 0.0
    logit_softcap: float = 0.0
    overflows_float16: bool = False  # the family's activations are known to pass 65,504
    names: TensorNames = field(default_factory=TensorNames)

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        return self.heads * self.head_dim, self.kv_heads * self.head_dim, self.kv_heads * self.head_dim

    @property
    def kv_elements(self) -> int:
        """In the cache, for one token."""
        return 2 * len(self.layers) * self.kv_heads * self.head_dim

    @property
    def short_length(self) -> int:
        """Past which LongRoPE changes its frequencies; 0 if that never happens."""
        longest = max((layer.rope.short_length for layer in self.layers if layer.rope), default=0)
        return longest if longest < self.max_length else 0

    @property
    def activation_elements(self) -> int:
        """That a layer holds at once, for one token."""
        mixtures = [layer.mixture for layer in self.layers if layer.mixture]
        mlp = max(
            [3 * self.intermediate, *(each.top_k * (each.intermediate + self.hidden) for each in mixtures)]
        )
        return 4 * self.hidden + sum(self.qkv_widths) + self.qkv_widths[0] + mlp

    @property
    def parameters(self) -> int:
        """Those of the matrices, which is all but a thousandth."""
        return self._parameters(lambda mixture: mixture.experts)

    @property
    def active_parameters(self) -> int:
        """Those that one token uses."""
        return self._parameters(lambda mixture: mixture.top_k)

    @property
    def embedding_parameters(self) -> int:
        """With the head's."""
        return self.vocab * (self.embedding_width or self.hidden) * (1 if self.tied else 2)

    def _parameters(self, experts: Callable[[MoeSpec], int]) -> int:
        attention = len(self.layers) * (sum(self.qkv_widths) + self.qkv_widths[0])
        intermediate = sum(
            each.mixture.intermediate * experts(each.mixture) if each.mixture else self.intermediate
            for each in self.layers
        )
        return self.hidden * (attention + intermediate * (3 if self.gated else 2)) + self.embedding_parameters
