"""Runs a transformers model without its weights, and notes what it asks of attention and of torch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from batchgen.model.transformers_impl.attention import attending
from batchgen.model.transformers_impl.modules import experts_activation, linear_weight
from batchgen.model.transformers_impl.spec import Unsupported

# With these functions the host waits for a tensor's values, which a CUDA graph cannot do.
HOST_READS = {"item", "tolist", "nonzero", "argwhere", "masked_select", "unique", "bincount", "equal", "cpu"}
HOST_READS |= {"__bool__", "__int__", "__float__", "__index__", "tensor", "new_tensor"}


class AttentionCall(NamedTuple):
    """The arguments with which a layer called attention."""

    shapes: tuple[torch.Size, ...]  # of the queries, the keys and the values: [batch, heads, length, dim]
    sees: Callable[..., Tensor] | None  # transformers' mask function, or None if the mask came from elsewhere
    options: dict[str, Any]
    counted: bool  # an input depends on positions that the model has counted, and not read from position_ids


@dataclass
class Trace:
    """What happened in one forward pass."""

    attention: list[AttentionCall] = field(default_factory=list)
    # The module of experts that follows an attention call, by that call's index, and the experts per token.
    experts: dict[int, tuple[Any, int]] = field(default_factory=dict)
    body: str | None = None  # the name of the submodule that holds the layers
    body_output: Any = None
    logits: Any = None
    widest: int = 0  # the most outputs of a linear layer inside the body
    read_parameters: set[int] = field(default_factory=set)  # the ids of those that torch got to see
    reads_on_host: bool = False


def weightless(model_class: Any, config: Any) -> Any:
    """Return a model on the CPU whose parameters are all zero, and whose matrices take no memory."""
    with torch.device("meta"):
        model = model_class._from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    zeros: dict[Tensor, Tensor] = {}  # Tied parameters stay tied.
    for module in model.modules():
        for name, each in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            size = each.shape if each.dim() == 1 else ()  # LongRoPE writes to its frequencies.
            zero = torch.zeros(size, dtype=each.dtype, device="cpu").expand(each.shape)
            zero = nn.Parameter(zero, False) if isinstance(each, nn.Parameter) else zero
            setattr(module, name, zeros.setdefault(each, zero))
    return model.eval()


def trace(model: Any, positions: Tensor) -> Trace:
    """Run a weightless model on tokens at these positions, [batch, length]."""
    tracer, hooks = _Tracer(positions.shape[1]), []
    for name, module in model.named_modules():
        if (weight := linear_weight(module)) is not None:
            module.forward = partial(tracer.linear, len(weight))
        elif experts_activation(module):
            module.forward = partial(tracer.experts, module)
        elif name and isinstance(module, PreTrainedModel):
            hooks.append(module.register_forward_hook(partial(tracer.returned, name)))
    tokens = torch.ones_like(positions)
    with torch.no_grad(), attending(tracer.attend, tracer.make_mask), tracer:
        tracer.trace.logits = model(input_ids=tokens, position_ids=positions, use_cache=False).logits
    for hook in hooks:
        hook.remove()
    return tracer.trace


class _Tracer(TorchFunctionMode):
    """Stands in for attention, masks and matrix products, and watches every other call of torch."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.trace, self._length, self._widest = Trace(), length, 0
        self._masks: list[tuple[Tensor, Callable[..., Tensor]]] = []
        self._counted: dict[int, Tensor] = {}  # by id: all that was computed from arange(length)

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        name, inputs = function.__name__, list(_tensors([arguments, list((options or {}).values())]))
        if name == "conv1d":
            raise Unsupported("its layers have convolutions, whose state the KV cache does not hold")
        if function is functional.linear:
            result = arguments[0].new_zeros(*arguments[0].shape[:-1], len(inputs[1]))
        else:
            result = function(*arguments, **options or {})
        self.trace.read_parameters.update(id(each) for each in inputs if isinstance(each, nn.Parameter))
        by_mask = name in ("__getitem__", "__setitem__") and any(x.dtype == torch.bool for x in inputs[1:])
        if name in HOST_READS or by_mask or (name == "where" and len(arguments) == 1):
            self.trace.reads_on_host = True
        counts = name == "arange" and len(result) == self._length
        if counts or any(id(each) in self._counted for each in inputs):
            changed = arguments[0] if name == "__setitem__" else result
            self._counted.update((id(each), each) for each in _tensors(changed))
        return result

    def linear(self, outputs: int, x: Tensor) -> Tensor:
        self._widest = max(self._widest, outputs)
        return x.new_zeros(*x.shape[:-1], outputs)

    def experts(self, module: nn.Module, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        self.trace.experts[len(self.trace.attention) - 1] = module, topk_ids.shape[-1]
        return torch.zeros_like(x)

    def returned(self, name: str, module: nn.Module, arguments: Any, output: Any) -> None:
        """Note a submodel's output. The outermost one returns last."""
        self.trace.body, self.trace.body_output, self.trace.widest = name, output, self._widest

    def make_mask(self, batch_size: int, mask_function: Any, dtype: torch.dtype, **others: Any) -> Tensor:
        mask = torch.zeros(batch_size, 1, self._length, self._length, dtype=dtype, device="cpu")
        self._masks.append((mask, mask_function))
        return mask

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        *more: Any,
        **options: Any,
    ) -> Tensor:
        if more:
            raise Unsupported("its attention takes more than queries, keys, values and a mask")
        made = (sees for mask, sees in self._masks if mask is attention_mask and mask._version == 0)
        counted = any(id(each) in self._counted for each in (query, key, value))
        shapes = query.shape, key.shape, value.shape
        self.trace.attention.append(AttentionCall(shapes, next(made, None), options, counted))
        batch, heads, length, _ = query.shape
        return torch.zeros(batch, length, heads, value.shape[3], dtype=value.dtype, device="cpu")


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)
