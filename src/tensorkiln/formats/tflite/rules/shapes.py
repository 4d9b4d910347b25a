"""Ops that report shapes, make tensors from them, or rearrange whole tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.tflite.node import Node, reads, real, stored
from tensorkiln.formats.tflite.source import integers
from tensorkiln.ir import Dim, Value, dims
from tensorkiln.ir.types import FLOATS, I32, I64
from tensorkiln.ops import Builder


@reads("SHAPE", stored=True)
def shape(node: Node, b: Builder, x: Value) -> Value:
    return b.from_sizes(x.shape, node.output.dtype)


@reads("RANK", stored=True)
def rank(node: Node, b: Builder, x: Value) -> Value:
    return b.constant(x.rank, I32)


def with_rest(sizes: Sequence[Dim], flags: Sequence[Dim], rest: Dim) -> list[Dim]:
    """`rest` in place of the size that is flagged as -1."""
    return [dims.choose(flag, rest, size) for size, flag in zip(sizes, flags, strict=True)]


@reads("RESHAPE", moves=True)
def reshape(node: Node, b: Builder, x: Value, shape: Value | None = None) -> Value:
    sizes: Sequence[Dim]
    if shape is not None and shape.rank == 1:
        sizes = node.sizes(shape)
    else:
        # Old files write a scalar's shape as [0].
        sizes = integers(node.options.newShape if node.source.options else None)
        sizes = [] if sizes == [0] else sizes
    if sizes.count(-1) > 1:
        raise node.error("more than one size is -1")
    flags = [int(size == -1) if -1 in sizes else dims.less(size, 0) for size in sizes]
    others = dims.product(with_rest(sizes, flags, 1))
    divisor = others if -1 in sizes and others != 0 else dims.maximum(others, 1)
    return b.reshape(x, with_rest(sizes, flags, x.size // divisor))


@reads("SQUEEZE", moves=True)
def squeeze(node: Node, b: Builder, x: Value) -> Value:
    if axes := integers(node.options.squeezeDims if node.source.options else None):
        return b.squeeze(x, node.axes(axes, x.rank))
    return b.reshape(x, [size for size in x.shape if node.static_size(size) != 1])


@reads("EXPAND_DIMS", moves=True)
def expand_dims(node: Node, b: Builder, x: Value, axis: Value) -> Value:
    return b.unsqueeze(x, [node.axis(node.static_int(axis), x.rank + 1)])


@reads("TRANSPOSE", moves=True)
def transpose(node: Node, b: Builder, x: Value, perm: Value) -> Value:
    return b.transpose(x, [node.axis(axis, x.rank) for axis in node.static_ints(perm)])


@reads("REVERSE_V2", moves=True)
def reverse(node: Node, b: Builder, x: Value, axes: Value) -> Value:
    for axis in node.axes(node.static_ints(axes), x.rank):
        x = b.flip(x, axis)
    return x


@reads("CONCATENATION", moves=True)
def concatenation(node: Node, b: Builder, *parts: Value) -> Value:
    output, axis = node.output, node.axis(node.options.axis, parts[0].rank)
    node.choice("fusedActivationFunction", "ActivationFunctionType", {"NONE": None})
    tensors = map(node.input, range(len(parts)))
    alike = [
        x if output.same_grid(tensor) else stored(b, real(b, x, tensor), output)
        for x, tensor in zip(parts, tensors, strict=True)
    ]
    return b.concat(alike, axis)


@reads("PACK", moves=True)
def pack(node: Node, b: Builder, *parts: Value) -> Value:
    return b.stack(parts, node.axis(node.options.axis, parts[0].rank + 1))


@reads("TILE", moves=True)
def tile(node: Node, b: Builder, x: Value, multiples: Value) -> Value:
    pairs = list(zip(node.sizes(multiples, signed=False), x.shape, strict=True))
    x = b.reshape(x, [size for _, own in pairs for size in (1, own)])
    tiled = b.broadcast(x, [size for pair in pairs for size in pair])
    return b.reshape(tiled, [count * own for count, own in pairs])


@reads("BROADCAST_TO", moves=True)
def broadcast_to(node: Node, b: Builder, x: Value, shape: Value) -> Value:
    return b.broadcast(x, node.sizes(shape, signed=False))


@reads("BROADCAST_ARGS")
def broadcast_args(node: Node, b: Builder, *shapes: Value) -> Value:
    length = max(node.static_size(x.size) for x in shapes)
    first, second = (b.pad(x, [(length - x.size, 0)], 1) for x in shapes)
    return b.select(b.equal(first, 1), second, first)


@reads("FILL", stored=True)
def fill(node: Node, b: Builder, shape: Value, value: Value) -> Value:
    return b.broadcast(b.reshape(value, ()), node.sizes(shape, signed=False))


@reads("RANGE")
def range_(node: Node, b: Builder, *bounds: Value) -> Value:
    start, limit, delta = (b.reshape(x, ()) for x in bounds)
    if delta.constant == 0:
        raise node.error("its step is zero")
    if start.dtype in FLOATS:
        steps = b.cast(b.apply(ops.ceil, b.div(b.sub(limit, start), delta)), I64)
        (count,) = node.sizes(steps, signed=False)
    else:
        (first,), (last,), (step,) = map(node.sizes, (start, limit, delta))
        sign = 1 - 2 * dims.less(step, 0)
        count = dims.ceil_div((last - first) * sign, dims.maximum(step * sign, 1))
    return b.add(b.mul(b.cast(b.iota(dims.maximum(count, 0)), start.dtype), delta), start)


@reads("SPACE_TO_DEPTH", moves=True)
def space_to_depth(node: Node, b: Builder, x: Value) -> Value:
    (batch, height, width, depth), k = x.shape, node.options.blockSize
    x = b.transpose(b.reshape(x, [batch, height // k, k, width // k, k, depth]), (0, 1, 3, 2, 4, 5))
    return b.reshape(x, [batch, height // k, width // k, k * k * depth])


@reads("DEPTH_TO_SPACE", moves=True)
def depth_to_space(node: Node, b: Builder, x: Value) -> Value:
    (batch, height, width, depth), k = x.shape, node.options.blockSize
    x = b.transpose(b.reshape(x, [batch, height, width, k, k, depth // k**2]), (0, 1, 3, 2, 4, 5))
    return b.reshape(x, [batch, height * k, width * k, depth // k**2])


def size_pairs(node: Node, table: Value) -> list[tuple[Dim, Dim]]:
    sizes = node.sizes(table, signed=False)
    return list(zip(sizes[::2], sizes[1::2], strict=True))


def stored_zero(node: Node, b: Builder, x: Value) -> Value:
    grid = node.output.grid
    return b.constant(grid.zero_point if grid else np.zeros(()), x.dtype)


@reads("SPACE_TO_BATCH_ND", stored=True)
def space_to_batch(node: Node, b: Builder, x: Value, block_shape: Value, pads: Value) -> Value:
    blocks = node.static_ints(block_shape)
    x = b.pad(x, [(0, 0), *size_pairs(node, pads), (0, 0)], stored_zero(node, b, x))
    batch, *sizes, depth = x.shape
    pairs = [(size // k, k) for size, k in zip(sizes, blocks, strict=True)]
    x = b.reshape(x, [batch, *(size for pair in pairs for size in pair), depth])
    last = x.rank - 1
    x = b.transpose(x, [*range(2, last, 2), 0, *range(1, last, 2), last])
    return b.reshape(x, [batch * dims.product(blocks), *(size for size, _ in pairs), depth])


@reads("BATCH_TO_SPACE_ND", moves=True)
def batch_to_space(node: Node, b: Builder, x: Value, block_shape: Value, crops: Value) -> Value:
    blocks = node.static_ints(block_shape)
    (stacked, *sizes, depth), count = x.shape, len(blocks)
    batch = stacked // dims.product(blocks)
    x = b.reshape(x, [*blocks, batch, *sizes, depth])
    pixels = (axis for i in range(count) for axis in (count + 1 + i, i))
    whole = [size * k for size, k in zip(sizes, blocks, strict=True)]
    x = b.reshape(b.transpose(x, [count, *pixels, x.rank - 1]), [batch, *whole, depth])
    for axis, (size, (low, high)) in enumerate(zip(whole, size_pairs(node, crops), strict=True), 1):
        b.require_at_least(size, low + high, "the crops remove more than all of an axis")
        x = b.slice_axis(x, axis, low, size - low - high)
    return x


def _on_diagonal(b: Builder, rows: Dim, columns: Dim) -> Value:
    return b.equal(b.unsqueeze(b.iota(rows), [1]), b.iota(columns))


@reads("MATRIX_DIAG", moves=True)
def matrix_diag(node: Node, b: Builder, x: Value) -> Value:
    return b.select(_on_diagonal(b, x.shape[-1], x.shape[-1]), b.unsqueeze(x, [x.rank]), 0)


@reads("MATRIX_SET_DIAG", moves=True)
def matrix_set_diag(node: Node, b: Builder, x: Value, diagonal: Value) -> Value:
    rows, columns = x.shape[-2:]
    column = b.pad(diagonal, [(0, 0)] * (x.rank - 2) + [(0, rows - diagonal.shape[-1])])
    return b.select(_on_diagonal(b, rows, columns), b.unsqueeze(column, [x.rank - 1]), x)
