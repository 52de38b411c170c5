"""Running a job again: what is redone, what is refused, and what is deleted."""

import json
import os
import shutil
from datetime import date
from pathlib import Path

import pyarrow as pa
import pytest

from batchgen.core.errors import Refused, Stopped
from batchgen.inputs import files
from batchgen.outputs import shards
from batchgen.outputs.manifest import Manifest
from batchgen.outputs.shard_index import ShardIndex
from job_helpers import assert_complete, jsonl, manifest_of, numbered, parquet, rows_of, run, shards_of, write
from stand_in import StandIn


class Crashing(StandIn):
    """Row 0 is slow: it is still running when the engine dies."""

    def stream(self, rows, *settings):
        yield from list(super().stream((row for row in rows if row.index), *settings))[:3]
        raise RuntimeError("the device is lost")


def contents(folder="out"):
    return {path.name: path.read_bytes() for path in shards_of(folder)}


def edit_manifest(change):
    manifest = manifest_of()
    change(manifest)
    write("out/_job.json", json.dumps(manifest))


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "csv", "json"])
def test_only_missing_rows_are_redone(kind, small_shards):
    prompts = numbered(200)
    name = {
        "parquet": lambda: parquet({"prompt": prompts}, row_group_size=70),
        "jsonl": lambda: jsonl({"prompt": each} for each in prompts),
        "csv": lambda: write("in.csv", "\n\n".join(["prompt", *prompts])),
        "json": lambda: write("in.json", json.dumps(prompts)),
    }[kind]()
    with pytest.raises(Stopped, match="the device is lost"):
        run(name, Crashing, limit=90)
    before, done = contents(), {row["row_index"] for row in rows_of()}
    assert len(done) == 24
    assert [row.index for row in run(name, limit=130).rows] == sorted(set(range(130)) - done)
    assert [row.index for row in run(name).rows] == list(range(130, 200))
    assert_complete(prompts)
    assert before.items() <= contents().items()


def test_a_finished_job_needs_no_model_and_changes_nothing():
    name = parquet({"prompt": numbered(9, bad_every=5)})
    first = run(name, n=2)
    before = contents(), Path("out/_job.json").read_bytes()
    again = run(name, n=2, block_size=4, kv_cache="1MiB", device="cpu", limit=50)
    assert again.engines == []
    assert again.finished == first.finished
    assert (contents(), Path("out/_job.json").read_bytes()) == before


def test_stating_a_default_is_no_change():
    run(jsonl([{"prompt": "a"}]))
    watch = run("in.jsonl", column="prompt", max_tokens=256, dtype="float32", chat=True)
    assert watch.said("already finished")
    assert not watch.engines[0].loaded


@pytest.mark.parametrize("limit", [1, 2])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"seed": 1}, "--seed was 0 and is now 1"),
        ({"max_tokens": None}, "--max-tokens was 9 and is now 256"),
        ({"column": "other"}, '--column was "prompt" and is now "other"'),
        ({"template": "{prompt}"}, "--template was not set"),
        ({"explode": "items"}, "--explode"),
        ({"system": "Be brief"}, "--system"),
        ({"dtype": "bfloat16"}, "--dtype"),
        ({"model": "another"}, "--model"),
        ({"format": "parquet"}, "--format"),
        ({"drop": "other"}, "--drop"),
        ({"truncate": "left"}, "pass --retry-errors"),
        ({"seed": 1, "retry_errors": True}, "--seed"),
    ],
)
def test_an_option_that_changes_results_is_refused(change, words, limit):
    run(jsonl([{"prompt": "a", "other": "b", "items": [1]}] * 2), max_tokens=9, limit=1)
    before = contents(), manifest_of()
    with pytest.raises(Refused, match=words):
        run("in.jsonl", **{"max_tokens": 9, "limit": limit, **change})
    assert (contents(), manifest_of()) == before


def test_a_changed_input_is_refused():
    run(jsonl([{"prompt": "a"}]))
    with pytest.raises(Refused, match="now it has 2"):
        run(["in.jsonl", "in.jsonl"])
    with pytest.raises(Refused, match=r"in\.jsonl has changed"):
        run(jsonl([{"prompt": "b"}]))


