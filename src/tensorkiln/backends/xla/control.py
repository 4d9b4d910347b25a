"""Branches and loops. The fault goes into each and comes out again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from tensorkiln import ops
from tensorkiln.backends.xla.collectives import share_fault
from tensorkiln.backends.xla.lowering import Lowering, Tracer, rule
from tensorkiln.ir import Op, Region
from tensorkiln.ir.types import I64
from tensorkiln.ops.collectives import COLLECTIVES


def _unless_failed(low: Lowering, op: Op, condition: Tracer) -> Tracer:
    """After a fault values are rubbish: a loop might never end, or replicas might part ways."""
    if not low.sites and not low.scanning:
        return condition
    # Only around a collective do all replicas get here together.
    if low.replicas and any(x.kind in COLLECTIVES for region in op.regions for x in region.walk()):
        share_fault(low)
    return lax.bitwise_and(condition, low.sound())


def _fitted(results: Sequence[Tracer], zeros: Sequence[Tracer]) -> list[Tracer]:
    """A region whose checks fail may promise other sizes than those that it was to give."""
    return [x if x.shape == zero.shape else zero for x, zero in zip(results, zeros, strict=True)]


@rule(ops.if_)
def if_(low: Lowering, op: Op, condition: Tracer) -> list[Tracer]:
    def branch(region: Region) -> Callable[[Tracer], Any]:
        def run(fault: Tracer) -> Any:
            inner = low.inner(fault)
            results = inner.run(region, [])
            return _fitted(results, [low.zeros(value) for value in op.results]), inner.fault

        return run

    condition = _unless_failed(low, op, condition)
    results, low.fault = lax.cond(condition, *map(branch, op.regions), low.fault)
    return list(results)


@rule(ops.while_)
def while_(low: Lowering, op: Op, condition: Tracer, *start: Tracer) -> list[Tracer]:
    def step(state: Any) -> Any:
        _, carried, fault = state
        inner = low.inner(fault)
        goes_on, *following = inner.run(op.regions[0], carried)
        goes_on = _unless_failed(inner, op, goes_on)
        return goes_on, _fitted(following, carried), inner.fault

    condition = _unless_failed(low, op, condition)
    first = condition, list(start), low.fault
    _, results, low.fault = lax.while_loop(lambda state: state[0], step, first)
    return list(results)


@rule(ops.scan)
def scan(low: Lowering, op: Op, *start: Tracer) -> list[Tracer]:
    count = len(start)
    if op.length <= 0:
        return [*start, *map(low.zeros, op.results[count:])]

    def step(state: Any, number: Tracer) -> Any:
        carried, fault = state
        inner = low.inner(fault)
        inner.scanning = True
        results = inner.run(op.regions[0], [number, *carried])
        return (_fitted(results[:count], carried), inner.fault), results[count:]

    (last, low.fault), rows = lax.scan(step, (list(start), low.fault), lax.iota(I64, op.length))
    return [*last, *rows]
