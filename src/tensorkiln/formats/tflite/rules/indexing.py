"""Gathers, scatters, reductions and searches."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops
from tensorkiln.formats.common import indexing as common
from tensorkiln.formats.tflite.node import Node, reads, real, stored
from tensorkiln.ir import Value
from tensorkiln.ir.types import FLOATS, I8, I32, U8
from tensorkiln.ops import Builder, dynamic

_REDUCTIONS = {
    "MEAN": "mean",
    "SUM": "sum",
    "REDUCE_PROD": "prod",
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
    "REDUCE_ANY": "max",
    "REDUCE_ALL": "min",
}


@reads(*_REDUCTIONS)
def reduce(node: Node, b: Builder, x: Value, axes: Value) -> Value:
    return common.reduce(node, b, x, axes, _REDUCTIONS[node.name], bool(node.options.keepDims))


@reads("ARG_MAX", "ARG_MIN", stored=True)
def arg_extreme(node: Node, b: Builder, x: Value, axis: Value) -> Value:
    axes, combine = [node.axis(node.static_int(axis), x.rank)], node.name[-3:].lower()
    found = b.emit(ops.arg_reduce, x, combine=combine, axes=axes, keepdims=False, last=False)
    return b.cast(found, node.output.dtype)


@reads("CUMSUM")
def cumsum(node: Node, b: Builder, x: Value, axis: Value) -> Value:
    at, options = node.axis(node.static_int(axis), x.rank), node.options
    return common.cumulative(b, x, at, "sum", exclusive=options.exclusive, reverse=options.reverse)


@reads("TOPK_V2", stored=True)
def top_k(node: Node, b: Builder, x: Value, k: Value) -> list[Value]:
    values, places = b.top_k(x, node.sizes(k, signed=False)[0], x.rank - 1)
    return [values, b.cast(places, node.source.outputs[1].dtype)]


@reads("GATHER", moves=True)
def gather(node: Node, b: Builder, x: Value, indices: Value) -> Value:
    return common.gather(
        b, x, indices, node.axis(node.options.axis, x.rank), node.options.batchDims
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
        return stored(b, b.gather(real(b, table, grid), indices, 0), node.output)
    if grid.zero_point.any() and table.dtype != U8:
        raise node.error("its table must have a zero point of 0")
    # Only the rows that are read are dequantized. LiteRT takes a table of bytes to be signed.
    scale = b.constant(grid.scale)
    if scale.rank and scale.shape[0] != 1:
        scale = b.gather(scale, indices, 0)
    rows = b.gather(b.cast(table, I8) if table.dtype == U8 else table, indices, 0)
    return stored(b, b.emit(ops.dequantize, rows, scale, b.tensor(0, rows.dtype)), node.output)


@reads("ONE_HOT", stored=True)
def one_hot(node: Node, b: Builder, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    return common.one_hot(node, b, indices, depth, on, off, node.options.axis)


reads("SCATTER_ND", stored=True)(common.scatter_nd)


reads("SPARSE_TO_DENSE", stored=True)(common.sparse_to_dense)


reads("DYNAMIC_UPDATE_SLICE", moves=True)(common.dynamic_update_slice)


reads("SEGMENT_SUM")(common.segment_sum)


@reads(*(f"UNSORTED_SEGMENT_{kind}" for kind in ("SUM", "PROD", "MAX", "MIN")))
def unsorted_segments(node: Node, b: Builder, x: Value, segments: Value, number: Value) -> Value:
    combine = node.name.split("_")[-1].lower()
    return common.unsorted_segments(b, x, segments, node.size(number, signed=False), combine)


@reads("REVERSE_SEQUENCE", moves=True)
def reverse_sequence(node: Node, b: Builder, x: Value, lengths: Value) -> Value:
    axis, batch = (node.axis(i, x.rank) for i in (node.options.seqDim, node.options.batchDim))
    return common.reverse_sequence(b, x, lengths, axis, batch)


reads("WHERE", stored=True)(common.where)


@reads("UNIQUE", stored=True)
def unique(node: Node, b: Builder, x: Value) -> Sequence[Value]:
    firsts, inverse, _ = dynamic.emit_sized(b, dynamic.unique, x, sorted=False)
    dtype = node.source.outputs[1].dtype if node.output_count > 1 else I32
    return [b.gather(x, firsts, 0), b.cast(inverse, dtype)]
