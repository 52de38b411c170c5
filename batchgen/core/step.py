"""The messages between the scheduler and the device: a Step goes one way, and a StepResult comes back."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from batchgen.core.images import Pixels
from batchgen.core.token_rules import EMPTY_TABLE, TokenRuleTable

# The options by which a sequence's next token is chosen, as one NumPy record.
SAMPLING_PARAMS = np.dtype(
    [
        ("temperature", np.float32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("top_k", np.int32),
        ("repetition_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("candidates", np.int32),  # for a beam, how many of the best tokens to return; 0 draws one
        ("top_logprobs", np.int32),  # how many of the likeliest tokens to report
    ]
)

# Attention takes three kernel launches, and each may continue the partial results of those before it. The
# first two read the keys that sequences share. The second also computes the prompts and the pieces of
# split-KV. The last reads each decoding sequence's own keys. A launch is wide if its spans have many queries,
# as in prefill, and narrow if they have few, as in decoding.
WIDE_LAUNCHES = (True, True, False)

# A run is a recurrent layer's unit of work: some consecutive tokens of one sequence. It has four numbers:
#   query   the index in the step of its first token
#   count   the number of tokens, which may be 0 in a continued run
#   source  the slot of the state that it starts from, or one of the two values below
#   target  the slot to which the state after its last token is written
# Sequence i keeps its state in slot i, and the slots from `max_seqs` on hold the states of shared prefixes.
# A run and the continued ones after it form a chain. No chain reads a slot that another one writes.
ZERO_STATE = -1  # The run begins a sequence.
CONTINUED = -2  # The run goes on from the tokens and the state at which the run before it ended.


@dataclass(frozen=True)
class SchedulerConfig:
    """The capacities of a runner, which are all that the scheduler knows of the model and the machine."""

    blocks: int  # the size of the pool; ids start at 1, since block 0 takes the writes of padding tokens
    block_size: int
    max_seqs: int
    token_budget: int  # the most tokens in a step; at least `max_seqs`
    max_length: int
    eos: tuple[int, ...]
    wide_span: int  # the most tokens in a span of a wide launch
    narrow_span: int  # the most tokens in a span of a narrow launch
    min_shared: int  # a common prefix with fewer keys than this is read by each sequence for itself
    swap_blocks: int = 0  # the blocks of swap space in host memory
    swap_cost: float = 0.0  # the tokens that can be computed while one block is swapped out and back in
    draft_tokens: int = 0  # a step with fewer tokens than this is filled up with draft tokens
    copy_partial_blocks: bool = False  # prompts also share the part of a block that they have in common
    overlap_scheduling: bool = False  # each step is scheduled while the one before it runs, if it can be
    pieces: int = 0  # split-KV cuts long sequences so that a step has about this many spans; 0 turns it off
    min_piece: int = 256  # the fewest keys in such a piece
    short_length: int = 0  # LongRoPE uses its long factors for sequences longer than this; 0 without it
    deterministic: bool = False  # a token's results must not depend on the rest of its step

    # Layers form KV cache groups, and a sequence has a block table for each. The first group keeps every
    # block. The others hold sliding-window layers, and free the blocks that their window has left.
    window_groups: int = 0
    window: int = 0  # the keys that a query sees in those groups, its own included

    recurrent: bool = False  # some layers keep a state of fixed size for each sequence
    saved_states: int = 0  # the slots for the states of shared prefixes
    swap_states: int = 0  # the slots of swap space for states in host memory

    block_bytes: int = 0  # the memory of one block
    state_bytes: int = 0  # the memory of one slot for a recurrent state

    @property
    def groups(self) -> int:
        """The number of KV cache groups."""
        return 1 + self.window_groups

    @property
    def table_width(self) -> int:
        """The most entries in a block table."""
        return min(-(-self.max_length // self.block_size), self.blocks)

    @property
    def image_tokens(self) -> int:
        """The size of the encoder cache in tokens, apart from the images of prompts that are in prefill."""
        return 2 * self.token_budget

    @property
    def max_state_runs(self) -> int:
        """The most runs that recurrent layers can get in one step."""
        return 2 * self.max_seqs + self.saved_states


@dataclass(frozen=True)
class Move:
    """Copies of blocks or of recurrent states: on the device, out to swap space, or back in."""

    kind: Literal["copy", "out", "in"]
    pairs: np.ndarray  # [count, 2]: from, to; within one move, nothing is both read and written
    filled: np.ndarray | None = None  # [count]: the leading slots of each block to copy; None copies all
    of_states: bool = False  # the pairs are slots of recurrent states, and not blocks


@dataclass(frozen=True)
class SamplingBatch:
    """The draws of a step. A draw uses one token's logits to sample, score or rank the next token.

    All arrays are [draws], in order of `source`.
    """

    source: np.ndarray  # the step's token whose logits it uses; the samples of a prompt use the same one
    table: np.ndarray  # the block table that holds the sequence's tokens so far
    length: np.ndarray  # the number of those tokens
    prompt_length: np.ndarray
    noise: np.ndarray  # int64: the seed of the draw's randomness
    no_eos: np.ndarray  # bool: the sequence may not end yet
    target: np.ndarray  # the token whose log-probability is wanted, or -1 for the sampled one
    params: np.ndarray  # SAMPLING_PARAMS
    rules: np.ndarray | None = None  # the draw's set in `rule_table` (0 is empty), or None if all are 0
    rule_table: TokenRuleTable = EMPTY_TABLE  # the sets of logit biases, bad words and stop tokens


@dataclass(frozen=True)
class Masks:
    """The tokens that constraints allow in some draws. Draws with the same mask share a row of `bits`."""

    draws: np.ndarray  # [count], rising
    rows: np.ndarray  # [count]: the draw's row of `bits`, or ~token if only that token is allowed
    bits: np.ndarray  # [masks, words] int32, lowest bit first; tokens past the last word are not allowed


class ImagePlace(NamedTuple):
    """Some consecutive tokens of one image, in a step."""

    image: int  # the number by which the encoder cache knows it
    first: int  # the index of the first of them among the image's tokens
    queries: np.ndarray  # their indices in the step


@dataclass(frozen=True)
class ImageBatch:
    """What images add to a step. The vision tower's output for each is kept in the encoder cache."""

    new: dict[int, Pixels]  # the images to encode, by their numbers
    kept: frozenset[int] | None  # if there are any, all that the encoder cache is to hold afterwards
    places: list[ImagePlace]
    rope_positions: np.ndarray  # [3, tokens]: M-RoPE's time, row and column; without it, `positions`
    last_keys: np.ndarray  # [tokens]: the last position that each sees, where an image's tokens see ahead


