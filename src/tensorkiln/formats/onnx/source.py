"""An ONNX model as plain objects, which hold the weights once and outlive the protobuf message."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.nesting import check_node_count, refuse_protobuf_limits
from tensorkiln.formats.onnx.tensors import TensorReader, stored_dtype
from tensorkiln.formats.reading import Declared
from tensorkiln.ir import Array

NEWEST_OPSET = 29


class Reference(NamedTuple):
    """An attribute that takes its value from the call of the enclosing function."""

    name: str


@dataclass(eq=False)
class SourceNode:
    op_type: str
    domain: str
    overload: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]

    @property
    def label(self) -> str:
        return f"{self.op_type} '{self.name or next(filter(None, self.outputs), '')}'"

    @property
    def graphs(self) -> list[SourceGraph]:
        return [item for item in self.attributes.values() if isinstance(item, SourceGraph)]

    @cached_property
    def reads(self) -> list[str]:
        """Its inputs, and the outer names that its graphs use."""
        return [*filter(None, self.inputs), *(name for g in self.graphs for name in g.free_names)]


@dataclass(eq=False)
class SourceGraph:
    nodes: list[SourceNode]
    inputs: list[str]
    outputs: list[str]
    constants: dict[str, Array] = field(default_factory=dict)
    declared: dict[str, Declared] = field(default_factory=dict)

    @cached_property
    def producers(self) -> dict[str, int]:
        found: dict[str, int] = {}
        for position, node in enumerate(self.nodes):
            for name in filter(None, node.outputs):
                if found.setdefault(name, position) != position:
                    raise ModelError(f"tensor '{name}' is computed by more than one node")
        return found

    @cached_property
    def free_names(self) -> list[str]:
        own = {*self.inputs, *self.constants, *self.producers}
        used = [*(name for node in self.nodes for name in node.reads), *self.outputs]
        return [name for name in dict.fromkeys(used) if name not in own]

    def schedule(self, given: Collection[str], wanted: Iterable[str]) -> list[SourceNode]:
        """The nodes that lead from `given` to `wanted`, in the file's order where that works."""

        def makers(names: Iterable[str]) -> set[int]:
            return {self.producers[n] for n in names if n in self.producers and n not in given}

        waits: dict[int, set[int]] = {}
        users: dict[int, list[int]] = {}
        stack = list(makers(wanted))
        while stack:
            if (position := stack.pop()) not in waits:
                waits[position] = makers(self.nodes[position].reads)
                stack.extend(waits[position])
                for maker in waits[position]:
                    users.setdefault(maker, []).append(position)
        ready, order = sorted(p for p in waits if not waits[p]), []
        while ready:
            position = heapq.heappop(ready)
            order.append(self.nodes[position])
            for user in users.get(position, ()):
                waits[user].remove(position)
                if not waits[user]:
                    heapq.heappush(ready, user)
        if len(order) < len(waits):
            position, seen = min(p for p in waits if waits[p]), set()
            while position not in seen:
                seen.add(position)
                position = min(waits[position])
            raise ModelError(f"the graph has a cycle through {self.nodes[position].label}")
        return order


class Function(NamedTuple):
    body: SourceGraph
    defaults: dict[str, Any]
    opsets: dict[str, int]


class SourceModel(NamedTuple):
    graph: SourceGraph
    opsets: dict[str, int]
    functions: dict[tuple[str, str, str], Function]
    metadata: dict[str, Any]

    def bodies(self, node: SourceNode) -> dict[Hashable, list[SourceNode]]:
        found: dict[Hashable, list[SourceNode]] = {graph: graph.nodes for graph in node.graphs}
        if function := self.functions.get((node.domain, node.op_type, node.overload)):
            found[f"{node.domain}::{node.op_type}:{node.overload}".strip(":")] = function.body.nodes
        return found


