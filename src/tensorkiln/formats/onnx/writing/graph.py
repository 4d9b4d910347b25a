"""An ONNX graph under construction. Tensors get their names only when it is complete."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tensorkiln.ir import Array, DType, ListType, Type


@dataclass(eq=False, slots=True)
class Tensor:
    """`hint` is the name that it would like. With `array`, it is an initializer."""

    dtype: DType
    hint: str | None = None
    array: Array | None = None


@dataclass(eq=False, slots=True)
class Node:
    op_type: str
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    attributes: Mapping[str, Any]
    domain: str = ""
    # For an op that ONNX does not know: it may have effects, and nothing can infer its types.
    types: Sequence[Type] | None = None

    @property
    def graphs(self) -> list[Graph]:
        return [item for item in self.attributes.values() if isinstance(item, Graph)]


@dataclass(eq=False)
class Graph:
    inputs: list[tuple[Tensor, Type]] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[tuple[Tensor, Type]] = field(default_factory=list)

    def prune(self, live: set[Tensor]) -> None:
        """Drops the nodes that nothing needs, and adds to `live` what the others read."""
        live.update(tensor for tensor, _ in self.outputs)
        kept = []
        for node in reversed(self.nodes):
            if not live.isdisjoint(node.outputs) or any(n.types is not None for n in _nested(node)):
                live.update(filter(None, node.inputs))
                for graph in node.graphs:
                    graph.prune(live)
                kept.append(node)
        self.nodes = kept[::-1]

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield from _nested(node)


def _nested(node: Node) -> Iterator[Node]:
    yield node
    for graph in node.graphs:
        yield from graph.walk()


def element_type(dtype: DType) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype)


DeclaredShape = Sequence[int | str | None]


def value_info(name: str, type: Type, shape: DeclaredShape | None = None) -> onnx.ValueInfoProto:
    """Unless `shape` is given, only the sizes that are numbers are declared."""
    if shape is None and type.shape is not None:
        shape = [size if isinstance(size, int) else None for size in type.shape]
    if isinstance(type, ListType):
        return helper.make_tensor_sequence_value_info(name, element_type(type.dtype), shape)
    return helper.make_tensor_value_info(name, element_type(type.dtype), shape)


class Serializer:
    """Names every tensor once, across all nested graphs, and fills in their messages."""

    def __init__(self, fixed: Mapping[Tensor, str]) -> None:
        self.names = dict(fixed)
        self._taken = set(fixed.values())
        self._numbers = itertools.count()

    def name(self, tensor: Tensor | None, stem: str = "constant") -> str:
        if tensor is None:
            return ""
        if tensor not in self.names:
            numbered = (f"{tensor.hint or stem}_{number}" for number in self._numbers)
            options: Iterable[str] = itertools.chain(filter(None, [tensor.hint]), numbered)
            self.names[tensor] = next(name for name in options if name not in self._taken)
            self._taken.add(self.names[tensor])
        return self.names[tensor]

    def fill(self, proto: onnx.GraphProto, graph: Graph) -> None:
        proto.input.extend(value_info(self.name(t, "input"), type) for t, type in graph.inputs)
        for node in graph.nodes:
            inputs = list(map(self.name, node.inputs))
            while inputs and not inputs[-1]:
                inputs.pop()
            outputs = [self.name(tensor, node.op_type) for tensor in node.outputs]
            message = proto.node.add(op_type=node.op_type, input=inputs, output=outputs)
            message.name = outputs[0] if outputs else ""
            if node.domain:
                message.domain = node.domain
            message.attribute.extend(itertools.starmap(self._attribute, node.attributes.items()))
            proto.value_info.extend(map(value_info, outputs, node.types or ()))
        proto.output.extend(value_info(self.name(t), type) for t, type in graph.outputs)

    def _attribute(self, name: str, item: Any) -> onnx.AttributeProto:
        if isinstance(item, Graph):
            attribute = onnx.AttributeProto(name=name, type=onnx.AttributeProto.GRAPH)
            attribute.g.name = name
            self.fill(attribute.g, item)
            return attribute
        if isinstance(item, tuple) and not item:
            return onnx.AttributeProto(name=name, type=onnx.AttributeProto.INTS)
        return helper.make_attribute(name, _plain(item))

    def initializers(self) -> list[tuple[str, Array]]:
        return [(name, t.array) for t, name in self.names.items() if t.array is not None]


def _plain(item: Any) -> Any:
    if isinstance(item, tuple):
        return list(map(_plain, item))
    if isinstance(item, str):
        return item.encode(errors="surrogateescape")
    if isinstance(item, np.dtype):
        return element_type(item)
    return numpy_helper.from_array(item) if isinstance(item, np.ndarray) else item
