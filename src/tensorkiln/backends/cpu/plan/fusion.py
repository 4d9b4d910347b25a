"""Which values are stored, and which are computed inside the kernel that reads them.

Going backwards, each value collects the ways in which kernels read it. It is fused if that computes
each of its elements once. A product or convolution whose one reader is elementwise takes that
reader's kernel as its epilogue.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from tensorkiln import ops
from tensorkiln.backends.cpu.layers import WITH_EPILOGUE
from tensorkiln.backends.cpu.plan.elements import has_formula
from tensorkiln.ir import Dim, Op, Region, Value, dims
from tensorkiln.ir.traverse import reads
from tensorkiln.passes.matching import VIEWS
from tensorkiln.rewrite.fuel import has_fuel_for

_SOURCES = (ops.constant, ops.sizes, ops.iota)
_REDUCTIONS = (ops.reduce, ops.reduce_window)
_CHEAP = (ops.add, ops.sub, ops.mul, ops.neg, ops.cast)
# Formulas are built by recursion, and an epilogue's code is repeated for a whole tile.
_DEEPEST = 40
# A reduction is fused with its row only where the rows give threads enough to share.
_FEWEST_ROWS, _SMALL = 8, 1 << 14


class Reading(NamedTuple):
    """One way in which the kernel of `root` reads a value.

    `route` is the last op on the way that changed the place read, or "row" for a value that is
    computed once for each row. The first `aligned` axes are walked by the root's outermost loops.
    """

    root: Value
    route: Op | str | None
    aligned: int
    repeated: bool = False


class Fusion:
    def __init__(
        self,
        region: Region,
        placed: Iterable[Value],
        settled: Collection[Value],
        uses: Counter[Value],
        typical: Callable[[Dim], int],
    ) -> None:
        self.stored = set(placed)
        self._settled = settled
        self.anchors: dict[Value, Op] = {}
        self._uses, self._typical = uses, typical
        self._readings: defaultdict[Value, set[Reading]] = defaultdict(set)
        self._depths: Counter[Value] = Counter()
        self._reducing: set[Value] = set()
        for value in region.results:
            self._copied(value)
        for op in reversed(region.ops):
            if has_formula(op.kind):
                self._visit(op)
            else:
                self._visit_opaque(op)

    def _copied(self, value: Value) -> None:
        if value not in self.stored:
            self._readings[value].add(Reading(Value(value.type), "copy", 0))

    def _visit_opaque(self, op: Op) -> None:
        if not self._anchor(op):
            self.stored.update(op.results)
        for value in reads(op):
            if op.kind is ops.concat:
                self._copied(value)
                continue
            if op.kind is ops.conv and value is not op.operands[0]:
                value = _features_last(value, self.stored)
            while (
                (view := value.producer(*VIEWS)) and _keeps_rows(view) and value not in self.stored
            ):
                value = view.operands[0]
            if not value.producer(*_SOURCES) and value not in self._settled:
                self.stored.add(value)

    def _anchor(self, op: Op) -> bool:
        if (
            op.kind not in WITH_EPILOGUE
            or op.result in self.stored
            or not self._readings[op.result]
        ):
            return False
        (root, route, _, repeated), *others = self._readings[op.result]
        if (
            others
            or route is not None
            or repeated
            or root in self.anchors
            or root in self._reducing
            or not has_fuel_for("fuse_epilogue", op)
        ):
            return False
        self.anchors[root] = op
        return True

    def _visit(self, op: Op) -> None:
        value = op.result
        readings = self._readings[value]
        if value in self.stored or not (self._fuses(op, readings) and self._paid_for(op)):
            self.stored.add(value)
            readings, self._depths[value] = {Reading(value, None, value.rank)}, 0
        for reading in readings:
            if op.kind in _REDUCTIONS:
                self._reducing.add(reading.root)
            for position, operand in enumerate(op.operands):
                self._readings[operand].add(_passed_on(reading, op, position))
                self._depths[operand] = max(self._depths[operand], self._depths[value] + 1)

    def _paid_for(self, op: Op) -> bool:
        free = op.kind in (*_SOURCES, *VIEWS) or op.result in self._settled
        return free or has_fuel_for("fuse_into_reader", op)

    def _fuses(self, op: Op, readings: set[Reading]) -> bool:
        if op.kind in _SOURCES or op.result in self._settled:
            return True
        if self._depths[op.result] > _DEEPEST:
            return False
        if op.kind in VIEWS or not readings:
            return True
        (root, route, _, _), *others = readings
        if any(reading.repeated or reading.root is not root for reading in readings):
            return False
        if others:
            whole = [x for x in op.operands if x.shape == op.result.shape]
            shared = all(self._uses[x] > 1 or x.op is None for x in whole)
            return op.kind in _CHEAP and len(others) == 1 and shared
        if op.kind not in _REDUCTIONS:
            return True
        if root in self.anchors or route not in (None, "row"):
            return False
        many_rows = self._typical(op.result.size) >= _FEWEST_ROWS
        return route is None or many_rows or self._typical(root.size) <= _SMALL


def _features_last(filters: Value, stored: Collection[Value]) -> Value:
    """Filters that are not constant are packed along their features, from wherever they lie."""
    turn = filters.producer(ops.transpose)
    along_rows = turn and turn.perm[0] == filters.rank - 1 and filters not in stored
    return turn.operands[0] if turn and along_rows else filters


def _keeps_rows(view: Op) -> bool:
    """Whether neighbours along the last axis stay neighbours in memory."""
    x = view.operands[0]
    if view.kind is ops.reshape or view.result.shape[-1:] in ((), (1,)):
        return True
    if view.kind is ops.transpose:
        return bool(view.perm[-1] == x.rank - 1)
    return bool(view.steps[-1] == 1 if view.kind is ops.slice_ else x.shape[-1:] == view.shape[-1:])


def _passed_on(reading: Reading, op: Op, position: int) -> Reading:
    """How an operand is read when its op is read in this way."""
    root, route, aligned, repeated = reading
    x, shape = op.operands[position], op.result.shape
    if op.kind.elementwise or op.kind is ops.broadcast:
        if x.shape == shape:
            return reading
        rows = max((axis + 1 for axis, size in enumerate(x.shape) if size != 1), default=0)
        if rows <= aligned and x.shape[:rows] == shape[:rows] and not repeated:
            return Reading(root, "row", x.rank)
        return Reading(root, op, 0, repeated=True)
    if op.kind is ops.reshape:
        return Reading(root, route if route is None else op, 0, repeated)
    if op.kind is ops.reduce:
        first = x.rank - len(op.axes)
        trailing = op.axes == tuple(range(first, x.rank))
        return Reading(root, op, min(aligned, first) if trailing else 0, repeated)
    if op.kind in VIEWS:
        return Reading(root, op, 0, repeated)
    # What is left gathers or slides a window. Indices are read once if their loops are outermost.
    once = position == 1 and (op.attrs.get("axis") == 0 or x.size == dims.product(shape))
    return Reading(root, op, 0, repeated or not once)
