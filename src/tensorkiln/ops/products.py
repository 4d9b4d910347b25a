"""Matrix product and convolution."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorkiln.ir import Array, Op, TensorType
from tensorkiln.ir.types import NUMBERS
from tensorkiln.ops.define import common_dtype, common_shape, expect, primitive, widened
from tensorkiln.ops.movement import padded
from tensorkiln.ops.reduction import window_counts, window_taps


def _matmul_type(op: Op) -> TensorType:
    a, b = op.operands
    if a.rank < 2 or b.rank not in (2, a.rank) or a.shape[-1] != b.shape[-2]:
        expect(False, f"cannot multiply {a.type} by {b.type}")
    batch = common_shape([a.shape[:-2], b.shape[:-2]])
    return TensorType(common_dtype(op.operands, NUMBERS), (*batch, a.shape[-2], b.shape[-1]))


@primitive(_matmul_type)
def matmul(op: Op, a: Array, b: Array) -> Array:
    """`b` is one matrix, or has `a`'s rank; leading sizes of one stretch."""
    return np.asarray(widened(a) @ widened(b))


def _conv_type(op: Op) -> TensorType:
    x, filters = op.operands
    expect(x.rank == filters.rank >= 3, f"cannot convolve {x.type} with {filters.type}")
    channels = x.shape[-1 if op.channels_last else 1]
    features, depth, *window = filters.shape
    if op.groups < 1 or channels != depth * op.groups or features % op.groups != 0:
        expect(False, f"{filters.type} in {op.groups} groups does not fit {channels} channels")
    sizes = x.shape[1:-1] if op.channels_last else x.shape[2:]
    counts = window_counts(sizes, window, op.strides, op.dilations, op.pads)
    shape = (*counts, features) if op.channels_last else (features, *counts)
    return TensorType(common_dtype(op.operands, NUMBERS), (x.shape[0], *shape))


@primitive(_conv_type)
def conv(op: Op, x: Array, filters: Array) -> Array:
    """Filters are [features, channels per group, *window], in either layout of `x`.

    `strides`, `dilations` and `pads` cover the spatial axes.
    """
    x = widened(np.moveaxis(x, -1, 1) if op.channels_last else x)
    features, depth, *window = filters.shape
    grouped = widened(filters).reshape(op.groups, features // op.groups, depth, *window)
    result = np.zeros((), x.dtype)
    x = padded(x, ((0, 0), (0, 0), *op.pads), 0)
    for tap, seen in window_taps(x, window, op.strides, op.dilations):
        batch, _, *counts = seen.shape
        pixels = seen.reshape(batch, op.groups, depth, math.prod(counts))
        place: Any = (..., *tap)
        weights = np.ascontiguousarray(grouped[place])
        result = result + (weights @ pixels).reshape(batch, features, *counts)
    return np.moveaxis(result, 1, -1) if op.channels_last else result
