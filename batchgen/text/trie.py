"""`--choices-file`: a trie over the tokens of many strings.

It has no nodes. The entries are sorted, so those that share a beginning are a range, and a token narrows it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from batchgen.core.matcher import Matcher
from batchgen.text.masks import mask_of


class TrieChildren(NamedTuple):
    tokens: np.ndarray  # [branches] that may come next, in order
    bounds: np.ndarray  # [branches + 1] of their ranges of entries
    mask: np.ndarray


class TokenTrie:
    """Each entry has one spelling in tokens, ending with `end`, so distinct beams are distinct entries."""

    def __init__(
        self, entries: Sequence[np.ndarray], end: int, vocab: int, originals: Mapping[str, str]
    ) -> None:
        self.originals = originals  # the entries whose tokens decode to another text, by that text
        # Big-endian bytes sort as their numbers do.
        last = end.to_bytes(4, "big")
        keys = sorted({each.astype(">i4").tobytes() + last for each in entries})
        lengths = np.array([len(each) // 4 for each in keys])
        self._tokens = np.frombuffer(b"".join(keys), ">i4").astype(np.int32)
        self._starts = np.cumsum(lengths) - lengths
        self._vocab = vocab
        self.longest = int(lengths.max())
        self.children = lru_cache(1024)(self._children)

    def matcher(self) -> "TrieMatcher":
        return TrieMatcher(self, 0, len(self._starts), 0)

    def _children(self, low: int, high: int, depth: int) -> TrieChildren:
        tokens, firsts = np.unique(self._tokens[self._starts[low:high] + depth], return_index=True)
        return TrieChildren(tokens, np.append(low + firsts, high), mask_of(tokens, self._vocab))


@dataclass(frozen=True, slots=True)
class TrieMatcher(Matcher):
    """The entries from `low` up to `high` begin with the sequence's `depth` tokens."""

    trie: TokenTrie
    low: int
    high: int
    depth: int

    def after(self, token: int) -> "TrieMatcher":
        children = self.trie.children(self.low, self.high, self.depth)
        at = int(children.tokens.searchsorted(token))
        low, high = children.bounds[at : at + 2].tolist()
        return TrieMatcher(self.trie, low, high, self.depth + 1)

    def mask(self) -> np.ndarray:
        return self.trie.children(self.low, self.high, self.depth).mask
