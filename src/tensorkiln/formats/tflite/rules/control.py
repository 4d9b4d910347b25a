"""Branches, loops, calls and resource variables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensorkiln import ops
from tensorkiln.formats.tflite.node import Node, reads
from tensorkiln.formats.tflite.source import Subgraph
from tensorkiln.ir import Symbol, TensorType, Value
from tensorkiln.ir.types import BOOL
from tensorkiln.ops import Builder


@dataclass(frozen=True)
class Handle:
    """Which variable a resource tensor stands for, which is always known at import."""

    container: bytes
    shared_name: bytes

    def __str__(self) -> str:
        return self.shared_name.decode(errors="replace") or "variable"


def _graphs(node: Node) -> list[Subgraph]:
    return [node.importer.model.subgraphs[index] for index in node.source.subgraphs]


def _tensors(node: Node, items: Sequence[Any]) -> list[Value]:
    if not all(isinstance(item, Value) for item in items):
        raise node.unsupported("only tensors of real numbers can differ between runs of a subgraph")
    return list(items)


def _truth(b: Builder, x: Value) -> Value:
    return b.cast(b.reshape(x, ()), BOOL)


@reads("STABLEHLO_COMPOSITE", stored=True)
def composite(node: Node, b: Builder, *inputs: Any) -> list[Any]:
    return node.importer.inline(node, _graphs(node)[0], inputs)


@reads("IF", stored=True)
def if_(node: Node, b: Builder, condition: Value, *inputs: Any) -> list[Any]:
    importer, graphs, condition = node.importer, _graphs(node), _truth(b, condition)
    if condition.constant is not None:
        return importer.inline(node, graphs[not condition.constant], inputs)
    before, regions, sides = importer.variables, [], []
    for graph in graphs:
        importer.variables = dict(before)
        with b.nested() as region:
            region.results = _tensors(node, importer.inline(node, graph, inputs))
        regions.append(region)
        sides.append(importer.variables)
    changed = [key for key in before if any(side[key] is not before[key] for side in sides)]
    count = len(regions[0].results)
    for region, side in zip(regions, sides, strict=True):
        region.results += [side[key] for key in changed]
    for x, y in zip(regions[0].results, regions[1].results, strict=True):
        if x.rank != y.rank:
            raise node.unsupported(f"its branches give different ranks: {x.type} and {y.type}")
    results = b.cond(condition, *regions)
    importer.variables = before | dict(zip(changed, results[count:], strict=True))
    return list(results[:count])


@reads("WHILE", stored=True)
def while_(node: Node, b: Builder, *inputs: Any) -> list[Any]:
    importer, (test, body) = node.importer, _graphs(node)
    if not len(inputs) == len(body.inputs) == len(body.outputs):
        raise node.error(f"its body does not take and give its {len(inputs)} values")
    # What only passes through is not carried, so weights stay constants.
    moving = [i for i, tensor in enumerate(body.inputs) if body.outputs[i] is not tensor]

    def merged(carried: Sequence[Value]) -> list[Any]:
        changed = dict(zip(moving, carried, strict=False))
        return [changed.get(i, item) for i, item in enumerate(inputs)]

    def proceeds(values: Sequence[Any]) -> Value:
        (condition,) = importer.inline(node, test, values)
        return _truth(b, condition)

    first, before = proceeds(inputs), importer.variables
    start = [*_tensors(node, [inputs[i] for i in moving]), *before.values()]
    shapes = [list(x.shape) for x in start]
    defines: dict[tuple[int, int], Symbol] = {}
    while True:
        with b.nested() as region:
            types = (TensorType(x.dtype, tuple(s)) for x, s in zip(start, shapes, strict=True))
            params = [b.parameter(type) for type in types]
            importer.variables = dict(zip(before, params[len(moving) :], strict=True))
            results = importer.inline(node, body, merged(params))
            again = proceeds(results)
            ends = [*(results[i] for i in moving), *(importer.variables[key] for key in before)]
            region.results = [again, *_tensors(node, ends)]
        if any(end.rank != param.rank for end, param in zip(ends, params, strict=True)):
            raise node.unsupported("a value changes its rank from step to step")
        changing = [
            (i, axis)
            for i, end in enumerate(ends)
            for axis, size in enumerate(end.shape)
            if size != shapes[i][axis] and (i, axis) not in defines
        ]
        if not changing:
            break
        for i, axis in changing:
            defines[i, axis] = b.fresh_symbol()
            shapes[i][axis] = defines[i, axis].dim
            b.varying.add(defines[i, axis])
    last = b.emit_all(ops.while_, first, *start, regions=[region], defines=[*defines.values()])
    importer.variables = dict(zip(before, last[len(moving) :], strict=True))
    return merged(last)


@reads("VAR_HANDLE", stored=True)
def var_handle(node: Node, b: Builder) -> Handle:
    return Handle(node.options.container or b"", node.options.sharedName or b"")


@reads("READ_VARIABLE", stored=True)
def read_variable(node: Node, b: Builder, handle: Handle) -> Value:
    if handle not in node.importer.variables:
        raise node.error(f"the variable '{handle}' is read before it has a value")
    return node.importer.variables[handle]


@reads("ASSIGN_VARIABLE", stored=True)
def assign_variable(node: Node, b: Builder, handle: Handle, value: Value) -> list[Value]:
    variables = node.importer.variables
    if not isinstance(handle, Handle) or variables.get(handle, value).dtype != value.dtype:
        raise node.error("needs a variable, and a value of that variable's dtype")
    variables[handle] = value
    return []


@reads("CALL_ONCE", stored=True)
def call_once(node: Node, b: Builder) -> list[Value]:
    """What the subgraph assigns is where the program's state starts."""
    importer, before = node.importer, dict(node.importer.variables)
    if len(b.open_regions) > 1:
        raise node.unsupported("variables cannot be initialised inside a branch or a loop")
    importer.inline(node, _graphs(node)[0], [])
    for key, value in list(importer.variables.items()):
        if key in importer.carried:
            importer.variables[key] = before[key]
        elif value is not before.get(key):
            importer.carry(key, str(key), node.static(value))
    return []
