"""Slices, splits and pads."""

from __future__ import annotations

from tensorkiln.formats.common import slicing as common
from tensorkiln.formats.common.shapes import size_pairs
from tensorkiln.formats.tflite.node import Node, reads
from tensorkiln.formats.tflite.rules.shapes import stored_zero
from tensorkiln.ir import Value, dims
from tensorkiln.ops import Builder

reads("SLICE", moves=True)(common.slice_)


@reads("STRIDED_SLICE", moves=True)
def strided_slice(
    node: Node, b: Builder, x: Value, begin: Value, end: Value, strides: Value
) -> Value:
    fields = ("begin", "end", "ellipsis", "newAxis", "shrinkAxis")
    masks = common.Masks._make(
        [*(getattr(node.options, f"{field}Mask") for field in fields), node.options.offset]
    )
    return common.strided_slice(node, b, x, begin, end, strides, masks)


@reads("SPLIT", moves=True)
def split(node: Node, b: Builder, axis: Value, x: Value) -> list[Value]:
    return common.split(node, b, axis, x, node.output_count)


reads("SPLIT_V", moves=True)(common.split_v)


@reads("UNPACK", moves=True)
def unpack(node: Node, b: Builder, x: Value) -> list[Value]:
    return common.unpack(b, x, node.axis(node.options.axis, x.rank), node.output_count)


@reads("PAD", "PADV2", stored=True)
def pad(node: Node, b: Builder, x: Value, pads: Value, value: Value | None = None) -> Value:
    value = stored_zero(node, b, x) if value is None else b.reshape(value, ())
    return b.pad(x, size_pairs(node, pads), value)


@reads("MIRROR_PAD", moves=True)
def mirror_pad(node: Node, b: Builder, x: Value, pads: Value) -> Value:
    skip = node.choice("mode", {"REFLECT": 1, "SYMMETRIC": 0})
    return common.mirror_pad(node, b, x, pads, skip)


@reads("DILATE", moves=True)
def dilate(node: Node, b: Builder, x: Value, dilations: Value, value: Value) -> Value:
    for axis, k in enumerate(node.static_ints(dilations)):
        shape = list(x.shape)
        pads = [(0, k - 1 if i == axis + 1 else 0) for i in range(x.rank + 1)]
        spread = b.pad(b.unsqueeze(x, [axis + 1]), pads, b.reshape(value, ()))
        shape[axis] *= k
        x = b.slice_axis(b.reshape(spread, shape), axis, 0, dims.maximum(shape[axis] - k + 1, 0))
    return x
