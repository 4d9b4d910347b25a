"""The op that stands for one that tensorkiln does not know."""

from __future__ import annotations

from typing import Any

from tensorkiln.errors import UnsupportedError
from tensorkiln.ir import Array, Effect, Op
from tensorkiln.ops.define import primitive


@primitive(lambda op: list(op.types), effect=Effect.UNKNOWN)
def custom(op: Op, *arrays: Array) -> Any:
    """Keeps the source's `name`, `domain`, result `types` and `attributes`, as (name, value) pairs.

    `kernel` is a function from arrays to a list of arrays, or None. With `pure` it has no effects.
    """
    if op.kernel is None:
        raise UnsupportedError(f"{op.label}: the op {op.name} has no kernel")
    return op.kernel(*arrays)
