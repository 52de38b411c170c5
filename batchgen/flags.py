"""Makes a command's flags from the option dataclasses, so that the two cannot differ."""

import typing
from collections.abc import Mapping
from typing import Any, Literal

import click

from batchgen.options import Decoding, EngineOptions, JobOptions, Prompting
from batchgen.parsing import declared, flag

HEADINGS = {
    JobOptions: "Input and output",
    Prompting: "Prompts",
    Decoding: "Decoding",
    EngineOptions: "Engine",
}


class Flag(click.Option):
    """Click only splits the words; `parsing` checks them, as it does for job files and Python."""

    def __init__(self, group: type, name: str) -> None:
        kind, about = declared(group)[name]
        self.heading = HEADINGS[group]
        spellings = [flag(name), *(["-o"] if name == "output" else [])]
        how: dict[str, Any] = {"metavar": about.metavar}
        if kind is bool:
            how["is_flag"] = True
            if about.default is not False:
                spellings = [f"{flag(name)}/{flag('no_' + name)}"]
        elif typing.get_origin(kind) in (tuple, Mapping):
            how["multiple"] = True
        elif typing.get_origin(kind) is Literal:
            how["metavar"] = "|".join(typing.get_args(kind))
        elif kind in (int, float) and not about.parse:
            how = {"type": kind, "metavar": about.metavar or ("N" if kind is int else "X")}
        default = "the model's" if about.from_model else about.default
        notes = ["repeatable"] if how.get("multiple") else []
        notes += [] if kind is bool or default in (None, (), {}) else [f"default: {default}"]
        super().__init__(spellings, help=about.help + "".join(f" [{note}]" for note in notes), **how)


class JobCommand(click.Command):
    """A command that takes a job's inputs and options. Its function gets only those that were given."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.params += [
            click.Argument(["inputs"], nargs=-1, metavar="INPUT..."),
            click.Option(["--job"], metavar="FILE", help="A TOML file of inputs and options; flags win."),
            *(Flag(group, name) for group in HEADINGS for name in declared(group)),
        ]

    def invoke(self, ctx: click.Context) -> Any:
        typed = click.core.ParameterSource.COMMANDLINE
        ctx.params = {
            name: value for name, value in ctx.params.items() if ctx.get_parameter_source(name) is typed
        }
        return super().invoke(ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading in (*HEADINGS.values(), "Other"):
            members = [each for each in self.get_params(ctx) if getattr(each, "heading", "Other") == heading]
            with formatter.section(heading):
                formatter.write_dl([record for each in members if (record := each.get_help_record(ctx))], 24)
