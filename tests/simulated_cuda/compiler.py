"""Compiles one kernel for a card that is not here. It reads a request as JSON, and prints the answer."""

import importlib
import json
import sys

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

if __name__ == "__main__":
    request = json.load(sys.stdin)
    sys.path[:] = request["path"]
    kernel = getattr(importlib.import_module(request["module"]), request["name"])
    names = {"triton": triton, "constexpr": tl.constexpr, "inf": float("inf")}
    constants = {tuple(key): eval(value, names) for key, value in request["constants"]}
    attributes = {tuple(key): value for key, value in request["attributes"]}
    compiled = triton.compile(
        ASTSource(kernel, request["signature"], constants, attributes),
        GPUTarget("cuda", request["capability"], 32),
        request["options"],
    )
    print(json.dumps({"shared": compiled.metadata.shared, "ptx": compiled.asm["ptx"]}))
