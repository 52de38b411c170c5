"""Chooses the tile sizes of the kernels that multiply matrices, to fit the model and the GPU."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor


@dataclass(frozen=True)
class GpuProperties:
    processors: int  # streaming multiprocessors
    shared_memory: int  # bytes that one program may use
    capability: int | None = None  # 90 for sm_90; None in Triton's interpreter
    fitted: dict[Hashable, "Tile"] = field(default_factory=dict, compare=False)  # see `launch_fitted`

    def has_tensor_cores(self, dtype: torch.dtype) -> bool:
        """Return whether `tl.dot` uses them for this type. It does not on sm_75, and TF32 is off.

        In the interpreter this is True, because float32 stands in there for bfloat16, which it gets wrong.
        """
        return self.capability is None or (self.capability >= 80 and dtype.itemsize == 2)


@dataclass(frozen=True)
class Tile:
    """The shape of one `tl.dot`, [rows, depth] by [depth, columns], and how it is run."""

    rows: int  # in attention, a span's queries times the heads that share a KV head
    columns: int  # in attention, keys
    depth: int
    warps: int
    stages: int  # the depth of the software pipeline
    programs: int = 1  # programs for each multiprocessor, in a persistent kernel

    @property
    def options(self) -> dict[str, int]:
        shape = {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": self.depth}
        return shape | {"num_warps": self.warps, "num_stages": self.stages}

    def and_smaller(self) -> Iterator["Tile"]:
        """Yield this tile, and then ones that need less shared memory: fewer stages, then fewer columns."""
        yield self
        if self.stages > 1:
            yield from replace(self, stages=self.stages - 1).and_smaller()
        elif self.columns > 16:
            yield from replace(self, columns=self.columns // 2).and_smaller()


# These were the fastest on an H100 for heads of 128 in bfloat16. WIDE is compute-bound, NARROW memory-bound.
WIDE, NARROW = Tile(64, 64, 128, 4, 3, 2), Tile(16, 32, 128, 1, 5, 6)
EXPERTS = Tile(128, 128, 64, 8, 3)
# Without tensor cores a thread holds its operands in registers, so the tiles are shallow and have more warps.
# These were chosen for spilling no registers, and have not been timed.
SCALAR_WIDE, SCALAR_NARROW = Tile(64, 32, 16, 8, 2, 2), Tile(16, 32, 16, 4, 2, 4)
SCALAR_EXPERTS = Tile(64, 128, 16, 8, 3)
PACKED, SCALAR_PACKED = Tile(64, 64, 64, 4, 3), Tile(64, 64, 16, 8, 2)


@cache
def gpu_properties(device: torch.device) -> GpuProperties:
    if device.type != "cuda":  # the interpreter
        return GpuProperties(1, 2**30)
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    major, minor = torch.cuda.get_device_capability(device)
    return GpuProperties(properties["multiprocessor_count"], properties["max_shared_mem"], 10 * major + minor)


def rows_for(tile: Tile, group: int) -> int:
    return max(tile.rows, triton.next_power_of_2(group))


def padded_dim(dim: int) -> int:
    return max(triton.next_power_of_2(dim), 16)  # what tl.dot can take


@cache
def attention_tile(wide: bool, group: int, dim: int, dtype: torch.dtype, card: GpuProperties) -> Tile:
    """Return the tile to try first. Larger heads get more warps, and fewer keys and rows at a time."""
    width = padded_dim(dim)
    if card.has_tensor_cores(dtype):
        tile = replace(WIDE if wide else NARROW, depth=width)
    else:
        tile = SCALAR_WIDE if wide else SCALAR_NARROW
    rows, keys = rows_for(tile, group), max(min(tile.columns, tile.columns * 128 // width), 16)
    # The results so far live in registers, and more than 64 of them for each thread would spill.
    rows = min(rows, max(8 * 32 * 64 // width, 16))
    warps = min(max(tile.warps, rows * width // (32 * 64)), 8)
    return replace(tile, rows=rows, columns=keys, depth=min(tile.depth, width), warps=warps)


def expert_tile(gated: bool, dtype: torch.dtype, card: GpuProperties) -> Tile:
    """Return the tile to try first. A gated product keeps two results, so each has half the columns."""
    tile = EXPERTS if card.has_tensor_cores(dtype) else SCALAR_EXPERTS
    return replace(tile, columns=tile.columns // 2) if gated else tile


def packed_tile(dtype: torch.dtype, card: GpuProperties) -> Tile:
    return PACKED if card.has_tensor_cores(dtype) else SCALAR_PACKED


def launch_fitted(
    kernel: Any, card: GpuProperties, largest: Tile, programs: Callable[[Tile], int], *arguments: object
) -> None:
    """Launch a kernel, whose last parameters are ROWS, COLUMNS and DEPTH, with the largest tile that fits.

    Only the compiler knows how much shared memory a tile needs, so the first launch of each variant asks the
    compiled kernel. Later ones look the answer up. Only a parameter called `tokens` may vary by step.
    """
    fixed = (each for name, each in zip(kernel.arg_names, arguments, strict=False) if name != "tokens")
    variant = kernel.fn, largest, *(each.dtype if isinstance(each, Tensor) else each for each in fixed)
    tile = card.fitted.get(variant)
    if tile is None:
        for tile in largest.and_smaller():
            compiled = kernel.warmup(*arguments, grid=(1,), **tile.options)
            # The interpreter compiles nothing. A dry run compiles later and skips the launch, so the
            # tile is then chosen in the warm-up, which comes before any graph is captured.
            if compiled is None:
                break
            if compiled.metadata.shared <= card.shared_memory:
                card.fitted[variant] = tile
                break
        else:
            raise triton.OutOfResources(compiled.metadata.shared, card.shared_memory, "shared memory")
    kernel[(programs(tile),)](*arguments, **tile.options)
