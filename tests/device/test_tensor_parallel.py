"""A split model against the whole one."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import batchgen
import tiny
from batchgen.core.step import SchedulerConfig
from batchgen.device.kv_cache import KVCache
from batchgen.model.builder import ModelBuilder
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.decoder import AttentionContext
from batchgen.model.sharding import ShardedWeights, shard_spec, with_all_reduce
from batchgen_kernels import reference
from batchgen_kernels.interface import AttentionMetadata, Launch

COMMON = np.random.default_rng(0).integers(3, tiny.VOCAB, 40).tolist()
PROMPTS = [[*COMMON, 5], [*COMMON, 6, 7], COMMON[:9], COMMON[::-1]]
KINDS = [{"n": 3, "top_p": 0.9}, {"beam": 3, "n": 3}, {"repetition_penalty": 1.3}, {"n": 2}]


def hidden_states(decoder):
    count = len(COMMON)
    positions = torch.arange(count, dtype=torch.int32)
    spans = Launch(torch.tensor([[0, count, 0, 0, count, -1, -1, 0]]), torch.tensor([1]), wide=True)
    batch = AttentionMetadata(
        positions, positions, torch.zeros(1, 1, dtype=torch.int32), (spans,), torch.empty(0), torch.empty(0)
    )
    config = SchedulerConfig(1, count, 1, count, count, (), count, 1, 1)
    # KV cache groups would all use block 0 of one tensor here, so each layer gets tensors of its own.
    layers = decoder.spec.attention_layers
    caches = [
        KVCache(decoder, config, torch.device("cpu"), torch.float32).layers[at] for at in range(len(layers))
    ]
    caches = [caches[at if layer.kv_source is None else layer.kv_source] for at, layer in enumerate(layers)]
    x = decoder.embed(torch.tensor(COMMON), positions)
    return decoder.finish_last_layer(
        *decoder.forward(x, [AttentionContext(batch, batch, cache) for cache in caches], torch.tensor(COMMON))
    )


@pytest.mark.parametrize(
    ("variant", "ranks", "changes"),
    [
        ("llama-3", 2, {}),
        ("gemma2", 2, {}),
        ("olmo2", 4, {"num_attention_heads": 4}),  # and more ranks than KV heads
        ("phi3", 3, {"intermediate_size": 78}),
        ("gpt2", 3, {}),
        ("opt-350m", 2, {"num_attention_heads": 4}),
        ("mixtral", 2, {}),
        ("qwen3-moe", 2, {}),
        ("qwen2-moe", 2, {}),
        ("glm4-moe", 2, {}),
        ("gemma4-e", 2, {}),
        ("gemma4-moe", 2, {}),
        ("deepseek-v3", 2, {}),
        ("glm4-moe-lite", 2, {}),
        ("gpt-oss", 2, {}),
        ("granite", 2, {}),
        ("qwen3-vl-moe", 2, {}),
    ],
)
def test_the_shares_add_up_to_the_model(variant, ranks, changes, tmp_path):
    checkpoint = Checkpoint(str(tiny.save(tiny.build(variant, **changes), tmp_path)))
    spec, parts, barrier = checkpoint.spec, [None] * ranks, threading.Barrier(ranks, timeout=60)

    def decoder(spec, weights):
        return ModelBuilder(
            spec, weights, reference, reference.linear, torch.device("cpu"), torch.float32
        ).decoder()

    def run(rank):
        def total(x):
            parts[rank] = x.clone()
            barrier.wait()
            x.copy_(sum(parts))
            barrier.wait()
            return x

        share = decoder(shard_spec(spec, ranks), ShardedWeights(checkpoint.weights(), spec, rank, ranks))
        return hidden_states(with_all_reduce(share, ranks, total))

    with ThreadPoolExecutor(ranks) as threads:
        for found in threads.map(run, range(ranks)):
            torch.testing.assert_close(
                found, hidden_states(decoder(spec, checkpoint.weights())), atol=1e-4, rtol=1e-4
            )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_two_ranks_give_the_tokens_of_one_and_a_dead_rank_is_an_error(device, tiny_model, monkeypatch):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")

    def tokens(generator):
        results = generator.generate(PROMPTS, row_options=KINDS, max_tokens=16, seed=0)
        return [[each.token_ids for each in result.completions] for result in results]

    wanted = tokens(batchgen.Generator(tiny_model, device=device, kv_cache="1MiB"))
    monkeypatch.setattr("batchgen.schedule.forecast.Forecast.add", lambda *_: True)
    options = {"device": device, "block_size": 4, "kv_cache": 140 * 128, "preemption": "swap"}
    with batchgen.Generator(tiny_model, tensor_parallel=2, **options) as split:
        assert tokens(split) == wanted
        assert split._engine.counters.blocks_swapped > 0

        [follower] = split._engine._runner.followers
        results = split.stream(
            PROMPTS[2:], row_options=[{"max_tokens": 1}, {}], max_tokens=90, ignore_eos=True
        )
        next(results)
        follower.process.kill()
        with pytest.raises(batchgen.BatchgenError, match="has died"):
            list(results)


def test_a_degree_that_does_not_divide_the_model_is_refused(tiny_model):
    for ranks, reason in (4, "6 heads"), (3, "2 KV heads"), (6, "80 MLP units"):
        with pytest.raises(
            batchgen.BatchgenError, match=f"does not divide the model's {reason}; try 1 or 2$"
        ):
            batchgen.Generator(tiny_model, tensor_parallel=ranks)
