"""All that is known of a model before its weights are downloaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import transformers

from batchgen.core.errors import Refused
from batchgen.model.config import ConfigReader
from batchgen.model.families import FAMILIES
from batchgen.model.hub import ModelFiles
from batchgen.model.lora import MergedWeights, check_adapter
from batchgen.model.quantized import fp8_block
from batchgen.model.spec import Spec
from batchgen.model.weights import StoredWeights, Weights

SAMPLING_DEFAULTS = {"temperature": 1.0, "top_p": None, "top_k": None, "min_p": None}


class Checkpoint:
    def __init__(
        self, source: str | ModelFiles, revision: str | None = None, max_length: int | None = None
    ) -> None:
        self.files = own = ModelFiles(source, revision) if isinstance(source, str) else source
        model = own.name
        self.revision = own.revision
        self._own = own
        self._adapter = own.read_json("adapter_config.json")
        if self._adapter is not None:
            with _refusals_name(model):
                check_adapter(self._adapter)
                self.files = ModelFiles(
                    self._adapter["base_model_name_or_path"], self._adapter.get("revision")
                )
        self.tokenizer_folder = (own if any(own.folder.glob("tokenizer*")) else self.files).folder
        stored = self.files.read_json("config.json")
        if stored is None:
            raise Refused(f"{model} has no config.json, so it is not a model in the format of transformers")
        with _refusals_name(model):
            self._fp8_block = fp8_block(stored.get("quantization_config"))
            self.config = read_config(stored)
            self.spec = read_spec(self.config, max_length)
        self._stored = stored
        self._generation = self.files.read_json("generation_config.json") or stored

    @property
    def dtype(self) -> torch.dtype:
        """The type that the config states for the weights, or float32 if it states none."""
        return getattr(torch, str(self.config.dtype).removeprefix("torch."), torch.float32)

    @property
    def eos(self) -> set[int]:
        """Checkpoints often list the end of a turn in one file and the end of a text in the other."""
        found = [
            each.get("eos_token_id")
            for each in (self._generation, self._stored, self._stored.get("text_config") or {})
        ]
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
        base = StoredWeights(self.files.weights(), self._fp8_block)
        if self._adapter is None:
            return base
        adapter = StoredWeights(self._own.weights(("adapter_model.safetensors", "adapter_model.bin")))
        return MergedWeights(base, adapter, self._adapter, self.spec)

    def fingerprint(self) -> str:
        return "+".join(files.fingerprint() for files in dict.fromkeys([self.files, self._own]))


@contextmanager
def _refusals_name(model: str) -> Iterator[None]:
    try:
        yield
    except Refused as reason:
        raise Refused(f"{model} cannot be run: {reason}") from None


def read_config(stored: dict[str, Any]) -> Any:
    """The config object for the contents of a config.json."""
    family = stored.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise Refused(f"its architecture {family!r} is not supported; these are: {', '.join(FAMILIES)}")
    heads = stored.get("architectures") or ["ForCausalLM"]
    if not any(name.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")) for name in heads):
        raise Refused(f"it is a {heads[0]}, which does not generate text")
    try:
        return transformers.CONFIG_MAPPING[family].from_dict(dict(stored))
    except Exception as error:  # each family validates its config with exceptions of its own
        raise Refused(f"its config.json is not valid: {' '.join(str(error).split())}") from None


def read_spec(config: Any, max_length: int | None = None) -> Spec:
    reader = ConfigReader(config.get_text_config())
    spec = FAMILIES[config.model_type](reader)
    if spec.heads % spec.kv_heads:
        raise Refused(f"its {spec.heads} heads cannot share {spec.kv_heads} KV heads evenly")
    reader.refuse_unread()
    if max_length and max_length > spec.max_length:
        raise Refused(f"--max-length {max_length} is above its {spec.max_length} positions")
    length = max_length or spec.max_length
    # A window that no sequence outgrows would only cost time.
    layers = [replace(layer, window=0) if layer.window >= length else layer for layer in spec.layers]
    return replace(spec, max_length=length, layers=tuple(layers))
