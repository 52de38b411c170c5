"""Simulates the baseline of the PagedAttention paper, in which each row reserves one contiguous range."""

import heapq
from collections import defaultdict, deque
from collections.abc import Callable

from benchmarks.workloads import Workload

LONGEST = 2048  # tokens in a sequence of OPT-13B

# How many slots to reserve for a prompt and an answer of these lengths.
POLICIES: dict[str, Callable[[int, int], int]] = {
    "maximum": lambda prompt, answer: LONGEST,
    "power of two": lambda prompt, answer: min(prompt + (1 << order_of(answer)), LONGEST),
    "oracle": lambda prompt, answer: prompt + answer,
}


def order_of(size: int) -> int:
    return (size - 1).bit_length()


class BuddyAllocator:
    def __init__(self, slots: int) -> None:
        self._free: dict[int, set[int]] = defaultdict(set)  # order -> the starts of free ranges
        self._top = slots.bit_length()
        for order in range(self._top):
            if slots >> order & 1:
                self._free[order].add(slots >> order + 1 << order + 1)

    def allocate(self, order: int) -> int | None:
        larger = next((each for each in range(order, self._top) if self._free[each]), None)
        if larger is None:
            return None
        start = min(self._free[larger])
        self._free[larger].remove(start)
        for half in range(order, larger):
            self._free[half].add(start + (1 << half))
        return start

    def free(self, start: int, order: int) -> None:
        while (buddy := start ^ 1 << order) in self._free[order]:
            self._free[order].remove(buddy)
            start, order = min(start, buddy), order + 1
        self._free[order].add(start)


def reserve(work: Workload, slots: int, policy: str) -> tuple[float, float]:
    """Return the mean share of slots that hold tokens, and the mean batch size, while rows are waiting."""
    waiting = deque(zip(map(len, work.prompts), work.lengths.tolist(), strict=True))
    pool, running = BuddyAllocator(slots), []
    step = tokens = token_steps = row_steps = 0
    while waiting:
        prompt, answer = waiting[0]
        order = order_of(POLICIES[policy](prompt, answer))
        if (start := pool.allocate(order)) is not None:
            waiting.popleft()
            heapq.heappush(running, (step + answer, start, order, prompt + answer))
            tokens += prompt
            continue
        token_steps, row_steps = token_steps + tokens, row_steps + len(running)
        step, tokens = step + 1, tokens + len(running)
        while running[:1] and running[0][0] == step:
            _, start, order, length = heapq.heappop(running)
            pool.free(start, order)
            tokens -= length
    return token_steps / step / slots, row_steps / step
