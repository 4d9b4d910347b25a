"""An `ExportedProgram` made functional, with the names that its author knows."""

from __future__ import annotations

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from tensorkiln.errors import KilnError, UnsupportedError
from tensorkiln.formats.reading import unique_name
from tensorkiln.formats.torch import decompositions, guards, sizes, tensors
from tensorkiln.formats.torch.call import example, op_name


class Tree(NamedTuple):
    """How outputs nest. A leaf has no `children`, and a sequence has no `keys`."""

    children: Sequence[Tree] | None
    keys: Sequence[Any] = ()

    def leaf_names(self, prefix: str = "") -> list[str]:
        if self.children is None:
            return [prefix or "output"]
        keyed = len(self.keys) == len(self.children)
        keyed = keyed and all(isinstance(key, (str, int)) for key in self.keys)
        stem = f"{prefix}_" if prefix else "" if keyed else "output_"
        keys = self.keys if keyed else range(len(self.children))
        pairs = zip(keys, self.children, strict=True)
        return [name for key, child in pairs for name in child.leaf_names(f"{stem}{key}")]


def keys_in(context: Any) -> Sequence[Any]:
    """A dataclass's context holds two lists: the fields that are set, and those that are None."""
    if isinstance(context, (list, tuple)):
        return context[0] if context and isinstance(context[0], list) else context
    return getattr(context, "_fields", ())


def _tree(spec: Any) -> Tree:
    return (
        Tree(None)
        if spec.is_leaf()
        else Tree([*map(_tree, spec.children())], keys_in(spec.context))
    )


class Source(NamedTuple):
    """`titles` holds the real names of any weights that were renamed."""

    program: Any
    outputs: Tree
    guards: Sequence[str]
    titles: Mapping[str, str]

    @classmethod
    def of(cls, program: Any) -> Source:
        return cls(program, _tree(program.call_spec.out_spec), program._guards_code, {})


class State(NamedTuple):
    name: str
    first: Any
    next: Any


@dataclass(frozen=True, eq=False)
class Weight:
    """Tied weights are one of these, under the first of their names."""

    name: str
    tensor: Any


@dataclass(frozen=True)
class Exported:
    """Inputs, weights and state are placeholders of `graph`. An output may be a plain number.

    `arguments` also names those that were constants when traced.
    """

    graph: Any
    arguments: Sequence[str]
    inputs: dict[str, Any]
    outputs: dict[str, Any]
    weights: dict[Any, Weight]
    state: list[State]
    names: dict[Any, str]
    size_names: dict[str, str]
    ranges: dict[str, tuple[int, int | None]]
    guards: Sequence[str]
    source_ops: dict[str, int]


@contextlib.contextmanager
def _blaming_pytorch() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            # PyTorch uses parts of itself that it has deprecated.
            warnings.simplefilter("ignore", FutureWarning)
            yield
    except KilnError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise UnsupportedError(f"PyTorch cannot decompose the program: {reason}") from error


