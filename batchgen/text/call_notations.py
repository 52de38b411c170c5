"""This module translates tool calls that are written in a notation of their own into JSON.

Each function replaces only what differs from JSON, and checks nothing. Text that was not a valid call does
not become valid JSON, so the caller's parser rejects it.
"""

import json
import re

_LITERALS = {"True": "true", "False": "false", "None": "null"}
_QUOTED = r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+\""""
_PYTHON_PIECE = re.compile(rf"(?P<text>{_QUOTED})|(?P<word>[\w.-]++)(?P<sign>\(|\s*=)?|\)", re.DOTALL)
_GEMMA_PIECE = re.compile(r'<\|"\|>(?P<text>.*?)<\|"\|>|(?P<word>[\w.$@-][\w.$@ -]*+)(?P<sign>:)?', re.DOTALL)
_QUOTE_IN_JSON = {"\\'": "'", '"': '\\"'}


def from_python(calls: str) -> str:
    """Translate `f(a='x')` into `{"name": "f", "arguments": {"a": "x"}}`. There may be several calls."""

    def translate(piece: re.Match[str]) -> str:
        if text := piece["text"]:
            return '"' + re.sub(r'\\.|"', lambda each: _QUOTE_IN_JSON.get(each[0], each[0]), text[1:-1]) + '"'
        if piece["sign"] == "(":
            return f'{{"name": "{piece["word"]}", "arguments": {{'
        return _word(piece) if piece["word"] else "}}"

    return _PYTHON_PIECE.sub(translate, calls)


def from_gemma(arguments: str) -> str:
    """Translate `{a:<|"|>x<|"|>}` into `{"a": "x"}`."""
    return _GEMMA_PIECE.sub(
        lambda piece: _word(piece) if piece["word"] else json.dumps(piece["text"]), arguments
    )


def _word(piece: re.Match[str]) -> str:
    """Translate a key, a number or a literal. Templates print booleans and None as Python does."""
    word = piece["word"].rstrip()
    return f'"{word}":' if piece["sign"] else _LITERALS.get(word, word)
