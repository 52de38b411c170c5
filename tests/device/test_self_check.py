"""A simulated card checks itself before a job, and the job gives transformers' tokens whatever it finds."""

import gc
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import batchgen
import tiny
from batchgen.cli import commands
from batchgen.core.errors import Refused, Stopped
from batchgen.core.options import EngineOptions
from batchgen.core.step import SchedulerConfig
from batchgen.device.checks import self_check
from batchgen.device.checks.inputs import Comparison
from batchgen.device.checks.results import CheckResult, ResultStore
from batchgen.device.config import DeviceConfig, find_platform
from batchgen.device.loader import ModelLoader
from batchgen.device.process_group import AllReduce
from batchgen.device.tensor_parallel import all_ranks, common_config
from batchgen.model.checkpoint import Checkpoint
from batchgen_kernels import reference
from simulated_cuda import H100, L4, simulated

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a simulated card stands in for a GPU")

PROMPT, OPTIONS = [5, 9, 200, 17], {"dtype": "float32", "kv_cache": "256KiB", "swap_space": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A folder, and transformers' greedy tokens."""
    built = tiny.build("qwen3", num_hidden_layers=1)
    tokens = built.generate(torch.tensor([PROMPT]), max_new_tokens=2, do_sample=False)[0, len(PROMPT) :]
    return tiny.save(built, tmp_path_factory.mktemp("model")), tokens.tolist()


@pytest.fixture(autouse=True)
def _quick_collections():
    """Each start collects garbage several times, and would search all of torch and transformers for it."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def card(tmp_path, monkeypatch):
    """A small card with one graph, and with a kernel cache of its own."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("batchgen.device.cuda.bucket_sizes", lambda most: [8])
    with simulated(L4, processors=1) as device:
        yield device


@pytest.fixture
def only(monkeypatch):
    """Skips the checks of all kernels but some, to save time. It returns the list of checks that ran."""
    check, ran = self_check.check_kernel, []

    def limit(*names):
        def check_some(name, *others):
            ran.append(name)
            return check(name, *others) if name in names else CheckResult("passed")

        monkeypatch.setattr(self_check, "check_kernel", check_some)
        return ran

    return limit


@pytest.fixture
def job(card, model, caplog):
    """Runs a job, holds its tokens against transformers', and returns its warnings."""

    def run():
        caplog.clear()
        card.counts.clear()
        with (
            caplog.at_level(logging.WARNING),
            batchgen.Generator(model[0], device="cuda", **OPTIONS) as generator,
        ):
            card.counts["replays"] = 0
            (result,) = generator.generate([PROMPT], max_tokens=2, temperature=0)
        assert list(result.completions[0].token_ids) == model[1]
        return [each for each in caplog.messages if "check" in each]

    return run


def seed(patch, operation, kernel):
    patch.setattr(f"batchgen_kernels.gpu.{operation}", kernel)


def raising(error):
    def kernel(*_):
        raise error

    return kernel


def doctor(model, *flags):
    return commands.execute(["doctor", "--model", str(model[0]), "--dtype", "float32", *flags])


def test_the_first_job_checks_every_kernel_in_its_own_variants_and_the_second_none(
    job, card, only, monkeypatch
):
    from batchgen.device.cuda import CudaPlatform

    ran, prepare, compiled = only(*self_check.CHECKS), CudaPlatform.prepare, []

    def counting(*arguments):
        compiled.append(card.counts["compilations"])
        prepare(*arguments)

    monkeypatch.setattr(CudaPlatform, "prepare", counting)
    state = torch.get_rng_state()
    assert job() == [] and card.counts["replays"] == 2
    assert set(ran) == set(self_check.CHECKS)
    assert card.counts["compilations"] == compiled[0] > 0
    assert torch.equal(torch.get_rng_state(), state)
    ran.clear()
    assert job() == [] and ran == []


def test_a_wrong_kernel_is_replaced_until_the_doctor_finds_it_mended(
    job, card, model, only, monkeypatch, capsys
):
    ran = only("activate")
    with monkeypatch.context() as patch:
        seed(patch, "activate", lambda *given: -reference.activate(*given))
        (warning,) = job()
        assert "the activate kernel failed its check" in warning and "reference is used" in warning
        assert card.counts["replays"] == 2
        assert doctor(model) == 1
        assert "Triton, but the reference for activate" in capsys.readouterr().out
    ran.clear()
    assert job() == [warning] and ran == [] and not card.launched["activate_kernel"]
    assert doctor(model) == 0
    assert job() == []


def test_attention_that_cannot_be_compiled_leaves_eager_steps_on_its_reference(job, card, only, monkeypatch):
    from simulated_cuda.launches import Compiled

    only("attend", "normalize")
    compile_kernel = Compiled.__init__

    def failing(self, kernel, *others, **options):
        if kernel.fn.__name__ == "attend_kernel":
            raise RuntimeError("PassManager::run failed")
        compile_kernel(self, kernel, *others, **options)

    monkeypatch.setattr(Compiled, "__init__", failing)
    (warning,) = job()
    assert "attend kernel" in warning and "PassManager" in warning and "without CUDA graphs" in warning
    assert not card.counts["captures"]


def test_a_lack_of_memory_or_an_interrupt_is_not_remembered(job, only, monkeypatch):
    only("normalize")
    with monkeypatch.context() as patch:
        seed(patch, "normalize", raising(KeyboardInterrupt()))
        with pytest.raises(KeyboardInterrupt):
            job()
        seed(patch, "normalize", raising(torch.OutOfMemoryError("CUDA out of memory")))
        (warning,) = job()
    assert "could not be checked" in warning
    assert job() == []


def test_a_fault_stops_the_job_and_the_next_one_does_without_the_kernel(
    job, model, only, monkeypatch, capsys
):
    only("normalize")
    illegal = raising(RuntimeError("CUDA error: an illegal memory access was encountered\nadvice"))

    def in_a_new_process(work):
        """As on a card, the launch returns, and every wait from then on fails."""
        with monkeypatch.context() as patch:

            def poison(*given):
                patch.setattr(torch.cuda, "synchronize", illegal)
                return reference.normalize(*given)

            seed(patch, "normalize", poison)
            return work()

    with pytest.raises(
        Stopped, match=r"^the normalize kernel crashed cuda:0 \(.*illegal.*\); run the same"
    ) as stop:
        in_a_new_process(job)
    assert "\n" not in str(stop.value)
    (warning,) = in_a_new_process(job)
    assert "illegal memory access" in warning

    assert in_a_new_process(partial(doctor, model)) == 1
    checks = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert ["normalize", "CRASHED"] in checks and ["sample", "ok"] in checks


def test_a_card_that_torch_cannot_use_is_refused_and_no_kernel_is_blamed(job, only, monkeypatch):
    only("linear")
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "synchronize", raising(RuntimeError("no kernel image is available")))
        with pytest.raises(Refused, match=r"cannot compute on cuda:0 .*no kernel image"):
            job()
    with monkeypatch.context() as patch:
        seed(patch, "linear", lambda weight, bias: reference.linear(-weight, bias))
        with pytest.raises(Refused, match="torch's own matrix product fails"):
            job()
    assert job() == []


