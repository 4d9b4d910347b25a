"""Products, norms, attention and look-ups."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import tensorkiln.array as xp
from tensorkiln import ops
from tensorkiln.errors import KilnError, ShapeError
from tensorkiln.ir import Dim, Value, dims
from tensorkiln.ir.types import BOOL, F32, INTEGERS
from tensorkiln.ops import quantized
from tensorkiln.tracing.context import builder, contents
from tensorkiln.tracing.operands import common_dtype, promoted, value_of
from tensorkiln.tracing.sizes import Size, to_axes, to_axis, to_dim, to_int, to_size
from tensorkiln.tracing.tensor import Tensor
from tensorkiln.tracing.variables import Variable


def linear(x: Any, weight: Any, bias: Any = None) -> Tensor:
    """`weight` is [outputs, inputs]."""
    inputs, weights = map(Tensor, promoted(x, weight))
    y = inputs @ weights.mT
    return y if bias is None else y + bias


def _parameter(x: Value, given: Any, default: float, axes: Sequence[int]) -> Value:
    """One that has the sizes of `x` along `axes`, made to stretch along the others."""
    b, value = builder(), value_of(default if given is None else given, x.dtype)
    if not value.rank:
        return value
    value = b.conform(value, [x.shape[axis] for axis in axes])
    return b.reshape(value, [size if at in axes else 1 for at, size in enumerate(x.shape)])


def _norm_axes(x: Value, scale: Any, axis: int | Sequence[int]) -> list[int]:
    """PyTorch's second argument is a shape, which would pass for a scale."""
    if scale is not None and common_dtype([scale]) in INTEGERS:
        raise ShapeError("the scale of a norm is floats: to say what to normalise over, use axis=")
    return sorted(to_axes(axis, x.rank))


def _epsilon(given: Any) -> float:
    if given is None or isinstance(given, str) or not float(given) >= 0:
        raise KilnError(f"epsilon must be a number of at least 0, not {given!r}")
    return float(given)


def _channel_axis(x: Value, channels_last: bool) -> int:
    if x.rank < 2:
        raise ShapeError(f"{x.type} needs a batch axis and channels: add one with None")
    return x.rank - 1 if channels_last else 1


def layer_norm(
    x: Any,
    scale: Any = None,
    bias: Any = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-5,
) -> Tensor:
    """`scale` and `bias` have the sizes of the normalised axes."""
    (value,) = promoted(x, floating=True)
    axes = _norm_axes(value, scale, axis)
    parameters = _parameter(value, scale, 1, axes), _parameter(value, bias, 0, axes)
    b = builder()
    return Tensor(b.emit(ops.layer_norm, value, *parameters, axes=axes, epsilon=_epsilon(epsilon)))


def rms_norm(
    x: Any, scale: Any = None, *, axis: int | Sequence[int] = -1, epsilon: float = 1e-6
) -> Tensor:
    (value,) = promoted(x, floating=True)
    axes = _norm_axes(value, scale, axis)
    factor = _parameter(value, scale, 1, axes)
    return Tensor(builder().emit(ops.rms_norm, value, factor, axes=axes, epsilon=_epsilon(epsilon)))


