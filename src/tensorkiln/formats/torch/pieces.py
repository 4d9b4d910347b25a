"""A piece of a graph that `torch.compile` traced, as a module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.torch import sizes, tensors
from tensorkiln.formats.torch.call import example, op_name
from tensorkiln.formats.torch.decompositions import is_random
from tensorkiln.formats.torch.importer import Importer
from tensorkiln.ir import Dim, Module, TensorType, Value, dims
from tensorkiln.ir.traverse import remove_dead_ops


def can_cross(traced: Any) -> bool:
    """Whether native code can take or give this tensor."""
    return isinstance(traced, torch.Tensor) and traced.is_cpu and tensors.is_plain(traced)


class PieceImporter(Importer):
    """Raises for what it cannot read, and for what PyTorch had better run itself."""

    refuses_negative_indices = True

    def _known(self, node: Any, arguments: Sequence[Any]) -> Any:
        involved = tree_leaves([example(node), *map(example, node.all_input_nodes)])
        if any(isinstance(item, torch.Tensor) and not can_cross(item) for item in involved):
            raise UnsupportedError("a tensor is complex, sparse or on another device")
        if is_random(node.target) or node.meta.get("unbacked_bindings"):
            raise UnsupportedError("the op needs PyTorch's generator, or data decides its sizes")
        return super()._known(node, arguments)

    def _unknown(self, node: Any) -> Any:
        raise UnsupportedError(f"{op_name(node.target)} has no native form")

    def take(self, traced: Any, name: str) -> Any:
        """A new parameter. A tensor comes with its axes in the order of its memory."""
        b = self.b
        if sizes.is_number(traced):
            value = b.parameter(TensorType(sizes.dtype_of(traced), ()), name)
            if not isinstance(traced, torch.SymInt):
                return value
            (size,) = b.to_sizes(value, signed=not statically_known_true(traced >= 0))
            if symbol := sizes.symbol_name(traced):
                return self.symbols.setdefault(symbol, size)
            return size
        if isinstance(traced, (list, tuple)):
            return [self.take(item, f"{name}_{at}") for at, item in enumerate(traced)]
        if not can_cross(traced):
            return None
        order = tensors.memory_order(traced)
        shape = tuple(self._own_size(traced.shape[axis], f"{name}_{axis}") for axis in order)
        value = b.parameter(TensorType(tensors.to_dtype(traced.dtype), shape), name)
        return b.transpose(value, tensors.inverse(order))

    def _own_size(self, traced: Any, name: str) -> Dim:
        """A parameter's size is a number or a symbol, never a formula."""
        if isinstance(known := sizes.traced_size(traced, {}), int):
            return known
        if symbol := sizes.symbol_name(traced):
            size = self.symbols.setdefault(symbol, dims.symbol(symbol))
            return size if dims.as_symbol(size) else dims.symbol(name)
        return dims.symbol(name)

    def as_traced(self, value: Any, traced: Any) -> Any:
        """With PyTorch's formulas for its sizes, so that equal sizes are seen to be equal."""
        if isinstance(value, list):
            return [self.as_traced(*pair) for pair in zip(value, traced, strict=True)]
        if not isinstance(value, Value) or not isinstance(traced, torch.Tensor):
            return value
        formulas = [sizes.traced_size(size, self.symbols) for size in traced.shape]
        pairs = zip(formulas, value.shape, strict=True)
        return self.b.conform(value, [own if known is None else known for known, own in pairs])


@dataclass(frozen=True)
class Piece:
    """Nodes that run in one native call. `formulas` are the sizes that follow from the inputs."""

    inputs: Sequence[Any]
    formulas: Sequence[Any]
    nodes: Sequence[Any]
    outputs: Sequence[Any]

    def module(self, constants: Mapping[int, Any]) -> Module:
        """`constants` has tensors for some positions of the inputs, which then are not passed."""
        importer = PieceImporter()
        b, passed = importer.b, [x for at, x in enumerate(self.inputs) if at not in constants]
        values = {node: importer.take(example(node), node.name) for node in passed}
        values = {node: importer.as_traced(value, example(node)) for node, value in values.items()}
        values |= {self.inputs[at]: importer.constant(x.detach()) for at, x in constants.items()}
        values |= {x: sizes.traced_size(example(x), importer.symbols) for x in self.formulas}
        importer.run(self.nodes, values)
        for node in self.outputs:
            b.region.results.append(b.transpose(values[node], tensors.memory_order(example(node))))
        remove_dead_ops(b.region)
        return Module(b.region, [x.name for x in passed], [x.name for x in self.outputs])
