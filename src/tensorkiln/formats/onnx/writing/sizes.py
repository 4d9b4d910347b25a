"""Symbolic sizes as ONNX tensors, computed from the shapes of tensors at hand."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from tensorkiln.formats.onnx.writing.graph import Tensor
from tensorkiln.ir import Dim, Symbol, TensorType, Value, dims
from tensorkiln.ir.dims import Atom, Compound, Expr
from tensorkiln.ir.types import I64

if TYPE_CHECKING:
    from tensorkiln.formats.onnx.writing.writer import Writer


class Sizes:
    """Every size is an int64 vector of one element. `near` are the operands of the current op."""

    def __init__(self, writer: Writer) -> None:
        self.w = writer
        self.near: Sequence[Value] = ()
        self._holders: dict[Symbol, tuple[Value, int]] = {}

    def bind(self, value: Value, symbols: Collection[Symbol] | None) -> None:
        if isinstance(value.type, TensorType):
            for axis, size in enumerate(value.shape):
                symbol = dims.as_symbol(size)
                if symbol and (symbol in symbols if symbols else symbol not in self._holders):
                    self._holders[symbol] = (value, axis)

    def assign(self, symbol: Symbol, vector: Tensor) -> None:
        self.w.made[(symbol.dim,)] = vector

    def scalar(self, size: Dim) -> Tensor:
        if isinstance(size, int):
            return self.w.ints(size)
        return self.w.with_axes("Squeeze", self.vector([size]), [0])

    def vector(self, sizes: Sequence[Dim]) -> Tensor:
        key = tuple(sizes)
        if all(isinstance(size, int) for size in key):
            return self.w.ints(key)
        if key not in self.w.made:
            self.w.made[key] = self._from_shape(key) or self._assembled(key)
        tensor: Tensor = self.w.made[key]
        return tensor

    def _from_shape(self, sizes: tuple[Dim, ...]) -> Tensor | None:
        held = [self._holders[s][0] for s in sorted(dims.symbols(*sizes)) if s in self._holders]
        for value in (*held, *self.near):
            if isinstance(value.type, TensorType):
                for start in range(value.rank - len(sizes) + 1):
                    if value.shape[start : start + len(sizes)] == sizes:
                        return self._shape(value, start, start + len(sizes))
        return None

    def _shape(self, value: Value, start: int, end: int) -> Tensor:
        w = self.w
        if w.opset >= 15:
            last = None if end == value.rank else end
            return w.node("Shape", value, dtype=I64, start=start or None, end=last)
        whole = w.node("Shape", value, dtype=I64)
        if end - start == value.rank:
            return whole
        return w.node("Slice", whole, w.ints([start]), w.ints([end]))

    def _assembled(self, sizes: tuple[Dim, ...]) -> Tensor:
        if len(sizes) == 1:
            assert isinstance(sizes[0], Expr)
            return self._polynomial(sizes[0])
        parts: list[Tensor] = []
        for fixed, run in itertools.groupby(sizes, lambda size: isinstance(size, int)):
            own = tuple(run)
            whole = self.w.ints(own) if fixed else self.w.made.get(own) or self._from_shape(own)
            parts += [whole] if whole else [self.vector([size]) for size in own]
        return self.w.node("Concat", *parts, axis=0)

    def _polynomial(self, size: Expr) -> Tensor:
        w = self.w
        if atom := dims.as_atom(size):
            return self._atom(atom)
        *rest, (factors, count) = sorted(size.terms.items(), key=lambda term: term[1] < 0)
        if rest:
            operator = "Sub" if count < 0 else "Add"
            parts = dims.from_terms(dict(rest)), dims.from_terms({factors: abs(count)})
            return w.node(operator, *(self.vector([part]) for part in parts))
        if count != 1:
            return w.node("Mul", self.vector([dims.from_terms({factors: 1})]), w.ints([count]))
        vectors = (self.vector([factor.dim]) for factor in factors)
        return functools.reduce(functools.partial(w.node, "Mul"), vectors)

    def _atom(self, atom: Atom) -> Tensor:
        w = self.w
        assert isinstance(atom, Compound), f"nothing has bound the size {atom}"
        if atom.kind != "div":
            return w.extreme(atom.kind.title(), self.vector([atom.left]), self.vector([atom.right]))
        divisor = atom.right
        # As in the IR, dividing by a size of zero must not fail.
        divisor = dims.maximum(divisor, 1) if dims.at_least(divisor, 0) else divisor
        left, right = self.vector([atom.left]), self.vector([divisor])
        if not (dims.at_least(atom.left, 0) and dims.at_least(divisor, 0)):
            # Div rounds towards zero.
            left = w.node("Sub", left, w.node("Mod", left, right))
        return w.node("Div", left, right)
