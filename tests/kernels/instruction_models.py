"""Models of the instructions of gemm_amx.py, after Intel's manual, for processors that lack them.

`round_pair` is LLVM IR. AMX's registers belong to a thread and last from one instruction to the next, so each
AMX instruction becomes a call to Python. What would be a fault on the processor is added to `faults`.
"""

import ctypes
import struct
import threading

import numpy as np
from llvmlite import ir

from batchgen_kernels.cpu.numba_types import I64, narrow, shuffle

faults = []
registers = {}  # those of each thread that has configured them, as bytes


def round_pair(builder, first, second):
    """This is vcvtne2ps2bf16. Subnormals, which it turns into zeros, are left out."""
    return narrow(builder, shuffle(builder, first, second, list(range(2 * first.type.count))), "bfloat16")


def own():
    assert threading.get_ident() in registers, "the thread's registers are not configured"
    return registers[threading.get_ident()]


def memory(address, stride, shape):
    span = (ctypes.c_uint8 * ((shape[0] - 1) * stride + shape[1])).from_address(address)
    return np.ndarray(shape, np.uint8, span, strides=(stride, 1))


def ldtilecfg(address):
    block = ctypes.string_at(address, 64)
    assert block[0] == 1 and not any(block[1:16] + block[32:48] + block[56:]), "a reserved byte is set"
    shapes = list(zip(block[48:56], struct.unpack("<8H", block[16:32]), strict=True))
    assert all(0 < rows <= 16 and 0 < width <= 64 and width % 4 == 0 for rows, width in shapes)
    registers[threading.get_ident()] = [np.zeros(shape, np.uint8) for shape in shapes]


def tilerelease():
    registers.pop(threading.get_ident(), None)


def tilezero(number):
    own()[number][:] = 0


def tileloadd64(number, address, stride):
    own()[number][:] = memory(address, stride, own()[number].shape)


def tileloaddt164(number, address, stride):
    tileloadd64(number, address, stride)


def tilestored64(number, address, stride):
    memory(address, stride, own()[number].shape)[:] = own()[number]


def operands(*numbers):
    assert len(set(numbers)) == 3, "a register is named twice"
    sums, left, right = (own()[number] for number in numbers)
    assert (len(sums), left.shape[1] // 4, sums.shape[1]) == (len(left), *right.shape), "the shapes differ"
    return sums, left, right


def dots(left, right, in_word):
    """Return sums[m, n], which is the sum over k and i of left[m, k, i] * right[k, n, i]."""
    return np.einsum("mki,kni->mn", *(each.reshape(len(each), -1, in_word) for each in (left, right)))


def tdpbssd(*numbers):
    sums, *factors = operands(*numbers)
    sums.view(np.int32)[:] += dots(*(each.view(np.int8).astype(np.int32) for each in factors), 4)


def tdpbf16ps(*numbers):
    """The order of the additions is not the processor's."""
    sums, *factors = operands(*numbers)
    wide = ((each.view(np.uint16).astype(np.uint32) << 16).view(np.float32) for each in factors)
    with np.errstate(all="ignore"):  # The rows after a strip's last token may hold anything.
        sums.view(np.float32)[:] += dots(*wide, 2)


def callback(model, count):
    def run(*values):
        try:
            model(*values)
        except Exception as fault:  # ctypes would only print it
            faults.append(f"{model.__name__}: {fault!r}")

    return ctypes.CFUNCTYPE(None, *count * [ctypes.c_int64])(run)


OPERANDS = {
    ldtilecfg: 1,
    tilerelease: 0,
    tilezero: 1,
    tileloadd64: 3,
    tileloaddt164: 3,
    tilestored64: 3,
    tdpbssd: 3,
    tdpbf16ps: 3,
}
CALLBACKS = {model.__name__: callback(model, count) for model, count in OPERANDS.items()}


def call_model(builder, name, *operands):
    """It stands in for `amx.emit`. The code holds addresses of this process, so no other may load it."""
    values = [builder.ptrtoint(x, I64) if x.type.is_pointer else builder.zext(x, I64) for x in operands]
    kind = ir.FunctionType(ir.VoidType(), [I64] * len(values))
    address = I64(ctypes.cast(CALLBACKS[name], ctypes.c_void_p).value)
    builder.call(builder.inttoptr(address, kind.as_pointer()), values)
