"""The public `Graph`, and the module behind it as things stand when it is used."""

from __future__ import annotations

import dataclasses
import importlib
from typing import TYPE_CHECKING, Any

from tensorkiln import progress
from tensorkiln.backends.arguments import quoted
from tensorkiln.errors import KilnError, ModelError, UnsupportedError
from tensorkiln.formats.origin import Origin
from tensorkiln.ir import Module, limits
from tensorkiln.ir.graph import Facts, TensorSpec
from tensorkiln.ir.traverse import copy_module
from tensorkiln.pipeline.arguments import Shapes

if TYPE_CHECKING:
    from tensorkiln.ops.custom import CustomRule

CUSTOM_OPS: dict[str, CustomRule] = {}


class Graph:
    """A model. It is a value: no call changes it. `str()` prints it for debugging."""

    __slots__ = ("_module", "_origin")

    def __init__(self, module: Module, origin: Origin | None = None) -> None:
        self._module, self._origin = module, origin

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The name, dtype and shape of each input. A size is a number or a name."""
        return self._module.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The name, dtype and shape of each output."""
        return self._module.outputs

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """Applies the model to tensors, at once or inside a traced function."""
        # By name, since tracing is built on this module.
        return importlib.import_module("tensorkiln.tracing.graphs").call_graph(self, inputs, named)

    def __deepcopy__(self, memo: object) -> Graph:
        return self

    def __str__(self) -> str:
        from tensorkiln.ir.text import format_module

        return format_module(self._module)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, side)) for side in (self.inputs, self.outputs))
        return f"<tensorkiln.Graph ({inputs}) -> ({outputs})>"


def optimize(graph: Graph) -> Graph:
    """Runs the passes that suit every target. `compile` and `save` do so themselves."""
    module = with_custom_ops(module_of(graph, "optimize"))
    return Graph(module if module.pending else optimized(module, keep_gradients=True))


def traced(source: object, shapes: Shapes | None = None) -> Graph | None:
    """The graph of a `tensorkiln.function`. None for anything else."""
    trace = getattr(type(source), "_as_graph", None)
    return trace(source, shapes) if trace else None


def module_of(graph: Graph, action: str) -> Module:
    graph = traced(graph) or graph
    if not isinstance(graph, Graph):
        raise KilnError(f"{action} takes a Graph, not {type(graph).__name__}: call load first")
    return graph._module


def current_module(graph: Graph, shapes: Shapes | None) -> Module:
    return with_shapes(with_custom_ops(graph._module), shapes)


def with_custom_ops(module: Module) -> Module:
    """Takes up the custom ops that were registered after the model was loaded."""
    from tensorkiln.ops.custom import unknown_ops

    if CUSTOM_OPS and module.reread and unknown_ops(module):
        return module.reread(Facts({}, {}))
    return module


def with_shapes(module: Module, shapes: Shapes | None) -> Module:
    """As in `load`, a named size that is set on one input is set on the others too."""
    if not shapes:
        return module
    declared = {name: shape for name, _, shape in module.inputs}
    if unknown := [name for name in shapes if name not in declared]:
        raise ModelError(
            f"a shape is given for {quoted(unknown)}, but the inputs are {quoted(declared)}"
        )
    settings: dict[Any, set[int | str]] = {}
    for name, shape in shapes.items():
        for old, new in zip(declared[name] or (), shape, strict=False):
            if isinstance(old, str) and new is not None:
                settings.setdefault(old, set()).add(new)
    renamed = {old: new.pop() for old, new in settings.items() if len(new) == 1}
    fixed = {name: tuple(map(renamed.get, shape)) for name, shape in declared.items() if shape}
    fixed |= {name: tuple(shape) for name, shape in shapes.items()}

    def reread(facts: Facts) -> Module:
        assert module.reread is not None
        merged = dict(fixed)
        for name, shape in facts.shapes.items():
            pairs = zip(fixed.get(name, shape), shape, strict=True)
            merged[name] = tuple(old if new is None else new for old, new in pairs)
        return dataclasses.replace(module.reread(Facts(merged, facts.values)), reread=reread)

    return reread(Facts({}, {}))


def refuse_unknown_ops(module: Module) -> None:
    from tensorkiln.ops.custom import unknown_ops

    if names := unknown_ops(module):
        raise UnsupportedError(
            f"the model uses ops that tensorkiln does not know: {', '.join(names)}. Define them "
            "with tensorkiln.custom_op (on the command line, in a file given to --plugin), or cut "
            "them off with inputs= and outputs= (--from and --to)"
        )


@limits.system_limits()
def optimized(module: Module, *, keep_gradients: bool = False) -> Module:
    progress.report("Optimizing")
    from tensorkiln.passes import order

    module = copy_module(module)
    order.optimize(module, keep_gradients=keep_gradients)
    return module
