"""Searches and sets. In a trace, a result whose size depends on data is found on the host."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.array._creation import arange, asarray, astype, full
from tensorkiln.array._math import isnan, where
from tensorkiln.array._reductions import any, cumulative_sum, sort, sum
from tensorkiln.array._shapes import broadcast_to, pad, repeat_evenly, reshape, stack, take
from tensorkiln.errors import ShapeError
from tensorkiln.ir.types import BOOL, F64, FLOATS, I8, I64
from tensorkiln.ops import dynamic
from tensorkiln.tracing.context import builder, contents
from tensorkiln.tracing.control import while_loop
from tensorkiln.tracing.indexing import true_places
from tensorkiln.tracing.operands import promoted, value_of
from tensorkiln.tracing.sizes import Axes, to_axis, to_size
from tensorkiln.tracing.tensor import Tensor


def nonzero(x: Any, /) -> tuple[Tensor, ...]:
    return tuple(map(Tensor, true_places(value_of(x, BOOL))))


def count_nonzero(x: Any, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return sum(astype(x, BOOL), axis=axis, keepdims=keepdims)


def _sorts_before(a: Tensor, b: Tensor) -> Tensor:
    return (a < b) | (isnan(b) & ~isnan(a)) if a.dtype in FLOATS else a < b


def searchsorted(x1: Any, x2: Any, /, *, side: str = "left", sorter: Any = None) -> Tensor:
    table, wanted = map(Tensor, promoted(x1, x2))
    if table.ndim != 1 or side not in ("left", "right"):
        raise ShapeError("searchsorted takes a sorted vector, and side='left' or 'right'")
    size = table.shape[0]
    # A search that is over may look one place past the end.
    table = pad(table if sorter is None else take(table, sorter), [(0, 1)])

    def halve(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        middle = (low + high) >> 1
        seen = take(table, middle)
        later = _sorts_before(seen, wanted) if side == "left" else ~_sorts_before(wanted, seen)
        return where(later & (low < high), middle + 1, low), where(later, high, middle)

    bounds = full(wanted.shape, 0, dtype=I64), full(wanted.shape, size, dtype=I64)
    found: Tensor = while_loop(lambda low, high: any(low < high), halve, bounds)[0]
    return found


def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> Tensor:
    x, members = (astype(t, I8) if t.dtype == BOOL else t for t in map(Tensor, promoted(x1, x2)))
    members = sort(reshape(members, [members.size]))
    place = searchsorted(members, x)
    found: Tensor = (place < members.size) & (take(pad(members, [(0, 1)]), place) == x)
    return ~found if invert else found


def repeat(x: Any, repeats: Any, /, *, axis: int | None = None) -> Tensor:
    if not isinstance(repeats, (Tensor, list, tuple)) and not getattr(repeats, "ndim", 0):
        return repeat_evenly(x, repeats, axis)
    x = asarray(x)
    x, at = (reshape(x, [x.size]), 0) if axis is None else (x, to_axis(axis, x.ndim))
    if (given := asarray(repeats)).dtype in FLOATS and given.size:
        raise ShapeError(f"the numbers of repeats are integers, not {given.dtype.name}")
    counts = broadcast_to(astype(given, I64), [x.shape[at]])
    if (known := contents(value_of(counts))) is not None:
        if (known < 0).any():
            raise ShapeError("the number of repeats is negative")
        return take(x, np.arange(known.size).repeat(known), axis=at)
    b = builder()
    (negative,) = b.to_sizes(value_of(any(counts < 0), I64))
    b.require_equal(negative, 0, "the number of repeats is negative")
    (total,) = b.to_sizes(value_of(sum(counts)), signed=False)
    sources = searchsorted(cumulative_sum(counts), arange(to_size(total)), side="right")
    return take(x, sources, axis=at)


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def unique_all(x: Any, /) -> UniqueAll:
    """In ascending order. No NaN equals another."""
    x = asarray(x)
    keys = flat = reshape(x, [x.size])
    if x.dtype in FLOATS:
        apart = where(isnan(flat), arange(x.size) + 1, 0)
        keys = stack([astype(where(isnan(flat), math.inf, flat), F64), apart], axis=1)
    found = dynamic.emit_sized(builder(), dynamic.unique, value_of(keys), sorted=True)
    firsts, inverse, counts = map(Tensor, found)
    return UniqueAll(take(flat, firsts), firsts, reshape(inverse, x.shape), counts)


def unique_counts(x: Any, /) -> UniqueCounts:
    found = unique_all(x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Any, /) -> UniqueInverse:
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: Any, /) -> Tensor:
    return unique_all(x).values
