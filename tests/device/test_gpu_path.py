"""The CUDA code from end to end: on a card where there is one, and otherwise on the simulated device."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import batchgen
import oracle
import tiny
from batchgen.device.cuda import SLACK, CudaPlatform
from batchgen.device.cuda_graphs import bucket_sizes
from batchgen.device.sampler import BYTES_PER_LOGIT
from simulated_cuda import H100, L4, T4, simulated

triton = pytest.importorskip("triton")

GIB = 2**30
COMMON = np.random.default_rng(0).integers(3, tiny.VOCAB, 200).tolist()  # enough for a shared span
PROMPTS = [[*COMMON, 5], [*COMMON, 6, 7], COMMON[:3]]
KINDS = [{"n": 2, "top_p": 0.8, "top_k": 20}, {"beam": 2, "n": 2}, {"presence_penalty": -3, "logprobs": 2}]


def on_any_card(test):
    return pytest.mark.gpu(pytest.mark.simulated(test))


@pytest.fixture(scope="module")
def model():
    return tiny.build("qwen3", num_hidden_layers=1, max_position_embeddings=32768)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return tiny.save(model, tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(autouse=True)
def no_fallbacks(caplog):
    """The self-check would replace a wrong kernel or graph, and the tokens would then be right."""
    yield
    assert not [each.message for each in caplog.get_records("call") if "check" in each.message]


@pytest.fixture
def start(folder, tmp_path_factory, monkeypatch):
    """Starts the model on the card. It does not time swapping, and the self-check's results are shared."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    usual = {"device": "cuda", "dtype": "float32", "kv_cache": "1MiB", "preemption": "recompute"}
    return lambda path=folder, **options: batchgen.Generator(path, **usual | options)


def generate(generator):
    return generator.generate(PROMPTS, row_options=KINDS, max_tokens=4, seed=0)


def assert_same(results, wanted):
    for result, expected in zip(results, wanted, strict=True):
        assert [each.token_ids for each in result.completions] == [
            each.token_ids for each in expected.completions
        ]
        assert [each.logprob for each in result.completions] == pytest.approx(
            [each.logprob for each in expected.completions], abs=1e-4
        )


def assert_close_to_transformers(generator, model, within):
    [result] = generator.generate([COMMON[:20]], max_tokens=6, logprobs=0, ignore_eos=True)
    [found] = result.completions
    wanted = oracle.own_logprobs(model, COMMON[:20], found.token_ids)
    assert found.token_logprobs == pytest.approx(wanted.tolist(), abs=within)


MAIN_JOB = """
import atexit, json, torch
from batchgen import cli

replays, replay = [], torch.cuda.CUDAGraph.replay
torch.cuda.CUDAGraph.replay = lambda graph: (replays.append(1), replay(graph))

import triton

compiled = set()
triton.knobs.runtime.jit_post_compile_hook = lambda **about: compiled.add(about["fn"].name)
atexit.register(lambda: print(json.dumps({"replays": len(replays), "kernels": sorted(compiled)})))
cli.main()
"""


