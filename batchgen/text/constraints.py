"""This module builds the matchers for `--json-schema`, `--regex`, `--choices-file` and `--tool-choice`.

It also hands out the rules about single tokens, which share the choice of the token that ends an answer.
"""

import re
from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from batchgen.core.errors import Refused
from batchgen.core.matcher import Matcher
from batchgen.core.option_files import Entries
from batchgen.core.options import Decoding, Prompting
from batchgen.core.token_rules import TokenRules
from batchgen.text.chat_template import ChatTemplate
from batchgen.text.harmony import Harmony, marker_tokens
from batchgen.text.reasoning import ReasoningParser
from batchgen.text.reasoning_markers import Spelling, find_markers, mentioned_in
from batchgen.text.token_rules import TokenRuleCompiler
from batchgen.text.tokenizer import Tokenizer
from batchgen.text.tool_grammars import CallRule
from batchgen.text.trie import TokenTrie

if TYPE_CHECKING:
    from batchgen.text.answer_checks import AnswerChecks
    from batchgen.text.grammars import GrammarCompiler

_BATCH = 1024


class Constraints:
    """`Constraints` compiles and caches the constraints for one model.

    It lives as long as the model, so a grammar that was compiled for one call is reused by the next.
    `bad_words` are the checkpoint's own. A `legacy` job, which 0.1.0 began, knows neither those nor an
    end-of-turn token.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab: int,
        eos: Collection[int],
        bad_words: Collection[Sequence[int]] = (),
        legacy: bool = False,
    ) -> None:
        self._tokenizer, self._vocab, self._legacy = tokenizer, vocab, legacy
        self._token_rules = TokenRuleCompiler(tokenizer, vocab, () if legacy else bad_words)
        self._end_of_turn = lru_cache(4)(self._find_end_of_turn)
        self._eos = sorted(token for token in eos if 0 <= token < vocab)
        self._trie = lru_cache(2)(self._build_trie)
        self._end = lru_cache(2)(self._find_end)
        self._reasoning = lru_cache(4)(self._build_reasoning)
        markers = marker_tokens(tokenizer, vocab)
        self._harmony = Harmony(tokenizer, markers, vocab, self._eos) if markers else None

    def reasoning(self, prompting: Prompting) -> ReasoningParser | Harmony | None:
        """Return the parser of the model's reasoning, or None if nothing shows that the model reasons."""
        if self._harmony:
            return self._harmony
        templates = (*self._tokenizer.chat_templates.sources.values(), prompting.chat_template or "")
        template = None if prompting.chat is False else self._tokenizer.chat_templates.find(prompting)
        return self._reasoning(mentioned_in(*templates, prompting.prefill or ""), self._end_of_turn(template))

    def token_rules(self, decoding: Decoding, template: ChatTemplate | None) -> TokenRules | None:
        """Return the biases, bad words and stop tokens, if any. `template` is None outside a chat."""
        return self._token_rules.rules(decoding, self._end_of_turn(template))

    def compile(
        self, decoding: Decoding, template: ChatTemplate | None, calls: CallRule | None = None
    ) -> "tuple[Matcher | None, AnswerChecks | None]":
        """Return the matcher for the start of a constrained answer, and the checks for the finished answer.

        Either is None if there is no need for it. `template` is None outside a chat. Matchers are immutable,
        so all rows can share this one.
        """
        if calls is not None:
            end = self._end(template)
            if self._harmony is None:
                return self._grammars.for_calls(calls, end)
            call_end = self._harmony.markers["call"]
            arguments, answer, checks = self._grammars.for_arguments(calls, end, call_end)
            return self._harmony.calls(arguments, answer), checks
        if decoding.json_schema is not None:
            end = self._end(template)
            return self._grammars.for_schema(decoding.json_schema, end)
        if decoding.regex is not None:
            end = self._end(template)
            return self._grammars.for_regex(decoding.regex, end), None
        if decoding.choices_file is None:
            return None, None
        trie = self._trie(decoding.choices_file, self._end(template))
        if trie.longest > decoding.max_tokens:
            raise Refused(f"the longest entry of --choices-file needs --max-tokens {trie.longest}")
        return trie.matcher(), None

    def encode_choices(self, texts: tuple[str, ...], flag: str) -> list[np.ndarray]:
        """Return the token ids of candidate answers. Refuse any that the model cannot write as plain text."""
        if broken := next(filter(re.compile("[\ud800-\udfff]").search, texts), None):
            raise Refused(f"{flag} has {broken!r:.80}, with half of a surrogate pair")
        # The tokenizer needs far more memory than its results do, so a long list goes in batches.
        batches = (texts[start : start + _BATCH] for start in range(0, len(texts), _BATCH))
        encoded = [tokens for batch in batches for tokens in self._tokenizer.encode_following(batch)]
        reserved = {*self._eos, *self._tokenizer.special_tokens}
        for text, tokens in zip(texts, encoded, strict=True):
            ids = tokens.tolist()
            if not ids or max(ids) >= self._vocab or not reserved.isdisjoint(ids):
                raise Refused(f"{flag} has {text!r:.80}, which this model cannot write as ordinary text")
        return encoded

    @cached_property
    def _grammars(self) -> "GrammarCompiler":
        if find_spec("llguidance") is None:
            raise Refused(
                "--json-schema, --regex and --tool-choice need llguidance: "
                "run `pip install --prefer-binary 'llguidance<2'`"
            )
        from batchgen.text.grammars import GrammarCompiler

        return GrammarCompiler(self._tokenizer, self._vocab, self._eos)

    def _build_reasoning(
        self, mentioned: tuple[Spelling, ...], end_of_turn: int | None
    ) -> ReasoningParser | None:
        markers = find_markers(self._tokenizer, self._vocab, mentioned)
        eos = self._eos if end_of_turn is None else [*self._eos, end_of_turn]
        return ReasoningParser(self._tokenizer, markers, self._vocab, eos) if markers else None

    def _build_trie(self, entries: Entries, end: int) -> TokenTrie:
        encoded = self.encode_choices(entries.texts, "--choices-file")
        [context] = self._tokenizer.encode_bare(["a"])
        # A tokenizer may normalize text, for example by composing a letter and its accent. Such entries
        # must still be returned as they were written.
        non_ascii = [
            (text, ids.tolist())
            for text, ids in zip(entries.texts, encoded, strict=True)
            if not text.isascii()
        ]
        decoded = self._tokenizer.decode_after(context.tolist(), [ids for _, ids in non_ascii])
        known = set(entries.texts)
        originals = {
            seen: text for seen, (text, _) in zip(decoded, non_ascii, strict=True) if seen not in known
        }
        return TokenTrie(encoded, end, self._vocab, originals)

    def _find_end_of_turn(self, template: ChatTemplate | None) -> int | None:
        """Return the special token that follows an answer in the template, unless it is an EOS already.

        Fine-tunes often keep their base model's EOS ids, and would then never stop.
        """
        if self._harmony:  # a template may end an answer with `<|end|>`, which also ends the reasoning
            return None
        following = template.end_of_turn_tokens() if template and not self._legacy else []
        token = next((each for each in following if self._tokenizer.decode([each]).strip()), None)
        if token is None or token in self._eos or token >= self._vocab:
            return None
        return token if token in self._tokenizer.special_tokens else None

    def _find_end(self, template: ChatTemplate | None) -> int:
        """Return the token that ends a constrained answer. In a chat, the template's own is preferred."""
        if self._harmony:
            return self._harmony.markers["return"]
        if (end_of_turn := self._end_of_turn(template)) is not None:
            return end_of_turn
        from_template = template.end_of_turn_tokens() if template else []
        for token in (*from_template, self._tokenizer.eos, *self._eos):
            if token is not None and token in self._eos:
                return token
        raise Refused("a constrained answer ends with an end-of-sequence token, and this model has none")
