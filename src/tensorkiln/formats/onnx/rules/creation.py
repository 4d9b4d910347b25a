"""Ops that make a tensor from attributes, sizes or positions."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.onnx import tensors
from tensorkiln.formats.onnx.fractions import whole_sizes
from tensorkiln.formats.onnx.node import Node, reads
from tensorkiln.formats.onnx.rules.elementwise import convert
from tensorkiln.formats.onnx.rules.shapes import natural_sizes
from tensorkiln.ir import Dim, Value, dims
from tensorkiln.ir.types import F32, F64, I64, INTEGERS
from tensorkiln.ops import Builder

# With a start and a step below this, a range to a clamped limit is too long for any memory.
_MODEST = 2**24
_CONSTANT_FORMS = {
    "value": None,
    "sparse_value": None,
    "value_float": F32,
    "value_floats": F32,
    "value_int": I64,
    "value_ints": I64,
    "value_string": np.dtype(object),
    "value_strings": np.dtype(object),
}


@reads("Constant")
def constant(node: Node, b: Builder) -> Value:
    for name, dtype in _CONSTANT_FORMS.items():
        if name in node.attributes:
            return node.importer.constant(np.asarray(node.attr(name), dtype), node.label)
    raise node.error("has no value")


@reads("ConstantOfShape")
def constant_of_shape(node: Node, b: Builder, shape: Value) -> Value:
    value = node.attr("value", np.zeros((), F32)).reshape(())
    tensors.supported(value.dtype, node.label)
    return b.broadcast(b.constant(value), natural_sizes(b, node.sizes(shape)))


@reads("Range")
def range_(node: Node, b: Builder, start: Value, limit: Value, delta: Value) -> Value:
    dtype = start.dtype
    start, limit, delta = (b.widen(b.reshape(x, ())) for x in (start, limit, delta))
    steps = b.cast(b.iota(_range_length(node, b, start, limit, delta)), start.dtype)
    steps = steps if delta.constant == 1 else b.mul(steps, delta)
    return b.cast(steps if start.constant == 0 else b.add(steps, start), dtype)


def _range_length(node: Node, b: Builder, *bounds: Value) -> Dim:
    if bounds[0].dtype in INTEGERS:
        start, limit, delta = map(node.size, bounds)
    elif all(x.constant is not None for x in bounds):
        first, last, step = (float(node.static(x)) for x in bounds)
        return max(math.ceil((last - first) / step), 0)
    else:
        whole = [whole_sizes(node, x, truncate=False) for x in bounds]
        if any(item is None for item in whole):
            low, high, stride = (b.cast(x, F64) for x in bounds)
            count = b.apply(ops.ceil, b.div(b.sub(high, low), stride))
            return dims.maximum(node.size(b.cast(count, I64)), 0)
        start, limit, delta = (item.item() for item in whole if item is not None)
    b.require_equal(dims.equal(delta, 0), 0, "the step is zero")
    if bounds[0].dtype == I64 and _may_be_clamped(start, limit, delta):
        return _counted(b, *bounds)
    if dims.at_least(delta, 0):
        return dims.maximum(dims.ceil_div(limit - start, delta), 0)
    return dims.maximum(-((start - limit) // delta), 0)


def _may_be_clamped(start: Dim, limit: Dim, delta: Dim) -> bool:
    """Whether a short range could have bounds beyond what a size holds, as nanoseconds do."""
    from_data = {symbol for symbol in dims.symbols(limit - start, delta) if symbol.signed}
    large = any(isinstance(size, int) and abs(size) > _MODEST for size in (start, delta))
    return bool(from_data) and (large or not from_data.isdisjoint(dims.symbols(start, delta)))


def _counted(b: Builder, start: Value, limit: Value, step: Value) -> Dim:
    """The length from the bounds themselves. Each is divided first, so that no span overflows."""
    first, last = b.div(start, step), b.div(limit, step)
    rest = b.sub(b.sub(limit, b.mul(last, step)), b.sub(start, b.mul(first, step)))
    whole = b.div(rest, step)
    partial = b.less(0, b.mul(b.sub(rest, b.mul(whole, step)), b.apply(ops.sign, step)))
    count = b.add(b.add(b.sub(last, first), whole), b.cast(partial, I64))
    ahead = b.equal(b.less(start, limit), b.less(0, step))
    length = b.fresh_symbol()
    b.emit_all(ops.read_sizes, b.select(ahead, count, 0), defines=[length])
    return length.dim


def _diagonals(b: Builder, rows: Dim, columns: Dim) -> Value:
    return b.sub(b.along(b.iota(columns), 1, 2), b.along(b.iota(rows), 0, 2))


@reads("EyeLike")
def eye_like(node: Node, b: Builder, x: Value) -> Value:
    if x.rank != 2:
        raise node.error(f"takes a matrix, not {x.type}")
    ones = b.equal(_diagonals(b, *x.shape), node.attr("k", 0))
    return b.cast(ones, node.dtype("dtype", x.dtype))


@reads("Trilu")
def triangle(node: Node, b: Builder, x: Value, k: Value | None = None) -> Value:
    if x.rank < 2:
        raise node.error(f"takes matrices, not {x.type}")
    diagonals, edge = _diagonals(b, *x.shape[-2:]), 0 if k is None else b.reshape(k, ())
    kept = b.less_equal(edge, diagonals) if node.attr("upper", 1) else b.less_equal(diagonals, edge)
    return b.select(kept, x, 0)


@reads("OneHot")
def one_hot(node: Node, b: Builder, indices: Value, depth: Value, values: Value) -> Value:
    rank = indices.rank + 1
    axis = node.axis(default=-1, rank=rank)
    if depth.dtype not in INTEGERS:
        is_input = depth in b.open_regions[0].params
        depth = convert(node, b, b.constant(node.static(depth)) if is_input else depth, I64)
    (count,) = natural_sizes(b, [node.size(depth)])
    places = b.unsqueeze(b.cast(indices, I64), [axis])
    if node.opset >= 11:
        places = b.select(b.less(places, 0), b.add(places, count), places)
    off, on = (b.reshape(b.slice_axis(b.reshape(values, [2]), 0, i, 1), ()) for i in (0, 1))
    return b.select(b.equal(places, b.along(b.iota(count), axis, rank)), on, off)
