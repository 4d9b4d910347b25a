"""Arithmetic, comparisons and casts. Operands take the dtype that PyTorch gave the result."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tensorkiln import ops
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.common import arithmetic
from tensorkiln.formats.torch import operators, tensors
from tensorkiln.formats.torch.call import RULES, Call, converted, example, reads
from tensorkiln.ir import OpKind, Value
from tensorkiln.ir.types import BOOL, F64, FLOATS, I64
from tensorkiln.ops import Builder

Formula = Callable[..., Value]


def _primitive(kind: OpKind) -> Formula:
    return lambda b, *operands: b.apply(kind, *operands)


def _rounding(kind: OpKind) -> Formula:
    return lambda b, x: b.apply(kind, x) if x.dtype in FLOATS else x


def _sign_bit(b: Builder, x: Value) -> Value:
    if x.dtype not in FLOATS:
        return b.less(x, 0)
    return b.less(b.emit(ops.bitcast, x, dtype=np.dtype(f"i{x.dtype.itemsize}")), 0)


def _hypot(b: Builder, x: Value, y: Value) -> Value:
    """Without squares that could overflow. An infinite side wins over a NaN."""
    x, y = b.abs(x), b.abs(y)
    long = b.maximum(x, y)
    ratio = b.div(b.minimum(x, y), b.select(b.equal(long, 0), 1, long))
    length = b.mul(long, b.sqrt(b.add(b.mul(ratio, ratio), 1)))
    return b.select(b.or_(b.equal(x, math.inf), b.equal(y, math.inf)), math.inf, length)


_PLAIN = (
    *("abs", "neg", "sqrt", "exp", "expm1", "log", "log1p", "erf", "sin", "cos", "tan", "tanh"),
    *("asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "maximum", "minimum"),
)
_FORMULAS: dict[str, Formula] = {
    **{name: _primitive(ops.KINDS[name]) for name in _PLAIN},
    **{f"bitwise_{name}": _primitive(ops.KINDS[name]) for name in ("and", "or", "xor", "not")},
    **dict.fromkeys(["bitwise_left_shift", "__lshift__"], _primitive(ops.shift_left)),
    **dict.fromkeys(["bitwise_right_shift", "__rshift__"], _primitive(ops.shift_right)),
    "floor": _rounding(ops.floor),
    "ceil": _rounding(ops.ceil),
    "round.default": _rounding(ops.round_),
    "trunc": arithmetic.truncated,
    "sigmoid": Builder.logistic,
    "sign": lambda b, x: b.sub(*(b.cast(y, I64) for y in (b.less(0, x), b.less(x, 0)))),
    "reciprocal": lambda b, x: b.div(1, x),
    "rsqrt": lambda b, x: b.div(1, b.sqrt(x)),
    "exp2": lambda b, x: b.pow(2, x),
    "erfc": lambda b, x: b.sub(1, b.apply(ops.erf, b.cast(x, F64))),
    "log2": lambda b, x: b.div(b.log(x), math.log(2)),
    "log10": lambda b, x: b.div(b.log(x), math.log(10)),
    "mul": lambda b, x, y: b.and_(x, y) if x.dtype == BOOL else b.mul(x, y),
    "div.Tensor": Builder.div,
    "div.Scalar": Builder.div,
    "fmod": _primitive(ops.rem),
    "remainder": arithmetic.floor_mod,
    "floor_divide": operators.floor_divide,
    "atan2": arithmetic.atan2,
    "hypot": _hypot,
    "copysign": lambda b, x, y: b.select(_sign_bit(b, y), b.neg(b.abs(x)), b.abs(x)),
    "fmax": lambda b, x, y: b.select(b.or_(b.is_nan(x), b.less(x, y)), y, x),
    "fmin": lambda b, x, y: b.select(b.or_(b.is_nan(x), b.less(y, x)), y, x),
    "logical_and": Builder.and_,
    "logical_or": Builder.or_,
    "logical_not": Builder.not_,
    "logical_xor": Builder.not_equal,
}
_TESTS: dict[str, Formula] = {
    "isnan": Builder.is_nan,
    "isinf": lambda b, x: b.equal(
        b.abs(b.cast(x, x.dtype if x.dtype in FLOATS else F64)), math.inf
    ),
    "signbit": _sign_bit,
}


def _promoting(formula: Formula, call: Call, b: Builder, *operands: Any) -> Value:
    return formula(b, *call.promoted(*operands))


RULES.update({name: functools.partial(_promoting, formula) for name, formula in _FORMULAS.items()})


@reads(*operators.COMPARISONS)
def compare(call: Call, b: Builder, x: Any, y: Any) -> Value:
    plain = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
    traced = [plain.get(type(item), item) for item in map(example, call.node.args)]
    dtype = tensors.to_dtype(torch.result_type(*traced))
    return operators.COMPARISONS[call.name](b, converted(b, x, dtype), converted(b, y, dtype))


@reads(*_TESTS)
def classify(call: Call, b: Builder, x: Value) -> Value:
    return _TESTS[call.name](b, x)


def scaled(b: Builder, x: Value, factor: Any) -> Value:
    return x if factor == 1 else b.mul(x, converted(b, factor, x.dtype))


@reads("add")
def add(call: Call, b: Builder, x: Any, y: Any, alpha: Any) -> Value:
    if call.dtype == BOOL:
        x, y, alpha = call.promoted(x, y, alpha)
        return b.or_(x, b.and_(y, alpha))
    x, y = call.promoted(x, y)
    return b.add(x, scaled(b, y, alpha))


@reads("sub")
def sub(call: Call, b: Builder, x: Any, y: Any, alpha: Any) -> Value:
    x, y = call.promoted(x, y)
    return b.sub(x, scaled(b, y, alpha))


@reads("div.Tensor_mode", "div.Scalar_mode")
def divide(call: Call, b: Builder, x: Any, y: Any, mode: str | None) -> Value:
    x, y = call.promoted(x, y)
    if mode == "floor":
        return operators.floor_divide(b, x, y)
    return (
        arithmetic.truncated(b, b.cast(b.div(x, y), call.dtype)) if mode == "trunc" else b.div(x, y)
    )


@reads("pow")
def power(call: Call, b: Builder, x: Any, y: Any) -> Value:
    base, exponent = call.promoted(x, y)
    # PyTorch takes roots for these, which differ from powers at minus zero and minus infinity.
    if y in (0.5, -0.5):
        return b.sqrt(base) if y > 0 else b.div(1, b.sqrt(base))
    return b.pow(base, exponent)


@reads("round.decimals")
def round_to_decimals(call: Call, b: Builder, x: Value, decimals: int) -> Value:
    into, back = (b.mul, b.div) if decimals >= 0 else (b.div, b.mul)
    scale = 10.0 ** abs(decimals)
    return back(b.apply(ops.round_, into(b.widen(x), scale)), scale)


@reads("clamp", "hardtanh")
def clamp(call: Call, b: Builder, x: Value, low: Any, high: Any) -> Value:
    (x,) = call.promoted(x)
    x = x if low is None else b.maximum(x, *call.promoted(low))
    return x if high is None else b.minimum(x, *call.promoted(high))


@reads("where.self")
def where(call: Call, b: Builder, condition: Value, x: Any, y: Any) -> Value:
    return b.select(b.cast(condition, BOOL), *(converted(b, z, call.dtype) for z in (x, y)))


@reads("masked_fill")
def masked_fill(call: Call, b: Builder, x: Value, mask: Value, value: Any) -> Value:
    return b.select(mask, converted(b, value, x.dtype), x)


@reads("_to_copy", "prims::convert_element_type")
def convert(call: Call, b: Builder, x: Value, *_: Any) -> Value:
    return converted(b, x, call.dtype)


@reads("view.dtype")
def reinterpret(call: Call, b: Builder, x: Value, dtype: Any) -> Value:
    if x.dtype.itemsize != call.dtype.itemsize or BOOL in (x.dtype, call.dtype):
        raise UnsupportedError("the dtypes differ in width")
    return b.emit(ops.bitcast, x, dtype=call.dtype)
