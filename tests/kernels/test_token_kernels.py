"""Editing logits, and drawing and ranking tokens."""

from dataclasses import replace

import pytest
import torch
from kernel_backends import Backend, ints
from transformers import (
    LogitsProcessorList,
    MinLengthLogitsProcessor,
    MinPLogitsWarper,
    NoBadWordsLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    SequenceBiasLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from batchgen.core.token_rules import NO_RULES, TokenRules, TokenRuleTable
from batchgen_kernels import cpu, reference
from batchgen_kernels.interface import (
    Logits,
    LogitsProcessors,
    ProcessorTables,
    RuleTables,
    SamplerOutput,
    SamplingParams,
    TopK,
)
from batchgen_kernels.reference.sampling import gumbel

SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1.5, "top_p": 0.3},
    {"temperature": 1.0, "min_p": 0.05},
    {"temperature": 2.0, "top_k": 7},
    {"temperature": 1.2, "top_k": 40, "top_p": 0.8, "min_p": 0.1},
]


PLAIN = Backend(reference, "cpu", torch.float32)


def filters_for(count, temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, target=-1, noise=None):
    noise = torch.randint(-(2**63), 2**63 - 1, (count,)) if noise is None else noise
    temperature, top_p, min_p = (torch.full((count,), each) for each in (temperature, top_p, min_p))
    return SamplingParams(noise, temperature, ints([top_k] * count), top_p, min_p, ints([target] * count))


def joined(parts):
    return type(parts[0])(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))


def logits_for(raw, rows=None):
    return Logits(raw, ints(list(range(len(raw)) if rows is None else rows)))


def with_other_scores(logits):
    """As if it had been edited beyond recognition."""
    scores = torch.randn(len(logits.rows), logits.raw.shape[1]) * 3
    return replace(logits, processed=scores, lse=logits.raw.float().logsumexp(1)[logits.rows])


def written(backend, operation, *arguments):
    """The last argument, after the operation has written to it."""
    *_, out = arguments = backend.copy(arguments)
    getattr(backend.kernels, operation)(*arguments)
    return type(out)(*(each.cpu() for each in vars(out).values()))


def top_k(backend, logits, k):
    shape = len(logits.rows), k
    return written(backend, "top_k", logits, TopK(torch.full(shape, -1).int(), *torch.full((2, *shape), 7.0)))


def draw(backend, logits, filters):
    count, k = len(logits.rows), int(filters.top_k.max())
    best = logits.scores.float().topk(k).values
    best = best[logits.rows] if logits.processed is None else best
    out = SamplerOutput(ints([-1] * count), torch.full((count,), 7.0), ints([-1] * count))
    return written(backend, "sample", logits, filters, best, out)


def spoiled_logits(backend):
    """Rows 1 to 4 have no distribution."""
    logits = backend.randn(6, 1500)
    logits[1], logits[2, 1499], logits[3], logits[4, 77] = torch.nan, torch.nan, -torch.inf, torch.inf
    return logits


@pytest.mark.parametrize(("vocabulary", "edited"), [(41, False), (1024, False), (5003, False), (1100, True)])
def test_draw_gives_the_token_of_the_reference(backend, vocabulary, edited):
    raw = backend.randn(3, vocabulary, scale=3)
    raw[2, ::3] = -torch.inf
    filters = joined(
        [filters_for(3, **settings) for settings in [{}, *SETTINGS]] + [filters_for(3, target=40)]
    )
    logits = logits_for(raw, [2, 0, 2] * 8)
    logits = with_other_scores(logits) if edited else logits
    drawn = draw(backend, logits, filters)
    torch.testing.assert_close(drawn.tokens, draw(PLAIN, logits, filters).tokens)
    scored = [*drawn.tokens[:-3].tolist(), 40, 40, 40]
    torch.testing.assert_close(drawn.logprobs, raw.float().log_softmax(1)[logits.rows, scored])
    assert not drawn.stuck.any()


def test_greedy_takes_the_lowest_id_among_equals(backend):
    raw = backend.randn(3, 9001)
    raw[0, [8200, 1030, 5000]], raw[1], raw[2, 9000] = 9, -3, 9
    assert draw(backend, logits_for(raw), filters_for(3)).tokens.tolist() == [1030, 0, 9000]


@pytest.mark.parametrize(
    "settings", [{"top_p": 1e-9}, {"min_p": 1.0}, {"top_k": 1}, {"temperature": 1e-6}], ids=str
)
def test_the_tightest_filters_leave_the_equal_best(backend, settings):
    raw = backend.randn(1, 2050)
    raw[0, [3, 2049]] = 5
    drawn = draw(backend, logits_for(raw, [0] * 12), filters_for(12, **{"temperature": 1.0, **settings}))
    assert set(drawn.tokens.tolist()) == {3, 2049}


