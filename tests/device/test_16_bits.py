"""The defaults for a 16-bit checkpoint on x86: `--dtype bfloat16` with AMX, and `--dtype int16` without."""

import json

import pytest
import torch

import batchgen
import oracle
import tiny
from api_helpers import command
from batchgen.core.options import EngineOptions
from batchgen.device.cpu import CpuPlatform
from batchgen.device.precision import Precision
from batchgen.model.checkpoint import Checkpoint

PROMPT = list(range(10, 70))
needs_avx2 = pytest.mark.skipif(not CpuPlatform().computes(torch.int16), reason="the product needs AVX2")
needs_amx = pytest.mark.skipif(not CpuPlatform().computes(torch.bfloat16), reason="the product needs AMX")


def processor_with(monkeypatch, *dtypes):
    monkeypatch.setattr(CpuPlatform, "computes", lambda self, dtype: dtype in (torch.float32, *dtypes))


@pytest.mark.parametrize(
    ("has", "stored", "options", "name", "products", "cache"),
    [
        ("int16", "bfloat16", {}, "int16", "int16", "float16"),
        ("int16", "float16", {}, "int16", "int16", "float16"),
        ("int16", "float32", {}, "float32", "float32", "float32"),
        ("int16 int8", "float32", {"quantize": "int8"}, "int16", "int16", "float16"),
        ("int16", "bfloat16", {"dtype": "float32"}, "float32", "float32", "float32"),
        ("int16 bfloat16", "bfloat16", {}, "bfloat16", "bfloat16", "bfloat16"),
        ("int16 bfloat16", "float16", {}, "int16", "int16", "float16"),
        ("int16 bfloat16 int8", "bfloat16", {"quantize": "int8"}, "bfloat16", "bfloat16", "bfloat16"),
        ("int16", "bfloat16", {"dtype": "bfloat16"}, "bfloat16", "bfloat16", "bfloat16"),
        ("", "bfloat16", {}, "float32", "float32", "float32"),
        ("", "bfloat16", {"dtype": "int16"}, "int16", "float32", "float32"),
    ],
)
def test_the_type_on_a_cpu(tiny_model, monkeypatch, has, stored, options, name, products, cache):
    processor_with(monkeypatch, *(getattr(torch, each) for each in has.split()))
    spec = Checkpoint(str(tiny_model)).spec
    chosen = Precision.choose(spec, getattr(torch, stored), CpuPlatform(), EngineOptions(**options))
    assert chosen.name == name
    assert (chosen.product_dtype, chosen.cache_dtype) == (getattr(torch, products), getattr(torch, cache))
    assert (chosen.notice is not None) == (name != products)


@pytest.mark.parametrize(
    ("dtype", "other"),
    [
        pytest.param("int16", torch.float16, marks=needs_avx2),
        pytest.param("bfloat16", torch.bfloat16, marks=needs_amx),
    ],
)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("mixtral", {}),
        *(
            pytest.param(family, {}, marks=pytest.mark.slow)
            for family in ("gpt2", "gemma2", "gemma3", "deepseek-v3", "gpt-oss", "qwen3-next")
        ),
        pytest.param("llama", {"model_impl": "transformers"}, marks=pytest.mark.slow),
        pytest.param("llama", {"tensor_parallel": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_it_is_nearer_to_float32_than_transformers_is_in_16_bits(family, options, dtype, other, tmp_path):
    if dtype == "bfloat16" and "model_impl" in options:
        pytest.skip("transformers' layers stay in bfloat16")
    model = tiny.build(family).bfloat16()
    with batchgen.Generator(tiny.save(model, tmp_path), device="cpu", dtype=dtype, **options) as generator:
        [result] = generator.generate([PROMPT], max_tokens=24, logprobs=0, ignore_eos=True)
    tokens, ours = result.completions[0].token_ids, torch.tensor(result.completions[0].token_logprobs)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    exact, half = (
        oracle.own_logprobs(type(model).from_pretrained(tmp_path, dtype=each, **eager), PROMPT, tokens)
        for each in (torch.float32, other)
    )
    # In bfloat16 a close choice between experts flips now and then, on either side, and rules the mean.
    typical = torch.median if dtype == "bfloat16" else torch.mean
    assert 1e-5 < typical((ours - exact).abs()) < typical((half - exact).abs())


@needs_avx2
@pytest.mark.parametrize("projection", ["k_proj", "v_proj"])
def test_what_overflows_the_cache_fails_its_row(projection, tmp_path):
    model = tiny.build("llama")
    getattr(model.model.layers[0].self_attn, projection).weight.data[0] *= 1e6
    with batchgen.Generator(tiny.save(model, tmp_path), device="cpu", dtype="int16") as generator:
        [result] = generator.generate([PROMPT], max_tokens=2)
    assert result.error_code == "not_finite"


@needs_avx2
def test_a_job_keeps_its_type_on_a_processor_that_lacks_it(tmp_path, monkeypatch, caplog):
    folder, rows = tiny.save(tiny.build("llama").bfloat16(), tmp_path / "model"), tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"prompt": f"row {row}"}) + "\n" for row in range(3)))
    run = "run", rows, "--model", folder, "--device", "cpu", "--max-tokens", 4, "--output", tmp_path / "out"
    processor_with(monkeypatch, torch.int16)
    assert command(*run, "--limit", 1) == 0
    processor_with(monkeypatch)
    assert command(*run) == 0
    assert "has no int16 products" in caplog.text
    assert json.loads((tmp_path / "out/_job.json").read_text())["settings"]["dtype"] == "int16"
    assert len(batchgen.read(tmp_path / "out")) == 3


@pytest.mark.parametrize(
    ("dtype", "route"),
    [
        pytest.param("int16", "Int16Linear", marks=needs_avx2),
        pytest.param("bfloat16", "AmxBfloat16Linear", marks=needs_amx),
    ],
)
def test_the_doctor_checks_it(tiny_model, capsys, dtype, route):
    assert command("doctor", "--model", tiny_model, "--device", "cpu", "--dtype", dtype) == 0
    assert f"{dtype}, by {route}" in capsys.readouterr().out
