"""Checks the kernels of recurrent layers, and the gates that they share with gated attention."""

from collections.abc import Iterator

import torch
from torch import Tensor

from batchgen.device.checks.inputs import CheckInputs, Comparison, integers
from batchgen.model.recurrent import split_projection
from batchgen.model.recurrent_spec import LinearAttentionSpec, RecurrentSpec, ShortConvSpec
from batchgen_kernels import reference
from batchgen_kernels.interface import CONTINUED, ZERO_STATE, Convolution, Kernels, Recurrence, StateRuns

# Decoding, a fork, a prompt of more than a chunk that saves a state on its way, and a copy of a state.
RUNS = [(0, 1, 0, 0), (1, 2, 4, 1), (3, 19, ZERO_STATE, 5), (22, 1, CONTINUED, 2), (23, 0, CONTINUED, 3)]
TOKENS, SLOTS = 23, 6
GATED_TOKENS = 3


def gate(kernels: Kernels, inputs: CheckInputs) -> Iterator[Comparison]:
    spec = inputs.spec
    widths = {each.output_width for each in spec.attentions if each.gated}
    if spec.names.shared_gate:  # A shared expert has such a gate too.
        widths |= {layer.intermediate for layer in spec.layers if layer.mixture and layer.intermediate}
    for width in widths:
        x, factor = inputs.randn(2, GATED_TOKENS, width)
        actual = kernels.gate(inputs.place(x), inputs.place(factor), True)
        yield Comparison("a sigmoid gate", actual, reference.gate(x.float(), factor, True), inputs.tolerance)
    for layer in _layers(inputs):
        if isinstance(layer, ShortConvSpec):
            projected, mixed = (inputs.randn(GATED_TOKENS, *rows, layer.channels) for rows in ([3], []))
            own, own_mixed = inputs.place((projected, mixed))
            for x, own_x, row in (projected[:, 2], own[:, 2], 0), (mixed, own_mixed, 1):
                expected = reference.gate(x.float(), projected[:, row], False)
                yield Comparison(
                    "a gate", kernels.gate(own_x, own[:, row], False), expected, inputs.tolerance
                )


def gated_norm(kernels: Kernels, inputs: CheckInputs) -> Iterator[Comparison]:
    for layer in _layers(inputs):
        if isinstance(layer, LinearAttentionSpec):
            projected, norm = (
                inputs.randn(GATED_TOKENS, layer.projected_width),
                inputs.norm(layer.output_width),
            )
            # The groups differ in size, so that a norm over the wrong columns shows.
            x = inputs.randn(GATED_TOKENS, layer.output_width) * torch.linspace(0.2, 2, layer.output_width)
            x, settings = x.to(projected.dtype), (layer.norm_group, layer.rule == "delta")
            own_gate = split_projection(inputs.place(projected), layer)[1]
            actual = kernels.gated_norm(inputs.place(x), own_gate, inputs.place(norm), *settings)
            expected = reference.gated_norm(x.float(), split_projection(projected, layer)[1], norm, *settings)
            yield Comparison("a gated norm", actual, expected, inputs.tolerance)


def convolve(kernels: Kernels, inputs: CheckInputs) -> Iterator[Comparison]:
    for layer in _layers(inputs):
        is_short = isinstance(layer, ShortConvSpec)
        has_bias = layer.bias if isinstance(layer, ShortConvSpec) else layer.conv_bias
        filters = inputs.randn(layer.taps + 1, layer.channels, scale=0.5, dtype=torch.float32)
        convolution = Convolution(filters[1:], filters[0] if has_bias else None, silu=not is_short)
        rows = inputs.randn(TOKENS, layer.channels if is_short else layer.projected_width)
        states = inputs.randn(SLOTS, *layer.history_shape)
        own_rows, own_convolution, own_states, own_batch = inputs.place((rows, convolution, states, _batch()))
        actual = kernels.convolve(own_rows[:, : layer.channels], own_convolution, own_states, own_batch)
        wide_states = states.float()
        expected = reference.convolve(rows[:, : layer.channels].float(), convolution, wide_states, _batch())
        yield Comparison("a convolution", actual, expected, inputs.tolerance)
        yield Comparison("the state of a convolution", own_states, wide_states)


def linear_attention(kernels: Kernels, inputs: CheckInputs) -> Iterator[Comparison]:
    for layer in _layers(inputs):
        if isinstance(layer, LinearAttentionSpec):
            qkv, projected = inputs.randn(TOKENS, layer.channels), inputs.randn(TOKENS, layer.projected_width)
            rate, bias, skip = inputs.randn(3, layer.heads, scale=0.5, dtype=torch.float32)
            own_skip = skip * layer.key_dim**0.5 if layer.rule == "mamba2" else None
            recurrence = Recurrence(layer.key_heads, (rate - 1).exp(), bias - 1, own_skip)
            states = inputs.randn(SLOTS, *layer.matrix_shape, scale=0.3, dtype=torch.float32)
            own_states, own_controls = inputs.place(states), _controls(inputs.place(projected), layer)
            actual = kernels.linear_attention(
                inputs.place(qkv), own_controls, inputs.place(recurrence), own_states, inputs.place(_batch())
            )
            controls = _controls(projected, layer)
            expected = reference.linear_attention(qkv.float(), controls, recurrence, states, _batch())
            tolerance = 4 * inputs.tolerance  # On tensor cores, the operands of each product are rounded too.
            yield Comparison("linear attention", actual, expected, tolerance)
            yield Comparison("a recurrent state", own_states.flatten(2), states.flatten(2), tolerance)


def _layers(inputs: CheckInputs) -> list[RecurrentSpec]:
    return list(dict.fromkeys(inputs.spec.recurrent_layers))


def _controls(projected: Tensor, layer: LinearAttentionSpec) -> Tensor:
    return split_projection(projected, layer)[2]


def _batch() -> StateRuns:
    """Return the runs. The row past their count would overwrite a state that must stay as it is."""
    return StateRuns(integers([*RUNS, (TOKENS, 0, CONTINUED, 4)]), integers([len(RUNS)]))
