"""What each op needs of its operands to compute a window of its result."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from tensorkiln import ops
from tensorkiln.ir import Op, OpKind, Shape, Value, dims
from tensorkiln.passes.axes import inverse, permuted, reshape_groups
from tensorkiln.passes.matching import product_behind
from tensorkiln.passes.narrow.windows import Part, Span, Window, span, window_shape


class Plan(NamedTuple):
    """With `attrs` changed, the op gives `result` from these windows of its operands.

    Along each axis `result` is what was asked for, or everything. Without `attrs` there is
    nothing to compute: the first operand's window is the result.
    """

    result: Window
    operands: list[Window]
    attrs: Mapping[str, Any] | None


def whole(value: Value) -> Window:
    return (None,) * value.rank


def _except(window: Window, axes: Collection[int]) -> Window:
    return tuple(None if axis in axes else part for axis, part in enumerate(window))


def _stretched(own: Shape, shape: Shape, window: Window) -> Window:
    return tuple(part if a == b else None for a, b, part in zip(own, shape, window, strict=False))


def _across(op: Op, window: Window, axes: Collection[int] = ()) -> Plan:
    """For an op whose results depend on whole lines along `axes`, and on nothing beside them."""
    window = _except(window, axes)
    return Plan(window, [_stretched(x.shape, op.result.shape, window) for x in op.operands], {})


def _elementwise(op: Op, window: Window) -> Plan:
    product = product_behind(op.result)
    if product and product.kind is not ops.matmul:
        # A slice that a convolution cannot absorb would part it from its epilogue.
        window = _conv(product, window).result if product.kind is ops.conv else whole(op.result)
    return _across(op, window)


def _broadcast(op: Op, window: Window) -> Plan:
    return _across(op, window)._replace(attrs={"shape": window_shape(window, op.shape)})


def _pad(op: Op, window: Window) -> Plan:
    return _across(op, window, [axis for axis, pair in enumerate(op.pads) if pair != (0, 0)])


def _transpose(op: Op, window: Window) -> Plan:
    return Plan(window, [permuted(window, inverse(op.perm))], {})


def _reduction(op: Op, window: Window) -> Plan:
    if op.keepdims:
        return _across(op, window, op.axes)
    parts = iter(window)
    needed = tuple(None if axis in op.axes else next(parts) for axis in range(op.operands[0].rank))
    return Plan(window, [needed], {})


def _reshape(op: Op, window: Window) -> Plan:
    (x,) = op.operands
    given, needed = list(whole(op.result)), list(whole(x))
    for old, new in reshape_groups(x.shape, op.shape) or ():
        inner = [
            dims.product(permuted(s, axes[1:])) for s, axes in ((x.shape, old), (op.shape, new))
        ]
        part = window[new[0]]
        if x.shape[old[0]] * inner[0] != op.shape[new[0]] * inner[1]:
            continue
        if inner[0] == inner[1]:
            given[new[0]] = needed[old[0]] = part
        elif isinstance(part, Span) and part.step == 1 and isinstance(inner[0], int):
            start, count = part.start * inner[1], part.count * inner[1]
            if start % inner[0] == 0 and count % inner[0] == 0:
                given[new[0]], needed[old[0]] = part, Span(start // inner[0], count // inner[0])
    return Plan(tuple(given), [tuple(needed)], {"shape": window_shape(tuple(given), op.shape)})


def _slice(op: Op, window: Window) -> Plan:
    window = tuple(part if isinstance(part, Span) else None for part in window)
    needed = []
    for size, start, count, step, part in zip(
        op.operands[0].shape, op.starts, op.shape, op.steps, window, strict=True
    ):
        if isinstance(part, Span):
            start, count, step = start + part.start * step, part.count, part.step * step
        needed.append(span(start, count, step, size))
    return Plan(window, [tuple(needed)], None)


def _gather(op: Op, window: Window) -> Plan:
    x, indices = op.operands
    end, size, listed = op.axis + indices.rank, x.shape[op.axis], indices.constant
    picks: Part = None
    if listed is not None and listed.ndim == 1 and isinstance(size, int):
        positions = listed.tolist() if listed.size < size else []
        if positions and -size <= min(positions) and max(positions) < size:
            picks, window = tuple(i % size for i in positions), _except(window, [op.axis])
    needed = [(*window[: op.axis], picks, *window[end:]), window[op.axis : end]]
    return Plan(window, needed, None if picks else {})


def _batch(x: Value, op: Op, window: Window) -> Window:
    return _stretched(x.shape[:-2], op.result.shape, window)


def _matmul(op: Op, window: Window) -> Plan:
    (a, b), (rows, columns) = op.operands, window[-2:]
    needed = [(*_batch(a, op, window), rows, None), (*_batch(b, op, window), None, columns)]
    return Plan(window, needed, {})


def _attention(op: Op, window: Window) -> Plan:
    (q, k, v, *masks), (rows, columns) = op.operands, window[-2:]
    needed = [
        (*_batch(q, op, window), rows, None),
        (*_batch(k, op, window), None, None),
        (*_batch(v, op, window), None, columns),
    ]
    needed += [_stretched(m.shape, op.result.shape, (*window[:-1], None)) for m in masks]
    return Plan(window, needed, {})


def _conv(op: Op, window: Window) -> Plan:
    x, filters = op.operands
    channel = x.rank - 1 if op.channels_last else 1
    spatial = [axis for axis in range(1, x.rank) if axis != channel]
    given = list(_except(window, [*spatial, channel] if op.groups > 1 else spatial))
    needed = list(_except(window, range(1, x.rank)))
    pads, strides = list(op.pads), list(op.strides)
    for at, axis in enumerate(spatial):
        part, size = window[axis], x.shape[axis]
        if not isinstance(part, Span) or part.step < 1 or not dims.at_least(part.count, 1):
            continue
        first = part.start * strides[at] - pads[at][0]
        reach = (filters.shape[2 + at] - 1) * op.dilations[at] + 1
        end = first + (part.count - 1) * part.step * strides[at] + reach
        if (
            not dims.symbols(first, end, size)
            and dims.at_least(size - 1, first)
            and dims.at_least(end, 1)
        ):
            start, stop = dims.maximum(first, 0), dims.minimum(end, size)
            given[axis], needed[axis] = part, span(start, stop - start, 1, size)
            pads[at], strides[at] = (start - first, end - stop), strides[at] * part.step
    windows = [tuple(needed), (given[channel], *whole(filters)[1:])]
    return Plan(tuple(given), windows, {"pads": pads, "strides": strides})


_PLANS: dict[OpKind, Callable[[Op, Window], Plan]] = {
    ops.broadcast: _broadcast,
    ops.pad: _pad,
    ops.transpose: _transpose,
    ops.reshape: _reshape,
    ops.slice_: _slice,
    ops.gather: _gather,
    ops.matmul: _matmul,
    ops.attention: _attention,
    ops.conv: _conv,
    **dict.fromkeys((ops.reduce, ops.mean, ops.arg_reduce), _reduction),
    **dict.fromkeys((ops.concat, ops.cumulative), lambda op, w: _across(op, w, [op.axis])),
    **dict.fromkeys(
        (ops.softmax, ops.log_softmax, ops.layer_norm, ops.rms_norm),
        lambda op, w: _across(op, w, op.axes),
    ),
}


def planner(op: Op) -> Callable[[Op, Window], Plan] | None:
    return _elementwise if op.kind.elementwise else _PLANS.get(op.kind)
