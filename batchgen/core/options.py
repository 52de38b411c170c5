"""Defines every option once, for command-line flags, job files and Python's keyword arguments.

A pickled `MapStep` refers to these classes and their fields by name, so renaming one breaks old pickles.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from batchgen.core.errors import Refused
from batchgen.core.option_files import Entries, parse_entries, parse_schema
from batchgen.core.option_parsing import flag, option, parse, parse_size
from batchgen.core.prompt_files import (
    TemplateFile,
    parse_chat_template,
    parse_template,
    parse_template_file,
    parse_tools,
)
from batchgen.core.token_options import parse_logit_bias, parse_stop_tokens

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MAX_SAMPLES = 100_000
MAX_BEAM = 512
MAX_LOGPROBS = 100


@dataclass(frozen=True)
class Prompting:
    """The options that control how a row's prompt becomes tokens."""

    system: str | None = option(None, "Add this system message to every chat that has none.")
    chat: bool | None = option(
        None, "Apply the model's chat template to text prompts. This is the default if it has one."
    )
    chat_option: Mapping[str, Any] = option({}, "Pass a variable to the chat template.", metavar="KEY=VALUE")
    reasoning_effort: Literal["low", "medium", "high"] | None = option(
        None, "Ask the model to think this much, if its chat template has such a setting, as gpt-oss's does."
    )
    truncate: Literal["left", "right"] | None = option(
        None, "Shorten a prompt that is too long from this side. Without this, its row fails."
    )
    prefill: str | None = option(
        None, "Begin each answer with this text, which may have column names in braces."
    )
    chat_template: str | None = option(
        None,
        "Use this Jinja file as the chat template, or the model's template of this name.",
        parse=parse_chat_template,
        metavar="FILE|NAME",
    )
    tools: str | None = option(  # as JSON text
        None,
        "Offer the tools in this JSON file to every chat that has none of its own.",
        parse=parse_tools,
        in_job_file=("string", "array"),
        metavar="FILE",
    )
    tool_choice: str = option(
        "auto",
        "With auto the model may call tools, and with none it is not shown them. "
        "With required it must call one, and with a tool's name it must call that one.",
        metavar="MODE|NAME",
    )
    image_pixels: int | None = option(
        None, "Scale larger images down to this many pixels.", minimum=1, metavar="N"
    )

    @property
    def offered_tools(self) -> str | None:
        """The tools that the model is shown."""
        return None if self.tool_choice == "none" else self.tools

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")


