"""The op that stands for one that tensorkiln does not know, and how users define one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from tensorkiln.errors import UnsupportedError
from tensorkiln.ir import Array, Dim, DType, Effect, Module, Op, Symbol, TensorType, Value
from tensorkiln.ops.define import primitive

if TYPE_CHECKING:
    from tensorkiln.ops.builder import Builder

# A dtype and a shape, in which None is a size that is found only by running the op.
ResultType: TypeAlias = tuple[DType, Sequence["Dim | None"]]


class CustomCall(NamedTuple):
    """One use of an op in a source. An operand left out, or a type not declared, is None."""

    name: str
    domain: str
    operands: Sequence[Value | None]
    attributes: Mapping[str, Any]
    types: Sequence[ResultType | None]


CustomRule: TypeAlias = Callable[["Builder", CustomCall], Value | Sequence[Value]]


@primitive(lambda op: list(op.types), effect=Effect.UNKNOWN)
def custom(op: Op, *arrays: Array) -> Any:
    """Keeps the source's `name`, `domain`, result `types` and `attributes`, as (name, value) pairs.

    `kernel` is a function from arrays to a list of arrays, or None. With `pure` it has no effects.
    `absent` lists the positions of the source's operands that were left out.
    """
    if op.kernel is None:
        raise UnsupportedError(f"{op.label}: the op {op.name} has no kernel")
    return op.kernel(*arrays)


def emit_custom(
    b: Builder,
    call: CustomCall,
    types: Sequence[ResultType],
    kernel: Callable[..., Any] | None = None,
    *,
    pure: bool = False,
) -> Sequence[Value]:
    """The kernel is given the operands that are present."""
    defines: list[Symbol] = []

    def known(size: Dim | None) -> Dim:
        if size is None:
            defines.append(b.fresh_symbol())
            return defines[-1].dim
        return size

    results = [TensorType(np.dtype(dtype), tuple(map(known, shape))) for dtype, shape in types]
    return b.emit_all(
        custom,
        *(value for value in call.operands if value is not None),
        name=call.name,
        domain=call.domain,
        types=results,
        attributes=[pair for pair in call.attributes.items() if _is_plain(pair[1])],
        absent=[position for position, value in enumerate(call.operands) if value is None],
        kernel=kernel,
        pure=pure,
        defines=defines,
    )


def _is_plain(item: Any) -> bool:
    if type(item) is tuple:
        return all(map(_is_plain, item))
    return isinstance(item, (int, float, str, bytes, np.ndarray))


def qualified_name(domain: str, name: str) -> str:
    return f"{domain}::{name}" if domain else name


def unknown_ops(module: Module) -> list[str]:
    """The names of all ops that keep the module from running, sorted."""
    if module.pending:
        return sorted(module.pending.needs.ops)
    lacking = (op for op in module.body.walk() if op.kind is custom and op.kernel is None)
    return sorted({qualified_name(op.domain, op.name) for op in lacking})
