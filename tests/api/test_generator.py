"""A `Generator` that is called in ways it cannot serve."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import batchgen
from batchgen.core.errors import Refused, Stopped


def test_a_call_waits_until_another_thread_has_left_its_step(generator, monkeypatch):
    runner, in_step, overlap = generator._engine._runner, threading.Event(), threading.Event()
    forward, overlapped = runner.forward, []

    def slow_at_first(step):
        if in_step.is_set():
            overlap.set()
        else:
            in_step.set()
            overlapped.append(overlap.wait(0.5))
        forward(step)

    [wanted] = generator.generate(["two"], max_tokens=5)
    monkeypatch.setattr(runner, "forward", slow_at_first)
    with ThreadPoolExecutor(1) as pool:
        earlier = pool.submit(generator.generate, ["one"], ignore_eos=True)
        assert in_step.wait(30)
        [later] = generator.generate(["two"], max_tokens=5)
        with pytest.raises(Stopped, match="used again"):
            earlier.result()
    assert overlapped == [False]
    assert later.completion == wanted.completion


def test_a_stream_that_is_first_read_after_close_loads_nothing(tiny_model, loads):
    with batchgen.Generator(tiny_model, device="cpu") as generator:
        results = generator.stream(["one"], max_tokens=1)
    with pytest.raises(Refused, match="closed"):
        next(results)
    assert len(loads) == 1


def test_what_is_not_a_list_of_rows_is_refused(generator):
    with pytest.raises(Refused, match="one of its columns"):
        generator.generate(pd.DataFrame({"prompt": ["one", "two"]}))
    with pytest.raises(Refused, match="prompts must be a list"):
        generator.generate(None)
    with pytest.raises(Refused, match="continuations must be a list"):
        generator.score(["one"], 7)
