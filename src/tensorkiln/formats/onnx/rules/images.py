"""Resizing, warping and cropping images, and choosing among boxes."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from tensorkiln import ops
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.onnx.node import Node, reads
from tensorkiln.ir import Dim, Value, dims
from tensorkiln.ir.types import BOOL, F32, I64
from tensorkiln.ops import Builder, resizing, sampling
from tensorkiln.ops.resizing import Axis, Method, positions, resized, sum_all

_LARGEST_DENOMINATOR = 4096
# A product that falls short of a whole number by this share of it rounds up to it in float32.
_ALWAYS_ROUNDED_AWAY = Fraction(1, 2**25)


def _items(node: Node, b: Builder, vector: Value | None) -> list[float | Value]:
    """A vector's elements, as numbers where they are known. Exporters mark absence by emptiness."""
    if vector is None:
        return []
    if vector.constant is not None:
        return [float(item) for item in vector.constant.flat]
    if (op := vector.producer(ops.concat)) and op.axis == 0:
        return [item for part in op.operands for item in _items(node, b, part)]
    vector = b.reshape(vector, [count := node.static_size(vector.size)])
    return [b.squeeze(b.slice_axis(vector, 0, i, 1), [0]) for i in range(count)]


def scaled_size(size: Dim, scale: float) -> Dim | None:
    """The product is taken in float32, so 10 times the float nearest 0.7 is 7.

    None if no formula gives that for an open size: 1.3 takes 80 to 104, but 90 to 116.
    """
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    stored = Fraction(float(np.float32(scale)))
    ratio = stored.limit_denominator(_LARGEST_DENOMINATOR)
    if np.float32(ratio) != np.float32(scale) or ratio - stored > ratio * _ALWAYS_ROUNDED_AWAY:
        return None
    return size * ratio.numerator // ratio.denominator


def _by_scales(
    node: Node, b: Builder, old: Sequence[Dim], scales: Sequence[float | Value]
) -> list[Axis]:
    known: list[Dim | None] = []
    late = []
    for size, scale in zip(old, scales, strict=True):
        if not isinstance(scale, Value) and not 0 < scale < np.inf:
            raise node.error(f"the scale {scale} is not a positive number")
        known.append(None if isinstance(scale, Value) else scaled_size(size, scale))
        if known[-1] is None:
            late.append(b.mul(b.cast(b.tensor(scale, F32), F32), size))
    late_sizes = iter(node.sizes(b.cast(b.stack(late, 0), I64), signed=False) if late else ())
    return [
        Axis(next(late_sizes) if size is None else size, None if scale == 1 else scale)
        for size, scale in zip(known, scales, strict=True)
    ]


def _by_sizes(node: Node, b: Builder, old: Sequence[Dim], new: Sequence[Dim]) -> list[Axis]:
    policies = {"stretch": None, "not_larger": "min", "not_smaller": "max"}
    if (pick := node.choice("keep_aspect_ratio_policy", policies, "stretch")) is None:
        return [Axis(size) for size in new]
    before, after = (b.cast(b.from_sizes(sizes), F32) for sizes in (old, new))
    scale = b.reduce(pick, b.div(after, before), [0])
    sizes = node.sizes(b.cast(b.add(b.mul(before, scale), 0.5), I64), signed=False)
    return [
        Axis(size, scale if scale.constant is None else float(scale.constant)) for size in sizes
    ]


def _resize(b: Builder, x: Value, axes: Sequence[Axis], method: Method) -> Value:
    if x.dtype == BOOL and method.mode != "nearest":
        raise UnsupportedError(f"{b.origin}: bools have no {method.mode} interpolation")
    for old, axis in zip(x.shape, axes, strict=True):
        if axis.scale is None and axis.size != old:
            b.require_at_least(axis.size, 0, "a size is negative")
            b.require_at_least(old, dims.minimum(axis.size, 1), "an empty axis cannot grow")
    if any(isinstance(item, Value) for axis in axes for item in (axis.scale, *(axis.crop or ()))):
        return resized(b, x, axes, method)
    shape, scales, crops = zip(*axes, strict=True)
    return b.emit(ops.resize, x, shape=shape, scales=scales, crops=crops, **method._asdict())


def _mode(node: Node) -> str:
    older = {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}
    default = "linear" if node.op_type == "GridSample" else "nearest"
    mode: str = node.one_of("mode", [*resizing.SUPPORT, *older], default)
    return older.get(mode, mode)


