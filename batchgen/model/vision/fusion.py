"""Runs the layers of a SigLIP tower, which SmolVLM, Idefics3 and Gemma 3 have, with the CPU's kernels.

On a CPU the tower takes most of a job's time. As with the decoder, fusion rewrites a finished model: norms,
activations and residual sums move into the matrix products, which saves many passes over memory.
"""

from typing import Any

import torch
from torch import Tensor, nn

from batchgen.model.config import ACTIVATIONS
from batchgen.model.fusion import fused
from batchgen_kernels import cpu
from batchgen_kernels.cpu.dense_attention import MAX_TOKENS, dense_attention
from batchgen_kernels.interface import ActivationSpec, Linear, Norm

SIGLIP_LAYERS = ("Idefics3EncoderLayer", "SmolVLMEncoderLayer", "SiglipEncoderLayer")


def fuse_tower(model: nn.Module, config: Any) -> None:
    """Replace each SigLIP layer of a float32 tower, where the processor's matrix product can be fused."""
    if (activation := ACTIVATIONS.get(getattr(config, "hidden_act", ""))) is None:
        return
    for layers in [each for each in model.modules() if isinstance(each, nn.ModuleList)]:
        for depth, layer in enumerate(layers):
            is_siglip = type(layer).__name__ in SIGLIP_LAYERS
            if is_siglip and (config.image_size // config.patch_size) ** 2 <= MAX_TOKENS:
                layers[depth] = FusedLayer.of(layer, ActivationSpec(activation, gated=False)) or layer


class FusedLayer(nn.Module):
    def __init__(self, heads: int, qkv: Linear, out: Linear, up: Linear, down: Linear) -> None:
        super().__init__()
        self.heads, self.qkv, self.out, self.up, self.down = heads, qkv, out, up, down

    @classmethod
    def of(cls, layer: Any, activation: ActivationSpec) -> "FusedLayer | None":
        attention, mlp = layer.self_attn, layer.mlp
        qkv = fused(_norm(layer.layer_norm1), _linear(attention.q_proj, attention.k_proj, attention.v_proj))
        up, down = fused(_norm(layer.layer_norm2), _linear(mlp.fc1)), fused(activation, _linear(mlp.fc2))
        return (
            cls(attention.num_heads, qkv, _linear(attention.out_proj), up, down)
            if qkv and up and down
            else None
        )

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None, **unused: Any) -> Tensor:
        """Map [tiles, patches, hidden] to the same, in place. No tile has padding, so none is masked."""
        tiles, patches, hidden = hidden_states.shape
        x = hidden_states.reshape(-1, hidden).contiguous()
        qkv = self.qkv(x).view(tiles, patches, 3, self.heads, -1)
        x = self.out.add_to(x, dense_attention(qkv, qkv.shape[-1] ** -0.5))
        return self.down.add_to(x, self.up(x)).view(tiles, patches, hidden)


def _linear(*layers: Any) -> Linear:
    return cpu.linear(torch.cat([each.weight for each in layers]), torch.cat([each.bias for each in layers]))


def _norm(norm: Any) -> Norm:
    return Norm(norm.weight, norm.eps, norm.bias, centered=True)
