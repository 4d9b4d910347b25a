"""A tensor of a TFLite file: its type, its contents and its quantization."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.tflite.schema import enum_names, schema
from tensorkiln.ir import Array, DType
from tensorkiln.ir.limits import MOST_AXES, check_tensor
from tensorkiln.ir.types import DTYPES, F32, I8, U8

# Types of under a byte: their bits, and the dtype that they are widened to.
_PACKED: dict[str, tuple[int, DType]] = {"INT4": (4, I8), "UINT4": (4, U8), "INT2": (2, I8)}
_COMPLEX: dict[str, DType] = {
    "COMPLEX64": np.dtype("complex64"),
    "COMPLEX128": np.dtype("complex128"),
}
# NumPy refuses more even where one axis is empty.
_MOST_ELEMENTS = 2**58


class Grid(NamedTuple):
    """Both stretch to the tensor, which with `block` has its last axis split into blocks."""

    scale: Array
    zero_point: Array
    block: int | None = None


@dataclass(eq=False)
class SourceTensor:
    """`table` is the schema's object, and `siblings` are the tensors of its subgraph."""

    name: str
    table: Any
    data: Array | None
    siblings: Sequence[SourceTensor]

    @property
    def type_name(self) -> str:
        return enum_names("TensorType").get(self.table.type, f"type {self.table.type}")

    @property
    def is_variable(self) -> bool:
        return bool(self.table.isVariable)

    @property
    def is_plain(self) -> bool:
        """Whether a value of the IR holds it just as it is."""
        return self.type_name.lower() in DTYPES

    @property
    def dtype(self) -> DType:
        if not self.is_plain:
            raise UnsupportedError(
                f"the tensor '{self.name}' is of the type {self.type_name}, which is not supported "
                "there: cut it off with inputs= and outputs="
            )
        return DTYPES[self.type_name.lower()]

    @property
    def stored_dtype(self) -> DType:
        name = self.type_name
        return _PACKED[name][1] if name in _PACKED else _COMPLEX.get(name) or self.dtype

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return () if self.table.shape is None else tuple(map(int, self.table.shape))

    @property
    def open_shape(self) -> tuple[int | None, ...]:
        """None stands for a size that may change."""
        sizes = self.table.shapeSignature
        sizes = sizes if sizes is not None and len(sizes) == len(self.shape) else self.shape
        return tuple(int(size) if size >= 0 else None for size in sizes)

    @property
    def may_have_any_rank(self) -> bool:
        """Old files write a scalar in the same way, so it is taken for one unless told."""
        return not self.shape and not self.table.hasRank

    @property
    def is_constant(self) -> bool:
        return self.data is not None or 0 in self.shape

    def fault(self) -> str | None:
        """What is wrong with its shape or its buffer, if anything."""
        if len(self.shape) > MOST_AXES:
            return f"has {len(self.shape)} axes"
        if not self.is_constant:
            return None
        if min(self.shape, default=0) < 0:
            return "has a negative size"
        if 0 in self.shape and math.prod(filter(None, self.shape)) > _MOST_ELEMENTS:
            return "has impossible sizes"
        if self.data is None:
            return None
        if not (self.is_plain or self.type_name in _PACKED | _COMPLEX):
            return None
        check_tensor(f"the tensor '{self.name}'", self.stored_dtype, self.shape)
        needed = self._bytes(math.prod(self.shape))
        if len(self.data) < needed and not self.table.sparsity:
            return f"needs {needed} bytes for its shape, but has {len(self.data)}"
        return None

    def _bytes(self, count: int) -> int:
        bits, _ = _PACKED.get(self.type_name) or (8 * self.stored_dtype.itemsize, None)
        return -(-count * bits // 8)

    @functools.cached_property
    def contents(self) -> Array:
        """A view of the file, unless the tensor is packed, sparse or misaligned."""
        dtype = self.stored_dtype
        if self.data is None:
            return np.zeros(self.shape, dtype)
        if self.type_name in _PACKED:
            flat = _unpacked(self.data, *_PACKED[self.type_name])
        else:
            flat = np.frombuffer(self.data, dtype, len(self.data) // dtype.itemsize)
        if self.table.sparsity is None:
            return np.require(flat[: math.prod(self.shape)].reshape(self.shape), requirements="A")
        try:
            return _densified(flat, self.shape, self.table.sparsity)
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError):
            raise ModelError(f"the sparse tensor '{self.name}' has corrupt indices") from None

    @functools.cached_property
    def grid(self) -> Grid | None:
        table = self.table.quantization
        if table is None or "INT" not in self.type_name:
            return None
        if table.details is not None:
            return self._blocks(table.details)
        if table.scale is None or not np.any(table.scale):
            return None
        scale = np.array(table.scale, F32)
        zero = np.asarray([0] if table.zeroPoint is None else table.zeroPoint)
        zero = zero if zero.size else np.zeros(1, int)
        # Old converters give a depthwise convolution's bias the axis of its filters.
        axis = table.quantizedDimension if len(self.shape) > 1 else 0
        shape = [size if i == axis else 1 for i, size in enumerate(self.shape)]
        held = zero.astype(self.stored_dtype)
        fits = scale.size in (1, math.prod(shape)) and zero.size in (1, scale.size)
        if not fits or (held != zero).any() or not (np.isfinite(scale) & (scale >= 0)).all():
            raise ModelError(f"the scales or zero points of '{self.name}' do not fit that tensor")
        scales, zeros = (x.reshape(shape if x.size > 1 else ()) for x in (scale, held))
        return Grid(scales, zeros)

    def _blocks(self, details: Any) -> Grid:
        blockwise = isinstance(details, schema().BlockwiseQuantizationT)
        if not blockwise or details.blockShape is not None or details.zeroPoints >= 0:
            raise UnsupportedError(f"the quantization of '{self.name}' is of an unsupported kind")
        block = details.blockSize
        if self.shape and block > 0 and 0 <= details.scales < len(self.siblings):
            scales, shape = self.siblings[details.scales], (*self.shape[:-1], -1, 1)
            whole = math.prod(scales.shape) * block == math.prod(self.shape)
            if scales.data is not None and whole and self.shape[-1] % block == 0:
                scale = scales.contents.astype(F32).reshape(shape)
                return Grid(scale, np.zeros((), self.stored_dtype), block)
        raise ModelError(f"the scales of '{self.name}' do not fit its blocks")

    def same_grid(self, other: SourceTensor) -> bool:
        if self.grid is None or other.grid is None:
            return self.grid is other.grid
        return all(map(np.array_equal, self.grid[:2], other.grid[:2]))


def _unpacked(data: Array, bits: int, dtype: DType) -> Array:
    """The low bits come first. Shifting up and then down extends the sign."""
    raised = data[:, None] << np.arange(8 - bits, -1, -bits, dtype=U8)
    return np.asarray(raised.view(dtype) >> (8 - bits)).reshape(-1)


def _densified(values: Array, shape: tuple[int, ...], sparsity: Any) -> Array:
    """Each level is dense, or lists its indices as CSR does. Axes of blocks follow the others."""
    order = [int(axis) for axis in sparsity.traversalOrder]
    blocked = [] if sparsity.blockMap is None else [int(axis) for axis in sparsity.blockMap]
    columns: list[Array] = []
    count = 1
    for level in sparsity.dimMetadata:
        if level.format == schema().DimensionType.DENSE:
            if count * level.denseSize > math.prod(shape):
                raise ValueError
            repeats, own = level.denseSize, np.tile(np.arange(level.denseSize), count)
        else:
            repeats = np.diff(np.asarray(level.arraySegments.values, np.int64))
            own = np.asarray(level.arrayIndices.values, np.int64)
            if repeats.sum() != len(own):
                raise ValueError
        columns, count = [*(np.repeat(column, repeats) for column in columns), own], len(own)
    places = dict(zip(order, columns, strict=True))
    for inner, axis in enumerate(blocked, len(shape)):
        size = sparsity.dimMetadata[order.index(inner)].denseSize
        places[axis] = places[axis] * size + places[inner]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(places[axis] for axis in range(len(shape)))] = values[:count]
    return dense
