"""Compares a chunked, batched run over a paged KV cache with the model's own plain forward pass.

Both run in float32 with the reference kernels, whatever the job's dtype, so that rounding cannot hide a
fault. The weights are widened one layer at a time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from batchgen.model.decoder import AttentionContext, Decoder
from batchgen.model.transformers_impl.decoder import as_decoder
from batchgen.model.transformers_impl.loading import refusing_errors
from batchgen.model.transformers_impl.spec import TransformersSpec, Unsupported
from batchgen_kernels import reference
from batchgen_kernels.interface import AttentionMetadata, Launch, PagedKV

LENGTH = 16  # of each of two sequences
TOLERANCE = 2e-3  # for a token's logits, relative to their spread


def check_paged(model: Any, spec: TransformersSpec, device: torch.device) -> None:
    """Raise Unsupported unless the model, which is on the CPU, gives its own logits over paged attention."""
    length, generator = min(LENGTH, spec.max_length), torch.Generator().manual_seed(0)
    # Special tokens are at either end of a vocabulary.
    tokens = torch.randint(
        spec.vocab // 8, spec.vocab // 2 + 1, (2, length), generator=generator, device="cpu"
    )
    tokens = tokens.to(device)
    with refusing_errors("its forward pass fails"), _in_float32(model, device), torch.no_grad():
        expected = model(input_ids=tokens, use_cache=False).logits
        decoder = as_decoder(model, spec, reference, torch.float32)
        actual = decoder.logits(_paged_hidden_states(decoder, tokens).flatten(0, 1)).view_as(expected)
    actual, expected = actual.cpu(), expected.cpu()
    if not expected.isfinite().all():
        raise Unsupported("its own forward pass gives logits that are not finite")
    errors = (actual - expected).std(2) / expected.std(2).clamp(min=1e-30)
    # A fault shows in most tokens. A near-tie between two experts may fall either way, and shows in a few.
    error = float(errors.nan_to_num(torch.inf).flatten().quantile(0.75, interpolation="lower"))
    if error > TOLERANCE:
        raise Unsupported(
            f"over the paged KV cache its logits differ from its own by {error:.2%}, so it mixes tokens "
            "outside attention or numbers its positions in its own way"
        )


def _paged_hidden_states(decoder: Decoder, tokens: Tensor) -> Tensor:
    """Run two sequences, each in two chunks of unlike sizes, and return [2, length, hidden]."""
    spec, length, device = decoder.spec, tokens.shape[1], tokens.device

    def integers(values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    def zeros(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=device)

    # Each sequence has one block.
    caches = [PagedKV(*zeros(2, 2, each.kv_heads, length, each.head_dim)) for each in spec.attention_layers]
    hidden, cuts = zeros(2 * length, spec.hidden), (length - 1, length // 2)
    for chunks in [range(cut) for cut in cuts], [range(cut, length) for cut in cuts]:
        positions = integers([*chunks[0], *chunks[1]])
        slots = integers([seq * length + at for seq, chunk in enumerate(chunks) for at in chunk])
        spans = [
            [seq * len(chunks[0]), len(each), seq, 0, each.stop, -1, -1, 0] for seq, each in enumerate(chunks)
        ]
        launch = Launch(integers(spans), integers([2]), wide=True)
        partial = zeros(1, max(each.heads for each in spec.attentions), 1)  # No span uses it.
        batch = AttentionMetadata(positions, slots, integers([[0], [1]]), (launch,), partial, partial[..., 0])
        contexts = [AttentionContext(batch, batch, cache) for cache in caches]
        hidden[slots] = decoder.forward(hidden, contexts, tokens.flatten()[slots])[0]
    return hidden.view(2, length, -1)


@contextmanager
def _in_float32(model: Any, device: torch.device) -> Iterator[None]:
    """Give each layer float32 weights on the device while it runs, and the rest of the model throughout."""
    stored = {each: each.data for each in (*model.parameters(), *model.buffers())}

    def tensors(module: nn.Module) -> list[Tensor]:
        return [each for each in (*module.parameters(), *module.buffers()) if each in stored]

    def widen(some: Any) -> None:
        for each in some:
            each.data = stored[each].to(device, torch.float32 if each.is_floating_point() else each.dtype)

    def restore(some: Any) -> None:
        for each in some:
            each.data = stored[each]

    layers = list(_layers(model))
    hooks = [layer.register_forward_pre_hook(lambda module, _: widen(tensors(module))) for layer in layers]
    hooks += [layer.register_forward_hook(lambda module, *_: restore(tensors(module))) for layer in layers]
    try:
        widen(stored.keys() - {each for layer in layers for each in tensors(layer)})
        yield
    finally:
        restore(stored)
        for hook in hooks:
            hook.remove()


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the members of the outermost lists of modules."""
    for child in module.children():
        yield from child.children() if isinstance(child, nn.ModuleList) else _layers(child)
