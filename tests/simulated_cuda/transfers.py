"""Pinned memory that the card is still to read or write, as far as the host can know.

Work really runs as it is queued. So what it read is compared again when the host has waited for it, and what
it wrote is hidden behind poison until then.
"""

from dataclasses import dataclass

import numpy as np
import torch

from .memory import Allocation, poison_byte


@dataclass(eq=False)
class Transfer:
    allocation: Allocation
    offsets: np.ndarray  # of its bytes
    stream: object
    number: int  # of the operation in that stream
    visible: np.ndarray  # what the host finds there until it has waited
    arriving: np.ndarray | None  # what it finds afterwards, if the card writes
    kept: object  # torch holds the memory of a copy until it has passed, but knows nothing of a kernel's


def offsets_of(tensor):
    """The place of each of a tensor's bytes in its storage."""
    elements = np.array(tensor.storage_offset())
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        elements = elements[..., None] + np.arange(size) * stride
    return (elements.reshape(-1, 1) * tensor.itemsize + np.arange(tensor.itemsize)).ravel()


class Transfers:
    def __init__(self, fault):
        self._fault, self._pending = fault, []

    def begin(self, allocation, offsets, stream, written_as: torch.dtype | None = None, kept=None):
        memory, arriving = allocation.bytes(), None
        if written_as:
            arriving = memory[offsets]
            memory[offsets] = poison_byte(written_as)
        self._pending.append(
            Transfer(allocation, offsets, stream, stream.clock[stream], memory[offsets], arriving, kept)
        )

    def make_way(self, allocation, offsets, writes):
        """Let later work on the card, which runs in order, find these bytes as earlier work left them."""
        for transfer in self._overlapping(allocation, offsets):
            if writes or transfer.arriving is not None:
                self._finish(transfer)
            else:
                self._compare(transfer)

    def forget(self, allocation, offsets):
        """A kernel has written these bytes, so a change in them is no longer the host's doing."""
        for transfer in self._overlapping(allocation, offsets):
            self._pending.remove(transfer)

    def finish(self, clock):
        for transfer in [each for each in self._pending if each.number <= clock[each.stream]]:
            self._finish(transfer)

    def check(self):
        for transfer in [each for each in self._pending if each.allocation.storage() is not None]:
            self._compare(transfer)

    def host_reads(self, allocation, tensor):
        downloads = [each for each in self._overlapping(allocation, None) if each.arriving is not None]
        if any(np.isin(each.offsets, offsets_of(tensor)).any() for each in downloads):
            raise self._fault("the host uses a download that it has not waited for")

    def host_allocates(self):
        for transfer in self._pending:
            if transfer.allocation.storage() is None:
                self._pending.remove(transfer)
                raise self._fault("pinned memory was freed, and may be reused, while a kernel still uses it")

    def _overlapping(self, allocation, offsets):
        return [
            each
            for each in self._pending
            if each.allocation is allocation and (offsets is None or np.isin(each.offsets, offsets).any())
        ]

    def _compare(self, transfer):
        if not np.array_equal(transfer.allocation.bytes()[transfer.offsets], transfer.visible):
            self._pending.remove(transfer)
            raise self._fault("pinned memory was rewritten before the card's use of it was waited for")

    def _finish(self, transfer):
        if transfer.allocation.storage() is not None:
            self._compare(transfer)
            if transfer.arriving is not None:
                transfer.allocation.bytes()[transfer.offsets] = transfer.arriving
        self._pending.remove(transfer)
