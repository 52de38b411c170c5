"""llguidance's matchers, which compute the mask that follows a history of tokens."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par

SPARE = 256  # matchers that are kept beyond those of one step


@dataclass(slots=True, eq=False)
class TokenHistory:
    """The tokens of an answer as a linked list, so that a fork copies nothing."""

    grammar: str
    parent: "TokenHistory | None" = None
    token: int = -1  # the last one, unless `before` is None


class LLMatcherCache:
    """Keeps the matchers of the latest histories. A copy is costly, so a history takes over its parent's."""

    def __init__(self, start: Callable[[str], LLMatcher], vocab: int) -> None:
        self._start, self._words = start, -(-vocab // 32)
        self._executor = LLExecutor()
        self._cached: OrderedDict[TokenHistory | None, LLMatcher] = OrderedDict()
        self._capacity = SPARE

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
        # A matcher that gives up allows EOS, which would pass off an unfinished text as valid.
        masks[[ll_matcher.is_error() for ll_matcher in ll_matchers]] = 0

        self._cached.update(zip(histories, ll_matchers, strict=True))
        self._capacity = max(self._capacity, len(ll_matchers) + SPARE)
        while len(self._cached) > self._capacity:
            self._cached.popitem(last=False)
        return masks

    def _replay(self, history: TokenHistory) -> LLMatcher:
        tokens = []
        while history.parent is not None:
            tokens.append(history.token)
            history = history.parent
        ll_matcher = self._start(history.grammar).deep_copy()
        ll_matcher.consume_tokens(tokens[::-1])
        return ll_matcher
