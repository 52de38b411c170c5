"""Describes a transformers model. Unlike its neighbours, this file is quick to import."""

from dataclasses import dataclass

from batchgen.core.errors import Refused
from batchgen.model.spec import Spec


class Unsupported(Refused):
    """The model's layers cannot run over the paged KV cache. Whoever catches this adds what to try."""


@dataclass(frozen=True, kw_only=True)
class TransformersSpec(Spec):
    """Has a layer for each call of attention. Of the rest of the model, it knows only the sizes."""

    body: str  # the name of the submodule that holds the layers
    body_output: type  # the class of what that returns
    linears: tuple[str, ...]  # the linear layers that may be replaced, as nothing else reads their weights
    capturable: bool  # whether a CUDA graph can hold a step
    notice: str | None  # says why `max_length` is less than the config's
    all_parameters: int
    unquantized_parameters: int

    @property
    def parameters(self) -> int:
        return self.all_parameters

    @property
    def embedding_parameters(self) -> int:
        return self.unquantized_parameters

    @property
    def activation_elements(self) -> int:
        """Nothing is fused or done in place, and norms work on float32 copies."""
        return 2 * super().activation_elements
