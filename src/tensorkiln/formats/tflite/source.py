"""A TFLite file as plain objects, with every index checked. Weights are views of its bytes."""

from __future__ import annotations

import mmap
import struct
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.errors import ModelError
from tensorkiln.formats.nesting import check_node_count
from tensorkiln.formats.reading import unique_name
from tensorkiln.formats.tflite.schema import SUBGRAPH_FIELDS, camel_case, enum_names, schema
from tensorkiln.formats.tflite.tensors import SourceTensor
from tensorkiln.ir import Array
from tensorkiln.ir.limits import system_limits
from tensorkiln.ir.mapping import map_file

# What reading through a wrong offset raises.
DECODING_ERRORS = (struct.error, ValueError, TypeError, LookupError, ArithmeticError)
_VERSION = 3
# Smaller files are read whole, so that a graph does not change with its file.
_SMALLEST_MAPPED = 2**30


@dataclass(eq=False)
class SourceOp:
    """`name` is a builtin's, or a custom op's own. An input that is left out is None."""

    name: str
    is_custom: bool
    label: str
    inputs: list[SourceTensor | None]
    outputs: list[SourceTensor]
    options: Any
    custom_options: bytes
    subgraphs: list[int]
    version: int
    intermediates: list[SourceTensor]


class Subgraph(NamedTuple):
    tensors: list[SourceTensor]
    inputs: list[SourceTensor]
    outputs: list[SourceTensor]
    ops: list[SourceOp]


class Entry(NamedTuple):
    """A subgraph, with the names by which callers know its inputs and outputs."""

    graph: Subgraph
    inputs: dict[str, SourceTensor]
    outputs: dict[str, SourceTensor]


@dataclass
class SourceModel:
    subgraphs: list[Subgraph]
    signatures: dict[str, Entry]

    def default_signature(self) -> str | None:
        if "serving_default" in self.signatures:
            return "serving_default"
        main = self.subgraphs[0]
        return next((name for name, entry in self.signatures.items() if entry.graph is main), None)

    def entry(self, signature: str | None) -> Entry:
        if signature is None and (signature := self.default_signature()) is None:
            return _entry(self.subgraphs[0], [], [])
        if signature not in self.signatures:
            known = ", ".join(map(repr, self.signatures)) or "none"
            raise ModelError(f"there is no signature {signature!r}: the model has {known}")
        return self.signatures[signature]

    def bodies(self, op: SourceOp) -> dict[Hashable, list[SourceOp]]:
        return {f"subgraph {index}": self.subgraphs[index].ops for index in op.subgraphs}

    def with_nested(self, ops: Iterable[SourceOp]) -> list[SourceOp]:
        """These ops, and those of every subgraph that they lead to."""
        found, seen = list(ops), set()
        for op in found:
            for index in op.subgraphs:
                if index not in seen:
                    seen.add(index)
                    found.extend(self.subgraphs[index].ops)
        return found

    def schedule(
        self, graph: Subgraph, given: Collection[SourceTensor], wanted: Iterable[SourceTensor]
    ) -> list[SourceOp]:
        """The ops that lead to `wanted`, with those that assign variables if any is read."""
        wanted = list(wanted)
        ops = _needed(graph, given, wanted, ())
        if not any(op.name == "READ_VARIABLE" for op in self.with_nested(ops)):
            return ops
        return _needed(graph, given, wanted, self.assigning(graph))

    def assigning(self, graph: Subgraph) -> set[SourceOp]:
        return {
            op
            for op in graph.ops
            if any(inner.name == "ASSIGN_VARIABLE" for inner in self.with_nested([op]))
        }


def _needed(
    graph: Subgraph,
    given: Collection[SourceTensor],
    wanted: Sequence[SourceTensor],
    kept: Collection[SourceOp],
) -> list[SourceOp]:
    live, needed = set(wanted).difference(given), []
    for op in reversed(graph.ops):
        updated = (x for x in op.inputs if x and x.is_variable)
        if op in kept or not live.isdisjoint(op.outputs) or not live.isdisjoint(updated):
            needed.append(op)
            live.update(x for x in op.inputs if x and x not in given)
    return needed[::-1]


def parse(path: Path) -> SourceModel:
    try:
        with system_limits():
            data = map_file(path) if path.stat().st_size >= _SMALLEST_MAPPED else path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read the model: {error.strerror}") from None
    if data[4:8] != b"TFL3":
        raise ModelError("not a TFLite model: it lacks the identifier TFL3")
    try:
        return _Parser(data).model()
    except (*DECODING_ERRORS, AttributeError) as error:
        raise corrupt("an offset points outside the file") from error


def corrupt(reason: str) -> ModelError:
    return ModelError(f"the TFLite model is truncated or corrupt ({reason}): get a new copy")


def integers(vector: Any) -> list[int]:
    return [] if vector is None else [int(item) for item in vector]


