"""Rounding to a grid, and the instructions that sum several narrow products in each lane."""

from __future__ import annotations

import numpy as np

from tensorkiln.backends.cpu.codegen.casts import cast
from tensorkiln.backends.cpu.codegen.code import Code
from tensorkiln.backends.cpu.codegen.elementary import ROUNDER, ROUNDER_BITS
from tensorkiln.backends.cpu.codegen.function import Reg, type_text
from tensorkiln.ir.types import F32, I8, I16, I32, U8, U32, DType

# By the dtype of the left side and the bits in a vector: features that are needed, and the name.
_INSTRUCTIONS: dict[tuple[DType, int], list[tuple[tuple[str, ...], str]]] = {
    (I16, 128): [(("sse2",), "x86.sse2.pmadd.wd"), (("simd128",), "wasm.dot")],
    (I16, 256): [(("avx2",), "x86.avx2.pmadd.wd")],
    (I16, 512): [(("avx512bw",), "x86.avx512.pmaddw.d.512")],
    (I8, 128): [(("dotprod",), "aarch64.neon.sdot.v4i32.v16i8")],
    (U8, 512): [(("avx512vnni",), "x86.avx512.vpdpbusd.512")],
    **{
        (U8, bits): [
            (features, f"x86.avx512.vpdpbusd.{bits}")
            for features in (("avxvnni",), ("avx512vnni", "avx512vl"))
        ]
        for bits in (128, 256)
    },
}
_BYTE_PAIRS = {
    128: ("ssse3", "ssse3.pmadd.ub.sw.128"),
    256: ("avx2", "avx2.pmadd.ub.sw"),
    512: ("avx512bw", "avx512.pmaddubs.w.512"),
}
# By the bits in a vector: the feature, the conversion, and both ends of the packing names.
_PACKING = {
    128: ("sse2", "sse2.cvtps2dq", "sse2", ".128"),
    256: ("avx2", "avx.cvt.ps2dq.256", "avx2", ""),
    512: ("avx512bw", "avx512.mask.cvtps2dq.512", "avx512", ".512"),
}


def rounded(k: Code, x: Reg, low: Reg, high: Reg, offset: Reg, dtype: DType) -> Reg:
    """The bounds are whole numbers of at most 17 bits. NaN gives `low`."""
    if dtype.itemsize == 1 and _packs(k, x, low, offset, dtype):
        return _packed_bytes(k, k.minimum(x, high), int(offset.number or 0), dtype)
    above = k.select(x > low, x, low)
    shifted = k.select(above < high, above, high) + ROUNDER
    if dtype == F32:
        return shifted - (ROUNDER - cast(k, offset, F32))
    whole = k.bitcast(shifted, I32) - (ROUNDER_BITS - offset)
    # That nothing is lost lets LLVM use the instructions that pack with saturation.
    return k.convert("trunc nuw" if dtype.kind == "u" else "trunc nsw", whole, dtype)


def _packs(k: Code, x: Reg, low: Reg, offset: Reg, dtype: DType) -> bool:
    """On x86, narrowing saturates, which can stand in for the lower bound."""
    lanes = k.target.lanes()
    if 32 * lanes not in _PACKING or not k.target.has(_PACKING[32 * lanes][0]):
        return False
    if low.number is None or offset.number is None or x.lanes % lanes or x.lanes == lanes:
        return False
    return bool(low.number + offset.number == np.iinfo(dtype).min)


def _packed_bytes(k: Code, x: Reg, offset: int, dtype: DType) -> Reg:
    lanes = k.target.lanes()
    _, convert, family, suffix = _PACKING[32 * lanes]

    def call(name: str, result: DType, *operands: Reg) -> Reg:
        width = 4 * lanes // result.itemsize
        text = k.external(f"llvm.x86.{name}", type_text(result, width), *operands)
        return k.pure(result, width, text, *operands)

    # NaN and what is too low become the least int32.
    masked = (k.constant(0, I32, lanes), k.constant(-1, I16), k.constant(4, I32)) * (lanes == 16)
    words = [call(convert, I32, part, *masked) for part in k.split(x, lanes)]
    words += words[-1:] * (-len(words) % 4)
    halves = [
        call(f"{family}.packssdw{suffix}", I16, *words[i : i + 2]) for i in range(0, len(words), 2)
    ]
    if offset:
        halves = [k.intrinsic("sadd.sat", half, offset) for half in halves]
    name = f"{family}.pack{'ss' if dtype == I8 else 'us'}wb{suffix}"
    # Each instruction works within 128 bits, which leaves the groups of four in another order.
    order = [4 * piece + vector for vector in range(4) for piece in range(lanes // 4)]
    quads = [
        k.shuffle(k.bitcast(call(name, dtype, *halves[i : i + 2]), I32, lanes), order)
        for i in range(0, len(halves), 2)
    ]
    return k.bitcast(k.joined(quads, x.lanes // 4), dtype, x.lanes)


def add_byte_pairs(k: Code, a: Reg, b: Reg, total: Reg) -> Reg:
    """As `add_products` of uint8, where no sum of two neighbours is beyond 16 bits."""
    feature, name = _BYTE_PAIRS.get(32 * a.lanes, ("", ""))
    if not k.target.has(feature):
        return add_products(k, U8, a, b, total)
    parts = [k.bitcast(x, U8, 4 * a.lanes) for x in (a, b)]
    call = k.external(f"llvm.x86.{name}", type_text(I16, 2 * a.lanes), *parts)
    pairs = k.pure(I16, 2 * a.lanes, call, *parts)
    ones = k.constant(0x10001, U32, a.lanes)
    return add_products(k, I16, k.bitcast(pairs, U32, a.lanes), ones, total)


def add_products(k: Code, dtype: DType, a: Reg, b: Reg, total: Reg) -> Reg:
    """Each 32-bit lane of `a` holds several of `dtype`; those of `b` are as wide, and signed."""
    bits = 32 * a.lanes
    for features, name in _INSTRUCTIONS.get((dtype, bits), ()):
        if all(map(k.target.has, features)):
            parts = [k.bitcast(x, dtype, bits // (8 * dtype.itemsize)) for x in (a, b)]
            operands = parts if dtype == I16 else [total, *parts]
            call = k.external(f"llvm.{name}", total.type, *operands)
            result = k.pure(I32, a.lanes, call, *operands)
            return total + result if dtype == I16 else result
    if bits > 128:
        halves = zip(*(k.split(x, a.lanes // 2) for x in (a, b, total)), strict=True)
        return k.joined([add_products(k, dtype, *half) for half in halves])
    width = 8 * dtype.itemsize
    for shift in range(0, 32, width):
        left = k.bitcast(a, U32 if dtype == U8 else I32) << shift >> (32 - width)
        total = total + k.bitcast(left, I32) * (k.bitcast(b, I32) << shift >> (32 - width))
    return total
