"""Recognising attention from the pieces that exporters write, and simplifying it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tensorkiln import ops
from tensorkiln.ir import Op, Shape, Value, dims
from tensorkiln.ir.types import BOOL, F32, HALVES
from tensorkiln.ops import Builder
from tensorkiln.ops.define import common_shape
from tensorkiln.passes.axes import stretched_shape
from tensorkiln.passes.matching import VIEWS, either_order, scalar, scaling, unbroadcast, uniform
from tensorkiln.rewrite import Rewriter, Rules

rules = Rules()

_MOST_STEPS = 10


class _Mask(NamedTuple):
    """Applied to `scores`. A float mask is added times `factor`; a bool one keeps where true."""

    value: Value
    scores: Shape
    factor: float = 1
    fill: float | None = None
    inverted: bool = False


class _Scores(NamedTuple):
    product: Op
    scale: float
    masks: tuple[_Mask, ...]


def _same_matrices(op: Op | None) -> Value | None:
    """The operand of an op that only regroups batches, or goes to or from sixteen bits."""
    if op is None or op.kind not in (ops.reshape, ops.cast):
        return None
    (x,), y = op.operands, op.result
    widths = {x.dtype, y.dtype} <= HALVES | {F32}
    return x if x.shape[-2:] == y.shape[-2:] and (widths or x.dtype == y.dtype) else None


def _without_nan_guard(b: Rewriter, weights: Value) -> Value | None:
    if (guard := weights.producer(ops.select)) is None:
        return None
    condition, if_true, if_false = guard.operands
    test = condition.producer(ops.not_equal, ops.equal)
    zero, kept = (if_true, if_false) if test and test.kind is ops.not_equal else (if_false, if_true)
    guards = test and test.operands == [kept, kept] and scalar(zero) == 0
    return kept if guards and b.uses(kept) == 3 else None


def _softmax_behind(b: Rewriter, weights: Value) -> tuple[Op, bool] | None:
    guarded = False
    if b.uses(weights) != 1:
        return None
    for _ in range(_MOST_STEPS):
        if softmax := weights.producer(ops.softmax):
            return (softmax, guarded) if softmax.axes == (weights.rank - 1,) else None
        if inner := _without_nan_guard(b, weights):
            guarded = True
        elif (inner := _same_matrices(weights.op)) is None or b.uses(inner) != 1:
            break
        weights = inner
    return None


def _steps_back(value: Value, scale: float) -> Iterator[tuple[Value, float, _Mask | None]]:
    """The ways to read `value` as a step from earlier scores, if `scale` multiplies it."""
    shape = value.shape
    if (scaled := scaling(value)) and scaled[1] > 0:
        yield scaled[0], scale * scaled[1], None
    elif op := value.producer(ops.add):
        for scores, mask in either_order(op):
            yield scores, scale, _Mask(mask, shape, scale)
    elif op := value.producer(ops.sub):
        yield op.operands[0], scale, _Mask(op.operands[1], shape, -scale)
    elif op := value.producer(ops.select):
        condition, if_true, if_false = op.operands
        for scores, other in ((if_true, if_false), (if_false, if_true)):
            if (fill := scalar(other)) is not None:
                yield scores, scale, _Mask(condition, shape, 1, fill * scale, other is if_true)


def _scores(b: Rewriter, value: Value, scale: float, steps: int) -> _Scores | None:
    op = value.op
    if op is None or not steps or b.uses(value) != 1:
        return None
    if op.kind is ops.matmul:
        return _Scores(op, scale, ())
    if inner := _same_matrices(op):
        return _scores(b, inner, scale, steps - 1)
    for inner, inner_scale, mask in _steps_back(value, scale):
        if inner.shape == value.shape and (found := _scores(b, inner, inner_scale, steps - 1)):
            return found._replace(masks=(*found.masks, mask)) if mask else found
    return None


def _rebatched(b: Builder, x: Value, old: Shape, new: Shape) -> Value:
    """For `x` whose batch stretches to `old`, the same with one that stretches to `new`."""
    if not x.rank or (old == new and x.rank == len(new) + 2):
        return x
    batch = stretched_shape(x.shape[:-2], old, new) if x.rank > 2 else (1,) * len(new)
    if batch is None:
        x, batch = b.broadcast(x, old + x.shape[-2:]), new
    return b.emit(ops.reshape, x, shape=batch + x.shape[-2:])


@rules.rule(ops.matmul)
def recognise_attention(op: Op, b: Rewriter) -> Value | None:
    weights, v = op.operands
    if (found := _softmax_behind(b, weights)) is None:
        return None
    softmax, guarded = found
    scores = _scores(b, softmax.operands[0], 1.0, _MOST_STEPS)
    if scores is None or weights.shape[:-2] != op.result.shape[:-2]:
        return None
    q, k = scores.product.operands
    fills = {mask.fill for mask in scores.masks if mask.fill is not None}
    dtypes = {q.dtype, v.dtype, *(mask.value.dtype for mask in scores.masks)} - {BOOL}
    # Two constant matrices with a softmax between them are layers, better run as such.
    layers = all(x.rank == 2 and x.constant is not None for x in (k, v))
    if len(fills) > 1 or len(dtypes) > 1 or layers:
        return None
    first, last = scores.product.result.shape[:-2], weights.shape[:-2]
    batches = [*(mask.scores[:-2] for mask in scores.masks), first, last]
    if len(set(map(dims.product, batches))) > 1:
        return None
    batch = max(batches, key=len)
    k = b.swap_axes(k, k.rank - 2, k.rank - 1)
    operands = [_rebatched(b, x, old, batch) for x, old in ((q, first), (k, first), (v, last))]
    if common_shape([x.shape[:-2] for x in operands]) != batch:
        return None
    for mask in scores.masks:
        value = b.not_(mask.value) if mask.inverted else mask.value
        value = value if mask.factor == 1 else b.mul(value, mask.factor)
        operands.append(_rebatched(b, value, mask.scores[:-2], batch))
    b.origin = softmax.origin
    fill = fills.pop() if fills else float("-inf")
    result = b.emit(ops.attention, *operands, scale=scores.scale, fill=fill, nan_to_zero=guarded)
    return b.reshape(result, op.result.shape)


def _unscaled(b: Rewriter, value: Value, steps: int) -> tuple[Value, float] | None:
    if b.uses(value) != 1:
        return None
    if scaled := scaling(value):
        return scaled if scaled[1] > 0 else None
    view = value.producer(*VIEWS)
    inner = _unscaled(b, view.operands[0], steps - 1) if view and steps else None
    return (b.again(view, inner[0]), inner[1]) if view and inner else None


@rules.rule(ops.attention)
def scale_into_attention(op: Op, b: Rewriter) -> Value | None:
    for position in (0, 1):
        if found := _unscaled(b, op.operands[position], _MOST_STEPS):
            operands = list(op.operands)
            operands[position] = found[0]
            return b.again(op, *operands, scale=op.scale * found[1])
    return None


@rules.rule(ops.attention)
def simplify_masks(op: Op, b: Rewriter) -> Value | None:
    masks = [unbroadcast(mask) for mask in op.operands[3:] if not _hides_nothing(mask)]
    return None if masks == op.operands[3:] else b.again(op, *op.operands[:3], *masks)


def _hides_nothing(mask: Value) -> bool:
    return uniform(mask) == (mask.dtype == BOOL)


@rules.rule(ops.attention)
def stretch_keys_and_values(op: Op, b: Rewriter) -> Value | None:
    q, k, v, *masks = op.operands
    pair = [unbroadcast(x) for x in (k, v)]
    pair = [
        x if x.shape[-2:] == old.shape[-2:] else old for x, old in zip(pair, (k, v), strict=True)
    ]
    if pair == [k, v] or q.shape[:-2] != op.result.shape[:-2]:
        return None
    return b.again(op, q, *pair, *masks)


@rules.rule(ops.attention)
def share_repeated_heads(op: Op, b: Rewriter) -> Value | None:
    """Query heads that share keys and values get an axis along which those stretch."""
    repeats = []
    for x in op.operands[1:3]:
        reshape = x.producer(ops.reshape)
        repeat = reshape.operands[0].producer(ops.broadcast) if reshape else None
        if (
            repeat is None
            or repeat.shape[-2:] != x.shape[-2:]
            or x.shape[:-2] != op.result.shape[:-2]
        ):
            return None
        repeats.append(repeat)
    old, new = op.result.shape[:-2], repeats[0].shape[:-2]
    if repeats[1].shape[:-2] != new or dims.product(old) != dims.product(new):
        return None
    q, _, _, *masks = op.operands
    q, *masks = (_rebatched(b, x, old, new) for x in (q, *masks))
    return b.reshape(b.again(op, q, repeats[0].result, repeats[1].result, *masks), op.result.shape)