@on_any_card
def test_the_main_job_goes_from_parquet_to_shards_with_the_tokens_of_transformers(tiny_model, tmp_path):
    texts = ["hello world", "the user asks and the assistant answers:", "one two three four five"]
    pq.write_table(pa.table({"prompt": texts}), tmp_path / "prompts.parquet")
    command = (
        f"run prompts.parquet --n 4 --beam 4 --device cuda --model {tiny_model} --max-tokens 6 --output out"
    )
    program = f"import sys; sys.path[:0] = {sys.path}\n{MAIN_JOB}"
    done = subprocess.run(
        [sys.executable, "-c", program, *command.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    [checking] = [line for line in done.stderr.replace("checkpoint", "").splitlines() if "check" in line]
    assert checking.startswith("checking the kernels")  # and no line says that a check failed
    used = json.loads(done.stdout.splitlines()[-1])
    assert used["replays"] >= 6
    assert {"attend_kernel", "rope_store_kernel", "copy_kernel", "select_kernel"} <= set(used["kernels"])

    shards = sorted(Path(tmp_path, "out/data").glob("*.arrow"))
    rows = [row for shard in shards for row in pa.ipc.open_file(shard).read_all().to_pylist()]
    assert sorted(row["prompt"] for row in rows) == sorted(texts)
    model, tokenizer = tiny.build("llama"), tiny.tokenizer()
    for row in rows:
        chat = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        tokens, scores = oracle.beams(model, prompt, tiny.EOS, 6, 4, 4)
        assert [each["token_ids"] for each in row["completions"]] == tokens
        assert [each["score"] for each in row["completions"]] == pytest.approx(scores, abs=1e-3)


@on_any_card
def test_a_gpu_replays_graphs_and_compiles_nothing_in_mid_run(start, monkeypatch):
    wanted = generate(start(device="cpu"))
    with start() as generator:
        compiled = []
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_cache_hook", lambda **about: compiled.append(about["repr"])
        )
        monkeypatch.setattr(generator._engine._runner, "run_model", None)  # only the graphs are left
        assert_same(generate(generator), wanted)
    assert compiled == []


@on_any_card
def test_blocks_are_swapped_through_pinned_memory(start, monkeypatch):
    monkeypatch.setattr("batchgen.schedule.forecast.CAUTION", -1e9)  # admit too much, so as to preempt
    prompts = [COMMON[row : row + 7] for row in range(4)]
    options = {"max_tokens": 8}
    with start(block_size=4, kv_cache=40 * 384, preemption="swap", swap_space="1MiB") as generator:
        assert_same(generator.generate(prompts, **options), start(device="cpu").generate(prompts, **options))
        assert generator._engine.counters.blocks_swapped > 0


@on_any_card
@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantize": "fp8", "kv_dtype": "fp8"}], ids=str)
def test_narrow_types_stay_close_to_transformers(options, start, tmp_path):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card lacks these types")
    # FP8 products need multiples of 16, and take the bias themselves.
    model = tiny.build("llama-3", num_hidden_layers=1)
    with start(tiny.save(model, tmp_path), **{"dtype": "auto"} | options) as generator:
        assert_close_to_transformers(generator, model, within=0.6 if "quantize" in options else 0.1)
        is_fp8 = type(generator._engine._runner.decoder.layers[0][0].out).__name__ == "Fp8Linear"
    assert is_fp8 == ("quantize" in options)


def test_a_step_waits_once_and_every_kernel_was_precompiled(simulated_cuda, start, monkeypatch):
    kinds = set()
    compile_kernel = triton.JITFunction._do_compile

    def spy(kernel, *arguments, **options):
        if (result := compile_kernel(kernel, *arguments, **options)) is not None:
            kinds.add(type(result).__name__)
        return result

    monkeypatch.setattr(triton.JITFunction, "_do_compile", spy)
    with start() as generator:
        counts = simulated_cuda.counts
        assert kinds == {"FutureKernel"}
        assert counts["captures"] == len(bucket_sizes(generator._engine._runner.config.token_budget))
        counts.clear()
        generate(generator)
    assert counts["waits"] == counts["replays"] == counts["downloads"] > 0
    assert counts["compilations"] == 0


@pytest.mark.slow
def test_a_second_card_is_used_from_another_thread(simulated_cuda, start):
    """A new thread's current device is the first, and that is where Triton would launch."""
    wanted = generate(start(device="cpu"))
    with simulated(L4, count=2), start(device="cuda:1") as generator, ThreadPoolExecutor(1) as thread:
        assert_same(thread.submit(generate, generator).result(), wanted)
        assert torch.cuda.memory_allocated(0) == 0 < torch.cuda.memory_allocated(1)


def test_another_thread_may_use_the_card_during_a_capture(simulated_cuda, start, monkeypatch):
    sums, end = [], torch.cuda.CUDAGraph.capture_end

    def meanwhile(graph):
        thread = threading.Thread(target=lambda: sums.append(torch.ones(3, device="cuda").sum().item()))
        thread.start()
        thread.join()
        end(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", meanwhile)
    start().close()
    assert set(sums) == {3}


def test_the_pool_takes_what_a_step_leaves_and_is_given_back(simulated_cuda, start):
    with simulated(L4, total_memory=3 * GIB):
        torch.empty(GIB, dtype=torch.uint8, device="cuda")  # freed at once, but kept by torch's allocator
        first = start(kv_cache=None)
        platform, tokens = first._engine._platform, first._engine.kv_tokens
        for_logits = platform.max_logits * BYTES_PER_LOGIT
        # The slack is for what the simulated card does not count, so the graphs must fit without it.
        torch.cuda.empty_cache()
        assert for_logits + SLACK <= torch.cuda.mem_get_info()[0] < for_logits + SLACK + 2**26

        first.itself = first  # so that only a collection frees it
        del first, platform
        with start(kv_cache=None) as second:
            assert second._engine.kv_tokens == pytest.approx(tokens, rel=0.01)
            with torch.inference_mode():
                rest = torch.empty(torch.cuda.mem_get_info()[0], dtype=torch.uint8, device="cuda")
            with pytest.raises(batchgen.BatchgenError, match="ran out of memory"):
                second.generate([[5, 6]], n=1000, temperature=1, top_k=300, max_tokens=1)
            del rest
        assert torch.cuda.memory_reserved() < 2**20


def test_what_does_not_fit_on_the_card_is_refused(simulated_cuda, start):
    with simulated(L4, total_memory=GIB):
        with pytest.raises(batchgen.BatchgenError, match="leave no room"):
            start(kv_cache=None)
        with pytest.raises(batchgen.BatchgenError, match="free; use a smaller"):
            start(kv_cache="1GiB")
        with pytest.raises(batchgen.BatchgenError, match="ran out of memory"):
            start(kv_cache=torch.cuda.mem_get_info()[0] - 2**20)


@pytest.mark.slow
def test_a_card_without_fp8_imitates_it(simulated_cuda, start, model):
    with simulated(T4), start(quantize="fp8", kv_dtype="fp8") as generator:
        assert_close_to_transformers(generator, model, within=0.6)


@pytest.mark.slow
def test_a_large_card_runs_a_mixture_of_experts(simulated_cuda, start, tmp_path):
    model = tiny.build("qwen3-moe", num_hidden_layers=1)
    with simulated(H100) as device, start(tiny.save(model, tmp_path)) as generator:
        assert_close_to_transformers(generator, model, within=2e-4)
        assert device.counts["captures"] == len(bucket_sizes(8192))


@pytest.mark.gpu
@pytest.mark.real_card(
    "its 750 million logits and its prompt of 32,000 tokens are too much for the interpreter"
)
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


def test_a_card_is_refused_where_triton_cannot_build_its_driver(simulated_cuda, monkeypatch):
    def gpu_properties(device):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr("batchgen_kernels.gpu.tiles.gpu_properties", gpu_properties)
    with pytest.raises(batchgen.BatchgenError, match="needs a C compiler"):
        CudaPlatform(torch.device("cuda", 0)).kernels()


def test_compiling_can_be_tried_again_after_an_interrupt(monkeypatch):
    from batchgen_kernels.gpu.precompile import compile_for

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("triton.runtime._async_compile.as_completed", interrupted)
        with pytest.raises(KeyboardInterrupt):
            compile_for(lambda: None, 1)
    compile_for(lambda: None, 1)


@on_any_card
@pytest.mark.parametrize(("variant", "dtype"), [("qwen3.5", "bfloat16"), ("nemotron-h-moe", "float32")])
@pytest.mark.slow
def test_a_hybrid_model_runs_in_cuda_graphs(variant, dtype, start, tmp_path):
    model = tiny.build(variant)
    with start(tiny.save(model, tmp_path), dtype=dtype) as generator:
        [result] = generator.generate([COMMON[:20]], n=2, temperature=1.0, max_tokens=3, logprobs=0, seed=0)
    for each in result.completions:
        wanted = oracle.own_logprobs(model, COMMON[:20], each.token_ids)
        assert each.token_logprobs == pytest.approx(wanted.tolist(), abs=1e-3 if dtype == "float32" else 0.2)


@on_any_card
@pytest.mark.parametrize("variant", ["gemma4-e", "deepseek-v3", "gpt-oss"])
@pytest.mark.slow
def test_layers_that_cache_differently_run_in_cuda_graphs(variant, start, tmp_path):
    model = tiny.build(variant)
    with start(tiny.save(model, tmp_path)) as generator:
        [result] = generator.generate([COMMON[:22]], n=2, temperature=1.0, max_tokens=3, logprobs=0, seed=0)
    for each in result.completions:
        wanted = oracle.own_logprobs(model, COMMON[:22], each.token_ids)
        assert each.token_logprobs == pytest.approx(wanted.tolist(), abs=1e-3)


@on_any_card
@pytest.mark.parametrize("variant", ["qwen3-vl", "gemma3"])
@pytest.mark.slow
def test_images_give_what_they_give_on_a_cpu(variant, start, tmp_path):
    """Their steps run outside the graphs, with M-RoPE and DeepStack or with tokens that see each other."""
    tiny_vision = pytest.importorskip("tiny_vision")  # it needs Pillow
    folder = tiny_vision.Tiny(variant, tmp_path / "model").folder
    chats = [tiny_vision.chat(tiny_vision.picture(seed), "What?") for seed in range(2)]
    with start(folder) as on_card, start(folder, device="cpu") as on_cpu:
        assert_same(on_card.generate(chats, max_tokens=3), on_cpu.generate(chats, max_tokens=3))
