"""Chooses the device and the type, loads the model, and sizes the pool."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch

from batchgen.device.card import Card
from batchgen.device.host import Host
from batchgen.device.machine import Machine, fastest
from batchgen.device.runner import ModelRunner
from batchgen.errors import Refused
from batchgen.model.assembly import Assembly
from batchgen.model.spec import Spec
from batchgen.model.weights import Weights
from batchgen.options import EngineOptions
from batchgen.step import Limits, Move

MOST_SLOTS = 2**31 - 1  # they are int32 on the device
TRIAL_BLOCKS, TRIAL_TOKENS = 16, 512


def find_machine(name: str) -> Machine:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return Host()
    if not (match := re.fullmatch(r"auto|cuda(?::(\d+))?", name)):
        raise Refused(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise Refused(f"--device {name} is not there: torch {torch.__version__} sees {count} GPUs")
    return Card(torch.device("cuda", index))


def choose_dtype(asked: str, stored: torch.dtype, machine: Machine) -> torch.dtype:
    """Never float16 for a bfloat16 checkpoint, whose activations may not fit in it."""
    if asked != "auto":
        return getattr(torch, asked)
    return stored if stored in (torch.bfloat16, torch.float16) and machine.computes(stored) else torch.float32


def start_runner(
    spec: Spec,
    weights: Callable[[], Weights],
    eos: Iterable[int],
    machine: Machine,
    dtype: torch.dtype,
    options: EngineOptions,
) -> ModelRunner:
    """All that can be refused without the weights is refused before they are fetched."""
    block_bytes = options.block_size * (spec.kv_elements * dtype.itemsize)
    if options.kv_cache is not None and options.kv_cache < block_bytes:
        raise Refused(f"--kv-cache is less than one block, which takes {block_bytes} bytes")
    kernels, weight_bytes = machine.kernels(), spec.parameters * dtype.itemsize
    if weight_bytes + (options.kv_cache or 0) > (free := machine.free_bytes()):
        cache = f" and --kv-cache {_size(options.kv_cache)}" if options.kv_cache else ""
        raise Refused(
            f"the weights take {_size(weight_bytes)}{cache}, but {machine.device} has {_size(free)} free; "
            "use a smaller model, type or cache"
        )

    try:
        with torch.inference_mode():
            decoder = Assembly(spec, weights(), kernels, machine.device, dtype).decoder()
        # Each slot also holds its token's id.
        blocks = (
            options.kv_cache // block_bytes
            if options.kv_cache
            else machine.pool_bytes(spec, dtype) // (block_bytes + 4 * options.block_size)
        )
        if blocks < 1:
            raise Refused(
                f"the weights leave no room for a KV cache on {machine.device}; use a smaller model"
            )
        swap_bytes = (
            machine.swap_bytes(options.preemption == "swap")
            if options.swap_space is None
            else options.swap_space
        )
        shape = kernels.span_shape(spec.heads // spec.kv_heads)
        # More than every lane at full length could never be used.
        usable = min(
            machine.lanes * -(-spec.max_length // options.block_size), MOST_SLOTS // options.block_size - 1
        )
        limits = Limits(
            blocks=min(blocks, usable),
            block_size=options.block_size,
            lanes=machine.lanes,
            tokens=machine.tokens,
            max_length=spec.max_length,
            eos=tuple(sorted(token for token in eos if 0 <= token < spec.vocab)),
            wide_span=shape.wide,
            narrow_span=shape.narrow,
            min_shared=shape.min_shared,
            short_length=spec.short_length,
            swap_blocks=0 if options.preemption == "recompute" else min(swap_bytes // block_bytes, usable),
        )
        runner = ModelRunner(decoder, limits, machine.device, machine.logits)
        machine.prepare(runner)
        if limits.swap_blocks and options.preemption == "auto":
            runner.limits = replace(limits, swap_cost=_swap_cost(runner, machine))
    except torch.OutOfMemoryError:
        raise Refused(
            f"{machine.device} ran out of memory while loading; free it, or lower --kv-cache"
        ) from None
    return runner


def _swap_cost(runner: ModelRunner, machine: Machine) -> float:
    """Times both ways of getting a block back, on this very machine and model."""
    count, tokens = min(TRIAL_BLOCKS, runner.limits.blocks), min(TRIAL_TOKENS, runner.limits.tokens)
    host, pairs = runner.cache.host_memory(count), np.arange(count).repeat(2).reshape(-1, 2)

    def swap() -> None:
        runner.cache.move(Move("out", pairs), host)
        runner.cache.move(Move("in", pairs), host)

    return (fastest(swap, machine, 2) / count) / (
        fastest(lambda: runner.compute(tokens), machine, 2) / tokens
    )


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
