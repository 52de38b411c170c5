"""One fixture runs every test of an operation on each set of kernels, in each of its types."""

import importlib.util

import pytest
import torch
from kernel_backends import Backend

TYPES = ("float32", "bfloat16", "float16")
INTERPRETED = [
    pytest.mark.skipif(
        torch.cuda.is_available() or importlib.util.find_spec("triton") is None,
        reason="Triton's interpreter stands in for a GPU, where Triton installs",
    ),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, on meeting NaN and infinity
]
# Triton's own interpreter gets bfloat16 wrong, so every run takes that type on the simulated device.
ON_CARD = dict.fromkeys(TYPES, pytest.mark.gpu) | {"bfloat16": [pytest.mark.gpu, pytest.mark.simulated]}
ON_CPU = {"float16": pytest.mark.slow}  # Each type is compiled separately, and no CPU job chooses this one.


def pytest_configure(config):
    config.addinivalue_line("markers", "interpreted_in_float16: run in Triton's interpreter in both types")


def pytest_generate_tests(metafunc):
    """The interpreter is slow, so it takes only some tests in float16."""
    if "backend" in metafunc.fixturenames:
        both = metafunc.definition.get_closest_marker("interpreted_in_float16")
        interpreted = ("float32", "float16") if both else ("float32",)
        backends = [
            *(
                pytest.param(("cpu", "cpu", name), id=f"cpu-{name}", marks=ON_CPU.get(name, ()))
                for name in TYPES
            ),
            *(
                pytest.param(("gpu", "cpu", name), id=f"triton-{name}", marks=INTERPRETED)
                for name in interpreted
            ),
            *(pytest.param(("gpu", "cuda", name), id=f"cuda-{name}", marks=ON_CARD[name]) for name in TYPES),
        ]
        metafunc.parametrize("backend", backends, indirect=True)


@pytest.fixture
def backend(request):
    module, device, dtype = request.param
    torch.manual_seed(0)
    return Backend(importlib.import_module(f"batchgen_kernels.{module}"), device, getattr(torch, dtype))
