"""Branches and loops: PyTorch's higher-order ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln import ops
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.torch import sizes
from tensorkiln.formats.torch.call import Call, converted, example, reads, resized
from tensorkiln.ir import Value
from tensorkiln.ir.types import BOOL
from tensorkiln.ops import Builder


def _tensors(b: Builder, items: Sequence[Any], traced: Sequence[Any]) -> list[Value]:
    """A region takes and gives only tensors."""
    if any(item is None for item in items):
        raise UnsupportedError("a result is None")
    return [
        x if isinstance(x, Value) else converted(b, x, sizes.dtype_of(like))
        for x, like in zip(items, traced, strict=True)
    ]


def _truth(b: Builder, x: Any) -> Value:
    return b.reshape(converted(b, x, BOOL), ())


def _like(b: Builder, values: Sequence[Value], carried: Sequence[Value]) -> list[Value]:
    return [b.conform(x, old.shape) for x, old in zip(values, carried, strict=True)]


@reads("higher_order::cond")
def cond(call: Call, b: Builder, condition: Any, then: Any, otherwise: Any, operands: Any) -> Any:
    condition = _truth(b, condition)
    if condition.constant is not None:
        return call.importer.call(then if condition.constant else otherwise, operands)
    regions = []
    for branch in (then, otherwise):
        with b.nested() as region:
            region.results = _tensors(b, call.importer.call(branch, operands), example(call.node))
        regions.append(region)
    return b.cond(condition, *regions)


@reads("higher_order::while_loop")
def while_loop(call: Call, b: Builder, test: Any, body: Any, carried: Any, shared: Any) -> Any:
    run, traced = call.importer.call, example(call.node)
    carried = _tensors(b, carried, traced)
    first = _truth(b, *run(test, [*carried, *shared]))
    with b.nested() as region:
        given = run(body, [*(b.parameter(x.type) for x in carried), *shared])
        following = _like(b, _tensors(b, given, traced), carried)
        region.results = [_truth(b, *run(test, [*following, *shared])), *following]
    return b.emit_all(ops.while_, first, *carried, regions=[region])


def _rows(b: Builder, inputs: Sequence[Value], step: Value) -> list[Value]:
    length = inputs[0].shape[0]
    return [b.gather(b.conform(x, resized(x.shape, 0, length)), step, 0) for x in inputs]


@reads("higher_order::scan")
def scan(call: Call, b: Builder, body: Any, carried: Any, inputs: Any, shared: Any) -> Any:
    def advance(step: Value, *state: Value) -> list[Value]:
        given = call.importer.call(body, [*state, *_rows(b, inputs, step), *shared])
        results = _tensors(b, given, example(call.node))
        return [*_like(b, results[: len(state)], state), *results[len(state) :]]

    return b.scan(inputs[0].shape[0], carried, advance)


@reads("higher_order::map_impl")
def map_rows(call: Call, b: Builder, body: Any, inputs: Any, shared: Any) -> Any:
    return scan(call, b, body, [], inputs, shared)
