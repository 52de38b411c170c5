"""Inputs at HTTP URLs, against a server on the loopback interface."""

import gzip
import hashlib
import pickle
import re
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from batchgen.core.errors import Refused, Stopped
from batchgen.inputs import files, http_file
from input_helpers import read
from job_helpers import jsonl, parquet, rows_of, run, write
from stand_in import StandIn

ROWS = [{"prompt": "a"}, {"prompt": "b"}]


class Handler(BaseHTTPRequestHandler):
    """Serves the working folder. Like a signed URL, it answers only GET."""

    def do_GET(self):
        server, path = self.server, Path(self.path.partition("?")[0][1:])
        server.requests.append(self.path)
        fault = server.faults.pop(0) if server.faults else None
        if isinstance(fault, int) or not path.is_file():
            return self.send_error(fault or 404)
        body = path.read_bytes()
        status, headers = 200, {"ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        if server.style == "ranges" and (
            span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        ):
            start, stop = int(span[1]), min(int(span[2]) + 1, len(body))
            status, headers["Content-Range"] = 206, f"bytes {start}-{stop - 1}/{len(body)}"
            body = body[start:stop]
        if server.style == "encoded":
            body, headers["Content-Encoding"] = gzip.compress(body), "gzip"
        if server.style != "no length":
            headers["Content-Length"] = len(body)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        server.sent += len(body)
        self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(http_file, "RETRY_SECONDS", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.style, server.faults, server.requests, server.sent = "ranges", [], [], 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("style", ["ranges", "whole", "no length", "encoded"])
def test_every_kind_of_file_from_every_kind_of_server(server, style):
    server.style = style
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write(write("a.csv", "prompt\na\nb\n"))
    write("a.jsonl.gz", gzip.compress(Path(jsonl(ROWS)).read_bytes()))
    for name in ("in.jsonl", "a.csv", "a.jsonl.gz", parquet({"prompt": ["a", "b"]})):
        server.requests.clear()
        assert read(f"{server.url}/{name}?x=[1]").rows == ROWS
        assert style == "ranges" or len(server.requests) == 1
    for member in ("a.csv", "*.csv"):
        assert read(f"zip://{member}::{server.url}/a.zip").rows == ROWS
    sent_to_a_worker = pickle.loads(pickle.dumps(files.inspect(f"{server.url}/a.csv")))
    with sent_to_a_worker.open() as stream:
        assert stream.read() == b"prompt\na\nb\n"


@pytest.mark.parametrize(
    ("faults", "words", "requests"),
    [([403], "403 Forbidden", 1), ([404], "404 Not Found", 1), ([503] * 3, "503 .* in 3 attempts", 3)],
)
def test_a_failure_is_reported_with_its_true_cause(server, faults, words, requests):
    server.faults = list(faults)
    with pytest.raises(Refused, match=f"cannot read {server.url}/in.jsonl .*{words}"):
        run(f"{server.url}/{jsonl(ROWS)}?signature=secret")
    assert len(server.requests) == requests


def test_a_server_that_is_gone_is_reported_without_the_secret(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(Refused, match="Connection refused") as refusal:
        run(f"{server.url}/a.csv?signature=secret")
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("style", ["ranges", "whole"])
def test_transient_failures_are_retried(server, style):
    server.style, server.faults = style, [503, "cut", None] + [429, "cut", None] * 5
    assert run(f"{server.url}/{jsonl(ROWS)}").prompts == ["a", "b"]


def test_no_secret_is_stored_and_a_new_signature_resumes(server):
    write("in.jsonl", '{"prompt": "a"}\n{broken\n{"prompt": "b"}\n')
    url = server.url.replace("//", "//me:secret@") + "/in.jsonl?signature=secret"
    watch = run(url, limit=2, output=None)
    assert set(server.requests) == {"/in.jsonl?signature=secret"}
    stored = b"".join(path.read_bytes() for path in Path("in-completions").rglob("*") if path.is_file())
    assert f"{server.url}/in.jsonl, line 2".encode() in stored
    assert b"secret" not in stored
    assert not watch.said("secret")
    assert run(url + "2", output=None).prompts == ["b"]


def test_a_file_that_changes_on_the_server_stops_the_job(server):
    class Edits(StandIn):
        def load(self):
            super().load()
            jsonl(ROWS[::-1])

    with pytest.raises(Stopped, match="changed while"):
        run(f"{server.url}/{jsonl(ROWS)}", Edits)


def test_a_large_table_is_not_downloaded_whole_and_its_etag_shows_an_edit(server, monkeypatch):
    monkeypatch.setattr(files, "_HASHED_WHOLE", 1000)
    monkeypatch.setattr(files, "_SAMPLES", 2)
    columns = {"prompt": ["a", "b"], "image": [bytes(2 << 20) + b"word", bytes(2 << 20)]}
    url = f"{server.url}/{parquet(columns, compression='none')}"
    run(url, drop="image", limit=1)
    assert [row["prompt"] for row in rows_of()] == ["a"]
    assert server.sent < 2 << 20
    write("in.parquet", Path("in.parquet").read_bytes().replace(b"word", b"WORD"))
    with pytest.raises(Refused, match="has changed since"):
        run(url, drop="image")


def test_a_web_page_is_not_taken_for_data(server):
    with pytest.raises(Refused, match="is a web page"):
        run(f"{server.url}/{write('a.csv', '<!DOCTYPE html><title>Sign in</title>')}")
