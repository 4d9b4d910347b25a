"""Products and convolutions of quantized tensors, as exact sums of integers.

Activations take the form that the target multiplies fastest: bytes where it has a dot product of
four, and otherwise 16 bits less their zero point, whose products cannot saturate.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tensorkiln import ops
from tensorkiln.backends.cpu import convolutions, layers
from tensorkiln.backends.cpu.allowance import Allowance
from tensorkiln.backends.cpu.kernels import minimal
from tensorkiln.backends.cpu.kernels.dots import speed, step_for
from tensorkiln.backends.cpu.kernels.overflows import extra_steps
from tensorkiln.backends.cpu.kernels.winograd import best_tile
from tensorkiln.backends.cpu.plan.sizes import Typical
from tensorkiln.backends.cpu.target import Target
from tensorkiln.ir import Array, DType, Op, Region, Value
from tensorkiln.ir.types import F32, I8, I16, I32, I64, U8
from tensorkiln.passes.axes import long_axes
from tensorkiln.passes.matching import scalar
from tensorkiln.rewrite import Rewriter, Rules

_INTEGER_PRODUCTS = (ops.integer_matmul, ops.integer_conv)
# Sums stay below this, and so do the biases that are added to them.
_LARGEST_SUM = 2**30
_BOUNDED_SUMS = (layers.narrow_matmul, layers.narrow_conv, layers.winograd_conv)
_EXACT_IN_FLOAT32 = 2**24


class Levels(NamedTuple):
    values: Value
    zero: Value


def is_recognised(op: Op) -> bool:
    """Whether a composite must stay whole until its layers are found."""
    if op.kind in (ops.quantize, ops.dequantize):
        return op.operands[1].dtype == F32
    return op.kind in (ops.unpack_half, *_INTEGER_PRODUCTS)


def use_narrow_products(
    region: Region, target: Target, typical: Typical, allowance: Allowance
) -> None:
    rules = Rules(merge_duplicates=True, optional=True)

    @rules.rule(ops.matmul, ops.conv)
    def multiply_levels(op: Op, b: Rewriter) -> Value | None:
        x, weights = (value.producer(ops.dequantize) for value in op.operands)
        if x is None or weights is None or op.result.dtype != F32:
            return None
        scale = along_features(b, op, weights.operands[1])
        if scale is None or not _is_shared_by_sums(op, x.operands[1]):
            return None
        left, right = (Levels(*side.operands[::2]) for side in (x, weights))
        if (sums := _sums(b, op, left, right, target, typical, allowance)) is None:
            return None
        if x.operands[1].rank:
            return b.mul(b.mul(b.cast(sums, F32), x.operands[1]), scale)
        scale = b.mul(scale, x.operands[1])
        if sums.dtype == F32:
            return b.mul(sums, scale)
        return b.emit(ops.dequantize, *b.align(sums, scale), b.constant(0, I32))

    @rules.rule(*_INTEGER_PRODUCTS)
    def multiply_integers(op: Op, b: Rewriter) -> Value | None:
        x, weights = (Levels(*op.operands[side::2]) for side in (0, 1))
        if op.kind is ops.integer_conv and not op.channels_last:
            last = [b.move_axis(y, 1, y.rank - 1) if y.rank else y for y in x]
            sums = b.again(op, last[0], weights.values, last[1], weights.zero, channels_last=True)
            return b.move_axis(sums, sums.rank - 1, 1)
        found = _sums(b, op, x, weights, target, typical, allowance)
        return found and b.cast(found, I32)

    @rules.rule(ops.add)
    def add_integer_bias(op: Op, b: Rewriter) -> Value | None:
        real, bias = b.sole(op.operands[0], ops.dequantize), op.operands[1].producer(ops.dequantize)
        if real is None or bias is None or real.result.shape != op.result.shape:
            return None
        (sums, scale, zero), (levels, own_scale, own_zero) = real.operands, bias.operands
        correction = sums.producer(ops.add)
        product = correction.operands[0] if correction else sums
        if not product.producer(*_BOUNDED_SUMS) or scalar(own_zero) != 0:
            return None
        if levels.constant is None or scale.constant is None or own_scale.constant is None:
            return None
        small = np.abs(levels.constant, dtype=I64).max(initial=0) <= _LARGEST_SUM
        if not small or not np.allclose(scale.constant, own_scale.constant, rtol=1e-6, atol=0):
            return None
        levels = b.cast(levels, I32)
        return b.again(
            real,
            b.add(product, b.add(levels, correction.operands[1]) if correction else levels),
            scale,
            zero,
        )

    rules.apply(region)


def _is_conv(op: Op) -> bool:
    return op.kind in (ops.conv, ops.integer_conv)


def _is_shared_by_sums(op: Op, parameter: Value) -> bool:
    """Whether a scale or zero point of the input is the same throughout each sum."""
    kept = range(1 if _is_conv(op) else op.operands[0].rank - 1)
    return set(long_axes(parameter.shape)) <= set(kept)


def along_features(b: Rewriter, op: Op, parameter: Value) -> Value | None:
    """A scale of the weights as one of the result, if it is the same throughout each sum."""
    if not parameter.rank:
        return parameter
    if not _is_conv(op):
        return parameter if parameter.shape[-2] == 1 else None
    return (
        b.reshape(parameter, [parameter.size]) if long_axes(parameter.shape) in ((), (0,)) else None
    )


def centred(weights: Levels) -> Array | None:
    """Constant weights less their zero point, in as few bytes as hold them."""
    values, zero = (side.constant for side in weights)
    if values is None or zero is None or values.itemsize > 1 or not values.size:
        return None
    if values.dtype == I8 and not zero.any():
        return values
    wide: Array = values.astype(I16) - zero
    return wide.astype(I8) if wide.min() >= -128 and wide.max() <= 127 else wide


def _sums(
    b: Rewriter,
    op: Op,
    x: Levels,
    weights: Levels,
    target: Target,
    typical: Typical,
    allowance: Allowance,
) -> Value | None:
    """The product of both sides less their zero points, as int32 or as whole float32 numbers."""
    matrix = centred(weights)
    if matrix is None or not _is_shared_by_sums(op, x.zero) or 0 in (x.values.size, op.result.size):
        return None
    wide_input = x.values.dtype == I16 and scalar(x.zero) == 0
    if x.values.dtype.itemsize > 1 and not wide_input:
        return None
    layer = _Layer(b, op, x, matrix, target)
    if layer.largest_sum >= _LARGEST_SUM:
        return None
    return layer.conv(typical, allowance) if _is_conv(op) else layer.matmul()


class _Layer:
    def __init__(self, b: Rewriter, op: Op, x: Levels, weights: Array, target: Target) -> None:
        self.b, self.op, self.x, self.weights, self.target = b, op, x, weights, target
        depth = tuple(range(1, weights.ndim)) if _is_conv(op) else (weights.ndim - 2,)
        self.totals = weights.sum(depth, I64, keepdims=not _is_conv(op))
        sizes = np.abs(weights, dtype=I16).sum(depth, I64, keepdims=not _is_conv(op))
        limits, zero = np.iinfo(x.values.dtype), scalar(x.zero)
        below, above = (255, 255) if zero is None else (zero - limits.min, limits.max - zero)
        # The inputs may be at one end for all positive weights, and at the other for the rest.
        reach = sizes * (above + below) + np.abs(self.totals) * abs(above - below)
        self.largest_input, self.largest_sum = int(max(below, above)), int(reach.max()) // 2

    def _byte_dtype(self) -> DType | None:
        """Of the input, if it is best multiplied as bytes."""
        if self.x.values.dtype == I16 or self.weights.dtype != I8:
            return None
        if self.target.byte_products:
            return I8 if self.target.architecture == "aarch64" else U8
        if self.target.byte_pairs:
            extra = extra_steps(self.weights, 1 if _is_conv(self.op) else -2, self.target.lanes())
            return U8 if speed(self.target, U8) / (1 + extra) > speed(self.target, I16) else None
        return self.x.values.dtype if self.target.lanes() == 1 else None

    def _input(self, dtype: DType) -> Levels:
        """The input as `dtype`, and the int32 that stands for zero there."""
        b, (values, zero) = self.b, self.x
        zero = b.cast(zero, I32)
        if dtype.itemsize > 1:
            return Levels(
                b.emit(layers.recoded, values, b.neg(zero), dtype=dtype), b.constant(0, I32)
            )
        shift = b.constant(np.iinfo(dtype).min - np.iinfo(values.dtype).min, I32)
        return Levels(b.emit(layers.recoded, values, shift, dtype=dtype), b.add(zero, shift))

    def _corrected(self, sums: Value, zero: Value) -> Value:
        b = self.b
        return (
            sums if scalar(zero) == 0 else b.add(sums, b.mul(zero, b.constant(-self.totals, I32)))
        )

    def matmul(self) -> Value:
        b, dtype = self.b, self._byte_dtype() or I16
        (x, zero), weights = self._input(dtype), self.weights
        if spare := -weights.shape[-2] % step_for(self.target, dtype):
            x = b.pad(x, [(0, 0)] * (x.rank - 1) + [(0, spare)])
            weights = _extended(weights, -2, spare)
        return self._corrected(
            b.emit(layers.narrow_matmul, x, b.constant(weights), dtype=I32), zero
        )

    def conv(self, typical: Typical, allowance: Allowance) -> Value | None:
        op, channels = self.op, self.weights.shape[1]
        # Padding needs one number for zero.
        dtype = I16 if self.x.zero.rank else self._byte_dtype() or I16
        if op.groups > 1 and channels == 1:
            return self._depthwise(dtype)
        tile = self._winograd_tile(typical, dtype)
        if tile and allowance.grants(convolutions.winograd_growth(self.weights, tile, I16)):
            filters = self.b.constant(_extended(self.weights, 1, channels % 2))
            x = self._input(I16).values
            return convolutions.as_winograd(self.b, op, x, filters, tile, op.result.shape)
        if op.groups > 1 and channels % step_for(self.target, dtype):
            dtype = I16
        step, window = step_for(self.target, dtype), self.weights.shape[-1]
        if op.groups > 1 and channels % step:
            return None
        # A row of the window is one run of the sum, which zero taps or channels fill up.
        taps = next(n for n in range(step) if (window + n) * channels % step == 0)
        more = -channels % step
        if op.dilations[-1] == 1 and (window + taps) * channels <= window * (channels + more):
            return self._convolve(self._input(dtype), _extended(self.weights, -1, taps), I32)
        return self._convolve(self._input(dtype), _extended(self.weights, 1, more), I32)

    def _winograd_tile(self, typical: Typical, direct: DType) -> int | None:
        if not convolutions.suits_winograd(self.op):
            return None
        bounds = self.largest_input, int(np.abs(self.weights, dtype=I16).max()), self.largest_sum
        exact = [size for size in minimal.TILES if minimal.Integers(size).is_exact(*bounds)]
        shape = list(map(typical, self.op.result.shape))
        return best_tile(self.target, shape, self.weights.shape[1], I16, exact, direct)

    def _depthwise(self, dtype: DType) -> Value:
        """Vectors of floats are the fastest way, and are exact for all but huge windows."""
        in_floats = self.target.lanes() > 1 and self.largest_sum <= _EXACT_IN_FLOAT32
        x, zero = self._input(F32 if in_floats else dtype)
        features = len(self.weights)
        if features > self.op.groups:
            x = convolutions.repeated_channels(self.b, x, features // self.op.groups)
        weights = self.weights.astype(F32) if in_floats else self.weights
        return self._convolve(Levels(x, zero), weights, F32 if in_floats else I32, groups=features)

    def _convolve(self, x: Levels, weights: Array, total: DType, **changes: Any) -> Value:
        b, attrs = self.b, {**self.op.attrs, **changes}
        *others, (low, high) = attrs.pop("pads")
        more = np.subtract(weights.shape, self.weights.shape).tolist()
        pads = [(0, 0), *others, (low, high + more[-1]), (0, more[1])]
        padded = b.pad(x.values, pads, b.cast(x.zero, x.values.dtype))
        attrs["pads"] = [(0, 0)] * (weights.ndim - 2)
        sums = b.emit(layers.narrow_conv, padded, b.constant(weights), dtype=total, **attrs)
        return self._corrected(sums, x.zero)


def _extended(weights: Array, axis: int, zeros: int) -> Array:
    pads = [(0, 0)] * weights.ndim
    pads[axis] = (0, zeros)
    return np.pad(weights, pads) if zeros else weights
