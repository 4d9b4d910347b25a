"""Primitives that move elements to or from places that data chooses.

An index from `-size` to `size - 1` is valid, and counts from the end if negative. Any other is an
error at run time.
"""

from __future__ import annotations

import numpy as np

from tensorkiln.errors import index_error
from tensorkiln.ir import Array, Op, TensorType, Value, dims
from tensorkiln.ir.types import I64, INTEGERS, NUMBERS
from tensorkiln.ops.define import common_dtype, expect, expect_axes, primitive, widened
from tensorkiln.ops.reduction import COMBINERS, expect_combiner


def _valid(op: Op, indices: Array, size: int) -> Array:
    outside = (indices < -size) | (indices >= size)
    if outside.any():
        raise index_error(op.label, int(indices[outside][0]), size)
    return indices.astype(I64)


def _gather_type(op: Op) -> TensorType:
    x, indices = op.operands
    common_dtype([indices], INTEGERS)
    expect_axes([op.axis], x.rank)
    return TensorType(x.dtype, x.shape[: op.axis] + indices.shape + x.shape[op.axis + 1 :])


@primitive(_gather_type)
def gather(op: Op, x: Array, indices: Array) -> Array:
    """NumPy's `take`."""
    return np.asarray(x[(np.s_[:],) * op.axis + (_valid(op, indices, x.shape[op.axis]), ...)])


def _gather_elements_type(op: Op) -> TensorType:
    x, indices = op.operands[:2]
    common_dtype([indices], INTEGERS)
    expect_axes([op.axis], x.rank)
    expect(x.rank == indices.rank, "the data and the indices differ in rank")
    for axis, (size, count) in enumerate(zip(x.shape, indices.shape, strict=True)):
        fits = axis == op.axis or not dims.at_least(count, size + 1)
        expect(fits, f"the indices are longer than the data along axis {axis}")
    return TensorType(x.dtype, indices.shape)


def _element_places(op: Op, x: Array, indices: Array) -> tuple[Array, ...]:
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[op.axis] = _valid(op, indices, x.shape[op.axis])
    return tuple(places)


@primitive(_gather_elements_type)
def gather_elements(op: Op, x: Array, indices: Array) -> Array:
    """Each element's own position, with the part along `axis` taken from `indices`."""
    return np.asarray(x[_element_places(op, x, indices)])


def _gathered_slices(x: Value, indices: Value, batch: int) -> TensorType:
    common_dtype([indices], INTEGERS)
    expect(indices.rank > batch, "the indices have too few axes")
    depth = indices.shape[-1]
    expect(isinstance(depth, int) and batch + depth <= x.rank, "an index is too long for the data")
    expect(x.shape[:batch] == indices.shape[:batch], "the batch axes differ")
    assert isinstance(depth, int)
    return TensorType(x.dtype, indices.shape[:-1] + x.shape[batch + depth :])


def _slice_places(op: Op, x: Array, indices: Array, batch: int) -> tuple[Array, ...]:
    own = np.indices(indices.shape[:-1], sparse=True)[:batch]
    given = [_valid(op, indices[..., i], x.shape[batch + i]) for i in range(indices.shape[-1])]
    # The leading zero indexes an added axis, which keeps the shape right for empty indices.
    return (np.zeros(indices.shape[:-1], I64), *own, *given)


@primitive(lambda op: _gathered_slices(op.operands[0], op.operands[1], op.batch_axes))
def gather_nd(op: Op, x: Array, indices: Array) -> Array:
    """The last axis of `indices` holds coordinates, into the axes after `batch_axes`."""
    return np.asarray(x[None][_slice_places(op, x, indices, op.batch_axes)])


def _scatter_type(op: Op, expected: TensorType) -> TensorType:
    x, _, updates = op.operands
    expect(updates.type == expected, f"the updates are {updates.type}, not {expected}")
    if op.combine != "replace":
        expect_combiner(op)
    return TensorType(x.dtype, x.shape)


def _scatter(op: Op, x: Array, places: tuple[Array, ...], updates: Array) -> Array:
    """`combine` is "replace", where the last update wins, or a kind of reduction."""
    result = widened(x).copy()
    if op.combine == "replace":
        result[places] = updates
    else:
        COMBINERS[op.combine].at(result, places, widened(updates))
    return result


@primitive(lambda op: _scatter_type(op, _gather_elements_type(op)))
def scatter_elements(op: Op, x: Array, indices: Array, updates: Array) -> Array:
    return _scatter(op, x, _element_places(op, x, indices), updates)


@primitive(lambda op: _scatter_type(op, _gathered_slices(op.operands[0], op.operands[1], 0)))
def scatter_nd(op: Op, x: Array, indices: Array, updates: Array) -> Array:
    return np.asarray(_scatter(op, x[None], _slice_places(op, x, indices, 0), updates)[0])


def _top_k_type(op: Op) -> list[TensorType]:
    (x,) = op.operands
    common_dtype([x], NUMBERS)
    expect_axes([op.axis], x.rank)
    size = x.shape[op.axis]
    expect(not dims.at_least(op.k, size + 1), f"cannot take {op.k} of {size} elements")
    shape = (*x.shape[: op.axis], op.k, *x.shape[op.axis + 1 :])
    return [TensorType(x.dtype, shape), TensorType(I64, shape)]


@primitive(_top_k_type)
def top_k(op: Op, x: Array) -> list[Array]:
    """Values and indices, sorted. Ties keep their order, and NaN is above every number."""
    if op.largest:
        backwards = np.argsort(np.flip(widened(x), op.axis), op.axis, kind="stable")
        order = x.shape[op.axis] - 1 - np.flip(backwards, op.axis)
    else:
        order = np.argsort(widened(x), op.axis, kind="stable")
    order = order.take(np.arange(op.k), op.axis)
    return [np.take_along_axis(x, order, op.axis), order]
