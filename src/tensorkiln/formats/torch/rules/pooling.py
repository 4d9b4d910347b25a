"""Pooling over fixed and adaptive windows, and its gradients."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tensorkiln import ops
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.torch.call import Call, fixed, reads
from tensorkiln.formats.torch.rules.convolution import patches
from tensorkiln.ir import Dim, Value, dims
from tensorkiln.ir.types import FLOATS, I64
from tensorkiln.ops import Builder
from tensorkiln.ops.resizing import positions


def _spatial(call: Call) -> int:
    return int(call.name.partition("pool")[2][0])


def _geometry(
    call: Call, x: Value, window: Any, strides: Any, padding: Any, dilations: Any, ceil: bool
) -> tuple[dict[str, Any], list[tuple[Dim, Dim]]]:
    """The attributes of `reduce_window`, and the part of its pads that the op itself states."""
    count = _spatial(call)
    lead = x.rank - count
    window, strides, dilations = (
        [1] * lead + fixed(items, count) for items in (window, strides or window, dilations)
    )
    pads: list[tuple[Dim, Dim]] = []
    stated: list[tuple[Dim, Dim]] = []
    padding = [0] * lead + fixed(padding, count)
    for size, k, stride, gap, pad in zip(x.shape, window, strides, dilations, padding, strict=True):
        span, high = (k - 1) * gap + 1, pad
        if ceil:
            # A last, partial window counts unless it would start in the padding.
            high = min(pad + stride - 1, span - 1)
            if isinstance(size, int):
                high = max(high - (size + pad + high - span) % stride, min(pad, high))
        pads.append((pad, high))
        stated.append((pad, min(pad, high)))
    return {"window": window, "strides": strides, "dilations": dilations, "pads": pads}, stated


def _forms(pattern: str) -> list[str]:
    return [pattern.format(count) for count in (1, 2, 3)]


@reads(*_forms("max_pool{}d"))
def max_pool(call: Call, b: Builder, x: Value, *options: Any) -> Value:
    return b.reduce_window("max", x, **_geometry(call, x, *options)[0])


@reads("max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool_with_indices(call: Call, b: Builder, x: Value, *options: Any) -> list[Value | None]:
    geometry, count = _geometry(call, x, *options)[0], _spatial(call)
    largest, lead = b.reduce_window("max", x, **geometry), x.rank - count
    if not call.wants(1):
        return [largest, None]
    pixels = dims.product(x.shape[lead:])
    numbers = b.reshape(b.iota(pixels), [1] * lead + list(x.shape[lead:]))
    cut = [largest.shape[lead:], *(geometry[k][lead:] for k in ("window", "strides", "dilations"))]
    seen = patches(b, b.pad(x, geometry["pads"]), *cut)
    numbers = patches(b, b.pad(numbers, geometry["pads"], pixels), *cut)
    within = range(lead + 1, seen.rank, 2)
    keys = b.select(b.equal(seen, b.unsqueeze(largest, within)), numbers, pixels)
    # PyTorch takes the first of equal numbers, but the last NaN.
    keys = b.select(b.is_nan(seen), b.neg(numbers), keys)
    return [largest, b.abs(b.reduce("min", keys, within))]


@reads("max_pool2d_with_indices_backward", "adaptive_max_pool2d_backward")
def max_pool_gradient(call: Call, b: Builder, change: Value, x: Value, *options: Any) -> Value:
    change, places, zeros = (
        b.reshape(y, [*y.shape[:-2], y.shape[-2] * y.shape[-1]])
        for y in (change, options[-1], b.full(x.shape, 0, x.dtype))
    )
    return b.reshape(b.scatter_elements(zeros, places, change, x.rank - 2, "sum"), x.shape)


@reads(*_forms("avg_pool{}d"))
def average_pool(call: Call, b: Builder, x: Value, *options: Any) -> Value:
    window, strides, padding, ceil, counts_pads, divisor = (*options, None)[:6]
    geometry, stated = _geometry(call, x, window, strides, padding, [1], bool(ceil))
    if x.dtype not in FLOATS:
        raise UnsupportedError("averages of integers")
    if divisor:
        return b.div(b.reduce_window("sum", b.widen(x), **geometry), divisor)
    counted = stated if counts_pads else [(0, 0)] * x.rank
    return b.windowed(ops.average_pool, x, counted=counted, **geometry)


def _spread(
    b: Builder, change: Value, axis: int, size: Dim, starts: Value, ends: Value, counts: Any
) -> Value:
    """Shares each element among the inputs from its start to its end."""
    inside = _between(b, size, starts, ends)
    counts = b.unsqueeze(b.cast(counts, change.dtype), [1])
    weights = b.div(b.cast(inside, change.dtype), counts)
    last = change.rank - 1
    return b.move_axis(b.matmul(b.move_axis(change, axis, last), weights), last, axis)


def _between(b: Builder, size: Dim, starts: Value, ends: Value) -> Value:
    own = positions(b, size, I64)
    return b.and_(b.less_equal(b.unsqueeze(starts, [1]), own), b.less(own, b.unsqueeze(ends, [1])))


@reads("avg_pool2d_backward", "avg_pool3d_backward")
def average_pool_gradient(call: Call, b: Builder, change: Value, x: Value, *options: Any) -> Value:
    window, strides, padding, _, counts_pads, divisor = options
    count, change = _spatial(call), b.widen(change)
    geometry = (fixed(items, count) for items in (window, strides or window, padding))
    for axis, (k, stride, pad) in enumerate(zip(*geometry, strict=True), x.rank - count):
        size = x.shape[axis]
        starts = b.sub(b.mul(positions(b, change.shape[axis], I64), stride), pad)
        ends = b.minimum(b.add(starts, k), size + pad)
        counts = (
            b.sub(ends, starts)
            if counts_pads
            else b.sub(b.minimum(ends, size), b.maximum(starts, 0))
        )
        counts = b.full(counts.shape, 1, I64) if divisor else counts
        change = _spread(b, change, axis, size, starts, ends, counts)
    return b.div(change, divisor) if divisor else change


def _bins(b: Builder, size: Dim, count: Dim) -> tuple[Value, Value]:
    scaled = b.mul(positions(b, count, I64), size)
    return b.div(scaled, count), b.div(b.add(scaled, size + count - 1), count)


def _adaptive(b: Builder, combine: str, x: Value, shape: Sequence[Dim]) -> Value:
    lead = x.rank - len(shape)
    if 0 in shape:
        return b.full([*x.shape[:lead], *shape], 0, x.dtype)
    if all(size == 1 for size in shape):
        reduce = b.mean if combine == "sum" else functools.partial(b.reduce, combine)
        return reduce(x, range(lead, x.rank), keepdims=True)
    window = [1] * lead + [size // n for size, n in zip(x.shape[lead:], shape, strict=True)]
    exact = all(
        k * n == size for k, n, size in zip(window[lead:], shape, x.shape[lead:], strict=True)
    )
    if exact and all(isinstance(k, int) for k in window):
        pads = [(0, 0)] * x.rank
        geometry: dict[str, Any] = {
            "window": window,
            "strides": window,
            "dilations": [1] * x.rank,
            "pads": pads,
        }
        if combine == "sum":
            return b.windowed(ops.average_pool, x, counted=pads, **geometry)
        return b.reduce_window(combine, x, **geometry)
    x = b.widen(x)
    for axis, count in enumerate(shape, lead):
        size, after = x.shape[axis], range(2, x.rank - axis + 1)
        starts, ends = (b.unsqueeze(edge, [1]) for edge in _bins(b, size, count))
        places = b.add(starts, positions(b, dims.ceil_div(size, count) + 1, I64))
        seen = b.gather(x, b.minimum(places, size - 1), axis)
        start = ops.reduction.identity(combine, x.dtype)
        seen = b.select(b.unsqueeze(b.less(places, ends), after), seen, start)
        x = b.reduce(combine, seen, [axis + 1])
        if combine == "sum":
            x = b.div(x, b.along(b.cast(b.sub(ends, starts), x.dtype), axis, x.rank))
    return x


@reads(*_forms("adaptive_avg_pool{}d"), "_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_average_pool(call: Call, b: Builder, x: Value, shape: Sequence[Dim]) -> Value:
    return _adaptive(b, "sum", x, shape)


@reads("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def adaptive_average_gradient(call: Call, b: Builder, change: Value, x: Value) -> Value:
    change = b.widen(change)
    for axis in range(x.rank - _spatial(call), x.rank):
        starts, ends = _bins(b, x.shape[axis], change.shape[axis])
        change = _spread(b, change, axis, x.shape[axis], starts, ends, b.sub(ends, starts))
    return change


@reads("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(call: Call, b: Builder, x: Value, shape: Sequence[Dim]) -> Any:
    if call.wants(1):
        raise UnsupportedError("the indices are not computed")
    return [_adaptive(b, "max", x, shape), None]
