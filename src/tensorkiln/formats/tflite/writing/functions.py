"""Elementwise functions that TFLite has no kernel for, from those that it has."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.tflite.writing.elementwise import builtin
from tensorkiln.formats.tflite.writing.lowering import Built, Lowering, form, held, scalar
from tensorkiln.ir import Op, OpKind, TensorType, Value
from tensorkiln.ir.types import BOOL, F32, I32, I64, INTEGERS

# Abramowitz and Stegun, formula 7.1.26: within 1.5e-7.
_ERF_SCALE = 0.3275911
_ERF_TAIL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)
_ERF_SERIES = [
    2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(5, -1, -1)
]
# Beyond this, one is lost beside a square in float32.
_LARGE = 1e4


def _polynomial(b: Lowering, x: Value, coefficients: Sequence[float]) -> Value:
    total = b.add(b.mul(x, coefficients[0]), coefficients[1])
    for coefficient in coefficients[2:]:
        total = b.add(b.mul(total, x), coefficient)
    return total


def _signed_like(b: Lowering, x: Value, magnitude: Value) -> Value:
    return b.select(b.less(x, 0), b.neg(magnitude), magnitude)


def _erf(b: Lowering, x: Value) -> Value:
    size, square = b.abs(x), b.mul(x, x)
    tail = _polynomial(b, b.div(1, b.add(b.mul(size, _ERF_SCALE), 1)), _ERF_TAIL)
    far = _signed_like(b, x, b.sub(1, b.mul(tail, b.exp(b.neg(square)))))
    return b.select(b.less(size, 0.5), b.mul(x, _polynomial(b, square, _ERF_SERIES)), far)


def _expm1(b: Lowering, x: Value) -> Value:
    half = b.tanh(b.mul(x, 0.5))
    near = b.div(b.add(half, half), b.sub(1, half))
    return b.select(b.less(b.abs(x), 0.5), near, b.sub(b.exp(x), 1))


def _log1p(b: Lowering, x: Value) -> Value:
    # Twice the series of atanh, which keeps what adding one would round away.
    z = b.div(x, b.add(x, 2))
    near = b.mul(z, _polynomial(b, b.mul(z, z), [2 / 9, 2 / 7, 2 / 5, 2 / 3, 2]))
    return b.select(b.less(b.abs(x), 0.25), near, b.log(b.add(x, 1)))


def _angle(b: Lowering, y: Value, x: Value) -> Value:
    return builtin(b, "ATAN2", y.dtype, y, x)


def _other_leg(b: Lowering, x: Value) -> Value:
    return b.sqrt(b.mul(b.sub(1, x), b.add(x, 1)))


def _cosh(b: Lowering, x: Value) -> Value:
    half = b.exp(b.sub(b.abs(x), math.log(2)))
    return b.add(half, b.div(0.25, half))


def _log_beyond_large(b: Lowering, x: Value, excess: Value) -> Value:
    return b.select(b.less(x, _LARGE), _log1p(b, excess), b.add(b.log(x), math.log(2)))


def _asinh(b: Lowering, x: Value) -> Value:
    size, square = b.abs(x), b.mul(x, x)
    excess = b.add(size, b.div(square, b.add(b.sqrt(b.add(square, 1)), 1)))
    return _signed_like(b, x, _log_beyond_large(b, size, excess))


def _acosh(b: Lowering, x: Value) -> Value:
    above = b.sub(x, 1)
    return _log_beyond_large(b, x, b.add(above, b.mul(b.sqrt(above), b.sqrt(b.add(x, 1)))))


_FUNCTIONS: dict[OpKind, Callable[[Lowering, Value], Value]] = {
    ops.erf: _erf,
    ops.expm1: _expm1,
    ops.log1p: _log1p,
    ops.tan: lambda b, x: b.div(b.apply(ops.sin, x), b.apply(ops.cos, x)),
    ops.atan: lambda b, x: _angle(b, x, b.full(x.shape, 1, x.dtype)),
    ops.asin: lambda b, x: _angle(b, x, _other_leg(b, x)),
    ops.acos: lambda b, x: _angle(b, _other_leg(b, x), x),
    ops.cosh: _cosh,
    ops.sinh: lambda b, x: b.mul(b.tanh(x), _cosh(b, x)),
    ops.asinh: _asinh,
    ops.acosh: _acosh,
    ops.atanh: lambda b, x: b.mul(b.sub(_log1p(b, x), _log1p(b, b.neg(x))), 0.5),
    ops.abs_: lambda b, x: b.maximum(x, b.neg(x)) if x.dtype.kind != "u" else x,
    ops.sign: lambda b, x: b.sub(b.cast(b.less(0, x), x.dtype), b.cast(b.less(x, 0), x.dtype)),
}


@form(*_FUNCTIONS)
def function(op: Op, b: Lowering) -> Built:
    (x,) = op.operands
    wide = x if x.dtype in INTEGERS else _as_held(b, x)
    return _FUNCTIONS[op.kind](b, wide)


def _as_held(b: Lowering, x: Value) -> Value:
    return b.alias(x, TensorType(held(x.dtype), x.shape))


def _wrapped(b: Lowering, x: Value, op: Op) -> Value:
    return b.narrowed(b.alias(x, TensorType(op.result.dtype, x.shape)))


def _floor_mod(b: Lowering, x: Value, y: Value) -> Value:
    return builtin(b, "FLOOR_MOD", x.dtype, x, y)


@form(ops.rem)
def remainder(op: Op, b: Lowering) -> Built:
    x, y = (_as_held(b, value) for value in op.operands)
    # FLOOR_MOD's result has the sign of its divisor.
    return _floor_mod(b, x, _signed_like(b, x, b.abs(y)))


@form(ops.div)
def long_division(op: Op, b: Lowering) -> Built:
    """No kernel divides int64. Each float32 estimate settles 21 more bits of the quotient."""
    if held(op.result.dtype) != I64:
        return None
    x, y = (_as_held(b, value) for value in op.operands)
    rest, divisor = b.sub(x, b.apply(ops.rem, x, y)), b.cast(y, F32)
    quotient = b.constant(0, I64)
    for _ in range(3):
        estimate = b.apply(ops.round_, b.div(b.cast(rest, F32), divisor))
        step = b.cast(b.clamp(estimate, -(2.0**63), 2.0**63 - 2.0**39), I64)
        quotient, rest = b.add(quotient, step), b.sub(rest, b.mul(step, y))
    return quotient


@form(ops.pow_)
def integer_power(op: Op, b: Lowering) -> Built:
    if op.result.dtype not in INTEGERS:
        return None
    x, power = (_as_held(b, value) for value in op.operands)
    known = scalar(op.operands[1])
    # By squaring. A power above 63 overflows unless the base is 0, 1 or -1: only parity matters.
    odd = _floor_mod(b, power, b.constant(2, x.dtype))
    count = b.cast(b.select(b.less(power, 0), odd, b.minimum(power, b.add(odd, 126))), I32)
    result, factor = b.full(op.result.shape, 1, x.dtype), x
    for bit in range(7 if known is None or known < 0 else min(int(known).bit_length(), 7)):
        wanted = b.less_equal(1 << bit, _floor_mod(b, count, b.constant(2 << bit, I32)))
        result, factor = b.select(wanted, b.mul(result, factor), result), b.mul(factor, factor)
    fraction = b.and_(b.less(power, 0), b.not_equal(b.abs(x), 1))
    return _wrapped(b, b.select(fraction, 0, result), op)


@form(ops.not_)
def complement(op: Op, b: Lowering) -> Built:
    (x,) = op.operands
    return None if x.dtype == BOOL else _wrapped(b, b.sub(-1, _as_held(b, x)), op)


@form(ops.and_, ops.or_, ops.xor)
def bitwise(op: Op, b: Lowering) -> Built:
    """TFLite has only the exclusive or, and only of 32 bits."""
    dtype, shape = held(op.result.dtype), op.result.shape
    if dtype == BOOL or (dtype == I32 and op.kind is ops.xor):
        return None
    x, y = (_as_held(b, value) for value in op.operands)
    if dtype == I64:
        pairs = TensorType(I32, (op.result.size, 2))
        flat = (b.reshape(b.broadcast(value, shape), [op.result.size]) for value in (x, y))
        halves = b.emit(op.kind, *(b.op("BITCAST", pairs, value) for value in flat))
        return b.reshape(b.op("BITCAST", TensorType(I64, pairs.shape[:1]), halves), shape)
    # x + y is (x ^ y) + 2 * (x & y). Halving the terms first keeps the top bit.
    two, either = b.constant(2, I32), b.apply(ops.xor, x, y)
    p, q, r = (b.div(b.sub(value, _floor_mod(b, value, two)), 2) for value in (x, y, either))
    both = b.add(b.sub(b.add(p, q), r), b.mul(_floor_mod(b, x, two), _floor_mod(b, y, two)))
    return both if op.kind is ops.and_ else b.add(both, either)


@form(ops.shift_left, ops.shift_right)
def shift(op: Op, b: Lowering) -> Built:
    x, count = (b.cast(value, I64) for value in op.operands)
    count = b.select(b.less(count, 0), 64, b.minimum(count, 64))
    powers = np.append(np.left_shift(np.int64(1), np.arange(64)), 0)
    if op.kind is ops.shift_left:
        return b.cast(b.mul(x, b.gather(b.constant(powers), count, 0)), op.result.dtype)
    divisor = b.gather(b.constant(powers), b.minimum(count, 62), 0)
    quotient = b.div(b.sub(x, _floor_mod(b, x, divisor)), divisor)
    sign = b.neg(b.cast(b.less(x, 0), I64))
    return b.cast(b.select(b.less(62, count), sign, quotient), op.result.dtype)
