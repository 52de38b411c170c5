"""Drawing and ranking tokens."""

import math

import pytest
import torch
from kernel_backends import Backend
from scipy import stats
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from batchgen_kernels import cpu, reference
from batchgen_kernels.interface import Filters
from batchgen_kernels.reference.sampling import gumbel

SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1.5, "top_p": 0.3},
    {"temperature": 1.0, "min_p": 0.05},
    {"temperature": 2.0, "top_k": 7},
    {"temperature": 1.2, "top_k": 40, "top_p": 0.8, "min_p": 0.1},
]


def filters_for(logits, rows, temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, noise=None):
    rows = torch.as_tensor(rows, dtype=torch.int32)
    noise = torch.randint(-(2**63), 2**63 - 1, rows.shape) if noise is None else noise
    floor = logits.float().topk(top_k).values[rows, -1] if top_k else torch.full(rows.shape, -math.inf)
    temperature, top_p, min_p = (torch.full(rows.shape, each) for each in (temperature, top_p, min_p))
    return Filters(rows, noise, temperature, floor, top_p, min_p)


def joined(parts):
    return Filters(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))


def spoiled_logits(backend):
    """Rows 1 to 4 have no distribution."""
    logits = backend.randn(6, 1500)
    logits[1], logits[2, 1499], logits[3], logits[4, 77] = torch.nan, torch.nan, -torch.inf, torch.inf
    return logits


@pytest.mark.parametrize("vocabulary", [41, 1024, 5003])
def test_draw_gives_the_token_of_the_reference(backend, vocabulary):
    logits = backend.randn(3, vocabulary, scale=3)
    logits[2, ::3] = -torch.inf
    filters = joined([filters_for(logits, [2, 0, 2], **settings) for settings in [{}, *SETTINGS]])
    tokens, totals = backend.run("draw", logits, filters)
    expected_tokens, expected_totals = reference.draw(logits, filters)
    torch.testing.assert_close(tokens, expected_tokens)
    torch.testing.assert_close(totals, expected_totals)


def test_greedy_takes_the_lowest_id_among_equals(backend):
    logits = backend.randn(3, 9001)
    logits[0, [8200, 1030, 5000]], logits[1], logits[2, 9000] = 9, -3, 9
    assert backend.run("draw", logits, filters_for(logits, [0, 1, 2]))[0].tolist() == [1030, 0, 9000]


@pytest.mark.parametrize(
    "settings", [{"top_p": 1e-9}, {"min_p": 1.0}, {"top_k": 1}, {"temperature": 1e-6}], ids=str
)
def test_the_tightest_filters_leave_the_equal_best(backend, settings):
    logits = backend.randn(1, 2050)
    logits[0, [3, 2049]] = 5
    tokens, _ = backend.run("draw", logits, filters_for(logits, [0] * 12, **{"temperature": 1.0, **settings}))
    assert set(tokens.tolist()) == {3, 2049}


def test_draw_finds_the_one_token_that_a_mask_leaves(backend):
    logits = torch.full((1, 3000), -torch.inf, dtype=backend.dtype)
    logits[0, 2999] = -900
    tokens, totals = backend.run(
        "draw", logits, joined([filters_for(logits, [0], **each) for each in SETTINGS])
    )
    assert set(tokens.tolist()) == {2999}
    assert totals.tolist() == pytest.approx([float(logits[0, 2999])] * len(SETTINGS))


@pytest.mark.parametrize("settings", [{}, SETTINGS[1], SETTINGS[5]], ids=str)
@pytest.mark.interpreted_in_float16
def test_draw_reports_rows_that_are_not_finite(backend, settings):
    logits = spoiled_logits(backend)
    filters = filters_for(logits, range(6), **settings)
    tokens, totals = backend.run("draw", logits, filters)
    assert totals.isfinite().tolist() == [True, False, False, False, False, True]
    assert ((tokens >= 0) & (tokens < 1500)).all()
    assert torch.equal(tokens[[0, 5]], reference.draw(logits, filters)[0][[0, 5]])


