"""Makes a command's flags from the option dataclasses, so that each option is defined once."""

import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import typer

from batchgen.cli.short_help import print_all_help
from batchgen.core.option_parsing import declared, flag
from batchgen.core.options import Decoding, EngineOptions, JobOptions, Prompting, ScaleOptions

HEADINGS = {
    JobOptions: "Input and output",
    Prompting: "Prompts",
    Decoding: "Decoding",
    EngineOptions: "Engine",
    ScaleOptions: "Scale",
}
Command = Callable[..., None]
_MAX_METAVAR = 10  # with a wider column, an 80-column terminal cuts off the names of flags


def job_command(command: Command) -> Command:
    """Add a job's inputs and options to a command. Its `**options` gets only those that the user gave."""
    job_file = typer.Option(metavar="FILE", help="A TOML file of inputs and options. Flags override it.")
    help_all = typer.Option(
        "--help-all", help="Show every option.", callback=print_all_help, is_eager=True, expose_value=False
    )
    added = [
        _parameter("inputs", list[str], typer.Argument(metavar="INPUT...", hidden=True)),
        _parameter("job", str, job_file),
        _parameter("help_all", bool, help_all),
        *(_flag(group, name) for group in HEADINGS for name in declared(group)),
    ]
    return _with_parameters(command, added)


def engine_flags(*names: str) -> Callable[[Command], Command]:
    """Return a decorator that adds the named engine options to a command."""
    return lambda command: _with_parameters(command, [_flag(EngineOptions, name) for name in names])


def _with_parameters(command: Command, added: list[inspect.Parameter]) -> Command:
    def with_given(**values: Any) -> None:
        command(**{name: value for name, value in values.items() if value not in (None, [])})

    own = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
    with_given.__name__, with_given.__doc__ = command.__name__, command.__doc__
    with_given.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
    return with_given


def _flag(group: type, name: str) -> inspect.Parameter:
    """Return the parameter for an option. Typer only collects its value, and `option_parsing` checks it."""
    kind, about = declared(group)[name]
    spellings, metavar = [flag(name), *(["-o"] if name == "output" else [])], about.metavar
    default = "the model's" if about.from_model else about.default
    shown = False if kind is bool or default in (None, (), {}) else str(default)
    typed_as: Any = str
    text = about.help
    if kind is bool:
        typed_as = bool
        if about.default is not False:
            spellings = [f"{flag(name)}/{flag('no_' + name)}"]
    elif typing.get_origin(kind) in (tuple, Mapping):
        typed_as, text = list[str], f"{text} Repeatable."
    elif typing.get_origin(kind) is Literal:
        metavar = "|".join(typing.get_args(kind))
        if len(metavar) > _MAX_METAVAR:
            metavar, text = "NAME", f"{text} One of {', '.join(typing.get_args(kind))}."
    elif kind in (int, float) and not about.parse:
        typed_as, metavar = kind, metavar or ("N" if kind is int else "X")
    metavar = metavar or (None if kind is bool else "TEXT")
    option = typer.Option(
        *spellings,
        help=text,
        metavar=metavar,
        show_default=shown,
        rich_help_panel=about.heading or HEADINGS[group],
    )
    return _parameter(name, typed_as, option)


def _parameter(name: str, kind: Any, how: Any) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, how]
    )
