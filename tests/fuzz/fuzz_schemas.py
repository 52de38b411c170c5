"""Under any schema, an answer that the grammar allows is valid, or else the check afterwards rejects it.

A valid answer also fits the type of `parsed`.
"""

import json
import re
from decimal import Decimal
from functools import cache

import jsonschema
import numpy as np
from llguidance import LLMatcher, LLTokenizer

from batchgen.core.errors import Refused
from batchgen.core.json_schemas import subschemas
from batchgen.core.records import Completion
from batchgen.outputs.parsed import parsed_array, parsed_field
from batchgen.text import grammars
from batchgen.text.schema_rewrites import rewrite

NUMBERS = [-3, -2.5, -1, -0.5, 0, 0.25, 1, 1.5, 2, 3, 2**63, -(2**63), 1e300]
KEYS = ["a", "b", "not", "format"]
LIKELY = b'"]},0'  # bytes that bring an answer nearer to its end


@cache
def _tokenizer():
    return LLTokenizer("byte")


def _matcher(schema):
    matcher = LLMatcher(_tokenizer(), grammars._grammar_of(schema), log_level=0)
    matcher.compute_bitmask()
    return matcher


def _problem(schema):
    matcher = _matcher(schema)
    return matcher.get_error() or "; ".join(matcher.get_grammar_warnings()) or None


def check(rng):
    schema = _schema(rng, 2) | {"$defs": {"shared": _schema(rng, 0, may_refer=False)}}
    try:
        rewritten = rewrite(text := json.dumps(schema), _problem)
    except Refused:
        return
    checks = grammars._checks({None: (text, rewritten)})
    validator = jsonschema.Draft202012Validator(json.loads(text, parse_float=Decimal))
    if (answer := _random_answer(rng, _matcher(rewritten.schema))) is not None:
        is_rejected = bool(checks and checks.first_error([Completion(answer, [], 0.0, "stop")]))
        assert validator.is_valid(json.loads(answer, parse_float=Decimal)) != is_rejected, (text, answer)
        field = parsed_field(text)
        [parsed] = parsed_array([Completion(answer, [], 0.0, "stop")], field).to_pylist()
        if not is_rejected and parsed is None:
            assert _may_not_fit(schema, answer), (text, answer, field)


def _may_not_fit(schema, answer):
    """Return whether `parsed` may be null: for null, a huge integer, or a type that keywords only imply."""
    implies = any("type" not in each and each.keys() & {"properties", "items"} for each in subschemas(schema))
    is_union = any(each.keys() & {"anyOf", "oneOf"} for each in subschemas(schema)) and "{" in answer
    return answer.strip() == "null" or implies or is_union or re.search(r"\d{19}|\d[eE]", answer)


def _random_answer(rng, matcher):
    data = bytearray()
    while len(data) < 60 and not matcher.is_error():
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        allowed = np.flatnonzero(bits[:128]).tolist()
        if matcher.is_accepting() and (not allowed or rng.random() < 0.5):
            return data.decode()
        if not allowed:
            break
        # A long exponent would overflow the validator's decimals.
        allowed = [each for each in allowed if each not in b"eE"] or allowed
        data.append(rng.choices(allowed, [30 if each in LIKELY else 1 for each in allowed])[0])
        matcher.consume_token(data[-1])
    return None


def _schema(rng, depth, may_refer=True):
    def inner():
        return _schema(rng, depth - 1, may_refer) if depth else {"enum": rng.sample([0, 1, "a", None], 2)}

    def branches():
        return [inner() for _ in range(rng.randint(1, 2))]

    def keys():
        return rng.sample(KEYS, rng.randint(1, 2))

    bounds = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
    kinds = {
        "number": dict.fromkeys(bounds, lambda: rng.choice(NUMBERS)),
        "string": {
            "maxLength": lambda: rng.randint(0, 3),
            "pattern": lambda: rng.choice(["^(?!a)[ab]+$", "^[ab](?<=a)$", r"^(a|b)\1$", "^a*$"]),
            "format": lambda: rng.choice(["path", "binary", "base64", "isbn"]),
        },
        "array": {"items": inner, "contains": inner, "uniqueItems": lambda: True, "minItems": lambda: 2},
        "object": {
            "properties": lambda: {key: inner() for key in keys()},
            "patternProperties": lambda: {key: inner() for key in keys()},
            "propertyNames": lambda: {"enum": keys()},
            "dependentRequired": lambda: {rng.choice(KEYS): keys()},
            "additionalProperties": lambda: rng.choice([False, inner()]),
            "required": keys,
            **dict.fromkeys(("minProperties", "maxProperties"), lambda: rng.randint(0, 2)),
        },
    }
    kind = rng.choice([*kinds, "number", "integer"])
    makers = kinds.get(kind, kinds["number"])
    schema = {name: makers[name]() for name in rng.sample(list(makers), rng.randint(0, 3))}
    general = {"not": inner, **dict.fromkeys(("allOf", "anyOf", "oneOf"), branches)}
    general |= {"$ref": lambda: "#/$defs/shared"} if may_refer else {}
    schema |= {name: general[name]() for name in rng.sample(list(general), rng.choice([0, 0, 1, 1, 2]))}
    return schema | ({"type": kind} if rng.random() < 0.8 else {})
