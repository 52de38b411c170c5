"""Chooses the device, loads the model, and sizes the pool."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch

from batchgen.core.errors import Refused
from batchgen.core.options import EngineOptions
from batchgen.core.step import Move, SchedulerConfig
from batchgen.device.checks.inputs import Inputs
from batchgen.device.cpu import CpuPlatform
from batchgen.device.cuda import CudaPlatform
from batchgen.device.platform import Platform, fastest
from batchgen.device.precision import Precision
from batchgen.device.runner import ModelRunner
from batchgen.model.builder import ModelBuilder
from batchgen.model.decoder import Decoder
from batchgen.model.fusion import fused
from batchgen.model.spec import Spec
from batchgen.model.weights import Weights
from batchgen_kernels.interface import Kernels

SomeRunner = TypeVar("SomeRunner", bound=ModelRunner)
MOST_SLOTS = 2**31 - 1  # they are int32 on the device
TRIAL_BLOCKS, TRIAL_TOKENS = 16, 512


def find_platform(name: str) -> Platform:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return CpuPlatform()
    if not (match := re.fullmatch(r"auto|cuda(?::(\d+))?", name)):
        raise Refused(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise Refused(f"--device {name} is not there: torch {torch.__version__} sees {count} GPUs")
    return CudaPlatform(torch.device("cuda", index))


def start_runner(
    spec: Spec,
    weights: Callable[[], Weights],
    eos: Iterable[int],
    platform: Platform,
    precision: Precision,
    options: EngineOptions,
) -> ModelRunner:
    decoder = load_decoder(spec, weights, eos, platform, precision, options)
    config = scheduler_config_for(decoder, eos, platform, precision, options)
    return make_runner(ModelRunner, decoder, config, platform, precision, options)


def load_decoder(
    spec: Spec,
    weights: Callable[[], Weights],
    eos: Iterable[int],
    platform: Platform,
    precision: Precision,
    options: EngineOptions,
    with_head: bool = True,
) -> Decoder:
    """All that can be refused without the weights is refused before they are fetched."""
    block_bytes = options.block_size * precision.token_bytes(spec)
    if options.kv_cache is not None and options.kv_cache < block_bytes:
        raise Refused(f"--kv-cache is less than one block, which takes {block_bytes} bytes")
    kernels = platform.kernels()
    _refuse_too_large(spec, platform, precision, options)
    if isinstance(platform, CudaPlatform):
        check = platform.check_itself(kernels, check_inputs(spec, eos, platform, precision, options))
        kernels, precision = check.kernels, check.precision
        if precision.imitated:  # perhaps only now, and then the weights take more memory
            _refuse_too_large(spec, platform, precision, options)
    return assemble(spec, weights, kernels, platform, precision, with_head)


def _refuse_too_large(spec: Spec, platform: Platform, precision: Precision, options: EngineOptions) -> None:
    weight_bytes = precision.weight_bytes(spec)
    if weight_bytes + (options.kv_cache or 0) > (free := platform.free_bytes()):
        cache = f" and --kv-cache {format_size(options.kv_cache)}" if options.kv_cache else ""
        raise Refused(
            f"the weights take {format_size(weight_bytes)}{cache}, but {platform.device} has "
            f"{format_size(free)} free; use a smaller model, type or cache"
        )


def check_inputs(
    spec: Spec, eos: Iterable[int], platform: Platform, precision: Precision, options: EngineOptions
) -> Inputs:
    """The self-check's shapes. Its block tables are as wide as the job's, unless the pool proves smaller."""
    width = -(-spec.max_length // options.block_size)
    if options.kv_cache:
        width = min(width, options.kv_cache // (options.block_size * precision.token_bytes(spec)))
    return Inputs(
        spec, precision, _known(eos, spec), options.block_size, width, platform.device, platform.workers
    )


def assemble(
    spec: Spec,
    weights: Callable[[], Weights],
    kernels: Kernels,
    platform: Platform,
    precision: Precision,
    with_head: bool,
) -> Decoder:
    kernels = precision.adapt(kernels)
    with _within_memory(platform), torch.inference_mode():
        linear = precision.layer_linear(kernels)
        assembly = ModelBuilder(spec, weights(), kernels, linear, platform.device, precision.dtype)
        return fused(assembly.decoder(with_head))


def make_runner(
    kind: type[SomeRunner],
    decoder: Decoder,
    config: SchedulerConfig,
    platform: Platform,
    precision: Precision,
    options: EngineOptions,
) -> SomeRunner:
    with _within_memory(platform):
        runner = kind(decoder, config, platform, precision.cache_dtype)
        platform.prepare(runner)
        if config.swap_blocks and options.preemption == "auto":
            runner.config = replace(config, swap_cost=_swap_cost(runner, platform))
    return runner


@contextmanager
def _within_memory(platform: Platform) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise Refused(f"{platform.device} ran out of memory; free it, or lower --kv-cache") from None


def scheduler_config_for(
    decoder: Decoder, eos: Iterable[int], platform: Platform, precision: Precision, options: EngineOptions
) -> SchedulerConfig:
    spec, block_size = decoder.spec, options.block_size
    block_bytes = block_size * precision.token_bytes(spec)
    width = -(-spec.max_length // block_size)
    if options.kv_cache:
        blocks = options.kv_cache // block_bytes
    else:
        # Block tables and token ids, which are int32, come out of the same memory.
        room, seq_bytes = platform.pool_bytes(spec, decoder.dtype), 4 * platform.max_seqs
        room //= options.tensor_parallel if platform.device.type == "cpu" else 1  # the ranks share it
        whole_block = block_bytes + 4 * block_size
        blocks = max((room - seq_bytes * width) // whole_block, room // (whole_block + seq_bytes))
    if blocks < 1:
        raise Refused(f"the weights leave no room for a KV cache on {platform.device}; use a smaller model")
    swap_bytes = options.swap_space
    if swap_bytes is None:
        swap_bytes = (
            0 if options.preemption == "recompute" else platform.swap_bytes(options.preemption == "swap")
        )
        swap_bytes //= options.tensor_parallel
    usable = min(platform.max_seqs * width, MOST_SLOTS // block_size - 1)
    shape = decoder.kernels.span_shape(spec.heads // spec.kv_heads)
    return SchedulerConfig(
        blocks=min(blocks, usable),
        block_size=block_size,
        max_seqs=platform.max_seqs,
        token_budget=platform.token_budget,
        max_length=spec.max_length,
        eos=_known(eos, spec),
        wide_span=shape.wide,
        narrow_span=shape.narrow,
        min_shared=shape.min_shared,
        swap_blocks=min(swap_bytes // block_bytes, usable),
        draft_tokens=platform.max_seqs // 8 if options.speculate else 0,
        copy_partial_blocks=platform.optimizations.copy_partial_blocks,
        overlap_scheduling=platform.optimizations.overlap_scheduling,
        pieces=2 * -(-platform.workers // spec.kv_heads) if platform.optimizations.split_kv else 0,
        short_length=spec.short_length,
    )


def _known(tokens: Iterable[int], spec: Spec) -> tuple[int, ...]:
    return tuple(sorted(token for token in tokens if 0 <= token < spec.vocab))


def _swap_cost(runner: ModelRunner, platform: Platform) -> float:
    """Times both ways of getting a block back, on this very machine and model."""
    count, tokens = min(TRIAL_BLOCKS, runner.config.blocks), min(TRIAL_TOKENS, runner.config.token_budget)
    host, pairs = runner.cache.host_memory(count), np.arange(count).repeat(2).reshape(-1, 2)

    def swap() -> None:
        runner.cache.move(Move("out", pairs), host)
        runner.cache.move(Move("in", pairs), host)

    return (fastest(swap, platform, 2) / count) / (
        fastest(lambda: runner.compute(tokens), platform, 2) / tokens
    )


def format_size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
