"""Activation functions, and the softmax family."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.onnx.node import Node, reads
from tensorkiln.formats.onnx.rules.elementwise import as_real
from tensorkiln.ir import Value, dims
from tensorkiln.ir.types import FLOATS
from tensorkiln.ops import Builder

_Activation = Callable[[Node, Builder, Value], Value]


def _activation(op_type: str) -> Callable[[_Activation], _Activation]:
    """A rule of one input, which it is given as a real number."""

    def enter(function: _Activation) -> _Activation:
        @reads(op_type)
        def rule(node: Node, b: Builder, x: Value) -> Value:
            return b.cast(function(node, b, as_real(b, x)), x.dtype)

        return function

    return enter


def _coefficient(node: Node, name: str, default: float) -> float:
    """An attribute is a float32, and so is its default, which shows in float64 results."""
    return float(np.float32(node.attr(name, default)))


@reads("Relu")
def relu(node: Node, b: Builder, x: Value) -> Value:
    return b.maximum(x, 0)


@reads("LeakyRelu")
def leaky_relu(node: Node, b: Builder, x: Value) -> Value:
    return b.leaky(x, _coefficient(node, "alpha", 0.01))


@reads("PRelu")
def parametric_relu(node: Node, b: Builder, x: Value, slope: Value) -> Value:
    if node.opset < 7 and slope.rank == 1 and x.rank > 1:
        slope = b.along(slope, 1, x.rank)
    return b.leaky(x, slope)


@reads("ThresholdedRelu")
def thresholded_relu(node: Node, b: Builder, x: Value) -> Value:
    return b.select(b.less(node.attr("alpha", 1.0), x), x, 0)


@reads("Gelu")
def gelu(node: Node, b: Builder, x: Value) -> Value:
    approximate = node.choice("approximate", {"none": False, "tanh": True}, "none")
    return b.emit(ops.gelu, x, approximate=approximate)


def _elu(b: Builder, x: Value, exponent: Value, alpha: float) -> Value:
    return b.select(b.less(x, 0), b.mul(b.apply(ops.expm1, exponent), alpha), x)


@_activation("Elu")
def elu(node: Node, b: Builder, x: Value) -> Value:
    return _elu(b, x, x, node.attr("alpha", 1.0))


@_activation("Celu")
def celu(node: Node, b: Builder, x: Value) -> Value:
    alpha = node.attr("alpha", 1.0)
    return _elu(b, x, b.div(x, alpha), alpha)


@_activation("Selu")
def selu(node: Node, b: Builder, x: Value) -> Value:
    alpha, gamma = (1.6732, 1.0507) if node.opset < 6 else (1.6732632423543772, 1.0507009873554805)
    alpha, gamma = _coefficient(node, "alpha", alpha), _coefficient(node, "gamma", gamma)
    return b.mul(_elu(b, x, x, alpha), gamma)


@_activation("HardSigmoid")
def hard_sigmoid(node: Node, b: Builder, x: Value) -> Value:
    alpha, beta = _coefficient(node, "alpha", 0.2), _coefficient(node, "beta", 0.5)
    return b.clamp(b.add(b.mul(x, alpha), beta), 0, 1)


@_activation("HardSwish")
def hard_swish(node: Node, b: Builder, x: Value) -> Value:
    return b.mul(x, b.clamp(b.add(b.mul(x, 1 / 6), 0.5), 0, 1))


@_activation("Swish")
def swish(node: Node, b: Builder, x: Value) -> Value:
    alpha = node.attr("alpha", 1.0)
    return b.mul(x, b.logistic(x if alpha == 1 else b.mul(x, alpha)))


@_activation("Softplus")
def softplus(node: Node, b: Builder, x: Value) -> Value:
    return b.add(b.maximum(x, 0), b.apply(ops.log1p, b.exp(b.neg(b.abs(x)))))


@_activation("Mish")
def mish(node: Node, b: Builder, x: Value) -> Value:
    # tanh(log(1 + e)) is n / (n + 2) with n = e * (e + 2), and has reached one long before 20.
    e = b.exp(b.minimum(x, 20))
    n = b.mul(e, b.add(e, 2))
    return b.mul(x, b.div(n, b.add(n, 2)))


@_activation("Softsign")
def softsign(node: Node, b: Builder, x: Value) -> Value:
    return b.div(x, b.add(b.abs(x), 1))


@_activation("Shrink")
def shrink(node: Node, b: Builder, x: Value) -> Value:
    limit, bias = node.attr("lambd", 0.5), node.attr("bias", 0.0)
    upper = b.select(b.less(limit, x), b.sub(x, bias), 0)
    return b.select(b.less(x, -limit), b.add(x, bias), upper)


def _softmax_axes(node: Node, x: Value) -> range:
    # Before opset 13 the input is seen as a matrix split at `axis`.
    if node.opset < 13:
        return range(node.axis(default=min(1, x.rank - 1)), x.rank)
    axis = node.axis(default=-1)
    return range(axis, axis + 1)


@reads("Softmax")
def softmax(node: Node, b: Builder, x: Value) -> Value:
    return b.softmax(x, _softmax_axes(node, x))


@reads("LogSoftmax")
def log_softmax(node: Node, b: Builder, x: Value) -> Value:
    return b.emit(ops.log_softmax, x, axes=_softmax_axes(node, x))


@reads("Hardmax")
def hardmax(node: Node, b: Builder, x: Value) -> Value:
    if x.dtype not in FLOATS:
        raise node.error(f"takes floats, not {x.dtype.name}")
    axes = _softmax_axes(node, x)
    axis, size = axes.start, dims.product(x.shape[axes.start : axes.stop])
    merged = b.reshape(x, (*x.shape[:axis], size, *x.shape[axes.stop :]))
    best = b.emit(ops.arg_reduce, merged, combine="max", axes=[axis], keepdims=True, last=False)
    found = b.equal(best, b.along(b.iota(size), axis, merged.rank))
    return b.reshape(b.cast(found, x.dtype), x.shape)
