"""Reads a checkpoint's config and tracks which settings were read, so that none is ignored in silence."""

import re
from typing import Any

from batchgen.core.errors import Refused
from batchgen_kernels.interface import Activation

DAMAGED = "compare its config.json with that of the model it was made from"
IF_HARMLESS = "if you know that it makes no difference, remove it from config.json in a copy of the model"
TRY_TRANSFORMERS = "try --model-impl transformers"  # This is no advice for what transformers would ignore.

# These settings are for training, for other kinds of head, or for bookkeeping.
IRRELEVANT_SETTINGS = re.compile(
    r"_.*|.*(dropout|pdrop|layerdrop)|.*_token_id|summary_.*|output_.*|init(ializer_range|_std)|architectures"
    r"|model_type|dtype|transformers_version|use_cache|return_dict|id2label|label2id|problem_type"
    r"|pretraining_tp|chunk_size_feed_forward|reorder_and_upcast_attn|router_(aux_loss_coef|jitter_noise)"
)
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def refuse_bidirectional(config: Any) -> None:
    """transformers honours `is_causal` in any family's config, and in a multimodal one at either level."""
    if getattr(config, "is_causal", None) is False:
        raise Refused(
            "its attention is bidirectional (is_causal is false), as in an embedding or diffusion model, "
            "so it cannot generate a token at a time; use the causal model that it was made from"
        )


class ConfigReader:
    """Wraps a transformers config, which has already applied the family's defaults and old spellings."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._read: set[str] = set()
        self._varying: set[str] = getattr(config, "per_layer_attributes", None) or set()

    def __getattr__(self, name: str) -> Any:
        """Return a setting's value, or None if the family has no such setting."""
        self._read.add(self._config.attribute_map.get(name, name))
        if name in self._varying:
            raise self._varies(name)
        return getattr(self._config, name, None)

    def of_layer(self, depth: int, name: str) -> Any:
        """Return one layer's value of a setting that the config's `per_layer_config` may change."""
        self._read.add(name)
        return getattr(self._config.per_layer_config[depth] if self._varying else self._config, name)

    def activation(self, name: str) -> Activation:
        value = getattr(self, name)
        if value not in ACTIVATIONS:
            raise Refused(
                f"the activation {value!r} is not supported; these are: {', '.join(ACTIVATIONS)}; "
                f"{TRY_TRANSFORMERS}"
            )
        return ACTIVATIONS[value]

    def require_if_stated(self, **implemented: list[object]) -> None:
        """Check settings that published configs have and transformers ignores, though they change a model."""
        for name, values in implemented.items():
            if (value := getattr(self, name)) not in (None, *values):
                raise Refused(
                    f"its config sets {name} to {value!r}, and the decoder implements only {values[0]!r}, "
                    "as does transformers; run it with its authors' own code"
                )

    def mark_read(self, *names: str) -> None:
        """Count these settings as read, since transformers has derived others from them."""
        self._read.update(names)

    def refuse_unread(self) -> None:
        """Refuse a setting that differs from its default and was never read.

        transformers ignores the keys that a family does not define, with the one exception of `is_causal`.
        """
        values = self._config.to_dict()
        refuse_bidirectional(self._config)
        if unread := self._varying - self._read:
            raise self._varies(min(unread))
        self.mark_read("per_layer_config")
        for name, default in type(self._config)().to_dict().items():
            changed = (values.get(name, default) or None) != (default or None)  # False is as good as null
            if changed and name not in self._read and not IRRELEVANT_SETTINGS.fullmatch(name):
                raise Refused(
                    f"its config sets {name} to {values[name]!r:.60}, and the decoder implements only "
                    f"{default!r:.60}; {TRY_TRANSFORMERS}, or {IF_HARMLESS}"
                )

    @staticmethod
    def _varies(name: str) -> Refused:
        return Refused(f"its {name} differs from layer to layer, which the decoder lacks; {TRY_TRANSFORMERS}")
