"""Functions that make tensors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorkiln.array._math import floor, where
from tensorkiln.array._shapes import broadcast_arrays, broadcast_to, expand_dims, matrices
from tensorkiln.errors import ShapeError
from tensorkiln.ir import dims
from tensorkiln.ir.types import F32, F64, FLOATS, I64, INTEGERS
from tensorkiln.tracing.context import builder
from tensorkiln.tracing.dtypes import holds, to_dtype
from tensorkiln.tracing.operands import common_dtype, value_of
from tensorkiln.tracing.sizes import Size, to_dim, to_int, to_size
from tensorkiln.tracing.tensor import Tensor, check_device


def asarray(
    x: Any, /, *, dtype: Any = None, device: Any = None, copy: bool | None = None
) -> Tensor:
    """Python's floats become float32, and its integers int64."""
    check_device(device)
    if copy is False and not (isinstance(x, Tensor) and (dtype is None or x.dtype == dtype)):
        raise ValueError("a tensor never changes, so it cannot be made from this without a copy")
    return Tensor(value_of(x, None if dtype is None else to_dtype(dtype)))


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Tensor:
    return asarray(x if isinstance(x, Tensor) else np.from_dlpack(x), device=device, copy=copy)


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    return asarray(asarray(x), dtype=dtype, device=device)


def full(shape: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    return broadcast_to(asarray(fill_value, dtype=dtype, device=device), shape)


def zeros(shape: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    return full(shape, 0, dtype=F32 if dtype is None else dtype, device=device)


def ones(shape: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    return full(shape, 1, dtype=F32 if dtype is None else dtype, device=device)


def full_like(x: Any, /, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    x = x if isinstance(x, Tensor) else asarray(x)
    return full(x.shape, fill_value, dtype=x.dtype if dtype is None else dtype, device=device)


def zeros_like(x: Tensor, /, *, dtype: Any = None, device: Any = None) -> Tensor:
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: Tensor, /, *, dtype: Any = None, device: Any = None) -> Tensor:
    return full_like(x, 1, dtype=dtype, device=device)


empty, empty_like = zeros, zeros_like


def _bound(x: Any) -> Any:
    """A number, or a size."""
    if not isinstance(x, Tensor):
        # NumPy's narrow integers would wrap around in the difference of the bounds.
        return x.item() if isinstance(x, np.integer) else x
    return x.item() if x.dtype in FLOATS else to_size(to_dim(x))


def _numbers(*bounds: Any) -> Any:
    if all(type(x) is int for x in bounds):
        # Beyond int64, NumPy would count in floats.
        return np.arange(*bounds) if all(holds(I64, x) for x in bounds) else list(range(*bounds))
    if not all(map(math.isfinite, bounds)):
        raise ShapeError(f"the bounds and the step of arange must be finite, not {bounds}")
    return np.arange(*bounds)


def arange(
    start: Any, /, stop: Any = None, step: Any = 1, *, dtype: Any = None, device: Any = None
) -> Tensor:
    start, stop = (0, start) if stop is None else (start, stop)
    dtype = common_dtype([start, stop, step]) if dtype is None else dtype
    start, stop, step = map(_bound, (start, stop, step))
    if isinstance(step, Size) or step == 0:
        raise ShapeError(f"the step of arange must be a fixed number other than zero, not {step}")
    if not isinstance(start, Size) and not isinstance(stop, Size):
        return asarray(_numbers(start, stop, step), dtype=dtype, device=device)
    step = to_int(step, "beside a named size, the step of arange")
    span = (to_dim(stop) - to_dim(start)) * (1 if step > 0 else -1)
    count = dims.ceil_div(dims.maximum(span, 0), abs(step))
    return astype(Tensor(builder().iota(count)) * step + start, dtype, device=device)


def _positions(count: Any) -> Tensor:
    builder().require_at_least(size := to_dim(count), 0, f"the size {size} is negative")
    return arange(to_size(size))


def linspace(
    start: Any,
    stop: Any,
    /,
    num: int | Size,
    *,
    dtype: Any = None,
    device: Any = None,
    endpoint: bool = True,
) -> Tensor:
    if dtype is None:
        dtype = common_dtype([start, stop, 0.0])
    first, last = asarray(start, dtype=F64), asarray(stop, dtype=F64)
    gaps = to_size(dims.maximum(to_dim(num) - endpoint, 1))
    # As in NumPy, ends that are arrays give a row for each point, and integers are rounded down.
    steps = expand_dims(_positions(num), range(1, 1 + max(first.ndim, last.ndim)))
    points = where(steps == gaps, last, first + astype(steps, F64) * ((last - first) / gaps))
    return astype(floor(points) if to_dtype(dtype) in INTEGERS else points, dtype, device=device)


def meshgrid(*arrays: Any, indexing: str = "xy") -> tuple[Tensor, ...]:
    if indexing not in ("xy", "ij"):
        raise ShapeError(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    pairs = zip(arrays, axes, strict=True)
    lines = [Tensor(builder().along(value_of(x), at, len(axes))) for x, at in pairs]
    return broadcast_arrays(*lines)


def _diagonal_offsets(rows: Any, columns: Any) -> Tensor:
    return _positions(columns) - _positions(rows)[:, None]


def eye(
    n_rows: Any, n_cols: Any = None, /, *, k: int = 0, dtype: Any = None, device: Any = None
) -> Tensor:
    offsets = _diagonal_offsets(n_rows, n_rows if n_cols is None else n_cols)
    return astype(offsets == k, F32 if dtype is None else dtype, device=device)


def tril(x: Any, /, *, k: int = 0) -> Tensor:
    x = matrices(x)
    return where(_diagonal_offsets(*x.shape[-2:]) <= k, x, False)


def triu(x: Any, /, *, k: int = 0) -> Tensor:
    x = matrices(x)
    return where(_diagonal_offsets(*x.shape[-2:]) >= k, x, False)
