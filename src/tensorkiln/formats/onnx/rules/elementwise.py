"""Arithmetic, logic, comparisons and casts."""

from __future__ import annotations

import functools
import math

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.onnx.fractions import whole_sizes
from tensorkiln.formats.onnx.node import Node, reads
from tensorkiln.formats.onnx.own_forms import PRODUCER
from tensorkiln.ir import DType, Value, dims
from tensorkiln.ir.types import BOOL, F16, F32, F64, FLOATS, I8, I32, I64, INTEGERS, U8
from tensorkiln.ops import Builder
from tensorkiln.ops.quantized import unpack_half

_UNARY = {
    "Abs": ops.abs_,
    "Neg": ops.neg,
    "Sign": ops.sign,
    "Not": ops.not_,
    "BitwiseNot": ops.not_,
}
_ROUNDING = {"Floor": ops.floor, "Ceil": ops.ceil, "Round": ops.round_}
_REAL = {
    "Sqrt": ops.sqrt,
    "Exp": ops.exp,
    "Expm1": ops.expm1,
    "Log": ops.log,
    "Log1p": ops.log1p,
    "Erf": ops.erf,
    "Sigmoid": ops.logistic,
    "Sin": ops.sin,
    "Cos": ops.cos,
    "Tan": ops.tan,
    "Asin": ops.asin,
    "Acos": ops.acos,
    "Atan": ops.atan,
    "Sinh": ops.sinh,
    "Cosh": ops.cosh,
    "Tanh": ops.tanh,
    "Asinh": ops.asinh,
    "Acosh": ops.acosh,
    "Atanh": ops.atanh,
}
_BINARY = {
    "Add": ops.add,
    "Sub": ops.sub,
    "Mul": ops.mul,
    "Div": ops.div,
    "And": ops.and_,
    "Or": ops.or_,
    "Xor": ops.xor,
    "BitwiseAnd": ops.and_,
    "BitwiseOr": ops.or_,
    "BitwiseXor": ops.xor,
    "Equal": ops.equal,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
}
_MIRRORED = {"Greater": ops.less, "GreaterOrEqual": ops.less_equal}
_VARIADIC = {"Sum": ops.add, "Max": ops.maximum, "Min": ops.minimum}


def as_real(b: Builder, x: Value) -> Value:
    """In a dtype in which the steps of a formula are not rounded to sixteen bits or to integers."""
    return b.cast(x, F64) if x.dtype in INTEGERS else b.widen(x)


@reads(*_UNARY)
def unary(node: Node, b: Builder, x: Value) -> Value:
    return b.apply(_UNARY[node.op_type], x)


@reads(*_ROUNDING)
def rounding(node: Node, b: Builder, x: Value) -> Value:
    return x if x.dtype in INTEGERS else b.apply(_ROUNDING[node.op_type], x)


@reads(*_REAL)
def real_function(node: Node, b: Builder, x: Value) -> Value:
    real = b.cast(x, F64) if x.dtype in INTEGERS else x
    return b.cast(b.apply(_REAL[node.op_type], real), x.dtype)


@reads("Reciprocal")
def reciprocal(node: Node, b: Builder, x: Value) -> Value:
    return b.div(1, x)


def _second_operand(node: Node, b: Builder, x: Value, y: Value) -> Value:
    # Before opset 7 the second operand could line up with any run of the first's axes.
    if node.opset < 7 and node.attr("broadcast", 0) and "axis" in node.attributes:
        return b.reshape(y, y.shape + (1,) * (x.rank - node.axis() - y.rank))
    return y


@reads(*_BINARY)
def binary(node: Node, b: Builder, x: Value, y: Value) -> Value:
    return b.apply(_BINARY[node.op_type], x, _second_operand(node, b, x, y))


@reads(*_MIRRORED)
def greater(node: Node, b: Builder, x: Value, y: Value) -> Value:
    return b.apply(_MIRRORED[node.op_type], _second_operand(node, b, x, y), x)


@reads(*_VARIADIC)
def variadic(node: Node, b: Builder, first: Value, *others: Value) -> Value:
    return functools.reduce(functools.partial(b.apply, _VARIADIC[node.op_type]), others, first)


@reads("Mean")
def mean_of_inputs(node: Node, b: Builder, first: Value, *others: Value) -> Value:
    total = functools.reduce(b.add, map(b.widen, others), b.widen(first))
    return b.cast(b.div(total, 1 + len(others)), first.dtype)


@reads("Pow")
def power(node: Node, b: Builder, x: Value, y: Value) -> Value:
    y = _second_operand(node, b, x, y)
    if x.dtype == y.dtype:
        return b.pow(x, y)
    if x.dtype in FLOATS:
        dtype = F64 if F64 in (x.dtype, y.dtype) else F32
    else:
        dtype = F64 if y.dtype in FLOATS else I64
    base, exponent = b.cast(x, dtype), b.cast(y, dtype)
    result = b.pow(base, exponent)
    may_be_negative = base.constant is None or np.signbit(base.constant).any()
    rounded = dtype in FLOATS and y.dtype in INTEGERS and not _is_exact_in(b, y, dtype)
    if rounded and may_be_negative:
        # Rounding makes a large exponent even. The reciprocal tells the sign of a zero.
        large = b.less_equal(_first_gap(dtype), b.abs(exponent))
        odd = b.not_equal(b.apply(ops.rem, y, 2), 0)
        negative = b.less(b.add(base, b.div(1, base)), 0)
        result = b.select(b.and_(b.and_(large, odd), negative), b.neg(result), result)
    return b.cast(result, x.dtype)


