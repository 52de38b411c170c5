"""This module turns `--logit-bias`, `--bad-word` and `--stop-token-id` into rules about token ids.

It adds the checkpoint's own bad words, and in a chat the token with which the template ends a turn.
"""

from collections.abc import Collection, Sequence
from functools import lru_cache

from batchgen.core.errors import Refused
from batchgen.core.options import Decoding
from batchgen.core.token_options import TOKEN_ID
from batchgen.core.token_rules import TokenRules
from batchgen.text.tokenizer import Tokenizer

MAX_WORD_LENGTH = 1000  # characters


class TokenRuleCompiler:
    """`TokenRuleCompiler` makes the `TokenRules` of one model. Rows with equal options get one object."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, bad_words: Collection[Sequence[int]]) -> None:
        self._tokenizer, self._vocab = tokenizer, vocab
        # A word with an id that the model lacks can never occur.
        self._own_words = [tuple(word) for word in bad_words if all(0 <= each < vocab for each in word)]
        self._compiled = lru_cache(256)(self._compile)
        self._words = lru_cache(16)(self._encode_words)

    def rules(self, decoding: Decoding, end_of_turn: int | None) -> TokenRules | None:
        """Return the rules for these options, or None if there are none. `end_of_turn` acts as an EOS."""
        stop_tokens = decoding.stop_token_id
        if end_of_turn is not None and not decoding.ignore_eos:
            stop_tokens += (end_of_turn,)
        if not (decoding.logit_bias or decoding.bad_word or stop_tokens or self._own_words):
            return None
        return self._compiled(tuple(decoding.logit_bias.items()), decoding.bad_word, stop_tokens)

    def _compile(
        self,
        named_biases: tuple[tuple[str, float], ...],
        words: tuple[str, ...],
        stop_tokens: tuple[int, ...],
    ) -> TokenRules:
        biases: dict[int, float] = {}
        for name, bias in named_biases:
            token = self._checked(self._token_named(name), "--logit-bias")
            if biases.setdefault(token, bias) != bias:
                raise Refused(f"--logit-bias gives token {token} two different biases")
        stops = [self._checked(token, "--stop-token-id") for token in stop_tokens]
        return TokenRules.of(biases, stops, self._words(words))

    def _token_named(self, name: str) -> int:
        if TOKEN_ID.fullmatch(name):
            return int(name)
        [tokens] = self._encode([name], "--logit-bias")
        if len(tokens) != 1:
            pieces = ", ".join(f"{self._tokenizer.decode([each])!r} ({each})" for each in tokens[:8])
            raise Refused(
                f"--logit-bias needs single tokens, and {name!r:.80} is {len(tokens)}: {pieces}; "
                "bias those, or ban the whole text with --bad-word"
            )
        return tokens[0]

    def _encode_words(self, words: tuple[str, ...]) -> list[tuple[int, ...]]:
        """Return the checkpoint's bad words and the given ones. A word has other tokens after a space."""
        spaced = [f" {word}" for word in words if not word[0].isspace()]
        return list(dict.fromkeys([*self._own_words, *self._encode([*words, *spaced], "--bad-word")]))

    def _encode(self, texts: list[str], flag: str) -> list[tuple[int, ...]]:
        if long := next((text for text in texts if len(text) > MAX_WORD_LENGTH), None):
            raise Refused(f"{flag} has {long!r:.40}, which is too long")
        encoded = [tuple(tokens.tolist()) for tokens in self._tokenizer.encode_following(texts)]
        for text, tokens in zip(texts, encoded, strict=True):
            if not tokens or max(tokens) >= self._vocab:
                raise Refused(f"{flag} has {text!r:.80}, which this model cannot write")
        return encoded

    def _checked(self, token: int, flag: str) -> int:
        if token >= self._vocab:
            raise Refused(f"{flag} has the id {token}, and the model's ids end at {self._vocab - 1}")
        return token
