"""Every option, defined once for the flags, the keys of a job file and Python's keyword arguments."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from batchgen.core.errors import Refused
from batchgen.core.option_files import Entries, parse_entries, parse_schema
from batchgen.core.option_parsing import flag, option, parse, parse_size

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MAX_SAMPLES = 100_000
MAX_BEAM = 512
MAX_LOGPROBS = 100


@dataclass(frozen=True)
class Prompting:
    """How a row's prompt becomes tokens."""

    system: str | None = option(None, "A system message for every chat that has none.")
    chat: bool | None = option(None, "Wrap text in the model's chat template. On if the model has one.")
    chat_option: Mapping[str, Any] = option({}, "A variable for the chat template.", metavar="KEY=VALUE")
    truncate: Literal["left", "right"] | None = option(
        None, "Cut this side off a prompt that is too long, where it would otherwise fail."
    )


SAMPLING_ONLY = ("temperature", "top_p", "top_k", "min_p")
BEAMS_ONLY = ("length_penalty", "early_stopping")
PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
CONSTRAINTS = ("choice", "choices_file", "regex", "json_schema")
ENDINGS = ("stop", "min_tokens", "ignore_eos")  # a constraint decides these itself


@dataclass(frozen=True)
class Decoding:
    """How tokens are chosen. `resolve` fills in what the user left out."""

    n: int = option(
        1, "Completions per row: samples, or the best of the beams.", minimum=1, maximum=MAX_SAMPLES
    )
    beam: int = option(1, "Width of a beam search; 1 is no search.", minimum=1, maximum=MAX_BEAM)
    max_tokens: int = option(256, "Most tokens in a completion.", minimum=1)
    min_tokens: int = option(0, "Fewest tokens before a completion may end.", minimum=0)
    temperature: float = option(0.0, "0 takes the likeliest token.", minimum=0, maximum=100, from_model=True)
    top_p: float = option(
        1.0, "Sample within this much probability.", exclusive_minimum=0, maximum=1, from_model=True
    )
    top_k: int = option(0, "Sample among this many tokens; 0 is all.", minimum=0, from_model=True)
    min_p: float = option(
        0.0, "Drop tokens below this share of the top probability.", minimum=0, maximum=1, from_model=True
    )
    repetition_penalty: float = option(
        1.0,
        "Above 1, discourages tokens of the prompt and output.",
        minimum=0.01,
        maximum=100,
        from_model=True,
    )
    presence_penalty: float = option(
        0.0, "Subtracted for a token already generated.", minimum=-100, maximum=100
    )
    frequency_penalty: float = option(
        0.0, "Subtracted each time it was generated.", minimum=-100, maximum=100
    )
    length_penalty: float = option(
        1.0, "Beams rank by logprob / length to this power.", minimum=-8, maximum=8
    )
    early_stopping: Literal["true", "false", "never"] = option(
        "false", "End a beam search at the first full set, when no gain is likely, or when none is possible."
    )
    stop: tuple[str, ...] = option((), "End a completion at this text, which is left out.")
    ignore_eos: bool = option(False, "Go on past the model's end-of-sequence tokens.")
    seed: int = option(0, "The same seed gives the same samples.", minimum=-(2**63), maximum=2**64 - 1)
    logprobs: int | None = option(
        None,
        "Keep each token's log-probability, and its K likeliest top_logprobs.",
        metavar="K",
        minimum=0,
        maximum=MAX_LOGPROBS,
    )
    choice: tuple[str, ...] = option(
        (), "Answer with one of these labels, and give each one's probability.", heading="Constraints"
    )
    choices_file: Entries | None = option(  # noqa: RUF009
        None,
        "Answer with a line of this file; with --beam, the best lines.",
        parse=parse_entries,
        in_job_file=("string", "array"),
        metavar="FILE",
        heading="Constraints",
    )
    regex: str | None = option(None, "The whole answer matches this pattern.", heading="Constraints")
    json_schema: str | None = option(
        None,
        "The answer is JSON that fits this schema.",
        parse=parse_schema,
        in_job_file=("string", "object"),
        metavar="FILE",
        heading="Constraints",
    )

    @classmethod
    def resolve(cls, given: Mapping[str, Any], model_defaults: Mapping[str, Any] | None = None) -> Self:
        """The settings in force, from parsed options and a checkpoint's generation config."""
        defaults = dict(model_defaults or {})
        defaults.setdefault("temperature", 1.0 if given.get("n", 1) > 1 else 0.0)
        if given.get("beam", 1) > 1:
            defaults = {name: value for name, value in defaults.items() if name not in SAMPLING_ONLY}
        return cls(**{**defaults, **given})

    def __post_init__(self) -> None:
        self._check_constraints()
        if self.beam > 1:
            self._refuse_any(SAMPLING_ONLY, "is for sampling, and cannot be used with --beam")
            if self.n > self.beam:
                raise Refused(f"--n {self.n} asks for more completions than --beam {self.beam} keeps")
        else:
            self._refuse_any(BEAMS_ONLY, "needs --beam above 1")
            if self.n > 1 and self.temperature == 0:
                raise Refused(f"--n {self.n} at temperature 0 gives equal texts: raise it, or use --beam")
        if self.min_tokens > self.max_tokens:
            raise Refused(f"--min-tokens {self.min_tokens} is above --max-tokens {self.max_tokens}")
        if "" in self.stop:
            raise Refused("--stop cannot be empty")

    def _check_constraints(self) -> None:
        used = [name for name in CONSTRAINTS if getattr(self, name) not in (None, ())]
        if used:
            self._refuse_any((*used[1:], *ENDINGS), f"cannot be used with {flag(used[0])}")
        if self.choice:
            self._refuse_any(("beam", "n"), "cannot be used with --choice; use --choices-file to get several")
            if "" in self.choice:
                raise Refused("--choice cannot be empty")
            if len(set(self.choice)) < max(len(self.choice), 2):
                raise Refused("--choice needs two or more labels, each given once: --choice yes --choice no")
        if self.regex == "":
            raise Refused("--regex cannot be empty")

    def _refuse_any(self, names: tuple[str, ...], reason: str) -> None:
        for name in names:
            if getattr(self, name) != getattr(Decoding, name):
                raise Refused(f"{flag(name)} {reason}")


