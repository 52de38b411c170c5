"""The forward pass of a decoder-only transformer, over a flat batch of tokens from many sequences.

Every family runs through these classes. There is no batch dimension and no padding: a hidden state is
[tokens, hidden], and only attention and recurrent layers know which sequence a token belongs to.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from batchgen.model.recurrent_spec import NoAttention
from batchgen.model.spec import AttentionSpec, Spec
from batchgen_kernels.interface import AttentionMetadata, HeadNorms, Kernels, Linear, Norm, PagedKV, StateRuns


class AttentionContext(NamedTuple):
    """What one layer's attention needs besides its input."""

    batch: AttentionMetadata
    rotation: AttentionMetadata  # `batch` with RoPE's positions, which differ only under LongRoPE
    cache: PagedKV


class RecurrentContext(NamedTuple):
    """What a recurrent layer needs besides its input. Those layers are in recurrent.py."""

    batch: StateRuns
    history: Tensor  # [slots, taps - 1, channels]: the states of its convolution
    matrices: Tensor  # [slots, heads, key_dim, value_dim]: those of linear attention, or empty


Context = AttentionContext | RecurrentContext | None  # A layer that is only an MLP needs none.


def layer_contexts(
    spec: Spec, attention: Iterable[AttentionContext], recurrent: Iterable[RecurrentContext]
) -> list[Context]:
    """Return the context of every layer, given those of each kind in the order of their layers."""
    attention, recurrent = iter(attention), iter(recurrent)
    return [
        None
        if isinstance(each, NoAttention)
        else next(attention)
        if isinstance(each, AttentionSpec)
        else next(recurrent)
        for each in (layer.attention for layer in spec.layers)
    ]


@dataclass(frozen=True)
class Attention:
    """Self-attention up to its output projection. It stores the step's keys and values, and then attends."""

    kernels: Kernels
    spec: Spec
    layer: AttentionSpec
    qkv: Linear
    head_norms: HeadNorms | None
    angles: Tensor | None  # [max_length, rotated]
    query_scales: Tensor | None  # [max_length]: a factor for the queries at each position
    gate: Linear | None = None
    sinks: Tensor | None = None  # [heads] float32

    def __call__(self, x: Tensor, context: AttentionContext) -> Tensor:
        layer, qkv, head_norms = self.layer, self.qkv(x), self.head_norms
        if head_norms is not None and self.spec.qk_norm_width == "projection":
            for part, norm in zip(qkv.split(list(layer.qkv_widths), dim=1), head_norms, strict=True):
                if norm:
                    part.copy_(self.kernels.normalize(part, norm))
            head_norms = None
        qkv = qkv.view(len(x), -1, layer.head_dim)
        own_cache = context.cache if layer.kv_source is None else None
        self.kernels.rope_store(qkv, own_cache, context.rotation, self.angles, head_norms)
        queries = qkv[:, : layer.heads]
        if self.query_scales is not None:
            queries *= self.query_scales.index_select(0, context.batch.positions)[:, None, None]
        softcap = self.spec.attention_softcap
        attended = self.kernels.attend(
            queries, context.cache, context.batch, layer.scale, layer.window, softcap, self.sinks
        )
        return self.kernels.gate(attended, self.gate(x), True) if self.gate else attended


@dataclass(frozen=True)
class Mlp:
    """An MLP up to its down projection."""

    kernels: Kernels
    spec: Spec
    up: Linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.activate(self.up(x), self.spec.activation, self.spec.gated)


class Identity:
    """Takes the place of the output projection where a sublayer's body already includes it."""

    def __call__(self, x: Tensor) -> Tensor:
        return x

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return residual.add_(x)


class Absent:
    """A no-op that stands for the body and the output projection of a sublayer that a layer lacks."""

    def __call__(self, x: Tensor, *context: Context) -> Tensor:
        return x

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return residual


@dataclass(frozen=True)
class Sublayer:
    """Attention or an MLP, with its norms and its residual connection.

    It computes x = scale * norm_sum(x + norm_out(out(body(norm_in(x))))). A family has only some of those.
    """

    kernels: Kernels
    body: Callable[..., Tensor]  # Attention takes its context as a second argument.
    out: Linear
    norm_in: Norm | None
    norm_out: Norm | None
    norm_sum: Norm | None
    scale: float = 1.0

    def __call__(self, x: Tensor, *context: Context | Tensor) -> Tensor:
        return self.end(x, self.begin(x, *context))

    def begin(self, x: Tensor, *context: Context | Tensor) -> Tensor:
        return self.body(self.kernels.normalize(x, self.norm_in) if self.norm_in else x, *context)

    def end(self, x: Tensor, intermediate: Tensor) -> Tensor:
        normalize = self.kernels.normalize
        x = (
            x + normalize(self.out(intermediate), self.norm_out)
            if self.norm_out
            else self.out.add_to(x, intermediate)
        )
        x = normalize(x, self.norm_sum) if self.norm_sum else x
        return x if self.scale == 1 else x.mul_(self.scale)


@dataclass(frozen=True)
class Decoder:
    """A whole model. A step calls `embed`, `forward`, `finish_last_layer` and `logits`, in that order."""

    kernels: Kernels
    spec: Spec
    dtype: torch.dtype
    embedding: Tensor  # [vocab, width], in any dtype
    positions: Tensor | None  # [max_length, hidden]
    project_in: Linear | None
    layers: tuple[tuple[Sublayer, Sublayer], ...]
    final_norm: Norm | None
    project_out: Linear | None
    head: Linear | None  # Under tensor parallelism, only rank 0 has it.

    @property
    def attended_width(self) -> int:
        """The width of the second tensor that `forward` returns."""
        return self.spec.layers[-1].attention.output_width

    def embed(self, tokens: Tensor, positions: Tensor, out: Tensor | None = None) -> Tensor:
        """Return the first layer's input, [tokens, hidden]. It is written to `out` if that is given."""
        in_place = self.embedding.dtype == self.dtype and not self.project_in
        x = torch.index_select(self.embedding, 0, tokens, out=out if in_place else None).to(self.dtype)
        if self.spec.embedding_scale != 1:
            x *= self.spec.embedding_scale
        if self.project_in:
            x = self.project_in(x)
        if self.positions is not None:
            x += self.positions.index_select(0, positions)
        return x if out is None or in_place else out.copy_(x)

    def forward(self, x: Tensor, contexts: Sequence[Context], tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Run the layers as far as the last one's attention, and return its residual stream and its output.

        Only a decoder with per-layer embeddings looks at `tokens` again.
        """
        for (attention, mlp), context in zip(self.layers[:-1], contexts, strict=False):
            x = mlp(attention(x, context))
        return x, self.layers[-1][0].begin(x, contexts[-1])

    def finish_last_layer(self, x: Tensor, attended: Tensor) -> Tensor:
        """Run the rest of the last layer. It feeds no KV cache, so only tokens that yield logits need it."""
        attention, mlp = self.layers[-1]
        return mlp(attention.end(x, attended))

    def logits(self, x: Tensor) -> Tensor:
        """Map hidden states, [rows, hidden], to logits, [rows, vocab]."""
        assert self.head is not None
        if self.final_norm:
            x = self.kernels.normalize(x, self.final_norm)
        if self.project_out:
            x = self.project_out(x)
        logits, cap = self.head(x), self.spec.logit_softcap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits
