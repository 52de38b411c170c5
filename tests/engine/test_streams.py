"""A generator from the outside: streams, conversations, interruptions and closing."""

import itertools
import subprocess
import sys
import threading
import weakref

import pytest

import batchgen
from batchgen.core.options import Options
from batchgen.core.records import Row


@pytest.fixture(scope="module")
def generator(tiny_model):
    return batchgen.Generator(tiny_model, device="cpu")


def stream_threads():
    return [thread for thread in threading.enumerate() if thread.name == "batchgen-stream"]


def test_an_endless_source_is_read_a_bounded_way_ahead(generator, monkeypatch):
    monkeypatch.setattr("batchgen.engine.stream.WINDOW_ROWS", 200)
    monkeypatch.setattr("batchgen.engine.stream.BATCH", 8)
    monkeypatch.setattr("batchgen.engine.stream.UNDECODED_STEPS", 1)
    read = itertools.count()
    results = generator.stream(([5 + row % 300] for row in read), max_tokens=1)
    seen = [result.row_index for result in itertools.islice(results, 1500)]
    results.close()
    assert len(set(seen)) == 1500
    assert set(range(200)) <= set(seen)
    assert next(read) < 1500 + 2500  # the window, the sequences and the queues
    assert not stream_threads()


@pytest.mark.parametrize("turns", [False, True])
def test_large_rows_are_read_only_a_few_ahead(generator, monkeypatch, turns):
    """Neither text that is cut off nor a later turn counts among the waiting tokens."""
    monkeypatch.setattr("batchgen.engine.stream.WINDOW_BYTES", 50_000)
    read, large = itertools.count(), "one two " * 1250
    prompts = (["one", large] if turns else large for _ in read)
    results = generator.stream(prompts, turns=turns, max_tokens=1, truncate="left", chat=turns)
    assert [result.error for result in itertools.islice(results, 7)] == [None] * 7
    results.close()
    assert next(read) <= 7 + 2 * 5  # five that are held, and five whose results are ready
    assert not stream_threads()


def test_a_source_may_wait_for_earlier_results(generator):
    answered = threading.Semaphore(1)
    prompts = (prompt for prompt in ["one", "two", "three"] if answered.acquire(timeout=60))
    order = [(result.row_index, answered.release())[0] for result in generator.stream(prompts, max_tokens=2)]
    assert order == [0, 1, 2]


def test_a_failure_in_the_source_reaches_the_caller(generator):
    with pytest.raises(ZeroDivisionError):
        generator.generate([5, 9 // number] for number in (3, 1, 0))
    assert not stream_threads()


def test_a_generator_works_after_an_abandoned_or_interrupted_stream(generator, monkeypatch):
    prompts = [f"one two three four five six seven eight nine ten {number}" for number in range(6)]
    config = [{"max_tokens": 1}] + [{"max_tokens": 60}] * 5
    wanted = [each.completions[0].token_ids for each in generator.generate(prompts, max_tokens=4)]

    abandoned = generator.stream(prompts, row_options=config, ignore_eos=True)
    next(abandoned)
    assert [each.completions[0].token_ids for each in generator.generate(prompts, max_tokens=4)] == wanted
    with pytest.raises(batchgen.BatchgenError, match="given up"):
        list(abandoned)

    def interrupt(step):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(generator._engine._runner, "forward", interrupt)
        generator.generate(prompts[::-1], system="new, so that blocks are listed and never computed")
    again = generator.generate(prompts, max_tokens=4)
    assert [each.completions[0].token_ids for each in again] == wanted


def test_a_stopped_stream_yields_the_rows_that_have_finished(generator):
    engine, stop = generator._engine, threading.Event()
    rows = [Row(0, "one", {"max_tokens": 1}), Row(1, "two", {"max_tokens": 400})]
    began, results = engine.counters.steps, []
    for finished in engine.stream(rows, Options(decoding={"ignore_eos": True}), stop):
        results += finished
        if engine.counters.steps - began == 2:
            stop.set()
    assert [result.row_index for result in results] == [0]
    assert engine.counters.steps - began == 2


def test_turns_are_answered_one_after_another(generator):
    turns = ["hello world " * 9, "one two", "three"]
    options = {"max_tokens": 5, "ignore_eos": True}
    before = generator._engine.counters.prompt_tokens_computed
    [result] = generator.generate([turns], turns=True, **options)
    computed = generator._engine.counters.prompt_tokens_computed - before

    chat = []
    for number, (turn, completion) in enumerate(zip(turns, result.completions, strict=True)):
        chat.append({"role": "user", "content": turn})
        [alone] = generator.generate([chat], **options)
        assert (completion.turn, completion.token_ids) == (number, alone.completions[0].token_ids)
        chat.append({"role": "assistant", "content": completion.text})
    assert result.completion == result.completions[-1].text
    assert computed < alone.prompt_tokens + 2 * 16 < result.prompt_tokens


def test_each_sample_of_a_conversation_goes_on_by_itself(generator):
    good, long, bad = generator.generate(
        [["one", "two"], ["one", "x" * 600], ["one", 2]], turns=True, n=3, max_tokens=6
    )
    assert [each.turn for each in good.completions] == [0, 0, 0, 1, 1, 1]
    assert len({tuple(each.token_ids) for each in good.completions}) == 6
    assert good.completion == good.completions[3].text
    for first, second in zip(good.completions[:3], good.completions[3:], strict=True):
        chat = [
            {"role": role, "content": text}
            for role, text in [("user", "one"), ("assistant", first.text), ("user", "two")]
        ]
        [alone] = generator.generate([chat], max_tokens=1, logprobs=100)
        top_logprobs = {each.token_id: each.logprob for each in alone.completions[0].top_logprobs[0]}
        assert second.logprob <= top_logprobs.get(second.token_ids[0], min(top_logprobs.values()))
    assert (long.error_code, bad.error_code) == ("too_long", "malformed")
    assert "turn 1" in long.error


def test_closing_frees_the_model(tiny_model):
    with batchgen.Generator(tiny_model, device="cpu") as generator:
        generator.generate(["hello"], max_tokens=1)
        cache = weakref.ref(generator._engine._runner.cache)
    assert cache() is None
    with pytest.raises(batchgen.BatchgenError, match="closed"):
        generator.generate(["hello"])


def test_what_is_imported_and_when(tiny_model):
    program = (
        "import sys, batchgen; batchgen.Generator; assert 'torch' not in sys.modules;"
        f"batchgen.Generator({str(tiny_model)!r}, device='cpu').generate(['hello'], max_tokens=1);"
        "print(sorted({'datasets', 'ray', 'llguidance', 'pydantic', 'triton'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"
