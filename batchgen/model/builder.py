"""Builds a decoder from a spec and a checkpoint's tensors."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from batchgen.core.errors import Refused
from batchgen.model.attention import load_attention
from batchgen.model.decoder import Absent, Decoder, Identity, Mlp, Sublayer
from batchgen.model.latent_attention import load_latent_attention
from batchgen.model.moe import load_moe, with_parallel_moe
from batchgen.model.per_layer_embeddings import with_per_layer_embeddings
from batchgen.model.recurrent import load_recurrent
from batchgen.model.recurrent_spec import NoAttention
from batchgen.model.spec import AttentionSpec, LatentAttentionSpec, Spec
from batchgen.model.weight_loader import WeightLoader
from batchgen.model.weights import Weights
from batchgen_kernels.interface import Kernels, Linear, Norm
from batchgen_kernels.packed import Matrix


class ModelBuilder:
    """Assembles the decoder's layers. `linear` makes every linear layer but the head and the packed ones.

    A `residual_scale` costs nothing at run time. The decoder holds the hidden state divided by it, so that
    sublayers add their outputs unscaled, and the norms that read the hidden state cancel the difference.
    """

    def __init__(
        self,
        spec: Spec,
        weights: Weights,
        kernels: Kernels,
        linear: Callable[[Tensor, Tensor | None], Linear],
        device: torch.device,
        dtype: torch.dtype,
        requantize: Callable[[Matrix], Matrix] = lambda weight: weight,
        int8_head: Callable[[Tensor, Tensor], Linear] | None = None,
    ) -> None:
        # transformers rounds this constant to the model's dtype, and the weights were trained that way.
        embedding_scale = torch.tensor(spec.embedding_scale, dtype=dtype).item()
        self.spec = replace(spec, embedding_scale=embedding_scale / spec.residual_scale)
        self.kernels, self._int8_head = kernels, int8_head
        self.load = WeightLoader(spec, weights, kernels, linear, device, dtype, requantize)
        ropes = {each.rope for each in spec.attentions if each.rope}
        self.angles = {rope: rope.angles(spec.max_length).to(device) for rope in ropes}
        self.query_scales = {
            rope: rope.query_scales(spec.max_length).to(device, dtype)
            for rope in ropes
            if 0 < rope.query_scale_length < spec.max_length
        }

    def decoder(self, with_head: bool = True, after_layer: Callable[[], None] | None = None) -> Decoder:
        """Return the decoder, and refuse a checkpoint that has tensors left over."""
        spec, names, load = self.spec, self.spec.names, self.load
        width = spec.embedding_width or spec.hidden
        embedding, head = self._embedding_and_head(width, with_head)
        layers = []
        for depth in range(len(spec.layers)):
            layers.append(self._layer(depth))
            if after_layer:
                after_layer()
        decoder = Decoder(
            self.kernels,
            spec,
            load.dtype,
            embedding,
            self._positions(),
            project_in=load.linear([names.project_in], width, [spec.hidden]) if names.project_in else None,
            layers=tuple(layers),
            final_norm=self._final_norm(),
            project_out=load.linear([names.project_out], spec.hidden, [width]) if names.project_out else None,
            head=head,
        )
        if spec.per_layer_width:
            decoder = with_per_layer_embeddings(decoder, load)
        load.weights.refuse_unused(names.unused)
        return decoder

    def _embedding_and_head(self, width: int, with_head: bool) -> tuple[Tensor, Linear | None]:
        """These come first, since packing the head needs twice its memory for a moment."""
        spec, load, shape = self.spec, self.load, (self.spec.vocab, width)
        embedding_name, head_name = f"{spec.names.embedding}.weight", f"{spec.names.head}.weight"
        embedding = load.take(embedding_name, *shape)
        is_stored = not spec.tied or head_name in load.weights
        head = load.weights.take(head_name, shape) if is_stored else embedding
        if load.device.type != "cpu":
            tied = not is_stored or (spec.tied and isinstance(head, Tensor) and torch.equal(head, embedding))
            embedding = load.place(embedding)
            head = embedding if tied or not with_head else load.place_matrix(head)
        elif head is embedding:
            # On a CPU the embedding stays mapped from its file, and only the rows in use take memory. The
            # head reads all rows, so it must not share that mapping.
            embedding = load.take(embedding_name, *shape)
        if not with_head:
            return embedding, None
        if isinstance(head, Tensor) and self._int8_head:  # It too looks rows up, in a mapping of their own.
            return embedding, self._int8_head(head, load.take(head_name, *shape) if is_stored else embedding)
        if isinstance(head, Tensor):
            return embedding, self.kernels.linear(head, None, load.dtype)
        return embedding, self.kernels.packed_linear(head.to(load.device), None)

    def _positions(self) -> Tensor | None:
        spec = self.spec
        if not spec.names.positions:
            return None
        table = self.load.take(f"{spec.names.positions}.weight", None, spec.hidden)
        if len(table) < spec.position_offset + spec.max_length:
            raise Refused(f"the checkpoint has {len(table)} positions, fewer than its config implies")
        return self.load.place(table[spec.position_offset :])

    def _final_norm(self) -> Norm | None:
        """Return the norm before the head. The head is linear, so this can apply the logits' scale."""
        if not self.spec.names.final_norm:
            return None
        norm = self._hidden_norm(self.load, self.spec.names.final_norm)
        return replace(norm, weight=norm.weight * self.spec.logit_scale)

    def _layer(self, depth: int) -> tuple[Sublayer, Sublayer]:
        spec, names, layer = self.spec, self.spec.names, self.spec.layers[depth]
        load = self.load.in_layer(depth)

        def sublayer(index: int, body: Callable[..., Tensor], out: Linear) -> Sublayer:
            kinds = names.norms_in, names.norms_out, names.norms_sum
            norm_in, norm_out, norm_sum = (kind and self._hidden_norm(load, kind[index]) for kind in kinds)
            return Sublayer(self.kernels, body, out, norm_in, norm_out, norm_sum)

        mixer, absent = layer.attention, Sublayer(self.kernels, Absent(), Absent(), None, None, None)
        if isinstance(mixer, AttentionSpec):
            out = load.linear([names.attention_out], mixer.output_width, [spec.hidden], spec.out_bias)
            first = sublayer(0, self._attention(load, mixer), out)
        else:
            first = absent if isinstance(mixer, NoAttention) else sublayer(0, *load_recurrent(load, mixer))
        if layer.mixture and not layer.mixture.parallel:
            return first, sublayer(1, load_moe(load, layer.mixture, layer.intermediate), Identity())
        if not layer.intermediate:
            return first, absent
        up = load.linear(names.up, spec.hidden, [layer.intermediate] * (1 + spec.gated), spec.mlp_bias)
        down = load.linear([names.down], layer.intermediate, [spec.hidden], spec.mlp_bias)
        mlp = sublayer(1, Mlp(self.kernels, spec, up), down)
        if layer.mixture:
            mlp = with_parallel_moe(mlp, load, layer.mixture)
        if names.layer_scale:
            mlp = replace(mlp, scale=load.take(names.layer_scale, 1).item())
        return first, mlp

    def _attention(self, load: WeightLoader, attention: AttentionSpec) -> Callable[..., Tensor]:
        if attention.rope is None:
            return load_attention(load, attention, None, None)
        angles = self.angles[attention.rope]
        if isinstance(attention, LatentAttentionSpec):
            return load_latent_attention(load, attention, angles)
        return load_attention(load, attention, angles, self.query_scales.get(attention.rope))

    def _hidden_norm(self, load: WeightLoader, name: str) -> Norm:
        """Return a norm of the hidden state, whose epsilon is in the scale that the decoder holds it in."""
        norm = load.norm(name, self.spec.hidden)
        return replace(norm, eps=norm.eps / self.spec.residual_scale**2)