@dataclass(frozen=True)
class EngineOptions:
    """The model, and the machine that runs it."""

    model: str = option(
        DEFAULT_MODEL,
        "A name on the Hugging Face hub, or a folder. Or $BATCHGEN_MODEL.",
        variable="BATCHGEN_MODEL",
    )
    revision: str | None = option(None, "A branch, tag or commit of the model.")
    device: str = option("auto", "cpu, cuda or cuda:N.", changes_results=False)
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = option(
        "auto", "auto is the checkpoint's type where the hardware has it, else float16 on a GPU or float32."
    )
    quantize: Literal["fp8", "int8"] | None = option(
        None, "Compute the layers' matrix products in this type: fp8 on a GPU, int8 on a CPU with VNNI."
    )
    kv_dtype: Literal["auto", "fp8"] = option("auto", "The type of the KV cache; auto is that of --dtype.")
    kv_cache: int | None = option(
        None,
        "Size of the KV cache, such as 64MiB. Taken from free memory if left out.",
        parse=parse_size,
        metavar="SIZE",
        changes_results=False,
    )
    max_length: int | None = option(None, "Most tokens in a prompt and its completion together.", minimum=2)
    block_size: int = option(
        16, "Tokens in a block of the KV cache.", minimum=1, maximum=1024, changes_results=False
    )
    preemption: Literal["auto", "recompute", "swap"] = option(
        "auto", "What becomes of a row's KV when the cache runs out.", changes_results=False
    )
    swap_space: int | None = option(
        None,
        "Host memory for swapped KV, such as 4GiB.",
        parse=parse_size,
        metavar="SIZE",
        changes_results=False,
    )
    prefix_sharing: bool = option(
        True, "Compute a beginning that prompts have in common only once.", changes_results=False
    )
    tensor_parallel: int = option(
        1, "Split the model over this many devices.", minimum=1, maximum=64, changes_results=False
    )
    speculate: bool = option(
        False, "Guess ahead from the prompt while few rows run. Faster for copying.", changes_results=False
    )

    def __post_init__(self) -> None:
        if self.swap_space is not None and self.preemption == "recompute":
            raise Refused("--swap-space cannot be used with --preemption recompute, which never swaps")


