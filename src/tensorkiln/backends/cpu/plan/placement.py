"""Values that are computed straight into a larger tensor, or into the caller's buffer.

That makes concatenation, padding and returning a result free of copies.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from tensorkiln import ops
from tensorkiln.backends.cpu.layers import fused_attention
from tensorkiln.backends.cpu.plan.storage import View
from tensorkiln.ir import Dim, Op, Region, Value

SCATTERS = (ops.scatter_nd, ops.scatter_elements)


def sections(op: Op, whole: View) -> list[tuple[Value, View]]:
    """The operands that a concat, pad or scatter starts from, and where each goes."""
    x = op.operands[0]
    if op.kind is ops.pad:
        return [(x, whole.part([low for low, _ in op.pads], x.shape))]
    if op.kind is not ops.concat:
        return [(x, whole)]
    found = []
    start: Dim = 0
    for x in op.operands:
        found.append((x, whole.along(op.axis, start, x.shape[op.axis])))
        start += x.shape[op.axis]
    return found


class Placement:
    """`homes` are where values get stored. Those in `settled` are there once their operand is."""

    def __init__(self, region: Region, results: Sequence[View], uses: Counter[Value]) -> None:
        self.homes: dict[Value, View] = {}
        self.settled: set[Value] = set()
        self._local, self._uses = set(region.ops), uses
        self._overwritten: set[Value] = set()
        for value, view in zip(region.results, results, strict=True):
            self._claim(value, view, overwritten=False)
        for op in reversed(region.ops):
            if op.kind in (ops.concat, ops.pad, *SCATTERS):
                overwritten = op.kind in SCATTERS or op.result in self._overwritten
                for value, view in sections(op, self.home(op.result)):
                    self._claim(value, view, overwritten)
            elif self._joins_heads(op):
                self._claim(op.result, View.temporary(op.result.dtype, op.result.shape), False)

    def home(self, value: Value) -> View:
        if value not in self.homes:
            self.homes[value] = View.temporary(value.dtype, value.shape)
        return self.homes[value]

    def holds(self, value: Value, view: View) -> bool:
        return self.homes.get(value) == view

    def _joins_heads(self, op: Op) -> bool:
        return op.kind is ops.transpose and bool(op.operands[0].producer(fused_attention))

    def _claim(self, value: Value, view: View, overwritten: bool) -> bool:
        op = value.op
        if op not in self._local or op.kind is ops.constant or value in self.homes:
            return False
        if overwritten:
            if self._uses[value] > 1:
                return False
            self._overwritten.add(value)
        self.homes[value] = view
        inner = None
        if op.kind is ops.reshape:
            inner = view.reshaped(op.operands[0].shape)
        elif op.kind is ops.transpose and op.perm[-1] == value.rank - 1:
            inner = view.permuted([op.perm.index(axis) for axis in range(value.rank)])
        if inner is not None and self._claim(op.operands[0], inner, overwritten):
            self.settled.add(value)
        return True
