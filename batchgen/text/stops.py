"""Stop strings. They are matched on text, so they may begin and end inside a token."""

from dataclasses import dataclass, replace

from batchgen.text.tokenizer import BROKEN, CONTEXT, Tokenizer


class Stops:
    """Some stop strings, shared by all the lanes that use them."""

    def __init__(self, tokenizer: Tokenizer, strings: tuple[str, ...]) -> None:
        self._tokenizer, self._strings = tokenizer, strings
        self._last_characters = {BROKEN, *(string[-1] for string in strings)}
        self._suspects: dict[int, bool] = {}
        self.reach = max(len(string.encode()) for string in strings)  # a token has a byte at least

    def may_end_in(self, token: int) -> bool:
        """Most tokens cannot complete a stop string, and cost one lookup."""
        if (known := self._suspects.get(token)) is None:
            # Twice, since a text's first token may lose its leading space.
            known = not self._last_characters.isdisjoint(self._tokenizer.decode([token, token]))
            self._suspects[token] = known
        return known

    def find(self, context: list[int], tokens: list[int]) -> tuple[str, str] | None:
        """The text before the earliest stop string that the last token completes, and that string."""
        text, before = self._tokenizer.decode_after(context, [tokens, tokens[:-1]])
        settled = len(before.rstrip(BROKEN))
        matches = [(text.find(string, max(settled - len(string) + 1, 0)), string) for string in self._strings]
        start, string = min((match for match in matches if match[0] >= 0), default=(-1, ""))
        return (text[:start], string) if start >= 0 else None

    def ends(self, recent: tuple[int, ...], generated: int) -> bool:
        """Whether the last of `recent` completes one. The last `generated` of them are not the prompt's."""
        text = self._tokenizer.decode(recent)
        if BROKEN not in text and not any(string in text for string in self._strings):
            return False
        tokens = self._tokenizer.from_whole_character(list(recent))
        own = min(generated, self.reach)
        return self.find(tokens[:-own], tokens[-own:]) is not None


@dataclass(slots=True)
class StopWatcher:
    """Remembers a bounded tail, so a step costs the same however long the completion is."""

    stops: Stops
    recent: tuple[int, ...]  # at first, the end of the prompt
    min_tokens: int
    generated: int = 0

    def fork(self) -> "StopWatcher":
        return replace(self)

    def push(self, token: int) -> bool:
        self.recent = (*self.recent[-self.stops.reach - CONTEXT :], token)
        self.generated += 1
        if self.generated < self.min_tokens or not self.stops.may_end_in(token):
            return False
        return self.stops.ends(self.recent, self.generated)

    def mask(self) -> None:
        return None
