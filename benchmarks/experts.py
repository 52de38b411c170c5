"""The expert kernel's rate on one layer of Qwen3-30B-A3B, beside a dense product of as many operations."""

import argparse
import json
from pathlib import Path

import torch

from batchgen.device.machine import fastest
from batchgen.device.startup import find_machine

HIDDEN, INNER, CHOSEN = 2048, 768, 8


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--experts", type=int, default=128)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    machine = find_machine("auto")
    kernels, dtype = machine.kernels(), torch.bfloat16 if machine.computes(torch.bfloat16) else torch.float32

    def random(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=machine.device).normal_(0, 0.02)

    x = random(options.tokens, HIDDEN)
    shares, chosen = torch.rand(options.tokens, options.experts, device=machine.device).topk(CHOSEN)
    experts = kernels.experts(
        random(options.experts, 2 * INNER, HIDDEN), random(options.experts, HIDDEN, INNER), "silu"
    )
    dense = kernels.linear(random(3 * INNER * CHOSEN, HIDDEN), None)
    teraflop = 2 * options.tokens * HIDDEN * 3 * INNER * CHOSEN / 1e12
    figures = {
        "experts_tflops": teraflop / fastest(lambda: experts(x, chosen, shares), machine),
        "dense_tflops": teraflop / fastest(lambda: dense(x), machine),
    }
    print(figures)
    if options.json:
        options.json.write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
