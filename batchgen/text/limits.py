"""This module refuses options that are too large, from their size alone and before anything is compiled."""

from batchgen.core.errors import Refused, RowError
from batchgen.core.options import Decoding

MAX_ROW_OPTIONS_CHARACTERS = 2_000_000
MAX_GRAMMAR_CHARACTERS = 1_000_000  # of a pattern, or of a schema without white space
MAX_REPETITIONS = 10_000  # A run of optional items costs llguidance the square of its length.
MAX_STOP_CHARACTERS = 100_000
MAX_BAD_WORD_CHARACTERS = 100_000
MAX_LABELS = 10_000
MAX_LABELS_CHARACTERS = 1_000_000
MAX_CHOICE_CHARACTERS = 100_000  # of one label or entry


def check_row_options(text: str) -> None:
    """Fail a row whose options, as JSON text, are too long to be parsed and cached."""
    if len(text) > MAX_ROW_OPTIONS_CHARACTERS:
        raise RowError(
            "too_large",
            f"the row's options have {len(text):,} characters, "
            f"and the limit is {MAX_ROW_OPTIONS_CHARACTERS:,}",
        )


def check_sizes(decoding: Decoding) -> None:
    """Raise Refused if a schema, a pattern, the stop strings, bad words or choices are too large."""
    pattern, labels = decoding.regex or "", decoding.choice
    longest_entry = decoding.choices_file.longest if decoding.choices_file else 0
    for flag, size, unit, limit in (
        ("--json-schema", len(decoding.json_schema or ""), "characters", MAX_GRAMMAR_CHARACTERS),
        ("--regex", len(pattern), "characters", MAX_GRAMMAR_CHARACTERS),
        ("--regex", sum(map(pattern.count, "?*+{")), "of ?, *, + and {", MAX_REPETITIONS),
        ("--stop", sum(map(len, decoding.stop)), "characters in all", MAX_STOP_CHARACTERS),
        ("--bad-word", sum(map(len, decoding.bad_word)), "characters in all", MAX_BAD_WORD_CHARACTERS),
        ("--choice", len(labels), "labels", MAX_LABELS),
        ("--choice", sum(map(len, labels)), "characters in all", MAX_LABELS_CHARACTERS),
        ("--choice", max(map(len, labels), default=0), "characters in one label", MAX_CHOICE_CHARACTERS),
        ("--choices-file", longest_entry, "characters in one entry", MAX_CHOICE_CHARACTERS),
    ):
        if size > limit:
            raise Refused(f"{flag} has {size:,} {unit}, and the limit is {limit:,}")
