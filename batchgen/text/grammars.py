"""JSON Schemas and regular expressions as masks, through llguidance. Only a job that has one imports this."""

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from batchgen.core.errors import Refused
from batchgen.core.matcher import Matcher
from batchgen.text.grammar_history import LLMatcherCache, TokenHistory
from batchgen.text.json_position import JsonPosition, plain_length
from batchgen.text.json_values import SchemaGraph
from batchgen.text.masks import mask_of
from batchgen.text.tokenizer import TEMPLATE_MARK, Tokenizer

# Given a free choice of white space, a model may write nothing else until its tokens run out.
_ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Either of these would let through text that the schema rejects.
_EXACT: Any = {"lenient": False, "coerce_one_of": False}
# Sets of tokens that llguidance can allow as a whole. Its own are too coarse for strings with a maxLength.
_SLICES = [
    r"[\x20\x0A\x0D\x09]+",
    *(rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in (3, 6, 10, 15, 20, 30)),
    r'[^"\\\x00-\x1F\x7F]+',
]


class GrammarCompiler:
    """Compiles grammars for one vocabulary."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, eos: list[int]) -> None:
        self._backend = lru_cache(None)(lambda end: GuidanceBackend(tokenizer, vocab, eos, end))
        # Rows with equal constraints get one matcher, and so share all the states that follow it.
        self.for_schema = lru_cache(1024)(self._for_schema)
        self.for_regex = lru_cache(1024)(self._for_regex)

    def _for_schema(self, schema: str, end: int) -> "GrammarMatcher":
        try:
            grammar = LLMatcher.grammar_from_json_schema(schema, defaults=_ONE_LINE, overrides=_EXACT)
        except ValueError as error:
            raise Refused(f"--json-schema is not supported: {_reason(str(error))}") from None
        self._backend(end).check(grammar, "--json-schema")
        parsed = json.loads(schema, object_hook=_check_exact)
        # These options may change the punctuation, and then the text need not be JSON.
        is_json = not (isinstance(parsed, dict) and "x-guidance" in parsed)
        return Grammar(self._backend(end), schema if is_json else None).matcher(grammar)

    def _for_regex(self, pattern: str, end: int) -> "GrammarMatcher":
        grammar = LLMatcher.grammar_from_regex(pattern)
        self._backend(end).check(grammar, "--regex")
        return Grammar(self._backend(end), None).matcher(grammar)


class GuidanceBackend:
    """A tokenizer as llguidance sees it, with the one EOS that ends an answer."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, eos: list[int], end: int) -> None:
        size = max(vocab, tokenizer.size)
        try:
            self.tokenizer = LLTokenizer(
                _literal_tokenizer(tokenizer.as_json()), n_vocab=size, eos_token=end, slices=_SLICES
            )
        except ValueError as error:
            raise Refused(f"this model's tokenizer cannot follow a grammar: {_reason(str(error))}") from None
        # Every row may bring a schema of its own, so a row that waits holds only the text of its grammar.
        self._start = lru_cache(64)(self._compile)
        self._ll_matchers = LLMatcherCache(self._start, size)
        # One EOS only, or beams that differ in nothing else would fill the set.
        self._allowed = ~mask_of([each for each in eos if each != end], vocab)
        self.plain_tokens: dict[int, int] = {}  # a token of each class

    def check(self, grammar: str, flag: str) -> None:
        ll_matcher = self._start(grammar)
        if complaint := ll_matcher.get_error() or "; ".join(ll_matcher.get_grammar_warnings()):
            raise Refused(f"{flag} is not supported: {_reason(complaint)}")

    def classify(self, token: int) -> int:
        """Return the token's length in characters if it is plain text for a JSON string, or else 0."""
        length = plain_length(self.tokenizer.decode_bytes([token]))
        self.plain_tokens.setdefault(length, token)
        return length

    def masks(self, histories: Sequence[TokenHistory]) -> np.ndarray:
        masks = self._ll_matchers.masks(histories)[:, : len(self._allowed)]
        masks &= self._allowed
        return masks

    def _compile(self, grammar: str) -> LLMatcher:
        ll_matcher = LLMatcher(self.tokenizer, grammar, log_level=0)
        ll_matcher.compute_bitmask()  # a grammar that no text can match fails only now
        return ll_matcher


@dataclass(eq=False)
class Grammar:
    backend: GuidanceBackend
    schema: str | None  # if the text is JSON

    def matcher(self, grammar: str) -> "GrammarMatcher":
        history = TokenHistory(grammar)
        return GrammarMatcher(self, None, history, history)

    @cached_property
    def start(self) -> JsonPosition | None:
        if self.schema is None:
            return None
        root = json.loads(self.schema)
        return JsonPosition(SchemaGraph(root).node_for([root]))


