"""What models with recurrent or sliding-window layers compute and hold, counted in tokens and blocks."""

import pytest
from test_memory import request, run

from benchmarks.hybrid_memory import peak_share, prompt_work, rows_at_once, shared_prefixes

RECURRENT = {"recurrent": True, "saved_states": 4}
WINDOWS = {"window_groups": 2, "window": 6}


def test_a_recurrent_model_computes_each_of_twelve_shuffled_prefixes_once():
    assert prompt_work(shared_prefixes(), **RECURRENT) <= 1.2


@pytest.mark.parametrize("kind", [RECURRENT, WINDOWS])
@pytest.mark.parametrize("options", [{"n": 4, "temperature": 1.0}, {"beam": 4}])
def test_samples_and_beams_compute_their_prompt_once(kind, options):
    counters, _ = run([request(0, [2, 3, 4] * 13, **options)], blocks=200, **kind)
    assert counters.prompt_tokens_computed == 39


def test_a_long_row_holds_a_fraction_of_its_blocks():
    assert peak_share(3900, 100, token_budget=512) <= 0.3


def test_admission_counts_on_the_blocks_that_windows_will_free():
    freeing, keeping = rows_at_once(1000, 60, rows=40, pool_tokens=4000)
    assert freeing > 2.5 * keeping


def test_the_peak_counts_blocks_and_states():
    counters, _ = run([request(0, [2, 3, 4] * 3)], block_bytes=10, state_bytes=1000, **RECURRENT)
    assert counters.kv_peak_bytes == 4 * 10 + 1000  # 9 + 5 tokens are in the cache at the end
