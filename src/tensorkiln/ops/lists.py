"""Primitives on lists of tensors. A position counts from the end if negative."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from tensorkiln.errors import RunError, index_error
from tensorkiln.ir import Array, Dim, DType, ListType, Op, TensorType, Value
from tensorkiln.ir.types import I64, INTEGERS
from tensorkiln.ops.define import common_dtype, expect, expect_axes, primitive

LooseShape = tuple["Dim | None", ...] | None


def joined_shape(shapes: Sequence[LooseShape]) -> LooseShape:
    """What all of the shapes have in common."""
    ranked = [shape for shape in shapes if shape is not None]
    if len(ranked) < len(shapes) or len(set(map(len, ranked))) != 1:
        return None
    return tuple(s[0] if len(set(s)) == 1 else None for s in zip(*ranked, strict=True))


def _list_type(value: Value) -> ListType:
    expect(isinstance(value.type, ListType), f"{value.type} is not a list")
    assert isinstance(value.type, ListType)
    return value.type


def _element_dtype(dtype: DType, items: Sequence[Value]) -> DType:
    for item in items:
        fits = isinstance(item.type, TensorType) and item.dtype == dtype
        expect(fits, f"a list of {dtype.name} cannot hold {item.type}")
    return dtype


def _list_of_type(op: Op) -> ListType:
    shape = joined_shape([item.shape for item in op.operands]) if op.operands else op.shape
    return ListType(_element_dtype(op.dtype, op.operands), shape)


@primitive(_list_of_type)
def list_of(op: Op, *items: Array) -> list[Array]:
    """With no items, `shape` is that of those to come."""
    return list(items)


@primitive(lambda op: ListType(op.operands[0].dtype, op.operands[0].shape[1:]))
def list_rows(op: Op, x: Array) -> list[Array]:
    return [np.asarray(row) for row in x]


def _split_type(op: Op) -> ListType:
    x, lengths = op.operands
    common_dtype([lengths], INTEGERS)
    expect_axes([op.axis], x.rank)
    return ListType(x.dtype, (*x.shape[: op.axis], None, *x.shape[op.axis + 1 :]))


@primitive(_split_type)
def list_split(op: Op, x: Array, lengths: Array) -> list[Array]:
    """`lengths` lists every part's, or is a scalar for all parts but the last."""
    size = x.shape[op.axis]
    if (lengths.sum() != size or (lengths < 0).any()) if lengths.ndim else lengths < 1:
        raise RunError(f"{op.label}: a size of {size} cannot be split by {lengths.tolist()}")
    edges = [0, *np.cumsum(lengths)] if lengths.ndim else [*range(0, size, int(lengths)), size]
    return [x[(np.s_[:],) * op.axis + (np.s_[a:b],)] for a, b in itertools.pairwise(edges)]


@primitive(lambda op: TensorType(I64, ()))
def list_length(op: Op, items: list[Array]) -> int:
    return len(items)


def _place(op: Op, position: Array, length: int, *, may_follow: bool = False) -> int:
    index = int(position.item())
    if not -length <= index < length + may_follow:
        raise index_error(op.label, index, length)
    return index + length * (index < 0)


def _insert_type(op: Op) -> ListType:
    items, item = _list_type(op.operands[0]), op.operands[1]
    return ListType(_element_dtype(items.dtype, [item]), joined_shape([items.shape, item.shape]))


@primitive(_insert_type)
def list_insert(
    op: Op, items: list[Array], item: Array, position: Array | None = None
) -> list[Array]:
    at = len(items) if position is None else _place(op, position, len(items), may_follow=True)
    return [*items[:at], item, *items[at:]]


@primitive(lambda op: _list_type(op.operands[0]))
def list_erase(op: Op, items: list[Array], position: Array) -> list[Array]:
    at = _place(op, position, len(items))
    return [*items[:at], *items[at + 1 :]]


def _taken_type(op: Op) -> TensorType:
    """`shape` is the result's, with a symbol from `defines` for each size that varies."""
    return TensorType(_list_type(op.operands[0]).dtype, op.shape)


@primitive(_taken_type)
def list_at(op: Op, items: list[Array], position: Array) -> Array:
    return items[_place(op, position, len(items))]


@primitive(_taken_type)
def list_concat(op: Op, items: list[Array]) -> Array:
    """Along `axis`, which with `stack` is a new one."""
    if not items:
        fixed = [size if isinstance(size, int) else 0 for size in op.shape]
        return np.empty([*fixed[: op.axis], 0, *fixed[op.axis + 1 :]], op.result.dtype)
    try:
        return np.stack(items, op.axis) if op.stack else np.concatenate(items, op.axis)
    except ValueError:
        shapes = [list(item.shape) for item in items]
        raise RunError(f"{op.label}: cannot join tensors of the shapes {shapes}") from None
