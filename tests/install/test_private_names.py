"""Each private name of torch is taken away, and the public route must do its work."""

import ctypes
import os
import types
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
import torch
from torch import distributed

from batchgen.api import map_step
from batchgen.core.errors import Refused
from batchgen.core.options import EngineOptions
from batchgen.device import process_group
from batchgen.device.cpu import CpuPlatform
from batchgen_kernels import cpu
from batchgen_kernels.cpu import amx, launch, processor
from batchgen_kernels.cpu.matmul import OneDnnLinear
from batchgen_kernels.reference.fp8 import quantize_rows


def test_bfloat16_follows_the_processor(monkeypatch):
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported", raising=False)
    if "NUMBA_CPU_NAME" not in os.environ:
        assert CpuPlatform().computes(torch.bfloat16) == amx.is_supported()
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"architecture": "arm64", "bf16": True})
    assert not CpuPlatform().computes(torch.bfloat16) and CpuPlatform().computes(torch.float32)


@pytest.mark.parametrize("missing", ["_reorder_linear_weight", "_linear_pointwise"])
def test_bfloat16_is_multiplied_without_onednn(missing, monkeypatch, request):
    names = {"_reorder_linear_weight", "_linear_pointwise"} - {missing}
    kept = types.SimpleNamespace(**{name: getattr(torch.ops.mkldnn, name, None) for name in names})
    monkeypatch.setattr(torch.ops, "mkldnn", kept)
    monkeypatch.setattr(amx, "is_supported", lambda: False)
    has = processor.has
    monkeypatch.setattr(processor, "has", lambda feature: feature == "avx512bf16" or has(feature))
    request.addfinalizer(OneDnnLinear.works.cache_clear)
    OneDnnLinear.works.cache_clear()
    weight, x = torch.randn(24, 16).bfloat16(), torch.randn(5, 16).bfloat16()
    for _ in range(2):
        torch.testing.assert_close(cpu.linear(weight, None)(x), (x.float() @ weight.float().T).bfloat16())
    assert OneDnnLinear.works.cache_info().misses == 1


@pytest.mark.skipif(launch.IN_PARALLEL is None, reason="this torch has no OpenMP")
def test_the_same_openmp_is_found_without_the_extension_module(monkeypatch):
    monkeypatch.setattr(launch, "torch", types.SimpleNamespace(__file__=torch.__file__))
    found, usual = (
        ctypes.cast(each, ctypes.c_void_p) for each in (launch._find_openmp(), launch.IN_PARALLEL)
    )
    assert found.value == usual.value


def test_a_fork_after_cuda_is_refused_by_the_public_route(monkeypatch):
    # This is torch's own start of CUDA, in the state that such a fork leaves.
    state = vars(torch.cuda) | {"_is_in_bad_fork": lambda: True, "is_initialized": lambda: False}
    start_after_fork = types.FunctionType(torch.cuda._lazy_init.__code__, state)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    public = types.SimpleNamespace(device_count=lambda: 2, init=lambda: None)
    monkeypatch.setattr(torch, "cuda", public)
    assert map_step.prepare_pool_worker(EngineOptions(), 1) == replace(EngineOptions(), device="cuda:1")
    public.init = start_after_fork
    with pytest.raises(Refused, match="spawn"):
        map_step.prepare_pool_worker(EngineOptions(), 1)


def test_gloo_sums_on_loopback_without_its_private_options(monkeypatch, tmp_path):
    gloo = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]

    def other_rank():
        group = gloo(distributed.FileStore(str(tmp_path / "meeting"), 2), 1, 2, options)
        group.allreduce([torch.full((2,), 2.0)]).wait()
        return group

    monkeypatch.delattr(gloo, "_Options")
    monkeypatch.setenv(process_group.INTERFACE, "the-users-own")
    process = psutil.Process()
    sockets = getattr(process, "net_connections", None) or process.connections  # its name before psutil 6
    before = set(sockets())
    with ThreadPoolExecutor(1) as pool:  # the other rank is a thread, with options of its own
        other = pool.submit(other_rank)
        sums = process_group.AllReduce(tmp_path / "meeting", 0, 2, torch.device("cpu"))
        assert sums(torch.ones(2)).tolist() == [3, 3]
        other.result()
    assert {each.laddr.ip for each in set(sockets()) - before} == {"127.0.0.1"}
    assert os.environ[process_group.INTERFACE] == "the-users-own"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fp8_is_multiplied_by_the_public_product(device, monkeypatch):
    fp8 = pytest.importorskip("batchgen_kernels.gpu.fp8")
    if device == "cpu" and torch.__version__ < "2.13":
        pytest.skip("this torch may have the public product only on a GPU")
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 products need sm_89")
    monkeypatch.delattr(torch, "_scaled_mm")
    monkeypatch.setattr(fp8, "HAS_PRIVATE_PRODUCT", False)
    torch.manual_seed(0)
    (x, x_scale), (weight, scale) = (quantize_rows(torch.randn(rows, 64)) for rows in (5, 32))
    bias = torch.randn(32).bfloat16()
    arguments = (each.to(device) for each in (x, weight.T, x_scale, scale.view(1, -1), bias))
    found = fp8.scaled_product(*arguments, torch.bfloat16)
    expected = (x.float() * x_scale) @ (weight.float() * scale).T + bias
    assert found.dtype == torch.bfloat16
    torch.testing.assert_close(found.cpu().float(), expected, atol=0.05, rtol=0.02)
