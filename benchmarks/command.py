"""The whole command, from Parquet text to shards with a cold kernel cache, beside the engine alone."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow as pa
import pyarrow.parquet
import tokenizers
import torch
import transformers

from batchgen.engine import Engine
from batchgen.options import Decoding
from batchgen.records import Request
from benchmarks.paper import load
from benchmarks.workloads import SHAPES, Random

TEMPLATE = "{% for each in messages %}<s>{{ each.role }}\n{{ each.content }}</s>{% endfor %}<s>assistant\n"
ANSWER = 128


def save_model(shape: str, folder: Path) -> transformers.PreTrainedTokenizerFast:
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer, backend.decoder = (
        tokenizers.pre_tokenizers.ByteLevel(),
        tokenizers.decoders.ByteLevel(),
    )
    backend.train_from_iterator(
        topics.values(), tokenizers.trainers.BpeTrainer(special_tokens=["<s>", "</s>"], show_progress=False)
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    config = transformers.AutoConfig.for_model(**SHAPES[shape])
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-0.6b")
    parser.add_argument("--rows", type=int, default=30_000)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    words, draw = " ".join(topics.values()).split(), Random(0)
    texts = [
        " ".join(words[at] for at in draw.rng.integers(len(words), size=size))
        for size in draw.lengths(120, options.rows)
    ]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenizer = save_model(options.shape, folder / "model")
        pyarrow.parquet.write_table(pa.table({"prompt": texts}), folder / "prompts.parquet")
        command = [
            sys.executable,
            "-c",
            "from batchgen.cli import main; main()",
            "run",
            folder / "prompts.parquet",
        ]
        command += [
            "--model",
            folder / "model",
            "-o",
            folder / "out",
            "--ignore-eos",
            "--max-tokens",
            str(ANSWER),
        ]
        began = time.perf_counter()
        subprocess.run(command, env=os.environ | {"TRITON_CACHE_DIR": str(folder / "kernels")}, check=True)
        whole = time.perf_counter() - began
        generating = json.loads((folder / "out/_job.json").read_text())["stats"]["seconds"]

        chats = [[{"role": "user", "content": text}] for text in texts]
        prompts = [
            torch.tensor(ids, dtype=torch.int32).numpy()
            for ids in tokenizer.apply_chat_template(chats, return_dict=False)
        ]
        engine, decoding = Engine(load(str(folder / "model"))), Decoding(max_tokens=ANSWER)
        began = time.perf_counter()
        engine.run(Request(row, prompt, decoding) for row, prompt in enumerate(prompts))
        alone = time.perf_counter() - began

    figures = {
        "start_and_exit_seconds": whole - generating,
        "command_seconds": generating,
        "engine_seconds": alone,
    }
    print(figures)
    if options.json:
        options.json.write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
