"""From hidden states to chosen tokens, a bounded number of logits at a time."""

from dataclasses import fields

import numpy as np
import torch
from torch import Tensor

from batchgen.device.cache import Cache
from batchgen.device.edits import confine, forbid, is_penalized, penalize
from batchgen.device.transfer import upload
from batchgen.model.decoder import Decoder
from batchgen.step import RULE, Draws, Masks, Ranking, StepResult
from batchgen_kernels.interface import Filters

BYTES_PER_LOGIT = 16  # the most that a chunk needs: its logits, a float32 copy, and masks or histories
COLDEST = 1e-10  # any temperature below this picks the same tokens, and its reciprocal may overflow

Outcome = dict[str, Tensor]  # the fields of a StepResult, still on the device


class Sampler:
    def __init__(self, decoder: Decoder, cache: Cache, eos: tuple[int, ...], most_logits: int) -> None:
        self._decoder, self._kernels, self._cache, self._eos = decoder, decoder.kernels, cache, eos
        self._most_logits = most_logits
        self._arriving: Outcome = {}  # in host memory, once the device has got that far
        self._arrived: torch.cuda.Event | None = None

    def launch(self, hidden: Tensor, draws: Draws, masks: Masks | None) -> None:
        """Queue all the work. Nothing here waits for the device."""
        vocab, rules = self._decoder.spec.vocab, draws.rules
        candidates, rivals = (
            min(int(rules[name].max(initial=0)), vocab) for name in ("candidates", "rivals")
        )
        # Histories and rankings take more bytes for each entry than logits do.
        history = int(draws.length.max()) if is_penalized(rules) else 0
        widest = max(vocab, 4 * history, 4 * min(int(rules["top_k"].max(initial=0)), vocab))
        size = max(self._most_logits // widest, 1)
        size -= size % 64 if size > 64 else 0
        outcomes = []
        for start in range(0, len(rules), size):
            part = Draws(*(getattr(draws, each.name)[start : start + size] for each in fields(Draws)))
            sources, rows = np.unique(part.source, return_inverse=True)
            logits = self._decoder.logits(hidden.index_select(0, upload(sources, torch.int32, hidden.device)))
            rows_there = upload(rows, torch.int32, hidden.device)
            part_masks = _masks_between(masks, start, start + size)
            outcomes.append(self._choose(logits, rows_there, part, part_masks, candidates, rivals))
        self._arriving = {
            name: torch.cat([each[name] for each in outcomes]).to("cpu", non_blocking=True)
            for name in (outcomes[0] if outcomes else ())
        }
        if hidden.is_cuda:  # by `wait`, the caller may be on another thread, card or stream
            self._arrived = torch.cuda.current_stream(hidden.device).record_event()

    def is_done(self) -> bool:
        return self._arrived is None or self._arrived.query()

    def wait(self) -> StepResult:
        if self._arrived is not None:
            self._arrived.synchronize()
        if not self._arriving:
            return StepResult(np.zeros(0, np.int32), np.zeros(0, np.float32), np.zeros(0, bool))
        host = {name: tensor.numpy() for name, tensor in self._arriving.items()}
        candidates = rivals = None
        if "candidates" in host:
            candidates = Ranking(host["candidates"], host["candidate_logprobs"], host["candidate_scores"])
        if "rivals" in host:
            rivals = Ranking(host["rivals"], host["rival_logprobs"], host["rival_logprobs"])
        return StepResult(host["tokens"], host["logprobs"], host["stuck"], candidates, rivals)

    def warm_up(self, hidden: Tensor) -> None:
        """Use each kernel on plain and on edited logits, so that none compiles in mid-run."""
        rules, zero = np.zeros(1, RULE), np.zeros(1, np.int64)
        rules[["temperature", "top_p", "top_k", "repetition_penalty"]] = 1
        for no_eos in (False, True):
            self.launch(
                hidden, Draws(zero, zero, zero + 1, zero + 1, zero, zero + no_eos, zero - 1, rules), None
            )
            self.wait()

    def _choose(
        self, logits: Tensor, rows: Tensor, draws: Draws, masks: Masks | None, candidates: int, rivals: int
    ) -> Outcome:
        """Draw i uses `logits[rows[i]]`."""
        kernels, rules, device = self._kernels, draws.rules, logits.device
        edited = masks is not None or is_penalized(rules) or bool(draws.no_eos.any())
        outcome: Outcome = {}

        # `total` is the logsumexp of the model's own logits. Whichever kernel reads them first yields it.
        total = None
        if edited or rivals:
            values, ids, total = (each[rows] for each in kernels.top_k(logits, max(rivals, 1)))
            if rivals:
                outcome |= {"rivals": ids, "rival_logprobs": values - total[:, None]}
        scores, score_rows = logits, rows
        if edited:
            assert total is not None
            scores = self._edited(logits[rows].float(), total, draws, masks)
            score_rows = torch.arange(len(rows), dtype=torch.int32, device=device)

        top_k = np.where((rules["top_k"] < logits.shape[1]) & (rules["temperature"] > 0), rules["top_k"], 0)
        floor = torch.full((len(rows),), -torch.inf, dtype=torch.float32, device=device)
        if k := max(int(top_k.max()), candidates):
            values, ids, score_total = (each[score_rows] for each in kernels.top_k(scores, k))
            total = score_total if total is None else total
            if top_k.any():
                kth = upload(top_k, torch.int64, device)
                floor = torch.where(kth > 0, values.gather(1, (kth[:, None] - 1).clamp(min=0))[:, 0], floor)
            if candidates:
                ids = ids[:, :candidates]
                logprobs = logits[rows[:, None], ids].float() - total[:, None]
                best = values[:, :candidates] if edited else logprobs
                outcome |= {"candidates": ids, "candidate_logprobs": logprobs, "candidate_scores": best}

        if rules["candidates"].all():
            tokens = ids[:, 0].int()
        else:
            tokens, score_total = kernels.draw(scores, _filters(score_rows, floor, draws))
            total = score_total if total is None else total
        assert total is not None
        scored = tokens
        if (draws.target >= 0).any():
            target = upload(draws.target, torch.int32, device)
            scored = torch.where(target >= 0, target, tokens)
        # x - x is 0 for a finite x, and NaN for any other.
        logprobs = logits[rows, scored].float() - total + (total - total)
        return outcome | {"tokens": tokens, "logprobs": logprobs, "stuck": ~score_total.isfinite()}

    def _edited(self, scores: Tensor, total: Tensor, draws: Draws, masks: Masks | None) -> Tensor:
        """As in transformers, a beam's penalties act on log-probabilities, and a sample's on logits."""
        is_beam = draws.rules["candidates"] > 0
        if is_beam.any():
            scores -= (total * upload(is_beam, torch.float32, scores.device))[:, None]
        if is_penalized(draws.rules):
            penalize(scores, draws, self._cache)
        if draws.no_eos.any():
            forbid(scores, np.flatnonzero(draws.no_eos), self._eos)
        if masks is not None:
            confine(scores, masks)
        return scores


def _filters(rows: Tensor, floor: Tensor, draws: Draws) -> Filters:
    rules, device = draws.rules, rows.device
    temperature = np.where(rules["temperature"] > 0, np.maximum(rules["temperature"], COLDEST), 0)
    return Filters(
        rows=rows,
        noise=upload(draws.noise, torch.int64, device),
        temperature=upload(temperature, torch.float32, device),
        floor=floor,
        top_p=upload(rules["top_p"], torch.float32, device),
        min_p=upload(rules["min_p"], torch.float32, device),
    )


def _masks_between(masks: Masks | None, start: int, end: int) -> Masks | None:
    if masks is None:
        return None
    first, last = np.searchsorted(masks.draws, [start, end])
    if first == last:
        return None
    return Masks(masks.draws[first:last] - start, masks.rows[first:last], masks.bits)
