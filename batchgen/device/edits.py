"""Changes to the logits before a token is chosen: the three penalties, and tokens that are ruled out."""

import numpy as np
import torch
from torch import Tensor

from batchgen.device.cache import Cache
from batchgen.device.transfer import upload
from batchgen.step import Draws, Masks


def is_penalized(rules: np.ndarray) -> bool:
    repeats = rules["repetition_penalty"] != 1
    return bool((repeats | (rules["presence_penalty"] != 0) | (rules["frequency_penalty"] != 0)).any())


def penalize(scores: Tensor, draws: Draws, cache: Cache) -> None:
    """In place, on [draws, vocab] float32. The work grows with the history, not with the vocabulary."""

    def column(values: np.ndarray, dtype: torch.dtype = torch.float32) -> Tensor:
        return upload(values[:, None], dtype, scores.device)

    history = cache.history(upload(draws.table, torch.int64, scores.device), int(draws.length.max())).long()
    place, length = torch.arange(history.shape[1], device=scores.device), column(draws.length, torch.int64)
    # Places that do not count name the last token once more. Writing one value twice does no harm.
    last = history.gather(1, length - 1)
    seen = torch.where(place < length, history, last)

    rules = draws.rules
    if (rules["repetition_penalty"] != 1).any():
        penalty, before = column(rules["repetition_penalty"]), scores.gather(1, seen)
        scores.scatter_(1, seen, torch.where(before < 0, before * penalty, before / penalty))
    if rules["presence_penalty"].any() or rules["frequency_penalty"].any():
        is_generated = (place >= column(draws.prompt_length, torch.int64)) & (place < length)
        generated = torch.where(is_generated, seen, last)
        presence = column(rules["presence_penalty"] * (draws.length > draws.prompt_length))
        scores.scatter_(1, generated, scores.gather(1, generated) - presence)
        scores.scatter_add_(1, seen, is_generated * -column(rules["frequency_penalty"]))


def forbid(scores: Tensor, draws: np.ndarray, tokens: tuple[int, ...]) -> None:
    rows = upload(draws, torch.int64, scores.device)
    for token in tokens:
        scores[:, token].index_fill_(0, rows, -torch.inf)


def confine(scores: Tensor, masks: Masks) -> None:
    vocab, device = scores.shape[1], scores.device
    packed = np.zeros((len(scores), -(-vocab // 32)), np.int32)
    packed[:] = -1
    packed[masks.draws] = 0
    words = min(packed.shape[1], masks.bits.shape[1])
    is_forced = masks.rows < 0
    packed[masks.draws[~is_forced], :words] = masks.bits[masks.rows[~is_forced], :words]
    forced = ~masks.rows[is_forced]
    packed.view(np.uint32)[masks.draws[is_forced], forced >> 5] = 1 << (forced & 31)
    bit = upload(1 << np.arange(8), torch.uint8, device)
    allowed = upload(packed.view(np.uint8), torch.uint8, device)[:, :, None] & bit
    scores.masked_fill_(allowed.flatten(1)[:, :vocab] == 0, -torch.inf)
