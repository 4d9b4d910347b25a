"""Reading a TFLite model: its signature, where it is cut, and what is left for later."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tensorkiln.errors import KilnError, ModelError, UnsupportedError
from tensorkiln.formats.onnx.needs import Incomplete
from tensorkiln.formats.tflite.importer import Importer
from tensorkiln.formats.tflite.source import SourceModel, SourceOp, Subgraph, parse, unique_name
from tensorkiln.formats.tflite.tensors import SourceTensor
from tensorkiln.ir import Module, Region, TensorType, Value, dims
from tensorkiln.ir.graph import Facts, Needs, Pending, TensorSpec
from tensorkiln.ir.traverse import remove_dead_ops
from tensorkiln.ops.custom import CustomRule

Sizes = Sequence[int | str | None]
_NO_FACTS = Facts({}, {})


def read(
    path: Path,
    *,
    shapes: Mapping[str, Sizes] | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
    custom: Mapping[str, CustomRule] | None = None,
) -> Module:
    """`custom` is keyed by a custom op's name or by "tflite::BUILTIN", and read at each reread."""
    with _naming(path):
        model = parse(path)
        graph, takes, gives = model.entry(signature)
        by_name = {tensor.name: tensor for tensor in reversed(graph.tensors)}
        if outputs is not None:
            gives = _chosen(outputs, by_name | takes | gives)
        if not gives:
            raise ModelError("the list of outputs is empty")
        declared = {name: tensor.open_shape for name, tensor in takes.items()}
        rules = {} if custom is None else custom
        reading = _Reading(path, model, graph, takes, gives, declared, rules)
        if inputs is not None:
            reading = reading.cut(_chosen(inputs, by_name | gives | takes))
        return reading.with_shapes(shapes or {}).module(_NO_FACTS)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except KilnError as error:
        error.args = (f"{path}: {error}",)
        raise


def _chosen(names: Sequence[str], known: Mapping[str, SourceTensor]) -> dict[str, SourceTensor]:
    for name in names:
        if name not in known:
            raise ModelError(f"there is no tensor '{name}' at which to cut the graph")
    return {name: known[name] for name in names}


@dataclass(frozen=True)
class _Reading:
    path: Path
    model: SourceModel
    graph: Subgraph
    inputs: dict[str, SourceTensor]
    outputs: dict[str, SourceTensor]
    shapes: Mapping[str, Sizes]
    custom: Mapping[str, CustomRule]

    def cut(self, named: dict[str, SourceTensor]) -> _Reading:
        """Inputs of the model that the outputs still depend on follow those that are named."""
        ops = replace(self, inputs=named).schedule()
        used = {*self.outputs.values(), *(x for op in ops for x in op.inputs)} - {*named.values()}
        inputs = named | {name: x for name, x in self.inputs.items() if x in used}
        return replace(self, inputs=inputs, shapes={n: x.open_shape for n, x in inputs.items()})

    def with_shapes(self, shapes: Mapping[str, Sizes]) -> _Reading:
        """A size that is None stays as it was, and one that is open is named after its axis."""
        for name in shapes:
            if name not in self.inputs:
                known = ", ".join(f"'{name}'" for name in self.inputs)
                raise ModelError(f"a shape is given for '{name}', but the inputs are {known}")
        taken = {s for shape in (*shapes.values(), *self.shapes.values()) for s in shape}
        names = {size for size in taken if isinstance(size, str)}
        settled = {}
        for name, old in self.shapes.items():
            if len(new := shapes.get(name, old)) != len(old):
                raise ModelError(
                    f"the input '{name}' has {len(old)} axes, but its shape has {len(new)}"
                )
            sizes = [kept if size is None else size for kept, size in zip(old, new, strict=True)]
            for axis, size in enumerate(sizes):
                if size is None or (not size.strip("?") if isinstance(size, str) else size < 0):
                    sizes[axis] = fresh = unique_name(f"{name}_{axis}", names)
                    names.add(fresh)
            settled[name] = sizes
        return replace(self, shapes=settled)

    def schedule(self) -> list[SourceOp]:
        return self.model.schedule(self.graph, set(self.inputs.values()), self.outputs.values())

    def reread(self, facts: Facts) -> Module:
        with _naming(self.path):
            return self.module(facts)

    def module(self, facts: Facts) -> Module:
        known = {**facts.shapes, **{name: array.shape for name, array in facts.values.items()}}
        shapes = self.with_shapes(known).shapes
        specs = tuple(_spec(name, tensor, shapes[name]) for name, tensor in self.inputs.items())
        module = Module(Region(), list(self.inputs), list(self.outputs), reread=self.reread)
        module.metadata["tflite"] = {}
        importer, ops = Importer(self.model, self.custom), self.schedule()
        try:
            self._fill(module, importer, ops, specs, facts)
        except Incomplete as incomplete:
            needs = incomplete.needs
        except KilnError:
            # The declared type of an unknown op's result may be what misled the later ones.
            if not importer.unknown_ops(ops):
                raise
            needs = Needs()
        else:
            return module
        outputs = tuple(_spec(name, x, x.open_shape) for name, x in self.outputs.items())
        module.pending = Pending(specs, outputs, needs._replace(ops=importer.unknown_ops(ops)))
        return module

    def _fill(
        self,
        module: Module,
        importer: Importer,
        ops: Sequence[SourceOp],
        specs: Sequence[TensorSpec],
        facts: Facts,
    ) -> None:
        b, values = importer.b, {}
        for (name, dtype, shape), tensor in zip(specs, self.inputs.values(), strict=True):
            sizes = tuple(dims.symbol(s) if isinstance(s, str) else s for s in shape or ())
            values[tensor] = b.parameter(TensorType(dtype, sizes), name)
            if name in facts.values:
                values[tensor] = b.constant(np.array(facts.values[name], dtype))
        importer.carry_variable_tensors(ops)
        results = importer.run(ops, values, list(self.outputs.values()))
        for name, result in zip(self.outputs, results, strict=True):
            if not isinstance(result, Value):
                raise UnsupportedError(f"the output '{name}' is not a tensor of real numbers")
        taken = {*self.inputs, *self.outputs}
        for key, (name, initial, param) in importer.carried.items():
            b.origin = f"the variable '{name}'"
            results.append(b.conform(importer.variables[key], param.shape))
            for names, stem in ((module.input_names, name), (module.output_names, f"{name}_next")):
                names.append(unique_name(stem, taken))
                taken.add(names[-1])
            module.state += (initial,)
        b.region.results = results
        remove_dead_ops(b.region)
        module.body = b.region


def _spec(name: str, tensor: SourceTensor, shape: Sizes) -> TensorSpec:
    sizes = (f"{name}_{axis}" if size is None else size for axis, size in enumerate(shape))
    return TensorSpec(name, tensor.dtype, tuple(sizes))
