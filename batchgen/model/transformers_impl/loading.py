"""Builds a transformers model from a checkpoint. Only classes that come with transformers are ever run."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor

from batchgen.core.errors import Refused
from batchgen.model.transformers_impl.spec import Unsupported
from batchgen.model.weights import MISMATCH

# A multimodal checkpoint's other parts. transformers may build only the text model.
OTHER_MODALITIES = re.compile("vis(ion|ual)|audio|image|vqmodel|multi_modal")


def causal_model(config: Any) -> tuple[Any, Any]:
    """Return transformers' class of causal language model for a config, and the config that it takes."""
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise Unsupported(f"transformers has no causal language model for {config.model_type!r}")
    with refusing_errors("transformers cannot import it"):
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        takes_text = model_class.config_class is type(config.get_text_config())
    return model_class, config.get_text_config() if takes_text else config


def load_model(config: Any, tensors: dict[str, Tensor], dtype: torch.dtype) -> Any:
    """Return the model on the CPU, with eager attention. Each tensor must have its place, and the reverse.

    transformers is given no folder or name, so it cannot find code to run. Nor may it fetch any kernels.
    """
    model_class, own_config = causal_model(config)
    with refusing_errors("transformers cannot load it"):
        model, report = model_class.from_pretrained(
            None,
            config=own_config,
            state_dict=tensors,
            dtype=dtype,
            attn_implementation="eager",
            experts_implementation="eager",
            trust_remote_code=False,
            generation_config=transformers.GenerationConfig(),
            ignore_mismatched_sizes=True,  # They are refused below, by name.
            output_loading_info=True,
            use_kernels=False,
        )
    if missing := sorted(report["missing_keys"]):
        raise Refused(f"the checkpoint has no tensor {missing[0]}, which its config calls for; {MISMATCH}")
    for name, stored, wanted in sorted(report["mismatched_keys"]):
        raise Refused(
            f"the tensor {name} has the shape {tuple(stored)}, but the config implies {tuple(wanted)}"
        )
    unused = sorted(name for name in report["unexpected_keys"] if not OTHER_MODALITIES.search(name))
    if unused:
        raise Refused(
            f"the config does not explain {len(unused)} of the tensors, such as {unused[0]}; {MISMATCH}"
        )
    return model.requires_grad_(False)


@contextmanager
def refusing_errors(what: str) -> Iterator[None]:
    """Turn whatever a model's code raises into a refusal, and keep transformers' messages from the user."""
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (Refused, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Unsupported(f"{what} ({type(error).__name__}: {' '.join(str(error).split()):.200})") from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
