"""Runs the checks that a GPU has no stored results for, and replaces the kernels that fail."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

import batchgen_kernels
from batchgen.core.errors import Refused, Stopped
from batchgen.core.resources import usable_cores
from batchgen.device.checks import attention, layers, packed, recurrent, sampling
from batchgen.device.checks.inputs import CheckInputs, Comparison
from batchgen.device.checks.replay import replay
from batchgen.device.checks.results import CheckResult, ResultStore, device_error, result_of_error, run_check
from batchgen.device.cuda_graphs import CudaGraphs
from batchgen.device.precision import Precision
from batchgen.device.runner import ModelRunner
from batchgen.model.overrides import override
from batchgen_kernels import reference
from batchgen_kernels.interface import Kernels

# The keys are operations of `Kernels`, apart from `quantized_linear`, which is `Precision.layer_linear`.
CHECKS: dict[str, Callable[[Kernels, CheckInputs], Iterator[Comparison]]] = {
    "linear": layers.linear,
    "quantized_linear": layers.quantized_linear,
    "packed_linear": packed.packed_linear,
    "normalize": layers.normalize,
    "activate": layers.activate,
    "route": layers.route,
    "experts": layers.experts,
    "packed_experts": packed.packed_experts,
    "rope_store": attention.rope_store,
    "attend": attention.attend,
    "gate": recurrent.gate,
    "gated_norm": recurrent.gated_norm,
    "convolve": recurrent.convolve,
    "linear_attention": recurrent.linear_attention,
    "copy_blocks": attention.copy_blocks,
    "process_logits": sampling.process_logits,
    "top_k": sampling.top_k,
    "sample": sampling.sample,
}
GRAPHS = "graphs"
# These operations are checked and replaced along with another.
CHECKED_WITH = {"span_shape": "attend", "rope_store_latent": "rope_store"}
UNCAPTURABLE = (
    "attend",
    "experts",
    "packed_experts",
    "convolve",
    "linear_attention",
)  # their references read the device from the host

AllRanks = Callable[[bool], bool]  # whether something is true on every rank of a tensor-parallel model


class CudaContextLost(Stopped):
    """A check has left the CUDA context unusable, so the process must be started again."""


def check_kernel(name: str, kernels: Kernels, inputs: CheckInputs) -> CheckResult:
    # Each check gets a fresh generator, so its inputs do not depend on which others ran.
    with torch.inference_mode(), torch.autocast(inputs.device.type, enabled=False):
        return run_check(partial(CHECKS[name], kernels, replace(inputs)), inputs.device)


class SelfCheck:
    """The results on one GPU for one model. With `recheck`, stored results are replaced and not trusted."""

    def __init__(
        self, kernels: Kernels, inputs: CheckInputs, store: ResultStore, recheck: bool = False
    ) -> None:
        self.results: dict[str, CheckResult] = {}
        self.store, self.store_failed = store, False
        self._kernels, self._inputs, self._device, self._recheck = kernels, inputs, inputs.device, recheck

    def check_kernels(self) -> None:
        """Get a result for each kernel, and warn about those that are replaced."""
        from batchgen_kernels.gpu.precompile import run_compiled

        stored = {name: result for name in CHECKS if (result := self.store.read(name))}
        if not self._recheck:
            # Nothing can stand in for cuBLAS, so a stored failure of it would refuse every later job.
            self.results = {name: each for name, each in stored.items() if each.is_good or name != "linear"}
        # A kernel that has faulted before goes last, since no check can follow a fault.
        names = sorted(
            (name for name in CHECKS if name not in self.results),
            key=lambda name: name in stored and stored[name].outcome == "faulted",
        )
        if names and (trouble := device_error(self._device)):
            raise Refused(f"torch {torch.__version__} cannot compute on {self._device} ({trouble})")
        for name, result in run_compiled({name: partial(self._run, name) for name in names}, usable_cores()):
            self._record(name, result)
        if not (products := self.results["linear"]).is_good:
            raise Refused(f"torch's own matrix product fails on {self._device} ({products.detail})")
        for name in self.replaced:
            eager = " and steps run without CUDA graphs" if name in UNCAPTURABLE else ""
            self._warn(name, f"its slower reference is used{eager}")

    @property
    def replaced(self) -> list[str]:
        return [name for name in CHECKS if name in self.results and not self.results[name].is_good]

    @property
    def kernels(self) -> Kernels:
        """The GPU's kernels, with the reference in place of each that did not pass."""
        if not (replaced := self.replaced):
            return self._kernels
        names = [name for name in reference.__all__ if CHECKED_WITH.get(name, name) in replaced]
        return override(self._kernels, **{name: getattr(reference, name) for name in names})

    @property
    def precision(self) -> Precision:
        """The job's dtypes. If the quantized linear layer failed, its rounding is imitated instead."""
        precision = self._inputs.precision
        return replace(precision, imitated=True) if "quantized_linear" in self.replaced else precision

    def install_graphs(
        self, runner: ModelRunner, capture: Callable[[], CudaGraphs], all_ranks: AllRanks = bool
    ) -> None:
        """Give the runner graphs, if every rank can capture them and its replay equals an eager step.

        Graphs are captured anew at each start, so only a failure is taken from the store.
        """
        stored = None if self._recheck else self.store.read(GRAPHS)
        if stored and not stored.is_good:
            self.results[GRAPHS] = stored
        if all_ranks(GRAPHS not in self.results and not set(UNCAPTURABLE) & set(self.replaced)):
            try:
                runner.graphs = capture()
            except Exception as error:
                if isinstance(error, torch.OutOfMemoryError) and all_ranks is not bool:
                    raise  # perhaps in the eager step before the capture, whose sums the other ranks await
                self._record(GRAPHS, result_of_error(error, self._device))
            if all_ranks(runner.graphs is not None):
                with torch.inference_mode():
                    self._record(GRAPHS, run_check(partial(replay, runner), self._device))
                if all_ranks(self.results[GRAPHS].is_good):
                    return
        runner.graphs = None
        if GRAPHS in self.results and not self.results[GRAPHS].is_good:
            self._warn(GRAPHS, "steps run eagerly, which is slower")

    def _run(self, name: str) -> CheckResult:
        result = check_kernel(name, self._kernels, self._inputs)
        if result.outcome == "faulted":  # Even a precompile pass launches the kernels that are ready.
            self._record(name, result)
        return result

    def _record(self, name: str, result: CheckResult) -> None:
        self.results[name] = result
        # If a kernel is replaced for this job only, the graphs' result says nothing about later jobs.
        if name == GRAPHS and any(each.outcome == "unchecked" for each in self.results.values()):
            is_stored = False
        else:
            is_stored = self.store.write(name, result)
            self.store_failed |= not is_stored and result.outcome != "unchecked"
        if result.outcome == "faulted":
            advice = "run the same command again, and it will do without that"
            if not is_stored:
                advice = f"make {self.store.folder} writable and run again, so that this can be remembered"
            if name == "linear":
                advice = "that is torch's own product, so try another version of torch or of the driver"
            raise CudaContextLost(f"{_subject(name)} crashed {self._device} ({result.detail}); {advice}")

    def _warn(self, name: str, consequence: str) -> None:
        result = self.results[name]
        happened, advice = "failed its check", "`batchgen doctor` with this job's engine options checks again"
        if result.outcome == "unchecked":
            happened, advice = "could not be checked", "the next job tries again"
        if not self._recheck:  # the doctor's report says it all
            logging.getLogger("batchgen").warning(
                f"{_subject(name)} {happened} on {self._device} ({result.detail}), so {consequence}; {advice}"
            )


def _subject(name: str) -> str:
    return "a CUDA graph" if name == GRAPHS else f"the {name} kernel"


def store_for(inputs: CheckInputs) -> ResultStore:
    """Return the store for this GPU, these libraries, this source code, and this model and its dtypes."""
    import triton

    card, spec = torch.cuda.get_device_properties(inputs.device), inputs.spec
    about = (
        (card.name, str(getattr(card, "uuid", "")), driver_version()),
        (torch.__version__, torch.version.cuda, triton.__version__),
        (spec, inputs.precision, inputs.block_size),
    )
    digest = hashlib.sha256(repr(about).encode())
    for folder in Path(batchgen_kernels.__file__).parent, Path(__file__).parents[1]:
        for source in sorted(folder.rglob("*.py")):
            digest.update(source.read_bytes())
    return ResultStore(Path(triton.knobs.cache.dir, "batchgen", digest.hexdigest()[:32]))


def driver_version() -> str | None:
    """The version of NVIDIA's kernel module, or None if none is loaded."""
    try:
        return Path("/sys/module/nvidia/version").read_text().strip()
    except OSError:
        return None
