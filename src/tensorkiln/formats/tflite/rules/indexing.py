"""Gathers, scatters, reductions and searches."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.tflite.node import Node, reads, real, stored
from tensorkiln.formats.tflite.rules.slicing import element
from tensorkiln.ir import Value, dims
from tensorkiln.ir.types import BOOL, FLOATS, I32, I64
from tensorkiln.ops import Builder, dynamic

_REDUCTIONS = {
    "SUM": "sum",
    "REDUCE_PROD": "prod",
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
    "REDUCE_ANY": "max",
    "REDUCE_ALL": "min",
}


@reads("MEAN", *_REDUCTIONS)
def reduce(node: Node, b: Builder, x: Value, axes: Value) -> Value:
    listed = node.axes(node.static_ints(axes), x.rank) if x.rank else []
    keepdims = bool(node.options.keepDims)
    if not listed:
        return x
    if node.name != "MEAN":
        return b.reduce(_REDUCTIONS[node.name], x, listed, keepdims=keepdims)
    if x.dtype in FLOATS:
        return b.mean(x, listed, keepdims=keepdims)
    total = b.reduce("sum", b.cast(x, I64), listed, keepdims=keepdims)
    return b.cast(b.div(total, dims.maximum(dims.product(x.shape[i] for i in listed), 1)), x.dtype)


@reads("ARG_MAX", "ARG_MIN", stored=True)
def arg_extreme(node: Node, b: Builder, x: Value, axis: Value) -> Value:
    axes, combine = [node.axis(node.static_int(axis), x.rank)], node.name[-3:].lower()
    found = b.emit(ops.arg_reduce, x, combine=combine, axes=axes, keepdims=False, last=False)
    return b.cast(found, node.output.dtype)


@reads("CUMSUM")
def cumsum(node: Node, b: Builder, x: Value, axis: Value) -> Value:
    at = node.axis(node.static_int(axis), x.rank)
    x = b.flip(x, at) if node.options.reverse else x
    if node.options.exclusive:
        pads = [(int(i == at), 0) for i in range(x.rank)]
        x = b.slice_axis(b.pad(x, pads), at, 0, x.shape[at])
    sums = b.emit(ops.cumulative, x, combine="sum", axis=at)
    return b.flip(sums, at) if node.options.reverse else sums


@reads("TOPK_V2", stored=True)
def top_k(node: Node, b: Builder, x: Value, k: Value) -> list[Value]:
    values, places = b.top_k(x, node.sizes(k, signed=False)[0], x.rank - 1)
    return [values, b.cast(places, node.source.outputs[1].dtype)]


@reads("GATHER", moves=True)
def gather(node: Node, b: Builder, x: Value, indices: Value) -> Value:
    axis, batch = node.axis(node.options.axis, x.rank), node.options.batchDims
    batch += indices.rank * (batch < 0)
    if not batch:
        return b.gather(x, indices, axis)
    found = b.gather_nd(b.move_axis(x, axis, batch), b.unsqueeze(indices, [indices.rank]), batch)
    own, end = indices.rank, indices.rank + axis - batch
    return b.transpose(
        found, [*range(batch), *range(own, end), *range(batch, own), *range(end, found.rank)]
    )


@reads("GATHER_ND", moves=True)
def gather_nd(node: Node, b: Builder, x: Value, indices: Value) -> Value:
    return b.gather_nd(x, indices)


@reads("EMBEDDING_LOOKUP", stored=True)
def embedding_lookup(node: Node, b: Builder, indices: Value, table: Value) -> Value:
    source = node.input(1)
    if (grid := source.grid) is None or node.output.dtype not in FLOATS:
        return stored(b, b.gather(table, indices, 0), node.output)
    if grid.block:
        return stored(b, b.gather(real(b, table, source), indices, 0), node.output)
    # Only the rows that are read are dequantized. LiteRT takes the table to be signed and centred.
    scale = b.constant(grid.scale)
    if scale.rank and scale.shape[0] != 1:
        scale = b.gather(scale, indices, 0)
    rows = b.gather(b.cast(table, np.dtype(np.int8)), indices, 0)
    return stored(b, b.emit(ops.dequantize, rows, scale, b.tensor(0, rows.dtype)), node.output)


@reads("ONE_HOT", stored=True)
def one_hot(node: Node, b: Builder, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    axis = node.axis(node.options.axis, indices.rank + 1)
    classes = b.along(b.iota(node.sizes(depth, signed=False)[0]), axis, indices.rank + 1)
    chosen = b.equal(b.unsqueeze(b.cast(indices, I64), [axis]), classes)
    return b.select(chosen, b.reshape(on, ()), b.reshape(off, ()))


@reads("SCATTER_ND", stored=True)
def scatter_nd(node: Node, b: Builder, indices: Value, updates: Value, shape: Value) -> Value:
    zeros = b.full(node.sizes(shape, signed=False), 0, updates.dtype)
    return b.scatter_nd(zeros, indices, updates, "max" if updates.dtype == BOOL else "sum")


@reads("SPARSE_TO_DENSE", stored=True)
def sparse_to_dense(
    node: Node, b: Builder, indices: Value, shape: Value, values: Value, default: Value
) -> Value:
    indices = indices if indices.rank == 2 else b.reshape(indices, [indices.size, 1])
    dense = b.broadcast(b.reshape(default, ()), node.sizes(shape, signed=False))
    return b.scatter_nd(dense, indices, b.broadcast(values, indices.shape[:1]))


@reads("DYNAMIC_UPDATE_SLICE", moves=True)
def dynamic_update_slice(node: Node, b: Builder, x: Value, update: Value, starts: Value) -> Value:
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


@reads("SEGMENT_SUM")
def segment_sum(node: Node, b: Builder, x: Value, segments: Value) -> Value:
    (count,) = node.sizes(b.add(b.reduce("max", segments, [0]), 1), signed=False)
    zeros = b.full((count, *x.shape[1:]), 0, x.dtype)
    return b.scatter_nd(zeros, b.unsqueeze(segments, [1]), x, "sum")


@reads(*(f"UNSORTED_SEGMENT_{kind}" for kind in ("SUM", "PROD", "MAX", "MIN")))
def unsorted_segments(node: Node, b: Builder, x: Value, segments: Value, number: Value) -> Value:
    combine, (count,) = node.name.split("_")[-1].lower(), node.sizes(number, signed=False)
    limits = np.finfo(x.dtype) if x.dtype in FLOATS else np.iinfo(x.dtype)
    start = {"sum": 0, "prod": 1, "max": limits.min, "min": limits.max}[combine]
    # Negative segments go to an added row, which is dropped.
    rows = b.broadcast(b.constant(start, x.dtype), (count + 1, *x.shape[segments.rank :]))
    places = b.unsqueeze(b.maximum(b.add(segments, 1), 0), [segments.rank])
    return b.slice_axis(b.scatter_nd(rows, places, x, combine), 0, 1, count)


@reads("REVERSE_SEQUENCE", moves=True)
def reverse_sequence(node: Node, b: Builder, x: Value, lengths: Value) -> Value:
    axis, batch = (node.axis(i, x.rank) for i in (node.options.seqDim, node.options.batchDim))
    steps = b.along(b.iota(x.shape[axis]), axis, x.rank)
    ends = b.along(b.cast(lengths, I64), batch, x.rank)
    places = b.select(b.less(steps, ends), b.sub(b.sub(ends, 1), steps), steps)
    return b.gather_elements(x, b.broadcast(places, x.shape), axis)


@reads("WHERE", stored=True)
def where(node: Node, b: Builder, x: Value) -> Value:
    return b.transpose(dynamic.emit_sized(b, dynamic.nonzero, b.cast(x, BOOL))[0], (1, 0))


@reads("UNIQUE", stored=True)
def unique(node: Node, b: Builder, x: Value) -> Sequence[Value]:
    firsts, inverse, _ = dynamic.emit_sized(b, dynamic.unique, x, sorted=False)
    dtype = node.source.outputs[1].dtype if node.output_count > 1 else I32
    return [b.gather(x, firsts, 0), b.cast(inverse, dtype)]
