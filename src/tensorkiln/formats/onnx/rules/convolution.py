"""Convolutions: ordinary, transposed, deformable and causal."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.onnx import windows
from tensorkiln.formats.onnx.node import Node, reads
from tensorkiln.ir import Dim, Value, dims
from tensorkiln.ir.types import I64
from tensorkiln.ops import Builder, sampling
from tensorkiln.ops.resizing import positions, sum_all


def _kernel(node: Node, b: Builder, x: Value, filters: Value) -> tuple[Dim, ...]:
    if x.rank != filters.rank or x.rank < 3:
        raise node.error(f"cannot convolve {x.type} with {filters.type}")
    kernel = filters.shape[2:]
    stated = node.attr("kernel_shape", ()) or kernel
    message = f"kernel_shape {list(stated)} does not match the filters {filters.type}"
    for size, other in [(len(kernel), len(stated)), *zip(kernel, stated, strict=False)]:
        b.require_equal(size, other, message)
    return kernel


def _geometry(node: Node, axes: list[windows.Window]) -> dict[str, Any]:
    _, strides, dilations, pads = zip(*axes, strict=True)
    sliding = {"strides": strides, "dilations": dilations, "pads": pads}
    return {**sliding, "groups": node.attr("group", 1), "channels_last": False}


def conv_attributes(node: Node, b: Builder, x: Value, filters: Value) -> dict[str, Any]:
    return _geometry(node, windows.windows(node, x.shape[2:], _kernel(node, b, x, filters)))


def add_bias(b: Builder, x: Value, bias: Value | None) -> Value:
    if bias is None:
        return x
    return b.add(x, b.along(b.reshape(bias, [x.shape[1]]), 1, x.rank))


@reads("Conv")
def conv(node: Node, b: Builder, x: Value, filters: Value, bias: Value | None = None) -> Value:
    return add_bias(b, b.conv(x, filters, **conv_attributes(node, b, x, filters)), bias)


@reads("ConvTranspose")
def conv_transpose(
    node: Node, b: Builder, x: Value, filters: Value, bias: Value | None = None
) -> Value:
    kernel = [node.static_size(size) for size in _kernel(node, b, x, filters)]
    depth = node.static_size(filters.shape[0]) if node.attr("group", 1) > 1 else filters.shape[0]
    filters = b.conform(filters, [depth, filters.shape[1], *kernel])
    x = b.conform(x, [x.shape[0], filters.shape[0], *x.shape[2:]])
    mode, wanted = windows.auto_pad(node), node.attr("output_shape", ())[-len(kernel) :]
    extras = windows.per_axis(node, "output_padding", len(kernel), 0, 0)
    axes = windows.stated_windows(node, kernel)
    for axis, (window, length, extra) in enumerate(zip(axes, x.shape[2:], extras, strict=True)):
        low, high = (0, 0) if mode == "VALID" else window.pads
        full = (length - 1) * window.stride + window.span + extra
        if wanted or mode.startswith("SAME"):
            excess = full - (wanted[axis] if wanted else length * window.stride)
            # A result that must grow grows at its end.
            low = windows.halves(dims.maximum(excess, 0), mode)[0]
            high = excess - low
        axes[axis] = window._replace(pads=(low, high - extra))
    result = b.emit(ops.conv_transpose, x, filters, **_geometry(node, axes))
    for size in result.shape:
        b.require_at_least(size, 0, f"the pads exceed the result for {x.type}")
    return add_bias(b, result, bias)


@reads("DeformConv")
def deform_conv(
    node: Node,
    b: Builder,
    x: Value,
    filters: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
) -> Value:
    """Samples every tap of every window, then mixes the samples by a pointwise convolution."""
    kernel = [node.static_size(size) for size in _kernel(node, b, x, filters)]
    axes, (batch, channels, *lengths) = windows.windows(node, x.shape[2:], kernel), x.shape
    counts = [window.fits_in(length) for window, length in zip(axes, lengths, strict=True)]
    bundles, taps, rank = node.attr("offset_group", 1), dims.product(kernel), x.rank
    images = b.reshape(b.widen(x), [batch * bundles, channels // bundles, *lengths])
    offsets = b.conform(b.widen(offsets), [batch, bundles * taps * len(axes), *counts])
    offsets = b.reshape(offsets, [batch * bundles, taps, len(axes), *counts])
    neighbours = []
    for axis, (window, tap) in enumerate(zip(axes, np.indices(kernel), strict=True)):
        starts = b.mul(positions(b, counts[axis], offsets.dtype), window.stride)
        within = b.sub(b.constant(tap * window.dilation, offsets.dtype), window.pads[0])
        regular = b.add(b.along(starts, 2 + axis, rank), b.along(within, 1, rank))
        place = b.add(regular, b.squeeze(b.slice_axis(offsets, 2, axis, 1), [2]))
        neighbours.append(sampling.taps(b, place, lengths[axis], "linear", "zeros"))
    image = b.along(positions(b, batch * bundles, I64), 0, rank)
    images = b.move_axis(images, 1, rank - 1)
    samples = sum_all(b, sampling.weighted_pixels(b, images, image, neighbours))
    if mask is not None:
        samples = b.mul(samples, b.reshape(b.widen(mask), [*samples.shape[:-1], 1]))
    samples = b.reshape(b.move_axis(samples, rank, 1), [batch, channels * taps, *counts])
    mixers = b.reshape(filters, [filters.shape[0], filters.shape[1] * taps, *[1] * len(axes)])
    mixed = b.conv(samples, b.widen(mixers), groups=node.attr("group", 1))
    return add_bias(b, b.cast(mixed, x.dtype), bias)


@reads("CausalConvWithState")
def causal_conv(
    node: Node,
    b: Builder,
    x: Value,
    filters: Value,
    bias: Value | None = None,
    past: Value | None = None,
) -> list[Value]:
    (batch, channels, length), dilation = x.shape, node.attr("dilation", 1)
    history = (filters.shape[2] - 1) * dilation
    shape = [batch, channels, history]
    joined = b.concat([b.full(shape, 0, x.dtype) if past is None else b.conform(past, shape), x], 2)
    groups = node.static_size(channels)
    filters = b.conform(filters, [groups, 1, filters.shape[2]])
    result = b.conv(b.widen(joined), b.widen(filters), dilations=[dilation], groups=groups)
    result = add_bias(b, result, bias and b.widen(bias))
    if node.choice("activation", {"none": False, "silu": True, "swish": True}, "none"):
        result = b.mul(result, b.logistic(result))
    return [b.cast(result, x.dtype), b.slice_axis(joined, 2, length, history)]


@reads("Col2Im")
def col2im(node: Node, b: Builder, x: Value, image_shape: Value, block_shape: Value) -> Value:
    lengths, kernel = node.sizes(image_shape, signed=False), node.static_ints(block_shape)
    axes, rank = windows.windows(node, lengths, kernel), 2 * len(kernel)
    padded = [sum(window.pads, length) for window, length in zip(axes, lengths, strict=True)]
    place = b.constant(0, I64)
    for axis, (window, length) in enumerate(zip(axes, lengths, strict=True)):
        b.require_at_least(padded[axis], window.span, "a block is larger than the image")
        taps = b.mul(positions(b, window.size, I64), window.dilation)
        starts = b.mul(positions(b, window.fits_in(length), I64), window.stride)
        own = b.add(b.along(taps, axis, rank), b.along(starts, len(kernel) + axis, rank))
        place = b.add(b.mul(place, padded[axis]), own)
    planes = [x.shape[0], x.shape[1] // dims.product(kernel)]
    updates = b.reshape(x, [*planes, place.size])
    places = b.broadcast(b.along(place, 2, 3), updates.shape)
    empty = b.full([*planes, dims.product(padded)], 0, x.dtype)
    image = b.reshape(b.scatter_elements(empty, places, updates, 2, "sum"), planes + padded)
    return b.slice(image, [0, 0, *(window.pads[0] for window in axes)], planes + lengths)
