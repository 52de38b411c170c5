"""A damaged request of any provider fails its row or is read, and no unknown field or text gets lost."""

import copy
import json

import pyarrow as pa
from fuzzing import json_value, mutated, text

from batchgen.core.chats import texts_of
from batchgen.core.options import Options
from batchgen.inputs.batch import RowBatch
from batchgen.inputs.column_types import json_field
from batchgen.inputs.prompt_formats import PromptFormat
from sample_requests import GEMINI_SCHEMA, LINES, SCHEMA, TOOLS

# Fields that the sample requests lack, from all providers.
MORE = {
    "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    "tool_choice": {
        "type": "allowed_tools",
        "allowed_tools": {"mode": "auto", "tools": TOOLS},
        "tools": TOOLS,
    },
    "generationConfig": {
        "responseMimeType": "text/x.enum",
        "responseSchema": GEMINI_SCHEMA | {"enum": ["1"], "propertyOrdering": ["city"], "anyOf": [{}]},
        "thinkingConfig": {"thinkingBudget": 0, "thinkingLevel": "LOW"},
    },
    "toolConfig": {"functionCallingConfig": {"mode": "any", "allowedFunctionNames": ["weather"]}},
    "outputConfig": {"textFormat": {"structure": {"jsonSchema": {"schema": json.dumps(SCHEMA)}}}},
    "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
    "structured_outputs": {"choice": ["a"], "regex": "a"},
    "prompt": ["a"],
    "inputText": "a",
    "include": ["a"],
    "thinking": {"type": "enabled"},
    "n": 2,
    "logprobs": True,
    "top_logprobs": 1,
    "use_beam_search": True,
    "chat_template_kwargs": {"a": 1},
    "logit_bias": {"5": 1},
    "stop_token_ids": [5],
}


def check(rng):
    line = json.loads(json.dumps(LINES[rng.choice(list(LINES))]))
    column = next(name for name, value in line.items() if isinstance(value, dict))
    schema = pa.schema([json_field(name) for name in line])
    if "anthropic_version" not in line[column] and column == "request":
        schema = pa.schema([json_field(column)])
    reader = PromptFormat(schema, Options(), lambda notice: None)

    def read(body):
        batch = RowBatch(pa.record_batch({"": pa.nulls(1)}), records=[line | {column: body}])
        [row] = reader.rows(0, batch, [0])
        return row

    question = f"Rome{text(rng)}"
    body = json.loads(json.dumps(line[column]).replace('"And Rome?"', json.dumps(question)))
    assert texts_of(read(body).prompt[-1]) == [question]
    assert "never_heard_of" in read(body | {"never_heard_of": rng.choice([0, "", [], {}])}).error.message

    for name in rng.sample(list(MORE), rng.randint(0, 2)):
        body[name] = copy.deepcopy(MORE[name])
    for _ in range(rng.randint(0, 3)):
        _damage(rng, body)
    row = read(body)
    if row.error:
        assert row.error.code in ("malformed", "unsupported") and len(row.error.message) < 300, row.error
    else:
        json.dumps([row.prompt, row.options])


def _damage(rng, body):
    """Replace, rename, remove or misspell a value anywhere in the request."""
    places = list(_places(body))
    if not places:
        return
    holder, key = rng.choice(places)
    action = rng.randrange(5)
    if action == 0:
        del holder[key]
    elif action == 1 and isinstance(holder, dict):
        holder[str(rng.choice(places)[1])] = holder.pop(key)
    elif action == 2 and isinstance(holder[key], str):
        holder[key] = mutated(rng, holder[key])
    elif action == 3:
        other, its_key = rng.choice(places)
        holder[key] = copy.deepcopy(other[its_key])
    else:
        holder[key] = json_value(rng, 2)


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
