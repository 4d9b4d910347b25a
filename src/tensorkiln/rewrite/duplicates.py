"""When two ops compute the same thing."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from tensorkiln.ir import Op

# Larger arrays are equal only if they are views of the same memory, so weights are never read.
_LARGEST_COMPARED = 1024


def identity(op: Op) -> Hashable | None:
    """A key that is equal for ops with equal results, or None if `op` must stay itself."""
    if op.regions or op.effect or op.defines:
        return None
    attrs = (
        frozenset(zip(op.attrs, map(_key, op.attrs.values()), strict=True)) if op.attrs else None
    )
    return op.kind, op.device, attrs, *op.operands


def _key(item: Any) -> Hashable:
    if type(item) is int:
        return item
    if isinstance(item, tuple):
        return tuple(map(_key, item))
    if isinstance(item, float):
        return float, item.hex()  # Keeps 0.0, -0.0 and 0 apart.
    if isinstance(item, np.ndarray):
        if item.size <= _LARGEST_COMPARED:
            return item.dtype, item.shape, item.tobytes()
        return item.dtype, item.shape, item.strides, item.ctypes.data
    return item if isinstance(item, Hashable) else (object, id(item))
