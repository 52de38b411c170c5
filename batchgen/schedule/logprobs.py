"""The per-token log-probabilities of running sequences, kept in arrays so that a step makes no objects."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from batchgen.core.records import Logprobs
from batchgen.core.step import StepResult

PAGE = 32  # tokens whose entries are collected side by side, before they are set aside together


class Page(NamedTuple):
    """The entries of some consecutive tokens. Pages form a linked list, so a fork does not copy them."""

    entries: np.ndarray
    before: Page | None


class LogprobStore:
    """Holds an entry for each generated token of the sequences that asked for log-probabilities.

    An entry is a row of float32: the token's own log-probability, and then for each of the likeliest
    tokens its id (as the bits of an int32) and its log-probability.
    """

    def __init__(self, seqs: int) -> None:
        self.wanted = np.zeros(seqs, bool)
        self._recent = np.zeros((seqs, PAGE, 1), np.float32)  # token i's entry is at i % PAGE
        self._pages = np.full(seqs, None, object)

    def close(self, seqs: np.ndarray) -> None:
        self._pages[seqs] = None

    def append(self, seqs: np.ndarray, places: np.ndarray, entries: np.ndarray) -> None:
        """Store the entry of each sequence's generated token number `places`."""
        self._reserve(entries.shape[1])
        self._recent[seqs, places % PAGE, : entries.shape[1]] = entries
        for seq in seqs[places % PAGE == PAGE - 1].tolist():
            self._pages[seq] = Page(self._recent[seq].copy(), self._pages[seq])

    def fork(self, parents: np.ndarray, children: np.ndarray) -> None:
        self._recent[children], self._pages[children] = self._recent[parents], self._pages[parents]

    def entries(self, seq: int, count: int, top: int, last: np.ndarray | None = None) -> np.ndarray:
        """Return the entries of a sequence's `count` tokens and then `last`, with `top` alternatives."""
        width, parts, page = 1 + 2 * top, [], self._pages[seq]
        if last is not None:
            self._reserve(last.shape[1])
            parts.append(last[:, :width])
        parts.append(self._recent[seq, : count % PAGE, :width])
        while page is not None:
            parts.append(page.entries[:, :width])
            page = page.before
        return np.concatenate(parts[::-1])

    def restore(self, seq: int, entries: np.ndarray) -> None:
        """Give an empty sequence the entries that it had before a preemption."""
        paged = len(entries) // PAGE * PAGE
        self._pages[seq] = Page(entries[:paged], None)
        self._reserve(entries.shape[1])
        self._recent[seq, : len(entries) - paged, : entries.shape[1]] = entries[paged:]

    def _reserve(self, width: int) -> None:
        if (missing := width - self._recent.shape[2]) > 0:
            self._recent = np.pad(self._recent, ((0, 0), (0, 0), (0, missing)))


def entries_of(result: StepResult, draws: np.ndarray, logprobs: np.ndarray) -> np.ndarray:
    """Return an entry for each of some draws, whose chosen tokens have these log-probabilities."""
    top = result.top_logprobs
    entries = np.empty((len(draws), 1 + (2 * top.tokens.shape[1] if top else 0)), np.float32)
    entries[:, 0] = logprobs
    if top:
        entries.view(np.int32)[:, 1::2] = top.tokens.take(draws, axis=0)
        entries[:, 2::2] = top.logprobs.take(draws, axis=0)
    return entries


def entries_from(details: Logprobs) -> np.ndarray:
    """Return the entries that `logprobs_of` would turn into `details`."""
    entries = np.empty((len(details.own), 1 + 2 * details.top_tokens.shape[1]), np.float32)
    entries[:, 0], entries[:, 2::2] = details.own, details.top_logprobs
    entries.view(np.int32)[:, 1::2] = details.top_tokens
    return entries


def logprobs_of(entries: np.ndarray) -> Logprobs:
    return Logprobs(entries[:, 0], entries.view(np.int32)[:, 1::2], entries[:, 2::2])
