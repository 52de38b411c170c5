"""JSON Schemas and regular expressions as masks, through llguidance. Only a job that has one imports this."""

import json
import math
import re
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par

from batchgen.errors import Refused
from batchgen.text.masks import mask_of
from batchgen.text.tokenizer import REAL, Tokenizer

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


class Grammars:
    """Compiles grammars for one vocabulary."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, eos: list[int]) -> None:
        try:
            size = max(vocab, tokenizer.size)
            self._tokenizer = LLTokenizer(
                _literal(tokenizer.as_json()), n_vocab=size, eos_token=eos, slices=_SLICES
            )
        except ValueError as error:
            raise Refused(f"this model's tokenizer cannot follow a grammar: {_reason(str(error))}") from None
        # Every row may bring a schema of its own, so a row that waits holds only the text of its grammar.
        self._start = lru_cache(64)(self._compile)
        self._allowed = lru_cache(4)(lambda end: ~mask_of([each for each in eos if each != end], vocab))
        self._executor = LLExecutor()
        self.behind: set[GrammarWatcher] = set()  # those with tokens that their matchers have not seen

    def for_schema(self, schema: str, end: int) -> "GrammarWatcher":
        try:
            grammar = LLMatcher.grammar_from_json_schema(schema, defaults=_ONE_LINE, overrides=_EXACT)
        except ValueError as error:
            raise Refused(f"--json-schema is not supported: {_reason(str(error))}") from None
        watcher = self._watcher(grammar, end, "--json-schema")
        json.loads(schema, object_hook=_check_exact)
        return watcher

    def for_regex(self, pattern: str, end: int) -> "GrammarWatcher":
        return self._watcher(LLMatcher.grammar_from_regex(pattern), end, "--regex")

    def catch_up(self) -> None:
        """Make the masks of all lanes at once, on several threads."""
        watchers, self.behind = list(self.behind), set()
        matchers = []
        for watcher in watchers:
            watcher.matcher = watcher.matcher or self._start(watcher.grammar).deep_copy()
            watcher.matcher.consume_tokens(watcher.unread)
            watcher.unread.clear()
            matchers.append(watcher.matcher)
        masks = np.empty((len(matchers), -(-self._tokenizer.vocab_size // 32)), np.int32)
        fill_next_token_bitmask_par(self._executor, [(each, at) for at, each in enumerate(matchers)], masks)
        for watcher, matcher, mask in zip(watchers, matchers, masks, strict=True):
            # A matcher that gives up allows EOS, which would pass off an unfinished text as valid.
            allowed = 0 if matcher.is_error() else watcher.allowed
            watcher.bits = mask[: len(watcher.allowed)] & allowed

    def _watcher(self, grammar: str, end: int, flag: str) -> "GrammarWatcher":
        matcher = self._start(grammar)
        if complaint := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            raise Refused(f"{flag} is not supported: {_reason(complaint)}")
        return GrammarWatcher(self, grammar, self._allowed(end))

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # a grammar that no text can match fails only now
        return matcher


@dataclass(slots=True, eq=False)
class GrammarWatcher:
    """Its work is put off until a mask is wanted, which is while the forward pass runs."""

    grammars: Grammars
    grammar: str
    allowed: np.ndarray  # one EOS only, or beams that differ in nothing else would fill the set
    matcher: LLMatcher | None = None
    unread: list[int] = field(default_factory=list)
    bits: np.ndarray | None = None

    def fork(self) -> "GrammarWatcher":
        return replace(self, matcher=self.matcher and self.matcher.deep_copy(), unread=self.unread.copy())

    def push(self, token: int) -> bool:
        self.unread.append(token)
        self.bits = None
        self.grammars.behind.add(self)
        return False

    def mask(self) -> np.ndarray | None:
        if self.bits is None:
            self.grammars.behind.add(self)
            self.grammars.catch_up()
        return self.bits


def _check_exact(schema: dict[str, Any]) -> dict[str, Any]:
    """Refuses what llguidance takes without complaint, and then lets invalid text through."""

    def number(*names: str, default: float) -> float:
        return next((each for name in names if isinstance(each := schema.get(name), int | float)), default)

    low = number("exclusiveMinimum", "minimum", default=-math.inf)
    high = number("exclusiveMaximum", "maximum", default=math.inf)
    required = schema.get("required")
    if huge := _huge([schema.get("const"), schema.get("enum"), low, high]):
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


def _huge(value: Any) -> int | None:
    """A whole number in it that a float may not hold."""
    if isinstance(value, list | dict):
        return next(filter(None, map(_huge, value.values() if isinstance(value, dict) else value)), None)
    return value if isinstance(value, int) and abs(value) > 2**53 else None


def _literal(tokenizer: str) -> str:
    """A tokenizer that spells any text as it is written, in tokens that llguidance counts as text.

    llguidance tokenizes the text that a grammar forces, and allows those tokens only. But it counts no
    control token as text, and no added token in angle brackets, such as `<tool_call>` or `<b>`.
    """
    parts = json.loads(tokenizer)
    names = {}
    for token in parts["added_tokens"]:
        if token["special"] or (token["content"].startswith("<") and token["content"].endswith(">")):
            names[token["content"]] = name = f"<{REAL}{token['id']}>"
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
