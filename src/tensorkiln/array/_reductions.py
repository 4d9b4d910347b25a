"""Functions that run along axes: totals, extremes, statistics and sorting."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln import ops
from tensorkiln.array._math import maximum, root, square
from tensorkiln.errors import ShapeError
from tensorkiln.ir import DType, Value, dims
from tensorkiln.ir.types import BOOL, FLOATS, I64, U8, U64
from tensorkiln.tracing.context import builder
from tensorkiln.tracing.dtypes import to_dtype
from tensorkiln.tracing.operands import promoted, value_of
from tensorkiln.tracing.sizes import Axes, to_axes, to_axis, to_size
from tensorkiln.tracing.tensor import Tensor


def _reduce(combine: str, x: Value, axis: Axes, keepdims: bool) -> Tensor:
    axes = to_axes(axis, x.rank)
    return Tensor(builder().reduce(combine, x, axes, keepdims=bool(keepdims)) if axes else x)


def _for_totals(x: Any, dtype: Any) -> Value:
    """Narrow integers are totalled in 64 bits."""
    own: DType = value_of(x).dtype
    default = own if own in FLOATS else U64 if own.kind == "u" else I64
    return value_of(x, default if dtype is None else to_dtype(dtype))


def sum(x: Any, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    return _reduce("sum", _for_totals(x, dtype), axis, keepdims)


def prod(x: Any, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    return _reduce("prod", _for_totals(x, dtype), axis, keepdims)


def _not_empty(x: Any, axis: Axes) -> Value:
    value = value_of(x)
    for at in to_axes(axis, value.rank):
        message = f"axis {at} of {value.type} is empty, and has no largest or smallest element"
        builder().require_at_least(value.shape[at], 1, message)
    return value


def max(x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("max", _not_empty(x, axis), axis, keepdims)


def min(x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("min", _not_empty(x, axis), axis, keepdims)


def any(x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("max", value_of(x, BOOL), axis, keepdims)


def all(x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("min", value_of(x, BOOL), axis, keepdims)


def mean(x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    (value,) = promoted(x, floating=True)
    axes = to_axes(axis, value.rank)
    return Tensor(builder().mean(value, axes, keepdims=bool(keepdims)) if axes else value)


def var(x: Any, /, *, axis: Axes = None, correction: float = 0, keepdims: bool = False) -> Tensor:
    (value,) = promoted(x, floating=True)
    wide = Tensor(builder().widen(value))
    count = to_size(dims.product(value.shape[at] for at in to_axes(axis, value.rank)))
    squares = sum(square(wide - mean(wide, axis=axis, keepdims=True)), axis=axis, keepdims=keepdims)
    freedom = maximum(Tensor(value_of(count, wide.dtype)) - correction, 0)
    return Tensor(value_of(squares / freedom, value.dtype))


def std(x: Any, /, *, axis: Axes = None, correction: float = 0, keepdims: bool = False) -> Tensor:
    (value,) = promoted(x, floating=True)
    # The variance of sixteen-bit floats overflows long before its root does.
    wide = Tensor(builder().widen(value))
    return root(var(wide, axis=axis, correction=correction, keepdims=keepdims)).astype(value.dtype)


def _position_of(combine: str, x: Value, axis: int | None, keepdims: bool) -> Tensor:
    b = builder()
    flat = b.reshape(x, [x.size]) if axis is None else x
    axes = [0 if axis is None else to_axis(axis, x.rank)]
    found = b.emit(ops.arg_reduce, flat, combine=combine, axes=axes, keepdims=keepdims, last=False)
    return Tensor(b.reshape(found, [1] * x.rank) if axis is None and keepdims else found)


def argmax(x: Any, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return _position_of("max", _not_empty(x, axis), axis, bool(keepdims))


def argmin(x: Any, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return _position_of("min", _not_empty(x, axis), axis, bool(keepdims))


def _cumulative(combine: str, x: Value, axis: int | None, include_initial: bool) -> Tensor:
    b = builder()
    if axis is None and x.rank != 1:
        raise ShapeError(f"{x.type} is not a vector: give the axis along which to accumulate")
    along = to_axis(axis or 0, x.rank)
    if include_initial:
        pads = [(int(at == along), 0) for at in range(x.rank)]
        x = b.pad(x, pads, int(combine == "prod"))
    return Tensor(b.emit(ops.cumulative, x, combine=combine, axis=along))


def cumulative_sum(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    return _cumulative("sum", _for_totals(x, dtype), axis, include_initial)


def cumulative_prod(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    return _cumulative("prod", _for_totals(x, dtype), axis, include_initial)


def _sorted(x: Value, axis: int, descending: bool) -> Sequence[Value]:
    b, along = builder(), to_axis(axis, x.rank)
    keys = b.cast(x, U8) if x.dtype == BOOL else x
    values, places = b.top_k(keys, x.shape[along], along, largest=bool(descending))
    return b.cast(values, x.dtype), places


def sort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    return Tensor(_sorted(value_of(x), axis, descending)[0])


def argsort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    return Tensor(_sorted(value_of(x), axis, descending)[1])
