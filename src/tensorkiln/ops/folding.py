"""Evaluating an op while a graph is built, on constants or on symbolic sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from tensorkiln.errors import RunError
from tensorkiln.ir import Array, Dim, Op, OpKind, TensorType, Value, dims
from tensorkiln.ir.traverse import symbols_in
from tensorkiln.ir.types import BOOL, I32, I64
from tensorkiln.ops import elementwise as ew, indexing, movement, reduction, sources

# A result up to this many elements is always worth storing.
SMALL = 1024
# Without this bound, thirty ops that each join a constant to itself would fill any memory.
_MOST_GROWTH = 2**22
_MOST_EXTREMES = 4
_FEW = 16
_SYMBOLIC_DTYPES = (I64, I32, BOOL)

Fold = tuple[Op, list[Array]]
_folds: ContextVar[list[Fold] | None] = ContextVar("folds", default=None)


@contextmanager
def recorded_folds() -> Iterator[list[Fold]]:
    """The ops that are folded meanwhile, with their results: where each constant came from."""
    outer = _folds.get()
    folds = [] if outer is None else outer
    token = _folds.set(folds)
    try:
        yield folds
    finally:
        _folds.reset(token)


def run_primitive(op: Op, arrays: Sequence[Any]) -> list[Any]:
    """The op's meaning, with tensors in their declared dtypes."""
    assert op.kind.evaluate is not None
    with np.errstate(all="ignore"):
        results = op.kind.evaluate(op, *arrays)
        if len(op.results) == 1 and not (
            isinstance(results, (list, tuple)) and isinstance(op.result.type, TensorType)
        ):
            results = [results]
        return [
            np.asarray(result, value.dtype) if isinstance(value.type, TensorType) else result
            for value, result in zip(op.results, results, strict=True)
        ]


def worth_folding(op: Op) -> bool:
    """Whether the results are fixed tensors, and not far larger than what they are made from."""
    if op.effect or op.defines or op.regions or op.kind is sources.constant:
        return False
    if any(value.constant is None for value in op.operands):
        return False
    if not all(isinstance(value.type, TensorType) for value in op.results):
        return False
    made = dims.total(value.size for value in op.results)
    if not isinstance(made, int) or any(symbols_in(tuple(op.attrs.values()))):
        return False
    used, held = (dims.total(x.size for x in side) for side in (op.operands, set(op.operands)))
    return dims.at_least(dims.minimum(SMALL + 2 * used, held + _MOST_GROWTH), made)


def fold_constants(op: Op) -> list[Array] | None:
    if op.kind.evaluate is None or not worth_folding(op):
        return None
    try:
        arrays = run_primitive(op, [value.constant for value in op.operands])
    except RunError:
        return None  # It may sit in a branch that is never taken.
    record_fold(op, arrays)
    return arrays


def record_fold(op: Op, arrays: list[Array]) -> None:
    if (folds := _folds.get()) is not None:
        folds.append((op, arrays))


def symbolic_contents(value: Value) -> Array | None:
    """The elements of a small integer or bool tensor as an array of dimensions, if known."""
    if op := value.producer(sources.sizes):
        return np.array(op.values, object).reshape(op.shape)
    array = value.constant
    if array is None or array.size > SMALL or array.dtype not in _SYMBOLIC_DTYPES:
        return None
    return array.astype(I64).astype(object)


def _truncating_div(a: Dim, b: Dim) -> Dim | None:
    if not isinstance(b, int) or b > 0:
        if dims.at_least(a, 0) and dims.at_least(b, 0):
            return a // b
        if dims.at_least(b, 1):
            return dims.maximum(a, 0) // b - dims.maximum(-a, 0) // b
    return None


def _remainder(a: Dim, b: Dim) -> Dim | None:
    quotient = _truncating_div(a, b)
    return None if quotient is None else a - quotient * b


