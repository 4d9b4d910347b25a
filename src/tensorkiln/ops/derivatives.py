"""Identities that steer differentiation. To every other consumer they are nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensorkiln.ir import Op, Region, Type, Value
from tensorkiln.ir.types import FLOATS
from tensorkiln.ops.define import composite, expect, same_type
from tensorkiln.ops.folding import record_fold

if TYPE_CHECKING:
    from tensorkiln.ops.builder import Builder


@composite(same_type, elementwise=True)
def stop_gradient(op: Op, b: Builder) -> Value:
    return op.operands[0]


def detached(b: Builder, x: Value) -> Value:
    """`stop_gradient` for readers, whose other rules need a constant to stay one."""
    if x.dtype not in FLOATS:
        return x
    result = b.emit(stop_gradient, x)
    if x.constant is None:
        return result
    # Weights are told apart by the identity of their arrays.
    view = x.constant.view()
    record_fold(b.region.ops.pop(), [view])
    return b.constant(view)


def _custom_gradient_type(op: Op) -> list[Type]:
    (pullback,) = op.regions
    outputs, inputs = op.operands[: op.outputs], op.operands[op.outputs :]
    for what, given, wanted in (
        ("takes", pullback.params, outputs),
        ("gives", pullback.results, inputs),
    ):
        found, needed = (", ".join(str(x.type) for x in side) for side in (given, wanted))
        expect(found == needed, f"the gradient function {what} ({found}), not ({needed})")
    return [value.type for value in outputs]


@composite(_custom_gradient_type)
def custom_gradient(op: Op, b: Builder) -> Sequence[Value]:
    """Its first `outputs` operands, whose gradients its region turns into those of the others."""
    return op.operands[: op.outputs]


def with_gradient(
    b: Builder, outputs: Sequence[Value], inputs: Sequence[Value], pullback: Region
) -> Sequence[Value]:
    """Stand-ins for `outputs`. `pullback` may use any value that is computed so far."""
    return b.emit_all(custom_gradient, *outputs, *inputs, regions=[pullback], outputs=len(outputs))


@composite(same_type)
def pinned(op: Op, b: Builder) -> Value:
    """Its first operand. No rewrite looks through it, and a second operand stops folding."""
    return op.operands[0]
