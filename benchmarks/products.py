"""Checks each matrix product that this processor has against float64, and times them side by side.

A pass runs the four products of a layer, for as many layers as it takes to outgrow the processor's caches. It
is replayed as a CPU graph, in the type that a model would use with that product.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from batchgen_kernels import reference
from batchgen_kernels.cpu import amx, gemm_int8, processor
from batchgen_kernels.cpu.gemm_amx import AmxBfloat16Linear, AmxInt8Linear
from batchgen_kernels.cpu.gemm_float import FloatLinear
from batchgen_kernels.cpu.gemm_int16 import Int16Linear
from batchgen_kernels.cpu.graphs import UNRECORDED_RUNS, CpuGraphs
from batchgen_kernels.cpu.matmul import OneDnnLinear, has_onednn_bfloat16
from batchgen_kernels.interface import Linear

# The [outputs, inputs] of a layer's products, in SmolLM2-135M and in Llama 3.2 1B.
LAYERS = {
    "135m": [(960, 576), (576, 576), (3072, 576), (576, 1536)],
    "1b": [(3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192)],
}


class Candidate(NamedTuple):
    name: str
    pack: Callable[[Tensor, None], Linear]
    tolerance: float  # the largest error of an output, where outputs have a standard deviation of 1
    is_supported: Callable[[], bool] = lambda: True
    dtype: torch.dtype = torch.float32


CANDIDATES = [
    Candidate("torch float32", reference.linear, 1e-4),
    Candidate("oneDNN float32", OneDnnLinear.pack, 1e-4, partial(OneDnnLinear.works, torch.float32)),
    Candidate("float32", FloatLinear.pack, 1e-4),  # It runs on Arm too.
    Candidate("int16", Int16Linear.pack, 2e-3, partial(processor.has, "avx2")),
    Candidate("oneDNN bfloat16", OneDnnLinear.pack, 0.02, has_onednn_bfloat16, torch.bfloat16),
    Candidate("AMX bfloat16", AmxBfloat16Linear.pack, 1e-4, amx.is_supported),
    Candidate("int8", gemm_int8.Int8Linear.pack, 0.1, gemm_int8.is_supported),
    Candidate("AMX int8", AmxInt8Linear.pack, 0.1, amx.is_supported),
]


def prepare(
    candidate: Candidate, weights: list[Tensor], inputs: list[Tensor], layers: int
) -> tuple[float, Callable[[int], object]]:
    """Return the product's largest error, and a function that runs a pass with a given number of tokens."""
    pack, dtype = candidate.pack, candidate.dtype
    stack = [[pack(each.to(dtype, copy=True), None) for each in weights] for _ in range(layers)]
    inputs, errors = [x.to(dtype) for x in inputs], []
    for linear, weight, x in zip(stack[0], weights, inputs, strict=True):
        errors += [(linear(rows) - rows.double() @ weight.double().T).abs().max() for rows in (x[:1], x[:77])]

    def run(tokens: int) -> None:
        for layer in stack:
            for linear, x in zip(layer, inputs, strict=True):
                linear(x[:tokens])

    return torch.stack(errors).max().item(), partial(CpuGraphs().replay, run)


def median_seconds(passes: dict[str, Callable[[int], object]], tokens: int, rounds: int) -> dict[str, float]:
    """Time the passes in turns, so that a change in the machine's speed reaches them all."""
    warm_up, times = UNRECORDED_RUNS + 1, {name: list[float]() for name in passes}
    for _ in range(warm_up + rounds):
        for name, run in passes.items():
            began = time.perf_counter()
            run(tokens)
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(each[warm_up:]) for name, each in times.items()}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=LAYERS, default="1b")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 64, 512])
    parser.add_argument("--weights", type=int, default=240, help="the millions of weights in a pass")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.manual_seed(0)
    weights = [(torch.randn(shape) / shape[1] ** 0.5).bfloat16() for shape in LAYERS[options.shape]]
    inputs = [torch.randn(max(options.tokens), each.shape[1]).bfloat16() for each in weights]
    size = sum(each.numel() for each in weights)
    layers = -(-options.weights * 10**6 // size)
    print(json.dumps({"processor": processor.NAME, "threads": torch.get_num_threads(), "layers": layers}))

    passes, wrong = {}, []
    for candidate in CANDIDATES:
        name = candidate.name
        if not candidate.is_supported():
            print(json.dumps({"product": name, "supported": False}))
            continue
        error, passes[name] = prepare(candidate, weights, inputs, layers)
        print(json.dumps({"product": name, "largest_error": float(f"{error:.2g}")}), flush=True)
        if not error <= candidate.tolerance:
            wrong.append(name)
    if wrong:
        sys.exit(f"these products differ too much from float64: {', '.join(wrong)}")
    for tokens in options.tokens:
        seconds = median_seconds(passes, tokens, options.rounds)
        milliseconds = {name: round(1000 * each / layers, 3) for name, each in seconds.items()}
        print(json.dumps({"tokens": tokens, "milliseconds_a_layer": milliseconds}), flush=True)


if __name__ == "__main__":
    main()
