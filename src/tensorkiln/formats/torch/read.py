"""Reading an exported program or its file. PyTorch is imported only then."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorkiln import extras
from tensorkiln.formats.nesting import check_node_count
from tensorkiln.formats.reading import Shapes, naming
from tensorkiln.ir import Module
from tensorkiln.ir.limits import NESTING
from tensorkiln.ops.custom import CustomRule


def read(
    source: Any,
    *,
    shapes: Shapes | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    custom: Mapping[str, CustomRule] | None = None,
    trust_code: bool = False,
) -> Module:
    """`source` is the path of a .pt2 file, or an `ExportedProgram`."""
    extras.require("torch", "torch", "PyTorch models")
    from tensorkiln.formats.torch import archive, exported
    from tensorkiln.formats.torch.signature import ProgramReading

    path = source if isinstance(source, Path) else None
    with naming(path):
        loaded = archive.load(path, trust_code) if path else exported.Source.of(source)
        _check_limits(loaded.program.graph_module)
        # A program shares its weights with the model, which may go on training.
        model = exported.functional(loaded, copy_weights=path is None)
        reading = ProgramReading.of(path, model, inputs, outputs, {} if custom is None else custom)
        return reading.with_shapes(shapes).module()


def _check_limits(root: Any) -> None:
    """Branches and loop bodies are submodules, each of which has its path as its name."""
    graphs = {
        name: module.graph for name, module in root.named_modules() if hasattr(module, "graph")
    }
    check_node_count(sum(x.op == "call_function" for graph in graphs.values() for x in graph.nodes))
    depth = max(name.count(".") + bool(name) for name in graphs)
    NESTING.check("its branches and loops nest", depth)
