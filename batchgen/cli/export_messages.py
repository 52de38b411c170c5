"""`batchgen export --as messages` gives each chat with its answer, in the form that trainers take.

An output does not store its prompts, so they are built again from the job's settings and its input's rows.
"""

import base64
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from batchgen.core.chats import (
    Message,
    image_parts,
    is_chat,
    read_messages,
    read_tools,
    texts_of,
    with_image_parts,
    with_images,
    with_system,
)
from batchgen.core.errors import Refused, RowError
from batchgen.core.image_sources import image_source, read_image_file
from batchgen.core.options import JobOptions, Options, Prompting
from batchgen.core.plurals import counted
from batchgen.core.records import Row, own_options
from batchgen.inputs import column_names
from batchgen.inputs.batch import RowBatch
from batchgen.inputs.column_types import to_json
from batchgen.inputs.prompt_formats import PromptFormat
from batchgen.inputs.source import Source, identify
from batchgen.inputs.urls import is_url
from batchgen.job import identity
from batchgen.job.definition import kept_columns
from batchgen.outputs.columns import input_names
from batchgen.outputs.reader import Output
from batchgen.text.reasoning_markers import SPELLINGS

Group = TypeVar("Group", JobOptions, Prompting)
Values = Mapping[str, Any]
_BATCH_ROWS, _BATCH_ROWS_WITH_IMAGES = 256, 16
_EMBEDDED_IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
# With this in a file's metadata, `datasets` decodes the images.
_IMAGES_FEATURE = {"info": {"features": {"images": {"feature": {"_type": "Image"}, "_type": "List"}}}}
_PLAIN_MESSAGE = pa.struct({"role": pa.string(), "content": pa.string()})
_ANSWER_FIELDS = ("text", "finish_reason", "turn", "reasoning", "tool_calls")


class ChatExport:
    """The chats of a job. Constructing it reads them once, to count them and to settle `schema`.

    With `embeds_images`, an image is stored as `datasets` stores one. Otherwise it is a path or a data: URL.
    """

    def __init__(self, output: Output, embeds_images: bool) -> None:
        manifest = output.manifest
        if output.manifest_error:
            raise Refused(f"--as messages needs the job's settings, and {output.manifest_error}")
        if manifest.settings.get("text"):
            raise Refused("--as messages needs chats, and this job scored whole texts")
        self._output, self._embeds_images = output, embeds_images
        self._options = Options(_stored(JobOptions, manifest.settings), _stored(Prompting, manifest.settings))
        explode = self._options.job.explode
        explode = explode and column_names.match(explode, manifest.input_schema.names)
        self._source = self._original_input() or Source([], [], manifest.input_schema, explode)
        legacy = manifest.checkpoint_rules == 1
        self._format = PromptFormat(self._source.schema, self._options, lambda notice: None, legacy)
        self._left_out: Counter[str] = Counter()
        self._count = 0
        self.schema = self._find_schema()

    def batches(self) -> Iterator[pa.RecordBatch]:
        chats = self._chats(Counter())
        has_images = "images" in self.schema.names
        while rows := list(islice(chats, _BATCH_ROWS_WITH_IMAGES if has_images else _BATCH_ROWS)):
            arrays = [_array([row[field.name] for row in rows], field.type) for field in self.schema]
            yield pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    @property
    def report(self) -> str:
        """How many chats there are, and how many were left out for each reason."""
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self._left_out.items() if count)
        return counted(self._count, "chat") + (f"; left out: {reasons}" if reasons else "")

    def _find_schema(self) -> pa.Schema:
        """A struct would pad each message with the others' keys, so only the plainest messages get one."""
        is_plain, used = True, set()
        for chat in self._chats(self._left_out):
            self._count += 1
            is_plain = is_plain and all(map(_is_plain, chat["messages"]))
            used |= {name for name, value in chat.items() if value}
        optional = {
            "images": pa.list_(_EMBEDDED_IMAGE if self._embeds_images else pa.string()),
            "tools": pa.list_(pa.json_()),
            "chat_template_kwargs": pa.json_(),
        }
        return pa.schema(
            {
                "messages": pa.list_(_PLAIN_MESSAGE if is_plain else pa.json_()),
                **{name: kind for name, kind in optional.items() if name in used},
                "row_index": pa.int64(),
                "completion_index": pa.int32(),
            },
            {"huggingface": to_json(_IMAGES_FEATURE)} if "images" in used and self._embeds_images else None,
        )

    def _chats(self, left_out: Counter[str]) -> Iterator[dict[str, Any]]:
        for row, completions in self._rows_with_completions():
            left_out["failed"] += not completions
            for index, answers in enumerate(_samples(completions)):
                if any(each["finish_reason"] == "length" for each in answers):
                    left_out["cut off"] += 1
                    continue
                try:
                    chat = _chat(row, answers, self._options.prompting)
                    chat["images"] = [self._image(each, row.folder) for each in chat["images"]]
                except RowError as error:
                    left_out[f"that cannot be a chat ({error.code})"] += 1
                else:
                    yield chat | {"row_index": row.index, "completion_index": index}

    def _image(self, value: Any, folder: str | None) -> Any:
        source = image_source(value, folder, "an image")
        if isinstance(source, Path) and not (source.is_absolute() or self._source.files):
            raise Refused(f"--as messages cannot find the image {source} without {self._lost_input}")
        content = read_image_file(source) if isinstance(source, Path) else source
        if self._embeds_images:
            return {"bytes": content, "path": source.name if isinstance(source, Path) else None}
        if isinstance(source, Path):
            return str(source.absolute())
        return f"data:image/*;base64,{base64.b64encode(content).decode()}"

    @property
    def _lost_input(self) -> str:
        path = self._output.manifest.inputs[0].path
        return f"the input {path}, which is changed or not here; run export where the job ran"

    def _rows_with_completions(self) -> Iterator[tuple[Row, list[Values]]]:
        originals = self._original_rows()
        for table in self._output.in_order():
            for batch in table.to_batches(_BATCH_ROWS):
                indices = batch["row_index"].to_pylist()
                if self._source.files:  # an unfinished job lacks some of the input's rows
                    rows = [next(row for row in originals if row.index == index) for index in indices]
                else:
                    rows = list(self._format.rows(0, self._copied_columns(batch), range(len(batch))))
                for row, index, each in zip(rows, indices, _answers(batch["completions"]), strict=True):
                    yield replace(row, index=index), each

    def _original_input(self) -> Source | None:
        """Open the input if it is still on this machine, and unchanged.

        It is preferred to the output's copy, which may lack columns, and has 1.0 where a cell had 1.
        """
        manifest = self._output.manifest
        if not any(is_url(each.path) for each in manifest.inputs):
            with suppress(Refused):
                found = identify([each.path for each in manifest.inputs])
                identity.check_input(found, manifest, self._output.folder)
                return Source.resume(
                    found, manifest, replace(self._options.job, limit=0), lambda notice: None
                )
        return None

    def _original_rows(self) -> Iterator[Row]:
        for start, chunk in self._source.chunks(self._format.columns, 0, self._source.rows):
            yield from self._format.rows(start, chunk, range(len(chunk)))

    def _copied_columns(self, batch: pa.RecordBatch) -> RowBatch:
        """Return the output's copies of the columns that prompts need, under their names in the input."""
        job, copied = self._options.job, input_names(batch.schema)
        kept = kept_columns(self._source.schema.names, job.keep, job.drop)
        kept = kept if len(kept) == len(copied) else copied  # a batch file's ids are kept in any case
        if lacking := [name for name in self._format.columns if name not in kept]:
            raise Refused(
                f"--as messages needs the column {lacking[0]!r}, which the job did not keep, "
                f"from {self._lost_input}"
            )
        return RowBatch(batch.select(copied).rename_columns(kept))


