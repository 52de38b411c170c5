"""The coordinator and its actors with threads in place of Ray, so that a test decides when each one fails."""

import pickle
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from batchgen.core.errors import Refused, Stopped
from batchgen.core.options import EngineOptions
from batchgen.job import pipeline
from batchgen.job.distributed import actor, coordinator, partitioner, ray_cluster
from batchgen.job.distributed.coordinator import WorkerDied
from batchgen.job.distributed.ray_cluster import WorkerResources, resources_per_worker
from batchgen.job.progress import Observer, Progress
from job_helpers import assert_complete, command, jsonl, numbered, parquet, rows_of, run, shards_of, wait_for
from stand_in import StandIn, text_for


class Threaded:
    """An actor that cannot be killed: like one behind a broken network, it only stops answering."""

    def __init__(self, config):
        job, notices = pickle.loads(pickle.dumps((config.job, config.notices)))
        self.actor = actor.Actor(replace(config, job=job, notices=notices))
        self.calls, self.fate = ThreadPoolExecutor(1), None

    def call(self, method, *arguments):
        if self.fate is None:
            return self.calls.submit(self.answer, method, arguments)
        answer = Future()
        if self.fate == "dead":
            answer.set_exception(WorkerDied("a test killed it"))
        return answer

    def answer(self, method, arguments):
        try:
            return getattr(self.actor, method)(*arguments)
        except SystemExit:  # which stands for the end of the process
            raise WorkerDied("its engine killed it") from None

    def kill(self):
        self.fate = "dead"


@pytest.fixture(autouse=True)
def remotes(monkeypatch, small_shards):
    made = []
    monkeypatch.setattr(actor, "REPORT_SECONDS", 0.005)
    monkeypatch.setattr(ray_cluster, "connected", lambda address: nullcontext())
    monkeypatch.setattr(ray_cluster, "Spawner", lambda job: lambda: made.append(Threaded(job)) or made[-1])
    yield made
    for remote in made:
        remote.actor._stop.set()
        with remote.actor._changed:
            remote.actor._changed.notify_all()


def remote_of(engine, remotes):
    return next(each for each in remotes if getattr(each.actor._worker, "_engine", None) is engine)


def test_each_engine_gets_one_stream_and_each_row_one_engine(monkeypatch):
    class Counting(StandIn):
        streams = 0

        def stream(self, *arguments):
            self.streams += 1
            return super().stream(*arguments)

    monkeypatch.setattr(partitioner, "FULL_ROWS", 100)
    prompts = numbered(1500, bad_every=40)
    job = run(jsonl([{"prompt": each} for each in prompts]), Counting, workers=3, mirror="mirror")
    assert [engine.streams for engine in job.engines] == [1, 1, 1]
    assert [row.index for row in job.rows] == [*range(1500)]
    assert job.finished.stats["tokens_generated"] == job.finished.stats["output_tokens"]
    assert_complete(prompts)
    assert_complete(prompts, "mirror")


def test_a_faster_worker_takes_more_rows(monkeypatch):
    streams, engines = count(), []

    class OneStalls(StandIn):
        def stream(self, *arguments):
            engines.append(self)
            if next(streams) == 0:
                wait_for(lambda: max(len(each.seen) for each in engines) > 1200)
            return super().stream(*arguments)

    monkeypatch.setattr(partitioner, "FULL_ROWS", 100)
    run(parquet({"prompt": numbered(2000)}), OneStalls, workers=2)
    assert len(engines[0].seen) < 800
    assert_complete(numbered(2000))


