"""What differs between the families of vision-language models.

A family predicts an image's tokens from its size alone, so that a row can be tokenized, sorted and queued
before its image is decoded. `parts` then holds that prediction against what the image processor really gave.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Part = dict[str, np.ndarray]
# Returns the spelling of a special token, given the tokenizer's name for it and the config's id for it.
Spelling = Callable[[str | None, int], str]


@dataclass(frozen=True)
class Layout:
    """How an image of some size is shown to the model."""

    placeholder: str
    num_tokens: int
    grid: tuple[int, int]  # its rows and columns, of tokens or of tiles
    options: dict[str, Any] = field(default_factory=dict)  # for the image processor
    scale_to: tuple[int, int] | None = None  # a width and height to scale it to before that


class Family(ABC):
    """The image side of one family. `config` is the whole model's, and `processor` the image processor."""

    modules: tuple[str, ...]  # those of transformers' base model that make up the vision tower
    marker_name: str | None = None  # the tokenizer's name for the token that marks an image in a chat

    def __init__(self, config: Any) -> None:
        self.config, self.vision, self.text = config, config.vision_config, config.get_text_config()

    @property
    def marker_id(self) -> int:
        return self.config.image_token_id

    @property
    def filler_token(self) -> int:
        """The token id that the decoder is given in an image token's place."""
        return self.config.image_token_id if self.config.image_token_id < self.text.vocab_size else 0

    @property
    def deepstack_layers(self) -> int:
        """The number of first decoder layers to whose outputs further features of the image are added."""
        return 0

    @property
    def bidirectional_layers(self) -> list[bool]:
        """For each decoder layer, whether an image's tokens see each other there. Empty if they never do."""
        return []

    def rope_axes(self, frequencies: int) -> list[int] | None:
        """Return the M-RoPE position that each frequency uses: 0 for time, 1 for row and 2 for column."""
        return None

    @property
    @abstractmethod
    def patches_per_token(self) -> int: ...

    @abstractmethod
    def largest_part(self, processor: Any) -> int:
        """Return the most patches that the tower has to take at once."""

    def patches(self, part: Part) -> int:
        return part["pixel_values"].shape[-1] * part["pixel_values"].shape[-2] // self.vision.patch_size**2

    @abstractmethod
    def layout(self, processor: Any, spell: Spelling, height: int, width: int, limit: int | None) -> Layout:
        """Return the layout of an image. `limit` is `--image-pixels`."""

    @abstractmethod
    def parts(self, processed: Any, layout: Layout) -> list[Part] | None:
        """Return the tower's inputs from the image processor's output, or None if it has another layout."""


