"""Carries out a Step on the device."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from batchgen.device.cache import Cache
from batchgen.device.graphs import Graphs
from batchgen.device.machine import Machine
from batchgen.device.sampler import Sampler
from batchgen.device.transfer import upload, upload_into
from batchgen.model.decoder import Context, Decoder
from batchgen.step import WIDE_LAUNCHES, Draws, Limits, Masks, Move, Step, StepResult
from batchgen_kernels.interface import SPAN_FIELDS, Batch, Launch

if TYPE_CHECKING:
    from batchgen_kernels.cpu.tapes import Tapes

# Every row of inputs begins on a multiple of 16 bytes, so that one compiled kernel serves them all.
ALIGNED = 4


class ModelRunner:
    """A step's inputs and outputs lie at fixed addresses, so a CUDA graph or a tape can replay any step."""

    def __init__(self, decoder: Decoder, limits: Limits, machine: Machine, cache_dtype: torch.dtype) -> None:
        spec, device = decoder.spec, machine.device
        self.decoder, self.limits, self.device = decoder, limits, device
        self.cache = Cache(decoder, limits, device, cache_dtype)
        self.graphs: Graphs | None = None
        self.tapes: Tapes | None = None
        self._sampler = Sampler(decoder, self.cache, limits.eos, machine.logits)

        def integers(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        self._inputs = [integers(limits.tokens) for _ in range(4)]  # tokens, positions, rows of angles, slots
        self._counts = integers(len(WIDE_LAUNCHES), ALIGNED)
        self._launches = tuple(
            Launch(integers(limits.tokens + limits.pieces, len(SPAN_FIELDS)), count[:1], wide)
            for count, wide in zip(self._counts, WIDE_LAUNCHES, strict=True)
        )
        # Only lanes with one token each have partial results, and they come first in a step.
        rows = limits.lanes + limits.pieces
        self._partial = torch.empty(rows, spec.heads, spec.head_dim, dtype=torch.float32, device=device)
        self._partial_lse = self._partial.new_empty(rows, spec.heads)
        self._hidden = torch.empty(limits.tokens, spec.hidden, dtype=decoder.dtype, device=device)
        # The last layer's attention, where the rest of that layer is left to the tokens that yield logits.
        self._attended: Tensor | None = None
        if machine.tricks.trim_last_layer:
            self._attended = self._hidden.new_empty(limits.tokens, spec.qkv_widths[0])

    @torch.inference_mode()
    def forward(self, step: Step) -> None:
        if self.device.type == "cuda":  # each thread has a current device, and Triton launches there
            torch.cuda.set_device(self.device)
        for move in step.moves:
            self.cache.move(move)
        if len(step.table_changes):
            places, blocks = upload(step.table_changes.T, torch.int32, self.device)
            self.cache.tables.view(-1)[places] = blocks

        # Padding is token 0 at position 0. It is in no span, and writes to block 0, which nobody reads.
        count = len(step.tokens)
        padded = self.graphs.padded(count) if self.graphs else count
        inputs = np.zeros((4, padded), np.int32)
        angle_rows = step.positions + step.is_long * self.limits.max_length
        inputs[:, :count] = step.tokens, step.positions, angle_rows, step.slots
        for target, values in zip(self._inputs, inputs, strict=True):
            upload_into(target, values)
        upload_into(self._counts, np.array([[len(spans)] * ALIGNED for spans in step.spans]))
        for launch, spans in zip(self._launches, step.spans, strict=True):
            if len(spans):
                upload_into(launch.spans, spans)
        self.compute(count)
        self._finish(step.draws.source)

    def compute(self, count: int) -> None:
        if self.graphs:
            self.graphs.replay(self.graphs.padded(count))
        else:
            self.run_model(count)

    @torch.inference_mode()
    def run_model(self, count: int) -> None:
        """What a graph captures."""
        tokens, positions, _, slots = (each[:count] for each in self._inputs)
        self.cache.token_ids.view(-1).index_copy_(0, slots.long(), tokens)
        self._hidden[:count] = self.decoder.embed(tokens, positions)
        x, attended = self.tapes.play(self._mix, count) if self.tapes else self._mix(count)
        if self._attended is None:
            self._hidden[:count] = self.decoder.finish(x, attended)
        else:
            self._hidden[:count], self._attended[:count] = x, attended

    def _mix(self, count: int) -> tuple[Tensor, Tensor]:
        """What a tape records."""
        _, positions, angle_rows, slots = (each[:count] for each in self._inputs)
        batch = Batch(positions, slots, self.cache.tables, self._launches, self._partial, self._partial_lse)
        rotation = replace(batch, positions=angle_rows)
        return self.decoder.mix(
            self._hidden[:count], [Context(batch, rotation, kv) for kv in self.cache.layers]
        )

    def _finish(self, sources: np.ndarray) -> None:
        if self._attended is not None and len(sources):
            rows = upload(np.unique(sources), torch.int64, self.device)
            self._hidden[rows] = self.decoder.finish(self._hidden[rows], self._attended[rows])

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Run every kernel once, on the scratch block."""
        self.cache.move(Move("copy", np.zeros((1, 2))))
        self.compute(1)
        self._finish(np.zeros(1))
        if self.decoder.head:
            self._sampler.warm_up(self._hidden)

    @torch.inference_mode()
    def sample(self, draws: Draws, masks: Masks | None) -> None:
        self._sampler.launch(self._hidden, draws, masks)

    @torch.inference_mode()
    def wait(self) -> StepResult:
        return self._sampler.wait()

    def close(self) -> None:
        self.graphs = self.tapes = None