def parse(source: Path | onnx.ModelProto) -> SourceModel:
    path, model = (source, _load(source)) if isinstance(source, Path) else (None, source)
    if not model.graph.output:
        raise ModelError("the model has no graph with outputs: it is not ONNX, or is cut short")
    parser = Parser(TensorReader(path))
    opsets = _opsets(model.opset_import)
    if not opsets and model.ir_version >= 3:
        raise ModelError("the model does not name its opset: it may be cut short")
    imported = [opsets, *(_opsets(f.opset_import) for f in model.functions)]
    if (newest := max(versions.get("", 1) for versions in imported)) > NEWEST_OPSET:
        raise UnsupportedError(
            f"the model has opset {newest}, whose ops may have changed meaning: "
            f"export it at opset {NEWEST_OPSET} or lower, or upgrade tensorkiln"
        )
    functions = {
        (_domain(f.domain), f.name, f.overload): parser.function(f) for f in model.functions
    }
    graph = parser.graph(model.graph)
    fields = ("producer_name", "producer_version", "domain", "model_version", "doc_string")
    metadata = {
        **{name: getattr(model, name) for name in fields},
        "opset": opsets.get(""),
        "opsets": opsets,
        "graph_name": model.graph.name,
        "graph_doc_string": model.graph.doc_string,
        "props": {entry.key: entry.value for entry in model.metadata_props},
        "output_shapes": {name: graph.declared[name].shape for name in graph.outputs},
    }
    files = {"external_files": parser.tensors.paths} if parser.tensors.paths else {}
    return SourceModel(graph, opsets or {"": 1}, functions, {"onnx": metadata, **files})


def _load(path: Path) -> onnx.ModelProto:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read the file ({error.strerror})") from None
    try:
        return onnx.load_model_from_string(data)
    except DecodeError as error:
        refuse_protobuf_limits(error)
        raise ModelError("the file is not ONNX, or is cut short: fetch it again") from None


def _text(name: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def _names(names: Iterable[str]) -> list[str]:
    return list(map(_text, names))


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else _text(name)


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def declared_type(type: onnx.TypeProto) -> Declared:
    kind = type.WhichOneof("value")
    if kind == "optional_type":
        return declared_type(type.optional_type.elem_type)
    if kind == "sequence_type":
        element = declared_type(type.sequence_type.elem_type)
        return Declared() if element.sequence else element._replace(sequence=True)
    if kind != "tensor_type":
        return Declared()
    tensor = type.tensor_type
    dtype = stored_dtype(tensor.elem_type) if tensor.elem_type else None
    return Declared(dtype, tuple(_sizes(tensor.shape)) if tensor.HasField("shape") else None)


def _sizes(shape: onnx.TensorShapeProto) -> Iterator[int | str | None]:
    for size in shape.dim:
        if size.HasField("dim_value"):
            yield size.dim_value if size.dim_value >= 0 else None
        else:
            # Exporters write these for sizes that have nothing to do with each other.
            name = _text(size.dim_param)
            yield None if name in ("", "None", "-1", "*") or name.startswith("?") else name


class Parser:
    def __init__(self, tensors: TensorReader) -> None:
        self.tensors = tensors

    def graph(self, graph: onnx.GraphProto) -> SourceGraph:
        check_node_count(len(graph.node))
        constants = {_text(t.name): self.tensors.dense(t) for t in graph.initializer}
        for sparse in graph.sparse_initializer:
            constants[_text(sparse.values.name)] = self.tensors.sparse(sparse)
        described = (*graph.value_info, *graph.output, *graph.input)
        return SourceGraph(
            [self.node(node) for node in graph.node],
            [name for info in graph.input if (name := _text(info.name)) not in constants],
            [_text(info.name) for info in graph.output],
            constants,
            {_text(info.name): declared_type(info.type) for info in described},
        )

    def function(self, function: onnx.FunctionProto) -> Function:
        nodes = [self.node(node) for node in function.node]
        body = SourceGraph(nodes, _names(function.input), _names(function.output))
        defaults = {item.name: self.attribute(item) for item in function.attribute_proto}
        return Function(body, defaults, _opsets(function.opset_import))

    def node(self, node: onnx.NodeProto) -> SourceNode:
        attributes = {item.name: self.attribute(item) for item in node.attribute}
        identity = (_text(node.op_type), _domain(node.domain), node.overload, _text(node.name))
        return SourceNode(*identity, _names(node.input), _names(node.output), attributes)

    def attribute(self, attribute: onnx.AttributeProto) -> Any:
        if attribute.ref_attr_name:
            return Reference(attribute.ref_attr_name)
        if not attribute.type:
            # The oldest files leave the type to be told from the field that is set.
            filled = [v for f, v in attribute.ListFields() if f.name not in ("name", "doc_string")]
            return self._plain(filled[0]) if filled else None
        return self._plain(onnx.helper.get_attribute_value(attribute))

    def _plain(self, item: Any) -> Any:
        match item:
            case int() | float():
                return item
            case bytes():
                return item.decode(errors="surrogateescape")
            case onnx.TensorProto():
                return self.tensors.dense(item)
            case onnx.SparseTensorProto():
                return self.tensors.sparse(item)
            case onnx.GraphProto():
                return self.graph(item)
            case onnx.TypeProto():
                return declared_type(item)
        return tuple(map(self._plain, item))
