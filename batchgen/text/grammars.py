"""JSON Schemas and regular expressions as masks, through llguidance. Only a job that has one imports this."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from batchgen.errors import Refused
from batchgen.text.masks import mask_of
from batchgen.text.tokenizer import Tokenizer

# Given a free choice of white space, a model may write nothing else until its tokens run out.
_ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Either of these would let through text that the schema rejects.
_EXACT: Any = {"lenient": False, "coerce_one_of": False}


class Grammars:
    """Compiles grammars for one vocabulary."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, eos: list[int]) -> None:
        self._vocab, self._eos = vocab, eos
        try:
            size = max(vocab, tokenizer.size)
            self._tokenizer = LLTokenizer(tokenizer.as_json(), n_vocab=size, eos_token=eos)
        except ValueError as error:
            raise Refused(f"this model's tokenizer cannot follow a grammar: {_reason(str(error))}") from None
        # Every row may bring a schema of its own, so a row that waits holds only the text of its grammar.
        self.start = lru_cache(64)(self._compile)
        self._allowed = lru_cache(4)(lambda end: ~mask_of([each for each in eos if each != end], vocab))

    def for_schema(self, schema: str, end: int) -> "GrammarWatcher":
        try:
            grammar = LLMatcher.grammar_from_json_schema(schema, defaults=_ONE_LINE, overrides=_EXACT)
        except ValueError as error:
            raise Refused(f"--json-schema is not supported: {_reason(str(error))}") from None
        return self._watcher(grammar, end, "--json-schema")

    def for_regex(self, pattern: str, end: int) -> "GrammarWatcher":
        return self._watcher(LLMatcher.grammar_from_regex(pattern), end, "--regex")

    def _watcher(self, grammar: str, end: int, flag: str) -> "GrammarWatcher":
        matcher = self.start(grammar)
        if complaint := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            raise Refused(f"{flag} is not supported: {_reason(complaint)}")
        return GrammarWatcher(self, grammar, self._allowed(end))

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # a grammar that no text can match fails only now
        return matcher


@dataclass(slots=True)
class GrammarWatcher:
    """Its work is put off until a mask is wanted, which is while the forward pass runs."""

    grammars: Grammars
    grammar: str
    allowed: np.ndarray  # one EOS only, or beams that differ in nothing else would fill the set
    matcher: LLMatcher | None = None
    unread: list[int] = field(default_factory=list)

    def fork(self) -> "GrammarWatcher":
        matcher = self.matcher and self.matcher.deep_copy()
        return GrammarWatcher(self.grammars, self.grammar, self.allowed, matcher, self.unread.copy())

    def push(self, token: int) -> bool:
        self.unread.append(token)
        return False

    def mask(self) -> np.ndarray:
        if self.matcher is None:
            self.matcher = self.grammars.start(self.grammar).deep_copy()
        if self.unread:
            self.matcher.consume_tokens(self.unread)
            self.unread.clear()
        bits = np.frombuffer(self.matcher.compute_bitmask(), np.int32, len(self.allowed))
        # A matcher that gives up allows EOS, which would pass off an unfinished text as valid.
        return np.zeros_like(bits) if self.matcher.is_error() else bits & self.allowed


def _reason(message: str) -> str:
    """llguidance goes on to print the grammar and the parser's state."""
    return " ".join(re.split(r"\n\s*(?:\d+ \||<state>)", message)[0].split())[:300]
