"""A constraint that is too large or too costly fails its row, and the other rows are answered."""

import json
import os

import numpy as np
import pytest
from llguidance import LLMatcher

from batchgen.core.errors import Refused
from batchgen.text import grammar_trial
from batchgen.text.grammar_trial import GrammarTrials
from batchgen.text.labels import Labels


def chain(length):
    """Return a schema of objects that each have a `$ref` to the next."""
    links = {
        f"d{at}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{at + 1}"}}}
        for at in range(length)
    }
    return {"$ref": "#/$defs/d0", "$defs": {**links, f"d{length}": {"type": "null"}}}


def results_beside(generator, options):
    rows = [{"regex": "ab"}, options, {"regex": "cd"}]
    first, result, last = generator.generate(["a", "b", "c"], row_options=rows, max_tokens=8)
    assert (first.completion, last.completion) == ("ab", "cd")
    return result


@pytest.mark.parametrize(
    ("make", "code", "words"),
    [
        (lambda: {"json_schema": chain(1000)}, "bad_options", "nested too deeply"),
        (lambda: {"json_schema": chain(10_000)}, "bad_options", "nested too deeply"),
        (lambda: {"json_schema": {"const": "a" * 1_000_000}}, "bad_options", "the limit is 1,000,000"),
        (lambda: {"regex": "a?" * 50_000}, "bad_options", "the limit is 10,000"),
        (lambda: {"regex": "a" * 1_000_001}, "bad_options", "the limit is 1,000,000"),
        (lambda: {"stop": ["a" * 60_000, "b" * 60_000]}, "bad_options", "120,000 characters"),
        (lambda: {"choice": [str(each) for each in range(10_001)]}, "bad_options", "10,001 labels"),
        (lambda: {"choice": [each * 99_000 for each in "abcdefghijk"]}, "bad_options", "characters in all"),
        (lambda: {"choice": ["a", "b" * 100_001]}, "bad_options", "in one label"),
        (lambda: {"choice": ["a", "b" * 25_000_000]}, "too_large", "the limit is 2,000,000"),
    ],
)
def test_an_oversized_option_fails_its_row(generator, make, code, words):
    result = results_beside(generator, make())
    assert result.error_code == code
    assert words in result.error


def test_a_long_chain_within_the_limit_runs(generator):
    assert results_beside(generator, {"json_schema": chain(100)}).completion.startswith("{")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"json_schema": chain(1000)}, "nested too deeply"),
        ({"choices_file": ["a" * 100_001]}, "in one entry"),
    ],
)
def test_the_jobs_own_option_is_refused(generator, options, words):
    with pytest.raises(Refused, match=words):
        generator.generate(["a"], **options)


@pytest.mark.parametrize(
    ("limit", "value", "grammar", "words"),
    [
        ("MAX_CPU_SECONDS", 0.2, {"type": "integer", "multipleOf": 50_000_001}, "s to compile"),
        ("MAX_MEMORY_MIB", 64, {"type": "string", "pattern": "^" + "a?" * 20_000}, "MiB to compile"),
    ],
)
def test_a_short_schema_that_is_costly_kills_only_the_child(limit, value, grammar, words, monkeypatch):
    monkeypatch.setattr(grammar_trial, limit, value)
    trials = GrammarTrials()
    assert words in trials.problem(LLMatcher.grammar_from_json_schema(json.dumps(grammar)))
    assert trials.problem(LLMatcher.grammar_from_regex("ab")) is None


def test_a_grammar_is_not_blamed_for_a_child_that_something_else_killed():
    trials = GrammarTrials()
    assert trials.problem(LLMatcher.grammar_from_regex("ab")) is None
    trials._child.kill()
    os.waitid(os.P_PID, trials._child.pid, os.WEXITED | os.WNOWAIT)
    assert trials.problem(LLMatcher.grammar_from_regex("cd")) is None


def test_a_label_gives_up_the_weight_of_its_nearest_extensions():
    tokens = [[1, 2, 3], [1], [2], [1, 4], [1, 2], [1, 2, 5, 6]]
    labels = Labels("abcdef", [np.array(each) for each in tokens])
    found = labels.probabilities(np.log([0.1, 0.8, 0.2, 0.2, 0.5, 0.05]))
    assert [each.probability for each in found] == pytest.approx([0.1, 0.1, 0.2, 0.2, 0.35, 0.05])
