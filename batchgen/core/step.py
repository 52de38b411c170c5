"""What passes between the scheduler and the device: a Step goes one way, and a StepResult comes back."""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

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

# Attention takes three launches, each of which may continue the results of those before it.
# The first two read keys that sequences share; the second also has the prompts, and the pieces of long
# sequences; the last has single tokens.
WIDE_LAUNCHES = (True, True, False)


@dataclass(frozen=True)
class SchedulerConfig:
    """What a runner can do, which is all that the scheduler knows of the model and the machine."""

    blocks: int  # in the pool. Their ids start at 1: block 0 takes the writes of padding tokens
    block_size: int
    max_seqs: int
    token_budget: int  # in one step; at least `seqs`
    max_length: int
    eos: tuple[int, ...]
    wide_span: int  # most queries in a span of a wide launch
    narrow_span: int
    min_shared: int  # fewer common keys than this are read by each sequence for itself
    swap_blocks: int = 0  # in host memory
    swap_cost: float = 0.0  # tokens that can be computed while one block goes to the host and back
    draft_tokens: int = 0  # a step of fewer tokens is filled up to so many with guesses
    copy_partial_blocks: bool = False  # prompts share even the part of a block that they have in common
    overlap_scheduling: bool = (
        False  # each step is planned while the one before it runs, where that can be done
    )
    pieces: int = 0  # long sequences' keys are cut up, so that a step has about this many spans; 0 is never
    min_piece: int = 256
    # LongRoPE rotates all of a sequence's keys differently once it is longer than this. 0 is never.
    short_length: int = 0

    @property
    def table_width(self) -> int:
        return min(-(-self.max_length // self.block_size), self.blocks)


@dataclass(frozen=True)
class Move:
    """Blocks to copy: within the pool, out to host memory, or back in."""

    kind: Literal["copy", "out", "in"]
    pairs: np.ndarray  # [count, 2]: from, to
    filled: np.ndarray | None = None  # [count]: only so many first slots need copying; None is all


@dataclass(frozen=True)
class SamplingBatch:
    """The tokens to choose after a step. All are [draws], in order of `source`."""

    source: np.ndarray  # the step's token whose logits are used; a prompt's samples share one
    table: np.ndarray  # the block table that holds the tokens so far
    length: np.ndarray  # how many those are
    prompt_length: np.ndarray
    noise: np.ndarray  # int64
    no_eos: np.ndarray  # bool
    target: np.ndarray  # the token whose log-probability is wanted, or -1 for the chosen one
    params: np.ndarray  # SAMPLING_PARAMS


@dataclass(frozen=True)
class Masks:
    """The tokens that some draws are confined to. SamplingBatch with the same mask share a row of `bits`."""

    draws: np.ndarray  # [count], rising
    rows: np.ndarray  # [count]: the draw's row of `bits`; or ~token, if only that token is allowed
    bits: np.ndarray  # [masks, words] int32, lowest bit first; tokens past the last word are not allowed


@dataclass(frozen=True)
class Step:
    """One forward pass. Every array is a snapshot, which the scheduler never touches again."""

    moves: tuple[Move, ...]  # done first, in order
    table_changes: np.ndarray  # [count, 2]: sequence * table_width + place, block
    tokens: np.ndarray  # [tokens]
    positions: np.ndarray  # [tokens]
    is_long: np.ndarray  # [tokens] bool: its sequence is longer than `short_length`
    slots: np.ndarray  # [tokens]: block * block_size + offset
    spans: tuple[np.ndarray, ...]  # for each launch, [count, 8]: see batchgen_kernels.interface
    draws: SamplingBatch


@dataclass(frozen=True)
class Ranking:
    """The best tokens of each draw, best first. All are [draws, k], for the largest k asked for."""

    tokens: np.ndarray
    logprobs: np.ndarray  # under the model itself
    scores: np.ndarray  # log-probabilities after penalties and masks


@dataclass(frozen=True)
class StepResult:
    """What came of each draw."""

    tokens: np.ndarray  # [draws]; of no use for a beam
    logprobs: np.ndarray  # [draws], under the model itself; NaN if its logits were not finite
    stuck: np.ndarray  # [draws] bool: no token has a finite score, as when masks left none
    candidates: Ranking | None = None  # by score, if any draw is a beam's
    top_logprobs: Ranking | None = None  # by log-probability, if any draw asked


class Runner(Protocol):
    """The device. Its first two methods may return before their work is done."""

    @property
    def config(self) -> SchedulerConfig: ...

    def forward(self, step: Step) -> None: ...

    def sample(self, draws: SamplingBatch, masks: Masks | None) -> None: ...

    def wait(self) -> StepResult: ...
