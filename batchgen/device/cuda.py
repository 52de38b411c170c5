"""The platform for an NVIDIA GPU, which adds a self-check and CUDA graphs to the loading of a model."""

import atexit
import gc
import logging
import os
import shutil
import tempfile
from subprocess import CalledProcessError

import torch

from batchgen.core.errors import Refused
from batchgen.core.resources import available_memory, usable_cores
from batchgen.core.status import announce
from batchgen.device.checks.inputs import CheckInputs
from batchgen.device.checks.self_check import AllRanks, SelfCheck, store_for
from batchgen.device.cuda_graphs import CudaGraphs, bucket_sizes
from batchgen.device.platform import Optimizations
from batchgen.device.runner import ModelRunner
from batchgen.device.sampler import BYTES_PER_LOGIT
from batchgen.model.spec import Spec
from batchgen.model.transformers_impl.spec import TransformersSpec
from batchgen_kernels.interface import Kernels

GIB = 2**30
SLACK = GIB  # for the graphs themselves, cuBLAS, compiled kernels and the allocator's rounding
MIN_CAPABILITY = {torch.bfloat16: (8, 0), torch.float8_e4m3fn: (8, 9)}


class CudaPlatform:
    """Implements `Platform` for one NVIDIA GPU."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        properties = torch.cuda.get_device_properties(device)
        self.parallel_spans, large = 2 * properties.multi_processor_count, properties.total_memory > 30 * GIB
        self.max_seqs, self.token_budget, self.max_logits = (
            (4096, 8192, 2**27) if large else (1024, 4096, 2**25)
        )
        self.optimizations = Optimizations(overlap_scheduling=True)
        self._self_check: SelfCheck | None = None  # of the model that is being loaded
        self.all_ranks: AllRanks = bool  # a model that is not split has only this rank
        self._slack = SLACK

    def kernels(self) -> Kernels:
        try:
            from batchgen_kernels import gpu
            from batchgen_kernels.gpu.tiles import gpu_properties
        except ImportError as error:
            raise Refused(f"a GPU needs Triton, which is for Linux ({error}); use --device cpu") from None
        torch.cuda.set_device(self.device)  # Triton launches on the current device, whatever its arguments'
        _ensure_kernel_cache()
        try:
            gpu_properties(self.device)  # the first use of Triton's driver, which it builds from C
        except (RuntimeError, AssertionError, OSError, CalledProcessError) as error:
            raise Refused(
                "Triton cannot start: it needs a C compiler, Python's headers and libcuda.so.1 "
                f"({' '.join(str(error).split()):.200})"
            ) from None
        return gpu

    def run_self_check(self, kernels: Kernels, inputs: CheckInputs) -> SelfCheck:
        """Find out which kernels work for a model of these shapes. `prepare` later checks its graphs."""
        announce(f"checking the kernels on {self.device}, which compiles them the first time")
        before = self._unreserved_bytes()
        self._self_check = SelfCheck(kernels, inputs, store_for(inputs))
        self._self_check.check_kernels()
        # cuBLAS and the compiled kernels have now taken their memory, so the slack need not cover it.
        after = self.free_bytes() if self._self_check.replaced else self._unreserved_bytes()
        self._slack = SLACK - min(max(before - after, 0), SLACK // 2)
        return self._self_check

    def computes(self, dtype: torch.dtype) -> bool:
        return torch.cuda.get_device_capability(self.device) >= MIN_CAPABILITY.get(dtype, (0, 0))

    def free_bytes(self) -> int:
        gc.collect()  # A generator that was dropped without being closed may still hold the whole GPU.
        return self._unreserved_bytes()

    def _unreserved_bytes(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def kv_cache_bytes(self, spec: Spec, dtype: torch.dtype) -> int:
        """Take all the free memory, apart from what the largest step's activations and logits need."""
        # Twice a layer's tensors, since the allocator cannot always reuse the last layer's at once.
        activations = 2 * self.token_budget * spec.activation_elements * dtype.itemsize
        partial = self.max_seqs * max(each.heads * each.head_dim for each in spec.attentions) * 4
        return self.free_bytes() - activations - partial - self.max_logits * BYTES_PER_LOGIT - self._slack

    def swap_bytes(self, asked_to_swap: bool) -> int:
        return min(4 * GIB, available_memory() // 4)

    def prepare(self, runner: ModelRunner) -> None:
        from batchgen_kernels.gpu.precompile import compile_for

        assert self._self_check is not None
        announce("compiling the kernels and capturing CUDA graphs")
        compile_for(runner.warm_up, usable_cores())
        runner.warm_up()
        spec = runner.decoder.spec
        if isinstance(spec, TransformersSpec) and not spec.capturable:
            return
        sizes = bucket_sizes(self.token_budget)
        self._self_check.install_graphs(
            runner, lambda: CudaGraphs.capture(runner.run_model, sizes), self.all_ranks
        )

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)


def _ensure_kernel_cache() -> None:
    """Triton cannot compile without a folder to write to, and a container's home is often read-only."""
    from triton import knobs

    try:
        os.makedirs(knobs.cache.dir, exist_ok=True)
        tempfile.TemporaryFile(dir=knobs.cache.dir).close()
    except OSError as error:
        logging.getLogger("batchgen").warning(
            f"Triton's cache {knobs.cache.dir} cannot be written ({error.strerror}), so kernels are compiled "
            "and checked at every start; set TRITON_CACHE_DIR to a folder that can"
        )
        knobs.cache.dir = tempfile.mkdtemp(prefix="batchgen-triton-")
        atexit.register(shutil.rmtree, knobs.cache.dir, ignore_errors=True)