@dataclass(frozen=True, slots=True)
class GrammarMatcher(Matcher):
    """A state of a grammar. Its mask is the one that llguidance gives for any history that leads to it.

    llguidance does not name its states. Under a schema, it follows from its source that a mask depends only
    on the position, and on the last token if text is forced, since that is tokenized along with it.
    Under a pattern, only equal histories are known to be in one state.
    """

    grammar: Grammar
    position: JsonPosition | None  # None at the start, under a pattern, and once it has grown too large
    detail: int | TokenHistory | None  # what else tells states apart: the last token, or the whole history
    history: TokenHistory = field(compare=False)

    def after(self, token: int) -> "GrammarMatcher":
        history = TokenHistory(self.history.grammar, self.history, token)
        position = self.position if self.history.parent else self.grammar.start
        if position is None or position.is_too_large:
            return GrammarMatcher(self.grammar, None, history, history)
        position = position.after(self.grammar.backend.tokenizer.decode_bytes([token]))
        return GrammarMatcher(self.grammar, position, None if position.forces_nothing else token, history)

    @property
    def classifier(self) -> Callable[[int], int] | None:
        return self.grammar.backend.classify if self.position and self.position.lengths else None

    def after_class(self, token_class: int) -> "GrammarMatcher | None":
        position = self.position.after_plain(token_class) if self.position and token_class else None
        if position is None or not position.forces_nothing:
            return None
        token = self.grammar.backend.plain_tokens[token_class]
        return GrammarMatcher(
            self.grammar, position, None, TokenHistory(self.history.grammar, self.history, token)
        )

    def mask(self) -> np.ndarray | None:
        return self.masks([self])[0]

    @classmethod
    def masks(cls, matchers: Sequence[Self]) -> list[np.ndarray | None]:
        masks: dict[TokenHistory, np.ndarray] = {}
        for backend in {each.grammar.backend for each in matchers}:
            histories = list({each.history: None for each in matchers if each.grammar.backend is backend})
            masks.update(zip(histories, backend.masks(histories), strict=True))
        return [masks[each.history] for each in matchers]


def _check_exact(schema: dict[str, Any]) -> dict[str, Any]:
    """Refuses what llguidance takes without complaint, and then lets invalid text through."""

    def number(*names: str, default: float) -> float:
        return next((each for name in names if isinstance(each := schema.get(name), int | float)), default)

    low = number("exclusiveMinimum", "minimum", default=-math.inf)
    high = number("exclusiveMaximum", "maximum", default=math.inf)
    required = schema.get("required")
    if huge := _huge_integer([schema.get("const"), schema.get("enum"), low, high]):
        reason = f"{huge} would be rounded, as would any whole number beyond 2**53; use a string"
    elif "exclusiveMinimum" in schema and low >= 0 and low % 1 == 0 and high < low + 1:
        reason = f"exclusiveMinimum {low} fails in a range this narrow; use a minimum just above it"
    elif "exclusiveMaximum" in schema and high <= 0 and high % 1 == 0 and low > high - 1:
        reason = f"exclusiveMaximum {high} fails in a range this narrow; use a maximum just below it"
    elif number("minProperties", default=0) > 1 + (len(required) if isinstance(required, list) else 0):
        reason = "minProperties could be met by repeating a key; list the keys in required"
    else:
        return schema
    raise Refused(f"--json-schema is not supported: {reason}")


def _huge_integer(value: Any) -> int | None:
    """A whole number in it that a float may not hold."""
    if isinstance(value, list | dict):
        return next(
            filter(None, map(_huge_integer, value.values() if isinstance(value, dict) else value)), None
        )
    return value if isinstance(value, int) and abs(value) > 2**53 else None


def _literal_tokenizer(tokenizer: str) -> str:
    """A tokenizer that spells any text as it is written, in tokens that llguidance counts as text.

    llguidance tokenizes the text that a grammar forces, and allows those tokens only. But it counts no
    control token as text, and no added token in angle brackets, such as `<tool_call>` or `<b>`.
    """
    parts = json.loads(tokenizer)
    names = {}
    for token in parts["added_tokens"]:
        if token["special"] or (token["content"].startswith("<") and token["content"].endswith(">")):
            names[token["content"]] = name = f"<{TEMPLATE_MARK}{token['id']}>"
            token["content"] = name
    model = parts["model"]
    if isinstance(vocab := model["vocab"], dict):
        model["vocab"] = {names.get(piece, piece): token for piece, token in vocab.items()}
    else:
        model["vocab"] = [[names.get(piece, piece), score] for piece, score in vocab]
    if "merges" in model:
        model["merges"] = [
            pair for pair in model["merges"] if names.keys().isdisjoint((*pair, "".join(pair)))
        ]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if normalizer := parts["normalizer"]:
        steps = normalizer.get("normalizers", [normalizer])
        kept = [step for step in steps if step["type"] not in ("NFC", "NFD", "NFKC", "NFKD")]
        if kept != steps:
            parts["normalizer"] = {"type": "Sequence", "normalizers": kept} if kept else None
    return json.dumps(parts)


def _reason(message: str) -> str:
    """llguidance goes on to print the grammar and the parser's state."""
    if message.startswith("NoExtensionBias"):
        return "no text can match it"
    message = message.replace("Enable 'coerce_one_of' option to approximate oneOf with anyOf", "Use anyOf")
    return " ".join(re.split(r"\n\s*(?:\d+ \||<state>)", message)[0].split())[:300]
