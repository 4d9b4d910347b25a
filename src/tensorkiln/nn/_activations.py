"""Activations."""

from __future__ import annotations

from typing import Any

import tensorkiln.array as xp
from tensorkiln import ops
from tensorkiln.errors import KilnError
from tensorkiln.ir import OpKind
from tensorkiln.tracing.context import builder
from tensorkiln.tracing.operands import promoted
from tensorkiln.tracing.sizes import to_axis
from tensorkiln.tracing.tensor import Tensor


def real(x: Any) -> Tensor:
    return Tensor(*promoted(x, floating=True))


def _applied(kind: OpKind, x: Any, **attrs: Any) -> Tensor:
    return Tensor(builder().emit(kind, *promoted(x, floating=True), **attrs))


def relu(x: Any) -> Tensor:
    return xp.maximum(x, 0)


def leaky_relu(x: Any, slope: Any = 0.01) -> Tensor:
    x = real(x)
    return xp.where(x > 0, x, x * slope)


def elu(x: Any, alpha: float = 1.0) -> Tensor:
    x = real(x)
    # The side that is not taken must not overflow, or its gradient would be NaN.
    return xp.where(x > 0, x, alpha * xp.expm1(xp.where(x > 0, 0, x)))


def gelu(x: Any, *, approximate: bool = False) -> Tensor:
    """`approximate` uses tanh in place of erf."""
    if approximate not in (False, True, "none", "tanh"):
        raise KilnError(f"approximate is True or False, not {approximate!r}")
    return _applied(ops.gelu, x, approximate=approximate in (True, "tanh"))


def sigmoid(x: Any) -> Tensor:
    return _applied(ops.logistic, x)


def silu(x: Any) -> Tensor:
    x = real(x)
    return xp.multiply(x, sigmoid(x))


def hardswish(x: Any) -> Tensor:
    x = real(x)
    return xp.multiply(x, xp.clip(x / 6 + 0.5, 0, 1))


def softplus(x: Any) -> Tensor:
    x = real(x)
    # One test chooses both terms, which keeps the gradient right at zero.
    above = x > 0
    return xp.where(above, x, 0) + xp.log1p(xp.exp(xp.where(above, -x, x)))


def softmax(x: Any, axis: int = -1) -> Tensor:
    x = real(x)
    return _applied(ops.softmax, x, axes=[to_axis(axis, x.ndim)])


def log_softmax(x: Any, axis: int = -1) -> Tensor:
    x = real(x)
    return _applied(ops.log_softmax, x, axes=[to_axis(axis, x.ndim)])
