import importlib.util
import os

# The models are tiny, and the tests run side by side. A test of threads asks for them itself.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

# Without a GPU, Triton's kernels run in its interpreter, which must be chosen before they are defined.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

if importlib.util.find_spec("hypothesis"):  # a GPU host may lack it, and its tests do not need it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")


def pytest_addoption(pluginmanager):
    pluginmanager.import_plugin("simulated_cuda.plugin")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama, with a tokenizer and a chat template."""
    import tiny

    return tiny.save("llama", tmp_path_factory.mktemp("tiny-llama"))
