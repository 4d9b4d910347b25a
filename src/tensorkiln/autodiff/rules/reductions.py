"""Reductions along axes, whole and running."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops
from tensorkiln.autodiff.putting_back import margins
from tensorkiln.autodiff.rules.elementwise import scaled
from tensorkiln.autodiff.sums import respelled, zeros_like
from tensorkiln.autodiff.table import Share, Step, rule
from tensorkiln.ir import Value, dims
from tensorkiln.ops import Builder
from tensorkiln.passes.axes import inverse
from tensorkiln.passes.matching import kept_shape


def _lined_up(s: Step, b: Builder, reduced: Value) -> Value:
    return respelled(b, reduced, kept_shape(s.op.operands[0], s.op.axes))


@rule(ops.mean)
def mean(s: Step, b: Builder) -> Sequence[Share]:
    count = dims.product(s.op.operands[0].shape[axis] for axis in s.op.axes)
    return [b.div(b.widen(_lined_up(s, b, s.u)), count)]


@rule(ops.reduce)
def reduce(s: Step, b: Builder) -> Sequence[Share]:
    (x,), u = s.op.operands, _lined_up(s, b, s.u)
    if s.op.combine == "sum":
        return [u]
    if s.op.combine == "prod":
        return [scaled(b, u, _product_of_others(b, x, s.op.axes))]
    found, u = b.equal(x, _lined_up(s, b, s.op.result)), b.widen(u)
    ties = b.reduce("sum", b.cast(found, u.dtype), s.op.axes, keepdims=True)
    return [b.select(found, b.div(u, ties), 0)]


def _running(b: Builder, combine: str, x: Value, axis: int) -> Value:
    return b.emit(ops.cumulative, x, combine=combine, axis=axis)


def _product_before(b: Builder, x: Value, axis: int) -> Value:
    shift = [(1, -1) if i == axis else (0, 0) for i in range(x.rank)]
    return _running(b, "prod", margins(b, x, shift, 1), axis)


def _product_of_others(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    """Without dividing, so that zeros are right."""
    perm = [*axes, *(axis for axis in range(x.rank) if axis not in axes)]
    turned = b.transpose(x, perm)
    shape = turned.shape
    flat = respelled(b, turned, (dims.product(shape[: len(axes)]), *shape[len(axes) :]))
    after = b.flip(_product_before(b, b.flip(flat, 0), 0), 0)
    others = b.mul(_product_before(b, flat, 0), after)
    return b.transpose(respelled(b, others, shape), inverse(perm))


@rule(ops.cumulative)
def cumulative(s: Step, b: Builder) -> Sequence[Share]:
    (x,), axis = s.op.operands, s.op.axis
    if s.op.combine == "sum":
        return [b.flip(_running(b, "sum", b.flip(s.u, axis), axis), axis)]
    if s.op.combine == "prod":
        return [b.mul(_product_before(b, x, axis), _weighted_tails(b, x, s.u, axis))]
    positions = b.along(b.iota(x.shape[axis]), axis, x.rank)
    leaders = _running(b, "max", b.select(b.equal(x, s.op.result), positions, 0), axis)
    return [b.scatter_elements(zeros_like(b, x), leaders, s.u, axis, "sum")]


def _weighted_tails(b: Builder, x: Value, u: Value, axis: int) -> Value:
    """`t[i] = u[i] + x[i + 1] * t[i + 1]`."""
    length = x.shape[axis]

    def step(turn: Value, later: Value) -> list[Value]:
        position = b.sub(length - 1, turn)
        tail = b.add(b.gather(u, position, axis), later)
        return [b.mul(b.gather(x, position, axis), tail), tail]

    _, tails = b.scan(length, [b.full(x.shape[:axis] + x.shape[axis + 1 :], 0, x.dtype)], step)
    return b.move_axis(b.flip(tails, 0), 0, axis)
