"""This module tracks a position in a JSON text, dropping the earlier text that no longer matters.

Two texts with equal positions can continue in exactly the same ways under their schema, so their sequences
can share a mask. The text is assumed to obey the schema, since llguidance enforces that.
"""

import re
from typing import NamedTuple

from batchgen.text.schema_graph import ANY_LENGTH, SchemaNode, StringLengths

QUOTE, BACKSLASH = b'"\\'
DONE = b"$"  # a placeholder for a finished string, array or object
PLAIN = re.compile(r'[^"\\\x00-\x1f\x7f]+')
DIGITS = re.compile(rb"[1-9][0-9]*")
# In an incomplete UTF-8 character, only the number of missing bytes matters. LEADS[n] stands for n of them.
LEADS = (b"", b"\xc2", b"\xe1", b"\xf1")
NARROW_LEADS = b"\xe0\xed\xf0\xf4"  # these lead bytes also restrict the second byte, so they are kept
# These limits are needed because positions are compared recursively, and each holds a copy of its text.
MAX_DEPTH, MAX_TEXT = 64, 4096


class JsonContainer(NamedTuple):
    """A `JsonContainer` is an array or object that has been opened and not yet closed."""

    outer: "JsonContainer | None"
    node: SchemaNode
    slot: int | bytes  # an array's index, or an object's last key (DONE if the schema does not name it)
    wants_key: bool
    keeps_text: bool  # whether its contents affect what may follow, here or in an outer container
    depth: int


class JsonPosition(NamedTuple):
    """A `JsonPosition` is the state of an incremental JSON parser. It is immutable and hashable."""

    node: SchemaNode  # the value that is being written, or that comes next
    container: JsonContainer | None = None
    kept: bytes = b""  # the earlier text of the containers that have `keeps_text` set
    text: bytes = b""  # the text since the last punctuation mark or opening quote
    in_string: bool = False
    lengths: StringLengths | None = None  # set in a string whose characters are counted, not stored
    length: int = 0  # the number of characters in such a string, capped at `lengths.cap`
    partial: bytes = b""  # an incomplete escape sequence or UTF-8 character

    @property
    def forces_nothing(self) -> bool:
        """Whether the grammar is certain to allow more than one next byte."""
        if self.lengths is None:
            return False
        return self.partial[0] != BACKSLASH if self.partial else self.length not in self.lengths.maxima

    @property
    def is_too_large(self) -> bool:
        """Whether storing and comparing this position costs more than sharing masks is likely to save."""
        depth = self.container.depth if self.container else 0
        return depth > MAX_DEPTH or len(self.kept) + len(self.text) > MAX_TEXT

    def after_plain(self, count: int) -> "JsonPosition | None":
        """Return the position after any `count` plain characters, or None if it matters which they are."""
        if self.lengths is None or self.partial:
            return None
        return self._replace(length=min(self.length + count, self.lengths.cap))

    def after(self, data: bytes) -> "JsonPosition":
        """Return the position after the bytes of one token."""
        if self.in_string and not self.partial and (count := plain_length(data)):
            return self.after_plain(count) or self._replace(text=self.text + data)
        position = self
        for byte in data:
            position = (
                position._step_in_string(byte) if position.in_string else position._step_outside_string(byte)
            )
        return position

    def _step_outside_string(self, byte: int) -> "JsonPosition":
        node, container, character = self.node, self.container, bytes([byte])
        if character not in b'"[]{},:':
            text = self.text + character
            return JsonPosition(
                node, container, self.kept, DIGITS.sub(b"1", text) if node.is_any_number else text
            )
        kept = self.kept + self.text if container and container.keeps_text else b""
        if byte == QUOTE:
            lengths = node.string
            if container and container.wants_key:
                lengths = ANY_LENGTH if container.node.names == frozenset() else None
            return JsonPosition(node, container, kept, character, True, lengths)
        if character in b"[{":
            is_array = character == b"["
            is_independent = node.has_independent_items if is_array else node.has_independent_properties
            keeps_text = not is_independent or bool(container and container.keeps_text)
            depth = container.depth + 1 if container else 1
            inner = JsonContainer(container, node, 0 if is_array else b"", not is_array, keeps_text, depth)
            return JsonPosition(node.item(0) if is_array else node, inner, kept, character)
        assert container is not None
        if character in b"]}":
            outer = container.outer
            return JsonPosition(container.node, outer, kept if outer and outer.keeps_text else b"", DONE)
        if isinstance(container.slot, int):
            index = min(container.slot + 1, container.node.last_index)
            return JsonPosition(container.node.item(index), container._replace(slot=index), kept, character)
        return JsonPosition(node, container._replace(wants_key=character == b","), kept, character)

    def _step_in_string(self, byte: int) -> "JsonPosition":
        lengths, length, partial = self.lengths, self.length, self.partial
        if byte == QUOTE and partial != b"\\":
            return self._close_string()
        if lengths is None:
            escapes = byte == BACKSLASH and not partial
            return self._replace(text=self.text + bytes([byte]), partial=b"\\" if escapes else b"")
        if not partial:
            length = min(length + 1, lengths.cap)
            is_exact = byte == BACKSLASH or byte in NARROW_LEADS
            partial = bytes([byte]) if is_exact else LEADS[_continuation_bytes(byte)]
        elif partial[0] != BACKSLASH:
            partial = LEADS[_continuation_bytes(partial[0]) - 1]
        elif (partial := partial + bytes([byte])).lower() == b"\\ud":  # it may start a surrogate pair
            return self._replace(text=self.text + partial, lengths=None, partial=b"")
        elif len(partial) == (6 if partial.startswith(b"\\u") else 2):
            partial = b""
        return self._replace(length=length, partial=partial)

    def _close_string(self) -> "JsonPosition":
        node, container = self.node, self.container
        kept = self.kept + self.text + b'"%d' % self.length if container and container.keeps_text else b""
        if container and container.wants_key:
            key, names = self.text[1:].decode(errors="replace"), container.node.names
            is_other = names is not None and key not in names and "\\" not in key
            node = container.node.property(key)
            container = container._replace(slot=DONE if is_other else self.text)
        return JsonPosition(node, container, kept, DONE)


def plain_length(data: bytes) -> int:
    """Return the number of characters in `data`, or 0 if any is incomplete or would need an escape."""
    try:
        text = data.decode()
    except UnicodeDecodeError:
        return 0
    return len(text) if PLAIN.fullmatch(text) else 0


def _continuation_bytes(lead: int) -> int:
    """Return how many bytes follow this lead byte in a UTF-8 character."""
    return (lead >= 0xC0) + (lead >= 0xE0) + (lead >= 0xF0)
