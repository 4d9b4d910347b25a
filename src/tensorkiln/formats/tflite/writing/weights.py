"""Narrow weights stay narrow in the file."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.grids import grid_of
from tensorkiln.formats.tflite.writing.graph import Accepts, Quantization, Subgraph, Tensor
from tensorkiln.formats.tflite.writing.lowering import Built, Lowering, form, held
from tensorkiln.formats.tflite.writing.versions import version
from tensorkiln.ir import Array, Op, Region, TensorType, Value, dims
from tensorkiln.ir.types import F16, F32, I8, I16, I64, U8
from tensorkiln.ops import Builder
from tensorkiln.ops.folding import SMALL
from tensorkiln.ops.quantized import round_dynamically, unpack_half
from tensorkiln.passes.axes import long_axes, stretched_shape
from tensorkiln.passes.matching import PRODUCTS, either_order, uniform
from tensorkiln.rewrite import Rewriter, Rules

_REARRANGING = (ops.transpose, ops.reshape, ops.slice_)
# XNNPACK takes only blocks that are a multiple of this.
_BLOCK = 32
# LiteRT's own product has no kernel for blocks with fewer features.
_FEWEST_FEATURES = 4
# The builtins that turn weights into floats, and the position of those.
_EXPANDING = {
    "DEQUANTIZE": 0,
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL"), 1),
}
_settle = Rules()


def _arrays(op: Op | None) -> list[Array] | None:
    """The steps, scale and zero point of a constant that is dequantized."""
    if op is None or op.kind is not ops.dequantize:
        return None
    arrays = [x.constant for x in op.operands if x.constant is not None]
    return arrays if len(arrays) == len(op.operands) else None


def is_stored(op: Op | None) -> bool:
    """Whether this expands a constant as DEQUANTIZE can."""
    if op and op.kind is unpack_half:
        # A bias must be float32 to join its layer.
        return op.operands[0].constant is not None and len(long_axes(op.result.shape)) > 1
    if (arrays := _arrays(op)) is None:
        return False
    steps, scale, zero_point = arrays
    # Kernels take a scale for each channel only with signed weights about zero.
    centred = steps.dtype == I8 and steps.ndim > 1 and not zero_point.any()
    usable = scale.dtype == F32 and bool((scale >= np.finfo(F32).tiny).all())
    return bool(grid_of(op)) or (centred and usable and len(long_axes(scale.shape)) == 1)


def is_narrow(op: Op) -> bool:
    """Whether this dequantizes a constant that should not be folded into floats."""
    arrays = _arrays(op)
    return is_stored(op) or bool(arrays and arrays[0].itemsize <= 2 and arrays[0].size > SMALL)


def settle(body: Region) -> None:
    """Makes weights signed where that loses nothing, and rearranges them as integers."""
    if any(op.kind in (ops.dequantize, unpack_half) for op in body.walk()):
        _settle.sweep(body)


@_settle.rule(ops.dequantize)
def centred(op: Op, b: Builder) -> Value | None:
    if (arrays := _arrays(op)) is None or arrays[0].itemsize > 1 or not arrays[2].any():
        return None
    # With one grid, unsigned kernels take any zero point.
    if grid_of(op) and uniform(op.operands[2]) != 128:
        return None
    steps = arrays[0].astype(I16) - arrays[2]
    if steps.min(initial=0) < -128 or steps.max(initial=0) > 127:
        return None
    signed = b.constant(steps, I8)
    signed.name = op.operands[0].name
    return b.emit(ops.dequantize, signed, op.operands[1], b.constant(0, I8))


@_settle.rule(ops.add)
def real_bias(op: Op, b: Builder) -> Value | None:
    """A bias joins its layer as floats, and is then put on the grid of the layer's sums."""
    for sums, bias in either_order(op):
        if (
            sums.producer(*PRODUCTS)
            and bias.op
            and _arrays(bias.op)
            and len(long_axes(bias.shape)) < 2
        ):
            return b.add(sums, *b.decomposed(bias.op))
    return None


@_settle.rule(*_REARRANGING)
@form(*_REARRANGING, first=True)
def rearranged(op: Op, b: Builder) -> Value | None:
    source = op.operands[0].op
    if source is None or not is_stored(source) or dims.symbols(*op.result.shape):
        return None
    moved = []
    for x in source.operands:
        if not x.rank:
            moved.append(x)
        elif op.kind is ops.transpose:
            moved.append(b.transpose(x, op.perm))
        elif op.kind is ops.slice_ and not dims.symbols(*op.starts):
            ranges = zip(x.shape, op.starts, op.shape, op.steps, strict=True)
            own = [(0, 1, 1) if size == 1 else rest for size, *rest in ranges]
            moved.append(b.slice(x, *zip(*own, strict=True)))
        elif op.kind is ops.reshape:
            shape = stretched_shape(x.shape, source.result.shape, op.shape)
            moved.append(x if shape is None else b.reshape(x, shape))
            if shape is None or (x is not source.operands[0] and len(long_axes(shape)) > 1):
                return None
        else:
            return None
    return b.emit(source.kind, *moved)


