"""Any edit of a large input is seen, and a job that 0.1.0 began goes on as it began."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

from batchgen.core.errors import Refused, Stopped
from batchgen.inputs import changes, files
from job_helpers import jsonl, manifest_of, rows_of, run, write
from stand_in import StandIn


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    """Make a file of a few kilobytes count as large, with samples only of its two ends."""
    monkeypatch.setattr(files, "_HASHED_WHOLE", 1000)
    monkeypatch.setattr(files, "_SAMPLES", 2)
    monkeypatch.setattr(files, "_SAMPLE_BYTES", 100)


def large(name="in.jsonl"):
    return jsonl([{"prompt": f"word {at}"} for at in range(100)], name)


def edit(name="in.jsonl"):
    """Change one word in place, and put the time of the last change back."""
    before = os.stat(name)
    with open(name, "r+b") as file:
        file.seek(Path(name).read_bytes().index(b"word 50"))
        file.write(b"WORD")
    os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))


def as_the_first_release_stored_it(**changed):
    manifest = manifest_of()
    for each in manifest["inputs"]:
        for key in ("layout", "sha256", "stamp"):
            each.pop(key, None)
    for part in ("settings", "given"):
        manifest[part] = {
            key: each for key, each in manifest[part].items() if key not in ("header", "quoting")
        }
    write("out/_job.json", json.dumps(manifest | changed))


def test_an_edit_that_keeps_the_size_and_misses_the_samples_is_refused():
    run(large(), limit=10)
    [stored] = manifest_of()["inputs"]
    assert stored["sha256"] == hashlib.sha256(Path("in.jsonl").read_bytes()).hexdigest()
    edit()
    assert files.inspect("in.jsonl").fingerprint == stored["fingerprint"]
    with pytest.raises(Refused, match=r"in\.jsonl has changed"):
        run("in.jsonl")


def test_such_an_edit_in_mid_run_stops_the_job():
    class Edits(StandIn):
        def load(self):
            super().load()
            edit()

    with pytest.raises(Stopped, match="changed while"):
        run(large(), Edits)


def test_a_file_is_hashed_again_only_if_it_was_touched(monkeypatch):
    hashed, sha256 = [], changes._sha256
    monkeypatch.setattr(changes, "_sha256", lambda file: hashed.append(file.path) or sha256(file))
    names = [large(), large("later.jsonl")]
    run(names, limit=10)
    run(names, limit=20)
    assert hashed == ["in.jsonl"]
    run([shutil.copy("in.jsonl", "moved.jsonl"), "later.jsonl"])
    assert hashed == ["in.jsonl", "moved.jsonl", "later.jsonl"]
    assert len(rows_of()) == 200


def test_a_job_without_hashes_resumes_and_gains_them():
    run(large(), limit=10)
    as_the_first_release_stored_it()
    assert len(run("in.jsonl", limit=20).rows) == 10
    edit()
    with pytest.raises(Refused, match="has changed"):
        run("in.jsonl")


def test_a_tsv_that_the_first_release_misread_resumes_as_it_began():
    name = write("a.tsv", 'id\tprompt\n1\t"a\n2\tb\n3\tc"\n4\td\n5\te\n')
    run(name, quoting="csv", limit=1)
    as_the_first_release_stored_it()
    watch = run(name)
    assert watch.prompts == ["d", "e"]
    assert watch.said("split into rows as when the job began")


def test_a_glob_that_the_first_release_repeated_resumes_as_it_began():
    one, two = jsonl([{"prompt": "a"}], "d/a.jsonl"), jsonl([{"prompt": "b"}], "d/e/b.jsonl")
    run([one, two, one, two, two], limit=1)
    watch = run("d/**")
    assert watch.prompts == ["b", "a", "b", "b"]
    assert watch.said("gives some files twice")
