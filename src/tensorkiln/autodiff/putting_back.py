"""Putting values back at the places that they were taken from."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops
from tensorkiln.ir import Dim, Shape, Value, dims
from tensorkiln.ops import Builder


def margins(b: Builder, x: Value, pads: Sequence[tuple[Dim, Dim]], fill: float = 0) -> Value:
    """Pads, or crops where a count is negative."""
    grown = [(dims.maximum(low, 0), dims.maximum(high, 0)) for low, high in pads]
    shape = [size + low + high for size, (low, high) in zip(x.shape, pads, strict=True)]
    starts = [dims.maximum(-low, 0) for low, _ in pads]
    return b.slice(b.pad(x, grown, fill), starts, shape)


def spaced(b: Builder, x: Value, steps: Sequence[int]) -> Value:
    """Each element followed by zeros, up to its step along each axis. A select fuses; a pad not."""
    for axis, step in enumerate(steps):
        if step > 1:
            first = b.along(b.equal(b.iota(step), 0), axis + 1, x.rank + 1)
            shape = (*x.shape[:axis], x.shape[axis] * step, *x.shape[axis + 1 :])
            x = b.emit(ops.reshape, b.select(first, b.unsqueeze(x, [axis + 1]), 0), shape=shape)
    return x


def embedded(
    b: Builder, x: Value, starts: Sequence[Dim], steps: Sequence[int], shape: Shape
) -> Value:
    """Zeros of this shape, whose slice from `starts` by `steps` is `x`."""
    lows, strides = list(starts), []
    for axis, (count, step) in enumerate(zip(x.shape, steps, strict=True)):
        strides.append(1 if count == 1 else abs(step))
        if step < 0:
            x, lows[axis] = b.flip(x, axis), starts[axis] + (count - 1) * step
    x = spaced(b, x, strides)
    sides = zip(lows, x.shape, shape, strict=True)
    return margins(b, x, [(low, size - low - own) for low, own, size in sides])


def summed_rows(b: Builder, x: Value, indices: Value, values: Value, axis: int) -> Value:
    """`x` with `values` added at the places that `gather(x, indices, axis)` reads."""
    taken = range(axis, axis + indices.rank)
    values = b.transpose(values, [*taken, *(i for i in range(values.rank) if i not in taken)])
    places = b.unsqueeze(indices, [indices.rank])
    return b.move_axis(b.scatter_nd(b.move_axis(x, axis, 0), places, values, "sum"), 0, axis)
