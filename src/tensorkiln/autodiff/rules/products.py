"""Matrix products and convolutions. Their gradients are again products and convolutions."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from tensorkiln import ops
from tensorkiln.autodiff.putting_back import margins, spaced
from tensorkiln.autodiff.sums import Outer, Part, outer_product, respelled
from tensorkiln.autodiff.table import Share, Step, rule
from tensorkiln.ir import Dim, Op, Shape, Value, dims
from tensorkiln.ops import Builder
from tensorkiln.ops.builder import Pads

# Up to this many places in a depthwise window, each gets a reduction of its own.
_MOST_TAPS = 49


def turned(b: Builder, x: Value) -> Value:
    return b.swap_axes(x, x.rank - 2, x.rank - 1)


@rule(ops.matmul)
def matmul(s: Step, b: Builder) -> Sequence[Share]:
    x, y = s.op.operands

    def of_right() -> Part:
        return Outer(x, s.u) if y.rank == 2 else b.matmul(turned(b, x), s.u)

    return [lambda: b.matmul(s.u, turned(b, y)), of_right]


def _sizes(op: Op, x: Value) -> Shape:
    return x.shape[1:-1] if op.channels_last else x.shape[2:]


def _around(op: Op, spatial: Sequence[Any], others: Any) -> list[Any]:
    """An item for every axis of a tensor in the op's layout."""
    return [others, *spatial, others] if op.channels_last else [others, others, *spatial]


def _convolved(b: Builder, op: Op, x: Value, filters: Value, pads: Pads, **attrs: Any) -> Value:
    """A convolution in the op's layout and groups, whose pads crop where they are negative."""
    crops = [(dims.minimum(low, 0), dims.minimum(high, 0)) for low, high in pads]
    pads = [(dims.maximum(low, 0), dims.maximum(high, 0)) for low, high in pads]
    x = margins(b, x, _around(op, crops, (0, 0)))
    return b.conv(x, filters, pads=pads, groups=op.groups, channels_last=op.channels_last, **attrs)


def _used_pads(op: Op, wide: Value, narrow: Value) -> Pads:
    """The pads with which the windows over `wide` end exactly at its end."""
    geometry = (op.operands[1].shape[2:], op.strides, op.dilations, op.pads)
    return [
        (low, (count - 1) * stride + (window - 1) * dilation + 1 - low - size)
        for size, count, window, stride, dilation, (low, _) in zip(
            _sizes(op, wide), _sizes(op, narrow), *geometry, strict=True
        )
    ]


@rule(ops.conv)
def conv(s: Step, b: Builder) -> Sequence[Share]:
    x = s.op.operands[0]
    pads = _used_pads(s.op, x, s.u)
    return [
        lambda: _of_input(b, s.op, s.u, pads),
        lambda: _of_filters(b, s.op, x, s.u, pads),
    ]


@rule(ops.conv_transpose)
def conv_transpose(s: Step, b: Builder) -> Sequence[Share]:
    op, (x, filters) = s.op, s.op.operands
    pads = [(low, high) for low, high in op.pads]
    return [
        lambda: _convolved(b, op, s.u, filters, pads, strides=op.strides, dilations=op.dilations),
        lambda: _of_filters(b, op, s.u, x, pads),
    ]


def _of_input(b: Builder, op: Op, u: Value, pads: Pads) -> Value:
    filters = op.operands[1]
    features, depth, *window = filters.shape
    if set(op.strides) != {1} and not dims.symbols(*window):
        return b.emit(ops.conv_transpose, u, filters, **{**op.attrs, "pads": pads})
    filters = b.reshape(filters, (op.groups, features // op.groups, depth, *window))
    filters = b.swap_axes(filters, 1, 2)
    filters = b.reshape(filters, (op.groups * depth, features // op.groups, *window))
    for axis, size in enumerate(window, 2):
        filters = filters if size == 1 else b.flip(filters, axis)
    full = [
        ((size - 1) * dilation - low, (size - 1) * dilation - high - (stride - 1))
        for size, stride, dilation, (low, high) in zip(
            window, op.strides, op.dilations, pads, strict=True
        )
    ]
    # Strides come this way only with a window of unknown size, which has no fixed phases.
    u = spaced(b, u, _around(op, op.strides, 1))
    return _convolved(b, op, u, filters, full, dilations=op.dilations)


def _of_filters(b: Builder, op: Op, x: Value, u: Value, pads: Pads) -> Value:
    """`x` convolved with `u` as the window: the batch is summed over, and strides are dilations."""
    (features, depth, *window), groups = op.operands[1].shape, op.groups
    if not op.channels_last:
        x, u = (b.move_axis(y, 1, y.rank - 1) for y in (x, u))
    x = margins(b, x, [(0, 0), *pads, (0, 0)])
    if groups == 1 and set(window) == {1}:
        seen = b.slice(x, [0] * x.rank, (*u.shape[:-1], depth), [1, *op.strides, 1])
        return respelled(b, outer_product(b, Outer(u, seen)), (features, depth, *window))
    if depth == 1 and groups > 1 and dims.at_least(_MOST_TAPS, dims.product(window)):
        return _of_depthwise_filters(b, op, x, u)
    batch, *sizes, _ = x.shape
    rank = x.rank
    x = b.swap_axes(respelled(b, x, (batch, *sizes, groups, depth)), 0, rank)
    x = respelled(b, x, (depth, *sizes, groups * batch))
    u = b.move_axis(u, rank - 1, 0)
    geometry = {"strides": op.dilations, "dilations": op.strides}
    result = b.conv(x, u, groups=groups, channels_last=True, **geometry)
    return respelled(b, b.move_axis(result, rank - 1, 0), (features, depth, *window))


def _of_depthwise_filters(b: Builder, op: Op, x: Value, u: Value) -> Value:
    """As a convolution, each channel would be a product with one column."""
    shape, channels = op.operands[1].shape, op.groups
    pixels, window = u.shape[:-1], [dims.evaluate(size, {}) for size in shape[2:]]
    u = respelled(b, u, (*pixels, channels, shape[0] // channels))
    sums = []
    for tap in itertools.product(*map(range, window)):
        starts: list[Dim] = [place * step for place, step in zip(tap, op.dilations, strict=True)]
        seen = b.slice(x, [0, *starts, 0], (*pixels, channels), [1, *op.strides, 1])
        sums.append(b.reduce("sum", b.mul(b.unsqueeze(seen, [x.rank]), u), range(len(pixels))))
    return respelled(b, b.move_axis(b.stack(sums, 0), 0, 2), shape)
