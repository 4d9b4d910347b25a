"""Pooling over windows, whole images and boxes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.onnx import windows
from tensorkiln.formats.onnx.node import Node, reads
from tensorkiln.ir import Dim, Value, dims
from tensorkiln.ir.types import FLOATS, I64
from tensorkiln.ops import Builder
from tensorkiln.ops.resizing import positions


def _geometry(node: Node, x: Value) -> tuple[dict[str, Any], list[windows.Pair]]:
    """The attributes of `reduce_window`, and the part of its pads that the node itself states."""
    stated = axes = windows.windows(node, x.shape[2:], node.attr("kernel_shape"))
    if node.attr("ceil_mode", 0) and not windows.auto_pad(node).startswith("SAME"):
        axes = [w._replace(pads=w.ceiling_pads(n)) for w, n in zip(axes, x.shape[2:], strict=True)]
    whole = [windows.Window(1, 1, 1, (0, 0))] * 2
    columns = zip(*whole, *axes, strict=True)
    own = [
        (a.pads[0], dims.minimum(a.pads[1], b.pads[1]))
        for a, b in zip(whole + stated, whole + axes, strict=True)
    ]
    return dict(zip(("window", "strides", "dilations", "pads"), columns, strict=True)), own


@reads("AveragePool")
def average_pool(node: Node, b: Builder, x: Value) -> Value:
    geometry, own = _geometry(node, x)
    counted = own if node.attr("count_include_pad", 0) else [(0, 0)] * x.rank
    return b.windowed(ops.average_pool, x, counted=counted, **geometry)


@reads("MaxPool")
def max_pool(node: Node, b: Builder, x: Value) -> list[Value | None]:
    geometry, _ = _geometry(node, x)
    largest = b.reduce_window("max", x, **geometry)
    return [largest, _places_of(node, b, x, largest, geometry) if node.wants(1) else None]


def _places_of(node: Node, b: Builder, x: Value, largest: Value, geometry: dict[str, Any]) -> Value:
    """The flat index of the first element of each window that equals its largest."""
    axes = list(map(windows.Window, *geometry.values()))
    order = [0, 1, *(range(x.rank)[:1:-1] if node.attr("storage_order", 0) else range(2, x.rank))]
    numbers = b.reshape(b.iota(x.size), [x.shape[axis] for axis in order])
    numbers = b.pad(b.transpose(numbers, order), geometry["pads"], -1)
    padded = b.pad(x, geometry["pads"])
    found = b.full(largest.shape, -1, I64)
    for tap in reversed(list(np.ndindex(*geometry["window"]))):
        starts = [place * window.dilation for place, window in zip(tap, axes, strict=True)]
        seen, number = (
            b.slice(t, starts, largest.shape, geometry["strides"]) for t in (padded, numbers)
        )
        same = b.equal(seen, largest)
        if x.dtype in FLOATS:
            same = b.or_(same, b.is_nan(seen))
        found = b.select(b.and_(same, b.less_equal(0, number)), number, found)
    return found


def _p_norm(node: Node, b: Builder, x: Value, total: Callable[[Value], Value]) -> Value:
    power, wide = node.attr("p", 2), b.widen(x)
    if power == 1:
        return b.cast(total(b.abs(wide)), x.dtype)
    if power == 2:
        return b.cast(b.sqrt(total(b.mul(wide, wide))), x.dtype)
    return b.cast(b.pow(total(b.pow(b.abs(wide), power)), 1 / power), x.dtype)


@reads("LpPool")
def lp_pool(node: Node, b: Builder, x: Value) -> Value:
    geometry, _ = _geometry(node, x)
    return _p_norm(node, b, x, lambda powers: b.reduce_window("sum", powers, **geometry))


@reads("GlobalLpPool")
def global_lp_pool(node: Node, b: Builder, x: Value) -> Value:
    spatial = range(2, x.rank)
    return _p_norm(node, b, x, lambda powers: b.reduce("sum", powers, spatial, keepdims=True))


@reads("GlobalAveragePool")
def global_average_pool(node: Node, b: Builder, x: Value) -> Value:
    return b.mean(x, range(2, x.rank), keepdims=True)


@reads("GlobalMaxPool")
def global_max_pool(node: Node, b: Builder, x: Value) -> Value:
    return b.reduce("max", x, range(2, x.rank), keepdims=True)


@reads("MaxUnpool")
def max_unpool(
    node: Node, b: Builder, x: Value, indices: Value, output_shape: Value | None = None
) -> Value:
    shape: list[Dim] = list(x.shape[:2])
    if output_shape is not None:
        shape = node.sizes(output_shape, signed=False)
    else:
        axes = windows.windows(node, x.shape[2:], node.attr("kernel_shape"))
        for length, (size, stride, _, (low, high)) in zip(x.shape[2:], axes, strict=True):
            shape.append((length - 1) * stride + size - low - high)
    flat = [b.reshape(b.conform(t, x.shape), [x.size]) for t in (indices, x)]
    empty = b.full([dims.product(shape)], 0, x.dtype)
    return b.reshape(b.scatter_elements(empty, flat[0], flat[1], 0), shape)


@reads("RoiAlign")
def roi_align(node: Node, b: Builder, x: Value, boxes: Value, owners: Value) -> Value:
    shifts = {"half_pixel": True, "output_half_pixel": False}
    default = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    return b.emit(
        ops.roi_align,
        x,
        b.conform(boxes, [boxes.shape[0], 4]),
        b.conform(owners, boxes.shape[:1]),
        bins=[node.attr("output_height", 1), node.attr("output_width", 1)],
        combine=node.choice("mode", {"avg": "mean", "max": "max"}, "avg"),
        half_pixel=node.choice("coordinate_transformation_mode", shifts, default),
        samples=max(node.attr("sampling_ratio", 0), 0),
        scale=node.attr("spatial_scale", 1.0),
    )


@reads("MaxRoiPool")
def max_roi_pool(node: Node, b: Builder, x: Value, boxes: Value) -> Value:
    boxes = b.widen(b.conform(boxes, [boxes.shape[0], 5]))
    scaled = b.mul(boxes, node.attr("spatial_scale", 1.0))
    edges = b.mul(b.apply(ops.sign, scaled), b.floor(b.add(b.abs(scaled), 0.5)))

    def pool(step: Value) -> list[Value]:
        def field(table: Value, column: int) -> Value:
            return b.squeeze(b.slice_axis(b.gather(table, step, 0), 0, column, 1), [0])

        image, filled = b.gather(x, b.cast(field(boxes, 0), I64), 0), []
        for axis, bins in enumerate(node.attr("pooled_shape"), 1):
            first, last = field(edges, 3 - axis), field(edges, 5 - axis)
            width = b.div(b.maximum(b.add(b.sub(last, first), 1), 1), bins)
            number = b.along(positions(b, bins, boxes.dtype), axis, 4)
            pixel = b.sub(b.along(positions(b, image.shape[axis], boxes.dtype), axis + 1, 4), first)
            inside = b.and_(
                b.less_equal(b.floor(b.mul(number, width)), pixel),
                b.less(pixel, b.apply(ops.ceil, b.mul(b.add(number, 1), width))),
            )
            image = b.reduce(
                "max", b.select(inside, b.unsqueeze(image, [axis]), -np.inf), [axis + 1]
            )
            filled.append(b.reduce("max", inside, [axis + 1]))
        return [b.select(b.and_(*filled), image, 0)]

    return b.scan(boxes.shape[0], [], pool)[0]
