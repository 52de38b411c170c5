"""Writes the generated files in release/, with batchgen 0.1.0 (commit b61a123).

    PYTHONPATH=CHECKOUT:CHECKOUT/kernels:CHECKOUT/tests python tests/compat/make_release_files.py

CHECKOUT is a checkout of that commit. All paths are relative, so the files hold none of the machine's.
"""

import json
import os
import pickle
import runpy
import shutil
from pathlib import Path

import datasets
import pyarrow.dataset

import batchgen
import tiny

ENGINE = {"device": "cpu", "dtype": "float32", "kv_cache": "1MiB"}
SMALLEST = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
WORDS = ["one", "two", "three", "four", "five", "six"]


def main():
    assert batchgen.__version__ == "0.1.0", "these files must be made by the release"
    os.chdir(Path(__file__).with_name("release"))
    model = tiny.build("llama", num_hidden_layers=1, tie_word_embeddings=True, **SMALLEST)
    tiny.save(model.half(), "model")
    rows = [{"id": 10 + index, "text": word} for index, word in enumerate(WORDS)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    expected = {"program": runpy.run_path("program.py")["main"]()}

    batchgen.run(job="job.toml", output="whole")
    table = pyarrow.dataset.dataset("whole", format="arrow").to_table().sort_by("row_index")
    expected["job"] = table.to_pylist()
    shutil.rmtree("half", ignore_errors=True)
    batchgen.run(job="job.toml", output="half", part="1/2")

    # The list of choices brings one more of the release's classes into the pickle.
    step = batchgen.MapStep(
        "model", column="text", system="Be brief.", choices_file=WORDS, temperature=1.0, seed=5, **ENGINE
    )
    Path("step.pickle").write_bytes(pickle.dumps(step))
    expected["step"] = list(datasets.Dataset.from_list(rows).map(step, batched=True)["completion"])

    Path("expected.json").write_text(json.dumps(expected) + "\n")
    for folder in ("whole", "program-output"):
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
