"""Opens the image side of a checkpoint, or says why it has none that can be used."""

import hashlib
from collections.abc import Callable
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
import transformers

from batchgen.core.errors import Refused
from batchgen.core.images import ImageProcessor
from batchgen.model.hub import PROCESSOR_FILES
from batchgen.model.vision.families import FAMILIES, Spelling
from batchgen.model.vision.tower import VisionTower, empty_tower

if TYPE_CHECKING:
    from batchgen.model.checkpoint import Checkpoint


class VisionModel:
    """A checkpoint's image processor and vision tower. Only `load_tower` reads weights."""

    def __init__(self, checkpoint: "Checkpoint") -> None:
        """Raises Refused if the model cannot be given images."""
        config, name = checkpoint.config, checkpoint.files.name
        if getattr(config, "vision_config", None) is None:
            raise Refused(f"{name} takes only text, not images; use a vision-language model")
        if config.model_type not in FAMILIES:
            raise Refused(
                f"{name} is run on text only: images are not supported for {config.model_type}, "
                f"but are for {', '.join(FAMILIES)}"
            )
        if not checkpoint.has_vision_tower:
            raise Refused(
                f"--model-impl transformers runs {name} on text only; leave it out to give it images"
            )
        if find_spec("PIL") is None:
            raise Refused("images need Pillow, which is not installed: pip install 'batchgen[images]'")
        self._checkpoint = checkpoint
        self.family = FAMILIES[config.model_type](config)
        try:
            # The other back end needs torchvision, and gives slightly different pixels.
            self._processor: Any = transformers.AutoImageProcessor.from_pretrained(
                checkpoint.files.folder, backend="pil", trust_remote_code=False
            )
        except Exception as error:  # each processor validates its settings with exceptions of its own
            cause = " ".join(str(error).split())
            raise Refused(f"{name} has no usable preprocessor_config.json: {cause:.300}") from None

    def image_processor(self, spell: Spelling, notify: Callable[[str], None]) -> ImageProcessor:
        from batchgen.model.vision.processor import ModelImageProcessor  # It imports Pillow.

        return ModelImageProcessor(self.family, self._processor, spell, notify)

    def load_tower(self, device: torch.device, dtype: torch.dtype, batch_patches: int) -> VisionTower:
        return VisionTower(self.family, self._checkpoint.weights(), device, dtype, batch_patches)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the image processor's settings, which the checkpoint's own fingerprint leaves out."""
        files = [self._checkpoint.files.folder / name for name in PROCESSOR_FILES]
        return hashlib.sha256(b"".join(file.read_bytes() for file in files if file.is_file())).hexdigest()[
            :16
        ]

    @cached_property
    def parameters(self) -> int:
        """The number of parameters in the vision tower."""
        return sum(each.numel() for each in empty_tower(self.family).parameters())

    def working_elements(self, batch_patches: int, cached_tokens: int) -> int:
        """Return a bound on the elements in the tower's activations, and in the features that are held."""
        family, vision = self.family, self.family.vision
        patches = max(batch_patches, family.largest_part(self._processor))
        # Some towers widen the queries and the keys to float32, and a gated MLP holds three of its tensors.
        activations = patches * (16 * vision.hidden_size + 3 * vision.intermediate_size)
        tokens = cached_tokens + 2 * patches // family.patches_per_token  # `encode` copies its result
        return activations + tokens * (1 + family.deepstack_layers) * family.text.hidden_size
