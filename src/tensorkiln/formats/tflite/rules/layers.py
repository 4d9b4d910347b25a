"""Convolutions, products, pools, norms and resizing. Images keep their channels last."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops
from tensorkiln.formats.common import images as common
from tensorkiln.formats.tflite.kernel_grids import sums_integers
from tensorkiln.formats.tflite.node import Node, reads, real, stored
from tensorkiln.formats.tflite.source import integers
from tensorkiln.ir import Dim, Value
from tensorkiln.ir.types import I32
from tensorkiln.ops import Builder
from tensorkiln.ops.quantized import round_dynamically


def permuted(b: Builder, weights: Value, perm: Sequence[int]) -> Value:
    """Quantized weights move as integers, so that they still feed their layer directly."""
    if op := weights.producer(ops.dequantize):
        return b.emit(op.kind, *(b.transpose(x, perm) if x.rank else x for x in op.operands))
    return b.transpose(weights, perm)


def _is_hybrid(node: Node, input_position: int = 0) -> bool:
    """The kernel of a dynamic-range layer rounds its float input to eight bits at every call."""
    grid = node.input(1).grid
    return node.input(input_position).grid is None and grid is not None and grid.block is None


def _rounded(b: Builder, x: Value, first_axis: int, *, asymmetric: bool) -> Value:
    return b.emit(round_dynamically, x, first_axis=first_axis, asymmetric=bool(asymmetric))


def _per_axis(node: Node, pattern: str, rank: int) -> list[int]:
    """An option that has a field for each spatial axis. One that the op lacks is one."""
    numbers = [getattr(node.options, pattern.format(axis), 1) for axis in "DHW"[5 - rank :]]
    if min(numbers) < 1:
        raise node.error(f"its strides and dilations must be positive, not {numbers}")
    return numbers


def _pads(
    node: Node,
    sizes: Sequence[Dim],
    window: Sequence[Dim],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> list[tuple[Dim, Dim]]:
    same = node.choice("padding", {"SAME": True, "VALID": False})
    return common.same_pads(sizes, window, strides, dilations) if same else [(0, 0)] * len(sizes)


def _finished(node: Node, b: Builder, sums: Value, bias: Value | None) -> Value:
    if bias is not None and bias.size != 0:
        sums = b.add(sums, b.reshape(bias, sums.shape[-1:]))
    return node.activated(sums)


def _convolve(node: Node, b: Builder, x: Value, filters: Value, bias: Value | None) -> Value:
    strides = _per_axis(node, "stride{}", x.rank)
    dilations = _per_axis(node, "dilation{}Factor", x.rank)
    sums = b.conv(
        x,
        filters,
        strides=strides,
        dilations=dilations,
        pads=_pads(node, x.shape[1:-1], filters.shape[2:], strides, dilations),
        groups=node.static_size(x.shape[-1]) // node.static_size(filters.shape[1]),
        channels_last=True,
    )
    return _finished(node, b, sums, bias)


_FILTER_ORDERS = {
    "CONV_2D": (0, 3, 1, 2),
    "DEPTHWISE_CONV_2D": (3, 0, 1, 2),
    "CONV_3D": (4, 3, 0, 1, 2),
}


@reads(*_FILTER_ORDERS)
def conv(node: Node, b: Builder, x: Value, filters: Value, bias: Value | None = None) -> Value:
    if _is_hybrid(node):
        per_channel = len(set(node.input(1).table.quantization.scale)) > 1
        grouped = node.static_size(x.shape[-1]) != filters.shape[-1]
        asymmetric = per_channel or grouped or node.name == "DEPTHWISE_CONV_2D"
        x = _rounded(b, x, 1, asymmetric=asymmetric)
    return _convolve(node, b, x, permuted(b, filters, _FILTER_ORDERS[node.name]), bias)


@reads("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
def conv_transpose(
    node: Node, b: Builder, shape: Value, filters: Value, x: Value, bias: Value | None = None
) -> Value:
    if _is_hybrid(node, 2):
        x = _rounded(b, x, 1, asymmetric=True)
    filters = permuted(b, filters, (3, 0, 1, 2) if x.rank == 4 else (4, 3, 0, 1, 2))
    strides = _per_axis(node, "stride{}", x.rank)
    dilations = _per_axis(node, "dilation{}Factor", x.rank)
    sizes, window = node.sizes(shape, signed=False)[1:-1], filters.shape[2:]
    pads = []
    # The low pads are those of the convolution that this one undoes.
    for axis, (low, _) in enumerate(_pads(node, sizes, window, strides, dilations)):
        full = (x.shape[1 + axis] - 1) * strides[axis] + (window[axis] - 1) * dilations[axis] + 1
        pads.append((low, full - low - sizes[axis]))
    x = b.conform(x, (*x.shape[:-1], filters.shape[0]))
    geometry = {"strides": strides, "dilations": dilations, "pads": pads}
    sums = b.emit(ops.conv_transpose, x, filters, groups=1, channels_last=True, **geometry)
    return _finished(node, b, sums, bias)


@reads("FULLY_CONNECTED")
def fully_connected(
    node: Node, b: Builder, x: Value, weights: Value, bias: Value | None = None
) -> Value:
    node.choice("weights_format", {"DEFAULT": None})
    if integers(getattr(node.source.options, "quantSpec", None)):
        raise node.unsupported("its quant_spec asks for a way of rounding that is not supported")
    _, depth = weights.shape
    if not node.options.keepNumDims:
        x = b.reshape(x, [x.size // depth, depth])
    if _is_hybrid(node):
        x = _rounded(b, x, x.rank - 1, asymmetric=node.options.asymmetricQuantizeInputs)
    return _finished(node, b, b.matmul(x, permuted(b, weights, (1, 0))), bias)


@reads("BATCH_MATMUL")
def batch_matmul(node: Node, b: Builder, x: Value, y: Value) -> Value:
    x, y = (
        permuted(b, z, [*range(z.rank - 2), z.rank - 1, z.rank - 2]) if adjoint else z
        for z, adjoint in ((x, node.options.adjX), (y, node.options.adjY))
    )
    if sums_integers(node):
        return b.matmul(b.cast(x, I32), b.cast(y, I32))
    if node.output.grid is None and node.input(0).grid is not None:
        raise node.unsupported("quantized operands with a result that is not are not supported")
    if _is_hybrid(node):
        x = _rounded(b, x, x.rank - 1, asymmetric=node.options.asymmetricQuantizeInputs)
    return b.matmul(x, y)


@reads("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
def pool(node: Node, b: Builder, x: Value) -> Value:
    window = [1, node.options.filterHeight, node.options.filterWidth, 1]
    strides, ones = [1, *_per_axis(node, "stride{}", 4), 1], [1] * 4
    pads = _pads(node, x.shape, window, strides, ones)
    if node.name == "MAX_POOL_2D":
        return _pooled(node, b, b.reduce_window("max", x, window, strides, ones, pads))
    geometry = {"window": window, "strides": strides, "dilations": ones, "pads": pads}
    squared = node.name == "L2_POOL_2D"
    x = b.mul(x, x) if squared else x
    mean = b.windowed(ops.average_pool, x, counted=[(0, 0)] * 4, **geometry)
    return _pooled(node, b, b.sqrt(mean) if squared else mean)


def _pooled(node: Node, b: Builder, x: Value) -> Value:
    """The kernel keeps its input's integers, but its activation works on the result's grid."""
    source, result = node.input(0), node.output
    if result.same_grid(source):
        return node.activated(x)
    return stored(b, node.activated(real(b, stored(b, x, source), result.grid)), result)


@reads("SOFTMAX")
def softmax(node: Node, b: Builder, x: Value) -> Value:
    beta, grid = node.options.beta, node.output.grid
    if grid and node.output.type_name == "UINT8" and grid.zero_point.any():
        raise node.error("its result must have a zero point of 0")
    return b.softmax(x if beta == 1 else b.mul(x, beta), [x.rank - 1])


@reads("LOG_SOFTMAX")
def log_softmax(node: Node, b: Builder, x: Value) -> Value:
    return b.emit(ops.log_softmax, x, axes=[x.rank - 1])


@reads("L2_NORMALIZATION")
def l2_normalization(node: Node, b: Builder, x: Value) -> Value:
    node.choice("fused_activation_function", {"NONE": None})
    length = b.sqrt(b.reduce("sum", b.mul(x, x), [x.rank - 1], keepdims=True))
    return b.div(x, b.maximum(length, 1e-6))


@reads("LOCAL_RESPONSE_NORMALIZATION")
def response_norm(node: Node, b: Builder, x: Value) -> Value:
    options, size = node.options, 2 * node.options.radius + 1
    terms = {"alpha": options.alpha * size, "beta": options.beta, "bias": options.bias}
    return b.emit(ops.response_norm, x, axis=x.rank - 1, size=size, **terms)


def _corners(node: Node) -> common.Corners:
    return common.Corners(bool(node.options.alignCorners), bool(node.options.halfPixelCenters))


@reads("RESIZE_BILINEAR")
def resize_bilinear(node: Node, b: Builder, x: Value, size: Value) -> Value:
    return common.resize_bilinear(node, b, x, size, _corners(node))


@reads("RESIZE_NEAREST_NEIGHBOR", stored=True)
def resize_nearest(node: Node, b: Builder, x: Value, size: Value) -> Value:
    return common.resize_nearest(node, b, x, size, _corners(node))