def _text(data: bytes | None) -> str:
    return (data or b"").decode(errors="replace")


def _item(items: Sequence[Any], index: int, what: str) -> Any:
    if not 0 <= index < len(items):
        raise corrupt(f"there is no {what} {index}")
    return items[index]


def _entry(graph: Subgraph, inputs: Sequence[Any], outputs: Sequence[Any]) -> Entry:
    def named(tensors: Sequence[SourceTensor], maps: Sequence[Any]) -> dict[str, SourceTensor]:
        aliases: dict[SourceTensor, list[str]] = {}
        for item in maps:
            tensor = _item(graph.tensors, item.tensorIndex, "tensor")
            aliases.setdefault(tensor, []).append(_text(item.name))
        found: dict[str, SourceTensor] = {}
        for tensor in dict.fromkeys([*tensors, *aliases]):
            for name in aliases.get(tensor, [tensor.name]):
                found[unique_name(name, found)] = tensor
        return found

    return Entry(graph, named(graph.inputs, inputs), named(graph.outputs, outputs))


class _Parser:
    def __init__(self, data: bytes | mmap.mmap) -> None:
        self.data = data
        packed = schema().Model.GetRootAs(data, 0)
        counts = [packed.Subgraphs(i).OperatorsLength() for i in range(packed.SubgraphsLength())]
        # Each op takes an offset of four bytes, so a larger count is damage.
        if 4 * max(counts, default=0) <= len(data):
            check_node_count(sum(counts))
        self.root = schema().ModelT.InitFromObj(packed)

    def model(self) -> SourceModel:
        if self.root.version != _VERSION:
            raise corrupt(f"its schema version is {self.root.version}, not {_VERSION}")
        if not self.root.subgraphs:
            raise corrupt("it has no subgraph")
        graphs = list(map(self._subgraph, self.root.subgraphs))
        signatures = {
            _text(item.signatureKey): _entry(
                _item(graphs, item.subgraphIndex, "subgraph"), item.inputs or [], item.outputs or []
            )
            for item in self.root.signatureDefs or []
        }
        return SourceModel(graphs, signatures)

    def _subgraph(self, graph: Any) -> Subgraph:
        tensors: list[SourceTensor] = []
        for index, table in enumerate(graph.tensors or []):
            name = _text(table.name) or f"tensor_{index}"
            tensors.append(SourceTensor(name, table, self._buffer(table.buffer), tensors))
            if fault := tensors[-1].fault():
                raise corrupt(f"the tensor '{name}' {fault}")
        inputs, outputs = (
            [_item(tensors, index, "tensor") for index in integers(side)]
            for side in (graph.inputs, graph.outputs)
        )
        return Subgraph(
            tensors, inputs, outputs, [self._op(op, tensors) for op in graph.operators or []]
        )

    def _buffer(self, index: int) -> Array | None:
        if index == 0 and not self.root.buffers:
            return None
        buffer = _item(self.root.buffers or [], index, "buffer")
        data = self._beyond(buffer.offset, buffer.size, buffer.data)
        return data if data is not None and len(data) else None

    def _beyond(self, offset: int, size: int, inline: Array | None) -> Array | None:
        """Files over 2 GB keep their data after the flatbuffer. Offsets 0 and 1 mean none."""
        if offset <= 1:
            return inline
        if offset + size > len(self.data):
            raise corrupt("a buffer ends after the file does")
        return np.frombuffer(self.data, np.uint8, size, offset)

    def _op(self, op: Any, tensors: Sequence[SourceTensor]) -> SourceOp:
        code = _item(self.root.operatorCodes or [], op.opcodeIndex, "operator code")
        # Old files have only the one-byte field, and new ones put 127 there for larger codes.
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        builtin = enum_names("BuiltinOperator").get(number, f"BUILTIN_{number}")
        is_custom = builtin == "CUSTOM"
        name = _text(code.customCode) if is_custom else builtin
        inputs = [None if i == -1 else _item(tensors, i, "tensor") for i in integers(op.inputs)]
        outputs, inner = (
            [_item(tensors, i, "tensor") for i in integers(side)]
            for side in (op.outputs, op.intermediates)
        )
        options = op.builtinOptions or op.builtinOptions2
        custom = self._beyond(
            op.largeCustomOptionsOffset, op.largeCustomOptionsSize, op.customOptions
        )
        fields = map(camel_case, SUBGRAPH_FIELDS.get(builtin, ()))
        subgraphs = [getattr(options, field, -1) for field in fields]
        for index in subgraphs:
            _item(self.root.subgraphs, index, "subgraph")
        label = f"{name} '{outputs[0].name}'" if outputs else name
        packed = b"" if custom is None else custom.tobytes()
        return SourceOp(
            name, is_custom, label, inputs, outputs, options, packed, subgraphs, code.version, inner
        )
