"""These tests use a random model that has the tokens and the chat template of a reasoning model."""

import math
import re
from functools import partial

import pytest
import torch
import transformers

import batchgen
import oracle
import tiny
from api_helpers import chat_tokens, command, jsonl, rows_of

TEMPLATE = tiny.CHAT_TEMPLATE + (
    "{% if opened %}<think>\n{% elif enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)
OPENED = {"chat_option": {"opened": True}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Save a model that is biased towards the reasoning markers and line breaks, so they occur often."""
    folder, tokenizer, model = (
        tmp_path_factory.mktemp("reasoning_model"),
        tiny.tokenizer(),
        tiny.build("llama"),
    )
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = TEMPLATE
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 30
        model.model.norm.weight[0] = 1
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[tokenizer.encode("<think></think>\n,<|end|>"), 0] = torch.tensor(
            [0.8, 0.6, 0.7, 0.6, 0.4]
        )
    tiny.save(model, folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def reasoning_model(folder):
    with batchgen.Generator(folder, device="cpu") as generator:
        yield generator


@pytest.fixture(scope="module")
def hf_tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def samples(reasoning_model, prompt="hello", **options):
    [result] = reasoning_model.generate([prompt], **{"n": 200, "max_tokens": 30, "seed": 0} | options)
    return result.completions


def parts(hf_tokenizer, completion, opened=False):
    """Return the reasoning and the answer, found by a regular expression over the decoded tokens."""
    whole = "<think>" * opened + hf_tokenizer.decode(completion.token_ids)
    match = re.fullmatch(r"<think>(.*?)(?:</think>\n{0,2}(.*))?", whole, re.DOTALL)
    plain = partial(re.sub, r"<\|\w+\|>", "")
    return (plain(match[1]).strip(), plain(match[2] or "")) if match else (None, plain(whole))


@pytest.mark.parametrize("options", [{}, OPENED])
def test_reasoning_is_split_from_the_answer(reasoning_model, hf_tokenizer, options):
    found = samples(reasoning_model, "what does <think> mean?", **options)
    assert [(each.reasoning, each.text) for each in found] == [
        parts(hf_tokenizer, each, bool(options)) for each in found
    ]
    assert sum(bool(each.reasoning and each.text) for each in found) > 5
    assert any(each.reasoning is None for each in found) != bool(options)


def test_a_template_may_switch_thinking_off(reasoning_model):
    found = samples(reasoning_model, regex="[a-z]{3}", chat_option={"enable_thinking": False})
    assert all(each.reasoning is None and re.fullmatch("[a-z]{3}", each.text) for each in found)


def test_stops_apply_to_the_answer_alone(reasoning_model, hf_tokenizer):
    free, stopped = samples(reasoning_model, **OPENED), samples(reasoning_model, stop=[",", "\n"], **OPENED)
    assert [each.reasoning for each in stopped] == [each.reasoning for each in free]
    assert [each.text for each in stopped] == [re.split("[,\n]", each.text)[0] for each in free]
    assert any("," in each.reasoning and each.stop for each in stopped)
    assert any("</think>\n" in hf_tokenizer.decode(each.token_ids) and each.text for each in stopped)


@pytest.mark.parametrize(
    "options", [{}, OPENED, {"beam": 4, "n": 4, "max_tokens": 80, "repetition_penalty": 3, **OPENED}]
)
@pytest.mark.parametrize("constraint", [{"regex": "one|ten"}, {"choices_file": ["one", "ten"]}])
def test_constraints_apply_to_the_answer_alone(reasoning_model, constraint, options):
    finished = [
        each for each in samples(reasoning_model, **constraint, **options) if each.finish_reason == "stop"
    ]
    assert {each.text for each in finished} <= {"one", "ten"}
    assert any(each.reasoning for each in finished)


def test_a_beam_search_over_a_choices_file_skips_reasoning(reasoning_model):
    found = samples(reasoning_model, choices_file=["one", "two", "ten"], beam=3, n=3)
    assert {(each.text, each.reasoning) for each in found} == {("one", None), ("two", None), ("ten", None)}


def test_labels_are_scored_after_the_reasoning(reasoning_model, hf_tokenizer, folder):
    reference, labels = transformers.AutoModelForCausalLM.from_pretrained(folder), ["xa", "yb"]
    prompt = chat_tokens(hf_tokenizer, "hello")
    results = reasoning_model.generate(
        ["hello"] * 40, choice=labels, temperature=1, max_tokens=8, seed=0, logprobs=0
    )
    kinds = set()
    for result in results:
        [chosen] = result.completions
        kinds.add((chosen.reasoning is not None, chosen.finish_reason))
        assert (chosen.reasoning, chosen.text) == parts(hf_tokenizer, chosen)
        own = oracle.own_logprobs(reference, prompt, chosen.token_ids)
        assert chosen.token_logprobs == pytest.approx(own.tolist(), abs=1e-3)
        assert chosen.logprob == pytest.approx(own.sum().item(), abs=1e-3)
        before = prompt + chosen.token_ids[:-2]
        weights = [
            math.exp(oracle.own_logprobs(reference, before, hf_tokenizer.encode(each)).sum())
            for each in labels
        ]
        assert result.choices[0].probability == pytest.approx(weights[0] / sum(weights), abs=1e-3)
    assert kinds == {(False, "stop"), (True, "stop"), (True, "length")}


def test_a_job_stores_the_reasoning_and_warns_when_it_is_cut_off(folder, hf_tokenizer, capsys):
    flags = ["--model", folder, "-o", "out", "--chat-option", "opened=true", "--max-tokens", 3]
    flags += ["--frequency-penalty", 9]
    assert command("run", jsonl([{"prompt": "hello"}]), *flags) == 0
    [completion] = rows_of()[0]["completions"]
    assert (completion["text"], completion["finish_reason"]) == ("", "length")
    assert completion["reasoning"] == hf_tokenizer.decode(completion["token_ids"]).strip() != ""
    assert "--max-tokens" in capsys.readouterr().err


def test_truncation_leaves_room_to_close_the_reasoning_before_a_label(reasoning_model, hf_tokenizer):
    prompts = [[5] * length + hf_tokenizer.encode("<think>") for length in range(505, 512)]
    results = reasoning_model.generate(prompts, choice=["xa", "yb"], truncate="left", max_tokens=2)
    assert [each.error for each in results] == [None] * 7
