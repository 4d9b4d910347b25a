"""Dividing a functional ATen graph between native code and PyTorch.

Views and arithmetic on sizes belong to whichever side needs them, or to both. So a result that is a
view in eager mode is one here too, with the same strides and no copy.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from tensorkiln.errors import KilnError
from tensorkiln.formats.torch import sizes, tensors
from tensorkiln.formats.torch.call import closure, example, is_view, op_name
from tensorkiln.formats.torch.pieces import Piece, PieceImporter, can_cross
from tensorkiln.formats.torch.sizes import is_number
from tensorkiln.ir import Value, dims

Node = Any


class Partition:
    """`left` holds the ops that stay in PyTorch. `owners` has the node that gives each symbol."""

    def __init__(self, traced: Any) -> None:
        self.traced, self.nodes = traced, list(traced.graph.nodes)
        self.left = _unreadable(self.nodes)
        self.owners: dict[str, Node] = {}
        self.native: set[Node] = set()
        self.shared: set[Node] = set()
        self.formulas: set[Node] = set()
        # The piece after which PyTorch can have each value, and the first that can read it.
        self.done: dict[Node, int] = {}
        self.ready: dict[Node, int] = {}
        self.last_effect = 0
        for node in self.nodes:
            self._place(node)

    def left_ops(self) -> list[str]:
        """Without those that give no tensor, such as assertions."""
        nodes = [node for node in self.left if node.target is not operator.getitem]
        return sorted({_title(node) for node in nodes if _tensors_of(node)})

    def _place(self, node: Node) -> None:
        done = max((self.done[x] for x in node.all_input_nodes), default=0)
        traced = example(node)
        if node.op in ("placeholder", "output") or node in self.left or is_number(traced):
            if node in self.left and node.is_impure():
                done = self.last_effect = max(done, self.last_effect)
            self.done[node], self.ready[node] = done, done + 1
            for symbol in _bare_symbols(node):
                self.owners.setdefault(symbol, node)
            if isinstance(traced, torch.SymInt):
                known = {name: dims.symbol(name) for name in _symbols(node) & self.owners.keys()}
                if sizes.traced_size(traced, known) is not None:
                    self.formulas.add(node)
            return
        needed = [*self._operands(node), *self._owners(node).values()]
        self.ready[node] = max((self.ready[x] for x in needed), default=1)
        if node.op == "get_attr" or is_view(node):
            self.shared.add(node)
            self.done[node] = done
        else:
            self.native.add(node)
            self.done[node] = self.ready[node]

    def _operands(self, node: Node) -> list[Node]:
        return [x for x in node.all_input_nodes if x not in self.formulas]

    def _owners(self, node: Node) -> dict[str, Node]:
        used = set().union(*map(_symbols, (node, *node.all_input_nodes)))
        return {symbol: self.owners[symbol] for symbol in used if symbol in self.owners}

    def _members(self, level: int) -> tuple[list[Node], list[Node]]:
        """The inputs and the nodes of a piece."""
        own = {node for node in self.native if self.done[node] == level}
        reached = closure(own, lambda x: self._operands(x) if x in own or x in self.shared else ())
        inputs = {node for node in reached - own if node not in self.shared}
        nodes = reached - inputs
        bound = {symbol for node in inputs for symbol in _bare_symbols(node)}
        for node in nodes:
            inputs.update(x for symbol, x in self._owners(node).items() if symbol not in bound)
        # Tensors go first, since a size is best known as the length of an axis.
        ordered = sorted(self._in_order(inputs), key=lambda node: is_number(example(node)))
        return ordered, self._in_order(nodes)

    def _in_order(self, chosen: set[Node]) -> list[Node]:
        return [node for node in self.nodes if node in chosen]

    def module(self, runner: Callable[[Piece], Callable[..., Any]]) -> Any:
        """The graph with a call of what `runner` gives in place of each piece."""
        levels = range(max(self.done.values()) + 1)
        members = [self._members(level) for level in levels]
        roots = [node for node in self.nodes if node.op in ("placeholder", "output")]
        roots += [*self.left, *(node for inputs, _ in members for node in inputs)]
        wanted = closure(roots, lambda x: () if x in self.native else x.all_input_nodes)
        graph, copies = torch.fx.Graph(), dict[Node, Node]()
        for level, (inputs, nodes) in zip(levels, members, strict=True):
            if outputs := [node for node in nodes if node in wanted and node in self.native]:
                used = {x for node in nodes for x in node.all_input_nodes} & self.formulas
                piece = Piece(inputs, self._in_order(used), nodes, outputs)
                call = graph.call_function(runner(piece), tuple(copies[x] for x in inputs))
                for at, node in enumerate(outputs):
                    copies[node] = graph.call_function(operator.getitem, (call, at))
            for node in self.nodes[:-1]:
                if self.done[node] == level and node in wanted and node not in self.native:
                    copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.node_copy(self.nodes[-1], copies.__getitem__)
        return torch.fx.GraphModule(self.traced, graph)


def _unreadable(nodes: list[Node]) -> set[Node]:
    """Found by reading, since a rule may refuse any of its arguments."""
    importer, left, values = PieceImporter(), set[Node](), dict[Node, Any]()
    for node in nodes[:-1]:
        traced = example(node)
        if node.op != "placeholder" and not is_number(traced):
            follows = node.target is operator.getitem and node.args[0] in left
            if not follows and _reads(importer, node, values):
                continue
            left.add(node)
        size = sizes.traced_size(traced, importer.symbols) if type(traced) is torch.SymInt else None
        if size is None:
            values[node] = importer.as_traced(importer.take(traced, node.name), traced)
        else:
            values[node] = size
    for node in reversed(nodes):
        # Native results are dense, so only PyTorch can make the gaps that `as_strided` may read.
        if node in left and ("as_strided" in op_name(node.target) or _has_gaps(node)):
            left.update(filter(_has_gaps, node.all_input_nodes))
    return left


def _reads(importer: PieceImporter, node: Node, values: dict[Node, Any]) -> bool:
    if node.op == "call_function" and not _tensors_of(node):
        return False
    try:
        importer.run([node], values)
    except KilnError:
        return False
    result = values[node]
    if isinstance(result, list):
        return all(isinstance(result[x.args[1]], Value) for x in node.users if _tensors_of(x))
    return result is not None


def _tensors_of(node: Node) -> list[Any]:
    return [item for item in tree_leaves(example(node)) if isinstance(item, torch.Tensor)]


def _has_gaps(node: Node) -> bool:
    traced = example(node)
    plain = isinstance(traced, torch.Tensor) and tensors.is_plain(traced)
    return node.op == "call_function" and plain and not tensors.is_dense(traced)


def _sizes_of(node: Node) -> list[Any]:
    found = [example(node), *(size for tensor in _tensors_of(node) for size in tensor.shape)]
    return [size for size in found if isinstance(size, torch.SymInt)]


def _symbols(node: Node) -> set[str]:
    return {symbol.name for size in _sizes_of(node) for symbol in size.node.expr.free_symbols}


def _bare_symbols(node: Node) -> list[str]:
    """Those that native code would learn by being given the node's value."""
    if not (can_cross(example(node)) or is_number(example(node))):
        return []
    return [name for name in map(sizes.symbol_name, _sizes_of(node)) if name]


def _title(node: Node) -> str:
    """PyTorch wraps an op that writes to its operands, or has other effects."""
    wrapped = [x for x in node.args if isinstance(x, torch._ops.OpOverload)]
    return op_name(wrapped[0] if wrapped else node.target)
