"""Measures the memory in which a CPU loads and runs the shape of gpt-oss-20b, with random MXFP4 weights.

It writes a checkpoint of 13.8 GB to a temporary folder, and runs `batchgen run` on it in another process.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import tokenizers
import torch
import transformers
from torch import Tensor

import batchgen

ROWS, PROMPT_TOKENS, GENERATED = 16, 32, 4  # The prompts fill a CPU's largest step.


def random_files(config: Any) -> Iterator[dict[str, Tensor]]:
    """Yield the tensors of each file, with the names, shapes and types of the published checkpoint."""
    with torch.device("meta"):
        shapes = {
            name: each.shape for name, each in transformers.GptOssForCausalLM(config).named_parameters()
        }
    for name, shape in shapes.items():
        if name.endswith("_proj"):
            experts, inputs, outputs = shape
            groups = experts, outputs, inputs // 32
            blocks = torch.randint(-(2**63), 2**63 - 1, (*groups, 2)).view(torch.uint8)
            yield {f"{name}_blocks": blocks, f"{name}_scales": torch.full(groups, 119, dtype=torch.uint8)}
        elif "norm" in name:
            yield {name: torch.ones(shape, dtype=torch.bfloat16)}
        else:  # Repeated rows are quicker to make, and take as much memory.
            rows = (0.02 * torch.randn(min(shape[0], 4099), *shape[1:])).bfloat16()
            yield {name: rows[torch.arange(shape[0]) % len(rows)]}


def write_checkpoint(folder: Path, layers: int) -> int:
    """Write the model, and return the size of its weights' files."""
    config = transformers.GptOssConfig(num_hidden_layers=layers, num_local_experts=32)
    files = {}
    for number, tensors in enumerate(random_files(config)):
        safetensors.torch.save_file(tensors, folder / (file := f"model-{number:05}.safetensors"))
        files |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    stored = config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(stored))
    words = tokenizers.models.WordLevel({str(token): token for token in range(config.vocab_size)}, "0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
    return sum(each.stat().st_size for each in folder.glob("*.safetensors"))


def measure(folder: Path, layers: int) -> dict[str, float]:
    file_bytes = write_checkpoint(folder, layers)
    prompts = np.random.default_rng(0).integers(200_000, size=(ROWS, PROMPT_TOKENS)).tolist()
    (folder / "in.jsonl").write_text("".join(json.dumps({"prompt": each}) + "\n" for each in prompts))
    command = [sys.executable, "-m", "batchgen", "run", "in.jsonl", "--model", ".", "--device", "cpu"]
    command += ["--output", "out", "--max-tokens", str(GENERATED), "--kv-cache", "512MiB"]
    _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder).pid, 0)
    if status:
        sys.exit(f"the job failed with the status {os.waitstatus_to_exitcode(status)}")
    rows = batchgen.read(folder / "out")["completions"].to_pylist()
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "files, GB": file_bytes / 1e9,
        "peak resident memory, GB": peak / 1e9,
        "tokens generated": sum(len(each["token_ids"]) for row in rows for each in row),
        "CPU seconds": usage.ru_utime + usage.ru_stime,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24)
    layers = parser.parse_args().layers
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measure(Path(folder), layers), indent=1))


if __name__ == "__main__":
    main()
