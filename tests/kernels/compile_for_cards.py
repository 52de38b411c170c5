"""Compiles the Triton kernels for NVIDIA cards that are not here, and prints their shared memory as JSON.

The kernels are called as the engine calls them, under a driver that only names a target. So Triton
specializes them exactly as it would on that card. It needs a process without TRITON_INTERPRET.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from batchgen_kernels import gpu
from batchgen_kernels.gpu import attention, fp8, tiles
from batchgen_kernels.gpu.rehearsal import compile_for
from batchgen_kernels.interface import (
    Activate,
    Batch,
    Drawn,
    Edits,
    EditTables,
    Filters,
    Launch,
    Logits,
    Norm,
    PagedKV,
    TopK,
)

compiled = []


def pretend(capability, shared_memory):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    attention.card_of = lambda device: tiles.Card(100, shared_memory)
    run = triton.JITFunction.run

    def compile_only(kernel, *args, **options):
        if (result := run(kernel, *args, **options | {"warmup": True})) is not None:
            compiled.append({"name": result.name, "shared": result.metadata.shared, "ptx": result.asm["ptx"]})

    triton.JITFunction.run = compile_only


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def attention_layer(dtype, heads, kv_heads, dim, rotated, window=0, softcap=0.0, cache_dtype=None):
    qkv = torch.zeros(8, heads + 2 * kv_heads, dim, dtype=dtype)
    cache = PagedKV(*torch.zeros(2, 4, kv_heads, 16, dim, dtype=cache_dtype or dtype))
    launches = tuple(Launch(integers(8, 8), integers(1), wide) for wide in (True, False))
    batch = Batch(
        integers(8),
        integers(8),
        integers(4, 512),
        launches,
        torch.zeros(8, heads, dim),
        torch.zeros(8, heads),
    )
    norm = Norm(torch.ones(dim), 1e-6)
    gpu.rope_store(
        qkv, cache, batch, *((torch.zeros(16, rotated), (norm, norm)) if rotated else (None, None))
    )
    gpu.attend(qkv[:, :heads], cache, batch, 0.1, window, softcap)


def other_kernels(dtype):
    x = torch.zeros(8, 4096, dtype=dtype)
    gpu.normalize(x, Norm(torch.ones(4096), 1e-6))
    gpu.normalize(x, Norm(torch.ones(4096), 1e-6, torch.ones(4096), centered=True))
    for activation, gated in ("silu", True), ("gelu_tanh", True), ("gelu", False), ("relu", False):
        gpu.activate(x, activation, gated)
    experts = gpu.experts(
        torch.zeros(6, 1536, 4096, dtype=dtype), torch.zeros(6, 4096, 768, dtype=dtype), "silu"
    )
    experts(x, integers(8, 2).long(), torch.zeros(8, 2))
    blocks = torch.zeros(2, 3, 8, 16, 128, dtype=dtype)
    gpu.copy_blocks(blocks, blocks, integers(1, 2), integers(1))
    for raw in torch.zeros(2, 151936, dtype=dtype), torch.zeros(2, 50257):
        whole, real = integers(2), torch.zeros(2)
        plain, best = Logits(raw, whole), TopK(integers(2, 8), torch.zeros(2, 8), torch.zeros(2, 8))
        edits = Edits(*[whole] * 4, *[real] * 3, *[whole] * 3)
        edited = gpu.edit(plain, edits, EditTables(integers(4, 512), integers(4, 16), whole, integers(1, 9)))
        for logits in plain, edited:
            gpu.top_k(logits, best)
            gpu.draw(
                logits,
                Filters(whole.long(), real, whole, real, real, whole),
                best.scores,
                Drawn(whole, real, whole),
            )


def in_fp8():
    attention_layer(torch.bfloat16, 32, 8, 128, 128, cache_dtype=torch.float8_e4m3fn)
    for width, first in (4096, None), (4096, Norm(torch.ones(4096), 1e-6)), (28672, Activate("silu", True)):
        fp8.quantize_rows(torch.zeros(8, width, dtype=torch.bfloat16), first)


CASES = {
    "fp8": in_fp8,
    "llama": lambda: attention_layer(torch.bfloat16, 32, 8, 128, 128),
    "gemma": lambda: attention_layer(torch.bfloat16, 8, 4, 256, 256, window=4096, softcap=50.0),
    "odd": lambda: attention_layer(torch.float16, 21, 1, 80, 32),
    "gpt2": lambda: attention_layer(torch.float32, 12, 12, 64, 0),
    "float32": lambda: attention_layer(torch.float32, 32, 8, 128, 128),
    "gemma-float32": lambda: attention_layer(torch.float32, 8, 4, 256, 256),
    "others": lambda: other_kernels(torch.bfloat16),
}

if __name__ == "__main__":
    pretend(int(sys.argv[1]), int(sys.argv[2]))

    def run_cases():
        for case in sys.argv[3:]:
            CASES[case]()

    compile_for(run_cases, threads=2)
    assert not compiled
    triton.knobs.runtime.jit_cache_hook = lambda **about: sys.exit(f"the rehearsal missed {about['repr']}")
    run_cases()
    for kernel in compiled:
        ptx = kernel.pop("ptx")
        kernel["uses"] = [word for word in ("wgmma", "mma.sync", "cp.async", "tf32") if word in ptx]
    print(json.dumps(compiled))
