"""Convolutions and pools, with their channels first or last."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.common import images, shapes, slicing
from tensorkiln.formats.tensorflow.dilation import DILATED
from tensorkiln.formats.tensorflow.node import Node, reads
from tensorkiln.formats.tensorflow.rules.movement import mirror_pad
from tensorkiln.ir import Dim, Value, dims
from tensorkiln.ir.types import FLOATS
from tensorkiln.ops import Builder
from tensorkiln.ops.reduction import window_counts

Pads = list[tuple[Dim, Dim]]


class _Window(NamedTuple):
    """For the spatial axes alone."""

    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Pads


def _spatial(node: Node, items: Sequence[Any]) -> Sequence[Any]:
    return items[1:-1] if node.channels_last else items[2:]


def _pads(
    node: Node,
    sizes: Sequence[Dim],
    window: Sequence[Dim],
    strides: Sequence[int],
    rates: Sequence[int],
) -> Pads:
    """For every axis."""
    padding = node.choice("padding", {name: name for name in ("SAME", "VALID", "EXPLICIT")})
    if padding == "EXPLICIT":
        listed = node["explicit_paddings"]
        return list(zip(listed[::2], listed[1::2], strict=True))
    if padding == "VALID":
        return [(0, 0)] * len(sizes)
    return images.same_pads(sizes, window, strides, rates)


def _window(node: Node, shape: Sequence[Dim], sizes: Sequence[Dim]) -> _Window:
    """Of a convolution whose input has this shape."""
    strides, rates = node["strides"], node.get("dilations") or [1] * len(shape)
    window = [1, *sizes, 1] if node.channels_last else [1, 1, *sizes]
    for steps in (strides, rates):
        if math.prod(steps) != math.prod(_spatial(node, steps)) or min(steps) < 1:
            raise node.error(f"{list(steps)} must be positive, and one but along spatial axes")
    pads = _pads(node, shape, window, strides, rates)
    return _Window(_spatial(node, strides), _spatial(node, rates), list(_spatial(node, pads)))


def _features_first(b: Builder, filters: Value, depthwise: bool) -> Value:
    """From [*window, channels, features]. A depthwise filter has each channel's own features."""
    if depthwise:
        filters = b.reshape(filters, [*filters.shape[:-2], 1, dims.product(filters.shape[-2:])])
    return b.transpose(filters, [filters.rank - 1, filters.rank - 2, *range(filters.rank - 2)])


