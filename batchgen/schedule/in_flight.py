"""The record that the scheduler keeps of a step until its result arrives."""

from dataclasses import dataclass
from typing import Self

import numpy as np

DROPPED = -1  # the `offset` of a draw whose sequence ended after the step was scheduled


@dataclass(frozen=True)
class InFlightStep:
    """The sequence to which each draw of a step belongs. All arrays are [draws], in order of `source`."""

    source: np.ndarray  # the step's token whose logits it uses
    seq: np.ndarray
    table: np.ndarray  # the same as `seq`, or the sequence from which `seq` is about to fork
    offset: np.ndarray  # 0 for a sequence's next token, 1 for the one after it, and so on
    input_token: np.ndarray  # the token that it follows, which may be a draft; undefined after a prompt

    def next_draws(self, max_seqs: int) -> np.ndarray:
        """Return the draw of each sequence's next token, or -1 if it has none, as [max_seqs]."""
        found, draws = np.full(max_seqs, -1), np.flatnonzero(self.offset == 0)
        found[self.seq[draws]] = draws
        return found

    def with_duplicates(self, duplicates: np.ndarray, draws: np.ndarray) -> Self:
        """Return a record in which sequence `duplicates[i]` also draws, from the logits of `draws[i]`."""
        like = np.concatenate([np.arange(len(self.seq)), draws])
        order = np.argsort(like, kind="stable")
        seq, like = np.concatenate([self.seq, duplicates])[order], like[order]
        return type(self)(self.source[like], seq, self.table[like], self.offset[like], self.input_token[like])
