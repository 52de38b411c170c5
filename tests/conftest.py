import importlib.util
import os
import sys

# The models are tiny, and the tests run side by side. A test of threads asks for them itself.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import loopback_guard
import pytest
import torch

import batchgen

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
    pluginmanager.import_plugin("emulated_arm.plugin")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama, with a tokenizer and a chat template."""
    import tiny

    return tiny.save("llama", tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def roomy_model(tmp_path_factory):
    """The same with more positions: real prompts are long in a vocabulary of little more than bytes."""
    import tiny

    return tiny.save(tiny.build("llama", max_position_embeddings=2048), tmp_path_factory.mktemp("roomy"))


@pytest.fixture(scope="session")
def generator(tiny_model):
    with batchgen.Generator(tiny_model, device="cpu") as generator:
        yield generator


@pytest.fixture(scope="session")
def reference(tiny_model):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(tiny_model)


@pytest.fixture(scope="session")
def tokenizer(tiny_model):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(tiny_model)


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    """Each test runs in an empty folder, with none of the user's settings or cached datasets."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BATCHGEN_MODEL", raising=False)
    monkeypatch.delenv("BATCHGEN_TRACEBACK", raising=False)
    monkeypatch.setattr("batchgen.outputs.mirror.RETRY_SECONDS", 0.001)
    if sys.modules.get("datasets"):
        monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets-cache")


@pytest.fixture
def small_shards(monkeypatch):
    """Ranges of 50 rows and a flush every 40, so that a small job has many shards."""
    monkeypatch.setattr("batchgen.job.definition.MAX_RANGE_ROWS", 50)
    monkeypatch.setattr("batchgen.job.writer.CONVERT_ROWS", 8)
    monkeypatch.setattr("batchgen.job.writer.FLUSH_ROWS", 40)
    monkeypatch.setattr("batchgen.job.writer.FLUSH_SECONDS", (60, 60))


@pytest.fixture(autouse=True, scope="session")
def guarded_sockets(tmp_path_factory):
    """Guard this process and its children, from before any fixture starts a server. Yield the guard's log."""
    log = tmp_path_factory.mktemp("loopback") / "hosts"
    with pytest.MonkeyPatch.context() as patch:
        loopback_guard.install(patch.setattr)
        patch.setenv(loopback_guard.VARIABLE, str(log))
        patch.setenv("PYTHONPATH", os.path.dirname(loopback_guard.__file__), prepend=os.pathsep)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield log


@pytest.fixture(autouse=True)
def loopback_only(request, guarded_sockets, monkeypatch):
    """Fail a test that tries to reach any other host, unless it is marked `hub`."""
    if request.node.get_closest_marker("hub"):
        monkeypatch.delenv(loopback_guard.VARIABLE)
    else:
        monkeypatch.setenv("no_proxy", "*")  # A proxy on loopback would pass a request on.
    yield
    if guarded_sockets.exists():
        hosts = set(guarded_sockets.read_text().split())
        guarded_sockets.unlink()
        pytest.fail(f"requests were about to go to {hosts}")


@pytest.fixture
def loads(monkeypatch):
    """Gets an item whenever weights are loaded."""
    from batchgen.engine import text_engine

    loaded, load = [], text_engine.load_runner
    monkeypatch.setattr(text_engine, "load_runner", lambda *given: loaded.append(given) or load(*given))
    return loaded
