"""Gathers, scatters, reductions and searches."""

from __future__ import annotations

import math

from tensorkiln import ops
from tensorkiln.formats.common import indexing
from tensorkiln.formats.tensorflow.node import Node, reads
from tensorkiln.ir import Dim, Value, dims
from tensorkiln.ir.types import I32, I64
from tensorkiln.ops import Builder, dynamic, resizing
from tensorkiln.passes.matching import unreshaped

_REDUCTIONS = {"Sum": "sum", "Prod": "prod", "Max": "max", "Min": "min", "Mean": "mean"}
_REDUCTIONS |= {"Any": "max", "All": "min"}
COMBINES = {"Update": "replace", "Add": "sum", "Sub": "sum", "Max": "max", "Min": "min"}

reads("SparseToDense")(indexing.sparse_to_dense)
reads("XlaDynamicUpdateSlice")(indexing.dynamic_update_slice)


@reads(*_REDUCTIONS.keys() - {"Sum", "Mean"})
@reads("Sum", "Mean", moves=True)
def reduce(node: Node, b: Builder, x: Value, axes: Value) -> Value:
    return indexing.reduce(node, b, x, axes, _REDUCTIONS[node.op], node["keep_dims"])


@reads("EuclideanNorm")
def euclidean_norm(node: Node, b: Builder, x: Value, axes: Value) -> Value:
    wide = b.widen(x)
    squares = indexing.reduce(node, b, b.mul(wide, wide), axes, "sum", node["keep_dims"])
    return b.cast(b.sqrt(squares), x.dtype)


@reads("ArgMax", "ArgMin")
def arg_extreme(node: Node, b: Builder, x: Value, axis: Value) -> Value:
    axes, combine = [node.axis(node.static_int(axis), x.rank)], node.op[-3:].lower()
    found = b.emit(ops.arg_reduce, x, combine=combine, axes=axes, keepdims=False, last=False)
    return b.cast(found, node.dtype("output_type"))


@reads("Cumsum", "Cumprod")
def cumulative(node: Node, b: Builder, x: Value, axis: Value) -> Value:
    at, order = node.axis(node.static_int(axis), x.rank), ("exclusive", "reverse")
    return indexing.cumulative(b, x, at, node.op[3:], **{name: node[name] for name in order})


@reads("TopK", "TopKV2")
def top_k(node: Node, b: Builder, x: Value, k: Value | None = None) -> list[Value]:
    values, places = b.top_k(x, node["k"] if k is None else node.size(k, signed=False), x.rank - 1)
    return [values, b.cast(places, node.get("index_type", I32))]


@reads("NthElement")
def nth_element(node: Node, b: Builder, x: Value, n: Value) -> Value:
    last, count = x.rank - 1, node.size(n, signed=False)
    values, _ = b.top_k(x, count + 1, last, largest=node["reverse"])
    return b.squeeze(b.slice_axis(values, last, count, 1), [last])


@reads("InTopK", "InTopKV2")
def in_top_k(node: Node, b: Builder, x: Value, targets: Value, k: Value | None = None) -> Value:
    inside = b.clamp(targets, 0, x.shape[1] - 1)
    own = b.gather_elements(x, b.unsqueeze(inside, [1]), 1)
    better = b.reduce("sum", b.cast(b.less(own, x), targets.dtype), [1])
    valid = b.and_(b.equal(inside, targets), b.reduce("min", b.less(b.abs(x), math.inf), [1]))
    return b.and_(valid, b.less(better, node["k"] if k is None else k))


@reads("Gather", "GatherV2", moves=True)
def gather(node: Node, b: Builder, x: Value, indices: Value, axis: Value | None = None) -> Value:
    at = 0 if axis is None else node.axis(node.static_int(axis), x.rank)
    batch = node.get("batch_dims", 0)
    batch += indices.rank * (batch < 0)
    return indexing.gather(b, x, indices, at or batch, batch)


@reads("GatherNd", moves=True)
def gather_nd(node: Node, b: Builder, x: Value, indices: Value) -> Value:
    _refuse_ignoring(node)
    return b.gather_nd(x, _with_known_depth(node, indices))


def _with_known_depth(node: Node, indices: Value) -> Value:
    return node.b.conform(indices, [*indices.shape[:-1], node.static_size(indices.shape[-1])])


