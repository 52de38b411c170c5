import importlib.util
import os

# The models are tiny, and the tests run side by side. A test of threads asks for them itself.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

from simulated_cuda import CARDS, simulated

# Without a GPU, Triton's kernels run in its interpreter, which must be chosen before they are defined.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

if importlib.util.find_spec("hypothesis"):  # a GPU host may lack it, and its tests do not need it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--simulate",
        choices=CARDS,
        help="without a GPU, run the tests marked gpu on this simulated card",
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (
        torch.cuda.is_available() or item.config.getoption("simulate")
    ):
        pytest.skip("needs an NVIDIA GPU, or --simulate")


@pytest.fixture
def simulated_cuda(request):
    """A simulated card as `cuda`: an L4, or the `Card` that is given by indirect parametrization."""
    pytest.importorskip("triton")
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("Triton compiles for the real card here; hide it with CUDA_VISIBLE_DEVICES=")
    with simulated(getattr(request, "param", CARDS[request.config.getoption("simulate") or "L4"])) as device:
        yield device


@pytest.fixture(autouse=True)
def _card_for_gpu_tests(request):
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        request.getfixturevalue("simulated_cuda")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama, with a tokenizer and a chat template."""
    import tiny

    return tiny.save("llama", tmp_path_factory.mktemp("tiny-llama"))
