"""The memory behind the pool's block ids, and its overflow in host memory."""

from collections import Counter
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from batchgen.core.step import Move, SchedulerConfig
from batchgen.device.transfer import upload
from batchgen.model.decoder import Decoder
from batchgen_kernels.interface import PagedKV


class KVCache:
    """A block holds its tokens' keys and values in every layer, and their ids, which the penalties read."""

    def __init__(
        self, decoder: Decoder, config: SchedulerConfig, device: torch.device, dtype: torch.dtype
    ) -> None:
        layers, blocks = decoder.spec.attention_layers, config.blocks + 1
        # Layers of one shape share a tensor, so that one launch copies a block in all of them.
        counts = Counter(layer.kv_shape for layer in layers if layer.kv_source is None)
        pools = {
            (planes, heads, dim): torch.empty(  # On a CPU, pages cost nothing until they are used.
                count, planes, blocks, heads, config.block_size, dim, dtype=dtype, device=device
            )
            for (planes, heads, dim), count in counts.items()
        }
        self.pools, unused = list(pools.values()), {shape: iter(pool) for shape, pool in pools.items()}
        self.layers: list[PagedKV] = []
        for layer in layers:
            if layer.kv_source is None:
                own = next(unused[layer.kv_shape])
                self.layers.append(PagedKV(own[0], own[-1, ..., : layer.cached_value_dim]))
            else:
                self.layers.append(self.layers[layer.kv_source])
        self.token_ids = torch.zeros(blocks, config.block_size, dtype=torch.int32, device=device)
        self.tables = torch.zeros(config.max_seqs, config.table_width, dtype=torch.int32, device=device)
        # [planes, blocks, heads, block_size, dim]
        self._stores = (*(pool.flatten(0, 1) for pool in self.pools), self.token_ids[None, :, None, :, None])
        self._kernels, self._device, self._swap_blocks = decoder.kernels, device, config.swap_blocks

    def move(self, move: Move, host: list[Tensor] | None = None) -> None:
        filled = np.full(len(move.pairs), self.token_ids.shape[1]) if move.filled is None else move.filled
        copies = upload({"pairs": (torch.int32, move.pairs), "filled": (torch.int32, filled)}, self._device)
        others = self._stores if move.kind == "copy" else host or self._host
        for store, other in zip(self._stores, others, strict=True):
            source, target = (other, store) if move.kind == "in" else (store, other)
            self._kernels.copy_blocks(source, target, copies["pairs"], copies["filled"])

    def host_memory(self, blocks: int) -> list[Tensor]:
        pinned = self._device.type == "cuda"
        return [
            torch.empty(
                len(store), blocks, *store.shape[2:], dtype=store.dtype, device="cpu", pin_memory=pinned
            )
            for store in self._stores
        ]

    @cached_property
    def _host(self) -> list[Tensor]:
        """Pinning is slow, and most jobs never swap."""
        return self.host_memory(self._swap_blocks)
