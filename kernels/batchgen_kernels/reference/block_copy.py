"""Copies blocks of the KV cache, for copy-on-write and for swapping."""

from torch import Tensor


def copy_blocks(source: Tensor, target: Tensor, pairs: Tensor, filled: Tensor) -> None:
    for slots in filled.unique().tolist():
        origins, places = pairs[filled == slots].long().unbind(1)
        copies = source[:, origins.to(source.device), :, :slots].to(target.device)
        target[:, places.to(target.device), :, :slots] = copies
