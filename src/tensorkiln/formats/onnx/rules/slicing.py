"""Slice, Split and Pad."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from tensorkiln.formats.onnx.node import Node, reads
from tensorkiln.formats.onnx.rules.shapes import natural_sizes
from tensorkiln.ir import Dim, Value, dims
from tensorkiln.ir.limits import LARGEST_SIZE
from tensorkiln.ir.types import I64
from tensorkiln.ops import Builder, read_sizes, rem

# Exporters write "to the end" as any number from here up.
_FAR = 10**7
# In characters. Each slice can triple a formula, and proofs about a long one take minutes.
_LONGEST_FORMULA = 1000


@reads("Slice", until=9)
def slice_by_attributes(node: Node, b: Builder, x: Value) -> Value:
    starts, ends = node.attr("starts"), node.attr("ends")
    return _slice(node, b, x, starts, ends, node.attr("axes", range(len(starts))), None)


@reads("Slice", since=10)
def slice_(
    node: Node,
    b: Builder,
    x: Value,
    starts: Value,
    ends: Value,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    listed, strides = node.static_lists(axes, steps)
    firsts = node.sizes(starts)
    listed = list(range(len(firsts))) if listed is None else listed
    return _slice(node, b, x, firsts, node.sizes(ends), listed, strides)


def _slice(
    node: Node,
    b: Builder,
    x: Value,
    starts: Sequence[Dim],
    ends: Sequence[Dim],
    axes: Sequence[int],
    steps: Sequence[int] | None,
) -> Value:
    steps = steps or [1] * len(axes)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise node.error("needs a start, an end and a step that is not zero for each axis")
    firsts: list[Dim] = [0] * x.rank
    shape, strides = list(x.shape), [1] * x.rank
    for axis, start, end, step in zip(node.axes(axes), starts, ends, steps, strict=True):
        size, step = x.shape[axis], max(min(step, LARGEST_SIZE), -LARGEST_SIZE)
        start, end = _shortened(b, start, signed=True), _shortened(b, end, signed=True)
        computed = not isinstance(start, int) or not isinstance(end, int)
        at_least_zero = functools.partial(_at_least_zero, node, assume=computed)
        start, end = _position(node, start, size), _position(node, end, size)
        if step > 0 and _takes_one(node, start, end, size):
            count: Dim = 1
        elif step > 0:
            start, end = (
                dims.minimum(at_least_zero(start), size),
                dims.minimum(at_least_zero(end), size),
            )
            count = dims.ceil_div(at_least_zero(end - start), step)
        else:
            start, end = dims.clamp(start, 0, size - 1), dims.clamp(end, -1, size - 1)
            count = dims.maximum(dims.ceil_div(start - end, -step), 0)
        count = _shortened(b, count, signed=False)
        if (moving := _by_counter(node, b, start, count)) is not None:
            x, start, step = b.gather(x, b.add(b.mul(b.iota(count), step), moving), axis), 0, 1
        firsts[axis], shape[axis], strides[axis] = start, count, 1 if count in (0, 1) else step
    return b.slice(x, firsts, shape, strides)


def _shortened(b: Builder, size: Dim, *, signed: bool) -> Dim:
    """The size, or a symbol that is given its value when the model runs."""
    if len(str(size)) <= _LONGEST_FORMULA:
        return size
    symbol = b.fresh_symbol(signed=signed)
    b.emit_all(read_sizes, b.from_sizes(size), defines=[symbol])
    return symbol.dim


def _position(node: Node, bound: Dim, size: Dim) -> Dim:
    """A bound counted from the start. It may still lie outside the axis."""
    if isinstance(bound, int) and not isinstance(size, int):
        far = abs(bound) >= _FAR
        if abs(bound) >= LARGEST_SIZE or (far and node.assume_at_least(abs(bound) - 1, size)):
            return size if bound > 0 else -1
    if _at_least_zero(node, bound, assume=True) == bound:
        return bound
    if _at_least_zero(node, -1 - bound, assume=True) == -1 - bound:
        return bound + size
    return bound + dims.less(bound, 0) * size


def _at_least_zero(node: Node, size: Dim, *, assume: bool) -> Dim:
    """With `assume`, a size such as `n - 1`, which only an empty input makes negative, is kept."""
    if assume and len(node.importer.b.open_regions) == 1:
        filled = dims.substitute(size, {symbol: symbol.dim + 1 for symbol in dims.symbols(size)})
        if dims.at_least(filled, 0) and node.assume_at_least(size, 0):
            return size
    return dims.maximum(size, 0)


def _takes_one(node: Node, start: Dim, end: Dim, size: Dim) -> bool:
    """Whether this is `[:1]` or `[-1:]` of an axis that can be taken not to be empty."""
    ends = (start, end) in ((0, 1), (size - 1, size))
    return ends and len(node.importer.b.open_regions) == 1 and node.assume_at_least(size, 1)


def _by_counter(node: Node, b: Builder, start: Dim, count: Dim) -> Value | None:
    """`start` as a tensor, if it moves with a loop's counter: as a size it would need the host."""
    counters = node.importer.counters
    moving = dims.symbols(start) & counters.keys()
    if len(moving) != 1 or dims.symbols(count) & counters.keys():
        return None
    (counter,) = moving
    offset = dims.substitute(start, {counter: 0})
    stride = dims.substitute(start, {counter: 1}) - offset
    if start != offset + stride * counter.dim:
        return None
    return b.add(b.mul(counters[counter], stride), offset)


