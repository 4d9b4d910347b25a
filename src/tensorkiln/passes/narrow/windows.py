"""The part of a tensor that is used."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln.ir import Dim, Shape, Symbol, Value, dims
from tensorkiln.ir.types import I64
from tensorkiln.ops import Builder


@dataclass(frozen=True, slots=True)
class Span:
    start: Dim
    count: Dim
    step: int = 1


# Along one axis: evenly spaced positions, listed positions, or all of them.
Part: TypeAlias = Span | tuple[int, ...] | None
Window: TypeAlias = tuple[Part, ...]


def span(start: Dim, count: Dim, step: int, size: Dim) -> Part:
    step = 1 if count == 1 else step
    return None if (start, count, step) == (0, size, 1) else Span(start, count, step)


def window_shape(window: Window, shape: Shape) -> Shape:
    return tuple(
        size if part is None else part.count if isinstance(part, Span) else len(part)
        for part, size in zip(window, shape, strict=True)
    )


def symbols_of(part: Part) -> frozenset[Symbol]:
    return dims.symbols(part.start, part.count) if isinstance(part, Span) else frozenset()


def union(a: Part, b: Part, size: Dim) -> Part:
    """A part that holds both."""
    if a == b:
        return a
    if not isinstance(a, Span) or not isinstance(b, Span) or (a.step, b.step) != (1, 1):
        return None
    if symbols_of(a) or symbols_of(b) or not a.count or not b.count:
        return None
    start = dims.minimum(a.start, b.start)
    return span(start, dims.maximum(a.start + a.count, b.start + b.count) - start, 1, size)


def take(b: Builder, x: Value, held: Window, wanted: Window) -> Value:
    """`wanted` of a tensor, from `x`, which is a `union` of such windows of it."""
    parts = [_within(have, want) for have, want in zip(held, wanted, strict=True)]
    spans = [p if isinstance(p, Span) else Span(0, n) for p, n in zip(parts, x.shape, strict=True)]
    x = b.slice(x, [s.start for s in spans], [s.count for s in spans], [s.step for s in spans])
    for axis, part in enumerate(parts):
        if isinstance(part, tuple):
            x = b.gather(x, b.constant(part, I64), axis)
    return x


def _within(held: Part, wanted: Part) -> Part:
    if held is None or held == wanted:
        return None if held == wanted else wanted
    assert isinstance(held, Span) and isinstance(wanted, Span)
    return Span(wanted.start - held.start, wanted.count)
