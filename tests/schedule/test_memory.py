"""How well the pool is used. These count tokens and blocks, so they do not depend on the machine."""

from dataclasses import replace

import fake
import numpy as np
import pytest

from batchgen.core.options import Decoding
from batchgen.core.records import Request
from batchgen.engine.core import EngineCore
from batchgen.schedule.groups import RequestState, SequenceGroup
from batchgen.schedule.waiting import MIN_JOINERS, WaitingQueue
from benchmarks.simulation import simulate
from benchmarks.standins import NoDevice
from benchmarks.workloads import build


def request(row, prompt, **options):
    return Request(
        row, np.array(prompt, np.int32), Decoding(**{"max_tokens": 6, "ignore_eos": True} | options)
    )


def run(requests, sharing=True, **config):
    engine = EngineCore(fake.FakeRunner(fake.config(**config)), prefix_sharing=sharing)
    answers = engine.run(requests)
    for answer in answers:
        wanted = fake.expected(answer.request, engine.runner.config)
        assert [each.tokens for each in answer.sequences] == [tokens for tokens, _, _ in wanted]
    assert len(answers) == len(requests)
    return engine.scheduler.counters, engine.runner.steps


def keys_read(step):
    return sum(int((spans[:, 4] - spans[:, 3]).sum()) for spans in step.spans)


