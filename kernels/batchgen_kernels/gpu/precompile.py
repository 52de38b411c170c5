"""Compiles kernels side by side. Left alone, Triton compiles each at its first launch, on one core."""

import threading
from collections.abc import Callable, Container, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import Any, TypeVar

import triton
from triton import knobs

Result = TypeVar("Result")


def compile_for(work: Callable[[], object], threads: int) -> None:
    """Rehearse `work`, noting each kernel that it lacks instead of launching it, and then compile those.

    The outputs of such a kernel stay unwritten, so `work` must be safe with any numbers in them.
    """
    with _noting() as wanted:
        work()
    # After an error or an interrupt, Triton 3.6 leaves its mode set in the context, and refuses another.
    copy_context().run(_compile, wanted, threads)


def run_compiled(works: Mapping[str, Callable[[], Result]], threads: int) -> Iterator[tuple[str, Result]]:
    """Yield the name and the result of each work, from the first run of it that lacked no kernel.

    Earlier runs are rehearsals, as in `compile_for`. There may be several, since a kernel whose tile proves
    too large asks for another. A kernel that cannot be compiled raises its error inside the work.
    """
    tried: dict[str, triton.JITFunction] = {}
    while works:
        wanted, again = {}, {}
        for name, work in works.items():
            with _noting(tried) as lacking:
                result = work()
            if lacking:
                wanted.update(lacking)
                again[name] = work
            else:
                yield name, result
        with suppress(Exception):
            copy_context().run(_compile, wanted, threads)
        tried.update(wanted)
        works = again


@contextmanager
def _noting(tried: Container[str] = ()) -> Iterator[dict[str, triton.JITFunction]]:
    """Gather the variants that are not compiled, and skip their launches, unless they have been tried."""
    wanted: dict[str, triton.JITFunction] = {}
    caller, earlier = threading.get_ident(), knobs.runtime.jit_cache_hook

    def note(**missing: Any) -> bool | None:
        variant = missing["compile"]["specialization_data"]
        if threading.get_ident() != caller or variant in tried:  # the hook is the whole process's
            return earlier(**missing) if earlier else None
        wanted[variant] = missing["fn"].jit_function
        return True

    knobs.runtime.jit_cache_hook = note
    try:
        yield wanted
    finally:
        knobs.runtime.jit_cache_hook = earlier


def _compile(wanted: dict[str, triton.JITFunction], threads: int) -> None:
    with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool):
        for variant, kernel in wanted.items():
            kernel.preload(variant)