def narrow(b: Lowering, data: Array, name: str | None, grid: Quantization | None = None) -> Value:
    """A constant in a tensor of its own dtype."""
    value = b.fresh(TensorType(data.dtype, data.shape), data.dtype)
    tensor = b.tensor_of(value)
    tensor.data, tensor.name, tensor.quantization = data, name, grid
    return value


def _stored(b: Lowering, op: Op) -> Value:
    steps, scale = (np.asarray(x.constant) for x in op.operands[:2])
    if grid := grid_of(op):
        return narrow(b, steps, op.operands[0].name, Quantization.of(grid))
    zeros = np.zeros(scale.size, I64)
    quantization = Quantization(scale.reshape(-1), zeros, *long_axes(scale.shape))
    return narrow(b, steps, op.operands[0].name, quantization)


def _fits_four_bits(steps: Array) -> bool:
    return steps.dtype == I8 and steps.min(initial=0) >= -8 and steps.max(initial=0) <= 7


@form(ops.dequantize)
def dequantize(op: Op, b: Lowering) -> Built:
    return b.op("DEQUANTIZE", op.result, _stored(b, op)) if is_stored(op) else None


@form(unpack_half)
def float16_weights(op: Op, b: Lowering) -> Built:
    (x,) = op.operands
    if x.constant is None or not is_stored(op):
        return None
    return b.op("DEQUANTIZE", op.result, narrow(b, x.constant, x.name))


@form(ops.dequantize)
def dequantize_by_arithmetic(op: Op, b: Lowering) -> Built:
    """For grids that TFLite cannot describe. LiteRT repeats this at every call."""
    if (arrays := _arrays(op)) is None or is_stored(op):
        return None
    steps, scale, zero_point = arrays
    stored = narrow(b, steps, op.operands[0].name)
    b.tensor_of(stored).packed = _fits_four_bits(steps)
    real = b.op("CAST", TensorType(F32, steps.shape), stored)
    real = b.sub(real, b.constant(zero_point, F32)) if zero_point.any() else real
    return b.mul(real, b.constant(scale, F32))


def for_layer(b: Lowering, op: Op, weights: Value, axis: int | None) -> Value:
    """The integers themselves, if the layer `rounds` its input and has a hybrid kernel.

    `axis` is the one along which the kernel takes a scale for each channel.
    """
    arrays = _arrays(weights.op)
    if "rounds" not in op.attrs or not arrays or not weights.op or not is_stored(weights.op):
        return weights
    steps, scale, zero_point = arrays
    if steps.dtype != I8 or zero_point.any():
        return weights
    if grid_of(weights.op) is None:
        return _stored(b, weights.op) if long_axes(scale.shape) == (axis,) else weights
    if op.kind is ops.matmul or op.groups == 1:
        return _stored(b, weights.op)
    if op.operands[1].shape[1] != 1 or axis is None:
        return weights
    # The depthwise kernel needs a scale for each channel, and the grouped one needs them to differ.
    count = steps.shape[axis]
    grid = Quantization(np.full(count, scale.flat[0]), np.zeros(count, I64), axis)
    return narrow(b, steps, weights.op.operands[0].name, grid)


class _Rows(NamedTuple):
    """A matrix of steps about zero, and a scale for each of a row's equal parts."""

    steps: Array
    scales: Array

    def in_blocks(self, b: Lowering, name: str | None) -> Value | None:
        """In four bits with float16 scales, which is the only form that TFLite has for blocks."""
        block, sizes = self.steps.shape[1] // self.scales.shape[1], np.abs(self.scales)
        if block % _BLOCK or not _fits_four_bits(self.steps) or (self.scales <= 0).any():
            return None
        scales = np.clip(sizes, np.finfo(F16).smallest_subnormal, np.finfo(F16).max).astype(F16)
        # A block of zeros may have any scale.
        used = self.steps.reshape(*sizes.shape, block).any(axis=2)
        if (np.abs(scales - sizes) > sizes.max() * np.finfo(F16).eps)[used].any():
            return None
        value = narrow(b, self.steps, name, Quantization(scales, np.zeros(1, I64), block=block))
        b.tensor_of(value).packed = True
        return value


