"""The operations that every back end implements, and the records that they take.

Start at `Kernels`, at the end of this file. reference/ implements each operation in a few lines of plain
torch, so read the two side by side. cpu/ and gpu/ compute the same results faster.

Shapes are given in brackets. `tokens` counts the tokens of one step, of all its sequences together. `draws`
counts the places in a step at which a token is sampled or scored. `dim` is the size of an attention head.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from batchgen_kernels.packed import Expert, PackedWeight

# Attention

# A span is attention's unit of work: some consecutive tokens of the step, and a range of keys for them to
# attend to. Prefill, decoding, a shared prefix and split-KV differ only in their spans. When a token's keys
# are divided among several spans, its result so far is kept in a row of `AttentionMetadata.partial`.
SPAN_FIELDS = (
    "query",  # the index in the step of the span's first token
    "count",  # the number of tokens
    "table",  # the block table through which the keys are read
    "start",  # the position of the first key
    "end",  # the position after the last key
    "source",  # the first of the partial rows to continue from, or -1 to start from nothing
    "target",  # the first of the partial rows to write, or -1 to write the final output
    "more",  # the number of rows after `source` to merge too; only for a single token in a narrow launch
)


class SpanShape(NamedTuple):
    """The span sizes that suit a back end's attention kernel. The scheduler cuts its spans to fit."""

    wide: int  # the most tokens in a span of a wide launch
    narrow: int  # the most tokens in a span of a narrow launch
    min_shared: int  # a shared prefix with fewer keys than this is not worth a span of its own


@dataclass(frozen=True)
class Launch:
    """The spans of one launch of the attention kernel. They are independent, and the costliest come first."""

    spans: Tensor  # [>= count, 8] int32, with the columns of SPAN_FIELDS
    count: Tensor  # [1] int32; it is on the device, so that one CUDA graph serves any number of spans
    wide: bool  # wide spans have many tokens, as in prefill; narrow ones have few, as in decoding
    longest: int = 0  # the most tokens in a span, if that is more than `span_shape` gives for some layer

    @cached_property
    def cursor(self) -> Tensor:
        """The counter through which a GPU kernel hands out its work, [1] int32. It is 0 between launches."""
        return torch.zeros_like(self.count)


@dataclass(frozen=True)
class AttentionMetadata:
    """Where a step's tokens are in their sequences and in the KV cache. All layers share it."""

    positions: Tensor  # [tokens] int32: each token's position in its sequence
    slots: Tensor  # [tokens] int32: where its key and value are stored, as block * block_size + offset
    tables: Tensor  # [sequences, width] int32: the block tables, which list each sequence's block ids
    launches: tuple[Launch, ...]  # they run in order, so one may continue an earlier one's partial results
    partial: Tensor  # [rows, heads, >= dim] float32: attention over the keys that have been seen so far
    partial_lse: Tensor  # [rows, heads] float32: the logsumexp of their scores, in a base of the kernel's
    # [tokens] int32: the last position that each token sees, if that is not its own. It is never before it.
    last_keys: Tensor | None = None

    @property
    def last_seen(self) -> Tensor:
        return self.positions if self.last_keys is None else self.last_keys


class PagedKV(NamedTuple):
    """One layer's KV cache. A slot in which no token has been stored may hold anything, even NaN."""

    keys: Tensor  # [blocks, kv_heads, block_size, dim], contiguous
    values: Tensor  # the same shape; but in latent attention, a view of the first dimensions of `keys`


# Layers

ActivationName = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]  # relu2 is the square of ReLU


@dataclass(frozen=True)
class ClampedSwiglu:
    """gpt-oss's activation, which is always gated: gate * sigmoid(alpha * gate) * (up + 1).

    First the gate is clamped to at most `limit`, and `up` to between -limit and limit.
    """

    alpha: float
    limit: float


Activation = ActivationName | ClampedSwiglu


