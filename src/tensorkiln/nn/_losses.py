"""Losses. `reduction` is "mean", "sum" or "none"."""

from __future__ import annotations

from typing import Any

import tensorkiln.array as xp
from tensorkiln.errors import KilnError
from tensorkiln.ir.types import FLOATS, format_shape
from tensorkiln.nn._activations import log_softmax, softplus
from tensorkiln.nn._layers import checked_indices
from tensorkiln.tracing.context import builder
from tensorkiln.tracing.operands import promoted, value_of
from tensorkiln.tracing.sizes import to_axis, to_shape
from tensorkiln.tracing.tensor import Tensor


def _reduced(losses: Tensor, reduction: str, counted: Tensor | None = None) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise KilnError(f"reduction is 'mean', 'sum' or 'none', not {reduction!r}")
    if reduction != "mean":
        return losses if reduction == "none" else xp.sum(losses)
    if counted is None:
        return xp.mean(losses)
    # In sixteen bits, both the total and the count would overflow.
    total = xp.sum(Tensor(builder().widen(value_of(losses))))
    return xp.astype(total / xp.sum(counted), losses.dtype)


def _of_shape(target: Tensor, shape: Any) -> Tensor:
    """Broadcasting [n] against [n, 1] would give a loss that looks right and is not."""
    b, value, wanted = builder(), value_of(target), tuple(to_shape(shape))
    message = (
        f"the targets have the shape {format_shape(value.shape)}, but the predictions need "
        f"{format_shape(wanted)}: reshape one of them"
    )
    for own, size in zip((value.rank, *value.shape), (len(wanted), *wanted), strict=False):
        b.require_equal(own, size, message)
    return Tensor(b.conform(value, wanted))


def _paired(prediction: Any, target: Any) -> tuple[Tensor, Tensor]:
    x, y = map(Tensor, promoted(prediction, target, floating=True))
    return x, _of_shape(y, x.shape)


def cross_entropy(
    logits: Any,
    labels: Any,
    *,
    axis: int = -1,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """The classes lie along `axis`. `labels` holds their indices, or their probabilities."""
    if not isinstance(label_smoothing, Tensor) and not 0 <= label_smoothing <= 1:
        raise KilnError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    logs, labels = log_softmax(logits, axis), xp.asarray(labels)
    at, counted = to_axis(axis, logs.ndim), None
    if labels.dtype in FLOATS:
        shares = _of_shape(xp.astype(labels, logs.dtype), logs.shape)
        losses = -xp.sum(xp.where((shares == 0) & xp.isinf(logs), 0, logs) * shares, axis=at)
    else:
        labels = _of_shape(xp.astype(labels, xp.int64), logs.shape[:at] + logs.shape[at + 1 :])
        if ignore_index is not None:
            counted = xp.not_equal(labels, ignore_index)
            labels = xp.where(counted, labels, 0)
        places = xp.expand_dims(checked_indices(labels, logs.shape[at]), at)
        losses = -xp.squeeze(xp.take_along_axis(logs, places, axis=at), at)
    if isinstance(label_smoothing, Tensor) or label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * xp.mean(logs, axis=at)
    return _reduced(losses if counted is None else xp.where(counted, losses, 0), reduction, counted)


def binary_cross_entropy_with_logits(
    logits: Any, targets: Any, *, reduction: str = "mean"
) -> Tensor:
    x, y = _paired(logits, targets)
    return _reduced((1 - y) * x + softplus(-x), reduction)


def mse_loss(prediction: Any, target: Any, *, reduction: str = "mean") -> Tensor:
    x, y = _paired(prediction, target)
    return _reduced(xp.square(x - y), reduction)


def l1_loss(prediction: Any, target: Any, *, reduction: str = "mean") -> Tensor:
    x, y = _paired(prediction, target)
    return _reduced(xp.abs(x - y), reduction)


def huber_loss(
    prediction: Any, target: Any, *, delta: float = 1.0, reduction: str = "mean"
) -> Tensor:
    if not isinstance(delta, Tensor) and not delta > 0:
        raise KilnError(f"the delta of huber_loss must be positive, not {delta}")
    x, y = _paired(prediction, target)
    error = x - y
    far = delta * (xp.abs(error) - delta / 2)
    return _reduced(xp.where(xp.abs(error) < delta, xp.square(error) / 2, far), reduction)
