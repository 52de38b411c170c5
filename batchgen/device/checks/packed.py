"""Checks the products with packed weights, in each format that the model has."""

from collections.abc import Iterator

import torch

from batchgen.device.checks.inputs import CheckInputs, Comparison
from batchgen.device.checks.layers import (
    COMPARED_OUTPUTS,
    TOKENS,
    layer_products,
    mixtures_of,
    product_tolerance,
    routed_tokens,
)
from batchgen.device.checks.random_packed import random_packed
from batchgen_kernels import reference
from batchgen_kernels.interface import ClampedSwiglu, Kernels
from batchgen_kernels.packed import Expert, PackedFormat, PackedWeight
from batchgen_kernels.reference.packed import widen

MANY_TOKENS = 515  # A back end may take another route for so many.
DISTINCT_ROWS = 61  # A weight repeats so many random rows, which is quick. No tile has a multiple of them.


def packed_linear(kernels: Kernels, inputs: CheckInputs) -> Iterator[Comparison]:
    packing = inputs.precision.packing(inputs.spec)
    shapes = dict.fromkeys(each[:3] for each in layer_products(inputs))
    for format in packing.formats if packing and packing.dense_share else ():
        for outputs, width, has_bias in shapes:
            weight, bias = (
                _weight(inputs, format, outputs, width),
                inputs.randn(outputs) if has_bias else None,
            )
            some = torch.linspace(0, outputs - 1, COMPARED_OUTPUTS, dtype=torch.float64, device="cpu").long()
            product = kernels.packed_linear(weight.to(inputs.device), inputs.place(bias))
            x, residual = inputs.randn(MANY_TOKENS, width), inputs.randn(MANY_TOKENS, outputs)
            expected = x.float() @ widen(weight[some]).T + (0 if bias is None else bias[some].float())

            what, tolerance = (
                f"the product with {outputs} x {width} weights of {format}",
                product_tolerance(inputs),
            )
            for count in (1, TOKENS, MANY_TOKENS):
                actual = product(inputs.place(x[:count])).cpu()[:, some]
                yield Comparison(f"{what}, for {count} tokens", actual, expected[:count], tolerance)
            actual = product.add_to(*inputs.place((residual, x))).cpu()[:, some]
            yield Comparison(f"{what}, added to a residual", actual, expected + residual[:, some], tolerance)


def packed_experts(kernels: Kernels, inputs: CheckInputs) -> Iterator[Comparison]:
    """The reference runs on the device here, and the experts share their weights' memory until then."""
    spec, packing = inputs.spec, inputs.precision.packing(inputs.spec)
    share = packing.expert_share if packing else 0
    for mixture in mixtures_of(spec):
        formats: list[PackedFormat | None] = [*packing.formats] if packing and share else []
        formats += [None] if mixture.bias and share < 1 else []  # for wide matrices
        for format in formats:
            count, inner, width = mixture.experts, mixture.intermediate, mixture.latent or spec.hidden
            outputs = inner * (1 + spec.gated)
            up, down = (
                _weight(inputs, format, *shape).to(inputs.device) if format else inputs.weight(*shape)
                for shape in ((outputs + count, width), (width + count, inner))
            )
            experts = [Expert([up[at : at + outputs]], down[at : at + width]) for at in range(count)]
            experts = [_with_biases(each, inputs) for each in experts] if mixture.bias else experts
            given, dtype = routed_tokens(inputs, mixture), inputs.precision.dtype
            expected = reference.packed_experts(experts, spec.activation, dtype)(*given)
            actual = kernels.packed_experts(experts, spec.activation, dtype)(*given)
            what = f"{mixture.top_k} of {count} experts of {format or dtype}"
            yield Comparison(what, actual, expected, product_tolerance(inputs))


def _with_biases(expert: Expert, inputs: CheckInputs) -> Expert:
    """Return the expert with random biases, of which some reach the limit of a clamped activation."""
    activation = inputs.spec.activation
    scale = activation.limit if isinstance(activation, ClampedSwiglu) else 1.0
    up, down = inputs.randn(len(expert.up[0]), scale=scale), inputs.randn(len(expert.down), scale=scale)
    return expert._replace(up_bias=inputs.place(up), down_bias=inputs.place(down))


def _weight(inputs: CheckInputs, format: PackedFormat, outputs: int, width: int) -> PackedWeight:
    rows = random_packed(format, DISTINCT_ROWS, width, width**-0.5, inputs.generator)
    return rows[torch.arange(outputs, device="cpu") % DISTINCT_ROWS]
