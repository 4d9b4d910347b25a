"""Finding the first inner tensor at which another model parts from a source.

The search goes back from the outputs that differ, and stops at tensors that the other model has
too, under any name and in any layout. So a difference that does no harm, such as channels that
were scaled and then scaled back, is passed over.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.backends.arguments import is_float
from tensorkiln.ir import Array, Module, Value
from tensorkiln.ir.traverse import reads
from tensorkiln.ir.types import F64
from tensorkiln.tools import tensors
from tensorkiln.tools.compare import MASKED, distance

# Above this, trying every order of the axes takes too long.
_HIGHEST_RANK = 6
# A difference this far below the limit may still grow past it later.
_FAINT = 0.05


class Place(NamedTuple):
    """`error` is None if the other model has no tensor of this name, and none that is equal.

    `since` is the first tensor before it that could not be compared, as it was fused away.
    """

    tensor: str | None
    op: str
    error: float | None = None
    since: str | None = None

    def __str__(self) -> str:
        text = f"{self.tensor!r}, from {self.op}" if self.tensor else f"the result of {self.op}"
        if self.error is not None and self.error < math.inf:
            text += f", by {self.error:.2g}"
        if self.since:
            text += f" (or one that it is fused with, from {self.since!r} on)"
        return text


class _Match(NamedTuple):
    """The error of the tensor of the same name, the least of any, and whether any is as large."""

    named: float | None
    least: float
    has_peer: bool


def first_difference(
    source: Module,
    inputs: Mapping[str, Array],
    outputs: Collection[str],
    others: Sequence[tensors.Seen],
    limit: float,
    *,
    coarse: bool,
) -> Place | None:
    """`outputs` differ. If `coarse`, as in quantized models, no two tensors are quite the same."""
    pool, matches = _Pool(others, limit), dict[Value, _Match]()
    tensors.observe(source, inputs, lambda x, array: matches.update({x: pool.match(x.name, array)}))

    def same(value: Value, bound: float) -> bool:
        return value in matches and matches[value].least <= bound

    results = zip(source.output_names, source.body.results, strict=True)
    ends = [x for name, x in results if any(n == name or n.startswith(f"{name}[") for n in outputs)]
    reached = _upstream(ends, lambda x: same(x, limit if coarse else _FAINT * limit))
    suspects = [x for x in matches if x in reached and not same(x, limit)]
    inner = [x for x in suspects if x not in source.body.results]
    named = [x for x in suspects if matches[x].named is not None]
    keeps_names = any(
        m.named is not None and x not in source.body.results for x, m in matches.items()
    )
    if named and (keeps_names or not inner):
        unseen = _upstream(named[:1], lambda x: same(x, limit)) - {named[0]}
        since = next((x.name for x in suspects if x in unseen and x.name), None)
        return Place(named[0].name, _label(named[0]), matches[named[0]].named, since)
    # What the other model computes in another way, such as a mask, may have no peer at all.
    likely = [x for x in suspects if matches[x].has_peer] or suspects
    first = next((x for x in likely if x.name and x not in source.body.results), None)
    first = first or next(iter(likely), None)
    return Place(first.name, _label(first), matches[first].named) if first else None


def _label(value: Value) -> str:
    assert value.op is not None
    return value.op.label


def _upstream(ends: Sequence[Value], stops: Callable[[Value], bool]) -> set[Value]:
    found, waiting = set(), list(ends)
    while waiting:
        if (value := waiting.pop()) not in found and not stops(value):
            found.add(value)
            waiting += reads(value.op) if value.op else ()
    return found


class _Pool:
    """The other model's tensors."""

    def __init__(self, others: Sequence[tensors.Seen], limit: float) -> None:
        self.limit = limit
        self.by_name = {name: array for name, array in others if name}
        self.by_size: dict[int, list[tuple[Array, Array]]] = defaultdict(list)
        for _, array in others:
            self.by_size[array.size].append((_outline(array), array))

    def match(self, name: str | None, expected: Array) -> _Match:
        twin = self.by_name.get(name or "")
        named = None if twin is None else _least_error(twin, expected)
        least, outline = math.inf if named is None else named, _outline(expected)
        bound = self.limit * np.abs(outline).max()
        peers = self.by_size.get(expected.size, ())
        for other, array in peers:
            if least <= _FAINT * self.limit:
                break
            if array is not twin and np.abs(other - outline).max() <= bound:
                error = _least_error(array, expected)
                least = least if error is None else min(least, error)
        return _Match(named, least, bool(peers) and is_float(expected.dtype))


def _outline(array: Array) -> Array:
    """Numbers that no layout changes, and that are as close as two tensors are."""
    numbers = array.astype(F64).ravel()
    numbers = numbers[np.isfinite(numbers) & (numbers > MASKED)]
    return np.array([f(numbers) if numbers.size else 0 for f in (np.min, np.max, np.mean)])


def _least_error(actual: Array, expected: Array) -> float | None:
    if is_float(actual.dtype) != is_float(expected.dtype):
        return None
    if expected.dtype.kind in "iu" and expected.itemsize <= 2:
        # Quantized values, whose rounding may fall either way.
        actual, expected = actual.astype(F64), expected.astype(F64)
    errors = []
    for view in _views(actual, expected.shape):
        if is_float(expected.dtype) and (masked := expected < MASKED).any():
            masked &= (view < MASKED) & ((expected < -1e8) | np.isclose(view, expected, 1e-3))
            errors.append(distance(view[~masked], expected[~masked]))
        else:
            errors.append(distance(view, expected))
    return min(errors, default=None)


def _views(array: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """Every way to give the array this shape by moving axes, or else by reshaping."""
    array, sizes = array.squeeze(), tuple(size for size in shape if size != 1)
    if sorted(array.shape) == sorted(sizes) and array.ndim <= _HIGHEST_RANK:
        for order in itertools.permutations(range(array.ndim)):
            if (moved := array.transpose(order)).shape == sizes:
                yield moved.reshape(shape)
    elif array.size == math.prod(shape):
        yield array.reshape(shape)
