"""Defines the standard model shapes and seeded workloads, and a lower bound on the time of each.

Prompts are token ids and every answer has a fixed length, so random weights cost the same as real ones.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from batchgen.core.options import Decoding
from batchgen.core.records import Request
from batchgen.model.spec import Spec


def _shape(
    family: str, layers: int, hidden: int, inner: int, heads: int, vocab: int, **more: Any
) -> dict[str, Any]:
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "vocab_size": vocab,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 8192,
    } | more


def _delta_net(heads: int, key_heads: int, dim: int) -> dict[str, int]:
    return {
        "linear_num_value_heads": heads,
        "linear_num_key_heads": key_heads,
        "linear_key_head_dim": dim,
        "linear_value_head_dim": dim,
    }


AWQ: dict[str, Any] = {"quant_method": "awq", "bits": 4, "group_size": 128}
SHAPES = {
    "llama-8b": _shape("llama", 32, 4096, 14336, 32, 128_256),
    "llama-8b-awq": _shape("llama", 32, 4096, 14336, 32, 128_256, quantization_config=AWQ),
    "llama-1b-awq": _shape("llama", 16, 2048, 8192, 32, 128_256, head_dim=64, tie_word_embeddings=True)
    | {"quantization_config": AWQ},
    "llama-1b": _shape("llama", 16, 2048, 8192, 32, 128_256, head_dim=64, tie_word_embeddings=True),
    "qwen3-0.6b": _shape("qwen3", 28, 1024, 3072, 16, 151_936, tie_word_embeddings=True),
    "qwen3-30b-a3b": _shape(
        "qwen3_moe",
        48,
        2048,
        6144,
        32,
        151_936,
        num_key_value_heads=4,
        num_experts=128,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    ),
    # Five of every six layers have a window of 1,024 tokens, and experts run beside each MLP.
    "gemma4-26b-a4b": _shape("gemma4_text", 30, 2816, 2112, 16, 262_144, head_dim=256, sliding_window=1024)
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0}
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    # It has DeepSeek's latent attention and experts, and fits on one card.
    "glm-4.7-flash": _shape(
        "glm4_moe_lite", 47, 2048, 10240, 20, 154_880, num_key_value_heads=20, head_dim=64
    ),
    # In these, three of every four layers are gated delta nets.
    "qwen3.5-0.8b": _shape(
        "qwen3_5_text",
        24,
        1024,
        3584,
        8,
        248_320,
        num_key_value_heads=2,
        head_dim=256,
        tie_word_embeddings=True,
    )
    | _delta_net(16, 16, 128),
    "qwen3.5-9b": _shape("qwen3_5_text", 32, 4096, 12288, 16, 248_320, num_key_value_heads=4, head_dim=256)
    | _delta_net(32, 16, 128),
    "toy": _shape("qwen3", 1, 32, 48, 2, 512, num_key_value_heads=1, head_dim=16),
    "toy-awq": _shape(
        "llama", 1, 128, 128, 2, 512, num_key_value_heads=1, head_dim=64, quantization_config=AWQ
    ),
    "toy-mixture": _shape(
        "qwen3_moe",
        1,
        32,
        48,
        2,
        512,
        num_key_value_heads=1,
        head_dim=16,
        num_experts=3,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
    ),
    "toy-hybrid": _shape(
        "qwen3_5_text", 2, 32, 48, 2, 512, num_key_value_heads=1, head_dim=16, full_attention_interval=2
    )
    | _delta_net(1, 1, 16),
    "toy-gemma4": _shape(
        "gemma4_text", 2, 32, 48, 2, 512, num_key_value_heads=1, head_dim=16, sliding_window=4
    )
    | {
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 0,
        "layer_types": ["sliding_attention", "full_attention"],
    }
    | {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 16},
    "toy-latent": _shape("glm4_moe_lite", 2, 32, 48, 2, 512, num_key_value_heads=2, head_dim=16)
    | {
        "kv_lora_rank": 32,
        "q_lora_rank": 16,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 16,
        "v_head_dim": 16,
    }
    | {"n_routed_experts": 6, "moe_intermediate_size": 16},
    "trial": _shape("qwen3", 2, 128, 384, 4, 30_000, num_key_value_heads=2, head_dim=32),
}
NAMES = ("chat", "short", "samples", "prefix", "beam", "label")  # the standard workloads
EXTRA_NAMES = ("stop", "logprobs", "schema", "long")
STOPS = ("Question:", "</answer>", "\n\n\n###")  # which random tokens seldom spell
PERSON = Path(__file__).parent.parent / "jobs/person.schema.json"
LONG_PROMPT = 32_000
# Mean lengths of prompts and answers in the two traces of the PagedAttention paper.
SHAREGPT, ALPACA = (161, 338), (19, 58)


@dataclass(frozen=True)
class Workload:
    prompts: list[np.ndarray]
    lengths: np.ndarray  # where each row's completions meet their EOS
    options: dict[str, Any] = field(default_factory=dict)
    prefixes: int = 0  # how many distinct beginnings the prompts have,
    prefix_length: int = 0  # and how long those are

    @property
    def decoding(self) -> Decoding:
        """The options of every row. They share one `max_tokens`, so the engine cannot foresee their ends."""
        return Decoding(**{"max_tokens": int(self.lengths.max())} | self.options)

    @property
    def width(self) -> int:
        return max(self.decoding.n, self.decoding.beam)

    @property
    def output_tokens(self) -> int:
        return self.width * int(self.lengths.sum())

    @property
    def distinct_prompt_tokens(self) -> int:
        return sum(map(len, self.prompts)) - (len(self.prompts) - self.prefixes) * self.prefix_length

    def requests(self) -> Iterator[Request]:
        decoding = self.decoding
        return (Request(row, prompt, decoding) for row, prompt in enumerate(self.prompts))

    def first(self, rows: int) -> "Workload":
        return replace(self, prompts=self.prompts[:rows], lengths=self.lengths[:rows])

    def toy(self, vocab: int) -> "Workload":
        """Return two short rows of the same kind, which are enough to try a script."""
        prompts = [prompt[: 4 + len(prompt) // 400] % vocab for prompt in self.prompts[:2]]
        options = self.options | ({"n": 2} if "n" in self.options else {})
        return Workload(prompts, self.lengths[:2].clip(max=3), options)


class Random:
    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def lengths(self, mean: int, rows: int) -> np.ndarray:
        """Return log-normal lengths, cut off at four times the mean."""
        return self.rng.lognormal(np.log(mean) - 0.32, 0.8, rows).clip(4, 4 * mean).astype(int)

    def prompts(self, sizes: np.ndarray) -> list[np.ndarray]:
        return [self.rng.integers(10, 30_000, size).astype(np.int32) for size in sizes]

    def trace(self, means: tuple[int, int], rows: int, **options: Any) -> Workload:
        return Workload(self.prompts(self.lengths(means[0], rows)), self.lengths(means[1], rows), options)


def build(name: str, seed: int = 0, times: int = 1) -> Workload:
    draw = Random(seed)
    match name:
        case "chat":
            return draw.trace(SHAREGPT, 1500 * times, temperature=0.8, top_p=0.95)
        case "short":
            return draw.trace(ALPACA, 2000 * times, n=4, temperature=1.0)
        case "samples":
            rows = np.ones(96 * times, int)
            return Workload(draw.prompts(1024 * rows), 128 * rows, {"n": 16, "temperature": 1.0})
        case "prefix":
            heads, tails = draw.prompts(np.full(8, 2048)), draw.prompts(draw.lengths(48, 2000 * times))
            prompts = [np.concatenate([heads[draw.rng.integers(8)], tail]) for tail in tails]
            return Workload(prompts, draw.lengths(96, len(prompts)), prefixes=8, prefix_length=2048)
        case "beam":
            return Workload(
                draw.prompts(draw.lengths(128, 256 * times)), np.full(256 * times, 64), {"beam": 4}
            )
        case "label":
            return Workload(draw.prompts(draw.lengths(512, 1000 * times)), np.full(1000 * times, 8))
        case "stop" | "logprobs" | "schema":
            chat = build("chat", seed, times)
            # The array is so long that no answer is complete before it reaches its row's length.
            people = {"type": "array", "items": json.loads(PERSON.read_text()), "minItems": 100}
            added = {"stop": {"stop": STOPS}, "logprobs": {"logprobs": 5}}
            return replace(chat, options=chat.options | added.get(name, {"json_schema": json.dumps(people)}))
        case "long":
            chat, long = draw.trace(SHAREGPT, 500 * times), np.full(4 * times, LONG_PROMPT)
            return Workload(
                draw.prompts(long) + chat.prompts, np.append(np.full_like(long, 512), chat.lengths)
            )
    raise ValueError(f"there is no workload {name!r}")


def floor_seconds(spec: Spec, work: Workload, flops: float, bandwidth: float, itemsize: int) -> float:
    """Return a lower bound on a workload's time.

    It counts the matrix products at `flops`. At `bandwidth`, it counts one read in each step of the keys and
    values that rows do not share, and one read and one write of each recurrent state. It leaves out reading
    weights, norms, the prompts' attention, sampling, and the keys and states of all beams but one.
    """
    steps = work.lengths - 1
    decoded = work.width * int(steps.sum())
    head = spec.vocab * spec.hidden
    body = spec.active_parameters - spec.embedding_parameters
    products = 2 * (body * (work.distinct_prompt_tokens + decoded) + head * (len(work.prompts) + decoded))
    own = np.array([len(prompt) for prompt in work.prompts]) - work.prefix_length

    @cache
    def keys_read(window: int) -> int:
        made = np.concatenate([np.arange(1, count + 1) for count in steps]).clip(max=window)
        return int((own.repeat(steps).clip(max=window - made) + work.decoding.n * made).sum())

    elements = sum(keys_read(each.window or 2**31) * each.kv_elements for each in spec.attention_layers)
    state_bytes = sum(layer.state_bytes(itemsize) for layer in spec.recurrent_layers)
    moved = elements * itemsize + 2 * work.decoding.n * int(steps.sum()) * state_bytes
    return products / flops + moved / bandwidth
