"""Counts what models with recurrent or sliding-window layers compute and hold. It needs no device."""

import json

import numpy as np

from benchmarks.simulation import simulate
from benchmarks.standins import NoDevice
from benchmarks.workloads import Random, Workload

GROUPS, WINDOW = 6, 128  # Five of six layers have the window.


def shared_prefixes(rows: int = 600, **options: float) -> Workload:
    """Return rows in random order, each of which has one of 12 prefixes of 1,000 tokens and 20 of its own."""
    draw = Random(0)
    prefixes, tails = draw.prompts(np.full(12, 1000)), draw.prompts(np.full(rows, 20))
    order = draw.rng.permutation(rows) % 12
    prompts = [np.concatenate([prefixes[at], tail]) for at, tail in zip(order, tails, strict=True)]
    return Workload(prompts, np.full(rows, 8), options, 12, 1000)


def prompt_work(work: Workload, **changes: int) -> float:
    """Return the prompt tokens that are computed, as a multiple of the distinct ones."""
    device = NoDevice(200_000, max_seqs=64, token_budget=512, **changes)
    return simulate(work, device).counters.prompt_tokens_computed / work.distinct_prompt_tokens


def window_devices(pool_tokens: int, token_budget: int) -> tuple[NoDevice, NoDevice]:
    """Return two caches of the same bytes: one that frees its windows' blocks, and one that keeps all."""
    limits = {"max_seqs": 256, "token_budget": token_budget}
    freeing = NoDevice(GROUPS * pool_tokens, window_groups=GROUPS - 1, window=WINDOW, block_bytes=1, **limits)
    return freeing, NoDevice(pool_tokens, block_bytes=GROUPS, **limits)


def peak_share(prompt: int, generated: int, token_budget: int) -> float:
    """Return the peak memory of one row, as a share of what it holds if no block is freed."""
    work = Workload(Random(0).prompts(np.array([prompt])), np.array([generated]))
    freeing, keeping = (simulate(work, each).counters for each in window_devices(20_000, token_budget))
    return freeing.kv_peak_bytes / keeping.kv_peak_bytes


def rows_at_once(prompt: int, generated: int, rows: int, pool_tokens: int) -> tuple[float, float]:
    """Return the mean number of rows that decode while others wait, with and without freeing."""
    work = Workload(Random(0).prompts(np.full(rows, prompt)), np.full(rows, generated))
    freeing, keeping = (simulate(work, each).seqs for each in window_devices(pool_tokens, 8192))
    return freeing, keeping


def main() -> None:
    recurrent = {"recurrent": True, "saved_states": 8}
    figures = {
        "prompt tokens over distinct": {
            "attention": prompt_work(shared_prefixes()),
            "recurrent": prompt_work(shared_prefixes(), **recurrent),
            "recurrent, 4 samples": prompt_work(shared_prefixes(n=4, temperature=1.0), **recurrent),
            "recurrent, 4 beams": prompt_work(shared_prefixes(beam=4), **recurrent),
            "windows": prompt_work(shared_prefixes(), window_groups=GROUPS - 1, window=WINDOW),
        },
        "peak share of a row of 4,000 tokens": {
            "nearly all generated": peak_share(100, 3900, 512),
            "nearly all prompt, in steps of 512": peak_share(3900, 100, 512),
            "nearly all prompt, in steps of 8,192": peak_share(3900, 100, 8192),
        },
        "rows at once, freeing and keeping": rows_at_once(3000, 1000, 100, 20_000),
    }
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
