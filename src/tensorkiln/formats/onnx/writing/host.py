"""The ops that run on the host: data-sized results, random numbers, custom ops and lists."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops
from tensorkiln.formats.onnx.writing.graph import Node, Tensor
from tensorkiln.formats.onnx.writing.writer import Writer, writes
from tensorkiln.ir import Op, dims
from tensorkiln.ir.types import F32, F64, I64, U64
from tensorkiln.ops import dynamic, lists
from tensorkiln.ops.random import random, single_seed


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
    return w.node("SplitToSequence", op.operands[0], w.indices(op.operands[1]), axis=op.axis)


@writes(lists.list_length)
def list_length(w: Writer, op: Op) -> Tensor:
    return w.node("SequenceLength", *op.operands, dtype=I64)


@writes(lists.list_insert)
def list_insert(w: Writer, op: Op) -> Tensor:
    return w.node("SequenceInsert", *op.operands[:2], *map(w.indices, op.operands[2:]))


@writes(lists.list_erase, lists.list_at)
def list_place(w: Writer, op: Op) -> Tensor:
    op_type = "SequenceAt" if op.kind is lists.list_at else "SequenceErase"
    return w.node(op_type, op.operands[0], w.indices(op.operands[1]))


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
