"""An engine in a process that someone else forked: `map(num_proc=...)`, or a DataLoader."""

import os
import sys
from dataclasses import replace

from batchgen.core.errors import Refused
from batchgen.core.options import EngineOptions


def is_worker() -> bool:
    """`datasets` has its own copy of multiprocessing. Both mark a pool's processes as daemons."""
    return any(
        name in sys.modules and sys.modules[name].current_process().daemon
        for name in ("multiprocess", "multiprocessing")
    )


def check_sampling(has_indices: bool) -> None:
    """Noise follows a row's index, so processes that each count from 0 would draw the same samples."""
    from torch.utils.data import get_worker_info

    if (loader := get_worker_info()) and loader.num_workers > 1:
        raise Refused("a DataLoader's workers would all draw the same samples: use one, or temperature=0")
    if is_worker() and not (loader or has_indices):
        raise Refused(
            "sampling with num_proc needs with_indices=True, or all processes draw the same samples"
        )


def settle(options: EngineOptions, rank: int | None) -> EngineOptions:
    """Make this worker safe to compute in, and give it a device of its own."""
    import torch

    # A fork copies the record of the parent's thread pools, but not their threads, and would wait for them.
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if options.device == "cpu" or not (count := torch.cuda.device_count()):
        return options
    if _forked_after_cuda():
        raise Refused(
            "CUDA was in use before num_proc forked, so a worker cannot have it: call "
            "multiprocess.set_start_method('spawn') first, or use generate_dataset with workers"
        )
    if options.device not in ("auto", "cuda"):
        return options
    if rank is None:
        raise Refused("num_proc needs with_indices=True and with_rank=True to give each process its own GPU")
    first = rank * options.tensor_parallel
    if first + options.tensor_parallel > count:
        raise Refused(f"process {rank} has no GPU of its own: there are {count}, so lower num_proc")
    return replace(options, device=f"cuda:{first}")


def _forked_after_cuda() -> bool:
    """Whether the parent had started CUDA. torch's private test is preferred, because it starts nothing."""
    import torch

    if is_in_bad_fork := getattr(torch.cuda, "_is_in_bad_fork", None):
        return is_in_bad_fork()
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return "fork" in str(error)  # any other fault is reported when the device is opened
    return False
