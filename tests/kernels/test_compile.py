"""The interpreter accepts code that the compiler does not, and knows nothing of shared memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("capability", "shared_memory", "cases"),
    [
        pytest.param(90, 232_448, ["llama", "others", "fp8"], id="H100"),
        pytest.param(80, 166_912, ["llama", "odd", "others"], id="A100"),
        pytest.param(89, 101_376, ["llama", "gemma", "gpt2", "others"], id="L4 and RTX 4090"),
    ],
)
def test_kernels_compile_and_fit(capability, shared_memory, cases):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(HERE.parents[1] / "kernels"), *sys.path])
    command = [sys.executable, HERE / "compile_for_cards.py", str(capability), str(shared_memory), *cases]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)

    assert max(kernel["shared"] for kernel in kernels) <= shared_memory
    assert not any("tf32" in kernel["uses"] for kernel in kernels)
    wide, narrow = [kernel["uses"] for kernel in kernels if kernel["name"] == "attend_kernel"][:2]
    assert wide == ["wgmma" if capability == 90 else "mma.sync", "cp.async"]
    assert narrow == ["mma.sync", "cp.async"]