def group_norm(
    x: Any,
    groups: int,
    scale: Any = None,
    bias: Any = None,
    *,
    epsilon: float = 1e-5,
    channels_last: bool = False,
) -> Tensor:
    """With as many groups as channels, it is instance norm."""
    b, (value,) = builder(), promoted(x, floating=True)
    at = _channel_axis(value, channels_last)
    if to_int(groups, "groups") < 1 or dims.differ(value.shape[at] % groups, 0):
        raise ShapeError(f"{value.shape[at]} channels cannot be split into {groups} groups")

    def split(v: Value) -> Value:
        parts = [groups, value.shape[at] // groups]
        return b.reshape(v, [*v.shape[:at], *parts, *v.shape[at + 1 :]]) if v.rank else v

    operands = value, _parameter(value, scale, 1, [at]), _parameter(value, bias, 0, [at])
    axes = [axis for axis in range(1, value.rank + 1) if axis != at]
    y = b.emit(ops.layer_norm, *map(split, operands), axes=axes, epsilon=_epsilon(epsilon))
    return Tensor(b.reshape(y, value.shape))


def batch_norm(
    x: Any,
    mean: Any,
    variance: Any,
    scale: Any = None,
    bias: Any = None,
    *,
    training: bool = False,
    momentum: float = 0.1,
    epsilon: float = 1e-5,
    channels_last: bool = False,
) -> Tensor:
    """In `training` it uses the batch's own statistics, and moves `mean` and `variance` towards
    them by `momentum`. Those are then variables, or None."""
    b, (value,) = builder(), promoted(x, floating=True)
    at = _channel_axis(value, channels_last)
    if not training:
        if mean is None or variance is None:
            raise KilnError("batch_norm needs a mean and a variance, unless training=True")
        # Beside sixteen-bit floats, statistics are kept in float32 because they may not fit.
        wide = value if common_dtype([mean, variance]) == value.dtype else b.widen(value)
        given = (scale, 1), (bias, 0), (mean, 0), (variance, 1)
        fixed = [_parameter(wide, item, default, [at]) for item, default in given]
        y = b.emit(ops.batch_norm, wide, *fixed, epsilon=_epsilon(epsilon))
        return Tensor(b.cast(y, value.dtype))
    if momentum is None:
        raise KilnError("momentum must be a number: for a plain average, give 1 / steps")
    parameters = _parameter(value, scale, 1, [at]), _parameter(value, bias, 0, [at])
    if not all(running is None or isinstance(running, Variable) for running in (mean, variance)):
        raise KilnError("in training, batch_norm updates mean and variance: give variables or None")
    axes = [axis for axis in range(value.rank) if axis != at]
    count = dims.product(value.shape[axis] for axis in axes)
    message = f"{value.type} has fewer than two values to a channel: train on a larger batch"
    b.require_at_least(count, 2, message)
    # These are the ops of layer_norm's decomposition, so the two compute them once.
    wide = b.widen(value)
    centre = b.mean(wide, axes, keepdims=True)
    centred = b.sub(wide, centre)
    spread = b.mean(b.mul(centred, centred), axes, keepdims=True)
    unbiased = b.div(b.mul(spread, count), count - 1)
    for running, seen in ((mean, centre), (variance, unbiased)):
        if running is not None:
            running.assign_add(momentum * (Tensor(b.reshape(seen, [seen.size])) - running))
    return Tensor(b.emit(ops.layer_norm, value, *parameters, axes=axes, epsilon=_epsilon(epsilon)))


def attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    *,
    causal: bool = False,
    scale: float | Tensor | None = None,
) -> Tensor:
    """Of [..., positions, depth] each. A bool `mask` is true where a query sees a key, and a float
    one is added to the scores. With `causal`, query i sees keys 0 to i. One that sees none gives 0.
    """
    b, (q, k, v) = builder(), promoted(query, key, value, floating=True)
    if min(q.rank, k.rank, v.rank) < 2:
        raise ShapeError(
            f"attention takes [..., positions, depth], not {q.type}, {k.type}, {v.type}"
        )
    if scale is None:
        depth = to_size(q.shape[-1])
        scale = 1.0 if isinstance(depth, Size) else 1 / math.sqrt(depth or 1)
        if isinstance(depth, Size):
            q = b.div(q, b.sqrt(value_of(depth, q.dtype)))
    elif isinstance(scale, Tensor):
        q, scale = b.mul(q, b.reshape(value_of(scale, q.dtype), ())), 1.0
    k = b.conform(k, [*k.shape[:-1], q.shape[-1]])
    v = b.conform(v, [*v.shape[:-2], k.shape[-2], v.shape[-1]])
    masks = [] if mask is None else [value_of(mask)]
    if masks and masks[0].dtype in INTEGERS:
        raise ShapeError("an integer mask is ambiguous: pass mask != 0, or floats to add")
    masks = [m if m.dtype == BOOL else b.cast(m, q.dtype) for m in masks]
    if causal:
        masks.append(b.less_equal(b.iota(k.shape[-2]), b.along(b.iota(q.shape[-2]), 0, 2)))
    batch = b.broadcast_shape(*(x.shape[:-2] for x in (q, k, v, *masks)))
    q, k, v = (_stretching_to(x, [*batch, *x.shape[-2:]]) for x in (q, k, v))
    q = b.broadcast(q, [*batch, *q.shape[-2:]])
    masks = [_stretching_to(m, [*batch, q.shape[-2], k.shape[-2]]) for m in masks]
    options = {"scale": float(scale), "fill": -math.inf, "nan_to_zero": mask is not None}
    return Tensor(b.emit(ops.attention, q, k, v, *masks, **options))


def _stretching_to(x: Value, shape: Sequence[Dim]) -> Value:
    b = builder()
    x = b.unsqueeze(x, range(len(shape) - x.rank))
    return b.conform(x, [1 if own == 1 else size for own, size in zip(x.shape, shape, strict=True)])


def _integers(indices: Any) -> Tensor:
    places = xp.asarray(indices)
    if places.dtype not in INTEGERS:
        raise ShapeError(f"indices are integers, not {places.dtype.name}: convert them with astype")
    return places


def checked_indices(indices: Any, size: int | Size) -> Tensor:
    """A negative one would count from the end, so it is moved out of range."""
    places = xp.astype(_integers(indices), xp.int64)
    return xp.where(places < 0, places - size, places)


def embedding(indices: Any, table: Any) -> Tensor:
    """The rows of `table` at `indices`, of which none is negative."""
    if not (rows := xp.asarray(table)).ndim:
        raise ShapeError("the table of an embedding has rows: give the indices first, then it")
    return xp.take(rows, checked_indices(indices, rows.shape[0]), axis=0)


def one_hot(indices: Any, classes: int | Size, *, dtype: Any = F32) -> Tensor:
    """An index that is out of range gives zeros."""
    builder().require_at_least(to_dim(classes), 0, f"one_hot cannot have {classes} classes")
    return xp.astype(_integers(indices)[..., None] == xp.arange(classes), dtype)


def fake_quant(
    x: Any, low: Any, high: Any, *, bits: int = 8, narrow_range: bool = False, axis: int = -1
) -> Tensor:
    """`x` rounded to a grid from `low` to `high`, which are scalars or vectors along `axis`."""
    (value,) = promoted(x, floating=True)
    axes = [to_axis(axis, value.rank)] if value.rank else []
    ends = [_parameter(value, end, 0, axes) for end in (low, high)]
    least, most = map(contents, ends)
    if least is not None and most is not None and (least > most).any():
        raise KilnError("the low end of fake_quant's range is above the high one")
    options = {"bits": to_int(bits, "bits"), "narrow_range": bool(narrow_range)}
    return Tensor(builder().emit(quantized.fake_quant, value, *ends, **options))
