"""A mirror in S3: the real s3fs against moto's server, on loopback and with made-up credentials."""

import os
import shutil
import threading
import uuid
from urllib.parse import parse_qs

import boto3
import fsspec
import pytest
import s3fs
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server

from batchgen.core.errors import Refused, Stopped
from batchgen.outputs import time_limits
from job_helpers import assert_complete, command, numbered, parquet, run, wait_for
from stand_in import StandIn

PROMPTS = numbered(12)


class Gate:
    """Stands before moto, and answers a request itself if `status_for` gives a status."""

    def __init__(self):
        self._app, self.status_for = create_backend_app("s3"), None

    def __call__(self, request, respond):
        if not (self.status_for and (status := self.status_for(request))):
            return self._app(request, respond)
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        body = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
        respond(status, [("Content-Type", "application/xml"), ("Content-Length", str(len(body)))])
        return [] if request["REQUEST_METHOD"] == "HEAD" else [body]


class Silent(WSGIRequestHandler):
    def log(self, *arguments):
        pass


@pytest.fixture(scope="module")
def server():
    variables = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "made-up",
        "AWS_SECRET_ACCESS_KEY": "made-up",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "*",
    }
    server = make_server("127.0.0.1", 0, Gate(), threaded=True, request_handler=Silent)
    endpoint = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("AWS_PROFILE", raising=False)
        for name, value in variables.items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
        server.client = boto3.client("s3", endpoint_url=endpoint)  # another machine's
        yield server
    s3fs.S3FileSystem.clear_instance_cache()
    server.shutdown()


@pytest.fixture
def bucket(server, scratch_folder):
    parquet({"prompt": PROMPTS})
    server.client.create_bucket(Bucket=(name := uuid.uuid4().hex))
    yield name
    server.app.status_for = None


def test_rights_to_one_prefix_are_enough(server, bucket):
    def policy(request):
        """Allow only keys and listings under jobs/a/. Like S3, deny that a key is missing, to be strict."""
        key = request["PATH_INFO"].removeprefix(f"/{bucket}").lstrip("/")
        [prefix] = parse_qs(request["QUERY_STRING"]).get("prefix", [""])
        if key and request["REQUEST_METHOD"] == "PUT":
            written.add(key)
        is_allowed = (key or prefix).startswith("jobs/a/") and (not key or key in written)
        return None if is_allowed else "403 Forbidden"

    url, written, server.app.status_for = f"s3://{bucket}/jobs/a", set(), policy
    run("in.parquet", mirror=url, limit=5)
    shutil.rmtree("out")
    assert [row.index for row in run("in.parquet", mirror=url).rows] == [*range(5, 12)]
    assert_complete(PROMPTS)
    assert command("export", url, "rows.csv") == 0


def test_a_mistyped_bucket_is_refused_and_not_created(server, bucket):
    with pytest.raises(Refused, match="s3://mistyped/job: there is no such bucket"):
        run("in.parquet", mirror="s3://mistyped/job")
    assert "mistyped" not in [each["Name"] for each in server.client.list_buckets()["Buckets"]]
    assert not os.path.exists("out")


def test_what_another_machine_has_added_is_seen(server, bucket):
    url = f"s3://{bucket}/job"
    fsspec.filesystem("s3").pipe_file(f"{url}/notes.txt", b"")
    fsspec.filesystem("s3").ls(url)  # which s3fs now has in its cache
    run("in.parquet", output="elsewhere")
    for name in ("_job.json", *(f"data/{each}" for each in os.listdir("elsewhere/data"))):
        with open(f"elsewhere/{name}", "rb") as file:
            server.client.put_object(Bucket=bucket, Key=f"job/{name}", Body=file.read())
    assert run(url, output="next").prompts == PROMPTS
    assert run("in.parquet", mirror=url).engines == []
    assert_complete(PROMPTS)


def test_an_upload_that_is_denied_is_reported_at_once_with_its_cause(server, bucket, capsys):
    class Waiting(StandIn):
        def stream(self, *arguments):
            wait_for(lambda: "fails, and is being retried: Access Denied" in capsys.readouterr().err)
            return super().stream(*arguments)

    server.app.status_for = lambda request: request["REQUEST_METHOD"] == "PUT" and "403 Forbidden"
    assert command("run", "in.parquet", "-o", "out", "--mirror", f"s3://{bucket}", engine=Waiting) == 1
    assert "Access Denied; the rows are safe in out" in capsys.readouterr().err
    assert_complete(PROMPTS)


@pytest.mark.parametrize("is_down_at_first", [True, False])
def test_a_store_that_never_answers_is_reported_and_given_up(is_down_at_first, server, bucket, monkeypatch):
    released = threading.Event()

    def go_down():
        monkeypatch.setattr(time_limits, "SLOW_SECONDS", 0.01)
        monkeypatch.setattr(time_limits, "TIMEOUT_SECONDS", 0.2)
        server.app.status_for = lambda request: released.wait() and "403 Forbidden"

    class Loading(StandIn):
        def load(self):
            go_down()
            super().load()

    notices = []
    monkeypatch.setattr("job_helpers.Watch.notice", lambda watch, text: notices.append(text))
    if is_down_at_first:
        go_down()
    try:
        with pytest.raises(Refused if is_down_at_first else Stopped, match="did not succeed within"):
            run("in.parquet", Loading, mirror=f"s3://{bucket}/job")
    finally:
        released.set()
    assert sum("is slow or failing; waiting up to" in notice for notice in notices) == 1