def _refuse_ignoring(node: Node) -> None:
    if node.get("bad_indices_policy") == "IGNORE":
        raise node.unsupported("ignoring indices that are out of range is not supported")


@reads("ScatterNd")
def scatter_nd(node: Node, b: Builder, indices: Value, updates: Value, shape: Value) -> Value:
    _refuse_ignoring(node)
    return indexing.scatter_nd(node, b, _with_known_depth(node, indices), updates, shape)


def scattered(node: Node, x: Value, indices: Value, updates: Value, kind: str) -> Value:
    b, indices = node.b, _with_known_depth(node, indices)
    _refuse_ignoring(node)
    updates = updates if updates.rank else b.broadcast(updates, b.gather_nd(x, indices).shape)
    return b.scatter_nd(x, indices, b.neg(updates) if kind == "Sub" else updates, COMBINES[kind])


@reads(*(f"TensorScatter{kind}" for kind in COMBINES))
def tensor_scatter(node: Node, b: Builder, x: Value, indices: Value, updates: Value) -> Value:
    return scattered(node, x, indices, updates, node.op.removeprefix("TensorScatter"))


@reads("InplaceUpdate", "InplaceAdd", "InplaceSub")
def update_rows(node: Node, b: Builder, x: Value, rows: Value, updates: Value) -> Value:
    return scattered(node, x, b.unsqueeze(rows, [1]), updates, node.op.removeprefix("Inplace"))


