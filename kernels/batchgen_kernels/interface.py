"""What every set of kernels offers, and the records that the operations take."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import torch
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

    @cached_property
    def cursor(self) -> Tensor:
        """[1] int32: memory in which a GPU kernel counts the spans taken. It is 0 between launches."""
        return torch.zeros_like(self.count)


@dataclass(frozen=True)
class Batch:
    """Where a step's tokens are, in their sequences and in the cache. The same for every layer."""

    positions: Tensor  # [tokens] int32
    slots: Tensor  # [tokens] int32: block * block_size + offset
    tables: Tensor  # [sequences, width] int32 block ids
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
class Logits:
    """The logits of some draws. Tokens are chosen by their scores, which are the logits after any processors."""

    raw: Tensor  # [rows, vocab]: the model's own, from which every log-probability is taken
    rows: Tensor  # [draws] int32: each draw's row of `raw`; several draws may use one
    processed: Tensor | None = None  # [draws, vocab] float32, contiguous
    lse: Tensor | None = (
        None  # [draws] float32: the logsumexp of the draw's row of `raw`; given with `edited`
    )

    @property
    def scores(self) -> Tensor:
        return self.raw if self.edited is None else self.edited


@dataclass(frozen=True)
class Edits:
    """The changes to each draw's logits, in order. All are [draws] and contiguous."""

    log_softmax: Tensor  # int32: if not 0, the row's logsumexp is subtracted
    table: Tensor  # int32: the block table that holds the tokens so far, which the penalties act on
    length: Tensor  # int32: how many those are
    prompt_length: Tensor  # int32: the tokens after so many are the generated ones
    repetition_penalty: Tensor  # float32: divides a seen token's score, or multiplies it if it is negative
    presence_penalty: Tensor  # float32: is subtracted once from a generated token's score
    frequency_penalty: Tensor  # float32: is subtracted for each time that the token was generated
    no_eos: Tensor  # int32: if not 0, the EOS tokens get -inf
    mask: Tensor  # int32: the tokens outside this row of `EditTables.bits` get -inf; or -1
    forced: Tensor  # int32: all tokens but this one get -inf; or -1


@dataclass(frozen=True)
class EditTables:
    """What the edits of all draws refer to. All are int32 and contiguous."""

    tables: Tensor  # [sequences, width] block ids
    token_ids: Tensor  # [blocks, block_size]
    eos: Tensor  # [count], which may be 0
    bits: Tensor  # [masks, words], lowest bit first; tokens past the last word are not allowed


@dataclass(frozen=True)
class Filters:
    """How to make each of some draws. All are [draws] and contiguous."""

    noise: Tensor  # int64: all of the draw's randomness follows from it
    temperature: Tensor  # float32; 0 takes the largest score, and the lowest id among equals
    top_k: Tensor  # int32: scores under the k-th largest are dropped first; 0 drops none
    top_p: Tensor  # float32: then a token stays if the share of those strictly above it is less than this
    min_p: Tensor  # float32: and if it is at least this likely, relative to the likeliest
    target: Tensor  # int32: the token whose log-probability is wanted, or -1 for the drawn one


@dataclass(frozen=True)
class Drawn:
    """Where `Kernels.draw` writes. All are [draws] and contiguous."""

    tokens: Tensor  # int32; any valid id if the draw is stuck
    logprobs: Tensor  # float32; NaN if the raw logits hold NaN or +inf, or are all -inf
    stuck: Tensor  # int32: 1 if the scores hold NaN or +inf, or are all -inf; otherwise 0


@dataclass(frozen=True)
class TopK:
    """Where `Kernels.top_k` writes. All are [draws, k] and contiguous, for a k from 1 to the vocabulary."""

    tokens: Tensor  # int32; any valid ids if the scores hold NaN
    logprobs: Tensor  # float32; NaN as in `Drawn`
    scores: Tensor  # float32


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

    def copy_blocks(self, source: Tensor, target: Tensor, pairs: Tensor, filled: Tensor) -> None:
        """target[:, to, :, :n] = source[:, from, :, :n] for each (from, to) in `pairs` and n in `filled`.

        Those are [count, 2] and [count] int32. The others are [planes, blocks, heads, block_size, dim], and
        may be one tensor, or one may be pinned host memory. No block is both read and written.
        """

    def process_logits(self, logits: Logits, processors: Edits, tables: EditTables) -> Logits:
        """The same logits with `edited` and `lse`, which they did not have."""

    def top_k(self, logits: Logits, out: TopK) -> None:
        """Write each draw's k tokens with the largest scores, best first."""

    def sample(self, logits: Logits, params: Filters, best: Tensor, out: Drawn) -> None:
        """Write each draw's token, its log-probability, and whether it is stuck.

        The same noise gives the same token in every set of kernels, near-ties aside.
        `best` is the `scores` of `top_k`, for a k that no draw's `top_k` exceeds. It may be [draws, 0].
        """
