"""Primitives that rearrange elements by a rule that does not depend on data."""

from __future__ import annotations

import numpy as np

from tensorkiln.ir import Array, Dim, Op, TensorType, dims
from tensorkiln.ir.types import format_shape
from tensorkiln.ops.define import common_dtype, expect, expect_axes, primitive


def _reshape_type(op: Op) -> TensorType:
    # Sizes that are not provably equal are covered by a check of the region.
    (x,) = op.operands
    if dims.differ(x.size, dims.product(op.shape)):
        expect(False, f"{format_shape(x.shape)} cannot be reshaped to {format_shape(op.shape)}")
    return TensorType(x.dtype, op.shape)


@primitive(_reshape_type)
def reshape(op: Op, x: Array) -> Array:
    return x.reshape(op.shape)


def _transpose_type(op: Op) -> TensorType:
    (x,) = op.operands
    expect(sorted(op.perm) == list(range(x.rank)), f"{op.perm} does not order {x.rank} axes")
    return TensorType(x.dtype, tuple(x.shape[axis] for axis in op.perm))


@primitive(_transpose_type)
def transpose(op: Op, x: Array) -> Array:
    return x.transpose(op.perm)


def _broadcast_type(op: Op) -> TensorType:
    (x,) = op.operands
    stretches = all(a in (1, b) for a, b in zip(x.shape, op.shape, strict=False))
    if x.rank not in (0, len(op.shape)) or not stretches:
        expect(False, f"{format_shape(x.shape)} does not stretch to {format_shape(op.shape)}")
    return TensorType(x.dtype, op.shape)


@primitive(_broadcast_type)
def broadcast(op: Op, x: Array) -> Array:
    return np.broadcast_to(x, op.shape)


def _slice_type(op: Op) -> TensorType:
    (x,) = op.operands
    expect(len(op.starts) == len(op.steps) == len(op.shape) == x.rank, "needs a range per axis")
    for size, start, step, count in zip(x.shape, op.starts, op.steps, op.shape, strict=True):
        expect(step != 0, "a step is zero")
        if dims.at_least(count, 1):
            for index in (start, start + (count - 1) * step):
                outside = dims.at_least(index, size) or dims.at_least(-1, index)
                expect(not outside, f"index {index} is out of range for an axis of size {size}")
    return TensorType(x.dtype, op.shape)


@primitive(_slice_type)
def slice_(op: Op, x: Array) -> Array:
    """Along each axis, `shape` elements from `starts` by `steps`. All of them exist."""
    for axis, (start, step, count) in enumerate(zip(op.starts, op.steps, op.shape, strict=True)):
        before = (np.s_[:],) * axis
        x = x[(*before, np.s_[start::step])][(*before, np.s_[:count])]
    return x


def from_start(index: Dim, size: Dim) -> Dim:
    return index + dims.less(index, 0) * size


def python_range(size: Dim, start: Dim | None, stop: Dim | None, step: int) -> tuple[Dim, Dim]:
    """The first index and the count of a slice, as Python clamps them."""
    low, high = (0, size) if step > 0 else (-1, size - 1)
    first, last = (
        default if bound is None else dims.clamp(from_start(bound, size), low, high)
        for bound, default in zip((start, stop), (low, high)[:: 1 if step > 0 else -1], strict=True)
    )
    span = last - first if step > 0 else first - last
    return first, dims.ceil_div(dims.maximum(span, 0), abs(step))


def _concat_type(op: Op) -> TensorType:
    first = op.operands[0]
    expect_axes([op.axis], first.rank)
    before, after = first.shape[: op.axis], first.shape[op.axis + 1 :]
    for x in op.operands:
        if x.rank != first.rank or (x.shape[: op.axis], x.shape[op.axis + 1 :]) != (before, after):
            expect(False, f"{first.type} and {x.type} cannot be joined along axis {op.axis}")
    length = dims.total(x.shape[op.axis] for x in op.operands)
    return TensorType(common_dtype(op.operands), (*before, length, *after))


@primitive(_concat_type)
def concat(op: Op, *arrays: Array) -> Array:
    return np.concatenate(arrays, op.axis)


def _pad_type(op: Op) -> TensorType:
    x, value = op.operands
    expect(value.rank == 0 and len(op.pads) == x.rank, "needs a scalar, and pads for each axis")
    expect(not any(dims.at_least(-1, p) for pair in op.pads for p in pair), "a pad is negative")
    shape = tuple(size + low + high for size, (low, high) in zip(x.shape, op.pads, strict=True))
    return TensorType(common_dtype(op.operands), shape)


def padded(x: Array, pads: tuple[tuple[int, int], ...], value: Array | float) -> Array:
    ranges = [(low, size, high) for size, (low, high) in zip(x.shape, pads, strict=True)]
    result = np.full([sum(parts) for parts in ranges], value, x.dtype)
    result[tuple(np.s_[low : low + size] for low, size, _ in ranges)] = x
    return result


@primitive(_pad_type)
def pad(op: Op, x: Array, value: Array) -> Array:
    """`pads` holds a low and a high count for each axis."""
    return padded(x, op.pads, value)
