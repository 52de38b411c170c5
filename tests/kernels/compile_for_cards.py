"""Compiles the Triton kernels for NVIDIA cards that are not here, and prints what each needs as JSON.

    python tests/kernels/compile_for_cards.py CAPABILITY SHARED_MEMORY CASE...

The kernels are called as the engine calls them, under a driver that only names a target. So Triton
specializes them exactly as it would on that card. It needs a process without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from batchgen.device.checks.random_packed import random_packed
from batchgen_kernels import gpu
from batchgen_kernels.gpu import attention, fp8, invariant, moe, packed, tiles
from batchgen_kernels.gpu.precompile import run_compiled
from batchgen_kernels.interface import (
    ActivationSpec,
    AttentionMetadata,
    ClampedSwiglu,
    Convolution,
    HeadNorms,
    Launch,
    Logits,
    LogitsProcessors,
    Norm,
    PagedKV,
    ProcessorTables,
    Recurrence,
    Routing,
    RuleTables,
    SamplerOutput,
    SamplingParams,
    StateRuns,
    TopK,
)
from batchgen_kernels.packed import Expert, PackedFormat

INSTRUCTIONS = ("tcgen05.mma", "wgmma", "mma.sync", "cp.async", "tf32")


def pretend(capability, shared_memory):
    """Returns a list that gets each launch's compiled kernel and options."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    card = tiles.GpuProperties(100, shared_memory, capability)
    attention.gpu_properties = moe.gpu_properties = packed.gpu_properties = lambda device: card
    sys.modules[gpu.linear_attention.__module__].gpu_properties = lambda device: card
    launches, run = [], triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **options):
        compiled = run(kernel, *args, warmup=True, **options)
        if not warmup:
            launches.append((compiled, options))
        return compiled

    triton.JITFunction.run = compile_only
    return launches


