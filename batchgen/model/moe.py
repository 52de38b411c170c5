"""A mixture of experts in place of an MLP. A router sends each token to a few of many small MLPs."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from batchgen.model.decoder import Identity, Mlp, Sublayer
from batchgen.model.spec import MoeSpec
from batchgen.model.weight_loader import WeightLoader
from batchgen_kernels.interface import Experts, Kernels, Linear, Norm, Routing
from batchgen_kernels.packed import Expert


@dataclass(frozen=True)
class Router:
    kernels: Kernels
    logits: Linear
    dtype: torch.dtype  # of the weights in `logits`
    routing: Routing

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the ids and the weights of each token's experts, both [tokens, top_k]."""
        return self.kernels.route(self.logits(x.to(self.dtype)), self.routing)


@dataclass(frozen=True)
class SharedExpert:
    """An MLP that every token uses, beside the experts that the router chose for it."""

    mlp: Mlp
    down: Linear
    gate: Linear | None

    def add_to(self, routed: Tensor, x: Tensor) -> Tensor:
        intermediate = self.mlp(x)
        if self.gate:
            gate = self.gate(x).expand_as(intermediate).contiguous()
            intermediate = self.mlp.kernels.gate(intermediate, gate, True)
        return self.down.add_to(routed, intermediate)


@dataclass(frozen=True)
class LatentExperts:
    """Experts that work in a narrower space than the hidden state's."""

    narrow: Linear
    experts: Experts
    widen: Linear

    def __call__(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        return self.widen(self.experts(self.narrow(x), topk_ids, topk_weights))


@dataclass(frozen=True)
class MoeMlp:
    router: Router
    experts: Experts
    shared: SharedExpert | None

    def __call__(self, x: Tensor) -> Tensor:
        routed = self.experts(x, *self.router(x))
        return self.shared.add_to(routed, x) if self.shared else routed


@dataclass(frozen=True)
class ParallelMoe:
    """Gemma 4's MLP and experts. They run side by side, and each has its own norms, as has the router."""

    kernels: Kernels
    dense: Sublayer
    sparse: Sublayer
    router_norm: Norm
    router: Router

    def __call__(self, x: Tensor) -> Tensor:
        routing = self.router(self.kernels.normalize(x, self.router_norm))
        return self._branch(self.dense, x) + self._branch(self.sparse, x, *routing)

    def _branch(self, sublayer: Sublayer, x: Tensor, *routing: Tensor) -> Tensor:
        """Return a sublayer's output without its residual connection."""
        assert sublayer.norm_out is not None
        return self.kernels.normalize(sublayer.out(sublayer.begin(x, *routing)), sublayer.norm_out)


def with_parallel_moe(mlp: Sublayer, load: WeightLoader, mixture: MoeSpec) -> Sublayer:
    """Return an MLP's sublayer with experts beside the MLP."""
    hidden = load.spec.hidden
    dense = replace(mlp, norm_out=load.norm("post_feedforward_layernorm_1", hidden))
    norm_in, norm_out = (load.norm(f"{place}_feedforward_layernorm_2", hidden) for place in ("pre", "post"))
    sparse = Sublayer(load.kernels, load_experts(load, mixture), Identity(), norm_in, norm_out, None)
    router = load_router(load, mixture)
    routing = replace(router.routing, scales=load.float32("router.per_expert_scale", mixture.experts))
    router_norm = Norm(load.float32("router.scale", hidden) * hidden**-0.5, load.spec.eps)
    body = ParallelMoe(load.kernels, dense, sparse, router_norm, replace(router, routing=routing))
    return replace(mlp, body=body, out=Identity(), norm_in=None)


def load_moe(load: WeightLoader, mixture: MoeSpec, shared_intermediate: int) -> MoeMlp:
    shared = _load_shared_expert(load, shared_intermediate) if shared_intermediate else None
    return MoeMlp(load_router(load, mixture), load_experts(load, mixture), shared)


def load_router(load: WeightLoader, mixture: MoeSpec) -> Router:
    names, count, sigmoid = load.spec.names, mixture.experts, mixture.scoring == "sigmoid"
    # The families that score with a sigmoid were trained with their router in float32.
    dtype = torch.float32 if sigmoid else load.dtype
    weight = load.float32(f"{names.router}.weight", count, load.spec.hidden).to(dtype)
    bias = load.float32(f"{names.router}.bias", count).to(dtype) if mixture.bias else None
    routing = Routing(
        mixture.top_k,
        mixture.renormalize,
        scales=torch.full((count,), mixture.scale, dtype=torch.float32, device=load.device),
        sigmoid=sigmoid,
        bias=load.float32(names.router_bias, count) if names.router_bias else None,
        groups=mixture.groups,
        top_groups=mixture.top_groups,
    )
    return Router(load.kernels, load.kernels.linear(weight, bias), dtype, routing)


def load_experts(load: WeightLoader, mixture: MoeSpec) -> Experts:
    spec, names = load.spec, load.spec.names
    width, inner = mixture.latent or spec.hidden, mixture.intermediate

    def stored(number: int) -> Expert:
        own = load.inside(f"{names.experts}.{number}")
        up = [own.matrix(part, inner, width) for part in names.expert_up]
        down = own.matrix(names.expert_down, width, inner)
        if not mixture.bias:
            return Expert(up, down)
        up_bias = load.place(*(own.take(f"{part}.bias", inner) for part in names.expert_up))
        return Expert(up, down, up_bias, load.place(own.take(f"{names.expert_down}.bias", width)))

    experts = _place_experts(load, map(stored, range(mixture.experts)))
    if not mixture.latent:
        return experts
    narrow = load.linear(names.latent[:1], spec.hidden, [width])
    return LatentExperts(narrow, experts, load.linear(names.latent[1:], width, [spec.hidden]))


def _place_experts(load: WeightLoader, stored: Iterator[Expert]) -> Experts:
    """Return experts that are packed if any of them is. Those are read one by one, as they may be copies.

    Experts with biases take the same way, even if their matrices are wide.
    """

    def placed(each: Expert) -> Expert:
        return each._replace(
            up=[load.place_matrix(part) for part in each.up], down=load.place_matrix(each.down)
        )

    wide: list[Expert] = []
    ups: list[Tensor] = []
    downs: list[Tensor] = []
    for expert in stored:
        up = [part for part in expert.up if isinstance(part, Tensor)]
        if len(up) < len(expert.up) or not isinstance(expert.down, Tensor) or expert.up_bias is not None:
            experts = map(placed, itertools.chain(wide, [expert], stored))
            return load.kernels.packed_experts(experts, load.spec.activation, load.dtype)
        wide.append(expert)
        ups += up
        downs.append(expert.down)
    up_stack, down_stack = (load.place(*each).unflatten(0, (len(wide), -1)) for each in (ups, downs))
    return load.kernels.experts(up_stack, down_stack, load.spec.activation)


def _load_shared_expert(load: WeightLoader, intermediate: int) -> SharedExpert:
    spec, names = load.spec, load.spec.names
    up = load.linear(names.shared_up, spec.hidden, [intermediate] * (1 + spec.gated))
    down = load.linear([names.shared_down], intermediate, [spec.hidden])
    gate = load.linear([names.shared_gate], spec.hidden, [1]) if names.shared_gate else None
    return SharedExpert(Mlp(load.kernels, spec, up), down, gate)
