"""Printing ops, sizes and regions, and the table of forms."""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tensorkiln.backends.xla.quotients import find_stepped
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.stablehlo.writing import text
from tensorkiln.formats.stablehlo.writing.text import Tensor, is_fixed, member, sizes
from tensorkiln.ir import Array, Dim, DType, Op, OpKind, Region, Shape, TensorType, Value, dims
from tensorkiln.ir.traverse import remove_dead_ops
from tensorkiln.ir.types import BOOL, FLOATS, I32, I64
from tensorkiln.ops import Builder
from tensorkiln.ops.emitter import Assumption

# Weights stay arrays until they are stored.
Piece: TypeAlias = str | Array
Body: TypeAlias = list[Piece]
Like: TypeAlias = Value | Tensor | TensorType
Function = TypeVar("Function", bound=Callable[..., Any])

# A form `(op, writer, *tensors)` prints an op. An expansion `(op, builder)` is tried before it,
# and gives the results from simpler ops, or None.
FORMS: dict[OpKind, Callable[..., Any]] = {}
EXPANSIONS: dict[OpKind, Callable[..., Any]] = {}


def _enter(table: dict[OpKind, Any], *kinds: OpKind) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        table.update(dict.fromkeys(kinds, function))
        return function

    return enter


def form(*kinds: OpKind) -> Callable[[Function], Function]:
    return _enter(FORMS, *kinds)


def expansion(*kinds: OpKind) -> Callable[[Function], Function]:
    return _enter(EXPANSIONS, *kinds)