def _first_gap(dtype: DType) -> float:
    """From here on, a float holds only even numbers."""
    return 2 / float(np.finfo(dtype).eps)


def _is_exact_in(b: Builder, integers: Value, dtype: DType) -> bool:
    """Sizes are taken to be small, as they are wherever a model computes with them in floats."""
    limit = _first_gap(dtype)
    if (known := b.known_sizes(integers)) is None:
        return np.iinfo(integers.dtype).max <= limit
    return all(abs(number) <= limit for number in known if isinstance(number, int))


@reads("Mod")
def modulo(node: Node, b: Builder, x: Value, y: Value) -> Value:
    rest = b.apply(ops.rem, x, y)
    if node.attr("fmod", 0) or x.dtype.kind == "u" or (_natural(b, x) and _natural(b, y)):
        return rest
    negative, exact = b.less(y, 0), b.equal(rest, 0)
    moved = b.select(b.not_equal(b.less(rest, 0), negative), b.add(rest, y), rest)
    zero = b.select(negative, b.tensor(-0.0, x.dtype), 0) if x.dtype in FLOATS else 0
    return b.select(exact, zero, moved)


def _natural(b: Builder, x: Value) -> bool:
    sizes = b.known_sizes(x)
    return sizes is not None and all(dims.at_least(size, 0) for size in sizes)


@reads("BitShift")
def bit_shift(node: Node, b: Builder, x: Value, count: Value) -> Value:
    kind = node.choice("direction", {"LEFT": ops.shift_left, "RIGHT": ops.shift_right})
    return b.apply(kind, x, count)


@reads("IsNaN")
def is_nan(node: Node, b: Builder, x: Value) -> Value:
    return b.is_nan(x)


@reads("IsInf")
def is_inf(node: Node, b: Builder, x: Value) -> Value:
    positive, negative = node.attr("detect_positive", 1), node.attr("detect_negative", 1)
    if not positive and not negative:
        return b.full(x.shape, False, BOOL)
    return b.equal(b.abs(x) if positive and negative else x, math.inf if positive else -math.inf)


@reads("Where")
def where(node: Node, b: Builder, condition: Value, x: Value, y: Value) -> Value:
    return b.select(condition, x, y)


def convert(node: Node, b: Builder, x: Value, dtype: DType) -> Value:
    """A cast, which keeps sizes symbolic through float arithmetic that is exact."""
    if x.dtype in FLOATS and dtype in (I64, I32) and (sizes := whole_sizes(node, x)) is not None:
        return b.from_sizes(sizes, dtype)
    # A narrow value is held in a wider dtype. Its cast to that one must be a value of its own.
    return b.emit(ops.cast, x, dtype=dtype) if x in node.importer.narrow else b.cast(x, dtype)


@reads("Cast", since=6, narrow=True)
def cast(node: Node, b: Builder, x: Value) -> Value:
    dtype = node.dtype("to")
    is_own = node.importer.model.metadata["onnx"]["producer_name"] == PRODUCER
    if is_own and dtype == F32 and x.constant is not None:
        # These are narrow weights, which folding would leave four times the size.
        if x.dtype in (I8, U8):
            steps = b.constant(x.constant)
            return b.emit(ops.dequantize, steps, b.tensor(1, F32), b.tensor(0, x.dtype))
        if x.dtype == F16:
            return b.emit(unpack_half, x)
    return convert(node, b, x, dtype)


@reads("CastLike")
def cast_like(node: Node, b: Builder, x: Value, like: Value) -> Value:
    return convert(node, b, x, like.dtype)


@reads("BitCast")
def bit_cast(node: Node, b: Builder, x: Value) -> Value:
    dtype = node.dtype("to")
    if x.dtype == dtype:
        return x
    bits = b.cast(x, U8) if x.dtype == BOOL else x
    return b.cast(b.emit(ops.bitcast, bits, dtype=U8 if dtype == BOOL else dtype), dtype)


@reads("Clip", until=10)
def clip_by_attributes(node: Node, b: Builder, x: Value) -> Value:
    # The default bounds are the largest floats, so infinities are clipped too.
    largest = float.fromhex("0x1.fffffep127")
    return b.clamp(x, node.attr("min", -largest), node.attr("max", largest))


@reads("Clip", since=11)
def clip(
    node: Node, b: Builder, x: Value, low: Value | None = None, high: Value | None = None
) -> Value:
    x = x if low is None else b.maximum(x, b.reshape(low, ()))
    return x if high is None else b.minimum(x, b.reshape(high, ()))
