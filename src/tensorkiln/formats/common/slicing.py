"""Slices, splits and mirrored pads, as TensorFlow and TFLite have them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln.formats.common.context import Context
from tensorkiln.formats.common.shapes import size_pairs, stands_for_rest, with_rest
from tensorkiln.ir import Dim, Value, dims
from tensorkiln.ir.types import I64
from tensorkiln.ops import Builder
from tensorkiln.ops.movement import from_start, python_range


class Masks(NamedTuple):
    """A bit for each entry of a strided slice. With `offset`, ends count from their starts."""

    begin: int
    end: int
    ellipsis: int
    new_axis: int
    shrink_axis: int
    offset: bool = False


def element(b: Builder, vector: Value, position: int) -> Value:
    return b.cast(b.reshape(b.slice_axis(vector, 0, position, 1), ()), I64)


def slice_(node: Context, b: Builder, x: Value, begin: Value, size: Value) -> Value:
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
        shape.append(dims.choose(stands_for_rest(count), whole - start, count))
        for large, small in ((start, 0), (shape[-1], 0), (whole, start + shape[-1])):
            b.require_at_least(large, small, f"the slice does not lie within {x.type}")
    return b.slice(x, starts, shape)


def strided_slice(
    node: Context, b: Builder, x: Value, begin: Value, end: Value, strides: Value, masks: Masks
) -> Value:
    steps = node.static_ints(strides)
    if 0 in steps or not begin.size == end.size == len(steps):
        raise node.error("needs a start, an end and a step that is not zero for each axis")
    axis = 0
    for i, step in enumerate(steps):
        bit = 1 << i
        if masks.ellipsis & bit:
            later = sum(not masks.new_axis >> j & 1 for j in range(i + 1, len(steps)))
            axis = max(x.rank - later, axis)
        elif masks.new_axis & bit:
            x, axis = b.unsqueeze(x, [axis]), axis + 1
        elif masks.shrink_axis & bit:
            if step < 0:
                # TensorFlow refuses this, and LiteRT leaves the result unwritten.
                raise node.error(f"an axis that it removes needs a positive step, not {step}")
            index = b.constant(0, I64) if masks.begin & bit else element(b, begin, i)
            x = _take_one(b, x, axis, index)
        else:
            start = None if masks.begin & bit else node.sizes(begin)[i]
            stop = None if masks.end & bit else node.sizes(end)[i]
            if masks.offset and stop is not None:
                stop += python_range(x.shape[axis], start, None, step)[0]
                # LiteRT counts such an end from the back when it copies, but not when it allocates.
                b.require_at_least(stop, 0, f"its offset ends before the start of {x.type}")
            first, count = python_range(x.shape[axis], start, stop, step)
            x = b.slice_axis(x, axis, 0 if count == 0 else first, count, step)
            axis += 1
    return x


def _take_one(b: Builder, x: Value, axis: int, index: Value) -> Value:
    if (known := b.known_sizes(index)) is None:
        return b.gather(x, index, axis)
    at = from_start(known[0], x.shape[axis])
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


def split(node: Context, b: Builder, axis: Value, x: Value, count: int) -> list[Value]:
    at = node.axis(node.static_int(axis), x.rank)
    return _parts(b, x, at, [x.shape[at] // count] * count)


def split_v(node: Context, b: Builder, x: Value, lengths: Value, axis: Value) -> list[Value]:
    at, sizes = node.axis(node.static_int(axis), x.rank), node.sizes(lengths)
    flags = list(map(stands_for_rest, sizes))
    rest = x.shape[at] - dims.total(with_rest(sizes, flags, 0))
    return _parts(b, x, at, with_rest(sizes, flags, rest))


def unpack(b: Builder, x: Value, axis: int, count: int) -> list[Value]:
    return [b.squeeze(part, [axis]) for part in _parts(b, x, axis, [1] * count)]


def mirror_pad(node: Context, b: Builder, x: Value, pads: Value, skip: int) -> Value:
    """`skip` is one if the element at the edge is not repeated."""
    for axis, (size, (low, high)) in enumerate(zip(x.shape, size_pairs(node, pads), strict=True)):
        if (low, high) != (0, 0):
            b.require_at_least(size - skip, dims.maximum(low, high), f"the pads exceed {x.type}")
            before = [b.slice_axis(x, axis, low - 1 + skip, low, -1)] if low != 0 else []
            after = [b.slice_axis(x, axis, size - 1 - skip, high, -1)] if high != 0 else []
            x = b.concat([*before, x, *after], axis)
    return x
