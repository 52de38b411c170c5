"""The cluster recipe of docs/scaling.md, read from that page, with the head as the only node."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile

import pytest

from batchgen.job.distributed.ray_local import SETTINGS
from job_helpers import ROOT, assert_complete, numbered, parquet, spawn

# Ray's own command, without the server that would query the metadata addresses of clouds.
RAY = (
    "from batchgen.job.distributed.ray_local import disable_api_server; disable_api_server();"
    "from ray.scripts.scripts import main; main()"
)


@pytest.fixture
def port(monkeypatch, tmp_path):
    """Give Ray a home without a token and a free port on loopback, and return the port."""
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:  # it holds Unix sockets
        # RAY_ADDRESS keeps `auto` away from any other Ray on this machine.
        ours = {"HOME": tmp_path, "RAY_TMPDIR": short, "RAY_ADDRESS": f"127.0.0.1:{port}"}
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        for name, value in {**SETTINGS, **ours, "PYTHONPATH": path, "RAY_AUTH_MODE": "token"}.items():
            monkeypatch.setenv(name, str(value))
        yield port


@pytest.mark.slow
def test_the_recipe_works_and_a_wrong_token_is_explained(port, monkeypatch):
    recipe = re.search(r"### On a Ray cluster\s+```(.*?)```", (ROOT / "docs/scaling.md").read_text(), re.S)[1]
    for theirs, ours in {"6379": port, "--workers 32": "--workers 1", "cuda": "cpu"}.items():
        recipe = recipe.replace(theirs, str(ours))
    token, head, _other_node, _cd, job = (shlex.split(each, True)[1:] for each in recipe.splitlines() if each)
    parquet({"prompt": numbered(50)}, "prompts.parquet")

    subprocess.run([sys.executable, "-c", RAY, *token], check=True, capture_output=True)
    small = ["--object-store-memory", str(80 << 20), "--num-cpus", "1", "--resources", '{"TPU": 0}']
    with subprocess.Popen([sys.executable, "-c", RAY, *head, *small], start_new_session=True) as started:
        try:
            assert started.wait() == 0
            with monkeypatch.context() as patch:
                patch.setenv("RAY_AUTH_TOKEN", "0" * 64)
                with spawn(*job) as refused:
                    said = refused.communicate()[1]
            assert refused.returncode == 2
            line = said.splitlines()[-1]  # Ray logs a line of its own before it.
            assert line.startswith("error: ") and "ray get-auth-token" in line
            with spawn(*job) as running:
                said = running.communicate()[1]
            assert running.returncode == 0, said
        finally:
            os.killpg(started.pid, signal.SIGKILL)
    assert_complete(numbered(50))
