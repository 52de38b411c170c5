"""The `batchgen` command. Each subcommand imports what it needs when it runs, so `--help` is quick."""

import gc
import os
import signal
import sys
from collections.abc import Iterable
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

import typer

from batchgen import __version__
from batchgen.cli.flags import engine_flags, job_command
from batchgen.cli.short_help import JobCommand
from batchgen.cli.streams import protect_standard_streams
from batchgen.core.errors import BatchgenError, Refused
from batchgen.core.options import EngineOptions
from batchgen.core.status import shown_by
from batchgen.engine.protocol import Engine, EngineFactory, text_engine
from batchgen.job.progress import ProgressDisplay, printable

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})


def _print_version(asked: bool) -> None:
    if asked:
        print(f"batchgen {__version__}")
        raise typer.Exit


@app.callback()
def batchgen(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Offline batch generation for language models: prompts in, Arrow shards out."""


@app.command(cls=JobCommand)
@job_command
def run(context: typer.Context, **options: Any) -> None:
    """Generate a completion for every row.

    An INPUT is a file, a folder, a glob or a URL. Run the command again to resume.
    """
    _run_job(context.obj, options)


@app.command(cls=JobCommand)
@job_command
def score(context: typer.Context, **options: Any) -> None:
    """Compute the log-probabilities of given text.

    It needs --continuation, or --text for the perplexity of whole texts.
    """
    from batchgen.job.definition import parse_arguments

    given = {name: value for name, value in options.items() if name != "inputs"}
    # Parsing reads the options' files, and a pipe can be read only once.
    if not (given.keys() & {"continuation", "text"} or parse_arguments((), given)[1].job.is_scoring):
        raise Refused("score needs --continuation or --text, the column of text to score")
    _run_job(context.obj, options)


def _run_job(make_engine: EngineFactory, options: dict[str, Any]) -> None:
    from batchgen.job import pipeline, summary

    finished = pipeline.run(make_engine=make_engine, observer=_display(), **options)
    _print(summary.after_run(finished.output), stderr=True)


@app.command(cls=JobCommand)
@job_command
def plan(
    context: typer.Context,
    trial: Annotated[bool, typer.Option(help="Load the model and time some rows.")] = True,
    **options: Any,
) -> None:
    """Preview a job's prompts, bad rows, memory and time.

    It takes the arguments of `run`, and writes nothing.
    """
    from batchgen.cli.plan import plan

    _print(plan(trial=trial, make_engine=context.obj, observer=_display(), **options))


@app.command()
def show(
    output: str,
    rows: Annotated[int, typer.Option(min=0, metavar="N", help="Rows, or mistakes, to print.")] = 3,
    gold: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Compare the answers with this column of true ones.")
    ] = None,
) -> None:
    """Print a job's progress, errors and first rows.

    OUTPUT is the job's folder or its mirror's URL. It works while the job runs.
    """
    from batchgen.cli.gold import report
    from batchgen.inputs.files import reading
    from batchgen.job import summary
    from batchgen.outputs.reader import Output

    with reading(output):
        job = Output.read(output, salvage=True)
        if gold is None:
            lines = list(summary.show(job, rows))
        else:
            lines = [summary.state(job), *summary.gaps(job), "", *report(job, gold, rows)]
    _print(lines)


@app.command()
def export(
    context: typer.Context,
    output: str,
    file: str,
    flat: Annotated[bool, typer.Option("--flat", help="Write a row for each completion.")] = False,
    form: Annotated[
        Literal["messages", "wide"] | None,
        typer.Option(
            "--as",
            help="messages: each chat with its answer, for training. "
            "wide: a column for each label's probability, or each field of a JSON answer.",
        ),
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="In CSV, leave formulas as they are.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a job's rows as one file, in input order.

    FILE ends in .parquet, .jsonl, .csv or .arrow. For a batch file, .jsonl gives OpenAI's results file.
    """
    from batchgen.cli.export import export
    from batchgen.inputs.files import reading
    from batchgen.job import identity, summary
    from batchgen.outputs.reader import Output

    if flat and form:
        raise Refused("--flat and --as cannot be used together")
    if "://" in file:
        raise Refused(f"export writes a local file, and {file} is a URL")
    with reading(output):
        job = Output.read(output, verify=True, salvage=True)
    vocabulary = identity.Vocabulary(job.manifest, context.obj)
    report = export(job, Path(file), vocabulary, "flat" if flat else form, raw=raw, overwrite=overwrite)
    _print([*summary.gaps(job), f"{file}: {report}"], stderr=True)


@app.command()
@engine_flags(
    "model",
    "revision",
    "device",
    "dtype",
    "quantize",
    "kv_dtype",
    "max_length",
    "block_size",
    "tensor_parallel",
    "deterministic",
)
def doctor(**options: Any) -> None:
    """Check each kernel on this machine, and print a report.

    It reads a model's config and no weights. Without --model it uses built-in shapes and no network.
    """
    from batchgen.cli.doctor import examine

    examine(options, lambda line: _print([line]))


def _display() -> ProgressDisplay:
    return ProgressDisplay(bar=sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown"))


def _print(lines: Iterable[str], stderr: bool = False) -> None:
    for line in lines:
        print(printable(line), file=sys.stderr if stderr else sys.stdout, flush=True)


class _Signalled(BaseException):
    """Raised on SIGINT or SIGTERM. It is not an Exception, so that no handler takes it for an error."""


def _on_signal(number: int, _frame: object) -> NoReturn:
    raise _Signalled(number)


def execute(arguments: list[str], make_engine: EngineFactory = text_engine) -> int:
    """Run a command and return its exit status. An error is printed as one line on stderr."""
    previous = {number: signal.signal(number, _on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        command = typer.main.get_command(app)
        with shown_by(ProgressDisplay(bar=False).notice):
            return (
                command.main(arguments or ["--help"], "batchgen", standalone_mode=False, obj=make_engine) or 0
            )
    except _Signalled as signalled:
        message = "interrupted" + (
            "; the same command resumes" if arguments[:1] in (["run"], ["score"]) else ""
        )
        status = 128 + signalled.args[0]
    except typer.TyperException as error:
        message, status = f"error: {error.format_message()}", 2
    except BatchgenError as error:
        if os.environ.get("BATCHGEN_TRACEBACK"):
            raise
        message, status = f"error: {error}", 2 if isinstance(error, Refused) else 1
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    _print([message], stderr=True)
    return int(status)


def _engine_of_command(options: EngineOptions, *, today: date | None = None, legacy: bool = False) -> Engine:
    """Construct the real engine, and keep the garbage collector from ever scanning what that imports."""
    gc.disable()
    try:
        return text_engine(options, today=today, legacy=legacy)
    finally:
        gc.freeze()
        gc.enable()


def main() -> NoReturn:
    stdout = protect_standard_streams()
    # By default an idle OpenMP thread spins for milliseconds, which wastes the cores of a busy machine.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    gc.set_threshold(100_000)  # imports make many objects and little garbage
    status = execute(sys.argv[1:], _engine_of_command)
    sys.stdout.flush()
    if stdout.error and not isinstance(stdout.error, BrokenPipeError):  # as after `| head`, which is no fault
        _print([f"error: cannot write to standard output: {stdout.error.strerror}"], stderr=True)
        status = status or 1
    gc.freeze()  # so that the collector does not scan them all at exit
    sys.exit(status)
