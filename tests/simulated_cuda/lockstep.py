"""Triton's interpreter, made to run many programs of a grid at once and to check every address.

Alone, it takes milliseconds for each program, and a warm-up has tens of thousands. Here every value has a
leading axis, of one entry for each program or one for all. Where programs disagree on a branch or on the
bounds of a loop, their stores are undone, and each party starts again by itself.
"""

import ctypes
import math
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from operator import index
from types import FunctionType

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from .floats import NarrowFloats, rounded, values

MOST_PROGRAMS = 1024  # at once, which bounds the memory


class IllegalAddress(Exception):
    pass


class Divergence(BaseException):
    """Its argument has each program's value. It is no Exception, so that Triton lets it through."""


@dataclass
class Region:
    """A storage among a kernel's arguments."""

    start: int
    size: int
    allocation: object
    is_pinned: bool
    # Loads, then stores: the offsets of their bytes if it is pinned, and otherwise only that there were any.
    accesses: tuple[list, list] = field(default_factory=lambda: ([], []))

    def elements(self, dtype):
        memory = (ctypes.c_uint8 * self.size).from_address(self.start)
        return np.frombuffer(memory, dtype, self.size // dtype.itemsize)


class Builder(NarrowFloats, InterpreterBuilder):
    def begin(self, grid, programs, regions):
        self.grid_dim, self.regions, self.overwritten = grid, regions, []
        self.program_ids = np.unravel_index(programs, grid, order="F")

    def undo(self):
        for elements, places, before in reversed(self.overwritten):
            elements[places] = before

    def create_get_program_id(self, axis):
        return TensorHandle(self.program_ids[axis].astype(np.int32), tl.int32)

    def get_fp8e4nv_ty(self):
        if "fp8e4nv" not in self.options.supported_fp8_dtypes:
            raise ValueError("type fp8e4nv not supported in this architecture")
        return tl.float8e4nv

    def _locate(self, addresses, dtype, writes):
        """Yield each addressed region's elements, which addresses are in it, and their places there."""
        left, size = len(addresses), dtype.itemsize
        if not left:
            return
        low, high = int(addresses.min()), int(addresses.max())
        for region in self.regions:
            last = region.start + region.size - size
            if high < region.start or low > last:
                continue
            is_whole = region.start <= low and high <= last
            inside = slice(None) if is_whole else (addresses >= region.start) & (addresses <= last)
            offsets = (addresses[inside] - np.uint64(region.start)).view(np.int64)
            if (offsets & (size - 1)).any():
                raise IllegalAddress("uses a misaligned address")
            if len(offsets):
                left -= len(offsets)
                region.accesses[writes].append(
                    (offsets[:, None] + np.arange(size)).ravel() if region.is_pinned else ()
                )
                yield region.elements(dtype), inside, offsets >> (size.bit_length() - 1)
        if left:
            raise IllegalAddress(f"{'writes' if writes else 'reads'} outside the memory of its arguments")

    def create_masked_load(self, pointers, mask, other, *_, **__):
        kind = pointers.get_element_ty()
        dtype = interpreter._get_np_dtype(kind)
        addresses, live, result = np.broadcast_arrays(
            pointers.data, mask.data, other.data if other is not None else 0
        )
        result, live = result.astype(dtype), live.astype(bool, copy=False)
        addresses = addresses[live]
        loaded = np.empty(len(addresses), dtype)
        for elements, inside, places in self._locate(addresses, dtype, False):
            loaded[inside] = elements[places]
        result[live] = loaded
        return TensorHandle(result, kind)

    def create_masked_store(self, pointers, value, mask, *_, **__):
        dtype = interpreter._get_np_dtype(pointers.get_element_ty())
        addresses, live, data = np.broadcast_arrays(pointers.data, mask.data.astype(bool), value.data)
        data = data[live].astype(dtype, copy=False)
        for elements, inside, places in self._locate(addresses[live], dtype, True):
            self.overwritten.append((elements, places, elements[places]))
            elements[places] = data[inside]

    def _for_atomic(self, pointers, live, *others):
        """Each program has its own turn at an atomic, even if all name the same address."""
        shape = (len(self.program_ids[0]), *pointers.data.shape[1:])
        handles = [TensorHandle(np.broadcast_to(h.data, shape).copy(), h.dtype) for h in (pointers, *others)]
        dtype = interpreter._get_np_dtype(pointers.get_element_ty())
        for elements, _, places in self._locate(handles[0].data[np.broadcast_to(live, shape)], dtype, True):
            self.overwritten.append((elements, places, elements[places]))
        return handles

    def create_atomic_rmw(self, operation, pointers, value, mask, *rest):
        handles = self._for_atomic(pointers, mask.data.astype(bool), value, mask)
        return super().create_atomic_rmw(operation, *handles, *rest)

    def create_atomic_cas(self, pointers, expected, value, *rest):
        return super().create_atomic_cas(*self._for_atomic(pointers, True, expected, value), *rest)

    def create_make_range(self, kind, start, stop):
        return TensorHandle(np.arange(start, stop, dtype=np.int32)[None], tl.int32)

    def create_splat(self, kind, scalar):
        data = scalar.data.astype(
            bool if scalar.data.dtype == bool else interpreter._get_np_dtype(scalar.dtype)
        )
        shape = (len(data), *map(int, kind.shape))
        return _like(
            scalar, np.ndarray(shape, data.dtype, data, 0, (data.strides[0],) + (0,) * len(kind.shape))
        )

    def create_unsplat(self, block):
        return _like(block, block.data.reshape(-1))

    def create_expand_dims(self, block, axis):
        return _like(block, np.expand_dims(block.data, axis + 1))

    def create_broadcast(self, block, shape):
        return _like(block, np.broadcast_to(block.data, (len(block.data), *shape)))

    def create_reshape(self, block, shape, *_):
        return _like(block, block.data.reshape(-1, *shape))

    def create_trans(self, block, order):
        return _like(block, block.data.transpose(0, *(axis + 1 for axis in order)))

    def create_cat(self, left, right):
        return _like(left, np.concatenate(np.broadcast_arrays(left.data, right.data), axis=1))

    def create_join(self, left, right):
        return _like(left, np.stack(np.broadcast_arrays(left.data, right.data), axis=-1))

    def create_gather(self, block, indices, axis):
        return _like(block, np.take_along_axis(block.data, indices.data, axis + 1))

    def create_histogram(self, block, bins, mask):
        hits = block.data[..., None] == np.arange(bins)
        return TensorHandle(
            (hits if mask is None else hits & mask.data[..., None]).sum(1, np.int32), tl.int32
        )

    def create_assert(self, condition, message):
        assert condition.data.all(), message


def _like(handle, data):
    return TensorHandle(data, handle.dtype.scalar)


def _tensor(handle, dtype):
    shape = list(handle.data.shape[1:])
    return tl.tensor(handle, tl.block_type(dtype, shape) if shape else dtype)


def _combined(combine, blocks, left, right):
    """The data of `combine` applied to two lists of arrays, which have the types of `blocks`."""
    pairs = zip([*left, *right], [*blocks, *blocks], strict=True)
    results = combine(*(_tensor(TensorHandle(data, block.dtype), block.dtype) for data, block in pairs))
    return np.broadcast_arrays(
        *(each.handle.data for each in (results if isinstance(results, tuple) else [results]))
    )


def _reduce(blocks, axis, combine_fn, keep_dims=False, **_):
    if isinstance(blocks, tl.tensor):
        return _reduce((blocks,), axis, combine_fn, keep_dims)[0]
    axis, rank, standard = tl.core._unwrap_if_constexpr(axis), len(blocks[0].shape), tl.standard
    arrays = np.broadcast_arrays(*(block.handle.data for block in blocks))
    arrays = [
        each.reshape(len(each), -1) if axis is None else np.moveaxis(each, axis % rank + 1, -1)
        for each in arrays
    ]
    direct = {
        standard._sum_combine: np.add,
        standard._elementwise_max: np.fmax,
        standard._elementwise_min: np.fmin,
    }
    if combine_fn in direct:
        # NumPy's order of summation goes by the layout, which would depend on the number of programs.
        numbers = np.ascontiguousarray(values(TensorHandle(arrays[0], blocks[0].dtype)))
        arrays = [rounded(direct[combine_fn].reduce(numbers, -1, keepdims=True), blocks[0].dtype).data]
    elif combine_fn.__name__.startswith(("_argmax", "_argmin")):  # theirs use `and`, which Python cannot lift
        numbers = values(TensorHandle(arrays[0], blocks[0].dtype))
        extreme = np.fmax if "max" in combine_fn.__name__ else np.fmin
        first = (numbers == extreme.reduce(numbers, -1, keepdims=True)).argmax(-1, keepdims=True)
        arrays = [np.take_along_axis(each, first, -1) for each in arrays]
    while arrays[0].shape[-1] > 1:  # sizes are powers of two
        arrays = _combined(combine_fn, blocks, [a[..., ::2] for a in arrays], [a[..., 1::2] for a in arrays])
    arrays = [each[..., 0] for each in arrays]
    if keep_dims:
        arrays = [
            np.expand_dims(a, tuple(range(1, rank + 1)) if axis is None else axis % rank + 1) for a in arrays
        ]
    return tuple(_tensor(TensorHandle(a, b.dtype), b.dtype) for a, b in zip(arrays, blocks, strict=True))


def _scan(blocks, axis, combine_fn, reverse=False, **_):
    if isinstance(blocks, tl.tensor):
        return _scan((blocks,), axis, combine_fn, reverse)[0]
    axis, way = tl.core._unwrap_if_constexpr(axis) % len(blocks[0].shape) + 1, -1 if reverse else 1
    arrays = np.broadcast_arrays(*(block.handle.data for block in blocks))
    arrays = [np.moveaxis(each, axis, -1)[..., ::way] for each in arrays]
    size = arrays[0].shape[-1]
    for step in (2**power for power in range(size.bit_length() - 1)):
        sums = _combined(combine_fn, blocks, [np.roll(each, step, -1) for each in arrays], arrays)
        arrays = [np.where(np.arange(size) < step, old, new) for old, new in zip(arrays, sums, strict=True)]
    arrays = [np.moveaxis(each[..., ::way], -1, axis) for each in arrays]
    return tuple(_tensor(TensorHandle(a, b.dtype), b.dtype) for a, b in zip(arrays, blocks, strict=True))


def _agreed(data):
    data = data.ravel()
    if len(data) > 1 and (data != data[0]).any():
        raise Divergence(data)
    return data[0]


def _is_true(tensor):
    return math.prod(map(int, tensor.shape)) > 1 or bool(_agreed(tensor.handle.data))


def _range(first, end=None, step=1, **_):
    """Programs may loop between different bounds together, if they take as many turns."""
    start, end = (0, first) if end is None else (first, end)
    low, high = (
        each.handle.data if isinstance(each, tl.tensor) else np.array([index(each)]) for each in (start, end)
    )
    turns, step = _agreed(np.maximum(-((low.astype(int) - high.astype(int)) // index(step)), 0)), index(step)
    if (low == low[0]).all():
        return range(int(low[0]), int(low[0]) + turns * step, step)
    return (start + turn * step for turn in range(turns))


def _callable(interpreted):
    function = interpreted.rewrite()
    return FunctionType(
        function.__code__, function.__globals__ | {"range": _range}, None, function.__defaults__
    )


def _shortcuts():
    """Patches that remember what Triton derives from types for every value, which is half of its time."""
    make_type, make_tensor, numpy_type = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    types, tensors, numpy_types = {}, {}, {}

    def block_type(self, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in getattr(shape, "values", shape)]
        if key not in types:
            make_type(self, element_ty, shape)
            types[key] = dict(vars(self))
        vars(self).update(types[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    def get_np_dtype(kind):
        if kind.name not in numpy_types:
            numpy_types[kind.name] = numpy_type(kind)
        return numpy_types[kind.name]

    return [
        (tl.block_type, "__init__", block_type),
        (tl.tensor, "__init__", tensor),
        (interpreter, "_get_np_dtype", get_np_dtype),
        (TensorHandle, "__post_init__", lambda handle: None),
    ]


@cache
def _patches():
    """What makes `triton.language` interpret, as (owner, name, value). Triton works it out at every call."""
    scope = interpreter._patch_lang(run)  # it looks for the language in a function's globals
    core = interpreter._patch_lang(tl.standard.sum.fn)
    found = [(owner, name, getattr(owner, name)) for owner, name, _ in scope._changes + core._changes]
    core.restore()
    scope.restore()
    return [
        *found,
        *_shortcuts(),
        *((module, "reduce", _reduce) for module in (tl, tl.core)),
        *((module, "associative_scan", _scan) for module in (tl, tl.core)),
        (tl, "range", _range),
        (tl.tensor, "__bool__", _is_true),
        (tl.tensor, "__index__", lambda tensor: int(_agreed(tensor.handle.data))),
        (tl.tensor, "T", property(lambda tensor: tl.trans(tensor))),
        (
            InterpretedFunction,
            "__call__",
            lambda function, *args, **kwargs: _callable(function)(*args, **kwargs),
        ),
    ]


@contextmanager
def _interpreting(options):
    builder, scope = interpreter.interpreter_builder, interpreter._LangPatchScope()
    for owner, name, value in _patches():
        scope.set_attr(owner, name, value)
    scope.set_attr(builder, "__class__", Builder)
    # The card's compiler refuses the FP8 types that it lacks, and products of fewer than 16 terms.
    types = options["supported_fp8_dtypes"]
    scope.set_attr(
        builder, "options", replace(builder.options, sanitize_overflow=False, supported_fp8_dtypes=types)
    )
    scope.set_attr(builder, "codegen_fns", builder.codegen_fns | {"min_dot_size": lambda *_: (1, 1, 16)})
    try:
        with np.errstate(all="ignore"):
            yield builder
    finally:
        scope.restore()


def _argument(value):
    if isinstance(value, float):
        return tl.tensor(TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
    if isinstance(value, bool):
        return tl.tensor(TensorHandle(np.array([value]), tl.int1), tl.int1)
    return interpreter._implicit_cvt(value)


def run(kernel, grid, arguments, regions, options):
    function, count = _callable(kernel.interpreted), math.prod(grid)
    parties = [
        np.arange(first, min(first + MOST_PROGRAMS, count)) for first in range(0, count, MOST_PROGRAMS)
    ]
    with _interpreting(options) as builder:
        pairs = zip(kernel.params, arguments, strict=True)
        arguments = [value if parameter.is_constexpr else _argument(value) for parameter, value in pairs]
        while parties:
            programs = parties.pop()
            builder.begin(grid, programs, regions)
            try:
                function(*arguments)
            except Divergence as divergence:
                builder.undo()
                # The first programs go first again, so that atomics give them what they got before.
                _, firsts, party = np.unique(divergence.args[0], return_index=True, return_inverse=True)
                parties += [programs[party == each] for each in np.argsort(-firsts)]
