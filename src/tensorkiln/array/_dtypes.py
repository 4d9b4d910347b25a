"""Questions about dtypes, and about what this namespace can do."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import ml_dtypes
import numpy as np

from tensorkiln.errors import KilnError
from tensorkiln.ir import DType
from tensorkiln.ir.types import BOOL, DTYPES, F32, FLOATS, I64, INTEGERS, NUMBERS
from tensorkiln.tracing.dtypes import category, to_dtype, wider
from tensorkiln.tracing.operands import common_dtype
from tensorkiln.tracing.tensor import Tensor, eager_tensor

_KINDS: dict[str, Collection[DType]] = {
    "bool": [BOOL],
    "signed integer": [dtype for dtype in INTEGERS if dtype.kind == "i"],
    "unsigned integer": [dtype for dtype in INTEGERS if dtype.kind == "u"],
    "integral": INTEGERS,
    "real floating": FLOATS,
    "complex floating": [],
    "numeric": NUMBERS,
}


def _dtype_of(x: Any) -> DType:
    return to_dtype(x.dtype if isinstance(x, (Tensor, np.ndarray, np.generic)) else x)


def finfo(type: Any, /) -> Any:
    return ml_dtypes.finfo(_dtype_of(type))  # type: ignore[no-untyped-call]


def iinfo(type: Any, /) -> Any:
    return ml_dtypes.iinfo(_dtype_of(type))  # type: ignore[no-untyped-call]


def isdtype(dtype: Any, kind: Any) -> bool:
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if isinstance(kind, str) and kind not in _KINDS:
        raise KilnError(f"{kind!r} is not a kind of dtype: choose from {', '.join(_KINDS)}")
    return to_dtype(dtype) in (_KINDS[kind] if isinstance(kind, str) else [to_dtype(kind)])


def result_type(*arrays_and_dtypes: Any) -> DType:
    def operand(x: Any) -> Any:
        is_dtype = isinstance(x, (type, np.dtype, str))
        return eager_tensor(np.zeros((), to_dtype(x))) if is_dtype else x

    return common_dtype([operand(x) for x in arrays_and_dtypes])


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether promotion within one kind of number leads there."""
    source, target = _dtype_of(from_), to_dtype(to)
    return category(source) == category(target) and wider(source, target) == target


class Info:
    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> str:
        return "cpu"

    def devices(self) -> tuple[str, ...]:
        return ("cpu",)

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        return {"real floating": F32, "integral": I64, "indexing": I64}

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        kept = (name for name, dtype in DTYPES.items() if kind is None or isdtype(dtype, kind))
        return {name: DTYPES[name] for name in sorted(kept)}
