"""Ops that report shapes, make tensors from them, or rearrange whole tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln.formats.common import shapes as common
from tensorkiln.formats.tflite.node import Node, reads, real, stored
from tensorkiln.formats.tflite.source import integers
from tensorkiln.ir import Dim, Value
from tensorkiln.ir.types import I32
from tensorkiln.ops import Builder


@reads("SHAPE", stored=True)
def shape(node: Node, b: Builder, x: Value) -> Value:
    return b.from_sizes(x.shape, node.output.dtype)


@reads("RANK", stored=True)
def rank(node: Node, b: Builder, x: Value) -> Value:
    return b.constant(x.rank, I32)


@reads("RESHAPE", moves=True)
def reshape(node: Node, b: Builder, x: Value, shape: Value | None = None) -> Value:
    sizes: Sequence[Dim]
    # The kernel prefers its options to any shape but a vector of int32.
    if shape is not None and shape.rank == 1 and (shape.dtype == I32 or not node.source.options):
        sizes = node.sizes(shape)
    else:
        # Old files write a scalar's shape as [0].
        sizes = integers(node.options.newShape if node.source.options else None)
        node.check_list(len(sizes))
        sizes = [] if sizes == [0] else sizes
    return common.reshape(node, b, x, sizes)


@reads("SQUEEZE", moves=True)
def squeeze(node: Node, b: Builder, x: Value) -> Value:
    if axes := integers(node.options.squeezeDims if node.source.options else None):
        return b.squeeze(x, node.axes(axes, x.rank))
    return b.reshape(x, [size for size in x.shape if node.static_size(size) != 1])


reads("EXPAND_DIMS", moves=True)(common.expand_dims)


reads("TRANSPOSE", moves=True)(common.transpose)


reads("REVERSE_V2", moves=True)(common.reverse)


@reads("CONCATENATION", moves=True)
def concatenation(node: Node, b: Builder, *parts: Value) -> Value:
    output, axis = node.output, node.axis(node.options.axis, parts[0].rank)
    node.choice("fused_activation_function", {"NONE": None})
    tensors = map(node.input, range(len(parts)))
    alike = [
        x if output.same_grid(tensor) else stored(b, real(b, x, tensor.grid), output)
        for x, tensor in zip(parts, tensors, strict=True)
    ]
    return b.concat(alike, axis)


@reads("PACK", moves=True)
def pack(node: Node, b: Builder, *parts: Value) -> Value:
    return b.stack(parts, node.axis(node.options.axis, parts[0].rank + 1))


reads("TILE", moves=True)(common.tile)


reads("BROADCAST_TO", moves=True)(common.broadcast_to)


reads("BROADCAST_ARGS")(common.broadcast_args)


reads("FILL", stored=True)(common.fill)


reads("RANGE")(common.range_)


@reads("SPACE_TO_DEPTH", moves=True)
def space_to_depth(node: Node, b: Builder, x: Value) -> Value:
    return common.space_to_depth(b, x, node.options.blockSize)


@reads("DEPTH_TO_SPACE", moves=True)
def depth_to_space(node: Node, b: Builder, x: Value) -> Value:
    return common.depth_to_space(b, x, node.options.blockSize)


def stored_zero(node: Node, b: Builder, x: Value) -> Value:
    grid = node.output.grid
    return b.constant(grid.zero_point if grid else np.zeros(()), x.dtype)


@reads("SPACE_TO_BATCH_ND", stored=True)
def space_to_batch(node: Node, b: Builder, x: Value, block_shape: Value, pads: Value) -> Value:
    return common.space_to_batch(node, b, x, block_shape, pads, stored_zero(node, b, x))


reads("BATCH_TO_SPACE_ND", moves=True)(common.batch_to_space)


reads("MATRIX_DIAG", moves=True)(common.matrix_diag)


reads("MATRIX_SET_DIAG", moves=True)(common.matrix_set_diag)
