"""Symbolic sizes as int32 tensors, computed from SHAPE."""

from __future__ import annotations

import functools
import itertools
from typing import TYPE_CHECKING

import numpy as np

from tensorkiln.formats.tflite.writing.graph import MISSING
from tensorkiln.ir import Dim, Op, Symbol, TensorType, Value, dims
from tensorkiln.ir.dims import Atom, Compound, Expr
from tensorkiln.ir.types import I32, I64
from tensorkiln.ops.sources import wrapped

if TYPE_CHECKING:
    from tensorkiln.formats.tflite.writing.lowering import Lowering

SIZE = TensorType(I32, (1,))
# No tensor is longer, so a larger number can only mean "to the end". Two of them add up safely.
LARGEST = 2**30 - 1
_BASE = LARGEST + 1


def vector(b: Lowering, sizes: tuple[Dim, ...]) -> Value:
    if not dims.symbols(*sizes):
        return b.constant(np.clip(np.array(sizes, object), -LARGEST, LARGEST), I32)
    if sizes not in b.made:
        b.made[sizes] = _computed(b, sizes)
    value: Value = b.made[sizes]
    return value


def contents(b: Lowering, op: Op) -> Value:
    """The result of a `sizes` op, whose numbers may not fit in int32."""
    if op not in b.made:
        b.made[op] = b.reshape(b.cast(_exact(b, op.values), op.dtype), op.shape)
    result: Value = b.made[op]
    return result


def _split(size: Dim) -> tuple[Dim, Dim]:
    """`high` and `low` for `high * _BASE + low`, where `low` has no huge coefficient."""
    huge = {factors: n for factors, n in dims.terms(size).items() if abs(n) > LARGEST}
    high = dims.from_terms({factors: (n + _BASE // 2) // _BASE for factors, n in huge.items()})
    return high, size - high * _BASE


def _exact(b: Lowering, sizes: tuple[Dim, ...]) -> Value:
    if not dims.symbols(*sizes):
        return b.constant([wrapped(dims.evaluate(size, {}), I64) for size in sizes], I64)
    highs, lows = zip(*map(_split, sizes), strict=True)
    small = vector(b, lows)
    value = b.alias(small, TensorType(I32, small.shape))
    if all(high == 0 for high in highs):
        return value
    return b.add(b.cast(value, I64), b.mul(b.cast(_exact(b, highs), I64), _BASE))


def _computed(b: Lowering, sizes: tuple[Dim, ...]) -> Value:
    if len(sizes) == 1:
        assert isinstance(sizes[0], Expr)
        return _polynomial(b, sizes[0])
    parts = []
    for fixed, run in itertools.groupby(sizes, lambda size: isinstance(size, int)):
        own = tuple(run)
        parts += [vector(b, own)] if fixed else [vector(b, (size,)) for size in own]
    return b.op("CONCATENATION", TensorType(I32, (len(sizes),)), *parts, axis=0)


def _binary(b: Lowering, name: str, left: Dim, right: Dim) -> Value:
    return b.op(name, SIZE, vector(b, (left,)), vector(b, (right,)))


def _polynomial(b: Lowering, size: Expr) -> Value:
    if atom := dims.as_atom(size):
        return _atom(b, atom)
    # Huge numbers may cancel, as in a choice between "to the end" and a size. Clipped, they do not.
    if sum(abs(count) > LARGEST for count in size.terms.values()) > 1:
        high, low = _split(size)
        far = _binary(b, "MUL", dims.clamp(high, -1, 1), LARGEST)
        total = b.op("ADD", SIZE, far, vector(b, (low,)))
        at_most = b.op("MINIMUM", SIZE, total, vector(b, (LARGEST,)))
        return b.op("MAXIMUM", SIZE, at_most, vector(b, (-LARGEST,)))
    *rest, (factors, count) = size.terms.items()
    if rest:
        return _binary(b, "ADD", dims.from_terms(dict(rest)), dims.from_terms({factors: count}))
    if count != 1:
        return _binary(b, "MUL", dims.from_terms({factors: 1}), count)
    vectors = [vector(b, (factor.dim,)) for factor in factors]
    return functools.reduce(lambda x, y: b.op("MUL", SIZE, x, y), vectors)


def _atom(b: Lowering, atom: Atom) -> Value:
    if isinstance(atom, Symbol):
        return _symbol(b, atom)
    assert isinstance(atom, Compound)
    if atom.kind != "div":
        return _binary(b, f"{atom.kind.upper()}IMUM", atom.left, atom.right)
    # As in the IR, dividing by a size of zero must not fail.
    divisor = dims.maximum(atom.right, 1) if dims.at_least(atom.right, 0) else atom.right
    return _binary(b, "FLOOR_DIV", atom.left, divisor)


def _symbol(b: Lowering, symbol: Symbol) -> Value:
    if symbol not in b.made:
        return b.op(MISSING, SIZE, reason=f"no tensor's shape gives the size {symbol.name}")
    holder, axis = b.made[symbol]
    if (key := ("SHAPE", holder)) not in b.made:
        b.made[key] = b.op("SHAPE", TensorType(I32, (holder.rank,)), holder, out_type="INT32")
    ranges = (vector(b, (n,)) for n in (axis, axis + 1, 1))
    return b.op("STRIDED_SLICE", SIZE, b.made[key], *ranges)
