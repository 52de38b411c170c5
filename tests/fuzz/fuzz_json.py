"""What `json` writes is read back equal in every layout. A damaged or oversized row harms no other."""

import json
from pathlib import Path
from unittest import mock

from fuzzing import json_value, mutated, text

from batchgen.core.errors import Refused
from batchgen.inputs import json_values, row_sizes, text_reader
from input_helpers import canonical, read


def check(rng):
    rows = [
        {key: json_value(rng) for key in rng.sample(["prompt", "a", "b"], rng.randint(1, 3))}
        for _ in range(rng.randint(1, 5))
    ]
    with mock.patch.object(row_sizes, "CHUNK_ROWS", 2):
        rng.choice([_round_trip, _round_trip, _lists, _too_large, _damaged])(rng, rows)


def _written(rng, rows):
    """Return a file name and the rows as text, in one of the layouts."""
    style = {"ensure_ascii": rng.random() < 0.5, "indent": rng.choice([None, 1])}
    layout = rng.choice(["lines", "series", "array", "wrapped"])
    if layout == "wrapped":
        return "a.json", json.dumps({"version": text(rng), "data": rows, "meta": {"x": [1]}}, **style)
    name = rng.choice(["a.json", "a.jsonl"])
    if layout == "array":
        return name, json.dumps(rows, **style)
    style["indent"] = None if layout == "lines" else 1
    rows = [{"prompt": None} | rows[0], *rows[1:]]  # or a single row might be a wrapper
    return name, rng.choice(["\n", "\r\n", "\n\n"]).join(json.dumps(row, **style) for row in rows)


def _small_blocks(rng):
    """Make the blocks of a stream end anywhere, but not the first look at the file."""
    start = json_values.JsonStream.__init__

    def with_short_reads(self, file, stream):
        short = mock.Mock(spec=["read"], read=lambda size: stream.read(rng.randint(1, 30)))
        start(self, file, short)

    return mock.patch.object(json_values.JsonStream, "__init__", with_short_reads)


def _round_trip(rng, rows):
    name, content = _written(rng, rows)
    Path(name).write_bytes(content.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32-le"])))
    start = rng.randint(0, len(rows))
    with _small_blocks(rng):
        found = read(name, start)
    assert (canonical(found.rows), found.errors) == (canonical(rows[start:]), {}), content


def _lists(rng, rows):
    """Chats and lists of token ids stay whole, however many lines there are and however long."""
    chats = [[{"role": "user", "content": text(rng, 40)}] * rng.randint(1, 3) for _ in rows]
    prompts = rng.choice([chats, [[rng.randrange(99)] * rng.randint(1, 40) for _ in rows]])
    Path("a.jsonl").write_text("".join(json.dumps(each) + "\n" for each in prompts))
    with mock.patch.object(json_values, "BLOCK", rng.choice([30, 1000])):
        assert read("a.jsonl").rows == [{"prompt": each} for each in prompts]


def _too_large(rng, rows):
    rows = [{"prompt": text(rng)} for _ in rows]
    large = rng.choice([{"prompt": text(rng) + '\\"]}' * 99}, {"prompt": [[text(rng, 1)]] * 40}])
    place = rng.randint(1, len(rows))
    name, content = _written(rng, [*rows[:place], large, *rows[place:]])
    Path(name).write_bytes(content.encode())
    limits = mock.patch.object(text_reader, "MAX_LINE", 300), mock.patch.object(json_values, "MAX_VALUES", 50)
    with limits[0], limits[1], _small_blocks(rng):
        found = read(name)
    assert {row: error.code for row, error in found.errors.items()} == {place: "too_large"}, content
    assert found.rows == [*rows[:place], {"prompt": None}, *rows[place:]]


def _damaged(rng, rows):
    name, content = _written(rng, rows)
    Path(name).write_bytes(mutated(rng, content.encode()))
    with mock.patch.object(text_reader, "MAX_LINE", rng.choice([40, 10_000])):
        try:
            read(name)
        except Refused as refusal:
            assert name in str(refusal)
            if refusal.__cause__ and not isinstance(refusal.__cause__, UnicodeError):
                raise refusal.__cause__ from None  # a bug that was caught
