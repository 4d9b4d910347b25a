"""Symbolic integers: the sizes of tensors, and the indices of generated loops.

A `Dim` is an `int` or an `Expr`: a polynomial in canonical form over symbols, floor divisions,
minima and maxima. `a == b` therefore means "provably equal", and `a != b` only "not known to be
equal". Order is asked through `at_least`. Divisors are taken not to be zero: `n * m // n` is `m`.
One that is zero at run time gives a quotient of zero, and does not trap.
"""

from __future__ import annotations

import itertools
import keyword
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

Dim: TypeAlias = "int | Expr"
Monomial: TypeAlias = "tuple[Atom, ...]"


class Atom:
    """A factor that the polynomial form cannot look into. `text` is its identity."""

    __slots__ = ("high", "low", "symbols", "text")
    text: str
    low: float
    high: float
    symbols: frozenset[Symbol]

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.text == other.text

    def __lt__(self, other: Atom) -> bool:
        return self.text < other.text

    def __repr__(self) -> str:
        return self.text

    @property
    def dim(self) -> Expr:
        return Expr({(self,): 1})


class Symbol(Atom):
    """An integer known at run time: at least zero unless `signed`, and below `limit` if given."""

    __slots__ = ("limit", "name", "signed")

    def __init__(self, name: str, *, signed: bool = False, limit: Dim | None = None) -> None:
        self.name, self.signed, self.limit = name, signed, limit
        plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        self.text = f"signed({name!r})" if signed else name if plain else f"size({name!r})"
        self.low = -math.inf if signed else 0
        self.high = math.inf if limit is None else max(bounds(limit)[1] - 1, 0)
        self.symbols = frozenset([self])


class Compound(Atom):
    """`min`, `max` or floor division (`div`) of two dimensions."""

    __slots__ = ("kind", "left", "right")

    def __init__(self, kind: str, left: Dim, right: Dim, low: float, high: float) -> None:
        self.kind, self.left, self.right, self.low, self.high = kind, left, right, low, high
        self.text = f"{kind}({left}, {right})"
        self.symbols = symbols(left) | symbols(right)


