"""The table of op kinds, and the helpers that type rules share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from tensorkiln.errors import ShapeError
from tensorkiln.ir import Array, DType, Effect, Op, OpKind, Shape, Type, Value
from tensorkiln.ir.types import F32, HALVES, format_shape

TypeRule = Callable[[Op], Type | Sequence[Type]]

KINDS: dict[str, OpKind] = {}


def register(kind: OpKind) -> OpKind:
    assert kind.name not in KINDS, f"two ops are called {kind.name}"
    KINDS[kind.name] = kind
    return kind


def primitive(
    infer: TypeRule, *, elementwise: bool = False, effect: Effect = Effect.NONE
) -> Callable[[Callable[..., Any]], OpKind]:
    """Turns a function `(op, *arrays)` into the primitive that it is the meaning of."""

    def define(evaluate: Callable[..., Any]) -> OpKind:
        name = evaluate.__name__.rstrip("_")
        return register(OpKind(name, infer, evaluate, elementwise=elementwise, effect=effect))

    return define


def composite(
    infer: TypeRule, *, elementwise: bool = False
) -> Callable[[Callable[[Op, Any], Value | Sequence[Value]]], OpKind]:
    """Turns a function `(op, builder)` into the composite that it is the decomposition of."""

    def define(decompose: Callable[[Op, Any], Value | Sequence[Value]]) -> OpKind:
        return register(OpKind(decompose.__name__, infer, None, decompose, elementwise))

    return define


def expect(condition: bool, message: str) -> None:
    if not condition:
        raise ShapeError(message)


def common_dtype(values: Sequence[Value], allowed: Collection[DType] | None = None) -> DType:
    dtype = values[0].dtype
    for value in values:
        if value.dtype != dtype:
            raise ShapeError(f"operands mix {dtype.name} and {value.dtype.name}")
    if allowed is not None and dtype not in allowed:
        raise ShapeError(f"{dtype.name} operands are not allowed")
    return dtype


def common_shape(shapes: Sequence[Shape]) -> Shape:
    """Shapes of one rank, or scalars, with sizes of one stretched."""
    result: Shape = ()
    for shape in shapes:
        if not result or not shape or shape == result:
            result = result or shape
            continue
        pairs = list(zip(result, shape, strict=False))
        if len(shape) != len(result) or any(a != b and 1 not in (a, b) for a, b in pairs):
            raise ShapeError(f"{format_shape(result)} and {format_shape(shape)} do not broadcast")
        result = tuple(b if a == 1 else a for a, b in pairs)
    return result


def expect_axes(axes: Sequence[int], rank: int) -> None:
    if len(set(axes)) != len(axes) or not all(0 <= axis < rank for axis in axes):
        raise ShapeError(f"{list(axes)} are not distinct axes of a tensor of rank {rank}")


def same_type(op: Op) -> Type:
    return op.operands[0].type


def widened(array: Array) -> Array:
    """Sixteen-bit floats are storage: arithmetic on them is done in float32."""
    return array.astype(F32) if array.dtype in HALVES else array
