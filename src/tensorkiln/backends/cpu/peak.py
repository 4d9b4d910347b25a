"""The most float32 arithmetic that one core can do, by measurement."""

from __future__ import annotations

import ctypes
import time

from tensorkiln.backends.cpu import jit
from tensorkiln.backends.cpu.codegen.code import Code
from tensorkiln.backends.cpu.codegen.function import Unit
from tensorkiln.backends.cpu.target import host_target
from tensorkiln.ir.types import F32, I64

_ROUNDS, _TRIES = 1_000_000, 40


def measure_peak() -> float:
    """FLOP/s of independent multiply-adds on registers; the best of several short runs."""
    target = host_target()
    unit, lanes = Unit(target), target.lanes()
    k = Code(unit, [I64, F32], F32)
    rounds, factor = k.params
    sums = [k.splat(factor + chain, lanes) for chain in range(target.registers * 3 // 4)]
    with k.loop(0, rounds, carry=sums):
        sums[:] = [k.multiply_add(total, factor, factor) for total in sums]
    k.finish(k.fold_lanes(sum(sums[1:], sums[0]), k.maximum))
    unit.define(k, "spin", export=True)
    library = jit.Library([jit.assemble(unit.take_text(), target)], ["spin"])
    spin = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_int64, ctypes.c_float)(library.address("spin"))

    def seconds() -> float:
        start = time.perf_counter()
        spin(_ROUNDS, 0.5)
        return time.perf_counter() - start

    return 2 * _ROUNDS * len(sums) * lanes / min(seconds() for _ in range(_TRIES))
