"""Which storages are on a card or pinned, what they hold when new, and how much of a card they take."""

import ctypes
import mmap
import tempfile
import weakref
from collections import Counter

import numpy as np
import torch

HOST, PINNED = "cpu", "pinned"  # the places of a tensor, besides the index of a card
CONTEXT = 300 * 2**20  # what CUDA itself takes of a card
GRANULE = 512  # to which torch's allocator rounds
PIECE = 2**24
MAP_FIXED, MAP_NORESERVE = 0x10, 0x4000


def is_card(place):
    return isinstance(place, int)


def poison_byte(dtype):
    """NaN in every floating type, an integer too large for an index, or true."""
    return 1 if dtype == torch.bool else 0xFF if dtype.is_floating_point else 0x7F


def poison(storage, dtype):
    ctypes.memset(storage.data_ptr(), poison_byte(dtype), storage.nbytes())


def poisoned(size, dtype):
    """A storage of `size` bytes. A large one maps one file many times, so it costs nothing until written."""
    if size < PIECE:
        storage = torch.UntypedStorage(size)
        poison(storage, dtype)
        return storage
    private = mmap.MAP_PRIVATE | MAP_NORESERVE
    region = mmap.mmap(-1, -(-size // PIECE) * PIECE, private)
    storage = torch.frombuffer(region, dtype=torch.uint8, count=size).untyped_storage()
    map_at = ctypes.CDLL(None).mmap
    map_at.restype = ctypes.c_void_p
    map_at.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    with tempfile.TemporaryFile() as file:
        file.write(bytes([poison_byte(dtype)]) * PIECE)
        file.flush()
        for at in range(storage.data_ptr(), storage.data_ptr() + size, PIECE):
            if (
                map_at(at, PIECE, mmap.PROT_READ | mmap.PROT_WRITE, private | MAP_FIXED, file.fileno(), 0)
                != at
            ):
                raise MemoryError("the host cannot map the simulated card's memory")
    return storage


def tensor_on(storage, dtype, offset, shape, strides):
    return torch.empty(0, dtype=dtype).set_(storage, offset, shape, strides)


class Allocation:
    """One storage on a card or in pinned memory. It outlives the storage, as an address does."""

    def __init__(self, storage, place, dtype, pool, on_free):
        self.storage = weakref.ref(storage, lambda _: on_free(self))
        self.key, self.size = storage._cdata, storage.nbytes()
        self.place, self.dtype, self.pool = place, dtype, pool
        self.written, self.read = {}, {}  # stream -> the number of its last operation that did so

    @property
    def charged(self):
        return -(-self.size // GRANULE) * GRANULE

    @property
    def address(self):
        return self.storage().data_ptr()

    def bytes(self):
        return np.ctypeslib.as_array((ctypes.c_uint8 * self.size).from_address(self.address))


class Pool:
    """Memory that torch has reserved: a card's ordinary pool, or the private one of some graphs."""

    def __init__(self, index):
        self.index, self.used, self.reserved = index, 0, 0
        self.graphs = weakref.WeakSet()


class Memory:
    """Torch's caching allocator without fragmentation: a pool keeps its peak until the cache is emptied."""

    def __init__(self, card):
        self._total = card.total_memory
        self._allocations = {}
        self._pools = [Pool(index) for index in range(card.count)]
        self.peak = Counter()

    def find(self, tensor):
        return self._allocations.get(tensor.untyped_storage()._cdata)

    def place(self, tensor):
        allocation = self.find(tensor)
        return allocation.place if allocation else HOST

    def private_pool(self, index):
        self._pools.append(Pool(index))
        return self._pools[-1]

    def adopt(self, tensor, place, pool=None):
        """Count a tensor's storage as lying in `place`, or count it again if it has been resized."""
        storage = tensor.untyped_storage()
        if known := self.find(tensor):
            if known.size == storage.nbytes():
                return known
            self._release(known)
        pool = (pool or self._pools[place]) if is_card(place) else None
        allocation = Allocation(storage, place, tensor.dtype, pool, self._release)
        if pool:
            self._charge(pool, allocation.charged)
        self._allocations[allocation.key] = allocation
        return allocation

    def _charge(self, pool, size):
        if pool.used + size - pool.reserved > self.free(pool.index):
            self.empty_cache()
        if pool.used + size - pool.reserved > self.free(pool.index):
            raise torch.OutOfMemoryError(
                f"CUDA out of memory: {size} bytes are wanted, and {self.free(pool.index)} are free"
            )
        pool.used += size
        pool.reserved = max(pool.reserved, pool.used)
        self.peak[pool.index] = max(self.peak[pool.index], self.allocated(pool.index))

    def _release(self, allocation):
        if self._allocations.get(allocation.key) is allocation:
            del self._allocations[allocation.key]
            if allocation.pool:
                allocation.pool.used -= allocation.charged

    def empty_cache(self):
        for pool in self._pools:
            if not pool.graphs:
                pool.reserved = pool.used

    def allocated(self, index):
        return sum(pool.used for pool in self._pools if pool.index == index)

    def reserved(self, index):
        return sum(pool.reserved for pool in self._pools if pool.index == index)

    def free(self, index):
        return self._total - CONTEXT - self.reserved(index)
