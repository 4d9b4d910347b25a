"""Quantized tensors, and the ops that work on them."""

from __future__ import annotations

from collections.abc import Callable

import ml_dtypes

from tensorkiln import ops
from tensorkiln.formats.onnx import tensors
from tensorkiln.formats.onnx.node import Node, reads
from tensorkiln.formats.onnx.rules.convolution import add_bias, conv_attributes
from tensorkiln.formats.onnx.rules.normalization import stretching_to
from tensorkiln.ir import DType, Value, dims
from tensorkiln.ir.types import DTYPES, F32, FLOATS, I8, U8
from tensorkiln.ops import Builder


def on_axis(b: Builder, parameter: Value, x: Value, axis: int) -> Value:
    """A scale or zero point for all of `x` or each slice along `axis`, or one that stretches."""
    if parameter.size == 1:
        return b.reshape(parameter, [])
    if parameter.rank == 1:
        parameter = b.along(parameter, axis % x.rank, x.rank)
    return stretching_to(b, parameter, x.shape)


def by_blocks(
    b: Builder, apply: Callable[..., Value], x: Value, axis: int, block: int, *parameters: Value
) -> Value:
    """`apply(x, *parameters)`, where each of those serves `block` neighbours along `axis`."""
    length = x.shape[axis]
    before, after, count = x.shape[:axis], x.shape[axis + 1 :], dims.ceil_div(length, block)
    x = b.pad(x, [(0, count * block - length if at == axis else 0) for at in range(x.rank)])
    shaped = [
        b.unsqueeze(b.conform(item, [*before, count, *after]), [axis + 1]) if item.rank else item
        for item in parameters
    ]
    result = apply(b.reshape(x, [*before, count, block, *after]), *shaped)
    return b.slice_axis(b.reshape(result, x.shape), axis, 0, length)


def _granular(
    node: Node, b: Builder, apply: Callable[..., Value], x: Value, *parameters: Value
) -> Value:
    if all(item.size == 1 for item in parameters):
        return apply(x, *(b.reshape(item, []) for item in parameters))
    # A vector has only one axis for its scales, whatever the default says.
    axis = node.axis(default=1) if x.rank > 1 else 0
    if block := node.attr("block_size", 0):
        return by_blocks(b, apply, x, axis, block, *parameters)
    return apply(x, *(on_axis(b, item, x, axis) for item in parameters))


@reads("QuantizeLinear", narrow=True)
@reads("QuantizeLinear", domain="com.microsoft", narrow=True)
def quantize(node: Node, b: Builder, x: Value, scale: Value, zero: Value | None = None) -> Value:
    code = node.attr("output_dtype", 0)
    stored = node.stored_dtype(2) if zero else tensors.stored_dtype(code) if code else U8
    if code and (named := tensors.stored_dtype(code)) != stored:
        raise node.error(f"output_dtype is {named.name}, but the zero point is {stored.name}")
    if not stored.name.startswith(("int", "uint")):
        raise node.unsupported(f"quantizing to {stored.name} is not supported")
    held = stored if stored.name in DTYPES else U8 if stored.name.startswith("u") else I8
    precision = node.dtype("precision", scale.dtype if scale.dtype in FLOATS else F32)
    operands = [b.cast(x, precision), b.cast(scale, precision), zero or b.constant(0, held)]
    result = _granular(node, b, lambda *values: b.emit(ops.quantize, *values), *operands)
    if held != stored:
        limits = ml_dtypes.iinfo(stored)  # type: ignore[no-untyped-call]
        result = b.clamp(result, int(limits.min), int(limits.max))
        node.importer.narrow[result] = stored
    return result


@reads("DequantizeLinear", narrow=True)
@reads("DequantizeLinear", domain="com.microsoft", narrow=True)
def dequantize(node: Node, b: Builder, x: Value, scale: Value, zero: Value | None = None) -> Value:
    def apply(x: Value, scale: Value, zero: Value) -> Value:
        if x.dtype in FLOATS:
            return b.mul(b.cast(b.sub(x, zero), scale.dtype), scale)
        return b.emit(ops.dequantize, x, scale, zero)

    dtype = node.dtype("output_dtype", scale.dtype)
    scale = scale if dtype == scale.dtype else b.widen(scale)
    return b.cast(_granular(node, b, apply, x, scale, zero or b.constant(0, x.dtype)), dtype)


