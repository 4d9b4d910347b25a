"""The ops that ONNX Runtime's quantizers write."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops
from tensorkiln.formats.onnx.node import Node
from tensorkiln.formats.onnx.rules.microsoft import (
    embed_layer_norm,
    oriented,
    plus,
    reads_microsoft,
)
from tensorkiln.formats.onnx.rules.pooling import average_pool, global_average_pool
from tensorkiln.formats.onnx.rules.quantized import (
    by_blocks,
    dynamic_quantize,
    integer_product,
    on_axis,
    requantized,
    zero_or,
)
from tensorkiln.formats.onnx.rules.recurrent import lstm
from tensorkiln.ir import Dim, DType, Value, dims
from tensorkiln.ir.types import F32, FLOATS, U8
from tensorkiln.ops import Builder


def _real(b: Builder, x: Value | None, scale: Value | None, zero: Value | None) -> Value:
    if not (x and scale):
        raise ValueError("a tensor or its scale is missing")
    return b.emit(ops.dequantize, x, b.reshape(scale, []), b.reshape(zero_or(b, zero, x.dtype), []))


def _onto_grid(
    b: Builder, x: Value, dtype: DType, scale: Value | None, zero: Value | None = None
) -> Value:
    if not scale:
        raise ValueError("the scale of the result is missing")
    return b.emit(ops.quantize, x, b.reshape(scale, []), b.reshape(zero_or(b, zero, dtype), []))


@reads_microsoft("QLinearAdd", "QLinearMul")
def arithmetic(node: Node, b: Builder, x: Value, *rest: Value | None) -> Value:
    combine = b.add if node.op_type == "QLinearAdd" else b.mul
    return _onto_grid(b, combine(_real(b, x, *rest[:2]), _real(b, *rest[2:5])), x.dtype, *rest[5:])


@reads_microsoft("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax")
def activation(node: Node, b: Builder, x: Value, *grids: Value | None) -> Value:
    real = _real(b, x, *grids[:2])
    if node.op_type == "QLinearSigmoid":
        real = b.logistic(real)
    elif node.op_type == "QLinearLeakyRelu":
        real = b.leaky(real, node.attr("alpha", 0.01))
    else:
        axis = node.axis(default=-1)
        real = b.softmax(real, [axis] if node.attr("opset") >= 13 else range(axis, x.rank))
    return _onto_grid(b, real, x.dtype, *grids[2:])


@reads_microsoft("QLinearAveragePool", "QLinearGlobalAveragePool")
def pool(node: Node, b: Builder, x: Value, *grids: Value | None) -> Value:
    channels = x.rank - 1 if node.attr("channels_last", 0) else 1
    rule = average_pool if node.op_type == "QLinearAveragePool" else global_average_pool
    pooled = rule(node, b, b.move_axis(_real(b, x, *grids[:2]), channels, 1))
    return _onto_grid(b, b.move_axis(pooled, 1, channels), x.dtype, *grids[2:])


@reads_microsoft("QLinearConcat")
def concat(node: Node, b: Builder, scale: Value, zero: Value, *triples: Value) -> Value:
    parts = [_real(b, *triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return _onto_grid(b, b.concat(parts, node.axis(rank=parts[0].rank)), zero.dtype, scale, zero)


@reads_microsoft("QLinearWhere")
def where(node: Node, b: Builder, condition: Value, *rest: Value) -> Value:
    chosen = b.select(condition, _real(b, *rest[:3]), _real(b, *rest[3:6]))
    return _onto_grid(b, chosen, rest[0].dtype, *rest[6:])


@reads_microsoft("QGemm")
def gemm(
    node: Node,
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
) -> Value:
    x, y = oriented(node, b, x, "A"), oriented(node, b, y, "B")
    sums = plus(b, integer_product(b, x, y, x_zero, y_zero), bias)
    step = b.mul(b.mul(x_scale, node.attr("alpha", 1.0)), y_scale)
    if scale:
        return requantized(b, sums, b.div(step, scale), zero_or(b, zero, x.dtype))
    return b.mul(b.cast(sums, F32), step)


@reads_microsoft("MatMulIntegerToFloat")
def matmul_to_float(
    node: Node,
    b: Builder,
    x: Value,
    y: Value,
    x_scale: Value,
    y_scale: Value,
    x_zero: Value | None = None,
    y_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = b.cast(integer_product(b, x, y, x_zero, y_zero), F32)
    step = b.mul(*(on_axis(b, b.widen(scale), sums, -1) for scale in (x_scale, y_scale)))
    return plus(b, b.cast(b.mul(sums, step), y_scale.dtype), bias)


@reads_microsoft("DynamicQuantizeMatMul")
def dynamic_matmul(
    node: Node,
    b: Builder,
    x: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    x, x_scale, x_zero = dynamic_quantize(node, b, x)
    return matmul_to_float(node, b, x, y, x_scale, y_scale, x_zero, y_zero, bias)


@reads_microsoft("DynamicQuantizeLSTM")
def dynamic_lstm(
    node: Node, b: Builder, x: Value, weights: Value, recurrence: Value, *rest: Value | None
) -> Sequence[Value]:
    """The activations stay in float, which is nearer the trained layer than ONNX Runtime is."""

    def real(matrix: Value, *grid: Value | None) -> Value:
        ways = matrix.shape[0]
        shaped = [b.reshape(item, [ways, 1, item.size // ways]) for item in filter(None, grid)]
        return b.swap_axes(b.emit(ops.dequantize, matrix, *shaped), 1, 2)

    return lstm(node, b, x, real(weights, *rest[5:7]), real(recurrence, *rest[7:]), *rest[:5])


@reads_microsoft("QEmbedLayerNormalization")
def quantized_embedding(
    node: Node, b: Builder, tokens: Value, segments: Value | None = None, *rest: Value | None
) -> list[Value]:
    """Three tables, a scale and a shift; the mask; then the steps and the zeros of those five."""
    grids = zip(rest[:5], rest[6:11], rest[11:], strict=True)
    words, by_place, by_segment, scale, shift = (x and _real(b, x, *grid) for x, *grid in grids)
    tables = words, by_place, by_segment
    return embed_layer_norm(node, b, tokens, segments, *tables, scale, shift, rest[5])


def _unpacked(node: Node, b: Builder, packed: Value, count: Dim) -> Value:
    """The first `count` fields along the last axis, whose bytes hold them lowest first."""
    bits = node.one_of("bits", (2, 4, 8), 4)
    fields = [
        b.and_(b.apply(ops.shift_right, packed, shift), 2**bits - 1) for shift in range(0, 8, bits)
    ]
    length = packed.shape[-1] * len(fields)
    b.require_at_least(length, count, f"{packed.type} holds fewer than {count} fields in a row")
    flat = b.reshape(b.stack(fields, packed.rank), [*packed.shape[:-1], length])
    return b.slice_axis(flat, packed.rank - 1, 0, count)


def _rows(b: Builder, x: Value, count: Dim) -> Value:
    return b.reshape(x, [count, x.size // count])


@reads_microsoft("MatMulNBits")
def matmul_packed(
    node: Node,
    b: Builder,
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
) -> Value:
    if node.attr("weight_prepacked", 0):
        raise node.unsupported("its weights are packed for one processor: use the portable model")
    depth, width, block = node.attr("K"), node.attr("N"), node.attr("block_size")
    if packed.size == 0:
        return plus(b, b.full([*x.shape[:-1], width], 0, x.dtype), bias)
    count = dims.ceil_div(depth, block)
    steps = _unpacked(node, b, _rows(b, packed, width), depth)
    grid = [_rows(b, scales, width), b.constant(2 ** (node.attr("bits", 4) - 1), U8)]
    if zeros:
        zeros = _rows(b, zeros, width)
        grid[1] = zeros if zeros.dtype in FLOATS else _unpacked(node, b, zeros, count)

    def real(steps: Value, scale: Value, zero: Value) -> Value:
        if zero.dtype in FLOATS:
            return b.mul(b.sub(b.cast(steps, zero.dtype), zero), scale)
        return b.emit(ops.dequantize, steps, scale, zero)

    if groups:
        groups = b.slice_axis(groups, 0, 0, dims.minimum(depth, groups.shape[0]))
        weights = real(steps, *(b.gather(item, groups, 1) if item.rank else item for item in grid))
    else:
        weights = by_blocks(b, real, steps, 1, block, *grid)
    return plus(b, b.matmul(x, b.swap_axes(weights, 0, 1)), bias)


@reads_microsoft("GatherBlockQuantized", narrow=True)
def gather_packed(
    node: Node, b: Builder, table: Value, indices: Value, scales: Value, zeros: Value | None = None
) -> Value:
    at, axis = node.axis("gather_axis", default=0), node.axis("quantize_axis", default=1)
    if table.dtype in FLOATS or axis == at:
        raise node.unsupported("only integer tables, in blocks across the gathered axis, are read")
    held = b.clamp(indices, -table.shape[at], table.shape[at] - 1)
    steps, scales = b.gather(table, held, at), b.gather(scales, held, at)
    zeros = zeros and b.gather(zeros, held, at)
    middle = 0
    if node.stored_dtype(0) == U8:
        bits = node.attr("bits", 4)
        steps, middle = _unpacked(node, b, steps, steps.shape[-1] * 8 // bits), 2 ** (bits - 1)
        zeros = zeros and _unpacked(node, b, zeros, scales.shape[-1])
    axis += indices.rank - 1 if axis > at else 0
    grid = (scales, zeros or b.constant(middle, steps.dtype))
    block = node.attr("block_size", 128)
    rows = by_blocks(b, lambda *values: b.emit(ops.dequantize, *values), steps, axis, block, *grid)
    # This op gives zeros for an index that is out of range.
    inside = b.reshape(b.equal(held, indices), [*indices.shape, *[1] * (table.rank - at - 1)])
    return b.select(inside, rows, 0)
