"""This module computes token masks with llguidance's `LLMatcher`s, and caches them between steps."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par

SPARE_MATCHERS = 256  # how many are cached in addition to those of the largest step


@dataclass(slots=True, eq=False)
class TokenHistory:
    """A `TokenHistory` holds an answer's tokens as a linked list, so that a fork copies nothing."""

    grammar: str
    parent: "TokenHistory | None" = None
    token: int = -1  # the last token; the empty history, which has no parent, has none


class LLMatcherCache:
    """This cache holds the `LLMatcher` of each recent history.

    An `LLMatcher` is mutable and costly to copy. So the last child of a history takes over its parent's, and
    only the other children get copies. If the parent is not cached, the history is replayed from its start.
    """

    def __init__(self, start: Callable[[str], LLMatcher], vocab: int) -> None:
        self._start, self._words = start, -(-vocab // 32)
        self._executor = LLExecutor()
        self._cached: OrderedDict[TokenHistory | None, LLMatcher] = OrderedDict()
        self._capacity = SPARE_MATCHERS

    def masks(self, histories: Sequence[TokenHistory]) -> np.ndarray:
        """Return the mask after each history, [histories, words] int32, computed on several threads."""
        children_left = Counter(history.parent for history in histories)
        ll_matchers = []
        for history in histories:
            children_left[history.parent] -= 1
            if history.parent in self._cached:
                parent = history.parent
                ll_matcher = (
                    self._cached[parent].deep_copy() if children_left[parent] else self._cached.pop(parent)
                )
                ll_matcher.consume_token(history.token)
            else:
                ll_matcher = self._replay(history)
            ll_matchers.append(ll_matcher)
        masks = np.empty((len(ll_matchers), self._words), np.int32)
        fill_next_token_bitmask_par(
            self._executor, [(each, at) for at, each in enumerate(ll_matchers)], masks
        )
        # After an error an `LLMatcher` allows EOS, which would make an unfinished text look valid.
        masks[[ll_matcher.is_error() for ll_matcher in ll_matchers]] = 0

        self._cached.update(zip(histories, ll_matchers, strict=True))
        self._capacity = max(self._capacity, len(ll_matchers) + SPARE_MATCHERS)
        while len(self._cached) > self._capacity:
            self._cached.popitem(last=False)
        return masks

    def _replay(self, history: TokenHistory) -> LLMatcher:
        """Return a new `LLMatcher` that has consumed all the tokens of a history."""
        tokens = []
        while history.parent is not None:
            tokens.append(history.token)
            history = history.parent
        ll_matcher = self._start(history.grammar).deep_copy()
        ll_matcher.consume_tokens(tokens[::-1])
        return ll_matcher
