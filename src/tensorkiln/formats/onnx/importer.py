"""Walking a graph's nodes, each through its rule, its function or the user's own definition."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.common.containers import Anything
from tensorkiln.formats.needs import Incomplete
from tensorkiln.formats.onnx import schemas, tensors
from tensorkiln.formats.onnx.node import Node, Rule, find_rule
from tensorkiln.formats.onnx.source import (
    Function,
    Reference,
    SourceGraph,
    SourceModel,
    SourceNode,
)
from tensorkiln.formats.reading import Declared
from tensorkiln.ir import Array, Dim, DType, Region, Symbol, TensorType, Value, dims
from tensorkiln.ir.graph import Needs
from tensorkiln.ir.traverse import symbols_in
from tensorkiln.ir.types import DTYPES
from tensorkiln.ops import Builder
from tensorkiln.ops.custom import CustomCall, CustomRule, emit_custom, qualified_name

_DEEPEST_TRIAL = 3
_exact = ContextVar("exact_broadcasting", default=False)


@contextmanager
def exact_broadcasting() -> Iterator[None]:
    """Models that are read meanwhile, through whatever wraps `reread`, let free sizes stretch."""
    token = _exact.set(True)
    try:
        yield
    finally:
        _exact.reset(token)


@dataclass
class Scope:
    """One reading of one graph. `arguments` are the attributes of the function that it is in."""

    graph: SourceGraph
    region: Region
    opsets: Mapping[str, int]
    values: dict[str, Any]
    parent: Scope | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    label: str | None = None
    depth: int = 0
    nodes: Sequence[SourceNode] = ()
    used: Collection[str] = ()

    def opset(self, domain: str) -> int:
        return self.opsets.get(domain, 1)

    def attributes(self, node: SourceNode) -> dict[str, Any]:
        found = {
            name: self.arguments.get(item.name) if isinstance(item, Reference) else item
            for name, item in node.attributes.items()
        }
        return {name: item for name, item in found.items() if item is not None}


class Importer:
    def __init__(self, model: SourceModel, custom: Mapping[str, CustomRule]) -> None:
        self.model, self.custom = model, custom
        self.b = Builder()
        self.b.exact_broadcasting = _exact.get()
        self.narrow: dict[Value, DType] = {}
        self.counters: dict[Symbol, Value] = {}
        self._trials = 0

    def run(self, scope: Scope, wanted: Sequence[str]) -> list[Anything]:
        """Emits what leads from the scope's values to those `wanted`."""
        scope.nodes = nodes = scope.graph.schedule(scope.values, wanted)
        scope.used = {*wanted, *(name for node in nodes for name in node.reads)}
        origin = self.b.origin
        try:
            for source in nodes:
                self._read_node(source, scope)
        finally:
            self.b.origin = origin
        return [self.lookup(scope, name, "the graph's list of outputs") for name in wanted]

    def inline(
        self,
        node: Node,
        graph: SourceGraph,
        inputs: Sequence[Anything],
        wanted: Sequence[str] | None = None,
    ) -> list[Any]:
        """Emits one of a node's graphs, or the part that is `wanted`, into the current region."""
        if len(inputs) != len(graph.inputs):
            raise node.error(f"its graph takes {len(graph.inputs)} inputs, not {len(inputs)}")
        values = dict(zip(graph.inputs, inputs, strict=True))
        outer = node.scope
        scope = replace(outer, graph=graph, region=self.b.region, values=values, parent=outer)
        results = self.run(scope, graph.outputs if wanted is None else wanted)
        for item in results if scope.region is not outer.region else ():
            # Outside the region nothing would tell it from a value of the wider dtype.
            if isinstance(item, Value) and item in self.narrow:
                tensors.supported(self.narrow[item], f"{node.label}: a result of its graph")
        return results

    def could_continue(self, node: Node, condition: bool) -> bool:
        """Whether the rest of the node's graph might type, were its one input this constant."""
        if self._trials == _DEEPEST_TRIAL:
            return True
        outer, origin = node.scope, self.b.origin
        checks = self.b.open_regions[0].checks
        kept = len(checks)
        self._trials += 1
        try:
            with self.b.nested() as region:
                scope = replace(outer, region=region, values=dict(outer.values))
                scope.values[node.source.inputs[0]] = self.b.constant(condition)
                for source in outer.nodes[outer.nodes.index(node.source) :]:
                    self._read_node(source, scope)
        except ModelError:
            return False
        except (Incomplete, UnsupportedError):
            return True
        finally:
            self._trials -= 1
            self.b.origin = origin
            del checks[kept:]
        return True

    def lookup(self, scope: Scope, name: str, user: str) -> Any:
        holder: Scope | None = scope
        while holder is not None:
            if name in holder.values:
                return holder.values[name]
            if name in holder.graph.constants:
                with self.b.within(holder.region):
                    value = self.constant(holder.graph.constants[name], f"tensor '{name}'")
                value.name, holder.values[name] = name, value
                return value
            holder = holder.parent
        raise ModelError(f"{user} names the tensor '{name}', which nothing computes")

    def constant(self, array: Array, what: str) -> Value:
        wide = tensors.widen_narrow(array)
        tensors.supported(wide.dtype, what)
        value = self.b.constant(wide)
        if wide is not array:
            self.narrow[value] = array.dtype
        return value

    @functools.cached_property
    def input_symbols(self) -> frozenset[Symbol]:
        return frozenset(symbols_in(tuple(p.type for p in self.b.open_regions[0].params)))

    def can_reread(self, *sizes: Dim) -> bool:
        """Whether reading again, with the inputs' actual shapes, would settle these sizes."""
        return dims.symbols(*sizes) <= self.input_symbols

    def unknown_ops(self, nodes: Sequence[SourceNode]) -> frozenset[str]:
        """The ops with no meaning among these nodes, their graphs and the functions they call."""
        unknown, seen = set(), set()
        stack = [(node, self.model.opsets) for node in nodes]
        while stack:
            node, opsets = stack.pop()
            stack += [(inner, opsets) for graph in node.graphs for inner in graph.nodes]
            key, opset = (node.domain, node.op_type, node.overload), opsets.get(node.domain, 1)
            if (key, opset) in seen or self._custom_rule(node):
                continue
            seen.add((key, opset))
            if function := self.model.functions.get(key):
                stack += [(inner, opsets | function.opsets) for inner in function.body.nodes]
            elif not find_rule(*key[:2], opset) and not schemas.has_body(*key[:2], opset):
                unknown.add(qualified_name(node.domain, node.op_type))
        return frozenset(unknown)

    def _read_node(self, source: SourceNode, scope: Scope) -> None:
        self.b.origin = label = scope.label or source.label
        inputs = [self.lookup(scope, name, label) if name else None for name in source.inputs]
        node = Node(source, inputs, self, scope)
        found = self._results(node)
        results = list(found) if isinstance(found, (list, tuple)) else [found]
        for position, name in enumerate(source.outputs):
            result = results[position] if position < len(results) else None
            if result is None and name in scope.used:
                raise node.unsupported(f"its output {position} ('{name}') cannot be computed")
            if result is not None and name and name not in scope.values:
                scope.values[name] = result
                if isinstance(result, Value) and result.name is None and not scope.depth:
                    result.name = name

    def _results(self, node: Node) -> Any:
        source = node.source
        if custom := self._custom_rule(source):
            return custom(self.b, self._describe(node))
        if function := self.model.functions.get((source.domain, source.op_type, source.overload)):
            return self._call(node, function, node.scope.label)
        if not source.domain and "" not in node.scope.opsets:
            raise node.error("its meaning depends on ONNX's opset, which the model does not name")
        if rule := find_rule(source.domain, source.op_type, node.opset):
            return self._apply(rule, node)
        if function := schemas.body(node):
            return self._call(node, function, node.label)
        call = self._describe(node)
        types = [type for type in call.types if type is not None]
        # The IR's op could not carry a graph or a type, so a written file would lack it.
        opaque = any(map(_is_graph_or_type, node.attributes.values()))
        if opaque or len(types) < len(call.types):
            raise Incomplete(Needs())
        return emit_custom(self.b, call, types)

    def _custom_rule(self, node: SourceNode) -> CustomRule | None:
        if rule := self.custom.get(qualified_name(node.domain, node.op_type)):
            return rule
        return self.custom.get(node.op_type) if node.domain else None

    def _apply(self, rule: Rule, node: Node) -> Any:
        inputs, (fewest, most) = list(node.inputs), rule.arity
        while inputs and inputs[-1] is None:
            inputs.pop()
        if len(inputs) < fewest or None in inputs[:fewest]:
            raise node.error(f"needs {fewest} inputs at opset {node.opset}")
        if most is not None and len(inputs) > most:
            raise node.error(f"takes at most {most} inputs at opset {node.opset}")
        for item in filter(None, inputs):
            if not (isinstance(item, Value) and isinstance(item.type, TensorType)):
                if not rule.containers:
                    raise node.error("takes tensors, not sequences or optionals")
            elif item in self.narrow and not rule.narrow:
                tensors.supported(self.narrow[item], f"{node.label}: '{item.name}'")
        try:
            return rule.function(node, self.b, *inputs)
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
            # Rules take a node's attributes and ranks to be as the specification has them.
            types = ", ".join(str(item.type) for item in inputs if isinstance(item, Value))
            raise node.error(f"its attributes do not fit its inputs {types} ({error})") from error

    def _call(self, node: Node, function: Function, label: str | None) -> list[Anything | None]:
        body, outer = function.body, node.scope
        if len(node.inputs) > len(body.inputs):
            raise node.error(f"takes at most {len(body.inputs)} inputs")
        values = dict.fromkeys(body.inputs) | dict(zip(body.inputs, node.inputs, strict=False))
        opsets, arguments = {**outer.opsets, **function.opsets}, function.defaults | node.attributes
        scope = Scope(body, self.b.region, opsets, values, None, arguments, label, outer.depth + 1)
        wanted = [name for position, name in enumerate(body.outputs) if node.wants(position)]
        results = dict(zip(wanted, self.run(scope, wanted), strict=True))
        return [results.get(name) for name in body.outputs]

    def _describe(self, node: Node) -> CustomCall:
        source = node.source
        if not all(item is None or isinstance(item, Value) for item in node.inputs):
            raise node.unsupported("a custom op takes only tensors")
        declared = [node.scope.graph.declared.get(name, Declared()) for name in source.outputs]
        types = [_declared_result(item) for item in declared]
        return CustomCall(source.op_type, source.domain, node.inputs, node.attributes, types)


def _is_graph_or_type(item: object) -> bool:
    if type(item) is tuple:
        return any(map(_is_graph_or_type, item))
    return isinstance(item, (SourceGraph, Declared))


def _declared_result(declared: Declared) -> tuple[DType, tuple[int | None, ...]] | None:
    """Names of sizes are not trusted: each is found when the op has run."""
    dtype, shape = declared.dtype, declared.shape
    if dtype is None or dtype.name not in DTYPES or shape is None or declared.sequence:
        return None
    return dtype, tuple(size if isinstance(size, int) else None for size in shape)
