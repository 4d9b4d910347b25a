"""Quantized tensors and products."""

from __future__ import annotations

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from tensorkiln import ops
from tensorkiln.formats.grids import grid_of
from tensorkiln.formats.onnx.writing.graph import Tensor, element_type
from tensorkiln.formats.onnx.writing.movement import reshaped, reshaped_directly
from tensorkiln.formats.onnx.writing.windows import as_vector, conv_input, own_layout
from tensorkiln.formats.onnx.writing.writer import Writer, writes
from tensorkiln.ir import Array, Op, Shape, Value, dims
from tensorkiln.ir.types import F16, F32, I8, I16, I32, U8, U16
from tensorkiln.ops.folding import SMALL
from tensorkiln.ops.quantized import unpack_half
from tensorkiln.passes.matching import either_order, scalar, uniform


def _grid_shape(op: Op) -> Shape:
    x, *parameters = op.operands
    return tuple(
        size if any(value.rank and value.shape[axis] != 1 for value in parameters) else 1
        for axis, size in enumerate(x.shape)
    )


def _granularity(op: Op) -> tuple[int, int | None, int | None] | None:
    """The first opset that has it, the axis and the size of a block."""
    shape, grid = op.result.shape, _grid_shape(op)
    varying = [axis for axis, size in enumerate(grid) if size != 1]
    if len(varying) < 2:
        return (13, varying[0], None) if varying else (10, None, None)
    shared = [axis for axis, size in enumerate(grid) if size != shape[axis]]
    block = shape[shared[0]] if shared else 1
    return (21, [*shared, 0][0], block) if len(shared) < 2 and isinstance(block, int) else None


def _has_linear(op: Op, opset: int) -> bool:
    _, scale, zero = op.operands
    since = {I8: 10, U8: 10, I16: 21, U16: 21}
    if op.kind is ops.dequantize and uniform(zero) == 0:
        since[I32] = 10
    needs = [
        since.get(zero.dtype),
        {F32: 10, F16: 19}.get(scale.dtype),
        (_granularity(op) or [0])[0],
    ]
    return all(needed and opset >= needed for needed in needs)


def needs_opset_21(op: Op) -> bool:
    linear = op.kind in (ops.quantize, ops.dequantize)
    return linear and _has_linear(op, 21) and not _has_linear(op, 20)


def _spread(w: Writer, value: Value, grid: Shape, shape: Shape) -> Tensor:
    """A scale or zero point that has every size of `grid`, in this shape."""
    if value.constant is not None and isinstance(dims.product(grid), int):
        array = np.broadcast_to(value.constant, grid).reshape(shape)  # type: ignore[arg-type]
        return w.constant(array, hint=value.name)
    if value.size != dims.product(grid):
        return reshaped(w, w.node("Expand", value, w.sizes.vector(grid)), grid, shape)
    return reshaped_directly(w, value, shape)


@writes(ops.quantize, ops.dequantize, when=_has_linear)
def linear(w: Writer, op: Op) -> Tensor:
    (x, *parameters), grid, granularity = op.operands, _grid_shape(op), _granularity(op)
    assert granularity is not None
    _, axis, block = granularity
    shape = grid if block else () if axis is None else (grid[axis],)
    data, (scale, zero) = w.tensor(x), (_spread(w, value, grid, shape) for value in parameters)
    if block and op.kind is ops.dequantize:
        data, zero = _in_four_bits(w, [data, zero])
    inputs = [data, scale] if x.dtype == I32 else [data, scale, zero]
    op_type = f"{op.kind.name.title()}Linear"
    return w.node(op_type, *inputs, dtype=op.result.dtype, axis=axis, block_size=block)


def joined_blocks(op: Op) -> Op | None:
    """For a reshape that makes a matrix of blocks of signed four-bit rows, their dequantize."""
    blocks = op.operands[0].producer(ops.dequantize) if op.kind is ops.reshape else None
    if (
        blocks is None
        or blocks.result.rank != 3
        or any(x.constant is None for x in blocks.operands)
    ):
        return None
    (count, size, columns), steps = blocks.result.shape, np.asarray(blocks.operands[0].constant)
    fits = op.shape == (count * size, columns) and _grid_shape(blocks) == (count, 1, columns)
    narrow = steps.dtype == I8 and uniform(blocks.operands[2]) == 0 and _fits_four_bits(steps)
    return blocks if fits and narrow and _has_linear(blocks, 21) else None