PROMPT_LIMITS = ("truncate", "max_length")  # These may change with --retry-errors.
SAMPLING_ONLY = ("temperature", "top_p", "top_k", "min_p")
BEAMS_ONLY = ("length_penalty", "early_stopping")
PROCESSORS = ("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "bad_word")
CONSTRAINTS = ("choice", "choices_file", "regex", "json_schema")
# These are not allowed with a constraint, which decides the end itself.
ENDINGS = ("stop", "stop_token_id", "min_tokens", "ignore_eos")


@dataclass(frozen=True)
class Decoding:
    """The options that control how tokens are chosen. `resolve` fills in the model's defaults."""

    n: int = option(
        1,
        "Return this many completions for each row: samples, or with --beam the best beams.",
        minimum=1,
        maximum=MAX_SAMPLES,
    )
    beam: int = option(
        1, "Run a beam search of this width. 1 turns beam search off.", minimum=1, maximum=MAX_BEAM
    )
    max_tokens: int = option(256, "Generate at most this many tokens for each completion.", minimum=1)
    min_tokens: int = option(0, "Generate at least this many tokens before a completion may end.", minimum=0)
    temperature: float = option(
        0.0,
        "Sample at this temperature. 0 always picks the most likely token.",
        minimum=0,
        maximum=100,
        from_model=True,
    )
    top_p: float = option(
        1.0,
        "Sample from the most likely tokens whose probabilities add up to this.",
        exclusive_minimum=0,
        maximum=1,
        from_model=True,
    )
    top_k: int = option(
        0, "Sample from this many of the most likely tokens. 0 allows all tokens.", minimum=0, from_model=True
    )
    min_p: float = option(
        0.0,
        "Exclude tokens whose probability is below this fraction of the most likely token's.",
        minimum=0,
        maximum=1,
        from_model=True,
    )
    repetition_penalty: float = option(
        1.0,
        "Penalize tokens that occur in the prompt or the completion. 1 means no penalty.",
        minimum=0.01,
        maximum=100,
        from_model=True,
    )
    presence_penalty: float = option(
        0.0,
        "Subtract this from the logit of each token that has already been generated.",
        minimum=-100,
        maximum=100,
    )
    frequency_penalty: float = option(
        0.0,
        "Subtract this from a token's logit once for each time it has been generated.",
        minimum=-100,
        maximum=100,
    )
    logit_bias: Mapping[str, float] = option(
        {},
        "Add X to the logit of a token, which is given as its id or as its text.",
        parse=parse_logit_bias,
        in_job_file=("object", "array", "string"),
        metavar="TOKEN=X",
    )
    bad_word: tuple[str, ...] = option((), "Never generate the tokens of this word or phrase.")
    length_penalty: float = option(
        1.0,
        "Rank beams by their log-probability divided by their length to this power.",
        minimum=-8,
        maximum=8,
    )
    early_stopping: Literal["true", "false", "never"] = option(
        "false",
        "End a beam search once --beam beams have finished (true), once a better one is unlikely (false), "
        "or once a better one is impossible (never).",
    )
    stop: tuple[str, ...] = option((), "End a completion at this text, which is not included in it.")
    stop_token_id: tuple[int, ...] = option(
        (),
        "End a completion at the token with this id, which is not included in its text.",
        parse=parse_stop_tokens,
        in_job_file=("integer", "array"),
        metavar="N",
    )
    ignore_eos: bool = option(False, "Keep generating after the model's end-of-sequence token.")
    seed: int = option(
        0, "Seed the sampling. The same seed gives the same samples.", minimum=-(2**63), maximum=2**64 - 1
    )
    logprobs: int | None = option(
        None,
        "Store the log-probability of each token, and of the K most likely tokens at its position.",
        metavar="K",
        minimum=0,
        maximum=MAX_LOGPROBS,
    )
    choice: tuple[str, ...] = option(
        (), "Answer with one of these labels, and store the probability of each.", heading="Constraints"
    )
    choices_file: Entries | None = option(  # noqa: RUF009
        None,
        "Answer with one line of this file. With --beam, search for the most likely lines.",
        parse=parse_entries,
        in_job_file=("string", "array"),
        metavar="FILE",
        heading="Constraints",
    )
    regex: str | None = option(
        None, "Make the whole answer match this regular expression.", heading="Constraints"
    )
    json_schema: str | None = option(
        None,
        "Answer with JSON that is valid under this JSON Schema.",
        parse=parse_schema,
        in_job_file=("string", "object"),
        metavar="FILE",
        heading="Constraints",
    )

    @classmethod
    def resolve(cls, given: Mapping[str, Any], model_defaults: Mapping[str, Any] | None = None) -> Self:
        """Return the settings to use: the given options, then the checkpoint's defaults, then ours."""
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
        if "" in self.bad_word:
            raise Refused("--bad-word cannot be empty")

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
        """Refuse if any of the named options differs from its default."""
        for name in names:
            if getattr(self, name) != getattr(Decoding, name):
                raise Refused(f"{flag(name)} {reason}")


@dataclass(frozen=True)
class EngineOptions:
    """The options that choose the model and control how the engine runs it."""

    model: str = option(
        DEFAULT_MODEL,
        "Load this model from the Hugging Face hub or a local folder. $BATCHGEN_MODEL sets the default.",
        variable="BATCHGEN_MODEL",
    )
    revision: str | None = option(None, "Load this branch, tag or commit of the model.")
    device: str = option("auto", "Run on this device: cpu, cuda or cuda:N.", changes_results=False)
    dtype: Literal["auto", "float32", "bfloat16", "float16", "int16"] = option(
        "auto",
        "Compute in this type. auto uses the checkpoint's type if the hardware supports it, "
        "and otherwise float16 on a GPU, int16 on an x86 CPU, or float32.",
    )
    quantize: Literal["fp8", "int8", "int4"] | None = option(
        None,
        "Round the layers' weights at loading. fp8 computes in FP8 on a GPU, and int8 in int8 on an x86 "
        "CPU. int4 saves the most memory, on either.",
    )
    kv_dtype: Literal["auto", "fp8"] = option(
        "auto", "Store the KV cache in this type. auto uses that of --dtype, or float16 with int16."
    )
    kv_cache: int | None = option(
        None,
        "Give the KV cache this much memory, such as 64MiB. By default it is sized from free memory.",
        parse=parse_size,
        metavar="SIZE",
        changes_results=False,
    )
    max_length: int | None = option(
        None, "Allow at most this many tokens in a prompt and its completion together.", minimum=2
    )
    block_size: int = option(
        16,
        "Store this many tokens in each block of the KV cache.",
        minimum=1,
        maximum=1024,
        changes_results=False,
    )
    preemption: Literal["auto", "recompute", "swap"] = option(
        "auto",
        "When the KV cache is full, recompute a preempted row later, or swap its blocks to host memory.",
        changes_results=False,
    )
    swap_space: int | None = option(
        None,
        "Use this much host memory for swapped blocks, such as 4GiB.",
        parse=parse_size,
        metavar="SIZE",
        changes_results=False,
    )
    prefix_sharing: bool = option(
        True, "Compute a prefix that several prompts share only once.", changes_results=False
    )
    tensor_parallel: int = option(
        1, "Split the model over this many devices.", minimum=1, maximum=64, changes_results=False
    )
    speculate: bool = option(
        False,
        "Use prompt-lookup speculative decoding while few rows are running. It speeds up answers that copy "
        "from the prompt.",
        changes_results=False,
    )
    model_impl: Literal["auto", "native", "transformers"] = option(
        "auto",
        "Run the model with batchgen's own decoder (native) or with transformers' layers, which is slower. "
        "auto uses the decoder if it knows the model's family.",
    )
    deterministic: bool = option(
        False,
        "Give a row the same tokens and log-probabilities, bit for bit, whatever else runs with it. "
        "It is somewhat slower.",
    )

    def __post_init__(self) -> None:
        if self.swap_space is not None and self.preemption == "recompute":
            raise Refused("--swap-space cannot be used with --preemption recompute, which never swaps")


@dataclass(frozen=True)
class JobOptions:
    """The options that control how the input is read and where the output goes."""

    column: str | None = option(
        None, "Read prompts from this column. By default the column is detected.", metavar="COLUMN"
    )
    template: str | list[Any] | None = option(  # noqa: RUF009
        None,
        "Build each prompt from this text, with column names in braces: 'Review: {text}'.",
        parse=parse_template,
        in_job_file=("string", "array"),
    )
    template_file: TemplateFile | None = option(  # noqa: RUF009
        None,
        "Read --template from this file. A .json file holds a list of messages, such as few-shot turns.",
        parse=parse_template_file,
        in_job_file=("string",),
        metavar="FILE",
        changes_results=False,  # `template` takes its contents
    )
    image: tuple[str, ...] = option(
        (), "Put the images in this column before the text of the last user message.", metavar="COLUMN"
    )
    turns: str | None = option(
        None,
        "Read a list of user turns from this column, and answer them one after another.",
        metavar="COLUMN",
    )
    continuation: str | None = option(
        None, "Score the text, or each of the texts, in this column instead of generating.", metavar="COLUMN"
    )
    text: str | None = option(
        None, "Score each whole text in this column, of any length, instead of generating.", metavar="COLUMN"
    )
    stride: int | None = option(
        None,
        "With --text, begin a window of --max-length tokens this often. The default is half a window.",
        minimum=1,
    )
    row_options: str | None = option(
        None, "Override the decoding options for each row with the object in this column.", metavar="COLUMN"
    )
    explode: str | None = option(
        None, "Make a separate row from each item of this list column.", metavar="COLUMN"
    )
    header: bool = option(True, "Take the first row of a CSV or TSV file as the names of its columns.")
    quoting: Literal["auto", "csv", "none"] = option(
        "auto", "Say whether quotes in a CSV or TSV file enclose cells (csv) or are part of the text (none)."
    )
    key: str | None = option(
        None,
        "Derive each row's random numbers from its value in this unique column, and not from its position.",
        metavar="COLUMN",
    )
    limit: int | None = option(None, "Process only the first N rows.", minimum=0, changes_results=False)
    output: str | None = option(
        None,
        "Write to this folder. The default is ./STEM-completions, where STEM is the input's name.",
        metavar="FOLDER",
        changes_results=False,
    )
    format: Literal["arrow", "parquet"] = option("arrow", "Write the shards in this format.")
    parse: bool = option(
        False, "Add the column parsed: the answer to --json-schema as a typed value.", heading="Constraints"
    )
    keep: tuple[str, ...] = option((), "Copy only these input columns to the output.", metavar="COLUMN")
    drop: tuple[str, ...] = option((), "Leave this input column out of the output.", metavar="COLUMN")
    mirror: str | None = option(
        None,
        "Copy each shard to this fsspec URL, and resume from there.",
        metavar="URL",
        changes_results=False,
    )
    overwrite: bool = option(False, "Delete an earlier job in the output folder.", changes_results=False)
    update: bool = option(
        False,
        "If the input or the options have changed, keep the results that still hold and generate the rest.",
        changes_results=False,
    )
    reuse: tuple[str, ...] = option(
        (),
        "Take the results that hold from another job's output, which is only read.",
        metavar="OUTPUT",
        changes_results=False,
    )
    retry_errors: bool = option(
        False,
        "Run the failed rows again. --truncate and --max-length may differ from the first run.",
        changes_results=False,
    )

    def __post_init__(self) -> None:
        for exclusive in (
            ("column", "template", "template_file", "turns", "text"),
            ("continuation", "text"),
            ("text", "row_options"),
            ("text", "image"),
            ("continuation", "turns"),
            ("continuation", "row_options"),
            ("keep", "drop"),
            ("overwrite", "retry_errors"),
            ("overwrite", "update"),
        ):
            used = [flag(name) for name in exclusive if getattr(self, name) != getattr(JobOptions, name)]
            if len(used) > 1:
                raise Refused(f"{used[0]} and {used[1]} cannot be used together")
        if self.template_file is not None:
            object.__setattr__(self, "template", self.template_file.template)
            object.__setattr__(self, "template_file", None)
        if self.stride is not None and self.text is None:
            raise Refused("--stride needs --text")
        for name in ("column", "continuation", "text", "key", "output", "mirror"):
            if getattr(self, name) == "":
                raise Refused(f"{flag(name)} cannot be empty")
        if "" in self.reuse:
            raise Refused("--reuse cannot be empty")
        if "://" in (self.output or ""):
            raise Refused("--output must be a local folder; use --mirror to copy it to a URL")

    @property
    def is_scoring(self) -> bool:
        return self.continuation is not None or self.text is not None


_ADDRESS = re.compile(r"auto|([\w-]{1,63}(\.[\w-]{1,63})*|\[[\w:.]+\]):(?P<port>[0-9]{1,5})", re.ASCII)


def _parse_part(value: Any) -> str:
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", str(value).strip())
    if not match or int(match[2]) < max(int(match[1]), 1):
        raise ValueError("I/N with I at most N, such as 2/8")
    # Part 0 means part N, so that a cluster's job array covers every part whether it counts from 0 or from 1.
    return f"{int(match[1]) or int(match[2])}/{int(match[2])}"


@dataclass(frozen=True)
class ScaleOptions:
    """The options that spread a job over several processes or machines. None of them changes results."""

    workers: int | None = option(
        None, "Run this many engines, as Ray actors.", minimum=1, maximum=4096, changes_results=False
    )
    ray_address: str | None = option(
        None,
        "Run the workers on this Ray cluster. By default a private local one is started.",
        metavar="ADDRESS",
        changes_results=False,
    )
    part: str | None = option(
        None,
        "Run only part I of N of the job. All parts write to the same output folder.",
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
        """Return the rows that this run is responsible for, in a job of `rows` rows."""
        index, count = map(int, (self.part or "1/1").split("/"))
        return range(rows * (index - 1) // count, rows * index // count)


def check_scoring(decoding: Mapping[str, Any]) -> None:
    """Refuse the decoding options that have no meaning when text is scored and not generated."""
    if unused := [name for name in decoding if name != "logprobs"]:
        raise Refused(f"{flag(unused[0])} cannot be used in scoring, which generates nothing")


def check_forced_call(decoding: Mapping[str, Any]) -> None:
    """Refuse the options that conflict with a `--tool-choice` that forces a call."""
    for name in (*CONSTRAINTS, *ENDINGS):
        if decoding.get(name):
            raise Refused(f"{flag(name)} cannot be used with a --tool-choice that forces a call")


GROUPS = (JobOptions, Prompting, Decoding, EngineOptions, ScaleOptions)


@dataclass(frozen=True)
class Options:
    """All the options of a job.

    `decoding` holds only the options that were given, because the defaults of the others depend on the
    checkpoint. `Decoding.resolve` completes it.
    """

    job: JobOptions = field(default_factory=JobOptions)
    prompting: Prompting = field(default_factory=Prompting)
    decoding: Mapping[str, Any] = field(default_factory=dict)
    engine: EngineOptions = field(default_factory=EngineOptions)
    scale: ScaleOptions = field(default_factory=ScaleOptions)
    parse_calls: bool = True  # if not, tool calls stay in the text, as the output has no field for them
    has_images: bool | None = None  # whether any row has one, if the rows are known beforehand
    needs_images: bool = False  # every row has one, so a model that takes none is refused, as for --image

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Check the given options, each alone and in combination, without reading the model."""
        job, prompting, decoding, engine, scale = parse(given, *GROUPS)
        if "continuation" in job or "text" in job:
            check_scoring(decoding)
        if "text" in job:
            if unused := [name for name, value in prompting.items() if (name, value) != ("chat", False)]:
                raise Refused(f"{flag(unused[0])} cannot be used with --text, which scores texts as they are")
            prompting["chat"] = False
        if job.get("parse") and "json_schema" not in decoding:
            raise Refused("--parse needs --json-schema, which gives the type of the result")
        if Decoding.resolve(decoding).choice and "turns" in job:
            raise Refused("--choice cannot be used with --turns")
        if Prompting(**prompting).forces_call:
            check_forced_call(decoding)
            if "continuation" in job:
                raise Refused("--tool-choice cannot force a call in scoring, which generates nothing")
        return cls(
            JobOptions(**job),
            Prompting(**prompting),
            decoding,
            EngineOptions(**engine),
            ScaleOptions(**scale),
        )
