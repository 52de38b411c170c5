"""Compiles kernels in parallel before they are needed. Triton alone would compile each at its first launch.

To find out which kernels are needed, the work gets a dry run, in which any kernel that is not yet compiled is
noted and not launched.
"""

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
    """Compile the kernels that `work` needs.

    In the dry run their outputs stay unwritten, so `work` must be safe with any numbers in them.
    """
    with _dry_run() as wanted:
        work()
    # After an error or an interrupt, Triton 3.6 leaves its mode set in the context, and refuses another.
    copy_context().run(_compile, wanted, threads)


def run_compiled(works: Mapping[str, Callable[[], Result]], threads: int) -> Iterator[tuple[str, Result]]:
    """Yield each work's name and result, from its first run in which no kernel was missing.

    A work may need several dry runs, since a kernel whose tile proves too large asks for another. A kernel
    that cannot be compiled raises its error inside the work.
    """
    tried: dict[str, triton.JITFunction] = {}
    while works:
        wanted, again = {}, {}
        for name, work in works.items():
            with _dry_run(tried) as lacking:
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
def _dry_run(tried: Container[str] = ()) -> Iterator[dict[str, triton.JITFunction]]:
    """Collect the kernels that are not compiled and skip their launches, except for those in `tried`."""
    wanted: dict[str, triton.JITFunction] = {}
    caller, earlier = threading.get_ident(), knobs.runtime.jit_cache_hook

    def note(**missing: Any) -> bool | None:
        variant = missing["compile"]["specialization_data"]
        if threading.get_ident() != caller or variant in tried:  # other threads call the hook too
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