class Idefics3(Family):
    """Idefics3 and SmolVLM cut an image into square tiles, and add one tile that shows all of it."""

    modules = ("vision_model", "connector")

    @property
    def patches_per_token(self) -> int:
        return self.config.scale_factor**2

    def largest_part(self, processor: Any) -> int:
        return (processor.max_image_size["longest_edge"] // self.vision.patch_size) ** 2

    def layout(self, processor: Any, spell: Spelling, height: int, width: int, limit: int | None) -> Layout:
        tile, edge = processor.max_image_size["longest_edge"], processor.size["longest_edge"]
        if limit:  # The processor enlarges a small image, so its target has to come down too.
            fitting = math.isqrt(limit * max(height, width) // min(height, width))
            edge = min(edge, max(fitting // tile, 1) * tile)
        options = {"size": {"longest_edge": edge}, "return_row_col_info": True, "do_pad": False}
        rows, columns = self._tiles(processor, height, width, options["size"], tile)
        per_tile = self.largest_part(processor) // self.patches_per_token
        fence, tokens = "<fake_token_around_image>", spell(None, self.config.image_token_id) * per_tile
        lines = [
            "".join(f"{fence}<row_{row + 1}_col_{column + 1}>{tokens}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        placeholder = "".join(lines) + "\n" * bool(lines) + f"{fence}<global-img>{tokens}{fence}"
        return Layout(placeholder, (rows * columns + 1) * per_tile, (rows, columns), options)

    @staticmethod
    def _tiles(processor: Any, height: int, width: int, size: Any, tile: int) -> tuple[int, int]:
        """Return the rows and columns of tiles, which are both 0 if one tile holds the whole image."""
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        if processor.do_resize:
            shape_only = np.broadcast_to(np.uint8(0), (3, height, width))
            height, width = get_resize_output_image_size(shape_only, size["longest_edge"])
        if not processor.do_image_splitting or max(height, width) <= tile:
            return 0, 0
        # The longer side is stretched to whole tiles, and then the shorter side is.
        along, aspect = math.ceil(max(height, width) / tile), width / height
        if width >= height:
            return math.ceil(int(along * tile / aspect) / tile), along
        return along, math.ceil(int(along * tile * aspect) / tile)

    def parts(self, processed: Any, layout: Layout) -> list[Part] | None:
        if (processed["rows"][0][0], processed["cols"][0][0]) != layout.grid:
            return None
        return [{"pixel_values": np.asarray(tile)[None, None]} for tile in processed["pixel_values"][0]]


class Qwen25(Family):
    """Qwen2.5-VL keeps an image's shape, and gives each of its tokens a position in three parts (M-RoPE)."""

    modules = ("visual",)

    def rope_axes(self, frequencies: int) -> list[int]:
        sections = self.text.rope_parameters.get("mrope_section", [16, 24, 24])
        return [index % 3 for index, size in enumerate(sections) for _ in range(size)]

    @property
    def patches_per_token(self) -> int:
        return self.vision.spatial_merge_size**2

    def largest_part(self, processor: Any) -> int:
        return processor.size["longest_edge"] // processor.patch_size**2

    def patches(self, part: Part) -> int:
        return len(part["pixel_values"])

    def layout(self, processor: Any, spell: Spelling, height: int, width: int, limit: int | None) -> Layout:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        # These two are numbers of pixels, despite their names.
        size = {name: processor.size[name] for name in ("shortest_edge", "longest_edge")}
        size = {name: min(pixels, limit or pixels) for name, pixels in size.items()}
        side = processor.patch_size * processor.merge_size
        if processor.do_resize:
            height, width = smart_resize(height, width, side, size["shortest_edge"], size["longest_edge"])
        grid = height // side, width // side
        placeholder = spell(None, self.config.image_token_id) * math.prod(grid)
        return Layout(placeholder, math.prod(grid), grid, {"size": size})

    def parts(self, processed: Any, layout: Layout) -> list[Part] | None:
        grid = np.asarray(processed["image_grid_thw"])
        if tuple(grid[0, 1:] // self.vision.spatial_merge_size) != layout.grid:
            return None
        return [{"pixel_values": np.asarray(processed["pixel_values"]), "image_grid_thw": grid}]


class Qwen3(Qwen25):
    """Qwen3-VL interleaves the three positions, and also feeds features from inside the tower (DeepStack)."""

    default_sections = (24, 20, 20)

    @property
    def deepstack_layers(self) -> int:
        return len(self.vision.deepstack_visual_indexes)

    def rope_axes(self, frequencies: int) -> list[int]:
        sections = self.text.rope_parameters.get("mrope_section", self.default_sections)
        return [index % 3 if index < 3 * sections[index % 3] else 0 for index in range(frequencies)]


class Qwen35(Qwen3):
    default_sections = (11, 11, 10)

    @property
    def deepstack_layers(self) -> int:
        return 0


class Gemma3(Family):
    """Gemma 3 stretches every image to one square, whose tokens see each other in all layers."""

    modules = ("vision_tower", "multi_modal_projector")
    marker_name = "boi_token"

    @property
    def marker_id(self) -> int:
        return self.config.boi_token_id

    @property
    def bidirectional_layers(self) -> list[bool]:
        return [True] * self.text.num_hidden_layers

    @property
    def patches_per_token(self) -> int:
        return self.largest_part(None) // self.config.mm_tokens_per_image

    def largest_part(self, processor: Any) -> int:
        return (self.vision.image_size // self.vision.patch_size) ** 2

    def layout(self, processor: Any, spell: Spelling, height: int, width: int, limit: int | None) -> Layout:
        count, scale = self.config.mm_tokens_per_image, math.sqrt((limit or math.inf) / (height * width))
        scale_to = (max(int(width * scale), 1), max(int(height * scale), 1)) if scale < 1 else None
        placeholder = f"\n\n{_gemma_placeholder(self.config, spell, count)}\n\n"
        return Layout(placeholder, count, (1, count), {"do_pan_and_scan": False}, scale_to)

    def parts(self, processed: Any, layout: Layout) -> list[Part] | None:
        pixels = np.asarray(processed["pixel_values"])
        return [{"pixel_values": pixels}] if pixels.shape[2:] == (self.vision.image_size,) * 2 else None


class Gemma4(Family):
    """Gemma 4 scales an image to a budget of tokens. They may see each other, in sliding-window layers."""

    modules = ("vision_tower", "embed_vision")
    budgets = (70, 140, 280, 560, 1120)  # the numbers of tokens that it was trained with

    @property
    def filler_token(self) -> int:
        return self.text.pad_token_id  # An image token takes its per-layer embeddings from this one.

    @property
    def bidirectional_layers(self) -> list[bool]:
        if self.text.use_bidirectional_attention != "vision":
            return []
        return [kind == "sliding_attention" for kind in self.text.layer_types]

    @property
    def patches_per_token(self) -> int:
        return self.vision.pooling_kernel_size**2

    def largest_part(self, processor: Any) -> int:
        return processor.max_soft_tokens * self.patches_per_token

    def patches(self, part: Part) -> int:
        return part["pixel_values"].shape[1]

    def layout(self, processor: Any, spell: Spelling, height: int, width: int, limit: int | None) -> Layout:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        patch, pooling = processor.patch_size, processor.pooling_kernel_size
        side, budget = patch * pooling, processor.max_soft_tokens
        if limit:
            fitting = [each for each in self.budgets if each <= budget and each * side**2 <= limit]
            budget = max(fitting, default=self.budgets[0])
        if processor.do_resize:
            height, width = get_aspect_ratio_preserving_size(
                height, width, patch, budget * pooling**2, pooling
            )
        grid = height // side, width // side
        placeholder = _gemma_placeholder(self.config, spell, math.prod(grid))
        return Layout(placeholder, math.prod(grid), grid, {"max_soft_tokens": budget})

    def parts(self, processed: Any, layout: Layout) -> list[Part] | None:
        if processed["num_soft_tokens_per_image"][0] != layout.num_tokens:
            return None
        return [{name: np.asarray(processed[name]) for name in ("pixel_values", "image_position_ids")}]


def _gemma_placeholder(config: Any, spell: Spelling, count: int) -> str:
    tokens = spell(None, config.image_token_id) * count
    return spell("boi_token", config.boi_token_id) + tokens + spell("eoi_token", config.eoi_token_id)


FAMILIES: dict[str, type[Family]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "idefics3": Idefics3,
    "qwen2_5_vl": Qwen25,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
    "qwen3_vl": Qwen3,
    "qwen3_vl_moe": Qwen3,
    "smolvlm": Idefics3,
}
