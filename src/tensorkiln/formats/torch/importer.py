"""From the nodes of a functional ATen graph to ops."""

from __future__ import annotations

import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from tensorkiln.errors import ModelError, ShapeError, UnsupportedError
from tensorkiln.formats.torch import rules as rules, sizes, tensors
from tensorkiln.formats.torch.call import (
    COMPLEX_RULES,
    RULES,
    Call,
    converted,
    example,
    op_name,
    rule_for,
)
from tensorkiln.ir import Dim, TensorType, Value, dims
from tensorkiln.ops import Builder
from tensorkiln.ops.custom import CustomCall, CustomRule, ResultType, emit_custom

STAND_IN = "tensorkiln::unknown"
Values = dict[Any, Any]


class Importer:
    """`symbols` holds the value of each of PyTorch's symbols. A complex tensor is held as pairs.

    `unknown` gathers the nodes that have no meaning here, with the names of their ops.
    """

    # Costs three ops for each gather, which a converted model is better off without.
    refuses_negative_indices = False

    def __init__(self, custom: Mapping[str, CustomRule] | None = None) -> None:
        self.b, self.custom = Builder(), custom or {}
        self.symbols: dict[str, Dim] = {}
        self.unknown: dict[Any, str] = {}
        self.names: Mapping[Any, str] = {}
        self.values: Values = {}

    def bind(self, pairs: Sequence[tuple[Any, Dim]], message: str) -> None:
        """Learns symbols from traced and actual sizes, and requires that the two agree."""
        for traced, actual in sorted(pairs, key=lambda pair: not sizes.symbol_name(pair[0])):
            sizes.bind(self.symbols, traced, actual)
        for traced, actual in pairs:
            if (wanted := sizes.traced_size(traced, self.symbols)) is not None:
                self.b.require_equal(actual, wanted, f"{message}: {actual} must be {wanted}")

    def run(self, nodes: Iterable[Any], values: Values) -> None:
        """Adds to `values` those of the nodes that it lacks."""
        outer, self.values = (self.values, self.b.origin), values
        try:
            for node in nodes:
                if node not in values and node.op != "output":
                    values[node] = self._node(node)
        finally:
            self.values, self.b.origin = outer

    def call(self, module: Any, arguments: Sequence[Any]) -> list[Any]:
        """The flat results of a subgraph."""
        values = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        outer, self.symbols = self.symbols, dict(self.symbols)
        try:
            self.run(module.graph.nodes, values)
        finally:
            self.symbols = outer
        results = tree_leaves(module.graph.output_node().args)
        return [values[x] if isinstance(x, torch.fx.Node) else x for x in results]

    def constant(self, tensor: Any) -> Value:
        """Shares the tensor's memory."""
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor.resolve_conj())
        return self.b.constant(tensors.to_array(tensor))

    def _node(self, node: Any) -> Any:
        if node.op == "get_attr":
            item = operator.attrgetter(node.target)(node.graph.owning_module)
            if not isinstance(item, torch.Tensor):
                return item
            return self.constant(item) if _has_type(item) and item.is_cpu else None
        arguments = map_arg(node.args, self.values.__getitem__)
        if node.target is operator.getitem:
            return arguments[0] and arguments[0][arguments[1]]
        name = self.names.get(node, node.name)
        self.b.origin = f"{op_name(node.target).removeprefix('aten::')} '{name}'"
        try:
            result = self._known(node, arguments)
        except UnsupportedError:
            result = self._unknown(node)
        if isinstance(result, Value) and result.op and result.name is None:
            result.name = name
        return result

    def _known(self, node: Any, arguments: Sequence[Any]) -> Any:
        traced = example(node)
        involved = tree_leaves([traced, *map(example, node.all_input_nodes)])
        involved = [item for item in involved if isinstance(item, torch.Tensor)]
        if not all(map(_has_type, involved)):
            raise UnsupportedError("a tensor has no type")
        if not isinstance(node.target, torch._ops.OperatorBase):
            if not sizes.is_number(traced) or involved:
                raise UnsupportedError("a Python function")
            size = sizes.traced_size(traced, self.symbols) if type(traced) is torch.SymInt else None
            if size is not None and any(isinstance(x, Value) for x in arguments):
                return size
            return sizes.calculate(self.b, op_name(node.target), list(arguments), traced)
        is_complex = any(tensor.is_complex() for tensor in involved)
        if (rule := rule_for(node.target, COMPLEX_RULES if is_complex else RULES)) is None:
            raise UnsupportedError("there is no rule")
        if isinstance(node.target, torch._ops.OpOverload):
            arguments = [self._argument(*pair) for pair in _by_schema(node)]
        return self._as_traced(rule(Call(node, self), self.b, *arguments), traced)

    def _argument(self, formal: Any, given: Any) -> Any:
        """An integer that depends on data becomes a size where the op needs one."""
        is_size = "int" in str(formal.type).lower()

        def value(node: Any) -> Any:
            item = self.values[node]
            if not (is_size and isinstance(item, Value)):
                return item
            traced = example(node)
            natural = torch.fx.experimental.symbolic_shapes.statically_known_true(traced >= 0)
            (size,) = self.b.to_sizes(item, signed=not natural)
            if len(self.b.open_regions) == 1:
                self.values[node] = size
                sizes.bind(self.symbols, traced, size)
            return size

        return map_arg(given, value)

    def _as_traced(self, result: Any, traced: Any) -> Any:
        if isinstance(traced, (list, tuple)) and isinstance(result, (list, tuple)):
            if len(result) < len(traced) and all(x is not None for x in result):
                result = [*result, *[None] * (len(traced) - len(result))]
            return [self._as_traced(*pair) for pair in zip(result, traced, strict=True)]
        if not isinstance(result, Value) or not isinstance(traced, torch.Tensor):
            return result
        dtype, shape = _type_of(traced)
        pairs = list(zip(shape, result.shape, strict=False))
        if len(shape) != result.rank or any(
            isinstance(size, int) and dims.differ(size, actual) for size, actual in pairs
        ):
            raise ShapeError(
                f"{self.b.origin}: gives {result.type} for these inputs, "
                f"but the shape {list(shape)} when it was traced"
            )
        for size, actual in pairs:
            if name := sizes.symbol_name(size):
                self.symbols.setdefault(name, actual)
        return self.b.cast(result, dtype)

    def _unknown(self, node: Any) -> Any:
        traced, name = example(node), op_name(node.target)
        if name == STAND_IN:
            described = json.loads(node.args[1])
            name, operands, attributes = described["name"], node.args[0], described["attributes"]
        else:
            operands, attributes = _operands_and_attributes(node)
        outputs = list(traced) if isinstance(traced, (list, tuple)) else [traced]
        types = [self._declared(item) for item in outputs]
        domain, _, short = name.rpartition("::")
        values = [None if x is None else self._operand(x) for x in operands]
        call = CustomCall(short, domain, values, attributes, [t for t in types if t])
        if rule := self.custom.get(name) or self.custom.get(short):
            results = rule(self.b, call)
            results = [results] if isinstance(results, Value) else results
        else:
            self.unknown[node] = name
            results = emit_custom(self.b, call, [t for t in types if t])
        given = iter(results)
        placed = [next(given) if declared else None for declared in types]
        try:
            return self._as_traced(
                placed if isinstance(traced, (list, tuple)) else placed[0], traced
            )
        except ShapeError as error:
            raise ModelError(f"the custom op {name} does not fit the model: {error}") from None

    def _operand(self, node: Any) -> Value | None:
        item, traced = self.values[node], example(node)
        if sizes.is_number(traced) and item is not None:
            return converted(self.b, item, sizes.dtype_of(traced))
        return item if isinstance(item, Value) and isinstance(item.type, TensorType) else None

    def _declared(self, traced: Any) -> ResultType | None:
        if sizes.is_number(traced):
            return sizes.dtype_of(traced), ()
        if not isinstance(traced, torch.Tensor) or not _has_type(traced):
            return None
        dtype, shape = _type_of(traced)
        return dtype, [sizes.traced_size(size, self.symbols) for size in shape]