class Expr:
    """A polynomial that is not constant. Arithmetic gives an `int` when the symbols cancel."""

    __slots__ = ("symbols", "terms", "text")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (-len(term[0]), term[0])))
        self.text = format_terms(([a.text for a in f], n) for f, n in self.terms.items())
        self.symbols = frozenset(s for factors in terms for atom in factors for s in atom.symbols)

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.text == other.text

    def __repr__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        raise TypeError(f"whether {self} is zero is not known until run time")

    def __add__(self, other: Dim) -> Dim:
        if other == 0:
            return self
        total = dict(self.terms)
        for factors, count in terms(other).items():
            total[factors] = total.get(factors, 0) + count
        return from_terms(total)

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        total: dict[Monomial, int] = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), terms(other).items()):
            factors = tuple(sorted(left + right))
            total[factors] = total.get(factors, 0) + a * b
        return from_terms(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_div(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_div(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - floor_div(self, other) * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - floor_div(other, self) * self


def format_terms(polynomial: Iterable[tuple[list[str], int]]) -> str:
    """Each term is the texts of its factors, and its coefficient."""
    text = ""
    for factors, count in polynomial:
        parts = [str(abs(count))] * (abs(count) != 1 or not factors) + factors
        text += ("-" if count < 0 else "+") + "*".join(parts)
    return text.removeprefix("+")


def terms(dim: Dim) -> Mapping[Monomial, int]:
    return dim.terms if isinstance(dim, Expr) else {(): int(dim)} if dim else {}


def from_terms(polynomial: Mapping[Monomial, int]) -> Dim:
    kept = {factors: count for factors, count in polynomial.items() if count}
    return Expr(kept) if any(kept) else kept.get((), 0)


def symbol(name: str) -> Expr:
    return Symbol(name).dim


def symbols(*dims: Dim) -> frozenset[Symbol]:
    return frozenset(s for dim in dims if isinstance(dim, Expr) for s in dim.symbols)


def as_atom(dim: Dim) -> Atom | None:
    if isinstance(dim, Expr) and len(dim.terms) == 1:
        ((factors, count),) = dim.terms.items()
        if count == 1 and len(factors) == 1:
            return factors[0]
    return None


def as_symbol(dim: Dim) -> Symbol | None:
    atom = as_atom(dim)
    return atom if isinstance(atom, Symbol) else None


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def total(dims: Iterable[Dim]) -> Dim:
    merged: dict[Monomial, int] = {}
    for dim in dims:
        for factors, count in terms(dim).items():
            merged[factors] = merged.get(factors, 0) + count
    return from_terms(merged)


def bounds(dim: Dim) -> tuple[float, float]:
    """An interval that holds every value of `dim`."""
    if not isinstance(dim, Expr):
        return dim, dim
    low: float = 0
    high: float = 0
    for factors, count in dim.terms.items():
        ends: list[float] = [count]
        for atom in factors:
            ends = [a and b and a * b for a in ends for b in (atom.low, atom.high)]
            ends = [min(ends), max(ends)]
        low, high = low + ends[0], high + ends[-1]
    return low, high


def at_least(a: Dim, b: Dim) -> bool:
    """Whether `a >= b` is provable."""
    return _nonnegative(a - b, depth=4, tried=_Tried())


def differ(a: Dim, b: Dim) -> bool:
    """Whether `a != b` is provable."""
    return a != b and (at_least(a, b + 1) or at_least(b, a + 1))


class _Tried(dict[tuple[Dim, int], bool]):
    """The answers of one search, by dimension and depth, and how many terms it has handled."""

    work = 0


def _nonnegative(dim: Dim, depth: int, tried: _Tried) -> bool:
    low, high = bounds(dim)
    if low >= 0 or high < 0 or depth == 0 or not isinstance(dim, Expr):
        return low >= 0
    if (dim, depth) not in tried:
        # A search that fails takes exponential time, and most that would have a counterexample.
        refuted = any(_sample(dim, *point) < 0 for point in _SAMPLE_POINTS)
        tried[dim, depth] = not refuted and _bounded_by_parts(dim, depth, tried)
    return tried[dim, depth]


# Giving up is safe: what is not proved is checked when the program runs.
_MOST_WORK = 20_000
_SAMPLE_POINTS = ((0, 0), (1, 0), (3, 0), (1009, 0), (1009, 1009), (3, 1009))


def _sample(dim: Dim, size: int, index: int) -> float:
    """The value for some choice of symbols, or NaN if that choice is not a legal one."""
    result: float = 0
    for factors, count in terms(dim).items():
        term: float = count
        for atom in factors:
            if isinstance(atom, Compound):
                a, b = _sample(atom.left, size, index), _sample(atom.right, size, index)
                if a != a or b != b or (atom.kind == "div" and b == 0):
                    return math.nan
                term *= (
                    a // b if atom.kind == "div" else min(a, b) if atom.kind == "min" else max(a, b)
                )
            elif isinstance(atom, Symbol) and atom.limit is not None:
                if not (limit := _sample(atom.limit, size, index)) > 0:
                    return math.nan
                term *= min(index, limit - 1)
            else:
                term *= -size if index and atom.low < 0 else size
        result += term
    return result


def _bounded_by_parts(dim: Expr, depth: int, tried: _Tried) -> bool:
    for factors, count in dim.terms.items():
        for position, atom in enumerate(factors):
            others = factors[:position] + factors[position + 1 :]
            if any(other.low < 0 for other in others):
                continue
            tried.work += len(dim.terms)
            if tried.work > _MOST_WORK:
                return False
            weight = from_terms({others: count})
            rest = dim - from_terms({factors: count})
            if isinstance(atom, Symbol):
                if count < 0 and atom.limit is not None:
                    return _nonnegative(rest + weight * (atom.limit - 1), depth, tried)
                continue
            assert isinstance(atom, Compound)
            if atom.kind != "div":
                # A minimum is at most each of its sides, and equal to one of them.
                quantifier = any if (atom.kind == "min") == (count < 0) else all
                sides = (atom.left, atom.right)
                if quantifier(
                    _nonnegative(rest + weight * side, depth - 1, tried) for side in sides
                ):
                    return True
            elif isinstance(atom.right, int) and atom.right > 0:
                slack = atom.right - 1
                worst = atom.left - (slack if count > 0 else 0)
                if _nonnegative(rest * atom.right + weight * worst + slack, depth - 1, tried):
                    return True
    return False


def minimum(a: Dim, b: Dim) -> Dim:
    return b if at_least(a, b) else a if at_least(b, a) else _extreme("min", min, a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return a if at_least(a, b) else b if at_least(b, a) else _extreme("max", max, a, b)


def _extreme(kind: str, pick: Callable[[float, float], float], a: Dim, b: Dim) -> Dim:
    a, b = sorted((a, b), key=str)
    return Compound(kind, a, b, *map(pick, bounds(a), bounds(b))).dim


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(dim, low), high)


def less(a: Dim, b: Dim) -> Dim:
    """One where `a < b`, else zero."""
    return clamp(b - a, 0, 1)


def equal(a: Dim, b: Dim) -> Dim:
    """One where `a == b`, else zero."""
    return 1 - less(a, b) - less(b, a)


def choose(condition: Dim, if_one: Dim, if_zero: Dim) -> Dim:
    return if_zero + condition * (if_one - if_zero)


def ceil_div(a: Dim, b: Dim) -> Dim:
    """For a positive `b`."""
    return floor_div(a + b - 1, b)


def round_up(a: Dim, multiple: int) -> Dim:
    return ceil_div(a, multiple) * multiple


def floor_div(a: Dim, b: Dim) -> Dim:
    if b == 0:
        return 0
    if not isinstance(a, Expr) and not isinstance(b, Expr):
        return a // b
    if isinstance(b, int) and b < 0:
        return floor_div(-a, -b)
    whole, rest = _long_division(a, b)
    if rest == 0 or (at_least(rest, 0) and at_least(b - 1, rest)):
        return whole
    if isinstance(b, int):
        return whole + _divide_by_constant(rest, b)
    natural = bounds(rest)[0] >= 0 and bounds(b)[0] >= 0
    low, high = (0, bounds(rest)[1]) if natural else (-math.inf, math.inf)
    return whole + Compound("div", rest, b, low, high).dim


def _long_division(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """`whole` and `rest` with `a == whole * b + rest`."""
    lead, scale = next(iter(terms(b).items()))
    whole: dict[Monomial, int] = {}
    for factors, count in terms(a).items():
        left = list(factors)
        if all(left.count(atom) >= lead.count(atom) for atom in lead):
            for atom in lead:
                left.remove(atom)
            if count % scale == 0 or not (factors or lead):
                whole[tuple(left)] = count // scale
    quotient = from_terms(whole)
    rest = a - quotient * b
    # With a divisor of several terms, a partial quotient only makes the remainder longer.
    return (0, a) if len(terms(rest)) > len(terms(a)) else (quotient, rest)


def _divide_by_constant(a: Dim, b: int) -> Dim:
    polynomial = terms(a)
    for step in sorted({math.gcd(count, b) for count in polynomial.values()} - {1}, reverse=True):
        fine = from_terms(
            {f: c % step if not f else c * bool(c % step) for f, c in polynomial.items()}
        )
        low, high = bounds(fine)
        if low >= 0 and high < step:
            return floor_div(
                from_terms({f: c // step for f, c in terms(a - fine).items()}), b // step
            )
    for factors, count in polynomial.items():
        inner = factors[0] if len(factors) == 1 and count == 1 else None
        if isinstance(inner, Compound) and inner.kind == "div" and isinstance(inner.right, int):
            return floor_div(inner.left + (a - inner.dim) * inner.right, inner.right * b)
    low, high = (end if math.isinf(end) else end // b for end in bounds(a))
    return int(low) if low == high else Compound("div", a, b, low, high).dim


COMPOUNDS: dict[str, Callable[[Dim, Dim], Dim]] = {"div": floor_div, "min": minimum, "max": maximum}


def substitute(dim: Dim, values: Mapping[Any, Dim]) -> Dim:
    """`dim` with some of its atoms replaced."""
    if not isinstance(dim, Expr):
        return dim

    def replaced(atom: Atom) -> Dim:
        found = values.get(atom)
        if found is not None:
            return found
        if isinstance(atom, Compound):
            left, right = substitute(atom.left, values), substitute(atom.right, values)
            if (left, right) != (atom.left, atom.right):
                return COMPOUNDS[atom.kind](left, right)
        return atom.dim

    return total(product(map(replaced, factors)) * count for factors, count in dim.terms.items())


def evaluate(dim: Dim, values: Mapping[Symbol, int]) -> int:
    """The value of `dim`; `values` must hold all of its symbols."""
    result = substitute(dim, values)
    assert isinstance(result, int), f"{result} has symbols that nothing has bound"
    return result
