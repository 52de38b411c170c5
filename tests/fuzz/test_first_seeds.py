"""The first seeds of every fuzzer, as quick property tests."""

import contextlib
import random

import pytest
from fuzzing import NAMES, check_of


@pytest.mark.parametrize("name", NAMES)
def test_the_first_seeds_pass(name, tmp_path):
    for seed in range(200):
        (folder := tmp_path / str(seed)).mkdir()
        with contextlib.chdir(folder):
            check_of(name)(random.Random(seed))
