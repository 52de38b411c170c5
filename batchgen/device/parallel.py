from collections.abc import Iterable

from batchgen.device.machine import Machine
from batchgen.device.precision import Precision
from batchgen.device.runner import ModelRunner
from batchgen.device.startup import start_runner
from batchgen.errors import Refused
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.spec import Spec
from batchgen.options import EngineOptions


def check_degree(spec: Spec, machine: Machine, options: EngineOptions) -> None:
    if options.tensor_parallel > 1:
        raise Refused("--tensor-parallel is not built")


def load_runner(
    checkpoint: Checkpoint, eos: Iterable[int], machine: Machine, precision: Precision, options: EngineOptions
) -> ModelRunner:
    return start_runner(checkpoint.spec, checkpoint.weights, eos, machine, precision, options)
