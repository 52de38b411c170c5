"""The GPU's own path, as far as a CPU can follow it: Triton's kernels, padded steps, and the warm-up."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import batchgen
import tiny
from batchgen.device.card import Card
from batchgen.device.graphs import Graphs, bucket_sizes
from batchgen.device.host import Host

triton = pytest.importorskip("triton")

COMMON = np.random.default_rng(0).integers(3, tiny.VOCAB, 21).tolist()
PROMPTS = [[*COMMON, 5], [*COMMON, 6, 7], COMMON[:3]]
KINDS = [{"n": 2, "top_p": 0.8, "top_k": 20}, {"beam": 2, "n": 2}, {"presence_penalty": -3, "logprobs": 2}]


class PretendCard(Host):
    def kernels(self):
        from batchgen_kernels import gpu

        return gpu

    def prepare(self, runner):
        runner.graphs = Graphs({size: partial(runner.run_model, size) for size in bucket_sizes(self.tokens)})
        runner.warm_up()


def generate(folder, **options):
    generator = batchgen.Generator(folder, dtype="float32", block_size=4, kv_cache="1MiB", **options)
    return generator, lambda: generator.generate(PROMPTS, row_options=KINDS, max_tokens=3, seed=0)


def assert_same(results, wanted):
    for result, expected in zip(results, wanted, strict=True):
        assert [each.token_ids for each in result.completions] == [
            each.token_ids for each in expected.completions
        ]
        assert [each.logprob for each in result.completions] == pytest.approx(
            [each.logprob for each in expected.completions], abs=1e-4
        )


def specialization(kernel, arguments, options):
    """What Triton compiles a kernel again for."""

    def describe(parameter, value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.data_ptr() % 16 == 0
        if parameter.is_constexpr:
            return value
        return (
            (value == 1, value % 16 == 0)
            if isinstance(value, int) and not parameter.do_not_specialize
            else type(value)
        )

    parameters = triton.JITFunction(kernel.fn, **kernel.kwargs).params
    return kernel.fn.__name__, *map(describe, parameters, arguments), *options.items()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter stands in for a GPU")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, on masked and padding values
def test_interpreted_kernels_give_the_tokens_of_the_cpu_and_are_all_warmed_up(tmp_path, monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    from batchgen_kernels import gpu

    folder = tiny.save(tiny.build("qwen3", num_hidden_layers=1), tmp_path)
    wanted = generate(folder, device="cpu")[1]()

    seen, run, shape = set(), InterpretedFunction.run, gpu.span_shape

    def spy(kernel, *arguments, grid, warmup, **options):
        seen.add(specialization(kernel, arguments, options))
        return run(kernel, *arguments, grid=grid, warmup=warmup, **options)

    monkeypatch.setattr(InterpretedFunction, "run", spy)
    monkeypatch.setattr(gpu, "span_shape", lambda group: shape(group)._replace(min_shared=8))
    monkeypatch.setattr("batchgen.generator.find_machine", lambda name: PretendCard())
    _, generate_there = generate(folder)
    warmed_up = set(seen)
    assert_same(generate_there(), wanted)
    assert seen == warmed_up
    assert len({each[0] for each in seen}) == 9


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter stands in for a GPU")
@pytest.mark.parametrize("family", ["qwen3", "qwen3-moe"])
def test_the_warm_up_can_be_rehearsed_with_no_kernel_launched(family, tmp_path, monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    skipped = set()
    monkeypatch.setattr(InterpretedFunction, "run", lambda kernel, *_, **__: skipped.add(kernel.fn.__name__))
    monkeypatch.setattr("batchgen.generator.find_machine", lambda name: PretendCard())
    folder = tiny.save(family, tmp_path)
    torch.use_deterministic_algorithms(True)  # which fills new tensors with NaN, or the largest integer
    try:
        generate(folder)
    finally:
        torch.use_deterministic_algorithms(False)
    assert {"attend_kernel", "draw_kernel"} < skipped


@pytest.mark.gpu
def test_a_gpu_replays_graphs_and_compiles_nothing_in_mid_run(tmp_path, monkeypatch):
    folder = tiny.save("qwen3", tmp_path)
    wanted = generate(folder, device="cpu")[1]()
    generator, generate_there = generate(folder, device="cuda")
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **about: compiled.append(about["repr"])
    )
    monkeypatch.setattr(generator._engine._runner, "run_model", None)  # only the graphs are left
    assert_same(generate_there(), wanted)
    assert compiled == []


@pytest.mark.gpu
def test_a_gpu_fills_its_memory_and_survives_the_costliest_step(tmp_path):
    model = tiny.build(
        "llama",
        vocab_size=150_000,
        hidden_size=1024,
        num_attention_heads=8,
        num_key_value_heads=8,
        max_position_embeddings=32768,
    )
    before = torch.cuda.memory_allocated()
    with batchgen.Generator(tiny.save(model, tmp_path), device="cuda", dtype="bfloat16") as generator:
        free, total = torch.cuda.mem_get_info()
        assert free < max(0.1 * total, 5 * 2**30)
        prompts = [[5 + row % 300, 6] for row in range(5000)] + [[7] * 32_000]
        results = generator.generate(
            prompts, max_tokens=3, temperature=1, top_k=50, repetition_penalty=1.1, logprobs=5
        )
    assert [each.error for each in results] == [None] * len(prompts)
    assert torch.cuda.memory_allocated() - before < 2**28


def test_a_card_is_refused_where_triton_cannot_build_its_driver(monkeypatch):
    def card_of(device):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr("batchgen_kernels.gpu.tiles.card_of", card_of)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    properties = SimpleNamespace(multi_processor_count=1, total_memory=1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    with pytest.raises(batchgen.BatchgenError, match="needs a C compiler"):
        Card(torch.device("cuda", 0)).kernels()


def test_compiling_can_be_tried_again_after_an_interrupt(monkeypatch):
    from batchgen_kernels.gpu.rehearsal import compile_for

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("triton.runtime._async_compile.as_completed", interrupted)
        with pytest.raises(KeyboardInterrupt):
            compile_for(lambda: None, 1)
    compile_for(lambda: None, 1)
