"""Elementwise ops that several formats have, and the IR lacks."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.common.context import Context
from tensorkiln.ir import DType, Value
from tensorkiln.ir.types import F32, FLOATS, I32
from tensorkiln.ops import Builder


def select(node: Context, b: Builder, condition: Value, x: Value, y: Value) -> Value:
    # A vector chooses whole rows.
    if condition.rank == 1 and x.rank > 1:
        condition = b.along(condition, 0, x.rank)
    return b.select(condition, x, y)


def truncated(b: Builder, x: Value) -> Value:
    return b.select(b.less(x, 0), b.apply(ops.ceil, x), b.floor(x)) if x.dtype in FLOATS else x


def rounds_up(b: Builder, remainder: Value, divisor: Value) -> Value:
    """Where dividing towards zero is not dividing downwards."""
    return b.and_(b.not_equal(remainder, 0), b.not_equal(b.less(remainder, 0), b.less(divisor, 0)))


def floor_div(b: Builder, x: Value, y: Value) -> Value:
    if x.dtype in FLOATS:
        return b.floor(b.div(x, y))
    return b.sub(b.div(x, y), b.cast(rounds_up(b, b.apply(ops.rem, x, y), y), x.dtype))


def floor_mod(b: Builder, x: Value, y: Value) -> Value:
    remainder = b.apply(ops.rem, x, y)
    return b.select(rounds_up(b, remainder, y), b.add(remainder, y), remainder)


def atan2(b: Builder, y: Value, x: Value) -> Value:
    def is_negative(z: Value) -> Value:
        return b.or_(b.less(z, 0), b.less(b.div(1, z), 0))

    # Two zeros, and two infinities, have no quotient.
    tie = b.select(b.equal(y, 0), y, b.mul(b.apply(ops.sign, x), b.apply(ops.sign, y)))
    angle = b.apply(ops.atan, b.select(b.equal(b.abs(x), b.abs(y)), tie, b.div(y, x)))
    half_turn = b.select(is_negative(y), b.tensor(-math.pi, y.dtype), math.pi)
    return b.select(is_negative(x), b.add(angle, half_turn), angle)


def shift_count(b: Builder, count: Value) -> Value:
    return b.clamp(count, 0, 8 * count.dtype.itemsize - 1)


def bitcast(b: Builder, x: Value, dtype: DType) -> Value:
    old, new = x.dtype.itemsize, dtype.itemsize
    if old == new:
        return b.emit(ops.bitcast, x, dtype=dtype)
    before, after, wide = (np.dtype(f"u{size}") for size in (old, new, max(old, new)))
    bits = b.cast(b.emit(ops.bitcast, x, dtype=before), wide)
    shifts = b.constant(np.arange(0, 8 * max(old, new), 8 * min(old, new)), wide)
    if old > new:
        bits = b.apply(ops.shift_right, b.unsqueeze(bits, [x.rank]), shifts)
    else:
        bits = b.reduce("sum", b.apply(ops.shift_left, bits, shifts), [x.rank - 1])
    return b.emit(ops.bitcast, b.cast(bits, after), dtype=dtype)


def bucketize(b: Builder, x: Value, boundaries: Sequence[float]) -> Value:
    x = x if x.dtype in FLOATS else b.cast(x, F32)
    edges = b.constant(boundaries, x.dtype)
    below = b.less(b.unsqueeze(x, [x.rank]), edges)
    return b.reduce("sum", b.cast(b.not_(below), I32), [x.rank])
