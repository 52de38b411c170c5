"""Times the MoE kernel on one layer of Qwen3-30B-A3B, against a dense product with as many operations."""

import argparse
import json

import torch

from batchgen.device.config import find_platform
from batchgen.device.platform import fastest

HIDDEN, INNER, CHOSEN = 2048, 768, 8


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--experts", type=int, default=128)
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to try the script")
    options = parser.parse_args()
    tokens, count = (4, CHOSEN) if options.toy else (options.tokens, options.experts)
    hidden, inner = (32, 16) if options.toy else (HIDDEN, INNER)
    platform = find_platform("auto")
    kernels, dtype = (
        platform.kernels(),
        torch.bfloat16 if platform.computes(torch.bfloat16) else torch.float32,
    )

    def random(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=platform.device).normal_(0, 0.02)

    x = random(tokens, hidden)
    shares, chosen = torch.rand(tokens, count, device=platform.device).topk(CHOSEN)
    experts = kernels.experts(random(count, 2 * inner, hidden), random(count, hidden, inner), "silu")
    dense = kernels.linear(random(3 * inner * CHOSEN, hidden), None)
    teraflop = 2 * tokens * hidden * 3 * inner * CHOSEN / 1e12
    figures = {
        "experts_tflops": teraflop / fastest(lambda: experts(x, chosen, shares), platform),
        "dense_tflops": teraflop / fastest(lambda: dense(x), platform),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
