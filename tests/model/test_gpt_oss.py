"""gpt-oss from an MXFP4 checkpoint, and in harmony. test_families.py and others cover its mechanisms."""

import json
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
from engine_features import TOKENS, assert_logprobs_equal
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import batchgen
import tiny
import tiny_harmony
from api_helpers import command, jsonl, rows_of
from batchgen.model.checkpoint import Checkpoint


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    """A checkpoint with random bytes under the published names, and the model that transformers unpacks."""
    model, generator = tiny.build("gpt-oss"), torch.Generator().manual_seed(0)
    folder = tiny.save(model, tmp_path_factory.mktemp("mxfp4"))
    tiny_harmony.tokenizer().save_pretrained(folder)
    tensors = {name: each.bfloat16() for name, each in model.state_dict().items()}
    unpacked = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = experts, outputs, inputs // 32
        blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(121, 125, shape, generator=generator, dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        unpacked[name] = convert_moe_packed_tensors(blocks, scales)
    model.load_state_dict(unpacked)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    del config["dtype"]
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    (folder / "config.json").write_text(json.dumps(config))
    return model, folder


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_mxfp4_equals_transformers_on_the_weights_that_it_unpacks(mxfp4, device):
    model, folder = mxfp4
    checkpoint = Checkpoint(str(folder))
    assert (checkpoint.spec.packing.dense_share, checkpoint.spec.packing.expert_share) == (0, 1)
    assert checkpoint.dtype == torch.bfloat16
    prompts = [TOKENS[:70], TOKENS[:64] + TOKENS[100:103], TOKENS[:1]]
    with batchgen.Generator(folder, device=device, dtype="float32", kv_cache="4MiB") as generator:
        results = generator.generate(prompts, n=2, temperature=1.0, max_tokens=8, logprobs=0)
    assert_logprobs_equal(model, prompts, results)


def test_constraints_labels_and_calls_go_through_the_channels(mxfp4):
    wrapper = tiny_harmony.tokenizer()
    tool = {
        "name": "f",
        "description": "",
        "parameters": {"properties": {"a": {"const": 1}}, "required": ["a"]},
    }
    analysis = wrapper.encode("analysis")[0]
    # The model is urged to reason, and then to end its reasoning soon.
    options = {"temperature": 1.0, "max_tokens": 200, "logit_bias": {analysis: 9, "<|end|>": 7}}
    with batchgen.Generator(mxfp4[1], device="cpu", dtype="float32", kv_cache="4MiB") as generator:
        kinds = [{"regex": "[0-9]{3}"}, {"choice": ["six", "ten"]}, {"tools": [tool], "tool_choice": "f"}]
        results = generator.generate(["hello"] * 3, row_options=kinds, reasoning_effort="low", **options)
        [ended] = generator.generate(["hello"], logit_bias={"<|call|>": 100})
    digits, label, call = completions = [each.completions[0] for each in results]
    assert re.fullmatch("[0-9]{3}", digits.text)
    assert label.text in ("six", "ten")
    assert (call.text, [(each.name, each.arguments) for each in call.tool_calls]) == ("", [("f", '{"a": 1}')])
    endings = [
        f"final<|message|>{digits.text}<|return|>",
        f"final<|message|>{label.text}",
        'commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>',
    ]
    for each, ending in zip(completions, endings, strict=True):
        thought, _, rest = wrapper.decode(each.token_ids).partition("<|end|><|start|>assistant<|channel|>")
        assert (rest, each.finish_reason) == (ending, "stop")
        assert thought.removeprefix("<|channel|>analysis<|message|>").strip() == each.reasoning
    assert ended.completions[0].token_ids == wrapper.encode("<|call|>")


def test_a_response_counts_the_tokens_before_its_answer_as_reasoning(mxfp4, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    body = {
        "input": "hello",
        "reasoning": {"effort": "high"},
        "logit_bias": {tiny_harmony.tokenizer().encode("analysis")[0]: 30, tiny.EOS: 60},
        "text": {"format": {"type": "json_schema", "name": "seven", "schema": {"const": 7}}},
    }
    requests = jsonl([{"custom_id": "a", "method": "POST", "url": "/v1/responses", "body": body}])
    options = "--device", "cpu", "--kv-cache", "4MiB", "--output", "out"
    assert command("run", requests, "--model", mxfp4[1], *options) == 0
    assert command("export", "out", "results.jsonl") == 0
    response = json.loads(Path("results.jsonl").read_text())["response"]["body"]
    assert [each["type"] for each in response["output"]] == ["reasoning", "message"]
    assert response["output"][1]["content"][0]["text"] == "7"
    generated = len(rows_of()[0]["completions"][0]["token_ids"])
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == generated - 2  # 7 and <|return|>
