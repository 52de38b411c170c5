import pytest
import torch

from batchgen_kernels import cpu, reference
from batchgen_kernels.cpu.graphs import CpuGraphs
from batchgen_kernels.cpu.moe import GroupedExperts


@pytest.mark.parametrize(
    ("tokens", "count", "k", "hidden", "inner"), [(1, 8, 2, 64, 64), (150, 5, 3, 136, 72)]
)
def test_each_token_gets_the_weighted_sum_of_its_experts(backend, tokens, count, k, hidden, inner):
    x = backend.randn(tokens, hidden)
    up, down = (
        backend.randn(count, 2 * inner, hidden, scale=hidden**-0.5),
        backend.randn(count, hidden, inner, scale=inner**-0.5),
    )
    # The first expert is always chosen, so it has more than one tile, and the second never is.
    shares, chosen = (torch.rand(tokens, count) + torch.tensor([1, -9] + [0] * (count - 2))).topk(k)

    gates, values = torch.einsum("th,eih->tei", x.float(), up.float()).chunk(2, dim=2)
    every = torch.einsum("tei,ehi->teh", torch.nn.functional.silu(gates) * values, down.float())
    wanted = (every[torch.arange(tokens)[:, None], chosen] * shares[..., None]).sum(1)

    experts = backend.kernels.experts(up.to(backend.device), down.to(backend.device), "silu")
    found = experts(*(each.to(backend.device) for each in (x, chosen, shares))).cpu()
    assert found.dtype == x.dtype
    assert (found - wanted).abs().max() < 4 * torch.finfo(x.dtype).eps * wanted.abs().max() + 1e-5


@pytest.mark.parametrize("activation", ["silu", "relu"])
def test_a_cpu_graph_of_experts_follows_the_routing_on_any_number_of_threads(activation):
    up, down = torch.randn(9, 2 * 40, 800) / 28, torch.randn(9, 800, 40) / 6
    x, ids, shares = torch.empty(50, 800), torch.empty(50, 2, dtype=torch.int64), torch.rand(50, 2)
    experts, wanted = (each.experts(up, down, activation) for each in (cpu, reference))
    graphs, before = CpuGraphs(), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for in_use in (9, 2, 5):
            x.normal_(), ids.copy_(torch.rand(50, in_use).topk(2).indices)
            found = graphs.replay(lambda count: experts(x, ids, shares), 50)
            torch.testing.assert_close(found, wanted(x, ids, shares))
    finally:
        torch.set_num_threads(before)
    if isinstance(experts, GroupedExperts):
        assert torch.equal(experts(x[-1:], ids[-1:], shares[-1:]), found[-1:])
