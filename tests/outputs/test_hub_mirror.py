"""A mirror in a Hugging Face repository: the real client against a small hub of our own, on loopback."""

import base64
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import fsspec
import pytest

from batchgen.core.errors import Refused
from job_helpers import assert_complete, numbered, parquet, run, write

PROMPTS = numbered(120, bad_every=40)
URL = "hf://datasets/me/rows/job"
SHA = "0" * 40


class Hub(BaseHTTPRequestHandler):
    """The dataset me/rows, with the requests that listing, reading and committing need."""

    def answer(self, status, body, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        if "/me/rows" not in path:
            return self.answer(404, {}, X_Error_Code="RepoNotFound")
        if "/resolve/main/" in path:
            content = files[path.partition("/resolve/main/")[2]]
            first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
            return self.answer(200, content[int(first) : int(last or len(content)) + 1])
        if "/tree/main" not in path:
            return self.answer(200, {"id": "me/rows", "sha": SHA})
        folder = (path.partition("/tree/main")[2] + "/").lstrip("/")
        names = {
            folder + name[len(folder) :].split("/")[0] for name in list(files) if name.startswith(folder)
        }
        if folder and not names:
            return self.answer(404, {}, X_Error_Code="EntryNotFound")
        kinds = {name: "file" if name in files else "directory" for name in names}
        sizes = {name: len(files.get(name, b"")) for name in names}
        self.answer(
            200, [{"path": name, "type": kinds[name], "size": sizes[name], "oid": SHA} for name in names]
        )

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if "/preupload/" in self.path:
            modes = [
                {**each, "uploadMode": "regular", "shouldIgnore": False} for each in json.loads(body)["files"]
            ]
            return self.answer(200, {"files": modes})
        assert "/commit/" in self.path
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                self.server.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del self.server.files[line["value"]["path"]]
        self.server.commits += 1
        self.answer(
            200, {"commitUrl": f"{self.server.endpoint}/datasets/me/rows/commit/{SHA}", "commitOid": SHA}
        )

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, small_shards):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files, server.commits, server.endpoint = {}, 0, f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)  # It has sockets of its own.
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.endpoint)
    files = server.endpoint + "/{repo_id}/resolve/{revision}/{filename}"  # derived from ENDPOINT at import
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", files)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": server.endpoint, "token": "made-up"})
    parquet({"prompt": PROMPTS})
    yield server
    server.shutdown()
    server.server_close()


def test_shards_are_committed_and_deleted_in_batches(hub):
    run("in.parquet", mirror=URL, limit=100)
    assert len(hub.files) > 6
    assert hub.commits <= 3
    shutil.rmtree("out")
    assert len(run("in.parquet", mirror=URL, retry_errors=True).rows) == 20 + 3
    assert hub.commits <= 6
    for name, content in hub.files.items():
        write(f"copy/{name}", content)
    assert_complete(PROMPTS, "copy/job")


def test_a_mistyped_repository_is_refused(hub):
    with pytest.raises(Refused, match="there is no such repository"):
        run("in.parquet", mirror="hf://datasets/me/mistyped/job")