def test_draw_finds_the_one_token_that_a_mask_leaves(backend):
    raw = torch.full((1, 3000), -torch.inf, dtype=backend.dtype)
    raw[0, 2999] = -900
    filters = joined([filters_for(1, **each) for each in SETTINGS])
    drawn = draw(backend, logits_for(raw, [0] * len(SETTINGS)), filters)
    assert set(drawn.tokens.tolist()) == {2999}
    assert drawn.logprobs.tolist() == pytest.approx([0] * len(SETTINGS))


@pytest.mark.parametrize("settings", [{}, SETTINGS[1], SETTINGS[5]], ids=str)
@pytest.mark.interpreted_in_float16
def test_draw_reports_rows_that_are_not_finite(backend, settings):
    logits, filters = logits_for(spoiled_logits(backend)), filters_for(6, **settings)
    drawn = draw(backend, logits, filters)
    assert drawn.stuck.tolist() == drawn.logprobs.isnan().tolist() == [0, 1, 1, 1, 1, 0]
    assert ((drawn.tokens >= 0) & (drawn.tokens < 1500)).all()
    assert torch.equal(drawn.tokens[[0, 5]], draw(PLAIN, logits, filters).tokens[[0, 5]])


@pytest.mark.parametrize(
    ("vocabulary", "k", "edited"),
    [
        (1, 1, False),
        (37, 37, False),
        (5003, 1, False),
        (5003, 8, True),
        (5003, 40, False),
        (300, 299, False),
        (1100, 1100, True),
    ],
)
def test_top_k(backend, vocabulary, k, edited):
    raw = backend.randn(5, vocabulary, scale=3)
    logits = logits_for(raw, [4, 4, 1, 2, 3, 3, 4])
    logits = with_other_scores(logits) if edited else logits
    scores = logits.scores
    scores[1] = scores[1].round()  # many ties, and zeros of both signs
    scores[2] = scores[2].sort().values  # each token is the best so far
    scores[3, 3:] = -torch.inf  # fewer than k are left
    scores = scores if edited else raw[logits.rows].float()
    best = top_k(backend, logits, k)
    assert torch.equal(best.scores, scores.topk(k).values)
    assert torch.equal(scores.gather(1, best.tokens.long()), best.scores)
    assert [len(set(row)) for row in best.tokens.tolist()] == [k] * 7
    logprobs = raw.float().log_softmax(1)[logits.rows]
    torch.testing.assert_close(best.logprobs, logprobs.gather(1, best.tokens.long()))


@pytest.mark.interpreted_in_float16
def test_top_k_reports_rows_that_are_not_finite(backend):
    raw = spoiled_logits(backend)
    best = top_k(backend, logits_for(raw), 8)
    assert best.logprobs.isnan().sum(1).tolist() == [0, 8, 8, 8, 8, 0]
    assert ((best.tokens >= 0) & (best.tokens < 1500)).all()
    assert torch.equal(best.scores[[0, 5]], raw[[0, 5]].float().topk(8).values)


def edits_for(**changes):
    """For one draw, whose history is 300 tokens of prompt and 290 generated ones."""
    integers = {"log_softmax": 0, "table": 1, "length": 590, "prompt_length": 300, "no_eos": 0}
    penalties = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
    values = integers | penalties | {"rules": 0, "mask": -1, "forced": -1} | changes
    return LogitsProcessors(
        **{name: (torch.tensor if name in penalties else ints)([values[name]]) for name in values}
    )


