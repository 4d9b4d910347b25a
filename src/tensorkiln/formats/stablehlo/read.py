"""Reading a StableHLO module: its entry function, and where it is cut."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorkiln.errors import ModelError
from tensorkiln.extras import require
from tensorkiln.formats.nesting import check_structure
from tensorkiln.formats.reading import Declared, Reading, Shapes, naming
from tensorkiln.formats.stablehlo import idioms, parsing
from tensorkiln.formats.stablehlo.importer import Importer
from tensorkiln.formats.stablehlo.rules import (  # noqa: F401  (each enters its rules)
    algebra,
    batch_norms,
    calls,
    complex_numbers,
    control,
    elementwise,
    indexing,
    movement,
    products,
    random,
    reductions,
    sorting,
    windows,
)
from tensorkiln.formats.stablehlo.signature import (
    End,
    end,
    entry,
    fixed_params,
    inputs_of,
    outputs_of,
)
from tensorkiln.formats.stablehlo.source import Block, Node, SourceModule
from tensorkiln.ir import Module, Value
from tensorkiln.ir.graph import Facts
from tensorkiln.ops.custom import CustomRule


def read(
    source: Path | Any,
    *,
    shapes: Shapes | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
    custom: Mapping[str, CustomRule] | None = None,
) -> Module:
    """`source` is a file or a `jax.export.Exported`. `signature` names a function."""
    path, exported = (source, None) if isinstance(source, Path) else (None, source)
    require("jaxlib", "xla", "StableHLO models")
    with naming(path):
        parsed = parsing.parse_file(path) if path else parsing.parse_exported(exported)
        function = entry(parsed, signature)
        platforms = exported.platforms if exported else ()
        nodes = function.body.nodes
        check_structure(nodes, parsed.bodies)
        takes, gives = inputs_of(parsed, function, exported), outputs_of(function)
        if inputs is not None or outputs is not None:
            nodes, takes, gives = _cut(nodes, takes, gives, inputs, outputs)
        if not gives:
            raise ModelError("the list of outputs is empty")
        reading = _Reading(
            path=path,
            inputs={item.name: Declared(item.dtype, item.shape) for item in takes},
            source=parsed,
            nodes=nodes,
            fixed=fixed_params(function, platforms.index("cpu") if "cpu" in platforms else 0),
            takes=takes,
            gives=gives,
            custom={} if custom is None else custom,
        )
        return reading.with_shapes(shapes).module()


def _by_name(nodes: Sequence[Node]) -> dict[str, Node]:
    """The ops whose locations tell them from all others."""
    counts = Counter(node.location for node in nodes)
    alone = (node for node in nodes if counts[node.location] == len(node.results) == 1)
    return {node.location: node for node in alone if node.location}


def _cut(
    nodes: list[Node],
    takes: list[End],
    gives: list[End],
    inputs: Sequence[str] | None,
    outputs: Sequence[str] | None,
) -> tuple[list[Node], list[End], list[End]]:
    """Inputs of the model that the outputs still depend on follow those that are named."""
    named = _by_name(nodes)

    def chosen(name: str, ends: Sequence[End]) -> End:
        if found := next((item for item in ends if item.name == name), None):
            return found
        if name not in named:
            raise ModelError(f"there is no tensor '{name}' at which to cut the graph")
        return end(name, named[name].results[0], named[name].types[0])

    cuts = [chosen(name, takes + gives) for name in dict.fromkeys(inputs or ())]
    if outputs is not None:
        gives = [chosen(name, gives + takes) for name in dict.fromkeys(outputs)]
    given, live, kept = {x.value for x in cuts}, {x.value for x in gives}, []
    for node in reversed(nodes):
        is_test = not node.results and inputs is None
        if is_test or any(x in live and x not in given for x in node.results):
            kept.append(node)
            for inner in (node, *(x for block in node.blocks for x in block.walk())):
                live.update(inner.operands, *(block.results for block in inner.blocks))
    rest = [x for x in takes if inputs is None or x.value in live - given]
    return kept[::-1], cuts + rest, gives


@dataclass(frozen=True, kw_only=True)
class _Reading(Reading):
    source: SourceModule
    nodes: list[Node]
    fixed: Mapping[int, Any]
    takes: list[End]
    gives: list[End]
    custom: Mapping[str, CustomRule]

    def declared_outputs(self) -> Mapping[str, Declared]:
        return {item.name: Declared(item.dtype, item.shape) for item in self.gives}

    def unknown_ops(self) -> frozenset[str]:
        return Importer(self.source, self.custom).unknown_ops(Block(self.nodes))

    def metadata(self) -> Mapping[str, object]:
        functions = self.source.functions
        used = Counter(node.name for x in functions.values() for node in x.body.walk())
        public = [name for name, function in functions.items() if function.public]
        return {"source_ops": dict(used), "signatures": public if len(public) > 1 else []}

    def fill(self, module: Module, facts: Facts) -> None:
        b = Importer(self.source, self.custom)
        values = b.values
        for value, array in self.fixed.items():
            values[value] = None if array is None else b.constant(array)
        given = {item.value: self._parameter(b, item, facts) for item in self.takes}
        values.update(given)
        for node in self.nodes:
            b.run(Block([node]), [])
            values.update((x, given[x]) for x in node.results if x in given)
        for name, node in _by_name(self.nodes).items():
            if isinstance(made := values[node.results[0]], Value):
                made.name = made.name or name
        b.region.results = [values[item.value] for item in self.gives]
        idioms.raise_idioms(b.region, self.source)
        module.body = b.region

    def _parameter(self, b: Importer, item: End, facts: Facts) -> Value:
        value = self.parameter(b, item.name, facts)
        pairs = zip(item.shape or (), value.shape, strict=False)
        if any(isinstance(fixed, int) and fixed != size for fixed, size in pairs):
            raise ModelError(
                f"the model fixes the shape of '{item.name}' at {list(item.shape or ())}: "
                "export it with symbolic shapes to use others"
            )
        return value
