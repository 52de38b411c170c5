"""Runs a tiny random model of every causal type of transformers, and compares it with transformers.

Each type is equal, refused or wrong, and the exit status is 1 if any is wrong or crashes.
"""

import argparse
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from logging import ERROR, getLogger
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

sys.path.insert(0, str(Path(__file__).parents[1]))

import tiny_of_any_type

import batchgen
import tiny
from batchgen.core.errors import Refused
from batchgen.model.checkpoint import Checkpoint

NEW_TOKENS, TOLERANCE = 6, 5e-4


def prompts():
    """Return prompts that share prefixes, outgrow the window, and together need several steps."""
    rng = np.random.default_rng(0)
    common = rng.integers(3, tiny.VOCAB, 70).tolist()
    sizes = [(0, 1), (70, 3), (70, 9), (41, 30), (0, 230), (0, 220)]
    return [common[:shared] + rng.integers(3, tiny.VOCAB, own).tolist() for shared, own in sizes]


def largest_error(model, folder, **options):
    """Return how far our greedy tokens and their log-probabilities are from those of plain forward passes."""
    with batchgen.Generator(folder, dtype="float32", block_size=4, kv_cache="16MiB", **options) as generator:
        results = generator.generate(
            prompts(), max_tokens=NEW_TOKENS, logprobs=20, temperature=0, ignore_eos=True, progress=False
        )
    errors = []
    for prompt, result in zip(prompts(), results, strict=True):
        [completion] = result.completions
        with torch.no_grad():
            logits = model(torch.tensor([prompt + completion.token_ids[:-1]]), use_cache=False).logits
        wanted = logits[0, len(prompt) - 1 :].log_softmax(1)
        ids = torch.tensor([[each.token_id for each in top] for top in completion.top_logprobs])
        found = torch.tensor([[each.logprob for each in top] for top in completion.top_logprobs])
        errors.append((found - wanted.gather(1, ids)).abs().max())
        errors.append((wanted.amax(1) - wanted[range(NEW_TOKENS), completion.token_ids]).max())
    return float(torch.stack(errors).nan_to_num(torch.inf).max())


def outcome(model_type, model_impl):
    """Return a type's outcome and a detail. One that cannot be shrunk may be refused by its config."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = tiny_of_any_type.build(model_type)
            tiny.save(model, folder)
            if model.config.model_type != model_type:  # the text model of a multimodal type
                tiny_of_any_type.tiny_config(model_type).save_pretrained(folder)
            model = tiny_of_any_type.load(folder)
            model(torch.tensor([[5, 6, 7]]), use_cache=False)
        except Exception as error:
            return _without_weights(model_type, model_impl, folder, f"{type(error).__name__}: {error}")
        try:
            error = largest_error(model, folder, device="cpu", model_impl=model_impl)
        except Refused as refusal:
            return "refused", _reason(refusal)
        except Exception:
            return "crashed", traceback.format_exc(-2)
    return "equal" if error <= TOLERANCE else "wrong", f"{error:.1e}"


def _without_weights(model_type, model_impl, folder, why):
    try:
        transformers.CONFIG_MAPPING[model_type]().save_pretrained(folder)
    except Exception:
        return "untested", why
    try:
        Checkpoint(folder, model_impl=model_impl)
    except Refused as refusal:
        if "Error: " not in str(refusal):  # An incomplete default config says nothing about real ones.
            return "refused", _reason(refusal)
    return "untested", why


def _reason(refusal):
    return str(refusal).split("cannot be run: ")[-1].split("; ")[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--model-impl", default="transformers", choices=["auto", "transformers"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    getLogger("batchgen").setLevel(ERROR)
    counts = Counter()
    for model_type in options.types:
        result, detail = outcome(model_type, options.model_impl)
        counts[result] += 1
        print(f"{model_type:26}{result:9}{' '.join(detail.split()):.300}", flush=True)
    print(
        f"transformers {transformers.__version__}:",
        ", ".join(f"{n} {name}" for name, n in counts.most_common()),
    )
    sys.exit(bool(counts["wrong"] or counts["crashed"]))


if __name__ == "__main__":
    main()
