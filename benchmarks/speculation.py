"""Times a job that mostly copies its prompts, with and without --speculate, on a real model."""

import argparse
import re
import time
from pydoc_data.topics import topics

import batchgen

TASK = "Repeat this text exactly, word for word:\n\n{}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 16])
    options = parser.parse_args()
    paragraphs = sorted({" ".join(each.split()) for text in topics.values() for each in text.split("\n\n")})
    prompts = [TASK.format(each) for each in paragraphs if re.fullmatch(r"[A-Z][^|>=]{300,450}\.", each)]

    generators = [batchgen.Generator(options.model, dtype="float32", speculate=on) for on in (False, True)]
    for rows in options.rows:
        batch, prompts = prompts[:rows], prompts[rows:]
        seconds, tokens = [], []
        for generator in generators:
            generator.generate(["Hello"], max_tokens=2)
            began = time.perf_counter()
            results = generator.generate(batch, max_tokens=96, progress=False)
            seconds.append(time.perf_counter() - began)
            tokens.append([result.completions[0].token_ids for result in results])
        same = sum(plain == guessed for plain, guessed in zip(*tokens, strict=True))
        print(
            f"{rows:3} rows: {seconds[0]:.1f} s without, {seconds[1]:.1f} s with; {same} are the same",
            flush=True,
        )


if __name__ == "__main__":
    main()