class Writer:
    """`known` holds what has been printed and is in scope: sizes, small constants and shapes."""

    def __init__(self) -> None:
        self.pieces: Body = []
        self.tensors: dict[Value, Tensor] = {}
        self.known: ChainMap[Hashable, Any] = ChainMap()
        self.functions: dict[Hashable, tuple[str, Body]] = {}
        self.refused: dict[str, None] = {}
        # The ops that read a size from data, which XLA cannot compile if it reaches a shape.
        self.data_sizes: dict[dims.Symbol, str] = {}
        self.uncompilable: dict[str, None] = {}
        self.stepped: set[Value] = set()
        # How many branches enclose the op that is being written.
        self.branches = 0
        self._numbers = itertools.count()
        self._indent = "    "

    # Text.

    def fresh(self, like: Like) -> Tensor:
        for symbol in dims.symbols(*like.shape).intersection(self.data_sizes):
            self.uncompilable[self.data_sizes[symbol]] = None
        return Tensor(f"%{next(self._numbers)}", like.dtype, like.shape)

    def op(self, name: str, like: Like, /, *operands: Tensor, **attrs: Any) -> Tensor:
        return self.ops(name, [like], *operands, **attrs)[0]

    def ops(
        self,
        name: str,
        likes: Sequence[Like],
        /,
        *operands: Tensor,
        regions: Sequence[Body] = (),
        **attrs: Any,
    ) -> list[Tensor]:
        """In MLIR's generic syntax, which does not change between versions."""
        results = list(map(self.fresh, likes))
        name = name if "." in name else f"stablehlo.{name}"
        named = f"{', '.join(x.name for x in results)} = " if results else ""
        self.pieces.append(
            f'\n{self._indent}{named}"{name}"({", ".join(x.name for x in operands)})'
        )
        for position, body in enumerate(regions):
            self.pieces += [", {" if position else " ({", *body, f"\n{self._indent}}}"]
        takes, gives = (", ".join(x.type for x in side) for side in (operands, results))
        given = f" {text.attribute(attrs)}" if attrs else ""
        self.pieces.append(f"{')' * bool(regions)}{given} : ({takes}) -> ({gives})")
        return results

    def constant(self, array: Array, shape: Shape | None = None) -> Tensor:
        """With `shape`, a scalar fills it."""
        result = self.fresh(TensorType(array.dtype, array.shape if shape is None else shape))
        start = f"\n{self._indent}{result.name} = stablehlo.constant "
        self.pieces += [start, array, f" : {result.type}"]
        return result

    def once(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        if key not in self.known:
            self.known[key] = make()
        found: Tensor = self.known[key]
        return found

    def scalar(self, number: Any, dtype: DType = I64) -> Tensor:
        return self.once((str(number), dtype), lambda: self.constant(np.array(number, dtype)))

    @contextmanager
    def _nested(self, indent: str, known: ChainMap[Hashable, Any]) -> Iterator[Body]:
        outer = self.pieces, self._indent, self.known
        self.pieces, self._indent, self.known = [], indent, known
        try:
            yield self.pieces
        finally:
            self.pieces, self._indent, self.known = outer

    def region(
        self, likes: Sequence[Like], build: Callable[..., Sequence[Tensor]], *, closed: bool = False
    ) -> Body:
        """`build` goes from parameters to results. If `closed`, it uses no outer value."""
        params, outer = list(map(self.fresh, likes)), self._indent
        with self._nested(outer + "  ", ChainMap() if closed else self.known.new_child()) as body:
            if params:
                body.append(f"\n{outer}^bb0({', '.join(f'{x.name}: {x.type}' for x in params)}):")
            self.ops("return", [], *build(*params))
        return body

    def function(
        self, key: Hashable, likes: Sequence[Like], build: Callable[..., Sequence[Tensor]]
    ) -> text.Raw:
        """A private function, printed once for each `key`."""
        if key not in self.functions:
            params = list(map(self.fresh, likes))
            with self._nested("    ", ChainMap()) as body:
                results = build(*params)
                self.ops("func.return", [], *results)
            name = f"@function_{len(self.functions)}"
            takes = ", ".join(f"{x.name}: {x.type}" for x in params)
            gives = ", ".join(x.type for x in results)
            head = f"\n  func.func private {name}({takes}) -> ({gives}) {{"
            self.functions[key] = name, [head, *body, "\n  }"]
        return text.Raw(self.functions[key][0])

    # Small ops.

    def same(self, name: str, *operands: Tensor) -> Tensor:
        """An op whose result is like its last operand."""
        return self.op(name, operands[-1], *operands)

    def compare(self, direction: str, x: Tensor, y: Tensor, **attrs: Any) -> Tensor:
        attrs["comparison_direction"] = member("comparison_direction", direction)
        return self.op("compare", TensorType(BOOL, x.shape), x, y, **attrs)

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return x if x.dtype == dtype else self.op("convert", TensorType(dtype, x.shape), x)

    def shaped(self, name: str, like: Like, /, *operands: Tensor, **attrs: Any) -> Tensor:
        """An op that has a dynamic twin, which takes the shape of its result."""
        if is_fixed(*like.shape):
            return self.op(name, like, *operands, **attrs)
        return self.op(f"dynamic_{name}", like, *operands, self.vector(like.shape), **attrs)

    def reshape(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        if x.shape == tuple(shape):
            return x
        like = TensorType(x.dtype, tuple(shape))
        if is_fixed(*x.shape):
            return self.shaped("reshape", like, x)
        return self.op("dynamic_reshape", like, x, self.vector(like.shape))

    def broadcast(self, x: Tensor, shape: Shape) -> Tensor:
        if x.shape == shape:
            return x
        like, axes = TensorType(x.dtype, shape), sizes(range(x.rank))
        return self.once(
            (x.name, shape),
            lambda: self.shaped("broadcast_in_dim", like, x, broadcast_dimensions=axes),
        )

    def full(self, like: Like, number: Any) -> Tensor:
        return self.broadcast(self.scalar(number, like.dtype), like.shape)

    # Sizes, which are scalars of int64.

    def bind(self, tensors: Sequence[Tensor], symbols: Sequence[dims.Symbol] | None = None) -> None:
        """Notes which tensors give the values of `symbols`, or of all symbols."""
        for x in reversed(tensors):
            for axis, size in enumerate(x.shape):
                if (symbol := dims.as_symbol(size)) and (symbols is None or symbol in symbols):
                    self.known[symbol] = x, axis

    def size(self, size: Dim) -> Tensor:
        if isinstance(size, int):
            return self.scalar(size)
        return self.once(size, lambda: self._formula(size))

    def _formula(self, size: dims.Expr) -> Tensor:
        atom = dims.as_atom(size)
        if isinstance(atom, dims.Compound):
            return self._compound(atom)
        if atom:
            x, axis = self.known[atom]
            return self.cast(
                self.op("get_dimension_size", TensorType(I32, ()), x, dimension=axis), I64
            )
        terms = []
        for factors, count in size.terms.items():
            parts: list[Dim] = [*(x.dim for x in factors), *[count] * (count != 1 or not factors)]
            terms.append(
                functools.reduce(functools.partial(self.same, "multiply"), map(self.size, parts))
            )
        return functools.reduce(functools.partial(self.same, "add"), terms)

    def _compound(self, atom: dims.Compound) -> Tensor:
        x, y = self.size(atom.left), self.size(atom.right)
        if atom.kind != "div":
            return self.same(f"{atom.kind}imum", x, y)
        if not dims.at_least(atom.right, 1) and dims.at_least(atom.right, 0):
            y = self.size(dims.maximum(atom.right, 1))
        quotient = self.same("divide", x, y)
        if dims.at_least(atom.left, 0) and dims.at_least(atom.right, 0):
            return quotient
        signs = self.compare("NE", self.same("sign", x), self.same("sign", y))
        inexact = self.compare("NE", self.same("remainder", x, y), self.scalar(0))
        lower = self.same("subtract", quotient, self.scalar(1))
        return self.same("select", self.same("and", signs, inexact), lower, quotient)

    def vector(self, items: Sequence[Dim]) -> Tensor:
        def make() -> Tensor:
            if is_fixed(*items):
                return self.constant(np.array(items, I64))
            if len(items) == 1:
                return self.reshape(self.size(items[0]), [1])
            parts = (self.vector([item]) for item in items)
            return self.op("concatenate", TensorType(I64, (len(items),)), *parts, dimension=0)

        return self.once(("vector", *items), make)

    # The IR.

    def write(
        self, region: Region, arguments: Sequence[Tensor], *, top: bool = False
    ) -> list[Tensor]:
        """Assertions are tested when shapes are refined, even in a branch that is never taken.

        So of a nested region's checks, only those are kept that valid inputs may fail.
        """
        self.tensors.update(zip(region.params, arguments, strict=True))
        find_stepped(region, self.stepped)
        later = {symbol for op in region.ops for symbol in op.defines} | self.data_sizes.keys()
        for left, right, message in region.checks:
            if (top or isinstance(message, Assumption)) and not later & dims.symbols(left, right):
                holds = self.compare("EQ", self.size(left), self.size(right))
                # Braces would be taken for places of operands.
                said = message.replace("{", "(").replace("}", ")")
                self.call("shape_assertion", [], holds, has_side_effect=True, error_message=said)
        for op in region.ops:
            self.data_sizes.update(dict.fromkeys(op.defines, op.label))
            start = len(self.pieces)
            results = self._results(op, top)
            self.tensors.update(zip(op.results, results, strict=True))
            name = op.results[0].name if len(results) == 1 else None
            if name and self._is_last(results[0], start):
                self.pieces.append(f" loc({text.quoted(name)})")
        return [self.tensors[x] for x in region.results]

    def _is_last(self, x: Tensor, start: int) -> bool:
        """Whether the last line defines `x`, and has no name yet."""
        pieces = [p for p in self.pieces[max(start, len(self.pieces) - 3) :] if isinstance(p, str)]
        lines = [piece for piece in pieces if piece.startswith("\n")]
        defines = bool(lines) and lines[-1].lstrip().startswith(f"{x.name} = ")
        return defines and not pieces[-1].startswith(" loc(")

    def call(
        self, target: str, likes: Sequence[Like], *operands: Tensor, **attrs: Any
    ) -> list[Tensor]:
        return self.ops("custom_call", likes, *operands, call_target_name=target, **attrs)

    def _results(self, op: Op, top: bool) -> Sequence[Tensor]:
        if not all(isinstance(x.type, TensorType) for x in (*op.operands, *op.results)):
            raise UnsupportedError(
                f"{op.label} works on a list or a resource, and StableHLO has only tensors"
            )
        if op.results and not op.defines and all(x.size == 0 for x in op.results):
            return [self.full(x, 0) for x in op.results]
        b = Builder()
        b.origin = op.origin
        made = EXPANSIONS[op.kind](op, b) if op.kind in EXPANSIONS else None
        if made is None and op.kind in FORMS:
            results = FORMS[op.kind](op, self, *(self.tensors[x] for x in op.operands))
            if results is not None:
                return [results] if isinstance(results, Tensor) else list(results)
        if made is None and op.kind.decompose:
            made = b.decomposed(op)
        if made is None:
            self.refused[f"{op.kind.name} ({op.label})" if op.origin else op.kind.name] = None
            self.bind(results := list(map(self.fresh, op.results)), op.defines)
            return results
        b.region.results = [made] if isinstance(made, Value) else list(made)
        remove_dead_ops(b.region)
        if not self.stepped.isdisjoint(op.results):
            self.stepped.update(x for x in b.region.results if x.dtype in FLOATS)
        pairs = zip(self.write(b.region, [], top=top), op.results, strict=True)
        results = [
            x._replace(shape=y.shape)
            if x.type == text.tensor_type(y.dtype, y.shape)
            else self.reshape(x, y.shape)
            for x, y in pairs
        ]
        self.bind(results, op.defines)
        return results
