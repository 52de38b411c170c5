"""The sampler turns a step's hidden states into tokens, and holds only a chunk of the logits at a time.

A step takes one upload and one download. In between, each chunk of draws runs the output head and a few
kernels, which write straight into the buffer that is downloaded.
"""

from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, float32, int32

from batchgen.core.step import SAMPLING_PARAMS, Masks, Ranking, SamplingBatch, StepResult
from batchgen.device.kv_cache import KVCache
from batchgen.device.sampling_tables import needs_processing, processor_columns, sampling_columns
from batchgen.device.transfer import ALIGNMENT, BufferLayout, Field, upload
from batchgen.model.decoder import Decoder
from batchgen_kernels.interface import (
    Logits,
    LogitsProcessors,
    ProcessorTables,
    RuleTables,
    SamplerOutput,
    SamplingParams,
    TopK,
)

BYTES_PER_LOGIT = 16  # the memory that a GPU reserves for sampling, for each of `Platform.max_logits`
CHUNK_BYTES_PER_LOGIT = 12  # a chunk's share of it; the rest is for masks and the allocator's rounding
RANK_BYTES = 64  # for each rank of a large top-k, which torch sorts

Record = TypeVar("Record", SamplingParams, LogitsProcessors, SamplerOutput, TopK)


@dataclass(frozen=True)
class SamplingPlan:
    """A summary of what a step's draws need, which decides the kernels that run."""

    is_processed: np.ndarray  # [draws] bool: a logits processor applies
    # These three are the largest values of any draw.
    top_k: int
    candidates: int
    top_logprobs: int
    only_beams: bool  # beams only rank tokens, so nothing needs to be sampled

    def outputs(self) -> BufferLayout:
        """Return the layout of a `SamplerOutput`, and of a `TopK` each for candidates and top logprobs."""
        count = len(self.is_processed)
        outputs: dict[str, Field] = {}
        if not self.only_beams:
            outputs |= {
                "tokens": (int32, (count,)),
                "logprobs": (float32, (count,)),
                "stuck": (int32, (count,)),
            }
        for prefix, k in ("candidate_", self.candidates), ("top_", self.top_logprobs):
            if k:
                types = {"tokens": int32, "logprobs": float32, "scores": float32}
                outputs |= {prefix + name: (dtype, (count, k)) for name, dtype in types.items()}
        return BufferLayout(outputs)


