"""Chooses a model's dtypes. Quantization swaps the kernels, and leaves the decoder as it is."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from batchgen.core.errors import Refused
from batchgen.core.options import EngineOptions
from batchgen.device.platform import Platform
from batchgen.model.overrides import override
from batchgen.model.quantized.rounding import INT4, round_to_int4
from batchgen.model.spec import Packing, Spec
from batchgen.model.transformers_impl.spec import TransformersSpec
from batchgen_kernels.interface import AttentionMetadata, Kernels, Linear, PagedKV
from batchgen_kernels.packed import BITS, Matrix
from batchgen_kernels.reference import fp8, int8
from batchgen_kernels.reference.fake_quant import fake_quantized
from batchgen_kernels.reference.fp8 import FP8, round_slots
from batchgen_kernels.reference.packed import widen

# How each quantized dtype rounds a linear layer's weights, and how it rounds its inputs.
ROUNDINGS = {FP8: (fp8.rounded_rows, fp8.rounded_rows), torch.int8: (int8.rounded_rows, int8.rounded_groups)}


@dataclass(frozen=True)
class Precision:
    """The dtypes of a model's activations, weights and KV cache on one device."""

    dtype: torch.dtype  # of activations, and of whatever is not quantized
    quant_dtype: torch.dtype | None = None  # of the layers' products; see `int8_head` for the head
    fp8_cache: bool = False
    imitated: bool = False  # The hardware lacks `quant_dtype`, so only its rounding is imitated.
    has_fp8: bool = False  # The hardware has FP8.
    notice: str | None = None  # what the user should know of `dtype` before the job begins
    int4: bool = False  # The layers' weights are rounded to 4 bits, and kept packed.
    wide_itemsize: int | None = None  # of the weights beside packed ones, if they are not kept in `dtype`
    deterministic: bool = False  # Every sum has a fixed order; see determinism.py.
    # `--dtype int16` is float32 with products in 16-bit integers and a float16 KV cache. Hardware that lacks
    # those products runs such a job in plain float32, so that it can be resumed anywhere.
    int16: bool = False
    has_int16: bool = False
    amx: bool = False  # With AMX, `--dtype bfloat16` is float32 with products and a KV cache in bfloat16.

    @classmethod
    def choose(
        cls, spec: Spec, stored: torch.dtype, platform: Platform, options: EngineOptions
    ) -> "Precision":
        """Return the dtypes for these options. A named dtype is never changed, as a resumed job needs."""
        dtype, computes = options.dtype, platform.computes
        native = stored if stored in (torch.bfloat16, torch.float16) and computes(stored) else torch.float32
        on_card, own_layers = platform.device.type == "cuda", not isinstance(spec, TransformersSpec)
        # Before sm_80, only float16 gets tensor cores, and float32 would double the weights. The risk is an
        # overflow, which fails its row with an error that says what to do. A CPU would gain too little.
        if on_card and stored == torch.bfloat16 and not computes(stored) and not spec.overflows_float16:
            native = torch.float16
        quant_dtype = {"fp8": FP8, "int8": torch.int8}.get(options.quantize or "")
        if quant_dtype == FP8 and any(layer.mixture for layer in spec.layers):
            raise Refused(
                "--quantize fp8 does not support a mixture of experts; int4 does, and so does int8 on a CPU"
            )
        if quant_dtype == torch.int8:
            if platform.device.type != "cpu":
                raise Refused("--quantize int8 is for CPUs; on a GPU, use --quantize fp8")
            native = native if own_layers else torch.float32
        if quant_dtype == FP8 and computes(FP8):
            if dtype not in ("auto", "bfloat16"):
                raise Refused(f"on a GPU, --quantize fp8 needs bfloat16 around it, not --dtype {dtype}")
            native = torch.bfloat16
        chosen = native if dtype == "auto" else torch.float32 if dtype == "int16" else getattr(torch, dtype)
        # transformers' layers stay in bfloat16, since loading them in float32 would take twice the memory.
        amx = chosen == torch.bfloat16 and not on_card and computes(chosen) and own_layers
        # A float32 checkpoint would lose bits in int16, which matters only if nothing else rounds it.
        suits_int16 = chosen == torch.float32 and (stored.itemsize == 2 or quant_dtype == torch.int8)
        has_int16 = not on_card and computes(torch.int16)
        notice = _notice(spec, stored, chosen, dtype == "auto", platform) if on_card else None
        if dtype == "int16" and not has_int16:
            notice = f"{platform.device} has no int16 products, so the model runs in float32, which is slower"
        if (int4 := options.quantize == "int4") and not own_layers:
            raise Refused(
                "--quantize int4 needs batchgen's own decoder; with transformers' layers, try fp8 or int8"
            )
        return cls(
            torch.float32 if amx else chosen,
            quant_dtype,
            fp8_cache=options.kv_dtype == "fp8",
            imitated=quant_dtype is not None and not computes(quant_dtype),
            has_fp8=computes(FP8),
            notice=notice,
            int4=int4,
            int16=dtype == "int16" or (dtype == "auto" and suits_int16 and has_int16),
            has_int16=has_int16,
            amx=amx,
            deterministic=options.deterministic,
            wide_itemsize=min(stored.itemsize, chosen.itemsize)
            if (int4 or spec.packing) and not on_card
            else None,
        )

    @property
    def name(self) -> str:
        """The value of `--dtype` that gives this precision again."""
        return "int16" if self.int16 else str(self.torch_dtype).removeprefix("torch.")

    @property
    def torch_dtype(self) -> torch.dtype:
        """The dtype that `name` stands for in torch. A vision tower runs in it, and tolerances follow it."""
        return torch.bfloat16 if self.amx else self.dtype

    @property
    def product_dtype(self) -> torch.dtype:
        """The dtype of the matrix products that are not quantized, and of their weights."""
        return torch.int16 if self.int16 and self.has_int16 else self.torch_dtype

    @property
    def cache_dtype(self) -> torch.dtype:
        if self.fp8_cache and self.has_fp8:
            return FP8
        return torch.float16 if self.product_dtype == torch.int16 else self.product_dtype

    def packing(self, spec: Spec) -> Packing | None:
        """Return what is packed once the model is loaded, which `--quantize` may change."""
        if self.quant_dtype:
            return None
        if not self.int4:
            return spec.packing
        stored = spec.packing.formats if spec.packing else ()
        return Packing(tuple(dict.fromkeys([*(each for each in stored if BITS[each.numbers] == 4), INT4])))

    def weight_bytes(self, spec: Spec) -> int:
        """Return the size of the weights. Of several packed formats, the smallest is counted."""
        packed, size, wide_size = 0.0, 1.0, self.product_dtype.itemsize
        if packing := self.packing(spec):
            packed = (
                packing.dense_share * spec.dense_parameters + packing.expert_share * spec.expert_parameters
            )
            size, wide_size = (
                min(each.bytes_per_weight for each in packing.formats),
                self.wide_itemsize or wide_size,
            )
        elif self.quant_dtype and not self.imitated:
            packed = spec.parameters - spec.embedding_parameters
        return round(packed * size + (spec.parameters - packed) * wide_size)

    def requantize(self, weight: Matrix, device: torch.device) -> Matrix:
        """Return a layer's matrix as `--quantize` needs it: in 4 bits, or wide for `layer_linear`."""
        if self.int4:
            return round_to_int4(weight, device)
        return (
            widen(weight.to(device), self.dtype)
            if self.quant_dtype and not isinstance(weight, Tensor)
            else weight
        )

    def token_bytes(self, spec: Spec) -> int:
        return spec.kv_elements * self.cache_dtype.itemsize

    def state_bytes(self, spec: Spec) -> int:
        """Return the size of one sequence's state in all recurrent layers, which is 0 if there are none."""
        return sum(layer.state_bytes(self.dtype.itemsize) for layer in spec.recurrent_layers)

    def layer_linear(self, kernels: Kernels) -> Callable[[Tensor, Tensor | None], Linear]:
        """Return the function that makes a linear layer, quantized if that was asked for."""
        if self.quant_dtype is None:
            return kernels.linear
        if self.imitated:
            return fake_quantized(kernels.linear, *ROUNDINGS[self.quant_dtype])
        if self.quant_dtype == FP8:
            from batchgen_kernels.gpu.fp8 import fp8_linear

            return fp8_linear
        from batchgen_kernels.cpu.matmul import int8_linear

        return int8_linear

    def int8_head(self) -> Callable[[Tensor, Tensor], Linear] | None:
        """Return the function that makes the head, if that is quantized too, as it is beside int16 or AMX."""
        if self.quant_dtype != torch.int8 or self.product_dtype == self.dtype or self.imitated:
            return None
        from batchgen_kernels.cpu.int8_head import Int8Head

        return Int8Head.pack

    def adapt(self, kernels: Kernels) -> Kernels:
        """Return kernels whose experts are in int8, or that imitate an FP8 cache, if either is needed."""
        if self.quant_dtype == torch.int8:
            kernels = with_experts_of(self.layer_linear(kernels), kernels)
        if not self.fp8_cache or self.has_fp8:
            return kernels

        def rounding(store: Callable[..., None]) -> Callable[..., None]:
            def store_and_round(
                x: Tensor, cache: PagedKV | None, batch: AttentionMetadata, *rest: Any
            ) -> None:
                store(x, cache, batch, *rest)
                if cache:
                    round_slots(cache, batch.slots)

            return store_and_round

        stores = {name: rounding(getattr(kernels, name)) for name in ("rope_store", "rope_store_latent")}
        return override(kernels, **stores)


