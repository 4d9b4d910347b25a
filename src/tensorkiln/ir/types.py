"""The types of values: tensors, lists of tensors and resource handles."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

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
INTEGERS = frozenset([I8, I16, I32, I64, U8, U16, U32, U64])

# These need ml_dtypes, which is slow to import and which running a cached program does without.
BF16: DType
HALVES: frozenset[DType]
FLOATS: frozenset[DType]
NUMBERS: frozenset[DType]
DTYPES: dict[str, DType]

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in ("BF16", "HALVES", "FLOATS", "NUMBERS", "DTYPES"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import ml_dtypes

        brain = np.dtype(ml_dtypes.bfloat16)
        halves, floats = frozenset([F16, brain]), frozenset([F16, brain, F32, F64])
        by_name = {dtype.name: dtype for dtype in floats | INTEGERS | {BOOL}}
        globals().update(
            BF16=brain, HALVES=halves, FLOATS=floats, NUMBERS=floats | INTEGERS, DTYPES=by_name
        )
        return globals()[name]


def flattened(outputs: Mapping[str, Any]) -> dict[str, Array]:
    """The items of an output that is a list are called `name[0]`, `name[1]` and so on."""
    arrays: dict[str, Array] = {}
    for name, item in outputs.items():
        if isinstance(item, list):
            arrays |= {f"{name}[{position}]": array for position, array in enumerate(item)}
        else:
            arrays[name] = item
    return arrays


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
