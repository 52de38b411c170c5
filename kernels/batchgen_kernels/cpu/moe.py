"""A mixture of experts. It is the reference's loop over experts, with this back end's products."""

from collections.abc import Iterable

import torch
from torch import Tensor

from batchgen_kernels.cpu.activations import activate
from batchgen_kernels.cpu.matmul import linear, packed_linear
from batchgen_kernels.interface import Activation, Experts
from batchgen_kernels.packed import Expert
from batchgen_kernels.reference.moe import SequentialExperts
from batchgen_kernels.reference.packed import sequential_experts


def experts(up: Tensor, down: Tensor, activation: Activation) -> Experts:
    ups, downs = ([linear(each, None) for each in weights] for weights in (up, down))
    return SequentialExperts(ups, downs, activation, up.shape[1] > down.shape[2], activate)


def packed_experts(experts: Iterable[Expert], activation: Activation, dtype: torch.dtype) -> Experts:
    return sequential_experts(experts, activation, linear, packed_linear, activate)
