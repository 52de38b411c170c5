"""The per-layer embeddings of the small Gemma 4 models.

A second, much larger table gives each token a short vector for every layer. After its MLP, a layer has a
third sublayer: a small gated MLP, in which that vector takes the place of the up projection.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from batchgen.model.decoder import Context, Decoder, Mlp, Sublayer
from batchgen.model.weight_loader import WeightLoader
from batchgen_kernels.interface import Linear, Norm


@dataclass(frozen=True)
class PerLayerGate:
    gate: Mlp

    def __call__(self, x: Tensor, embedding: Tensor) -> Tensor:
        return self.gate(x).mul_(embedding)


@dataclass(frozen=True)
class PerLayerEmbeddingDecoder(Decoder):
    table: Tensor  # [vocab, layers * width], in any dtype
    project: Linear  # adds a part that is computed from the token's ordinary embedding
    project_norm: Norm
    third_sublayers: tuple[Sublayer, ...]

    @property
    def attended_width(self) -> int:
        return super().attended_width + self.spec.per_layer_width

    def forward(self, x: Tensor, contexts: Sequence[Context], tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The last layer's embedding is appended to its attention's output, for `finish_last_layer`."""
        embeddings = self._embeddings(x, tokens)
        for depth, (attention, mlp) in enumerate(self.layers[:-1]):
            x = self.third_sublayers[depth](mlp(attention(x, contexts[depth])), embeddings[:, depth])
        return x, torch.cat([self.layers[-1][0].begin(x, contexts[-1]), embeddings[:, -1]], dim=1)

    def finish_last_layer(self, x: Tensor, attended: Tensor) -> Tensor:
        attended, embedding = attended.tensor_split([-self.spec.per_layer_width], dim=1)
        return self.third_sublayers[-1](super().finish_last_layer(x, attended.contiguous()), embedding)

    def _embeddings(self, x: Tensor, tokens: Tensor) -> Tensor:
        """Return each token's embedding for each layer, [tokens, layers, width]."""
        width = self.spec.per_layer_width
        projected = self.kernels.normalize(self.project(x).view(-1, width), self.project_norm)
        stored = self.table.index_select(0, tokens).to(self.dtype).view(-1, width)
        return projected.add_(stored, alpha=width**0.5).mul_(0.5**0.5).view(len(x), -1, width)


def with_per_layer_embeddings(decoder: Decoder, load: WeightLoader) -> PerLayerEmbeddingDecoder:
    spec, hidden, width = decoder.spec, decoder.spec.hidden, decoder.spec.per_layer_width
    table = load.take("embed_tokens_per_layer.weight", spec.vocab, len(spec.layers) * width)
    norm = load.norm("per_layer_projection_norm", width)

    def third_sublayer(layer: WeightLoader, scale: float) -> Sublayer:
        gate = Mlp(
            load.kernels, replace(spec, gated=False), layer.linear(["per_layer_input_gate"], hidden, [width])
        )
        out = layer.linear(["per_layer_projection"], width, [hidden])
        norm_out = layer.norm("post_per_layer_input_norm", hidden)
        return Sublayer(load.kernels, PerLayerGate(gate), out, None, norm_out, None, scale)

    # A layer's scale moves from its MLP to the sublayer that now comes last.
    layers = tuple((attention, replace(mlp, scale=1.0)) for attention, mlp in decoder.layers)
    return PerLayerEmbeddingDecoder(
        **vars(replace(decoder, layers=layers)),
        table=table if load.device.type == "cpu" else load.place(table),  # On a CPU it stays mapped.
        project=load.linear(["per_layer_model_projection"], hidden, [table.shape[1]]),
        # The projection should be divided by the root of `hidden`, which only the norm's epsilon notices.
        project_norm=replace(norm, eps=norm.eps * hidden),
        third_sublayers=tuple(
            third_sublayer(load.in_layer(depth), mlp.scale) for depth, (_, mlp) in enumerate(decoder.layers)
        ),
    )
