"""Primitives that work element by element.

Operands have one rank, or are scalars; a size of one stretches. Integers wrap around, `div` and
`rem` round towards zero as in C, and `maximum` and `minimum` propagate NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from tensorkiln.errors import division_error
from tensorkiln.ir import Array, DType, Op, OpKind, TensorType
from tensorkiln.ir.types import BOOL, F64, FLOATS, INTEGERS, NUMBERS
from tensorkiln.ops.define import (
    TypeRule,
    common_dtype,
    common_shape,
    expect,
    primitive,
    register,
    widened,
)

BITS = INTEGERS | {BOOL}
ANY = NUMBERS | {BOOL}


def elementwise_type(
    arity: int, allowed: Collection[DType], result: DType | None = None
) -> TypeRule:
    def infer(op: Op) -> TensorType:
        expect(len(op.operands) == arity, f"takes {arity} operands")
        dtype = common_dtype(op.operands, allowed)
        shape = common_shape([value.shape for value in op.operands])
        return TensorType(dtype if result is None else result, shape)

    return infer


def _define(
    name: str,
    arity: int,
    allowed: Collection[DType],
    function: Callable[..., Any],
    result: DType | None = None,
) -> OpKind:
    def evaluate(op: Op, *arrays: Array) -> Any:
        return function(*map(widened, arrays))

    return register(OpKind(name, elementwise_type(arity, allowed, result), evaluate, None, True))


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), F64, x.size).reshape(x.shape)


def _logistic(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    result: Array = np.where(x < 0, small, 1) / (1 + small)
    return result


def _power(x: Array, y: Array) -> Array:
    if x.dtype in FLOATS:
        return np.asarray(np.power(x, y))
    # A negative power is a fraction, which truncates to zero unless the base is 1 or -1.
    return np.where(y < 0, (np.abs(x) == 1) * np.power(x, y & 1), np.power(x, np.maximum(y, 0)))


neg = _define("neg", 1, NUMBERS, np.negative)
abs_ = _define("abs", 1, NUMBERS, np.abs)
sign = _define("sign", 1, NUMBERS, np.sign)
floor = _define("floor", 1, FLOATS, np.floor)
ceil = _define("ceil", 1, FLOATS, np.ceil)
round_ = _define("round", 1, FLOATS, np.rint)  # ties go to even
sqrt = _define("sqrt", 1, FLOATS, np.sqrt)
exp = _define("exp", 1, FLOATS, np.exp)
expm1 = _define("expm1", 1, FLOATS, np.expm1)
log = _define("log", 1, FLOATS, np.log)
log1p = _define("log1p", 1, FLOATS, np.log1p)
tanh = _define("tanh", 1, FLOATS, np.tanh)
erf = _define("erf", 1, FLOATS, _erf)
logistic = _define("logistic", 1, FLOATS, _logistic)
sin = _define("sin", 1, FLOATS, np.sin)
cos = _define("cos", 1, FLOATS, np.cos)
tan = _define("tan", 1, FLOATS, np.tan)
asin = _define("asin", 1, FLOATS, np.arcsin)
acos = _define("acos", 1, FLOATS, np.arccos)
atan = _define("atan", 1, FLOATS, np.arctan)
sinh = _define("sinh", 1, FLOATS, np.sinh)
cosh = _define("cosh", 1, FLOATS, np.cosh)
asinh = _define("asinh", 1, FLOATS, np.arcsinh)
acosh = _define("acosh", 1, FLOATS, np.arccosh)
atanh = _define("atanh", 1, FLOATS, np.arctanh)
not_ = _define("not", 1, BITS, np.invert)

add = _define("add", 2, NUMBERS, np.add)
sub = _define("sub", 2, NUMBERS, np.subtract)
mul = _define("mul", 2, NUMBERS, np.multiply)
pow_ = _define("pow", 2, NUMBERS, _power)
maximum = _define("maximum", 2, ANY, np.maximum)
minimum = _define("minimum", 2, ANY, np.minimum)
and_ = _define("and", 2, BITS, np.bitwise_and)
or_ = _define("or", 2, BITS, np.bitwise_or)
xor = _define("xor", 2, BITS, np.bitwise_xor)
# A count that is negative, or not below the width, shifts every bit out.
shift_left = _define("shift_left", 2, INTEGERS, np.left_shift)
shift_right = _define("shift_right", 2, INTEGERS, np.right_shift)

equal = _define("equal", 2, ANY, np.equal, BOOL)
not_equal = _define("not_equal", 2, ANY, np.not_equal, BOOL)
less = _define("less", 2, ANY, np.less, BOOL)
less_equal = _define("less_equal", 2, ANY, np.less_equal, BOOL)


def _refuse_zero_divisor(op: Op, x: Array, y: Array) -> None:
    if x.dtype in INTEGERS and x.size and not y.all():
        raise division_error(op.label)


@primitive(elementwise_type(2, NUMBERS), elementwise=True)
def div(op: Op, x: Array, y: Array) -> Any:
    _refuse_zero_divisor(op, x, y)
    return widened(x) / widened(y) if x.dtype in FLOATS else (x - np.fmod(x, y)) // y


@primitive(elementwise_type(2, NUMBERS), elementwise=True)
def rem(op: Op, x: Array, y: Array) -> Any:
    _refuse_zero_divisor(op, x, y)
    return np.fmod(widened(x), widened(y))


def _select_type(op: Op) -> TensorType:
    condition, if_true, if_false = op.operands
    expect(condition.dtype == BOOL, "the condition must be bool")
    shape = common_shape([value.shape for value in op.operands])
    return TensorType(common_dtype([if_true, if_false]), shape)


@primitive(_select_type, elementwise=True)
def select(op: Op, condition: Array, if_true: Array, if_false: Array) -> Array:
    return np.where(condition, if_true, if_false)


@primitive(lambda op: TensorType(op.dtype, op.operands[0].shape), elementwise=True)
def cast(op: Op, x: Array) -> Array:
    """A float becomes an integer by truncating and saturating; NaN becomes zero."""
    if x.dtype not in FLOATS or op.dtype not in INTEGERS:
        return widened(x).astype(op.dtype)
    limits = np.iinfo(op.dtype)
    wide = np.nan_to_num(x.astype(F64))
    above = wide >= float(limits.max + 1)
    inside = np.where(above, 0, np.maximum(wide, limits.min)).astype(op.dtype)
    return np.where(above, np.array(limits.max, op.dtype), inside)


def _bitcast_type(op: Op) -> TensorType:
    (x,) = op.operands
    fits = x.dtype.itemsize == op.dtype.itemsize and BOOL not in (x.dtype, op.dtype)
    expect(fits, f"{x.dtype.name} cannot be read as {op.dtype.name}")
    return TensorType(op.dtype, x.shape)


@primitive(_bitcast_type, elementwise=True)
def bitcast(op: Op, x: Array) -> Array:
    return np.asarray(x.view(op.dtype))
