"""The divisions that XLA must do as written, in its back end and in StableHLO files.

XLA multiplies by the reciprocal of a divisor that stretches, so `floor(41 / 41)` is zero. A barrier
on the divisor prevents that, at some cost, so only a quotient that is rounded or compared has one.
"""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.ir import Region, Value
from tensorkiln.ir.types import FLOATS
from tensorkiln.ops.folding import MOVES

_STEPS = (ops.floor, ops.ceil, ops.round_, ops.equal, ops.not_equal, ops.less, ops.less_equal)


def find_stepped(region: Region, stepped: set[Value]) -> None:
    """Adds the floats that go on to be rounded or compared, or into one that is `stepped`."""
    for op in reversed(list(region.walk())):
        steps = op.kind in _STEPS or (op.kind is ops.cast and op.dtype not in FLOATS)
        passes_on = op.kind.elementwise or op.kind in MOVES
        if steps or (passes_on and op.result in stepped):
            stepped.update(x for x in op.operands if x.dtype in FLOATS)


def mark_exact_divisions(body: Region) -> None:
    find_stepped(body, stepped := set[Value]())
    for op in body.walk():
        if op.kind is ops.div and op.result in stepped:
            op.attrs = {**op.attrs, "exact": True}
