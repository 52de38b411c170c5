"""Any value of any option is accepted or refused, and an accepted value can be stored in a manifest."""

import json
from pathlib import Path

from fuzzing import json_value, mutated, text

from batchgen.core.errors import Refused
from batchgen.core.option_parsing import declared, parse_size
from batchgen.core.options import GROUPS, Options
from batchgen.job import identity
from batchgen.job.definition import parse_arguments

OPTIONS = [name for group in GROUPS for name in declared(group)]
PLAUSIBLE = [
    *("64MiB", "1.5 GB", "2/8", "auto", "cuda:1", "k=1", 'k={"a": [1]}', "a|b+", "left", "true", "file"),
    *('{"type": "object", "properties": {"a": {"const": null}}}', "9" * 400, "9" * 5000, "k=" + "[" * 5000),
    *("\ud800", 'k="\\ud800"', "k=NaN", "٣", '{"a":' * 2000),
]
ODD = [float("nan"), float("inf"), 10**400, b"bytes", {1: 2}, {"a": {1}}, {(1,): 2}, object()]


def check(rng):
    Path("file").write_bytes(mutated(rng, rng.choice([b"yes\nno\n", b'{"enum": ["a", 1]}'])))
    given = {_name(rng): _value(rng) for _ in range(rng.randint(1, 2))}
    try:
        if rng.random() < 0.2:
            lines = (f"{name} = {json.dumps(rng.choice([*PLAUSIBLE, 1, 0.5, True]))}\n" for name in given)
            Path("job.toml").write_bytes(mutated(rng, "".join(lines).encode()))
            _, options = parse_arguments([], {"job": "job.toml"})
        else:
            options = Options.parse(given)
    except Refused as refusal:
        assert 0 < len(str(refusal)) < 1000, str(refusal)[:1000]
    else:
        json.dumps(identity.request(options), ensure_ascii=False).encode()
    number, (unit, scale) = rng.randrange(10**6), rng.choice([("", 1), ("kB", 10**3), (" GiB", 2**30)])
    assert parse_size(f"{number}{unit}") == number * scale


def _name(rng):
    name = rng.choice(OPTIONS)
    return rng.choice([name] * 8 + [f"no-{name}", mutated(rng, name)])


def _value(rng):
    plausible = rng.choice(PLAUSIBLE)
    value = rng.choice([plausible, mutated(rng, plausible), text(rng), json_value(rng), rng.choice(ODD)])
    return [value] if rng.random() < 0.1 else value
