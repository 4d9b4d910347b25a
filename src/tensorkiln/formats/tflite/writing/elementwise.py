"""Forms of elementwise ops, and the activations that TFLite has ops for."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.tflite.writing.lowering import (
    MAX_RANK,
    Built,
    Lowering,
    beside,
    form,
    held,
    scalar,
)
from tensorkiln.formats.tflite.writing.weights import is_stored
from tensorkiln.ir import DType, Op, OpKind, TensorType, Value, dims
from tensorkiln.ir.types import BOOL, F32, I32, I64, INTEGERS

_FLOAT, _SHORT, _NUMBER, _BOOL = (F32,), (F32, I32), (F32, I32, I64), (BOOL,)
_BUILTINS: list[tuple[OpKind, str, tuple[DType, ...]]] = [
    (ops.neg, "NEG", _NUMBER),
    (ops.abs_, "ABS", _SHORT),
    (ops.sign, "SIGN", _FLOAT),
    (ops.floor, "FLOOR", _FLOAT),
    (ops.ceil, "CEIL", _FLOAT),
    (ops.round_, "ROUND", _FLOAT),
    (ops.sqrt, "SQRT", _FLOAT),
    (ops.exp, "EXP", _FLOAT),
    (ops.log, "LOG", _FLOAT),
    (ops.tanh, "TANH", _FLOAT),
    (ops.logistic, "LOGISTIC", _FLOAT),
    (ops.sin, "SIN", _FLOAT),
    (ops.cos, "COS", _FLOAT),
    (ops.add, "ADD", _NUMBER),
    (ops.sub, "SUB", _NUMBER),
    (ops.mul, "MUL", _NUMBER),
    (ops.div, "DIV", _SHORT),
    (ops.pow_, "POW", _FLOAT),
    (ops.maximum, "MAXIMUM", _NUMBER),
    (ops.minimum, "MINIMUM", _NUMBER),
    (ops.maximum, "LOGICAL_OR", _BOOL),
    (ops.minimum, "LOGICAL_AND", _BOOL),
    (ops.not_, "LOGICAL_NOT", _BOOL),
    (ops.and_, "LOGICAL_AND", _BOOL),
    (ops.or_, "LOGICAL_OR", _BOOL),
    (ops.xor, "NOT_EQUAL", _BOOL),
    (ops.xor, "BITWISE_XOR", (I32,)),
    (ops.equal, "EQUAL", _NUMBER + _BOOL),
    (ops.not_equal, "NOT_EQUAL", _NUMBER + _BOOL),
    (ops.less, "LESS", _NUMBER),
    (ops.less_equal, "LESS_EQUAL", _NUMBER),
    (ops.select, "SELECT_V2", _NUMBER + _BOOL),
]
_NAMES = {(kind, dtype): name for kind, name, dtypes in _BUILTINS for dtype in dtypes}
_KINDS = dict.fromkeys(kind for kind, _ in _NAMES)
_MAY_OVERFLOW = (ops.neg, ops.abs_, ops.add, ops.sub, ops.mul, ops.div)
_CLAMPS = {(0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}


def builtin(b: Lowering, name: str, dtype: DType, *operands: Value, **options: Any) -> Value:
    """A builtin that broadcasts, on operands of any rank."""
    shape = b.broadcast_shape(*(x.shape for x in operands))
    if len(shape) <= MAX_RANK:
        return b.op(name, TensorType(dtype, shape), *operands, **options)
    long = [axis for axis, size in enumerate(shape) if size != 1]
    runs = itertools.groupby(long, lambda a: [x.shape[a] == 1 for x in operands if x.rank])
    groups = [list(run) for _, run in runs]
    if len(groups) > MAX_RANK:
        operands, groups = tuple(b.broadcast(x, shape) if x.rank else x for x in operands), [long]
    joined = [
        b.reshape(x, [dims.product(x.shape[a] for a in group) for group in groups]) if x.rank else x
        for x in operands
    ]
    return b.reshape(builtin(b, name, dtype, *joined, **options), shape)


def _is_float(op: Op) -> bool:
    return held(op.result.dtype) == F32


def _clamped(b: Lowering, op: Op | None, low: float, high: float) -> Value | None:
    if op is None:
        return None
    if op.kind is ops.minimum:
        x = beside(op, high)
        return x and beside(b.made_by(x, ops.maximum), low)
    x = beside(op, low)
    return x and beside(b.made_by(x, ops.minimum), high)


@form(ops.minimum, ops.maximum)
def clamp(op: Op, b: Lowering) -> Built:
    for (low, high), name in _CLAMPS.items():
        if _is_float(op) and (x := _clamped(b, op, low, high)):
            return builtin(b, name, x.dtype, x)
    return None


@form(ops.maximum)
def relu(op: Op, b: Lowering) -> Built:
    x = beside(op, 0)
    return builtin(b, "RELU", x.dtype, x) if x and _is_float(op) else None


@form(ops.mul)
def hard_swish(op: Op, b: Lowering) -> Built:
    for x, gate in (op.operands, op.operands[::-1]) if _is_float(op) else ():
        line = _clamped(b, b.made_by(gate, ops.minimum, ops.maximum), 0, 1)
        slope = line and beside(b.made_by(line, ops.add), 0.5)
        if slope and beside(b.made_by(slope, ops.mul), 1 / 6) is x:
            return builtin(b, "HARD_SWISH", x.dtype, x)
    return None


def _below_zero(op: Op, b: Lowering) -> Value | None:
    """For a select that keeps `x` where it is not negative, what it gives elsewhere."""
    condition, negative, x = op.operands
    test = b.made_by(condition, ops.less)
    fits = test and test.operands[0] is x and scalar(test.operands[1]) == 0
    return negative if fits and _is_float(op) and x.shape == op.result.shape else None


def _slope(op: Op, b: Lowering) -> Value | None:
    negative, x = _below_zero(op, b), op.operands[2]
    product = b.made_by(negative, ops.mul) if negative else None
    if product is None or x not in product.operands:
        return None
    return product.operands[1 - product.operands.index(x)]


@form(ops.select)
def leaky_relu(op: Op, b: Lowering) -> Built:
    slope, x = _slope(op, b), op.operands[2]
    if slope is None or (slope.constant is None and not (slope.rank and is_stored(slope.op))):
        return None
    if (alpha := scalar(slope)) is not None:
        return builtin(b, "LEAKY_RELU", x.dtype, x, alpha=alpha)
    if x.rank > MAX_RANK:
        return None
    return b.op("PRELU", x, x, b.squeeze(slope, [0]) if slope.shape[0] == 1 else slope)


@form(ops.select)
def leaky_relu_by_extremes(op: Op, b: Lowering) -> Built:
    slope, x = _slope(op, b), op.operands[2]
    return slope and b.add(b.maximum(x, 0), b.mul(b.minimum(x, 0), slope))


@form(ops.select)
def elu(op: Op, b: Lowering) -> Built:
    negative, x = _below_zero(op, b), op.operands[2]
    curve = negative and b.made_by(beside(b.made_by(negative, ops.mul), 1) or negative, ops.expm1)
    return builtin(b, "ELU", x.dtype, x) if curve and curve.operands[0] is x else None


@form(ops.div)
def reciprocal_root(op: Op, b: Lowering) -> Built:
    root = b.made_by(op.operands[1], ops.sqrt)
    if root and scalar(op.operands[0]) == 1 and root.result.shape == op.result.shape:
        return builtin(b, "RSQRT", op.result.dtype, *root.operands)
    return None


@form(ops.pow_)
def square(op: Op, b: Lowering) -> Built:
    x, power = op.operands
    return b.mul(x, x) if scalar(power) == 2 and x.shape == op.result.shape else None


@form(ops.gelu)
def gelu(op: Op, b: Lowering) -> Built:
    return builtin(b, "GELU", op.result.dtype, *op.operands, approximate=bool(op.approximate))


@form(*_KINDS)
def direct(op: Op, b: Lowering) -> Built:
    dtype = op.operands[-1].dtype
    if (name := _NAMES.get((op.kind, held(dtype)))) is None:
        return None
    result = builtin(b, name, op.result.dtype, *op.operands)
    return b.narrowed(result) if dtype in INTEGERS and op.kind in _MAY_OVERFLOW else result


@form(ops.select)
def select_by_arithmetic(op: Op, b: Lowering) -> Built:
    """TFLite Micro selects no int32."""
    condition, x, y = op.operands
    if x.dtype != I32:
        return None
    chosen = b.cast(condition, I32)
    return b.add(b.mul(x, chosen), b.mul(y, b.sub(1, chosen)))


@form(ops.less, ops.less_equal)
def order_of_bools(op: Op, b: Lowering) -> Built:
    if op.operands[0].dtype != BOOL:
        return None
    return b.emit(op.kind, *(b.cast(x, I32) for x in op.operands))


@form(ops.neg)
def negate_by_product(op: Op, b: Lowering) -> Built:
    return b.mul(op.operands[0], -1) if _is_float(op) else None


@form(ops.cast)
def cast(op: Op, b: Lowering) -> Built:
    (x,), like = op.operands, TensorType(op.dtype, op.result.shape)
    if op.dtype == BOOL:
        return b.not_equal(x, 0) if x.dtype != BOOL else x
    result = b.alias(x, like) if held(x.dtype) == held(op.dtype) else b.op("CAST", like, x)
    return result if np.can_cast(x.dtype, op.dtype) else b.narrowed(result)


@form(ops.bitcast)
def bitcast(op: Op, b: Lowering) -> Built:
    (x,) = op.operands
    result = b.fresh(TensorType(op.dtype, x.shape), op.dtype)
    if any(dtype.kind == "f" and dtype.itemsize == 8 for dtype in (x.dtype, op.dtype)):
        return None
    b.append("BITCAST", [b.stored_as(x, x.dtype)], [result])
    return b.stored_as(result, held(op.dtype))
