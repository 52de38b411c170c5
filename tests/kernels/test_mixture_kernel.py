import pytest
import torch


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
