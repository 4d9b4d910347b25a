"""What a rule sees of one node, and the tables of rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.torch import sizes, tensors
from tensorkiln.ir import Dim, DType, Value
from tensorkiln.ir.dims import Expr
from tensorkiln.ir.types import F32, F64, FLOATS, HALVES, I64
from tensorkiln.ops import Builder

if TYPE_CHECKING:
    from tensorkiln.formats.torch.importer import Importer

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

# By "name.overload", or by "name" for every overload. A rule takes a `Call`, a builder and all of
# the schema's arguments in order. The importer casts its results to the dtypes that were traced.
RULES: dict[str, Rule] = {}
COMPLEX_RULES: dict[str, Rule] = {}


def reads(*names: str, table: dict[str, Rule] = RULES) -> Callable[[R], R]:
    def register(rule: R) -> R:
        table.update(dict.fromkeys(names, rule))
        return rule

    return register


def op_name(target: Any) -> str:
    """Such as "aten::add", without the overload."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target._schema.name)
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order::{target.name()}"
    return str(getattr(target, "__name__", target))


def rule_for(target: Any, table: dict[str, Rule] = RULES) -> Rule | None:
    name = op_name(target).removeprefix("aten::")
    if isinstance(target, torch._ops.HigherOrderOperator):
        return table.get(name)
    if not isinstance(target, torch._ops.OpOverload) or target._schema.is_mutable:
        return None
    return table.get(f"{name}.{target._overloadname}") or table.get(name)


def is_view(node: Any) -> bool:
    target = node.target
    if isinstance(target, torch._ops.OpOverload):
        return bool(target.is_view or op_name(target) == "aten::_unsafe_view")
    return op_name(target) == "getitem" and node.op == "call_function" and is_view(node.args[0])


def example(item: Any) -> Any:
    """The fake tensor or the number that stood for an argument during tracing."""
    return item.meta.get("val") if isinstance(item, torch.fx.Node) else item


def closure(roots: Iterable[Any], following: Callable[[Any], Iterable[Any]]) -> set[Any]:
    """The nodes that `following` leads to from `roots`, and those themselves."""
    found, waiting = set[Any](), list(roots)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += following(node)
    return found


def converted(b: Builder, x: Any, dtype: DType) -> Value:
    """A tensor, a size or a number as a tensor of this dtype. Integers wrap, as in PyTorch."""
    if isinstance(x, (Value, Expr)):
        x = b.tensor(x, dtype)
        # A cast would saturate a float that a narrow integer cannot hold.
        if x.dtype in FLOATS and dtype.kind in "iu" and dtype.itemsize < 4:
            x = b.cast(x, I64)
        return b.cast(x, dtype)
    if isinstance(x, complex):
        raise UnsupportedError("complex numbers are not supported here")
    with np.errstate(all="ignore"):
        return b.constant(np.asarray(x, F64 if isinstance(x, float) else None).astype(dtype))


def axis_of(axis: int, rank: int) -> int:
    """A scalar has an axis 0, and an axis -1."""
    return axis % max(rank, 1)


def resized(shape: Sequence[Dim], axis: int, *size: Dim) -> list[Dim]:
    return [*shape[:axis], *size, *shape[axis + 1 :]]


def fixed(items: Sequence[Dim], count: int | None = None) -> list[int]:
    """Strides and the like. One number stands for `count` equal ones."""
    if not all(isinstance(item, int) for item in items):
        raise UnsupportedError(f"{list(items)} must be fixed numbers")
    numbers = [item for item in items if isinstance(item, int)]
    return numbers * count if count and len(numbers) == 1 else numbers


def number(item: Any) -> float:
    if not isinstance(item, (int, float)):
        raise UnsupportedError("a setting that must be a fixed number varies")
    return float(item)


@dataclass(frozen=True)
class Call:
    node: Any
    importer: Importer

    @property
    def name(self) -> str:
        return op_name(self.node.target).removeprefix("aten::")

    @property
    def result(self) -> Any:
        """The first result as it was traced."""
        traced = example(self.node)
        if isinstance(traced, (list, tuple)):
            return next(item for item in traced if item is not None)
        return traced

    @property
    def dtype(self) -> DType:
        return tensors.to_dtype(self.result.dtype)

    @property
    def working_dtype(self) -> DType:
        """Sixteen-bit floats are computed in float32, with scalars that are not rounded first."""
        return F32 if self.dtype in HALVES else self.dtype

    def promoted(self, *operands: Any) -> list[Value]:
        return [converted(self.importer.b, x, self.working_dtype) for x in operands]

    def traced_size(self, axis: int) -> Dim | None:
        return sizes.traced_size(self.result.shape[axis], self.importer.symbols)

    def wants(self, position: int) -> bool:
        return any(user.args[1:2] == (position,) for user in self.node.users)
