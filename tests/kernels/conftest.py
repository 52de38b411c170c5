"""One fixture runs every test of an operation on each set of kernels, in each of its types."""

import importlib

import pytest
import torch
from kernel_backends import Backend

TYPES = ("float32", "bfloat16", "float16")
NO_INTERPRETER = pytest.mark.skipif(
    torch.cuda.is_available() or importlib.util.find_spec("triton") is None,
    reason="Triton's interpreter stands in for a GPU, where Triton installs",
)
BACKENDS = [
    *(pytest.param(("cpu", "cpu", name), id=f"cpu-{name}") for name in TYPES),
]


@pytest.fixture(params=BACKENDS)
def backend(request):
    module, device, dtype = request.param
    torch.manual_seed(0)
    return Backend(importlib.import_module(f"batchgen_kernels.{module}"), device, getattr(torch, dtype))
