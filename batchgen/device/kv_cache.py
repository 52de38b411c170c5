"""The KV cache on the device: the tensors behind the scheduler's block ids, and the swap space."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from batchgen.core.step import Move, SchedulerConfig
from batchgen.device.kv_layout import kv_layout
from batchgen.device.transfer import upload
from batchgen.model.decoder import Decoder
from batchgen.model.spec import AttentionSpec
from batchgen_kernels.interface import Kernels, PagedKV


class KVCache:
    """A block holds its tokens' keys and values, and also their ids, which the penalties read.

    Kernels take a layer's cache as one contiguous tensor. Where n small layers take the room of a large one
    (`KVLayout.splits`), that tensor has n times the blocks, and the scheduler's block b is its block n * b.
    """

    def __init__(
        self, decoder: Decoder, config: SchedulerConfig, device: torch.device, dtype: torch.dtype
    ) -> None:
        layout, blocks, size = kv_layout(decoder.spec), config.blocks + 1, config.block_size
        # Layers of one shape share a tensor, so that one launch copies a block in all of them. On a CPU,
        # its pages cost nothing until they are used.
        pools = {
            (planes, heads, dim): torch.empty(
                count, planes, blocks, heads, size, dim, dtype=dtype, device=device
            )
            for (planes, heads, dim), count in layout.pools.items()
        }
        self.pools = list(pools.values())
        self.layers: list[PagedKV] = []  # for each attention layer
        self.layer_groups: list[int] = []  # and its KV cache group
        self._has_one_slot_size = True
        for at, layer in enumerate(decoder.spec.attention_layers):
            group, shape, index = layout.places[at if layer.kv_source is None else layer.kv_source]
            room, part = divmod(index, layout.splits[group])
            self.layers.append(_layer_cache(pools[shape][room], layer, part))
            self.layer_groups.append(group)
            self._has_one_slot_size &= layer.head_dim == shape[2]

        self._splits = np.array(layout.splits)
        self.token_ids = torch.zeros(blocks * layout.splits[0], size, dtype=torch.int32, device=device)
        self.tables = torch.zeros(
            layout.groups, config.max_seqs, config.table_width, dtype=torch.int32, device=device
        )
        # These are what a move copies, each [planes, blocks, heads, block_size, dim].
        self._stores = (
            *(pool.flatten(0, 1) for pool in self.pools),
            self.token_ids.view(1, blocks, -1, size, 1),
        )
        self._kernels, self._device, self._config = decoder.kernels, device, config

    def update_tables(self, changes: np.ndarray) -> None:
        """Apply `Step.table_changes`."""
        if len(changes):
            places, blocks = changes.T
            blocks = blocks * self._splits[places // self.tables.stride(0)]
            tensors = upload({"places": (torch.int64, places), "blocks": (torch.int32, blocks)}, self._device)
            self.tables.view(-1).index_copy_(0, tensors["places"], tensors["blocks"])

    def layer_slots(self, slots: np.ndarray) -> np.ndarray:
        """Return `Step.slots` as they are numbered in the tensors of each group's layers."""
        if self._splits.max() == 1:
            return slots
        blocks, offsets = np.divmod(slots, self._config.block_size)
        return blocks * self._splits[:, None] * self._config.block_size + offsets

    def move(self, move: Move, host: list[Tensor] | None = None) -> None:
        """Copy blocks on the device, or between it and `host`, which is the swap space by default."""
        filled = move.filled
        if filled is None or not self._has_one_slot_size:  # The filled slots would differ between groups.
            filled = np.full(len(move.pairs), self._config.block_size)
        others = self._stores if move.kind == "copy" else host or self._swap_space
        move_blocks(self._kernels, move, filled, self._stores, others)

    def host_memory(self, blocks: int) -> list[Tensor]:
        """Return tensors in host memory that have room for this many blocks."""
        return host_stores(self._stores, blocks)

    @cached_property
    def _swap_space(self) -> list[Tensor]:
        """It is allocated at the first swap, since pinning is slow and most jobs never swap."""
        return self.host_memory(self._config.swap_blocks)


def move_blocks(
    kernels: Kernels, move: Move, filled: np.ndarray, stores: Sequence[Tensor], others: Sequence[Tensor]
) -> None:
    """Copy the filled slots of a move's blocks from `stores` to `others`, or back if it swaps in."""
    copies = upload({"pairs": (torch.int32, move.pairs), "filled": (torch.int32, filled)}, stores[0].device)
    for store, other in zip(stores, others, strict=True):
        source, target = (other, store) if move.kind == "in" else (store, other)
        kernels.copy_blocks(source, target, copies["pairs"], copies["filled"])


def host_stores(stores: Sequence[Tensor], blocks: int) -> list[Tensor]:
    """Return tensors like `stores` in host memory, with this many blocks. A GPU's are pinned."""
    return [
        torch.empty(
            len(each), blocks, *each.shape[2:], dtype=each.dtype, device="cpu", pin_memory=each.is_cuda
        )
        for each in stores
    ]


def _layer_cache(room: Tensor, layer: AttentionSpec, part: int) -> PagedKV:
    """Return one of the layers in `room`, [planes, blocks, heads, block_size, dim], in its own shape."""
    planes, heads, dim = layer.kv_shape
    own = room.view(planes, -1, heads, room.shape[3], dim)[:, part:]
    return PagedKV(own[0], own[-1, ..., : layer.cached_value_dim])