class Sampler:
    """Chooses the tokens of a step. `launch` queues the work, and `wait` returns its result."""

    def __init__(
        self, decoder: Decoder, cache: KVCache, eos: tuple[int, ...], max_logits: int, invariant: bool = False
    ) -> None:
        """If `invariant`, every draw goes through the logits processors, which round in their own way."""
        self._decoder, self._kernels, self._cache = decoder, decoder.kernels, cache
        self._head = replace(decoder, final_norm=None).logits  # the norm is taken once for all chunks
        self._eos = upload({"eos": (int32, np.array(eos))}, cache.tables.device)["eos"]
        self._max_logits, self._invariant = max_logits, invariant
        # The plan and the result of the last launch. The tensor is in host memory, and valid after `_done`.
        self._pending: tuple[SamplingPlan, Tensor] | None = None
        self._done: torch.cuda.Event | None = None

    def launch(self, hidden: Tensor, draws: SamplingBatch, masks: Masks | None) -> None:
        """Queue all the work. Nothing here waits for the device."""
        self._pending = self._queue(hidden, draws, masks) if len(draws.source) else None
        if hidden.is_cuda:  # `wait` may be called on another thread, device or stream
            self._done = torch.cuda.current_stream(hidden.device).record_event()

    def is_done(self) -> bool:
        return self._done is None or self._done.query()

    def wait(self) -> StepResult:
        """Return the result of the last launch. No later step overwrites its arrays."""
        if self._done is not None:
            self._done.synchronize()
        if self._pending is None:
            return StepResult(np.zeros(0, np.int32), np.zeros(0, np.float32), np.zeros(0, bool))
        plan, buffer = self._pending
        host = plan.outputs().arrays(buffer)
        candidates = top_logprobs = None
        if plan.top_logprobs:
            top_logprobs = Ranking(host["top_tokens"], host["top_logprobs"], host["top_logprobs"])
        if plan.candidates:
            tokens, logprobs = host["candidate_tokens"], host["candidate_logprobs"]
            # A draw with no processors may have been ranked by its logits, which are not normalized.
            scores = np.where(plan.is_processed[:, None], host["candidate_scores"], logprobs)
            candidates = Ranking(tokens, logprobs, scores)
            if plan.only_beams:
                return StepResult(
                    tokens[:, 0], logprobs[:, 0], ~np.isfinite(scores[:, 0]), candidates, top_logprobs
                )
        return StepResult(host["tokens"], host["logprobs"], host["stuck"] != 0, candidates, top_logprobs)

    def warm_up(self, hidden: Tensor) -> None:
        """Run each kernel on raw and on processed logits, so that none compiles in mid-run."""
        params, zero = np.zeros(1, SAMPLING_PARAMS), np.zeros(1, np.int64)
        params[["temperature", "top_p", "top_k", "repetition_penalty"]] = 1
        for no_eos in (False, True):
            draws = SamplingBatch(zero, zero, zero + 1, zero + 1, zero, np.array([no_eos]), zero - 1, params)
            self.launch(hidden, draws, None)
            self.wait()

    def _queue(
        self, hidden: Tensor, draws: SamplingBatch, masks: Masks | None
    ) -> tuple[SamplingPlan, Tensor]:
        decoder, params, count = self._decoder, draws.params, len(draws.source)
        columns = dict(sampling_columns(draws, decoder.spec.vocab))
        plan = SamplingPlan(
            is_processed=needs_processing(draws, masks) | self._invariant,
            top_k=int(columns["top_k"][1].max()),
            candidates=min(int(params["candidates"].max()), decoder.spec.vocab),
            top_logprobs=min(int(params["top_logprobs"].max()), decoder.spec.vocab),
            only_beams=bool(params["candidates"].all()),
        )
        if plan.is_processed.any():
            columns |= processor_columns(draws, masks)

        # Draws with the same source are consecutive, and share a row of their chunk's logits.
        is_new = np.concatenate([[True], draws.source[1:] != draws.source[:-1]])
        size, rows = self._chunk_size(plan, hidden.device), is_new.cumsum() - 1
        columns["sources"] = int32, draws.source[is_new]
        columns["rows"] = int32, rows - rows[::size].repeat(min(size, count))[:count]
        layout = plan.outputs()
        buffer = layout.empty(hidden.device)
        tensors = upload(columns, hidden.device) | layout.tensors(buffer)

        x = hidden.index_select(0, tensors["sources"])
        if decoder.final_norm:
            x = self._kernels.normalize(x, decoder.final_norm)
        for start in range(0, count, size):
            chunk = slice(start, min(start + size, count))
            self._choose(x[rows[start] : rows[chunk.stop - 1] + 1], tensors, chunk, plan)
        return plan, buffer.to("cpu", non_blocking=True)

    def _chunk_size(self, plan: SamplingPlan, device: torch.device) -> int:
        """Return how many draws get their logits at a time."""
        vocab, itemsize = self._decoder.spec.vocab, self._decoder.dtype.itemsize
        ranks = max(plan.top_k, plan.candidates, plan.top_logprobs)
        # Processors work on a float32 copy of the logits, and a large top-k makes a plain copy.
        copy = 4 if plan.is_processed.any() else itemsize if ranks else 0
        size = CHUNK_BYTES_PER_LOGIT * self._max_logits // (vocab * (itemsize + copy) + RANK_BYTES * ranks)
        if device.type == "cpu":  # a launch costs little there, and a larger allocation costs fresh pages
            size, multiple = min(size, self._max_logits // vocab), 1
        else:
            multiple = ALIGNMENT // 4  # so that every chunk of a column is aligned
        multiple = 64 if size > 64 else multiple  # the head's product is fastest at these sizes
        return max(size - size % multiple, multiple)

    def _choose(self, x: Tensor, tensors: dict[str, Tensor], chunk: slice, plan: SamplingPlan) -> None:
        """Queue the kernels of one chunk. Its logits are freed on return, before the next one's are made."""

        def record(kind: type[Record], prefix: str = "") -> Record:
            return kind(*[tensors[prefix + name][chunk] for name in kind.__dataclass_fields__])

        kernels, logits = self._kernels, Logits(self._head(x), tensors["rows"][chunk])
        if plan.top_logprobs:
            kernels.top_k(logits, record(TopK, "top_"))
        if plan.is_processed[chunk].any():
            rules = RuleTables(*[tensors[name] for name in RuleTables.__dataclass_fields__])
            cache = self._cache
            tables = ProcessorTables(cache.tables[0], cache.token_ids, self._eos, tensors["bits"], rules)
            logits = kernels.process_logits(logits, record(LogitsProcessors), tables)
        if plan.candidates:
            kernels.top_k(logits, record(TopK, "candidate_"))
        if not plan.only_beams:
            best = x.new_empty(len(logits.rows), plan.top_k, dtype=float32)
            if plan.top_k:
                kernels.top_k(logits, TopK(torch.empty_like(best, dtype=int32), torch.empty_like(best), best))
            kernels.sample(logits, record(SamplingParams), best, record(SamplerOutput))
