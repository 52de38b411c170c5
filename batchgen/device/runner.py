"""Runs a Step on the device: it uploads the inputs, runs the decoder and starts the sampler."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, int32, int64

from batchgen.core.step import WIDE_LAUNCHES, Masks, Move, SamplingBatch, SchedulerConfig, Step, StepResult
from batchgen.device.cuda_graphs import CudaGraphs
from batchgen.device.images import ImageEncoder, ImageInputs
from batchgen.device.kv_cache import KVCache
from batchgen.device.platform import Platform
from batchgen.device.recurrent_states import RecurrentStates
from batchgen.device.sampler import Sampler
from batchgen.device.transfer import ALIGNMENT, BufferLayout, upload, upload_into
from batchgen.model.decoder import AttentionContext, Decoder, layer_contexts
from batchgen_kernels.interface import SPAN_FIELDS, AttentionMetadata, Launch

if TYPE_CHECKING:
    from batchgen_kernels.cpu.graphs import CpuGraphs


class ModelRunner:
    """Owns the decoder, the KV cache's tensors and the sampler of one device. It implements `Runner`.

    Its inputs and outputs lie at fixed addresses, so a graph can replay any step.
    """

    def __init__(
        self, decoder: Decoder, config: SchedulerConfig, platform: Platform, cache_dtype: torch.dtype
    ) -> None:
        spec, device = decoder.spec, platform.device
        self.decoder, self.config, self.device = decoder, config, device
        self.cache = KVCache(decoder, config, device, cache_dtype)
        self._tables = self.cache.tables.unbind()  # of each KV cache group
        self.states = RecurrentStates(decoder, config, device) if config.recurrent else None
        self.images: ImageEncoder | None = None  # The loader sets this if it has a checkpoint.
        self.graphs: CudaGraphs | None = None
        self.cpu_graphs: CpuGraphs | None = None
        self._sampler = Sampler(decoder, self.cache, config.eos, platform.max_logits, config.deterministic)

        # The inputs share one buffer, so one copy uploads them. `id_slots` are the first group's slots in
        # int64, to which torch's indexing would otherwise cast them in every step.
        self._slot_names = [f"slots{group}" for group in range(config.groups)]
        per_token = "tokens", "positions", "angle_rows", *self._slot_names
        self._layout = BufferLayout(
            dict.fromkeys(per_token, (int32, (config.token_budget,)))
            | {"id_slots": (int64, (config.token_budget,))}
            | {"span_counts": (int32, (len(WIDE_LAUNCHES), ALIGNMENT // 4))}  # a padded row for each launch
        )
        self._input_buffer = self._layout.empty(device).zero_()
        self._inputs = self._layout.tensors(self._input_buffer)
        spans = config.token_budget + config.pieces
        self._launches = tuple(
            Launch(
                torch.zeros(spans, len(SPAN_FIELDS), dtype=int32, device=device),
                count[:1],
                wide,
                config.wide_span * wide,
            )
            for count, wide in zip(self._inputs["span_counts"], WIDE_LAUNCHES, strict=True)
        )
        # Only sequences with one token each have partial results, and they come first in a step.
        rows, heads = config.max_seqs + config.pieces, max(each.heads for each in spec.attentions)
        dim = max(each.head_dim for each in spec.attentions)
        self._partial = torch.empty(rows, heads, dim, dtype=torch.float32, device=device)
        self._partial_lse = self._partial.new_empty(rows, heads)
        self.hidden = torch.empty(config.token_budget, spec.hidden, dtype=decoder.dtype, device=device)
        # With `trim_last_layer`, this holds the output of the last layer's attention. The rest of that layer
        # then runs only for the tokens that yield logits.
        self._attended: Tensor | None = None
        if platform.optimizations.trim_last_layer:
            self._attended = self.hidden.new_empty(config.token_budget, decoder.attended_width)

    @torch.inference_mode()
    def forward(self, step: Step) -> None:
        if self.device.type == "cuda":  # each thread has a current device, and Triton launches there
            torch.cuda.set_device(self.device)
        for move in step.moves:
            (self.states if self.states and move.of_states else self.cache).move(move)
        self.cache.update_tables(step.table_changes)
        self._upload_inputs(step)
        if step.images and step.images.places:
            assert self.images is not None
            # The padded sizes are those for which the kernels have been compiled.
            count = self.graphs.padded(len(step.tokens)) if self.graphs else len(step.tokens)
            self.run_model(count, self.images.inputs(step.images, count))
        else:
            self.compute(len(step.tokens))
        self._finish_last_layer(step.draws.source)

    def _upload_inputs(self, step: Step) -> None:
        # Padding is token 0 at position 0. It is in no span, and writes to block 0, which nobody reads.
        staged, count = self._layout.staging(self.device).zero_(), len(step.tokens)
        inputs = self._layout.arrays(staged)
        inputs["tokens"][:count] = step.tokens
        inputs["positions"][:count] = step.positions
        rope_positions = step.images.rope_positions[0] if step.images else step.positions
        inputs["angle_rows"][:count] = rope_positions + step.is_long * self.config.max_length
        if self.images and step.images:
            for place in step.images.places:
                inputs["tokens"][place.queries] = self.images.family.filler_token
        for name, slots in zip(self._slot_names, self.cache.layer_slots(step.slots), strict=True):
            inputs[name][:count] = slots
        inputs["id_slots"][:count] = inputs["slots0"][:count]
        inputs["span_counts"][:, 0] = [len(spans) for spans in step.spans]
        self._input_buffer.copy_(staged, non_blocking=True)
        for launch, spans in zip(self._launches, step.spans, strict=True):
            if len(spans):
                upload_into(launch.spans, spans)
        if self.states:
            assert step.state_runs is not None
            self.states.upload_runs(step.state_runs)

    def compute(self, count: int) -> None:
        """Run the decoder on the first `count` tokens of the inputs, through a CUDA graph if there is one."""
        if self.graphs:
            self.graphs.replay(self.graphs.padded(count))
        else:
            self.run_model(count)

    @torch.inference_mode()
    def run_model(self, count: int, images: ImageInputs | None = None) -> None:
        """Run the decoder eagerly. This is what a CUDA graph captures."""
        tokens, positions, slots = (
            self._inputs[name][:count] for name in ("tokens", "positions", "id_slots")
        )
        self.cache.token_ids.view(-1).index_copy_(0, slots, tokens)
        self.decoder.embed(tokens, positions, out=self.hidden[:count])
        if images:
            images.embed(self.hidden)
        if self.cpu_graphs and not images:
            x, attended = self.cpu_graphs.replay(self._run_layers, count)
        else:
            x, attended = self._run_layers(count, images)
        if self._attended is None:  # most families add in place, and torch skips a copy onto itself
            self.hidden[:count] = self.decoder.finish_last_layer(x, attended)
        else:
            self.hidden[:count], self._attended[:count] = x, attended

    def _run_layers(self, count: int, images: ImageInputs | None = None) -> tuple[Tensor, Tensor]:
        """Run the layers as far as the last one's attention. This is what a CPU graph captures."""
        cache, inputs = self.cache, {name: tensor[:count] for name, tensor in self._inputs.items()}
        batches = [
            AttentionMetadata(
                inputs["positions"], inputs[name], tables, self._launches, self._partial, self._partial_lse
            )
            for name, tables in zip(self._slot_names, self._tables, strict=True)
        ]
        rotations = [replace(batch, positions=inputs["angle_rows"]) for batch in batches]
        attention = [
            AttentionContext(batches[group], rotations[group], kv)
            for group, kv in zip(cache.layer_groups, cache.layers, strict=True)
        ]
        contexts = layer_contexts(self.decoder.spec, attention, self.states.layers if self.states else ())
        decoder, contexts = images.apply(self.decoder, contexts) if images else (self.decoder, contexts)
        return decoder.forward(self.hidden[:count], contexts, inputs["tokens"])

    def _finish_last_layer(self, sources: np.ndarray) -> None:
        if self._attended is not None and len(sources):
            rows = upload({"rows": (int64, np.unique(sources))}, self.device)["rows"]
            self.hidden[rows] = self.decoder.finish_last_layer(self.hidden[rows], self._attended[rows])

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Run every kernel once, on block 0, so that none is compiled in the middle of a job."""
        self.cache.move(Move("copy", np.zeros((1, 2))))
        if self.states:
            self.states.move(Move("copy", np.array([[0, 1]]), of_states=True))
        self.compute(1)
        self._finish_last_layer(np.zeros(1))
        if self.decoder.head:
            self._sampler.warm_up(self.hidden)

    @torch.inference_mode()
    def sample(self, draws: SamplingBatch, masks: Masks | None) -> None:
        self._sampler.launch(self.hidden, draws, masks)

    @torch.inference_mode()
    def wait(self) -> StepResult:
        return self._sampler.wait()

    def close(self) -> None:
        self.graphs = self.cpu_graphs = None
