"""Gathers, scatters and reductions, as TensorFlow and TFLite have them."""

from __future__ import annotations

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.common.context import Context
from tensorkiln.formats.common.slicing import element
from tensorkiln.ir import Dim, Value, dims
from tensorkiln.ir.types import BOOL, FLOATS, I64
from tensorkiln.ops import Builder, dynamic


def reduce(node: Context, b: Builder, x: Value, axes: Value, combine: str, keepdims: bool) -> Value:
    listed = node.axes(node.static_ints(axes), x.rank) if x.rank else []
    if not listed:
        return x
    if combine != "mean":
        return b.reduce(combine, x, listed, keepdims=keepdims)
    if x.dtype in FLOATS:
        return b.mean(x, listed, keepdims=keepdims)
    wide = x if x.dtype.itemsize == I64.itemsize else b.cast(x, I64)
    total = b.reduce("sum", wide, listed, keepdims=keepdims)
    return b.cast(b.div(total, dims.maximum(dims.product(x.shape[i] for i in listed), 1)), x.dtype)


def cumulative(
    b: Builder, x: Value, at: int, combine: str, *, exclusive: bool, reverse: bool
) -> Value:
    x = b.flip(x, at) if reverse else x
    if exclusive:
        pads = [(int(i == at), 0) for i in range(x.rank)]
        x = b.slice_axis(b.pad(x, pads, int(combine == "prod")), at, 0, x.shape[at])
    sums = b.emit(ops.cumulative, x, combine=combine, axis=at)
    return b.flip(sums, at) if reverse else sums


def gather(b: Builder, x: Value, indices: Value, axis: int, batch: int) -> Value:
    batch += indices.rank * (batch < 0)
    if not batch:
        return b.gather(x, indices, axis)
    found = b.gather_nd(b.move_axis(x, axis, batch), b.unsqueeze(indices, [indices.rank]), batch)
    own, end = indices.rank, indices.rank + axis - batch
    return b.transpose(
        found, [*range(batch), *range(own, end), *range(batch, own), *range(end, found.rank)]
    )


def one_hot(
    node: Context, b: Builder, indices: Value, depth: Value, on: Value, off: Value, axis: int
) -> Value:
    axis = node.axis(axis, indices.rank + 1)
    classes = b.along(b.iota(node.sizes(depth, signed=False)[0]), axis, indices.rank + 1)
    chosen = b.equal(b.unsqueeze(b.cast(indices, I64), [axis]), classes)
    return b.select(chosen, b.reshape(on, ()), b.reshape(off, ()))


def scatter_nd(node: Context, b: Builder, indices: Value, updates: Value, shape: Value) -> Value:
    zeros = b.full(node.sizes(shape, signed=False), 0, updates.dtype)
    return b.scatter_nd(zeros, indices, updates, "max" if updates.dtype == BOOL else "sum")


def sparse_to_dense(
    node: Context, b: Builder, indices: Value, shape: Value, values: Value, default: Value
) -> Value:
    indices = indices if indices.rank == 2 else b.reshape(indices, [indices.size, 1])
    dense = b.broadcast(b.reshape(default, ()), node.sizes(shape, signed=False))
    return b.scatter_nd(dense, indices, b.broadcast(values, indices.shape[:1]))


def dynamic_update_slice(
    node: Context, b: Builder, x: Value, update: Value, starts: Value
) -> Value:
    moving = [axis for axis in range(x.rank) if update.shape[axis] != x.shape[axis]]
    if not moving:
        return update
    counts, places = [update.shape[axis] for axis in moving], []
    for position, (axis, count) in enumerate(zip(moving, counts, strict=True)):
        b.require_at_least(x.shape[axis], count, f"the update {update.type} exceeds {x.type}")
        start = b.clamp(element(b, starts, axis), 0, x.shape[axis] - count)
        places.append(b.along(b.add(b.iota(count), start), position, len(moving)))
    if len(moving) == 1:
        indices = b.broadcast(b.along(places[0], moving[0], x.rank), update.shape)
        return b.scatter_elements(x, indices, update, moving[0])
    indices = b.stack([b.broadcast(own, counts) for own in places], len(moving))
    perm = moving + [axis for axis in range(x.rank) if axis not in moving]
    updated = b.scatter_nd(b.transpose(x, perm), indices, b.transpose(update, perm))
    return b.transpose(updated, [perm.index(axis) for axis in range(x.rank)])


def segment_sum(node: Context, b: Builder, x: Value, segments: Value) -> Value:
    (count,) = node.sizes(b.add(b.reduce("max", segments, [0]), 1), signed=False)
    zeros = b.full((count, *x.shape[1:]), 0, x.dtype)
    return b.scatter_nd(zeros, b.unsqueeze(segments, [1]), x, "sum")


def unsorted_segments(b: Builder, x: Value, segments: Value, count: Dim, combine: str) -> Value:
    limits = np.finfo(x.dtype) if x.dtype in FLOATS else np.iinfo(x.dtype)
    start = {"sum": 0, "prod": 1, "max": limits.min, "min": limits.max}[combine]
    # Negative segments go to an added row, which is dropped.
    rows = b.broadcast(b.constant(start, x.dtype), (count + 1, *x.shape[segments.rank :]))
    places = b.unsqueeze(b.maximum(b.add(segments, 1), 0), [segments.rank])
    return b.slice_axis(b.scatter_nd(rows, places, x, combine), 0, 1, count)


def reverse_sequence(b: Builder, x: Value, lengths: Value, axis: int, batch: int) -> Value:
    steps = b.along(b.iota(x.shape[axis]), axis, x.rank)
    ends = b.along(b.cast(lengths, I64), batch, x.rank)
    places = b.select(b.less(steps, ends), b.sub(b.sub(ends, 1), steps), steps)
    return b.gather_elements(x, b.broadcast(places, x.shape), axis)


def where(node: Context, b: Builder, x: Value) -> Value:
    return b.transpose(dynamic.emit_sized(b, dynamic.nonzero, b.cast(x, BOOL))[0], (1, 0))
