import pytest
import torch

from batchgen_kernels import reference
from batchgen_kernels.interface import Routing


@pytest.mark.parametrize(
    ("experts", "settings"),
    [
        (7, {"top_k": 3, "renormalize": False}),
        (128, {"top_k": 8, "renormalize": True}),
        (160, {"top_k": 6, "renormalize": True, "sigmoid": True, "groups": 5, "top_groups": 2}),
        (6, {"top_k": 2, "renormalize": False, "sigmoid": True, "groups": 3, "top_groups": 1}),
    ],
)
def test_the_reference_chooses_the_same_experts(backend, experts, settings):
    bias = 0.2 * torch.randn(experts) - 1 if "sigmoid" in settings else None  # Ranks may be negative.
    routing = Routing(scales=torch.rand(experts) + 0.5, bias=bias, **settings)
    logits = ((torch.rand(6, experts).argsort() - experts // 2) / 32).to(backend.dtype)  # exact, with no ties
    logits[-1] = torch.nan  # as a padding token's may be

    ids, weights = backend.run("route", logits, routing)
    wanted_ids, wanted_weights = reference.route(logits, routing)
    assert torch.equal(ids[:-1], wanted_ids[:-1])
    torch.testing.assert_close(weights, wanted_weights, atol=1e-6, rtol=1e-5, equal_nan=True)
    assert ids[-1].min() >= 0 and ids[-1].max() < experts
