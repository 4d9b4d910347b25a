"""Ops that hold regions. The interpreter gives their meaning, since it must run those regions.

`if(condition)` runs the first of two regions when true, else the second.
`while(condition, *carried)` runs its body, from `carried` to `(condition, *carried)`, until false.
`scan(*carried)` runs its body `length` times, from `(step, *carried)` to `(*carried, *rows)`; its
results are the last `carried`, then each of `rows` stacked along a new first axis.

A size that differs between branches or steps is a symbol in `defines`.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.ir import ListType, Op, OpKind, TensorType, Type, Value, dims
from tensorkiln.ir.types import BOOL, I64
from tensorkiln.ops.define import expect, register

CONDITION = TensorType(BOOL, ())
STEP = TensorType(I64, ())


def _expect_fit(op: Op, values: Sequence[Value], types: Sequence[Type], what: str) -> None:
    expect(len(values) == len(types), f"{what} has {len(values)} values, not {len(types)}")
    for value, wanted in zip(values, types, strict=True):
        expect(_fits(op, value.type, wanted), f"{what} has {value.type} in place of {wanted}")


def _fits(op: Op, given: Type, wanted: Type) -> bool:
    if type(given) is not type(wanted) or given.dtype != wanted.dtype:
        return False
    if given.shape is None or wanted.shape is None:
        return isinstance(wanted, ListType) and wanted.shape is None
    return len(given.shape) == len(wanted.shape) and all(
        b is None or a == b or dims.as_symbol(b) in op.defines
        for a, b in zip(given.shape, wanted.shape, strict=True)
    )


def _if_type(op: Op) -> Sequence[Type]:
    _expect_fit(op, op.operands, [CONDITION], "the condition")
    expect(len(op.regions) == 2, "needs two branches")
    for branch in op.regions:
        _expect_fit(op, branch.params, [], "a branch's parameter list")
        _expect_fit(op, branch.results, op.types, "a branch")
    return list(op.types)


def _while_type(op: Op) -> Sequence[Type]:
    (body,) = op.regions
    carried = [value.type for value in body.params]
    _expect_fit(op, op.operands, [CONDITION, *carried], "the loop's start")
    _expect_fit(op, body.results, [CONDITION, *carried], "the loop's body")
    return carried


def _scan_type(op: Op) -> Sequence[Type]:
    (body,) = op.regions
    carried = [value.type for value in body.params[1:]]
    _expect_fit(op, body.params[:1], [STEP], "the loop's counter")
    _expect_fit(op, op.operands, carried, "the loop's start")
    _expect_fit(op, body.results[: len(carried)], carried, "the loop's body")
    rows = body.results[len(carried) :]
    return [*carried, *(TensorType(row.dtype, (op.length, *row.shape)) for row in rows)]


if_ = register(OpKind("if", _if_type))
while_ = register(OpKind("while", _while_type))
scan = register(OpKind("scan", _scan_type))
