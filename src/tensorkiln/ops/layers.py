"""Composites for the layers that most networks share."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from tensorkiln.ir import Op, TensorType, Value, dims
from tensorkiln.ir.types import BOOL, FLOATS, I64
from tensorkiln.ops import elementwise as ew
from tensorkiln.ops.define import common_dtype, common_shape, composite, expect, expect_axes
from tensorkiln.ops.reduction import reduced_type, windowed_type

if TYPE_CHECKING:
    from tensorkiln.ops.builder import Builder


def _over_axes(op: Op) -> TensorType:
    """The first operand's type; the others stretch to it."""
    x = op.operands[0]
    expect_axes(op.attrs.get("axes", ()), x.rank)
    shape = common_shape([value.shape for value in op.operands])
    expect(shape == x.shape, f"the parameters do not fit {x.type}")
    return TensorType(common_dtype(op.operands, FLOATS), shape)


@composite(reduced_type)
def mean(op: Op, b: Builder) -> Value:
    x = b.widen(op.operands[0])
    count = dims.product(x.shape[axis] for axis in op.axes)
    total = b.reduce("sum", x, op.axes, keepdims=op.keepdims)
    return b.cast(b.div(total, count), op.result.dtype)


def _arg_reduce_type(op: Op) -> TensorType:
    expect(len(op.axes) == 1 and op.combine in ("max", "min"), "finds an extreme along one axis")
    return TensorType(I64, reduced_type(op).shape)


@composite(_arg_reduce_type)
def arg_reduce(op: Op, b: Builder) -> Value:
    """The position of the first extreme, or the `last`. NaN is the most extreme."""
    (x,), (axis,) = op.operands, op.axes
    found = b.equal(x, b.reduce(op.combine, x, op.axes, keepdims=True))
    if x.dtype in FLOATS:
        found = b.emit(ew.or_, found, b.is_nan(x))
    positions = b.along(b.iota(x.shape[axis]), axis, x.rank)
    candidates = b.select(found, positions, -1 if op.last else x.shape[axis])
    return b.reduce("max" if op.last else "min", candidates, op.axes, keepdims=op.keepdims)


@composite(_over_axes)
def softmax(op: Op, b: Builder) -> Value:
    x = b.widen(op.operands[0])
    weights = b.exp(b.sub(x, b.reduce("max", x, op.axes, keepdims=True)))
    scale = b.div(1, b.reduce("sum", weights, op.axes, keepdims=True))
    return b.cast(b.mul(weights, scale), op.result.dtype)


@composite(_over_axes)
def log_softmax(op: Op, b: Builder) -> Value:
    x = b.widen(op.operands[0])
    shifted = b.sub(x, b.reduce("max", x, op.axes, keepdims=True))
    # Beside the largest term, which is one, a tiny sum of the others would be rounded away.
    largest = b.equal(shifted, 0)
    others = b.reduce("sum", b.select(largest, 0, b.exp(shifted)), op.axes, keepdims=True)
    ties = b.sub(b.reduce("sum", b.cast(largest, x.dtype), op.axes, keepdims=True), 1)
    return b.cast(b.sub(shifted, b.emit(ew.log1p, b.add(others, ties))), op.result.dtype)


def _unit_power(op: Op, b: Builder, x: Value) -> Value:
    power = b.mean(b.mul(x, x), op.axes, keepdims=True)
    return b.mul(x, b.div(1, b.sqrt(b.add(power, op.epsilon))))


@composite(_over_axes)
def layer_norm(op: Op, b: Builder) -> Value:
    """Of `(x, scale, bias)`, over any `axes`: so also instance and group norm."""
    x, scale, bias = map(b.widen, op.operands)
    normal = _unit_power(op, b, b.sub(x, b.mean(x, op.axes, keepdims=True)))
    return b.cast(b.add(b.mul(normal, scale), bias), op.result.dtype)


@composite(_over_axes)
def rms_norm(op: Op, b: Builder) -> Value:
    x, scale = map(b.widen, op.operands)
    return b.cast(b.mul(_unit_power(op, b, x), scale), op.result.dtype)


@composite(_over_axes, elementwise=True)
def batch_norm(op: Op, b: Builder) -> Value:
    """Of `(x, scale, bias, mean, variance)`, with fixed statistics that stretch to `x`."""
    x, scale, bias, centre, variance = map(b.widen, op.operands)
    factor = b.div(scale, b.sqrt(b.add(variance, op.epsilon)))
    return b.cast(b.add(b.mul(b.sub(x, centre), factor), bias), op.result.dtype)


@composite(_over_axes, elementwise=True)
def gelu(op: Op, b: Builder) -> Value:
    x = b.widen(op.operands[0])
    if op.approximate:
        root = math.sqrt(2 / math.pi)
        gate = b.tanh(b.mul(x, b.add(b.mul(b.mul(x, x), 0.044715 * root), root)))
    else:
        gate = b.emit(ew.erf, b.mul(x, math.sqrt(0.5)))
    return b.cast(b.mul(b.mul(x, 0.5), b.add(gate, 1)), op.result.dtype)


@composite(windowed_type)
def average_pool(op: Op, b: Builder) -> Value:
    """`counted` holds, for each axis, how much of the low and high `pads` the divisor counts."""
    x = b.widen(op.operands[0])
    total = b.reduce_window("sum", x, op.window, op.strides, op.dilations, op.pads)
    if op.counted == op.pads:
        return b.cast(b.div(total, dims.product(op.window)), op.result.dtype)
    shape, pads = [], []
    for size, k, stride, (low, high), (before, after) in zip(
        x.shape, op.window, op.strides, op.pads, op.counted, strict=True
    ):
        shape.append(1 if (k, stride, low, high) == (1, 1, 0, 0) else size + before + after)
        pads.append((low - before, high - after))
    ones = b.full(shape, 1, x.dtype)
    counts = b.reduce_window("sum", ones, op.window, op.strides, op.dilations, pads)
    return b.cast(b.div(total, counts), op.result.dtype)


def _attention_type(op: Op) -> TensorType:
    q, k, v, *masks = op.operands
    fits = q.rank == k.rank == v.rank >= 2
    if not fits or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        expect(False, f"queries {q.type}, keys {k.type} and values {v.type} do not fit")
    batch = common_shape([x.shape[:-2] for x in (q, k, v)])
    scores = (*batch, q.shape[-2], k.shape[-2])
    expect(common_shape([scores, *(m.shape for m in masks)]) == scores, "a mask is too large")
    dtype = common_dtype([q, k, v, *(mask for mask in masks if mask.dtype != BOOL)], FLOATS)
    return TensorType(dtype, (*batch, q.shape[-2], v.shape[-1]))


@composite(_attention_type)
def attention(op: Op, b: Builder) -> Value:
    """Of `(queries, keys, values, *masks)`, the first three as [..., positions, depth].

    Masks apply in order to the scores times `scale`: a float one is added, and a bool one puts
    `fill` where it is false. A row whose scores are all minus infinity gives NaN; with
    `nan_to_zero` any row whose softmax is NaN has weights of zero.
    """
    q, k, v, *masks = map(b.widen, op.operands)
    scores = b.mul(b.matmul(q, b.swap_axes(k, k.rank - 2, k.rank - 1)), op.scale)
    for mask in masks:
        scores = b.select(mask, scores, op.fill) if mask.dtype == BOOL else b.add(scores, mask)
    weights = b.softmax(scores, [scores.rank - 1])
    if op.nan_to_zero:
        weights = b.select(b.is_nan(weights), 0, weights)
    return b.cast(b.matmul(weights, v), op.result.dtype)