@dataclass(frozen=True)
class Step:
    """One forward pass. Every array is a snapshot, which the scheduler does not change afterwards."""

    moves: tuple[Move, ...]  # these are done first, in order
    # [count, 2]: an index into the flattened block tables, [groups, max_seqs, table_width], and its new block
    table_changes: np.ndarray
    tokens: np.ndarray  # [tokens]
    positions: np.ndarray  # [tokens]
    is_long: np.ndarray  # [tokens] bool: the token's sequence is longer than `short_length`
    slots: np.ndarray  # [groups, tokens]: where its key and value are stored, as block * block_size + offset
    spans: tuple[np.ndarray, ...]  # [count, 8] for each launch of attention; see batchgen_kernels.interface
    draws: SamplingBatch
    state_runs: np.ndarray | None = None  # [count, 4] int32, if the model has recurrent layers
    images: ImageBatch | None = None  # in every step from the first request with an image on


@dataclass(frozen=True)
class Ranking:
    """The best tokens of each draw, best first. All are [draws, k], for the largest k asked for."""

    tokens: np.ndarray
    logprobs: np.ndarray  # under the model itself
    scores: np.ndarray  # log-probabilities after penalties and masks


@dataclass(frozen=True)
class StepResult:
    """The outcome of each draw of a step."""

    tokens: np.ndarray  # [draws]; a beam uses `candidates` instead
    logprobs: np.ndarray  # [draws], under the model itself; NaN if its logits were not finite
    stuck: np.ndarray  # [draws] bool: no token has a finite score, as when masks left none
    candidates: Ranking | None = None  # by score, if any draw is a beam's
    top_logprobs: Ranking | None = None  # by log-probability, if any draw asked


class Runner(Protocol):
    """The device, as the engine sees it. `forward` and `sample` may return before their work is done."""

    @property
    def config(self) -> SchedulerConfig: ...

    def forward(self, step: Step) -> None: ...

    def sample(self, draws: SamplingBatch, masks: Masks | None) -> None: ...

    def wait(self) -> StepResult: ...
