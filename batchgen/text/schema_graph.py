"""This module works out which parts of a JSON text a schema cares about.

It enforces nothing. It only finds text that cannot change a mask, such as the characters of an unconstrained
string, so that sequences which differ only in such text can share their masks. Whenever it is in doubt, it
answers that all of the text matters.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

Schema = dict[str, Any]
ANYTHING: Schema = {}
COMBINATORS = ("allOf", "anyOf", "oneOf")
LITERALS = ("const", "enum")
# These are the keywords that constrain each type of value.
KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format", "contentEncoding", "contentMediaType"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "object": (
        *("properties", "patternProperties", "additionalProperties"),
        *("required", "minProperties", "maxProperties"),
    ),
}
# A schema is not analysed if it has one of these keywords, or a value that does not fit KEYWORD_TYPES.
UNSUPPORTED_KEYWORDS = {
    *("not", "if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas", "propertyNames"),
    *("additionalItems", "contains", "uniqueItems", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef", "x-guidance"),
}
KEYWORD_TYPES: dict[str, Any] = {
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), int),
    **dict.fromkeys((*COMBINATORS, "enum", "prefixItems", "required"), list),
    **dict.fromkeys(("properties", "patternProperties"), dict),
    "items": dict | bool,
    "type": str | list,
    "$ref": str,
}


@dataclass(frozen=True, eq=False)
class StringLengths:
    """These are the length limits of a string whose characters the schema does not constrain."""

    cap: int  # any longer string is treated as one of this length
    maxima: frozenset[int]  # lengths at which the closing quote may be forced


ANY_LENGTH = StringLengths(0, frozenset())


class SchemaGraph:
    """The graph has one `SchemaNode` for each set of subschemas, so a recursive schema has finitely many."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._nodes: dict[frozenset[int], SchemaNode] = {}
        self.unknown = SchemaNode(self, None)

    def node_for(self, schemas: list[Any]) -> "SchemaNode":
        """Return the node for a value to which any of these schemas may apply, alone or together."""
        found: dict[int, Schema] = {}
        waiting = list(schemas)
        while waiting:
            schema = waiting.pop()
            schema = ANYTHING if schema is True else schema
            if schema is False or id(schema) in found:
                continue
            if not self._is_understood(schema):
                return self.unknown
            found[id(schema)] = schema
            waiting += [each for branch in COMBINATORS for each in schema.get(branch, ())]
            if "$ref" in schema:
                waiting.append(self._resolve(schema["$ref"]))
        return self._nodes.setdefault(frozenset(found), SchemaNode(self, list(found.values())))

    def _is_understood(self, schema: Any) -> bool:
        return (
            isinstance(schema, dict)
            and UNSUPPORTED_KEYWORDS.isdisjoint(schema)
            and all(isinstance(each, KEYWORD_TYPES.get(name, object)) for name, each in schema.items())
            and not self._changes_base_uri(schema)
        )

    def _changes_base_uri(self, schema: Schema) -> bool:
        return schema is not self._root and any(isinstance(schema.get(name), str) for name in ("$id", "id"))

    def _resolve(self, reference: str) -> Any:
        """Return the target of a `$ref` that is a plain JSON pointer into this document, or else None."""
        start, *steps = reference.split("/")
        target = self._root if start == "#" and "%" not in reference else None
        for step in steps:
            if not isinstance(target, dict) or self._changes_base_uri(target):
                return None
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        return target