@reads("OneHot")
def one_hot(node: Node, b: Builder, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    return indexing.one_hot(node, b, indices, depth, on, off, node["axis"])


@reads("ReverseSequence", moves=True)
def reverse_sequence(node: Node, b: Builder, x: Value, lengths: Value) -> Value:
    axis, batch = (node.axis(node[name], x.rank) for name in ("seq_dim", "batch_dim"))
    return indexing.reverse_sequence(b, x, lengths, axis, batch)


@reads(*(f"UnsortedSegment{kind}" for kind in ("Sum", "Prod", "Max", "Min")))
def unsorted_segments(node: Node, b: Builder, x: Value, segments: Value, number: Value) -> Value:
    combine = node.op.removeprefix("UnsortedSegment").lower()
    return indexing.unsorted_segments(b, x, segments, node.size(number, signed=False), combine)


def _one_past_largest(node: Node, numbers: Value) -> Dim:
    b = node.b
    largest = b.maximum(b.reduce("max", numbers, range(numbers.rank)), -1)
    return node.size(b.add(largest, 1), signed=False)


def _segments(node: Node, x: Value, segments: Value, kind: str, number: Value | None) -> Value:
    b = node.b
    count = _one_past_largest(node, segments) if number is None else node.size(number, signed=False)
    if kind in ("Max", "Min"):
        # A segment starts from one of its own rows, so that an empty one stays zero.
        zeros, places = b.full([count, *x.shape[1:]], 0, x.dtype), b.unsqueeze(segments, [1])
        return b.scatter_nd(b.scatter_nd(zeros, places, x), places, x, kind.lower())
    if kind in ("Sum", "Prod"):
        return indexing.unsorted_segments(b, x, segments, count, kind.lower())
    wide = b.widen(x)
    sums, sizes = (
        indexing.unsorted_segments(b, terms, segments, count, "sum")
        for terms in (wide, b.full(segments.shape, 1, wide.dtype))
    )
    sizes = b.along(b.maximum(sizes, 1), 0, x.rank)
    return b.cast(b.div(sums, sizes if kind == "Mean" else b.sqrt(sizes)), x.dtype)


@reads(*(f"Segment{kind}" for kind in ("Sum", "Prod", "Max", "Min", "Mean")))
def sorted_segments(node: Node, b: Builder, x: Value, segments: Value) -> Value:
    return _segments(node, x, segments, node.op.removeprefix("Segment"), None)


@reads(*(f"SparseSegment{k}{n}" for k in ("Sum", "Mean", "SqrtN") for n in ("", "WithNumSegments")))
def sparse_segments(
    node: Node, b: Builder, x: Value, rows: Value, segments: Value, number: Value | None = None
) -> Value:
    kind = node.op.removeprefix("SparseSegment").removesuffix("WithNumSegments")
    return _segments(node, b.gather(x, rows, 0), segments, kind, number)


@reads("Bincount", "DenseBincount")
def bincount(node: Node, b: Builder, x: Value, size: Value, weights: Value) -> Value:
    count, binary = node.size(size, signed=False), node.get("binary_output")
    rows = x.shape[:1] if node.op == "DenseBincount" and x.rank == 2 else ()
    weights = b.full(x.shape, 1, weights.dtype) if binary or weights.size == 0 else weights
    x = b.cast(x, I64)
    places = b.add(x, b.unsqueeze(b.mul(b.iota(rows[0]), count), [1])) if rows else x
    places, total = b.select(b.less(x, count), places, -1), dims.product(rows) * count
    sums = b.reshape(indexing.unsorted_segments(b, weights, places, total, "sum"), [*rows, count])
    return b.minimum(sums, 1) if binary else sums


@reads("Unique", "UniqueWithCounts", "UniqueV2", "UniqueWithCountsV2")
def unique(node: Node, b: Builder, x: Value, axes: Value | None = None) -> list[Value]:
    (axis,) = (axes and node.axes(node.static_ints(axes), x.rank)) or [0]
    firsts, *others = dynamic.emit_sized(b, dynamic.unique, b.move_axis(x, axis, 0), sorted=False)
    return [b.gather(x, firsts, axis), *(b.cast(other, node["out_idx"]) for other in others)]


@reads("Where")
def where(node: Node, b: Builder, mask: Value) -> Value:
    # Masking several tensors alike repeats this op. Sharing it shows that their lengths are equal.
    source = unreshaped(mask)
    for op in (op for region in b.open_regions for op in region.ops if op.kind is dynamic.nonzero):
        if unreshaped(op.operands[0]) is source and op.operands[0].shape == mask.shape:
            return b.transpose(op.result, (1, 0))
    return indexing.where(node, b, mask)


def _true_places(b: Builder, mask: Value) -> Value:
    flat = b.reshape(mask, [mask.size])
    return b.squeeze(dynamic.emit_sized(b, dynamic.nonzero, flat)[0], [0])


@reads("ListDiff")
def list_difference(node: Node, b: Builder, x: Value, y: Value) -> list[Value]:
    places = _true_places(b, b.reduce("min", b.not_equal(b.unsqueeze(x, [1]), y), [1]))
    return [b.gather(x, places, 0), b.cast(places, node["out_idx"])]


@reads("DynamicPartition")
def partition(node: Node, b: Builder, x: Value, parts: Value) -> list[Value]:
    x = b.reshape(x, [parts.size, *x.shape[parts.rank :]])
    numbers = range(node["num_partitions"])
    return [b.gather(x, _true_places(b, b.equal(parts, number)), 0) for number in numbers]


@reads("DynamicStitch", "ParallelDynamicStitch")
def stitch(node: Node, b: Builder, *inputs: Value) -> Value:
    pairs = list(zip(inputs[: node["N"]], inputs[node["N"] :], strict=True))
    places = b.concat([b.reshape(own, [own.size, 1]) for own, _ in pairs], 0)
    rows = b.concat([b.reshape(x, [own.size, *x.shape[own.rank :]]) for own, x in pairs], 0)
    zeros = b.full([_one_past_largest(node, places), *rows.shape[1:]], 0, rows.dtype)
    return b.scatter_nd(zeros, places, rows)


@reads("InvertPermutation")
def invert_permutation(node: Node, b: Builder, x: Value) -> Value:
    return b.scatter_nd(x, b.unsqueeze(x, [1]), resizing.positions(b, x.size, x.dtype))


@reads("UnravelIndex")
def unravel_index(node: Node, b: Builder, flat: Value, sizes: Value) -> Value:
    strides = indexing.cumulative(b, sizes, 0, "prod", exclusive=True, reverse=True)
    strides, sizes = (b.along(x, 0, flat.rank + 1) for x in (strides, sizes))
    return b.apply(ops.rem, b.div(flat, strides), sizes)


@reads("LowerBound", "UpperBound")
def search_sorted(node: Node, b: Builder, edges: Value, x: Value) -> Value:
    edges, x = b.unsqueeze(edges, [1]), b.unsqueeze(x, [2])
    # A NaN's lower bound is the start, and its upper bound the end.
    passed = b.less(edges, x) if node.op == "LowerBound" else b.not_(b.less(x, edges))
    return b.reduce("sum", b.cast(passed, node["out_type"]), [2])