def split_by_sizes(b: Builder, x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    message = f"parts of {list(sizes)} do not add up to {x.shape[axis]}"
    b.require_equal(dims.total(sizes), x.shape[axis], message)
    sizes = natural_sizes(b, sizes)
    starts = itertools.accumulate(sizes[:-1], initial=0)
    return [b.slice_axis(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


@reads("Split")
def split(node: Node, b: Builder, x: Value, lengths: Value | None = None) -> list[Value]:
    axis, count = node.axis(default=0), node.output_count
    size = x.shape[axis]
    if sizes := node.attr("split", ()) if lengths is None else node.sizes(lengths):
        if len(sizes) != count:
            raise node.error(f"has {len(sizes)} sizes for {count} outputs")
    elif node.opset < 18:
        sizes = [size // count] * count
    else:
        if node.attr("num_outputs", count) != count:
            raise node.error(f"num_outputs is {node.attr('num_outputs')}, but it has {count}")
        chunk = dims.ceil_div(size, count)
        sizes = [chunk] * (count - 1) + [size - chunk * (count - 1)]
        if isinstance(size, int):
            sizes = [dims.clamp(size - chunk * i, 0, chunk) for i in range(count)]
    return split_by_sizes(b, x, axis, sizes)


@reads("Pad", until=10)
def pad_by_attributes(node: Node, b: Builder, x: Value) -> Value:
    value = b.tensor(node.attr("value", 0.0), x.dtype)
    amounts = node.attr("paddings" if node.opset < 2 else "pads")
    return _pad(node, b, x, amounts, value, range(x.rank))


@reads("Pad", since=11)
def pad(
    node: Node,
    b: Builder,
    x: Value,
    amounts: Value,
    value: Value | None = None,
    axes: Value | None = None,
) -> Value:
    listed = range(x.rank) if axes is None else node.axes(node.static_ints(axes))
    value = b.tensor(0, x.dtype) if value is None or value.size == 0 else b.reshape(value, ())
    return _pad(node, b, x, node.sizes(amounts), value, listed)


def _pad(
    node: Node, b: Builder, x: Value, amounts: Sequence[Dim], value: Value, axes: Sequence[int]
) -> Value:
    mode = node.one_of("mode", ("constant", "edge", "reflect", "wrap"), "constant")
    if len(amounts) != 2 * len(axes):
        raise node.error(f"has {len(amounts)} pads for {len(axes)} axes")
    pads: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    shape = list(x.shape)
    for axis, low, high in zip(axes, amounts, amounts[len(axes) :], strict=False):
        pads[axis], shape[axis] = (low, high), shape[axis] + low + high
        b.require_at_least(shape[axis], 0, f"the pads remove more than all of {x.type}")
    added = [(dims.maximum(low, 0), dims.maximum(high, 0)) for low, high in pads]
    removed = [dims.maximum(-low, 0) for low, _ in pads]
    if mode == "constant":
        return b.slice(b.pad(x, added, value), removed, shape)
    for axis, (low, high) in enumerate(added):
        kept = shape[axis] - low - high
        b.require_at_least(kept, dims.minimum(low + high, 1), "there is nothing to pad from")
        x = b.slice_axis(x, axis, removed[axis], kept)
        if (low, high) != (0, 0):
            x = _extend(b, x, axis, low, high, mode)
    return x


def _extend(b: Builder, x: Value, axis: int, low: Dim, high: Dim, mode: str) -> Value:
    size = x.shape[axis]
    if mode == "edge":
        ends = [
            b.broadcast(b.slice_axis(x, axis, at, 1), (*x.shape[:axis], n, *x.shape[axis + 1 :]))
            for at, n in ((0, low), (size - 1, high))
        ]
    elif not dims.at_least(size - (mode == "reflect"), dims.maximum(low, high)):
        return b.gather(x, _periodic_places(b, size, low, high, mode), axis)
    elif mode == "reflect":
        ends = [b.slice_axis(x, axis, low, low, -1), b.slice_axis(x, axis, size - 2, high, -1)]
    else:
        ends = [b.slice_axis(x, axis, size - low, low), b.slice_axis(x, axis, 0, high)]
    return b.concat([part for part in (ends[0], x, ends[1]) if part.shape[axis] != 0] or [x], axis)


def _periodic_places(b: Builder, size: Dim, low: Dim, high: Dim, mode: str) -> Value:
    period = dims.maximum(size if mode == "wrap" else 2 * size - 2, 1)
    places = b.add(b.iota(size + low + high), low * period - low)
    phase = b.apply(rem, places, b.tensor(period, I64))
    return phase if mode == "wrap" else b.minimum(phase, b.sub(period, phase))
