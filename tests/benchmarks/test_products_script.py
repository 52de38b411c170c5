"""The script that checks and times the CPU's matrix products, with torch's standing in for them."""

import json
import sys

import pytest
import torch

from batchgen_kernels import reference
from benchmarks import products


def run(monkeypatch, **factors):
    """Each product scales its weights by a factor. None stands for one that the processor lacks."""

    def candidate(name, factor):
        return products.Candidate(
            name, lambda w, bias: reference.linear(w * factor, bias), 1e-4, lambda: bool(factor)
        )

    monkeypatch.setattr(products, "CANDIDATES", [candidate(*each) for each in factors.items()])
    monkeypatch.setattr(products, "LAYERS", {"1b": [(500, 2000)]})
    monkeypatch.setattr(sys, "argv", ["products", "--weights", "2", "--tokens", "1", "3", "--rounds", "1"])
    products.main()


def test_it_times_what_the_processor_has(monkeypatch, capsys):
    run(monkeypatch, right=1, lacking=None)
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert {"product": "lacking", "supported": False} in lines
    assert [list(line["milliseconds_a_layer"]) for line in lines[-2:]] == [["right"], ["right"]]


def test_it_names_the_products_that_are_wrong(monkeypatch):
    with pytest.raises(SystemExit, match=r"float64: large, nan$"):
        run(monkeypatch, right=1, large=1.001, nan=torch.nan)
