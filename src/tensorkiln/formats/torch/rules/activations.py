"""Activations, in the forms that the passes and the writers know."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tensorkiln import ops
from tensorkiln.formats.torch.call import Call, axis_of, reads
from tensorkiln.ir import Value
from tensorkiln.ops import Builder
from tensorkiln.ops.recurrent import ACTIVATIONS


def _softplus(b: Builder, x: Value) -> Value:
    return ACTIVATIONS["Softplus"].apply(b, x, 0, 0)


def _hard_sigmoid(b: Builder, x: Value) -> Value:
    return b.clamp(b.add(b.mul(x, 1 / 6), 0.5), 0, 1)


_FORMULAS: dict[str, Callable[..., Value]] = {
    "relu": lambda b, x: b.maximum(x, 0),
    "leaky_relu": Builder.leaky,
    "_prelu_kernel": Builder.leaky,
    "silu": lambda b, x: b.mul(x, b.logistic(x)),
    "mish": lambda b, x: b.mul(x, b.tanh(_softplus(b, x))),
    "hardsigmoid": _hard_sigmoid,
    "hardswish": lambda b, x: b.mul(x, _hard_sigmoid(b, x)),
    "elu": lambda b, x, alpha, scale, inner: b.mul(
        b.select(b.less(0, x), x, b.mul(b.apply(ops.expm1, b.mul(x, inner)), alpha)), scale
    ),
    "softplus": lambda b, x, beta, limit: b.select(
        b.less(limit, b.mul(x, beta)), x, b.div(_softplus(b, b.mul(x, beta)), beta)
    ),
}


@reads(*_FORMULAS)
def activation(call: Call, b: Builder, *operands: Any) -> Value:
    return _FORMULAS[call.name](b, *call.promoted(*operands))


@reads("gelu")
def gelu(call: Call, b: Builder, x: Value, approximate: str) -> Value:
    return b.emit(ops.gelu, x, approximate=approximate == "tanh")


@reads("_softmax", "_log_softmax", "_safe_softmax")
def softmax(call: Call, b: Builder, x: Value, axis: int, _: Any) -> Value:
    kind = ops.log_softmax if call.name == "_log_softmax" else ops.softmax
    rows = b.reshape(b.cast(x, call.dtype), x.shape or [1])
    axes = [axis_of(axis, x.rank)]
    result = b.emit(kind, rows, axes=axes)
    if call.name == "_safe_softmax":
        hidden = b.equal(b.reduce("max", rows, axes, keepdims=True), -math.inf)
        result = b.select(hidden, 0, result)
    return b.reshape(result, x.shape)
