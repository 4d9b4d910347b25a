"""Products that contract chosen axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln.errors import ShapeError
from tensorkiln.formats.common import einsum as summation
from tensorkiln.ir import Value, dims
from tensorkiln.tracing.context import builder
from tensorkiln.tracing.operands import aligned, promoted
from tensorkiln.tracing.sizes import as_list, is_several, to_axes, to_axis, to_int
from tensorkiln.tracing.tensor import Tensor


def _require_paired(x: Value, own: Sequence[int], y: Value, other: Sequence[int]) -> None:
    message = f"the axes {list(own)} of {x.type} do not pair with {list(other)} of {y.type}"
    if len(own) != len(other):
        raise ShapeError(message)
    for i, j in zip(own, other, strict=True):
        builder().require_equal(x.shape[i], y.shape[j], message)


def tensordot(x1: Any, x2: Any, /, *, axes: int | Sequence[Any] = 2) -> Tensor:
    b, (x, y) = builder(), promoted(x1, x2)
    pair = as_list(axes)
    if not is_several(axes) and (count := to_int(axes, "a count of axes")) >= 0:
        pair = [range(-count, 0), range(count)]
    if len(pair) != 2:
        raise ShapeError(f"axes is a count, or a list of axes for each operand, not {axes!r}")
    own, other = to_axes(pair[0], x.rank), to_axes(pair[1], y.rank)
    _require_paired(x, own, y, other)
    rows = [axis for axis in range(x.rank) if axis not in own]
    columns = [axis for axis in range(y.rank) if axis not in other]
    before, after = [x.shape[axis] for axis in rows], [y.shape[axis] for axis in columns]
    depth = dims.product(x.shape[axis] for axis in own)
    left = b.reshape(b.transpose(x, rows + own), [dims.product(before), depth])
    right = b.reshape(b.transpose(y, other + columns), [depth, dims.product(after)])
    return Tensor(b.reshape(b.matmul(left, right), before + after))


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Tensor:
    b, values = builder(), promoted(x1, x2)
    x, y = (b.move_axis(value, to_axis(axis, value.rank), value.rank - 1) for value in values)
    _require_paired(x, [-1], y, [-1])
    products = b.mul(*aligned(b.widen(x), b.widen(y)))
    return Tensor(b.cast(b.reduce("sum", products, [products.rank - 1]), x.dtype))


def einsum(equation: str, /, *operands: Any) -> Tensor:
    """Not in the standard. It takes NumPy's equations."""
    if not isinstance(equation, str) or not operands:
        raise ShapeError("einsum takes an equation, such as 'ij,jk->ik', and then the operands")
    return Tensor(summation.einsum(builder(), equation, *promoted(*operands)))