def test_a_capture_that_fails_leaves_eager_steps(job, card, only, monkeypatch):
    only()
    seed(monkeypatch, "activate", lambda x, *others: (x.sum().item(), reference.activate(x, *others))[1])
    (warning,) = job()
    assert "a CUDA graph failed its check" in warning and "eagerly" in warning and card.faults
    card.faults.clear()
    assert job() == [warning] and not card.counts["captures"]


def test_a_replay_that_differs_leaves_eager_steps(job, card, only, monkeypatch):
    def uncaptured(x, *others):
        result = reference.activate(x, *others)
        return result * 0 if torch.cuda.is_current_stream_capturing() else result

    only()
    seed(monkeypatch, "activate", uncaptured)
    (warning,) = job()
    assert "a replayed step differs" in warning and not card.counts["replays"]


def test_an_unwritable_cache_does_not_stop_a_job(job, only, tmp_path, monkeypatch):
    from triton import knobs

    only()
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "batchgen").touch()
    assert job() == []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache" / "batchgen"))
    with knobs.cache.scope():
        (warning,) = job()
    assert "set TRITON_CACHE_DIR" in warning


def test_the_check_leaves_the_pool_its_size(card, model, only, monkeypatch):
    def kv_cache_bytes():
        platform = find_platform("cuda")
        platform.run_self_check(platform.kernels(), inputs)
        return platform.kv_cache_bytes(inputs.spec, torch.float32)

    def load_libraries(*_):
        kept.append(torch.empty(2**24, dtype=torch.uint8, device="cuda"))
        return CheckResult("passed")

    inputs, kept = inputs_on_the_card(model), []
    monkeypatch.setattr(self_check, "check_kernel", load_libraries)
    first = kv_cache_bytes()
    assert kept
    kept.clear()
    assert kv_cache_bytes() == first and not kept


