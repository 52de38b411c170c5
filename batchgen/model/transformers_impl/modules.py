"""Recognizes the modules of a transformers model for which our kernels have a faster form."""

from typing import Any, get_args

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from batchgen_kernels import reference
from batchgen_kernels.interface import Activation, ActivationName


def linear_weight(module: Any) -> Tensor | None:
    """Return the weight, [outputs, inputs], of a plain linear layer. A subclass may compute anything."""
    if type(module) is nn.Linear:
        return module.weight
    return module.weight.T if type(module) is Conv1D else None


def experts_activation(module: Any) -> Activation | None:
    """Return the activation of a module that holds plain gated experts, stacked as our kernels take them."""
    # transformers states this layout for the sake of its own kernels for experts.
    layout = {"has_gate": True, "is_concatenated": True, "has_bias": False, "is_transposed": False}
    if any(getattr(module, name, None) is not value for name, value in layout.items()):
        return None
    if {name for name, _ in module.named_parameters()} != {"gate_up_proj", "down_proj"}:
        return None
    if getattr(module, "has_post_expert_norm", False):
        return None
    # The gate may be any function. Some clamp their inputs, so the probe has large ones too.
    values = torch.tensor([-1e4, -30, -2.7, -0.4, 0.6, 2.7, 30, 1e4], dtype=torch.float32, device="cpu")
    probe = torch.cartesian_prod(values, values)
    gated = module._apply_gate(probe)
    for activation in get_args(ActivationName):
        if torch.allclose(gated, reference.activate(probe, activation, True), rtol=1e-5, atol=1e-5):
            return activation
    return None
