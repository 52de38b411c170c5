"""llguidance's matchers, which compute the mask that follows a history of tokens."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par

SPARE = 256  # matchers that are kept beyond those of one step


@dataclass(slots=True, eq=False)
class History:
    """The tokens of an answer as a linked list, so that a fork copies nothing."""

    grammar: str
    before: "History | None" = None
    token: int = -1  # the last one, unless `before` is None


class MatcherCache:
    """Keeps the matchers of the latest histories. A copy is costly, so a history takes over its parent's."""

    def __init__(self, start: Callable[[str], LLMatcher], vocab: int) -> None:
        self._start, self._words = start, -(-vocab // 32)
        self._executor = LLExecutor()
        self._kept: OrderedDict[History | None, LLMatcher] = OrderedDict()
        self._most = SPARE

    def masks(self, histories: Sequence[History]) -> np.ndarray:
        """Return the mask after each history, [histories, words] int32, computed on several threads."""
        heirs = Counter(history.before for history in histories)
        matchers = []
        for history in histories:
            heirs[history.before] -= 1
            if history.before in self._kept:
                parent = history.before
                matcher = self._kept[parent].deep_copy() if heirs[parent] else self._kept.pop(parent)
                matcher.consume_token(history.token)
            else:
                matcher = self._replay(history)
            matchers.append(matcher)
        masks = np.empty((len(matchers), self._words), np.int32)
        fill_next_token_bitmask_par(self._executor, [(each, at) for at, each in enumerate(matchers)], masks)
        # A matcher that gives up allows EOS, which would pass off an unfinished text as valid.
        masks[[matcher.is_error() for matcher in matchers]] = 0

        self._kept.update(zip(histories, matchers, strict=True))
        self._most = max(self._most, len(matchers) + SPARE)
        while len(self._kept) > self._most:
            self._kept.popitem(last=False)
        return masks

    def _replay(self, history: History) -> LLMatcher:
        tokens = []
        while history.before is not None:
            tokens.append(history.token)
            history = history.before
        matcher = self._start(history.grammar).deep_copy()
        matcher.consume_tokens(tokens[::-1])
        return matcher