def _rows(steps: Array, scale: Array) -> _Rows | None:
    """`scale` has the shape of `steps`, and is the same along as many neighbours as it can be."""
    changes = np.flatnonzero((scale[:, 1:] != scale[:, :-1]).any(axis=0)) + 1
    block = int(np.gcd.reduce(changes, initial=steps.shape[1]))
    return _Rows(steps, scale[:, ::block]) if steps.size else None


def blocked_matrix(b: Lowering, weights: Value) -> Value | None:
    """A product's right side, transposed, if it is four-bit weights in blocks of its depth."""
    views, value = list[Op](), weights
    while (view := value.producer(*_REARRANGING)) and not dims.symbols(*value.shape):
        views.insert(0, view)
        value = view.operands[0]
    arrays = _arrays(value.op)
    if not arrays or not value.op or is_stored(value.op) or arrays[2].any() or weights.rank != 2:
        return None
    if not _fits_four_bits(arrays[0]) or held(weights.dtype) != F32:
        return None
    parts: list[Any] = [arrays[0], np.broadcast_to(arrays[1].astype(F32), arrays[0].shape)]
    for view in views:
        assert view.kind.evaluate is not None
        parts = [view.kind.evaluate(view, part) for part in parts]
    rows = _rows(parts[0].T, parts[1].T) if parts[0].shape[1] >= _FEWEST_FEATURES else None
    return rows and rows.in_blocks(b, value.op.operands[0].name)


def scaled_table(b: Lowering, table: Value, scales: Value) -> Value | None:
    """The matrix that EMBEDDING_LOOKUP takes, for a table whose rows have scales of their own."""
    steps, scale = table.constant, scales.constant
    if steps is None or scale is None or steps.dtype != I8 or not steps.size:
        return None
    count = len(steps)
    if scale.size == count:
        grid = Quantization(scale.reshape(-1).astype(F32), np.zeros(count, I64))
        return narrow(b, steps.reshape(count, -1), table.name, grid)
    if scale.shape != (*steps.shape[:-1], 1):
        return None
    rows = _Rows(steps.reshape(count, -1), scale.reshape(count, -1).astype(F32))
    return rows.in_blocks(b, table.name)


def gathered_table(b: Lowering, table: Value) -> Value:
    """A large constant as a gather should read it: in its own dtype, if GATHER takes that."""
    data = table.constant
    if data is None or data.size <= SMALL or data.dtype not in (I8, U8, I16, F16):
        return table
    return narrow(b, data, table.name)


def _expanded(tensor: Tensor) -> Tensor:
    data, grid = np.asarray(tensor.data, F32), tensor.quantization
    if grid and grid.block:
        data = data * np.repeat(grid.scale.astype(F32), grid.block, axis=1)
    elif grid:
        shape = [-1 if axis == grid.axis else 1 for axis in range(data.ndim)]
        data = (data - grid.zero_point.reshape(shape).astype(F32)) * grid.scale.reshape(shape)
    return Tensor(F32, tensor.shape, tensor.name, np.asarray(data))


def expand_refused(graph: Subgraph, accepts: Accepts) -> None:
    """Weights that the target cannot expand or multiply by as they are become floats."""
    floats: dict[Tensor | None, Tensor] = {}
    for op in graph.operators:
        for subgraph in op.subgraphs:
            expand_refused(subgraph, accepts)
        op.inputs = [floats.get(x, x) for x in op.inputs]
        stored = op.inputs[_EXPANDING[op.name]] if op.name in _EXPANDING else None
        if not stored or stored.data is None or stored.dtype == F32 or accepts(op):
            continue
        if op.name == "DEQUANTIZE":
            floats[op.outputs[0]] = _expanded(stored)
        elif op.outputs[0].dtype == F32:
            plain = dataclasses.replace(op, options=dict(op.options))
            plain.inputs = [_expanded(x) if x is stored else x for x in op.inputs]
            plain.options.pop("asymmetric_quantize_inputs", None)
            plain.version = version(plain)
            if accepts(plain):
                op.inputs, op.options, op.version = plain.inputs, plain.options, plain.version


def mark_dynamic_layers(body: Region) -> None:
    """A hybrid kernel rounds its own input, so the layer's attribute `rounds` takes over.

    That also lets a layout pass through. A layer with no such kernel keeps its float input.
    """
    rules = Rules()

    @rules.rule(ops.conv, ops.conv_transpose, ops.matmul)
    def absorb_rounding(op: Op, b: Rewriter) -> Value | None:
        if (rounding := op.operands[0].producer(round_dynamically)) is None:
            return None
        kind = "asymmetric" if rounding.asymmetric else "symmetric"
        return b.again(op, rounding.operands[0], op.operands[1], rounds=kind)

    if any(op.kind is round_dynamically for op in body.walk()):
        rules.sweep(body)
