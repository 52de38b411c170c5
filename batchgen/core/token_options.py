"""Parses the options that name tokens. They are checked against a model later, in text/token_rules.py."""

import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

from batchgen.core.option_parsing import parse_text

MAX_BIAS = 1e6
MAX_STOP_TOKENS = 256  # a beam search keeps a set of candidates for each
TOKEN_ID = re.compile("[0-9]{1,9}")


def parse_logit_bias(value: Any) -> dict[str, float]:
    """Return each token's bias, from a mapping, from pairs or from TOKEN=X texts.

    A token is its text or the digits of its id. A null bias is dropped, since tables pad objects with those.
    """
    items = list(value.items()) if isinstance(value, Mapping) else _as_list(value)
    biases: dict[str, float] = {}
    for item in items:
        try:
            token, bias = item.rsplit("=", 1) if isinstance(item, str) else item
            if bias is None:
                continue
            token = str(_token_id(token)) if isinstance(token, Real) else parse_text(token)
            is_valid = token and not isinstance(bias, bool) and abs(float(bias)) <= MAX_BIAS
        except (TypeError, ValueError, OverflowError):
            is_valid = False
        if not is_valid:
            raise ValueError(f"TOKEN=X, with X between -{MAX_BIAS:,.0f} and {MAX_BIAS:,.0f}")
        if biases.setdefault(token, float(bias)) != float(bias):
            raise ValueError("given once for each token")
    return dict(sorted(biases.items()))


def parse_stop_tokens(value: Any) -> tuple[int, ...]:
    """Return token ids in rising order, from one id or a list."""
    tokens = {_token_id(each) for each in _as_list(value)}
    if len(tokens) > MAX_STOP_TOKENS:
        raise ValueError(f"at most {MAX_STOP_TOKENS} ids")
    return tuple(sorted(tokens))


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set) else [value]


def _token_id(value: Any) -> int:
    # 3.0 counts as an id, because pandas stores integer columns with nulls as floats.
    if not isinstance(value, str | Real) or not TOKEN_ID.fullmatch(digits := str(value).removesuffix(".0")):
        raise ValueError("a token id, such as 13")
    return int(digits)
