"""What the tests of the job layer share."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq

from batchgen.cli import commands
from batchgen.job import pipeline
from batchgen.job.progress import Observer
from stand_in import StandIn, text_for

HERE = Path(__file__).parent
ROOT = HERE.parent


class Watch(Observer):
    """An engine factory and an observer in one, which remembers what happened."""

    def __init__(self, engine=StandIn):
        self.engine, self.engines, self.notices = engine, [], []

    def __call__(self, options, *, today=None, legacy=False):
        self.engines.append(self.engine(options, today=today))
        return self.engines[-1]

    def notice(self, text):
        self.notices.append(text)

    @property
    def rows(self):
        return sorted((row for engine in self.engines for row in engine.seen), key=lambda row: row.index)

    @property
    def prompts(self):
        return [row.error.code if row.error else row.prompt for row in self.rows]

    def said(self, words):
        return any(words in notice for notice in self.notices)


def run(inputs, engine=StandIn, **options):
    watch = Watch(engine)
    watch.finished = pipeline.run(inputs, make_engine=watch, observer=watch, **{"output": "out", **options})
    return watch


def command(*arguments, engine=StandIn):
    return commands.execute([str(each) for each in arguments], engine)


def spawn(*arguments, pause=0.0, flush=0.02, **popen):
    variables = {
        **os.environ,
        "STAND_IN_PAUSE": str(pause),
        "STAND_IN_FLUSH": str(flush),
        "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep),
    }
    line = [sys.executable, str(HERE / "stand_in.py"), *map(str, arguments)]
    return subprocess.Popen(line, env=variables, **{"stderr": subprocess.PIPE, "text": True, **popen})


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.002)


def table_of(folder="out", format="arrow"):
    """The output as pyarrow's own reader sees it, in input order."""
    return pyarrow.dataset.dataset(folder, format=format).to_table().sort_by("row_index")


def rows_of(folder="out", format="arrow"):
    return table_of(folder, format).to_pylist()


def shards_of(folder="out"):
    return sorted(Path(folder, "data").glob("*"))


def manifest_of(folder="out"):
    return json.loads(Path(folder, "_job.json").read_text())


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def jsonl(rows, name="in.jsonl"):
    return write(name, "".join(json.dumps(row) + "\n" for row in rows))


def parquet(columns, name="in.parquet", **options):
    pq.write_table(pa.table(columns), name, **options)
    return name


def numbered(count, bad_every=None):
    """Prompts with many repeats, as only a row's place may identify it."""
    return ["" if bad_every and at % bad_every == 3 else f"prompt {at % 7}" for at in range(count)]


def assert_complete(prompts, folder="out", format="arrow"):
    """Every row is there once, with its own prompt and its own answer."""
    rows = rows_of(folder, format)
    expected = [(at, prompt, text_for(at, prompt) if prompt else None) for at, prompt in enumerate(prompts)]
    assert [(row["row_index"], row["prompt"], row["completion"]) for row in rows] == expected
    manifest = manifest_of(folder)
    assert manifest["state"] == "finished"
    assert (manifest["stats"]["rows"], manifest["stats"]["errors"]) == (len(prompts), prompts.count(""))
