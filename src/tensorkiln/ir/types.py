"""The types of values: tensors, lists of tensors and resource handles."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tensorkiln.ir import dims
from tensorkiln.ir.dims import Dim

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[Dim, ...]

BOOL = np.dtype("bool")
I8, I16, I32, I64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
F16, F32, F64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
BF16: DType = np.dtype(ml_dtypes.bfloat16)

HALVES = frozenset([F16, BF16])
FLOATS = HALVES | {F32, F64}
INTEGERS = frozenset([I8, I16, I32, I64, U8, U16, U32, U64])
NUMBERS = FLOATS | INTEGERS
DTYPES: dict[str, DType] = {dtype.name: dtype for dtype in NUMBERS | {BOOL}}


def format_shape(shape: tuple[Dim | str | None, ...]) -> str:
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    def __str__(self) -> str:
        return self.dtype.name + format_shape(self.shape)


@dataclass(frozen=True, slots=True)
class ListType:
    """Any number of tensors of one dtype. `None` stands for a size, or a rank, that varies."""

    dtype: DType
    shape: tuple[Dim | None, ...] | None

    def __str__(self) -> str:
        return f"list<{self.dtype.name}{'' if self.shape is None else format_shape(self.shape)}>"


@dataclass(frozen=True, slots=True)
class ResourceType:
    """A handle to mutable state that holds a tensor of this dtype and shape."""

    dtype: DType
    shape: Shape

    def __str__(self) -> str:
        return f"resource<{self.dtype.name}{format_shape(self.shape)}>"


Type: TypeAlias = TensorType | ListType | ResourceType
