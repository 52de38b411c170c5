"""Replaces some operations of a set of kernels, and leaves the others as they are."""

from collections.abc import Callable
from typing import Any, cast

from batchgen_kernels.interface import Kernels


def override(kernels: Kernels, **operations: Callable[..., Any]) -> Kernels:
    """Return kernels that use `operations` in place of those with the same names."""
    return cast(Kernels, _OverriddenKernels(kernels, operations))


class _OverriddenKernels:
    def __init__(self, kernels: Kernels, operations: dict[str, Callable[..., Any]]) -> None:
        self._kernels = kernels
        vars(self).update(operations)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)
