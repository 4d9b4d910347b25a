"""Ops that work element by element."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import ml_dtypes
import numpy as np

from tensorkiln import ops
from tensorkiln.formats.common import arithmetic
from tensorkiln.formats.stablehlo.importer import RULES, Importer, reads
from tensorkiln.formats.stablehlo.rules.movement import placed
from tensorkiln.formats.stablehlo.source import FORMULAS, Node
from tensorkiln.ir import Dim, DType, OpKind, Value
from tensorkiln.ir.types import BOOL, FLOATS

pointwise = functools.partial(reads, form="pointwise")

# The ops that mean the same in StableHLO and in the IR. The writer reads this table backwards.
SAME: dict[str, OpKind] = {
    "abs": ops.abs_,
    "add": ops.add,
    "and": ops.and_,
    "ceil": ops.ceil,
    "cosine": ops.cos,
    "exponential": ops.exp,
    "exponential_minus_one": ops.expm1,
    "floor": ops.floor,
    "log": ops.log,
    "log_plus_one": ops.log1p,
    "logistic": ops.logistic,
    "maximum": ops.maximum,
    "minimum": ops.minimum,
    "multiply": ops.mul,
    "negate": ops.neg,
    "not": ops.not_,
    "or": ops.or_,
    "power": ops.pow_,
    "round_nearest_even": ops.round_,
    "shift_left": ops.shift_left,
    "sine": ops.sin,
    "sqrt": ops.sqrt,
    "subtract": ops.sub,
    "tan": ops.tan,
    "tanh": ops.tanh,
    "xor": ops.xor,
    "chlo.acos": ops.acos,
    "chlo.acosh": ops.acosh,
    "chlo.asin": ops.asin,
    "chlo.asinh": ops.asinh,
    "chlo.atan": ops.atan,
    "chlo.atanh": ops.atanh,
    "chlo.cosh": ops.cosh,
    "chlo.erf": ops.erf,
    "chlo.sinh": ops.sinh,
}
_ON_BOOLS = {ops.add: ops.or_, ops.mul: ops.and_}
COMPARISONS = {"EQ": ops.equal, "NE": ops.not_equal, "LT": ops.less, "LE": ops.less_equal}
_MIRRORED = {"GT": "LT", "GE": "LE"}


def _same(kind: OpKind, node: Node, b: Importer, *operands: Value) -> Value:
    return b.apply(_ON_BOOLS.get(kind, kind) if operands[0].dtype == BOOL else kind, *operands)


def _special(name: str, node: Node, b: Importer, *operands: Value) -> Value:
    formula = b.source.formulas[name, node.types[0].element]
    shape = b.broadcast_shape(*(x.shape for x in operands))
    return b.each(formula, *(b.stretch(x, shape) for x in operands))[0]


for _name, _kind in (SAME | {"chlo.tan": ops.tan}).items():
    # Exporting wraps a CHLO op in a composite; older versions made it a custom call.
    _wrapped = [f"composite {_name}", f"@m{_name[1:]}"] if "." in _name else []
    pointwise(_name, *_wrapped)(functools.partial(_same, _kind))
for _name in FORMULAS:
    pointwise(f"chlo.{_name}")(functools.partial(_special, _name))


def integers_like(dtype: DType, kind: str) -> DType:
    return np.dtype(f"{kind}{dtype.itemsize}")


def reinterpreted(b: Importer, x: Value, dtype: DType) -> Value:
    both_integers = x.dtype not in FLOATS and dtype not in FLOATS
    return (
        b.cast(x, dtype)
        if both_integers or x.dtype == dtype
        else b.emit(ops.bitcast, x, dtype=dtype)
    )


def total_order(b: Importer, x: Value) -> Value:
    """Integers in the order of the floats `x`, from -NaN through -0 and +0 to +NaN."""
    if x.dtype not in FLOATS:
        return x
    bits = reinterpreted(b, x, integers_like(x.dtype, "i"))
    return b.select(b.less(bits, 0), b.apply(ops.xor, bits, np.iinfo(bits.dtype).max), bits)


@pointwise("convert", "uniform_quantize", "uniform_dequantize", "arith.index_cast", "tensor.cast")
def convert(node: Node, b: Importer, x: Value) -> Value:
    result = b.cast(x, node.dtype)
    if x in b.iotas and node.dtype.kind in "iu" and node.dtype.itemsize >= 4:
        b.iotas[result] = b.iotas[x]
    return result


@pointwise("compare")
def compare(node: Node, b: Importer, x: Value, y: Value) -> Value:
    direction = node["comparison_direction"]
    if node.attrs.get("compare_type") == "TOTALORDER":
        x, y = total_order(b, x), total_order(b, y)
    if direction in _MIRRORED:
        return b.apply(COMPARISONS[_MIRRORED[direction]], y, x)
    result = b.apply(COMPARISONS[direction], x, y)
    left, right = b.size_in(x), b.size_in(y)
    if direction == "EQ" and left is not None and right is not None:
        b.equalities[result] = left, right
    return result


@pointwise("sign")
def sign(node: Node | None, b: Importer, x: Value) -> Value:
    if x.dtype in FLOATS:
        # The IR's loses the sign of a zero.
        return b.select(b.equal(x, 0), x, b.apply(ops.sign, x))
    return b.clamp(x, -1, 1) if x.producer(ops.sizes) else b.apply(ops.sign, x)


@pointwise("divide", "remainder")
def divide(node: Node, b: Importer, x: Value, y: Value) -> Value:
    kind = ops.div if node.name == "divide" else ops.rem
    left, right = b.size_in(x), b.size_in(y)
    of_sizes = left is not None and right is not None and right != 0
    if x.dtype in FLOATS or of_sizes or (y.constant is not None and y.constant.all()):
        result = b.apply(kind, x, y)
        if left is not None and right is not None and (size := b.size_in(result)) is not None:
            b.divisions[size] = left, right
        return result
    # Programs divide by zero and then select something else, so it must not fail. XLA's answers.
    zero = b.equal(y, 0)
    result = b.apply(kind, x, b.select(zero, 1, y))
    return b.select(zero, b.not_(b.constant(0, x.dtype)) if kind is ops.div else x, result)


@pointwise("select")
def select(node: Node, b: Importer, condition: Value, if_true: Value, if_false: Value) -> Value:
    sizes = [b.size_in(x) for x in (condition, if_true, if_false)]
    if None not in sizes and (size := _floored(b, *sizes)) is not None:
        return b.reshape(b.from_sizes(size, if_true.dtype), if_false.shape)
    if (known := b.number(condition)) is not None:
        return if_true if known else if_false
    return b.select(condition, if_true, if_false)


def _floored(b: Importer, *sizes: Any) -> Dim | None:
    """`a // n` or `a % n`, if the select corrects a truncated one as `jnp.divmod` does."""
    condition, corrected, truncated = sizes
    if isinstance(condition, int) or truncated not in b.divisions:
        return None
    a, n = b.divisions[truncated]
    x, y = b.from_sizes(a), b.from_sizes(n)
    rest = b.apply(ops.rem, x, y)
    if corrected == truncated - 1 and b.size_in(b.div(x, y)) == truncated:
        result, differ = a // n, b.not_equal(sign(None, b, x), sign(None, b, y))
    elif corrected == truncated + n and b.size_in(rest) == truncated:
        result, differ = a - a // n * n, b.not_equal(b.less(rest, 0), b.less(y, 0))
    else:
        return None
    return result if b.size_in(b.and_(differ, b.not_equal(rest, 0))) == condition else None


@pointwise("clamp")
def clamp(node: Node, b: Importer, low: Value, x: Value, high: Value) -> Value:
    return b.clamp(x, low, high)


@pointwise("rsqrt")
def rsqrt(node: Node, b: Importer, x: Value) -> Value:
    return b.cast(b.div(1, b.sqrt(b.widen(x))), x.dtype)


@pointwise("cbrt")
def cbrt(node: Node, b: Importer, x: Value) -> Value:
    """A step of Newton's method makes up for the rounding of a third."""
    wide = b.widen(x)
    root = b.mul(b.apply(ops.sign, wide), b.pow(b.abs(wide), 1 / 3))
    better = b.add(root, b.div(b.sub(b.div(wide, b.mul(root, root)), root), 3))
    # Zeros and infinities are their own roots.
    return b.cast(b.select(b.is_nan(better), wide, better), x.dtype)


