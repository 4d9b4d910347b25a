"""NumPy's indexing, basic and advanced, and updates of the places that an index selects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import ShapeError
from tensorkiln.ir import Dim, Value, dims
from tensorkiln.ir.types import BOOL, I64, INTEGERS, format_shape
from tensorkiln.ops import dynamic
from tensorkiln.ops.movement import from_start, python_range
from tensorkiln.tracing.context import builder
from tensorkiln.tracing.dtypes import category
from tensorkiln.tracing.operands import common_dtype, value_of
from tensorkiln.tracing.sizes import Size, to_dim, to_int
from tensorkiln.tracing.tensor import Tensor


def indexed(x: Value, key: Any) -> Value:
    b, items = builder(), [_item(item) for item in (key if isinstance(key, tuple) else [key])]
    used = sum(map(_axes_used, items))
    if used > x.rank or sum(item is Ellipsis for item in items) > 1:
        raise ShapeError(f"too many indices for {x.type}")
    advanced = any(isinstance(item, Value) for item in items)
    axis, skipped = 0, x.rank - used
    # The indices of each axis that arrays select from, and where in the key those arrays are.
    indices: dict[int, Value] = {}
    places = []
    for place, item in enumerate(items):
        if item is Ellipsis:
            axis += skipped
        elif item is None:
            x, axis = b.unsqueeze(x, [axis]), axis + 1
        elif isinstance(item, slice):
            x, axis = b.slice_axis(x, axis, *_slice_range(item, x.shape[axis])), axis + 1
        elif not advanced:
            x = b.squeeze(b.slice_axis(x, axis, _position(item, x.shape[axis]), 1), [axis])
        else:
            own = [item if isinstance(item, Value) else b.tensor(item, I64)]
            if own[0].dtype == BOOL:
                if not item.rank:
                    x, item = b.unsqueeze(x, [axis]), b.reshape(item, [1])
                own = _selected(item, x.shape[axis : axis + item.rank])
            indices.update(enumerate(own, axis))
            places.append(place)
            axis += len(own)
    if not advanced:
        return x
    together = places[-1] - places[0] == len(places) - 1
    return _gathered(x, indices, min(indices) if together else 0)


def _item(item: Any) -> Any:
    """One part of a key: None, an ellipsis, a slice, a dimension, or a value."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if isinstance(item, (int, np.integer, Size)) and not isinstance(item, bool):
        return to_dim(item)
    if isinstance(item, (list, tuple, range)) and not len(item):
        return value_of([], I64)
    if isinstance(item, (bool, list, tuple, range)) or hasattr(item, "__array__"):
        value = value_of(item)
        if value.dtype == BOOL or value.dtype in INTEGERS:
            return value
        item = value.type
    raise ShapeError(
        f"an index is an integer, a slice, None, ... or an array of integers or bools, not {item}"
    )


def _axes_used(item: Any) -> int:
    if isinstance(item, Value) and item.dtype == BOOL:
        return item.rank
    return item is not None and item is not Ellipsis


def _position(given: Dim, size: Dim) -> Dim:
    index = from_start(given, size)
    message = f"index {given} is out of range for an axis of size {size}"
    builder().require_at_least(dims.minimum(index, size - 1 - index), 0, message)
    return index


def true_places(mask: Value) -> list[Value]:
    """For each axis, where along it the true elements are."""
    b = builder()
    (rows,) = dynamic.emit_sized(b, dynamic.nonzero, mask)
    return [b.squeeze(b.slice_axis(rows, 0, axis, 1), [0]) for axis in range(mask.rank)]


def _selected(mask: Value, shape: Sequence[Dim]) -> list[Value]:
    message = f"the mask {mask.type} does not fit the axes {format_shape(tuple(shape))}"
    for size, wanted in zip(mask.shape, shape, strict=True):
        builder().require_equal(size, wanted, message)
    return true_places(mask)


def _gathered(x: Value, indices: dict[int, Value], first: int) -> Value:
    """The axes of the indices, broadcast together, start at `first` in the result."""
    b = builder()
    if len(indices) == 1:
        return b.gather(x, indices[first], first)
    shape = b.broadcast_shape(*(value.shape for value in indices.values()))
    columns = [b.broadcast(b.cast(value, I64), shape) for value in indices.values()]
    x = b.transpose(x, [*indices, *(axis for axis in range(x.rank) if axis not in indices)])
    x = b.gather_nd(x, b.stack(columns, len(shape)))
    others = range(len(shape), x.rank)
    return b.transpose(x, [*others[:first], *range(len(shape)), *others[first:]])


def _slice_range(item: slice, size: Dim) -> tuple[Dim, Dim, int]:
    """The start, count and step, as Python clamps them."""
    step = 1 if item.step is None else to_int(item.step, "the step of a slice")
    if step == 0:
        raise ShapeError("a slice has the step zero")
    start, stop = (None if end is None else to_dim(end) for end in (item.start, item.stop))
    return *python_range(size, start, stop, step), step


class Places:
    """The elements of a tensor that an index selects."""

    def __init__(self, tensor: Tensor, key: Any = ...) -> None:
        self._tensor, self._key = tensor, key

    def __getitem__(self, key: Any) -> Places:
        if self._key is not Ellipsis:
            raise ShapeError("at takes one index: write x.at[i, j] for x.at[i][j]")
        return Places(self._tensor, key)

    def set(self, values: Any) -> Tensor:
        """Where a place is selected twice, the last value wins."""
        return self._updated(values, "replace")

    def add(self, values: Any) -> Tensor:
        """Where a place is selected twice, both values are added."""
        return self._updated(values, "sum")

    def _updated(self, values: Any, combine: str) -> Tensor:
        b, x = builder(), value_of(self._tensor)
        if category(dtype := common_dtype([self._tensor, values])) > category(x.dtype):
            raise ShapeError(f"{x.type} cannot hold {dtype.name} values: convert them with astype")
        key = self._key if isinstance(self._key, tuple) else (self._key,)
        # Axes at the end that are taken whole need no index of their own.
        depth = x.rank
        if all(item is not Ellipsis for item in key):
            depth = min(sum(_axes_used(_item(item)) for item in key), depth)
        outer, inner = x.shape[:depth], x.shape[depth:]
        count = dims.product(outer)
        rows = indexed(b.reshape(b.iota(count), outer), key)
        updates = b.broadcast(value_of(values, x.dtype), rows.shape + inner)
        flat, rows = b.reshape(x, [count, *inner]), b.unsqueeze(rows, [rows.rank])
        return Tensor(b.reshape(b.scatter_nd(flat, rows, updates, combine), x.shape))
