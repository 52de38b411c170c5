"""Each trap of the simulated device fires on the mistake that it is for, and not on the correct code."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from . import H100, L4, T4, Fault, simulated

GIB, FP8 = 2**30, torch.float8_e4m3fn


def ones(*shape):
    return torch.ones(shape, device="cuda")


def captured(work, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = work()
    return graph, result


def test_tensors_claim_the_card_until_they_are_copied_back():
    x = torch.tensor([[1.0, 2.0]], device="cuda")
    with torch.inference_mode():
        made = [x.T, x + 1, x.half(), x.new_zeros(2), torch.nn.functional.linear(x, x), x.cpu().to(x)]
    assert {each.device for each in made} == {torch.device("cuda", 0)}
    assert not (x.cpu().is_cuda or torch.zeros_like(x, device="cpu").is_cuda or x.cpu().is_pinned())
    assert x.cpu().numpy().tolist() == [[1, 2]]
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(2),
        lambda x: x + torch.ones(2).pin_memory(),
        lambda x: torch.cat([x, torch.ones(2)]),
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: torch.ones(2)[x.long()],
        lambda x: torch.tensor(1.0).add_(x[0]),
    ],
)
def test_devices_cannot_be_mixed(mix, trap):
    x = ones(2)
    assert (x * torch.tensor(2.0))[torch.tensor([1])].tolist() == [2]  # scalars and indices may be the host's
    with trap("same device"):
        mix(x)


@pytest.mark.parametrize("size", [8, 8 * GIB])
def test_fresh_memory_is_poisoned(size):
    assert torch.empty(size, dtype=torch.bfloat16, device="cuda")[-8:].isnan().all()
    assert ones(1).new_empty(2, dtype=torch.int32).min() > 2**30
    assert torch.empty(2, pin_memory=True).isnan().all()


def test_a_capture_runs_nothing_and_a_replay_uses_its_addresses_and_scalars():
    x, calls, factor = ones(2), torch.zeros(1, device="cuda"), torch.tensor(2.0)
    graph, y = captured(lambda: (calls.add_(1), x * factor + 1)[1])
    assert calls.item() == 0
    assert y.isnan().all()
    x.fill_(5), factor.fill_(100)
    graph.replay()
    assert (y.tolist(), calls.item()) == ([11, 11], 1)


def test_a_graph_does_not_keep_its_inputs_alive(trap):
    inputs = [ones(2)]
    graph, _ = captured(lambda: inputs[0] + 1)
    inputs[0] = ones(2)
    with trap("freed"):
        graph.replay()


def test_graphs_that_share_a_pool_overwrite_the_outputs_of_later_captures():
    x = ones(2)
    first, _ = captured(lambda: (x + 1) * 2)
    second, y = captured(lambda: x + 2, pool=first.pool())
    second.replay()
    assert y.tolist() == [3, 3]
    first.replay()
    assert y.isnan().all()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x[0].item(),
        lambda x: bool(x.any()),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[[0]],
        lambda x: torch.tensor([1], device="cuda"),
        lambda x: x.copy_(torch.ones(2), non_blocking=True),
        lambda x: x[None] @ x[:, None],  # the first product starts cuBLAS
        lambda x: torch.cuda.synchronize(),
        lambda x: torch.cuda.current_stream().record_event().synchronize(),
        lambda x: torch.cuda.empty_cache(),
    ],
)
def test_a_capture_refuses_to_wait_for_the_card_and_is_then_spoiled(mistake, trap):
    x = ones(2)

    def work():
        with trap("not permitted"):
            mistake(x)

    with trap("earlier error"):
        captured(work)
    mistake(x)


def test_a_capture_needs_a_stream_of_its_own_and_no_collection_of_graphs(trap):
    with trap("not the default"):
        torch.cuda.CUDAGraph().capture_begin()
    older = [captured(lambda: ones(1))]
    with trap("earlier error"):
        captured(older.clear)


def test_other_threads_see_the_card_and_disturb_only_a_global_capture(trap):
    def elsewhere():
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(lambda: ones(3).sum().item()).result()

    assert captured(elsewhere, capture_error_mode="thread_local")[1] == 3
    with trap("earlier error"):
        captured(elsewhere)


def test_a_pinned_buffer_may_be_rewritten_only_after_its_copy_is_waited_for(trap):
    staging, x = torch.zeros(4).pin_memory(), ones(2)
    x.copy_(staging[:2], non_blocking=True)
    copied = torch.cuda.current_stream().record_event()
    staging.numpy()[2:] = 1  # which the copy does not read
    copied.synchronize()
    staging.numpy()[:] = 2
    x.copy_(staging[:2], non_blocking=True)
    copied.synchronize()  # too early an event
    staging.numpy()[0] = 3
    with trap("rewritten"):
        torch.cuda.synchronize()


def test_a_download_arrives_when_it_is_waited_for(trap):
    early = torch.cuda.current_stream().record_event()
    host = ones(2).to("cpu", non_blocking=True)
    arrived, view = torch.cuda.current_stream().record_event(), host.numpy()
    early.synchronize()
    assert not arrived.query()
    assert 1 not in view
    for read in host.tolist, host.sum:
        with trap("not waited for"):
            read()
    assert arrived.query()
    assert view.tolist() == host.tolist() == [1, 1]


def test_streams_must_wait_for_each_other(trap):
    x, side = ones(2), torch.cuda.Stream()
    with torch.cuda.stream(side), trap("two streams"):
        x + 1
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x + 1
    with trap("two streams"):
        x.zero_()
    torch.cuda.current_stream().wait_stream(side)
    x.zero_()


def test_events_give_a_time_only_once_they_are_waited_for(trap):
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    began.record(), ones(1), ended.record()
    with trap("waited for"):
        began.elapsed_time(ended)
    ended.synchronize()
    assert began.elapsed_time(ended) > 0


def test_memory_is_counted_cached_and_runs_out():
    def take(size):
        return torch.empty(size, dtype=torch.uint8, device="cuda")

    free, total = torch.cuda.mem_get_info()
    held = take(free - GIB)[:1]
    assert (torch.cuda.mem_get_info(), torch.cuda.memory_allocated()) == ((GIB, total), free - GIB)
    with pytest.raises(torch.OutOfMemoryError):
        take(GIB + 1)
    del held
    gc.collect()
    assert (torch.cuda.mem_get_info()[0], torch.cuda.memory_allocated()) == (GIB, 0)

    graph, _ = captured(lambda: len(take(GIB)))
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] == free - GIB  # a graph keeps its temporaries
    del graph
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] == free


def product(a=None, b=None, rows=(4, 1), columns=(1, 16), **options):
    a, b = ones(4, 32) if a is None else a, ones(16, 32).T if b is None else b
    options = {"out_dtype": torch.bfloat16} | options
    return torch._scaled_mm(a.to(FP8), b.to(FP8), 2 * ones(*rows), 3 * ones(*columns), **options)


@pytest.mark.parametrize(
    ("rule", "mistake"),
    [
        ("row-major", lambda: product(a=ones(32, 4).T)),
        ("column-major", lambda: product(b=ones(32, 16))),
        ("multiples of 16", lambda: product(b=ones(8, 32).T, columns=(1, 8))),
        ("single numbers", lambda: product(columns=(16,))),
        ("bfloat16", lambda: product(out_dtype=torch.float32)),
        ("bias", lambda: product(bias=ones(16))),
    ],
)
def test_scaled_products_follow_the_rules_of_cuda(rule, mistake, trap):
    with simulated(H100):
        assert product(bias=ones(16).bfloat16()).unique().tolist() == [32 * 6 + 1]
    with trap(rule):
        mistake()


def test_a_fault_fails_the_block_even_if_it_was_caught():
    with pytest.raises(Fault, match="met 1 faults"), simulated(T4), pytest.raises(Fault, match="sm_89"):
        product()


def test_each_card_has_its_own_memory_and_the_simulation_leaves_nothing_behind(trap):
    with simulated(T4, count=2) as device:
        assert (torch.cuda.get_device_capability(), torch.cuda.device_count()) == ((7, 5), 2)
        with pytest.raises(Fault, match="same device"):
            ones(1) + ones(1).to("cuda:1")
        device.faults.clear()
    assert torch.cuda.get_device_name() == L4.name


@pytest.mark.slow
def test_a_command_and_its_children_run_on_the_card_and_fail_with_it():
    child = (
        "import contextlib, torch; print(torch.cuda.get_device_name())\n"
        "with contextlib.suppress(RuntimeError): torch.ones(2) + torch.ones(2, device='cuda')"
    )
    parent = f"import subprocess, sys; print(subprocess.call([sys.executable, '-c', {child!r}]))"
    command = [sys.executable, "-E", "-m", "tests.simulated_cuda", "--card", "T4", "-c", parent]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.splitlines() == [T4.name, "70"]
    assert "same device" in done.stderr
