"""Measures packed weights: the memory and the speed of a model on a CPU, and a GPU's two kinds of product.

The models are checkpoints of random numbers in a temporary folder, which are loaded as a user's would be.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from torch import Tensor

import batchgen
from batchgen.device.checks.random_packed import random_packed
from batchgen.device.config import find_platform
from batchgen.device.platform import fastest
from batchgen.model.checkpoint import read_config
from batchgen.model.quantized.settings import read_quantization
from batchgen_kernels.reference.packed import widen
from benchmarks.workloads import AWQ, SHAPES

Figures = Iterator[dict[str, Any]]
SHARD_BYTES = 2**29
NEW_TOKENS = {1: 4, 64: 1}  # for so many sequences; short turns are the least disturbed by other programs


def write_checkpoint(config: dict[str, Any], folder: Path) -> Path:
    """Write a model in AWQ's format if its config says so, and otherwise in bfloat16."""
    is_awq = "quantization_config" in config
    dtype = "float16" if is_awq else "bfloat16"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"dtype": dtype}))
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            read_config(config | {"quantization_config": None})
        )
    noise, bits = (
        (0.02 * torch.randn(1_000_003)).to(getattr(torch, dtype)),
        torch.randint(256, (1_000_003,)).byte(),
    )

    def tiled(source: Tensor, *shape: int) -> Tensor:
        count = torch.Size(shape).numel()
        return source.repeat(-(-count // len(source)))[:count].view(shape).clone()

    def stored(name: str, shape: torch.Size) -> dict[str, Tensor]:
        if is_awq and name.endswith("_proj.weight"):
            module, (outputs, inputs) = name.removesuffix("weight"), shape
            groups = inputs // AWQ["group_size"]
            return {
                f"{module}qweight": tiled(bits, inputs, outputs // 2).view(torch.int32),
                f"{module}qzeros": tiled(bits, groups, outputs // 2).view(torch.int32),
                f"{module}scales": tiled(noise.abs() / 5, groups, outputs),
            }
        return {name: tiled(noise, *shape) + ("norm" in name)}

    index: dict[str, str] = {}
    shard: dict[str, Tensor] = {}
    parameters = list(model.named_parameters())
    for number, (name, parameter) in enumerate(parameters, 1):
        shard |= stored(name, parameter.shape)
        if number == len(parameters) or sum(each.nbytes for each in shard.values()) > SHARD_BYTES:
            save_file(shard, folder / (file := f"model-{number:05}.safetensors"))
            index, shard = index | dict.fromkeys(shard, file), {}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder


def load(folder: Path, kv_cache: str = "4MiB") -> batchgen.Generator:
    """Return a generator that has loaded its weights, and compiled the kernels for one token and for many."""
    generator = batchgen.Generator(folder, device="cpu", dtype="float32", kv_cache=kv_cache, max_length=1024)
    generator.generate([list(range(2, 18))], max_tokens=2, ignore_eos=True)
    return generator


def _resident() -> tuple[int, ...]:
    """Return the bytes that this process has in memory, mapped files included, now and at its peak."""
    status = Path("/proc/self/status").read_text()
    return tuple(1024 * int(re.findall(rf"{name}:\s*(\d+)", status)[0]) for name in ("VmRSS", "VmHWM"))


def _memory_of(folder: Path, small: Path) -> dict[str, float]:
    load(small).close()  # The libraries and the kernels are not the model's memory.
    before, _ = _resident()
    with load(folder):
        now, peak = _resident()
    files = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    sizes = {"files_gb": files / 1e9, "process_peak_gb": peak / 1e9}
    return sizes | {"loaded_over_files": (now - before) / files, "peak_over_files": (peak - before) / files}


def memory(options: argparse.Namespace, scratch: Path) -> Figures:
    """Load a model and generate with it, in a process of its own. It needs Linux."""
    config = SHAPES[options.shape]
    shrunk = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 128, "vocab_size": 512}
    folders = (
        write_checkpoint(config, scratch / "model"),
        write_checkpoint(config | shrunk, scratch / "small"),
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield {"shape": options.shape} | pool.submit(_memory_of, *folders).result()


def speed(options: argparse.Namespace, scratch: Path) -> Figures:
    """Decode with a 4-bit model and with its bfloat16 original in turns. Both compute in float32."""
    config, clock = SHAPES[options.shape], time.process_time if options.cpu_time else time.perf_counter
    original = {name: value for name, value in config.items() if name != "quantization_config"}
    generators = {
        name: load(write_checkpoint(each, scratch / name), "128MiB")
        for name, each in (("float32", original), ("packed", config))
    }
    for count, tokens in NEW_TOKENS.items():
        best = dict.fromkeys(generators, float("inf"))
        for _ in range(options.rounds):
            for name, generator in generators.items():
                began = clock()
                generator.generate([[2 + row] for row in range(count)], max_tokens=tokens, ignore_eos=True)
                best[name] = min(best[name], (clock() - began) / tokens)
        steps = {f"{name}_ms_a_step": 1000 * seconds for name, seconds in best.items()}
        yield {"sequences": count, **steps, "speedup": best["float32"] / best["packed"]}


@torch.inference_mode()
def products(options: argparse.Namespace, scratch: Path) -> Figures:
    """Time Llama-8B's up projection on a GPU: fused, widened for cuBLAS, and from 16-bit weights."""
    platform, (outputs, inputs) = find_platform("cuda"), (32, 128) if options.toy else (28672, 4096)
    kernels, [format] = (
        platform.kernels(),
        read_quantization({"quantization_config": AWQ}, lambda _: None).formats,
    )
    weight = random_packed(format, outputs, inputs, 0.02).to(platform.device)
    packed: Any = kernels.packed_linear(weight, None)
    layers = {
        "fused": replace(packed, many_tokens=2**31),
        "widened": replace(packed, many_tokens=0),
        "float16": kernels.linear(widen(weight, torch.float16), None),
    }
    for tokens in (2,) if options.toy else (1, 16, 64, 128, 256, 512, 1024, 4096):
        x = torch.randn(tokens, inputs, dtype=torch.float16, device=platform.device)
        yield {"tokens": tokens} | {
            f"{name}_us": 1e6 * fastest(partial(layer, x), platform) for name, layer in layers.items()
        }


def main() -> None:
    measurements = {each.__name__: each for each in (memory, speed, products)}
    quantized = [name for name, config in SHAPES.items() if "quantization_config" in config]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("--shape", choices=quantized, default="llama-1b-awq")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    parser.add_argument("--toy", action="store_true", help="tiny products, to try the script")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for figures in measurements[options.measurement](options, Path(scratch)):
            rounded = {
                name: round(each, 3) if isinstance(each, float) else each for name, each in figures.items()
            }
            print(json.dumps(rounded), flush=True)


if __name__ == "__main__":
    main()
