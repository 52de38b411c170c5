"""Whatever the pool, the step and the mix of requests: right tokens, no leaked block, no stall."""

from dataclasses import replace
from itertools import islice

import fake
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sum_matcher import SumMatcher

from batchgen.core.options import Decoding
from batchgen.core.records import Request
from batchgen.engine.core import EngineCore
from batchgen.schedule.arrays import falling_order
from batchgen.schedule.scheduler import Scheduler

KINDS = {"greedy": 0.2, "samples": 0.35, "beams": 0.35, "scores": 0.1}


@pytest.fixture(autouse=True, scope="module")
def short_pages():
    """These completions are short, and their log-probabilities must fill pages too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("batchgen.schedule.logprobs.PAGE", 4)
        yield


def random_request(row, rng, prefixes, kinds):
    prompt = [*prefixes[rng.integers(len(prefixes))], *rng.integers(2, fake.VOCAB, rng.integers(0, 6))] or [5]
    if rng.random() < 0.05:
        prompt.append(fake.POISON)
    prompt = np.array(prompt, np.int32)
    max_tokens = int(rng.integers(1, 24))
    options = {
        "max_tokens": max_tokens,
        "min_tokens": int(rng.choice([0, 0, max_tokens // 2])),
        "ignore_eos": rng.random() < 0.3,
        "logprobs": [None, 0, 2][rng.integers(3)],
    }
    kind = rng.choice(list(kinds), p=list(kinds.values()))
    if kind == "scores":
        continuations = [rng.integers(0, fake.VOCAB, rng.integers(1, 14)) for _ in range(rng.integers(1, 5))]
        return Request(
            row, prompt, Decoding(logprobs=options["logprobs"]), continuations=tuple(continuations)
        )
    if kind == "samples":
        options |= {"n": int(rng.choice([1, 2, 3, 4, 11])), "temperature": 1.0}
    if kind == "beams":
        beam = int(rng.integers(2, 5))
        options |= {
            "beam": beam,
            "n": int(rng.integers(1, beam + 1)),
            "length_penalty": float(rng.choice([-1, 0, 1, 2])),
            "early_stopping": str(rng.choice(["true", "false", "never"])),
        }
    matcher = SumMatcher() if rng.random() < 0.3 else None
    return Request(
        row, prompt, Decoding(**options), matcher, turn=int(rng.random() < 0.1), continued=rng.random() < 0.2
    )


def may_not_fit(request, config):
    """Whether one sequence, or a beam set that shares nothing but its prompt, can outgrow the pool."""
    size, length = config.block_size, len(request.prompt)
    longest = max(map(len, request.continuations), default=request.decoding.max_tokens)
    own = -(-(length % size + longest - 1) // size)
    return (length // size + own * request.decoding.beam) * config.groups > config.blocks


def check(answer, config):
    request = answer.request
    if answer.error and answer.error.code == "too_long":
        room = config.max_length - len(request.prompt)
        assert may_not_fit(request, config) or room < max(map(len, request.continuations), default=1)
    elif fake.POISON in request.prompt:
        assert answer.error.code == "not_finite"
    else:
        assert answer.error is None
        wanted = fake.expected(request, config)
        assert [(each.tokens, each.ended_by) for each in answer.sequences] == [
            (t, why) for t, _, why in wanted
        ]
        for sequence, (_, logprobs, _) in zip(answer.sequences, wanted, strict=True):
            assert sequence.logprob == pytest.approx(sum(logprobs), abs=1e-4)
            if request.decoding.logprobs is not None:
                assert sequence.details.own.tolist() == logprobs
                check_top(request, sequence, config)


def check_top(request, sequence, config):
    details, prompt, count = sequence.details, request.prompt.tolist(), request.decoding.logprobs
    assert details.top_tokens.shape == details.top_logprobs.shape == (len(sequence.tokens), count)
    for place in range(len(sequence.tokens) if count else 0):
        length = len(prompt) + max(map(len, request.continuations), default=place)
        state = fake.state_of(
            prompt + sequence.tokens[:place], 0 < config.short_length < length, config, request.images
        )
        logprobs = fake.logprobs_of(state)
        best = np.argsort(-logprobs)[:count]
        assert details.top_tokens[place].tolist() == best.tolist()
        assert details.top_logprobs[place].tolist() == logprobs[best].tolist()


def run(seed, config, sharing, kinds=KINDS, change=lambda request, rng: request, check=check):
    rng = np.random.default_rng(seed)
    root = rng.integers(2, fake.VOCAB, rng.integers(0, 12)).tolist()
    prefixes = [[], root, *(root + rng.integers(2, fake.VOCAB, rng.integers(14)).tolist() for _ in range(2))]
    requests = [change(random_request(row, rng, prefixes, kinds), rng) for row in range(rng.integers(1, 16))]

    engine, pending, answers, steps = (
        EngineCore(fake.FakeRunner(config), prefix_sharing=sharing),
        requests[:],
        [],
        0,
    )
    running, cache = engine.scheduler.running, engine.scheduler.running.cache
    while pending:
        engine.submit(pending.pop())
        for finished in engine.steps():
            answers += finished
            while pending and rng.random() < 0.7:
                engine.submit(pending.pop())
            mentions = np.bincount(cache.tables.blocks.ravel(), minlength=config.blocks + 1)
            assert (mentions[1:] == cache.pool.refs[1:]).all()
            assert cache.pool.used == np.count_nonzero(mentions[1:])
            steps += 1
            assert steps < 5000, "stalled"
    answers += engine.run([])

    assert sorted(answer.request.row for answer in answers) == list(range(len(requests)))
    for answer in answers:
        check(answer, config)
    assert len(running.seqs.free) == config.max_seqs
    assert len(cache.swap_space.free_blocks) == config.swap_blocks
    assert len(cache.swap_space.free_states) == config.swap_states
    if cache.states:  # no slot is still reserved
        assert (
            len({cache.states.reserve() for _ in range(config.saved_states)} - {None}) == config.saved_states
        )
    assert len(set(cache.pool.take(config.blocks).tolist())) == config.blocks
    return engine.scheduler.counters


@st.composite
def machines(draw):
    block_size, seqs = draw(st.sampled_from([1, 2, 4, 7, 16])), draw(st.sampled_from([4, 5, 9, 24]))
    return fake.config(
        block_size=block_size,
        blocks=-(-draw(st.sampled_from([20, 40, 60, 90, 150, 1000])) // block_size),
        max_seqs=seqs,
        token_budget=seqs + draw(st.sampled_from([0, 3, 40])),
        max_length=draw(st.sampled_from([28, 128])),
        narrow_span=draw(st.integers(1, 2)),
        min_shared=draw(st.sampled_from([1, 5])),
        swap_blocks=draw(st.sampled_from([0, 6, 500])),
        draft_tokens=draw(st.sampled_from([0, 12, 60])),
        short_length=draw(st.sampled_from([0, 0, 0, 17])),
        copy_partial_blocks=draw(st.booleans()),
        overlap_scheduling=draw(st.booleans()),
        pieces=draw(st.sampled_from([0, 3, 40])),
        min_piece=draw(st.sampled_from([1, 6])),
        swap_cost=draw(st.sampled_from([0, 0.6 * block_size])),
    )


@st.composite
def hybrid_machines(draw):
    config = draw(machines())
    window_groups, recurrent = draw(
        st.sampled_from([(1, False), (3, False), (0, True), (0, True), (2, True)])
    )
    return replace(
        config,
        blocks=config.blocks * draw(st.integers(1, 1 + window_groups)),
        window_groups=window_groups,
        window=draw(st.sampled_from([1, 3, 5, 9, 17])) if window_groups else 0,
        recurrent=recurrent,
        saved_states=draw(st.sampled_from([1, 4, 12])) * recurrent,
        swap_states=draw(st.sampled_from([0, 3, 50])) * recurrent,
    )


@pytest.mark.parametrize("reckless", [pytest.param(False, marks=pytest.mark.slow), True])
@settings(max_examples=40)
@given(seed=st.integers(0, 2**32), config=hybrid_machines(), sharing=st.sampled_from([True, True, False]))
def test_any_job_on_a_hybrid_model(reckless, seed, config, sharing):
    with pytest.MonkeyPatch.context() as patch:
        if reckless:
            patch.setattr("batchgen.schedule.forecast.CAUTION", -1000)
        run(seed, config, sharing)


@pytest.mark.parametrize("reckless", [pytest.param(False, marks=pytest.mark.slow), True])
@settings(max_examples=50)
@given(seed=st.integers(0, 2**32), config=machines(), sharing=st.booleans())
def test_any_job_on_any_machine(reckless, seed, config, sharing):
    with pytest.MonkeyPatch.context() as patch:
        if reckless:  # the forecast makes preemption rare, and preemption is what needs testing
            patch.setattr("batchgen.schedule.forecast.CAUTION", -1000)
        run(seed, config, sharing)


@settings(max_examples=50)
@given(seed=st.integers(0, 2**32), config=machines(), sharing=st.booleans())
def test_any_job_that_is_mostly_planned_early(seed, config, sharing):
    config = replace(config, overlap_scheduling=True, draft_tokens=0, short_length=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("batchgen.schedule.forecast.CAUTION", -1000)
        run(seed, config, sharing, {"greedy": 0.2, "samples": 0.35, "beams": 0.42, "scores": 0.03})


@settings(max_examples=40)
@given(seed=st.integers(0, 2**32), config=machines() | hybrid_machines(), sharing=st.booleans())
def test_a_job_that_is_stopped_again_and_again_goes_on_from_its_tokens(seed, config, sharing):
    rng, answers, steps = np.random.default_rng(seed), [], 1
    kinds = {"greedy": 0.3, "samples": 0.6, "beams": 0.05, "scores": 0.05}
    pending = {row: random_request(row, rng, [[], [3, 4, 5, 6, 7]], kinds) for row in range(6)}
    while pending:
        engine, steps = EngineCore(fake.FakeRunner(config), prefix_sharing=sharing), steps * 2
        for request in pending.values():
            engine.submit(request)
        for finished in islice(engine.steps(), steps + rng.integers(3)):
            answers += finished
        for request, partial in engine.partial_completions().items():
            latest = {each.sample: each for each in (*request.partial, *partial)}
            pending[request.row] = replace(request, partial=tuple(latest.values()))
        for answer in answers:
            pending.pop(answer.request.row, None)
    assert len(answers) == 6
    for answer in answers:
        check(answer, config)


def test_only_the_tokens_after_a_partial_completion_are_generated():
    config = fake.config()
    request = Request(0, np.arange(2, 8, dtype=np.int32), Decoding(n=3, temperature=1, ignore_eos=True))
    request = replace(request, decoding=replace(request.decoding, max_tokens=20))
    first, second = (EngineCore(fake.FakeRunner(config)) for _ in range(2))
    first.submit(request)
    list(islice(first.steps(), 8))
    [answer] = second.run([replace(request, partial=tuple(first.partial_completions()[request]))])
    check(answer, config)
    assert [each.scheduler.counters.tokens_generated for each in (first, second)] == [3 * 7, 3 * 13]


@pytest.mark.parametrize("swap_blocks", [0, 100])
def test_those_jobs_do_preempt(swap_blocks, monkeypatch):
    monkeypatch.setattr("batchgen.schedule.forecast.CAUTION", -1000)
    counters = [run(seed, fake.config(blocks=18, swap_blocks=swap_blocks), True) for seed in range(12)]
    assert sum(each.preemptions for each in counters) > 20
    assert (sum(each.blocks_swapped for each in counters) > 20) == bool(swap_blocks)
    assert swap_blocks or sum(each.tokens_recomputed for each in counters) > 50


def test_those_jobs_have_drafts_both_right_and_wrong():
    counters = [run(seed, fake.config(draft_tokens=30), True) for seed in range(6)]
    assert 5 < sum(each.drafts_accepted for each in counters) < sum(each.drafts for each in counters)


@pytest.mark.parametrize("block_size", [1, 4])
def test_beams_are_planned_early_and_copy_only_filled_slots(block_size, monkeypatch):
    config = fake.config(block_size=block_size, blocks=500, overlap_scheduling=True, min_shared=1)
    engine, plan, late = EngineCore(fake.FakeRunner(config)), Scheduler.schedule, []
    monkeypatch.setattr(Scheduler, "schedule", lambda self: late.append(self) or plan(self))
    decoding = Decoding(beam=4, n=4, max_tokens=20, ignore_eos=True, logprobs=2)
    for answer in engine.run(
        Request(row, np.arange(2, 8 + row, dtype=np.int32), decoding) for row in range(3)
    ):
        check(answer, config)
    assert len(late) == 2  # the first step, and finding that nothing is left
    filled = {count for step in engine.runner.steps for move in step.moves for count in move.filled.tolist()}
    assert filled == set(range(1, block_size))


def test_falling_order_is_a_stable_sort():
    values = np.random.default_rng(0).choice([-np.inf, -2.5, -1e-30, 0, 1e-30, 3, 7.25], (50, 40))
    values = values.astype(np.float32)
    assert (falling_order(values) == np.argsort(-values, kind="stable")).all()
