"""The three ways that things go wrong. Each message is one sentence for the user."""


class BatchgenError(Exception):
    """A fault that the user can mend, so it is shown without a traceback."""


class Refused(BatchgenError, ValueError):
    """No work was done: the options, the input or the model cannot be used. Exit status 2."""


class Stopped(BatchgenError, RuntimeError):
    """The job ended early, and the same command resumes it. Exit status 1."""


class RowError(Exception):
    """One row has no completions, and the job goes on. `code` is a stable word, such as `too_long`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message
