"""Forms of reductions, softmax and matrix products."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.grids import grid_behind
from tensorkiln.formats.tflite.writing.lowering import MAX_RANK, Built, Lowering, form, held
from tensorkiln.formats.tflite.writing.weights import blocked_matrix, for_layer, is_stored
from tensorkiln.ir import Op, TensorType, Value, dims
from tensorkiln.ir.types import BOOL, F32, F64, I32, I64, INTEGERS
from tensorkiln.ops.reduction import identity

COMBINE = {"sum": ops.add, "prod": ops.mul, "max": ops.maximum, "min": ops.minimum}
_NAMES = {"sum": "SUM", "prod": "REDUCE_PROD", "max": "REDUCE_MAX", "min": "REDUCE_MIN"}
_LOGICAL = {"max": "REDUCE_ANY", "min": "REDUCE_ALL"}
# Kernels add in one float32 accumulator, whose error grows with the length of the sum.
_LONGEST_SUM = 4096


def _reduced(b: Lowering, name: str, op: Op) -> Value:
    (x,) = op.operands
    if all(x.shape[axis] == 1 for axis in op.axes):
        return b.reshape(x, op.result.shape)
    if x.rank <= MAX_RANK:
        return b.op(name, op.result, x, b.ints(op.axes), keep_dims=bool(op.keepdims))
    runs = itertools.groupby(range(x.rank), lambda axis: axis in op.axes)
    groups = [(gone, dims.product(x.shape[axis] for axis in run)) for gone, run in runs]
    shape = [size for _, size in groups]
    for axis in (axis for axis, (gone, _) in enumerate(groups) if gone):
        x = b.around(b.reshape(x, shape), axis, axis)
        like = TensorType(x.dtype, (x.shape[0], 1, x.shape[2]))
        x, shape[axis] = b.op(name, like, x, b.ints([1]), keep_dims=True), 1
    return b.reshape(x, op.result.shape)


def _in_stages(op: Op, b: Lowering) -> Value | None:
    """A long float sum or mean, as shorter ones. One of integers is exact as it is."""
    (x,) = op.operands
    axes = [axis for axis in op.axes if x.shape[axis] != 1]
    count = dims.product(x.shape[axis] for axis in axes)
    if held(x.dtype) != F32 or dims.at_least(_LONGEST_SUM, count) or grid_behind(x):
        return None

    def stage(y: Value, axis: int) -> Value:
        return b.emit(op.kind, y, **{**op.attrs, "axes": [axis], "keepdims": True})

    if len(axes) > 1:
        return b.reshape(functools.reduce(stage, reversed(axes), x), op.result.shape)
    if not isinstance(count, int):
        return None
    runs = next(n for n in range(math.isqrt(count), 0, -1) if count % n == 0)
    if runs == 1:
        return None
    before, _, after = b.around(x, axes[0], axes[0]).shape
    split = b.reshape(x, [before, runs, count // runs, after])
    return b.reshape(stage(stage(split, 2), 1), op.result.shape)


@form(ops.reduce, ops.mean)
def long_sum(op: Op, b: Lowering) -> Built:
    return _in_stages(op, b) if op.kind is ops.mean or op.combine == "sum" else None


@form(ops.reduce)
def reduce(op: Op, b: Lowering) -> Built:
    (x,) = op.operands
    if 0 in x.shape:
        return b.full(op.result.shape, identity(op.combine, x.dtype), x.dtype)
    result = _reduced(b, (_LOGICAL if x.dtype == BOOL else _NAMES)[op.combine], op)
    if x.dtype not in INTEGERS:
        return result
    if op.combine in ("sum", "prod"):
        return b.narrowed(result)
    if held(x.dtype) == x.dtype or all(dims.at_least(x.shape[axis], 1) for axis in op.axes):
        return result
    # The extreme of nothing is an end of the wider dtype that holds these.
    end = b.constant(identity(op.combine, x.dtype), x.dtype)
    return b.apply(COMBINE[op.combine], result, end)


@form(ops.mean)
def mean(op: Op, b: Lowering) -> Built:
    (x,) = op.operands
    return _reduced(b, "MEAN", op) if held(x.dtype) == F32 and 0 not in x.shape else None


def mean_of_integers(op: Op) -> tuple[Op, Value] | None:
    """For a cast that truncates a float64 mean of integers, that mean and those integers."""
    mean = op.operands[0].producer(ops.mean) if op.dtype in INTEGERS else None
    widening = mean.operands[0].producer(ops.cast) if mean else None
    if not mean or not widening or widening.dtype != F64:
        return None
    (x,) = widening.operands
    return (mean, x) if x.dtype in INTEGERS and x.dtype.itemsize < 8 else None


@form(ops.cast, first=True)
def integer_mean(op: Op, b: Lowering) -> Built:
    """In float32, even the mean of equal integers can come out just below them."""
    if (found := mean_of_integers(op)) is None or found[1] not in b.tensors:
        return None
    mean, x = found
    total = b.reduce("sum", b.cast(x, I64), mean.axes, keepdims=mean.keepdims)
    count = dims.maximum(dims.product(x.shape[axis] for axis in mean.axes), 1)
    return b.cast(b.div(total, count), op.dtype)


@form(ops.arg_reduce)
def arg_reduce(op: Op, b: Lowering) -> Built:
    (x,), (axis,) = op.operands, op.axes
    if held(x.dtype) not in (F32, I32):
        return None
    if op.last:
        # Its decomposition tests equality, which DEQUANTIZE does not keep from place to place.
        backwards = b.emit(op.kind, b.flip(x, axis), **{**op.attrs, "last": False})
        return b.sub(x.shape[axis] - 1, backwards)
    like = TensorType(I64, x.shape[:axis] + x.shape[axis + 1 :])
    found = b.op(f"ARG_{op.combine.upper()}", like, x, b.ints([axis]), output_type="INT64")
    return b.reshape(found, op.result.shape)


@form(ops.cumulative)
def cumulative(op: Op, b: Lowering) -> Built:
    (x,) = op.operands
    if op.combine == "sum":
        result = b.op("CUMSUM", x, x, b.constant(op.axis, I32))
        return b.narrowed(result) if x.dtype in INTEGERS else result
    rows = b.move_axis(x, op.axis, 0)

    def step(position: Value, total: Value) -> Sequence[Value]:
        return [b.apply(COMBINE[op.combine], total, b.gather(rows, position, 0))] * 2

    start = b.full(rows.shape[1:], identity(op.combine, x.dtype), x.dtype)
    return b.move_axis(b.scan(rows.shape[0], [start], step)[1], 0, op.axis)


def _softmax_of_rows(b: Lowering, op: Op, x: Value, first: int) -> Value:
    rows = x
    if first != x.rank - 1 or x.rank > MAX_RANK:
        rows = b.reshape(x, [dims.product(x.shape[:first]), dims.product(x.shape[first:])])
    if op.kind is ops.softmax:
        return b.reshape(b.op("SOFTMAX", rows, rows, beta=1.0), x.shape)
    return b.reshape(b.op("LOG_SOFTMAX", rows, rows), x.shape)


@form(ops.softmax, ops.log_softmax)
def softmax(op: Op, b: Lowering) -> Built:
    (x,) = op.operands
    first = min(op.axes, default=x.rank)
    trailing = all(axis in op.axes or x.shape[axis] == 1 for axis in range(first, x.rank))
    return _softmax_of_rows(b, op, x, first) if trailing and op.axes else None


@form(ops.softmax, ops.log_softmax)
def softmax_in_place(op: Op, b: Lowering) -> Built:
    """Along another axis, reductions cost less than two transposes."""
    return b.decomposed(op)


@form(ops.softmax)
def softmax_transposed(op: Op, b: Lowering) -> Built:
    (x,) = op.operands
    perm = [*(axis for axis in range(x.rank) if axis not in op.axes), *op.axes]
    result = _softmax_of_rows(b, op, b.transpose(x, perm), x.rank - len(op.axes))
    return b.transpose(result, np.argsort(perm).tolist())


def _weights(op: Op, b: Lowering) -> Value | None:
    """The right side as FULLY_CONNECTED takes it, with a row for each feature."""
    right = op.operands[1]
    if right.rank != 2 or held(right.dtype) != F32:
        return None
    if right.constant is None and not is_stored(right.op):
        return blocked_matrix(b, right)
    return for_layer(b, op, b.transpose(right, [1, 0]), 0)


def _rounding(op: Op, weights: Value) -> dict[str, bool]:
    hybrid = weights.dtype in INTEGERS and op.attrs.get("rounds") != "symmetric"
    return {"asymmetric_quantize_inputs": True} if hybrid else {}


def _fully_connected(b: Lowering, op: Op, x: Value, rows: Value) -> Value:
    bias = b.constant(np.zeros(rows.shape[0], F32))
    like = TensorType(x.dtype, (*x.shape[:-1], rows.shape[0]))
    options = {"keep_num_dims": x.rank > 2, **_rounding(op, rows)}
    return b.op("FULLY_CONNECTED", like, x, rows, bias, **options)


@form(ops.matmul)
def empty_product(op: Op, b: Lowering) -> Built:
    return b.full(op.result.shape, 0, op.result.dtype) if op.operands[0].shape[-1] == 0 else None


@form(ops.matmul)
def fully_connected(op: Op, b: Lowering) -> Built:
    weights = _weights(op, b) if op.result.rank <= MAX_RANK else None
    return weights and _fully_connected(b, op, op.operands[0], weights)


@form(ops.matmul)
def fully_connected_on_rows(op: Op, b: Lowering) -> Built:
    x = op.operands[0]
    if x.rank == 2 or (weights := _weights(op, b)) is None:
        return None
    rows = b.reshape(x, [dims.product(x.shape[:-1]), x.shape[-1]])
    return b.reshape(_fully_connected(b, op, rows, weights), op.result.shape)


@form(ops.matmul)
def batch_matmul(op: Op, b: Lowering) -> Built:
    (x, y), batch = op.operands, op.result.shape[:-2]
    if held(x.dtype) != F32:
        return None
    if x.rank > MAX_RANK:
        x, y = (
            b.reshape(b.broadcast(z, batch + z.shape[-2:]), [dims.product(batch), *z.shape[-2:]])
            if z.rank > 2
            else z
            for z in (x, y)
        )
        return b.reshape(b.matmul(x, y), op.result.shape)
    swap = b.made_by(y, ops.transpose)
    if swap and swap.perm == (*range(y.rank - 2), y.rank - 1, y.rank - 2):
        return b.op("BATCH_MATMUL", op.result, x, *swap.operands, adj_y=True)
    y = for_layer(b, op, y, None)
    return b.op("BATCH_MATMUL", op.result, x, y, **_rounding(op, y))


@form(ops.matmul)
def integer_product(op: Op, b: Lowering) -> Built:
    x, y = op.operands
    if x.dtype not in INTEGERS:
        return None
    terms = b.mul(b.unsqueeze(x, [x.rank]), b.unsqueeze(y, [y.rank - 2]))
    return b.reduce("sum", terms, [x.rank - 1])
