"""The forward pass, over a flat batch of tokens from many sequences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from batchgen.model.spec import LayerSpec, MoeSpec, Spec
from batchgen_kernels.interface import AttentionMetadata, Experts, Kernels, Linear, Norm, PagedKV


class AttentionContext(NamedTuple):
    """What attention needs besides its input."""

    batch: AttentionMetadata
    rotation: AttentionMetadata  # the same, but its positions are rows of the table of angles
    cache: PagedKV


@dataclass(frozen=True)
class Attention:
    kernels: Kernels
    spec: Spec
    layer: LayerSpec
    qkv: Linear
    qk_norms: tuple[Norm, Norm] | None
    angles: Tensor | None  # [max_length, rotated]

    def __call__(self, x: Tensor, context: AttentionContext) -> Tensor:
        spec, qkv, head_norms = self.spec, self.qkv(x), self.qk_norms
        if head_norms is not None and spec.qk_norm_width == "projection":
            for part, norm in zip(qkv.split(list(spec.qkv_widths), dim=1), head_norms, strict=False):
                part.copy_(self.kernels.normalize(part, norm))
            head_norms = None
        qkv = qkv.view(len(x), -1, spec.head_dim)
        self.kernels.rope_store(qkv, context.cache, context.rotation, self.angles, head_norms)
        queries = qkv[:, : spec.heads]
        return self.kernels.attend(
            queries, context.cache, context.batch, self.layer.scale, self.layer.window, spec.attention_softcap
        )


@dataclass(frozen=True)
class Mlp:
    kernels: Kernels
    spec: Spec
    up: Linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.activate(self.up(x), self.spec.activation, self.spec.gated)


@dataclass(frozen=True)
class MoeMlp:
    mixture: MoeSpec
    router: Linear
    experts: Experts

    def __call__(self, x: Tensor) -> Tensor:
        weights, ids = self.router(x).softmax(1, dtype=torch.float32).topk(self.mixture.top_k)
        if self.mixture.renormalize:
            weights = weights / weights.sum(1, keepdim=True)
        return self.experts(x, ids, weights)


class Identity:
    """The `out` of a mixture, whose experts each have their own."""

    def __call__(self, x: Tensor) -> Tensor:
        return x

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return residual.add_(x)


@dataclass(frozen=True)
class Sublayer:
    """x = norm_sum(x + norm_out(out(body(norm_in(x))))), where a family has only some of the norms."""

    kernels: Kernels
    body: Callable[..., Tensor]  # of the input, and for attention of its context too
    out: Linear
    norm_in: Norm | None
    norm_out: Norm | None
    norm_sum: Norm | None

    def __call__(self, x: Tensor, *context: AttentionContext) -> Tensor:
        return self.end(x, self.begin(x, *context))

    def begin(self, x: Tensor, *context: AttentionContext) -> Tensor:
        return self.body(self.kernels.normalize(x, self.norm_in) if self.norm_in else x, *context)

    def end(self, x: Tensor, intermediate: Tensor) -> Tensor:
        normalize = self.kernels.normalize
        x = (
            x + normalize(self.out(intermediate), self.norm_out)
            if self.norm_out
            else self.out.add_to(x, intermediate)
        )
        return normalize(x, self.norm_sum) if self.norm_sum else x


@dataclass(frozen=True)
class Decoder:
    kernels: Kernels
    spec: Spec
    dtype: torch.dtype
    embedding: Tensor  # [vocab, width], in any type
    positions: Tensor | None  # [max_length, hidden]
    project_in: Linear | None
    layers: tuple[tuple[Sublayer, Sublayer], ...]
    final_norm: Norm | None
    project_out: Linear | None
    head: Linear | None  # of a split model, only the first rank has it

    def embed(self, tokens: Tensor, positions: Tensor, out: Tensor | None = None) -> Tensor:
        """The first layer's input, [tokens] -> [tokens, hidden], written to `out` if that is given."""
        in_place = self.embedding.dtype == self.dtype and not self.project_in
        x = torch.index_select(self.embedding, 0, tokens, out=out if in_place else None).to(self.dtype)
        if self.spec.embedding_scale != 1:
            x *= self.spec.embedding_scale
        if self.project_in:
            x = self.project_in(x)
        if self.positions is not None:
            x += self.positions.index_select(0, positions)
        return x if out is None or in_place else out.copy_(x)

    def forward(self, x: Tensor, contexts: Sequence[AttentionContext]) -> tuple[Tensor, Tensor]:
        """The layers up to the last one's attention: its input and its output. It stores keys and values."""
        for (attention, mlp), context in zip(self.layers[:-1], contexts, strict=False):
            x = mlp(attention(x, context))
        return x, self.layers[-1][0].begin(x, contexts[-1])

    def finish_last_layer(self, x: Tensor, attended: Tensor) -> Tensor:
        """The rest of the last layer. No token looks at another here, so only those with logits need it."""
        attention, mlp = self.layers[-1]
        return mlp(attention.end(x, attended))

    def logits(self, x: Tensor) -> Tensor:
        """[rows, hidden] -> [rows, vocab]"""
        assert self.head is not None
        if self.final_norm:
            x = self.kernels.normalize(x, self.final_norm)
        if self.project_out:
            x = self.project_out(x)
        logits, cap = self.head(x), self.spec.logit_softcap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits
