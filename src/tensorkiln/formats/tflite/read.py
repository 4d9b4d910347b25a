"""Reading a TFLite model: its signature, where it is cut, and what is left for later."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.nesting import check_structure
from tensorkiln.formats.reading import Declared, Reading, Shapes, naming, unique_name
from tensorkiln.formats.tflite.importer import Importer
from tensorkiln.formats.tflite.source import SourceModel, SourceOp, Subgraph, parse
from tensorkiln.formats.tflite.tensors import SourceTensor
from tensorkiln.ir import Module, Value
from tensorkiln.ir.graph import Facts
from tensorkiln.ops.custom import CustomRule


def read(
    path: Path,
    *,
    shapes: Shapes | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
    custom: Mapping[str, CustomRule] | None = None,
) -> Module:
    """`custom` is keyed by a custom op's name or by "tflite::BUILTIN", and read at each reread."""
    with naming(path):
        model = parse(path)
        graph, takes, gives = model.entry(signature)
        check_structure(graph.ops, model.bodies)
        by_name = {tensor.name: tensor for tensor in reversed(graph.tensors)}
        if outputs is not None:
            gives = _chosen(outputs, by_name | takes | gives)
        if not gives:
            raise ModelError("the list of outputs is empty")
        rules = {} if custom is None else custom
        reading = _Reading(model, graph, takes, gives, rules, path=path, inputs=_declared(takes))
        if inputs is not None:
            reading = reading.cut(_chosen(inputs, by_name | gives | takes))
        unranked = {
            name: Declared(x.dtype)
            for name, x in reading.takes.items()
            if name in (shapes or ()) and x.may_have_any_rank
        }
        return replace(reading, inputs={**reading.inputs, **unranked}).with_shapes(shapes).module()


def _declared(tensors: Mapping[str, SourceTensor]) -> dict[str, Declared]:
    return {name: Declared(x.dtype, tuple(x.open_shape)) for name, x in tensors.items()}


def _grids(tensors: Mapping[str, SourceTensor]) -> dict[str, tuple[float, int]]:
    """Callers read these from a file, so a copy must have them even if no op does."""
    return {
        name: (grid.scale.item(), grid.zero_point.item())
        for name, x in tensors.items()
        if x.type_name in ("INT8", "UINT8", "INT16") and (grid := x.grid) and grid.scale.size == 1
    }


def _chosen(names: Sequence[str], known: Mapping[str, SourceTensor]) -> dict[str, SourceTensor]:
    for name in names:
        if name not in known:
            raise ModelError(f"there is no tensor '{name}' at which to cut the graph")
    return {name: known[name] for name in names}


@dataclass(frozen=True)
class _Reading(Reading):
    model: SourceModel
    graph: Subgraph
    takes: dict[str, SourceTensor]
    outputs: dict[str, SourceTensor]
    custom: Mapping[str, CustomRule]

    def cut(self, named: dict[str, SourceTensor]) -> _Reading:
        """Inputs of the model that the outputs still depend on follow those that are named."""
        ops = replace(self, takes=named).schedule()
        used = {*self.outputs.values(), *(x for op in ops for x in op.inputs)} - {*named.values()}
        takes = named | {name: x for name, x in self.takes.items() if x in used}
        return replace(self, takes=takes, inputs=_declared(takes))

    def schedule(self) -> list[SourceOp]:
        return self.model.schedule(self.graph, set(self.takes.values()), self.outputs.values())

    def declared_outputs(self) -> dict[str, Declared]:
        return _declared(self.outputs)

    def metadata(self) -> Mapping[str, object]:
        return {"tflite": {"input_grids": _grids(self.takes), "output_grids": _grids(self.outputs)}}

    def unknown_ops(self) -> frozenset[str]:
        return Importer(self.model, self.custom).unknown_ops(self.schedule())

    def fill(self, module: Module, facts: Facts) -> None:
        importer, ops = Importer(self.model, self.custom), self.schedule()
        b = importer.b
        values = {tensor: self.parameter(b, name, facts) for name, tensor in self.takes.items()}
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
        module.body = b.region
