"""Implements `--image`, and tells from an input's types whether its chats can hold images at all."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from batchgen.core.errors import Refused
from batchgen.inputs.column_types import is_json, is_list, is_text
from batchgen.inputs.image_folders import RemoteImage
from batchgen.inputs.template import Reference

# A part that holds an image has a field of one of these names, whichever provider's form it has.
_PART_FIELDS = re.compile(r"image(_url|_pil)?|url|path|base64|source|inline_?data|file_?data", re.IGNORECASE)


class ImageColumns:
    """The columns that `--image` names."""

    def __init__(self, names: Sequence[str], schema: pa.Schema) -> None:
        self.references = [Reference.parse(name, schema, "--image") for name in names]
        self.columns = [each.column for each in self.references]
        for each in self.references:
            kind = schema.field(each.column).type
            if not each.steps and pa.types.is_primitive(kind) and not pa.types.is_null(kind):
                raise Refused(
                    f"--image needs a column of paths, bytes or images, and {each.column!r} is {kind}"
                )

    def values(self, row: Mapping[str, Any]) -> tuple[Any, ...]:
        """Return a row's images, as they are stored. A null, an empty text and an empty list hold none."""
        images: list[Any] = []
        for reference in self.references:
            value = reference.value(row)
            if isinstance(value, RemoteImage):
                value = value.data
            elif isinstance(value, str) and value.startswith("["):  # A CSV cell holds a list as JSON text.
                with suppress(ValueError):  # A file's name may begin with a bracket too.
                    value = json.loads(value)
            if isinstance(value, list | tuple):
                images += value
            elif value is not None and not (isinstance(value, str | dict) and not value):
                images.append(value)
        return tuple(images)


def may_hold_parts(field: pa.Field) -> bool:
    """Return whether a column of chats or requests may have image parts, as far as its type tells."""
    kind = field.type
    if is_json(field) or isinstance(kind, pa.JsonType | pa.MapType):
        return True
    if is_list(kind):
        return may_hold_parts(kind.value_field)
    return pa.types.is_struct(kind) and any(
        _PART_FIELDS.fullmatch(each.name) or may_hold_parts(each) for each in kind
    )


def may_hold_paths(field: pa.Field) -> bool:
    """Return whether a column of `--image` may name files. A column of bytes does not."""
    if is_list(field.type):
        return may_hold_paths(field.type.value_field)
    return is_text(field.type) or is_json(field) or isinstance(field.type, pa.StructType | pa.JsonType)
