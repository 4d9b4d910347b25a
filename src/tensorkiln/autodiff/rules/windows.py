"""Pooling. Each input reads the few windows that hold it, so nothing is scattered."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorkiln import ops
from tensorkiln.autodiff.putting_back import margins
from tensorkiln.autodiff.replay import replay
from tensorkiln.autodiff.sums import respelled
from tensorkiln.autodiff.sweep import through
from tensorkiln.autodiff.table import Share, Step, rule
from tensorkiln.ir import Dim, Op, Value, dims
from tensorkiln.ir.types import F32
from tensorkiln.ops import Builder
from tensorkiln.ops.reduction import identity

# Each place in a window is a term of one formula, so larger windows are taken an axis at a time.
_MOST_TAPS = 32


class _Axis(NamedTuple):
    window: Any
    stride: int
    dilation: int
    pads: tuple[Dim, Dim]

    @property
    def lags(self) -> int:
        """Over how many strides a window reaches."""
        return int((self.window - 1) * self.dilation // self.stride + 1)


_IDLE = _Axis(1, 1, 1, (0, 0))


@rule(ops.reduce_window)
def reduce_window(s: Step, b: Builder) -> Sequence[Share]:
    op, x = s.op, s.op.operands[0]
    axes = list(map(_Axis, op.window, op.strides, op.dilations, op.pads))
    if op.combine == "sum" and set(op.strides) <= {1}:
        reaches = [(axis.window - 1) * axis.dilation for axis in axes]
        pads = [(n - low, n - high) for n, (low, high) in zip(reaches, op.pads, strict=True)]
        none = [(0, 0)] * x.rank
        u = margins(b, s.u, pads)
        return [b.reduce_window("sum", u, op.window, op.strides, op.dilations, none)]
    if op.combine == "sum" and not dims.symbols(*op.window) and {a.lags for a in axes} <= {1}:
        return [_spread(b, x, s.u, None, axes)]
    if op.combine == "prod" or not dims.at_least(_MOST_TAPS, dims.product(op.window)):
        parts = Builder()
        parts.origin = op.origin
        parts.region.results = [_axis_by_axis(parts, op, axes)]
        return through(s, b, *replay(b, parts.region, []))
    return [_spread(b, x, s.u, None if op.combine == "sum" else _winners(b, op, axes), axes)]


def _axis_by_axis(b: Builder, op: Op, axes: Sequence[_Axis]) -> Value:
    """The last axis goes first, so that a tie still goes to the first place in row-major order."""
    x = op.operands[0]
    for position, axis in reversed(list(enumerate(axes))):
        if axis == _IDLE:
            continue
        window, strides, dilations, pads = zip(
            *(axis if i == position else _IDLE for i in range(x.rank)), strict=True
        )
        if op.combine != "prod" and dims.at_least(_MOST_TAPS, axis.window):
            x = b.reduce_window(op.combine, x, window, strides, dilations, pads)
            continue
        firsts = b.mul(b.unsqueeze(b.iota(op.result.shape[position]), [1]), axis.stride)
        places = b.add(firsts, b.mul(b.iota(axis.window), axis.dilation))
        seen = b.gather(b.pad(x, pads, identity(op.combine, x.dtype)), places, position)
        if op.combine in ("max", "min"):
            attrs = {"combine": op.combine, "axes": [position + 1], "keepdims": True, "last": False}
            best = b.emit(ops.arg_reduce, seen, **attrs)
            x = b.squeeze(b.gather_elements(seen, best, position + 1), [position + 1])
        else:
            x = b.reduce(op.combine, seen, [position + 1])
    return x


def _winners(b: Builder, op: Op, axes: Sequence[_Axis]) -> Value:
    """For each window, the number of its first place that holds the result."""
    (x,), y = op.operands, op.result
    # NaN equals nothing, so padding never wins, not even over an infinity.
    x = b.pad(x, op.pads, math.nan)
    taps = list(itertools.product(*(range(axis.window) for axis in axes)))
    winners = b.full(y.shape, len(taps) - 1, F32)
    for number, tap in reversed(list(enumerate(taps[:-1]))):
        starts = [place * axis.dilation for place, axis in zip(tap, axes, strict=True)]
        winners = b.select(b.equal(b.slice(x, starts, y.shape, op.strides), y), number, winners)
    return winners


def _tap_numbers(axes: Sequence[_Axis]) -> Iterator[tuple[tuple[int, ...], Any]]:
    """For each lag, which place of its window lies at each phase of the strides, or -1."""
    numbers = np.full([axis.lags * axis.stride for axis in axes], -1, F32)
    window = [axis.window for axis in axes]
    places = tuple(np.s_[: (a.window - 1) * a.dilation + 1 : a.dilation] for a in axes)
    numbers[places] = np.arange(math.prod(window)).reshape(window)
    for lag in itertools.product(*(range(axis.lags) for axis in axes)):
        phases = (np.s_[n * a.stride : (n + 1) * a.stride] for n, a in zip(lag, axes, strict=True))
        if ((own := numbers[tuple(phases)]) >= 0).any():
            yield lag, own


def _spread(b: Builder, x: Value, u: Value, winners: Value | None, axes: Sequence[_Axis]) -> Value:
    """Sends each window's gradient to its winner, or without `winners` to all of its places.

    An axis of the input is seen as blocks of one stride each, and then the phases within a block.
    """
    blocks = [count + axis.lags - 1 for count, axis in zip(u.shape, axes, strict=True)]
    room = [(axis.lags - 1, axis.lags - 1) for axis in axes]

    def split(counts: Sequence[Dim], phases: Sequence[int]) -> tuple[Dim, ...]:
        pairs = zip(counts, phases, axes, strict=True)
        return tuple(n for *pair, axis in pairs for n in pair[: 1 + (axis.stride > 1)])

    def shifted(padded: Value, lag: Sequence[int]) -> Value:
        starts = [axis.lags - 1 - n for n, axis in zip(lag, axes, strict=True)]
        return b.reshape(b.slice(padded, starts, blocks), split(blocks, [1] * x.rank))

    u, winners = b.pad(u, room), winners and b.pad(winners, room)
    total = None
    for lag, numbers in _tap_numbers(axes):
        numbers, term = numbers.reshape(split([1] * x.rank, numbers.shape)), shifted(u, lag)
        if winners is not None:
            term = b.select(b.equal(shifted(winners, lag), b.constant(numbers)), term, 0)
        elif (numbers < 0).any():
            term = b.select(b.constant(numbers >= 0), term, 0)
        total = term if total is None else b.add(total, term)
    assert total is not None
    total = b.broadcast(total, split(blocks, [axis.stride for axis in axes]))
    lengths = tuple(count * axis.stride for count, axis in zip(blocks, axes, strict=True))
    sides = zip(axes, lengths, x.shape, strict=True)
    cuts = [(-axis.pads[0], size + axis.pads[0] - length) for axis, length, size in sides]
    return margins(b, respelled(b, total, lengths), cuts)
