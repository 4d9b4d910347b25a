"""The builder that array functions append to, and sizes that are not known until run time."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from tensorkiln.errors import KilnError, ShapeError
from tensorkiln.ir import Dim, dims
from tensorkiln.ops import Builder

_current: ContextVar[tuple[Builder, object] | None] = ContextVar("trace", default=None)


@contextmanager
def tracing(b: Builder) -> Iterator[None]:
    token = _current.set((b, object()))
    try:
        yield
    finally:
        _current.reset(token)


def current() -> tuple[Builder, object]:
    """The builder, and a token that tells this trace from every other."""
    if (trace := _current.get()) is None:
        raise KilnError("tensorkiln.array works only inside a custom op's decomposition")
    return trace


def builder() -> Builder:
    return current()[0]


def _arithmetic(function: Callable[[Dim, Dim], Dim], *, swapped: bool = False) -> Any:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, (Size, int, np.integer)):
            return NotImplemented
        sides = self._dim, to_dim(other)
        return to_size(function(*sides[:: -1 if swapped else 1]))

    return method


def _comparison(answer: Callable[[Dim, Dim], Dim]) -> Any:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, (Size, int, np.integer)):
            return NotImplemented
        known = answer(self._dim, to_dim(other))
        return bool(known) if isinstance(known, int) else self.__index__()

    return method


class Size:
    """A symbolic size. It has integer arithmetic, and can be an operand beside a tensor."""

    __slots__ = ("_dim",)

    def __init__(self, dim: Dim) -> None:
        self._dim = dim

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, swapped=True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, swapped=True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, swapped=True)
    __eq__ = _comparison(dims.equal)
    __ne__ = _comparison(lambda a, b: 1 - dims.equal(a, b))
    __lt__ = _comparison(dims.less)
    __gt__ = _comparison(lambda a, b: dims.less(b, a))
    __le__ = _comparison(lambda a, b: 1 - dims.less(b, a))
    __ge__ = _comparison(lambda a, b: 1 - dims.less(a, b))

    def __neg__(self) -> Size:
        return Size(-self._dim)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        raise ShapeError(
            f"the size {self} is not known until run time: fix it with shapes=, "
            "or compute with asarray(size)"
        )

    def __repr__(self) -> str:
        return str(self._dim)


def to_size(dim: Dim) -> int | Size:
    return dim if isinstance(dim, int) else Size(dim)


def to_dim(size: Any) -> Dim:
    return size._dim if isinstance(size, Size) else operator.index(size)


def to_shape(shape: Any) -> list[Dim]:
    sizes = shape if isinstance(shape, (tuple, list, np.ndarray)) else [shape]
    return [to_dim(size) for size in sizes]


def to_axis(axis: int, rank: int) -> int:
    if not -rank <= operator.index(axis) < rank:
        raise ShapeError(f"there is no axis {axis} in a tensor of rank {rank}")
    return operator.index(axis) % rank


def to_axes(axis: int | Sequence[int] | None, rank: int) -> list[int]:
    """None stands for all of them."""
    given = range(rank) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    axes = [to_axis(item, rank) for item in given]
    if len(set(axes)) != len(axes):
        raise ShapeError(f"the axes {list(given)} repeat")
    return axes
