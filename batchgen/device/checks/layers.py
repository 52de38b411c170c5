"""Checks the kernels that treat each token alone: norms, activations, linear layers, routing and experts."""

from collections.abc import Iterator

import torch
from torch import Tensor

from batchgen.device.checks.inputs import TOLERANCE, CheckInputs, Comparison
from batchgen.model.spec import LatentAttentionSpec, MoeSpec, Spec
from batchgen_kernels import reference
from batchgen_kernels.interface import ActivationSpec, FusingLinear, Kernels, Norm, Routing
from batchgen_kernels.reference import fp8, int8

TOKENS = 3
COMPARED_OUTPUTS = 64  # Only so many outputs of a linear layer are compared, since the CPU computes them.
CPU_VOCAB = 4099
ROUTED_TOKENS = 12
EXPERT_TOKENS = 131  # more than a tile of rows
# How each dtype rounds a layer's weights and its inputs, and the tolerance. A value halfway between two steps
# of a narrow dtype may go either way, and tensor cores add FP8 products with fewer bits than float32 has.
QUANTIZED = {
    fp8.FP8: (fp8.rounded_rows, fp8.rounded_rows, 0.15),
    torch.int8: (int8.rounded_rows, int8.rounded_groups, 0.05),
}


def _mlp_widths(spec: Spec) -> list[int]:
    """Return the different widths of the MLPs and shared experts."""
    return sorted({layer.intermediate for layer in spec.layers} - {0})


def normalize(kernels: Kernels, inputs: CheckInputs) -> Iterator[Comparison]:
    spec = inputs.spec
    parts = [(spec.hidden, 0, spec.hidden)]  # a row's stride, its first column, and its number of columns
    if spec.names.qk_norms and spec.qk_norm_width == "projection":
        queries, keys, values = spec.attentions[0].qkv_widths
        parts += [(queries + keys + values, 0, queries), (queries + keys + values, queries, keys)]
    widths = {each.query_rank for each in spec.attentions if isinstance(each, LatentAttentionSpec)}
    parts += [(width, 0, width) for width in sorted({*widths, spec.per_layer_width} - {0})]
    for stride, start, width in parts:
        x, norm = inputs.randn(TOKENS, stride) + 1, inputs.norm(width)
        x[0] *= spec.eps**0.5  # a row in which epsilon matters
        actual = kernels.normalize(inputs.place(x).narrow(1, start, width), inputs.place(norm))
        expected = reference.normalize(x.narrow(1, start, width).float(), norm)
        yield Comparison(f"a row of {width}", actual, expected, inputs.tolerance)


def activate(kernels: Kernels, inputs: CheckInputs) -> Iterator[Comparison]:
    spec = inputs.spec
    per_layer = [(spec.per_layer_width, False)] if spec.per_layer_width else []
    for width, gated in [(width, spec.gated) for width in _mlp_widths(spec)] + per_layer:
        x = inputs.randn(TOKENS, width * (1 + gated), scale=2)
        actual = kernels.activate(inputs.place(x), spec.activation, gated)
        expected = reference.activate(x.float(), spec.activation, gated)
        yield Comparison(str(spec.activation), actual, expected, inputs.tolerance)


def linear(kernels: Kernels, inputs: CheckInputs) -> Iterator[Comparison]:
    spec = inputs.spec
    # Packing a whole head would take a CPU many seconds, and its kernel does not depend on the outputs.
    vocab = min(spec.vocab, CPU_VOCAB) if inputs.device.type == "cpu" else spec.vocab
    head = vocab, spec.embedding_width or spec.hidden, False, None
    for shape in [head, *([] if inputs.precision.quant_dtype else layer_products(inputs))]:
        yield from _product(kernels, inputs, *shape, quantized=False)


def quantized_linear(kernels: Kernels, inputs: CheckInputs) -> Iterator[Comparison]:
    if inputs.precision.quant_dtype:
        for shape in layer_products(inputs):
            yield from _product(kernels, inputs, *shape, quantized=True)


def layer_products(inputs: CheckInputs) -> list[tuple[int, int, bool, Norm | ActivationSpec | None]]:
    """Return each linear layer's outputs and inputs, whether it has a bias, and what it may be fused with."""
    spec = inputs.spec
    norm = inputs.norm(spec.hidden) if spec.names.norms_in else None
    activation = ActivationSpec(spec.activation, spec.gated)
    shapes: list[tuple[int, int, bool, Norm | ActivationSpec | None]] = []
    for qkv, attended in dict.fromkeys((sum(each.qkv_widths), each.output_width) for each in spec.attentions):
        shapes += [(qkv, spec.hidden, spec.qkv_bias, norm), (spec.hidden, attended, spec.out_bias, None)]
    for layer in dict.fromkeys(spec.recurrent_layers):
        shapes.append((layer.projected_width, spec.hidden, layer.bias, norm))
        shapes.append((spec.hidden, layer.output_width, layer.bias, None))
    for width in _mlp_widths(spec):
        shapes.append((width * (1 + spec.gated), spec.hidden, spec.mlp_bias, norm))
        shapes.append((spec.hidden, width, spec.mlp_bias, activation))
    return shapes


