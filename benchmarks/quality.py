"""Measures how narrow types change a real model's scores. A CPU without a type imitates it."""

import argparse
import math
import re
from pydoc_data.topics import topics

import numpy as np
from transformers import AutoTokenizer

from batchgen.core.options import Decoding
from batchgen.core.records import Request
from batchgen.engine.core import EngineCore
from benchmarks.paper import load

SETTINGS = {
    "int16": {"dtype": "int16", "device": "cpu"},
    "float16": {"dtype": "float16"},
    "bfloat16": {"dtype": "bfloat16"},
    "fp8": {"quantize": "fp8"},
    "fp8-cache": {"kv_dtype": "fp8"},
    "fp8-both": {"quantize": "fp8", "kv_dtype": "fp8"},
    "int8": {"quantize": "int8", "device": "cpu"},
    "int4": {"quantize": "int4"},
}
LENGTH = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument(
        "--passages", type=int, default=8, help=f"of {LENGTH} tokens, from the Python reference manual"
    )
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    options = parser.parse_args()
    text = re.sub(r"\s+", " ", " ".join(topics[name] for name in sorted(topics)))
    tokens = np.array(
        AutoTokenizer.from_pretrained(options.model).backend_tokenizer.encode(text).ids, np.int32
    )
    starts = np.linspace(0, len(tokens) - LENGTH, options.passages).astype(int)
    requests = [
        Request(row, tokens[at : at + 1], Decoding(logprobs=0), continuations=(tokens[at + 1 : at + LENGTH],))
        for row, at in enumerate(starts)
    ]

    plain = None
    for settings in ({"dtype": "float32"}, *(SETTINGS[name] for name in options.settings)):
        answers = EngineCore(load(options.model, **settings)).run(requests)
        answers = sorted(answers, key=lambda answer: answer.request.row)
        logprobs = np.concatenate([answer.sequences[0].details.own for answer in answers]).astype(float)
        plain = logprobs if plain is None else plain
        change, error = math.expm1((plain - logprobs).mean()), np.abs(logprobs - plain).mean()
        figures = f"perplexity {math.exp(-logprobs.mean()):.3f} ({change:+.2%})"
        print(f"{settings!s:45} {figures}; a token's log-probability is off by {error:.2g}", flush=True)


if __name__ == "__main__":
    main()
