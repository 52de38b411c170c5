"""The SIMD instructions that the kernels are written in.

Each function here emits a few lines of LLVM IR in place of a call. Its first parameter is the builder that
takes those lines, and a kernel calls the function without it.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from llvmlite.ir import IRBuilder as Builder
from llvmlite.ir import Value
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from batchgen_kernels.cpu.numba_types import (
    F32,
    FLOATS,
    I8,
    I32,
    I64,
    MASK,
    VECTOR,
    PointerType,
    as_vector,
    broadcast,
    constant,
    narrow,
    shuffle,
    widen,
)
from batchgen_kernels.cpu.processor import LANES

WORDS = ir.VectorType(I32, LANES)
Address = tuple[Value, str]  # a pointer, and the name of its element type


def instruction(result: Any, *parameters: Any) -> Callable[[Callable], Any]:
    """Make an emitter callable from kernels.

    `result` is a Numba type, or a function of the arguments' types. Each parameter is the Numba type
    to convert that argument to, or PointerType for an Address, or tuple for a list of vectors, or int for a
    constant.
    """

    def decorate(emit: Callable) -> Any:
        def lower(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
            given = zip(values, signature.args, parameters, strict=True)
            value = emit(builder, *(_convert(context, builder, *each) for each in given))
            if isinstance(value, list):
                return context.make_tuple(builder, signature.return_type, value)
            return context.get_dummy_value() if value is None else value

        @functools.wraps(emit)
        def define(context: Any, *kinds: types.Type) -> tuple[Any, Callable]:
            return (result if isinstance(result, types.Type) else result(*kinds))(*kinds), lower

        define.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        return intrinsic(prefer_literal=int in parameters)(define)

    return decorate


def _convert(context: Any, builder: Builder, value: Value, kind: Any, wanted: Any) -> Any:
    if wanted is PointerType:
        return value, kind.element
    if wanted is int:
        return kind.literal_value
    if wanted is tuple:
        return cgutils.unpack_tuple(builder, value)
    if wanted is VECTOR:
        return as_vector(context, builder, value, kind)
    return context.cast(builder, value, kind, wanted)


def call(builder: Builder, name: str, result: ir.Type, *values: Value) -> Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def multiply_add(builder: Builder, left: Value, right: Value, added: Value) -> Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, left, right, added)


def vector_at(builder: Builder, pointer: Value) -> Value:
    return builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, LANES).as_pointer())


# Memory


@instruction(PointerType("float32"), types.int64)
def scratch(builder: Builder, count: Value) -> Value:
    """Allocate uninitialized floats on the thread's stack. They last until the task ends."""
    floats = builder.alloca(F32, count)
    floats.align = 64
    return floats


@instruction(PointerType("int64"), types.int64)
def integer_scratch(builder: Builder, count: Value) -> Value:
    return builder.alloca(I64, count)


@instruction(VECTOR, PointerType)
def load(builder: Builder, source: Address) -> Value:
    return emit_load(builder, source)


def emit_load(builder: Builder, source: Address) -> Value:
    pointer, element = source
    return widen(builder, builder.load(vector_at(builder, pointer), align=1), element)


@instruction(types.none, PointerType, VECTOR)
def store(builder: Builder, target: Address, vector: Value) -> None:
    pointer, element = target
    builder.store(narrow(builder, vector, element), vector_at(builder, pointer), align=1)


@instruction(VECTOR, PointerType, types.int64, VECTOR)
def load_up_to(builder: Builder, source: Address, count: Value, fill: Value) -> Value:
    """Read no more than `count` elements. The other lanes get `fill`."""
    return _load_up_to(builder, [source], count, fill)[0]


def _load_up_to(builder: Builder, sources: list[Address], count: Value, fill: Value) -> list[Value]:
    # Whole vectors take a branch of their own, since some processors have to read a part lane by lane.
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            full, after_whole = [emit_load(builder, source) for source in sources], builder.block
        with part:
            mask, partial, after_part = _first_lanes(builder, count), [], builder.block
            for pointer, element in sources:
                kind = ir.VectorType(pointer.type.pointee, LANES)
                name, address = _masked("load", kind), vector_at(builder, pointer)
                stored = call(builder, name, kind, address, I32(1), mask, kind(None))
                partial.append(builder.select(mask, widen(builder, stored, element), fill))
    vectors = [builder.phi(FLOATS) for _ in sources]
    for vector, if_whole, if_part in zip(vectors, full, partial, strict=True):
        vector.add_incoming(if_whole, after_whole)
        vector.add_incoming(if_part, after_part)
    return vectors


