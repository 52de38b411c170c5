"""Triton's kernels on the simulated device, against torch."""

import pytest
import torch

from . import T4, Fault, simulated
from .test_traps import FP8, captured, ones

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def double(source, target, SIZE: tl.constexpr):
    at = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(target + at, tl.load(source + at) * 2)


@triton.jit
def count_down(values, steps, total):
    """Programs write before they diverge, and then loop for different times."""
    program = tl.program_id(0) + tl.program_id(1) * tl.num_programs(0)
    left = tl.load(values + program)
    tl.store(steps + program, tl.load(steps + program) + 100)
    tl.atomic_add(total, 1)
    while left > 0:
        for _ in range(left):
            tl.atomic_add(steps + program, 1)
        left -= 1


@triton.jit
def reductions(source, floats, integers, SIZE: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, SIZE)
    x = tl.load(source + row * SIZE + at)
    tl.store(floats + row * 2 * SIZE + at, tl.cumsum(x, 0, reverse=True) + tl.sum(x) + tl.max(x))
    tl.store(floats + (row * 2 + 1) * SIZE + at, tl.sort(x))
    tl.store(integers + row * 2, tl.argmax(x, 0))
    tl.store(integers + row * 2 + 1, tl.argmin(x, 0))


@triton.jit
def square(source, target, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    x = tl.load(source + at)
    tl.store(target + at, tl.dot(x, tl.trans(tl.where(x < 0, x + x, x))))


def test_a_kernel_addresses_its_own_card_and_pinned_memory_only(trap):
    x = ones(4)
    double[(1,)](ones(4), x, 4)
    assert x.tolist() == [2] * 4
    with trap("pageable"):
        double[(1,)](torch.ones(4), x, 4)
    with simulated(count=2) as device:
        with pytest.raises(Fault, match="cannot address cuda:1"):
            double[(1,)](ones(4), ones(4).to("cuda:1"), 4)
        device.faults.clear()


def test_a_kernel_stays_inside_its_arguments_and_the_largest_grid(trap):
    with trap("reads outside"):
        double[(2,)](ones(7), ones(8), 4)
    with trap("writes outside"):
        double[(2,)](ones(8), ones(7), 4)
    with trap("too large"):
        double[1, 65536](ones(4), ones(4), 4)


def test_pinned_memory_belongs_to_a_kernel_until_it_is_waited_for(trap):
    host, x = torch.zeros(8).pin_memory(), ones(4)
    double[(1,)](x, host, 4)
    assert host[4:].tolist() == [0] * 4
    with trap("not waited for"):
        host.tolist()
    double[(1,)](host, x, 4)  # the stream's order is enough for the card itself
    assert x.tolist() == [4] * 4

    double[(1,)](host, x, 4)
    host.zero_()
    with trap("rewritten"):
        torch.cuda.synchronize()
    double[(1,)](host, x, 4)
    del host
    with trap("freed"):
        torch.empty(8, pin_memory=True)


def test_a_launch_is_captured():
    x = ones(4)
    graph, _ = captured(lambda: double[(1,)](x, x, 4))
    graph.replay(), graph.replay()
    assert x.tolist() == [4] * 4


def test_programs_that_diverge_each_run_once():
    values = torch.arange(1200, dtype=torch.int32, device="cuda") % 4
    steps, total = torch.zeros_like(values), values.new_zeros(1)
    count_down[400, 3](values, steps, total)
    assert torch.equal(steps, 100 + values * (values + 1) // 2)
    assert total.item() == 1200


def test_reductions_and_scans_keep_the_programs_apart():
    x = torch.randint(4, (5, 16), generator=torch.Generator().manual_seed(0)).float().cuda()  # with ties
    floats, integers = x.new_empty(5, 2, 16), x.new_empty(5, 2, dtype=torch.int64)
    reductions[(5,)](x, floats, integers, 16)
    assert torch.equal(floats[:, 0], x.flip(1).cumsum(1).flip(1) + (x.sum(1) + x.amax(1))[:, None])
    assert torch.equal(floats[:, 1], x.sort().values)
    assert torch.equal(integers, torch.stack([x.argmax(1), x.argmin(1)], 1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_narrow_floats_round_to_the_nearest_even(dtype):
    x = torch.cat([torch.arange(-512, 512) / 4, torch.randn(1024) / 50, torch.full((2048,), 1e4)])
    target = torch.empty(4096, dtype=dtype, device="cuda")
    double[(4,)](x.cuda(), target, 1024)
    largest = torch.finfo(dtype).max
    assert torch.equal(target.cpu().float(), (2 * x).clamp(-largest, largest).to(dtype).float())


def test_bfloat16_is_compared_added_and_multiplied_as_numbers():
    x, target = torch.randn(16, 16).bfloat16(), ones(16, 16)
    square[(1,)](x.cuda(), target, 16)
    torch.testing.assert_close(target.cpu(), x.float() @ torch.where(x < 0, x + x, x).float().T)


def test_what_the_cards_compiler_refuses_is_refused():
    with pytest.raises(AssertionError, match="K >= 16"):
        square[(1,)](ones(8, 8), ones(8, 8), 8)
    with simulated(T4), pytest.raises(ValueError, match="fp8e4nv not supported"):
        double[(1,)](ones(4), ones(4).to(FP8), 4)


def test_a_card_that_compiles_knows_a_kernels_shared_memory():
    with simulated(compiles=True, shared_memory=1024):
        x = ones(32, 32).half()
        assert square.warmup(x, x, 32, grid=(1,)).metadata.shared >= 32 * 32 * 2
        with pytest.raises(triton.OutOfResources):
            square[(1,)](x, x, 32)
