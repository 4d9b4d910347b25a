"""Walking a subgraph's ops, each through its rule or the user's own definition."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.common.context import Complex
from tensorkiln.formats.needs import Incomplete
from tensorkiln.formats.tflite.kernel_grids import operand_grid, stand_in
from tensorkiln.formats.tflite.node import Node, Rule, real, rule_table, stored
from tensorkiln.formats.tflite.source import DECODING_ERRORS, SourceModel, SourceOp, Subgraph
from tensorkiln.formats.tflite.tensors import SourceTensor
from tensorkiln.ir import Array, TensorType, Value
from tensorkiln.ir.graph import Needs
from tensorkiln.ir.types import I8, U8
from tensorkiln.ops import Builder
from tensorkiln.ops.custom import CustomCall, CustomRule, emit_custom, qualified_name


class Carried(NamedTuple):
    """A variable that lasts from call to call."""

    name: str
    initial: Array
    param: Value


class Importer:
    """`variables` holds the present value of each variable tensor and resource."""

    def __init__(self, model: SourceModel, custom: Mapping[str, CustomRule]) -> None:
        self.model, self.custom = model, custom
        self.b = Builder()
        self.variables: dict[Hashable, Value] = {}
        self.carried: dict[Hashable, Carried] = {}

    def carry(self, key: Hashable, name: str, initial: Array) -> None:
        param = self.b.parameter(TensorType(initial.dtype, initial.shape), name)
        self.variables[key], self.carried[key] = param, Carried(name, initial, param)

    def carry_variable_tensors(self, ops: Sequence[SourceOp]) -> None:
        for op in self.model.with_nested(ops):
            for tensor in op.inputs:
                if tensor and tensor.is_variable and tensor not in self.variables:
                    if min(tensor.shape, default=0) < 0:
                        raise ModelError(f"the variable '{tensor.name}' has a negative size")
                    if tensor.data is not None and tensor.data.any():
                        raise ModelError(f"the variable '{tensor.name}' cannot have contents")
                    # LiteRT starts only int8 variables at their zero point.
                    start = tensor.grid.zero_point if tensor.grid and tensor.dtype == I8 else 0
                    initial = np.broadcast_to(np.asarray(start, tensor.dtype), tensor.shape)
                    self.carry(tensor, tensor.name, initial)

    def run(
        self,
        ops: Sequence[SourceOp],
        values: dict[SourceTensor, Any],
        wanted: Sequence[SourceTensor],
    ) -> list[Any]:
        origin = self.b.origin
        try:
            for op in ops:
                self._read_op(op, values)
        finally:
            self.b.origin = origin
        return [self._lookup(values, tensor, "the list of outputs") for tensor in wanted]

    def inline(self, node: Node, graph: Subgraph, inputs: Sequence[Any]) -> list[Any]:
        """Emits a subgraph into the current region."""
        if len(inputs) != len(graph.inputs):
            raise node.error(f"its subgraph takes {len(graph.inputs)} inputs, not {len(inputs)}")
        if None in node.source.inputs:
            node.input(node.source.inputs.index(None))
        return self.run(graph.ops, dict(zip(graph.inputs, inputs, strict=True)), graph.outputs)

    def unknown_ops(self, ops: Sequence[SourceOp]) -> frozenset[str]:
        return frozenset(
            qualified_name(_domain(op), op.name)
            for op in self.model.with_nested(ops)
            if not self._custom_rule(op) and (op.name, op.is_custom) not in rule_table()
        )

    def _lookup(self, values: dict[SourceTensor, Any], tensor: SourceTensor, user: str) -> Any:
        if tensor in self.variables:
            return self.variables[tensor]
        if tensor in values:
            return values[tensor]
        if tensor.table.externalBuffer:
            raise UnsupportedError(f"'{tensor.name}' is kept in another file: embed the weights")
        if not tensor.is_constant:
            if any(tensor in op.outputs for graph in self.model.subgraphs for op in graph.ops):
                raise ModelError(
                    f"{user} uses '{tensor.name}' before it is computed: "
                    "the graph has a cycle, or its ops are out of order"
                )
            raise ModelError(f"{user} names the tensor '{tensor.name}', which nothing computes")
        array = tensor.contents
        if array.dtype.kind == "c":
            return Complex(self.b.constant(array.real), self.b.constant(array.imag))
        values[tensor] = self.b.constant(array)
        values[tensor].name = tensor.name
        return values[tensor]

    def _read_op(self, op: SourceOp, values: dict[SourceTensor, Any]) -> None:
        self.b.origin = op.label
        node, custom = Node(op, self), self._custom_rule(op)
        rule = rule_table().get((op.name, op.is_custom))
        if not custom and not rule and not all(x.is_plain for x in (*op.inputs, *op.outputs) if x):
            raise Incomplete(Needs())
        inputs = [x and self._lookup(values, x, op.label) for x in op.inputs]
        if custom:
            results = _listed(custom(self.b, _describe(node, inputs)))
        elif rule:
            results = self._apply(rule, node, inputs)
        else:
            call = _describe(node, inputs)
            if op.custom_options:
                call = call._replace(
                    attributes={**call.attributes, "custom_options": op.custom_options}
                )
            results = list(emit_custom(self.b, call, [type for type in call.types if type]))
        if len(results) < len(op.outputs):
            raise node.error(f"gives {len(results)} results, not {len(op.outputs)}")
        for tensor, result in zip(op.outputs, results, strict=False):
            if isinstance(result, Value):
                if result.dtype != tensor.stored_dtype:
                    declared = f"'{tensor.name}' is declared as {tensor.type_name}"
                    raise node.error(f"gives {result.dtype.name}, but {declared}")
                result.name = result.name or tensor.name
            values.setdefault(tensor, result)

    def _custom_rule(self, op: SourceOp) -> CustomRule | None:
        return self.custom.get(qualified_name(_domain(op), op.name))

    def _apply(self, rule: Rule, node: Node, inputs: list[Any]) -> list[Any]:
        b, op = self.b, node.source
        rule.check_inputs(node)
        if not rule.stored:
            inputs = [x and _real_operand(node, position, x) for position, x in enumerate(inputs)]
        try:
            if rule.moves and any(isinstance(x, Complex) for x in inputs):
                sides = ([x[i] if isinstance(x, Complex) else x for x in inputs] for i in (0, 1))
                return list(map(Complex, *(_listed(rule.function(node, b, *s)) for s in sides)))
            results = _listed(rule.function(node, b, *inputs))
            if rule.stored:
                return results
            pairs = zip(results, op.outputs, strict=False)
            return [stored(b, x, stand_in(node, tensor)) for x, tensor in pairs]
        except (*DECODING_ERRORS, AttributeError, StopIteration) as error:
            # Rules take an op's options and ranks to be as LiteRT requires them.
            types = ", ".join(_type_name(x) for x in inputs)
            raise node.error(f"its options do not fit its inputs {types} ({error})") from error


def _real_operand(node: Node, position: int, x: Any) -> Value:
    if not isinstance(x, Value):
        raise node.unsupported(f"its input {position} is not a tensor of real numbers")
    b, grid = node.b, operand_grid(node, position)
    if grid and (x.dtype, grid.zero_point.dtype) == (U8, I8):
        x = b.cast(x, I8)
    return b.widen(real(b, x, grid))


def _type_name(x: Any) -> str:
    if isinstance(x, Value):
        return str(x.type)
    return "none" if x is None else type(x).__name__.lower()


def _listed(found: Any) -> list[Any]:
    return list(found) if type(found) in (list, tuple) else [found]


def _domain(op: SourceOp) -> str:
    return "" if op.is_custom else "tflite"


def _describe(node: Node, inputs: Sequence[Any]) -> CustomCall:
    if not all(x is None or isinstance(x, Value) for x in inputs):
        raise node.unsupported("a custom op takes only tensors of real numbers")
    op = node.source
    fields = vars(op.options) if op.options else {}
    attributes = {name: item for name, item in fields.items() if item is not None}
    types = [(x.dtype, x.open_shape) for x in op.outputs]
    return CustomCall(op.name, _domain(op), inputs, attributes | node.attributes, types)
