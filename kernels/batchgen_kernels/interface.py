"""What every set of kernels offers, and the records that the operations take."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from torch import Tensor

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]

# A draw first picks one of this many strided columns of the vocabulary, then a token inside it.
# The number is part of what a seed means: another would give other samples.
COLUMNS = 1024

# A span is eight int32s. It folds keys [start, end) of block table `table` into the results of the
# `count` consecutive tokens of the step that begin at `query`. Those results continue the partial
# rows that begin at `source`, or start afresh if it is -1. They go to the partial rows that begin
# at `target`, or to the output if it is -1. A single token in a narrow launch may also merge
# `more` partial rows after its source, which hold other pieces of its keys.
SPAN_FIELDS = ("query", "count", "table", "start", "end", "source", "target", "more")


class SpanShape(NamedTuple):
    """The spans that suit an attention kernel."""

    wide: int  # most queries in a span of a wide launch
    narrow: int  # and of a narrow one
    min_shared: int  # fewer common keys than this are not worth a span of their own


@dataclass(frozen=True)
class Launch:
    """Spans that do not depend on each other, the costliest first."""

    spans: Tensor  # [count or more, 8] int32
    count: Tensor  # [1] int32; on the device, so that one CUDA graph serves any number
    wide: bool


@dataclass(frozen=True)
class Batch:
    """Where a step's tokens are, in their sequences and in the cache. The same for every layer."""

    positions: Tensor  # [tokens] int32
    slots: Tensor  # [tokens] int32: block * block_size + offset
    tables: Tensor  # [lanes, width] int32 block ids
    launches: tuple[Launch, ...]  # in order
    partial: Tensor  # [rows, heads, dim] float32: attention over the keys folded in so far
    partial_lse: Tensor  # [rows, heads] float32: the logsumexp of their scores, in the kernel's own base


class PagedKV(NamedTuple):
    """One layer's cache. A slot that no token has been stored in may hold anything."""

    keys: Tensor  # [blocks, kv_heads, block_size, dim], contiguous
    values: Tensor  # the same


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # [width] float32
    eps: float
    bias: Tensor | None = None  # [width] float32
    centered: bool = False  # LayerNorm, which subtracts the mean; otherwise RMSNorm


class Activate(NamedTuple):
    """The arguments of `Kernels.activate`."""

    activation: Activation
    gated: bool


@dataclass(frozen=True)
class Filters:
    """How to make each of some draws. All are [draws]."""

    rows: Tensor  # int32: the row of logits; several draws may use one
    noise: Tensor  # int64: all of the draw's randomness follows from it
    temperature: Tensor  # float32; 0 takes the largest logit, and the lowest id among equals
    floor: Tensor  # float32: lower logits are dropped first, which is how top-k is applied; or -inf
    top_p: Tensor  # float32: then a token stays if the share of those strictly above it is less than this
    min_p: Tensor  # float32: and if it is at least this likely, relative to the likeliest


class Linear(Protocol):
    """x @ weight.T + bias, with the weight kept in whatever form is fastest."""

    def __call__(self, x: Tensor) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]"""

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        """residual + self(x). It may overwrite `residual`."""


@runtime_checkable
class Fusing(Protocol):
    """A Linear that makes a pass over its input anyway, to pack or to quantize it."""

    def after(self, first: Norm | Activate) -> Linear | None:
        """One that normalises or activates its input in that pass, or None if it cannot."""


class Experts(Protocol):
    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """The sum of the chosen experts' gated MLPs on each row of [tokens, hidden], weighted by `shares`.

        `chosen` is [tokens, k] int64, and `shares` the same in float32.
        """


class Kernels(Protocol):
    """A module of operations. Activations have the model's type, and sums are made in float32."""

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """Take over a weight of shape [outputs, inputs]."""

    def experts(self, up: Tensor, down: Tensor, activation: Activation) -> Experts:
        """Take over [experts, 2 * inner, hidden], with the gate first, and [experts, hidden, inner]."""

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        """Normalise each row of [tokens, width]. The rows of `x` may be strided."""

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        """activation(x); or, gated, activation(the left half of x) * the right half."""

    def rope_store(
        self,
        qkv: Tensor,
        cache: PagedKV,
        batch: Batch,
        angles: Tensor | None,
        head_norms: tuple[Norm, Norm] | None,
    ) -> None:
        """Finish the queries in place, and write the keys and values to their slots.

        `qkv` is [tokens, heads + 2 * kv_heads, dim]. Each head of queries and keys gets its RMS norm
        from `head_norms`, and is then rotated. `angles` is [positions, rotated] float32, cosines and
        then sines: dimension i pairs with i + rotated / 2, and those past `rotated` pass through.

        A head whose value is not finite is stored as a value of zeros under a key of NaN. So it
        spoils the queries that see it, and no others, although a tile multiplies it by their zeros.
        """

    def span_shape(self, group: int) -> SpanShape:
        """For a model with `group` query heads to each KV head."""

    def attend(
        self, queries: Tensor, cache: PagedKV, batch: Batch, scale: float, window: int, softcap: float
    ) -> Tensor:
        """Run the batch's spans: [tokens, heads, dim], strided by token -> [tokens, heads * dim].

        A query sees the keys of its span up to its own position, and only the last `window` of
        those if that is not 0. A span may hold none that it sees. Scaled scores become
        softcap * tanh(score / softcap) unless that is 0. A token in no span gets any output.
        """

    def copy_blocks(self, source: Tensor, target: Tensor, pairs: Tensor) -> None:
        """target[:, to] = source[:, from] for each (from, to) in `pairs`, which is [count, 2] int32.

        Both are [planes, blocks, elements]. They may be one tensor, or one may be pinned host memory.
        No block is both read and written.
        """

    def draw(self, logits: Tensor, filters: Filters) -> tuple[Tensor, Tensor]:
        """Each draw's token (int32), and the logsumexp of its whole row of logits (float32).

        The logsumexp is not finite if the row holds NaN or +inf, or is all -inf; the token is then
        any valid id. The same noise gives the same token in every set of kernels, near-ties aside.
        """

    def top_k(self, logits: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's k largest logits in falling order (float32), their ids (int64), its logsumexp."""
