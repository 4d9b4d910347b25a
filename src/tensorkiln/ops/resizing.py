"""Resizing by interpolation, one axis after another."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tensorkiln.ir import Dim, DType, Op, TensorType, Value, dims, limits
from tensorkiln.ir.types import F32, F64, FLOATS, I64
from tensorkiln.ops import elementwise as ew
from tensorkiln.ops.define import composite, expect

if TYPE_CHECKING:
    from tensorkiln.ops.builder import Builder

# How far each kernel reaches from its centre.
SUPPORT = {"nearest": 0, "linear": 1, "cubic": 2}
COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "asymmetric",
    "align_corners",
    "tf_crop_and_resize",
)
# Rounding errors must not break a tie. This is ONNX Runtime's margin.
_TIE = 1e-6


def _rounded(b: Builder, x: Value, threshold: float) -> Value:
    below = b.floor(x)
    return b.add(below, b.cast(b.less(threshold, b.sub(x, below)), x.dtype))


ROUNDINGS: dict[str, Callable[[Builder, Value], Value]] = {
    "floor": lambda b, x: b.apply(ew.floor, x),
    "ceil": lambda b, x: b.apply(ew.ceil, x),
    "round_prefer_floor": lambda b, x: _rounded(b, x, 0.5 + _TIE),
    "round_prefer_ceil": lambda b, x: _rounded(b, x, 0.5 - _TIE),
}
# With these, enlarging by a whole factor repeats each element.
_REPEATING = {("asymmetric", "floor"), ("tf_half_pixel_for_nn", "floor")} | {
    (coordinates, rounding)
    for coordinates in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
    for rounding in ("round_prefer_floor", "round_prefer_ceil")
}
_MOST_UNROLLED_TAPS = 4


class Method(NamedTuple):
    """The attributes of `resize` that all axes share, with ONNX's meanings."""

    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"
    cubic_a: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    fill: float = 0.0


class Axis(NamedTuple):
    """A new size. The scale is the ratio of sizes unless given; `crop` is in shares of the axis."""

    size: Dim
    scale: float | Value | None = None
    crop: tuple[float | Value, float | Value] | None = None


def positions(b: Builder, length: Dim, dtype: DType) -> Value:
    """`0..length`, as a constant where it can be one, so that tables made from it fold."""
    if isinstance(length, int):
        return b.constant(np.arange(length), dtype)
    return b.cast(b.iota(length), dtype)


def cubic_weight(b: Builder, distance: Value, a: float) -> Value:
    """Keys's kernel, at a distance that is not negative."""
    d = distance
    near = b.add(b.mul(b.mul(b.sub(b.mul(d, a + 2), a + 3), d), d), 1)
    far = b.mul(b.sub(b.mul(b.add(b.mul(b.sub(d, 5), d), 8), d), 4), a)
    return b.select(b.less_equal(d, 1), near, b.select(b.less(d, 2), far, 0))


def _sources(b: Builder, old: Dim, axis: Axis, scale: Value, coordinates: str) -> Value:
    """Where in the input each output lies. The order of operations decides ties: keep it."""
    dtype = scale.dtype
    index = positions(b, axis.size, dtype)
    gaps, several = dims.maximum(axis.size - 1, 1), b.less(1, b.tensor(axis.size, dtype))
    if coordinates == "asymmetric":
        return b.div(index, scale)
    if coordinates == "align_corners":
        return b.div(b.mul(index, old - 1), gaps)
    if coordinates == "tf_crop_and_resize":
        start, end = (b.cast(b.tensor(edge, dtype), dtype) for edge in axis.crop or (0, 1))
        spread = b.div(b.mul(b.mul(index, b.sub(end, start)), old - 1), gaps)
        middle = b.mul(b.mul(b.add(start, end), 0.5), old - 1)
        return b.select(several, b.add(b.mul(start, old - 1), spread), middle)
    if coordinates == "half_pixel_symmetric":
        lost = b.sub(1, b.div(axis.size, b.mul(scale, old)))
        shift, index, scale = (b.cast(x, F64) for x in (b.mul(lost, old), index, scale))
        return b.cast(b.sub(b.add(b.mul(shift, 0.5), b.div(b.add(index, 0.5), scale)), 0.5), dtype)
    centres = b.div(b.add(index, 0.5), scale)
    if coordinates == "tf_half_pixel_for_nn":
        return centres
    sources = b.sub(centres, 0.5)
    return b.select(several, sources, 0) if coordinates == "pytorch_half_pixel" else sources


def _radius(old: Dim, axis: Axis, method: Method) -> Dim:
    support = SUPPORT[method.mode]
    if not method.antialias:
        return support
    if isinstance(axis.scale, float):
        return math.ceil(support / min(axis.scale, 1))
    if axis.scale is None:
        return dims.maximum(dims.ceil_div(support * old, dims.maximum(axis.size, 1)), support)
    # The size may have been rounded up, by half at most.
    halves = dims.maximum(2 * axis.size - 1, 1)
    return dims.maximum(dims.ceil_div(2 * support * old, halves), support)