def with_experts_of(linear: Callable[[Tensor, Tensor | None], Linear], kernels: Kernels) -> Kernels:
    """Return CPU kernels whose experts are made of the layers that `linear` makes."""
    from batchgen_kernels.cpu import moe

    parts: dict[str, Any] = {"linear": linear, "activate": kernels.activate}
    experts, packed = (partial(each, **parts) for each in (moe.experts, moe.packed_experts))
    return override(kernels, experts=experts, packed_experts=packed)


def _notice(
    spec: Spec, stored: torch.dtype, chosen: torch.dtype, auto: bool, platform: Platform
) -> str | None:
    """Return a notice if a GPU will run in a dtype that is slow, or that is not the checkpoint's."""
    has_bfloat16 = platform.computes(torch.bfloat16)
    lacks = f"{platform.device} has no bfloat16 arithmetic"
    if chosen == torch.bfloat16 and not has_bfloat16:
        faster = "float32" if spec.overflows_float16 else "float16"
        return f"{lacks}, so it is emulated, which is slow; a new job can use --dtype {faster}"
    if not auto or chosen == stored != torch.float32:
        return None
    if chosen == torch.float16:
        return f"{lacks}, so the model runs in float16; if rows fail as not_finite, use --dtype float32"
    if chosen == torch.bfloat16:  # --quantize fp8 implies it
        return None
    if stored == torch.bfloat16:
        return (
            f"{lacks} and this model overflows float16, so it runs in float32, "
            "with twice the memory and no tensor cores"
        )
    slow = "the checkpoint runs in float32, which gets no tensor cores"
    if has_bfloat16 or not spec.overflows_float16:
        return (
            f"{slow}; --dtype {'bfloat16' if has_bfloat16 else 'float16'} is faster and takes half the memory"
        )
    return slow
