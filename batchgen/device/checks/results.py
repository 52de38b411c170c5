"""Runs one check, and stores its result for later jobs."""

import json
import os
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import CalledProcessError
from typing import Literal

import torch

from batchgen.core.errors import Stopped
from batchgen.device.checks.inputs import Comparison

# `unchecked` means a passing trouble, such as a lack of memory. `faulted` means that the GPU is now unusable.
Outcome = Literal["passed", "unused", "failed", "faulted", "unchecked"]
STORED = ("passed", "unused", "failed", "faulted")
TRANSIENT_ERRORS = ("out of memory", "alloc_failed", "cannot allocate", "can't allocate", "no space left")


@dataclass(frozen=True)
class CheckResult:
    outcome: Outcome
    detail: str = ""

    @property
    def is_good(self) -> bool:
        return self.outcome in ("passed", "unused")


def run_check(check: Callable[[], Iterable[Comparison]], device: torch.device) -> CheckResult:
    """Run a check and return its result. An interrupt is no result, and passes through."""
    try:
        errors = [(each.what, each.error(), each.tolerance) for each in check()]
        if device.type == "cuda":  # a fault shows only later, and must not be put down to the next check
            torch.cuda.synchronize(device)
    except Exception as error:
        return result_of_error(error, device)
    for what, size, tolerance in errors:
        if size > tolerance:
            by = f" by {size:.2g}, where {tolerance:g} is allowed" if tolerance else ""
            return CheckResult("failed", f"{what} differs from the reference{by}")
    if not errors:
        return CheckResult("unused")
    _, size, tolerance = max(errors, key=lambda each: each[1] and each[1] / each[2])
    return CheckResult("passed", f"error {size:.1e}, of {tolerance:g} allowed" if size else "exact")


def result_of_error(error: Exception, device: torch.device) -> CheckResult:
    """Return the result of a check that raised this error."""
    detail = summary(error)
    if device_error(device):
        return CheckResult("faulted", detail)
    return CheckResult("unchecked" if _is_transient(error) else "failed", detail)


def summary(error: BaseException) -> str:
    """Return an error's reason in one line, without Triton's source code or CUDA's advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(getattr(error, "error_message", None) or error).strip().splitlines()
    return ": ".join([type(error).__name__, *lines[:1]])[:200].rstrip(".")


def _is_transient(error: BaseException | None) -> bool:
    """Return whether the machine is at fault: no memory or disk, a killed compiler, or a dead rank."""
    if error is None:
        return False
    return (
        isinstance(error, torch.OutOfMemoryError | MemoryError | OSError | Stopped)
        or (isinstance(error, CalledProcessError) and -error.returncode in (2, 9, 15))
        or any(words in str(error).lower() for words in TRANSIENT_ERRORS)
        or _is_transient(error.__cause__ or error.__context__)
    )


def device_error(device: torch.device) -> str | None:
    """Return why torch cannot compute on this GPU, or None. It tries twice, as some errors do not last."""
    trouble = None
    for _ in range(2 if device.type == "cuda" else 0):
        try:
            torch.cuda.synchronize(device)
            torch.ones(1, device=device).cpu()
            return None
        except RuntimeError as error:
            trouble = None if _is_transient(error) else summary(error)
    return trouble


class ResultStore:
    """Stores each check's result in a file. A file is replaced whole, so workers need no lock.

    It only saves time: a file that cannot be read or written means that the check runs again.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self, name: str) -> CheckResult | None:
        try:
            result = CheckResult(**json.loads((self.folder / f"{name}.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return None
        return result if result.outcome in STORED and isinstance(result.detail, str) else None

    def write(self, name: str, result: CheckResult) -> bool:
        """Store a result that will last, and return whether it is stored."""
        if result.outcome not in STORED:
            return False
        draft = self.folder / f"{name}.{uuid.uuid4().hex}.tmp"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(vars(result)))
            os.replace(draft, self.folder / f"{name}.json")
        except OSError:
            with suppress(OSError):
                draft.unlink()
            return False
        return True
