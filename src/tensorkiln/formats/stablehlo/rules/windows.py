"""Reductions in windows, raised to pools and cumulative sums where they are such."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorkiln import ops
from tensorkiln.formats.stablehlo.importer import Importer, reads
from tensorkiln.formats.stablehlo.rules.movement import fixed, flipped, padded, spaced
from tensorkiln.formats.stablehlo.rules.reductions import (
    combiner,
    is_identity,
    reduced,
    split_operands,
)
from tensorkiln.formats.stablehlo.source import Block, Node
from tensorkiln.ir import Dim, Value, dims
from tensorkiln.ir.types import I64
from tensorkiln.ops.reduction import identity, window_counts

Pads = list[tuple[Dim, Dim]]


class _Geometry(NamedTuple):
    window: Sequence[Dim]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Pads


def pads_of(node: Node, b: Importer, count: int, given: Sequence[Value] = ()) -> Pads:
    """From the attribute, or from a dynamic op's operand."""
    array = node.attrs.get("padding")
    flat: Sequence[Dim]
    if given:
        flat = b.to_sizes(given[0])
    else:
        flat = [0] * 2 * count if array is None else array.ravel().tolist()
    return list(zip(flat[::2], flat[1::2], strict=True))


def without_cuts(b: Importer, x: Value, pads: Pads, fill: Value) -> tuple[Value, Pads]:
    """`x` less what negative pads cut from it, and the pads that are left."""
    cuts = [(dims.minimum(low, 0), dims.minimum(high, 0)) for low, high in pads]
    if any(dims.at_least(0, n + a + z) for n, (a, z) in zip(x.shape, cuts, strict=True)):
        # The cut at one end reaches into the padding at the other.
        return padded(b, x, pads, fill), [(0, 0)] * x.rank
    return padded(b, x, cuts, fill), [(dims.maximum(a, 0), dims.maximum(z, 0)) for a, z in pads]


def _geometry(node: Node, b: Importer, rank: int) -> _Geometry:
    names = ("window_dimensions", "window_strides", "window_dilations")
    window, strides, dilations = (node.attrs.get(name) or [1] * rank for name in names)
    return _Geometry(window, strides, dilations, pads_of(node, b, rank))


@reads("reduce_window")
def reduce_window(node: Node, b: Importer, *operands: Value) -> list[Value]:
    geometry, spacing = _geometry(node, b, operands[0].rank), node.attrs.get("base_dilations", ())
    return _windowed(b, node.blocks[0], *split_operands(node, b, operands), geometry, spacing)


@reads("@stablehlo.dynamic_reduce_window")
def dynamic_reduce_window(node: Node, b: Importer, *operands: Value) -> list[Value]:
    window, *steps, pads = operands[-5:]
    strides, spacing, dilations = (fixed(b, x, "strides and dilations") for x in steps)
    geometry = _Geometry(b.to_sizes(window), strides, dilations, pads_of(node, b, 0, [pads]))
    body = b.body_of(node.callees[0])
    return _windowed(b, body, *split_operands(node, b, operands), geometry, spacing)


def _windowed(
    b: Importer,
    body: Block,
    inputs: list[Value],
    starts: list[Value],
    geometry: _Geometry,
    spacing: Sequence[int],
) -> list[Value]:
    if not inputs[0].rank:
        return b.each(body, *starts, *inputs)
    gaps = [step - 1 for step in spacing]
    if combine := combiner(body):
        # As in XLA, the initial value counts once in each window, however much of it is padding.
        result = _pooled(b, combine, inputs[0], geometry, gaps)
        return [result] if is_identity(b, combine, starts[0]) else b.each(body, starts[0], result)
    inputs = [spaced(b, x, gaps, start) for x, start in zip(inputs, starts, strict=True)]
    x = inputs[0]
    if (found := _cumulative_axis(x, geometry)) and isinstance(x.size, int):
        return b.each(body, *starts, *_running(b, body, inputs, *found))
    inputs = [padded(b, x, geometry.pads, start) for x, start in zip(inputs, starts, strict=True)]
    geometry = geometry._replace(pads=[(0, 0)] * x.rank)
    taps = [_taps(b, x, geometry) for x in inputs]
    return reduced(b, body, taps, starts, range(1, 2 * x.rank, 2))


