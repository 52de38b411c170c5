"""Times SmolVLM on the CPU in batchgen and in transformers, and measures memory against the number of images.

    python -m benchmarks.images speed
    python -m benchmarks.images memory

Both engines start from JPEG files, run in float32 and answer greedily. Their processes alternate in turns of
one second, so other load on the machine slows them equally. Loading and a warm-up are not timed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import pictures
from benchmarks.turns import Contender, serve, take_turns, timed

MODEL, TILE = "HuggingFaceTB/SmolVLM-256M-Instruct", 512
QUESTIONS = (
    "Describe this picture in one short sentence.",
    "What colour is the shape?",
    "Which shape is this?",
    "Is there any text in the picture?",
    "What colour is the background?",
    "How many corners does the shape have?",
    "Is this a photograph or a drawing?",
    "Give this picture a title.",
)
Rows = list[tuple[str, str]]  # an image's path and a question
Answer = Callable[[Rows], list[list[int]]]


def save_pictures(folder: Path, count: int) -> list[str]:
    paths = [str(folder / f"{number}.jpg") for number in range(count)]
    for number, path in enumerate(paths):
        pictures.draw(number, grain=40).save(path, quality=90)
    return paths


def chat(image: str, question: str) -> list[dict[str, Any]]:
    parts = [{"type": "image", "path": image}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


def with_batchgen(task: dict[str, Any]) -> Answer:
    import batchgen

    generator = batchgen.Generator(MODEL, device="cpu", dtype="float32")
    options = {"max_tokens": task["max_tokens"], "image_pixels": (task["tiles"] * TILE) ** 2}
    return lambda rows: [
        each.completions[0].token_ids for each in generator.generate([chat(*row) for row in rows], **options)
    ]


def with_transformers(task: dict[str, Any]) -> Answer:
    import torch
    import transformers

    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    size = {"longest_edge": task["tiles"] * TILE}
    processor = transformers.AutoProcessor.from_pretrained(MODEL, size=size, padding_side="left")
    end = processor.tokenizer.eos_token_id

    def answer_batch(rows: Rows) -> list[list[int]]:
        texts = processor.apply_chat_template([chat(*row) for row in rows], add_generation_prompt=True)
        images = [[transformers.image_utils.load_image(path)] for path, _ in rows]
        inputs = processor(text=texts, images=images, padding=True, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=task["max_tokens"], do_sample=False)
        answers = output[:, inputs["input_ids"].shape[1] :].tolist()
        return [each[: each.index(end) + 1] if end in each else each for each in answers]

    size_of_batch = task["batch"]
    return lambda rows: [
        each
        for at in range(0, len(rows), size_of_batch)
        for each in answer_batch(rows[at : at + size_of_batch])
    ]


def measure(task: dict[str, Any]) -> dict[str, Any]:
    answer = (with_transformers if task["batch"] else with_batchgen)(task)
    answer([(task["warm_up"], QUESTIONS[1])])
    with timed():
        began = time.process_time()
        tokens = answer(task["rows"])
        processor_seconds = time.process_time() - began
    return {"tokens": tokens, "processor_seconds": processor_seconds}


def speed(given: argparse.Namespace, folder: Path) -> None:
    from PIL import Image

    Image.new("RGB", (2048, 256), "red").save(warm_up := str(folder / "few-tiles.png"))
    paths = save_pictures(folder, given.rows)
    for questions in given.questions:
        images = paths[: max(given.rows // questions, 1)]
        rows = [(path, question) for question in QUESTIONS[:questions] for path in images]
        task = {"rows": rows, "warm_up": warm_up, "tiles": given.tiles, "max_tokens": given.max_tokens}
        command = [sys.executable, "-m", "benchmarks.images", "measure"]
        variables = {"OMP_NUM_THREADS": str(given.threads)}
        contenders = [
            Contender(
                f"transformers, batch {batch}" if batch else "batchgen",
                command,
                variables,
                task | {"batch": batch},
            )
            for batch in (0, *given.batches)
        ]
        results = take_turns(contenders)
        print(f"{len(images)} images x {questions} questions, --tiles {given.tiles}, {given.threads} threads")
        for contender, result in zip(contenders, results, strict=True):
            same = sum(
                one == other for one, other in zip(result["tokens"], results[0]["tokens"], strict=True)
            )
            ratios = [result[name] / results[0][name] for name in ("seconds", "processor_seconds")]
            print(
                f"  {contender.name:24}{len(rows) / result['seconds']:8.3f} rows/s, "
                f"{result['processor_seconds'] / len(rows):6.2f} CPU s a row; "
                f"batchgen is {ratios[0]:.2f}x as fast, {ratios[1]:.2f}x in CPU time; "
                f"{same} of {len(rows)} answers have its tokens",
                flush=True,
            )


def memory(given: argparse.Namespace, folder: Path) -> None:
    """Print the peak resident memory of the whole command, at some images and at ten times as many."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    paths = save_pictures(folder, 10 * given.images)
    for form in given.forms:
        peaks = []
        for count in (given.images, 10 * given.images):
            column = [Path(each).read_bytes() if form == "bytes" else each for each in paths[:count]]
            pq.write_table(pa.table({"image": column}), source := folder / "in.parquet", row_group_size=100)
            command = [
                sys.executable,
                "-m",
                "batchgen",
                "run",
                str(source),
                "--image",
                "image",
                "--overwrite",
            ]
            command += ["--template", QUESTIONS[1], "--model", given.model, "--device", "cpu"]
            command += [
                "--image-pixels",
                str((given.tiles * TILE) ** 2),
                "--max-tokens",
                str(given.max_tokens),
            ]
            with tempfile.TemporaryFile("w+") as log:
                process = subprocess.Popen([*command, "-o", str(folder / "out")], stdout=log, stderr=log)
                _, status, usage = os.wait4(process.pid, 0)
                if status or json.loads((folder / "out/_job.json").read_text())["stats"]["errors"]:
                    log.seek(0)
                    sys.exit(log.read())
            peaks.append(usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
        print(
            f"{form}: {peaks[0]:.0f} MiB at {given.images} images and {peaks[1]:.0f} MiB at "
            f"{10 * given.images}, which is {peaks[1] / peaks[0]:.2f}x",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("speed", "memory", "measure"))
    parser.add_argument(
        "--tiles", type=int, default=4, help="along the longer side; 4 is the model's default"
    )
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--rows", type=int, default=8, help="for speed")
    parser.add_argument("--questions", type=int, nargs="+", default=[1, 8], help="for each image")
    parser.add_argument("--batches", type=int, nargs="+", default=[8], help="the batch sizes of transformers")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--images", type=int, default=10, help="in the smaller job, for memory")
    parser.add_argument("--forms", nargs="+", choices=("paths", "bytes"), default=["paths", "bytes"])
    parser.add_argument("--model", default=MODEL, help="for memory")
    given = parser.parse_args()
    if given.what == "measure":
        return serve(measure)
    with tempfile.TemporaryDirectory() as folder:
        (speed if given.what == "speed" else memory)(given, Path(folder))


if __name__ == "__main__":
    main()
