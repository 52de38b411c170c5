"""Times a decoding step of a mixture of experts on a CPU, beside a dense model with the same active weights.

The mixture is a twelfth of Qwen3-30B-A3B's layers and vocabulary, with random weights. The two take turns.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import batchgen
from benchmarks.packed import write_checkpoint
from benchmarks.workloads import SHAPES

STEPS = 4  # in a turn
MIXTURE = SHAPES["qwen3-30b-a3b"] | {"num_hidden_layers": 4, "vocab_size": 12_672}
DENSE = {name: value for name, value in MIXTURE.items() if "expert" not in name} | {"model_type": "qwen3"}


def seconds_a_step(generator: batchgen.Generator, sequences: int) -> float:
    began = time.perf_counter()
    generator.generate([[2 + row] for row in range(sequences)], max_tokens=STEPS, seed=0, ignore_eos=True)
    return (time.perf_counter() - began) / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", default=["auto"])
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 256])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folders = [write_checkpoint(each, Path(scratch, each["model_type"])) for each in (MIXTURE, DENSE)]
        for dtype in options.dtypes:
            generators = [batchgen.Generator(folder, device="cpu", dtype=dtype) for folder in folders]
            for count in options.sequences:
                _, *rounds = (
                    [seconds_a_step(each, count) for each in generators] for _ in range(1 + options.rounds)
                )
                mixture, dense = (round(1000 * statistics.median(each)) for each in zip(*rounds, strict=True))
                ratio = round(statistics.median(first / second for first, second in rounds), 2)
                figures = {"mixture_ms": mixture, "dense_ms": dense, "ratio": ratio}
                print(json.dumps({"dtype": dtype, "sequences": count, **figures}), flush=True)
            for generator in generators:
                generator.close()


if __name__ == "__main__":
    main()
