"""Dynamic-range layers, whose kernels round their float input to eight bits at every call."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.formats.tflite.node import Node
from tensorkiln.ir import Value
from tensorkiln.ir.types import I8
from tensorkiln.ops import Builder


def is_hybrid(node: Node) -> bool:
    grid = node.input(1).grid
    return node.input(0).grid is None and grid is not None and grid.block is None


def rounded(b: Builder, x: Value, first_axis: int, *, asymmetric: bool) -> Value:
    """`x` on an int8 grid that covers each of its parts from `first_axis` on."""
    axes = range(first_axis, x.rank)
    if asymmetric:
        low = b.minimum(b.reduce("min", x, axes, keepdims=True), 0)
        step = b.div(b.sub(b.maximum(b.reduce("max", x, axes, keepdims=True), 0), low), 255)
    else:
        step = b.div(b.reduce("max", b.abs(x), axes, keepdims=True), 127)
    scale = b.select(b.less(0, step), step, 1)
    zero_point = b.tensor(0, I8)
    if asymmetric:
        zero_point = b.cast(b.apply(ops.round_, b.sub(-128, b.div(low, scale))), I8)
    return b.emit(ops.dequantize, b.emit(ops.quantize, x, scale, zero_point), scale, zero_point)
