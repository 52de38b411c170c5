"""Runs transformers' vision tower, which turns pixels into the embeddings of image tokens."""

import copy
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from batchgen.core.images import Pixels
from batchgen.model.vision.families import Family, Part
from batchgen.model.weights import Weights
from batchgen_kernels.reference.packed import widen


def empty_tower(family: Family) -> Any:
    """Return transformers' base model with only the modules of its vision tower, on the meta device."""
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(copy.deepcopy(family.config), attn_implementation="sdpa")
    for name in dict(model.named_children()).keys() - family.modules:
        delattr(model, name)
    return model.eval().requires_grad_(False)


class VisionTower:
    """The vision tower, with the projection into the decoder's hidden size."""

    def __init__(
        self, family: Family, weights: Weights, device: torch.device, dtype: torch.dtype, batch_patches: int
    ) -> None:
        self._family, self._device, self._batch_patches = family, device, batch_patches
        self._model = model = empty_tower(family)
        _compute_buffers(model, device)

        def load(name: str, empty: Tensor) -> Tensor:
            stored = weights.take(_stored_name(name, weights), tuple(empty.shape))
            return widen(stored, dtype).to(device, copy=True)

        model.load_state_dict(
            {name: load(name, each) for name, each in model.state_dict().items()}, assign=True
        )
        weights.refuse_unused(rf"(?!({'|'.join(family.modules)})\.).*|.*(position_ids|inv_freq)")
        if device.type == "cpu" and dtype == torch.float32:
            from batchgen.model.vision.fusion import fuse_tower

            fuse_tower(model, family.vision)

    def encode(self, images: Sequence[Pixels]) -> list[Tensor]:
        """Return each image's features, [tokens, 1 + deepstack_layers, hidden]. The embeddings come first."""
        batches = self._batches([part for image in images for part in image.parts])
        features = torch.cat([self._encode_batch(batch) for batch in batches])
        # These are copies, so that each image's memory can be freed by itself.
        return [each.clone() for each in features.split([image.num_tokens for image in images])]

    def _batches(self, parts: list[Part]) -> Iterator[list[Part]]:
        """Group consecutive parts of one shape into batches of a limited number of patches."""
        batch: list[Part] = []
        patches = 0
        for part in parts:
            patches += (own := self._family.patches(part))
            if batch and (patches > self._batch_patches or _shape(part) != _shape(batch[0])):
                yield batch
                batch, patches = [], own
            batch.append(part)
        yield batch

    def _encode_batch(self, batch: list[Part]) -> Tensor:
        inputs = {
            name: torch.from_numpy(np.concatenate([part[name] for part in batch])).to(self._device)
            for name in batch[0]
        }
        output = self._model.get_image_features(**inputs, return_dict=True)
        deepstack = output.deepstack_features if self._family.deepstack_layers else ()
        return torch.stack([_rows(each) for each in (output.pooler_output, *deepstack)], dim=1)


def _compute_buffers(model: Any, device: torch.device) -> None:
    """Fill the buffers that no checkpoint stores, such as RoPE's frequencies. The weights are still empty."""
    stored = model.state_dict().keys()
    for name, buffer in list(model.named_buffers()):
        if name not in stored:
            module, _, own = name.rpartition(".")
            model.get_submodule(module).register_buffer(own, torch.empty_like(buffer, device=device), False)
    model.initialize_weights()


def _stored_name(name: str, weights: Weights) -> str:
    """Return a tensor's name in the checkpoint. Those saved before transformers 5 have one more level."""
    older = re.sub(r"^vision_tower\.", "vision_tower.vision_model.", name)
    return older if older in weights else name


def _shape(part: Part) -> tuple[int, ...]:
    return part["pixel_values"].shape[1:]


def _rows(features: Tensor | Sequence[Tensor]) -> Tensor:
    """Return a tower's output as [tokens, hidden]. Some towers give a tensor for each image."""
    tensors = [features] if isinstance(features, Tensor) else features
    return torch.cat([each.flatten(0, -2) for each in tensors])
