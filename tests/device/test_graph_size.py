"""The nodes of a step's CUDA graph: each costs the GPU a launch, however little it does."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tiny
from batchgen.core.options import EngineOptions
from batchgen.device.config import DeviceConfig
from batchgen.device.cpu import CpuPlatform
from batchgen.device.loader import ModelLoader
from batchgen.device.platform import Optimizations
from batchgen.device.precision import Precision
from batchgen.device.runner import ModelRunner
from batchgen.model.checkpoint import Checkpoint

pytest.importorskip("triton")
LAYERS = 28  # those of Qwen3-0.6B


class Operations(TorchDispatchMode):
    """Counts torch's operations that launch something: not views, allocations, or copies onto themselves."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name, result = operation.overloadpacket.__name__, operation(*arguments, **options or {})
        if name in ("to", "copy_"):
            self.counts[name] += not result.is_set_to(arguments[name == "copy_"])
        elif not operation.is_view and "empty" not in name:
            self.counts[name] += 1
        return result


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter stands in for a GPU")
def test_a_step_has_eleven_nodes_a_layer_and_two_more(tmp_path, monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    from batchgen_kernels import gpu

    counts = Counter()

    def count(kernel, *_, warmup, **__):
        counts[kernel.fn.__name__] += not warmup

    monkeypatch.setattr(InterpretedFunction, "run", count)
    checkpoint = Checkpoint(str(tiny.save(tiny.build("qwen3", num_hidden_layers=LAYERS), tmp_path)))
    platform, precision, options = CpuPlatform(), Precision(torch.float32), EngineOptions(kv_cache=2**20)
    platform.optimizations = Optimizations()  # a GPU keeps the whole last layer in its graph
    loader = ModelLoader(checkpoint.spec, DeviceConfig(platform, precision, options))
    decoder = loader.build_decoder(checkpoint.weights(), gpu, precision)
    config = loader.scheduler_config(decoder)
    runner = ModelRunner(decoder, config, platform, precision.cache_dtype)
    runner.run_model(8)  # as before a capture
    counts.clear()
    with Operations(counts):
        runner.run_model(8)

    assert counts["attend_kernel"] == 3 * LAYERS
    assert counts.total() == 11 * LAYERS + 2, counts
