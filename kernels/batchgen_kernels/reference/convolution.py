import torch
from torch import Tensor
from torch.nn import functional

from batchgen_kernels.interface import Convolution, StateRuns
from batchgen_kernels.reference.state_runs import follow_runs


def convolve(x: Tensor, convolution: Convolution, states: Tensor, batch: StateRuns) -> Tensor:
    out = x.new_zeros(x.shape, dtype=torch.float32)

    def advance(state: Tensor, tokens: slice) -> Tensor:
        inputs = torch.cat([state, x[tokens]])
        windows = inputs.float().unfold(0, len(convolution.weight), 1)  # [tokens, channels, taps]
        out[tokens] = (windows * convolution.weight.T).sum(2)
        return inputs[len(windows) :]

    follow_runs(batch, states, advance)
    if convolution.bias is not None:
        out += convolution.bias
    return (functional.silu(out) if convolution.silu else out).to(x.dtype)
