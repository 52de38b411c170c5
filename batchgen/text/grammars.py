"""This module enforces JSON Schemas, regular expressions and tool calls through llguidance.

It is imported only when a job has such a constraint.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from batchgen.core.errors import Refused
from batchgen.core.matcher import Matcher
from batchgen.text.control_tokens import ALIAS_MARK
from batchgen.text.grammar_trial import GrammarTrials
from batchgen.text.json_position import JsonPosition, plain_length
from batchgen.text.llmatcher_cache import LLMatcherCache, TokenHistory
from batchgen.text.masks import mask_of
from batchgen.text.schema_graph import Schema, SchemaGraph
from batchgen.text.schema_rewrites import Rewritten, rewrite
from batchgen.text.tokenizer import Tokenizer
from batchgen.text.tool_grammars import CallRule, write_grammar

if TYPE_CHECKING:
    from batchgen.text.answer_checks import AnswerChecks

Compiled = tuple["GrammarMatcher", "AnswerChecks | None"]

# If white space is left free, a model may write nothing else until it runs out of tokens.
_ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Either of these options would allow text that the schema rejects.
_EXACT: Any = {"lenient": False, "coerce_one_of": False}
# A slice is a set of tokens that llguidance can allow all at once, without checking each one. Its default
# slices are too coarse for strings with a maxLength.
_SLICES = [
    r"[\x20\x0A\x0D\x09]+",
    *(rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in (3, 6, 10, 15, 20, 30)),
    r'[^"\\\x00-\x1F\x7F]+',
]


class GrammarCompiler:
    """The `GrammarCompiler` turns schemas and patterns into matchers for one vocabulary, and caches them."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, eos: list[int]) -> None:
        self._backend = lru_cache(None)(lambda end: GuidanceBackend(tokenizer, vocab, eos, end))
        # Rows with equal constraints get one matcher, and so share all the states that follow it.
        self.for_schema = lru_cache(1024)(self._for_schema)
        self.for_regex = lru_cache(1024)(self._for_regex)
        self.for_calls = lru_cache(1024)(self._for_calls)
        self.for_arguments = lru_cache(1024)(self._for_arguments)
        self._token_id = tokenizer.token_id

    def _for_schema(self, text: str, end: int) -> Compiled:
        rewritten = self._rewrite(text, "--json-schema", end)
        return self._json_matcher(rewritten.schema, end), _checks({None: (text, rewritten)})

    def _json_matcher(self, schema: Schema, end: int) -> "GrammarMatcher":
        # These options may change the punctuation, and then the text need not be JSON.
        grammar = Grammar(self._backend(end), None if "x-guidance" in schema else json.dumps(schema))
        return grammar.matcher(_grammar_of(schema))

    def _for_regex(self, pattern: str, end: int) -> "GrammarMatcher":
        return self._checked(LLMatcher.grammar_from_regex(pattern), "--regex", end)

    def _for_calls(self, rule: CallRule, end: int) -> Compiled:
        schemas = self._schemas(rule, end)
        parameters = {name: each.schema for name, (_, each) in schemas.items() if name is not None}
        answer = schemas[None][1].schema if None in schemas else None
        write = partial(write_grammar, rule, parameters, answer, json_options=_ONE_LINE | _EXACT)
        with _naming("--tool-choice"):
            # The trial has no vocabulary, so it is given a grammar whose markers are spelled out.
            self._backend(end).check_cost(LLMatcher.grammar_from_lark(write(lambda _marker: None)))
        grammar = LLMatcher.grammar_from_lark(write(self._token_id))
        return self._checked(grammar, "--tool-choice", end), _checks(schemas)

    def _for_arguments(
        self, rule: CallRule, end: int, call_end: int
    ) -> "tuple[dict[str, Matcher], Matcher | None, AnswerChecks | None]":
        """Return a matcher for the arguments of each tool, one for the answer if any, and their checks."""
        schemas = self._schemas(rule, call_end)
        arguments: dict[str, Matcher] = {
            name: self._json_matcher(each.schema, call_end)
            for name, (_, each) in schemas.items()
            if name is not None
        }
        answer = self._json_matcher(schemas[None][1].schema, end) if None in schemas else None
        return arguments, answer, _checks(schemas)

    def _schemas(self, rule: CallRule, end: int) -> dict[str | None, tuple[str, Rewritten]]:
        """Return each tool's schema as text and rewritten, and the answer's under the key None."""
        texts: dict[str | None, str] = {name: json.dumps(each) for name, each in rule.parameters().items()}
        texts |= {} if rule.answer_schema is None else {None: rule.answer_schema}
        return {
            name: (text, self._rewrite(text, f"the tool {name!r:.60}" if name else "--json-schema", end))
            for name, text in texts.items()
        }

    def _rewrite(self, text: str, what: str, end: int) -> Rewritten:
        backend = self._backend(end)

        def find_problem(schema: Schema) -> str | None:
            try:
                grammar = _grammar_of(schema)
            except ValueError as error:
                return _reason(str(error))
            return backend.find_problem(grammar)

        with _naming(what):
            return rewrite(text, find_problem)

    def _checked(self, grammar: str, flag: str, end: int) -> "GrammarMatcher":
        backend = self._backend(end)
        with _naming(flag):
            if problem := backend.find_problem(grammar):
                raise Refused(problem)
        return Grammar(backend, None).matcher(grammar)


@contextmanager
def _naming(what: str) -> Iterator[None]:
    """Put the name of an option before the reason why its grammar is refused."""
    try:
        yield
    except Refused as reason:
        raise Refused(f"{what} is not supported: {reason}") from None