def _stored(group: type[Group], settings: Values) -> Group:
    """Return a group of options as a manifest stores it. They were checked when the job began."""
    return group(
        **{
            each.name: settings[each.name]
            for each in fields(group)
            if settings.get(each.name) not in (None, [])
        }
    )


def _answers(completions: pa.ListArray) -> list[list[Values]]:
    """Return each row's completions without their token ids and log-probabilities, which are far larger."""
    items = completions.flatten()
    names = [name for name in _ANSWER_FIELDS if items.type.get_field_index(name) >= 0]
    values = iter(pa.StructArray.from_arrays([items.field(name) for name in names], names).to_pylist())
    return [list(islice(values, length)) for length in completions.value_lengths().to_pylist()]


def _samples(completions: list[Values]) -> Iterable[list[Values]]:
    """Group a row's completions by sample. A conversation has one for each turn, stored turn by turn."""
    count = sum(not each.get("turn") for each in completions)
    return (completions[sample::count] for sample in range(count))


def _chat(row: Row, answers: list[Values], job: Prompting) -> dict[str, Any]:
    """Return one sample's chat, with the tools and the template's variables under which it was generated."""
    if row.error:
        raise row.error
    own = own_options(row.options)
    if own.get("chat") is False:
        job = Prompting(prefill=job.prefill)
    variables = {**job.chat_option, **own.get("chat_option", {})}
    variables |= {name: own[name] for name in own.keys() & {"reasoning_effort"}}
    tools = own.get("tools") or row.tools or job.tools or variables.pop("tools", None)
    continues = not variables.pop("add_generation_prompt", False)
    continues = variables.pop("continue_final_message", continues)
    prompts = row.prompt if row.is_conversation and isinstance(row.prompt, list) else [row.prompt]
    messages: list[Message] = []
    for prompt, answer in zip(prompts, answers, strict=True):
        if not (isinstance(prompt, str) or is_chat(prompt)):
            raise RowError("token ids", "the prompt is token ids")
        messages += (
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else read_messages(prompt)
        )
        if answer is answers[0]:
            messages = with_images(messages, row.images)
        begun = own.get("prefill", row.prefill) or ""
        if continues and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
            begun = "".join(texts_of(messages.pop()))
        messages.append(_answer(begun, answer))
    return {
        "messages": with_image_parts(with_system(job.system, messages), lambda part: {"type": "image"}),
        "images": [part["image"] for part in image_parts(messages)],
        "tools": [] if own.get("tool_choice", job.tool_choice) == "none" else read_tools(tools) or [],
        "chat_template_kwargs": variables,
    }


def _answer(begun: str, completion: Values) -> Message:
    """Return the assistant's message. `begun` is the part of it that the prompt already had."""
    reasoning = completion.get("reasoning")
    if reasoning is not None:  # so `begun` ended inside the reasoning
        for spelling in SPELLINGS:
            begun = begun.lstrip().removeprefix(spelling.start + spelling.heading)
        begun, reasoning = "", f"{begun.strip()} {reasoning}".strip()
    message = {
        "role": "assistant",
        "content": begun + completion["text"],
        "reasoning_content": reasoning or None,
        "tool_calls": completion.get("tool_calls"),
    }
    return read_messages([message])[0]


def _is_plain(message: Message) -> bool:
    return message.keys() == {"role", "content"} and isinstance(message["content"], str)


def _array(values: list[Any], kind: pa.DataType) -> pa.Array:
    if kind == pa.json_():
        return pa.array(map(to_json, values), pa.string()).cast(kind)
    if kind == pa.list_(pa.json_()):
        return pa.array([list(map(to_json, each)) for each in values], pa.list_(pa.string())).cast(kind)
    return pa.array(values, kind)
