"""Reductions, running totals and TopK."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorkiln import ops
from tensorkiln.formats.onnx.node import Node, reads
from tensorkiln.formats.onnx.rules.elementwise import as_real
from tensorkiln.formats.onnx.rules.shapes import distinct_axes, listed_axes, natural_sizes
from tensorkiln.ir import Dim, Value, dims
from tensorkiln.ir.types import F64, INTEGERS
from tensorkiln.ops import Builder

_PLAIN = {"ReduceSum": "sum", "ReduceProd": "prod", "ReduceMax": "max", "ReduceMin": "min"}


def _axes(node: Node, x: Value, axes: Value | None) -> list[int]:
    if listed := listed_axes(node, axes):
        return distinct_axes(node, listed)
    return [] if node.attr("noop_with_empty_axes", 0) else list(range(x.rank))


def _reduce(node: Node, b: Builder, combine: str, x: Value, axes: Value | None) -> Value:
    listed = _axes(node, x, axes)
    return b.reduce(combine, x, listed, keepdims=bool(node.attr("keepdims", 1))) if listed else x


@reads(*_PLAIN)
def reduce(node: Node, b: Builder, x: Value, axes: Value | None = None) -> Value:
    return _reduce(node, b, _PLAIN[node.op_type], x, axes)


@reads("ReduceMean")
def reduce_mean(node: Node, b: Builder, x: Value, axes: Value | None = None) -> Value:
    if not (listed := _axes(node, x, axes)):
        return x
    # A sum of integers may overflow where their mean does not.
    keepdims = bool(node.attr("keepdims", 1))
    if x.dtype in INTEGERS and x.dtype.itemsize == 8:
        return _long_mean(b, x, listed, keepdims)
    wide = b.cast(x, F64) if x.dtype in INTEGERS else x
    return b.cast(b.mean(wide, listed, keepdims=keepdims), x.dtype)


def _long_mean(b: Builder, x: Value, axes: Sequence[int], keepdims: bool) -> Value:
    """Exact, and rounded towards zero: quotients and remainders are summed apart."""
    count = b.tensor(dims.maximum(dims.product(x.shape[axis] for axis in axes), 1), x.dtype)
    whole, rest = (
        b.reduce("sum", part, axes, keepdims=keepdims)
        for part in (b.div(x, count), b.apply(ops.rem, x, count))
    )
    whole, rest = b.add(whole, b.div(rest, count)), b.apply(ops.rem, rest, count)
    down, up = b.and_(b.less(0, whole), b.less(rest, 0)), b.and_(b.less(whole, 0), b.less(0, rest))
    return b.add(b.sub(whole, b.cast(down, x.dtype)), b.cast(up, x.dtype))


@reads("ReduceL1")
def reduce_l1(node: Node, b: Builder, x: Value, axes: Value | None = None) -> Value:
    return _reduce(node, b, "sum", b.abs(x), axes)


@reads("ReduceSumSquare")
def reduce_sum_square(node: Node, b: Builder, x: Value, axes: Value | None = None) -> Value:
    wide = b.widen(x)
    return b.cast(_reduce(node, b, "sum", b.mul(wide, wide), axes), x.dtype)


@reads("ReduceL2")
def reduce_l2(node: Node, b: Builder, x: Value, axes: Value | None = None) -> Value:
    real = as_real(b, x)
    return b.cast(b.sqrt(_reduce(node, b, "sum", b.mul(real, real), axes)), x.dtype)


@reads("ReduceLogSum")
def reduce_log_sum(node: Node, b: Builder, x: Value, axes: Value | None = None) -> Value:
    return b.cast(b.log(_reduce(node, b, "sum", as_real(b, x), axes)), x.dtype)


@reads("ReduceLogSumExp")
def reduce_log_sum_exp(node: Node, b: Builder, x: Value, axes: Value | None = None) -> Value:
    if not (listed := _axes(node, x, axes)):
        return x
    real = as_real(b, x)
    peak = b.reduce("max", real, listed, keepdims=True)
    shift = b.select(b.less(b.abs(peak), math.inf), peak, 0)
    total = _reduce(node, b, "sum", b.exp(b.sub(real, shift)), axes)
    return b.cast(b.add(b.log(total), b.reshape(shift, total.shape)), x.dtype)


@reads("ArgMax", "ArgMin")
def arg_extreme(node: Node, b: Builder, x: Value) -> Value:
    axis, keepdims = node.axis(default=0), bool(node.attr("keepdims", 1))
    combine, last = node.op_type[3:].lower(), bool(node.attr("select_last_index", 0))
    result = b.emit(ops.arg_reduce, x, combine=combine, axes=[axis], keepdims=keepdims, last=last)
    b.require_at_least(x.size, result.size, f"axis {axis} is empty, so it has no {combine}imum")
    return result


@reads("CumSum", "CumProd")
def cumulative(node: Node, b: Builder, x: Value, along: Value) -> Value:
    (axis,) = node.axes([node.static_int(along)])
    combine, reverse = node.op_type[3:].lower(), node.attr("reverse", 0)
    x = b.flip(x, axis) if reverse else x
    if node.attr("exclusive", 0):
        pads = [(int(i == axis), 0) for i in range(x.rank)]
        x = b.slice_axis(b.pad(x, pads, int(combine == "prod")), axis, 0, x.shape[axis])
    x = b.emit(ops.cumulative, x, combine=combine, axis=axis)
    return b.flip(x, axis) if reverse else x


@reads("TopK")
def top_k(node: Node, b: Builder, x: Value, count: Value | None = None) -> Sequence[Value]:
    k: Dim = node.attr("k") if count is None else node.size(count)
    largest = bool(node.attr("largest", 1))
    return b.top_k(x, natural_sizes(b, [k])[0], node.axis(default=-1), largest=largest)
