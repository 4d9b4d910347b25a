"""Functions that work element by element, and reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln import ops
from tensorkiln.errors import ShapeError
from tensorkiln.ir import DType, OpKind, Value, dims
from tensorkiln.ir.types import BOOL, FLOATS, I64, INTEGERS, U8, U64
from tensorkiln.ops import derivatives
from tensorkiln.tracing.context import builder
from tensorkiln.tracing.dtypes import category, to_dtype
from tensorkiln.tracing.operands import aligned, promoted, value_of
from tensorkiln.tracing.sizes import to_axes, to_axis, to_size
from tensorkiln.tracing.tensor import Function, Tensor, comparison, elementwise

Axes = int | Sequence[int] | None


def _real(kind: OpKind) -> Function:
    return elementwise(kind, floating=True)


def _rounding(kind: OpKind) -> Function:
    def function(x: Any, /) -> Tensor:
        value = value_of(x)
        return Tensor(builder().emit(kind, value) if value.dtype in FLOATS else value)

    return function


def _logical(kind: OpKind) -> Function:
    return lambda *operands: Tensor(builder().apply(kind, *(value_of(x, BOOL) for x in operands)))


add, subtract, multiply = Tensor.__add__, Tensor.__sub__, Tensor.__mul__
divide, pow, negative, abs = Tensor.__truediv__, Tensor.__pow__, Tensor.__neg__, Tensor.__abs__
equal, not_equal = comparison(ops.equal), comparison(ops.not_equal)
less, less_equal = Tensor.__lt__, Tensor.__le__
greater, greater_equal = Tensor.__gt__, Tensor.__ge__
bitwise_and, bitwise_or, bitwise_xor = Tensor.__and__, Tensor.__or__, Tensor.__xor__
bitwise_left_shift, bitwise_right_shift = Tensor.__lshift__, Tensor.__rshift__
bitwise_invert = Tensor.__invert__
logical_and, logical_or = _logical(ops.and_), _logical(ops.or_)
logical_xor, logical_not = _logical(ops.xor), _logical(ops.not_)
maximum, minimum, sign = elementwise(ops.maximum), elementwise(ops.minimum), elementwise(ops.sign)
floor, ceil, round = _rounding(ops.floor), _rounding(ops.ceil), _rounding(ops.round_)
sqrt, exp, expm1, erf = _real(ops.sqrt), _real(ops.exp), _real(ops.expm1), _real(ops.erf)
log, log1p = _real(ops.log), _real(ops.log1p)
sin, cos, tan = _real(ops.sin), _real(ops.cos), _real(ops.tan)
asin, acos, atan = _real(ops.asin), _real(ops.acos), _real(ops.atan)
sinh, cosh, tanh = _real(ops.sinh), _real(ops.cosh), _real(ops.tanh)
asinh, acosh, atanh = _real(ops.asinh), _real(ops.acosh), _real(ops.atanh)


def positive(x: Any, /) -> Tensor:
    return Tensor(value_of(x))


real = conj = positive


def imag(x: Any, /) -> Tensor:
    value = value_of(x)
    return Tensor(builder().full(value.shape, 0, value.dtype))


def square(x: Any, /) -> Tensor:
    return multiply(x, x)


def reciprocal(x: Any, /) -> Tensor:
    return divide(1, x)


def floats(*operands: Any) -> list[Tensor]:
    return [Tensor(value) for value in promoted(*operands, floating=True)]


def without_gradient(x: Tensor) -> Tensor:
    return Tensor(builder().emit(derivatives.stop_gradient, value_of(x)))


def root(x: Tensor) -> Tensor:
    """A square root whose gradient at zero is zero, as suits a length."""
    return where(x == 0, 0, sqrt(x))


def _logarithm(x: Any, base: int) -> Tensor:
    (value,) = promoted(x, floating=True)
    y = log(Tensor(builder().widen(value))) / math.log(base)
    # A power of the base must give a whole number, or floor and ceil would be off by one.
    error = round(y) - y
    near = abs(error) <= abs(y) * (2 * float(np.finfo(y.dtype).eps))
    return (y + without_gradient(where(near, error, 0))).astype(value.dtype)


def log2(x: Any, /) -> Tensor:
    return _logarithm(x, 2)


def log10(x: Any, /) -> Tensor:
    return _logarithm(x, 10)


def logaddexp(a: Any, b: Any, /) -> Tensor:
    x, y = floats(a, b)
    # One test chooses both terms, which keeps the gradient right at a tie.
    larger, smaller = where(x > y, x, y), where(x > y, y, x)
    # Equal infinities have no difference.
    gap = where((x == y) & isinf(x), 0, smaller - larger)
    return larger + log1p(exp(gap))


def trunc(x: Any, /) -> Tensor:
    return where(less(x, 0), ceil(x), floor(x))


def isnan(x: Any, /) -> Tensor:
    return not_equal(x, x)


def isinf(x: Any, /) -> Tensor:
    return logical_or(equal(x, math.inf), equal(x, -math.inf))


def isfinite(x: Any, /) -> Tensor:
    return logical_and(less(x, math.inf), greater(x, -math.inf))


def where(condition: Any, a: Any, b: Any, /) -> Tensor:
    return Tensor(builder().select(*aligned(value_of(condition, BOOL), *promoted(a, b))))


def clip(x: Any, /, min: Any = None, max: Any = None) -> Tensor:
    """It keeps the dtype, unless integers are given bounds that are floats."""
    result = given = positive(x)
    for limit, bound in ((maximum, min), (minimum, max)):
        if type(bound) is int and given.dtype in INTEGERS:
            bound = sorted([np.iinfo(given.dtype).min, bound, np.iinfo(given.dtype).max])[1]
        result = result if bound is None else limit(result, bound)
    if category(result.dtype) != category(given.dtype):
        return result
    if result.dtype != given.dtype and result.dtype in INTEGERS:
        result = clip(result, np.iinfo(given.dtype).min, np.iinfo(given.dtype).max)
    return result.astype(given.dtype)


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
    return root(var(x, axis=axis, correction=correction, keepdims=keepdims))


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
