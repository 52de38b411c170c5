"""Linear attention in chunks: within a chunk it is masked attention, and the state links the chunks."""

import torch
from torch import Tensor
from torch.nn import functional

from batchgen_kernels.interface import Recurrence, StateRuns
from batchgen_kernels.reference.state_runs import follow_runs

CHUNK = 32  # tokens


def linear_attention(
    qkv: Tensor, controls: Tensor, recurrence: Recurrence, states: Tensor, batch: StateRuns
) -> Tensor:
    _, heads, key_dim, value_dim = states.shape
    key_heads, is_delta = recurrence.key_heads, recurrence.skip is None
    parts = qkv.float().split([key_heads * key_dim, key_heads * key_dim, heads * value_dim], dim=1)
    # From here on, everything is [heads, tokens, ...].
    queries, keys = (
        part.unflatten(1, (key_heads, -1)).repeat_interleave(heads // key_heads, 1).transpose(0, 1)
        for part in parts[:2]
    )
    values = parts[2].unflatten(1, (heads, -1)).transpose(0, 1)
    step = functional.softplus(controls[:, :heads].float() + recurrence.step_bias)
    log_decay = (-recurrence.decay_rate * step).T[..., None]
    strength = (controls[:, heads:].float().sigmoid() if is_delta else step).T[..., None]
    if is_delta:
        queries, keys = _unit_length(queries) * key_dim**-0.5, _unit_length(keys)
    out = torch.zeros_like(values) if recurrence.skip is None else values * recurrence.skip[:, None, None]

    def advance(state: Tensor, tokens: slice) -> Tensor:
        for first in range(tokens.start, tokens.stop, CHUNK):
            chunk = slice(first, min(first + CHUNK, tokens.stop))
            q, k, v, beta = queries[:, chunk], keys[:, chunk], values[:, chunk], strength[:, chunk]
            total = log_decay[:, chunk].cumsum(1)
            from_start = total.exp()  # how much is left of the chunk's first state at each token
            between = (total - total.mT).exp().tril()  # how much is left at token i of what j wrote
            if is_delta:  # What a token writes depends on what the earlier ones wrote: a triangular system.
                system, new = beta * (k @ k.mT) * between, beta * (v - from_start * (k @ state))
                written = torch.linalg.solve_triangular(system, new, upper=False, unitriangular=True)
            else:
                written = beta * v
            out[:, chunk] += from_start * (q @ state) + (q @ k.mT * between) @ written
            state = from_start[:, -1:] * state + (k.mT * between[:, -1:]) @ written
        return state

    follow_runs(batch, states, advance)
    return out.transpose(0, 1).flatten(1).to(qkv.dtype)


def _unit_length(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