def _product(
    kernels: Kernels,
    inputs: CheckInputs,
    outputs: int,
    width: int,
    has_bias: bool,
    prologue: Norm | ActivationSpec | None,
    quantized: bool,
) -> Iterator[Comparison]:
    weight, bias = inputs.weight(outputs, width), inputs.randn(outputs) if has_bias else None
    some = torch.linspace(0, outputs - 1, COMPARED_OUTPUTS, dtype=torch.float64, device="cpu").long()
    rows = weight[inputs.place(some)].cpu().float()
    make = inputs.precision.layer_linear(kernels) if quantized else kernels.linear
    product = make(weight, inputs.place(bias))
    fused = product.fuse(inputs.place(prologue)) if prologue and isinstance(product, FusingLinear) else None

    x = inputs.randn(
        TOKENS, width * (2 if fused and isinstance(prologue, ActivationSpec) and prologue.gated else 1)
    )
    wide, tolerance = _apply_prologue(x.float(), prologue if fused else None), product_tolerance(inputs)
    if quantized and inputs.precision.quant_dtype:
        of_weights, of_inputs, tolerance = QUANTIZED[inputs.precision.quant_dtype]
        rows, wide = of_weights(rows), of_inputs(wide)
    expected = wide @ rows.T + (0 if bias is None else bias[some].float())

    product, what = fused or product, f"the product with a {outputs} x {width} weight"
    yield Comparison(what, product(inputs.place(x)).cpu()[:, some], expected, tolerance)
    residual = inputs.randn(TOKENS, outputs)
    actual = product.add_to(inputs.place(residual), inputs.place(x)).cpu()[:, some]
    yield Comparison(f"{what}, added to a residual", actual, expected + residual[:, some], tolerance)


def _apply_prologue(x: Tensor, prologue: Norm | ActivationSpec | None) -> Tensor:
    if prologue is None:
        return x
    return (
        reference.normalize(x, prologue) if isinstance(prologue, Norm) else reference.activate(x, *prologue)
    )


def product_tolerance(inputs: CheckInputs) -> float:
    """cuBLAS may add partial sums in the model's type, and the user may have allowed it TF32."""
    return max(8 * TOLERANCE[inputs.precision.torch_dtype], 1e-2)


def route(kernels: Kernels, inputs: CheckInputs) -> Iterator[Comparison]:
    for mixture in mixtures_of(inputs.spec):
        count, sigmoid = mixture.experts, mixture.scoring == "sigmoid"
        scales, bias = inputs.randn(2, count, scale=0.2, dtype=torch.float32)
        bias_or_none = bias if inputs.spec.names.router_bias else None
        routing = Routing(
            mixture.top_k,
            mixture.renormalize,
            scales + 1,
            sigmoid,
            bias_or_none,
            mixture.groups,
            mixture.top_groups,
        )
        # Every dtype holds these logits exactly, so there are no ties. The last token's are NaN.
        ranks = torch.stack([inputs.shuffled(count) for _ in range(ROUTED_TOKENS)])
        spread = (ranks - count // 2) * 2.0 ** (3 - count.bit_length())
        logits = spread.to(torch.float32 if sigmoid else inputs.precision.dtype)
        logits[-1] = torch.nan
        ids, weights = kernels.route(*inputs.place((logits, routing)))
        expected_ids, expected_weights = reference.route(logits, routing)
        yield Comparison("the range of the experts", ids, ids.clamp(0, count - 1))
        yield Comparison("a chosen expert", ids[:-1], expected_ids[:-1])
        yield Comparison("an expert's weight", weights, expected_weights, TOLERANCE[torch.float32])


def mixtures_of(spec: Spec) -> list[MoeSpec]:
    return list(dict.fromkeys(layer.mixture for layer in spec.layers if layer.mixture))


def experts(kernels: Kernels, inputs: CheckInputs) -> Iterator[Comparison]:
    """The reference runs on the device here, since a layer's experts may take gigabytes."""
    spec, packing = inputs.spec, inputs.precision.packing(inputs.spec)
    unbiased = [each for each in mixtures_of(spec) if not each.bias]  # `packed_experts` runs the others
    for mixture in () if packing and packing.expert_share == 1 else unbiased:
        count, chosen = mixture.experts, mixture.top_k
        width = mixture.latent or spec.hidden
        up = inputs.weight(count * (1 + spec.gated) * mixture.intermediate, width).view(count, -1, width)
        down = inputs.weight(count * width, mixture.intermediate).view(count, -1, mixture.intermediate)
        given = routed_tokens(inputs, mixture)
        expected = reference.experts(up, down, spec.activation)(*given)
        actual = kernels.experts(up, down, spec.activation)(*given)
        yield Comparison(f"{chosen} of {count} experts", actual, expected, product_tolerance(inputs))


def routed_tokens(inputs: CheckInputs, mixture: MoeSpec) -> tuple[Tensor, Tensor, Tensor]:
    """Return the arguments of `Experts`, on the device."""
    count, chosen, width = mixture.experts, mixture.top_k, mixture.latent or inputs.spec.hidden
    # Every token takes the last expert, and a few others share the rest. Of many, most get none.
    scores = inputs.randn(EXPERT_TOKENS, count, dtype=torch.float32)
    scores[:, -1] = 10
    scores[:, inputs.shuffled(count)[: chosen + 1].long()] += 5
    shares = inputs.randn(EXPERT_TOKENS, chosen, dtype=torch.float32).softmax(1)
    return inputs.place((inputs.randn(EXPERT_TOKENS, width), scores.topk(chosen).indices, shares))
