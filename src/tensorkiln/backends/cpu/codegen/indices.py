"""Symbolic dimensions as integer code."""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln.backends.cpu.codegen.code import Code
from tensorkiln.backends.cpu.codegen.function import Reg
from tensorkiln.ir import Dim, Symbol, dims

Resolver = Callable[[Symbol], Reg]


def index_terms(k: Code, dim: Dim, resolve: Resolver) -> list[Reg]:
    """Addends of `dim`, those of outer loops first so that their sum is hoisted."""
    addends = []
    for factors, count in dims.terms(dim).items():
        term = k.constant(count)
        for factor in sorted((_atom(k, atom, resolve) for atom in factors), key=_outermost_first):
            term = term * factor
        addends.append(term)
    return sorted(addends, key=_outermost_first)


def index(k: Code, dim: Dim, resolve: Resolver) -> Reg:
    total = k.constant(0)
    for term in index_terms(k, dim, resolve):
        total = total + term
    return total


def _outermost_first(value: Reg) -> tuple[int, int]:
    return value.lanes, value.depth


def _atom(k: Code, atom: dims.Atom, resolve: Resolver) -> Reg:
    if isinstance(atom, Symbol):
        return resolve(atom)
    assert isinstance(atom, dims.Compound)
    a, b = index(k, atom.left, resolve), index(k, atom.right, resolve)
    if atom.kind != "div":
        return k.minimum(a, b) if atom.kind == "min" else k.maximum(a, b)
    if dims.bounds(atom.right)[0] < 0:
        a, b = k.select(b < 0, -a, a), k.select(b < 0, -b, b)
    if dims.bounds(atom.left)[0] >= 0 and dims.bounds(atom.right)[0] >= 0:
        quotient = k.quotient(a, b)
    else:
        sign = a >> 63
        quotient = k.quotient(a ^ sign, b) ^ sign
    return quotient if isinstance(atom.right, int) else k.select(b.equals(0), 0, quotient)
