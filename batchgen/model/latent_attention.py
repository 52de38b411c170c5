"""DeepSeek's multi-head latent attention (MLA), with its KV cache kept compressed.

Each token has one latent vector, from which every head's key and value are linear maps, and one small rotary
key that all heads share. Only those two are cached. A head's key map is absorbed into its query, since
q . (W c) = (W^T q) . c, and its value map is applied after attention. So the kernel sees a single KV head,
whose key is the latent followed by the rotary key, and whose value is the latent.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from batchgen.model.decoder import AttentionContext
from batchgen.model.spec import LatentAttentionSpec
from batchgen.model.weight_loader import WeightLoader
from batchgen_kernels.interface import Kernels, Linear, Norm

LATENT_EPS = 1e-6  # transformers uses this for the norms of the latents, whatever the config says.


@dataclass(frozen=True)
class LatentAttention:
    kernels: Kernels
    layer: LatentAttentionSpec
    query_latent: tuple[Linear, Norm] | None  # Large models compress their queries too.
    plain_queries: Linear  # the part of each head's query that is not rotated
    rotary_queries: Linear
    kv_latent: Linear
    kv_norm: Norm
    key_maps: Tensor  # [heads, plain_dim, rank]
    value_maps: Tensor  # [heads, rank, value_dim]
    angles: Tensor

    def __call__(self, x: Tensor, context: AttentionContext) -> Tensor:
        kernels, layer, tokens = self.kernels, self.layer, len(x)
        kernels.rope_store_latent(
            self.kv_latent(x), context.cache, context.rotation, self.angles, self.kv_norm
        )
        if self.query_latent:
            compress, norm = self.query_latent
            x = kernels.normalize(compress(x), norm)
        rotary = self.rotary_queries(x).view(tokens, layer.heads, -1)
        kernels.rope_store(rotary, None, context.rotation, self.angles, None)

        queries = x.new_empty(tokens, layer.heads, layer.head_dim)
        queries[..., layer.rank :] = rotary
        _map_heads(self.plain_queries(x), self.key_maps, out=queries[..., : layer.rank])
        latents = kernels.attend(queries, context.cache, context.batch, layer.scale, 0, 0.0)
        values = x.new_empty(tokens, layer.heads, layer.value_dim)
        _map_heads(latents, self.value_maps, out=values)
        return values.flatten(1)


def _map_heads(x: Tensor, maps: Tensor, out: Tensor) -> None:
    """Multiply each head of `x`, [tokens, heads * inputs], by its own matrix in `maps`."""
    torch.bmm(x.view(len(x), len(maps), -1).transpose(0, 1), maps, out=out.transpose(0, 1))


def load_latent_attention(load: WeightLoader, layer: LatentAttentionSpec, angles: Tensor) -> LatentAttention:
    load, hidden, bias = load.inside("self_attn"), load.spec.hidden, load.spec.qkv_bias
    assert layer.rope is not None
    order = layer.rope.head_order(layer.rotary_dim)
    order = torch.arange(layer.rotary_dim) if order is None else order

    def norm(name: str, width: int) -> Norm:
        return replace(load.norm(name, width), eps=LATENT_EPS)

    query_latent, name, width = None, "q_proj", hidden
    if layer.query_rank:
        name, width = "q_b_proj", layer.query_rank
        query_latent = load.linear(["q_a_proj"], hidden, [width], bias), norm("q_a_layernorm", width)
    queries = load.matrix(name, layer.qkv_widths[0], width)
    by_head = torch.arange(len(queries)).view(layer.heads, -1)
    plain, rotary = by_head[:, : layer.plain_dim], by_head[:, layer.plain_dim + order]

    rows = torch.cat([torch.arange(layer.rank), layer.rank + order])
    maps = load.take("kv_b_proj.weight", layer.expanded_width, layer.rank).unflatten(0, (layer.heads, -1))
    return LatentAttention(
        load.kernels,
        layer,
        query_latent,
        plain_queries=load.linear_of([queries], rows=plain.flatten()),
        rotary_queries=load.linear_of([queries], rows=rotary.flatten()),
        kv_latent=load.linear(["kv_a_proj_with_mqa"], hidden, [layer.head_dim], bias, rows),
        kv_norm=norm("kv_a_layernorm", layer.rank),
        key_maps=load.place(maps[:, : layer.plain_dim]),
        value_maps=load.place(maps[:, layer.plain_dim :].mT),
        angles=angles,
    )
