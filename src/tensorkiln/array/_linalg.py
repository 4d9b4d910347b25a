"""The functions that only `linalg` has."""

from __future__ import annotations

import math
from typing import Any

from tensorkiln.array import _math, _reductions
from tensorkiln.array._creation import arange, astype
from tensorkiln.array._shapes import expand_dims, matrices, moveaxis, roll
from tensorkiln.errors import ShapeError, UnsupportedError
from tensorkiln.ir import dims
from tensorkiln.tracing.context import builder
from tensorkiln.tracing.operands import promoted
from tensorkiln.tracing.sizes import Axes, to_dim, to_size
from tensorkiln.tracing.tensor import Tensor


def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Tensor:
    a, b = (moveaxis(Tensor(x), axis, -1) for x in promoted(x1, x2))
    for size in (a.shape[-1], b.shape[-1]):
        builder().require_equal(to_dim(size), 3, f"cross takes vectors of 3, not of {size}")
    turned = a * roll(b, -1, axis=-1) - roll(a, -1, axis=-1) * b
    return moveaxis(roll(turned, -1, axis=-1), -1, axis)


def diagonal(x: Any, /, *, offset: int = 0) -> Tensor:
    rest = matrices(x)[..., max(-offset, 0) :, max(offset, 0) :]
    places = arange(to_size(dims.minimum(*map(to_dim, rest.shape[-2:]))))
    return rest[..., places, places]


def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    return _reductions.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


def outer(x1: Any, x2: Any, /) -> Tensor:
    a, b = map(Tensor, promoted(x1, x2))
    if (a.ndim, b.ndim) != (1, 1):
        raise ShapeError(f"outer takes two vectors, not {a.shape} and {b.shape}: flatten them")
    return a[:, None] * b


def vector_norm(x: Any, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """Its gradient at zero is zero."""
    if ord is None or isinstance(ord, str):
        raise ShapeError(f"the order of a vector's norm is a number, not {ord!r}: see matrix_norm")
    (value,) = promoted(x, floating=True)
    # Squares of sixteen-bit floats overflow early.
    sizes = abs(Tensor(builder().widen(value)))
    along: dict[str, Any] = {"axis": axis, "keepdims": keepdims}
    if math.isinf(ord):
        norm = (_reductions.max if ord > 0 else _reductions.min)(sizes, **along)
    elif ord in (0, 1):
        norm = _reductions.sum(sizes if ord else sizes != 0, **along)
    else:
        powers = sizes * sizes if ord == 2 else sizes**ord
        # A power below one has an infinite slope at zero.
        powers = _math.where(sizes == 0, 0, powers) if 0 < ord < 1 else powers
        total = _reductions.sum(powers, **along)
        root = _math.sqrt(total) if ord == 2 else total ** (1 / ord)
        norm = _math.where(total == 0, 0, root) if ord > 0 else root
    return astype(norm, value.dtype)


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    if ord == "fro":
        return vector_norm(matrices(x), axis=(-2, -1), keepdims=keepdims)
    if ord not in (2, -2, "nuc", 1, -1, math.inf, -math.inf):
        raise ShapeError(f"the order of a matrix's norm is 'fro', 1 or inf, not {ord!r}")
    if isinstance(ord, str) or abs(ord) == 2:
        raise UnsupportedError(f"the norm {ord!r} needs singular values: use 'fro', 1 or inf")
    sums = vector_norm(matrices(x), axis=-2 if abs(ord) == 1 else -1, ord=1)
    norm = (_reductions.max if ord > 0 else _reductions.min)(sums, axis=-1)
    return expand_dims(norm, (-2, -1)) if keepdims else norm
