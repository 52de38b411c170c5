"""Carries out the part of a Step that concerns images.

A step with image tokens runs without a graph, on a copy of the decoder that has that step's inputs built in.
Every other step, and so all decoding, runs exactly as it does for text.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, int32, int64

from batchgen.core.errors import Refused
from batchgen.core.step import ImageBatch
from batchgen.device.platform import Platform
from batchgen.device.transfer import upload
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.decoder import Attention, AttentionContext, Context, Decoder, Sublayer

if TYPE_CHECKING:
    from batchgen.model.vision.families import Family
    from batchgen.model.vision.tower import VisionTower


def image_bytes(checkpoint: Checkpoint, platform: Platform, dtype: torch.dtype) -> int:
    """Return the memory that images need: the vision tower, its activations and the encoder cache."""
    vision, budget = checkpoint.vision, platform.token_budget
    # Beside `SchedulerConfig.image_tokens`, the cache holds the images of a step's worth of admitted prompts.
    working = vision.working_elements(_batch_patches(platform), cached_tokens=3 * budget)
    # A step with images runs outside the graphs, and so cannot use the memory that they hold.
    eager = 2 * budget * checkpoint.spec.activation_elements
    return (vision.parameters + working + eager) * dtype.itemsize


def _batch_patches(platform: Platform) -> int:
    return 2 * platform.token_budget


class ImageEncoder:
    """Holds the vision tower and the encoder cache. The tower is loaded when it is first needed."""

    def __init__(
        self, checkpoint: Checkpoint, decoder: Decoder, platform: Platform, dtype: torch.dtype
    ) -> None:
        self._checkpoint, self._decoder, self._platform = checkpoint, decoder, platform
        self._device, self._dtype = platform.device, dtype
        self._tower: VisionTower | None = None
        self._features: dict[int, Tensor] = {}  # by the image's number

    def load(self) -> "VisionTower":
        """Return the vision tower, loading it if need be."""
        if self._tower is None:
            vision, patches = self._checkpoint.vision, _batch_patches(self._platform)
            self._tower = vision.load_tower(self._device, self._dtype, patches)
        return self._tower

    @property
    def family(self) -> "Family":
        return self._checkpoint.vision.family

    def inputs(self, batch: ImageBatch, count: int) -> "ImageInputs":
        """Encode a step's new images, and return its inputs for `count` tokens, which includes padding."""
        if batch.kept is not None:
            self._features = {number: each for number, each in self._features.items() if number in batch.kept}
            self._features.update(zip(batch.new, self.load().encode(list(batch.new.values())), strict=True))
        features = [self._features[image][first : first + len(at)] for image, first, at in batch.places]
        padding = count - len(batch.last_keys)
        tensors = upload(
            {
                "queries": (int64, np.concatenate([place.queries for place in batch.places])),
                "rope_positions": (int64, np.pad(batch.rope_positions, ((0, 0), (0, padding)))),
                "last_keys": (int32, np.pad(batch.last_keys, (0, padding))),
            },
            self._device,
        )
        # The decoder holds its hidden state divided by this scale.
        scaled = torch.cat(features).to(self._decoder.dtype) / self._decoder.spec.residual_scale
        return ImageInputs(self.family, scaled, **tensors)


@dataclass(frozen=True)
class ImageInputs:
    """What the decoder needs in a step that has image tokens."""

    family: "Family"
    features: Tensor  # [image tokens, 1 + deepstack_layers, hidden]
    queries: Tensor  # [image tokens]: their indices in the step
    rope_positions: Tensor  # [3, tokens]
    last_keys: Tensor  # [tokens]

    def embed(self, x: Tensor) -> None:
        """Replace the embeddings of the image tokens in `x`, [tokens, hidden]."""
        x.index_copy_(0, self.queries, self.features[:, 0])

    def apply(self, decoder: Decoder, contexts: Sequence[Context]) -> tuple[Decoder, list[Context]]:
        """Return the decoder and its layers' contexts as they have to be in this step."""
        layers: list[tuple[Any, Any]] = []
        changed: list[Context] = []
        angles: dict[int, Tensor | None] = {}  # for each table of angles
        sees_ahead = self.family.bidirectional_layers
        rows = torch.arange(len(self.last_keys), dtype=int32, device=self.last_keys.device)
        for depth, ((first, mlp), context) in enumerate(zip(decoder.layers, contexts, strict=True)):
            if isinstance(body := first.body, Attention) and isinstance(context, AttentionContext):
                if body.angles is not None and id(body.angles) not in angles:
                    angles[id(body.angles)] = self._angles(body.angles)
                if (own := angles.get(id(body.angles))) is not None:
                    first = replace(first, body=replace(body, angles=own))
                    context = context._replace(rotation=replace(context.rotation, positions=rows))
                if sees_ahead and sees_ahead[depth]:
                    context = context._replace(batch=replace(context.batch, last_keys=self.last_keys))
            if depth < self.family.deepstack_layers:
                layers.append((first, _AddFeatures(mlp, self.queries, self.features[:, 1 + depth])))
            else:
                layers.append((first, mlp))
            changed.append(context)
        return replace(decoder, layers=tuple(layers)), changed

    def _angles(self, table: Tensor) -> Tensor | None:
        """Return each token's angles under M-RoPE, [tokens, rotated], or None for a model without it."""
        if (axes := self.family.rope_axes(table.shape[1] // 2)) is None:
            return None
        if 2 * len(axes) != table.shape[1]:
            raise Refused(
                f"the model's mrope_section does not add up to its {table.shape[1] // 2} frequencies"
            )
        return table.gather(0, self.rope_positions[axes * 2].T).contiguous()


@dataclass(frozen=True)
class _AddFeatures:
    """A layer's MLP, after which DeepStack adds features from inside the tower to the image tokens."""

    mlp: Sublayer
    queries: Tensor
    features: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return self.mlp(x).index_add_(0, self.queries, self.features)