def functional(source: Source, *, copy_weights: bool) -> Exported:
    original = source.program
    graphs = [
        module.graph for module in original.graph_module.modules() if hasattr(module, "graph")
    ]
    calls = [node for graph in graphs for node in graph.nodes if node.op == "call_function"]
    with _blaming_pytorch():
        program = original.run_decompositions(decompositions.for_export(calls))
    signature, graph = program.graph_signature, program.graph
    given = [s.arg.name for s in original.graph_signature.input_specs if _is_user(s)]
    placeholders = list(zip(signature.input_specs, graph.find_nodes(op="placeholder"), strict=True))
    users = zip(given, (node for spec, node in placeholders if _is_user(spec)), strict=True)
    inputs = {
        n: node for n, node in users if isinstance(example(node), (torch.Tensor, torch.SymInt))
    }

    held, weights, by_target, copies = {**program.constants, **program.state_dict}, {}, {}, {}
    for spec, node in placeholders:
        if isinstance(tensor := held.get(spec.target), torch.Tensor):
            if id(tensor) not in copies:
                title = source.titles.get(spec.target, spec.target)
                copies[id(tensor)] = _weight(title, tensor, copy_weights)
            weights[node], by_target[spec.target] = copies[id(tensor)], node

    outputs: dict[str, Any] = {}
    state, updated, leaves = [], {}, iter(source.outputs.leaf_names())
    for spec, result in zip(signature.output_specs, graph.output_node().args[0], strict=True):
        if spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
            title = source.titles.get(spec.target, spec.target)
            state.append(State(title, by_target[spec.target], result))
        elif spec.kind == OutputKind.USER_INPUT_MUTATION:
            name = next(name for name, node in inputs.items() if node.name == spec.target)
            updated[f"{name}_updated"] = result
        elif spec.kind != OutputKind.TOKEN:
            name = next(leaves, spec.arg.name)
            if isinstance(result, (torch.fx.Node, int, float)):
                outputs[unique_name(name, {*inputs, *outputs})] = result
    for name, result in updated.items():
        outputs[unique_name(name, {*inputs, *outputs})] = result

    return Exported(
        graph,
        given,
        inputs,
        outputs,
        weights,
        state,
        _original_names(original.graph, graph) | {node: name for name, node in inputs.items()},
        _size_names(original.graph, given, inputs),
        {
            str(symbol): (
                int(max(limits.lower, 0)),
                int(limits.upper) if limits.upper < 2**60 else None,
            )
            for symbol, limits in program.range_constraints.items()
            if limits.is_int
        },
        source.guards,
        dict(Counter(op_name(node.target) for node in calls)),
    )


def _is_user(spec: Any) -> bool:
    return bool(spec.kind == InputKind.USER_INPUT)


def _weight(name: str, tensor: Any, copy: bool) -> Weight:
    if tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor):
        raise UnsupportedError(
            f"the weight '{name}' has no data: export the model with its weights"
        )
    if not (tensors.is_plain(tensor) or tensor.is_complex()):
        raise UnsupportedError(
            f"the weight '{name}' is {tensor.dtype} in the layout {tensor.layout}: "
            "export the model with dense weights of an ordinary dtype"
        )
    return Weight(name, tensor.detach().to("cpu", copy=copy))


def _original_names(original: Any, graph: Any) -> dict[Any, str]:
    """Of the nodes that an op became, the last with its type stands for its result."""
    before, last = {node.name: example(node) for node in original.nodes}, {}
    for node in graph.nodes:
        if node.op == "call_function" and isinstance(traced := example(node), torch.Tensor):
            for origin in node.meta.get("from_node", ())[-1:]:
                old = before.get(origin.name)
                if isinstance(old, torch.Tensor) and _described(old) == _described(traced):
                    last[origin.name] = node
    return {node: name for name, node in last.items()}


def _described(tensor: Any) -> tuple[Any, ...]:
    return tensor.dtype, [size if isinstance(size, int) else None for size in tensor.shape]


def _size_names(
    original: Any, arguments: Sequence[str], inputs: Mapping[str, Any]
) -> dict[str, str]:
    """The names given to `torch.export.Dim`, by PyTorch's symbols. A file does not keep them."""
    traced = pytree.tree_leaves([example(node) for node in original.find_nodes(op="placeholder")])
    mode = torch._guards.detect_fake_mode([x for x in traced if isinstance(x, torch.Tensor)])
    names: dict[str, str] = {}
    given = mode.shape_env.source_name_to_debug_name if mode and mode.shape_env else {}
    for source, name in given.items():
        owner, axis = guards.source_of(source, arguments) or (None, None)
        if owner is None or owner not in inputs or axis is None or not name.isidentifier():
            continue
        if symbol := sizes.symbol_name(example(inputs[owner]).shape[axis]):
            names[symbol] = name
    return names
