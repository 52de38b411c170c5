from torch import Tensor

from batchgen_kernels.cpu.activations import activate
from batchgen_kernels.cpu.products import linear
from batchgen_kernels.interface import Activation, Experts
from batchgen_kernels.reference.mixture import ExpertsInTurn


def experts(up: Tensor, down: Tensor, activation: Activation) -> Experts:
    ups, downs = ([linear(each, None) for each in weights] for weights in (up, down))
    return ExpertsInTurn(ups, downs, activation, activate)