@pytest.mark.parametrize("place", [0, -1])
def test_a_large_files_fingerprint_covers_both_ends(place):
    content = bytearray(b"a" * (17 << 20))
    before = files.inspect(write("a.txt", bytes(content))).fingerprint
    content[place] = ord("b")
    assert files.inspect(write("a.txt", bytes(content))).fingerprint != before


def test_a_model_folder_that_was_written_to_is_looked_at_again():
    class Reading(StandIn):
        def __init__(self, options, *, today=None):
            super().__init__(options, today=today)
            self.fingerprint = Path("model/weights").read_text()

    write("model/weights", "first")
    run(jsonl([{"prompt": "a"}]), Reading, model="model")
    assert run("in.jsonl", Reading, model="model").engines == []
    os.utime(write("model/weights", "second"), (2**32, 2**32))
    with pytest.raises(Refused, match="--model"):
        run("in.jsonl", Reading, model="model")


def test_a_moved_job_resumes_with_what_was_resolved_at_first():
    prompts = numbered(9)
    os.mkdir("here")
    run(parquet({"prompt": prompts}, "here/in.parquet"), output="here/out", limit=4, dtype="bfloat16")
    shutil.copytree("here/out", "out", copy_function=shutil.copyfile)
    shutil.move("here/in.parquet", "renamed.parquet")
    edit_manifest(lambda manifest: manifest.update(today="2020-02-29"))
    [engine] = run("renamed.parquet").engines
    assert (engine.options.dtype, engine.options.revision, engine.today) == (
        "bfloat16",
        "commit-1",
        date(2020, 2, 29),
    )
    assert_complete(prompts)


