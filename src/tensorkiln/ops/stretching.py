"""Broadcasting in which a symbolic size may turn out to be one.

A program assumes that none does, and reads its source again when one does. A file cannot.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from tensorkiln.ir import Dim, Op, TensorType, Value, dims
from tensorkiln.ops.define import composite, expect

if TYPE_CHECKING:
    from tensorkiln.ops.builder import Builder


def _common(sizes: Iterable[Dim]) -> Dim:
    """Sizes that are each 1 or n give n, also where n is zero."""
    ordered = sorted(set(sizes), key=str)
    return dims.minimum(functools.reduce(dims.maximum, ordered), dims.product(ordered))


def is_free(size: Dim) -> bool:
    """Whether it is a symbol, or what several of them broadcast to."""
    return not isinstance(size, int) and size == _common(s.dim for s in size.symbols)


def never_one(size: Dim) -> bool:
    return math.gcd(*dims.terms(size).values()) > 1 or dims.at_least(size, 2)


def must_equal(size: Dim, full: Dim) -> bool:
    """Whether they broadcast only if equal, as do `n` and a table's first `min(512, n)` rows."""
    cap = dims.as_atom(size)
    if isinstance(cap, dims.Compound) and cap.kind == "min" and full in (cap.left, cap.right):
        return dims.at_least(cap.right if cap.left == full else cap.left, 2)
    return size == full or (never_one(size) and never_one(full))


def exact_size(sizes: Sequence[Dim]) -> Sequence[Dim]:
    """Those that the others can best stretch to, unless there is a formula for the result."""
    free = [size for size in sizes if is_free(size)]
    # A size that is worked out from a free one follows it, if it could be the one to stretch.
    sources = {dims.symbols(size) for size in free}
    kept = [s for s in sizes if s in free or never_one(s) or dims.symbols(s) not in sources]
    if (joint := joint_size(kept)) is not None:
        return [joint]
    computed = [size for size in kept if size not in free]
    return [size for size in computed if never_one(size)] or computed


def joint_size(sizes: Iterable[Dim]) -> Dim | None:
    """What these sizes broadcast to, if there is a short formula for it."""
    long = set(sizes) - {1}
    if numbers := {size for size in long if isinstance(size, int)}:
        return numbers.pop() if len(numbers) == 1 else None
    if len(long) < 2:
        return long.pop() if long else 1
    return _common(s.dim for s in dims.symbols(*long)) if all(map(is_free, long)) else None


def _stretch_type(op: Op) -> TensorType:
    (x,) = op.operands
    expect(x.rank == len(op.shape), f"{x.type} does not have {len(op.shape)} axes")
    return TensorType(x.dtype, op.shape)


@composite(_stretch_type)
def stretch(op: Op, b: Builder) -> Value:
    """Each size of the operand is that of `shape`, or is one."""
    (x,) = op.operands
    for axis, full in enumerate(op.shape):
        if x.shape[axis] != full:
            x = b.stretch_axis(x, axis, full)
    return x
