"""The exceptions that batchgen reports to users. Each message is one sentence that names the cause."""


class BatchgenError(Exception):
    """An error that the user can fix. The command line shows it without a traceback."""


class Refused(BatchgenError, ValueError):
    """The options, the input or the model cannot be used, so no work was done. The exit status is 2."""


class Stopped(BatchgenError, RuntimeError):
    """The job ended early, and running the same command resumes it. The exit status is 1."""


class RowError(Exception):
    """One row failed, and the job goes on. `code` is stored as the row's `error_code`, such as `too_long`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class JobChanged(Refused):
    """The command is not the job that its output folder holds."""