_ON_INTEGERS: dict[OpKind, Callable[..., Dim | None]] = {
    ew.add: lambda a, b: a + b,
    ew.sub: lambda a, b: a - b,
    ew.mul: lambda a, b: a * b,
    ew.neg: lambda a: -a,
    ew.abs_: lambda a: dims.maximum(a, -a),
    ew.div: _truncating_div,
    ew.rem: _remainder,
    ew.maximum: dims.maximum,
    ew.minimum: dims.minimum,
    ew.equal: dims.equal,
    ew.not_equal: lambda a, b: 1 - dims.equal(a, b),
    ew.less: dims.less,
    ew.less_equal: lambda a, b: 1 - dims.less(b, a),
    ew.select: dims.choose,
}
_ON_BOOLS: dict[OpKind, Callable[..., Dim | None]] = _ON_INTEGERS | {
    ew.not_: lambda a: 1 - a,
    ew.and_: dims.minimum,
    ew.or_: dims.maximum,
    ew.xor: lambda a, b: 1 - dims.equal(a, b),
}
MOVES = (
    movement.reshape,
    movement.transpose,
    movement.broadcast,
    movement.slice_,
    movement.concat,
)


def fold_sizes(op: Op) -> Array | None:
    """The result as an array of dimensions, if the op is arithmetic on shapes."""
    if len(op.results) != 1 or not any(value.producer(sources.sizes) for value in op.operands):
        return None
    if not isinstance(op.result.type, TensorType) or op.result.dtype not in _SYMBOLIC_DTYPES:
        return None
    if not dims.at_least(SMALL, op.result.size) or any(symbols_in(tuple(op.attrs.values()))):
        return None
    arrays = [array for array in map(symbolic_contents, op.operands) if array is not None]
    if len(arrays) != len(op.operands):
        return None
    return symbolic_result(op, arrays)


def is_size_formula(op: Op, *, signed: bool) -> bool:
    """Whether the op only selects from, or if `signed` does sums on, a few integers."""
    kinds = (*MOVES, indexing.gather, ew.cast)
    arithmetic = (ew.add, ew.sub, ew.mul, ew.neg, ew.maximum, ew.minimum, ew.div)
    if op.kind not in kinds and not (signed and op.kind in arithmetic):
        return False
    if op.kind in (indexing.gather, ew.div) and op.operands[1].constant is None:
        return False
    few = all(x.dtype in (I64, I32) and dims.at_least(_FEW, x.size) for x in op.operands)
    fixed = not any(symbols_in((tuple(op.attrs.values()), tuple(x.type for x in op.operands))))
    return few and fixed and op.result.dtype in (I64, I32)


def symbolic_result(op: Op, arrays: list[Array]) -> Array | None:
    """The op applied to arrays of dimensions, if it has a meaning for them."""
    result = _symbolic_result(op, arrays)
    if result is None:
        return None
    contents = np.array(result, object)
    if any(item is None for item in contents.flat):
        return None
    # Numbers wrap around as they would in a tensor. Symbolic sizes are taken to fit.
    items = [
        sources.wrapped(x, op.result.dtype) if isinstance(x, int) else x for x in contents.flat
    ]
    return np.array(items, object).reshape(contents.shape)


def _symbolic_result(op: Op, arrays: list[Array]) -> Any:
    rules = _ON_BOOLS if op.result.dtype == BOOL else _ON_INTEGERS
    # Proving the sign of a formula takes time that is exponential in its minima and maxima.
    if op.kind is ew.abs_ and any(_extremes(item) > _MOST_EXTREMES for item in arrays[0].flat):
        return None
    if op.kind in rules:
        return np.frompyfunc(rules[op.kind], len(arrays), 1)(*arrays)
    if op.kind is ew.cast and op.dtype == BOOL:
        return np.frompyfunc(rules[ew.not_equal], 2, 1)(arrays[0], 0)
    if op.kind is ew.cast:
        return arrays[0]
    if op.kind in MOVES and op.kind.evaluate:
        return op.kind.evaluate(op, *arrays)
    if op.kind is indexing.gather and (indices := op.operands[1].constant) is not None:
        size = arrays[0].shape[op.axis]
        inside = ((indices >= -size) & (indices < size)).all()
        return np.take(arrays[0], indices, op.axis) if inside else None
    if op.kind is reduction.reduce and arrays[0].size and len(op.axes) == 1:
        combine = np.frompyfunc(rules[reduction.COMBINING_OPS[op.combine]], 2, 1)
        return combine.reduce(arrays[0], op.axes[0], keepdims=op.keepdims)
    return None


def _extremes(item: Dim) -> int:
    return sum(map(str(item).count, ("min(", "max(")))
