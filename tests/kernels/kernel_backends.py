"""A set of kernels under test. Inputs are made on the CPU, where the reference runs, and copied to it."""

import dataclasses
from dataclasses import dataclass

import torch

from batchgen_kernels import reference
from batchgen_kernels.interface import ActivationSpec, AttentionMetadata, HeadNorms, Kernels, Norm, PagedKV

# A few roundings of a result of size 1.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@dataclass(frozen=True)
class Backend:
    kernels: Kernels
    device: str
    dtype: torch.dtype

    def randn(self, *shape, scale=1.0):
        return (torch.randn(shape) * scale).to(self.dtype)

    def copy(self, value):
        """Of a tensor with its strides, or of a record of tensors."""
        if isinstance(value, torch.Tensor):
            twin = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=self.device)
            return twin.copy_(value)
        if isinstance(value, PagedKV) and value.values.shape != value.keys.shape:
            return latent_cache(self.copy(value.keys), value.values.shape[3])
        if isinstance(value, PagedKV | ActivationSpec | HeadNorms):
            return type(value)(*map(self.copy, value))
        if isinstance(value, tuple):
            return tuple(map(self.copy, value))
        if dataclasses.is_dataclass(value):
            return type(value)(**{name: self.copy(field) for name, field in vars(value).items()})
        return value

    def run(self, operation, *arguments):
        result = getattr(self.kernels, operation)(*self.copy(arguments))
        return tuple(each.cpu() for each in result) if isinstance(result, tuple) else result.cpu()

    def assert_close(self, actual, expected):
        assert actual.dtype == self.dtype
        within = TOLERANCE[self.dtype]
        torch.testing.assert_close(
            actual.cpu().float(), expected.float(), rtol=within, atol=within, equal_nan=True
        )


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def unwritten_cache(blocks, kv_heads, block_size, dim, dtype):
    return PagedKV(*torch.full((2, blocks, kv_heads, block_size, dim), torch.nan, dtype=dtype))


def latent_cache(keys, rank):
    return PagedKV(keys, keys[..., :rank])


def batch_of(positions, slots=(), tables=((0,),), launches=(), heads=1, dim=1):
    partial = torch.full((len(positions), heads, dim), torch.nan)
    lse = torch.full((len(positions), heads), torch.nan)
    return AttentionMetadata(ints(positions), ints(slots), ints(tables), tuple(launches), partial, lse)


def step_before_product(kind, x):
    """A norm or an activation, and what the reference makes of `x` with it, in float32."""
    if kind in ("rms", "layer"):
        weight, bias = torch.randn(2, x.shape[1])
        norm = Norm(weight, 1e-5, bias, centered=True) if kind == "layer" else Norm(weight, 1e-5)
        return norm, reference.normalize(x.float(), norm)
    first = ActivationSpec("silu", True) if kind == "gate" else ActivationSpec(kind, False)
    return first, reference.activate(x.float(), *first)
