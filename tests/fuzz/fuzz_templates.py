"""A template is filled as it was written, or refused. A value in it is never read as a template."""

import json
import re

import pyarrow as pa
from fuzzing import json_value, mutated, text

from batchgen.core.errors import Refused, RowError
from batchgen.inputs.column_types import json_field
from batchgen.inputs.template import Template, columns_in_braces, foreign_places

SCHEMA = pa.schema(
    [("text", pa.string()), ("Two Words", pa.string()), ("tags", pa.list_(pa.string())), json_field("any")]
)
LITERALS = ['{"a": 1}', "{}", "{1,2}", "} {\n", "{{ 1 }}", "{text:.2}", "\\boxed{ }", "%s", "é"]
ESCAPE = re.compile(r"\{\{[^\W\d][\w-]*(?:\.[\w-]+)*\}\}")


def check(rng):
    row = {
        "text": text(rng) + "{text}",
        "Two Words": text(rng),
        "tags": [text(rng)],
        "any": [json_value(rng)],
    }
    places = {
        "{text}": row["text"],
        "{two_words}": row["Two Words"],
        "{tags.-1}": row["tags"][0],
        "{any}": json.dumps(row["any"], ensure_ascii=False),
        "{{text}}": "{text}",
        **{each: each for each in LITERALS},
    }
    pieces = rng.choices(list(places), k=rng.randint(0, 6))
    source = " ".join(pieces)
    assert Template(source, SCHEMA).fill(row) == " ".join(map(places.get, pieces)), source

    source = mutated(rng, source) + rng.choice(
        ["", "{any.0.a}", "{tags.9}", "{" * 3000, "{a" * 3000, "{{ a" * 3000]
    )
    assert {column for _, column in foreign_places(source, SCHEMA.names)} <= set(SCHEMA.names)
    assert set(columns_in_braces(source, SCHEMA.names)) <= set(SCHEMA.names)
    try:
        template = Template(source, SCHEMA)
        filled = template.fill(row)
    except (Refused, RowError) as error:
        assert str(error)
    else:
        assert template.references or len(filled) == len(source) - 2 * len(ESCAPE.findall(source)), source