@pytest.mark.parametrize("fate", ["dead", "silent"])
def test_a_worker_that_comes_back_from_the_dead_cannot_publish(fate, remotes, monkeypatch):
    streams, wake, fallen = count(), threading.Event(), []

    class OneFreezes(StandIn):
        def stream(self, *arguments):
            freezes = next(streams) == 0
            for step, results in enumerate(super().stream(*arguments)):
                if freezes and step == 8:
                    wait_for(lambda: len(shards_of()) > 1)
                    fallen.append(remote_of(self, remotes))
                    wait_for(lambda: not fallen[0].actor._report.progress.rows)
                    fallen[0].fate = fate
                    wake.wait(60)
                yield results

    class Watching(Observer):
        progress = Progress()

        def advance(self, progress):
            self.progress.add(progress)
            if fallen and fallen[0].fate == "silent":
                monkeypatch.setattr(coordinator, "SILENT_SECONDS", 1.0)
            elif fate == "silent":
                monkeypatch.setattr(coordinator, "SILENT_SECONDS", 120.0)

    prompts, watching = numbered(600, bad_every=20), Watching()
    name = parquet({"prompt": prompts})
    pipeline.run(name, make_engine=OneFreezes, observer=watching, output="out", workers=2)
    assert len(remotes) > 2
    assert (watching.progress.rows, len(watching.progress.failed)) == (600, 30)
    assert_complete(prompts)

    # Even into another job in the same folder, which lacks its rows and whose shards it has never read.
    run(name, overwrite=True, limit=0)
    wake.set()
    assert isinstance(fallen[0].actor._stream.exception(60), Stopped)
    assert rows_of() == []


def test_a_worker_that_reports_while_its_engine_hangs_is_replaced(monkeypatch):
    streams, wake = count(), threading.Event()

    class OneHangs(StandIn):
        pause = 0.02

        def stream(self, *arguments):
            if next(streams) == 0:
                wake.wait(10)
            return super().stream(*arguments)

    monkeypatch.setattr(coordinator, "STUCK_SECONDS", 0.5)
    job = run(parquet({"prompt": numbered(240)}), OneHangs, workers=1)
    wake.set()
    assert job.said("its engine made no step")
    assert_complete(numbered(240))


def test_the_time_that_the_command_is_suspended_is_not_a_workers_silence(remotes, monkeypatch):
    class Suspended(Observer):
        def advance(self, progress):
            if not hasattr(self, "clock"):
                self.clock = SimpleNamespace(monotonic=lambda: time.monotonic() + 3600)
                monkeypatch.setattr(coordinator, "time", self.clock)

    class Slow(StandIn):
        pause = 0.3

    monkeypatch.setattr(actor, "REPORT_SECONDS", 0.25)
    pipeline.run(parquet({"prompt": ["a"]}), make_engine=Slow, observer=Suspended(), output="out", workers=1)
    assert len(remotes) == 1


def test_workers_that_keep_dying_end_the_job():
    class Doomed(Threaded):
        def call(self, method, *arguments):
            self.fate = "dead" if method in ("exchange", "probe") else self.fate
            return super().call(method, *arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stopped, match="worker 1 died 3 times"):
        patch.setattr(ray_cluster, "Spawner", lambda job: lambda: Doomed(job))
        run(parquet({"prompt": numbered(100)}), workers=1)
    run("in.parquet", workers=2)
    assert_complete(numbered(100))


def poisoned(count, poison):
    return ["poison" if at in poison else prompt for at, prompt in enumerate(numbered(count))]


def assert_only_poison_failed(prompts):
    expected = [
        (at, "crashed", None) if prompt == "poison" else (at, None, text_for(at, prompt))
        for at, prompt in enumerate(prompts)
    ]
    assert [(row["row_index"], row["error_code"], row["completion"]) for row in rows_of()] == expected


def dying_engine(dies_on):
    class Dying(StandIn):
        def answer(self, row, options):
            if dies_on(row):
                raise SystemExit
            return super().answer(row, options)

    return Dying


@pytest.mark.parametrize(
    ("rows", "poison", "workers"),
    [(1, {0}, 1), (1500, {700}, 1), (600, {0, 1, 2, 299, 599}, 3), (6, {0, 1, 2, 3, 4, 5}, 2)],
)
def test_a_row_that_kills_workers_fails_alone(rows, poison, workers, remotes):
    prompts, watching = poisoned(rows, poison), Observer()
    watching.advance = (progress := Progress()).add
    engine = dying_engine(lambda row: row.prompt == "poison")
    name = parquet({"prompt": prompts})
    pipeline.run(name, make_engine=engine, observer=watching, output="out", workers=workers)
    assert_only_poison_failed(prompts)
    assert (progress.rows, len(progress.failed)) == (rows, len(poison))
    assert len(remotes) - workers <= 6 * len(poison)  # Each death costs a model load.


