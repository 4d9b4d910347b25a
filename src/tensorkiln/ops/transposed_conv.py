"""Transposed convolution, as ordinary convolutions over the phases of its strides."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensorkiln.ir import Array, Dim, Op, TensorType, Value, dims
from tensorkiln.ir.types import NUMBERS
from tensorkiln.ops.define import common_dtype, composite, expect

if TYPE_CHECKING:
    from tensorkiln.ops.builder import Builder


def _spatial(op: Op, x: Value) -> tuple[Dim, ...]:
    return x.shape[1:-1] if op.channels_last else x.shape[2:]


def _conv_transpose_type(op: Op) -> TensorType:
    x, filters = op.operands
    expect(x.rank == filters.rank >= 3, f"cannot convolve {x.type} with {filters.type}")
    channels, features, *window = filters.shape
    fits = op.groups > 0 and channels == x.shape[-1 if op.channels_last else 1]
    expect(fits and channels % op.groups == 0, f"{filters.type} does not fit {x.type}")
    expect(all(isinstance(k, int) and k > 0 for k in window), "the window must have a fixed size")
    geometry = (window, op.strides, op.dilations, op.pads)
    expect(len(set(map(len, geometry))) == 1, "needs a stride, dilation and pads for each axis")
    expect(min(*op.strides, *op.dilations) > 0, "strides and dilations must be positive")
    sizes = [
        (size - 1) * stride + (k - 1) * dilation + 1 - low - high
        for size, k, stride, dilation, (low, high) in zip(_spatial(op, x), *geometry, strict=True)
    ]
    expect(not any(dims.at_least(-1, size) for size in sizes), "the pads exceed the result")
    features *= op.groups
    shape = (*sizes, features) if op.channels_last else (features, *sizes)
    return TensorType(common_dtype(op.operands, NUMBERS), (x.shape[0], *shape))


class _Phases(NamedTuple):
    """Neighbouring phases of one axis that read the same inputs, and so share a convolution."""

    taps: Array  # [phase, place in the convolution's window]
    lags: tuple[int, ...]  # how far back each place reads, descending


def _phases(window: int, stride: int, dilation: int, cut: int) -> list[_Phases]:
    """Of the full result less its first `cut` elements."""
    places = [tap * dilation - cut for tap in range(window)]
    taps: list[list[int]] = [[] for _ in range(stride)]
    for tap in reversed(range(window)):
        taps[places[tap] % stride].append(tap)
    runs = itertools.groupby(taps, lambda own: tuple(places[tap] // stride for tap in own))
    return [_Phases(np.array(list(run), np.int64), lags) for lags, run in runs]


def _best_phases(window: int, stride: int, dilation: int, low: int) -> tuple[int, list[_Phases]]:
    """How many elements to compute before the first, which pays if it saves a convolution."""
    choices = [(skip, _phases(window, stride, dilation, low - skip)) for skip in (0, low % stride)]
    return min(choices, key=lambda choice: len(choice[1]))


def _phase_filters(op: Op, b: Builder, phases: Sequence[_Phases]) -> Value:
    """Ordinary filters, whose features are ordered (group, *phases, feature)."""
    filters = op.operands[1]
    channels, features, *window = filters.shape
    filters = b.reshape(filters, [op.groups, channels // op.groups, features, *window])
    for axis, own in enumerate(phases):
        filters = b.gather(filters, b.constant(own.taps), 3 + 2 * axis)
    perm = [0, *range(3, filters.rank, 2), 2, 1, *range(4, filters.rank, 2)]
    filters = b.transpose(filters, perm)
    count = 2 + len(phases)
    return b.reshape(filters, [dims.product(filters.shape[:count]), *filters.shape[count:]])


def _convolve(op: Op, b: Builder, phases: Sequence[_Phases], counts: Sequence[Dim]) -> Value:
    """These phases of the result, with (group, *phases, feature) in place of the channels."""
    x, filters = op.operands
    channels = [op.groups, *(len(own.taps) for own in phases), filters.shape[1]]
    shape = [x.shape[0], *([*counts, *channels] if op.channels_last else [*channels, *counts])]
    if not all(own.lags for own in phases):
        return b.full(shape, 0, x.dtype)
    axes = zip(phases, _spatial(op, x), counts, strict=True)
    pads = [(own.lags[0], count - own.lags[-1] - size) for own, size, count in axes]
    result = b.conv(
        x,
        _phase_filters(op, b, phases),
        dilations=[own.lags[0] - own.lags[1] if len(own.lags) > 1 else 1 for own in phases],
        pads=[(dims.maximum(low, 0), dims.maximum(high, 0)) for low, high in pads],
        groups=op.groups,
        channels_last=op.channels_last,
    )
    for axis, ((low, _), count) in enumerate(zip(pads, counts, strict=True), 2 - op.channels_last):
        result = b.slice_axis(result, axis, dims.maximum(-low, 0), count)
    return b.reshape(result, shape)


def _cut_from_full(op: Op, b: Builder) -> Value:
    """Symbolic pads would make every index of every phase a long expression."""
    # Up to the end of the last stride, or the size would be negative for an empty input.
    full = b.emit(op.kind, *op.operands, **{**op.attrs, "pads": [(0, 1 - s) for s in op.strides]})
    cuts = [(low, high + s - 1) for (low, high), s in zip(op.pads, op.strides, strict=True)]
    pads = [(0, 0), *cuts, (0, 0)] if op.channels_last else [(0, 0), (0, 0), *cuts]
    grown = b.pad(full, [(dims.maximum(-low, 0), dims.maximum(-high, 0)) for low, high in pads])
    return b.slice(grown, [dims.maximum(low, 0) for low, _ in pads], op.result.shape)


@composite(_conv_transpose_type)
def conv_transpose(op: Op, b: Builder) -> Value:
    """Filters are [channels, features per group, *window], in either layout of `x`.

    `pads` are cut from the ends of the full result; a negative one adds zeros.
    """
    if any(dims.symbols(*pair) for pair in op.pads):
        return _cut_from_full(op, b)
    filters, sizes = op.operands[1], _spatial(op, op.result)
    spatial = len(sizes)
    geometry: Any = filters.shape[2:], op.strides, op.dilations, [low for low, _ in op.pads]
    skips, options = zip(*map(_best_phases, *geometry), strict=True)
    counts = [dims.ceil_div(a + n, s) for a, n, s in zip(skips, sizes, op.strides, strict=True)]
    group, step = (1 + spatial, 1) if op.channels_last else (1, 3 + spatial)

    def joined(chosen: list[_Phases]) -> Value:
        if len(chosen) == spatial:
            return _convolve(op, b, chosen, counts)
        parts = [joined([*chosen, own]) for own in options[len(chosen)]]
        return b.concat(parts, group + 1 + len(chosen))

    channels = [group, group + 1 + spatial]
    pixels = [axis for i in range(spatial) for axis in (step + i, group + 1 + i)]
    perm = [0, *(pixels + channels if op.channels_last else channels + pixels)]
    shape, first = list(op.result.shape), 2 - op.channels_last
    starts: list[Dim] = [0] * len(shape)
    starts[first : first + spatial] = skips
    shape[first : first + spatial] = [n * s for n, s in zip(counts, op.strides, strict=True)]
    return b.slice(b.reshape(b.transpose(joined([]), perm), shape), starts, op.result.shape)
