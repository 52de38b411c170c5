"""The `batchgen` command. Each subcommand imports what it needs when it runs, so `--help` is quick."""

import os
import signal
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

import click

from batchgen import __version__
from batchgen.errors import BatchgenError, Refused
from batchgen.flags import JobCommand
from batchgen.progress import Display, plain_console, printable
from batchgen.protocols import EngineFactory, text_engine


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, message="batchgen %(version)s")
def batchgen() -> None:
    """Offline batch generation for language models: prompts in, Arrow shards out."""


@batchgen.command(cls=JobCommand)
@click.pass_obj
def run(make_engine: EngineFactory, **options: Any) -> None:
    """Generate for every row; the same command again resumes.

    An INPUT is a file, a folder, a glob or an fsspec URL.
    """
    from batchgen import pipeline, report
    from batchgen.data.output import Output

    finished = pipeline.run(make_engine=make_engine, observer=Display(), **options)
    _print(report.summary(Output.read(finished.output)), stderr=True)


@batchgen.command(cls=JobCommand)
@click.option("--trial/--no-trial", help="Load the model and time some rows. On if left out.")
@click.pass_obj
def plan(make_engine: EngineFactory, **options: Any) -> None:
    """A dry run: prompts, bad rows, memory and time.

    It takes the arguments of `run`, and writes nothing.
    """
    from batchgen.plan import plan

    _print(plan(make_engine=make_engine, observer=Display(), **options))


@batchgen.command()
@click.argument("output", type=Path)
@click.option("--rows", type=click.IntRange(min=0), default=3, metavar="N", help="Rows to print.")
def show(output: Path, rows: int) -> None:
    """Progress, figures, errors by cause, and some rows.

    It works while the job runs.
    """
    from batchgen import report
    from batchgen.data.files import reading
    from batchgen.data.output import Output

    with reading(str(output)):
        lines = list(report.show(Output.read(output), rows))
    _print(lines)


@batchgen.command()
@click.argument("output", type=Path)
@click.argument("file", type=Path)
@click.option("--flat", is_flag=True, help="A row for each completion.")
@click.option("--raw", is_flag=True, help="In CSV, leave text that a spreadsheet would run as it is.")
@click.option("--overwrite", is_flag=True, help="Replace the file if it exists.")
@click.pass_obj
def export(make_engine: EngineFactory, output: Path, file: Path, **options: bool) -> None:
    """Write one file, in input order.

    FILE ends in .parquet, .jsonl, .csv or .arrow. For an OpenAI batch file, .jsonl gives its results file.
    """
    from batchgen import identity, report
    from batchgen.data.export import export
    from batchgen.data.files import reading
    from batchgen.data.output import Output

    with reading(str(output)):
        job = Output.read(output, verify=True)
    export(job, file, identity.token_texts(job.manifest, make_engine), **options)
    _print([*report.gaps(job), f"{file}: {job.ledger.rows:,} of {job.manifest.rows:,} rows"], stderr=True)


def _print(lines: Iterable[str], stderr: bool = False) -> None:
    console = plain_console(stderr)
    for line in lines:
        console.print(printable(line))


class _Signalled(BaseException):
    """Not an Exception, so that nothing on the way up mistakes it for a fault."""


def _on_signal(number: int, _frame: object) -> NoReturn:
    raise _Signalled(number)


def execute(arguments: list[str], make_engine: EngineFactory = text_engine) -> int:
    """Run a command and give its exit status. A fault is one line on stderr."""
    usual = {number: signal.signal(number, _on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        return batchgen.main(arguments or ["--help"], "batchgen", standalone_mode=False, obj=make_engine) or 0
    except _Signalled as signalled:
        message = "interrupted" + ("; the same command resumes" if arguments[:1] == ["run"] else "")
        status = 128 + signalled.args[0]
    except click.ClickException as error:
        message, status = f"error: {error.format_message()}", 2
    except BatchgenError as error:
        if os.environ.get("BATCHGEN_TRACEBACK"):
            raise
        message, status = f"error: {error}", 2 if isinstance(error, Refused) else 1
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
    _print([message], stderr=True)
    return int(status)


def main() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):  # a model writes any character, whatever the locale
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(execute(sys.argv[1:]))
