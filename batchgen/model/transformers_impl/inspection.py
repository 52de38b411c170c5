"""Derives the spec of a transformers model from a trace, and refuses what paged attention would get wrong.

A short comparison of logits cannot show what happens only in a long sequence, such as a window that closes.
So masks, positions and the arguments of attention are judged here, for all positions.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from batchgen.core.errors import Refused
from batchgen.model.spec import AttentionSpec, LayerSpec, MoeSpec
from batchgen.model.transformers_impl.attention import WITH_MASKS, WITHOUT_MASKS, set_implementation
from batchgen.model.transformers_impl.loading import causal_model, refusing_errors
from batchgen.model.transformers_impl.modules import experts_activation, linear_weight
from batchgen.model.transformers_impl.spec import TransformersSpec, Unsupported
from batchgen.model.transformers_impl.trace import AttentionCall, Trace, trace, weightless

TRACED_LENGTH = 11  # a prime, so that a range of this size is unlikely to count anything but positions
# The spec holds the first two of these arguments of attention. The others have no effect on eager
# attention, which is the reference: it takes its window and its causality from the mask.
KNOWN_ARGUMENTS = {"scaling", "softcap", "dropout", "sliding_window", "is_causal"}
KNOWN_ARGUMENTS |= {"position_ids", "use_cache", "logits_to_keep"}
LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention")  # the last within its first chunk
NO_INTERFACE = "its layers do not call transformers' AttentionInterface"
MECHANISMS = {
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "position_bias": "a position bias",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
}


def trace_spec(config: Any, max_length: int | None = None) -> TransformersSpec:
    """Return the spec of transformers' model for a config, for sequences of at most `max_length` tokens."""
    model_class, config = causal_model(config)
    text = config.get_text_config()
    _refuse_kind(model_class, config, text)
    length, notice = _max_length(text, max_length)
    with refusing_errors("transformers cannot run it on token ids alone"):
        model = weightless(model_class, copy.deepcopy(config))
        set_implementation(model, WITH_MASKS)
        prompts = trace(model, torch.arange(TRACED_LENGTH, device="cpu").repeat(2, 1))
        if not prompts.attention or not prompts.body:
            raise Unsupported(NO_INTERFACE)
        window_of = cache(lambda sees: _window(sees, length))
        attention = [_attention(call, window_of, text) for call in prompts.attention]
        # This pass has the form of a step, and reaches the last position.
        set_implementation(model, WITHOUT_MASKS)
        step = trace(model, torch.tensor([[0], [1], [length - 1]], device="cpu"))
        if [_heads(call) for call in step.attention] != [_heads(call) for call in prompts.attention]:
            raise Unsupported("its attention takes another form for a single token than for a prompt")
        return _spec(model, attention, step, length, notice)


def _spec(
    model: Any, attention: list[AttentionSpec], step: Trace, length: int, notice: str | None
) -> TransformersSpec:
    hidden = step.body_output.last_hidden_state
    if hidden.dim() != 3 or step.logits.shape[:-1] != hidden.shape[:-1]:
        raise Unsupported("it does not predict one token from one hidden state")
    softcaps = {call.options.get("softcap") or 0.0 for call in step.attention}
    if len(softcaps) > 1:
        raise Unsupported("the soft cap of its attention differs from layer to layer")
    linears = {
        name: weight
        for name, module in model.named_modules()
        if (weight := linear_weight(module)) is not None
        and not any(id(each) in step.read_parameters for each in module.parameters())
    }
    mixtures = {
        depth: MoeSpec(len(module.down_proj), top_k, module.down_proj.shape[2], renormalize=False)
        for depth, (module, top_k) in step.experts.items()
    }
    activations = [experts_activation(module) for module, _ in step.experts.values()]
    total = sum(each.numel() for each in model.parameters())
    in_layers = sum(each.numel() for name, each in linears.items() if name.startswith(f"{step.body}."))
    assert step.body is not None
    return TransformersSpec(
        vocab=step.logits.shape[2],
        hidden=hidden.shape[2],
        max_length=length,
        layers=tuple(LayerSpec(each, step.widest, mixtures.get(at)) for at, each in enumerate(attention)),
        tied=True,  # No table stays mapped from its file.
        eps=1e-6,  # It is only for the self-check, since the norms are transformers'.
        activation=next(filter(None, activations), "silu"),
        attention_softcap=softcaps.pop(),
        overflows_float16=True,  # There is no telling, so float16 is never chosen in place of bfloat16.
        body=step.body,
        body_output=type(step.body_output),
        linears=tuple(linears),
        capturable=not step.reads_on_host,
        notice=notice,
        all_parameters=total,
        unquantized_parameters=total - in_layers,
    )


