"""The types that a model runs in. Quantizing is applied from outside: the decoder does not know of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from batchgen.device.machine import Machine
from batchgen.errors import Refused
from batchgen.model.spec import Spec
from batchgen.options import EngineOptions
from batchgen_kernels.interface import Batch, Kernels, Linear, PagedKV
from batchgen_kernels.reference import fp8, int8
from batchgen_kernels.reference.fp8 import FP8, round_slots
from batchgen_kernels.reference.rounding import rounding

# Of a product's weights, and of its inputs.
ROUNDINGS = {FP8: (fp8.rounded_rows, fp8.rounded_rows), torch.int8: (int8.rounded_rows, int8.rounded_groups)}


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype  # of activations, and of whatever is not quantized
    products: torch.dtype | None = None  # in the layers; never the head's
    fp8_cache: bool = False
    imitated: bool = False  # the hardware lacks the products' type, and only rounds as that would
    has_fp8: bool = False

    @classmethod
    def choose(cls, spec: Spec, stored: torch.dtype, machine: Machine, options: EngineOptions) -> "Precision":
        """`auto` is never float16 for a bfloat16 checkpoint, whose activations may not fit in it."""
        dtype, computes = options.dtype, machine.computes
        native = stored if stored in (torch.bfloat16, torch.float16) and computes(stored) else torch.float32
        products = {"fp8": FP8, "int8": torch.int8, None: None}[options.quantize]
        if products and any(layer.mixture for layer in spec.layers):
            raise Refused(f"--quantize {options.quantize} does not support a mixture of experts")
        if products == torch.int8:
            if machine.device.type != "cpu":
                raise Refused("--quantize int8 is for CPUs; on a GPU, use --quantize fp8")
            native = torch.float32
        if products == FP8 and computes(FP8):
            if dtype not in ("auto", "bfloat16"):
                raise Refused(f"on a GPU, --quantize fp8 needs bfloat16 around it, not --dtype {dtype}")
            native = torch.bfloat16
        return cls(
            native if dtype == "auto" else getattr(torch, dtype),
            products,
            fp8_cache=options.kv_dtype == "fp8",
            imitated=products is not None and not computes(products),
            has_fp8=computes(FP8),
        )

    @property
    def cache_dtype(self) -> torch.dtype:
        return FP8 if self.fp8_cache and self.has_fp8 else self.dtype

    def weight_bytes(self, spec: Spec) -> int:
        in_layers = 1 if self.products and not self.imitated else self.dtype.itemsize
        return (
            spec.parameters - spec.embedding_parameters
        ) * in_layers + spec.embedding_parameters * self.dtype.itemsize

    def token_bytes(self, spec: Spec) -> int:
        return spec.kv_elements * self.cache_dtype.itemsize

    def layer_linear(self, kernels: Kernels) -> Callable[[Tensor, Tensor | None], Linear]:
        if self.products is None:
            return kernels.linear
        if self.imitated:
            return rounding(kernels.linear, *ROUNDINGS[self.products])
        if self.products == FP8:
            from batchgen_kernels.gpu.fp8 import fp8_linear

            return fp8_linear
        from batchgen_kernels.cpu.int8 import Int8Linear

        return Int8Linear.pack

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
