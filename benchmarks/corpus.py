"""Builds a text corpus and a full-sized tokenizer from Python's standard library, without a network."""

import os
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from datetime import date
from pathlib import Path

import tokenizers
import transformers
from tokenizers import decoders, models, pre_tokenizers, trainers

from batchgen.text.tokenizer import Tokenizer

VOCAB = 151_936  # Qwen3's
EOS = 0
# As in current models: a word with the character before it, one digit, punctuation, or white space.
PIECES = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def texts() -> Iterator[str]:
    """Yields the standard library's sources and test data, which have prose, code and several scripts."""
    root = Path(sysconfig.get_path("stdlib"))
    for folder, inner, names in os.walk(root):
        inner[:] = sorted(set(inner) - {"site-packages", "dist-packages", "__pycache__"})
        for name in sorted(names):
            if name.endswith((".py", ".txt")):
                yield Path(folder, name).read_text("utf-8", errors="ignore")


def tokenizer_folder(vocab: int = VOCAB) -> Path:
    """Returns the folder of a byte-level BPE of at most `vocab` tokens, which is trained on first use."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "batchgen", "benchmarks")
    folder = cache / f"bpe-{vocab}-{sys.implementation.cache_tag}"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        unfinished = Path(tempfile.mkdtemp(dir=cache))
        _train(vocab).save_pretrained(unfinished)
        unfinished.rename(folder)
    return folder


def load_tokenizer(vocab: int = VOCAB) -> Tokenizer:
    return Tokenizer(tokenizer_folder(vocab), date.today())


def _train(vocab: int) -> transformers.PreTrainedTokenizerFast:
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab,
        special_tokens=["</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=128,
        show_progress=False,
    )
    backend.train_from_iterator(texts(), trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
