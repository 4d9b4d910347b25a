"""The builder that rules are given."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from tensorkiln.ir import Op, OpKind, Value
from tensorkiln.ops import Builder


class Rewriter(Builder):
    """A builder that also knows how often values are used."""

    def __init__(self, counts: Counter[Value] | None = None) -> None:
        super().__init__()
        self.counts = Counter[Value]() if counts is None else counts
        self.local: set[Value] = set()

    def uses(self, value: Value) -> int:
        """How many operands and region results are `value`.

        A value of an enclosing region counts one more, so that no rule draws work into a loop.
        """
        return self.counts[value] + (value not in self.local)

    def sole(self, value: Value, *kinds: OpKind) -> Op | None:
        """The producer of `value`, if it is one of `kinds` and `value` has a single use."""
        op = value.producer(*kinds)
        return op if op and self.uses(value) == 1 else None

    def again(self, op: Op, *operands: Value, **changes: Any) -> Value:
        """`op` on other operands, with its own origin and device."""
        (result,) = self.again_all(op, *operands, **changes)
        return result

    def again_all(self, op: Op, *operands: Value, **changes: Any) -> Sequence[Value]:
        outer = self.origin, self.device
        self.origin, self.device = op.origin, op.device
        try:
            return self.emit_all(op.kind, *operands, regions=op.regions, **{**op.attrs, **changes})
        finally:
            self.origin, self.device = outer
