"""Arithmetic, comparisons, activations and changes of type."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.common import arithmetic
from tensorkiln.formats.common.context import Complex
from tensorkiln.formats.tensorflow.node import Node, reads
from tensorkiln.ir import Value, dims
from tensorkiln.ir.types import F32, FLOATS, I32, I64
from tensorkiln.ops import Builder, folding, quantized
from tensorkiln.ops.recurrent import ACTIVATIONS

_PRIMITIVES = {
    "Abs": ops.abs_,
    "Acos": ops.acos,
    "Acosh": ops.acosh,
    "Asin": ops.asin,
    "Asinh": ops.asinh,
    "Atan": ops.atan,
    "Atanh": ops.atanh,
    "BitwiseAnd": ops.and_,
    "BitwiseOr": ops.or_,
    "BitwiseXor": ops.xor,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Cosh": ops.cosh,
    "Div": ops.div,
    "Equal": ops.equal,
    "Erf": ops.erf,
    "Expm1": ops.expm1,
    "Floor": ops.floor,
    "Invert": ops.not_,
    "Less": ops.less,
    "LessEqual": ops.less_equal,
    "Log": ops.log,
    "Log1p": ops.log1p,
    "LogicalAnd": ops.and_,
    "LogicalNot": ops.not_,
    "LogicalOr": ops.or_,
    "Maximum": ops.maximum,
    "Minimum": ops.minimum,
    "Mod": ops.rem,
    "NotEqual": ops.not_equal,
    "Pow": ops.pow_,
    "Rint": ops.round_,
    "Sigmoid": ops.logistic,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Sinh": ops.sinh,
    "Sqrt": ops.sqrt,
    "Tan": ops.tan,
    "Tanh": ops.tanh,
    "TruncateMod": ops.rem,
}


def _square(b: Builder, x: Value) -> Value:
    return b.mul(x, x)


def _unless_zero(b: Builder, x: Value, result: Value) -> Value:
    return b.select(b.equal(x, 0), 0, result)


def _elu(b: Builder, x: Value, alpha: float) -> Value:
    negative = b.apply(ops.expm1, x)
    return b.select(b.less(x, 0), negative if alpha == 1 else b.mul(negative, alpha), x)


def _half_of_squares(b: Builder, x: Value) -> Value:
    return b.cast(b.mul(b.reduce("sum", _square(b, b.widen(x)), range(x.rank)), 0.5), x.dtype)


FORMULAS: dict[str, Any] = {
    "Atan2": arithmetic.atan2,
    "AccumulateNV2": lambda b, *terms: functools.reduce(b.add, terms),
    "ClipByValue": lambda b, x, low, high: b.maximum(b.minimum(x, high), low),
    "DivNoNan": lambda b, x, y: _unless_zero(b, y, b.div(x, y)),
    "Elu": lambda b, x: _elu(b, x, 1),
    "Erfc": lambda b, x: b.sub(1, b.apply(ops.erf, x)),
    "Greater": lambda b, x, y: b.less(y, x),
    "GreaterEqual": lambda b, x, y: b.less_equal(y, x),
    "Inv": lambda b, x: b.div(1, x),
    "IsFinite": lambda b, x: b.less(b.abs(x), math.inf),
    "IsInf": lambda b, x: b.equal(b.abs(x), math.inf),
    "IsNan": lambda b, x: b.is_nan(x),
    "L2Loss": _half_of_squares,
    "LeftShift": lambda b, x, n: b.apply(ops.shift_left, x, arithmetic.shift_count(b, n)),
    "MulNoNan": lambda b, x, y: _unless_zero(b, y, b.mul(x, y)),
    "OnesLike": lambda b, x: b.full(x.shape, 1, x.dtype),
    "Reciprocal": lambda b, x: b.div(1, x),
    "Relu": lambda b, x: b.maximum(x, 0),
    "Relu6": lambda b, x: b.clamp(x, 0, 6),
    "RightShift": lambda b, x, n: b.apply(ops.shift_right, x, arithmetic.shift_count(b, n)),
    "Round": lambda b, x: b.apply(ops.round_, x) if x.dtype in FLOATS else x,
    "Rsqrt": lambda b, x: b.div(1, b.sqrt(x)),
    "SelectV2": lambda b, condition, x, y: b.select(condition, x, y),
    "Selu": lambda b, x: b.mul(_elu(b, x, 1.6732632423543772), 1.0507009873554805),
    "Softplus": lambda b, x: ACTIVATIONS["Softplus"].apply(b, x, 0, 0),
    "Softsign": lambda b, x: ACTIVATIONS["Softsign"].apply(b, x, 0, 0),
    "Square": _square,
    "SquaredDifference": lambda b, x, y: _square(b, b.sub(x, y)),
    "TruncateDiv": lambda b, x, y: arithmetic.truncated(b, b.div(x, y)),
    "Xdivy": lambda b, x, y: _unless_zero(b, x, b.div(x, y)),
    "Xlog1py": lambda b, x, y: _unless_zero(b, x, b.mul(x, b.apply(ops.log1p, y))),
    "Xlogy": lambda b, x, y: _unless_zero(b, x, b.mul(x, b.log(y))),
}

reads("Select")(arithmetic.select)


@reads(*_PRIMITIVES)
def primitive(node: Node, b: Builder, *operands: Value) -> Value:
    return b.apply(_PRIMITIVES[node.op], *operands)


@reads(*FORMULAS)
def formula(node: Node, b: Builder, *operands: Value) -> Value:
    result: Value = FORMULAS[node.op](b, *operands)
    return result


@reads("Add", "AddV2", "AddN", moves=True)
def add(node: Node, b: Builder, *terms: Value) -> Value:
    return functools.reduce(b.add, terms)


@reads("Sub", moves=True)
def subtract(node: Node, b: Builder, x: Value, y: Value) -> Value:
    return b.sub(x, y)


def _complex_product(b: Builder, x: Complex, y: Complex) -> Complex:
    (p, q), (r, s) = x, y
    return Complex(b.sub(b.mul(p, r), b.mul(q, s)), b.add(b.mul(p, s), b.mul(q, r)))


def _complex_quotient(b: Builder, x: Complex, y: Complex) -> Complex:
    # Scaled by the divisor's larger part, its square neither overflows nor vanishes.
    size = b.maximum(b.abs(y.real), b.abs(y.imaginary))
    r, s = (b.div(part, size) for part in y)
    norm = b.mul(b.add(_square(b, r), _square(b, s)), size)
    return Complex(*(b.div(part, norm) for part in _complex_product(b, x, Complex(r, b.neg(s)))))


def _complex_exp(b: Builder, z: Complex) -> Complex:
    return Complex(*(b.mul(b.exp(z.real), b.apply(f, z.imaginary)) for f in (ops.cos, ops.sin)))


_ALSO_COMPLEX: dict[str, tuple[Any, Callable[..., Complex]]] = {
    "Exp": (ops.exp, _complex_exp),
    "Mul": (ops.mul, _complex_product),
    "Neg": (ops.neg, lambda b, z: Complex(*map(b.neg, z))),
    "RealDiv": (ops.div, _complex_quotient),
}


@reads(*_ALSO_COMPLEX, anything=True)
def real_or_complex(node: Node, b: Builder, *operands: Any) -> Value | Complex:
    kind, of_complex = _ALSO_COMPLEX[node.op]
    if all(isinstance(z, Complex) for z in operands):
        return of_complex(b, *operands)
    return b.apply(kind, *node.operands(*operands))


@reads("ZerosLike", moves=True)
def zeros_like(node: Node, b: Builder, x: Value) -> Value:
    return b.full(x.shape, 0, x.dtype)


@reads("FloorDiv", "FloorMod")
def floor_division(node: Node, b: Builder, x: Value, y: Value) -> Value:
    # Sizes divide downwards as they are, which keeps the formulas of shapes short.
    sizes, divisors = folding.symbolic_contents(x), folding.symbolic_contents(y)
    if (
        sizes is not None
        and divisors is not None
        and all(dims.at_least(n, 1) for n in divisors.flat)
    ):
        quotient = sizes // divisors
        result = quotient if node.op == "FloorDiv" else sizes - quotient * divisors
        if dims.symbols(*np.ravel(np.array(result, object))):
            return b.from_sizes(result, x.dtype)
    return (arithmetic.floor_div if node.op == "FloorDiv" else arithmetic.floor_mod)(b, x, y)


@reads("LeakyRelu")
def leaky_relu(node: Node, b: Builder, x: Value) -> Value:
    return b.leaky(x, node["alpha"])


@reads("ApproximateEqual")
def approximate_equal(node: Node, b: Builder, x: Value, y: Value) -> Value:
    return b.less(b.abs(b.sub(x, y)), node["tolerance"])


# A cast saturates, but TensorFlow takes a float to these through a wider integer, so they wrap.
_WRAPS_FROM = {np.dtype(name): I32 for name in ("i1", "u1", "i2", "u2")} | {np.dtype("u4"): I64}


@reads("Cast", anything=True)
def cast(node: Node, b: Builder, x: Any) -> Value | Complex:
    parts = node.parts(x)
    if node["DstT"].kind == "c":
        dtype = np.finfo(node["DstT"]).dtype
        imaginary = parts[1] if parts[1:] else b.full(parts[0].shape, 0, dtype)
        return Complex(b.cast(parts[0], dtype), b.cast(imaginary, dtype))
    old, new = parts[0].dtype, node.dtype("DstT")
    if node["Truncate"] and {old, new} <= FLOATS and not np.can_cast(old, new):
        raise node.unsupported("truncating in place of rounding is not supported")
    if old in FLOATS and new in _WRAPS_FROM:
        return b.cast(b.cast(parts[0], _WRAPS_FROM[new]), new)
    return b.cast(parts[0], new)


@reads("Bitcast")
def bitcast(node: Node, b: Builder, x: Value) -> Value:
    return arithmetic.bitcast(b, x, node.dtype("type"))


@reads("Bucketize")
def bucketize(node: Node, b: Builder, x: Value) -> Value:
    return arithmetic.bucketize(b, x, node["boundaries"])


@reads("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quant(node: Node, b: Builder, x: Value, *ends: Value) -> Value:
    ends = ends or (b.constant(node["min"], x.dtype), b.constant(node["max"], x.dtype))
    per_channel = node.op.endswith("PerChannel")
    low, high = (b.along(e, x.rank - 1, x.rank) if per_channel else b.reshape(e, ()) for e in ends)
    grid = {"bits": node["num_bits"], "narrow_range": node["narrow_range"]}
    return b.emit(quantized.fake_quant, x, low, high, **grid)


@reads("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV3", "QuantizeAndDequantizeV4")
def quantize_and_dequantize(
    node: Node, b: Builder, x: Value, low: Value, high: Value, bits: Value | None = None
) -> Value:
    count = node["num_bits"] if bits is None else node.static_int(bits)
    least = (node["narrow_range"] - 2 ** (count - 1)) * node["signed_input"]
    most = 2 ** (count - node["signed_input"]) - 1
    axis = None if node["axis"] == -1 else node.axis(node["axis"], x.rank)
    if not node["range_given"]:
        others = [other for other in range(x.rank) if other != axis]
        low, high = (b.reduce(end, x, others, keepdims=True) for end in ("min", "max"))
    elif axis is not None:
        low, high = (b.along(end, axis, x.rank) for end in (low, high))
    # The end of the range that needs the coarser grid decides it.
    largest = float(np.finfo(F32).max)
    below, above = (
        b.select(b.less(0, b.mul(end, level)), b.div(level, end), largest)
        for end, level in ((low, least), (high, most))
    )
    by_low = b.less(below, above)
    scale = b.minimum(below, above)
    step = b.select(by_low, b.div(low, least), b.div(high, most))
    if node["range_given"]:
        ends = b.select(by_low, low, b.mul(step, least)), b.select(by_low, b.mul(step, most), high)
        x = b.clamp(x, *ends)
    levels = b.mul(x, scale)
    half_up = node.get("round_mode") == "HALF_UP"
    return b.mul(b.floor(b.add(levels, 0.5)) if half_up else b.apply(ops.round_, levels), step)


@reads("Dequantize")
def dequantize(node: Node, b: Builder, x: Value, low: Value, high: Value) -> Value:
    """Of the weights that version 1's `quantize_weights` transform has shrunk."""
    axis, limits = node["axis"], np.iinfo(x.dtype)
    low, high = (b.reshape(e, ()) if axis == -1 else b.along(e, axis, x.rank) for e in (low, high))
    levels, least = b.cast(x, F32), float(limits.min + node["narrow_range"])
    mode = node.choice("mode", {name: name for name in ("MIN_COMBINED", "MIN_FIRST", "SCALED")})
    if mode == "SCALED":
        step = b.div(high, float(limits.max))
        result = b.mul(levels, b.maximum(b.div(low, least), step) if limits.min else step)
    else:
        step = b.div(b.sub(high, low), float(limits.max - limits.min))
        if mode == "MIN_FIRST":
            on_grid = b.mul(quantized.round_away(b, b.div(low, step)), step)
            low = b.select(b.equal(step, 0), low, on_grid)
        result = b.add(b.mul(b.sub(levels, float(limits.min)), step), low)
    return b.cast(result, node.dtype("dtype"))