def inputs_on_the_card(model, **options):
    given, platform = EngineOptions(**options), find_platform("cuda")
    spec = Checkpoint(str(model[0]), max_length=given.max_length).spec
    return ModelLoader(spec, DeviceConfig.choose(spec, torch.bfloat16, platform, given)).check_inputs()


def test_results_are_kept_apart_by_shapes_types_versions_and_source(card, model, monkeypatch, tmp_path):
    def folder(**options):
        return self_check.store_for(inputs_on_the_card(model, **options)).folder

    folders = [folder(), folder(dtype="float16"), folder(kv_dtype="fp8"), folder(block_size=8)]
    folders += [folder(max_length=64), folder(quantize="fp8")]
    assert folder(kv_cache=2**16) == folders[0] and folders[0].is_relative_to(tmp_path / "cache")
    read = Path.read_bytes
    for name, value in {
        "triton.__version__": "4",
        "torch.__version__": "3",
        "batchgen.device.checks.self_check.driver_version": lambda: "999",
        "pathlib.Path.read_bytes": lambda file: read(file) + b"#" * (file.name == "attention.py"),
    }.items():
        with monkeypatch.context() as patch:
            patch.setattr(name, value)
            folders.append(folder())
    assert len(set(folders)) == len(folders)


def test_the_doctor_passes_a_card_in_fp8_and_finds_a_wrong_product(
    model, tmp_path, monkeypatch, capsys, only
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    flags = ["doctor", "--model", str(model[0]), "--quantize", "fp8", "--kv-dtype", "fp8"]
    with simulated(H100, processors=1):
        assert commands.execute(flags) == 0
        report = capsys.readouterr().out
        assert all(each in report for each in ("Simulated H100, sm_90", "by Fp8Linear", "CUDA graphs"))

        only("quantized_linear")
        product = torch._scaled_mm
        monkeypatch.setattr(
            torch, "_scaled_mm", lambda x, w, own, scale, *a, **k: product(x, w, own, scale.flip(1), *a, **k)
        )
        assert commands.execute(flags) == 1
        assert "imitated, by FakeQuantLinear" in capsys.readouterr().out


@pytest.mark.parametrize("trouble", [None, "stored", "capture", "replay"])
def test_ranks_use_graphs_only_if_all_can(trouble, tmp_path, monkeypatch):
    cpu = torch.device("cpu")

    def replay(runner):
        replayed.append(runner)
        yield Comparison("a step", torch.ones(1) + (runner.trouble == "replay"), torch.ones(1))

    def start(rank):
        runner = SimpleNamespace(graphs=None, trouble=trouble if rank else None)
        store = ResultStore(tmp_path / str(rank))
        if runner.trouble == "stored":
            store.write("graphs", CheckResult("failed"))
        capture = raising(RuntimeError()) if runner.trouble == "capture" else object
        agree = partial(all_ranks, AllReduce(tmp_path / "ranks", rank, 2, cpu), cpu)
        self_check.SelfCheck(reference, SimpleNamespace(device=cpu), store).install_graphs(
            runner, capture, agree
        )
        return runner.graphs is not None

    replayed = []
    monkeypatch.setattr(self_check, "replay", replay)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(start, range(2))) == [trouble is None] * 2
    assert len(replayed) == (2 if trouble in (None, "replay") else 0)  # its sums need every rank


def test_ranks_get_spans_that_all_their_kernels_take():
    on_the_reference, on_triton = (
        SchedulerConfig(9, 16, 8, 8, 64, (1,), 256, 1, 32),
        SchedulerConfig(7, 16, 8, 8, 64, (), 16, 4, 192),
    )
    assert common_config([on_the_reference, on_triton]) == SchedulerConfig(7, 16, 8, 8, 64, (1,), 16, 1, 32)
