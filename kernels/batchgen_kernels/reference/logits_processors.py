"""The logits processors, which apply biases, penalties and masks before a token is chosen."""

from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from batchgen_kernels.interface import Logits, LogitsProcessors, ProcessorTables, RuleTables
from batchgen_kernels.reference.topk import logsumexp


def process_logits(logits: Logits, processors: LogitsProcessors, tables: ProcessorTables) -> Logits:
    scores, lse = logits.raw[logits.rows].float(), logsumexp(logits)
    scores -= torch.where(processors.log_softmax != 0, lse, 0)[:, None]
    columns = (
        processors.rules,
        processors.table,
        processors.length,
        processors.prompt_length,
        processors.no_eos,
        processors.mask,
        processors.forced,
    )
    for draw, (rules, table, length, prompt_length, no_eos, mask, forced) in enumerate(
        zip(*(each.tolist() for each in columns), strict=True)
    ):
        row, blocks = scores[draw], -(-length // tables.token_ids.shape[1])
        history = tables.token_ids[tables.tables[table, :blocks]].flatten()[:length].long()
        bias_tokens, biases, stop_tokens, bad_words = _rule_set(tables.rules, rules)
        row[bias_tokens] += biases
        seen, penalty = row[history], processors.repetition_penalty[draw]
        row[history] = torch.where(seen < 0, seen * penalty, seen / penalty)
        generated, counts = history[prompt_length:].unique(return_counts=True)
        row[generated] -= processors.presence_penalty[draw] + counts * processors.frequency_penalty[draw]
        for *before, last in bad_words:
            if not before or history[-len(before) :].tolist() == before:
                row[last] = -torch.inf
        if no_eos:
            row.index_fill_(0, torch.cat([tables.eos, stop_tokens]).long(), -torch.inf)
        if mask >= 0:
            row.masked_fill_(~_allowed(tables.bits[mask], len(row)), -torch.inf)
        if forced >= 0:
            row[:forced], row[forced + 1 :] = -torch.inf, -torch.inf
    return replace(logits, processed=scores, lse=lse)


def _rule_set(rules: RuleTables, index: int) -> tuple[Tensor, Tensor, Tensor, list[list[int]]]:
    """Return one set's biased tokens, their biases, its stop tokens and its bad words."""
    biased, stops, words = (slice(*bounds) for bounds in rules.starts[index : index + 2].T.tolist())
    edges = rules.word_starts[words.start : words.stop + 1].tolist()
    bad_words = [rules.word_tokens[start:end].tolist() for start, end in pairwise(edges)]
    return rules.bias_tokens[biased], rules.biases[biased], rules.stop_tokens[stops], bad_words


def _allowed(words: Tensor, vocab: int) -> Tensor:
    bits = (words[:, None] >> torch.arange(32, device=words.device)).flatten() & 1
    return torch.cat([bits, bits.new_zeros(vocab)])[:vocab].bool()