def test_a_row_is_not_blamed_for_dying_once_alone(remotes):
    deaths = count()
    engine = dying_engine(lambda row: row.prompt == "prompt 0" and next(deaths) < 3)
    run(parquet({"prompt": numbered(1)}), engine, workers=1)
    assert len(remotes) == 4
    assert_complete(numbered(1))


def test_no_row_is_blamed_where_anything_would_die():
    with pytest.raises(Stopped, match="worker 1 died 3 times"):
        run(parquet({"prompt": numbered(5)}), dying_engine(lambda row: True), workers=1)
    assert rows_of() == []


def test_a_row_that_makes_the_engine_raise_is_found_by_the_third_run():
    class Raising(StandIn):
        def answer(self, row, options):
            if row.prompt == "poison":
                raise RecursionError("too deep")
            return super().answer(row, options)

    name = parquet({"prompt": (prompts := poisoned(6, {4}))})
    for _ in range(2):
        with pytest.raises(Stopped, match="RecursionError: too deep"):
            run(name, Raising, workers=1)
    assert run(name, Raising, workers=1).said("row 4 fails")
    assert_only_poison_failed(prompts)


def test_a_fault_of_one_engine_is_one_line_and_any_number_of_workers_resumes(capsys):
    streams = count()

    class OneFails(StandIn):
        def stream(self, *arguments):
            fails = next(streams) == 0
            for step, results in enumerate(super().stream(*arguments)):
                if fails and step == 3:
                    raise RuntimeError("the device fell off")
                yield results

    prompts = numbered(800)
    assert command("run", parquet({"prompt": prompts}), "-o", "out", "--workers", 2, engine=OneFails) == 1
    assert capsys.readouterr().err.splitlines()[-1] == "error: RuntimeError: the device fell off"
    saved = {row["row_index"] for row in rows_of()}
    assert 24 <= len(saved) < 800
    redone = [*run("in.parquet", workers=3, part="1/2").rows, *run("in.parquet", workers=1).rows]
    assert sorted(row.index for row in redone) == sorted({*range(800)} - saved)
    assert_complete(prompts)


def test_a_signal_saves_every_finished_row():
    engines = []

    class Slow(StandIn):
        pause = 0.02

        def load(self):
            super().load()
            engines.append(self)

    class Interrupting(Observer):
        def advance(self, progress):
            if progress.rows and not hasattr(self, "sent"):
                self.sent = signal.raise_signal(signal.SIGINT)

    name = parquet({"prompt": numbered(20_000)})
    with pytest.raises(KeyboardInterrupt):
        pipeline.run(name, make_engine=Slow, observer=Interrupting(), output="out", workers=2)
    assert 0 < sum(len(each.seen) for each in engines) == len(rows_of()) < 20_000


def test_a_second_signal_still_shuts_the_workers_out(monkeypatch):
    class Impatient(Threaded):
        def call(self, method, *arguments):
            if method == "exchange":
                signal.raise_signal(signal.SIGINT)
            return super().call(method, *arguments)

    class Slow(StandIn):
        pause = 0.2

    monkeypatch.setattr(ray_cluster, "Spawner", lambda job: lambda: Impatient(job))
    with pytest.raises(KeyboardInterrupt):
        run(parquet({"prompt": numbered(8)}), Slow, workers=1)
    assert not list(Path("out").glob(".unfinished*"))


