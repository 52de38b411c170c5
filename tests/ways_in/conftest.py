import pytest
import transformers

import batchgen
import tiny
from batchgen.engine import text_engine


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets-cache")


@pytest.fixture(scope="package")
def generator(tiny_model):
    with batchgen.Generator(tiny_model, device="cpu") as generator:
        yield generator


@pytest.fixture(scope="package")
def reference(tiny_model):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_model)


@pytest.fixture(scope="package")
def tokenizer(tiny_model):
    return transformers.AutoTokenizer.from_pretrained(tiny_model)


@pytest.fixture
def loads(monkeypatch):
    """Gets an item whenever weights are loaded."""
    loaded, load = [], text_engine.load_runner
    monkeypatch.setattr(text_engine, "load_runner", lambda *given: loaded.append(given) or load(*given))
    return loaded


@pytest.fixture(scope="session")
def roomy_model(tmp_path_factory):
    """Real prompts are long in a vocabulary of little more than bytes."""
    return tiny.save(tiny.build("llama", max_position_embeddings=2048), tmp_path_factory.mktemp("roomy"))
