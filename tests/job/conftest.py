import pytest

from batchgen.job import definition, writer
from batchgen.outputs import mirror


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BATCHGEN_MODEL", raising=False)
    monkeypatch.delenv("BATCHGEN_TRACEBACK", raising=False)
    monkeypatch.setattr(mirror, "RETRY_SECONDS", 0.001)


@pytest.fixture
def small_shards(monkeypatch):
    """Ranges of 50 rows and a flush every 40, so that a small job has many shards."""
    monkeypatch.setattr(definition, "_MOST_RANGE_ROWS", 50)
    monkeypatch.setattr(writer, "_PIECE_ROWS", 8)
    monkeypatch.setattr(writer, "FLUSH_ROWS", 40)
    monkeypatch.setattr(writer, "FLUSH_SECONDS", (60, 60))
