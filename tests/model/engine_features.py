"""What the tests of a family's mechanisms share when they go through the features of the engine."""

import numpy as np
import pytest

import oracle
import tiny
from batchgen.device.cpu import CpuPlatform

TOKENS = np.random.default_rng(0).integers(3, tiny.VOCAB, 300).tolist()


def use_short_steps(monkeypatch):
    """Steps of 50 tokens, so that prompts are cut into chunks."""
    start = CpuPlatform.__init__
    monkeypatch.setattr(
        CpuPlatform, "__init__", lambda self: start(self) or vars(self).update(max_seqs=16, token_budget=50)
    )


def assert_logprobs_equal(model, prompts, results):
    for prompt, result in zip(prompts, results, strict=True):
        assert result.completions
        for each in result.completions:
            wanted = oracle.own_logprobs(model, prompt, each.token_ids)
            assert each.token_logprobs == pytest.approx(wanted.tolist(), abs=3e-4)