class SchemaNode:
    """A `SchemaNode` describes one value in a document by all the subschemas that may apply to it.

    If the schema is not understood there, `schemas` is None and all of the value's text matters.
    """

    def __init__(self, graph: SchemaGraph, schemas: list[Schema] | None) -> None:
        self._graph, self._schemas = graph, schemas
        self._children: dict[str | int | None, SchemaNode] = {}

    @cached_property
    def string(self) -> StringLengths | None:
        """The length limits of a string here, or None if its characters matter too."""
        schemas = self._schemas_for("string")
        if schemas is None or _uses_keyword(schemas, *LITERALS, *KEYWORDS["string"][2:]):
            return None
        maxima = frozenset(each["maxLength"] for each in schemas if "maxLength" in each)
        minima = [each.get("minLength", 0) for each in schemas]
        return StringLengths(max([0, *minima, *(most + 1 for most in maxima)]), maxima)

    @cached_property
    def is_any_number(self) -> bool:
        """Whether only the form of a number matters here, and not its digits."""
        schemas = self._schemas_for("number", "integer")
        return schemas is not None and not _uses_keyword(schemas, *LITERALS, *KEYWORDS["number"])

    @cached_property
    def has_independent_items(self) -> bool:
        """Whether an array's earlier items have no effect on its later ones. In a union they may have."""
        return self._arrays is not None and len(self._arrays) == 1

    @cached_property
    def has_independent_properties(self) -> bool:
        """Whether what may follow in an object depends only on its last key. llguidance fixes their order."""
        schemas = self._objects
        return (
            schemas is not None
            and len(schemas) == 1
            and not _uses_keyword(schemas, "minProperties", "maxProperties")
        )

    @cached_property
    def last_index(self) -> int:
        """The first index from which all of an array's items are treated alike."""
        return max(
            (
                max(len(each.get("prefixItems", ())), each.get("minItems", 0), each.get("maxItems", 0))
                for each in self._arrays or ()
            ),
            default=0,
        )

    @cached_property
    def names(self) -> frozenset[str] | None:
        """The keys that an object's schema names, or None if it may also single out other keys."""
        if self._objects is None or _uses_keyword(self._objects, "patternProperties"):
            return None
        listed = (each.get(keyword, ()) for each in self._objects for keyword in ("properties", "required"))
        return frozenset(str(name) for names in listed for name in names)

    def item(self, index: int) -> "SchemaNode":
        """Return an array item's node. Older drafts ignore `prefixItems`, so `items` may always apply."""
        if self._arrays is None:
            return self._graph.unknown
        if index not in self._children:
            schemas = [each.get("items", True) for each in self._arrays]
            schemas += [
                item for each in self._arrays for item in each.get("prefixItems", [])[index : index + 1]
            ]
            self._children[index] = self._graph.node_for(schemas)
        return self._children[index]

    def property(self, key: str) -> "SchemaNode":
        """Return the node of an object's property. `key` is as written between the quotes, with escapes."""
        if self._objects is None or "\\" in key:
            return self._graph.unknown
        name = key if any(key in each.get("properties", ()) for each in self._objects) else None
        if name not in self._children:
            schemas = []
            for each in self._objects:
                schemas.append(each.get("properties", {}).get(name, each.get("additionalProperties", True)))
                schemas += each.get("patternProperties", {}).values()
            self._children[name] = self._graph.node_for(schemas)
        return self._children[name]

    @cached_property
    def _arrays(self) -> list[Schema] | None:
        return self._containers("array", list)

    @cached_property
    def _objects(self) -> list[Schema] | None:
        return self._containers("object", dict)

    def _containers(self, kind: str, form: type) -> list[Schema] | None:
        """Return the schemas for an array or object here, or None if a `const` or `enum` lists one."""
        if (schemas := self._schemas_for(kind)) is None:
            return None
        literals = (literal for each in schemas for literal in (each.get("const"), *each.get("enum", ())))
        if any(isinstance(literal, form) for literal in literals):
            return None
        return [each for each in schemas if not _uses_keyword([each], *LITERALS)]

    def _schemas_for(self, *kinds: str) -> list[Schema] | None:
        """Return the schemas that allow one of these types, except those that only refer to others."""
        if self._schemas is None:
            return None
        return [
            each
            for each in self._schemas
            if any(kind in each.get("type", kinds) for kind in kinds)
            and (
                not _uses_keyword([each], "$ref", *COMBINATORS)
                or _uses_keyword([each], *LITERALS, *KEYWORDS[kinds[0]])
            )
        ]


def _uses_keyword(schemas: list[Schema], *keywords: str) -> bool:
    """Return whether any of the schemas has any of the keywords."""
    return any(keyword in each for each in schemas for keyword in keywords)