@dataclass(frozen=True)
class Norm:
    """The parameters of an RMSNorm or a LayerNorm."""

    weight: Tensor  # [width] float32
    eps: float
    bias: Tensor | None = None  # [width] float32
    centered: bool = False  # True for LayerNorm, which subtracts the mean


class HeadNorms(NamedTuple):
    """The RMS norms of each head of the queries, the keys and the values. They have the same `eps`."""

    queries: Norm
    keys: Norm | None = None
    values: Norm | None = None


class ActivationSpec(NamedTuple):
    """An MLP's activation, as the arguments of `Kernels.activate`."""

    activation: Activation
    gated: bool


# An operation on a linear layer's input that can be fused into that layer.
Prologue = Norm | ActivationSpec


class Linear(Protocol):
    """A linear layer, x @ weight.T + bias. It keeps its weight in whatever layout is fastest."""

    def __call__(self, x: Tensor) -> Tensor:
        """Map [tokens, inputs] to [tokens, outputs]."""

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        """Return residual + self(x). It may overwrite `residual`."""


@runtime_checkable
class FusingLinear(Protocol):
    """A linear layer that packs or quantizes its input, and can apply a norm or activation in that pass."""

    def fuse(self, prologue: Prologue) -> Linear | None:
        """Return a layer that applies `prologue` to its input first, or None if that cannot be fused."""


@dataclass(frozen=True)
class Routing:
    """How a router's logits choose each token's experts and their weights."""

    top_k: int
    renormalize: bool  # the weights of the chosen experts are divided by their sum
    scales: Tensor  # [experts] float32: multiplies each expert's weight in the end
    sigmoid: bool = False  # an expert's weight is the sigmoid of its logit, and not the softmax
    bias: Tensor | None = None  # [experts] float32: is added to the weights, but only to rank the experts
    # The experts form `groups` consecutive groups, each of which is ranked by the sum of its best two. Only
    # experts in the best `top_groups` can be chosen.
    groups: int = 1
    top_groups: int = 1


