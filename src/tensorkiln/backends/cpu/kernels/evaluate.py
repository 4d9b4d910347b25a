"""Vector code for a formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln import ops
from tensorkiln.backends.cpu.codegen import indices
from tensorkiln.backends.cpu.codegen.arithmetic import COMBINERS, RULES
from tensorkiln.backends.cpu.codegen.casts import cast
from tensorkiln.backends.cpu.codegen.code import Lanes
from tensorkiln.backends.cpu.codegen.function import Index, Reg
from tensorkiln.backends.cpu.kernels.kernel import Kernel
from tensorkiln.backends.cpu.kernels.vector_axis import has_variables, reduction_axis
from tensorkiln.backends.cpu.plan.formula import (
    ACCUMULATED,
    Accumulator,
    Apply,
    Assignment,
    Formula,
    Literal,
    Load,
    Lookup,
    Loop,
    Position,
    Reduce,
    lane_stride,
    parts,
)
from tensorkiln.ir import Symbol, dims
from tensorkiln.ir.types import I64, INTEGERS, U64
from tensorkiln.ops.reduction import identity

# A long float sum is taken in runs of this many steps, or its error would grow with its length.
_SUM_RUN = 256
_WIDEST_SHUFFLED_STRIDE = 4
_LONGEST_UNROLLED = 4


def vector_loop(
    k: Kernel,
    start: Index,
    stop: Index,
    width: int,
    body: Callable[[Reg, Lanes], None],
    carry: list[Reg] | None = None,
) -> None:
    """Covers the range with vectors of `width`, then one narrower or several masked ones."""
    first, length = k.reg(start), k.reg(stop) - start
    if length.number is not None:
        rest = int(length.number) % width
        if length.number >= width:
            with k.loop(first, first + (int(length.number) - rest), width, carry) as i:
                body(i, Lanes(width))
        if rest:
            body(first + (int(length.number) - rest), Lanes(rest))
        return
    end = first + k.quotient(k.maximum(length, 0), width) * width
    with k.loop(first, end, width, carry) as i:
        body(i, Lanes(width))
    narrow = min(width, k.target.lanes())
    if width > 1:
        with k.loop(end, stop, narrow, carry) as i:
            body(i, k.first_lanes(narrow, stop - i))


class Evaluator:
    """Evaluates formulas where the kernel's variables now stand, and for `lanes` steps of `along`.

    What does not depend on `along` is a scalar.
    """

    def __init__(
        self,
        k: Kernel,
        along: Symbol | None = None,
        lanes: Lanes | None = None,
        known: dict[Formula | Lookup, Reg] | None = None,
        accumulator: Reg | None = None,
    ) -> None:
        self.k, self.along, self.lanes = k, along, lanes or Lanes()
        self.known, self.accumulator = dict(known or {}), accumulator

    def inner(self) -> Evaluator:
        """For the body of a loop: it knows what this one does, and keeps its findings."""
        return Evaluator(self.k, self.along, self.lanes, self.known)

    def across(self, along: Symbol, first: Reg, lanes: Lanes) -> Evaluator:
        self.k.variables[along] = first
        return Evaluator(self.k, along, lanes, self.known)

    def hoist(self, formula: Formula, loops: Sequence[Loop]) -> None:
        """Evaluates, before `loops` begin, each part that none of them changes."""
        seen: set[Formula] = set()

        def visit(part: Formula, moving: frozenset[Symbol]) -> None:
            if part in seen or part in self.known:
                return
            seen.add(part)
            if moving.isdisjoint(part.variables):
                self.value(part)
                return
            if isinstance(part, Reduce):
                moving |= {*part.fixed, *(loop.variable for loop in part.loops)}
            for inner in parts(part):
                visit(inner, moving)
            for lookup in part.lookups:
                if moving.isdisjoint(lookup.index.variables):
                    self._looked_up(lookup)

        moving = frozenset([ACCUMULATED, *(loop.variable for loop in loops)])
        if isinstance(formula, Assignment):
            for part in (*parts(formula.place), formula.value):
                visit(part, moving)
        else:
            visit(formula, moving)

    def value(self, formula: Formula) -> Reg:
        if formula not in self.known:
            for lookup in formula.lookups:
                self._looked_up(lookup)
            self.known[formula] = self._compute(formula)
        return self.known[formula]

    def assign(self, assignment: Assignment) -> None:
        self.store(assignment.place, self.value(assignment.value))

    def _compute(self, formula: Formula) -> Reg:
        if isinstance(formula, Apply):
            return self._apply(formula)
        if isinstance(formula, Load):
            return self._load(formula)
        if isinstance(formula, Literal):
            return self.k.constant(formula.number, formula.dtype)
        if isinstance(formula, Position):
            return indices.index(self.k, formula.dim, self._every_lane)
        if isinstance(formula, Reduce):
            return self._reduce(formula)
        if isinstance(formula, Accumulator):
            assert self.accumulator is not None
            return self.accumulator
        return self.value(formula.operands[0])

    def _apply(self, formula: Apply) -> Reg:
        k, kind = self.k, formula.kind
        operands = [self.value(operand) for operand in formula.operands]
        if kind in (ops.div, ops.rem) and formula.dtype in INTEGERS and not operands[1].number:
            with k.when(k.any(self._existing(operands[1].equals(0)))):
                k.fail("division", formula.label)
        return RULES[kind](k, *operands, **formula.attrs)

    def _existing(self, condition: Reg) -> Reg:
        mask = self.lanes.mask
        return condition if mask is None or condition.lanes == 1 else condition & mask

    # Indices.

    def _first_lane(self, symbol: Symbol) -> Reg:
        return self._looked_up(symbol) if isinstance(symbol, Lookup) else self.k.resolve(symbol)

    def _every_lane(self, symbol: Symbol) -> Reg:
        first = self._first_lane(symbol)
        return first + self.k.count_up(self.lanes.width) if symbol == self.along else first

    def _looked_up(self, lookup: Lookup) -> Reg:
        if lookup not in self.known:
            assert lookup.limit is not None
            k, size = self.k, self.k.index(lookup.limit)
            given = self.value(lookup.index)
            index = cast(k, k.minimum(given, 2**63 - 1) if given.dtype == U64 else given, I64)
            wrong = self._existing((index < -size) | (index >= size))
            with k.when(k.any(wrong)):
                ranked = k.select(wrong, index, -(2**63))
                k.fail("index", lookup.label, k.fold_lanes(ranked, k.maximum), size)
            self.known[lookup] = k.select(index < 0, index + size, index)
        return self.known[lookup]

    # Memory.

    def _step(self, place: Load) -> int | None:
        """The distance between lanes in memory, where it is one known number."""
        if self.along not in place.variables or self.lanes.width == 1:
            return 0
        assert self.along is not None
        step = lane_stride(place, self.along)
        return step if isinstance(step, int) else None

    def _load(self, place: Load) -> Reg:
        k, (width, mask), step = self.k, self.lanes, self._step(place)
        if step is None or (mask is not None and step not in (0, 1)):
            return k.load(
                k.address(place.buffer, place.offset, self._every_lane), place.dtype, self.lanes
            )
        pointer = k.address(place.buffer, place.offset, self._first_lane)
        if step in (0, 1):
            return k.load(pointer, place.dtype, self.lanes if step else 1)
        if abs(step) > _WIDEST_SHUFFLED_STRIDE:
            return k.vector([k.load(pointer, place.dtype, 1, lane * step) for lane in range(width)])
        lowest = min(0, (width - 1) * step)
        span = k.load(pointer, place.dtype, (width - 1) * abs(step) + 1, lowest)
        return k.shuffle(span, [lane * step - lowest for lane in range(width)])

    def store(self, place: Load, value: Reg) -> None:
        k, (width, mask), step = self.k, self.lanes, self._step(place)
        value = k.splat(value, width)
        if step is None or (mask is not None and step != 1):
            k.store(value, k.address(place.buffer, place.offset, self._every_lane), mask=mask)
            return
        pointer = k.address(place.buffer, place.offset, self._first_lane)
        if step == 1:
            k.store(value, pointer, mask=mask)
            return
        for lane in range(width):
            k.store(k.lane(value, lane), pointer, lane * step)

    # Reductions.

    def _reduce(self, formula: Reduce) -> Reg:
        self.k.fix(formula.fixed)
        if self.along in formula.variables and self.lanes.width > 1:
            return self._reduce_loops(formula, formula.loops, None)
        scalar = Evaluator(self.k, known=self.known)
        along = reduction_axis(self.k, formula)
        loops = [loop for loop in formula.loops if loop is not along]
        total = scalar._reduce_loops(formula, loops, along)
        return self.k.fold_lanes(total, lambda a, b: COMBINERS[formula.combine](self.k, a, b))

    def _reduce_loops(self, formula: Reduce, loops: Sequence[Loop], along: Loop | None) -> Reg:
        """The total over `loops`, and then over `along`, whose lanes are left apart."""
        k, combine = self.k, COMBINERS[formula.combine]
        width = self.lanes.width if along is None else _reduction_width(k, along)
        start_value = identity(formula.combine, formula.dtype)
        nothing = k.constant(start_value, formula.dtype, width)
        if not loops and along is None:
            return k.splat(self.value(formula.body), width)
        loop = loops[0] if loops else along
        assert loop is not None
        if not has_variables(loop):
            self.hoist(formula.body, [*loops, along] if along else loops)

        def run(start: Index, stop: Index) -> Reg:
            total = [nothing]

            def add_vector(first: Reg, lanes: Lanes) -> None:
                items = self.across(loop.variable, first, lanes).value(formula.body)
                total[0] = combine(k, total[0], k.filled(items, lanes, start_value, width))

            def add_step(i: Reg) -> None:
                k.variables[loop.variable] = i
                total[0] = combine(
                    k, total[0], self.inner()._reduce_loops(formula, loops[1:], along)
                )

            if not loops:
                vector_loop(k, start, stop, width, add_vector, total)
            elif loop.start == 0 and isinstance(loop.stop, int) and loop.stop <= _LONGEST_UNROLLED:
                for number in range(loop.stop):
                    add_step(k.constant(number))
            else:
                with k.loop(start, stop, carry=total) as i:
                    add_step(i)
            return total[0]

        start, stop, span = (
            k.index(loop.start),
            k.index(loop.stop),
            _SUM_RUN * (1 if loops else width),
        )
        if formula.combine != "sum" or formula.dtype.kind != "f" or dims.at_least(span, loop.stop):
            return run(start, stop)
        totals = [nothing]
        with k.loop(start, stop, span, totals) as first:
            totals[0] = totals[0] + run(first, k.minimum(first + span, stop))
        return totals[0]


def _reduction_width(k: Kernel, along: Loop) -> int:
    """Several vectors at once hide the latency of the additions."""
    lanes = k.target.lanes()
    if isinstance(along.stop, int):
        return min(along.stop, 4 * lanes if along.stop >= 16 * lanes else lanes)
    return 2 * lanes
