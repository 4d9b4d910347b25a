"""Ops that keep some elements, as many as the data says."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.formats.onnx.node import Node, reads
from tensorkiln.ir import Value
from tensorkiln.ir.types import BOOL
from tensorkiln.ops import Builder, dynamic


def _true_places(b: Builder, x: Value) -> Value:
    # Before opset 11 exporters wrote a range as the places of a tensor of ones.
    source = x
    while op := source.producer(ops.broadcast, ops.reshape):
        source = op.operands[0]
    if x.rank == 1 and source.constant is not None and source.constant.all():
        return b.unsqueeze(b.iota(x.size), [0])
    return dynamic.emit_sized(b, dynamic.nonzero, b.cast(x, BOOL))[0]


@reads("NonZero")
def nonzero(node: Node, b: Builder, x: Value) -> Value:
    if x.rank == 0:
        return b.slice_axis(_true_places(b, b.reshape(x, [1])), 0, 0, 0)
    return _true_places(b, x)


def _along_axis(node: Node, b: Builder, x: Value) -> tuple[Value, int]:
    return (x, node.axis()) if "axis" in node.attributes else (b.reshape(x, [x.size]), 0)


@reads("Compress")
def compress(node: Node, b: Builder, x: Value, condition: Value) -> Value:
    x, axis = _along_axis(node, b, x)
    places = _true_places(b, b.reshape(condition, [condition.size]))
    return b.gather(x, b.squeeze(places, [0]), axis)


@reads("Unique")
def unique(node: Node, b: Builder, x: Value) -> list[Value]:
    x, axis = _along_axis(node, b, x)
    rows, ascending = b.move_axis(x, axis, 0), bool(node.attr("sorted", 1))
    firsts, inverse, counts = dynamic.emit_sized(b, dynamic.unique, rows, sorted=ascending)
    return [b.gather(x, firsts, axis), firsts, inverse, counts]
