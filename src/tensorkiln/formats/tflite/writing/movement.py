"""Forms of the ops that make and rearrange tensors. Axes are joined to fit the kernels' ranks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.tflite.writing import sizes
from tensorkiln.formats.tflite.writing.lowering import MAX_RANK, Built, Lowering, form, held, scalar
from tensorkiln.ir import Op, TensorType, Value, dims
from tensorkiln.ir.types import BOOL, F32, I32, I64
from tensorkiln.passes.axes import inverse, long_axes, moves_data, permuted

# TRANSPOSE has taken five axes since its version 4.
_MAX_TRANSPOSED_RANK = 5
# What TFLite Micro joins at once.
_MOST_PARTS = 10


@form(ops.reshape)
def reshape(op: Op, b: Lowering) -> Built:
    (x,) = op.operands
    source: Value = b.made.get(("reshaped", b.tensor_of(x)), x)
    if source.shape == op.shape:
        return source
    if (key := (b.tensor_of(source), op.shape)) not in b.made:
        b.made[key] = b.op("RESHAPE", op.result, source, b.new_shape(op.shape))
        b.made["reshaped", b.tensor_of(b.made[key])] = source
    result: Value = b.made[key]
    return result


def _runs(perm: Sequence[int]) -> list[list[int]]:
    """The stretches of axes that stay neighbours."""
    runs = itertools.groupby(enumerate(perm), lambda pair: pair[1] - pair[0])
    return [[axis for _, axis in run] for _, run in runs]


@form(ops.transpose)
def transpose(op: Op, b: Lowering) -> Built:
    (x,), perm = op.operands, op.perm
    if before := b.made_by(x, ops.transpose):
        return b.transpose(before.operands[0], permuted(before.perm, perm))
    if not moves_data(x.shape, perm):
        return b.reshape(x, op.result.shape)
    if x.rank <= MAX_RANK:
        return b.op("TRANSPOSE", op.result, x, b.ints(perm))
    lengths = permuted(x.shape, long_axes(x.shape))
    runs = _runs(inverse(inverse(long_axes(x.shape, perm))))
    if len(runs) < x.rank:
        x = b.reshape(x, [dims.product(permuted(lengths, run)) for run in sorted(runs)])
        return b.reshape(b.transpose(x, inverse(inverse([r[0] for r in runs]))), op.result.shape)
    if x.rank <= _MAX_TRANSPOSED_RANK:
        return b.op("TRANSPOSE", op.result, x, b.ints(perm))
    return transpose_in_steps(op, b)


@form(ops.transpose)
def transpose_in_steps(op: Op, b: Lowering) -> Built:
    (x,), order = op.operands, list(range(op.result.rank))
    if x.rank <= MAX_RANK:
        return None
    shape = x.shape
    for place, axis in enumerate(op.perm):
        if (found := order.index(axis)) != place:
            parts = order[:place], order[place:found], [axis], order[found + 1 :]
            x = b.reshape(x, [dims.product(permuted(shape, part)) for part in parts])
            x = b.transpose(x, [0, 2, 1, 3])
            order.insert(place, order.pop(found))
    return b.reshape(x, op.result.shape)


def _axis_by_axis(
    b: Lowering, op: Op, axes: Sequence[int], step: Callable[[Value, int], Value]
) -> Value:
    """`step` is given three axes, and changes the middle one."""
    x = op.operands[0]
    for axis in axes:
        shape = (*x.shape[:axis], op.result.shape[axis], *x.shape[axis + 1 :])
        x = b.reshape(step(b.around(x, axis, axis), axis), shape)
    return x


@form(ops.broadcast)
def broadcast(op: Op, b: Lowering) -> Built:
    (x,) = op.operands
    if len(op.shape) <= MAX_RANK:
        return b.op("BROADCAST_TO", op.result, x, b.ints(op.shape))
    if x.size == 1:
        return b.reshape(b.broadcast(b.reshape(x, ()), [op.result.size]), op.shape)
    axes = [axis for axis, size in enumerate(op.shape) if x.shape[axis] != size]
    return _axis_by_axis(
        b, op, axes, lambda y, axis: b.broadcast(y, [y.shape[0], op.shape[axis], y.shape[2]])
    )


@form(ops.broadcast)
def broadcast_by_product(op: Op, b: Lowering) -> Built:
    (x,) = op.operands
    if x.dtype != F32 or dims.symbols(*op.shape) or not x.rank:
        return None
    shape = [size if own == 1 else 1 for own, size in zip(x.shape, op.shape, strict=True)]
    return b.mul(x, b.constant(np.ones(shape, F32)))


@form(ops.slice_)
def slice_(op: Op, b: Lowering) -> Built:
    (x,) = op.operands
    ranges = list(zip(op.starts, op.shape, op.steps, strict=True))
    if x.rank > MAX_RANK:
        axes = [axis for axis, own in enumerate(ranges) if own != (0, x.shape[axis], 1)]
        return _axis_by_axis(b, op, axes, lambda y, axis: b.slice_axis(y, 1, *ranges[axis]))
    if set(op.steps) != {1}:
        return None
    counts = [
        -1 if not isinstance(count, int) and start + count == size else count
        for (start, count, _), size in zip(ranges, x.shape, strict=True)
    ]
    return b.op("SLICE", op.result, x, b.ints(op.starts), b.ints(counts))


@form(ops.slice_)
def strided_slice(op: Op, b: Lowering) -> Built:
    (x,) = op.operands
    if x.rank > MAX_RANK:
        return None
    starts, ends, open_ends = [], [], 0
    for axis, (start, count, step) in enumerate(zip(op.starts, op.shape, op.steps, strict=True)):
        size = x.shape[axis]
        if step < 0 and not dims.at_least(count, 1):
            # An empty slice may start outside the axis, where TFLite would count from the back.
            start = dims.maximum(dims.minimum(start, size - 1), 0)
        end = start + count * step
        if dims.at_least(end, size) if step > 0 else dims.at_least(-1, end):
            end, open_ends = 0, open_ends | 1 << axis
        elif step < 0 and not dims.at_least(end, 0):
            # A negative end counts from the back, so that "before the first" is below -size.
            end = end - size
        starts.append(start)
        ends.append(end)
    ranges = map(b.ints, (starts, ends, op.steps))
    return b.op("STRIDED_SLICE", op.result, x, *ranges, end_mask=open_ends)


@form(ops.concat)
def mirror_pad(op: Op, b: Lowering) -> Built:
    if len(op.operands) != 3 or op.result.rank > MAX_RANK or held(op.result.dtype) != F32:
        return None
    before, x, after = op.operands
    low, high = before.shape[op.axis], after.shape[op.axis]
    for end, start in ((before, low), (after, x.shape[op.axis] - 2)):
        part = b.made_by(end, ops.slice_)
        step = part.steps[op.axis] if part and end.shape[op.axis] == 1 else -1
        wanted = [(start, step) if axis == op.axis else (0, 1) for axis in range(x.rank)]
        if (
            not part
            or part.operands[0] is not x
            or list(zip(part.starts, part.steps, strict=True)) != wanted
        ):
            return None
    pads = [n for axis in range(x.rank) for n in ((low, high) if axis == op.axis else (0, 0))]
    return b.op("MIRROR_PAD", op.result, x, b.reshape(b.ints(pads), [x.rank, 2]), mode="REFLECT")


@form(ops.concat)
def concat(op: Op, b: Lowering) -> Built:
    parts = [x for x in op.operands if x.shape[op.axis] != 0] or op.operands[:1]
    if len(parts) == 1:
        return parts[0]
    if op.result.rank > MAX_RANK:
        return b.reshape(
            b.concat([b.around(x, op.axis, op.axis) for x in parts], 1), op.result.shape
        )
    return b.op("CONCATENATION", op.result, *parts, axis=op.axis)


@form(ops.concat)
def concat_in_groups(op: Op, b: Lowering) -> Built:
    if len(op.operands) <= _MOST_PARTS:
        return None
    groups = (op.operands[at : at + _MOST_PARTS] for at in range(0, len(op.operands), _MOST_PARTS))
    return b.concat([b.concat(group, op.axis) for group in groups], op.axis)


@form(ops.pad)
def pad(op: Op, b: Lowering) -> Built:
    x, fill = op.operands
    if 0 in x.shape:
        return b.broadcast(fill, op.result.shape)
    if x.rank > MAX_RANK:
        axes = [axis for axis, pair in enumerate(op.pads) if pair != (0, 0)]
        return _axis_by_axis(b, op, axes, lambda y, a: b.pad(y, [(0, 0), op.pads[a], (0, 0)], fill))
    if x.dtype == BOOL:
        return b.cast(b.pad(b.cast(x, I32), op.pads, b.cast(fill, I32)), BOOL)
    pads = b.reshape(b.ints([n for pair in op.pads for n in pair]), [x.rank, 2])
    if scalar(fill) == 0:
        return b.op("PAD", op.result, x, pads)
    return b.op("PADV2", op.result, x, pads, fill)


@form(ops.pad)
def pad_by_joining(op: Op, b: Lowering) -> Built:
    x, fill = op.operands
    if fill.constant is None or dims.symbols(*op.result.shape, *x.shape):
        return None
    for axis, pair in enumerate(op.pads):
        shapes = ((*x.shape[:axis], n, *x.shape[axis + 1 :]) for n in pair)
        low, high = (b.constant(np.full(shape, fill.constant)) for shape in shapes)
        x = b.concat([low, x, high], axis)
    return x


@form(ops.iota)
def iota(op: Op, b: Lowering) -> Built:
    if isinstance(op.length, int):
        return b.constant(np.arange(op.length), I64)
    ends = (b.reshape(b.ints([n]), ()) for n in (0, op.length, 1))
    return b.cast(b.op("RANGE", TensorType(I32, op.result.shape), *ends), I64)


@form(ops.read_sizes)
def read_sizes(op: Op, b: Lowering) -> Built:
    (x,) = op.operands
    flat = b.reshape(b.cast(x, I64 if held(x.dtype) == I64 else I32), [x.size])
    flat = b.cast(b.clamp(flat, -sizes.LARGEST, sizes.LARGEST), I32)
    for position, symbol in enumerate(op.defines):
        size = b.slice_axis(flat, 0, position, 1)
        if symbol.limit is not None:
            size = b.minimum(size, b.ints([symbol.limit - 1]))
        b.made[(symbol.dim,)] = size if symbol.signed else b.maximum(size, 0)
    return []


@form(ops.random.random)
def random(op: Op, b: Lowering) -> Built:
    name = "RANDOM_UNIFORM" if op.distribution == "uniform" else "RANDOM_STANDARD_NORMAL"
    # With both seeds zero, the kernel chooses its own.
    seeds = {} if op.seed is None else {"seed": ops.random.single_seed(op), "seed2": 1}
    return b.reshape(
        b.op(
            name, TensorType(op.result.dtype, (op.result.size,)), b.ints([op.result.size]), **seeds
        ),
        op.shape,
    )
