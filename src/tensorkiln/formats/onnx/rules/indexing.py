"""The gather and scatter families."""

from __future__ import annotations

import math
from collections.abc import Callable

from tensorkiln import ops
from tensorkiln.formats.onnx.node import Node, reads
from tensorkiln.ir import Value
from tensorkiln.ir.types import F64, FLOATS, I64, U64
from tensorkiln.ops import Builder

_REDUCTIONS = {
    "none": "replace",
    "add": "sum",
    "mul": "prod",
    "max": "max",
    "min": "min",
    "mean": "mean",
}


@reads("Gather")
def gather(node: Node, b: Builder, x: Value, indices: Value) -> Value:
    return b.gather(x, indices, node.axis(default=0))


@reads("GatherElements")
def gather_elements(node: Node, b: Builder, x: Value, indices: Value) -> Value:
    return b.gather_elements(x, indices, node.axis(default=0))


def _coordinates(node: Node, b: Builder, indices: Value) -> Value:
    return b.conform(indices, (*indices.shape[:-1], node.static_size(indices.shape[-1])))


@reads("GatherND")
def gather_nd(node: Node, b: Builder, x: Value, indices: Value) -> Value:
    return b.gather_nd(x, _coordinates(node, b, indices), node.attr("batch_dims", 0))


@reads("Scatter", "ScatterElements")
def scatter_elements(node: Node, b: Builder, x: Value, indices: Value, updates: Value) -> Value:
    axis = node.axis(default=0)
    return _combined(
        node, b, x, updates, lambda old, new, how: b.scatter_elements(old, indices, new, axis, how)
    )


@reads("ScatterND")
def scatter_nd(node: Node, b: Builder, x: Value, indices: Value, updates: Value) -> Value:
    places = _coordinates(node, b, indices)
    return _combined(node, b, x, updates, lambda old, new, how: b.scatter_nd(old, places, new, how))


def _combined(
    node: Node, b: Builder, x: Value, updates: Value, scatter: Callable[[Value, Value, str], Value]
) -> Value:
    combine = node.choice("reduction", _REDUCTIONS, "none")
    if combine != "mean":
        return scatter(x, updates, combine)
    wide = F64 if x.dtype in FLOATS else U64 if x.dtype == U64 else I64
    counts = scatter(b.full(x.shape, 1, wide), b.full(updates.shape, 1, wide), "sum")
    old, new = b.cast(x, wide), b.cast(updates, wide)
    if wide == F64:
        means = b.div(scatter(old, new, "sum"), counts)
        if x.dtype != F64:
            return b.cast(means, x.dtype)
        # Where a sum overflows, that of smaller numbers stands in for it.
        small = b.div(scatter(b.mul(old, 2.0**-64), b.mul(new, 2.0**-64), "sum"), counts)
        return b.select(b.less(b.abs(means), math.inf), means, b.mul(small, 2.0**64))
    # Integer means round down. The halves of each number are summed apart, so none overflows.
    high = scatter(b.apply(ops.shift_right, old, 32), b.apply(ops.shift_right, new, 32), "sum")
    low = scatter(b.and_(old, 2**32 - 1), b.and_(new, 2**32 - 1), "sum")
    whole = b.sub(b.div(high, counts), b.cast(b.less(b.apply(ops.rem, high, counts), 0), wide))
    rest = b.add(b.mul(b.sub(high, b.mul(whole, counts)), 2**32), low)
    return b.cast(b.add(b.mul(whole, 2**32), b.div(rest, counts)), x.dtype)


@reads("TensorScatter")
def tensor_scatter(
    node: Node, b: Builder, cache: Value, update: Value, starts: Value | None = None
) -> Value:
    axis = node.axis(default=-2)
    if axis == 0:
        raise node.error("the axis of the sequence cannot be that of the batch")
    places = b.along(b.iota(update.shape[axis]), axis, axis + 1)
    if starts is not None:
        places = b.add(places, b.along(starts, 0, axis + 1))
    if node.choice("mode", {"linear": False, "circular": True}, "linear"):
        places = b.apply(ops.rem, places, cache.shape[axis])
    rows = update.shape[: axis + 1]
    coordinates = [*(b.along(b.iota(rows[i]), i, axis + 1) for i in range(axis)), places]
    return b.scatter_nd(
        cache, b.stack([b.broadcast(c, rows) for c in coordinates], axis + 1), update
    )


@reads("ReverseSequence")
def reverse_sequence(node: Node, b: Builder, x: Value, lengths: Value) -> Value:
    batch, time = node.axes([node.attr("batch_axis", 1), node.attr("time_axis", 0)], 2)
    steps, ends = b.along(b.iota(x.shape[time]), time, x.rank), b.along(lengths, batch, x.rank)
    places = b.select(b.less(steps, ends), b.sub(b.sub(ends, 1), steps), steps)
    return b.gather_elements(x, b.broadcast(places, x.shape), time)