def test_an_option_added_later_counts_as_its_default():
    run(parquet({"prompt": numbered(4)}), limit=2)
    edit_manifest(lambda manifest: manifest["settings"].pop("min_tokens"))
    with pytest.raises(Refused, match="--min-tokens was 0"):
        run("in.parquet", min_tokens=1)
    assert len(run("in.parquet").rows) == 2


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda manifest: manifest.update(format_version=2), "newer batchgen"),
        (lambda manifest: manifest["settings"].update(telepathy=True), "--telepathy"),
        (lambda manifest: manifest.pop("inputs"), "is damaged"),
        (lambda manifest: manifest.update(schema="AAAA"), "is damaged"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(change, words):
    run(parquet({"prompt": numbered(4)}), limit=2)
    edit_manifest(change)
    with pytest.raises(Refused, match=words):
        run("in.parquet")


def test_the_limit_cannot_shrink_below_written_rows():
    run(parquet({"prompt": numbered(9)}), limit=5)
    with pytest.raises(Refused, match="--limit cannot shrink to 4"):
        run("in.parquet", limit=4)


DAMAGE = {
    "cut": lambda content: content[:8],
    "emptied": lambda content: b"",
    "no footer": lambda content: content[:-5],
    "one bit": lambda content: bytes([*content[:900], content[900] ^ 1, *content[901:]]),
}


@pytest.mark.parametrize("format", ["arrow", "parquet"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_shard_is_named_and_redone(damage, format, small_shards):
    prompts = numbered(120)
    run(parquet({"prompt": prompts}), format=format)
    victim = shards_of()[2]
    lost = shards.inspect(victim, verify=True)[1].tolist()
    victim.write_bytes(DAMAGE[damage](victim.read_bytes()))
    watch = run("in.parquet", format=format)
    assert watch.said(f"{victim} is damaged")
    assert [row.index for row in watch.rows] == lost
    assert_complete(prompts, format=format)


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_a_row_may_quote_a_shards_checksum(format):
    prompts = ["batchgen-crc32:________", "batchgen-crc32:00000000", "zzz"]
    run(parquet({"prompt": prompts}), format=format)
    assert run("in.parquet", format=format).engines == []
    assert_complete(prompts, format=format)


def test_a_copy_of_a_shard_does_not_repeat_rows():
    run(parquet({"prompt": numbered(5)}))
    shutil.copy("out/data/000000-00001.arrow", "out/data/000000-00009.arrow")
    assert run("in.parquet").said("repeats rows")
    assert_complete(numbered(5))


@pytest.mark.parametrize("cure", [{"truncate": "left"}, {"max_length": 5000}])
def test_retry_errors_redoes_only_failed_rows_with_new_limits(cure):
    prompts = ["a", "x" * 3000, "", "b"]
    first = run(parquet({"prompt": prompts})).finished.stats
    assert first["errors"] == 2
    watch = run("in.parquet", retry_errors=True, **cure)
    assert [row.index for row in watch.rows] == [1, 2]
    assert_complete(prompts)
    assert watch.finished.stats["prompt_tokens_computed"] == first["prompt_tokens_computed"] + 3000
    assert run("in.parquet", **cure).engines == []


def test_overwrite_deletes_only_what_batchgen_wrote():
    run(parquet({"prompt": numbered(9)}), format="parquet")
    mine = [write("out/notes.txt", "mine"), write("out/data/_mine.arrow", "mine")]
    with pytest.raises(Refused, match="no model"):
        run("in.parquet", overwrite=True, model="unknown")
    assert len(list(Path("out/data").glob("*.parquet"))) == 2
    run(parquet({"prompt": ["new"]}), overwrite=True)
    assert [path.name for path in shards_of()] == ["000000-00000.arrow", "000000-00001.arrow", "_mine.arrow"]
    assert [Path(each).read_text() for each in mine] == ["mine", "mine"]


@pytest.mark.parametrize("name", ["out/notes.txt", "out/data/000000-00001.arrow"])
def test_a_folder_with_other_files_is_refused(name):
    write(name, "mine")
    with pytest.raises(Refused, match="has other files"):
        run(jsonl([{"prompt": "a"}]))
    assert [path for path in Path("out").rglob("*") if path.is_file()] == [Path(name)]


def test_of_two_jobs_that_start_together_the_second_is_refused():
    class Overtaken(StandIn):
        def load(self):
            run("in.jsonl", n=2)

    with pytest.raises(Refused, match="another process"):
        run(jsonl([{"prompt": "a"}]), Overtaken)
    assert len(rows_of()[0]["completions"]) == 2


def test_two_writers_of_one_range_never_repeat_a_row():
    run(parquet({"prompt": numbered(10)}), output="whole")
    table = shards.load(shards_of("whole")[1], Manifest.read(Path("whole")).schema)
    run("in.parquet", limit=0)
    one, other = (ShardIndex(Path("out"), Manifest.read(Path("out"))) for _ in range(2))
    for shard_index in (one, other):
        shard_index.read()
    assert one.publish(table[:6], {}).stats["rows"] == 6
    assert other.publish(table[4:], {}).stats["rows"] == 4
    assert one.publish(table[8:], {}) is None
    assert pa.Table.from_pylist(rows_of(), table.schema) == table


def test_a_flood_of_failures_stops_the_job_once():
    prompts = ["x" * 2001 if at % 10 else "" for at in range(3000)]
    with pytest.raises(
        Stopped, match=r"of the first 1,000 rows failed, most with too_long \(the prompt is too"
    ):
        run(parquet({"prompt": prompts}))
    assert 950 <= len(rows_of()) < 1500
    assert run("in.parquet").finished.stats["errors"] == 3000


def test_failures_that_merely_finish_first_do_not_stop_the_job():
    class FailuresFirst(StandIn):
        def stream(self, rows, *settings):
            return super().stream(sorted(rows, key=lambda row: row.prompt), *settings)

    prompts = ["a" if at % 2 else "" for at in range(3000)]
    run(parquet({"prompt": prompts}), FailuresFirst)
    assert_complete(prompts)


@pytest.mark.parametrize("fault", [lambda results: results[1:], lambda results: results + results[:1]])
def test_an_engine_that_loses_or_repeats_a_row_is_caught(fault):
    class Faulty(StandIn):
        def stream(self, *arguments):
            return map(fault, super().stream(*arguments))

    with pytest.raises(Stopped, match=r"5 rows written|answered row"):
        run(parquet({"prompt": numbered(5)}), Faulty)
    run("in.parquet")
    assert_complete(numbered(5))
