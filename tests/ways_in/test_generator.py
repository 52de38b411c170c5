"""A `Generator` that is called in ways it cannot serve."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchgen.errors import Stopped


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