class GuidanceBackend:
    """This holds llguidance's tokenizer and matchers for one vocabulary, with `end` as the only EOS token."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, eos: list[int], end: int) -> None:
        size = max(vocab, tokenizer.size)
        try:
            self.tokenizer = LLTokenizer(
                _literal_tokenizer(tokenizer.as_json()), n_vocab=size, eos_token=end, slices=_SLICES
            )
        except ValueError as error:
            raise Refused(f"this model's tokenizer cannot follow a grammar: {_reason(str(error))}") from None
        # Every row may have its own schema, so waiting rows hold only the grammar's text, and only a few
        # compiled grammars are kept.
        self._start = lru_cache(64)(self._compile)
        self._trials = GrammarTrials()
        self._ll_matchers = LLMatcherCache(self._start, size)
        # Only one EOS is allowed. Otherwise a search would return beams that differ only in their EOS.
        self._allowed = ~mask_of([each for each in eos if each != end], vocab)
        self.plain_tokens: dict[int, int] = {}  # one example token for each class of `classify`

    def check_cost(self, grammar: str) -> None:
        """Raise Refused if a grammar is too costly. This must come before any compiling in this process."""
        if excess := self._trials.problem(grammar):
            raise Refused(excess)

    def find_problem(self, grammar: str) -> str | None:
        """Return llguidance's error or warning for a grammar, or None if it has neither."""
        self.check_cost(grammar)
        ll_matcher = self._start(grammar)
        problem = ll_matcher.get_error() or "; ".join(ll_matcher.get_grammar_warnings())
        return _reason(problem) if problem else None

    def classify(self, token: int) -> int:
        """Return the token's class: its length in characters if it is plain text in a JSON string, or 0."""
        length = plain_length(self.tokenizer.decode_bytes([token]))
        self.plain_tokens.setdefault(length, token)
        return length

    def masks(self, histories: Sequence[TokenHistory]) -> np.ndarray:
        """Return the mask after each history, [histories, words] int32, cut to the model's vocabulary."""
        masks = self._ll_matchers.masks(histories)[:, : len(self._allowed)]
        masks &= self._allowed
        return masks

    def _compile(self, grammar: str) -> LLMatcher:
        ll_matcher = LLMatcher(self.tokenizer, grammar, log_level=0)
        ll_matcher.compute_bitmask()  # a grammar that no text can match fails only at its first mask
        return ll_matcher


@dataclass(eq=False)
class Grammar:
    """A `Grammar` holds what all the states of one schema or pattern have in common."""

    backend: GuidanceBackend
    schema: str | None  # None for a pattern, or for a schema whose output may not be JSON

    def matcher(self, grammar: str) -> "GrammarMatcher":
        """Return the matcher for the start of an answer."""
        history = TokenHistory(grammar)
        return GrammarMatcher(self, None, history, history)

    @cached_property
    def start(self) -> JsonPosition | None:
        """The position at the start of the JSON text, or None if positions are not tracked."""
        if self.schema is None:
            return None
        root = json.loads(self.schema)
        return JsonPosition(SchemaGraph(root).node_for([root]))


@dataclass(frozen=True, slots=True)
class GrammarMatcher(Matcher):
    """This matcher is a state of a grammar. Equal matchers share one mask.

    The mask is the one that llguidance gives for any history that leads to this state. But llguidance does
    not expose its states, so we have to work out which histories are equivalent.

    Under a schema, it follows from llguidance's source that the mask depends only on the `JsonPosition`.
    Where the grammar forces text, it also depends on the last token, because the two are tokenized together.
    Under a pattern, only equal histories are known to be equivalent.
    """

    grammar: Grammar
    position: JsonPosition | None  # None at the start, under a pattern, and once it has grown too large
    # Whatever else the mask depends on: nothing, the last token, or the whole history.
    extra_key: int | TokenHistory | None
    history: TokenHistory = field(compare=False)  # one of the histories that lead to this state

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


def _grammar_of(schema: Schema) -> str:
    return LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=_ONE_LINE, overrides=_EXACT)


def _checks(schemas: Mapping[str | None, tuple[str, Rewritten]]) -> "AnswerChecks | None":
    """Return the checks for those schemas that the grammar does not enforce in full, if there are any."""
    inexact = {key: pair for key, pair in schemas.items() if pair[1].relaxed or pair[1].unknown_formats}
    if not inexact:
        return None
    from batchgen.text.answer_checks import AnswerChecks

    return AnswerChecks(inexact)


def _literal_tokenizer(tokenizer: str) -> str:
    """Return the JSON of a tokenizer, changed so that llguidance can force any text literally.

    llguidance tokenizes the text that a grammar forces, and allows only those tokens. But it does not count
    special tokens as text, nor added tokens in angle brackets such as `<tool_call>` or `<b>`. They are
    renamed here, so that their spellings are split into ordinary tokens. Unicode normalization is removed
    too, since it would alter the forced text.
    """
    parts = json.loads(tokenizer)
    names = {}
    for token in parts["added_tokens"]:
        if token["special"] or (token["content"].startswith("<") and token["content"].endswith(">")):
            names[token["content"]] = name = f"<{ALIAS_MARK}{token['id']}>"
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
    """Return llguidance's error message without the dump of the grammar and parser state that follows it."""
    if message.startswith("NoExtensionBias"):
        return "no text can match it"
    return " ".join(re.split(r"\n\s*(?:\d+ \||<state>)", message)[0].split())[:300]
