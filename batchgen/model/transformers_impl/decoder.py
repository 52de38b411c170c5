"""Gives a transformers model the interface of our decoder, and our kernels for its matrix products."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from batchgen.model.decoder import AttentionContext, Context, Decoder
from batchgen.model.transformers_impl.attention import (
    WITHOUT_MASKS,
    PagedAttention,
    attending,
    set_implementation,
)
from batchgen.model.transformers_impl.modules import experts_activation, linear_weight
from batchgen.model.transformers_impl.spec import TransformersSpec
from batchgen_kernels.interface import Experts, Kernels, Linear


@dataclass(frozen=True)
class TransformersDecoder(Decoder):
    """The body runs from the embedding to the final norm in one call, so the steps around it do nothing."""

    body: Callable[..., Any]

    @property
    def attended_width(self) -> int:
        return 0

    def embed(self, tokens: Tensor, positions: Tensor, out: Tensor | None = None) -> Tensor:
        return self.embedding if out is None else out

    def forward(self, x: Tensor, contexts: Sequence[Context], tokens: Tensor) -> tuple[Tensor, Tensor]:
        layers = cast(Sequence[AttentionContext], contexts)
        tokens, positions = tokens.long()[:, None], layers[0].batch.positions.long()[:, None]
        with attending(PagedAttention(self.kernels, self.spec, layers)):
            output = self.body(input_ids=tokens, position_ids=positions, use_cache=False)
        hidden = output.last_hidden_state[:, 0]
        return hidden, hidden[:, :0]

    def finish_last_layer(self, x: Tensor, attended: Tensor) -> Tensor:
        return x


class Head:
    """Maps hidden states to logits through the model's own code, which may scale or cap them.

    That code calls the body first, so the body is made to return the hidden states that it is given.
    """

    def __init__(self, model: Any, spec: TransformersSpec) -> None:
        def pass_through(*others: Any, inputs_embeds: Tensor, **more: Any) -> Any:
            return spec.body_output(last_hidden_state=inputs_embeds)

        model.get_submodule(spec.body).forward = pass_through
        self._model = model

    def __call__(self, x: Tensor) -> Tensor:
        return self._model(inputs_embeds=x[:, None], use_cache=False).logits[:, 0].to(x.dtype).contiguous()

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return residual.add_(self(x))


def as_decoder(model: Any, spec: TransformersSpec, kernels: Kernels, dtype: torch.dtype) -> Decoder:
    """Return a decoder that takes ownership of the model, whose own forward pass then no longer works."""
    set_implementation(model, WITHOUT_MASKS)
    body = model.get_submodule(spec.body)
    return TransformersDecoder(
        kernels,
        spec,
        dtype,
        embedding=torch.empty(0),
        positions=None,
        project_in=None,
        layers=(),
        final_norm=None,
        project_out=None,
        head=Head(model, spec),
        body=partial(type(body).forward, body),
    )


def move_to_kernels(
    model: Any,
    spec: TransformersSpec,
    kernels: Kernels,
    layer_linear: Callable[[Tensor, Tensor | None], Linear],
    device: torch.device,
) -> None:
    """Move a model to the device, with our linear layers and experts. `layer_linear` is for the body's."""
    # The kernels take ownership of a weight, so they get a copy. But on a GPU, a tied head need not be one.
    tables = {id(each.weight): each for each in model.modules() if isinstance(each, nn.Embedding)}
    for table in tables.values():
        table.to(device)

    def place(weight: Tensor) -> Tensor:
        return weight.detach().to(device, copy=weight.device.type == "cpu").contiguous()

    for name, module in model.named_modules():
        if name in spec.linears:
            make = layer_linear if name.startswith(f"{spec.body}.") else kernels.linear
            weight, bias = cast(Tensor, linear_weight(module)), module.bias
            module.forward = partial(_multiply, make(place(weight), None if bias is None else place(bias)))
            del module.weight, module.bias
        elif activation := experts_activation(module):
            experts = kernels.experts(place(module.gate_up_proj), place(module.down_proj), activation)
            module.forward = partial(_mix, experts)
            del module.gate_up_proj, module.down_proj
    model.to(device)


def _multiply(linear: Linear, x: Tensor) -> Tensor:
    return linear(x.reshape(-1, x.shape[-1]).contiguous()).view(*x.shape[:-1], -1)


def _mix(experts: Experts, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    return experts(x.contiguous(), topk_ids.long().contiguous(), topk_weights.float().contiguous())
