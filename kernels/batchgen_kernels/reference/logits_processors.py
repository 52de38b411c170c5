"""The logits processors, which apply penalties and masks before a token is chosen."""

from dataclasses import replace

import torch
from torch import Tensor

from batchgen_kernels.interface import Logits, LogitsProcessors, ProcessorTables
from batchgen_kernels.reference.topk import logsumexp


def process_logits(logits: Logits, processors: LogitsProcessors, tables: ProcessorTables) -> Logits:
    scores, lse = logits.raw[logits.rows].float(), logsumexp(logits)
    scores -= torch.where(processors.log_softmax != 0, lse, 0)[:, None]
    columns = (
        processors.table,
        processors.length,
        processors.prompt_length,
        processors.no_eos,
        processors.mask,
        processors.forced,
    )
    for draw, (table, length, prompt_length, no_eos, mask, forced) in enumerate(
        zip(*(each.tolist() for each in columns), strict=True)
    ):
        row, blocks = scores[draw], -(-length // tables.token_ids.shape[1])
        history = tables.token_ids[tables.tables[table, :blocks]].flatten()[:length].long()
        seen, penalty = row[history], processors.repetition_penalty[draw]
        row[history] = torch.where(seen < 0, seen * penalty, seen / penalty)
        generated, counts = history[prompt_length:].unique(return_counts=True)
        row[generated] -= processors.presence_penalty[draw] + counts * processors.frequency_penalty[draw]
        if no_eos:
            row.index_fill_(0, tables.eos.long(), -torch.inf)
        if mask >= 0:
            row.masked_fill_(~_allowed(tables.bits[mask], len(row)), -torch.inf)
        if forced >= 0:
            row[:forced], row[forced + 1 :] = -torch.inf, -torch.inf
    return replace(logits, processed=scores, lse=lse)


def _allowed(words: Tensor, vocab: int) -> Tensor:
    bits = (words[:, None] >> torch.arange(32, device=words.device)).flatten() & 1
    return torch.cat([bits, bits.new_zeros(vocab)])[:vocab].bool()