@reads("Resize", since=11)
def resize(
    node: Node,
    b: Builder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
) -> Value:
    method = Method(
        _mode(node),
        node.one_of("coordinate_transformation_mode", resizing.COORDINATES, "half_pixel"),
        node.one_of("nearest_mode", resizing.ROUNDINGS, "round_prefer_floor"),
        node.attr("cubic_coeff_a", -0.75),
        bool(node.attr("exclude_outside", 0)),
        bool(node.attr("antialias", 0)),
        node.attr("extrapolation_value", 0.0),
    )
    chosen = node.axes(node.attr("axes", ()) or range(x.rank))
    old, factors = [x.shape[axis] for axis in chosen], _items(node, b, scales)
    new = [] if sizes is None else node.sizes(sizes, signed=False)
    if sorted((len(factors), len(new))) != [0, len(chosen)]:
        raise node.error(f"needs either scales or sizes, for {len(chosen)} axes")
    changes = _by_scales(node, b, old, factors) if factors else _by_sizes(node, b, old, new)
    if method.coordinates == "tf_crop_and_resize" and (edges := _items(node, b, roi)):
        crops = zip(edges[: len(chosen)], edges[len(chosen) :], strict=True)
        changes = [
            axis._replace(crop=None if crop == (0, 1) else crop)
            for axis, crop in zip(changes, crops, strict=True)
        ]
    by_axis = dict(zip(chosen, changes, strict=True))
    return _resize(b, x, [by_axis.get(at, Axis(size)) for at, size in enumerate(x.shape)], method)


@reads("Resize", until=10)
@reads("Upsample", since=7)
def resize_asymmetric(node: Node, b: Builder, x: Value, scales: Value | None = None) -> Value:
    method = Method(_mode(node), "asymmetric", "floor")
    factors = _items(node, b, scales) or node.attr("scales")
    if len(factors) != x.rank:
        raise node.error(f"needs {x.rank} scales, not {len(factors)}")
    if node.op_type == "Resize" and method.mode == "nearest" and scales is not None:
        # The specification is silent. ONNX Runtime rounds up along an axis that shrinks.
        known = [float(scale) for scale in node.static(scales).flat]
        if min(known) < 1:
            shrunk = _by_scales(node, b, x.shape, [min(scale, 1.0) for scale in known])
            x = _resize(b, x, shrunk, method._replace(rounding="ceil"))
        factors = [max(scale, 1.0) for scale in known]
    return _resize(b, x, _by_scales(node, b, x.shape, factors), method)


@reads("GridSample")
@reads("GridSample", domain="com.microsoft")
def grid_sample(node: Node, b: Builder, x: Value, grid: Value) -> Value:
    return b.emit(
        ops.grid_sample,
        x,
        b.conform(grid, [x.shape[0], *grid.shape[1:-1], x.rank - 2]),
        mode=_mode(node),
        padding=node.one_of("padding_mode", sampling.PADDINGS, "zeros"),
        align_corners=bool(node.attr("align_corners", 0)),
        channels_last=False,
    )


@reads("AffineGrid")
def affine_grid(node: Node, b: Builder, theta: Value, size: Value) -> Value:
    batch, _, *lengths = node.sizes(size, signed=False)
    count = len(lengths)
    matrices = b.widen(b.conform(theta, [batch, count, count + 1]))
    columns = [
        b.reshape(b.slice_axis(matrices, 2, i, 1), [batch, *[1] * count, count])
        for i in range(count + 1)
    ]
    for axis, length in enumerate(lengths):
        twice = b.mul(positions(b, length, matrices.dtype), 2)
        if node.attr("align_corners", 0):
            shares = b.div(twice, dims.maximum(length - 1, 1))
        else:
            shares = b.div(b.add(twice, 1), length)
        column = count - 1 - axis
        columns[column] = b.mul(columns[column], b.along(b.sub(shares, 1), axis + 1, count + 2))
    return b.cast(sum_all(b, columns[::-1]), theta.dtype)


@reads("CenterCropPad")
def center_crop_pad(node: Node, b: Builder, x: Value, shape: Value) -> Value:
    axes = node.axes(node.attr("axes", ()) or range(x.rank))
    pads: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    for axis, wanted in zip(axes, node.sizes(shape, signed=False), strict=True):
        kept = dims.minimum(x.shape[axis], wanted)
        x = b.slice_axis(x, axis, (x.shape[axis] - kept) // 2, kept)
        pads[axis] = ((wanted - kept) // 2, wanted - kept - (wanted - kept) // 2)
    return b.pad(x, pads)


@reads("NonMaxSuppression")
def non_max_suppression(
    node: Node,
    b: Builder,
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    overlap: Value | None = None,
    least: Value | None = None,
) -> Value:
    limit, overlap, least = (
        b.reshape(value, []) if value and value.size != 0 else None
        for value in (limit, overlap, least)
    )
    return b.emit(
        ops.non_max_suppression,
        b.conform(boxes, [scores.shape[0], scores.shape[-1], 4]),
        scores,
        limit or b.constant(0, I64),
        overlap or b.constant(0, scores.dtype),
        *filter(None, [least]),
        centred=node.choice("center_point_box", {0: False, 1: True}, 0),
        defines=[b.fresh_symbol()],
    )
