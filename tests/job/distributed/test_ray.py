"""A real Ray on loopback. However a job is spread, it has the rows and tokens of one engine."""

import ipaddress
import os
import signal
import socket
import sys
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import psutil
import pytest
from mortal import dies_once

from batchgen.core.errors import Refused, Stopped
from batchgen.core.options import ScaleOptions
from batchgen.job import pipeline
from batchgen.job.distributed import ray_cluster
from batchgen.job.distributed.ray_local import _serve, joining_on_loopback, private_ray
from job_helpers import (
    Watch,
    assert_complete,
    command,
    jsonl,
    numbered,
    parquet,
    rows_of,
    run,
    shards_of,
    spawn,
    wait_for,
    write,
)


@pytest.fixture(scope="module")
def address():
    with pytest.MonkeyPatch.context() as patch, joining_on_loopback():
        patch.setenv("OMP_NUM_THREADS", "1")
        with private_ray() as address:
            yield address


@pytest.fixture(scope="module")
def job(tiny_model, tmp_path_factory):
    """Sampled rows and beam searches in one job, so that each worker's start is paid for once."""
    kinds = [{"n": 2, "temperature": 1.0}, {"n": 2, "beam": 3}]
    rows = [{"prompt": f"count to {at % 5}", "how": kinds[at % 2]} for at in range(24)]
    return {
        "inputs": jsonl(rows, tmp_path_factory.mktemp("spread") / "in.jsonl"),
        "output": "out",
        "row_options": "how",
        "model": tiny_model,
        "device": "cpu",
        "dtype": "float32",
        "kv_cache": "8MiB",
        "max_tokens": 6,
    }


def tokens_of(folder="out"):
    return [(row["row_index"], [each["token_ids"] for each in row["completions"]]) for row in rows_of(folder)]


@pytest.fixture(scope="module")
def expected(job, tmp_path_factory):
    tokens = tokens_of(pipeline.run(**{**job, "output": tmp_path_factory.mktemp("alone")}).output)
    assert [len(completions) for _, completions in tokens] == [2] * 24
    assert tokens[0][1] != tokens[10][1]  # one prompt, sampled in two rows
    assert tokens[1][1] == tokens[11][1]  # and searched in two
    return tokens


@pytest.mark.parametrize("workers", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_workers_give_the_same_tokens(workers, address, job, expected):
    pipeline.run(**job, workers=workers, ray_address=address)
    assert tokens_of() == expected


def test_so_do_two_of_which_one_is_killed(address, job, expected, capsys):
    watch = Watch()
    pipeline.run(**job, workers=2, ray_address=address, make_engine=dies_once, observer=watch)
    assert watch.said("and is replaced; 11 rows run again"), watch.notices
    assert not capsys.readouterr().out
    assert tokens_of() == expected


def test_so_do_three_parts_at_once(job, expected):
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda part: pipeline.run(**job, part=f"{part}/3"), (1, 2, 3)))
    assert tokens_of() == expected


def test_an_address_where_nothing_listens_is_one_line(capsys):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        flags = ["--workers", 1, "--ray-address", f"127.0.0.1:{ours.getsockname()[1]}"]
        assert command("run", jsonl([{"prompt": "a"}]), *flags) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "cannot reach a Ray cluster" in line


def test_so_is_one_where_something_else_listens(monkeypatch):
    def answer():
        with ours.accept()[0] as caller:
            caller.recv(100)
            caller.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    monkeypatch.setattr("ray.init", None)  # it would try for many minutes
    with socket.create_server(("127.0.0.1", 0)) as ours, ThreadPoolExecutor(1) as thread:
        thread.submit(answer)
        with pytest.raises(Refused, match="something else listens"):
            run(jsonl([{"prompt": "a"}]), workers=1, ray_address=f"127.0.0.1:{ours.getsockname()[1]}")


@pytest.mark.parametrize("address", ["127.0.0.1:65536", "é" * 63 + ":6379"], ids=["port", "host"])
def test_an_impossible_address_is_refused(address):
    with pytest.raises(Refused, match="HOST:PORT"):
        ScaleOptions(workers=1, ray_address=address)


def test_sigterm_while_ray_is_joined_is_an_interruption(monkeypatch):
    def init(*arguments, **options):
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(number))  # as `ray.init` begins
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("ray.init", init)
    assert command("run", jsonl([{"prompt": "a"}]), "--workers", 1, "--ray-address", "auto") == 143


def test_a_workers_fault_keeps_its_traceback_for_whoever_asks():
    failed = Future()
    error = ray_cluster.RayTaskError("load", 'File "weights.py", line 7', Refused("no weights"))
    failed.set_exception(error.as_instanceof_cause())
    method = SimpleNamespace(remote=lambda: SimpleNamespace(future=lambda: failed))
    fault = ray_cluster._RayHandle(SimpleNamespace(load=method)).call("load").exception(1)
    assert str(fault) == "no weights"
    assert "weights.py" in "".join(traceback.format_exception(fault))


def test_no_worker_is_waited_for_once_ray_has_ended_here(monkeypatch):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        node = {"NodeID": "a", "Alive": True, "Resources": {}, "NodeManagerAddress": "127.0.0.1"}
        monkeypatch.setattr("ray.nodes", lambda: [{**node, "NodeManagerPort": ours.getsockname()[1]}])
        monkeypatch.setattr("ray.get_runtime_context", lambda: SimpleNamespace(get_node_id=lambda: "a"))
        monkeypatch.setattr("ray.remote", lambda **share: lambda actor: None)
        monkeypatch.setattr(ray_cluster, "connected", lambda address: nullcontext())
        with pytest.raises(Stopped, match="Ray has ended on this machine"):
            run(jsonl([{"prompt": "a"}]), workers=1)


def test_a_private_ray_has_only_the_cores_that_the_command_may_use(monkeypatch):
    def init(*arguments, **options):
        raise SystemExit(options.get("num_cpus"))

    monkeypatch.setattr("ray.init", init)
    monkeypatch.setattr("ray._private.node.Node.start_api_server", None)  # `_serve` replaces it
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {4}, raising=False)
    with pytest.raises(SystemExit, match=r"^1$"):
        _serve()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.slow
def test_a_private_ray_stays_on_loopback_and_ends_with_the_command():
    prompts = numbered(20_000)
    flags = ["run", parquet({"prompt": prompts}), "-o", "out", "--workers", 2]
    for name in ("random.py", "pyarrow.py"):  # the command does not import from here, nor may Ray's processes
        write(name, "raise RuntimeError('a script of the user')")
    with spawn(*flags, pause=0.1, start_new_session=True) as running:
        try:
            wait_for(lambda: len(shards_of()) > 2 or running.poll() is not None, 300)
            started = psutil.Process(running.pid).children(recursive=True)
            lines, hosts = [], set()
            for process in [psutil.Process(running.pid), *started]:
                with suppress(psutil.NoSuchProcess):
                    lines.append(" ".join(process.cmdline()))
                    hosts |= {
                        end.ip
                        for each in process.net_connections()
                        for end in (each.laddr, each.raddr)
                        if end
                    }
        finally:
            os.killpg(running.pid, signal.SIGTERM)
        said = running.communicate()[1]
    assert running.returncode == 143, said
    assert said.splitlines()[-1] == "interrupted; the same command resumes"
    assert any("raylet" in line for line in lines)
    assert not any("dashboard.py" in line for line in lines)
    assert hosts
    assert all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts), hosts
    wait_for(lambda: not any(map(is_alive, started)))
    assert sorted(os.listdir("out")) == [".lock", "_job.json", "data"]
    run("in.parquet")
    assert_complete(prompts)
