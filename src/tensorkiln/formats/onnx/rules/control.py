"""If."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.errors import ModelError
from tensorkiln.formats.common import branching as common
from tensorkiln.formats.common.containers import Absent, Anything
from tensorkiln.formats.needs import NotStatic
from tensorkiln.formats.onnx.node import Node, reads
from tensorkiln.ir import Value
from tensorkiln.ir.types import BOOL
from tensorkiln.ops import Builder


@reads("If")
def if_(node: Node, b: Builder, condition: Value) -> Sequence[Anything]:
    condition = b.cast(b.reshape(condition, ()), BOOL)
    graphs = node.attr("then_branch"), node.attr("else_branch")
    if any(len(graph.outputs) != node.output_count for graph in graphs):
        raise node.error(f"each branch must have {node.output_count} outputs")
    wanted = [position for position in range(node.output_count) if node.wants(position)]

    def branch(taken: bool) -> list[Anything]:
        graph = graphs[not taken]
        return node.importer.inline(node, graph, [], [graph.outputs[i] for i in wanted])

    results = None
    if condition.constant is None:
        sides: list[list[Anything] | ModelError] = []
        regions = []
        for taken in (True, False):
            with b.nested() as region:
                regions.append(region)
                try:
                    sides.append(branch(taken))
                except ModelError as error:
                    sides.append(error)
        results = common.join(b, condition, regions, sides)
    if results is None:
        try:
            taken = _decide(node, b, condition)
        except NotStatic:
            reason = "its branches give different ranks or kinds of value, and data picks between"
            raise NotStatic(f"{node.label}: {reason} them") from None
        results = branch(taken)
    by_position = dict(zip(wanted, results, strict=True))
    return [by_position.get(position, Absent()) for position in range(node.output_count)]


def _decide(node: Node, b: Builder, condition: Value) -> bool:
    """The branch to go on with, when what follows depends on which it is."""
    # PyTorch writes `squeeze(axis)` so, and what follows mostly takes only one of the two ranks.
    if condition.constant is None and (known := b.known_sizes(condition)) is not None:
        viable = [taken for taken in (True, False) if node.importer.could_continue(node, taken)]
        if len(viable) == 1:
            message = "these sizes pick the branch whose result the later ops cannot take"
            b.require_equal(known[0], int(viable[0]), message)
            return viable[0]
    return bool(node.static(condition))
