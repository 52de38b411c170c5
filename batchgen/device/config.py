"""Where a model runs, in which dtypes, and with which options."""

import re
from dataclasses import dataclass

import torch

from batchgen.core.errors import Refused
from batchgen.core.options import EngineOptions
from batchgen.device.cpu import CpuPlatform
from batchgen.device.cuda import CudaPlatform
from batchgen.device.determinism import invariant_kernels, refuse_if_not_invariant
from batchgen.device.platform import Platform
from batchgen.device.precision import Precision, with_experts_of
from batchgen.model.overrides import override
from batchgen.model.sharding import shard_spec
from batchgen.model.spec import Spec
from batchgen.model.transformers_impl.spec import TransformersSpec
from batchgen_kernels.interface import Kernels


@dataclass(frozen=True)
class DeviceConfig:
    """Everything that the loader needs to know apart from the model itself."""

    platform: Platform
    precision: Precision
    options: EngineOptions

    @classmethod
    def choose(
        cls, spec: Spec, stored_dtype: torch.dtype, platform: Platform, options: EngineOptions
    ) -> "DeviceConfig":
        """Return the config for a model, or refuse options that do not suit the model or the platform."""
        precision = Precision.choose(spec, stored_dtype, platform, options)
        ranks, device = options.tensor_parallel, platform.device
        if ranks > 1 and isinstance(spec, TransformersSpec):
            raise Refused(
                "--tensor-parallel does not support a model that runs with transformers' layers "
                "(--model-impl transformers); run a worker on each GPU instead"
            )
        shard_spec(spec, ranks)  # It refuses a number of ranks that does not divide the model.
        if options.speculate and spec.recurrent_layers:
            raise Refused(
                "--speculate does not support recurrent layers, which cannot take back a wrong draft"
            )
        if device.type == "cuda" and (have := torch.cuda.device_count() - device.index) < ranks:
            raise Refused(
                f"--tensor-parallel {ranks} needs as many GPUs, and from {device} on there are {have}"
            )
        if options.deterministic:
            refuse_if_not_invariant(spec, precision, options)
        return cls(platform, precision, options)

    def kernels(self) -> Kernels:
        """Return the platform's kernels, in the versions that `--deterministic` and `--dtype` call for."""
        kernels = self.platform.kernels()
        if self.precision.deterministic:
            kernels = invariant_kernels(kernels, self.platform)
        if self.precision.product_dtype != self.precision.dtype:  # These products are invariant as they are.
            from batchgen_kernels.cpu import gemm_int16, matmul

            linear = matmul.bfloat16_linear if self.precision.amx else gemm_int16.linear
            kernels = override(with_experts_of(linear, kernels), linear=linear)
        return kernels


def find_platform(name: str) -> Platform:
    """Return the platform for a value of `--device`."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return CpuPlatform()
    if not (match := re.fullmatch(r"auto|cuda(?::(\d+))?", name)):
        raise Refused(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise Refused(f"--device {name} is not there: torch {torch.__version__} sees {count} GPUs")
    return CudaPlatform(torch.device("cuda", index))
