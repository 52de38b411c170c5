"""Cuts a step's attention into spans, so that the keys of a shared prefix are read once for many sequences.

This is cascade attention. batchgen_kernels.interface describes what a span is.
"""

import numpy as np

from batchgen.core.step import SchedulerConfig
from batchgen.schedule.arrays import columns, ranks, starts
from batchgen.schedule.block_tables import BlockTables

LEVELS = 2  # of shared prefixes: for example, the job's instructions, and then the prompt of several samples
NONE = -1
NO_SPANS = np.zeros((0, 8), np.int32)


def find_shared(
    tables: BlockTables, seqs: np.ndarray, positions: np.ndarray, config: SchedulerConfig
) -> tuple[np.ndarray, list[np.ndarray], np.ndarray]:
    """Order sequences that compute one token each, so that those with common keys sit side by side.

    It returns the order, the spans of each level, and how many keys those cover for each sequence in the new
    order. Nothing is remembered between steps, since sequences have common keys exactly where their tables
    name the same block.
    """
    least = -(-config.min_shared // config.block_size)
    order = np.arange(len(seqs))
    full = positions // config.block_size  # blocks that this step does not write to
    covered = np.zeros(len(seqs), np.intp)
    family = np.zeros(len(seqs), np.intp)  # the run that a sequence was in at the level before
    found = []
    for _ in range(LEVELS):
        probe = covered + least - 1
        block = np.where(probe < full, tables.blocks[seqs, np.minimum(probe, full)], 0)
        block[tables.pool.refs[block] < 2] = 0
        if not block.any():
            break
        by_block = np.argsort(family << 32 | block, kind="stable")
        order, seqs, full, covered, family, block = (
            each[by_block] for each in (order, seqs, full, covered, family, block)
        )
        joined = (block[1:] == block[:-1]) & (block[1:] > 0) & (family[1:] == family[:-1])
        pair = np.flatnonzero(joined)
        reach = np.full(len(seqs), np.iinfo(np.intp).max)
        reach[pair] = tables.common_blocks(
            seqs[pair],
            seqs[pair + 1],
            covered[pair] + least,
            np.minimum(full[pair], full[pair + 1]),
        )
        first = np.flatnonzero(np.append(True, ~joined))
        size = np.diff(first, append=len(seqs))
        end = np.where(size > 1, np.minimum.reduceat(reach, first), covered[first])
        runs = size > 1
        table = _oldest_windows(tables, seqs, first, config) if config.window_groups else seqs[first]
        found.append((first[runs], size[runs], table[runs], covered[first[runs]], end[runs]))
        covered, family = end.repeat(size), np.arange(len(first)).repeat(size)

    levels = [_shared_spans(*runs, config) for runs in found]
    levels += [NO_SPANS] * (LEVELS - len(levels))
    return order, levels, covered * config.block_size


def _oldest_windows(
    tables: BlockTables, seqs: np.ndarray, first: np.ndarray, config: SchedulerConfig
) -> np.ndarray:
    """Return the sequence of each run whose window starts first, since it has all the keys they see."""
    return np.minimum.reduceat(tables.start[config.max_seqs + seqs] << 32 | seqs, first) & 0xFFFFFFFF


def _shared_spans(
    first: np.ndarray,
    size: np.ndarray,
    seq: np.ndarray,
    start: np.ndarray,
    end: np.ndarray,
    config: SchedulerConfig,
) -> np.ndarray:
    run, offset, count = _tiles(size, config.wide_span)
    query = first[run] + offset
    start, end = start[run] * config.block_size, end[run] * config.block_size
    return columns(query, count, seq[run], start, end, np.where(start > 0, query, NONE), query, 0)


def _tiles(sizes: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut runs into pieces of at most `most`, and return each piece's run, offset in the run, and size."""
    pieces = -(-sizes // most)
    run, offset = np.arange(len(sizes)).repeat(pieces), ranks(pieces) * most
    return run, offset, np.minimum(sizes[run] - offset, most)


def all_spans(
    seqs: np.ndarray,
    first: np.ndarray,
    counts: np.ndarray,
    shared: list[np.ndarray],
    covered: np.ndarray,
    config: SchedulerConfig,
) -> tuple[np.ndarray, ...]:
    """Return the spans of each launch, for sequences that compute `counts` tokens from position `first` on.

    The first sequences are those of `find_shared`, and go on from what it covered.
    """
    start = np.zeros(len(seqs), np.intp)
    start[: len(covered)] = covered
    run, offset, count = _tiles(counts, config.wide_span)
    query, start = starts(counts)[run] + offset, start[run]
    end = first[run] + offset + count
    own = columns(query, count, seqs[run], start, end, np.where(start > 0, query, NONE), NONE, 0)
    narrow = count <= config.narrow_span
    pieces = _split_kv(own, np.flatnonzero(count == 1), config) if config.pieces else NO_SPANS
    return (
        _longest_first(shared[0]),
        _longest_first(np.concatenate([shared[1], own[~narrow], pieces])),
        _longest_first(own[narrow]),
    )


def _split_kv(spans: np.ndarray, single: np.ndarray, config: SchedulerConfig) -> np.ndarray:
    """Cut up the spans that hold many of the step's keys, and return the pieces. This is split-KV.

    Such a span would still be running after the others had finished. Its pieces run side by side, one launch
    earlier, and the span itself is changed to merge them. They cover its shared keys too, if those are few.
    """
    query, _, table, start, end, *_ = spans[single].T
    is_own = end >= 2 * start
    keys = np.where(is_own, end, end - start)
    parts = is_own * keys // max(config.min_piece, -(-int(keys.sum()) // config.pieces))
    cut = parts > 1
    query, table, end, parts = query[cut], table[cut], end[cut], parts[cut]
    rows = config.max_seqs + starts(parts)  # The partial rows below these are for shared keys.
    spans[single[cut]] = columns(query, 1, table, end, end, rows, NONE, parts - 1)

    part, query, table, end, parts = (
        ranks(parts),
        *(each.repeat(parts) for each in (query, table, end, parts)),
    )
    target = config.max_seqs + np.arange(len(part))
    return columns(query, 1, table, end * part // parts, end * (part + 1) // parts, NONE, target, 0)


def _longest_first(spans: np.ndarray) -> np.ndarray:
    """Return the spans sorted, so that no worker begins a long one when the others are about to finish."""
    coarse = np.minimum((spans[:, 4] - spans[:, 3]) >> 4, 2**15 - 1).astype(np.int16)  # sorts in linear time
    return spans.take(np.argsort(-coarse, kind="stable"), axis=0)
