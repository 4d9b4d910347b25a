"""How tensors, arrays, numbers, sizes and lists of those become values of one dtype."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import ShapeError
from tensorkiln.ir import Array, DType, Value
from tensorkiln.ir.types import BOOL, F32, F64, FLOATS, I64, INTEGERS, format_shape
from tensorkiln.tracing.context import Recorder, builder, users_line
from tensorkiln.tracing.dtypes import category, holds, is_narrow, to_dtype, wider
from tensorkiln.tracing.sizes import Size, to_dim

NUMBERS = (bool, int, float)


class Readable:
    """What this module needs of `Tensor`, whose operators are built on it."""

    __slots__ = ()

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    def _in(self, b: Recorder) -> Value:
        """Its value, as `b` knows it."""
        raise NotImplementedError


def common_dtype(operands: Sequence[Any]) -> DType:
    """Tensors and NumPy's arrays decide. A number can only raise bool to int64, or that to float32.

    Beside a tensor, NumPy's float64 counts as a number, since it is seldom meant.
    """
    leaves = [leaf for x in operands for leaf in _leaves(x)]
    strong = [x.dtype for x in leaves if isinstance(x, Readable)]
    others = [(x, _own_dtype(x)) for x in leaves if not isinstance(x, Readable)]
    if builder().numpy_keeps_dtypes:
        strong += [
            own
            for x, own in others
            if not isinstance(x, Size) and type(x) not in NUMBERS
            if own != F64 or (not strong and hasattr(x, "dtype"))
        ]
    dtype = functools.reduce(wider, strong, BOOL)
    for _, own in others:
        if category(own) > category(dtype):
            dtype = (BOOL, I64, F32)[category(own)]
    return dtype


def _own_dtype(x: Any) -> DType:
    return I64 if isinstance(x, Size) or type(x) is int else to_dtype(_in_numpy(x).dtype)


def _in_numpy(x: Any) -> Array:
    try:
        return np.asarray(x)
    except ValueError:
        if not isinstance(x, (list, tuple)):
            raise
        raise ShapeError(f"{users_line()}: the rows of a list differ in length: pad them") from None


def is_symbolic(x: Any) -> bool:
    """Whether NumPy cannot be asked to convert it."""
    nested = isinstance(x, (list, tuple))
    return any(map(is_symbolic, x)) if nested else isinstance(x, (Size, Readable))


def _leaves(x: Any) -> list[Any]:
    if isinstance(x, (list, tuple)) and is_symbolic(x):
        return [leaf for item in x for leaf in _leaves(item)]
    return [x]


def value_of(x: Any, dtype: DType | None = None) -> Value:
    b = builder()
    if isinstance(x, Readable):
        return x._in(b) if dtype is None else b.cast(x._in(b), dtype)
    if dtype is None:
        dtype = to_dtype(np.asarray(x).dtype) if hasattr(x, "__array__") else common_dtype([x])
    if isinstance(x, Size):
        if is_narrow(dtype):
            limits, message = np.iinfo(dtype), _out_of_range(x, dtype)
            b.require_at_least(to_dim(x), limits.min, message)
            b.require_at_least(limits.max, to_dim(x), message)
        return b.cast(b.from_sizes(to_dim(x)), dtype)
    if is_symbolic(x):
        return b.stack([value_of(item, dtype) for item in x], 0)
    return b.constant(_as_array(x, dtype))


def _as_array(x: Any, dtype: DType) -> Array:
    """A copy. As NumPy does for Python's integers, it refuses those that do not fit."""
    given = _in_numpy(x)
    whole = given.dtype in INTEGERS
    if given.dtype.kind in ("fO" if dtype in INTEGERS else "O") and type(x) in (int, list, tuple):
        # NumPy makes floats or objects of integers that no one dtype holds.
        exact = np.array(x, object)
        if whole := all(type(item) is int for item in exact.flat):
            given = exact
    if not whole and given.dtype.kind in "cOSU":
        to_dtype(given.dtype)
    if dtype in INTEGERS and whole and given.size and given.dtype != dtype:
        for end in (int(given.min()), int(given.max())):
            if not holds(dtype, end):
                raise ShapeError(f"{users_line()}: {_out_of_range(end, dtype)}")
    with np.errstate(over="ignore"):
        return np.array(given, dtype, order="C")


def _out_of_range(number: int | Size, dtype: DType) -> str:
    return (
        f"{number} is out of range for {dtype.name}: "
        "convert the tensor to a wider dtype with astype"
    )


def promoted(*operands: Any, floating: bool = False) -> list[Value]:
    dtype = common_dtype(operands)
    return [value_of(x, F32 if floating and dtype not in FLOATS else dtype) for x in operands]


def aligned(*values: Value) -> list[Value]:
    try:
        return builder().align(*values)
    except ShapeError:
        shapes = " and ".join(format_shape(value.shape) for value in values)
        raise ShapeError(
            f"{users_line()}: the shapes {shapes} do not broadcast. Counting from the last axis, "
            "sizes must be equal or 1: reshape or transpose an operand, or add an axis with None"
        ) from None
