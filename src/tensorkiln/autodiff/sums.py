"""Adding up what the users of a value send back to it.

Some shares stay unevaluated until the sum is needed. Slices that tile a tensor then become one
concat, and a loop can collect the shares of all of its steps for one scatter or one product.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln import ops
from tensorkiln.autodiff import listwise
from tensorkiln.autodiff.putting_back import embedded, summed_rows
from tensorkiln.ir import Dim, ListType, Shape, Value, dims
from tensorkiln.ops import Builder


@dataclass(frozen=True)
class Sliced:
    """Zeros, with `values` at the places that a slice takes."""

    values: Value
    starts: tuple[Dim, ...]
    steps: tuple[int, ...]


@dataclass(frozen=True)
class Gathered:
    """Zeros, with `values` added at the places that a gather takes."""

    values: Value
    indices: Value
    axis: int


@dataclass(frozen=True)
class Outer:
    """The sum of the outer products of the rows of two tensors."""

    left: Value
    right: Value


@dataclass(frozen=True)
class Element:
    """A list of zeros, with `values` at one position."""

    values: Value
    position: Value


@dataclass(frozen=True)
class Several:
    parts: Sequence[Part]


Part: TypeAlias = Value | Sliced | Gathered | Outer | Element | Several


class Sums:
    def __init__(self, b: Builder) -> None:
        self.b = b
        self._parts: dict[Value, list[Part]] = {}

    def __contains__(self, value: Value) -> bool:
        return value in self._parts

    def add(self, value: Value, part: Part) -> None:
        if isinstance(part, Several):
            for each in part.parts:
                self.add(value, each)
            return
        if isinstance(part, Value) and not isinstance(value.type, ListType):
            part = fitted(self.b, part, value)
        self._parts.setdefault(value, []).append(part)

    def pop(self, value: Value) -> Several:
        return Several(self._parts.pop(value, []))

    def total(self, value: Value) -> Value | None:
        if value not in self._parts:
            return None
        add_up = _list_sum if isinstance(value.type, ListType) else _tensor_sum
        result = add_up(self.b, value, self._parts[value])
        self._parts[value] = [result]
        return result

    def total_or_zeros(self, value: Value) -> Value:
        return self.total(value) or zeros_like(self.b, value)


def zeros_like(b: Builder, value: Value) -> Value:
    if isinstance(value.type, ListType):
        return listwise.mapped(b, functools.partial(zeros_like, b), value)
    return b.full(value.shape, 0, value.dtype)


def fitted(b: Builder, share: Value, value: Value) -> Value:
    """Sums over the axes along which `value` was stretched, and takes its type."""
    shape = value.shape
    if share.rank and not value.rank:
        share = b.reduce("sum", share, range(share.rank))
    elif axes := [i for i, size in enumerate(share.shape) if shape[i] == 1 and size != 1]:
        share = b.reduce("sum", share, axes, keepdims=True)
    share = b.cast(share, value.dtype)
    if share.rank:
        pairs = zip(share.shape, shape, strict=True)
        share = respelled(b, share, tuple(1 if own == 1 else size for own, size in pairs))
    return share if share.shape == shape else b.emit(ops.broadcast, share, shape=shape)


def respelled(b: Builder, x: Value, shape: Shape) -> Value:
    """A reshape that needs no check, since the forward pass has made it."""
    return x if x.shape == shape else b.emit(ops.reshape, x, shape=shape)


def _tensor_sum(b: Builder, value: Value, parts: Sequence[Part]) -> Value:
    terms = [part for part in parts if isinstance(part, Value)]
    terms += [outer_product(b, part) for part in parts if isinstance(part, Outer)]
    terms += _joined(b, value.shape, [part for part in parts if isinstance(part, Sliced)])
    result = functools.reduce(b.add, terms) if terms else zeros_like(b, value)
    for part in parts:
        if isinstance(part, Gathered):
            result = summed_rows(b, result, part.indices, part.values, part.axis)
    return result


def outer_product(b: Builder, part: Outer) -> Value:
    left, right = (
        respelled(b, x, (dims.product(x.shape[:-1]), x.shape[-1])) for x in (part.left, part.right)
    )
    # A product reads its left side by rows, so that side is copied: let it be the narrower one.
    if dims.at_least(left.shape[1], right.shape[1] + 1):
        return b.swap_axes(b.matmul(b.swap_axes(right, 0, 1), left), 0, 1)
    return b.matmul(b.swap_axes(left, 0, 1), right)


def _joined(b: Builder, shape: Shape, slices: Sequence[Sliced]) -> list[Value]:
    """Slices that follow each other along an axis are joined before they are padded."""
    waiting: dict[tuple[Dim, ...], list[Sliced]] = {}
    for part in slices:
        waiting.setdefault(part.starts, []).append(part)
    terms = []
    for first in sorted(slices, key=lambda part: dims.bounds(dims.total(part.starts))[0]):
        if first not in waiting[first.starts]:
            continue
        waiting[first.starts].remove(first)
        cut = [axis for axis, size in enumerate(shape) if first.values.shape[axis] != size]
        run, axis = [first], cut[-1] if cut else 0
        while cut and (following := _following(run[-1], axis, waiting)):
            waiting[following.starts].remove(following)
            run.append(following)
        values = b.concat([part.values for part in run], axis)
        terms.append(embedded(b, values, first.starts, first.steps, shape))
    return terms


def _following(
    part: Sliced, axis: int, waiting: dict[tuple[Dim, ...], list[Sliced]]
) -> Sliced | None:
    starts, shape = list(part.starts), part.values.shape
    starts[axis] += shape[axis] * part.steps[axis]
    for other in waiting.get(tuple(starts), ()):
        pairs = enumerate(zip(shape, other.values.shape, strict=True))
        if other.steps == part.steps and all(a == c for i, (a, c) in pairs if i != axis):
            return other
    return None


def _list_sum(b: Builder, value: Value, parts: Sequence[Part]) -> Value:
    whole = [part for part in parts if isinstance(part, Value)] or [zeros_like(b, value)]

    def add(x: Value, y: Value) -> Value:
        return b.add(x, respelled(b, y, x.shape))

    result = functools.reduce(lambda x, y: listwise.mapped(b, add, x, y), whole)
    for part in parts:
        if isinstance(part, Element):
            item = listwise.element(b, result, part.position, part.values.shape)
            result = listwise.replaced(b, result, part.position, b.add(item, part.values))
    return result
