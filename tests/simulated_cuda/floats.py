"""bfloat16 and FP8 for Triton's interpreter, which keeps them as integers and would compute on those."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}


def is_narrow(handle):
    # The interpreter labels the result of a comparison with the type of its operands.
    return handle.dtype.name in NARROW and handle.data.dtype != bool


def values(handle):
    if not is_narrow(handle):
        return handle.data
    if handle.dtype == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return torch.from_numpy(handle.data.copy()).view(NARROW[handle.dtype.name]).float().numpy()


def rounded(data, dtype):
    """A handle of this type. It rounds to the nearest even, and FP8 saturates, as on a card."""
    if dtype.name not in NARROW:
        return TensorHandle(data.astype(interpreter._get_np_dtype(dtype), copy=False), dtype)
    narrow, wide = NARROW[dtype.name], torch.from_numpy(data.astype(np.float32))
    if narrow.itemsize == 1:
        wide = wide.clamp(torch.finfo(narrow).min, torch.finfo(narrow).max)
    return TensorHandle(
        wide.to(narrow).view(torch.uint8 if narrow.itemsize == 1 else torch.uint16).numpy(), dtype
    )


class NarrowFloats:
    """The methods of the interpreter's builder that compute. They widen, compute and round."""

    def get_bf16(self, value):
        return rounded(np.array([value]), tl.bfloat16)

    def cast_impl(self, source, kind, *_, **__):
        return rounded(values(source), kind.scalar)

    create_fp_to_fp = cast_impl

    def binary_op(self, left, right, operation):
        if not is_narrow(left):
            return super().binary_op(left, right, operation)
        result = operation(values(left), values(right))
        return TensorHandle(result, tl.int1) if result.dtype == bool else rounded(result, left.dtype)

    def unary_op(self, handle, operation):
        if not is_narrow(handle):
            return super().unary_op(handle, operation)
        return rounded(operation(values(handle)), handle.dtype)

    def create_fma(self, x, y, z):
        return rounded(values(x).astype(np.float64) * values(y) + values(z), z.dtype.scalar)

    def create_clampf(self, x, low, high, propagate_nans):
        return rounded(np.clip(values(x), values(low), values(high)), x.dtype.scalar)

    # A card's minimum and maximum pass over NaN unless they are told otherwise.
    def create_minnumf(self, left, right):
        return self.binary_op(left, right, np.fmin)

    def create_maxnumf(self, left, right):
        return self.binary_op(left, right, np.fmax)

    def create_dot(self, a, b, sums, *_):
        kind = sums.data.dtype
        return TensorHandle(values(a).astype(kind) @ values(b).astype(kind) + sums.data, sums.dtype.scalar)
