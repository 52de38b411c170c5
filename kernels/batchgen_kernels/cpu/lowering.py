"""A Numba pipeline that stops at LLVM IR.

Numba optimizes each function and compiles it to machine code, and does both again within each of its callers.
Only whole kernels ever run here, so compiler.py does each step once, for the kernel with all its routines.
"""

import functools
from typing import Any

from numba.core import codegen, compiler


class _Library(codegen.JITCodeLibrary):
    """Holds the IR of a function and of all that it calls, as it was emitted."""

    def _optimize_functions(self, module: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass


class _Codegen(codegen.JITCPUCodegen):
    """Gives nothing to Numba's JIT, which therefore has no Python environment to be told of either."""

    _library_class = _Library

    def _add_module(self, module: Any) -> None:
        pass

    def set_env(self, name: str, environment: Any) -> None:
        pass


@functools.cache
def _codegen() -> _Codegen:
    return _Codegen("kernels")


class LoweringPipeline(compiler.Compiler):
    """Numba's usual passes. Their result can be inspected and called by other such functions, but not run."""

    def define_pipelines(self) -> Any:
        self.state.library = _codegen().create_library(self.state.func_id.func_qualname)
        return super().define_pipelines()
