"""All that is known of a model before its weights are downloaded."""

from dataclasses import replace
from typing import Any

import torch
import transformers

from batchgen.errors import Refused
from batchgen.model.config import Config
from batchgen.model.families import FAMILIES
from batchgen.model.files import ModelFiles
from batchgen.model.spec import Spec
from batchgen.model.weights import StoredWeights, Weights

SAMPLING_DEFAULTS = {"temperature": 1.0, "top_p": None, "top_k": None, "min_p": None}


class Checkpoint:
    def __init__(self, model: str, revision: str | None = None, max_length: int | None = None) -> None:
        self.files = ModelFiles(model, revision)
        stored = self.files.read_json("config.json")
        if stored is None:
            raise Refused(f"{model} has no config.json, so it is not a model in the format of transformers")
        try:
            self.config = read_config(stored)
            self.spec = read_spec(self.config, max_length)
        except Refused as reason:
            raise Refused(f"{model} cannot be run: {reason}") from None
        self._stored = stored
        self._generation = self.files.read_json("generation_config.json") or stored

    @property
    def dtype(self) -> torch.dtype:
        return self.config.dtype or torch.float32

    @property
    def eos(self) -> set[int]:
        """Checkpoints often list the end of a turn in one file and the end of a text in the other."""
        found = [each.get("eos_token_id") for each in (self._generation, self._stored)]
        return {
            token for ids in found for token in (ids if isinstance(ids, list) else [ids]) if token is not None
        }

    @property
    def decoding_defaults(self) -> dict[str, Any]:
        """Its authors' advice on choosing tokens. Lengths and beams are never taken from it."""
        advice = self._generation
        defaults = {"repetition_penalty": advice.get("repetition_penalty")}
        if advice.get("do_sample"):
            defaults |= {name: advice.get(name, default) for name, default in SAMPLING_DEFAULTS.items()}
        if (defaults.get("top_k") or 0) < 0:  # how vLLM spells "off"
            del defaults["top_k"]
        return {name: value for name, value in defaults.items() if value is not None}

    def weights(self) -> Weights:
        return StoredWeights(self.files.weights())


def read_config(stored: dict[str, Any]) -> Any:
    """The config object for the contents of a config.json."""
    family = stored.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise Refused(f"its architecture {family!r} is not supported; these are: {', '.join(FAMILIES)}")
    if quantization := stored.get("quantization_config"):
        raise Refused(f"it is quantized ({quantization.get('quant_method')}); use the unquantized model")
    heads = stored.get("architectures") or ["ForCausalLM"]
    if not any(name.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")) for name in heads):
        raise Refused(f"it is a {heads[0]}, which does not generate text")
    try:
        return transformers.CONFIG_MAPPING[family].from_dict(dict(stored))
    except Exception as error:  # each family validates its config with exceptions of its own
        raise Refused(f"its config.json is not valid: {' '.join(str(error).split())}") from None


def read_spec(config: Any, max_length: int | None = None) -> Spec:
    reader = Config(config)
    spec = FAMILIES[config.model_type](reader)
    reader.refuse_unread()
    if max_length and max_length > spec.max_length:
        raise Refused(f"--max-length {max_length} is above its {spec.max_length} positions")
    return replace(spec, max_length=max_length or spec.max_length)
