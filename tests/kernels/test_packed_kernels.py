"""Products with packed weights, against the ordinary product with the widened weight."""

from dataclasses import replace

import pytest
import torch

from batchgen.device.checks.random_packed import random_packed
from batchgen_kernels import cpu, reference
from batchgen_kernels.packed import Expert, PackedFormat, PackedWeight, concatenate, pack_nibbles
from batchgen_kernels.reference.packed import widen

AWQ = PackedFormat("int4", 32, torch.float16, has_zeros=True)
DESC_ACT = PackedFormat("int4", 0, torch.float16, has_zeros=True, has_g_idx=True)
MXFP4 = PackedFormat("e2m1", 32, torch.float8_e8m0fnu)
FORMATS = [
    AWQ,
    DESC_ACT,
    MXFP4,
    PackedFormat("int4", 48, torch.float16),
    PackedFormat("int8", 0, torch.float32),
    PackedFormat("e2m1", 16, torch.float8_e4m3fn, has_output_scales=True),
    PackedFormat("e4m3", 128, torch.float32),
    PackedFormat("e5m2", 0, torch.float32),
]


def random_weight(format, outputs, inputs):
    return random_packed(format, outputs, inputs, inputs**-0.5)


def assert_near(found, wanted, dtype):
    assert found.dtype == dtype
    assert (found.cpu() - wanted).abs().max() < (4 * torch.finfo(dtype).eps + 1e-6) * wanted.abs().max()


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_a_packed_layer_equals_its_widened_weight(backend, format):
    weight, bias = random_weight(format, 70, 101), backend.randn(70)
    layer = backend.kernels.packed_linear(backend.copy(weight), backend.copy(bias))
    if backend.kernels is not cpu:
        layer = replace(layer, many_tokens=20)
    for tokens in 1, 3, 27:
        x, residual = backend.randn(tokens, 101), backend.randn(tokens, 70)
        wanted = x.float() @ widen(weight).T + bias
        assert_near(layer(backend.copy(x)), wanted, backend.dtype)
        found = layer.add_to(backend.copy(residual), backend.copy(x))
        assert_near(found.to(backend.dtype), wanted + residual, backend.dtype)


@pytest.mark.parametrize(
    ("numbers", "values"),
    [
        ("e2m1", torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])),
        ("e4m3", torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()),
        ("e5m2", torch.arange(256, dtype=torch.uint8).view(torch.float8_e5m2).float()),
        ("int8", torch.arange(256.0) - 128),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_every_finite_code_has_its_exact_value(backend, numbers, values):
    finite = values.isfinite()
    codes = torch.arange(len(values), dtype=torch.uint8)[finite, None]
    if numbers == "e2m1":
        weight = PackedWeight(numbers, 1, pack_nibbles(codes), torch.ones(16, 1).to(torch.float8_e8m0fnu))
    else:
        weight = PackedWeight(numbers, 1, codes, torch.ones(len(codes), 1))
    assert torch.equal(widen(weight)[:, 0], values[finite])
    one = torch.ones(1, 1, dtype=backend.dtype, device=backend.device)
    found = backend.kernels.packed_linear(backend.copy(weight), None)(one)
    assert torch.equal(found.cpu().float()[0], values[finite])


def test_a_large_weight_is_widened_in_pieces(backend, monkeypatch):
    if backend.kernels is cpu:
        pytest.skip("the next test has the CPU's pieces")
    monkeypatch.setattr("batchgen_kernels.gpu.packed.SCRATCH_WEIGHTS", 128 * 32)
    weight, x = random_weight(AWQ, 300, 32), backend.randn(2, 32)
    layer = replace(backend.kernels.packed_linear(backend.copy(weight), None), many_tokens=1)
    assert_near(layer(backend.copy(x)), x.float() @ widen(weight).T, backend.dtype)


@pytest.mark.parametrize("format", FORMATS[:4], ids=str)
def test_on_a_cpu_a_token_does_not_depend_on_the_others(format):
    torch.manual_seed(0)
    weight, x = random_weight(format, 40, 1700), torch.randn(90, 1700)
    layer = cpu.packed_linear(weight, None)
    assert_near(layer(x), x @ widen(weight).T, torch.float32)
    for tokens in 1, 2, 7, 13:
        assert torch.equal(layer(x[:tokens]), layer(x)[:tokens])


@pytest.mark.parametrize("kind", ["alike", "g_idx", "mixed"])
def test_each_token_gets_the_weighted_sum_of_its_packed_experts(backend, kind):
    tokens, count, hidden, inner = 70, 3, 48, 32
    format = DESC_ACT if kind == "g_idx" else MXFP4

    def expert(number):
        gate, up = (random_weight(format, inner, hidden) for _ in range(2))
        down = random_weight(AWQ if kind == "mixed" else format, hidden, inner)
        if kind == "mixed" and number == 1:
            up = widen(up, backend.dtype)
        return Expert((gate, up), down, backend.randn(2 * inner), backend.randn(hidden))

    experts, x = [expert(number) for number in range(count)], backend.randn(tokens, hidden)
    # Two experts get more than a tile of rows, and the one between them gets none.
    shares, chosen = (torch.rand(tokens, count) + torch.tensor([0, -9, 0])).topk(2)
    outputs = []
    for each in experts:
        gates, values = (x.float() @ torch.cat([widen(part) for part in each.up]).T + each.up_bias).chunk(
            2, 1
        )
        outputs.append(torch.nn.functional.silu(gates) * values @ widen(each.down).T + each.down_bias)
    wanted = (torch.stack(outputs, 1)[torch.arange(tokens)[:, None], chosen] * shares[..., None]).sum(1)

    for kernels in backend.kernels, reference:
        placed = (Expert(*backend.copy(tuple(each))) for each in experts)
        found = kernels.packed_experts(placed, "silu", backend.dtype)(*backend.copy((x, chosen, shares)))
        assert_near(found, wanted, backend.dtype)


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize(("start", "count"), [(0, 96), (96, 96), (16, 64), (33, 33), (128, 64)])
def test_rows_and_columns_are_cut_as_in_a_tensor(format, start, count):
    weight = random_weight(format, 6, 192)
    rows = concatenate([weight[torch.tensor([4, 1])], weight[2:]])
    assert torch.equal(widen(rows), widen(weight)[[4, 1, 2, 3, 4, 5]])
    part = weight.columns(start, count)
    assert torch.equal(widen(part), widen(weight)[:, start : start + count])
    assert part.group % 16 == 0 and (part.g_idx is None or format.has_g_idx or start % 16)