def _pooled(b: Importer, combine: str, x: Value, geometry: _Geometry, gaps: Sequence[int]) -> Value:
    neutral = b.constant(identity(combine, x.dtype), x.dtype)
    x = spaced(b, x, gaps, neutral)
    if found := _cumulative_axis(x, geometry):
        axis, backwards = found
        flips = [axis] * backwards
        result = b.emit(ops.cumulative, flipped(b, x, flips), combine=combine, axis=axis)
        return flipped(b, result, flips)
    x, pads = without_cuts(b, x, geometry.pads, neutral)
    return b.reduce_window(combine, x, *geometry._replace(pads=pads))


def _cumulative_axis(x: Value, geometry: _Geometry) -> tuple[int, bool] | None:
    """The axis, and whether the sum runs from its end."""
    moving = [
        i for i, slide in enumerate(zip(*geometry, strict=True)) if slide != (1, 1, 1, (0, 0))
    ]
    if len(moving) != 1:
        return None
    (axis,) = moving
    window, stride, dilation, pads = (part[axis] for part in geometry)
    size = x.shape[axis]
    if (window, stride, dilation) != (size, 1, 1) or pads not in ((size - 1, 0), (0, size - 1)):
        return None
    return axis, pads != (size - 1, 0)


def _running(
    b: Importer, body: Block, inputs: list[Value], axis: int, backwards: bool
) -> list[Value]:
    """Each round joins runs of twice the length, in their order: the body need not commute."""
    size: Any = inputs[0].shape[axis]
    for run in (2**step for step in range((size - 1).bit_length())):
        sides = (b.slice_axis(x, axis, start, size - run) for start in (0, run) for x in inputs)
        joined = b.each(body, *sides)
        done = [b.slice_axis(x, axis, size - run if backwards else 0, run) for x in inputs]
        pairs = zip(*((joined, done) if backwards else (done, joined)), strict=True)
        inputs = [b.concat(pair, axis) for pair in pairs]
    return inputs


def _taps(b: Importer, x: Value, geometry: _Geometry) -> Value:
    """With two axes for each of `x`: the window, and the place in it."""
    slides = zip(window_counts(x.shape, *geometry), *geometry[:3], strict=True)
    for axis, (count, window, stride, dilation) in reversed(list(enumerate(slides))):
        firsts = b.unsqueeze(b.mul(b.iota(count), stride), [1])
        x = b.gather(x, b.add(firsts, b.mul(b.iota(window), dilation)), axis)
    return x


@reads("select_and_scatter")
def select_and_scatter(node: Node, b: Importer, x: Value, source: Value, start: Value) -> Value:
    choose, merge = node.blocks
    geometry, combine = _geometry(node, b, x.rank), combiner(merge)
    if combine is None:
        raise b.unsupported("its scatter must add, multiply, or take a minimum or maximum")
    # Padding is never chosen. It has the position of a spare element, for windows of only padding.
    spare = b.tensor(x.size, I64)
    values = padded(b, x, geometry.pads, b.constant(0, x.dtype))
    places = padded(b, b.reshape(b.iota(x.size), x.shape), geometry.pads, spare)
    window: Any = geometry.window
    best: list[Value] = []
    for tap in itertools.product(*map(range, window)):
        seen = [b.slice(y, tap, source.shape, geometry.strides) for y in (values, places)]
        if best:
            (stays,) = b.each(choose, best[0], seen[0])
            stays = b.or_(b.equal(seen[1], spare), b.and_(b.not_equal(best[1], spare), stays))
            seen = [b.select(stays, old, new) for old, new in zip(best, seen, strict=True)]
        best = seen
    flat = b.broadcast(b.cast(start, node.dtype), [x.size + 1])
    flat = b.scatter_nd(flat, b.unsqueeze(best[1], [x.rank]), b.cast(source, node.dtype), combine)
    return b.reshape(b.slice_axis(flat, 0, 0, x.size), x.shape)
