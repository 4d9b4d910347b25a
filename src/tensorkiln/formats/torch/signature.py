"""An exported program's inputs, outputs and state, and what its sizes must obey."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.reading import Declared, Reading, unique_name
from tensorkiln.formats.torch import guards, sizes, tensors
from tensorkiln.formats.torch.call import closure, converted, example, op_name
from tensorkiln.formats.torch.exported import Exported
from tensorkiln.formats.torch.importer import Importer
from tensorkiln.ir import Dim, Module, Value
from tensorkiln.ir.graph import Facts
from tensorkiln.ops.custom import CustomRule

_EXPORT_AGAIN = "export it with other dynamic_shapes to take these sizes"


@dataclass(frozen=True, kw_only=True)
class ProgramReading(Reading):
    model: Exported
    starts: Mapping[str, Any]
    ends: Mapping[str, Any]
    nodes: Sequence[Any]
    custom: Mapping[str, CustomRule]

    @classmethod
    def of(
        cls,
        path: Path | None,
        model: Exported,
        inputs: Sequence[str] | None,
        outputs: Sequence[str] | None,
        custom: Mapping[str, CustomRule],
    ) -> ProgramReading:
        named = {name: node for node, name in model.names.items()} | model.outputs
        for name in (*(inputs or ()), *(outputs or ())):
            if name not in named:
                raise ModelError(f"there is no tensor '{name}' at which to cut the graph")
        ends = model.outputs if outputs is None else {name: named[name] for name in outputs}
        if not ends:
            raise ModelError("the list of outputs is empty")
        starts = {name: named[name] for name in inputs or ()}
        wanted = [*ends.values(), *(item.next for item in model.state)]
        if inputs is None and outputs is None:
            wanted += [
                node for node in model.graph.nodes if op_name(node.target) == "aten::_assert_scalar"
            ]
        used = _ancestors(wanted, set(starts.values()))
        starts |= {n: x for n, x in model.inputs.items() if inputs is None or x in used}

        size_names: dict[str, str] = dict(model.size_names)
        declared = {name: _declared(name, node, size_names) for name, node in starts.items()}
        nodes = [node for node in model.graph.nodes if node in used and node.op != "placeholder"]
        return cls(
            path=path,
            inputs=declared,
            model=model,
            starts=starts,
            ends=ends,
            nodes=nodes,
            custom=custom,
        )

    def declared_outputs(self) -> Mapping[str, Declared]:
        return {name: _declared(name, node, {}) for name, node in self.ends.items()}

    def metadata(self) -> Mapping[str, object]:
        return {"source_ops": self.model.source_ops}

    def unknown_ops(self) -> frozenset[str]:
        # An unknown op has the types that were traced, so it never leaves a module pending.
        return frozenset()

    def fill(self, module: Module, facts: Facts) -> None:
        importer, model = Importer(self.custom), self.model
        b, importer.names = importer.b, model.names
        values: dict[Any, Any] = {
            node: example(node) if isinstance(example(node), (int, float, str)) else None
            for node in model.graph.find_nodes(op="placeholder")
        }
        constants = {x: importer.constant(x.tensor) for x in dict.fromkeys(model.weights.values())}
        for node, weight in model.weights.items():
            values[node], constants[weight].name = constants[weight], weight.name
        pairs: list[tuple[Any, Dim]] = []
        for name, node in self.starts.items():
            values[node] = value = self.parameter(b, name, facts)
            if isinstance(traced := example(node), torch.Tensor):
                pairs += zip(traced.shape, value.shape, strict=True)
            else:
                (values[node],) = b.to_sizes(value)
                pairs.append((traced, values[node]))
        importer.bind(pairs, f"the shapes of the inputs are not those exported; {_EXPORT_AGAIN}")
        self._require_guards(importer, values, pairs)

        first = []
        for item in model.state:
            first.append(values[item.first].constant)
            name = unique_name(item.name, module.input_names)
            values[item.first] = b.parameter(values[item.first].type, name)
            module.input_names.append(name)
            module.output_names.append(unique_name(f"{name}_next", module.output_names))
        importer.run(self.nodes, values)
        for name, end in self.ends.items():
            result = values[end] if isinstance(end, torch.fx.Node) else end
            b.region.results.append(converted(b, result, _declared(name, end, {}).spec(name).dtype))
        for item in model.state:
            old: Value = values[item.first]
            b.region.results.append(b.cast(b.broadcast(values[item.next], old.shape), old.dtype))
        module.body, module.state = b.region, tuple(first)

    def _require_guards(
        self, importer: Importer, values: Mapping[Any, Any], pairs: Sequence[tuple[Any, Dim]]
    ) -> None:
        """The graph is only the model for sizes on which Python took the same branches."""
        b = importer.b
        for symbol, size in importer.symbols.items():
            low, high = self.model.ranges.get(symbol, (0, None))
            # Tracing takes every size to be at least two, but the graph serves zero and one too.
            if low > 2:
                message = f"the program needs {size} to be at least {low}; {_EXPORT_AGAIN}"
                b.require_at_least(size, low, message)
            if high is not None:
                message = f"the program needs {size} to be at most {high}; {_EXPORT_AGAIN}"
                b.require_at_least(high, size, message)

        def size_of(source: str) -> Dim:
            name, axis = guards.source_of(source, self.model.arguments) or ("", None)
            item = values[self.starts[name]]
            if isinstance(item, Value) == (axis is None):
                raise LookupError("not a size")
            size: Dim = item if axis is None else item.shape[axis]
            return size

        for code in filter(self._concerns_sizes, self.model.guards):
            message = f"the program needs {code}"
            if (holds := guards.guard_value(code, size_of)) is not None:
                b.require_equal(holds, 1, f"{message}; {_EXPORT_AGAIN}")
                continue
            message += ", which tensorkiln can confirm only for the sizes that were traced"
            for traced, actual in pairs:
                if isinstance(traced, torch.SymInt) and traced.node.hint is not None:
                    b.require_equal(actual, traced.node.hint, message)

    def _concerns_sizes(self, code: str) -> bool:
        """Not if it is about strides, constants, or an input that was cut off."""
        found = [match[0] for match in guards.SOURCE.finditer(code)]
        sources = [guards.source_of(text, self.model.arguments) for text in found]
        if re.search(r"\.(stride|storage_offset)\(", code):
            return False
        return bool(found) and all(x is None or x[0] in self.starts for x in sources)


def _ancestors(ends: Iterable[Any], starts: Collection[Any]) -> set[Any]:
    nodes = [end for end in ends if isinstance(end, torch.fx.Node)]
    return closure(nodes, lambda x: () if x in starts else x.all_input_nodes).difference(starts)


def _declared(name: str, node: Any, size_names: dict[str, str]) -> Declared:
    """A size without a name is called after the first tensor and axis that has it."""
    traced = example(node)
    if not isinstance(traced, torch.Tensor):
        return Declared(sizes.dtype_of(traced), ())
    if not tensors.is_plain(traced):
        raise UnsupportedError(
            f"'{name}' is {traced.dtype} in the layout {traced.layout}, but inputs and outputs "
            "must be dense and of an ordinary dtype; for complex numbers use torch.view_as_real"
        )
    shape: list[int | str] = []
    for axis, size in enumerate(traced.shape):
        if isinstance(known := sizes.traced_size(size, {}), int):
            shape.append(known)
        else:
            fresh = unique_name(f"{name}_{axis}", size_names.values())
            shape.append(size_names.setdefault(str(size), fresh))
    return Declared(tensors.to_dtype(traced.dtype), tuple(shape))
