"""Lays out the scheduled tokens as the flat arrays of a Step."""

from dataclasses import dataclass

import numpy as np

from batchgen.core.step import SamplingBatch, Step
from batchgen.core.token_rules import EMPTY_TABLE
from batchgen.schedule.arrays import ranks
from batchgen.schedule.in_flight import InFlightStep
from batchgen.schedule.overlap import Overlap
from batchgen.schedule.running import Running
from batchgen.schedule.samples import find_duplicates
from batchgen.schedule.sequences import Sequences
from batchgen.schedule.spans import all_spans, find_shared


@dataclass(frozen=True)
class PrefillChunk:
    """Some of the tokens that a sequence has to compute before it can decode."""

    seq: int
    tokens: np.ndarray
    drawing: list[int]  # if it ends a prompt, the sequences that draw their first token from its logits


def build_step(
    running: Running,
    decoding: np.ndarray,
    counts: np.ndarray,
    chunks: list[PrefillChunk],
    overlap: Overlap | None,
) -> tuple[Step, InFlightStep]:
    """Return the step in which sequence `decoding[i]` computes `counts[i]` tokens, and a record of its draws.

    The sequences with one token come first, then the other decoding sequences, and then the chunks. From
    here on, all of these tokens count as computed.
    """
    seqs, cache, config = running.seqs, running.cache, running.config

    # Duplicate samples are computed once, and sequences with a common prefix are put side by side.
    single, duplicates, originals = find_duplicates(seqs, decoding[counts == 1])
    seqs.num_computed[duplicates] += 1
    seqs.forked_from[:] = -1
    sharing = single if cache.prefix_sharing else single[:0]
    stable_length = overlap.stable_length if overlap else seqs.num_computed
    order, shared, covered = find_shared(cache.tables, sharing, stable_length[sharing], config)
    single[: len(order)] = single[order]

    # A decoding sequence's input is its last token, and then any drafts or tokens to score.
    decoding = np.concatenate([single, decoding[counts > 1]])
    counts = np.concatenate([np.ones_like(single), counts[counts > 1]])
    drawing, offsets = decoding.repeat(counts), ranks(counts)
    inputs = seqs.tokens[drawing, seqs.num_generated[drawing] - 1 + offsets]

    prefilling = np.array([chunk.seq for chunk in chunks], np.intp)
    sizes = np.array([len(chunk.tokens) for chunk in chunks], np.intp)
    at, counts = np.concatenate([decoding, prefilling]), np.concatenate([counts, sizes])
    first = seqs.num_computed[at]
    positions = first.repeat(counts) + ranks(counts)
    seqs.num_computed[at] += counts
    cache.note_prefilled(prefilling, first[len(decoding) :], sizes)

    # Every decoding token has a draw. The last token of a prompt has one for each of its samples.
    starting = np.array([seq for chunk in chunks for seq in chunk.drawing], np.intp)
    per_chunk = np.array([len(chunk.drawing) for chunk in chunks], np.intp)
    in_flight = InFlightStep(
        source=np.concatenate([np.arange(len(inputs)), (len(inputs) + sizes.cumsum() - 1).repeat(per_chunk)]),
        seq=np.concatenate([drawing, starting]),
        table=np.concatenate([drawing, prefilling.repeat(per_chunk)]),
        offset=np.concatenate([offsets, np.zeros_like(starting)]),
        input_token=np.concatenate([inputs, np.zeros_like(starting)]),
    )
    if len(duplicates):
        in_flight = in_flight.with_duplicates(duplicates, in_flight.next_draws(config.max_seqs)[originals])

    step = Step(
        *cache.flush(),
        tokens=np.concatenate([inputs, *(chunk.tokens for chunk in chunks)]),
        positions=positions,
        is_long=seqs.is_long[at].repeat(counts),
        slots=cache.tables.slots(at.repeat(counts), positions),
        spans=all_spans(at, first, counts, shared, covered, config),
        draws=_sampling_batch(seqs, in_flight, overlap),
        state_runs=cache.states.runs(at, first, counts) if cache.states else None,
    )
    return step, in_flight


def _sampling_batch(seqs: Sequences, in_flight: InFlightStep, overlap: Overlap | None) -> SamplingBatch:
    at = in_flight.seq
    generated, prompt_length = seqs.num_generated[at] + in_flight.offset, seqs.prompt_length[at]
    if overlap:
        generated += overlap.awaits_token[at]
    target, scoring = np.full(len(at), -1), seqs.scoring[at]
    target[scoring] = seqs.tokens[at[scoring], generated[scoring]]
    rules = seqs.rules.index[at]
    return SamplingBatch(
        source=in_flight.source,
        table=in_flight.table,
        length=prompt_length + generated,
        prompt_length=prompt_length,
        noise=seqs.noise[at] + generated,
        no_eos=generated < seqs.min_tokens[at],
        target=target,
        params=seqs.params.take(at),
        rules=rules if rules.any() else None,
        rule_table=seqs.rules.table if rules.any() else EMPTY_TABLE,
    )
