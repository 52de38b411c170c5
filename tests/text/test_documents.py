"""`score --text` against a sliding window over transformers' own loss."""

import math
import random

import pyarrow as pa
import pytest
import torch

import batchgen
import tiny
from api_helpers import command, jsonl, rows_of
from batchgen.core.errors import Refused
from batchgen.core.options import Options
from batchgen.text import documents
from text_layer import TextLayer, sentencepiece_style

WINDOW = 16
TEXTS = ["A fox, naïve and quick, jumps over the dog. " * 3, "Short.", "x" * 17]


def sliding_window(model, ids, stride):
    """Return the total log-probability and the number of tokens, by masking the labels that were seen."""
    total, count, seen = 0.0, 0, 0
    for begin in range(0, len(ids), stride):
        window = torch.tensor([ids[begin : begin + WINDOW]])
        labels = window.clone()
        labels[0, : seen - begin] = -100
        if scored := int((labels[0, 1:] != -100).sum()):
            with torch.no_grad():
                total -= model(window, labels=labels).loss.item() * scored
        count, seen = count + scored, begin + window.shape[1]
        if seen == len(ids):
            return total, count


@pytest.fixture(scope="module")
def narrow(tiny_model):
    with batchgen.Generator(tiny_model, device="cpu", max_length=WINDOW) as generator:
        yield generator


@pytest.mark.parametrize("stride", [None, 1, 5, WINDOW])
def test_scores_equal_those_of_transformers(stride, narrow, reference, tokenizer):
    rows = narrow.apply(pa.table({"doc": TEXTS}), text="doc", stride=stride, logprobs=1).to_pylist()
    for text, row in zip(TEXTS, rows, strict=True):
        total, count = sliding_window(reference, tokenizer(text).input_ids, stride or WINDOW // 2)
        assert (row["logprob"], row["tokens"]) == (pytest.approx(total, rel=1e-4), count)
        assert sum(row["completions"][0]["token_logprobs"]) == pytest.approx(total, rel=1e-4)


def test_the_summary_has_perplexity_and_bits_per_byte(tiny_model, reference, tokenizer, capsys):
    name = jsonl([{"doc": text} for text in (*TEXTS, "", None)])
    flags = [name, "--text", "doc", "--model", tiny_model, "--max-length", WINDOW, "-o", "out"]
    assert command("score", *flags, "--limit", 1) == command("score", *flags) == 0
    ids = [tokenizer(text).input_ids for text in TEXTS]
    total, count = map(sum, zip(*(sliding_window(reference, each, 8) for each in ids), strict=True))
    size = sum(len(tokenizer.decode(each[1:]).encode()) for each in ids)
    line = [each for each in capsys.readouterr().err.splitlines() if each.startswith("perplexity")][-1]
    assert float(line.split()[1].rstrip(",")) == pytest.approx(math.exp(-total / count), rel=1e-3)
    assert float(line.split()[2]) == pytest.approx(-total / math.log(2) / size, rel=1e-3)
    assert [row["error_code"] for row in rows_of()] == [None, None, None, "empty", "empty"]
    assert command("plan", *flags, "--no-trial") == command("export", "out", "a.csv", "--flat") == 0
    assert f"prompt tokens: {sum(map(len, ids))} in all" in capsys.readouterr().out
    assert command("score", *flags, "--drop", "doc", "--update") == 0
    assert f"{line}\n" in capsys.readouterr().err
    assert command("plan", *flags, "--stride", WINDOW + 1) == 2


@pytest.mark.parametrize("other", [{"system": "a"}, {"truncate": "left"}, {"n": 2}, {"column": "a"}])
def test_options_that_would_be_ignored_are_refused(other):
    with pytest.raises(Refused, match=f"--{min(other)}"):
        Options.parse({"text": "doc", **other})


@pytest.mark.parametrize("make", [tiny.tokenizer, sentencepiece_style])
def test_a_text_that_is_tokenized_in_pieces_has_the_same_tokens(make, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "_PIECE", 100)
    monkeypatch.setattr(documents, "_OVERLAP", 40)
    layer, rng = TextLayer(make(), tmp_path), random.Random(0)
    words = ["hello", " the", " world", "\n", "세계🙂", " " * 75, " " * 150, "</s>"]
    for _ in range(50):
        text = "".join(rng.choices(words, [9, 9, 9, 3, 3, 1, 1, 1], k=rng.randint(1, 150)))
        assert documents.encode_in_pieces(text, layer.tokenizer).tolist() == layer.wrapper(text).input_ids
