"""Arithmetic, comparisons, activations and changes of type."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tensorkiln import ops
from tensorkiln.formats.common import arithmetic as common
from tensorkiln.formats.common.context import Complex
from tensorkiln.formats.tflite.node import ACTIVATIONS, Node, reads
from tensorkiln.ir import Value
from tensorkiln.ir.types import F32, F64, FLOATS
from tensorkiln.ops import Builder, quantized

_PRIMITIVES = {
    "ABS": ops.abs_,
    "BITWISE_XOR": ops.xor,
    "CEIL": ops.ceil,
    "COS": ops.cos,
    "EQUAL": ops.equal,
    "EXP": ops.exp,
    "FLOOR": ops.floor,
    "LESS": ops.less,
    "LESS_EQUAL": ops.less_equal,
    "LOG": ops.log,
    "LOGICAL_AND": ops.and_,
    "LOGICAL_NOT": ops.not_,
    "LOGICAL_OR": ops.or_,
    "LOGISTIC": ops.logistic,
    "MAXIMUM": ops.maximum,
    "MINIMUM": ops.minimum,
    "NEG": ops.neg,
    "NOT_EQUAL": ops.not_equal,
    "POW": ops.pow_,
    "ROUND": ops.round_,
    "SIGN": ops.sign,
    "SIN": ops.sin,
    "SQRT": ops.sqrt,
    "TANH": ops.tanh,
}
_WITH_ACTIVATION = {"ADD": ops.add, "SUB": ops.sub, "MUL": ops.mul, "DIV": ops.div}


def _square(b: Builder, x: Value) -> Value:
    return b.mul(x, x)


_FORMULAS: dict[str, Callable[..., Value]] = {
    **{name: ACTIVATIONS[name] for name in ("RELU", "RELU6", "RELU_N1_TO_1")},
    "ADD_N": lambda b, *terms: functools.reduce(b.add, terms),
    "ATAN2": common.atan2,
    "ELU": lambda b, x: b.select(b.less(x, 0), b.apply(ops.expm1, x), x),
    "FLOOR_MOD": common.floor_mod,
    "GREATER": lambda b, x, y: b.less(y, x),
    "GREATER_EQUAL": lambda b, x, y: b.less_equal(y, x),
    "HARD_SWISH": lambda b, x: b.mul(x, b.clamp(b.add(b.mul(x, 1 / 6), 0.5), 0, 1)),
    "PRELU": Builder.leaky,
    "RELU_0_TO_1": lambda b, x: b.clamp(x, 0, 1),
    "RIGHT_SHIFT": lambda b, x, n: b.apply(ops.shift_right, x, common.shift_count(b, n)),
    "RSQRT": lambda b, x: b.div(1, b.sqrt(x)),
    "SELECT_V2": lambda b, condition, x, y: b.select(condition, x, y),
    "SQUARE": _square,
    "SQUARED_DIFFERENCE": lambda b, x, y: _square(b, b.sub(x, y)),
    "ZEROS_LIKE": lambda b, x: b.full(x.shape, 0, x.dtype),
}


@reads(*_PRIMITIVES)
def primitive(node: Node, b: Builder, *operands: Value) -> Value:
    return b.apply(_PRIMITIVES[node.name], *operands)


@reads(*_WITH_ACTIVATION)
def arithmetic(node: Node, b: Builder, x: Value, y: Value) -> Value:
    return node.activated(b.apply(_WITH_ACTIVATION[node.name], x, y))


@reads(*_FORMULAS)
def formula(node: Node, b: Builder, *operands: Value) -> Value:
    return _FORMULAS[node.name](b, *operands)


@reads("QUANTIZE", "DEQUANTIZE")
def requantize(node: Node, b: Builder, x: Value) -> Value:
    """The types of the two tensors say it all."""
    return x


@reads("DENSIFY", stored=True)
def densify(node: Node, b: Builder, x: Value) -> Value:
    """Sparse constants are dense as soon as they are read."""
    return x


@reads("LEAKY_RELU")
def leaky_relu(node: Node, b: Builder, x: Value) -> Value:
    return b.leaky(x, node.options.alpha)


@reads("GELU")
def gelu(node: Node, b: Builder, x: Value) -> Value:
    return b.emit(ops.gelu, x, approximate=bool(node.options.approximate))


reads("SELECT")(common.select)


@reads("FLOOR_DIV")
def floor_div(node: Node, b: Builder, x: Value, y: Value) -> Value:
    """The kernel divides floats in float64, so 1 by 0.1 is 9."""
    wide = F64 if x.dtype in FLOATS else x.dtype
    return common.floor_div(b, b.cast(x, wide), b.cast(y, wide))


@reads("CAST", stored=True)
def cast(node: Node, b: Builder, x: Value | Complex) -> Value | Complex:
    if node.output.type_name == "COMPLEX64":
        if isinstance(x, Complex):
            return x
        return Complex(b.cast(x, F32), b.full(x.shape, 0, F32))
    return b.cast(x.real if isinstance(x, Complex) else x, node.output.dtype)


@reads("BITCAST", stored=True)
def bitcast(node: Node, b: Builder, x: Value) -> Value:
    return common.bitcast(b, x, node.output.dtype)


@reads("FAKE_QUANT")
def fake_quant(node: Node, b: Builder, x: Value) -> Value:
    options = node.options
    if options.narrowRange or not 2 <= options.numBits <= 16 or not options.min < options.max:
        raise node.unsupported("needs a full range of 2 to 16 bits, with its min below its max")
    low, high = (b.constant(end, x.dtype) for end in (options.min, options.max))
    return b.emit(quantized.fake_quant, x, low, high, bits=options.numBits, narrow_range=False)


@reads("BUCKETIZE")
def bucketize(node: Node, b: Builder, x: Value) -> Value:
    return common.bucketize(b, x, node.options.boundaries)