@pointwise("chlo.square")
def square(node: Node, b: Importer, x: Value) -> Value:
    return b.mul(x, x)


@pointwise("round_nearest_afz")
def round_away_from_zero(node: Node, b: Importer, x: Value) -> Value:
    nearest = b.apply(ops.round_, x)
    is_tie = b.equal(b.abs(b.sub(x, nearest)), 0.5)
    return b.select(is_tie, b.add(x, b.mul(b.apply(ops.sign, x), 0.5)), nearest)


@pointwise("is_finite")
def is_finite(node: Node, b: Importer, x: Value) -> Value:
    return b.less(b.abs(x), math.inf)


@pointwise("chlo.is_inf", "chlo.is_pos_inf", "chlo.is_neg_inf")
def is_infinite(node: Node, b: Importer, x: Value) -> Value:
    x = b.abs(x) if node.name == "chlo.is_inf" else x
    return b.equal(x, -math.inf if node.name == "chlo.is_neg_inf" else math.inf)


@pointwise("atan2")
def atan2(node: Any, b: Importer, y: Value, x: Value) -> Value:
    return b.cast(arithmetic.atan2(b, b.widen(y), b.widen(x)), x.dtype)


@pointwise("shift_right_logical", "shift_right_arithmetic")
def shift_right(node: Node, b: Importer, x: Value, count: Value) -> Value:
    dtype = integers_like(x.dtype, "u" if node.name.endswith("logical") else "i")
    return b.cast(b.apply(ops.shift_right, b.cast(x, dtype), b.cast(count, dtype)), x.dtype)