@writes(ops.reshape, first=True, when=lambda op, opset: opset >= 21)
def matrix_in_blocks(w: Writer, op: Op) -> Tensor | None:
    """ONNX Runtime multiplies by such a matrix without expanding it."""
    if (blocks := joined_blocks(op)) is None or "by_arithmetic" in blocks.attrs:
        return None
    steps, scale, _ = blocks.operands
    count, size, columns = steps.shape
    (data,) = _in_four_bits(w, [reshaped(w, steps, steps.shape, op.shape)])
    scales = _spread(w, scale, (count, 1, columns), (count, columns))
    return w.node("DequantizeLinear", data, scales, dtype=scale.dtype, axis=0, block_size=size)


def _is_large_constant(op: Op, opset: int) -> bool:
    steps = op.operands[0].constant
    fixed = all(x.constant is not None for x in op.operands)
    large = fixed and steps is not None and steps.size > SMALL and steps.itemsize <= 2
    return "by_arithmetic" in op.attrs or (large and not _has_linear(op, opset))


@writes(ops.dequantize, first=True, when=_is_large_constant)
def weights_by_arithmetic(w: Writer, op: Op) -> Tensor:
    steps, scale, zero = op.operands
    data = w.tensor(steps)
    (data,) = _in_four_bits(w, [data]) if w.opset >= 21 and steps.dtype == I8 else [data]
    real = w.node("Cast", data, dtype=F32, to=element_type(F32))
    if uniform(zero) != 0:
        real = w.node("Sub", real, w.cast(zero, F32))
    return w.cast(w.node("Mul", real, w.cast(scale, F32)), op.result.dtype)


@writes(ops.gather, first=True, when=lambda op, opset: opset >= 21)
def four_bit_table(w: Writer, op: Op) -> Tensor | None:
    """Gather takes no four-bit tensor, so a Cast that runtimes fold comes first."""
    table, indices = op.operands
    if table.constant is None or table.dtype != I8 or table.constant.size <= SMALL:
        return None
    (data,) = _in_four_bits(w, [w.tensor(table)])
    if data.dtype == I8:
        return None
    return w.node("Gather", w.cast(data, I8), w.indices(indices), axis=op.axis)


@writes(unpack_half)
def float16_weights(w: Writer, op: Op) -> Tensor:
    return w.cast(op.operands[0], F32)


@writes(ops.quantize, first=True, when=_has_linear)
def clamped(w: Writer, op: Op) -> Tensor | None:
    """A clamp before the QuantizeLinear would keep a layer from being fused, so it comes after."""
    if w.opset < 12 or op.result.dtype != U8 or (grid := grid_of(op)) is None:
        return None
    x, ends = op.operands[0], np.array([0, 255], U8)
    while clamp := x.producer(ops.maximum, ops.minimum):
        if (bound := scalar(clamp.operands[1])) is None or math.isnan(bound):
            break
        # Going inwards, each bound is seen through the clamps outside it.
        ends[int(clamp.kind is ops.minimum)] = np.clip(grid.levels(np.array(bound)), *ends)
        x = clamp.operands[0]
    if x is op.operands[0]:
        return None
    parameters = w.constant(grid.scale, F32), w.constant(grid.zero_point, U8)
    levels = w.node("QuantizeLinear", x, *parameters, dtype=U8)
    return levels if ends.tolist() == [0, 255] else w.node("Clip", levels, *map(w.constant, ends))


def _fits_four_bits(array: Array) -> bool:
    low = -8 if array.dtype.kind == "i" else 0
    return bool(low <= array.min(initial=0) and array.max(initial=0) < low + 16)


