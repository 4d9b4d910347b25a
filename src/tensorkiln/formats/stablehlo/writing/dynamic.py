"""Expansions of the ops whose results have sizes that depend on data."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops
from tensorkiln.formats.stablehlo.writing.writer import expansion
from tensorkiln.ir import Dim, Op, Value, dims
from tensorkiln.ir.types import BOOL, FLOATS, I64, U8
from tensorkiln.ops import Builder


def _true_places(b: Builder, op: Op, mask: Value) -> Value:
    """Where a vector is true. It binds the symbol that `op` defines."""
    b.emit_all(ops.read_sizes, b.reduce("sum", b.cast(mask, I64), [0]), defines=op.defines)
    _, order = b.top_k(b.cast(mask, U8), mask.size, 0)
    return b.slice_axis(order, 0, 0, op.defines[0].dim)


def _unravelled(b: Builder, places: Value, shape: Sequence[Dim]) -> list[Value]:
    strides = (dims.product(shape[axis + 1 :]) for axis in range(len(shape)))
    quotients = (b.div(places, dims.maximum(stride, 1)) for stride in strides)
    return [b.apply(ops.rem, x, dims.maximum(n, 1)) for x, n in zip(quotients, shape, strict=True)]


@expansion(ops.dynamic.nonzero)
def nonzero(op: Op, b: Builder) -> Value:
    (mask,) = op.operands
    places = _true_places(b, op, b.reshape(mask, [mask.size]))
    return b.stack(_unravelled(b, places, mask.shape), 0)


@expansion(ops.dynamic.unique)
def unique(op: Op, b: Builder) -> list[Value]:
    (x,) = op.operands
    length, width = x.shape[0], dims.product(x.shape[1:])
    rows = b.reshape(b.cast(x, U8) if x.dtype == BOOL else x, [length, width])

    def by_column(step: Value, order: Value) -> list[Value]:
        keys = b.gather(b.gather(rows, b.sub(width - 1, step), 1), order, 0)
        return [b.gather(order, b.top_k(keys, length, 0, largest=False)[1], 0)]

    every = b.iota(length)
    (order,) = b.scan(width, [every], by_column)
    ordered = b.gather(rows, order, 0)
    before = b.gather(ordered, b.maximum(b.sub(every, 1), 0), 0)
    differs = b.not_equal(ordered, before)
    if x.dtype in FLOATS and width == 1:
        differs = b.and_(differs, b.not_(b.is_nan(before)))
    starts = b.or_(b.reduce("max", differs, [1]), b.equal(every, 0))
    firsts = b.gather(order, _true_places(b, op, starts), 0)
    groups = b.sub(b.emit(ops.cumulative, b.cast(starts, I64), combine="sum", axis=0), 1)
    inverse = b.scatter_elements(every, order, groups, 0)
    if not op.sorted:
        firsts, moved = b.top_k(firsts, firsts.size, 0, largest=False)
        inverse = b.gather(b.scatter_elements(moved, moved, b.iota(moved.size), 0), inverse, 0)
    zeros, ones = b.full(firsts.shape, 0, I64), b.full([length], 1, I64)
    return [firsts, inverse, b.scatter_elements(zeros, inverse, ones, 0, "sum")]


@expansion(ops.non_max_suppression)
def non_max_suppression(op: Op, b: Builder) -> Value:
    """One step for each box in order of score, over all images and classes at once."""
    boxes, scores, limit, overlap, *least = map(b.widen, op.operands)
    count = scores.shape[2]
    # Negating puts NaN last.
    negated, order = b.top_k(b.neg(scores), count, 2, largest=False)
    boxes = b.gather_nd(boxes, b.unsqueeze(order, [3]), 1)
    first, second = (b.slice_axis(boxes, 3, start, 2) for start in (0, 2))
    if op.centred:
        low, high = b.sub(first, b.div(second, 2)), b.add(first, b.div(second, 2))
    else:
        low, high = b.minimum(first, second), b.maximum(first, second)
    areas, every = b.reduce("prod", b.sub(high, low), [3]), b.along(b.iota(count), 2, 3)

    def suppress(step: Value, alive: Value) -> list[Value]:
        is_kept, own_low, own_high, area = (
            b.gather(x, b.reshape(step, [1]), 2) for x in (alive, low, high, areas)
        )
        sides = b.sub(b.minimum(high, own_high), b.maximum(low, own_low))
        shared = b.reduce("prod", b.maximum(sides, 0), [3])
        close = b.less(overlap, b.div(shared, b.sub(b.add(area, areas), shared)))
        return [b.and_(alive, b.not_(b.and_(b.and_(close, is_kept), b.less(step, every))))]

    alive = b.less(least[0], b.neg(negated)) if least else b.full(scores.shape, True, BOOL)
    (alive,) = b.scan(count, [alive], suppress)
    ranks = b.emit(ops.cumulative, b.cast(alive, I64), combine="sum", axis=2)
    places = _true_places(b, op, b.reshape(b.and_(alive, b.less_equal(ranks, limit)), [alive.size]))
    image, label, _ = _unravelled(b, places, scores.shape)
    return b.stack([image, label, b.gather(b.reshape(order, [order.size]), places, 0)], 1)
