"""The SIMD instructions that turn the codes and scales of a packed weight into floats.

They use only integer and float32 arithmetic, so they work on any processor and never make a subnormal number.
"""

from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder as Builder
from llvmlite.ir import Value
from numba import types

from batchgen_kernels.cpu.numba_types import FLOATS, I32, VECTOR, PointerType, broadcast, constant, widen
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import WORDS, Address, call, instruction, multiply_add
from batchgen_kernels.packed import BITS, Numbers

MINIFLOATS = {"e2m1": (2, 1), "e4m3": (4, 3), "e5m2": (5, 2)}  # the bits of the exponent and of the mantissa
E2M1 = [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]


def decoder(numbers: Numbers) -> Any:
    """Return an instruction `decode(words, place)`, which gives the code at that place in each 32-bit lane.

    An integer comes out 2 ** bits too high. It is moved to the top of that number's mantissa, which is
    quicker than a conversion.
    """
    bits = BITS[numbers]

    @instruction(VECTOR, VECTOR, types.int64)
    def decode(builder: Builder, words: Value, place: Value) -> Value:
        shift = builder.mul(builder.trunc(place, I32), I32(bits))
        codes = builder.lshr(builder.bitcast(words, WORDS), broadcast(builder, shift))
        if numbers == "e2m1" and LANES == 16:  # The instruction looks only at the lowest four bits.
            return call(builder, "llvm.x86.avx512.permvar.sf.512", FLOATS, ir.Constant(FLOATS, E2M1), codes)
        if numbers in MINIFLOATS:
            return _minifloat(builder, codes, *MINIFLOATS[numbers])
        mantissa = _moved(builder, codes, 2**bits - 1, 23 - bits)
        return builder.bitcast(builder.or_(mantissa, constant(WORDS, 127 + bits << 23)), FLOATS)

    return decode


@instruction(VECTOR, PointerType)
def load_numbers(builder: Builder, source: Address) -> Value:
    """Read scales or zero points of any type."""
    pointer, element = source
    kind = ir.VectorType(pointer.type.pointee, LANES)
    stored = builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)
    if element == "uint8":
        return builder.sitofp(builder.zext(stored, WORDS), FLOATS)
    if element == "float8_e8m0fnu":  # an exponent alone
        return builder.bitcast(_moved(builder, builder.zext(stored, WORDS), 255, 23), FLOATS)
    if element == "float8_e4m3fn":
        return _minifloat(builder, builder.zext(stored, WORDS), *MINIFLOATS["e4m3"])
    return widen(builder, stored, element)


def _minifloat(builder: Builder, codes: Value, exponent_bits: int, mantissa_bits: int) -> Value:
    """Return the finite floats in the lowest bits of `codes`."""
    bits, bias = exponent_bits + mantissa_bits, 2 ** (exponent_bits - 1) - 1
    fields = _moved(builder, codes, 2**bits - 1, 23 - mantissa_bits)
    normal = builder.bitcast(builder.add(fields, constant(WORDS, 127 - bias << 23)), FLOATS)
    # A code with an exponent of 0 has no leading 1. Its value is this one, which is the smaller only there.
    subnormal = multiply_add(builder, normal, constant(FLOATS, 2.0), constant(FLOATS, -(2.0 ** (1 - bias))))
    size = builder.select(builder.fcmp_ordered("<", subnormal, normal), subnormal, normal)
    sign = _moved(builder, codes, 2**bits, 31 - bits)
    return builder.bitcast(builder.or_(builder.bitcast(size, WORDS), sign), FLOATS)


def _moved(builder: Builder, words: Value, mask: int, shift: int) -> Value:
    return builder.shl(builder.and_(words, constant(WORDS, mask)), constant(WORDS, shift))
