"""What `--deterministic` changes, so that a token's numbers depend on nothing but its own sequence.

Floating-point sums depend on their order, so each must have one order, whatever else is in the step. Blocks
and prompt work are still shared, since a token's keys are then the same whoever computes them.
"""

from dataclasses import replace
from importlib import import_module

from batchgen.core.errors import Refused
from batchgen.core.options import EngineOptions
from batchgen.core.step import SchedulerConfig
from batchgen.device.platform import Platform
from batchgen.device.precision import FP8, Precision
from batchgen.model.overrides import override
from batchgen.model.spec import LatentAttentionSpec, Spec
from batchgen.model.transformers_impl.spec import TransformersSpec
from batchgen_kernels.interface import Kernels


def invariant_kernels(kernels: Kernels, platform: Platform) -> Kernels:
    """Return the platform's kernels, with the batch-invariant version of each that has one."""
    module = import_module(f"batchgen_kernels.{'cpu' if platform.device.type == 'cpu' else 'gpu'}.invariant")
    return override(kernels, **{name: getattr(module, name) for name in module.__all__})


def with_whole_spans(config: SchedulerConfig) -> SchedulerConfig:
    """Return limits under which every query reads all its keys in one span of one kind of launch."""
    return replace(config, deterministic=True, min_shared=config.max_length + 1, pieces=0, narrow_span=0)


def refuse_if_not_invariant(spec: Spec, precision: Precision, options: EngineOptions) -> None:
    """Refuse whatever leaves a sum to a library that chooses its own order."""
    unsupported = {
        "a model that runs with transformers' layers": isinstance(spec, TransformersSpec),
        "latent attention": any(isinstance(each, LatentAttentionSpec) for each in spec.attentions),
        "--quantize fp8 on this GPU": precision.quant_dtype == FP8 and not precision.imitated,
        "--tensor-parallel above 2": options.tensor_parallel > 2,  # Two numbers have only one sum.
    }
    for what, applies in unsupported.items():
        if applies:
            raise Refused(f"--deterministic does not support {what}, whose sums have no fixed order")
