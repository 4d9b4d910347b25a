"""Recognising GELU and softmax from the pieces that exporters write."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from typing import TypeAlias

from tensorkiln import ops
from tensorkiln.ir import Op, Value
from tensorkiln.ir.types import FLOATS
from tensorkiln.ops import Builder
from tensorkiln.passes.matching import either_order, reduction_behind, rounds_to, scalar
from tensorkiln.rewrite import Rules

rules = Rules()

# Coefficients, by the powers of an input and of the gate that is computed from it.
Polynomial: TypeAlias = dict[tuple[int, int], float]

_ARITHMETIC = (ops.add, ops.sub, ops.mul, ops.div, ops.neg, ops.pow_)
_DEPTH = 6
_ROOT = math.sqrt(2 / math.pi)
_GATE_INPUTS = {
    ops.erf: {(1, 0): math.sqrt(0.5)},
    ops.tanh: {(1, 0): _ROOT, (3, 0): 0.044715 * _ROOT},
}


def _ingredients(value: Value) -> list[Value]:
    """What a few steps of arithmetic make `value` from, nearest first."""
    found, frontier = {value: None}, [value]
    for _ in range(_DEPTH):
        producers = (x.producer(*_ARITHMETIC) for x in frontier)
        frontier = [x for op in producers if op for x in op.operands if x not in found]
        found.update(dict.fromkeys(frontier))
    return [x for x in found if x.constant is None]


def _times(p: Polynomial, q: Polynomial) -> Polynomial:
    result: Polynomial = defaultdict(float)
    for ((i, j), a), ((k, m), c) in itertools.product(p.items(), q.items()):
        result[i + k, j + m] += a * c
    return result


def _expand(value: Value, x: Value, gate: Value, depth: int = _DEPTH) -> Polynomial | None:
    """`value` in terms of `x` and `gate`. Terms that cancel stay, since infinities would not."""
    if value in (x, gate):
        return {(1, 0) if value is x else (0, 1): 1.0}
    if (number := scalar(value)) is not None:
        return {(0, 0): number}
    op = value.producer(*_ARITHMETIC)
    if op is None or not depth or (p := _expand(op.operands[0], x, gate, depth - 1)) is None:
        return None
    if op.kind is ops.neg:
        return _times(p, {(0, 0): -1})
    number = scalar(op.operands[1])
    if op.kind is ops.div:
        return _times(p, {(0, 0): 1 / number}) if number else None
    if op.kind is ops.pow_:
        return _times(p, _times(p, p)) if number == 3 else None
    if (q := _expand(op.operands[1], x, gate, depth - 1)) is None:
        return None
    if op.kind is ops.mul:
        return _times(p, q)
    sign = 1 if op.kind is ops.add else -1
    return {powers: p.get(powers, 0) + sign * q.get(powers, 0) for powers in p.keys() | q.keys()}


def _expands_to(value: Value, x: Value, gate: Value, wanted: Polynomial) -> bool:
    found = _expand(value, x, gate)
    if found is None or found.keys() != wanted.keys():
        return False
    return all(rounds_to(found[powers], wanted[powers], x.dtype) for powers in wanted)


@rules.rule(ops.mul, ops.div, ops.add)
def recognise_gelu(op: Op, b: Builder) -> Value | None:
    """Any arithmetic that multiplies out to `x/2 + x/2 * gate`."""
    for gate in _ingredients(op.result):
        if (function := gate.producer(*_GATE_INPUTS)) is None:
            continue
        (argument,) = function.operands
        # Both gates are odd, and JAX writes erfc(-u) for 1 + erf(u).
        for x, sign in itertools.product(_ingredients(argument), (1, -1)):
            inner = _times(_GATE_INPUTS[function.kind], {(0, 0): sign})
            outer = {(1, 0): 0.5, (1, 1): 0.5 * sign}
            if _expands_to(argument, x, gate, inner) and _expands_to(op.result, x, gate, outer):
                return b.emit(ops.gelu, x, approximate=function.kind is ops.tanh)
    return None


def _reduced(value: Value, combine: str, x: Value) -> tuple[int, ...] | None:
    """The axes, if `value` is that reduction of `x`, lined up with `x`."""
    op = reduction_behind(value, ops.reduce)
    return op.axes if op and op.combine == combine and op.operands[0] is x else None


def _shifted_by_maximum(value: Value, axes: tuple[int, ...] | None) -> Value | None:
    """Without this shift the pieces overflow where softmax does not, and are not the same."""
    shift = value.producer(ops.sub)
    if shift is None or axes is None or value.dtype not in FLOATS:
        return None
    x, largest = shift.operands
    return x if _reduced(largest, "max", x) == axes else None


@rules.rule(ops.div, ops.mul)
def recognise_softmax(op: Op, b: Builder) -> Value | None:
    quotients = [(op.operands[0], op.operands[1])]
    if op.kind is ops.mul:
        inverses = ((x, y.producer(ops.div)) for x, y in either_order(op))
        quotients = [(x, y.operands[1]) for x, y in inverses if y and scalar(y.operands[0]) == 1]
    for weights, total in quotients:
        if exp := weights.producer(ops.exp):
            axes = _reduced(total, "sum", weights)
            if x := _shifted_by_maximum(exp.operands[0], axes):
                return b.emit(ops.softmax, x, axes=axes)
    return None


@rules.rule(ops.sub)
def recognise_log_softmax(op: Op, b: Builder) -> Value | None:
    shifted, log = op.operands[0], op.operands[1].producer(ops.log)
    total = reduction_behind(log.operands[0], ops.reduce) if log else None
    exp = total.operands[0].producer(ops.exp) if total and total.combine == "sum" else None
    if total is None or exp is None or exp.operands[0] is not shifted:
        return None
    x = _shifted_by_maximum(shifted, total.axes)
    return b.emit(ops.log_softmax, x, axes=total.axes) if x else None


@rules.rule(ops.softmax, ops.log_softmax)
def drop_shift_by_maximum(op: Op, b: Builder) -> Value | None:
    x = _shifted_by_maximum(op.operands[0], op.axes)
    return b.emit(op.kind, x, **op.attrs) if x else None