@reads("DynamicQuantizeLinear")
def dynamic_quantize(node: Node, b: Builder, x: Value) -> list[Value]:
    scale, zero = b.emit_all(ops.choose_grid, x)
    return [b.emit(ops.quantize, x, scale, zero), scale, zero]


def zero_or(b: Builder, zero: Value | None, dtype: DType) -> Value:
    return zero or b.constant(0, dtype)


def integer_product(
    b: Builder, x: Value, y: Value, x_zero: Value | None, y_zero: Value | None
) -> Value:
    """NumPy's `matmul`. A vector of zero points is for the rows of `x`, or the columns of `y`."""
    if y.rank == 1:
        result = integer_product(b, x, b.unsqueeze(y, [1]), x_zero, y_zero)
        return b.squeeze(result, [result.rank - 1])
    if x.rank == 1:
        return b.squeeze(integer_product(b, b.unsqueeze(x, [0]), y, x_zero, y_zero), [y.rank - 2])
    x = b.conform(x, [*x.shape[:-1], y.shape[-2]])
    if y.rank > 2:
        batch = b.broadcast_shape(x.shape[:-2], y.shape[:-2])
        x, y = (stretching_to(b, item, batch + item.shape[-2:]) for item in (x, y))
    x_zero = on_axis(b, zero_or(b, x_zero, x.dtype), x, -2)
    return b.emit(ops.integer_matmul, x, y, x_zero, on_axis(b, zero_or(b, y_zero, y.dtype), y, -1))


def requantized(b: Builder, sums: Value, factor: Value, zero: Value) -> Value:
    scaled = b.mul(b.cast(sums, F32), factor)
    return b.emit(ops.quantize, scaled, b.constant(1, F32), on_axis(b, zero, sums, -1))


@reads("MatMulInteger")
def matmul_integer(
    node: Node,
    b: Builder,
    x: Value,
    y: Value,
    x_zero: Value | None = None,
    y_zero: Value | None = None,
) -> Value:
    return integer_product(b, x, y, x_zero, y_zero)


@reads("QLinearMatMul")
def qlinear_matmul(
    node: Node,
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    # The scales are laid out for a matrix, so a vector keeps an axis of one until the end.
    left = b.unsqueeze(x, [0]) if x.rank == 1 else x
    sums = integer_product(b, left, b.unsqueeze(y, [1]) if y.rank == 1 else y, x_zero, y_zero)
    rows, columns, own = (
        on_axis(b, b.widen(item), sums, axis)
        for item, axis in ((x_scale, -2), (y_scale, -1), (scale, -1))
    )
    result = requantized(b, sums, b.div(b.mul(rows, columns), own), zero)
    added = [sums.rank - back for item, back in ((x, 2), (y, 1)) if item.rank == 1]
    return b.squeeze(result, added) if added else result


@reads("ConvInteger")
def conv_integer(
    node: Node,
    b: Builder,
    x: Value,
    filters: Value,
    x_zero: Value | None = None,
    filters_zero: Value | None = None,
) -> Value:
    attrs = conv_attributes(node, b, x, filters)
    x = b.conform(x, [x.shape[0], filters.shape[1] * attrs["groups"], *x.shape[2:]])
    x_zero = b.reshape(zero_or(b, x_zero, x.dtype), [])
    filters_zero = on_axis(b, zero_or(b, filters_zero, filters.dtype), filters, 0)
    return b.windowed(ops.integer_conv, x, filters, x_zero, filters_zero, **attrs)


@reads("QLinearConv")
@reads("QLinearConv", domain="com.microsoft")
def qlinear_conv(
    node: Node,
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    filters: Value,
    filters_scale: Value,
    filters_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
) -> Value:
    channels = x.rank - 1 if node.attr("channels_last", 0) else 1
    x = b.move_axis(x, channels, 1)
    sums = add_bias(b, conv_integer(node, b, x, filters, x_zero, filters_zero), bias)
    step = b.mul(b.reshape(x_scale, []), on_axis(b, filters_scale, sums, 1))
    return b.move_axis(requantized(b, sums, b.div(step, b.reshape(scale, [])), zero), 1, channels)
