"""Following sizes through float arithmetic, as in `int(ceil(float(n) / 4))`, where it is exact."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.onnx.node import Node
from tensorkiln.ir import Array, Dim, Op, Value, dims
from tensorkiln.ir.traverse import symbols_in
from tensorkiln.ir.types import F32, F64
from tensorkiln.ops import folding

# float32 holds every integer up to this, and each of them divided by a power of two.
_EXACT = 2**24
_FINEST = 2**8
_MOST_OPS = 64
_MOST_ELEMENTS = 16


class _Inexact(Exception):
    pass


class _Fractions(NamedTuple):
    """An array of dimensions, over a power of two."""

    tops: Array
    bottom: int


def whole_sizes(node: Node, value: Value, *, truncate: bool = True) -> Array | None:
    """A float tensor's whole parts as dimensions; unless `truncate`, only if that is all of it."""
    tracer = _Tracer()
    try:
        found = tracer.rounded(value, "trunc") if truncate else tracer.exact(value)
    except _Inexact:
        return None
    exact = all(node.assume_at_least(_EXACT, size) for size in tracer.magnitudes)
    return found.tops if exact and found.bottom == 1 else None


def _objects(items: object) -> Array:
    return np.asarray(items, object)


def _round(top: Dim, bottom: Dim, mode: str) -> Dim:
    if mode == "ceil":
        return dims.ceil_div(top, bottom)
    if mode == "floor" or bottom == 1:
        return top // bottom
    return dims.maximum(top, 0) // bottom - dims.maximum(-top, 0) // bottom


class _Tracer:
    def __init__(self) -> None:
        self.magnitudes: list[Dim] = []
        self.visits = 0

    def rounded(self, value: Value, mode: str) -> _Fractions:
        # Rounding a quotient of two exact integers to float32 never carries it across an integer.
        if value.dtype in (F32, F64) and (op := value.producer(ops.div)):
            a, b = map(self.exact, op.operands)
            tops, bottoms = self._bounded(a.tops * b.bottom), self._bounded(b.tops * a.bottom)
            if not all(size != 0 and dims.at_least(size, 0) for size in bottoms.flat):
                raise _Inexact
        else:
            found = self.exact(value)
            tops, bottoms = found.tops, _objects(found.bottom)
        return _Fractions(_objects(np.frompyfunc(_round, 3, 1)(tops, bottoms, mode)), 1)

    def exact(self, value: Value) -> _Fractions:
        self.visits += 1
        if self.visits > _MOST_OPS or not dims.at_least(_MOST_ELEMENTS, value.size):
            raise _Inexact
        if (contents := folding.symbolic_contents(value)) is not None:
            found = _Fractions(contents, 1)
        elif value.op is None or value.dtype not in (F32, F64):
            raise _Inexact
        elif value.constant is not None:
            found = _of_numbers(value.constant)
        else:
            found = self._of_op(value.op)
        if found.bottom > _EXACT:
            raise _Inexact
        return _Fractions(self._bounded(found.tops), found.bottom)

    def _bounded(self, tops: object) -> Array:
        array = _objects(tops)
        self.magnitudes += [dims.maximum(size, -size) for size in array.flat]
        return array

    def _of_op(self, op: Op) -> _Fractions:
        if op.kind in (ops.floor, ops.ceil):
            return self.rounded(op.operands[0], op.kind.name)
        if op.kind is ops.cast:
            return self.exact(op.operands[0])
        if op.kind is ops.mul:
            a, b = map(self.exact, op.operands)
            return _Fractions(a.tops * b.tops, a.bottom * b.bottom)
        if op.kind is ops.div and (divisor := op.operands[1].constant) is not None:
            if not (np.abs(np.frexp(divisor)[0]) == 0.5).all():
                raise _Inexact
            a, b = self.exact(op.operands[0]), _of_numbers(1 / divisor)
            return _Fractions(a.tops * b.tops, a.bottom * b.bottom)
        linear = (ops.add, ops.sub, ops.neg, ops.abs_, ops.maximum, ops.minimum, ops.gather)
        if op.kind not in (*linear, *folding.MOVES) or any(symbols_in(tuple(op.attrs.values()))):
            raise _Inexact
        parts = list(map(self.exact, op.operands[:1] if op.kind is ops.gather else op.operands))
        bottom = max(part.bottom for part in parts)
        arrays = [_objects(part.tops * (bottom // part.bottom)) for part in parts]
        if (tops := folding.symbolic_result(op, arrays)) is None:
            raise _Inexact
        return _Fractions(tops, bottom)


def _of_numbers(array: Array) -> _Fractions:
    if not np.isfinite(array).all():
        raise _Inexact
    ratios = [float(number).as_integer_ratio() for number in np.ravel(array)]
    bottom = max((ratio[1] for ratio in ratios), default=1)
    if bottom > _FINEST:
        raise _Inexact
    return _Fractions(_objects([a * (bottom // b) for a, b in ratios]).reshape(array.shape), bottom)
