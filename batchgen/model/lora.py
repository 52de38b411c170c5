"""Merges a LoRA adapter in PEFT's format into the base model's weights as they are loaded."""

import math
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from batchgen.core.errors import Refused
from batchgen.model.spec import Spec
from batchgen.model.weights import Shape, StoredWeights, Weights
from batchgen_kernels.packed import Matrix, PackedWeight
from batchgen_kernels.reference.packed import widen

# With these settings of adapter_config.json, an adapter is `weight + scale * B @ A` on the base as published.
# PEFT keeps gaining variants that are not, so any other setting that is switched on is refused.
PLAIN_SETTINGS = {
    *("peft_type", "peft_version", "task_type", "base_model_name_or_path", "revision", "auto_mapping"),
    # `MergedWeights` reads these.
    *("lora_alpha", "alpha_pattern", "use_rslora"),
    # These show in the names and shapes of the adapter's tensors.
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "bias", "fan_in_fan_out", "ensure_weight_tying"),
    # These matter only in training. The last four come from early PEFT and from ms-swift.
    *("inference_mode", "lora_dropout", "runtime_config", "megatron_config", "megatron_core"),
    *("merge_weights", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),
    # These have an effect only together with a setting that is checked.
    *("qalora_group_size", "eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
# Other values of `init_lora_weights`, such as PiSSA's, change the base weights before training begins.
PLAIN_INITIALIZATIONS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
# Stored tensors are known by their names without these beginnings, but PEFT matches patterns to whole names.
_NAME_PREFIXES = ("", "model.", "transformer.", "model.language_model.", "language_model.model.")


def check_adapter(config: Mapping[str, Any]) -> None:
    """Raise Refused unless `config`, the contents of an adapter_config.json, is that of a plain LoRA."""
    if config.get("peft_type") != "LORA":
        raise Refused(f"it is an adapter of type {config.get('peft_type')}, and only LORA is supported")
    if not config.get("base_model_name_or_path"):
        raise Refused("its adapter_config.json names no base model")
    for name, value in config.items():
        if name == "init_lora_weights":
            is_plain = str(value).lower() in PLAIN_INITIALIZATIONS
        else:
            # An empty object may switch a variant on, with its default settings.
            is_plain = name in PLAIN_SETTINGS or (not value and value != {})
        if not is_plain:
            raise Refused(
                f"the adapter has {name}={value!r:.40}, which is not known to be plain LoRA; "
                "merge it into its base with PEFT first"
            )


class MergedWeights:
    """The base model's `Weights`, with the adapter's change added to each tensor as it is taken."""

    def __init__(self, base: Weights, adapter: StoredWeights, config: Mapping[str, Any], spec: Spec) -> None:
        self._base, self._adapter, self._config, self._names = base, adapter, config, spec.names
        self._embedding, self._head = f"{spec.names.embedding}.weight", f"{spec.names.head}.weight"
        # An adapter that changes either of two tied weights unties them.
        parts = spec.names.embedding, spec.names.head
        changed = any(name.startswith(f"{part}.") for name in adapter.names() for part in parts)
        self._unties = spec.tied and changed and self._head not in base
        self._tied: Matrix | None = None

    def __contains__(self, name: str) -> bool:
        return name in self._base or (self._unties and name == self._head)

    def take(self, name: str, shape: Shape) -> Matrix:
        weight = self._tied if self._unties and name == self._head else self._base.take(name, shape)
        assert weight is not None
        if self._unties and name == self._embedding:
            self._tied = weight
        module, _, kind = name.rpartition(".")
        for replacement in (name, f"{module}.base_layer.{kind}"):  # The adapter may hold the whole tensor.
            if replacement in self._adapter:
                weight = self._adapter.take(replacement, shape)
        if kind == "weight" and f"{module}.lora_A.weight" in self._adapter:
            transposed = self._names.transposed and name != self._head
            weight = widen(weight).T if transposed and isinstance(weight, PackedWeight) else weight
            return self._merged(weight, module, ("lora_A.weight", "lora_B.weight"), transposed)
        if kind == "weight" and f"{module}.lora_embedding_A" in self._adapter:
            return self._merged(weight, module, ("lora_embedding_A", "lora_embedding_B"), transposed=True)
        return weight

    def refuse_unused(self, ignored: str) -> None:
        self._base.refuse_unused(ignored)
        self._adapter.refuse_unused(ignored)

    def _merged(self, weight: Matrix, module: str, parts: tuple[str, str], transposed: bool) -> Tensor:
        """Return the weight plus its change, in float32. `parts` are the names of A and B."""
        weight = widen(weight)
        outputs, inputs = weight.shape[::-1] if transposed else weight.shape
        down = widen(self._adapter.take(f"{module}.{parts[0]}", (None, inputs)))
        up = widen(self._adapter.take(f"{module}.{parts[1]}", (outputs, len(down))))
        spellings = [prefix + module for prefix in _NAME_PREFIXES]
        patterns = (self._config.get("alpha_pattern") or {}).items()
        alphas = [
            alpha
            for key, alpha in patterns
            if any(re.fullmatch(rf"(.*\.)?({key})", each) for each in spellings)
        ]
        alpha = alphas[0] if alphas else self._config.get("lora_alpha", 8)
        change = up @ down * (alpha / (math.sqrt(len(down)) if self._config.get("use_rslora") else len(down)))
        return weight + (change.T if transposed else change)
