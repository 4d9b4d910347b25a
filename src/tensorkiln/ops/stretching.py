"""Broadcasting in which a symbolic size may turn out to be one.

A program assumes that none does, and reads its source again when one does. A file cannot.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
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
