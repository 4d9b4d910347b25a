"""The grids on which LiteRT's kernels take an op's tensors, which are not always the file's."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.formats.tflite.node import Node
from tensorkiln.formats.tflite.schema import LAYERS
from tensorkiln.formats.tflite.tensors import Grid, SourceTensor
from tensorkiln.ir.types import F32, F64, I8

# These never rescale, as the specification gives all their tensors one grid.
_ONE_GRID = (
    *("MAXIMUM", "MINIMUM", "REDUCE_MAX", "REDUCE_MIN", "SELECT", "SELECT_V2"),
    *("MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR"),
)
# These take the integers themselves for the numbers.
_NO_GRID = ("NEG", "FLOOR_DIV", "FLOOR_MOD")
# Elsewhere int32 and int64 are plain integers, whatever scale they carry.
_WIDE_GRIDS = ("QUANTIZE", "DEQUANTIZE", *LAYERS)
_NARROW = ("INT8", "UINT8", "INT16")
_LSTMS = ("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
_OUTPUT_STATE = 18
# An integer LSTM's gates, once they are normalised.
_NORMED = Grid(np.asarray(2**-10, F32), np.zeros((), I8))


def operand_grid(node: Node, position: int) -> Grid | None:
    """Its zero point is int8 for unsigned weights that the kernel takes as signed."""
    tensor = node.input(position)
    if node.name in LAYERS and position == 1:
        return _weights_grid(node)
    if node.name in LAYERS and position == LAYERS[node.name][1]:
        return _sums_grid(node, tensor, node.input(LAYERS[node.name][0]).grid, node.input(1).grid)
    if sums_integers(node):
        return None
    if factors := _recurrent_bias_factors(node, position):
        return _sums_grid(node, tensor, *factors)
    has_weights = position > 0 and node.is_recurrent
    if has_weights and tensor.grid and tensor.type_name == "UINT8" and not node.input(0).grid:
        return _signed(tensor.grid)
    if tensor.type_name in ("INT32", "INT64") and not (has_weights or node.name in _WIDE_GRIDS):
        return None
    if node.name in _NO_GRID and tensor.type_name in _NARROW:
        return None
    return stand_in(node, tensor).grid


def stand_in(node: Node, tensor: SourceTensor) -> SourceTensor:
    """The tensor on whose grid the kernel works when it reads or writes this one."""
    if is_int8_lstm(node) and tensor is node.output:
        return node.input(_OUTPUT_STATE)
    if node.name not in _ONE_GRID or tensor.type_name not in _NARROW:
        return tensor
    return next((x for x in node.source.inputs if x and x.type_name == tensor.type_name), tensor)


def sums_integers(node: Node) -> bool:
    """With an int32 result, this product is of the stored integers, whatever their grids."""
    return node.name == "BATCH_MATMUL" and node.output.type_name == "INT32"


def is_int8_lstm(node: Node) -> bool:
    return node.name in _LSTMS and node.input(0).type_name == "INT8"


def hidden_tensor(node: Node) -> SourceTensor:
    """The tensor on whose grid an int8 LSTM holds its cells' output, before any projection."""
    inner = node.source.intermediates
    return inner[4] if len(inner) == 5 and inner[4].grid else node.input(_OUTPUT_STATE)


def _signed(grid: Grid) -> Grid:
    """Old converters label dynamic-range weights as uint8, though they are signed."""
    return Grid(grid.scale, np.zeros((), I8))


def _weights_grid(node: Node) -> Grid | None:
    position, _, axis = LAYERS[node.name]
    weights, is_integer = node.input(1), node.input(position).grid is not None
    if (grid := weights.grid) is None or grid.block:
        return grid
    if grid.scale.ndim > axis and grid.scale.shape[axis] != grid.scale.size:
        raise node.error(f"the scales of its weights must lie along their axis {axis}")
    if weights.type_name == "UINT8":
        return grid if is_integer else _signed(grid)
    # The other kernels refuse a zero point, or leave it out.
    shifts = is_integer and node.name == "FULLY_CONNECTED" and grid.scale.size == 1
    if grid.zero_point.any() and not shifts:
        raise node.error("its weights must have a zero point of 0")
    return grid


def _recurrent_bias_factors(node: Node, position: int) -> tuple[Grid | None, Grid | None] | None:
    """The grids of the product that the bias at this position joins, if it is one."""
    if node.name == "SVDF" and position == 3:
        return node.input(4).grid, node.input(2).grid
    if is_int8_lstm(node) and position == 17:
        return hidden_tensor(node).grid, node.input(16).grid
    if is_int8_lstm(node) and 12 <= position < 16:
        if any(node.source.inputs[20:]):
            return _NORMED, node.input(position + 8).grid
        return node.input(0).grid, node.input(position - 11).grid
    return None


def _sums_grid(node: Node, bias: SourceTensor, x: Grid | None, weights: Grid | None) -> Grid | None:
    """A bias is added to the integer sums as it is, so it has their scale."""
    if not x or not weights or x.scale.size > 1 or weights.block or "INT" not in bias.type_name:
        return bias.grid
    if 0 in bias.shape:
        return None
    if weights.scale.size not in (1, math.prod(bias.shape)):
        raise node.error(f"its bias does not have {weights.scale.size} elements")
    scale = np.asarray(weights.scale.astype(F64) * x.scale.item(), F32)
    scale = scale.reshape(bias.shape if scale.size > 1 else ())
    return Grid(scale, np.zeros(scale.shape, bias.dtype))
