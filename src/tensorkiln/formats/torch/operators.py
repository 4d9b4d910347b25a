"""The operators that mean the same for Python's numbers and for PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln import ops
from tensorkiln.formats.common import arithmetic
from tensorkiln.ir import Value
from tensorkiln.ir.types import FLOATS
from tensorkiln.ops import Builder

COMPARISONS: dict[str, Callable[..., Value]] = {
    "eq": Builder.equal,
    "ne": Builder.not_equal,
    "lt": Builder.less,
    "le": Builder.less_equal,
    "gt": lambda b, x, y: b.less(y, x),
    "ge": lambda b, x, y: b.less_equal(y, x),
}


def floor_divide(b: Builder, x: Value, y: Value) -> Value:
    if x.dtype not in FLOATS:
        return arithmetic.floor_div(b, x, y)
    # 1 // 0.1 is 9, though the rounded quotient is 10.
    rest = b.apply(ops.rem, x, y)
    whole = b.apply(ops.round_, b.div(b.sub(x, rest), y))
    over = arithmetic.rounds_up(b, rest, y)
    return b.select(b.equal(y, 0), b.div(x, y), b.sub(whole, b.cast(over, x.dtype)))
