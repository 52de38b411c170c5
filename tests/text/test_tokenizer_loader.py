"""The checkpoint's tokenizer.json decides how text is split, whatever class its config names."""

import json
from datetime import date

import pytest
import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

import batchgen
import tiny
from batchgen.outputs.manifest import MANIFEST
from batchgen.text.tokenizer import Tokenizer
from job_helpers import manifest_of, rows_of

TEXT = "Steps:\n\n1. Boil"
WRONG_PATTERN = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+"


def byte_level(merges, pre_tokenizer, spare=0):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = [*letters, *map("".join, merges), *(f"spare{at}" for at in range(spare))]
    backend = tokenizers.Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(pre_tokenizer), decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>"])
    return backend


def like_smollm2():
    """Digits are split off first, which leaves the two line breaks before one together."""
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    return byte_level([("Ċ", "Ċ")], steps)


def sentencepiece(spare=0):
    """As Llama 2's file has it: a space is put before every piece of text between special tokens."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "▁b", *(f"spare{at}" for at in range(spare))]
    vocabulary = {piece: at for at, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], unk_token="<unk>"))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(["<unk>", "<s>", "</s>"])
    return backend


def save(folder, backend, model_type=None, **config):
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if model_type:
        model = {"model_type": model_type, "transformers_version": "4.50.0"}
        (folder / "config.json").write_text(json.dumps(model))
    return folder


def ids(folder, text, **options):
    return Tokenizer(folder, date(1999, 1, 2), **options).encode([text])[0].tolist()


@pytest.mark.parametrize(
    ("make", "config", "text"),
    [
        (like_smollm2, {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|endoftext|>"}, TEXT),
        (sentencepiece, {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"}, "a</s>b"),
    ],
)
def test_the_file_is_followed_where_the_class_would_split_otherwise(make, config, text, tmp_path):
    save(tmp_path, backend := make(), "llama", **config)
    rebuilt = transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text)
    assert ids(tmp_path, text) == backend.encode(text).ids != rebuilt
    assert ids(tmp_path, text, legacy=True) == rebuilt


def test_special_tokens_come_from_the_class_if_the_config_names_none(tmp_path):
    save(tmp_path, backend := like_smollm2(), "gpt2")
    tokenizer = Tokenizer(tmp_path, date(1999, 1, 2))
    assert tokenizer.eos == tokenizer.bos == backend.token_to_id("<|endoftext|>")
    assert ids(tmp_path, TEXT) == backend.encode(TEXT).ids


def test_a_token_that_only_the_config_adds_is_kept(tmp_path):
    size = (backend := like_smollm2()).get_vocab_size()
    added = {str(size): {"content": "<|im_end|>", "special": True}}
    save(tmp_path, backend, "llama", eos_token="<|im_end|>", added_tokens_decoder=added)
    assert ids(tmp_path, "<|im_end|>") == [size]


def test_the_wrong_pattern_of_mistral_is_corrected_as_transformers_corrects_it(tmp_path):
    split = pre_tokenizers.Split(tokenizers.Regex(WRONG_PATTERN), "isolated")
    steps = [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    backend, text = byte_level([("1", "2")], steps, spare=100_000), "12"
    save(tmp_path, backend, "mistral", eos_token="<|endoftext|>")
    corrected = transformers.AutoTokenizer.from_pretrained(tmp_path, fix_mistral_regex=True).encode(text)
    assert ids(tmp_path, text) == corrected != backend.encode(text).ids
    assert ids(save(tmp_path, backend, "llama", eos_token="<|endoftext|>"), text) == backend.encode(text).ids


def test_a_large_sentencepiece_vocabulary_of_mistral_is_not_corrected(tmp_path):
    backend = sentencepiece(spare=100_000)
    backend.normalizer, backend.pre_tokenizer = None, pre_tokenizers.Metaspace()
    assert ids(save(tmp_path, backend, "mistral", eos_token="</s>"), "a b") == backend.encode("a b").ids


def test_a_job_that_the_release_began_finishes_with_the_tokens_that_it_began_with(tmp_path):
    model, rows, out = tiny.save("llama", tmp_path / "model"), tmp_path / "rows.jsonl", tmp_path / "out"
    save(model, backend := like_smollm2(), tokenizer_class="GPT2Tokenizer", eos_token="<|endoftext|>")
    rebuilt = transformers.AutoTokenizer.from_pretrained(model).encode(TEXT)
    rows.write_text(f"{json.dumps({'prompt': TEXT})}\n" * 3)
    options = {"model": model, "output": out, "chat": False, "max_tokens": 1}
    batchgen.run(rows, limit=1, **options)
    batchgen.run(rows, limit=2, **options)
    stored = manifest_of(out)
    del stored["checkpoint_rules"]  # which 0.1.0 did not write
    (out / MANIFEST).write_text(json.dumps(stored))
    batchgen.run(rows, **options)
    by_file = len(backend.encode(TEXT))
    assert [row["prompt_tokens"] for row in rows_of(out)] == [by_file, by_file, len(rebuilt)]
    assert len(rebuilt) != by_file
    assert manifest_of(out)["checkpoint_rules"] == 1
