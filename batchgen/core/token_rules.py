"""A request's logit biases, bad words and stop tokens, and the table in which they reach the device."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True, eq=False)
class TokenRules:
    """Rules about particular token ids. Requests with the same options share one object."""

    bias_tokens: np.ndarray  # [biases] int32, rising
    biases: np.ndarray  # [biases] float32: each is added to its token's logit
    stop_tokens: np.ndarray  # [stops] int32, rising; they end a sequence as EOS does, even under `ignore_eos`
    # A bad word is a run of tokens. Its last is banned whenever a sequence ends with all the others.
    word_lengths: np.ndarray  # [words] int32
    word_tokens: np.ndarray  # [sum of the lengths] int32: one word after another

    @classmethod
    def of(
        cls, biases: Mapping[int, float], stop_tokens: Collection[int], bad_words: Collection[Sequence[int]]
    ) -> Self:
        return cls(
            np.array(sorted(biases), np.int32),
            np.array([biases[token] for token in sorted(biases)], np.float32),
            np.array(sorted(set(stop_tokens)), np.int32),
            np.array([len(word) for word in bad_words], np.int32),
            np.array([token for word in bad_words for token in word], np.int32),
        )


NO_RULES = TokenRules.of({}, (), ())


@dataclass(frozen=True)
class TokenRuleTable:
    """Several `TokenRules` in flat arrays, which `RuleTables` in batchgen_kernels.interface describes."""

    starts: np.ndarray  # [sets + 1, 3]: where each set's biases, stop tokens and bad words begin
    bias_tokens: np.ndarray
    biases: np.ndarray
    stop_tokens: np.ndarray
    word_starts: np.ndarray
    word_tokens: np.ndarray

    @classmethod
    def of(cls, sets: Sequence[TokenRules]) -> Self:
        def joined(name: str) -> np.ndarray:
            return np.concatenate([getattr(rules, name) for rules in sets])

        counts = [(len(rules.biases), len(rules.stop_tokens), len(rules.word_lengths)) for rules in sets]
        return cls(
            np.cumsum([(0, 0, 0), *counts], 0),
            joined("bias_tokens"),
            joined("biases"),
            joined("stop_tokens"),
            np.concatenate([[0], joined("word_lengths").cumsum()]),
            joined("word_tokens"),
        )

    @property
    def changes_logits(self) -> np.ndarray:
        """Whether each set has a bias or a bad word, [sets] bool."""
        biases, _, words = np.diff(self.starts, axis=0).T
        return (biases > 0) | (words > 0)


EMPTY_TABLE = TokenRuleTable.of([NO_RULES])