def _refuse_kind(model_class: Any, config: Any, text: Any) -> None:
    """Refuse what shows before a model is built. Building RWKV would fetch a kernel from the hub."""
    if config.is_encoder_decoder:
        raise Unsupported("it is an encoder-decoder model, whose decoder needs cross-attention")
    for kind in getattr(text, "layer_types", None) or ():
        if kind not in LAYER_TYPES:
            raise Unsupported(f"it has {kind} layers, and paged attention is only full or sliding")
    text_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(text), model_class)
    if not hasattr(inspect.getmodule(text_class), "ALL_ATTENTION_FUNCTIONS"):
        raise Unsupported(NO_INTERFACE)


def _max_length(text: Any, wanted: int | None) -> tuple[int, str | None]:
    """Return the length of the longest sequence, and a notice if that is less than the user would expect."""
    positions = getattr(text, "max_position_embeddings", None) or wanted
    if not positions or positions < 2:
        raise Refused("its config states no max_position_embeddings, so it needs --max-length")
    if wanted and wanted > positions:
        raise Refused(f"--max-length {wanted} is above its {positions} positions")
    limit, cause = min(_length_limits(text), default=(positions, ""))
    if limit >= (wanted or positions):
        return wanted or positions, None
    reason = f"{cause} sets in after {limit} tokens, and is not supported with --model-impl transformers"
    if wanted:
        raise Refused(f"{reason}, so --max-length can be at most {limit}")
    return limit, f"{reason}, so that is the maximum length"


def _length_limits(text: Any) -> Iterator[tuple[int, str]]:
    """Yield each mechanism that changes nothing up to some length, with that length."""
    rope = getattr(text, "rope_parameters", None) or {}
    for each in [rope, *(each for each in rope.values() if isinstance(each, dict))]:
        # transformers would choose the factors for a whole step, by its longest sequence.
        if each.get("rope_type") == "longrope" or "long_mscale" in each:
            yield each["original_max_position_embeddings"], "its LongRoPE"
    if "chunked_attention" in (getattr(text, "layer_types", None) or ()):
        yield text.attention_chunk_size, "its chunked attention"
    if _tunes_temperature(text):
        yield text.floor_scale - 1, "its attention temperature"


def _tunes_temperature(text: Any) -> bool:
    """Llama 4 counts positions for a factor on its queries, which is 1 until `floor_scale`."""
    return bool(getattr(text, "attn_temperature_tuning", False))


def _heads(call: AttentionCall) -> list[tuple[int, int]]:
    return [(shape[1], shape[3]) for shape in call.shapes]


def _attention(call: AttentionCall, window_of: Callable[[Any], int], text: Any) -> AttentionSpec:
    for name, value in call.options.items():
        if name not in KNOWN_ARGUMENTS and value is not None and value is not False:
            raise Unsupported(f"it needs {MECHANISMS.get(name, f'the attention argument {name}')}")
    if call.sees is None:
        raise Unsupported("it gives attention a mask or a bias of its own")
    if any(shape[0] != 2 or shape[2] != TRACED_LENGTH for shape in call.shapes):
        raise Unsupported("its attention runs over something other than the tokens")
    if call.counted and not _tunes_temperature(text):
        raise Unsupported("it counts positions itself, where it should read position_ids")
    (heads, dim), (kv_heads, _), (value_heads, value_dim) = _heads(call)
    if kv_heads != value_heads or heads % kv_heads:
        raise Unsupported(f"its {heads} heads cannot share {kv_heads} keys and {value_heads} values evenly")
    scale = call.options.get("scaling")
    scale = dim**-0.5 if scale is None else float(scale)
    return AttentionSpec(heads, kv_heads, max(dim, value_dim), scale, None, window_of(call.sees))


def _window(sees: Callable[..., Tensor], length: int) -> int:
    """Return the window of a mask function, or 0 if it has none. It must be causal."""
    keys, zero = torch.arange(length, device="cpu"), torch.zeros((), dtype=torch.long, device="cpu")
    queries = keys[[1, length // 3, length // 2, -2, -1], None]
    try:
        seen, behind = sees(zero, zero, queries, keys).expand(len(queries), length), queries - keys
    except IndexError:  # It looks positions up in a tensor as long as the traced prompt.
        raise Unsupported("its attention mask depends on the tokens") from None
    if seen[behind < 0].any():
        raise Unsupported("its attention is bidirectional, so it cannot generate a token at a time")
    window = int(seen[-1].sum())
    if not torch.equal(seen, (behind >= 0) & (behind < window)):
        raise Unsupported("its attention mask is neither causal nor a sliding window")
    return window if window < length else 0
