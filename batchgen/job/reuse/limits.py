"""Decides how much of an earlier result holds under another `--max-tokens` or `--n`."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

from batchgen.core.records import Row, own_options
from batchgen.outputs.manifest import Manifest


class Kind(IntEnum):
    """How a row's result depends on its limits."""

    SAMPLES = 0  # Each completion grows token by token, apart from the others. Greedy rows are of this kind.
    BEAMS = 1  # The length limit affects which beams are the best.
    DISTINCT_BEAMS = 2  # These also lose their duplicates after the best n have been chosen.
    LABEL = 3  # Reasoning, which must not have been cut off, and then a label.
    SCORES = 4  # Nothing is generated.


class Limits(NamedTuple):
    max_tokens: int
    n: int


def classify(row: Row | None, manifest: Manifest) -> tuple[bool, Kind]:
    """Return whether a row may be sampled, and its kind. None stands for a row with no options of its own."""
    settings, own = manifest.settings, own_options(row.options) if row else {}
    options = {**settings, **own}
    if settings["continuation"] or settings["text"]:
        return False, Kind.SCORES
    if options["beam"] != 1:
        return False, Kind.DISTINCT_BEAMS if options["choices_file"] else Kind.BEAMS
    # A row's own n or beam can change the default temperature.
    is_sampled = options["temperature"] != 0 or (
        "temperature" not in own and bool(own.keys() & {"n", "beam"})
    )
    if not options["choice"]:
        return is_sampled, Kind.SAMPLES
    thinks = manifest.schema.field("completions").type.value_type.get_field_index("reasoning") >= 0
    # A row's own constraint replaces the job's labels, and LABEL is safe for anything.
    return (is_sampled, Kind.LABEL) if thinks or own else (False, Kind.SCORES)


class Completions(NamedTuple):
    """What matters here of an earlier row's completions, which are in order of turn and then of sample."""

    lengths: list[int]
    are_cut_off: list[bool]
    turns: int
    prompt_tokens: int  # of all turns and samples


def what_holds(
    old: Completions, was: Limits, now: Limits, kind: Kind, settings: Mapping[str, Any]
) -> tuple[list[int], bool]:
    """Return the places of the completions that hold or can be continued, and whether they are the result."""
    count, everything = len(old.lengths), list(range(len(old.lengths)))
    if was == now or kind == Kind.SCORES:
        return everything, True
    if _may_be_truncated_otherwise(old, was, now, settings):
        return [], False
    if kind == Kind.LABEL:
        holds = now.n == was.n and not any(old.are_cut_off) and max(old.lengths) <= now.max_tokens
        return everything if holds else [], holds
    if kind != Kind.SAMPLES:
        holds = kind == Kind.BEAMS and old.turns == 1 and was.max_tokens == now.max_tokens and now.n < was.n
        return everything[: now.n] if holds else [], holds
    # The model's length may be what cut an answer off. In a conversation, only the engine can tell.
    room = settings["max_length"] - old.prompt_tokens if old.turns == 1 else now.max_tokens
    samples, places, is_whole = count // old.turns, [], now.n == was.n or (now.n < was.n and old.turns == 1)
    for sample in range(min(samples, now.n)):
        for place in range(sample, count, samples):
            if old.lengths[place] <= now.max_tokens:
                places.append(place)
            if old.lengths[place] > now.max_tokens or (
                old.are_cut_off[place] and old.lengths[place] < min(now.max_tokens, room)
            ):
                is_whole = False
                break  # The sample's later turns followed another answer.
    return sorted(places), is_whole


def _may_be_truncated_otherwise(
    old: Completions, was: Limits, now: Limits, settings: Mapping[str, Any]
) -> bool:
    """Return whether `--truncate` may have cut the prompt to a size that it would not choose now."""
    length = settings["max_length"]
    size, size_now = (length - min(each.max_tokens, length // 2) for each in (was, now))
    if not settings["truncate"] or size == size_now:
        return False
    # A chat may be cut a little shorter than it has to be. A longer prompt was left as it is.
    return old.prompt_tokens >= 0.9 * size - 8 and (old.prompt_tokens <= size or old.turns > 1)
