"""Loads a model onto its device and sizes the KV cache.

Jobs, every rank of a tensor-parallel model, `batchgen doctor` and the benchmarks all use `ModelLoader`.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from batchgen.core.errors import Refused
from batchgen.core.step import Move, SchedulerConfig
from batchgen.device.checks.inputs import CheckInputs
from batchgen.device.checks.invariance import check_invariance
from batchgen.device.config import DeviceConfig
from batchgen.device.cpu import release_freed_memory
from batchgen.device.cuda import CudaPlatform
from batchgen.device.determinism import with_whole_spans
from batchgen.device.images import ImageEncoder, image_bytes
from batchgen.device.kv_layout import kv_layout
from batchgen.device.platform import common_span_shape, fastest
from batchgen.device.precision import Precision
from batchgen.device.runner import ModelRunner
from batchgen.device.state_budget import MIN_SLOTS, StateSlots, state_slots
from batchgen.device.tensor_parallel import LeaderRank, Rank
from batchgen.model.builder import ModelBuilder
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.decoder import Decoder
from batchgen.model.fusion import fuse_decoder
from batchgen.model.sharding import ShardedWeights, shard_spec
from batchgen.model.spec import Spec
from batchgen.model.transformers_impl.spec import TransformersSpec
from batchgen.model.weights import Weights
from batchgen_kernels.interface import Kernels

MAX_SLOTS = 2**31 - 1  # Slot numbers are int32 on the device.
TIMED_BLOCKS, TIMED_TOKENS = 16, 512  # the amount of work that `_measure_swap_cost` times


def load_runner(
    checkpoint: Checkpoint, eos: Iterable[int], config: DeviceConfig, has_images: bool | None = False
) -> ModelRunner:
    """Load a checkpoint for a job. Under `--tensor-parallel`, this also starts the other ranks.

    `has_images` is None if the rows are not known. A vision tower is then loaded at the first image.
    """
    log = logging.getLogger("batchgen")
    if config.precision.imitated:
        log.warning(
            f"{config.platform.device} lacks the instructions for --quantize {config.options.quantize}, "
            "so its rounding is only imitated: that is slower than leaving it out"
        )
    for notice in filter(None, [config.precision.notice, *checkpoint.notices]):
        log.warning(notice)
    if isinstance(checkpoint.spec, TransformersSpec):
        from batchgen.device.transformers_loader import TransformersLoader

        return TransformersLoader(checkpoint, config, eos).load(checkpoint.weights)
    loader = ModelLoader(checkpoint.spec, config, eos)
    takes_all_memory = config.platform.device.type == "cuda" and not config.options.kv_cache
    needs_room = (has_images or (has_images is None and takes_all_memory)) and checkpoint.has_vision_tower
    if needs_room:
        with suppress(Refused):  # Without an image processor, say, rows with images fail.
            loader.reserved_bytes = image_bytes(checkpoint, config.platform, config.precision.torch_dtype)
    with ExitStack() as cleanup:
        leader = (
            LeaderRank(config, checkpoint.revision, cleanup) if config.options.tensor_parallel > 1 else None
        )
        runner = loader.load(checkpoint.weights, leader)
        runner.images = ImageEncoder(
            checkpoint, runner.decoder, config.platform, config.precision.torch_dtype
        )
        if has_images and needs_room:
            runner.images.load()
        return leader.hand_over(runner) if leader else runner


class ModelLoader:
    """Turns a model's spec and weights into a `ModelRunner` on one device.

    `load` is the whole procedure. Its steps are public for callers that bring kernels of their own.
    """

    def __init__(self, spec: Spec, config: DeviceConfig, eos: Iterable[int] = ()) -> None:
        self.config = config
        self.spec = shard_spec(spec, config.options.tensor_parallel)  # the part that one rank holds
        self.reserved_bytes = 0  # what the KV cache has to leave free, for images
        self._whole_spec = spec
        self._eos = tuple(sorted(token for token in eos if 0 <= token < spec.vocab))
        self._layout = kv_layout(self.spec)
        element_bytes = config.precision.cache_dtype.itemsize
        self._block_bytes = config.options.block_size * self._layout.token_elements * element_bytes
        self._state_bytes = config.precision.state_bytes(self.spec)
        self._blocks_per_seq = -(-spec.max_length // config.options.block_size)

    def load(self, fetch_weights: Callable[[], Weights], rank: Rank | None = None) -> ModelRunner:
        """Return a runner that is ready for its first step.

        Whatever can be refused without the weights is refused before `fetch_weights` downloads them.
        """
        platform, rank = self.config.platform, rank or Rank()
        kernels, precision = self._checked_kernels()
        weights, ranks = fetch_weights(), self.config.options.tensor_parallel
        if ranks > 1:
            weights = ShardedWeights(weights, self._whole_spec, rank.index, ranks)
        decoder = self.build_decoder(weights, kernels, precision, with_head=rank.index == 0)
        del weights  # What it still holds must not count against the KV cache.
        decoder = rank.connect(decoder)
        scheduler_config = rank.agree_on(self.scheduler_config(decoder))
        with self._refusing_out_of_memory():
            runner = rank.runner_type(decoder, scheduler_config, platform, precision.cache_dtype)
            platform.prepare(runner)
            if precision.deterministic and not (result := check_invariance(runner)).is_good:
                raise Refused(
                    f"--deterministic cannot be kept on {platform.device} ({result.detail}); "
                    "`batchgen doctor` with this job's engine options says more"
                )
            if scheduler_config.swap_blocks and self.config.options.preemption == "auto":
                runner.config = replace(scheduler_config, swap_cost=self._measure_swap_cost(runner))
        return runner

    def check_inputs(self) -> CheckInputs:
        """Return the shapes for the self-check. They are the job's, unless its KV cache turns out smaller."""
        platform, options, width = self.config.platform, self.config.options, self._blocks_per_seq
        if options.kv_cache:
            width = min(width, self._divide_cache()[0])
        precision, block_size = self.config.precision, options.block_size
        return CheckInputs(
            self.spec, precision, self._eos, block_size, width, platform.device, platform.parallel_spans
        )

    @torch.inference_mode()
    def build_decoder(
        self, weights: Weights, kernels: Kernels, precision: Precision, with_head: bool = True
    ) -> Decoder:
        """Copy the weights to the device, and return the decoder, quantized and fused."""
        kernels, device = precision.adapt(kernels), self.config.platform.device
        linear, requantize = precision.layer_linear(kernels), partial(precision.requantize, device=device)
        with self._refusing_out_of_memory():
            builder = ModelBuilder(
                self.spec,
                weights,
                kernels,
                linear,
                device,
                precision.dtype,
                requantize,
                precision.int8_head(),
            )
            after_layer = release_freed_memory if device.type == "cpu" else None
            return fuse_decoder(builder.decoder(with_head, after_layer))

    def scheduler_config(self, decoder: Decoder) -> SchedulerConfig:
        """Return the scheduler's limits. The decoder must be loaded, as the KV cache takes what is left."""
        spec, platform, options = self.spec, self.config.platform, self.config.options
        blocks, states = self._divide_cache()
        swap_bytes = self._swap_bytes()
        swap_states = swap_bytes // 2 // self._state_bytes if self._state_bytes else 0
        usable = min(
            states.max_seqs * self._blocks_per_seq * self._layout.groups,
            MAX_SLOTS // (options.block_size * max(self._layout.splits)) - 1,
        )
        shape = common_span_shape(decoder.kernels, spec)
        pieces = 2 * -(-platform.parallel_spans // min(each.kv_heads for each in spec.attentions))
        limits = SchedulerConfig(
            blocks=min(blocks, usable),
            block_size=options.block_size,
            max_seqs=states.max_seqs,
            token_budget=platform.token_budget,
            max_length=spec.max_length,
            eos=self._eos,
            wide_span=shape.wide,
            narrow_span=shape.narrow,
            min_shared=shape.min_shared,
            swap_blocks=min((swap_bytes - swap_states * self._state_bytes) // self._block_bytes, usable),
            draft_tokens=platform.max_seqs // 8 if options.speculate else 0,
            copy_partial_blocks=platform.optimizations.copy_partial_blocks,
            overlap_scheduling=platform.optimizations.overlap_scheduling,
            pieces=pieces if platform.optimizations.split_kv else 0,
            short_length=spec.short_length,
            recurrent=self._state_bytes > 0,
            saved_states=states.saved,
            swap_states=min(swap_states, states.max_seqs),
            window_groups=self._layout.groups - 1,
            window=self._layout.window,
            block_bytes=self._block_bytes,
            state_bytes=self._state_bytes,
        )
        return with_whole_spans(limits) if options.deterministic else limits

    def _checked_kernels(self) -> tuple[Kernels, Precision]:
        """Return the kernels and the precision to use, after a GPU's self-check has replaced what fails."""
        platform, precision, kv_cache = (
            self.config.platform,
            self.config.precision,
            self.config.options.kv_cache,
        )
        least = MIN_SLOTS * self._state_bytes + self._block_bytes * self._layout.groups
        if kv_cache is not None and kv_cache < least and self._state_bytes:
            raise Refused(
                f"--kv-cache is less than {MIN_SLOTS} recurrent states and a block, which take {least} bytes"
            )
        if kv_cache is not None and kv_cache < least:
            raise Refused(f"--kv-cache is less than one block, which takes {least} bytes")
        kernels = self.config.kernels()
        self._refuse_if_too_large(precision)
        if not isinstance(platform, CudaPlatform):
            return kernels, precision
        check = platform.run_self_check(kernels, self.check_inputs())
        if check.precision.imitated:  # A failed check may have caused this, and the weights are then larger.
            self._refuse_if_too_large(check.precision)
        return check.kernels, check.precision

    def _refuse_if_too_large(self, precision: Precision) -> None:
        platform, kv_cache = self.config.platform, self.config.options.kv_cache
        weight_bytes = precision.weight_bytes(self.spec) + self.reserved_bytes
        if platform.device.type == "cpu":  # Lookup tables stay mapped from their files.
            weight_bytes -= self.spec.lookup_parameters * (
                precision.wide_itemsize or precision.dtype.itemsize
            )
        if weight_bytes + (kv_cache or 0) > (free := platform.free_bytes()):
            cache = f" and --kv-cache {format_size(kv_cache)}" if kv_cache else ""
            raise Refused(
                f"the weights take {format_size(weight_bytes)}{cache}, but {platform.device} has "
                f"{format_size(free)} free; use a smaller model, type or cache"
            )

    @contextmanager
    def _refusing_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            device = self.config.platform.device
            raise Refused(f"{device} ran out of memory; free it, or lower --kv-cache") from None

    def _divide_cache(self) -> tuple[int, StateSlots]:
        """Return the number of KV blocks and the slots of recurrent states, which share one budget."""
        platform, options = self.config.platform, self.config.options
        longest_bytes = self._blocks_per_seq * self._block_bytes
        if options.kv_cache:
            states = state_slots(options.kv_cache, self._state_bytes, longest_bytes, platform.max_seqs)
            return (options.kv_cache - states.bytes) // self._block_bytes, states
        room = platform.kv_cache_bytes(self.spec, self.config.precision.dtype)
        if platform.device.type == "cpu":  # All ranks share one memory, most of which stays free anyway.
            room //= options.tensor_parallel
        else:
            room -= self.reserved_bytes
        states = state_slots(room, self._state_bytes, longest_bytes, platform.max_seqs)
        room -= states.bytes
        # The int32 token ids and block tables come out of the same memory. A block table has a column for
        # each block of the longest sequence, or for each block of the cache if that is fewer.
        block_bytes = self._block_bytes + 4 * options.block_size * self._layout.splits[0]
        column_bytes = 4 * states.max_seqs * self._layout.groups
        blocks = max(
            (room - column_bytes * self._blocks_per_seq) // block_bytes, room // (block_bytes + column_bytes)
        )
        if blocks < self._layout.groups:
            raise Refused(
                f"the weights leave no room for a KV cache on {platform.device}; use a smaller model"
            )
        return blocks, states

    def _swap_bytes(self) -> int:
        options = self.config.options
        if options.swap_space is not None:
            return options.swap_space
        if options.preemption == "recompute":
            return 0
        return self.config.platform.swap_bytes(options.preemption == "swap") // options.tensor_parallel

    def _measure_swap_cost(self, runner: ModelRunner) -> float:
        """Return how many tokens can be recomputed in the time that one block is swapped out and back in."""
        blocks, tokens = (
            min(TIMED_BLOCKS, runner.config.blocks),
            min(TIMED_TOKENS, runner.config.token_budget),
        )
        host, pairs = runner.cache.host_memory(blocks), np.arange(blocks).repeat(2).reshape(-1, 2)

        def swap() -> None:
            runner.cache.move(Move("out", pairs), host)
            runner.cache.move(Move("in", pairs), host)

        block_seconds = fastest(swap, self.config.platform, rounds=2) / blocks
        token_seconds = fastest(lambda: runner.compute(tokens), self.config.platform, rounds=2) / tokens
        return block_seconds / token_seconds


def format_size(count: int) -> str:
    """Return a number of bytes in MiB or GiB."""
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
