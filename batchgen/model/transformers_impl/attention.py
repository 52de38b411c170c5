"""Plugs paged attention into transformers' `AttentionInterface`.

The model gets a step as a batch of sequences of one token each, [tokens, 1]. Its own code therefore cannot
carry anything from one row to another, and a token learns of earlier ones only in attention.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from batchgen.model.decoder import AttentionContext
from batchgen.model.spec import Spec
from batchgen_kernels.interface import AttentionMetadata, Kernels

# These are our names for `attn_implementation`. transformers makes masks only for the second.
WITHOUT_MASKS, WITH_MASKS = "batchgen", "batchgen_with_masks"

# transformers takes plain functions, and not every model passes keyword arguments down to them.
_ATTEND: ContextVar[Callable[..., Tensor]] = ContextVar("attend")
_MAKE_MASK: ContextVar[Callable[..., Tensor] | None] = ContextVar("make_mask")


def _attend(module: nn.Module, *arguments: Any, **options: Any) -> tuple[Tensor, None]:
    return _ATTEND.get()(*arguments, **options), None


def _make_mask(**options: Any) -> Tensor | None:
    make = _MAKE_MASK.get()
    return make(**options) if make else None


def set_implementation(model: nn.Module, name: str) -> None:
    """Make all of a model's layers call the attention function of this name."""
    for each in WITHOUT_MASKS, WITH_MASKS:
        AttentionInterface.register(each, _attend)
    AttentionMaskInterface.register(WITH_MASKS, _make_mask)
    configs = (getattr(module, "config", None) for module in model.modules())
    for config in {id(each): each for each in configs if isinstance(each, PreTrainedConfig)}.values():
        config._attn_implementation = name


@contextmanager
def attending(
    attend: Callable[..., Tensor], make_mask: Callable[..., Tensor] | None = None
) -> Iterator[None]:
    """Send this thread's calls of our attention implementations to these functions."""
    before = _ATTEND.set(attend), _MAKE_MASK.set(make_mask)
    try:
        yield
    finally:
        _ATTEND.reset(before[0])
        _MAKE_MASK.reset(before[1])


class PagedAttention:
    """The attention of one step. Each call takes the next layer's cache, even if one module makes several."""

    def __init__(self, kernels: Kernels, spec: Spec, contexts: Sequence[AttentionContext]) -> None:
        self._kernels, self._softcap = kernels, spec.attention_softcap
        self._layers = zip(spec.attention_layers, contexts, strict=True)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *traced: Any, **also_traced: Any) -> Tensor:
        """Map [tokens, heads, 1, dim] to [tokens, 1, heads, dim]. The spec holds the other arguments."""
        layer, context = next(self._layers)
        # Keys and values differ in size under latent attention. Padding with zeros changes no product.
        parts = [_padded(each[:, :, 0], layer.head_dim) for each in (query, key, value)]
        qkv = torch.cat(parts, dim=1).to(value.dtype).contiguous()
        self._kernels.rope_store(qkv, context.cache, context.batch, None, None)
        batch = _for_heads(context.batch, layer.heads)
        attended = self._kernels.attend(
            qkv[:, : layer.heads], context.cache, batch, layer.scale, layer.window, self._softcap
        )
        return attended.view(len(qkv), 1, layer.heads, -1)[..., : value.shape[3]].contiguous()


def _padded(x: Tensor, size: int) -> Tensor:
    return x if x.shape[-1] == size else functional.pad(x, (0, size - x.shape[-1]))


def _for_heads(batch: AttentionMetadata, heads: int) -> AttentionMetadata:
    """Return the batch with its partial results laid out for a layer, which may have fewer heads."""
    rows, most, dim = batch.partial.shape
    if heads == most:
        return batch
    partial = batch.partial.view(-1, dim)[: rows * heads].view(rows, heads, dim)
    return replace(
        batch, partial=partial, partial_lse=batch.partial_lse.view(-1)[: rows * heads].view(rows, -1)
    )