@pytest.mark.slow
def test_a_tight_pool_stays_full_and_seldom_overflows_though_the_limit_is_far_off():
    chat = build("chat")
    peak = simulate(chat, NoDevice(2_000_000)).peak_tokens
    outcome = simulate(replace(chat, options={"max_tokens": 7000}), NoDevice(peak // 10))
    assert outcome.fullness >= 0.9
    assert outcome.utilization >= 0.96
    assert outcome.twice < 0.02


def test_shuffled_prefixes_are_computed_about_once_in_a_pool_that_holds_three():
    work = build("prefix")
    work = replace(work, lengths=work.lengths // 8 + 1)  # benchmarks/paper.py runs the whole lengths
    outcome = simulate(work, NoDevice(3 * 2048 + 1024))
    assert outcome.counters.prompt_tokens_computed <= 1.1 * work.distinct_prompt_tokens


def test_rows_of_one_step_share_and_a_later_row_finds_what_they_left():
    engine = EngineCore(fake.FakeRunner(fake.config(token_budget=64)))
    common, counters = [2, 3, 4, 5] * 4, engine.scheduler.counters
    engine.run([request(row, [*common, 2 + row]) for row in range(5)])
    assert len(engine.runner.steps[0].tokens) == counters.prompt_tokens_computed == 16 + 5
    engine.run([request(5, [*common, 9])])
    assert counters.prompt_tokens_computed == 16 + 6


def test_a_block_is_shared_only_under_the_same_tokens_and_the_same_parent():
    prompts = [
        [2, 2, 2, 2, 3, 3, 3, 3, 9],
        [2, 2, 2, 4, 3, 3, 3, 3, 9],
        [2, 2, 2, 2, 3, 3, 3, 4, 9],
        [3, 3, 3, 3, 9],
    ]
    counters, _ = run([request(row, prompt) for row, prompt in enumerate(prompts)])
    assert counters.prompt_tokens_computed == 9 + 9 + 5 + 5


@pytest.mark.parametrize(("copies", "computed"), [(False, 13 + 9 + 4 + 3), (True, 13 + 6 + 2 + 1)])
def test_the_part_of_a_block_that_prompts_share_is_copied(copies, computed):
    """With one sequence, each prompt is in a step of its own."""
    prompts = [[2] * 13, [2] * 7 + [3] * 6, [2] * 6 + [4] * 2, [2] * 6 + [5]]
    requests = [request(row, prompt) for row, prompt in enumerate(prompts)]
    assert run(requests, max_seqs=1, copy_partial_blocks=copies)[0].prompt_tokens_computed == computed


def test_common_keys_are_read_once_at_each_of_two_levels():
    instructions = [2, 3, 4, 5] * 5
    requests = [request(row, instructions + [6 + row] * 13, n=4, temperature=1) for row in range(3)]
    _, steps = run(requests, token_budget=128, wide_span=16)
    distinct = sum(
        len({tokens[0] for tokens, _, _ in fake.expected(each, fake.config())}) for each in requests
    )
    assert keys_read(steps[1]) == 20 + 3 * 12 + distinct * 2
    for options in ({"min_shared": 40}, {"sharing": False}):
        assert keys_read(run(requests, token_budget=128, wide_span=16, **options)[1][1]) == distinct * 34


def test_samples_are_computed_once_for_as_long_as_they_are_the_same():
    samples = request(0, [2, 3, 4, 5, 6], n=40, temperature=1)
    _, steps = run([samples], max_seqs=80, token_budget=80, blocks=400)
    texts = [tuple(tokens) for tokens, _, _ in fake.expected(samples, fake.config())]
    distinct = [len({text[:length] for text in texts}) for length in range(1, 6)]
    assert [len(step.tokens) for step in steps[1:]] == distinct
    assert distinct[0] < distinct[1] < 40


def test_a_long_sequence_among_short_ones_has_its_keys_cut_up():
    requests = [request(0, [2] * 99), request(1, [3] * 9), request(2, [4] * 9)]
    step = run(requests, token_budget=128, pieces=6, min_piece=8)[1][1]
    assert step.spans[1][:, 3:5].tolist() == [[start, start + 20] for start in range(0, 100, 20)]
    assert keys_read(step) == 120


def test_planning_early_costs_a_token_only_for_a_sequence_that_ends_before_its_limit():
    requests = [request(row, [2 + row] * 3, ignore_eos=False, max_tokens=9) for row in range(8)]
    ends = [fake.expected(each, fake.config())[0][0] for each in requests]
    sooner = sum(len(tokens) < 9 for tokens in ends)
    usual, early = (
        sum(len(step.tokens) for step in run(requests, overlap_scheduling=way)[1]) for way in (False, True)
    )
    assert 0 < sooner < 8
    assert early == usual + sooner


def test_a_long_prompt_is_cut_into_chunks_that_ride_with_decoding():
    _, steps = run([request(0, [2], max_tokens=9), request(1, [3] * 60)], token_budget=16)
    assert [len(step.tokens) for step in steps[:5]] == [16, 16, 16, 16, 2]
    assert [len(step.draws.source) for step in steps[:5]] == [1, 1, 1, 2, 2]


def test_greedy_sampled_and_beam_rows_share_their_steps():
    kinds = [{}, {"n": 3, "temperature": 1}, {"beam": 2}, {"beam": 5, "max_tokens": 4}]
    _, steps = run([request(row, [2 + row] * 3, **kind) for row, kind in enumerate(kinds)])
    assert [len(step.tokens) for step in steps] == [12, 10, 11, 11, 6, 6]  # two samples begin alike


def test_dead_beams_give_up_their_blocks_at_once():
    counters, _ = run([request(0, [2] * 4, beam=4, max_tokens=100)], blocks=200)
    # Beams that were kept to the end would hold four paths; the tree is little more than one.
    assert counters.blocks_allocated < 0.5 * counters.blocks_unshared


def test_more_samples_than_sequences_run_in_waves_on_one_prompt():
    counters, _ = run([request(0, [2, 3, 4, 5] * 10 + [6], n=1000, temperature=1, max_tokens=3)], max_seqs=32)
    assert counters.prompt_tokens_computed < 41 + 1000 // 8


def test_a_very_wide_beam():
    run([request(0, [2, 3, 4], beam=256, n=256, max_tokens=5)], max_seqs=256, token_budget=256, blocks=600)


@pytest.mark.parametrize(
    ("swap_blocks", "swap_cost", "swaps"),
    [(100, 1.0, True), (100, 5.0, False), (5, 1.0, False), (0, 0.0, False)],
    ids=["cheaper", "dearer", "no room", "no swap space"],
)
@pytest.mark.parametrize("options", [{"n": 3, "temperature": 1}, {"beam": 3}])
def test_a_preempted_group_moves_or_recomputes_its_shared_blocks_once(
    swap_blocks, swap_cost, swaps, options, monkeypatch
):
    monkeypatch.setattr("batchgen.schedule.forecast.Forecast.add", lambda *_: True)
    monkeypatch.setattr("batchgen.schedule.admission.Admission._samples_at_once", lambda *_: 3)
    requests = [request(row, [2 + row] * 40, max_tokens=12, **options) for row in range(2)]
    counters, steps = run(requests, sharing=False, blocks=27, swap_blocks=swap_blocks, swap_cost=swap_cost)
    moved = {
        kind: sum(len(move.pairs) for step in steps for move in step.moves if move.kind == kind)
        for kind in ("out", "in")
    }
    times = counters.preemptions
    assert times > 0
    if swaps:
        assert 10 * times < moved["out"] == moved["in"] <= (10 + 3 * 3) * times
        assert counters.tokens_recomputed == 0
    else:
        assert moved == {"out": 0, "in": 0}
        assert 30 * times < counters.tokens_recomputed <= (40 + 3 * 11) * times


def test_a_row_is_not_overtaken_for_ever_by_rows_that_sort_before_it():
    waiting = WaitingQueue(by_prefix=True)

    def add(row, token):
        waiting.add(SequenceGroup(RequestState(request(row, [token]), 1, 1), range(1)))

    add(0, 5), add(1, 5)
    waiting.pop()
    add("behind", 2), add("ahead", 9)
    order = []
    for row in range(2, 2 * MIN_JOINERS):
        add(row, 5)
        order.append(waiting.pop().request.row)
    assert {"behind", "ahead"} <= set(order)


def test_a_row_with_a_much_higher_limit_starts_first():
    requests = [
        *(request(row, [2 + row], max_tokens=10) for row in range(8)),
        request(8, [11], max_tokens=60),
    ]
    assert run(requests, max_seqs=3)[0].steps == 60
