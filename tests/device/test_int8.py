"""`--quantize int8`: natively where this processor has AVX2, and as others imitate it."""

import pytest
import torch

import batchgen
import oracle
import tiny
from batchgen.core.errors import Refused
from batchgen.core.options import EngineOptions
from batchgen.device.cpu import CpuPlatform
from batchgen.device.precision import Precision
from batchgen.model.checkpoint import Checkpoint
from batchgen_kernels.cpu import gemm_int8
from batchgen_kernels.cpu.gemm_int8 import Int8Linear
from batchgen_kernels.cpu.int8_head import EXACT, Int8Head
from batchgen_kernels.reference.int8 import rounded_groups, rounded_rows

PROMPT = list(range(10, 70))


def choose(folder, platform, **options):
    options = EngineOptions(quantize="int8", **options)
    return Precision.choose(Checkpoint(str(folder)).spec, torch.bfloat16, platform, options)


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("family", ["llama", "opt"])
def test_it_costs_what_the_same_rounding_costs_in_transformers(family, native, tmp_path, monkeypatch):
    """A last bit may tip a rounding, so the two agree in size, not value for value."""
    if native and not gemm_int8.is_supported():
        pytest.skip("this processor has no AVX2")
    monkeypatch.setattr(gemm_int8, "is_supported", lambda: native)
    with batchgen.Generator(tiny.save(family, tmp_path), device="cpu", quantize="int8") as generator:
        [result] = generator.generate([PROMPT], max_tokens=24, logprobs=0, ignore_eos=True)
    model, tokens = tiny.build(family), result.completions[0].token_ids
    exact = oracle.own_logprobs(model, PROMPT, tokens)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and name != "lm_head":
            layer.weight.data = rounded_rows(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, x: rounded_groups(x[0].flatten(0, -2)).view_as(x[0]))
    theirs = (oracle.own_logprobs(model, PROMPT, tokens) - exact).abs().mean()
    ours = (torch.tensor(result.completions[0].token_logprobs) - exact).abs().mean()
    assert theirs / 2 < ours < theirs * 2


def test_a_processor_that_only_imitates_it_says_so(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(gemm_int8, "is_supported", lambda: False)
    batchgen.Generator(tiny_model, device="cpu").close()
    assert "imitated" not in caplog.text
    with batchgen.Generator(tiny_model, device="cpu", quantize="int8") as generator:
        generator.generate([PROMPT], max_tokens=1)
    assert caplog.text.count("--quantize int8, so its rounding is only imitated") == 1


def test_the_rest_is_float32_unless_a_type_is_named(tiny_model, monkeypatch):
    monkeypatch.setattr(CpuPlatform, "computes", lambda self, dtype: True)
    assert choose(tiny_model, CpuPlatform()).dtype == torch.float32
    assert choose(tiny_model, CpuPlatform(), dtype="bfloat16").name == "bfloat16"
    assert choose(tiny_model, CpuPlatform(), dtype="float16").dtype == torch.float16


def test_a_gpu_is_pointed_to_fp8(tiny_model):
    card = CpuPlatform()
    card.device = torch.device("cuda")
    with pytest.raises(Refused, match="use --quantize fp8"):
        choose(tiny_model, card)


@pytest.mark.parametrize("native", [True, False])
def test_experts_round_their_weights_and_inputs(native, tmp_path, monkeypatch):
    if native and not gemm_int8.is_supported():
        pytest.skip("this processor has no AVX2")
    monkeypatch.setattr(gemm_int8, "is_supported", lambda: native)
    with batchgen.Generator(tiny.save("mixtral", tmp_path), device="cpu", quantize="int8") as generator:
        experts = generator._engine._runner.decoder.layers[0][1].body.experts
    stored = tiny.build("mixtral").model.layers[0].mlp.experts.requires_grad_(False)
    x = torch.randn(1, stored.down_proj.shape[1], generator=torch.Generator().manual_seed(0))

    def expert(of_weights, of_inputs):
        gate, up = (of_inputs(x) @ of_weights(stored.gate_up_proj[1]).T).chunk(2, 1)
        return of_inputs(torch.nn.functional.silu(gate) * up) @ of_weights(stored.down_proj[1]).T

    found, wanted = experts(x, torch.tensor([[1]]), torch.ones(1, 1)), expert(rounded_rows, rounded_groups)
    assert (found - wanted).norm() < (expert(torch.clone, torch.clone) - wanted).norm() / 4


@pytest.mark.skipif(not CpuPlatform().computes(torch.int16), reason="the head needs AVX2")
def test_the_largest_logits_are_exact_and_so_is_a_row_that_int8_gets_far_wrong():
    generator = torch.Generator().manual_seed(0)
    weight, x = (torch.randn(rows, 100, generator=generator) for rows in (500, 5))
    weight = (weight / 10).bfloat16()
    x[3, 7] = 3000
    exact, logits = x @ weight.float().T, Int8Head.pack(weight, weight)(x)
    errors, ranks = (logits - exact).abs(), exact.argsort(1, descending=True)
    ordinary = errors.gather(1, ranks)[[0, 1, 2, 4]]
    assert ordinary[:, : EXACT // 2].max() < 1e-5 and 1e-3 < ordinary[:, 2 * EXACT :].mean() < 0.03
    assert errors[3].mean() < (Int8Linear.pack(weight, None)(x) - exact)[3].abs().mean() / 10


@pytest.mark.skipif(not CpuPlatform().computes(torch.int16), reason="the head needs AVX2")
@pytest.mark.parametrize(("dtype", "rounds"), [("auto", True), ("float32", False)])
def test_a_job_that_began_in_float32_keeps_its_head(dtype, rounds, tmp_path):
    folder = tiny.save(tiny.build("llama").double(), tmp_path)
    with batchgen.Generator(folder, device="cpu", quantize="int8", dtype=dtype) as generator:
        assert not generator.generate([PROMPT], max_tokens=2)[0].error
        assert isinstance(generator._engine._runner.decoder.head, Int8Head) == rounds
