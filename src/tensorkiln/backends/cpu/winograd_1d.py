"""Minimal filtering along one axis, for convolutions whose window the 3x3 kernel does not take.

It is a rewrite of the graph: for each point of interpolation, a weighted sum of the input's
phases goes through a shorter convolution, and weighted sums of those give the output's phases.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.backends.cpu.layers import stacked_conv
from tensorkiln.backends.cpu.target import Target
from tensorkiln.ir import Array, Op, Value, dims
from tensorkiln.ir.types import F32
from tensorkiln.rewrite import Rewriter

# With infinity, the last of each list. More than eight would cost too much accuracy.
_POINTS = (0, 1, -1, 0.5, -0.5, 2, -2)


class Split(NamedTuple):
    """Tiles of `outputs` results from `taps` taps. A longer window is `pieces` such windows."""

    outputs: int
    taps: int
    pieces: int

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1


def best_split(
    target: Target,
    lines: int,
    width: int,
    window: int,
    stride: int,
    depth: int,
    channels: int,
    features: int,
) -> Split | None:
    """`depth` is the channels times the window's other axes. None if no split clearly pays."""
    lanes = target.lanes()
    vectors_in, vectors_out = -(-channels * stride // lanes), -(-features // lanes)

    def product(rows: int, steps: int) -> float:
        return max(
            rows * steps * max(vectors_out, 1.2) / 2,
            4 * steps * features / target.streamed_bytes,
        )

    def cycles(split: Split) -> float:
        tiles = lines * -(-width // split.outputs)
        moved = split.points * (split.points * vectors_in + 2 * split.outputs * vectors_out)
        return split.points * product(tiles, split.pieces * stride * depth) + 1.5 * tiles * moved

    taps = -(-window // stride)
    splits = [Split(4, 4, -(-taps // 4)), Split(3, 3, -(-taps // 3))]
    fitting = [outputs for outputs in (2, 4, 7) if outputs + taps <= len(_POINTS) + 2]
    splits += [Split(outputs, taps, 1) for outputs in fitting]
    best = min(splits, key=cycles)
    return best if cycles(best) < 0.85 * product(lines * width, window * depth) else None


def _matrices(split: Split) -> tuple[Array, Array, Array]:
    """The transforms of the input, the filter and the output, by Lagrange interpolation."""
    points = np.array(_POINTS[: split.points - 1], float)
    others = [np.delete(points, number) for number in range(len(points))]
    inputs = [np.append(np.poly(rest)[::-1], 0) for rest in others] + [np.poly(points)[::-1]]
    scales = np.array([math.prod(p - rest) for p, rest in zip(points, others, strict=True)] + [1])

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    return np.array(inputs), powers(split.taps) / scales[:, None], powers(split.outputs).T


def _weighted_sums(b: Rewriter, matrix: Array, terms: Sequence[Value], axis: int) -> Value:
    """Each row of `matrix` times the terms, along a new axis."""
    scaled = [
        b.mul(b.unsqueeze(x, [axis]), b.along(b.constant(weights, F32), axis, x.rank + 1))
        for weights, x in zip(matrix.T, terms, strict=True)
    ]
    return functools.reduce(b.add, scaled)


def split_convolution(b: Rewriter, op: Op, split: Split) -> Value:
    """For a channels-last convolution with constant filters, along its last axis."""
    x, filters = op.operands[0], op.operands[1].constant
    assert filters is not None
    axis, width, dilation = x.rank - 2, op.result.shape[-2], op.dilations[-1]
    to_input, to_filter, to_output = _matrices(split)

    # A dilated convolution is an ordinary one on each of `dilation` interleaved sequences.
    tiles = dims.ceil_div(width, split.outputs * dilation)
    read = tiles + split.pieces - 1
    # A strided one is an ordinary one on pixels joined `stride` at a time, with some left over.
    stride, low = op.strides[-1], op.pads[-1][0]
    length = read * split.outputs + split.taps - (stride == 1)
    high = length * dilation * stride - low - x.shape[axis]
    x = b.pad(x, [(0, 0), *op.pads[:-1], (low, high), (0, 0)])
    x = b.reshape(x, (*x.shape[:axis], length, dilation, stride * x.shape[-1]))
    phases = [b.slice_axis(x, axis, first, read, split.outputs) for first in range(split.points)]

    spare = split.pieces * split.taps * stride - filters.shape[-1]
    filters = np.pad(filters, [(0, 0)] * (filters.ndim - 1) + [(0, spare)])
    filters = np.moveaxis(filters.reshape(*filters.shape[:-1], -1, stride), -1, 1)
    taps = np.ascontiguousarray(filters.reshape(-1, split.taps).T)
    # BLAS would round differently with each number of threads.
    transformed = np.einsum("pt,tn->pn", to_filter.astype(F32), taps).reshape(
        split.points, len(filters), -1, *filters.shape[3:-1], split.pieces, 1
    )
    products = b.emit(
        stacked_conv,
        _weighted_sums(b, to_input, phases, 0),
        b.constant(transformed),
        strides=(*op.strides[:-1], 1, 1),
        dilations=(*op.dilations[:-1], 1, 1),
        shape=(split.points, *op.result.shape[:axis], tiles, dilation, op.result.shape[-1]),
    )
    by_point = [b.squeeze(b.slice_axis(products, 0, n, 1), [0]) for n in range(split.points)]
    result = _weighted_sums(b, to_output, by_point, axis + 1)
    result = b.reshape(
        result, (*result.shape[:axis], tiles * split.outputs * dilation, result.shape[-1])
    )
    return b.slice_axis(result, axis, 0, width)