def _in_four_bits(w: Writer, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The IR widens four-bit weights, which must not double the file."""
    arrays = [tensor.array for tensor in tensors if tensor.array is not None]
    if len(arrays) < len(tensors) or not all(map(_fits_four_bits, arrays)):
        return tensors
    narrow = np.dtype(ml_dtypes.int4 if tensors[0].dtype.kind == "i" else ml_dtypes.uint4)
    return [w.constant(tensor.array, narrow, tensor.hint) for tensor in tensors]


@writes(ops.choose_grid)
def choose_grid(w: Writer, op: Op) -> Sequence[Tensor]:
    return w.nodes("DynamicQuantizeLinear", op.operands, [U8, F32, U8])[1:]


@writes(ops.quantize, first=True, when=lambda op, opset: _own_grid(op) is not None)
def dynamic_quantize(w: Writer, op: Op) -> Tensor:
    return w.nodes("DynamicQuantizeLinear", op.operands[:1], [U8, F32, U8])[0]


def _own_grid(op: Op) -> Op | None:
    x, scale, zero = op.operands
    grid = scale.producer(ops.choose_grid)
    return grid if grid and grid.operands[0] is x and grid.results[1] is zero else None


def _zero_point(w: Writer, value: Value, x: Value, axis: int) -> Tensor:
    if (number := uniform(value)) is not None:
        return w.constant(number, value.dtype)
    if not value.rank or (x.rank > 2 and axis == x.rank - 2):
        return w.tensor(value)
    return as_vector(w, value, axis, x.shape[axis]) or w.tensor(value)


def _zero_points(w: Writer, op: Op) -> tuple[Tensor, Tensor]:
    x, y, x_zero, y_zero = op.operands
    axis = 0 if op.kind is ops.integer_conv else y.rank - 1
    return _zero_point(w, x_zero, x, x.rank - 2), _zero_point(w, y_zero, y, axis)


@writes(ops.integer_matmul)
def integer_matmul(w: Writer, op: Op) -> Tensor:
    return w.node("MatMulInteger", *op.operands[:2], *_zero_points(w, op), dtype=I32)


@writes(ops.integer_conv)
def integer_conv(w: Writer, op: Op) -> Tensor:
    zeros = _zero_points(w, op)
    x, attributes = conv_input(w, op, zeros[0])
    result = w.node("ConvInteger", x, op.operands[1], *zeros, dtype=I32, **attributes)
    return own_layout(w, op, result)


def _scaled_sums(w: Writer, value: Value) -> tuple[Op, Value, Value | None] | None:
    """The integer product, factor and bias of `(product + bias) * factor`."""
    for floats, factor in either_order(w.only(value, ops.mul)):
        if not (cast := w.only(floats, ops.cast)) or floats.shape != value.shape:
            continue
        (sums,) = cast.operands
        if product := w.only(sums, ops.integer_conv, ops.integer_matmul):
            return product, factor, None
        for plain, bias in either_order(w.only(sums, ops.add)):
            if product := w.only(plain, ops.integer_conv):
                return product, factor, bias
    return None


@writes(ops.quantize, when=_has_linear, first=True)
def requantized_product(w: Writer, op: Op) -> Tensor | None:
    """Only the ratio of the three scales matters, so the weights' scale carries all of it."""
    real, scale, zero = op.operands
    if scalar(scale) != 1 or zero.rank or real.dtype != F32 or not (found := _scaled_sums(w, real)):
        return None
    product, factor, bias = found
    is_conv = product.kind is ops.integer_conv
    axis = 1 if is_conv and not product.channels_last else real.rank - 1
    factors = as_vector(w, factor, axis, real.shape[axis]) if factor.rank else w.tensor(factor)
    biases = bias and as_vector(w, bias, axis, real.shape[axis])
    (x, y, *_), (x_zero, y_zero) = product.operands, _zero_points(w, product)
    if not factors or (bias and not biases) or x.dtype != zero.dtype:
        return None
    if (y_zero.array is None or y_zero.array.ndim == 0) == bool(factor.rank):
        # The weights' scale and zero point must have one shape.
        if factor.rank == 0 or y_zero.array is None:
            return None
        y_zero = w.node("Expand", y_zero, w.sizes.vector([real.shape[axis]]))
    grids = (scale, x_zero, y, factors, y_zero, scale, zero)
    if not is_conv:
        return w.node("QLinearMatMul", x, *grids)
    tensor, attributes = conv_input(w, product, x_zero)
    return own_layout(w, product, w.node("QLinearConv", tensor, *grids, biases, **attributes))
