"""Forms of lists whose tensors have one shape, such as a loop's rows.

A list is held stacked, behind a row of zeros: LiteRT cannot start a WHILE from an empty tensor.
"""

from __future__ import annotations

from tensorkiln.formats.tflite.writing.lowering import Built, Lowering, form
from tensorkiln.ir import Op, Value, dims
from tensorkiln.ops import lists


def _items(op: Op, b: Lowering) -> Value:
    stack = b.stacked(op.operands[0])
    return b.slice_axis(stack, 0, 1, stack.shape[0] - 1)


@form(lists.list_of)
def list_of(op: Op, b: Lowering) -> Built:
    return b.stack([b.full(b.type_of(op.result).shape[1:], 0, op.dtype), *op.operands], 0)


@form(lists.list_rows)
def list_rows(op: Op, b: Lowering) -> Built:
    (x,) = op.operands
    return b.pad(x, [(1, 0), *[(0, 0)] * (x.rank - 1)])


@form(lists.list_length)
def list_length(op: Op, b: Lowering) -> Built:
    return b.from_sizes(b.stacked(op.operands[0]).shape[0] - 1)


@form(lists.list_insert)
def list_append(op: Op, b: Lowering) -> Built:
    items, item, *position = op.operands
    return None if position else b.concat([b.stacked(items), b.unsqueeze(item, [0])], 0)


@form(lists.list_at)
def list_at(op: Op, b: Lowering) -> Built:
    return b.gather(_items(op, b), b.reshape(op.operands[1], ()), 0)


@form(lists.list_concat)
def list_concat(op: Op, b: Lowering) -> Built:
    x, axis = b.move_axis(_items(op, b), 0, op.axis), op.axis
    joined = [*x.shape[:axis], dims.product(x.shape[axis : axis + 2]), *x.shape[axis + 2 :]]
    return x if op.stack else b.reshape(x, joined)
