"""An NVIDIA GPU as a device."""

import gc
from subprocess import CalledProcessError

import torch

from batchgen.device.graphs import Graphs, bucket_sizes
from batchgen.device.host import available_memory, usable_cores
from batchgen.device.machine import Tricks
from batchgen.device.runner import ModelRunner
from batchgen.device.sampler import BYTES_PER_LOGIT
from batchgen.errors import Refused
from batchgen.model.spec import Spec
from batchgen_kernels.interface import Kernels

GIB = 2**30
SLACK = GIB  # for the graphs themselves, cuBLAS, compiled kernels and the allocator's rounding
FIRST_CAPABILITY = {torch.bfloat16: (8, 0), torch.float8_e4m3fn: (8, 9)}


class Card:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        properties = torch.cuda.get_device_properties(device)
        self.workers, large = 2 * properties.multi_processor_count, properties.total_memory > 30 * GIB
        self.lanes, self.tokens, self.logits = (4096, 8192, 2**27) if large else (1024, 4096, 2**25)
        self.tricks = Tricks(plan_early=True)

    def kernels(self) -> Kernels:
        try:
            from batchgen_kernels import gpu
            from batchgen_kernels.gpu.tiles import card_of
        except ImportError as error:
            raise Refused(f"a GPU needs Triton, which is for Linux ({error}); use --device cpu") from None
        torch.cuda.set_device(self.device)  # Triton launches on the current device, whatever its arguments'
        try:
            card_of(self.device)  # the first use of Triton's driver, which it builds from C
        except (RuntimeError, AssertionError, OSError, CalledProcessError) as error:
            raise Refused(
                "Triton cannot start: it needs a C compiler, Python's headers and libcuda.so.1 "
                f"({' '.join(str(error).split()):.200})"
            ) from None
        return gpu

    def computes(self, dtype: torch.dtype) -> bool:
        return torch.cuda.get_device_capability(self.device) >= FIRST_CAPABILITY.get(dtype, (0, 0))

    def free_bytes(self) -> int:
        gc.collect()  # a generator that was dropped unclosed may still hold the whole card
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def pool_bytes(self, spec: Spec, dtype: torch.dtype) -> int:
        """All that is free, but for the largest step's activations and its logits."""
        # Twice a layer's tensors, since the allocator cannot always reuse the last layer's at once.
        activations = 2 * self.tokens * spec.activation_elements * dtype.itemsize
        partial = self.lanes * spec.heads * spec.head_dim * 4
        return self.free_bytes() - activations - partial - self.logits * BYTES_PER_LOGIT - SLACK

    def swap_bytes(self, asked_to_swap: bool) -> int:
        return min(4 * GIB, available_memory() // 4)

    def prepare(self, runner: ModelRunner) -> None:
        from batchgen_kernels.gpu.rehearsal import compile_for

        compile_for(runner.warm_up, usable_cores())
        runner.graphs = Graphs.capture(runner.run_model, bucket_sizes(self.tokens))
        runner.warm_up()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)
