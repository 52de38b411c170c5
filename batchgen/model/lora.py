"""A LoRA adapter in PEFT's format, added to the base model's weights as they are loaded."""

import math
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from batchgen.core.errors import Refused
from batchgen.model.spec import Spec
from batchgen.model.weights import Shape, StoredWeights, Weights

# Kinds of LoRA that are more than weight + scale * B @ A, or that need the base weights changed first.
UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
    "trainable_token_indices",
    "target_parameters",
    "arrow_config",
)


def check_adapter(config: Mapping[str, Any]) -> None:
    if config.get("peft_type") != "LORA":
        raise Refused(f"it is an adapter of type {config.get('peft_type')}, and only LORA is supported")
    if not config.get("base_model_name_or_path"):
        raise Refused("its adapter_config.json names no base model")
    used = [name for name in UNSUPPORTED if config.get(name)]
    if re.match("pissa|olora|corda|loftq", str(config.get("init_lora_weights"))):
        used.append("init_lora_weights")
    if used:
        raise Refused(f"the adapter's {used[0]} is not supported; merge it with PEFT first")


class MergedWeights:
    def __init__(self, base: Weights, adapter: StoredWeights, config: Mapping[str, Any], spec: Spec) -> None:
        self._base, self._adapter, self._config, self._names = base, adapter, config, spec.names
        self._embedding, self._head = f"{spec.names.embedding}.weight", f"{spec.names.head}.weight"
        # An adapter that changes either of two tied weights unties them.
        parts = spec.names.embedding, spec.names.head
        changed = any(name.startswith(f"{part}.") for name in adapter.names() for part in parts)
        self._unties = spec.tied and changed and self._head not in base
        self._tied: Tensor | None = None

    def __contains__(self, name: str) -> bool:
        return name in self._base or (self._unties and name == self._head)

    def take(self, name: str, shape: Shape) -> Tensor:
        weight = self._tied if self._unties and name == self._head else self._base.take(name, shape)
        assert weight is not None
        if self._unties and name == self._embedding:
            self._tied = weight
        module, _, kind = name.rpartition(".")
        for replacement in (name, f"{module}.base_layer.{kind}"):  # trained whole
            if replacement in self._adapter:
                weight = self._adapter.take(replacement, shape)
        if kind == "weight" and f"{module}.lora_A.weight" in self._adapter:
            transposed = self._names.transposed and name != self._head
            return self._merged(weight, module, ("lora_A.weight", "lora_B.weight"), transposed)
        if kind == "weight" and f"{module}.lora_embedding_A" in self._adapter:
            return self._merged(weight, module, ("lora_embedding_A", "lora_embedding_B"), transposed=True)
        return weight

    def refuse_unused(self, ignored: str) -> None:
        self._base.refuse_unused(ignored)
        self._adapter.refuse_unused(ignored)

    def _merged(self, weight: Tensor, module: str, parts: tuple[str, str], transposed: bool) -> Tensor:
        outputs, inputs = weight.shape[::-1] if transposed else weight.shape
        down = self._adapter.take(f"{module}.{parts[0]}", (None, inputs)).float()
        up = self._adapter.take(f"{module}.{parts[1]}", (outputs, len(down))).float()
        # PEFT matches patterns against whole names, of which ours lack the beginning.
        spellings = [module, f"model.{module}", f"transformer.{module}"]
        patterns = (self._config.get("alpha_pattern") or {}).items()
        alphas = [
            alpha
            for key, alpha in patterns
            if any(re.fullmatch(rf"(.*\.)?({key})", each) for each in spellings)
        ]
        alpha = alphas[0] if alphas else self._config.get("lora_alpha", 8)
        change = up @ down * (alpha / (math.sqrt(len(down)) if self._config.get("use_rslora") else len(down)))
        return weight.float() + (change.T if transposed else change)
