"""Finds the signs, in a job's options and columns, that the model will not see what the user meant."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from batchgen.core.options import Decoding, Options
from batchgen.inputs import column_names
from batchgen.inputs.template import MessagesTemplate, Template, columns_in_braces, foreign_places

# Columns that look like part of a prompt, each with the way to use it. `{}` stands for its name in braces.
_PROMPT_PARTS = {
    **dict.fromkeys(("system", "system_prompt"), "put {} in a system message of a --template-file"),
    **dict.fromkeys(("context", "documents"), "put {} in --template"),
    **dict.fromkeys(("tools", "functions"), "a chat's tools are read from a column 'tools' of JSON lists"),
    **dict.fromkeys(("image", "images"), "to show its images to the model, name it in --image"),
}


def find(
    schema: pa.Schema, options: Options, used: list[str], templates: Sequence[Template | MessagesTemplate]
) -> Iterator[str]:
    """Yield the notices for a job whose prompts read the columns in `used`."""
    for field in schema if options.job.text is None else ():
        advice = _PROMPT_PARTS.get(column_names.folded(field.name))
        if advice and field.name not in used and field.type != pa.null():
            yield f"column {field.name!r} is not part of the prompt: {advice.format(f'{{{field.name}}}')}"
    for template in templates:
        for source in template.sources:
            for place, column in foreign_places(source, schema.names):
                yield f"{place:.80} in the template does not give the plain value; write {{{column}}}"
    for column in columns_in_braces(options.prompting.system or "", schema.names):
        yield (
            f"{{{column}}} in --system is sent as it is; to insert the column, put the system message "
            "in a --template-file"
        )
    explodes_samples = column_names.folded(options.job.explode or "") == "completions"
    if explodes_samples and "completion" in map(column_names.folded, used):
        yield (
            "with --explode completions, {completion} is the first sample in every row; "
            "{completions.text} is the row's own"
        )


def for_request(options: Mapping[str, Any]) -> Iterator[str]:
    """Yield the notices for a request of a batch file, given its options together with the job's."""
    if "temperature" not in options and options.get("beam", 1) == 1:
        yield (
            "some requests set no temperature: the provider would sample at 1, but here the model's default "
            "applies, which may be greedy; pass --temperature 1 to do the same"
        )
    if "max_tokens" not in options:
        yield (
            f"some requests set no token limit, so their answers are cut off at {Decoding.max_tokens} "
            "tokens, which the provider would not do; pass --max-tokens to change that"
        )