class Experts(Protocol):
    """The experts of a mixture-of-experts layer, each of which is an MLP."""

    def __call__(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """Return the weighted sum of the outputs of each token's experts, [tokens, hidden].

        `x` is [tokens, hidden]. The router's `topk_ids` are [tokens, k] int64, and its weights float32.
        """


# Recurrent layers

# A run is the recurrent layers' unit of work: some consecutive tokens of one sequence, the state that they
# start from, and the place for the state after them. Each state lies in a slot of the layer's state tensors.
RUN_FIELDS = (
    "query",  # the index in the step of the run's first token
    "count",  # the number of tokens, which may be 0 in a continued run
    "source",  # the slot of the state to start from, or one of the two values below
    "target",  # the slot to which the state after the last token is written
)
ZERO_STATE = -1  # The run begins a sequence.
CONTINUED = -2  # The run goes on from the tokens and the state at which the run before it ended.


@dataclass(frozen=True)
class StateRuns:
    """The runs of a step. A run and the continued ones after it form a chain, which is computed in order.

    Chains are independent: none reads a slot that another one writes.
    """

    runs: Tensor  # [>= count, 4] int32, with the columns of RUN_FIELDS
    count: Tensor  # [1] int32; it is on the device, so that one CUDA graph serves any number of runs


@dataclass(frozen=True)
class Convolution:
    """The parameters of a causal convolution in which each channel has a filter of its own."""

    weight: Tensor  # [taps, channels] float32; the last tap multiplies the token itself
    bias: Tensor | None  # [channels] float32
    silu: bool  # SiLU is applied to the result


@dataclass(frozen=True)
class Recurrence:
    """The parameters of linear attention, which is either the gated delta rule or Mamba-2."""

    key_heads: int  # each is shared by some consecutive heads; Mamba-2 calls them groups
    decay_rate: Tensor  # [heads] float32: exp(A_log)
    step_bias: Tensor  # [heads] float32: dt_bias
    skip: Tensor | None  # [heads] float32: Mamba-2's D, or None for the delta rule


# Sampling

# The sampler lays the vocabulary out in rows of this many columns. It picks a column, and then a token in
# that column. The number is part of what a seed means: another one would give other samples.
COLUMNS = 1024


@dataclass(frozen=True)
class Logits:
    """The logits of some draws.

    Tokens are chosen by their scores, which are the logits after any logits processors. Log-probabilities
    always come from the raw logits.
    """

    raw: Tensor  # [rows, vocab]: the output of the model's head
    rows: Tensor  # [draws] int32: each draw's row of `raw`; several draws may use the same row
    # `Kernels.process_logits` sets these two.
    processed: Tensor | None = None  # [draws, vocab] float32, contiguous
    lse: Tensor | None = None  # [draws] float32: the logsumexp of each draw's row of `raw`

    @property
    def scores(self) -> Tensor:
        return self.raw if self.processed is None else self.processed


@dataclass(frozen=True)
class LogitsProcessors:
    """The changes to each draw's logits, in the order in which they apply. All are [draws] and contiguous."""

    log_softmax: Tensor  # int32: if not 0, the logits are first turned into log-probabilities
    rules: Tensor  # int32: its set in `RuleTables`; the biases are added before the penalties
    table: Tensor  # int32: the block table of the sequence so far, which penalties and bad words look at
    length: Tensor  # int32: the number of those tokens
    prompt_length: Tensor  # int32: how many of them are the prompt; the rest were generated
    repetition_penalty: Tensor  # float32: divides a seen token's score, or multiplies it if that is negative
    presence_penalty: Tensor  # float32: is subtracted once from the score of each generated token
    frequency_penalty: Tensor  # float32: is subtracted for each time that the token was generated
    no_eos: Tensor  # int32: if not 0, the EOS tokens and the set's stop tokens get -inf
    mask: Tensor  # int32: tokens outside this row of `ProcessorTables.bits` get -inf; -1 for no mask
    forced: Tensor  # int32: all tokens but this one get -inf; -1 for none


@dataclass(frozen=True)
class RuleTables:
    """Sets of logit biases, stop tokens and bad words. All are contiguous, and int32 but for `biases`.

    A bad word is a run of tokens. Its last token gets -inf if the sequence so far ends with all the others,
    so a word of one token always gets it.
    """

    starts: Tensor  # [sets + 1, 3]: where each set's biases, stop tokens and bad words begin
    bias_tokens: Tensor  # [biases], strictly rising within a set
    biases: Tensor  # [biases] float32: each is added to its token's score
    stop_tokens: Tensor  # [stops]
    word_starts: Tensor  # [words + 1]: where each bad word begins in `word_tokens`
    word_tokens: Tensor


@dataclass(frozen=True)
class ProcessorTables:
    """The tables that the fields of `LogitsProcessors` index. The tensors are int32 and contiguous."""

    tables: Tensor  # [sequences, width]: the block tables
    token_ids: Tensor  # [blocks, block_size]: the token in each slot of the KV cache
    eos: Tensor  # [count]: the EOS tokens, of which there may be none
    bits: Tensor  # [masks, words]: a bit for each allowed token, lowest first; later tokens are not allowed
    rules: RuleTables


@dataclass(frozen=True)
class SamplingParams:
    """How each draw is sampled. The filters apply in this order. All are [draws] and contiguous."""

    noise: Tensor  # int64: the seed from which all of the draw's randomness follows
    temperature: Tensor  # float32: 0 takes the largest score, and the lowest id among equal ones
    top_k: Tensor  # int32: scores below the k-th largest are dropped; 0 drops none
    top_p: Tensor  # float32: a token stays if the tokens strictly above it have less probability than this
    min_p: Tensor  # float32: a token stays if it is at least this likely, relative to the likeliest
    target: Tensor  # int32: the token whose log-probability is wanted, or -1 for the sampled token


@dataclass(frozen=True)
class SamplerOutput:
    """The tensors that `Kernels.sample` writes. All are [draws] and contiguous."""

    tokens: Tensor  # int32; it is some valid id if the draw is stuck
    logprobs: Tensor  # float32; it is NaN if the raw logits hold NaN or +inf, or are all -inf
    stuck: Tensor  # int32: 1 if no token can be chosen, since the scores hold NaN or +inf or are all -inf


@dataclass(frozen=True)
class TopK:
    """The tensors that `Kernels.top_k` writes. All are [draws, k] and contiguous, with 1 <= k <= vocab."""

    tokens: Tensor  # int32; they are some valid ids if the scores hold NaN
    logprobs: Tensor  # float32; they are NaN where those of `SamplerOutput` would be
    scores: Tensor  # float32


class Kernels(Protocol):
    """A back end: one of the modules `reference`, `cpu` and `gpu`.

    Activations have the model's dtype, and sums are accumulated in float32.
    """

    def linear(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None = None) -> Linear:
        """Return a linear layer that takes ownership of `weight`, [outputs, inputs].

        `dtype` is the model's, if the weight still has the one that it was stored in.
        """

    def packed_linear(self, weight: PackedWeight, bias: Tensor | None) -> Linear:
        """Return a linear layer that keeps its weight packed. The weight's tensors are contiguous."""

    def experts(self, up: Tensor, down: Tensor, activation: Activation) -> Experts:
        """Return the experts that take ownership of these weights.

        `up` is [experts, 2 * inner, hidden], with the gate's rows first. `down` is [experts, hidden, inner].
        Experts without a gate have an `up` of [experts, inner, hidden]. Those with biases or with a
        `ClampedSwiglu` need `packed_experts`, which takes plain matrices too.
        """

    def packed_experts(
        self, experts: Iterable[Expert], activation: Activation, dtype: torch.dtype
    ) -> Experts:
        """Return experts that keep their weights packed. They are read one by one, to bound the memory."""

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """Return the ids of each token's experts, best first, and their weights, as `Experts` takes them.

        `logits` is [tokens, experts] and contiguous. A token whose logits are NaN gets some valid ids.
        """

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        """Return `x`, [tokens, width], with each row normalized. Its rows may be strided."""

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        """Return activation(x), or if `gated`, activation(left half of each row) * the right half."""

    def rope_store(
        self,
        qkv: Tensor,
        cache: PagedKV | None,
        batch: AttentionMetadata,
        angles: Tensor | None,
        head_norms: HeadNorms | None,
    ) -> None:
        """Apply the rotary embedding to the queries and keys, and store the keys and values in the cache.

        `qkv` is [tokens, heads + 2 * kv_heads, dim], and its queries are changed in place. Without a cache it
        holds only queries. `head_norms` apply before the rotation. `angles` is [positions, rotated] float32,
        with the cosines first and then the sines. Dimension i is paired with i + rotated / 2, and dimensions
        past `rotated` are left as they are. An FP8 cache has no scales, and clamps numbers to its range.

        A head whose value is not finite is stored as a value of zeros and a key of NaN. Kernels multiply a
        masked value by a weight of 0, so a NaN in a value would reach queries that must not see it. A NaN
        in a key reaches only those that do see it. Where the cache's dtype is narrower than that of `qkv`,
        a key or a value that overflows it is stored in the same way.
        """

    def rope_store_latent(
        self, latents: Tensor, cache: PagedKV, batch: AttentionMetadata, angles: Tensor, norm: Norm
    ) -> None:
        """Store each token's one key of latent attention. `latents` is [tokens, dim], and contiguous.

        The first part of a key, which is also its value, gets the RMS norm. The last `rotated` dimensions are
        rotated. If the first part is not finite, it is stored as zeros and the last part as NaN.
        """

    def span_shape(self, group: int) -> SpanShape:
        """Return the span sizes for a model with `group` query heads to each KV head."""

    def attend(
        self,
        queries: Tensor,
        cache: PagedKV,
        batch: AttentionMetadata,
        scale: float,
        window: int,
        softcap: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Return paged attention over the batch's spans, [tokens, heads * the values' dim].

        `queries` is [tokens, heads, dim], and may be strided by token. A query sees the keys of its span up
        to `batch.last_seen`, which may be none of them. If `window` is not 0, it sees none that lie `window`
        or more positions before its own. If `softcap` is not 0, each scaled score becomes
        softcap * tanh(score / softcap). The output of a token that is in no span is undefined.

        `sinks` is [heads] float32. A head's sink is the score of one more key, whose value is zero. It enters
        when the final output is written, and so only once, however the keys are divided among spans.
        """

    def gate(self, x: Tensor, gate: Tensor, sigmoid: bool) -> Tensor:
        """Return x * gate, or x * sigmoid(gate). Both are [tokens, width], and their rows may be strided."""

    def gated_norm(self, x: Tensor, gate: Tensor, norm: Norm, group: int, norm_first: bool) -> Tensor:
        """Return norm(x) * silu(gate) if `norm_first`, and otherwise norm(x * silu(gate)).

        `x` and `gate` are as for `gate`. The RMS norm takes each `group` consecutive columns by themselves.
        """

    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, batch: StateRuns) -> Tensor:
        """Return the convolution of each run's tokens, [tokens, channels], and write its target state.

        The rows of `x` may be strided. `states` is [slots, taps - 1, channels], and a state is the latest
        inputs, oldest first. The output of a token that is in no run is undefined.
        """

    def linear_attention(
        self, qkv: Tensor, controls: Tensor, recurrence: Recurrence, states: Tensor, batch: StateRuns
    ) -> Tensor:
        """Return linear attention over each run's tokens, [tokens, heads * value_dim], and write its target.

        `states` is [slots, heads, key_dim, value_dim] float32. A row of `qkv` has the queries and the keys,
        each [key_heads, key_dim], and then the values, [heads, value_dim]. Mamba-2 calls them C, B and x.
        A row of `controls`, which may be strided, has a number `a` for each head, and for the delta rule
        then a number `b` for each. For each token in turn, a head's state S changes as follows:

            step = softplus(a + step_bias)
            S *= exp(-decay_rate * step)
            delta rule:  S += outer(k, sigmoid(b) * (v - k @ S));  output = q @ S / sqrt(key_dim)
            Mamba-2:     S += outer(k, step * v);                  output = q @ S + skip * v

        The delta rule first divides q and k by sqrt(sum of squares + 1e-6). The output of a token that is in
        no run is undefined.
        """

    def copy_blocks(self, source: Tensor, target: Tensor, pairs: Tensor, filled: Tensor) -> None:
        """Copy the filled slots of some KV blocks, for copy-on-write or for swapping.

        For each (from, to) in `pairs`, [count, 2] int32, and each n in `filled`, [count] int32, this does
        target[:, to, :, :n] = source[:, from, :, :n]. No block is both read and written.

        `source` and `target` are [planes, blocks, heads, block_size, dim], where a plane is one layer's keys
        or values. They may be the same tensor, and one of them may be in pinned host memory.
        """

    def process_logits(self, logits: Logits, processors: LogitsProcessors, tables: ProcessorTables) -> Logits:
        """Apply the processors to raw logits, and return them with `processed` and `lse` set."""

    def top_k(self, logits: Logits, out: TopK) -> None:
        """Write each draw's k tokens with the largest scores, best first."""

    def sample(self, logits: Logits, params: SamplingParams, best: Tensor, out: SamplerOutput) -> None:
        """Sample a token for each draw, and write it with its log-probability.

        The same noise gives the same token in every back end, except at near-ties. `best` is [draws, k]: the
        `scores` from `top_k`, for a k that no draw's `top_k` exceeds. If no draw has one, k may be 0.
        """
