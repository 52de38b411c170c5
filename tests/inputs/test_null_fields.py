"""A field that is always null survives every change of type, even inside a list."""

from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.api.map_batches import TypedList
from batchgen.inputs.column_types import conform
from job_helpers import command, parquet, rows_of, run

CHAT = [{"role": "system", "content": "s", "name": None}, {"role": "user", "content": "u", "name": None}]
TIMED = pa.struct({"at": pa.timestamp("s"), "none": pa.null()})  # Parquet stores milliseconds
ITEM = {"at": datetime(2024, 1, 2), "none": None}
COLUMNS = {
    "chat": pa.array([CHAT * 2, CHAT * 2, None]),
    "nulls": pa.array([[None] * 4, [None] * 4, []]),
    "list": pa.array([[ITEM, None] * 2, [ITEM] * 4, None], pa.list_(TIMED)),
    "fixed": pa.array([[ITEM] * 4] * 3, pa.list_(TIMED, 4)),
    "map": pa.array([dict.fromkeys("abcd", ITEM)] * 2 + [None], pa.map_(pa.string(), TIMED)),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_a_parquet_job_is_shown_and_exported(name):
    table = pa.table({"prompt": ["a", "", "c"], "extra": COLUMNS[name]})
    with pa.ipc.new_file("in.arrow", table.schema) as writer:
        writer.write_table(table)
    assert command("run", "in.arrow", "-o", "out", "--format", "parquet") == 0
    assert command("show", "out") == 0
    assert command("export", "out", "all.jsonl") == 0
    assert command("export", "out", "all.parquet") == 0
    assert pq.read_table("all.parquet")["extra"].to_pylist() == COLUMNS[name].to_pylist()


def test_files_whose_chats_are_different_kinds_of_list():
    chats = pa.array([CHAT] * 5)
    large = pa.array([CHAT], pa.large_list(chats.type.value_type))
    run([parquet({"messages": chats}, "a.parquet"), parquet({"messages": large}, "b.parquet")])
    assert [row["messages"] for row in rows_of()] == [CHAT] * 6


def test_files_whose_chats_have_different_fields():
    weighted = [{**message, "weight": 1} for message in CHAT]
    run([parquet({"messages": [CHAT] * 5}, "a.parquet"), parquet({"messages": [weighted]}, "b.parquet")])
    unweighted = [{**message, "weight": None} for message in CHAT]
    assert [row["messages"] for row in rows_of()] == [unweighted] * 5 + [weighted]


@pytest.mark.parametrize("name", ["chat", "nulls", "list", "fixed"])
@pytest.mark.parametrize("start", [0, 1, 3])
def test_a_slice_becomes_another_kind_of_list(name, start):
    array = COLUMNS[name][start:]
    kind = pa.large_list(array.type.value_type)
    for changed in (
        conform(array, pa.field("a", array.type), pa.field("a", kind)),
        pa.array(TypedList(pa.chunked_array([array])), kind),
    ):
        changed.validate(full=True)
        assert (changed.type, changed.to_pylist()) == (kind, array.to_pylist())
