"""Turns a step's draws into the arrays that the sampling kernels read. interface.py describes each one."""

import numpy as np
from torch import float32, int32, int64

from batchgen.core.step import Masks, SamplingBatch
from batchgen.device.transfer import Columns

MIN_TEMPERATURE = 1e-10  # any temperature below this picks the same tokens, and its reciprocal may overflow


def sampling_columns(draws: SamplingBatch, vocab: int) -> Columns:
    """Return the fields of `SamplingParams`."""
    temperature, top_k = draws.params["temperature"], draws.params["top_k"]
    is_random = temperature > 0
    return {
        "noise": (int64, draws.noise),
        "temperature": (float32, np.maximum(temperature, MIN_TEMPERATURE) * is_random),
        "top_k": (int32, top_k * (is_random & (top_k < vocab))),
        "top_p": (float32, draws.params["top_p"]),
        "min_p": (float32, draws.params["min_p"]),
        "target": (int32, draws.target),
    }


def needs_processing(draws: SamplingBatch, masks: Masks | None) -> np.ndarray:
    """Return whether any logits processor changes each draw's logits, [draws] bool."""
    params = draws.params
    needs = (params["repetition_penalty"] != 1) | draws.no_eos
    needs |= (params["presence_penalty"] != 0) | (params["frequency_penalty"] != 0)
    if draws.rules is not None:
        needs |= draws.rule_table.changes_logits[draws.rules]
    if masks is not None:
        needs[masks.draws] = True
    return needs


def processor_columns(draws: SamplingBatch, masks: Masks | None) -> Columns:
    """Return the fields of `LogitsProcessors` and `RuleTables`, and the `bits` of `ProcessorTables`."""
    params, (mask, forced) = draws.params, np.full((2, len(draws.params)), -1, np.int32)
    if masks is not None:
        mask[masks.draws], forced[masks.draws] = np.maximum(masks.rows, -1), np.maximum(~masks.rows, -1)
    return {
        # As in transformers, a beam's penalties act on log-probabilities, and a sample's on logits.
        "log_softmax": (int32, params["candidates"] > 0),
        "rules": (int32, np.zeros_like(mask) if draws.rules is None else draws.rules),
        "table": (int32, draws.table),
        "length": (int32, draws.length),
        "prompt_length": (int32, draws.prompt_length),
        "repetition_penalty": (float32, params["repetition_penalty"]),
        "presence_penalty": (float32, params["presence_penalty"]),
        "frequency_penalty": (float32, params["frequency_penalty"]),
        "no_eos": (int32, draws.no_eos),
        "mask": (int32, mask),
        "forced": (int32, forced),
        "bits": (int32, np.zeros((0, 0)) if masks is None else masks.bits),
        **{
            name: (float32 if name == "biases" else int32, array)
            for name, array in vars(draws.rule_table).items()
        },
    }
