"""Forms of gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln import ops
from tensorkiln.formats.stablehlo.writing.movement import sliced
from tensorkiln.formats.stablehlo.writing.reductions import combiner
from tensorkiln.formats.stablehlo.writing.text import Tensor, is_fixed, record, sizes
from tensorkiln.formats.stablehlo.writing.writer import Writer, expansion, form
from tensorkiln.ir import Dim, Op, Value
from tensorkiln.ir.types import I64
from tensorkiln.ops import Builder


def _from_start(op: Op, w: Writer, indices: Tensor, lengths: Sequence[Dim]) -> Tensor:
    """StableHLO does not count from the end. Several `lengths` lie along the last axis."""
    known = op.operands[1].constant
    if indices.dtype.kind == "u" or (known is not None and (known >= 0).all()):
        return indices
    indices = w.cast(indices, I64)
    if len(lengths) == 1:
        length = w.size(lengths[0])
    else:
        length = w.reshape(w.vector(lengths), [*[1] * (indices.rank - 1), len(lengths)])
    wrapped = w.same("add", indices, w.broadcast(length, indices.shape))
    return w.same("select", w.compare("LT", indices, w.full(indices, 0)), wrapped, indices)


def _gather(
    op: Op,
    w: Writer,
    x: Tensor,
    indices: Tensor,
    indexed: range,
    shared: Sequence[int],
    **numbers: Any,
) -> Tensor:
    if any(x.shape[axis] == 0 for axis in indexed):
        # A slice of one does not fit, and only an empty set of indices is valid.
        return w.full(op.result, 0)
    indices = _from_start(op, w, indices, [x.shape[axis] for axis in indexed])
    lengths = [1 if axis in (*indexed, *shared) else n for axis, n in enumerate(x.shape)]
    both = dict.fromkeys(["operand_batching_dims", "start_indices_batching_dims"], shared)
    given = record(
        "gather", collapsed_slice_dims=indexed, start_index_map=indexed, **both, **numbers
    )
    if is_fixed(*lengths):
        return w.op(
            "gather", op.result, x, indices, dimension_numbers=given, slice_sizes=sizes(lengths)
        )
    return w.op("dynamic_gather", op.result, x, indices, w.vector(lengths), dimension_numbers=given)


@form(ops.gather)
def gather(op: Op, w: Writer, x: Tensor, indices: Tensor) -> Tensor:
    offsets = [*range(op.axis), *range(op.axis + indices.rank, op.result.rank)]
    indexed = range(op.axis, op.axis + 1)
    return _gather(
        op, w, x, indices, indexed, (), offset_dims=offsets, index_vector_dim=indices.rank
    )


@form(ops.gather_elements)
def gather_elements(op: Op, w: Writer, x: Tensor, indices: Tensor) -> Tensor:
    others = [axis for axis in range(x.rank) if axis != op.axis]
    shape = [indices.shape[axis] if axis in others else n for axis, n in enumerate(x.shape)]
    x = sliced(w, x, [0] * x.rank, shape, [1] * x.rank)
    return _gather(op, w, x, indices, range(op.axis, op.axis + 1), others, index_vector_dim=x.rank)


@form(ops.gather_nd)
def gather_nd(op: Op, w: Writer, x: Tensor, indices: Tensor) -> Tensor:
    last, depth = indices.rank - 1, op.operands[1].shape[-1]
    assert isinstance(depth, int)
    indexed, offsets = range(op.batch_axes, op.batch_axes + depth), range(last, op.result.rank)
    shared = range(op.batch_axes)
    return _gather(op, w, x, indices, indexed, shared, offset_dims=offsets, index_vector_dim=last)


@expansion(ops.scatter_elements)
def scatter_elements(op: Op, b: Builder) -> Value:
    x, indices, updates = op.operands
    columns = [b.along(b.iota(n), axis, x.rank) for axis, n in enumerate(indices.shape)]
    columns[op.axis] = b.cast(indices, I64)
    points = b.stack([b.broadcast(column, indices.shape) for column in columns], x.rank)
    return b.scatter_nd(x, points, updates, op.combine)


@form(ops.scatter_nd)
def scatter_nd(op: Op, w: Writer, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    last = indices.rank - 1
    indexed = range(x.rank - (updates.rank - last))
    numbers = record(
        "scatter",
        update_window_dims=range(last, updates.rank),
        inserted_window_dims=indexed,
        scatter_dims_to_operand_dims=indexed,
        index_vector_dim=last,
    )
    operands = x, _from_start(op, w, indices, x.shape[: len(indexed)]), updates
    body = combiner(w, op.combine, x.dtype)
    return w.op("scatter", op.result, *operands, regions=[body], scatter_dimension_numbers=numbers)