@pytest.mark.parametrize(
    ("vocabulary", "k"), [(1, 1), (37, 37), (5003, 1), (5003, 8), (5003, 100), (1100, 1100)]
)
def test_top_k(backend, vocabulary, k):
    logits = backend.randn(5, vocabulary, scale=3)
    logits[1] = logits[1].round()  # many ties
    logits[2] = logits[2].sort().values  # each token is the best so far
    logits[3, 3:] = -torch.inf  # fewer than k are left
    values, ids, totals = backend.run("top_k", logits, k)
    expected_values, _, expected_totals = reference.top_k(logits, k)
    torch.testing.assert_close(values, expected_values, rtol=0, atol=0)
    torch.testing.assert_close(totals, expected_totals)
    assert ids.dtype == torch.int64
    assert torch.equal(logits.float().gather(1, ids), values)
    assert [len(set(row)) for row in ids.tolist()] == [k] * 5


@pytest.mark.interpreted_in_float16
def test_top_k_reports_rows_that_are_not_finite(backend):
    logits = spoiled_logits(backend)
    values, ids, totals = backend.run("top_k", logits, 8)
    assert totals.isfinite().tolist() == [True, False, False, False, False, True]
    assert ((ids >= 0) & (ids < 1500)).all()
    assert torch.equal(values[[0, 5]], reference.top_k(logits, 8)[0][[0, 5]])


# Tests of the distribution take many draws, which are too slow for Triton's interpreter.
@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def compiled(request):
    torch.manual_seed(0)
    if request.param == "cpu":
        return Backend(cpu, "cpu", torch.float32)
    return Backend(pytest.importorskip("batchgen_kernels.gpu"), "cuda", torch.float32)


def exact_distribution(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    warpers = [TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or logits.shape[1])]
    scores = logits.double()
    for warper in [*warpers, TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)]:
        scores = warper(None, scores)
    return scores.softmax(1)[0]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_draws_follow_the_exactly_filtered_distribution(compiled, settings):
    draws, logits = 20_000, compiled.randn(1, 2500, scale=2.5)
    filters = filters_for(
        logits, [0] * draws, **settings, noise=torch.arange(draws)
    )  # the least random noise
    counts = compiled.run("draw", logits, filters)[0].bincount(minlength=2500).double()
    expected = exact_distribution(logits, **settings) * draws
    assert counts[expected == 0].sum() == 0

    common, rare = expected >= 10, (expected > 0) & (expected < 10)
    bins = [
        [*each[common].tolist(), *([float(each[rare].sum())] * bool(rare.any()))]
        for each in (counts, expected)
    ]
    assert len(bins[0]) > 3
    assert stats.chisquare(*bins).pvalue > 1e-3


def test_the_far_tail_is_drawn_as_often_as_its_mass_says(compiled):
    """Half a million tokens, 17 nats under the best: each alone vanishes from a float32 sum with it."""
    draws, logits = 2500, torch.full((1, 2**19), -17.0)
    logits[0, 5] = 0
    tokens, _ = compiled.run("draw", logits, filters_for(logits, [0] * draws, temperature=1.0))
    tail = tokens[tokens != 5]
    assert stats.binomtest(len(tail), draws, 1 - float(logits.double().softmax(1)[0, 5])).pvalue > 1e-3
    assert stats.kstest(tail / 2**19, "uniform").pvalue > 1e-3


def test_the_noise_reaches_past_what_24_bits_can_give(backend):
    """The noise was found by search: its uniform for one column is under 2^-31."""
    noise, column = 38_022_592, 543
    variates = gumbel(noise, 0, 1024)
    assert variates[column] - variates[0] > 22
    logits = torch.full((1, 1024), -torch.inf, dtype=backend.dtype)
    logits[0, 0], logits[0, column] = 0, -22
    filters = filters_for(logits, [0], temperature=1.0, noise=torch.tensor([noise]))
    assert backend.run("draw", logits, filters)[0].tolist() == [column]