def describe(compiled, options):
    cubin = next(path for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {
        "name": compiled.name,
        "tile": [options[name] for name in ("ROWS", "COLUMNS", "DEPTH") if name in options],
        "warps": compiled.metadata.num_warps,
        "stages": compiled.metadata.num_stages,
        "shared": compiled.metadata.shared,
        "tensor_memory": compiled.metadata.tmem_size or 0,
        "registers": int(registers),
        "spilled": int(stack),  # bytes for each thread; nothing but spills is kept on the stack
        "uses": [word for word in INSTRUCTIONS if word in compiled.asm["ptx"]],
    }


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def attention_layer(
    dtype,
    heads,
    kv_heads,
    dim,
    rotated,
    window=0,
    softcap=0.0,
    cache_dtype=None,
    attend=gpu.attend,
    sinks=None,
):
    qkv = torch.zeros(8, heads + 2 * kv_heads, dim, dtype=dtype)
    cache = PagedKV(*torch.zeros(2, 4, kv_heads, 16, dim, dtype=cache_dtype or dtype))
    launches = tuple(Launch(integers(8, 8), integers(1), wide) for wide in (True, False))
    batch = AttentionMetadata(
        integers(8),
        integers(8),
        integers(4, 512),
        launches,
        torch.zeros(8, heads, dim),
        torch.zeros(8, heads),
    )
    norm = Norm(torch.ones(dim), 1e-6)
    gpu.rope_store(
        qkv,
        cache,
        batch,
        *(
            (torch.zeros(16, rotated), HeadNorms(norm, norm, norm if dim == 512 else None))
            if rotated
            else (None, None)
        ),
    )
    attend(qkv[:, :heads], cache, batch, 0.1, window, softcap, sinks)


def gpt_oss_layer(dtype):
    attention_layer(dtype, 64, 8, 64, 64, window=128, sinks=torch.zeros(64))
    x = torch.zeros(128, 2880, dtype=dtype)
    expert = Expert([x], x.new_zeros(2880, 64), x[0, :128], x[0])
    gpu.packed_experts([expert] * 6, ClampedSwiglu(1.702, 7.0), dtype)(
        x[:8], integers(8, 2).long(), torch.zeros(8, 2)
    )


def latent_layer(dtype, heads):
    keys, angles = torch.zeros(4, 1, 16, 576, dtype=dtype), torch.zeros(16, 64)
    cache, queries = PagedKV(keys, keys[..., :512]), torch.zeros(8, heads, 576, dtype=dtype)
    launches = tuple(Launch(integers(8, 8), integers(1), wide) for wide in (True, False))
    partial, lse = torch.zeros(8, heads, 576), torch.zeros(8, heads)
    batch = AttentionMetadata(integers(8), integers(8), integers(4, 512), launches, partial, lse)
    gpu.rope_store(torch.zeros(8, heads, 64, dtype=dtype), None, batch, angles, None)
    gpu.rope_store_latent(torch.zeros(8, 576, dtype=dtype), cache, batch, angles, Norm(torch.ones(512), 1e-6))
    gpu.attend(queries, cache, batch, 0.1, 0, 0.0)


def expert_layer(dtype):
    up, down = torch.empty(6, 1536, 4096, dtype=dtype), torch.empty(6, 4096, 768, dtype=dtype)
    experts = gpu.experts(up, down, "silu")
    experts(torch.zeros(8, 4096, dtype=dtype), integers(8, 2).long(), torch.zeros(8, 2))


def packed_layers(dtype, *format):
    """A linear layer on both of its routes, and experts."""
    weight, x = random_packed(PackedFormat(*format), 128, 2880, 0.02), torch.zeros(8, 2880, dtype=dtype)
    layer = gpu.packed_linear(weight, None)
    layer(x)
    replace(layer, many_tokens=8)(x)
    expert = Expert([weight], random_packed(PackedFormat(*format), 256, 64, 0.02), x[0, :128], x[0, :256])
    gpu.packed_experts([expert] * 6, "silu", dtype)(x, integers(8, 2).long(), torch.zeros(8, 2))


def invariant_layer(dtype):
    invariant.linear(torch.zeros(128, 4096, dtype=dtype), None)(torch.zeros(8, 4096, dtype=dtype))
    attention_layer(dtype, 32, 8, 128, 128, window=4096, attend=invariant.attend)


def recurrent_layer(dtype, heads, key_heads, value_dim, group, is_delta, key_dim=128):
    channels, width = 2 * key_heads * key_dim + heads * value_dim, heads * value_dim
    projected = torch.zeros(8, channels + width + heads * (1 + is_delta), dtype=dtype)
    gate, controls = projected[:, channels : channels + width], projected[:, channels + width :]
    batch, vector = StateRuns(integers(8, 4), integers(1)), torch.zeros(heads)
    convolution = Convolution(torch.zeros(4, channels), None if is_delta else torch.zeros(channels), True)
    qkv = gpu.convolve(projected[:, :channels], convolution, torch.zeros(2, 3, channels, dtype=dtype), batch)
    recurrence = Recurrence(key_heads, vector, vector, None if is_delta else vector)
    x = gpu.linear_attention(qkv, controls, recurrence, torch.zeros(2, heads, key_dim, value_dim), batch)
    gpu.gated_norm(x, gate, Norm(torch.ones(width), 1e-6), group, is_delta)
    gpu.gate(x, gate, is_delta)


def short_conv_layer(dtype):
    projected, batch = torch.zeros(8, 3, 2048, dtype=dtype), StateRuns(integers(8, 4), integers(1))
    gated = gpu.gate(projected[:, 2], projected[:, 0], False)
    convolution = Convolution(torch.zeros(3, 2048), None, False)
    mixed = gpu.convolve(gated, convolution, torch.zeros(2, 2, 2048, dtype=dtype), batch)
    gpu.gate(mixed, projected[:, 1], False)


def other_kernels(dtype):
    x = torch.zeros(8, 4096, dtype=dtype)
    gpu.normalize(x, Norm(torch.ones(4096), 1e-6))
    gpu.normalize(x, Norm(torch.ones(4096), 1e-6, torch.ones(4096), centered=True))
    for activation, gated in ("silu", True), ("gelu_tanh", True), ("gelu", False), ("relu", False):
        gpu.activate(x, activation, gated)
    gpu.route(torch.zeros(8, 128, dtype=dtype), Routing(8, True, torch.ones(128)))
    gpu.route(torch.zeros(8, 256), Routing(8, True, torch.ones(256), True, torch.ones(256), 8, 4))
    blocks = torch.zeros(2, 3, 8, 16, 128, dtype=dtype)
    gpu.copy_blocks(blocks, blocks, integers(1, 2), integers(1))
    for raw in torch.zeros(2, 151936, dtype=dtype), torch.zeros(2, 50257):
        whole, real = integers(2), torch.zeros(2)
        plain, best = Logits(raw, whole), TopK(integers(2, 8), torch.zeros(2, 8), torch.zeros(2, 8))
        edits = LogitsProcessors(*[whole] * 5, *[real] * 3, *[whole] * 3)
        rules = RuleTables(integers(2, 3), whole, real, whole, whole, whole)
        edited = gpu.process_logits(
            plain, edits, ProcessorTables(integers(4, 512), integers(4, 16), whole, integers(1, 9), rules)
        )
        for logits in plain, edited:
            gpu.top_k(logits, best)
            gpu.sample(
                logits,
                SamplingParams(whole.long(), real, whole, real, real, whole),
                best.scores,
                SamplerOutput(whole, real, whole),
            )


def in_fp8():
    attention_layer(torch.bfloat16, 32, 8, 128, 128, cache_dtype=torch.float8_e4m3fn)
    for width, first in (
        (4096, None),
        (4096, Norm(torch.ones(4096), 1e-6)),
        (28672, ActivationSpec("silu", True)),
    ):
        fp8.quantize_rows(torch.zeros(8, width, dtype=torch.bfloat16), first)


# A case is named MODEL-TYPE, such as llama-bfloat16.
MODELS = {
    "llama": lambda dtype: attention_layer(dtype, 32, 8, 128, 128),
    "gemma": lambda dtype: attention_layer(dtype, 8, 4, 256, 256, window=4096, softcap=50.0),
    "gemma_full": lambda dtype: attention_layer(dtype, 8, 4, 256, 256),
    "gemma4_full": lambda dtype: attention_layer(dtype, 16, 2, 512, 128),
    "deepseek": lambda dtype: latent_layer(dtype, 128),
    "gpt_oss": gpt_oss_layer,
    "odd": lambda dtype: attention_layer(dtype, 21, 1, 80, 32),
    "gpt2": lambda dtype: attention_layer(dtype, 12, 12, 64, 0),
    "experts": expert_layer,
    "invariant": invariant_layer,
    "delta_net": lambda dtype: recurrent_layer(dtype, 32, 16, 128, 128, is_delta=True),
    "mamba2": lambda dtype: recurrent_layer(dtype, 128, 1, 64, 8192, is_delta=False),
    "nemotron": lambda dtype: recurrent_layer(dtype, 128, 8, 80, 1280, is_delta=False, key_dim=256),
    "short_conv": short_conv_layer,
    "awq": lambda dtype: packed_layers(dtype, "int4", 128, torch.float16, True),
    "desc_act": lambda dtype: packed_layers(dtype, "int4", 0, torch.float16, True, False, True),
    "mxfp4": lambda dtype: packed_layers(dtype, "e2m1", 32, torch.float8_e8m0fnu),
    "nvfp4": lambda dtype: packed_layers(dtype, "e2m1", 16, torch.float8_e4m3fn, False, True),
    "e4m3": lambda dtype: packed_layers(dtype, "e4m3", 128, torch.float32),
    "int8": lambda dtype: packed_layers(dtype, "int8", 0, torch.bfloat16),
    "others": other_kernels,
    "fp8": lambda dtype: in_fp8(),
}


def main(capability, shared_memory, *cases):
    launches = pretend(int(capability), int(shared_memory))

    def run(case):
        model, dtype = case.split("-")
        launches.clear()
        MODELS[model](getattr(torch, dtype))
        return launches

    list(run_compiled({case: partial(run, case) for case in cases}, threads=2))
    triton.knobs.runtime.jit_cache_hook = lambda **about: sys.exit(f"the dry run missed {about['repr']}")
    found = {case: [describe(*launch) for launch in run(case)] for case in cases}
    triton.JITFunction.warmup = lambda kernel, *_, **__: sys.exit(f"{kernel} was fitted a second time")
    for case in cases:
        run(case)
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
