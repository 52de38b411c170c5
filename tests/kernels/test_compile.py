"""The interpreter accepts code that the compiler does not, and knows nothing of shared memory or registers.

These are a few cases for each card. sweep_cards.py has them all.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

pytest.importorskip("triton")
from batchgen_kernels.gpu.tiles import EXPERTS, NARROW, WIDE

HERE = Path(__file__).parent
KERNELS = HERE.parents[1] / "kernels"


class Target(NamedTuple):
    capability: int
    shared_memory: int
    product: str | None  # the instruction for a wide tile in 16 bits
    tuned_spills: int = 96  # bytes for each thread; attention on tensor cores uses up all 255 registers


CARDS = {
    "T4": Target(75, 65_536, None),
    "A100": Target(80, 166_912, "mma.sync"),
    "A10": Target(86, 101_376, "mma.sync"),
    "L4": Target(89, 101_376, "mma.sync"),
    "H100": Target(90, 232_448, "wgmma"),
    "B200": Target(100, 232_448, "tcgen05.mma", tuned_spills=256),
    "RTX5090": Target(120, 101_376, "mma.sync", tuned_spills=192),
}
# Bytes for each thread. ptxas spills a few registers by choice, where that lets one more program run at once.
FEW_SPILLS = 32
PACKED = ("awq", "desc_act", "mxfp4", "nvfp4", "e4m3", "int8")


def run_compiler(target, cases):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(KERNELS), *sys.path])
    command = [sys.executable, HERE / "compile_for_cards.py", *map(str, target[:2]), *cases]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def compile_cases(target, cases):
    """Each case's launches, as compile_for_cards.py describes them."""
    done = run_compiler(target, cases)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def check(target, case, kernels):
    model, dtype = case.split("-")
    on_tensor_cores = target.product is not None and dtype != "float32"
    for kernel in kernels:
        assert kernel["shared"] <= target.shared_memory, (case, kernel)
        assert kernel["tensor_memory"] <= 512, (case, kernel)
        assert "tf32" not in kernel["uses"], (case, kernel)
        tuned = on_tensor_cores and kernel["name"] == "attend_kernel"
        assert kernel["spilled"] <= (target.tuned_spills if tuned else FEW_SPILLS), (case, kernel)

    tiled = [kernel for kernel in kernels if kernel["name"] in ("attend_kernel", "grouped_kernel")]
    if model in PACKED:
        assert [kernel["name"] for kernel in kernels if kernel["name"] != "activate_kernel"] == [
            "packed_kernel", "widen_kernel", "packed_kernel", "packed_kernel",
        ]  # fmt: skip
        assert (target.product in kernels[0]["uses"]) == on_tensor_cores, case
        return
    assert len(tiled) == (0 if model in ("others", "delta_net", "mamba2", "nemotron", "short_conv") else 2)
    for kernel in kernels:
        if kernel["name"] == "linear_attention_kernel":
            assert any("mma" in word for word in kernel["uses"]) == on_tensor_cores, case
    if not on_tensor_cores:
        assert not any("mma" in word for kernel in tiled for word in kernel["uses"]), case
    elif model == "llama":
        assert [kernel["uses"] for kernel in tiled] == [
            [target.product, "cp.async"],
            ["mma.sync", "cp.async"],
        ]
        assert [(kernel["tile"], kernel["warps"], kernel["stages"]) for kernel in tiled] == [
            ([tile.rows, tile.columns, 128], tile.warps, tile.stages) for tile in (WIDE, NARROW)
        ]
    elif model == "experts":
        assert [(kernel["uses"], kernel["stages"]) for kernel in tiled] == [
            ([target.product, "cp.async"], EXPERTS.stages)
        ] * 2


@pytest.mark.parametrize(
    ("card", "cases"),
    [
        ("T4", ["llama-float16", "experts-float16"]),
        pytest.param("A100", ["llama-bfloat16", "odd-float16", "e4m3-bfloat16"], marks=pytest.mark.slow),
        pytest.param("A10", ["experts-bfloat16", "mamba2-bfloat16"], marks=pytest.mark.slow),
        pytest.param("L4", ["llama-bfloat16", "gemma-bfloat16", "llama-float32"], marks=pytest.mark.slow),
        pytest.param("B200", ["llama-bfloat16"], marks=pytest.mark.slow),
        pytest.param("RTX5090", ["llama-bfloat16"], marks=pytest.mark.slow),
    ],
)
def test_kernels_compile_and_fit(card, cases):
    for case, kernels in compile_cases(CARDS[card], cases).items():
        check(CARDS[card], case, kernels)


def test_every_kernel_compiles_for_an_h100():
    found = compile_cases(
        CARDS["H100"],
        [
            "llama-bfloat16",
            "experts-bfloat16",
            "delta_net-bfloat16",
            "others-bfloat16",
            "fp8-bfloat16",
            "mxfp4-bfloat16",
            "deepseek-bfloat16",
            "gpt_oss-bfloat16",
        ],
    )
    for case, kernels in found.items():
        check(CARDS["H100"], case, kernels)
    source = "".join(path.read_text() for path in (KERNELS / "batchgen_kernels/gpu").glob("*.py"))
    compiled = {kernel["name"] for kernels in found.values() for kernel in kernels}
    assert compiled == set(re.findall(r"^def (\w+_kernel)\(", source, re.MULTILINE))


@pytest.mark.slow
def test_a_tile_that_is_too_large_gives_up_no_more_than_it_must():
    """An L4 with less memory: the experts' three stages take 64 KiB, and two take half of that."""
    target = CARDS["L4"]._replace(shared_memory=40_000)
    for kernel in compile_cases(target, ["experts-bfloat16"])["experts-bfloat16"]:
        assert kernel["stages"] == EXPERTS.stages - 1
        assert kernel["shared"] <= target.shared_memory
