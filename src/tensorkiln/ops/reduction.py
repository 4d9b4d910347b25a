"""Primitives that combine many elements into one: along axes, in windows, or cumulatively."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorkiln.ir import Array, Dim, DType, Op, TensorType, dims
from tensorkiln.ir.types import BOOL, FLOATS
from tensorkiln.ops import elementwise as ew
from tensorkiln.ops.define import expect, expect_axes, primitive, widened
from tensorkiln.ops.movement import padded

COMBINERS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}
COMBINING_OPS = {"sum": ew.add, "prod": ew.mul, "max": ew.maximum, "min": ew.minimum}


def identity(combine: str, dtype: DType) -> float:
    """The result of reducing no elements."""
    if combine in ("sum", "prod"):
        return int(combine == "prod")
    if dtype in FLOATS:
        return -np.inf if combine == "max" else np.inf
    if dtype == BOOL:
        return combine == "min"
    return np.iinfo(dtype).min if combine == "max" else np.iinfo(dtype).max


def expect_combiner(op: Op) -> None:
    allowed = ("max", "min") if op.operands[0].dtype == BOOL else COMBINERS
    expect(op.combine in allowed, f"cannot take the {op.combine} of {op.operands[0].dtype.name}")


def reduced_type(op: Op) -> TensorType:
    """For any op with the attributes `axes` and `keepdims`."""
    x = op.operands[0]
    expect_axes(op.axes, x.rank)
    kept = [axis for axis in range(x.rank) if op.keepdims or axis not in op.axes]
    return TensorType(x.dtype, tuple(1 if axis in op.axes else x.shape[axis] for axis in kept))


def _reduce_type(op: Op) -> TensorType:
    expect_combiner(op)
    return reduced_type(op)


@primitive(_reduce_type)
def reduce(op: Op, x: Array) -> Any:
    x = widened(x)
    start = identity(op.combine, x.dtype)
    # NumPy sums pairwise only along the contiguous axis; elsewhere float32 would drift.
    exact = np.float64 if x.dtype in FLOATS and op.combine == "sum" else x.dtype
    return COMBINERS[op.combine].reduce(x, op.axes, exact, keepdims=op.keepdims, initial=start)


def _cumulative_type(op: Op) -> TensorType:
    (x,) = op.operands
    expect_combiner(op)
    expect_axes([op.axis], x.rank)
    return TensorType(x.dtype, x.shape)


@primitive(_cumulative_type)
def cumulative(op: Op, x: Array) -> Array:
    """Each element combined with all before it along `axis`."""
    x = widened(x)
    return COMBINERS[op.combine].accumulate(x, op.axis, x.dtype)


def window_counts(
    sizes: Sequence[Dim],
    window: Sequence[Dim],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[tuple[Dim, Dim]],
) -> tuple[Dim, ...]:
    """How many whole windows fit along each padded axis."""
    ranks = {len(part) for part in (sizes, window, strides, dilations, pads)}
    expect(len(ranks) == 1, "needs a window, stride, dilation and pads for each axis")
    expect(min((*strides, *dilations), default=1) > 0, "strides and dilations must be positive")
    counts = []
    for size, k, stride, dilation, (low, high) in zip(
        sizes, window, strides, dilations, pads, strict=True
    ):
        count = (size + low + high - (k - 1) * dilation - 1) // stride + 1
        expect(not dims.at_least(0, k), "a window is empty")
        expect(not dims.at_least(-1, low) and not dims.at_least(-1, high), "a pad is negative")
        expect(not dims.at_least(-1, count), f"a window of {k} does not fit in a size of {size}")
        counts.append(count)
    return tuple(counts)


def window_taps(
    x: Array, window: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], Array]]:
    """For each place in the window, the elements of the last axes that all windows see there."""
    counts = window_counts(
        x.shape[-len(window) :], window, strides, dilations, [(0, 0)] * len(window)
    )
    for tap in itertools.product(*map(range, window)):
        steps = zip(tap, dilations, strides, counts, strict=True)
        ranges: Any = (..., *(np.s_[t * d : t * d + n * s : s] for t, d, s, n in steps))
        yield tap, x[ranges]


def windowed_type(op: Op) -> TensorType:
    """For any op with a `window`, `strides`, `dilations` and `pads` that cover every axis."""
    x = op.operands[0]
    return TensorType(x.dtype, window_counts(x.shape, op.window, op.strides, op.dilations, op.pads))


def _reduce_window_type(op: Op) -> TensorType:
    expect_combiner(op)
    return windowed_type(op)


@primitive(_reduce_window_type)
def reduce_window(op: Op, x: Array) -> Array:
    """Padding takes no part in the result."""
    x = padded(widened(x), op.pads, identity(op.combine, x.dtype))
    taps = (seen for _, seen in window_taps(x, op.window, op.strides, op.dilations))
    result = next(taps)
    for seen in taps:
        result = COMBINERS[op.combine](result, seen)
    return result