@dataclass(frozen=True)
class JobOptions:
    """What is read, and where the results go."""

    column: str | None = option(None, "The column of prompts. Detected if left out.", metavar="COLUMN")
    template: str | None = option(None, "A prompt with columns in braces, such as 'Review: {text}'.")
    turns: str | None = option(None, "A column of user turns, to answer one by one.", metavar="COLUMN")
    continuation: str | None = option(
        None, "Score the text, or each of the texts, in this column. Nothing is generated.", metavar="COLUMN"
    )
    row_options: str | None = option(
        None, "A column of objects that override decoding options row by row.", metavar="COLUMN"
    )
    explode: str | None = option(None, "Make a row of each item in this list column.", metavar="COLUMN")
    limit: int | None = option(None, "Only the first rows.", minimum=0, changes_results=False)
    output: str | None = option(
        None, "The output folder; ./STEM-completions if left out.", metavar="FOLDER", changes_results=False
    )
    format: Literal["arrow", "parquet"] = option("arrow", "The format of the shards.")
    keep: tuple[str, ...] = option((), "Copy only these input columns to the output.", metavar="COLUMN")
    drop: tuple[str, ...] = option((), "Leave this input column out of the output.", metavar="COLUMN")
    mirror: str | None = option(
        None,
        "Copy each shard to this fsspec URL, and resume from there.",
        metavar="URL",
        changes_results=False,
    )
    overwrite: bool = option(False, "Delete an earlier job in the output folder.", changes_results=False)
    retry_errors: bool = option(
        False, "Redo failed rows; --truncate and --max-length may change.", changes_results=False
    )

    def __post_init__(self) -> None:
        for exclusive in (
            ("column", "template", "turns"),
            ("continuation", "turns"),
            ("continuation", "row_options"),
            ("keep", "drop"),
            ("overwrite", "retry_errors"),
        ):
            used = [flag(name) for name in exclusive if getattr(self, name) != getattr(JobOptions, name)]
            if len(used) > 1:
                raise Refused(f"{used[0]} and {used[1]} cannot be used together")
        for name in ("column", "continuation", "output", "mirror"):
            if getattr(self, name) == "":
                raise Refused(f"{flag(name)} cannot be empty")
        if "://" in (self.output or ""):
            raise Refused("--output must be a local folder; use --mirror to copy it to a URL")


_ADDRESS = re.compile(r"auto|([\w-]{1,63}(\.[\w-]{1,63})*|\[[\w:.]+\]):(?P<port>[0-9]{1,5})", re.ASCII)


def _parse_part(value: Any) -> str:
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", str(value).strip())
    if not match or int(match[2]) < max(int(match[1]), 1):
        raise ValueError("I/N with I at most N, such as 2/8")
    # Part 0 is part N, so that an array numbered from 0 covers the job as one numbered from 1 does.
    return f"{int(match[1]) or int(match[2])}/{int(match[2])}"


@dataclass(frozen=True)
class ScaleOptions:
    """None of them changes results."""

    workers: int | None = option(
        None, "Run this many engines, as Ray actors.", minimum=1, maximum=4096, changes_results=False
    )
    ray_address: str | None = option(
        None,
        "The Ray cluster for --workers; a private local one if left out.",
        metavar="ADDRESS",
        changes_results=False,
    )
    part: str | None = option(
        None,
        "Run only this slice of the job, into the common output.",
        parse=_parse_part,
        metavar="I/N",
        changes_results=False,
    )

    def __post_init__(self) -> None:
        if self.ray_address is None:
            return
        if self.workers is None:
            raise Refused("--ray-address needs --workers")
        match = _ADDRESS.fullmatch(self.ray_address)
        if not match or int(match["port"] or 0) > 65_535:
            raise Refused(f"--ray-address must be HOST:PORT or auto, not {self.ray_address!r:.80}")

    def span(self, rows: int) -> range:
        """The rows of a job that this command is to run."""
        index, count = map(int, (self.part or "1/1").split("/"))
        return range(rows * (index - 1) // count, rows * index // count)


def check_scoring(decoding: Mapping[str, Any]) -> None:
    if unused := [name for name in decoding if name != "logprobs"]:
        raise Refused(f"{flag(unused[0])} cannot be used in scoring, which generates nothing")


GROUPS = (JobOptions, Prompting, Decoding, EngineOptions, ScaleOptions)


@dataclass(frozen=True)
class Options:
    """All the options of a job. Decoding stays as given until the checkpoint's defaults are known."""

    job: JobOptions = field(default_factory=JobOptions)
    prompting: Prompting = field(default_factory=Prompting)
    decoding: Mapping[str, Any] = field(default_factory=dict)
    engine: EngineOptions = field(default_factory=EngineOptions)
    scale: ScaleOptions = field(default_factory=ScaleOptions)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Check options given by name, each alone and all together, without touching the model."""
        job, prompting, decoding, engine, scale = parse(given, *GROUPS)
        if "continuation" in job:
            check_scoring(decoding)
        if Decoding.resolve(decoding).choice and "turns" in job:
            raise Refused("--choice cannot be used with --turns")
        return cls(
            JobOptions(**job),
            Prompting(**prompting),
            decoding,
            EngineOptions(**engine),
            ScaleOptions(**scale),
        )
