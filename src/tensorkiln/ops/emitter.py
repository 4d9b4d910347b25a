"""The part of the builder that all ops share: regions, checks, symbols and folding."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensorkiln.errors import ShapeError
from tensorkiln.ir import (
    Array,
    Check,
    Dim,
    DType,
    Op,
    OpKind,
    Region,
    Symbol,
    TensorType,
    Type,
    Value,
    dims,
    limits,
)
from tensorkiln.ir.types import I64
from tensorkiln.ops import control, folding, sources

_fresh_numbers = itertools.count()
_DEEPEST_SIZE_FORMULA = 12


class Assumption(str):
    """The message of a check that inputs may fail though they are valid for the source."""


class Emitter:
    """Appends typed ops to `region`, folding those whose results are already known.

    New ops take `origin` and `device`. Attributes may be given as lists or ranges.
    """

    def __init__(self, region: Region | None = None) -> None:
        self.region = Region() if region is None else region
        self.origin: str | None = None
        self.device: str | None = None
        self.varying: set[Symbol] = set()
        self.exact_broadcasting = False
        self._enclosing: list[Region] = []

    @property
    def open_regions(self) -> list[Region]:
        """The regions being built, outermost first."""
        return [*self._enclosing, self.region]

    def parameter(self, type: Type, name: str | None = None) -> Value:
        _check_size(f"the input '{name}'" if name else "a parameter", [type])
        self.region.params.append(Value(type, None, name))
        return self.region.params[-1]

    @contextmanager
    def nested(self) -> Iterator[Region]:
        """Builds into a new region, whose parameters and results the caller adds."""
        self._enclosing.append(self.region)
        self.region = Region()
        try:
            yield self.region
        finally:
            self.region = self._enclosing.pop()

    @contextmanager
    def within(self, region: Region) -> Iterator[None]:
        """Appends to an enclosing region, ahead of the op that will hold the one being built."""
        inner, self.region = self.region, region
        try:
            yield
        finally:
            self.region = inner

    def emit(self, kind: OpKind, /, *operands: Value, **attrs: Any) -> Value:
        (result,) = self.emit_all(kind, *operands, **attrs)
        return result

    def emit_all(
        self, kind: OpKind, /, *operands: Value, regions: Sequence[Region] = (), **attrs: Any
    ) -> Sequence[Value]:
        """The op exactly as given: operands are not broadcast, and no check is added."""
        frozen = {name: _frozen(value) for name, value in attrs.items()}
        op = Op(kind, operands, frozen, regions, self.origin, self.device)
        try:
            op.results = tuple(Value(type, op) for type in op.inferred_types())
        except ShapeError as error:
            raise ShapeError(f"{op.label}: {error}") from None
        _check_size(f"the result of {op.label}", (value.type for value in op.results))
        if (arrays := folding.fold_constants(op)) is not None:
            return [self.constant(array) for array in arrays]
        if (contents := folding.fold_sizes(op)) is not None:
            return [self.from_sizes(contents, op.result.dtype)]
        self.region.ops.append(op)
        if op.kind is control.scan:
            self._require_stackable(op)
        return op.results

    def _require_stackable(self, scan: Op) -> None:
        """With no steps the body's checks are not tested, but its sizes still shape the results."""
        if dims.at_least(scan.length, 1):
            return
        for rows in scan.results[len(scan.operands) :]:
            for size in rows.shape[1:]:
                if dims.symbols(size).isdisjoint(scan.defines):
                    self.require_at_least(size, 0, f"{rows.type} has a negative size")

    def constant(self, value: Any, dtype: DType | None = None) -> Value:
        """The array is kept, not copied."""
        return self.emit(sources.constant, value=np.asarray(value, dtype))

    def from_sizes(self, values: Dim | Sequence[Dim] | Array, dtype: DType = I64) -> Value:
        """An integer or bool tensor that holds dimensions."""
        array = np.array(values, object)
        return self.emit(sources.sizes, values=list(array.flat), shape=array.shape, dtype=dtype)

    def known_sizes(self, value: Value) -> list[Dim] | None:
        """The elements of a small integer tensor, flattened, if constants and shapes fix them."""
        if value.constant is not None and value.dtype.kind in "iub":
            return [int(item) for item in value.constant.flat]
        contents = folding.symbolic_contents(value)
        return None if contents is None else list(contents.flat)

    def to_sizes(self, value: Value, *, signed: bool = True) -> list[Dim]:
        """As `known_sizes`, with a new symbol for each element that depends on data.

        Unless `signed`, a negative element of those counts as zero.
        """
        return self._to_sizes(value, signed, depth=_DEEPEST_SIZE_FORMULA)

    def _to_sizes(self, value: Value, signed: bool, depth: int) -> list[Dim]:
        if (known := self.known_sizes(value)) is not None:
            return known
        # Reading the terms of a formula, not its result, keeps the relations between sizes.
        if (op := value.op) and depth and folding.is_size_formula(op, signed=signed):
            parts = [self._to_sizes(x, signed, depth - 1) for x in op.operands]
            shapes: list[Any] = [x.shape for x in op.operands]
            arrays = [np.array(p, object).reshape(s) for p, s in zip(parts, shapes, strict=True)]
            if (contents := folding.symbolic_result(op, arrays)) is not None:
                return list(contents.flat)
        for op in (op for region in self.open_regions for op in region.ops):
            same = op.kind is sources.read_sizes and op.operands[0] is value
            if same and all(s.signed == signed or s.limit is not None for s in op.defines):
                return [symbol.dim for symbol in op.defines]
        if not isinstance(value.size, int):
            raise ShapeError(f"{self.origin}: a list of sizes has the unknown length {value.size}")
        symbols = [self.fresh_symbol(signed=signed) for _ in range(value.size)]
        self.emit_all(sources.read_sizes, value, defines=symbols)
        return [symbol.dim for symbol in symbols]

    @staticmethod
    def fresh_symbol(*, signed: bool = False, limit: Dim | None = None) -> Symbol:
        """A symbol for some op to list in `defines`. Its name starts with a question mark."""
        return Symbol(f"?{next(_fresh_numbers)}", signed=signed, limit=limit)

    def require_equal(self, a: Dim, b: Dim, message: str) -> None:
        """Fails now if the sizes cannot be equal, and at run time if they turn out not to be."""
        if a == b:
            return
        message = type(message)(f"{self.origin}: {message}") if self.origin else message
        if dims.differ(a, b):
            raise ShapeError(message)
        if not any({a, b} == {check.left, check.right} for check in self.region.checks):
            self.region.checks.append(Check(a, b, message))

    def require_at_least(self, a: Dim, b: Dim, message: str) -> None:
        self.require_equal(dims.minimum(a, b), b, message)


def _check_size(what: str, types: Iterable[Type]) -> None:
    if limits.is_reading.get():
        for type in types:
            if isinstance(type, TensorType):
                limits.check_tensor(what, type.dtype, type.shape)


def _frozen(value: Any) -> Any:
    if isinstance(value, (list, tuple, range)):
        return tuple(map(_frozen, value))
    return value.item() if isinstance(value, np.generic) else value
