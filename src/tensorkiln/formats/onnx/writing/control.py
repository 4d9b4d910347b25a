"""Branches and loops, and the ops that run on the host: lists, data-sized results, custom ops."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops
from tensorkiln.formats.onnx.writing.graph import Graph, Node, Tensor
from tensorkiln.formats.onnx.writing.guards import guarded
from tensorkiln.formats.onnx.writing.writer import Input, Writer, writes
from tensorkiln.ir import ListType, Op, Region, Type, Value, dims
from tensorkiln.ir.types import BOOL, F32, F64, I32, I64, U64
from tensorkiln.ops import dynamic, lists
from tensorkiln.ops.control import CONDITION, STEP
from tensorkiln.ops.random import random, single_seed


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


@writes(dynamic.nonzero)
def nonzero(w: Writer, op: Op) -> Tensor:
    return w.node("NonZero", *op.operands, dtype=I64)


@writes(dynamic.unique)
def unique(w: Writer, op: Op) -> Sequence[Tensor]:
    (x,) = op.operands
    wide = w.cast(x, I64 if x.dtype.kind in "iub" else F64 if x.dtype == F64 else F32)
    if x.dtype == U64:
        # Wrapping by half the range gives signed integers the order of the unsigned ones.
        wide = w.node("Add", wide, w.ints(-(2**63)))
    axis = 0 if x.rank > 1 else None
    return w.nodes("Unique", [wide], [wide.dtype, *[I64] * 3], axis=axis, sorted=int(op.sorted))[1:]


@writes(dynamic.decode_image)
def decode_image(w: Writer, op: Op) -> Tensor:
    pixel_format = "Grayscale" if op.channels == 1 else "RGB"
    return w.node("ImageDecoder", *op.operands, pixel_format=pixel_format)


@writes(random)
def random_numbers(w: Writer, op: Op) -> Sequence[Tensor]:
    op_type = f"Random{op.distribution.title()}"
    attributes = {"dtype": F64} | ({} if op.seed is None else {"seed": float(single_seed(op))})
    if op.shape and all(isinstance(size, int) for size in op.shape):
        return w.fresh(op_type, [], [F64], attributes | {"shape": op.shape})
    like = w.node("ConstantOfShape", w.sizes.vector(op.shape), dtype=F32)
    return w.fresh(f"{op_type}Like", [like], [F64], attributes)


@writes(ops.custom)
def custom(w: Writer, op: Op) -> Sequence[Tensor]:
    inputs: list[Tensor | None] = list(map(w.tensor, op.operands))
    for position in op.attrs.get("absent", ()):
        inputs.insert(position, None)
    outputs = [Tensor(value.dtype) for value in op.results]
    w.graph.nodes.append(Node(op.name, inputs, outputs, dict(op.attributes), op.domain, op.types))
    return outputs


def _position(w: Writer, value: Value) -> Tensor:
    return w.tensor(value) if value.dtype == I32 else w.cast(value, I64)


@writes(lists.list_of)
def list_of(w: Writer, op: Op) -> Sequence[Tensor]:
    if op.operands:
        return [w.node("SequenceConstruct", *op.operands)]
    return w.fresh("SequenceEmpty", [], [op.dtype], {"dtype": op.dtype})


@writes(lists.list_rows)
def list_rows(w: Writer, op: Op) -> Tensor:
    return w.node("SplitToSequence", *op.operands, axis=0, keepdims=0)


@writes(lists.list_split)
def list_split(w: Writer, op: Op) -> Tensor:
    return w.node("SplitToSequence", op.operands[0], _position(w, op.operands[1]), axis=op.axis)


@writes(lists.list_length)
def list_length(w: Writer, op: Op) -> Tensor:
    return w.node("SequenceLength", *op.operands, dtype=I64)


@writes(lists.list_insert)
def list_insert(w: Writer, op: Op) -> Tensor:
    return w.node("SequenceInsert", *op.operands[:2], *(_position(w, x) for x in op.operands[2:]))


@writes(lists.list_erase, lists.list_at)
def list_place(w: Writer, op: Op) -> Tensor:
    op_type = "SequenceAt" if op.kind is lists.list_at else "SequenceErase"
    return w.node(op_type, op.operands[0], _position(w, op.operands[1]))


@writes(lists.list_concat)
def list_concat(w: Writer, op: Op) -> Tensor:
    """ConcatFromSequence refuses no items, which is what a loop of no steps collects."""
    items, (before, after) = (
        w.tensor(op.operands[0]),
        (op.shape[: op.axis], op.shape[op.axis + 1 :]),
    )
    if filled := dims.symbols(*before, *after).isdisjoint(op.defines):
        shape = w.sizes.vector([*before, *([] if op.stack else [0]), *after])
        items = w.node("SequenceInsert", items, w.node("Expand", w.constant(0, items.dtype), shape))
    joined = w.node("ConcatFromSequence", items, axis=op.axis, new_axis=int(op.stack))
    if filled and op.stack:
        return w.node("Slice", joined, w.ints([0]), w.ints([-1]), w.ints([op.axis]))
    return joined