def _convolved(node: Node, b: Builder, x: Value, filters: Value, window: _Window) -> Value:
    depthwise, channels = "Depthwise" in node.op, x.shape[-1 if node.channels_last else 1]
    depth = node.static_size(filters.shape[-2])
    # Where the number of channels is open, so would that of the groups be.
    groups = max(channels // depth, 1) if isinstance(channels, int) else 1
    groups = depth if depthwise else max(groups, node.get("groups", 1))
    filters = _features_first(b, filters, depthwise)
    return b.conv(x, filters, groups=groups, channels_last=node.channels_last, **window._asdict())


@reads("Conv", "Conv2D", "Conv3D", "DepthwiseConv2dNative")
def conv(node: Node, b: Builder, x: Value, filters: Value) -> Value:
    batch = x.shape[: node.get("batch_dims", x.rank - filters.rank + 1)]
    x = b.reshape(x, [dims.product(batch), *x.shape[len(batch) :]])
    result = _convolved(node, b, x, filters, _window(node, x.shape, filters.shape[:-2]))
    return b.reshape(result, [*batch, *result.shape[1:]])


@reads("FusedPadConv2D", "FusedResizeAndPadConv2D")
def padded_conv(node: Node, b: Builder, x: Value, *rest: Value) -> Value:
    """As version 1's `optimize_for_inference` writes a convolution and the ops before it."""
    *size, pads, filters = rest
    if size:
        corners = images.Corners(node["resize_align_corners"], centred=False)
        x = images.resize_bilinear(node, b, x, size[0], corners)
    return conv(node, b, mirror_pad(node, b, x, pads), filters)


@reads(*(DILATED + name for name in ("Conv2D", "Conv3D", "DepthwiseConv2dNative")))
def dilated_conv(
    node: Node, b: Builder, x: Value, blocks: Value, pads: Value, filters: Value, crops: Value
) -> Value:
    rates = node.static_ints(blocks)
    pairs = zip(shapes.size_pairs(node, pads), shapes.size_pairs(node, crops), strict=True)
    # What would be cropped is not computed.
    net: Pads = [(pad[0] - crop[0], pad[1] - crop[1]) for pad, crop in pairs]
    for axis, pair in enumerate(net, 1):
        low, high = (dims.maximum(-size, 0) for size in pair)
        x = b.slice_axis(x, axis, low, x.shape[axis] - low - high)
    net = [(dims.maximum(low, 0), dims.maximum(high, 0)) for low, high in net]
    if filters.rank > x.rank:
        filters = b.squeeze(filters, [0])
    return _convolved(node, b, x, filters, _Window([1] * len(rates), rates, net))


@reads("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
def conv_transpose(node: Node, b: Builder, sizes: Value, filters: Value, x: Value) -> Value:
    shape, axis = node.sizes(sizes, signed=False), x.rank - 1 if node.channels_last else 1
    *window, depth, _ = filters.shape
    if len(shape) == x.rank - 2:
        shape.insert(0, x.shape[0])
        shape.insert(axis, depth)
    strides, rates, forward = _window(node, shape, window)
    pads = []
    # The low pads are those of the convolution that this one undoes.
    for own, size, k, stride, rate, (low, _) in zip(
        _spatial(node, x.shape), _spatial(node, shape), window, strides, rates, forward, strict=True
    ):
        pads.append((low, (own - 1) * stride + (k - 1) * rate + 1 - low - size))
    filters = _features_first(b, filters, "Depthwise" in node.op)
    groups = node.static_size(shape[axis]) // node.static_size(filters.shape[1])
    x = b.conform(x, [filters.shape[0] if i == axis else size for i, size in enumerate(x.shape)])
    geometry = _Window(strides, rates, pads)._asdict()
    return b.emit(
        ops.conv_transpose, x, filters, groups=groups, channels_last=axis != 1, **geometry
    )


@reads("MaxPool", "MaxPool3D", "MaxPoolV2", "AvgPool", "AvgPool3D")
def pool(node: Node, b: Builder, x: Value, *geometry: Value) -> Value:
    window, strides = (
        map(node.static_ints, geometry) if geometry else (node["ksize"], node["strides"])
    )
    if len(_spatial(node, x.shape)) != 2 + node.op.endswith("3D"):
        raise node.error(f"{x.type} does not have the axes of its data_format")
    ones = [1] * x.rank
    pads = _pads(node, x.shape, window, strides, ones)
    if node.op.startswith("Max"):
        return b.reduce_window("max", x, window, strides, ones, pads)
    attrs = {"window": window, "strides": strides, "dilations": ones, "pads": pads}
    return b.windowed(ops.average_pool, x, counted=[(0, 0)] * x.rank, **attrs)


def _taps(
    node: Node, x: Value, window: Sequence[int], rates: Sequence[int], outside: float
) -> list[Value]:
    """For each place in the window, row by row, what all windows see there."""
    b, strides = node.b, node["strides"]
    if x.dtype not in FLOATS and not math.isfinite(outside):
        raise node.unsupported(f"{x.dtype.name} is not supported: cast its input to a float")
    pads = _pads(node, x.shape, window, strides, rates)
    counts = window_counts(x.shape, window, strides, rates, pads)
    x = b.pad(x, pads, outside)
    starts = ([i * rate for i, rate in zip(tap, rates, strict=True)] for tap in np.ndindex(*window))
    return [b.slice(x, start, counts, strides) for start in starts]


@reads("ExtractImagePatches", "ExtractVolumePatches")
def patches(node: Node, b: Builder, x: Value) -> Value:
    return b.concat(_taps(node, x, node["ksizes"], node.get("rates", [1] * x.rank), 0), x.rank - 1)


@reads("Dilation2D")
def morphological_dilation(node: Node, b: Builder, x: Value, filters: Value) -> Value:
    height, width = map(node.static_size, filters.shape[:2])
    rows = slicing.unpack(
        b, b.reshape(filters, [height * width, filters.shape[2]]), 0, height * width
    )
    taps = _taps(node, x, [1, height, width, 1], node["rates"], -math.inf)
    return functools.reduce(b.maximum, map(b.add, taps, rows))


@reads("MaxPoolWithArgmax")
def max_pool_with_places(node: Node, b: Builder, x: Value) -> list[Value]:
    largest, ones = pool(node, b, x), [1] * 4
    shape = x.shape if node["include_batch_in_index"] else (1, *x.shape[1:])
    places = _taps(node, b.reshape(b.iota(dims.product(shape)), shape), node["ksize"], ones, -1)
    taps = _taps(node, x, node["ksize"], ones, -math.inf)
    found = places[-1]
    for tap, place in zip(reversed(taps), reversed(places), strict=True):
        is_largest = b.or_(b.equal(tap, largest), b.is_nan(tap))
        found = b.select(b.and_(is_largest, b.less_equal(0, place)), place, found)
    return [largest, b.cast(found, node["Targmax"])]
