"""Reading an ONNX model: its signature, where it is cut, and what is left for later."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from tensorkiln.errors import KilnError, ModelError, UnsupportedError
from tensorkiln.formats.onnx import tensors
from tensorkiln.formats.onnx.containers import Absent, as_value
from tensorkiln.formats.onnx.importer import Importer, Scope
from tensorkiln.formats.onnx.needs import Incomplete
from tensorkiln.formats.onnx.source import Declared, SourceModel, parse
from tensorkiln.ir import ListType, Module, Region, TensorType, Type, Value, dims
from tensorkiln.ir.graph import Facts, Needs, Pending, TensorSpec
from tensorkiln.ir.traverse import remove_dead_ops
from tensorkiln.ir.types import F32
from tensorkiln.ops.custom import CustomRule

Shapes = Mapping[str, Sequence[int | str | None]]
_NO_FACTS = Facts({}, {})


def read(
    source: Path | onnx.ModelProto,
    *,
    shapes: Shapes | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    custom: Mapping[str, CustomRule] | None = None,
) -> Module:
    """`custom` is keyed by "Name" or "domain::Name", and is consulted again at each reread."""
    path = source if isinstance(source, Path) else None
    with _naming(path):
        model = parse(source)
        graph = model.graph
        for name in (*(inputs or ()), *(outputs or ())):
            if not (name in graph.producers or name in graph.constants or name in graph.inputs):
                raise ModelError(f"there is no tensor '{name}' at which to cut the graph")
        if outputs is not None and not outputs:
            raise ModelError("the list of outputs is empty")
        signature = {name: graph.declared[name] for name in graph.inputs}
        wanted = list(dict.fromkeys(graph.outputs if outputs is None else outputs))
        reading = _Reading(path, model, signature, wanted, {} if custom is None else custom)
        if inputs is not None:
            reading = reading.cut(inputs)
        return reading.with_shapes(shapes or {}).module(_NO_FACTS)


@contextlib.contextmanager
def _naming(path: Path | None) -> Iterator[None]:
    try:
        yield
    except KilnError as error:
        if path is not None:
            error.args = (f"{path}: {error}",)
        raise


@dataclass(frozen=True)
class _Reading:
    path: Path | None
    model: SourceModel
    signature: dict[str, Declared]
    outputs: list[str]
    custom: Mapping[str, CustomRule]

    def cut(self, names: Sequence[str]) -> _Reading:
        """Inputs of the model that the outputs still depend on follow those that are named."""
        graph = self.model.graph
        used = {name for node in graph.schedule(names, self.outputs) for name in node.reads}
        kept = [name for name in graph.inputs if name in used or name in self.outputs]
        return replace(self, signature={name: self._type_at(name) for name in (*names, *kept)})

    def _type_at(self, name: str) -> Declared:
        if name in self.signature:
            return self.signature[name]
        # What comes before a cut is often what cannot be read.
        with contextlib.suppress(KilnError):
            head = replace(self, outputs=[name]).module(_NO_FACTS)
            if not head.pending and isinstance(type := head.body.results[0].type, TensorType):
                named = {size for param in head.inputs for size in param.shape or ()}
                sizes = head.outputs[0].shape or ()
                shape = tuple(s if isinstance(s, int) or s in named else None for s in sizes)
                return Declared(type.dtype, shape)
        return self.model.graph.declared.get(name, Declared(F32))

    def with_shapes(self, shapes: Shapes) -> _Reading:
        """A named size that is set on one input is set on those that have no shape given."""
        settings: dict[int | str | None, set[int | str | None]] = {}
        for name, shape in shapes.items():
            if name not in self.signature:
                known = ", ".join(f"'{name}'" for name in self.signature)
                raise ModelError(f"a shape is given for '{name}', but the inputs are {known}")
            for old, new in zip(self.signature[name].shape or (), shape, strict=False):
                if isinstance(old, str) and new is not None:
                    settings.setdefault(old, set()).add(new)
        renamed = {old: new.pop() for old, new in settings.items() if len(new) == 1}
        signature = {}
        for name, declared in self.signature.items():
            inherited = declared.shape and [renamed.get(size, size) for size in declared.shape]
            signature[name] = _reshaped(name, declared, shapes.get(name, inherited))
        return replace(self, signature=_name_sizes(signature))

    def reread(self, facts: Facts) -> Module:
        with _naming(self.path):
            return self.module(facts)

    def module(self, facts: Facts) -> Module:
        shapes = {**facts.shapes, **{name: array.shape for name, array in facts.values.items()}}
        signature = _name_sizes(
            {name: _reshaped(name, item, shapes.get(name)) for name, item in self.signature.items()}
        )
        module = Module(Region(), list(signature), list(self.outputs), reread=self.reread)
        module.metadata.update(self.model.metadata)
        importer = Importer(self.model, self.custom)
        specs = tuple(_input_spec(name, declared) for name, declared in signature.items())
        needs = None
        try:
            module.body = self._body(importer, signature, facts)
        except Incomplete as incomplete:
            needs = incomplete.needs
        except KilnError:
            # The declared type of an unknown op's result may be what misled the later ones.
            if not self._unknown_ops(importer):
                raise
            needs = Needs()
        if needs is not None:
            outputs = tuple(map(self._output_spec, self.outputs))
            needs = needs._replace(ops=self._unknown_ops(importer))
            module.pending = Pending(specs, outputs, needs)
        return module

    def _unknown_ops(self, importer: Importer) -> frozenset[str]:
        return importer.unknown_ops(self.model.graph.schedule(self.signature, self.outputs))

    def _body(self, importer: Importer, signature: Mapping[str, Declared], facts: Facts) -> Region:
        unranked = {name for name, d in signature.items() if d.shape is None and not d.sequence}
        if unranked:
            raise Incomplete(Needs(ranks=frozenset(unranked)))
        b = importer.b
        values: dict[str, Value] = {}
        for name, declared in signature.items():
            values[name] = b.parameter(_input_type(declared), name)
            if name in facts.values:
                values[name] = b.constant(np.array(facts.values[name], declared.dtype))
        scope = Scope(self.model.graph, b.region, self.model.opsets, values)
        for name, result in zip(self.outputs, importer.run(scope, self.outputs), strict=True):
            if isinstance(result, Absent):
                raise UnsupportedError(f"the output '{name}' is an empty optional")
            b.region.results.append(value := as_value(b, result))
            tensors.supported(importer.narrow.get(value, value.dtype), f"the output '{name}'")
        remove_dead_ops(b.region)
        return b.region

    def _output_spec(self, name: str) -> TensorSpec:
        declared = _name_sizes({name: self.model.graph.declared.get(name, Declared())})[name]
        return _spec(name, declared)


def _reshaped(name: str, declared: Declared, shape: Sequence[int | str | None] | None) -> Declared:
    if shape is None or declared.sequence:
        return declared
    old = (None,) * len(shape) if declared.shape is None else declared.shape
    if len(old) != len(shape):
        raise ModelError(f"the input '{name}' has {len(old)} axes, but its shape has {len(shape)}")
    sizes: list[int | str | None] = []
    for kept, size in zip(old, shape, strict=True):
        if isinstance(size, (int, np.integer)):
            sizes.append(int(size) if size >= 0 else None)
        elif size is None or isinstance(size, str):
            sizes.append(kept if size is None else size if size.strip("?") else None)
        else:
            raise ModelError(f"the shape of '{name}' holds {size!r}: give integers or names")
    return declared._replace(shape=tuple(sizes))


def _name_sizes(signature: Mapping[str, Declared]) -> dict[str, Declared]:
    """Calls each unnamed size after its tensor and axis."""
    taken = {size for declared in signature.values() for size in declared.shape or ()}

    def fresh(stem: str) -> str:
        name = next(n for n in (stem + "_" * i for i in itertools.count()) if n not in taken)
        taken.add(name)
        return name

    named = dict(signature)
    for name, declared in signature.items():
        if declared.shape and not declared.sequence:
            sizes = enumerate(declared.shape)
            shape = tuple(fresh(f"{name}_{axis}") if s is None else s for axis, s in sizes)
            named[name] = declared._replace(shape=shape)
    return named


def _input_spec(name: str, declared: Declared) -> TensorSpec:
    if declared.dtype is None:
        raise UnsupportedError(f"the input '{name}' is not declared as a tensor with a dtype")
    tensors.supported(declared.dtype, f"the input '{name}'")
    return _spec(name, declared)


def _spec(name: str, declared: Declared) -> TensorSpec:
    dtype = F32 if declared.dtype is None else declared.dtype
    if declared.sequence or declared.shape is None:
        return TensorSpec(name, dtype, None)
    return TensorSpec(name, dtype, tuple(size for size in declared.shape if size is not None))


def _input_type(declared: Declared) -> Type:
    dtype, shape = declared.dtype, declared.shape
    assert dtype is not None
    if declared.sequence:
        fixed = tuple(size if isinstance(size, int) else None for size in shape or ())
        return ListType(dtype, None if shape is None else fixed)
    sizes = _spec("", declared).shape or ()
    return TensorType(dtype, tuple(dims.symbol(s) if isinstance(s, str) else s for s in sizes))
