"""Runs the fuzzers in this folder, and holds the random values that they share.

A fuzzer is a module `fuzz_NAME.py` with a function `check(rng)`. It makes one input from the `random.Random`
that it is given, and raises if the parser gets that input wrong. It runs in an empty folder. `make fuzz` runs
each fuzzer for ten minutes, and `make test` runs its first seeds.
"""

import argparse
import contextlib
import importlib
import random
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

NAMES = sorted(path.stem.removeprefix("fuzz_") for path in Path(__file__).parent.glob("fuzz_*.py"))
CASE_SECONDS = 10  # of CPU time; a small input that takes longer is a failure
_SPECIAL = [*'""\',;|\t\n\r {}[]\\#=:-.0a1é🙂\u2028\x00\x1f\x85', '""', "\r\n", "prompt", "null"]


class TooSlow(BaseException):
    """One case ran past `CASE_SECONDS`. The code under test cannot catch this as an ordinary error."""


def text(rng, most=8):
    """Return a short string that is rich in the characters that parsers treat specially."""
    return "".join(rng.choices(_SPECIAL, k=rng.randint(0, most)))


def json_value(rng, depth=3):
    """Return any value that JSON can hold."""
    kind = rng.randrange(7 if depth else 5)
    if kind == 5:
        return [json_value(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    if kind == 6:
        keys = rng.choices(["a", "b", "c", text(rng, 2)], k=rng.randint(0, 3))
        return {key: json_value(rng, depth - 1) for key in keys}
    whole = rng.choice([0, 1, -1, 7, 2**53 + 1, 2**63, -(2**63), 10**30])
    return [None, rng.random() < 0.5, whole, rng.choice([0.5, -0.0, 1e300, 3.0]), text(rng)][kind]


def mutated(rng, content):
    """Return a string or bytes with a few pieces removed, repeated or inserted."""
    for _ in range(rng.randint(1, 4)):
        start = rng.randint(0, len(content))
        stop = min(len(content), start + rng.choice([0, 1, 1, 5, 50]))
        new = text(rng, 3)
        if isinstance(content, bytes):
            new = rng.choice([new.encode(), new.encode(), rng.randbytes(2)])
        content = content[:start] + rng.choice([new, new[:0], content[start:stop] * 3]) + content[stop:]
    return content


def check_of(name):
    return importlib.import_module(f"fuzz_{name}").check


def fuzz(name, seconds, first_seed):
    """Try one seed after another, print each distinct failure, and return whether there was none."""
    check, places, seed, began = check_of(name), set(), first_seed, time.process_time()
    failures, deadline = 0, time.monotonic() + seconds
    while seed == first_seed or time.monotonic() < deadline:
        signal.setitimer(signal.ITIMER_PROF, CASE_SECONDS)
        try:
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                check(random.Random(seed))
        except (Exception, TooSlow) as error:
            place = tuple((each.filename, each.lineno) for each in traceback.extract_tb(error.__traceback__))
            failures += 1
            if place[-3:] not in places:
                places.add(place[-3:])
                traceback.print_exc(-4)
                print(f"to repeat it: make fuzz ARGS='{name} --seed {seed} --seconds 0'\n", flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)
        seed += 1
    spent = time.process_time() - began
    print(f"{name}: {seed - first_seed:,} cases in {spent:.0f} s of CPU, {failures:,} failed")
    return not places


def _raise_too_slow(*_):
    raise TooSlow


def main():
    parser = argparse.ArgumentParser(description="Fuzz the parsers.")
    parser.add_argument("names", nargs="*", default=NAMES, help=f"any of {', '.join(NAMES)}")
    parser.add_argument("--seconds", type=float, default=600, help="how long each fuzzer runs")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    sys.path.insert(1, str(Path(__file__).parents[1]))  # for the helpers that all tests share
    signal.signal(signal.SIGPROF, _raise_too_slow)
    passed = [fuzz(name, arguments.seconds, arguments.seed) for name in arguments.names]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