def _has_type(tensor: Any) -> bool:
    return tensor.dtype in (torch.complex64, torch.complex128) or tensors.is_plain(tensor)


def _type_of(tensor: Any) -> tuple[Any, tuple[Any, ...]]:
    if tensor.is_complex():
        return tensors.to_dtype(tensor.dtype.to_real()), (*tensor.shape, 2)
    return tensors.to_dtype(tensor.dtype), tuple(tensor.shape)


def _by_schema(node: Any) -> list[tuple[Any, Any]]:
    """Each of the op's formal arguments, with what the node gives for it."""
    pairs = []
    for position, formal in enumerate(node.target._schema.arguments):
        if position < len(node.args):
            given = node.args[position]
        else:
            given = node.kwargs.get(formal.name, formal.default_value)
        pairs.append((formal, [given] * formal.N if formal.N and type(given) is int else given))
    return pairs


def _operands_and_attributes(node: Any) -> tuple[list[Any], dict[str, Any]]:
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.all_input_nodes, {}
    operands, attributes = [], {}
    for formal, given in _by_schema(node):
        items = list(given) if isinstance(given, (list, tuple)) else [given]
        nodes = [item for item in items if isinstance(item, torch.fx.Node)]
        if nodes or (given is None and "Tensor" in str(formal.type)):
            operands += nodes or [None]
        else:
            attributes[formal.name] = tuple(items) if isinstance(given, (list, tuple)) else given
    return operands, attributes
