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


class _TypingContext:
    """Numba's typing context, with a memory of the calls that it has resolved within one function.

    Type inference goes over every call and operator until nothing changes, and each time it would try all
    of Numba's overloads in turn, those for arrays and strings included.
    """

    def __init__(self, context: Any) -> None:
        self._context = context
        self._signatures: dict[tuple[Any, ...], Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(self, function: Any, arguments: Any, options: Any) -> Any:
        key = function, tuple(arguments), tuple(dict(options).items())
        if self._signatures.get(key) is None:
            self._signatures[key] = self._context.resolve_function_type(function, arguments, options)
        return self._signatures[key]


class LoweringPipeline(compiler.Compiler):
    """Numba's usual passes. Their result can be inspected and called by other such functions, but not run."""

    def define_pipelines(self) -> Any:
        self.state.library = _codegen().create_library(self.state.func_id.func_qualname)
        self.state.typingctx = _TypingContext(self.state.typingctx)
        return super().define_pipelines()
