"""This module constrains an answer to the entries of `--choices-file`, using a trie of their token ids.

The trie has no node objects. The entries are sorted, so those with a common prefix form a contiguous range,
and each further token narrows that range.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from batchgen.core.matcher import Matcher
from batchgen.text.masks import mask_of


class TrieChildren(NamedTuple):
    """These are the tokens that may follow a prefix, and the range of entries that each one leads to."""

    tokens: np.ndarray  # [children], ascending
    bounds: np.ndarray  # [children + 1]; child i has the entries from bounds[i] up to bounds[i + 1]
    mask: np.ndarray  # the bitmask of `tokens`


class TokenTrie:
    """A `TokenTrie` stores the token ids of all entries, each followed by the EOS token `end`.

    Each entry has a single tokenization, so different beams always spell different entries.
    """

    def __init__(
        self, entries: Sequence[np.ndarray], end: int, vocab: int, originals: Mapping[str, str]
    ) -> None:
        # For entries that the tokenizer normalizes, this maps the decoded text to the text in the file.
        self.originals = originals
        # Big-endian byte strings sort in the same order as the token ids that they encode.
        last = end.to_bytes(4, "big")
        keys = sorted({each.astype(">i4").tobytes() + last for each in entries})
        lengths = np.array([len(each) // 4 for each in keys])
        self._tokens = np.frombuffer(b"".join(keys), ">i4").astype(np.int32)
        self._starts = np.cumsum(lengths) - lengths
        self._vocab = vocab
        self.longest = int(lengths.max())
        self.children = lru_cache(1024)(self._children)

    def matcher(self) -> "TrieMatcher":
        """Return the matcher at the root of the trie."""
        return TrieMatcher(self, 0, len(self._starts), 0)

    def _children(self, low: int, high: int, depth: int) -> TrieChildren:
        tokens, firsts = np.unique(self._tokens[self._starts[low:high] + depth], return_index=True)
        return TrieChildren(tokens, np.append(low + firsts, high), mask_of(tokens, self._vocab))


@dataclass(frozen=True, slots=True)
class TrieMatcher(Matcher):
    """This matcher is a trie node: entries `low` to `high - 1` begin with the `depth` tokens so far."""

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
