"""Sizes that are not known until run time, and the checking of shapes and axes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import ShapeError
from tensorkiln.ir import Dim, dims
from tensorkiln.ir.types import BOOL

Axes = int | Sequence[int] | None


def _as_tensor(function: Callable[[Any, Any], Any], *, swapped: bool = False) -> Any:
    """Arithmetic whose result is no size."""

    def method(self: Size, other: Any) -> Any:
        from tensorkiln.tracing.operands import value_of
        from tensorkiln.tracing.tensor import Tensor

        if not isinstance(other, (Size, int, float, np.number)):
            return NotImplemented
        return function(*(Tensor(value_of(self)), other)[:: -1 if swapped else 1])

    return method


def _arithmetic(function: Callable[[Dim, Dim], Dim], *, swapped: bool = False) -> Any:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, (Size, int, np.integer)):
            return _as_tensor(function, swapped=swapped)(self, other)
        left, right = (self._dim, to_dim(other))[:: -1 if swapped else 1]
        if function in (operator.floordiv, operator.mod) and right == 0:
            raise ShapeError(f"the size {left} cannot be divided by zero")
        return to_size(function(left, right))

    return method


def _power(*, swapped: bool = False) -> Any:
    """As in Python, it is a float if the exponent may be negative."""

    def method(self: Size, other: Any) -> Any:
        exponent = self if swapped else other
        whole = isinstance(exponent, (Size, int, np.integer)) and dims.at_least(to_dim(exponent), 0)
        function = operator.pow if whole else lambda a, b: a ** (b * 1.0)
        return _as_tensor(function, swapped=swapped)(self, other)

    return method


def _comparison(of_tensors: Callable[[Any, Any], Any], answer: Callable[[Dim, Dim], Dim]) -> Any:
    """A bool where that is known, and otherwise a tensor, as for `cond`."""

    def method(self: Size, other: Any) -> Any:
        from tensorkiln.tracing.operands import value_of
        from tensorkiln.tracing.tensor import Tensor

        if not isinstance(other, (Size, int, np.integer)):
            return _as_tensor(of_tensors)(self, other)
        known = answer(self._dim, to_dim(other))
        return bool(known) if isinstance(known, int) else Tensor(value_of(Size(known), BOOL))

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
    __truediv__ = _as_tensor(operator.truediv)
    __rtruediv__ = _as_tensor(operator.truediv, swapped=True)
    __pow__, __rpow__ = _power(), _power(swapped=True)
    __eq__ = _comparison(operator.eq, dims.equal)
    __ne__ = _comparison(operator.ne, lambda a, b: 1 - dims.equal(a, b))
    __lt__ = _comparison(operator.lt, dims.less)
    __gt__ = _comparison(operator.gt, lambda a, b: dims.less(b, a))
    __le__ = _comparison(operator.le, lambda a, b: 1 - dims.less(b, a))
    __ge__ = _comparison(operator.ge, lambda a, b: 1 - dims.less(a, b))

    def __neg__(self) -> Size:
        return Size(-self._dim)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        raise ShapeError(
            f"the size {self} is not known until run time: fix it with shapes=, "
            "or compute with asarray(size)"
        )

    def _as_dim(self) -> Dim:
        return self._dim

    def __repr__(self) -> str:
        return str(self._dim)


def to_size(dim: Dim) -> int | Size:
    return dim if isinstance(dim, int) else Size(dim)


def to_dim(size: Any) -> Dim:
    """Of an integer, a `Size`, or a tensor that holds one integer."""
    found: Dim = size._as_dim() if hasattr(size, "_as_dim") else to_int(size, "a size or a bound")
    return found


def to_int(given: Any, what: str) -> int:
    try:
        return operator.index(given)
    except TypeError:
        raise ShapeError(f"{what} is an integer, not {given!r}") from None


def is_several(given: Any) -> bool:
    return isinstance(given, (tuple, list, range)) or getattr(given, "ndim", 0) > 0


def as_list(given: Any) -> list[Any]:
    """The items of a sequence or a vector, or else the one that is given."""
    return list(given) if is_several(given) else [given]


def to_shape(shape: Any) -> list[Dim]:
    return [to_dim(size) for size in as_list(shape)]


def to_axis(axis: int, rank: int) -> int:
    if not -rank <= (number := to_int(axis, "an axis")) < rank:
        raise ShapeError(f"there is no axis {axis} in a tensor of rank {rank}")
    return number % rank


def to_axes(axis: Axes, rank: int) -> list[int]:
    """None stands for all of them."""
    given = range(rank) if axis is None else as_list(axis)
    axes = [to_axis(item, rank) for item in given]
    if len(set(axes)) != len(axes):
        raise ShapeError(f"the axes {list(given)} repeat")
    return axes
