"""The formula for an element of a value, through every op that is fused into it."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorkiln import ops
from tensorkiln.backends.cpu.codegen import arithmetic
from tensorkiln.backends.cpu.plan.formula import (
    Accumulator,
    Apply,
    Formula,
    Literal,
    Load,
    Lookup,
    Loop,
    Position,
    Reduce,
    Variable,
    all_indices,
    merge_loops,
    stride,
)
from tensorkiln.backends.cpu.plan.peepholes import shortened
from tensorkiln.backends.cpu.plan.storage import View, Weights, dense_strides, reshape_groups
from tensorkiln.ir import Dim, DType, Op, OpKind, Shape, Symbol, Value, dims
from tensorkiln.ir.types import BOOL, HALVES, I64, U16
from tensorkiln.ops.reduction import identity

Place = tuple[Dim, ...]

_INDEX_ARITHMETIC: dict[OpKind, Callable[[Any, Any], Dim]] = {
    ops.add: operator.add,
    ops.sub: operator.sub,
    ops.mul: operator.mul,
    ops.minimum: dims.minimum,
    ops.maximum: dims.maximum,
}
# Larger constants would make index arithmetic overflow where the graph's own would wrap.
_LARGEST_INDEX = 2**31
_LONG_AXIS = 2**24


class Elements:
    """Formulas for one kernel. A value in `stored` is loaded; any other is computed in place."""

    def __init__(self, stored: Mapping[Value, View | Dim], weights: Weights) -> None:
        self._stored, self._weights = stored, weights
        self._known: dict[tuple[Value, Place], Formula] = {}
        self._names = itertools.count()
        self.accumulated: set[Value] = set()

    def loop(self, size: Dim) -> Loop:
        return Loop(Variable(f"#{next(self._names)}", limit=size), size)

    def loops(self, shape: Sequence[Dim]) -> tuple[list[Loop], Place]:
        """A loop for each axis, and the place that they point at."""
        loops = [self.loop(size) for size in shape]
        return loops, tuple(0 if loop.stop == 1 else loop.variable.dim for loop in loops)

    def at(self, value: Value, place: Sequence[Dim]) -> Formula:
        """The value stretches to `place` as an operand of an elementwise op does."""
        key = (value, tuple(0 if n == 1 else i for n, i in zip(value.shape, place, strict=False)))
        if key not in self._known:
            self._known[key] = self._build(*key)
        return self._known[key]

    def _build(self, value: Value, place: Place) -> Formula:
        if value in self.accumulated:
            return Accumulator(value.dtype)
        if (view := self._stored.get(value)) is not None:
            return Load(view.buffer, view.at(place)) if isinstance(view, View) else Position(view)
        assert value.op is not None
        rule = Elements._elementwise if value.op.kind.elementwise else _RULES[value.op.kind]
        return rule(self, value.op, place)

    def view(self, value: Value) -> View | None:
        """The value as a strided view of memory, if it is one."""
        loops, place = self.loops(value.shape)
        load = self.at(value, place)
        if not isinstance(load, Load) or load.lookups:
            return None
        strides = [s for loop in loops if (s := stride(load.offset, loop.variable)) is not None]
        if len(strides) < len(loops):
            return None
        offset = dims.substitute(load.offset, {loop.variable: 0 for loop in loops})
        return View(load.buffer, value.shape, tuple(strides), offset)

    def nest(
        self, shape: Shape, build: Callable[[Place], Formula]
    ) -> tuple[list[Loop], list[Symbol], Formula]:
        """Loops over `shape`, split where that removes divisions and joined where they can be."""
        factors: list[list[Dim]] = [[size] for size in shape]
        while True:
            axes = [self.loops(sizes) for sizes in factors]
            place = tuple(_flatten(at, tuple(n)) for (_, at), n in zip(axes, factors, strict=True))
            formula = build(place)
            indices = all_indices(formula)
            divisors = dict(_divisions(indices))
            finer = [[n for loop in loops for n in _split(loop, divisors)] for loops, _ in axes]
            if finer == factors:
                return *merge_loops([loop for loops, _ in axes for loop in loops], indices), formula
            factors = finer

    def lookup(self, index: Formula, size: Dim, label: str) -> Dim:
        known = _as_dim(index)
        if known is not None and dims.at_least(known, 0) and dims.at_least(size - 1, known):
            return known
        return Lookup(f"#{next(self._names)}", index, size, label).dim

    def coordinates(self, op: Op, place: Place, axes: range) -> list[Dim]:
        """The entry of an n-dimensional gather or scatter at `place`, as indices into `axes`."""
        x, indices = op.operands[:2]
        return [
            self.lookup(self.at(indices, (*place, position)), x.shape[axis], op.label)
            for position, axis in enumerate(axes)
        ]

    def _elementwise(self, op: Op, place: Place) -> Formula:
        operands = [self.at(value, place) for value in op.operands]
        if op.kind in _INDEX_ARITHMETIC and op.result.dtype == I64:
            a, b = map(_as_dim, operands)
            if a is not None and b is not None:
                # Sums and products wrap as the graph's do, but dimensions compare as if none did.
                compares = op.kind in (ops.minimum, ops.maximum)
                if not compares or max(_reach(a), _reach(b)) < 2**63:
                    return Position(_INDEX_ARITHMETIC[op.kind](a, b))
        return shortened(Apply(op.kind, op.result.dtype, operands, op.label, **op.attrs))

    def _constant(self, op: Op, place: Place) -> Formula:
        array = op.value
        if array.size == 1 or (array.size and not any(array.strides)):
            first = array[(slice(1),) * array.ndim].reshape(())
            return Literal(
                (first.view(U16) if array.dtype in HALVES else first).item(), array.dtype
            )
        view = View.dense(self._weights.plain(op, array), array.shape)
        return Load(view.buffer, view.at(place))

    def _sizes(self, op: Op, place: Place) -> Formula:
        flat = Position(_flatten(place, op.shape))

        def among(start: int, stop: int) -> Formula:
            if stop - start <= 1:
                return Position(op.values[start] if op.values else 0)
            middle = (start + stop) // 2
            before = Apply(ops.less, BOOL, [flat, Literal(middle, I64)], op.label)
            halves = among(start, middle), among(middle, stop)
            return Apply(ops.select, I64, [before, *halves], op.label)

        return converted(among(0, len(op.values)), op.dtype)

    def _reshape(self, op: Op, place: Place) -> Formula:
        return self.at(op.operands[0], reshaped_place(place, op.shape, op.operands[0].shape))

    def _transpose(self, op: Op, place: Place) -> Formula:
        return self.at(op.operands[0], [place[op.perm.index(axis)] for axis in range(len(place))])

    def _slice(self, op: Op, place: Place) -> Formula:
        ranges = zip(op.starts, op.steps, place, strict=True)
        return self.at(op.operands[0], [start + step * i for start, step, i in ranges])

    def _gather(self, op: Op, place: Place) -> Formula:
        x, indices = op.operands
        end = op.axis + indices.rank
        picked = self.lookup(self.at(indices, place[op.axis : end]), x.shape[op.axis], op.label)
        return self._picked(x, (*place[: op.axis], picked, *place[end:]))

    def _gather_elements(self, op: Op, place: Place) -> Formula:
        x, indices = op.operands
        picked = self.lookup(self.at(indices, place), x.shape[op.axis], op.label)
        return self._picked(x, (*place[: op.axis], picked, *place[op.axis + 1 :]))

    def _gather_nd(self, op: Op, place: Place) -> Formula:
        x, indices = op.operands
        batch, end = op.batch_axes, indices.rank - 1
        picked = self.coordinates(op, place[:end], range(batch, batch + indices.shape[-1]))
        return self._picked(x, (*place[:batch], *picked, *place[end:]))

    def _picked(self, x: Value, place: Place) -> Formula:
        """An index is checked even where the element turns out not to depend on it."""
        formula = self.at(x, place)
        used = dims.symbols(*all_indices(formula))
        unused = sorted(s for s in dims.symbols(*place) - used if isinstance(s, Lookup))
        return Formula(formula.dtype, [formula], [s.dim for s in unused]) if unused else formula

    def _reduce(self, op: Op, place: Place) -> Formula:
        (x,) = op.operands
        kept = [axis for axis in range(x.rank) if op.keepdims or axis not in op.axes]
        outer = dict(zip(kept, place, strict=True))

        def element(inner: Place) -> Formula:
            at = outer | dict(zip(op.axes, inner, strict=True))
            return self.at(x, [at[axis] for axis in range(x.rank)])

        if x.size == 0:
            return Literal(identity(op.combine, x.dtype), x.dtype)
        return Reduce(op.combine, *self.nest(tuple(x.shape[axis] for axis in op.axes), element))

    def _reduce_window(self, op: Op, place: Place) -> Formula:
        (x,) = op.operands
        if x.size == 0:
            return Literal(identity(op.combine, x.dtype), x.dtype)
        loops, seen = [], []
        for size, i, window, step, dilation, (low, high) in zip(
            x.shape, place, op.window, op.strides, op.dilations, op.pads, strict=True
        ):
            first = i * step - low
            if (window, low, high) == (1, 0, 0):
                seen.append(first)
                continue
            tap = self.loop(window).variable
            start = 0 if low == 0 else dims.maximum(dims.ceil_div(-first, dilation), 0)
            stop = (
                window if high == 0 else dims.minimum(dims.ceil_div(size - first, dilation), window)
            )
            loops.append(Loop(tap, stop, start))
            seen.append(first + tap.dim * dilation)
        return Reduce(op.combine, loops, [], self.at(x, seen))


_RULES: dict[OpKind, Callable[[Elements, Op, Place], Formula]] = {
    ops.constant: Elements._constant,
    ops.sizes: Elements._sizes,
    ops.iota: lambda self, op, place: Position(place[0]),
    ops.reshape: Elements._reshape,
    ops.transpose: Elements._transpose,
    ops.broadcast: lambda self, op, place: self.at(op.operands[0], place),
    ops.slice_: Elements._slice,
    ops.gather: Elements._gather,
    ops.gather_elements: Elements._gather_elements,
    ops.gather_nd: Elements._gather_nd,
    ops.reduce: Elements._reduce,
    ops.reduce_window: Elements._reduce_window,
}


def has_formula(kind: OpKind) -> bool:
    return kind in _RULES or kind in arithmetic.RULES


def converted(formula: Formula, dtype: DType) -> Formula:
    return (
        formula
        if formula.dtype == dtype
        else Apply(ops.cast, dtype, [formula], "cast", dtype=dtype)
    )


def _as_dim(formula: Formula) -> Dim | None:
    if isinstance(formula, Position) and not formula.lookups:
        return formula.dim
    if isinstance(formula, Literal) and abs(formula.number) < _LARGEST_INDEX:
        return int(formula.number)
    return None


def _reach(dim: Dim) -> float:
    """The largest magnitude of `dim`, if each size that has no bound is that of a long axis."""

    def of_atom(atom: dims.Atom) -> float:
        if atom.low >= 0 and atom.high < math.inf:
            return atom.high
        if isinstance(atom, dims.Compound) and atom.kind != "div":
            return max(_reach(atom.left), _reach(atom.right))
        return _LONG_AXIS

    return sum(abs(n) * math.prod(map(of_atom, factors)) for factors, n in dims.terms(dim).items())


def _flatten(place: Sequence[Dim], shape: Shape) -> Dim:
    return dims.total(i * step for i, step in zip(place, dense_strides(shape), strict=True))


def reshaped_place(place: Sequence[Dim], old: Shape, new: Shape) -> Place:
    """Where the element at `place` of a tensor of shape `old` is under the shape `new`."""
    result: list[Dim] = [0] * len(new)
    for before, after in reshape_groups(old, new):
        flat = _flatten([place[axis] for axis in before], tuple(old[axis] for axis in before))
        for axis in reversed(after[1:]):
            flat, result[axis] = flat // new[axis] if new[axis] != 0 else 0, flat
            result[axis] -= flat * new[axis]
        if after:
            result[after[0]] = flat
    return tuple(result)


def _divisions(indices: Sequence[Dim]) -> list[tuple[Symbol, Dim]]:
    """Each variable that is divided, alone, and its divisor."""
    found = []
    for dim in indices:
        for atom in (atom for factors in dims.terms(dim) for atom in factors):
            if isinstance(atom, dims.Compound):
                found += _divisions([atom.left, atom.right])
                if atom.kind == "div" and (variable := dims.as_symbol(atom.left)):
                    found.append((variable, atom.right))
    return found


def _split(loop: Loop, divisors: Mapping[Symbol, Dim]) -> list[Dim]:
    divisor = divisors.get(loop.variable)
    if divisor is None or loop.stop % divisor != 0 or divisor == loop.stop:
        return [loop.stop]
    return [loop.stop // divisor, divisor]
