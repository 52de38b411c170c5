"""The kernels of recurrent layers, against their definitions written out a token at a time."""

import pytest
import torch
from kernel_backends import ints
from torch.nn import functional

from batchgen.core import step
from batchgen_kernels import interface, reference
from batchgen_kernels.interface import CONTINUED, ZERO_STATE, Convolution, Norm, Recurrence, StateRuns

RUNS = [
    (0, 1, 0, 0),  # decoding
    (1, 1, 8, 1),  # two sequences that go on from one saved state
    (2, 2, 8, 2),
    (4, 37, ZERO_STATE, 9),  # a prompt that saves a state on its way
    (41, 1, CONTINUED, 3),
    (42, 1, 4, 4),  # a chain that overwrites its source, and then saves a copy
    (43, 0, CONTINUED, 10),
    (43, 3, CONTINUED, 5),
    (46, 1, ZERO_STATE, 6),
]
TOKENS, SLOTS = 47, 11


def batch():
    """The row past the count would extend the last chain, and spoil a slot that no run names."""
    return StateRuns(ints([*RUNS, (47, 0, CONTINUED, 7)]), ints([len(RUNS)]))


def random_states(*shape, dtype=torch.float32):
    states = torch.randn(SLOTS, *shape).to(dtype)
    states[[1, 2, 3, 5, 6, 9, 10]] = torch.nan  # These are only written.
    return states


def by_token(states, take):
    """Return the outputs and the states, given take(state, token) -> (state, output)."""
    states, outputs = states.to(torch.float64, copy=True), []
    for query, count, source, target in RUNS:
        if source != CONTINUED:
            state = torch.zeros_like(states[0]) if source == ZERO_STATE else states[source].clone()
        for token in range(query, query + count):
            state, output = take(state, token)
            outputs.append(output.flatten())
        states[target] = state
    return torch.stack(outputs), states


def test_the_scheduler_and_the_kernels_agree_on_the_sources():
    assert (step.ZERO_STATE, step.CONTINUED) == (interface.ZERO_STATE, interface.CONTINUED)


@pytest.mark.parametrize(("taps", "channels", "plain"), [(4, 531, False), (3, 40, True)])
def test_convolution(backend, taps, channels, plain):
    x = backend.randn(TOKENS, channels + 5)[:, :channels]
    bias = None if plain else torch.randn(channels)
    convolution = Convolution(torch.randn(taps, channels) / 2, bias, silu=not plain)
    states = random_states(taps - 1, channels, dtype=backend.dtype)

    def take(state, token):
        window = torch.cat([state, x[token, None]])
        result = (window * convolution.weight).sum(0)
        return window[1:], result if plain else functional.silu(result + bias)

    wanted, wanted_states = by_token(states, take)
    given = (x, convolution, states, batch())
    for kernels, own in (backend.kernels, backend.copy(given)), (reference, given):
        backend.assert_close(kernels.convolve(*own), wanted)
        assert torch.equal(own[2].cpu().double(), wanted_states)


@pytest.mark.interpreted_in_float16
@pytest.mark.parametrize("rule", ["delta", "mamba2"])
def test_linear_attention(backend, rule):
    heads, key_heads, key_dim, value_dim = (4, 2, 24, 40) if rule == "delta" else (2, 1, 20, 32)
    key_width = key_heads * key_dim
    qkv = backend.randn(TOKENS, 2 * key_width + heads * value_dim, scale=0.5)
    qkv[10:30, key_width : 2 * key_width] = qkv[9, key_width : 2 * key_width]  # the hardest system to solve
    controls = backend.randn(TOKENS, 3 * heads, scale=2)[:, : heads * (2 if rule == "delta" else 1)]
    skip = None if rule == "delta" else torch.randn(heads)
    # Some heads forget within a token, and some remember the whole run.
    recurrence = Recurrence(key_heads, torch.logspace(1.3, -1, heads), torch.linspace(0, -5, heads), skip)
    states = random_states(heads, key_dim, value_dim)

    def take(state, token):
        q, k, v = qkv[token].double().split([key_width, key_width, heads * value_dim])
        q, k = (each.view(key_heads, 1, -1).repeat_interleave(heads // key_heads, 0) for each in (q, k))
        v, control = v.view(heads, 1, -1), controls[token].double()
        length = functional.softplus(control[:heads] + recurrence.step_bias)
        state = state * (-recurrence.decay_rate * length).exp()[:, None, None]
        if rule == "mamba2":
            state = state + k.mT @ (length[:, None, None] * v)
            return state, q @ state + skip[:, None, None] * v
        q, k = (each / (each.square().sum(2, keepdim=True) + 1e-6).sqrt() for each in (q, k))
        state = state + k.mT @ (control[heads:, None, None].sigmoid() * (v - k @ state))
        return state, q @ state / key_dim**0.5

    wanted, wanted_states = by_token(states, take)
    given = (qkv, controls, recurrence, states, batch())
    for kernels, own in (backend.kernels, backend.copy(given)), (reference, given):
        backend.assert_close(kernels.linear_attention(*own), wanted)
        backend.assert_close(own[3].to(backend.dtype), wanted_states)


@pytest.mark.parametrize("sigmoid", [False, True])
def test_gate(backend, sigmoid):
    x, gate = backend.randn(3, 2 * 1043).chunk(2, dim=1)
    wanted = x.float() * (gate.float().sigmoid() if sigmoid else gate.float())
    backend.assert_close(backend.run("gate", x, gate, sigmoid), wanted)
    backend.assert_close(reference.gate(x, gate, sigmoid), wanted)


@pytest.mark.parametrize(("groups", "group", "norm_first"), [(19, 40, True), (2, 1043, False)])
def test_gated_norm(backend, groups, group, norm_first):
    x, gate = backend.randn(3, 2 * groups * group).chunk(2, dim=1)
    norm, factor = Norm(torch.randn(groups * group), 0.1), functional.silu(gate.float())
    inner = (x.float() if norm_first else x * factor).reshape(3, groups, group)
    wanted = functional.rms_norm(inner, [group], eps=0.1).flatten(1) * norm.weight
    wanted *= factor if norm_first else 1
    backend.assert_close(backend.run("gated_norm", x, gate, norm, group, norm_first), wanted)
    backend.assert_close(reference.gated_norm(x, gate, norm, group, norm_first), wanted)
