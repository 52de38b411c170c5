"""The one screen that `--help` prints for a job's command. `--help-all` has every option."""

from typing import Any

import typer
from typer.core import TyperCommand

_INPUT = {
    "--column COLUMN": "The column of prompts. By default it is detected.",
    "--template TEXT": "Build each prompt from columns: 'Review: {text}'.",
    "--model NAME": "A model on the Hugging Face hub, or a folder.",
    "-o, --output FOLDER": "Where the results go. [./STEM-completions]",
    "--limit N": "Only the first N rows, to try the job.",
}
_GENERATING = {
    "--system TEXT": "A system message for every chat.",
    "--max-tokens N": "The most tokens in an answer. [256]",
    "--temperature X": "0 takes the likeliest token. [the model's]",
    "--n N": "The number of answers for each row. [1]",
    "--choice LABEL": "Answer with a label, and its probability. Repeatable.",
    "--json-schema FILE": "Answer with JSON that fits. --parse makes it typed.",
}
_SCORING = {
    "--continuation COLUMN": "Score this text, or each of these, after the prompt.",
    "--text COLUMN": "Score whole texts of any length, with no prompt.",
    "--max-length N": "With --text, the tokens in a window. [the model's]",
    "--stride N": "With --text, the tokens between windows. [half of one]",
    "--no-chat": "Do not apply the model's chat template.",
    "--logprobs K": "Also store each token's score, and the K likeliest.",
}
_JOB_FILE = {"--job FILE": "Read inputs and options from a TOML file."}
OPTIONS = {
    "run": _INPUT | _GENERATING | _JOB_FILE,
    "score": _INPUT | _SCORING | _JOB_FILE,
    "plan": _INPUT | _GENERATING | {"--no-trial": "Load no weights, and give no estimate of the time."},
}
EXAMPLES = {
    "run": [
        "batchgen run prompts.parquet --n 4 --temperature 0.8",
        "batchgen run reviews.csv --template 'Happy? {text}' --choice Yes --choice No",
        "batchgen run people.jsonl --json-schema person.json --parse",
    ],
    "score": [
        "batchgen score pairs.jsonl --column question --continuation answer",
        "batchgen score reviews.csv --text text --max-length 1024",
    ],
    "plan": ["batchgen plan prompts.parquet --n 4 --temperature 0.8"],
}


class JobCommand(TyperCommand):
    """A command whose `--help` has only the options that most jobs need."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        if ctx.meta.get("help_all"):
            return super().format_help(ctx, formatter)
        name = str(self.name)
        lines = [
            f"Usage: batchgen {name} INPUT... [OPTIONS]",
            *(self.help or "").replace("\n\n", "\n").splitlines(),
            "",
            *(f"  {flag:<23}{text}" for flag, text in OPTIONS[name].items()),
            f"  {'--help-all':<23}Show every option.",
            "",
            *(f"  {example}" for example in EXAMPLES[name]),
        ]
        formatter.write("\n".join(lines))


def print_all_help(context: typer.Context, asked: bool) -> None:
    """Print the help that lists every option, and exit."""
    if asked:
        context.meta["help_all"] = True
        print(context.get_help())
        raise typer.Exit
