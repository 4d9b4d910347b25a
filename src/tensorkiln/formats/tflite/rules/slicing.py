"""Slices, splits and pads."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tensorkiln.formats.tflite.node import Node, reads
from tensorkiln.formats.tflite.rules.shapes import size_pairs, stored_zero, with_rest
from tensorkiln.ir import Dim, Value, dims
from tensorkiln.ir.types import I64
from tensorkiln.ops import Builder


def element(b: Builder, vector: Value, position: int) -> Value:
    return b.cast(b.reshape(b.slice_axis(vector, 0, position, 1), ()), I64)


@reads("SLICE", moves=True)
def slice_(node: Node, b: Builder, x: Value, begin: Value, size: Value) -> Value:
    counts = node.sizes(size)
    if b.known_sizes(begin) is None and all(isinstance(n, int) and n >= 0 for n in counts):
        # As sizes, starts that depend on data would need the host.
        for axis, count in enumerate(counts):
            if count != x.shape[axis]:
                places = b.add(b.iota(count), element(b, begin, axis))
                x = b.gather(x, b.select(b.less(places, 0), x.shape[axis], places), axis)
        return x
    starts, shape = node.sizes(begin), []
    for start, count, whole in zip(starts, counts, x.shape, strict=True):
        shape.append(dims.choose(dims.less(count, 0), whole - start, count))
        for large, small in ((start, 0), (shape[-1], 0), (whole, start + shape[-1])):
            b.require_at_least(large, small, f"the slice does not lie within {x.type}")
    return b.slice(x, starts, shape)


def _from_start(bound: Dim, size: Dim) -> Dim:
    return bound + dims.less(bound, 0) * size


def _range(size: Dim, start: Dim | None, end: Dim | None, step: int) -> tuple[Dim, Dim]:
    """The first index and the count, by Python's rules."""
    low, high = (0, size) if step > 0 else (-1, size - 1)
    first, last = (
        default if bound is None else dims.clamp(_from_start(bound, size), low, high)
        for bound, default in zip((start, end), (low, high)[:: 1 if step > 0 else -1], strict=True)
    )
    return first, dims.maximum(
        dims.ceil_div(last - first if step > 0 else first - last, abs(step)), 0
    )


@reads("STRIDED_SLICE", moves=True)
def strided_slice(
    node: Node, b: Builder, x: Value, begin: Value, end: Value, strides: Value
) -> Value:
    options, steps = node.options, node.static_ints(strides)
    if 0 in steps or not begin.size == end.size == len(steps):
        raise node.error("needs a start, an end and a step that is not zero for each axis")
    axis = 0
    for i, step in enumerate(steps):
        bit = 1 << i
        if options.ellipsisMask & bit:
            later = sum(not options.newAxisMask >> j & 1 for j in range(i + 1, len(steps)))
            axis = max(x.rank - later, axis)
        elif options.newAxisMask & bit:
            x, axis = b.unsqueeze(x, [axis]), axis + 1
        elif options.shrinkAxisMask & bit:
            index = b.constant(0, I64) if options.beginMask & bit else element(b, begin, i)
            x = _take_one(b, x, axis, index)
        else:
            start = None if options.beginMask & bit else node.sizes(begin)[i]
            stop = None if options.endMask & bit else node.sizes(end)[i]
            if options.offset and stop is not None:
                stop += _range(x.shape[axis], start, None, step)[0]
            first, count = _range(x.shape[axis], start, stop, step)
            x = b.slice_axis(x, axis, 0 if count == 0 else first, count, step)
            axis += 1
    return x


def _take_one(b: Builder, x: Value, axis: int, index: Value) -> Value:
    if (known := b.known_sizes(index)) is None:
        return b.gather(x, index, axis)
    at = _from_start(known[0], x.shape[axis])
    for large, small in ((at, 0), (x.shape[axis], at + 1)):
        b.require_at_least(large, small, f"index {known[0]} is out of range for {x.type}")
    return b.squeeze(b.slice_axis(x, axis, at, 1), [axis])


def _parts(b: Builder, x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    message = f"parts of {list(sizes)} do not add up to {x.shape[axis]}"
    b.require_equal(dims.total(sizes), x.shape[axis], message)
    for size in sizes:
        b.require_at_least(size, 0, message)
    starts = itertools.accumulate(sizes[:-1], initial=0)
    return [b.slice_axis(x, axis, start, size) for start, size in zip(starts, sizes, strict=True)]


@reads("SPLIT", moves=True)
def split(node: Node, b: Builder, axis: Value, x: Value) -> list[Value]:
    at, count = node.axis(node.static_int(axis), x.rank), node.output_count
    return _parts(b, x, at, [x.shape[at] // count] * count)


@reads("SPLIT_V", moves=True)
def split_v(node: Node, b: Builder, x: Value, lengths: Value, axis: Value) -> list[Value]:
    at, sizes = node.axis(node.static_int(axis), x.rank), node.sizes(lengths)
    flags = [dims.less(size, 0) for size in sizes]
    rest = x.shape[at] - dims.total(with_rest(sizes, flags, 0))
    return _parts(b, x, at, with_rest(sizes, flags, rest))


@reads("UNPACK", moves=True)
def unpack(node: Node, b: Builder, x: Value) -> list[Value]:
    axis = node.axis(node.options.axis, x.rank)
    return [b.squeeze(part, [axis]) for part in _parts(b, x, axis, [1] * node.output_count)]


@reads("PAD", "PADV2", stored=True)
def pad(node: Node, b: Builder, x: Value, pads: Value, value: Value | None = None) -> Value:
    value = stored_zero(node, b, x) if value is None else b.reshape(value, ())
    return b.pad(x, size_pairs(node, pads), value)


@reads("MIRROR_PAD", moves=True)
def mirror_pad(node: Node, b: Builder, x: Value, pads: Value) -> Value:
    skip = node.choice("mode", "MirrorPadMode", {"REFLECT": 1, "SYMMETRIC": 0})
    for axis, (size, (low, high)) in enumerate(zip(x.shape, size_pairs(node, pads), strict=True)):
        if (low, high) != (0, 0):
            b.require_at_least(size - skip, dims.maximum(low, high), f"the pads exceed {x.type}")
            before = [b.slice_axis(x, axis, low - 1 + skip, low, -1)] if low != 0 else []
            after = [b.slice_axis(x, axis, size - 1 - skip, high, -1)] if high != 0 else []
            x = b.concat([*before, x, *after], axis)
    return x


@reads("DILATE", moves=True)
def dilate(node: Node, b: Builder, x: Value, dilations: Value, value: Value) -> Value:
    for axis, k in enumerate(node.static_ints(dilations)):
        shape = list(x.shape)
        pads = [(0, k - 1 if i == axis + 1 else 0) for i in range(x.rank + 1)]
        spread = b.pad(b.unsqueeze(x, [axis + 1]), pads, b.reshape(value, ()))
        shape[axis] *= k
        x = b.slice_axis(b.reshape(spread, shape), axis, 0, dims.maximum(shape[axis] - k + 1, 0))
    return x
