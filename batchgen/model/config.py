"""A checkpoint's config, read so that a setting which the decoder would ignore is noticed."""

import re
from typing import Any

from batchgen.core.errors import Refused
from batchgen_kernels.interface import Activation

# Settings for training, for other heads, or for bookkeeping.
IRRELEVANT_SETTINGS = re.compile(
    r"_.*|.*(dropout|pdrop|layerdrop)|.*_token_id|summary_.*|output_.*|init(ializer_range|_std)|architectures"
    r"|model_type|dtype|transformers_version|use_cache|return_dict|id2label|label2id|problem_type"
    r"|pretraining_tp|chunk_size_feed_forward|reorder_and_upcast_attn|router_(aux_loss_coef|jitter_noise)"
)
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class ConfigReader:
    """Wraps a transformers config, which has already folded in old spellings and the family's defaults."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._read: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        """A setting's value, or None if the family has no such setting."""
        self._read.add(self._config.attribute_map.get(name, name))
        return getattr(self._config, name, None)

    def activation(self, name: str) -> Activation:
        value = getattr(self, name)
        if value not in ACTIVATIONS:
            raise Refused(f"the activation {value!r} is not supported; these are: {', '.join(ACTIVATIONS)}")
        return ACTIVATIONS[value]

    def mark_read(self, *names: str) -> None:
        """These are accounted for by others that were derived from them."""
        self._read.update(names)

    def refuse_unread(self) -> None:
        """Keys that the family does not define are ignored by transformers too, so they cannot matter."""
        values = self._config.to_dict()
        for name, default in type(self._config)().to_dict().items():
            changed = (values.get(name, default) or None) != (default or None)  # False is as good as null
            if changed and name not in self._read and not IRRELEVANT_SETTINGS.fullmatch(name):
                raise Refused(f"its config sets {name} to {values[name]!r:.60}, which is not supported")
