"""A row that cannot be answered gets an error, and its neighbours get what they would have had anyway."""

import numpy as np
import pytest
import torch

import batchgen
import tiny
from batchgen.core.matcher import Matcher
from batchgen.core.options import Decoding
from batchgen.core.records import Request
from batchgen.engine.core import EngineCore

GOOD = ["hello world", "one two three"]


@pytest.fixture(scope="module")
def generator(tiny_model):
    return batchgen.Generator(tiny_model, device="cpu", max_length=64)


def tokens(results):
    return [[each.token_ids for each in result.completions] for result in results]


def test_bad_prompts_fail_alone(generator):
    bad = [
        ("", "empty"),
        (" \n", "empty"),
        (None, "empty"),
        ([], "empty"),
        ([{"role": "user", "content": ""}], "empty"),
        ("a\ud800", "malformed"),
        (12, "malformed"),
        (float("nan"), "malformed"),
        (["text", "in a list"], "malformed"),
        ([1, None], "malformed"),
        ([True], "malformed"),
        ([5, -1], "malformed"),
        ([5, tiny.VOCAB], "malformed"),
        ([2**70], "malformed"),
        ([{"content": "no role"}], "malformed"),
        ([{"role": "user", "content": None}], "malformed"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "unsupported"),
        ([{"role": "user", "content": "hello"}, "text"], "malformed"),
        ([5] * 65, "too_long"),
        ([5] * 64, "too_long"),
        ("x" * 3_000_000, "too_long"),
    ]
    first, *failed, last = generator.generate(
        [GOOD[0], *(prompt for prompt, _ in bad), GOOD[1]], max_tokens=6
    )
    assert [each.error_code for each in failed] == [code for _, code in bad]
    assert all(each.error and each.completion is None for each in failed)
    assert tokens([first, last]) == tokens(generator.generate(GOOD, max_tokens=6))


def test_bad_row_options_fail_alone(generator):
    bad = [
        {"max_tokens": 0},
        {"temprature": 1},
        {"n": 3, "beam": 2},
        "{not json",
        "[1]",
        {"stop": ""},
        {"n": {1}},
    ]
    fine = ['{"max_tokens": 2, "beam": 2}', {"max_tokens": 2.0, "top_k": None}]
    results = generator.generate(["hello"] * 9, row_options=bad + fine, temperature=0.5, ignore_eos=True)
    assert [each.error_code for each in results] == ["bad_options"] * 7 + [None] * 2
    assert "did you mean 'temperature'" in results[1].error
    assert [len(each.completions[0].token_ids) for each in results[7:]] == [2, 2]
    with pytest.raises(batchgen.BatchgenError, match="3 prompts, but row_options for 2"):
        generator.generate(["hello"] * 3, row_options=fine)


@pytest.mark.parametrize("options", [{}, {"beam": 2}])
def test_a_prompt_with_little_room_ends_at_the_models_length(generator, options):
    results = generator.generate([[5] * 63, [5] * 60], max_tokens=100, ignore_eos=True, **options)
    assert [(len(each.completions[0].token_ids), each.completions[0].finish_reason) for each in results] == [
        (1, "length"),
        (4, "length"),
    ]


def test_huge_limits_end_at_the_models_length(generator):
    [result] = generator.generate([[5] * 60], row_options=[{"min_tokens": 2**63, "max_tokens": 2**64}])
    assert len(result.completions[0].token_ids) == 4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_mask_that_leaves_no_token_fails_its_row_alone(device, tiny_model):
    class Impossible(Matcher):
        def after(self, token):
            return self

        def mask(self):
            return np.zeros(1, np.int32)

    kinds = [{}, {"temperature": 1, "top_p": 0.5}, {"temperature": 1, "top_k": 3}, {"beam": 2}]
    with batchgen.Generator(tiny_model, device=device, kv_cache="1MiB") as generator:
        generator.generate([[5]], max_tokens=1)
        for kind in kinds:
            prompt, decoding = np.array([5, 6], np.int32), Decoding(max_tokens=3, **kind)
            requests = [Request(0, prompt, decoding, matcher=Impossible()), Request(1, prompt, decoding)]
            answers = EngineCore(generator._engine._runner).run(requests)
            assert {each.request.row: each.error and each.error.code for each in answers} == {
                0: "no_token",
                1: None,
            }


def test_a_row_that_outgrows_the_pool_fails_alone(tiny_model, generator):
    small = batchgen.Generator(tiny_model, device="cpu", block_size=8, kv_cache=32 * 256)
    prompts = [[5] * 33, [5] * 20, [6] * 20, [7] * 20, [8] * 9]
    kinds = [{}, {"max_tokens": 14}, {"beam": 4}, {"n": 5, "temperature": 1}, {}]
    options = {"max_tokens": 13, "ignore_eos": True, "seed": 0}
    results = small.generate(prompts, row_options=kinds, **options)
    assert [each.error_code for each in results] == ["too_long"] * 3 + [None] * 2
    assert all("--kv-cache" in each.error for each in results[:3])
    assert tokens(results[3:]) == tokens(generator.generate(prompts, row_options=kinds, **options)[3:])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "options",
    [{}, {"n": 3, "top_p": 0.5, "top_k": 9}, {"beam": 3}, {"repetition_penalty": 1.2, "logprobs": 2}],
)
def test_logits_that_are_not_finite_fail_their_row_alone(device, options, tmp_path):
    model = tiny.build("llama")
    with torch.no_grad():
        model.model.embed_tokens.weight[4] = torch.nan
        model.lm_head.weight[4] = 0  # so that no row comes to it by itself
    generator = batchgen.Generator(tiny.save(model, tmp_path), device=device, block_size=4, kv_cache="1MiB")
    common = list(range(10, 50))  # the bad row comes first in order, and computes these for the others
    good = [[*common, 60], [*common, 61, 62]]
    *neighbours, bad = generator.generate([*good, [*common, 4, 9]], max_tokens=5, seed=0, **options)
    assert bad.error_code == "not_finite"
    fresh = batchgen.Generator(tmp_path, device=device, kv_cache="1MiB")
    assert tokens(neighbours) == tokens(fresh.generate(good, max_tokens=5, seed=0, **options))
    assert all(each.error is None for each in neighbours)