def edit_tables(vocabulary, eos=(2, 40), words=None):
    """Most tokens of a history come many times."""
    token_ids = torch.randint(0, 90, (241, 5)).int() * (vocabulary // 90)
    bits = torch.randint(-(2**31), 2**31, (2, -(-vocabulary // 32) if words is None else words)).int()
    bits[:, 1:2], bits[:, 2:3] = 0, -1
    tables = (1 + torch.randperm(240)).int().view(2, 120)
    return ProcessorTables(tables, token_ids, ints(list(eos)), bits, rule_tables())


def rule_tables(*sets):
    table = TokenRuleTable.of([NO_RULES, *sets])
    arrays = vars(table).items()
    return RuleTables(*(torch.tensor(each) if name == "biases" else ints(each) for name, each in arrays))


def edit(backend, logits, edits, tables):
    result = backend.kernels.process_logits(*backend.copy((logits, edits, tables)))
    return replace(logits, processed=result.processed.cpu(), lse=result.lse.cpu())


PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.7, "frequency_penalty": -0.2}
EDITS = [
    {},
    *({name: value} for name, value in PENALTIES.items()),
    {**PENALTIES, "log_softmax": 1, "no_eos": 1, "mask": 1, "table": 0},
    {**PENALTIES, "length": 7, "prompt_length": 7},
    {**PENALTIES, "forced": 0},
    {"forced": 2, "no_eos": 1},
    {"mask": 0},
]


@pytest.mark.parametrize(
    ("vocabulary", "eos", "words"), [(2100, (2, 40), None), (99, (), 0), (200, (199,), 5)]
)
def test_edit_gives_the_scores_of_the_reference(backend, vocabulary, eos, words):
    logits = logits_for(backend.randn(3, vocabulary, scale=3), [2, 0, 2] * 3)
    edits, tables = joined([edits_for(**each) for each in EDITS]), edit_tables(vocabulary, eos, words)
    actual, expected = edit(backend, logits, edits, tables), edit(PLAIN, logits, edits, tables)
    torch.testing.assert_close(actual.processed, expected.processed)
    torch.testing.assert_close(actual.lse, logits.raw.float().logsumexp(1)[logits.rows])


def test_the_reference_edits_as_transformers_and_the_openai_formula_do():
    raw, tables = torch.randn(1, 200), edit_tables(200, words=5)
    history = tables.token_ids[tables.tables[1]].flatten()[:590].long()
    counts = history[300:].bincount(minlength=200)
    expected = RepetitionPenaltyLogitsProcessor(1.3)(history[None], raw.log_softmax(1))[0]
    expected -= 0.7 * (counts > 0) - 0.2 * counts
    for token in range(200):
        if token in (2, 40) or token >= 160 or not int(tables.bits[1, token // 32]) >> token % 32 & 1:
            expected[token] = -torch.inf
    edits = edits_for(**PENALTIES, log_softmax=1, no_eos=1, mask=1)
    torch.testing.assert_close(edit(PLAIN, logits_for(raw), edits, tables).processed[0], expected)


@pytest.mark.parametrize("length", [1, 3, 590])
def test_biases_bad_words_and_stop_tokens_act_as_the_processors_of_transformers(backend, length):
    raw, tables = backend.randn(1, 900, scale=3), edit_tables(900)
    history = tables.token_ids[tables.tables[1]].flatten()[:length].long()[None]
    seen, sets, expected = history[0].tolist(), [], []
    for count, beam, penalty in (1, 0, 1.3), (2, 1, 1.0), (300, 0, 1.3), (601, 1, 0.8):
        tokens = dict.fromkeys([seen[0], *torch.randperm(900).tolist()])
        biases = dict(zip(tokens, (torch.randn(count) * 4).tolist(), strict=False))
        # Each word begins with the end of the history, which is then spoiled in every other one.
        words = [[*([7, *seen][-size:] if size else []), 899 - size] for size in range(min(count, 6))]
        words += [[*seen[-3:], token] for token in range(100, 100 + count)]
        for at, word in enumerate(words[7::2]):
            word[at % (len(word) - 1)] += 1
        sets.append((TokenRules.of(biases, [count, 800], words), beam, penalty))
        processors = LogitsProcessorList(
            [
                SequenceBiasLogitsProcessor({(token,): bias for token, bias in biases.items()}),
                RepetitionPenaltyLogitsProcessor(penalty),
                NoBadWordsLogitsProcessor(words),
                MinLengthLogitsProcessor(1000 * beam, [2, 40, count, 800]),
            ]
        )
        expected.append(processors(history, raw.float().log_softmax(1) if beam else raw.float()))
    same = {"length": length, "prompt_length": (length + 1) // 2}
    edits = [
        edits_for(rules=1 + at, log_softmax=beam, no_eos=beam, repetition_penalty=penalty, **same)
        for at, (_, beam, penalty) in enumerate(sets)
    ]
    tables = replace(tables, rules=rule_tables(*(rules for rules, _, _ in sets)))
    for each in backend, PLAIN:
        actual = edit(each, logits_for(raw, [0] * 4), joined(edits), tables).processed
        torch.testing.assert_close(actual, torch.cat(expected))


def test_edits_hide_no_bad_row_and_a_row_with_no_token_left_is_stuck(backend):
    edits = joined([edits_for(forced=5)] * 5 + [edits_for(forced=2, no_eos=1)])
    logits = edit(backend, logits_for(spoiled_logits(backend)), edits, edit_tables(1500))
    drawn = draw(backend, logits, filters_for(6, temperature=1.0))
    assert drawn.logprobs.isnan().tolist() == [0, 1, 1, 1, 1, 0]
    assert drawn.stuck.tolist() == [0, 1, 0, 1, 0, 1]
    assert drawn.tokens[0] == 5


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
    stats = pytest.importorskip("scipy.stats")
    draws, logits = 20_000, compiled.randn(1, 2500, scale=2.5)
    filters = filters_for(draws, **settings, noise=torch.arange(draws))  # the least random noise
    counts = draw(compiled, logits_for(logits, [0] * draws), filters).tokens.bincount(minlength=2500).double()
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
    stats = pytest.importorskip("scipy.stats")
    draws, logits = 2500, torch.full((1, 2**19), -17.0)
    logits[0, 5] = 0
    tokens = draw(compiled, logits_for(logits, [0] * draws), filters_for(draws, temperature=1.0)).tokens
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
    filters = filters_for(1, temperature=1.0, noise=torch.tensor([noise]))
    assert draw(backend, logits_for(logits), filters).tokens.tolist() == [column]
