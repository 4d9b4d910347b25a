"""Calls, tuples, tokens, assertions, and ops that only give hints to a compiler."""

from __future__ import annotations

from typing import Any

from tensorkiln import ops
from tensorkiln.formats.stablehlo.importer import Importer, reads
from tensorkiln.formats.stablehlo.source import Node
from tensorkiln.ir import Value, dims


@reads("func.call", "composite", form="anything")
def call(node: Node, b: Importer, *operands: Any) -> list[Any]:
    return b.call(node.callees[0], operands)


@reads("composite tensorkiln.quantize", "composite tensorkiln.dequantize")
def grid_op(node: Node, b: Importer, *operands: Value) -> Value:
    kind = ops.KINDS[node["name"].removeprefix("tensorkiln.")]
    return b.emit(kind, *operands, **node.attrs.get("composite_attributes", {}))


@reads(
    "optimization_barrier",
    "sdy.sharding_constraint",
    "sdy.reshard",
    "@Sharding",
    "@LayoutConstraint",
    "@annotate_device_placement",
    "@xla.sdy.FuncResultSharding",
    form="anything",
)
def hint(node: Node, b: Importer, *operands: Any) -> list[Any]:
    return list(operands)


@reads("tuple", form="anything")
def tuple_(node: Node, b: Importer, *operands: Any) -> list[Any]:
    return [operands]


@reads("get_tuple_element", form="anything")
def get_tuple_element(node: Node, b: Importer, items: tuple[Any, ...]) -> list[Any]:
    return [items[node["index"]]]


@reads("create_token", "after_all", form="anything")
def token(node: Node, b: Importer, *tokens: None) -> list[None]:
    """Ops with effects keep their order without one."""
    return [None]


@reads("replica_id", "partition_id")
def device_number(node: Node, b: Importer) -> Value:
    return b.constant(0, node.dtype)


@reads("@shape_assertion")
def shape_assertion(node: Node, b: Importer, condition: Value, *shown: Value) -> list[Value]:
    message = str(node.attrs.get("error_message", "")).partition(" Please see http")[0]
    for position, value in enumerate(shown):
        message = message.replace(f"{{{position}}}", str(b.size_in(value)))
    holds: Any = b.to_sizes(condition)[0]
    origin, b.origin = b.origin, None
    b.require_equal(*b.equalities.get(condition, (dims.minimum(holds, 1), 1)), message)
    b.origin = origin
    return []
