"""Running a region's ops again in another place, since its values cannot be seen from outside."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorkiln.autodiff.table import no_gradient
from tensorkiln.ir import Check, Dim, Effect, Op, Region, Symbol, Value, dims
from tensorkiln.ir.traverse import copy_op, free_symbols, map_dims, reads
from tensorkiln.ops import Builder


class Copier:
    """Copies the ops of `program`, with `sizes` for its symbols and new ones for those it binds."""

    def __init__(self, b: Builder, program: Sequence[Op], sizes: Mapping[Symbol, Dim]) -> None:
        self.sizes = dict(sizes)
        self._fresh: dict[Symbol, Symbol] = {}
        for old in (symbol for op in Region(ops=list(program)).walk() for symbol in op.defines):
            limit = None if old.limit is None else self.size(old.limit)
            self._fresh[old] = b.fresh_symbol(signed=old.signed, limit=limit)
            self.sizes[old] = self._fresh[old].dim

    def size(self, size: Dim) -> Dim:
        return dims.substitute(size, self.sizes)

    def copy(self, op: Op, values: dict[Value, Value]) -> Op:
        copy = copy_op(op, values, self.size if self.sizes else None)
        for inner in Region(ops=[copy]).walk():
            if inner.defines:
                inner.attrs = {**inner.attrs, "defines": tuple(map(self._fresh.get, inner.defines))}
        return copy


class Replay(NamedTuple):
    program: list[Op]
    results: list[Value]


def replay(
    b: Builder,
    region: Region,
    arguments: Sequence[Value],
    sizes: Mapping[Symbol, Dim] | None = None,
) -> Replay:
    """Emits what the region's results need. `sizes` stand for the symbols of its parameters."""
    needed = _needed(region)
    copier = Copier(b, needed, sizes or {})
    values = dict(zip(region.params, arguments, strict=True))
    program, outer = [], (b.origin, b.device)
    for op in needed:
        copy = copier.copy(op, values)
        b.origin, b.device = op.origin, op.device
        results = b.emit_all(copy.kind, *copy.operands, regions=copy.regions, **copy.attrs)
        copy.results = tuple(results)
        values.update(zip(op.results, results, strict=True))
        program.append(copy)
    b.origin, b.device = outer
    b.region.checks += [Check(*map_dims(tuple(check), copier.size)) for check in region.checks]
    return Replay(program, [values.get(value, value) for value in region.results])


def _needed(region: Region) -> list[Op]:
    """The ops that the results and checks depend on. An effect must not happen a second time."""
    live = set(region.results)
    symbols = {s for check in region.checks for s in dims.symbols(check.left, check.right)}
    binds, kept = any(op.defines for op in region.ops), []
    for op in reversed(region.ops):
        if live.isdisjoint(op.results) and symbols.isdisjoint(op.defines):
            continue
        if op.effect & ~Effect.EXCHANGE:
            raise no_gradient(
                op,
                "it has effects or draws random numbers, and the branch or loop that holds it "
                "runs a second time on the way back",
                "Move it out of the branch or loop, or declare it pure if it is a custom op",
            )
        live.update(reads(op))
        if binds:
            symbols |= free_symbols(op)
        kept.append(op)
    return kept[::-1]
