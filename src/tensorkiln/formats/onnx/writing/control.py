"""Branches and loops."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops
from tensorkiln.formats.onnx.writing.graph import Graph, Tensor
from tensorkiln.formats.onnx.writing.guards import guarded
from tensorkiln.formats.onnx.writing.writer import Input, Writer, writes
from tensorkiln.ir import ListType, Op, Region, Type, Value, dims
from tensorkiln.ir.types import BOOL, I64
from tensorkiln.ops.control import CONDITION, STEP


def add_outputs(w: Writer, results: Sequence[tuple[Tensor, Type]]) -> None:
    """Each output of a graph must be made by a node of its own in that graph."""
    unclaimed = {tensor for node in w.graph.nodes for tensor in node.outputs}
    for tensor, type in results:
        if tensor in unclaimed:
            unclaimed.remove(tensor)
        else:
            if isinstance(type, ListType):
                w.need(14, "passing a sequence on")
            (tensor,) = w.fresh("Identity", [tensor], [tensor.dtype], {})
        w.graph.outputs.append((tensor, type))


def _input(graph: Graph, type: Type) -> Tensor:
    graph.inputs.append((Tensor(type.dtype), type))
    return graph.inputs[-1][0]


def _results(w: Writer, region: Region) -> list[tuple[Tensor, Type]]:
    w.write_ops(region)
    return guarded(w, region, [(w.tensor(value), value.type) for value in region.results])


def _need_sequences(w: Writer, op: Op) -> None:
    if any(isinstance(value.type, ListType) for value in op.results):
        w.need(13, "a sequence that leaves a branch or loop")


def _branch(w: Writer, condition: Value, region: Region) -> Graph:
    with w.nested() as graph:
        results = _results(w, region)
        if results and any(dims.differ(check.left, check.right) for check in region.checks):
            results[0] = (_failing(w, condition, results[0]), results[0][1])
        add_outputs(w, results)
    return graph


def _failing(w: Writer, condition: Value, result: tuple[Tensor, Type]) -> Tensor:
    """ONNX has no way to raise an error, but an index that is out of range is one."""
    tensor, type = result
    if isinstance(type, ListType):
        return tensor
    # An index that depends on data keeps a runtime from failing before the branch is taken.
    one = w.node("Gather", w.ints([1]), w.node("Add", w.cast(condition, I64), w.ints(1)))
    return w.node("Reshape", tensor, w.node("Mul", w.node("Shape", tensor, dtype=I64), one))


@writes(ops.if_)
def if_(w: Writer, op: Op) -> Sequence[Tensor]:
    _need_sequences(w, op)
    then, otherwise = (_branch(w, op.operands[0], region) for region in op.regions)
    dtypes = [value.dtype for value in op.results]
    return w.nodes("If", op.operands, dtypes, then_branch=then, else_branch=otherwise)


@writes(ops.while_)
def while_(w: Writer, op: Op) -> Sequence[Tensor]:
    _need_sequences(w, op)
    (body,) = op.regions
    with w.nested() as graph:
        types = [STEP, CONDITION, *(value.type for value in body.params)]
        w.define(body.params, [_input(graph, type) for type in types][2:], op)
        add_outputs(w, _results(w, body))
    return w.nodes("Loop", [None, *op.operands], [x.dtype for x in op.results], body=graph)


@writes(ops.scan)
def scan(w: Writer, op: Op) -> Sequence[Tensor]:
    _need_sequences(w, op)
    (body,), count = op.regions, len(op.operands)
    with w.nested() as graph:
        step, going = _input(graph, STEP), _input(graph, CONDITION)
        w.define(body.params, [step, *(_input(graph, x.type) for x in body.params[1:])], op)
        add_outputs(w, [(going, CONDITION), *_results(w, body)])
    inputs: list[Input] = [w.sizes.scalar(op.length), w.constant(True, BOOL), *op.operands]
    results = list(w.nodes("Loop", inputs, [x.dtype for x in op.results], body=graph))
    for at, value in enumerate(op.results[count:], count):
        # With no steps, a runtime cannot tell the sizes of a row.
        unknown = dims.symbols(*value.shape[1:])
        maybe_empty = w.opset >= 14 and not dims.at_least(op.length, 1)
        if maybe_empty and unknown and unknown.isdisjoint(op.defines):
            results[at] = w.node("Reshape", results[at], w.sizes.vector(value.shape), allowzero=1)
    return results