def test_a_signal_that_also_ends_ray_is_still_an_interruption(monkeypatch):
    class Signalled(Threaded):
        def call(self, method, *arguments):
            if method != "exchange":
                return super().call(method, *arguments)
            self.kill()
            answer = super().call(method, *arguments)
            answer.result = lambda: signal.raise_signal(signal.SIGINT) or Future.result(answer)
            return answer

    def spawner(job):
        yield Signalled(job)
        raise Stopped("Ray has ended on this machine")

    monkeypatch.setattr(ray_cluster, "Spawner", lambda job: spawner(job).__next__)
    with pytest.raises(KeyboardInterrupt):
        run(parquet({"prompt": ["a"]}), workers=1)


def test_a_flood_of_failures_stops_the_workers():
    with pytest.raises(Stopped, match="of the first 300 rows failed"):
        run(parquet({"prompt": [""] * 300}), workers=2)


def test_workers_with_other_hardware_take_the_dtype_of_the_first():
    kinds = iter(["float32", "bfloat16"])

    def engine(options, *, today=None):
        return StandIn(
            replace(options, dtype=next(kinds)) if options.dtype == "auto" else options, today=today
        )

    job = run(parquet({"prompt": numbered(100)}), engine, workers=2)
    assert len(job.engines) == 3
    assert len({each.dtype for each in job.engines if each.loaded}) == 1


@pytest.mark.parametrize("lacks", ["input", "same input", "output"])
def test_a_worker_that_cannot_reach_the_files_is_refused_before_any_engine(lacks, monkeypatch, tmp_path):
    name = parquet({"prompt": numbered(10)})
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    if lacks != "input":
        shutil.copy(name, elsewhere) if lacks == "output" else parquet({"prompt": ["b"]}, elsewhere / name)

    class Stranger(Threaded):
        def call(self, method, *arguments):
            monkeypatch.chdir(elsewhere)
            return super().call(method, *arguments)

    monkeypatch.setattr(ray_cluster, "Spawner", lambda job: lambda: Stranger(job))
    with pytest.raises(Refused, match=f"shared file system.*{'out$' if lacks == 'output' else name}"):
        run(name, engine=None, workers=1)
    assert not list(Path(tmp_path).rglob("out"))


def test_another_part_may_make_the_output_while_workers_start(monkeypatch):
    class Late(Threaded):
        def call(self, method, *arguments):
            if method == "check":
                run("in.parquet", part="1/2")
            return super().call(method, *arguments)

    monkeypatch.setattr(ray_cluster, "Spawner", lambda job: lambda: Late(job))
    run(parquet({"prompt": numbered(20)}), workers=1, part="2/2")
    assert_complete(numbered(20))


def test_without_ray_there_is_one_line(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert command("run", jsonl([{"prompt": "a"}]), "--workers", 2) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "pip install 'batchgen[ray]'" in line


def test_shares_of_a_cluster():
    head, large = {"CPU": 4, "memory": 1600}, {"CPU": 16, "GPU": 8, "memory": 6400}
    assert resources_per_worker([head], 2, EngineOptions(), False) == WorkerResources(2, 0, 200)
    assert resources_per_worker([head], 8, EngineOptions(kv_cache=7), False) == WorkerResources(0.5, 0, 7)
    assert resources_per_worker([head, large], 4, EngineOptions(device="cpu"), False) == WorkerResources(
        4, 0, 400
    )
    assert resources_per_worker([head, large], 4, EngineOptions(tensor_parallel=2), False) == WorkerResources(
        4, 2, None
    )
    with pytest.raises(Refused, match="needs 10 GPUs, and Ray finds 8"):
        resources_per_worker([head, large], 5, EngineOptions(tensor_parallel=2), False)
    assert resources_per_worker([head], 5, EngineOptions(device="cuda"), True) == WorkerResources(4, 1, None)


def test_workers_generate_only_what_an_update_leaves():
    prompts = [f"prompt {at}" for at in range(120)]
    run(parquet({"prompt": prompts}))
    prompts[::10] = [f"new {at}" for at in range(12)]
    assert run(parquet({"prompt": prompts}), update=True, workers=2).prompts == prompts[::10]
    assert_complete(prompts)
    watch = run(parquet({"prompt": prompts[:100]}), update=True, workers=2)
    assert not any(engine.loaded for engine in watch.engines)
    assert_complete(prompts[:100])