def interpolate(
    b: Builder, x: Value, at: int, sources: Value, scale: Value, radius: Dim, method: Method
) -> Value:
    old, size, taps = x.shape[at], sources.shape[0], 2 * radius
    offsets = b.unsqueeze(b.sub(positions(b, taps, sources.dtype), radius - 1), [1])
    if isinstance(size, int) and isinstance(taps, int) and offsets.constant is not None:
        offsets = b.constant(np.broadcast_to(offsets.constant, (taps, size)))
    places = b.add(b.floor(sources), offsets)
    distances = b.abs(b.sub(places, sources))
    if method.antialias:
        distances = b.mul(distances, b.minimum(scale, 1))
    if method.mode == "linear":
        weights = b.maximum(b.sub(1, distances), 0)
    else:
        weights = cubic_weight(b, distances, method.cubic_a)
    inside = b.clamp(places, 0, old - 1)
    if method.exclude_outside:
        weights = b.select(b.equal(inside, places), weights, 0)
    if method.exclude_outside or method.antialias:
        total = b.reduce("sum", weights, [0], keepdims=True)
        weights = b.div(weights, b.select(b.equal(total, 0), 1, total))
    indices, weights = b.cast(inside, I64), b.cast(weights, x.dtype)
    if not isinstance(taps, int) or taps > _MOST_UNROLLED_TAPS:
        weights = b.reshape(weights, [taps, size] + [1] * (x.rank - at - 1))
        return b.reduce("sum", b.mul(b.gather(x, indices, at), weights), [at])
    terms = []
    for tap in range(taps):
        index, weight = (b.squeeze(b.slice_axis(t, 0, tap, 1), [0]) for t in (indices, weights))
        terms.append(b.mul(b.gather(x, index, at), b.along(weight, at, x.rank)))
    return sum_all(b, terms)


def sum_all(b: Builder, terms: Sequence[Value]) -> Value:
    total = terms[0]
    for term in terms[1:]:
        total = b.add(total, term)
    return total


def _repeats(old: Dim, axis: Axis, method: Method) -> int | None:
    if method.mode != "nearest" or (method.coordinates, method.rounding) not in _REPEATING:
        return None
    factor = dims.floor_div(axis.size, old)
    if not isinstance(factor, int) or factor < 1 or factor * old != axis.size:
        return None
    return factor if axis.scale in (None, factor) else None


def _repeat(b: Builder, x: Value, factors: Sequence[int]) -> Value:
    pairs = [(n, k) if k > 1 else (n,) for n, k in zip(x.shape, factors, strict=True)]
    narrow = [size for n, *more in pairs for size in (n, *[1] * len(more))]
    wide = b.broadcast(b.reshape(x, narrow), [size for pair in pairs for size in pair])
    return b.reshape(wide, [dims.product(pair) for pair in pairs])


def resized(b: Builder, x: Value, axes: Sequence[Axis], method: Method) -> Value:
    """The meaning of `resize`, in which scales and crops may also be scalar tensors."""
    dtype, cropping = x.dtype, method.coordinates == "tf_crop_and_resize"
    # The tables of positions are made before any tensor of the new size is.
    limits.check_tensor(f"the result of {b.origin or 'resize'}", dtype, [a.size for a in axes])
    factors = [_repeats(old, axis, method) for old, axis in zip(x.shape, axes, strict=True)]
    changed = [
        at
        for at, (old, axis, factor) in enumerate(zip(x.shape, axes, factors, strict=True))
        if not factor and (axis.size != old or axis.scale not in (None, 1) or axis.crop)
    ]
    exact = F64 if dtype == F64 and method.mode != "nearest" else F32
    if changed and method.mode != "nearest":
        x = b.cast(x, exact)
    # Shrinking first, and inner axes first, leaves least work for the last and largest step.
    for at in sorted(changed, key=lambda at: (dims.at_least(axes[at].size, x.shape[at]), -at)):
        old, axis = x.shape[at], axes[at]
        ratio = b.div(b.tensor(axis.size, exact), old) if axis.scale is None else axis.scale
        scale = b.cast(b.tensor(ratio, exact), exact)
        sources = _sources(b, old, axis, scale, method.coordinates)
        if method.mode == "nearest":
            nearest = b.clamp(ROUNDINGS[method.rounding](b, sources), 0, old - 1)
            x = b.gather(x, b.cast(nearest, I64), at)
        else:
            x = interpolate(b, x, at, sources, scale, _radius(old, axis, method), method)
        if cropping:
            inside = b.equal(b.clamp(sources, 0, old - 1), sources)
            x = b.select(b.along(inside, at, x.rank), x, method.fill)
    if x.dtype != dtype and dtype not in FLOATS:
        x = b.clamp(b.apply(ew.round_, x), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return _repeat(b, b.cast(x, dtype), [factor or 1 for factor in factors])


def _resize_type(op: Op) -> TensorType:
    (x,) = op.operands
    expect(len(op.shape) == len(op.scales) == len(op.crops) == x.rank, "needs a size per axis")
    expect(op.mode in SUPPORT, f"there is no mode {op.mode!r}")
    expect(op.coordinates in COORDINATES, f"there is no transform {op.coordinates!r}")
    expect(op.rounding in ROUNDINGS, f"there is no rounding {op.rounding!r}")
    expect(not any(dims.at_least(-1, size) for size in op.shape), "a size is negative")
    expect(all(scale is None or scale > 0 for scale in op.scales), "a scale is not positive")
    return TensorType(x.dtype, op.shape)


@composite(_resize_type)
def resize(op: Op, b: Builder) -> Value:
    """`shape`, `scales` and `crops` hold the fields of an `Axis` for each axis; see `Method`."""
    method = Method(*(op.attrs[name] for name in Method._fields))
    return resized(b, op.operands[0], list(map(Axis, op.shape, op.scales, op.crops)), method)
