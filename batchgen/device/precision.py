"""The types that a model runs in. FP8 is applied from outside: the decoder does not know of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from batchgen.device.machine import Machine
from batchgen.errors import Refused
from batchgen.model.spec import Spec
from batchgen.options import EngineOptions
from batchgen_kernels.interface import Batch, Kernels, Linear, PagedKV
from batchgen_kernels.reference.fp8 import FP8, round_slots, rounding_linear


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype  # of activations, and of whatever is not in FP8
    fp8_products: bool = False  # in the layers; never the head's
    fp8_cache: bool = False
    has_fp8: bool = False  # the hardware; without, only the rounding is imitated

    @classmethod
    def choose(cls, spec: Spec, stored: torch.dtype, machine: Machine, options: EngineOptions) -> "Precision":
        """`auto` is never float16 for a bfloat16 checkpoint, whose activations may not fit in it."""
        dtype, computes = options.dtype, machine.computes
        native = stored if stored in (torch.bfloat16, torch.float16) and computes(stored) else torch.float32
        fp8_products, has_fp8 = options.quantize == "fp8", computes(FP8)
        if fp8_products and any(layer.mixture for layer in spec.layers):
            raise Refused("--quantize fp8 does not support a mixture of experts")
        if fp8_products and has_fp8:
            if dtype not in ("auto", "bfloat16"):
                raise Refused(f"on a GPU, --quantize fp8 needs bfloat16 around it, not --dtype {dtype}")
            native = torch.bfloat16
        return cls(
            native if dtype == "auto" else getattr(torch, dtype),
            fp8_products,
            options.kv_dtype == "fp8",
            has_fp8,
        )

    @property
    def cache_dtype(self) -> torch.dtype:
        return FP8 if self.fp8_cache and self.has_fp8 else self.dtype

    def weight_bytes(self, spec: Spec) -> int:
        in_layers = 1 if self.fp8_products and self.has_fp8 else self.dtype.itemsize
        return (
            spec.parameters - spec.embedding_parameters
        ) * in_layers + spec.embedding_parameters * self.dtype.itemsize

    def token_bytes(self, spec: Spec) -> int:
        return spec.kv_elements * self.cache_dtype.itemsize

    def layer_linear(self, kernels: Kernels) -> Callable[[Tensor, Tensor | None], Linear]:
        if not self.fp8_products:
            return kernels.linear
        if not self.has_fp8:
            return partial(rounding_linear, kernels.linear)
        from batchgen_kernels.gpu.fp8 import fp8_linear

        return fp8_linear

    def adapt(self, kernels: Kernels) -> Kernels:
        return cast(Kernels, _RoundingCache(kernels)) if self.fp8_cache and not self.has_fp8 else kernels


class _RoundingCache:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def rope_store(self, qkv: Tensor, cache: PagedKV, batch: Batch, *others: Any) -> None:
        self._kernels.rope_store(qkv, cache, batch, *others)
        round_slots(cache, batch.slots)