@instruction(types.none, PointerType, types.int64, VECTOR)
def store_up_to(builder: Builder, target: Address, count: Value, vector: Value) -> None:
    """Write no more than `count` elements."""
    address, stored = vector_at(builder, target[0]), narrow(builder, vector, target[1])
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            builder.store(stored, address, align=1)
        with part:
            mask = _first_lanes(builder, count)
            call(builder, _masked("store", stored.type), ir.VoidType(), stored, address, I32(1), mask)


def _first_lanes(builder: Builder, count: Value) -> Value:
    return builder.icmp_signed("<", WORDS(list(range(LANES))), broadcast(builder, builder.trunc(count, I32)))


def _masked(access: str, kind: ir.VectorType) -> str:
    return f"llvm.masked.{access}.v{LANES}{kind.element.intrinsic_name}.p0"


@instruction(types.UniTuple(VECTOR, 2), PointerType)
def load_pair(builder: Builder, source: Address) -> list[Value]:
    """Read what `store_pair` wrote."""
    pointer, element = source
    if element != "bfloat16":
        return [emit_load(builder, (builder.gep(pointer, [I64(at)]), element)) for at in (0, LANES)]
    words = builder.load(builder.bitcast(pointer, WORDS.as_pointer()), align=1)
    halves = builder.shl(words, constant(WORDS, 16)), builder.and_(words, constant(WORDS, -(2**16)))
    return [builder.bitcast(half, FLOATS) for half in halves]


@instruction(types.none, PointerType, VECTOR, VECTOR)
def store_pair(builder: Builder, target: Address, left: Value, right: Value) -> None:
    """Write 2 * LANES elements. In bfloat16 the two vectors are interleaved, which makes widening cheap."""
    pointer, element = target
    alternating = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]
    both = shuffle(builder, left, right, alternating if element == "bfloat16" else list(range(2 * LANES)))
    stored = narrow(builder, both, element)
    builder.store(stored, builder.bitcast(pointer, stored.type.as_pointer()), align=1)


@instruction(types.none, PointerType, PointerType, types.int64)
def copy_bytes(builder: Builder, target: Address, source: Address, count: Value) -> None:
    cgutils.raw_memcpy(builder, target[0], source[0], count, 1)


@instruction(types.none, PointerType)
def prefetch(builder: Builder, source: Address) -> None:
    """Start loading a cache line into the second-level cache. An invalid address does no harm."""
    _prefetch(builder, source[0])


@instruction(types.none, PointerType)
def prefetch_near(builder: Builder, source: Address) -> None:
    """Start loading a cache line into the first-level cache."""
    _prefetch(builder, source[0], locality=3)


@instruction(types.none, PointerType, types.int64)
def prefetch_all(builder: Builder, source: Address, count: Value) -> None:
    """Prefetch `count` elements."""
    with cgutils.for_range_slice(builder, I64(0), count, _line_length(source)) as (at, _):
        _prefetch(builder, builder.gep(source[0], [at]))


def _prefetch(builder: Builder, pointer: Value, locality: int = 2) -> None:
    address = builder.bitcast(pointer, I8.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(locality), I32(1))


@instruction(types.int64, PointerType)
def claim(builder: Builder, cursor: Address) -> Value:
    """Atomically increment the 32-bit counter at `cursor`, and return its old value."""
    count = builder.atomic_rmw("add", builder.bitcast(cursor[0], I32.as_pointer()), I32(1), "monotonic")
    return builder.zext(count, I64)


@instruction(types.int64, PointerType)
def line_length(builder: Builder, source: Address) -> Value:
    """Return the number of elements in a cache line, which is what one prefetch loads."""
    return _line_length(source)


