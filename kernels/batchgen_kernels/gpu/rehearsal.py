"""Compiles kernels side by side. Left alone, Triton compiles each at its first launch, on one core."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

import triton
from triton import knobs


def compile_for(work: Callable[[], object], threads: int) -> None:
    """Rehearse `work`, noting each kernel that it lacks instead of launching it, and then compile those.

    The outputs of such a kernel stay unwritten, so `work` must be safe with any numbers in them.
    """
    wanted: dict[str, triton.JITFunction] = {}
    caller, earlier = threading.get_ident(), knobs.runtime.jit_cache_hook

    def note(**missing: Any) -> bool | None:
        if threading.get_ident() != caller:  # the hook is the whole process's
            return earlier(**missing) if earlier else None
        wanted[missing["compile"]["specialization_data"]] = missing["fn"].jit_function
        return True

    knobs.runtime.jit_cache_hook = note
    try:
        work()
    finally:
        knobs.runtime.jit_cache_hook = earlier
    # After an error or an interrupt, Triton 3.6 leaves its mode set in the context, and refuses another.
    copy_context().run(_compile, wanted, threads)


def _compile(wanted: dict[str, triton.JITFunction], threads: int) -> None:
    with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool):
        for variant, kernel in wanted.items():
            kernel.preload(variant)
