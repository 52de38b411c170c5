"""The token rules of the running sequences: their logit biases, bad words and stop tokens."""

import numpy as np

from batchgen.core.token_rules import EMPTY_TABLE, NO_RULES, TokenRules, TokenRuleTable


class RuleSets:
    """Holds each distinct `TokenRules` of the running sequences once, in a table for the device.

    The table is built again only when a sequence brings rules that it lacks, and sets that are no longer in
    use are dropped then. A step keeps the table that it was built with.
    """

    def __init__(self, max_seqs: int) -> None:
        self.index = np.zeros(max_seqs, np.intp)  # each sequence's set in `table`; set 0 is empty
        self.table = EMPTY_TABLE
        self._sets = {NO_RULES: 0}
        self._stops = np.zeros(0, np.int64)  # set << 32 | token for each stop token, rising

    def open(self, seqs: np.ndarray, rules: list[TokenRules | None], owner: np.ndarray) -> None:
        """Give sequence `seqs[i]` the rules `rules[owner[i]]`."""
        sets = self._sets
        size = len(sets)
        self.index[seqs] = np.array([sets.setdefault(each or NO_RULES, len(sets)) for each in rules])[owner]
        if len(sets) > size:
            self._rebuild()

    def close(self, seqs: np.ndarray) -> None:
        self.index[seqs] = 0

    def is_stop_token(self, seqs: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Return whether each token is a stop token of its sequence. `seqs` is broadcast to `tokens`."""
        if not len(self._stops):
            return np.zeros(tokens.shape, bool)
        wanted = self.index[seqs] << 32 | tokens
        return self._stops.take(self._stops.searchsorted(wanted), mode="clip") == wanted

    def _rebuild(self) -> None:
        used, known = np.union1d(self.index, [0]), list(self._sets)
        self.index = used.searchsorted(self.index)
        self._sets = {known[old]: new for new, old in enumerate(used.tolist())}
        self.table = table = TokenRuleTable.of(list(self._sets))
        self._stops = np.arange(len(used)).repeat(np.diff(table.starts[:, 1])) << 32 | table.stop_tokens
