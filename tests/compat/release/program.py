"""A program written against batchgen 0.1.0, which uses every name that it exports.

Run in this folder, it prints its results as JSON. It stands for users' programs, so it must not be updated.
"""

import json

import datasets

import batchgen

ENGINE = {"device": "cpu", "dtype": "float32", "kv_cache": "1MiB"}
PROMPTS = ["one two three", "hello world"]


def tokens(results):
    assert all(isinstance(result, batchgen.Result) for result in results)
    assert all(isinstance(each, batchgen.Completion) for result in results for each in result.completions)
    return [[list(each.token_ids) for each in result.completions] for result in results]


def main():
    found = {}
    with batchgen.Generator("model", **ENGINE) as generator:
        found["greedy"] = tokens(generator.generate(PROMPTS, max_tokens=5))
        found["sampled"] = tokens(generator.generate(PROMPTS, n=2, temperature=0.8, seed=7, max_tokens=5))
        found["beams"] = tokens(generator.generate(PROMPTS, n=2, beam=3, max_tokens=5))
        found["streamed"] = tokens(list(generator.stream(PROMPTS[:1], chat=False, max_tokens=5)))
        found["chosen"] = [each.completion for each in generator.generate(PROMPTS, choice=["one", "six"])]
        [scored] = generator.score(["one two"], [" three"])
        found["score"] = round(scored.completions[0].logprob, 2)
        [failed] = generator.generate([""])
        found["failed"] = [failed.row_index, failed.completion, failed.error_code]
        try:
            generator.generate(PROMPTS, n=3, beam=2)
        except batchgen.BatchgenError as error:
            found["refusal_is_a_value_error"] = isinstance(error, ValueError)

    options = {"model": "model", "max_tokens": 5, **ENGINE}
    finished = batchgen.run("rows.jsonl", column="text", limit=3, output="program-output", **options)
    found["run"] = [str(finished.output), finished.stats["rows"], finished.stats["output_tokens"]]

    dataset = datasets.Dataset.from_dict({"prompt": PROMPTS})
    generated = batchgen.generate_dataset(dataset, **options)
    found["dataset"] = [generated.column_names, list(generated["completion"])]
    step = batchgen.MapStep(**options)
    found["mapped"] = list(dataset.map(step, batched=True)["completion"])
    step.close()
    return found


if __name__ == "__main__":
    print(json.dumps(main()))
