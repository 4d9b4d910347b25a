"""Functions that work element by element."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorkiln import ops
from tensorkiln.ir import OpKind
from tensorkiln.ir.types import BOOL, FLOATS, INTEGERS
from tensorkiln.ops import derivatives
from tensorkiln.tracing.context import builder
from tensorkiln.tracing.dtypes import category
from tensorkiln.tracing.operands import aligned, promoted, value_of
from tensorkiln.tracing.tensor import Function, Tensor, comparison, elementwise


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
