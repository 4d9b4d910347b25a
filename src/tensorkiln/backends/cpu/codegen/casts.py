"""Conversions between dtypes.

LLVM converts sixteen-bit floats by calling helpers that a JIT lacks, so those use integer steps.
"""

from __future__ import annotations

import numpy as np

from tensorkiln.backends.cpu.codegen.code import Code
from tensorkiln.backends.cpu.codegen.function import Reg
from tensorkiln.ir.types import BF16, BOOL, F16, F32, F64, HALVES, U16, U32, DType


def cast(k: Code, x: Reg, dtype: DType) -> Reg:
    if x.dtype == dtype:
        return x
    if x.dtype in HALVES:
        return cast(k, _from_f16(k, x) if x.dtype == F16 else from_bf16(k, x), dtype)
    if dtype in HALVES:
        single = _round_to_odd(k, x) if x.dtype == F64 and dtype == F16 else cast(k, x, F32)
        return _to_f16(k, single) if dtype == F16 else _to_bf16(k, single)
    if dtype == BOOL:
        return x.differs(0)
    wider = x.dtype == BOOL or dtype.itemsize > x.dtype.itemsize
    if x.dtype.kind == "f":
        if dtype.kind == "f":
            return k.convert("fpext" if wider else "fptrunc", x, dtype)
        return _saturate(k, x, dtype)
    signed = x.dtype.kind == "i"
    if dtype.kind == "f":
        return k.convert("sitofp" if signed else "uitofp", x, dtype)
    return k.convert(("sext" if signed else "zext") if wider else "trunc", x, dtype)


def _saturate(k: Code, x: Reg, dtype: DType) -> Reg:
    limits = np.iinfo(dtype)
    above = x >= float(limits.max + 1)
    inside = k.select(above | x.differs(x), 0, k.maximum(x, float(limits.min)))
    whole = k.convert("fptosi" if dtype.kind == "i" else "fptoui", inside, dtype)
    return k.select(above, limits.max, whole)


def _round_to_odd(k: Code, x: Reg) -> Reg:
    """Float64 as float32, in the way that a second rounding cannot go wrong."""
    single = k.convert("fptrunc", x, F32)
    back, size = (k.intrinsic("fabs", v) for v in (k.convert("fpext", single, F64), x))
    bits = k.bitcast(single, U32) - k.convert("zext", back > size, U32)
    return k.bitcast(bits | k.convert("zext", back.differs(size), U32), F32)


def from_bf16(k: Code, x: Reg) -> Reg:
    return k.bitcast(k.convert("zext", x, U32) << 16, F32)


def _to_bf16(k: Code, x: Reg) -> Reg:
    bits = k.bitcast(x, U32)
    rounded = bits + ((bits >> 16) & 1) + 0x7FFF
    return k.convert("trunc", k.select(x.differs(x), bits | 0x400000, rounded) >> 16, BF16)


def _converts_f16(k: Code) -> bool:
    return k.target.has("f16c") or k.target.architecture == "aarch64"


def _half_type(x: Reg) -> str:
    return x.type.replace("i16", "half").replace("float", "half")


def _from_f16(k: Code, x: Reg) -> Reg:
    if _converts_f16(k):
        return k.convert("fpext", k.retyped(x, _half_type(x)), F32)
    bits = k.convert("zext", x, U32)
    size = (bits & 0x7FFF) << 13
    # The product moves the exponent, and normalises subnormal numbers.
    finite = k.bitcast(k.bitcast(size, F32) * 2.0**112, U32)
    magnitude = k.select(size >= 0x7C00 << 13, size | 0x7F800000, finite)
    return k.bitcast(magnitude | ((bits & 0x8000) << 16), F32)


def _to_f16(k: Code, x: Reg) -> Reg:
    if _converts_f16(k):
        half = k.pure(U16, x.lanes, f"fptrunc {x} to {_half_type(x)}", x)
        return k.pure(F16, x.lanes, f"bitcast {_half_type(x)} {half.name} to {half.type}", half)
    size = k.intrinsic("fabs", x)
    bits = k.bitcast(size, U32)
    normal = (bits + ((bits >> 13) & 1) + (0xFFF - (112 << 23))) >> 13
    subnormal = k.bitcast(size + 0.5, U32) - 0x3F000000
    magnitude = k.select(size < 2.0**-14, subnormal, k.minimum(normal, 0x7C00))
    sign = (k.bitcast(x, U32) >> 16) & 0x8000
    return k.convert("trunc", k.select(x.differs(x), 0x7E00, magnitude) | sign, F16)
