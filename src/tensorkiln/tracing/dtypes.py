"""The dtypes that tensors hold, and how two of them combine."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkiln.errors import ShapeError
from tensorkiln.ir import DType
from tensorkiln.ir.types import DTYPES, F32, FLOATS, HALVES, INTEGERS

ALL = frozenset(DTYPES.values())


def category(dtype: DType) -> int:
    """Bool is below the integers, which are below the floats."""
    return 2 if dtype in FLOATS else 1 if dtype in INTEGERS else 0


def to_dtype(dtype: Any) -> DType:
    try:
        found: DType = np.dtype(dtype).newbyteorder("=")
    except TypeError:
        raise ShapeError(f"{dtype!r} is not a dtype") from None
    if found not in ALL:
        raise ShapeError(f"tensors cannot hold {found}, only bools, integers and floats")
    return DTYPES[found.name]


def wider(a: DType, b: DType) -> DType:
    if a == b or category(a) != category(b):
        return max(a, b, key=category)
    return to_dtype(np.promote_types(*(F32 if side in HALVES else side for side in (a, b))))


def is_narrow(dtype: DType) -> bool:
    """Whether it is of integers that a size may well exceed."""
    return dtype in INTEGERS and dtype.itemsize < 4


def holds(dtype: DType, number: int) -> bool:
    return bool(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max)