def _line_length(source: Address) -> Value:
    return I64(64 // getattr(torch, source[1]).itemsize)


@instruction(types.none, types.int64, types.int64, PointerType, types.int64, types.int64)
def call_address(
    builder: Builder, function: Value, first: Value, second: Address, third: Value, fourth: Value
) -> None:
    """Call the C function `void (int64, pointer, uint32, uint32)` at an address."""
    arguments = [first, second[0], builder.trunc(third, I32), builder.trunc(fourth, I32)]
    kind = ir.FunctionType(ir.VoidType(), [each.type for each in arguments])
    builder.call(builder.inttoptr(function, kind.as_pointer()), arguments)


@instruction(types.none, types.int64, types.int64, tuple)
def call_task(builder: Builder, kernel: Value, task: Value, arguments: list[Value]) -> None:
    """Run one task of the compiled kernel at an address. An int64 may stand for a pointer."""
    frame = cgutils.make_anonymous_struct(builder, [task, builder.add(task, I64(1)), *arguments])
    place = cgutils.alloca_once_value(builder, frame)
    builder.call(builder.inttoptr(kernel, ir.FunctionType(ir.VoidType(), [place.type]).as_pointer()), [place])


# Lane by lane


@instruction(VECTOR, VECTOR)
def splat(builder: Builder, number: Value) -> Value:
    return number


@instruction(VECTOR)
def lane_numbers(builder: Builder) -> Value:
    return ir.Constant(FLOATS, [float(lane) for lane in range(LANES)])


@instruction(VECTOR, MASK, VECTOR, VECTOR)
def where(builder: Builder, mask: Value, chosen: Value, otherwise: Value) -> Value:
    return builder.select(mask, chosen, otherwise)


@instruction(VECTOR, VECTOR, VECTOR)
def maximum(builder: Builder, first: Value, second: Value) -> Value:
    """Return the larger of each pair of lanes, or the second if either is NaN."""
    return _maximum(builder, first, second)


def _maximum(builder: Builder, first: Value, second: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


@instruction(VECTOR, VECTOR)
def exp(builder: Builder, x: Value) -> Value:
    """Return exp(x), to about two units in the last place.

    Below -80 the result is 0, which keeps slow subnormals out of sums. Above 80 it is exp(80).
    """

    def fused(left: Value, right: Value | float, added: Value | float) -> Value:
        operands = (each if isinstance(each, Value) else constant(FLOATS, each) for each in (right, added))
        return multiply_add(builder, left, *operands)

    limit = constant(FLOATS, 80.0)
    x = builder.select(builder.fcmp_ordered("<", limit, x), limit, x)
    # exp(x) = 2^n exp(x - n ln 2). Adding `shift` rounds n, and leaves 2^n's exponent in the lowest bits.
    shift = 1.5 * 2**23 + 127
    shifted = fused(x, 1.4426950408889634, shift)
    n = builder.fsub(shifted, constant(FLOATS, shift))
    rest = fused(n, 2.1219444005469057e-4, fused(n, -0.693359375, x))  # ln 2 in two parts, the first exact
    series = constant(FLOATS, 1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = fused(series, rest, 1 / factorial)
    power = builder.bitcast(builder.shl(builder.bitcast(shifted, WORDS), constant(WORDS, 23)), FLOATS)
    vanishes = builder.fcmp_ordered("<", x, constant(FLOATS, -80.0))
    return builder.select(vanishes, constant(FLOATS, 0.0), builder.fmul(series, power))


# Across the lanes


def _reduce(builder: Builder, vector: Value, combine: Callable[[Builder, Value, Value], Value]) -> Value:
    while (half := vector.type.count // 2) >= 1:
        low, high = (shuffle(builder, vector, vector, list(range(at, at + half))) for at in (0, half))
        vector = combine(builder, low, high)
    return builder.extract_element(vector, I32(0))


@instruction(types.float32, VECTOR)
def total(builder: Builder, vector: Value) -> Value:
    return _reduce(builder, vector, Builder.fadd)


@instruction(types.float32, VECTOR)
def largest(builder: Builder, vector: Value) -> Value:
    """Return the largest lane. None of them may be NaN."""
    return _reduce(builder, vector, _maximum)


@instruction(types.boolean, MASK)
def any_lane(builder: Builder, mask: Value) -> Value:
    bits = builder.bitcast(mask, ir.IntType(LANES))
    return builder.icmp_unsigned("!=", bits, bits.type(0))


@instruction(types.none, PointerType, types.int64, PointerType, PointerType, types.int64)
def transpose(
    builder: Builder, target: Address, target_stride: Value, source: Address, starts: Address, count: Value
) -> None:
    """Transpose a square of LANES x LANES, and write it as float32s.

    Row r is `load_up_to(source + starts[r], count, 0)`. Each round interleaves the two halves of the rows.
    """
    offsets = [builder.load(builder.gep(starts[0], [I64(row)])) for row in range(LANES)]
    sources = [(builder.gep(source[0], [offset]), source[1]) for offset in offsets]
    rows = _load_up_to(builder, sources, count, constant(FLOATS, 0.0))
    half = LANES // 2
    zips = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]
    for _ in range(LANES.bit_length() - 1):
        rows = [shuffle(builder, rows[at], rows[at + half], lanes) for at in range(half) for lanes in zips]
    for at, row in enumerate(rows):
        start = builder.gep(target[0], [builder.mul(target_stride, I64(at))])
        builder.store(row, vector_at(builder, start), align=1)


@instruction(VECTOR, PointerType)
def totals(builder: Builder, source: Address) -> Value:
    """Read LANES vectors, and return one whose lane v is the sum of vector v."""
    vectors = [
        emit_load(builder, (builder.gep(source[0], [I64(at * LANES)]), source[1])) for at in range(LANES)
    ]
    for gap in (1 << bit for bit in range(LANES.bit_length() - 1)):
        own = [lane + LANES * bool(lane & gap) for lane in range(LANES)]
        other = [lane ^ gap for lane in own]
        vectors = [
            builder.fadd(shuffle(builder, *pair, own), shuffle(builder, *pair, other))
            for pair in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]
