"""The type that each GPU gets, and what its user is told."""

from types import SimpleNamespace

import pytest
import torch

import tiny
from batchgen.core.options import EngineOptions
from batchgen.device.cuda import MIN_CAPABILITY
from batchgen.device.precision import Precision
from batchgen.model.checkpoint import Checkpoint

T4, A100, H100 = (7, 5), (8, 0), (9, 0)


@pytest.fixture(scope="module")
def specs(tmp_path_factory):
    return {
        family: Checkpoint(str(tiny.save(family, tmp_path_factory.mktemp(family)))).spec
        for family in ("llama", "gemma2", "gemma3")
    }


def choose(spec, stored, capability, device="cuda:0", **options):
    platform = SimpleNamespace(
        device=torch.device(device), computes=lambda dtype: capability >= MIN_CAPABILITY.get(dtype, (0, 0))
    )
    return Precision.choose(spec, getattr(torch, stored), platform, EngineOptions(**options))


@pytest.mark.parametrize(
    ("card", "family", "stored", "asked", "chosen", "notice"),
    [
        (A100, "llama", "bfloat16", "auto", "bfloat16", None),
        (A100, "gemma3", "bfloat16", "auto", "bfloat16", None),
        (A100, "llama", "float32", "auto", "float32", "no tensor cores; --dtype bfloat16 is faster"),
        (A100, "llama", "float32", "float32", "float32", None),
        (T4, "llama", "bfloat16", "auto", "float16", "runs in float16; if rows fail"),
        (T4, "llama", "float16", "auto", "float16", None),
        (T4, "llama", "float32", "auto", "float32", "no tensor cores; --dtype float16 is faster"),
        (T4, "gemma2", "bfloat16", "auto", "float32", "overflows float16"),
        (T4, "gemma3", "bfloat16", "auto", "float32", "overflows float16"),
        (T4, "gemma3", "float32", "auto", "float32", "no tensor cores"),
        # A resumed job names the type that it began with, perhaps on another card.
        (T4, "llama", "bfloat16", "bfloat16", "bfloat16", "slow; a new job can use --dtype float16"),
        (T4, "gemma3", "bfloat16", "bfloat16", "bfloat16", "slow; a new job can use --dtype float32"),
        (T4, "llama", "bfloat16", "float32", "float32", None),
        (A100, "llama", "bfloat16", "float16", "float16", None),
        (A100, "llama", "bfloat16", "int16", "float32", "has no int16 products"),
    ],
)
def test_the_type_on_a_gpu(specs, card, family, stored, asked, chosen, notice):
    precision = choose(specs[family], stored, card, dtype=asked)
    assert precision.dtype == getattr(torch, chosen)
    assert notice in precision.notice if notice else precision.notice is None
    assert family == "llama" or "--dtype float16" not in (precision.notice or "")


def test_fp8_brings_bfloat16_in_silence(specs):
    precision = choose(specs["llama"], "float32", H100, quantize="fp8")
    assert (precision.dtype, precision.notice) == (torch.bfloat16, None)
