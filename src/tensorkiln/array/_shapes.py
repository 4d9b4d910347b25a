"""Functions that rearrange the elements of tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import ShapeError
from tensorkiln.ir import Value, dims
from tensorkiln.ir.types import BOOL, format_shape
from tensorkiln.tracing.context import builder
from tensorkiln.tracing.operands import promoted, value_of
from tensorkiln.tracing.sizes import (
    Axes,
    Size,
    as_list,
    to_axes,
    to_axis,
    to_dim,
    to_int,
    to_shape,
    to_size,
)
from tensorkiln.tracing.tensor import Tensor


def matrices(x: Any) -> Tensor:
    if (value := value_of(x)).rank < 2:
        raise ShapeError(f"{value.type} is not a matrix or a stack of them")
    return Tensor(value)


def reshape(x: Any, /, shape: Any, *, copy: bool | None = None) -> Tensor:
    value, sizes = value_of(x), to_shape(shape)
    message = (
        f"{format_shape(value.shape)} cannot be reshaped to {format_shape(tuple(sizes))}: the "
        f"sizes must multiply to {value.size}, and one of them may be -1 for what is left"
    )
    if sizes.count(-1) == 1 and (known := dims.product(n for n in sizes if n != -1)) != 0:
        sizes[sizes.index(-1)] = value.size // known
    for size in sizes:
        builder().require_at_least(size, 0, message)
    builder().require_equal(value.size, dims.product(sizes), message)
    return Tensor(builder().reshape(value, sizes))


def broadcast_to(x: Any, /, shape: Any) -> Tensor:
    b, sizes = builder(), to_shape(shape)
    for size in sizes:
        b.require_at_least(size, 0, f"the shape {format_shape(tuple(sizes))} has a negative size")
    return Tensor(b.broadcast(value_of(x), sizes))


def broadcast_arrays(*arrays: Any) -> tuple[Tensor, ...]:
    b, values = builder(), [value_of(x) for x in arrays]
    shape = b.broadcast_shape((), *(value.shape for value in values))
    return tuple(Tensor(b.broadcast(value, shape)) for value in values)


def broadcast_shapes(*shapes: Any) -> tuple[int | Size, ...]:
    return broadcast_arrays(False, *(broadcast_to(False, shape) for shape in shapes))[0].shape


def _listed_axes(axes: int | Sequence[int], rank: int) -> list[int]:
    """Here None does not stand for all of them."""
    return to_axes(as_list(axes), rank)


def permute_dims(x: Any, /, axes: Sequence[int]) -> Tensor:
    value = value_of(x)
    return Tensor(builder().transpose(value, _listed_axes(axes, value.rank)))


def matrix_transpose(x: Any, /) -> Tensor:
    return Tensor(value_of(x)).mT


def moveaxis(x: Any, source: int | Sequence[int], destination: int | Sequence[int], /) -> Tensor:
    rank = value_of(x).rank
    sources, destinations = _listed_axes(source, rank), _listed_axes(destination, rank)
    if len(sources) != len(destinations):
        raise ShapeError(f"moveaxis needs a destination for each of the axes {sources}")
    order = [axis for axis in range(rank) if axis not in sources]
    for at, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(at, axis)
    return permute_dims(x, order)


def expand_dims(x: Any, /, axis: int | Sequence[int] = 0) -> Tensor:
    value = value_of(x)
    rank = value.rank + len(as_list(axis))
    return Tensor(builder().unsqueeze(value, _listed_axes(axis, rank)))


def squeeze(x: Any, /, axis: int | Sequence[int]) -> Tensor:
    value = value_of(x)
    axes = _listed_axes(axis, value.rank)
    for at in axes:
        message = f"axis {at} of {value.type} is not of size 1: index or reduce it instead"
        builder().require_equal(value.shape[at], 1, message)
    return Tensor(builder().squeeze(value, axes))


def _flat_unless(axis: int | None, x: Value) -> tuple[Value, int]:
    return (builder().reshape(x, [x.size]), 0) if axis is None else (x, to_axis(axis, x.rank))


def _expect_joinable(parts: Sequence[Value], axis: int | None) -> None:
    """Their shapes must be the same, but along `axis`."""
    if not parts:
        raise ShapeError("there is nothing to join: give at least one tensor")
    for part in parts[1:]:
        pairs = enumerate(zip(parts[0].shape, part.shape, strict=False))
        if part.rank != parts[0].rank or any(dims.differ(*two) for at, two in pairs if at != axis):
            rule = "the same shape" if axis is None else f"the same sizes but on axis {axis}"
            raise ShapeError(
                f"{parts[0].type} and {part.type} cannot be joined, as they must have {rule}: "
                "reshape, pad or broadcast one of them"
            )


def concat(arrays: Sequence[Any], /, *, axis: int | None = 0) -> Tensor:
    parts = [_flat_unless(axis, x)[0] for x in promoted(*arrays)]
    along = to_axis(axis or 0, parts[0].rank) if parts else 0
    _expect_joinable(parts, along)
    return Tensor(builder().concat(parts, along))


def stack(arrays: Sequence[Any], /, *, axis: int = 0) -> Tensor:
    parts = promoted(*arrays)
    _expect_joinable(parts, None)
    return Tensor(builder().stack(parts, to_axis(axis, parts[0].rank + 1)))


def unstack(x: Any, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    return tuple(moveaxis(x, axis, 0))


def flip(x: Any, /, *, axis: Axes = None) -> Tensor:
    value = value_of(x)
    for at in to_axes(axis, value.rank):
        value = builder().flip(value, at)
    return Tensor(value)


def roll(x: Any, /, shift: int | Sequence[int], *, axis: Axes = None) -> Tensor:
    x = Tensor(value_of(x))
    if axis is None:
        return reshape(roll(reshape(x, x.size), shift, axis=0), x.shape)
    b, value, axes = builder(), value_of(x), to_axes(axis, x.ndim)
    if len(shifts := as_list(shift)) not in (1, len(axes)):
        raise ShapeError(f"roll takes one shift, or one for each axis in axis=, not {len(shifts)}")
    for at, count in zip(axes, itertools.cycle(shifts)):
        size = value.shape[at]
        sources = b.add(b.iota(size), -to_dim(count) % dims.maximum(size, 1) - size)
        value = b.gather(value, sources, at)
    return Tensor(value)


def repeat_evenly(x: Any, repeats: int | Size, axis: int | None) -> Tensor:
    b, (value, at) = builder(), _flat_unless(axis, value_of(x))
    before, size, after = value.shape[:at], value.shape[at], value.shape[at + 1 :]
    count = to_dim(repeats)
    b.require_at_least(count, 0, "the number of repeats is negative")
    wide = b.broadcast(b.unsqueeze(value, [at + 1]), [*before, size, count, *after])
    return Tensor(b.reshape(wide, [*before, size * count, *after]))


def tile(x: Any, repetitions: Any, /) -> Tensor:
    repetitions = list(map(to_size, to_shape(repetitions)))
    result = expand_dims(x, range(max(len(repetitions) - value_of(x).rank, 0)))
    for at, count in enumerate(repetitions, result.ndim - len(repetitions)):
        shape = list(result.shape)
        shape[at] = shape[at] * count
        result = reshape(repeat_evenly(expand_dims(result, at), count, at), shape)
    return result


def pad(x: Any, pad_width: Any, *, constant_values: Any = 0) -> Tensor:
    """Not in the standard. `pad_width` holds a low and a high count for each axis, or for all."""
    value = value_of(x)
    try:
        widths = np.broadcast_to(np.array(pad_width, object), (value.rank, 2))
    except ValueError:
        raise ShapeError(f"give a low and a high pad for each axis of {value.type}") from None
    pads = [(to_dim(low), to_dim(high)) for low, high in widths]
    if (fill := value_of(constant_values, value.dtype)).rank:
        raise ShapeError(f"constant_values is one number, not {fill.type}")
    return Tensor(builder().pad(value, pads, fill))


def diff(
    x: Any, /, *, axis: int = -1, n: int = 1, prepend: Any = None, append: Any = None
) -> Tensor:
    result = Tensor(value_of(x))
    at = to_axis(axis, result.ndim)
    if to_int(n, "the order of a difference") < 0:
        raise ShapeError(f"the order of a difference cannot be {n}")
    edge = [1 if i == at else size for i, size in enumerate(result.shape)]
    parts = map(Tensor, promoted(*(part for part in (prepend, result, append) if part is not None)))
    if n:
        result = concat(
            [part if part.ndim else broadcast_to(part, edge) for part in parts], axis=at
        )
    for _ in range(n):
        later, earlier = (result[(np.s_[:],) * at + (part,)] for part in (np.s_[1:], np.s_[:-1]))
        result = later != earlier if result.dtype == BOOL else later - earlier
    return result


def take(x: Any, indices: Any, /, *, axis: int | None = None) -> Tensor:
    value, at = _flat_unless(axis, value_of(x))
    return Tensor(builder().gather(value, value_of(indices), at))


def take_along_axis(x: Any, indices: Any, /, *, axis: int = -1) -> Tensor:
    b, value, places = builder(), value_of(x), value_of(indices)
    if value.rank != places.rank:
        raise ShapeError(f"the indices {places.type} must have the rank of {value.type}")
    at = to_axis(axis, value.rank)
    shape = b.broadcast_shape(*((*v.shape[:at], 1, *v.shape[at + 1 :]) for v in (value, places)))
    value, places = (
        b.broadcast(v, (*shape[:at], v.shape[at], *shape[at + 1 :])) for v in (value, places)
    )
    return Tensor(b.gather_elements(value, places, at))
