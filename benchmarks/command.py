"""Times the whole command, from Parquet to shards with a cold kernel cache, against the engine alone."""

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
import torch
import transformers

from batchgen.core.options import Decoding
from batchgen.core.records import Request
from batchgen.engine.core import EngineCore
from benchmarks import corpus
from benchmarks.paper import load
from benchmarks.workloads import SHAPES, Random

TEMPLATE = "{% for each in messages %}{{ each.role }}\n{{ each.content }}</s>{% endfor %}assistant\n"
ANSWER = 128


def save_model(shape: str, folder: Path) -> transformers.PreTrainedTokenizerFast:
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        corpus.tokenizer_folder(SHAPES[shape]["vocab_size"])
    )
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    config = transformers.AutoConfig.for_model(**SHAPES[shape])
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-0.6b")
    parser.add_argument("--rows", type=int, default=30_000)
    parser.add_argument(
        "--toy", action="store_true", help="a tiny shape and two short rows, to try the script"
    )
    options = parser.parse_args()
    shape, rows, words_a_row, answer = (
        ("toy", 2, 1, 2) if options.toy else (options.shape, options.rows, 120, ANSWER)
    )
    words, draw = " ".join(topics.values()).split(), Random(0)
    texts = [
        " ".join(words[at] for at in draw.rng.integers(len(words), size=size))
        for size in draw.lengths(words_a_row, rows)
    ]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenizer = save_model(shape, folder / "model")
        pyarrow.parquet.write_table(pa.table({"prompt": texts}), folder / "prompts.parquet")
        command = [sys.executable, "-m", "batchgen", "run", folder / "prompts.parquet", "-o", folder / "out"]
        command += ["--model", folder / "model", "--ignore-eos", "--max-tokens", str(answer)]
        began = time.perf_counter()
        subprocess.run(command, env=os.environ | {"TRITON_CACHE_DIR": str(folder / "kernels")}, check=True)
        whole = time.perf_counter() - began
        generating = json.loads((folder / "out/_job.json").read_text())["stats"]["seconds"]

        chats = [[{"role": "user", "content": text}] for text in texts]
        prompts = [
            torch.tensor(ids, dtype=torch.int32).numpy()
            for ids in tokenizer.apply_chat_template(chats, return_dict=False)
        ]
        engine, decoding = EngineCore(load(str(folder / "model"))), Decoding(max_tokens=answer)
        began = time.perf_counter()
        engine.run(Request(row, prompt, decoding) for row, prompt in enumerate(prompts))
        alone = time.perf_counter() - began

    figures = {
        "start_and_exit_seconds": whole - generating,
        "command_seconds": generating,
        "engine_seconds": alone,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
