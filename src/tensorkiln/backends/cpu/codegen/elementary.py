"""Elementary functions of float32 vectors, as polynomials.

Coefficients are minimax fits, lowest power first. Each function is right at infinities and NaN.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorkiln.backends.cpu.codegen.code import Code
from tensorkiln.backends.cpu.codegen.function import Reg
from tensorkiln.ir.types import F32, F64, I32, I64

# Adding this leaves a number's nearest integer in the low bits of the sum.
ROUNDER, ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
# The first part has so few bits that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH

_EXP = (1, 1, 0.499999937, 0.166665209, 0.0416683466, 0.0083687102, 0.00138167272)
_EXP_SHORT = (1, 0.999999708, 0.49999147, 0.166676338, 0.0418983096, 0.00829058354)
_TANH_TOP = (1, 0.133810244, 0.00349558676, 2.06090617e-05, 1.33546361e-08)
_TANH_BOTTOM = (1, 0.4671434, 0.0258769769, 0.000328563267, 7.77654725e-07)
_ERF_TOP = (1.12837915, 0.189668305, 0.0526682804, 0.00373841051, 0.000285063808, 2.06646374e-06)
_ERF_BOTTOM = (1, 0.50142194, 0.113819572, 0.0149144053, 0.00115739213, 3.82700068e-05)
_LOG = (
    *(-0.499999901, 0.333333086, -0.250014591, 0.200029801, -0.166123904),
    *(0.14164524, -0.132006429, 0.129966669, -0.0783258697),
)
_EXP2 = (1, 0.693146979, 0.240222424, 0.055507323, 0.00967149981, 0.001326512)
# The base 2 logarithm of the normal distribution's tail. It is fitted up to 6, and falls for ever.
_LOG_TAIL = (
    *(-0.999999793, -1.15111621, -0.459113544, -0.0527911227, 0.0074930572),
    *(-0.000461908339, -5.54337044e-05, 1.29857106e-05, -7.42769535e-07),
)
_SIN = (-0.166666666, 0.00833333136, -0.00019840898, 2.7526782e-06, -2.39116538e-08)


def polynomial(k: Code, x: Reg, coefficients: Sequence[float]) -> Reg:
    result = k.constant(coefficients[-1], x.dtype, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        result = k.multiply_add(result, x, coefficient)
    return result


def exp(k: Code, x: Reg) -> Reg:
    bounded = k.minimum(k.maximum(x, -104), 89)
    rounded = k.multiply_add(bounded, math.log2(math.e), ROUNDER)
    whole = rounded - ROUNDER
    rest = k.multiply_add(whole, -_LN2_LOW, k.multiply_add(whole, -_LN2_HIGH, bounded))
    # Two factors reach both the subnormal numbers and infinity.
    power = k.bitcast(rounded, I32) - ROUNDER_BITS
    half = power >> 1
    first, second = (k.bitcast((part + 127) << 23, F32) for part in (half, power - half))
    return polynomial(k, rest, _EXP) * first * second


def exp_of_negative(k: Code, x: Reg) -> Reg:
    """For `x <= 0`, good to an absolute 2e-7. Results below 1e-38 are exactly zero."""
    bounded = k.maximum(x, -88)
    rounded = k.multiply_add(bounded, math.log2(math.e), ROUNDER + 127)
    rest = k.multiply_add(rounded - (ROUNDER + 127), -math.log(2), bounded)
    return polynomial(k, rest, _EXP_SHORT) * k.bitcast(k.bitcast(rounded, I32) << 23, F32)


def logistic(k: Code, x: Reg) -> Reg:
    small = exp_of_negative(k, -k.intrinsic("fabs", x))
    return k.select(x < 0, small, 1) / (small + 1)


def _exp2(k: Code, x: Reg) -> Reg:
    """For `x` up to 128. Results below 1e-38 are exactly zero."""
    bounded = k.maximum(x, -127)
    rounded = bounded + (ROUNDER + 127)
    rest = bounded - (rounded - (ROUNDER + 127))
    return polynomial(k, rest, _EXP2) * k.bitcast(k.bitcast(rounded, I32) << 23, F32)


def gelu(k: Code, x: Reg, approximate: bool) -> Reg:
    """Neither form goes through `1 + erf` or `1 + tanh`, which would cancel for negative `x`."""
    if approximate:
        slope = -2 * math.sqrt(2 / math.pi) * math.log2(math.e)
        power = x * k.multiply_add(x * x, 0.044715 * slope, slope)
        # An exponent of 128 gives infinity, and so a quotient of zero.
        return x / (_exp2(k, k.minimum(power, 128)) + 1)
    tail = _exp2(k, polynomial(k, k.intrinsic("fabs", x), _LOG_TAIL))
    return x * k.select(x < 0, tail, 1 - tail)


def _saturating(k: Code, x: Reg, top: Sequence[float], bottom: Sequence[float], end: float) -> Reg:
    """An odd rational function that is exactly one from `end` on, and never beyond one."""
    size = k.intrinsic("fabs", x)
    square = size * size
    ratio = size * polynomial(k, square, top) / polynomial(k, square, bottom)
    return k.intrinsic("copysign", k.select(size >= end, 1, k.minimum(ratio, 1)), x)


def tanh(k: Code, x: Reg) -> Reg:
    return _saturating(k, x, _TANH_TOP, _TANH_BOTTOM, 9)


def erf(k: Code, x: Reg) -> Reg:
    return _saturating(k, x, _ERF_TOP, _ERF_BOTTOM, 3.9)


def log(k: Code, x: Reg) -> Reg:
    subnormal = x < 2.0**-126
    bits = k.bitcast(k.select(subnormal, x * 2.0**23, x), I32)
    # The fraction is taken between the square roots of a half and of two.
    power = (bits - 0x3F3504F3) >> 23
    near_zero = k.bitcast(bits - (power << 23), F32) - 1
    whole = k.convert("sitofp", k.select(subnormal, power - 23, power), F32)
    curve = near_zero * near_zero * polynomial(k, near_zero, _LOG)
    result = k.multiply_add(whole, _LN2_HIGH, k.multiply_add(whole, _LN2_LOW, curve) + near_zero)
    result = k.select(x < math.inf, result, x)
    return k.select(x.equals(0), -math.inf, k.select(x < 0, math.nan, result))


def from_libm(k: Code, name: str, *operands: Reg) -> Reg:
    """One call for each lane."""
    operands = tuple(k.alike(*operands))
    dtype = operands[0].dtype
    name += "f" if dtype == F32 else ""
    scalars = [[k.lane(operand, lane) for operand in operands] for lane in range(operands[0].lanes)]
    return k.vector([k.pinned(dtype, 1, k.external(name, row[0].type, *row)) for row in scalars])


def _wave(k: Code, x: Reg, name: str, shift: float) -> Reg:
    """The sine of `x + shift * pi`. The angle is reduced in float64; libm takes the huge ones."""
    wide, rounder = k.convert("fpext", x, F64), 1.5 * 2**52
    rounded = k.multiply_add(wide, 1 / math.pi, shift) + rounder
    turns = rounded - rounder - shift
    pi_high = 3.14159265346825122833251953125
    pi_low = math.pi - pi_high + 1.2246467991473532e-16
    reduced = k.multiply_add(turns, -pi_low, k.multiply_add(turns, -pi_high, wide))
    angle = k.convert("fptrunc", reduced, F32)
    square = angle * angle
    value = k.multiply_add(angle * square, polynomial(k, square, _SIN), angle)
    odd = k.convert("trunc", k.bitcast(rounded, I64), I32) << 31
    result = [k.bitcast(k.bitcast(value, I32) ^ odd, F32)]
    with k.when(k.any(k.intrinsic("fabs", x) > 1e6), result):
        result[0] = from_libm(k, name, x)
    return result[0]


def sin(k: Code, x: Reg) -> Reg:
    return _wave(k, x, "sin", 0)


def cos(k: Code, x: Reg) -> Reg:
    return _wave(k, x, "cos", 0.5)
