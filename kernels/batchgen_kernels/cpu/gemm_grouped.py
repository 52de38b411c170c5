"""The grouped matrix product, in which each expert multiplies its own rows of the input.

How many rows an expert has is known only when the kernels run. So each task here looks up its group, and then
runs one task of gemm.py's kernels on that group's rows and weights. Every number format is thereby served by
the machine code of its dense product, and a row's result is the same as from that product.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from numba import float32
from torch import Tensor

from batchgen_kernels.cpu.gemm import HEADER, PanelLinear, activation_arguments
from batchgen_kernels.cpu.launch import UNTIL_DONE, Kernel, dense_rows, empty
from batchgen_kernels.cpu.numba_types import Pointer
from batchgen_kernels.cpu.simd import call_task, integer_scratch
from batchgen_kernels.interface import ActivationSpec, Linear

GROUP_FIELDS = 4  # its expert, its first row, its number of rows, and its first strip
LAYER_FIELDS = 9  # the address of its kernel, its panels, the six of `Scaling`, and its bias


class Groups(NamedTuple):
    """The experts that have any rows. The tensors are int64, and have room for any routing."""

    sizes: Tensor  # [2]: the number of groups, and of their strips
    table: Tensor  # [most groups, GROUP_FIELDS]
    of_strips: Tensor  # [most strips]: the group that each strip of the input belongs to


def sort_by_expert(topk_ids: Tensor, experts: int, height: int) -> tuple[Tensor, Groups]:
    """Return the row of each of the tokens' choices, once they are sorted by expert, and the groups.

    A strip holds `height` rows.
    """
    rows = topk_ids.numel()
    places, most = empty(rows, dtype=torch.int64), min(rows, experts)
    groups = Groups(
        empty(2, dtype=torch.int64),
        empty(most, GROUP_FIELDS, dtype=torch.int64),
        empty(most + (rows - most) // height, dtype=torch.int64),
    )
    _sort(1, topk_ids, rows, experts, height, places, *groups)
    return places, groups


@dataclass(frozen=True)
class GroupedLinear:
    """One linear layer of each expert. It maps rows in float32 that are sorted by expert."""

    layers: Sequence[PanelLinear]  # They own the memory that `table` points to.
    table: Tensor  # [experts, LAYER_FIELDS] int64
    pack: int  # the address of the kernel that packs the input
    activation: ActivationSpec | None = None

    @classmethod
    def of(cls, linears: Sequence[Linear]) -> Self | None:
        """Return the layers as a group, or None unless all use our product and pack their inputs alike."""
        layers = [each for each in linears if isinstance(each, PanelLinear)]
        if len(layers) < len(linears) or len({each.format.pack_tokens for each in layers}) > 1:
            return None
        table = torch.tensor([_describe(each) for each in layers], dtype=torch.int64, device="cpu")
        return cls(layers, table, layers[0].format.pack.address())

    def fuse(self, activation: ActivationSpec) -> Self | None:
        return replace(self, activation=activation) if self.layers[0].fuse(activation) else None

    def __call__(self, x: Tensor, groups: Groups) -> Tensor:
        x, layer, threads = dense_rows(x), self.layers[0], torch.get_num_threads()
        inputs, size = layer.inputs, layer.format.strip_size(layer.inputs)
        strips = empty(len(groups.table) * HEADER + len(groups.of_strips) * size, dtype=torch.float32)
        _pack(
            UNTIL_DONE, self.pack, layer.format.pack_tasks, *groups, strips, size, x, x.stride(0), inputs,
            *activation_arguments(self.activation),
        )  # fmt: skip
        out = empty(len(x), layer.outputs, dtype=torch.float32)
        _multiply(
            UNTIL_DONE, threads, self.table, groups.sizes, groups.table, out, strips, size,
            inputs, layer.outputs,
        )  # fmt: skip
        return out


def _describe(layer: PanelLinear) -> list[int]:
    scaling = layer.scaling._asdict()
    address = layer.format.multiply.address(panels=layer.panels, bias=layer.bias, **scaling)
    fields = (layer.panels, *layer.scaling, layer.bias)
    return [address, *(each.data_ptr() if isinstance(each, Tensor) else each or 0 for each in fields)]


@Kernel
def _sort(
    task: int, ids: Pointer, rows: int, experts: int, height: int, places: Pointer,
    sizes: Pointer, groups: Pointer, of_strips: Pointer,
) -> None:  # fmt: skip
    """This is a counting sort."""
    counts, next_rows = integer_scratch(experts), integer_scratch(experts)
    for expert in range(experts):
        counts[expert] = 0
    for choice in range(rows):
        counts[ids[choice]] += 1
    number = row = strip = 0
    for expert in range(experts):
        if counts[expert]:
            group, next_rows[expert] = groups + number * GROUP_FIELDS, row
            group[0], group[1], group[2], group[3] = expert, row, counts[expert], strip
            for _ in range(0, counts[expert], height):
                of_strips[strip] = number
                strip += 1
            number, row = number + 1, row + counts[expert]
    sizes[0], sizes[1] = number, strip
    for choice in range(rows):
        places[choice] = next_rows[ids[choice]]
        next_rows[ids[choice]] += 1


@Kernel
def _pack(
    task: int, pack: int, parts: int, sizes: Pointer, groups: Pointer, of_strips: Pointer, strips: Pointer,
    size: int, x: Pointer, stride: int, inputs: int, activates: int, a: float, b: float, gated: int,
) -> int:  # fmt: skip
    """Pack one of a strip's `parts`. Each group's strips follow a header of their own."""
    if task >= sizes[1] * parts:
        return 1
    number = of_strips[task // parts]
    group = groups + number * GROUP_FIELDS
    own = (strips + number * HEADER + group[3] * size, x + group[1] * stride, stride, group[2], inputs)
    no_norm = (0, 0, float32(0), 0)
    call_task(pack, task - group[3] * parts, own + no_norm + (activates, a, b, gated))
    return 0


@Kernel
def _multiply(
    task: int, tasks: int, layers: Pointer, sizes: Pointer, groups: Pointer, out: Pointer, strips: Pointer,
    size: int, inputs: int, outputs: int,
) -> int:  # fmt: skip
    """Join in one group's product. A thread that finds no unit left goes on to the next, without waiting."""
    number = task // tasks
    if number >= sizes[0]:
        return 1
    group = groups + number * GROUP_FIELDS
    layer = layers + group[0] * LAYER_FIELDS
    own = (tasks, out + group[1] * outputs, strips + number * HEADER + group[3] * size)
    weights = (layer[1], layer[2], layer[3], layer[4], layer[5], layer[6], layer[7], layer[8])
    call_task(layer[0], task % tasks, own + weights + (0, group[2], inputs, outputs))
    return 0
