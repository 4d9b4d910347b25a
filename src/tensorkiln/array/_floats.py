"""Functions of two floats, and those that look at a float's bits."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorkiln import ops
from tensorkiln.array._math import (
    abs,
    atan,
    floats,
    isinf,
    isnan,
    maximum,
    root,
    square,
    where,
    without_gradient,
)
from tensorkiln.tracing.context import builder
from tensorkiln.tracing.operands import value_of
from tensorkiln.tracing.tensor import Tensor


def _bitcast(x: Tensor, dtype: Any) -> Tensor:
    return Tensor(builder().emit(ops.bitcast, value_of(x), dtype=np.dtype(dtype)))


def _bits(x: Tensor) -> Tensor:
    return _bitcast(x, f"int{8 * x.dtype.itemsize}")


def signbit(x: Any, /) -> Tensor:
    return _bits(*floats(x)) < 0


def copysign(a: Any, b: Any, /) -> Tensor:
    x, y = floats(a, b)
    return where(signbit(x) ^ signbit(y), -x, x)


def nextafter(a: Any, b: Any, /) -> Tensor:
    x, y = floats(a, b)
    bits = _bits(x)
    moved = _bitcast(where((x < y) ^ (x < 0), bits + 1, bits - 1), x.dtype)
    least = _bitcast(Tensor(value_of(1, bits.dtype)), x.dtype)
    moved = where(x == 0, copysign(least, y), moved)
    return where(isnan(x) | isnan(y), math.nan, where(x == y, y, moved))


def hypot(a: Any, b: Any, /) -> Tensor:
    x, y = floats(a, b)
    # Dividing by the larger keeps the squares in range.
    larger = without_gradient(maximum(abs(x), abs(y)))
    unit = where(larger == 0, 1, larger)
    return where(isinf(x) | isinf(y), math.inf, unit * root(square(x / unit) + square(y / unit)))


def _signs(x: Tensor) -> Tensor:
    """One or minus one, for zeros too. Unlike `signbit`, every format can hold it."""
    return where((x < 0) | (1 / x < 0), Tensor(value_of(-1, x.dtype)), 1)


def atan2(a: Any, b: Any, /) -> Tensor:
    y, x = floats(a, b)
    up, right = _signs(y), _signs(x)
    infinite = isinf(x) & isinf(y)
    y, x = where(infinite, up, y), where(infinite | ((x == 0) & (y == 0)), right, x)
    # A ratio of at most one has a finite gradient.
    steep = abs(y) > abs(x)
    angle = atan(where(steep, x, y) / where(steep, y, x))
    return where(steep, up * (math.pi / 2) - angle, where(right < 0, angle + up * math.pi, angle))
