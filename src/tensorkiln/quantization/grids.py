"""Scales and zero points: which integers stand for which real numbers."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorkiln import ops
from tensorkiln.ir import Array, DType, Op, Value
from tensorkiln.ir.types import F32, F64, I8, I16, I32, U8
from tensorkiln.ops import Builder
from tensorkiln.ops.quantized import zero_point_of
from tensorkiln.passes.matching import scalar, uniform

# The product of two of these is still a normal float32.
LEAST_SCALE = 2.0**-60
_MOST_BIAS = 2**31 - 1
# The bias of a channel that has no weights is at least this many steps.
_LONE_BIAS = 2**16


class Range(NamedTuple):
    low: float
    high: float

    @property
    def width(self) -> float:
        """Once it has been widened to include zero."""
        return max(self.high, 0) - min(self.low, 0)


def union(ranges: list[Range]) -> Range:
    return Range(min(r.low for r in ranges), max(r.high for r in ranges))


class Grid(NamedTuple):
    """The real numbers that a whole tensor's integers stand for."""

    scale: float
    zero_point: int
    dtype: DType

    @classmethod
    def covering(cls, span: Range, dtype: DType) -> Grid:
        """Sixteen bits are centred on zero, as TFLite's kernels require."""
        if dtype == I16:
            reach = max(-span.low, span.high) or 1
            return cls(_as_scale(reach / np.iinfo(I16).max), 0, dtype)
        step, b = max((span.width or 1) / 255, LEAST_SCALE), Builder()
        low = b.constant(min(span.low, 0), F64)
        zero = int(scalar(zero_point_of(b, low, b.constant(step, F64), -128, 127)) or 0)
        return cls(_as_scale(step), zero + 128 * (dtype == U8), dtype)

    @classmethod
    def of(cls, op: Op | None) -> Grid | None:
        """That of a quantize or dequantize op, if integer kernels can take it."""
        if op is None or op.kind not in (ops.quantize, ops.dequantize):
            return None
        _, scale, zero = op.operands
        step, level = uniform(scale), uniform(zero)
        if not step or level is None or scale.dtype != F32 or zero.dtype not in (I8, U8, I16):
            return None
        return cls(step, int(level), zero.dtype)

    @property
    def range(self) -> Range:
        limits = np.iinfo(self.dtype)
        return Range(*((end - self.zero_point) * self.scale for end in (limits.min, limits.max)))

    @property
    def reach(self) -> float:
        """The largest magnitude on it."""
        return max(map(abs, self.range))

    def held_in(self, dtype: DType) -> Grid:
        """A grid with all of this one's numbers, in a dtype that is as wide or wider."""
        if dtype == self.dtype:
            return self
        if dtype == I16:
            return Grid(self.scale / 128, 0, I16)
        return Grid(self.scale, self.zero_point + (128 if dtype == U8 else -128), dtype)

    def matches(self, other: Grid) -> bool:
        """Whether both have the same numbers, signed or not."""
        return self.dtype.itemsize == other.dtype.itemsize and self.held_in(other.dtype) == other

    def levels(self, numbers: Array) -> Array:
        limits, steps = np.iinfo(self.dtype), np.rint(np.asarray(numbers, F64) / self.scale)
        return np.asarray(np.clip(steps + self.zero_point, limits.min, limits.max), self.dtype)

    def real(self, levels: Array) -> Array:
        return np.asarray((levels.astype(F32) - self.zero_point) * np.float32(self.scale))

    def holds(self, numbers: Array) -> bool:
        """Whether these lie on it, but for the rounding of its scale."""
        if not np.isfinite(numbers).all():
            return False
        return np.allclose(self.real(self.levels(numbers)), numbers, rtol=1e-5, atol=0)

    def parameters(self, b: Builder) -> tuple[Value, Value]:
        return b.constant(self.scale, F32), b.constant(self.zero_point, self.dtype)

    def quantize(self, b: Builder, x: Value) -> Value:
        return b.emit(ops.quantize, x, *self.parameters(b))

    def dequantize(self, b: Builder, levels: Value) -> Value:
        return b.emit(ops.dequantize, levels, *self.parameters(b))

    def round(self, b: Builder, x: Value) -> Value:
        return self.dequantize(b, self.quantize(b, x))


def _as_scale(step: float) -> float:
    return float(np.float32(max(step, LEAST_SCALE)))


PROBABILITY = Grid(1 / 256, -128, I8)
UNIT = Grid(1 / 128, 0, I8)
LOG_PROBABILITY = Grid(1 / 16, 127, I8)


def fixed_grid(grid: Grid, dtype: DType) -> Grid:
    """One of those three, for activations of `dtype`."""
    return Grid((16 if grid is LOG_PROBABILITY else 1) / 2**15, 0, I16) if dtype == I16 else grid


class Rounded(NamedTuple):
    """A constant on a symmetric grid. `scale` stretches to `levels`."""

    levels: Array
    scale: Array

    def real(self) -> Array:
        return np.asarray(self.levels * self.scale)

    def emit(self, b: Builder, name: str | None = None) -> Value:
        levels = b.constant(self.levels)
        levels.name = name
        return b.emit(ops.dequantize, levels, b.constant(self.scale), b.constant(0, levels.dtype))


def round_away(x: Array) -> Array:
    """Adding the float just below a half keeps the float just below a half from reaching one."""
    return np.asarray(np.trunc(x + np.copysign(np.nextafter(x.dtype.type(0.5), 0), x)))


def weight_scales(weights: Array, axis: int | None) -> Array:
    """One for each slice along `axis`, or for all, in the rank of `weights`."""
    others = tuple(other for other in range(weights.ndim) if other != axis)
    reach = np.maximum(weights.max(others, keepdims=True), -weights.min(others, keepdims=True))
    scale = np.maximum(reach.astype(F32) / 127, LEAST_SCALE)
    # A slice of zeros takes a scale like its neighbours', which every kernel accepts.
    return np.asarray(np.where(reach > 0, scale, scale[reach > 0].min(initial=2.0**-7)))


def round_weights(weights: Array, scale: Array) -> Rounded:
    return Rounded(np.clip(round_away(weights / scale), -127, 127).astype(I8), scale)


def scales_for_bias(scale: Array, is_zero: Array, bias: Array, input_scale: float) -> Array:
    """The weights' scales, changed where the bias would overflow, or be all that is left."""
    size = np.abs(bias.astype(F64)) / input_scale
    finer = np.where(is_zero & (size > 0), np.minimum(scale, size / _LONE_BIAS), scale)
    return np.asarray(np.maximum(np.maximum(finer, 2 * size / _MOST_BIAS), LEAST_SCALE), F32)


def round_bias(bias: Array, weight_scale: Array, input_scale: float) -> Rounded:
    scale = weight_scale * np.float32(input_scale)
    return Rounded(round_away(bias.astype(F64) / scale).astype(I32), scale)
