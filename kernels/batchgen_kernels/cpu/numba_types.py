"""Adds two types to Numba, Pointer and Vector, with their operators.

A Pointer is an address with an element type. `pointer + n` moves it, and `pointer[n]` reads or writes
one element. Floats of every type are read as float32, and rounded to nearest when written.

A Vector is LANES float32s, which LLVM keeps in the registers of whatever processor it compiles for.
Arithmetic works lane by lane, a number stands for a vector full of it, and a comparison gives a Mask.
"""

import operator
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from batchgen_kernels.cpu.processor import LANES

# For annotations. These values exist only in compiled code.
Pointer: TypeAlias = Any
Vector: TypeAlias = Any
Mask: TypeAlias = Any
Tile: TypeAlias = Any  # a tuple of vectors
Pointers: TypeAlias = Any  # a tuple of pointers and their sizes
Constant: TypeAlias = Annotated[int, "a kernel is compiled again for each value of it"]

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32 = ir.FloatType()
FLOATS = ir.VectorType(F32, LANES)
STORED = {
    "float32": F32,
    "float16": ir.HalfType(),
    "bfloat16": I16,
    "float8_e4m3fn": I8,  # Only unpacking.py reads these two.
    "float8_e8m0fnu": I8,
    "uint8": I8,
    "int8": I8,
    "int32": I32,
    "int64": I64,
}


class PointerType(types.Type):
    def __init__(self, element: str) -> None:
        super().__init__(f"pointer_to_{element}")
        self.element = element
        self.stored = STORED[element]
        self.value_type = types.float32 if "float" in element else getattr(types, element)


class LanesType(types.Type):
    def __init__(self, name: str, lane: ir.Type) -> None:
        super().__init__(name)
        self.lane = lane


VECTOR, MASK = LanesType("vector", F32), LanesType("mask", I1)


@register_model(PointerType)
def _pointer_model(manager: Any, pointer: PointerType) -> Any:
    return models.PrimitiveModel(manager, pointer, pointer.stored.as_pointer())


@register_model(LanesType)
def _lanes_model(manager: Any, lanes: LanesType) -> Any:
    return models.PrimitiveModel(manager, lanes, ir.VectorType(lanes.lane, LANES))


def shaped(lane: ir.Type, like: ir.Value) -> ir.Type:
    """Return `lane` as a type for a scalar, or as a vector type if `like` is a vector."""
    return ir.VectorType(lane, like.type.count) if isinstance(like.type, ir.VectorType) else lane


def constant(kind: ir.Type, number: float) -> ir.Constant:
    return ir.Constant(kind, [number] * kind.count if isinstance(kind, ir.VectorType) else number)


def widen(builder: ir.IRBuilder, stored: ir.Value, element: str) -> ir.Value:
    if element == "bfloat16":  # the upper half of a float32
        bits = builder.zext(stored, shaped(I32, stored))
        return builder.bitcast(builder.shl(bits, constant(bits.type, 16)), shaped(F32, stored))
    return builder.fpext(stored, shaped(F32, stored)) if element == "float16" else stored


def narrow(builder: ir.IRBuilder, value: ir.Value, element: str) -> ir.Value:
    if element == "bfloat16":
        words = shaped(I32, value)
        bits = builder.bitcast(value, words)
        odd = builder.and_(builder.lshr(bits, constant(words, 16)), constant(words, 1))
        rounded = builder.add(builder.add(bits, constant(words, 0x7FFF)), odd)  # ties go to even
        is_nan = builder.fcmp_unordered("uno", value, value)
        upper = builder.select(is_nan, constant(words, 0x7FC0), builder.lshr(rounded, constant(words, 16)))
        return builder.trunc(upper, shaped(I16, value))
    return builder.fptrunc(value, shaped(ir.HalfType(), value)) if element == "float16" else value


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: list[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def broadcast(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    return shuffle(builder, builder.insert_element(empty, scalar, I32(0)), empty, [0] * LANES)


def as_vector(context: Any, builder: ir.IRBuilder, value: ir.Value, kind: types.Type) -> ir.Value:
    if isinstance(kind, LanesType):
        return value
    return broadcast(builder, context.cast(builder, value, kind, types.float32))


def _define_on_lanes(functions: list[Callable], result: LanesType, emit: Callable[..., ir.Value]) -> None:
    def typer(left: types.Type, right: types.Type) -> LanesType | None:
        return result if isinstance(left, LanesType) or isinstance(right, LanesType) else None

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        return emit(
            builder,
            *(as_vector(context, builder, *each) for each in zip(values, signature.args, strict=True)),
        )

    for function in functions:
        type_callable(function)(lambda context: typer)
        for kinds in ((LanesType, LanesType), (LanesType, types.Number), (types.Number, LanesType)):
            lower_builtin(function, *kinds)(lower)


def _arithmetic(instruction: str) -> Callable[..., ir.Value]:
    # "contract" lets a product and a sum become one fused multiply-add. NaN and infinity keep their rules.
    return lambda builder, left, right: getattr(builder, instruction)(left, right, flags=["contract"])


def _comparison(sign: str) -> Callable[..., ir.Value]:
    return lambda builder, left, right: builder.fcmp_ordered(sign, left, right)


_define_on_lanes([operator.add, operator.iadd], VECTOR, _arithmetic("fadd"))
_define_on_lanes([operator.sub, operator.isub], VECTOR, _arithmetic("fsub"))
_define_on_lanes([operator.mul, operator.imul], VECTOR, _arithmetic("fmul"))
_define_on_lanes([operator.truediv], VECTOR, _arithmetic("fdiv"))
_define_on_lanes([operator.lt], MASK, _comparison("<"))
_define_on_lanes([operator.le], MASK, _comparison("<="))
_define_on_lanes([operator.gt], MASK, _comparison(">"))
_define_on_lanes([operator.ge], MASK, _comparison(">="))
_define_on_lanes([operator.and_], MASK, ir.IRBuilder.and_)


@type_callable(operator.add)
def _type_move(context: Any) -> Callable:
    return lambda pointer, offset: pointer if isinstance(pointer, PointerType) else None


@lower_builtin(operator.add, PointerType, types.Integer)
def _move(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
    return builder.gep(values[0], [values[1]])


@type_callable(operator.getitem)
def _type_read(context: Any) -> Callable:
    return lambda pointer, offset: pointer.value_type if isinstance(pointer, PointerType) else None


@lower_builtin(operator.getitem, PointerType, types.Integer)
def _read(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
    return widen(builder, builder.load(builder.gep(values[0], [values[1]])), signature.args[0].element)


@type_callable(operator.setitem)
def _type_write(context: Any) -> Callable:
    return lambda pointer, offset, value: types.none if isinstance(pointer, PointerType) else None


@lower_builtin(operator.setitem, PointerType, types.Integer, types.Number)
def _write(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
    pointer, _, kind = signature.args
    value = narrow(builder, context.cast(builder, values[2], kind, pointer.value_type), pointer.element)
    builder.store(value, builder.gep(values[0], [values[1]]))
    return context.get_dummy_value()


@type_callable(bool)
def _type_is_given(context: Any) -> Callable:
    return lambda pointer: types.boolean if isinstance(pointer, PointerType) else None


@lower_builtin(bool, PointerType)
def _is_given(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
    """None arrives in a kernel as a null pointer, which is false."""
    return builder.icmp_unsigned("!=", builder.ptrtoint(values[0], I64), I64(0))