@pointwise("popcnt")
def count_ones(node: Node, b: Importer, x: Value) -> Value:
    bits, width = b.cast(x, integers_like(x.dtype, "u")), 8 * x.dtype.itemsize
    for run in (2**step for step in range(width.bit_length() - 1)):
        mask = (2**width - 1) // (2**run + 1)
        bits = b.add(b.and_(bits, mask), b.and_(b.apply(ops.shift_right, bits, run), mask))
    return b.cast(bits, x.dtype)


@pointwise("count_leading_zeros")
def count_leading_zeros(node: Node, b: Importer, x: Value) -> Value:
    bits = b.cast(x, integers_like(x.dtype, "u"))
    for step in range((8 * x.dtype.itemsize).bit_length() - 1):
        bits = b.or_(bits, b.apply(ops.shift_right, bits, 2**step))
    return b.cast(count_ones(node, b, b.not_(bits)), x.dtype)


@pointwise("reduce_precision")
def reduce_precision(node: Node, b: Importer, x: Value) -> Value:
    own = ml_dtypes.finfo(x.dtype)  # type: ignore[no-untyped-call]
    bits = reinterpreted(b, x, integers_like(x.dtype, "u"))
    result = x
    if (dropped := own.nmant - node["mantissa_bits"]) > 0:
        odd = b.and_(b.apply(ops.shift_right, bits, dropped), 1)
        rounded = b.add(bits, b.add(odd, 2 ** (dropped - 1) - 1))
        result = reinterpreted(b, b.and_(rounded, 2**own.bits - 2**dropped), x.dtype)
    if node["exponent_bits"] < own.nexp:
        bias, size = 2 ** (node["exponent_bits"] - 1) - 1, b.abs(result)
        result = b.select(b.less(size, 2.0 ** (1 - bias)), b.mul(result, 0), result)
        result = b.select(b.less(size, 2.0 ** (bias + 1)), result, b.mul(result, math.inf))
    return b.select(b.is_nan(x), x, result)


@reads("bitcast_convert", form="anything")
def bitcast_convert(node: Node, b: Importer, x: Value) -> Value:
    types = (node.operand_types[0], node.types[0])
    if any(type.is_narrow or type.is_complex or type.dtype == BOOL for type in types):
        raise b.unsupported(f"{types[0].element} cannot be read as {types[1].element}")
    if x.dtype.itemsize != node.dtype.itemsize:
        return arithmetic.bitcast(b, x, node.dtype)
    return b.pointwise(lambda x: reinterpreted(b, x, node.dtype), x)


@reads("map")
def map_(node: Node, b: Importer, *operands: Value) -> list[Value]:
    return b.each(node.blocks[0], *operands)


def _broadcasting(name: str, node: Node, b: Importer, *operands: Value) -> Any:
    rank, axes = max(x.rank for x in operands), node.attrs.get("broadcast_dimensions")
    lined_up = b.align(
        *(placed(b, x, axes, rank) if axes and x.rank < rank else x for x in operands)
    )
    result = RULES[name].function(dataclasses.replace(node, name=name), b, *lined_up)
    return b.stretch(result, b.broadcast_shape(*(x.shape for x in lined_up)))


for _name in (
    *("add", "and", "atan2", "compare", "divide", "maximum", "minimum", "multiply", "or", "power"),
    *("remainder", "select", "shift_left", "shift_right_arithmetic", "shift_right_logical"),
    *("subtract", "xor", "chlo.next_after", "chlo.polygamma", "chlo.zeta"),
):
    reads(f"chlo.broadcast_{_name.removeprefix('chlo.')}")(functools.partial(_broadcasting, _name))
