"""Ops that hand values on, calls, branches and loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln.formats.common.context import Complex
from tensorkiln.formats.tensorflow import deadness, regions
from tensorkiln.formats.tensorflow.importer import by_port
from tensorkiln.formats.tensorflow.node import Node, reads
from tensorkiln.formats.tensorflow.source import Ref, SourceGraph, called
from tensorkiln.formats.tensorflow.values import Opaque
from tensorkiln.ir import TensorType, Value
from tensorkiln.ops import Builder, derivatives

_HAND_ON = ("Identity", "PreventGradient", "Snapshot", "PlaceholderWithDefault")
_INSPECT = ("CheckNumerics", "CheckNumericsV2", "Print", "DebugIdentity", "DebugIdentityV2")
_ANNOTATE = ("GuaranteeConst", "DeepCopy", "XlaSharding")


@reads(*_HAND_ON, *_INSPECT, *_ANNOTATE, "LoopCond", "NextIteration", anything=True)
def identity(node: Node, b: Builder, x: Any, *others: Any) -> list[Any]:
    return [node.importer.dereferenced(x)]


@reads("StopGradient", anything=True)
def stop_gradient(node: Node, b: Builder, x: Any) -> list[Any]:
    def detached(item: Any) -> Any:
        if isinstance(item, Complex):
            return Complex(*map(detached, item))
        is_tensor = isinstance(item, Value) and isinstance(item.type, TensorType)
        return derivatives.detached(b, item) if is_tensor else item

    return [detached(node.importer.dereferenced(x))]


@reads("IdentityN", "RefIdentity", "RefNextIteration", anything=True)
def identities(node: Node, b: Builder, *items: Any) -> list[Any]:
    return list(items)


@reads(*deadness.SWITCHES, anything=True)
def switch(node: Node, b: Builder, x: Any, selector: Any) -> list[Any]:
    """Deadness has already put each side's readers in a region of their own."""
    sides: int = node.get("num_outs", 2)
    return [x if node.op == "RefSwitch" else node.importer.dereferenced(x)] * sides


@reads(*deadness.ENTERS, anything=True)
def enter(node: Node, b: Builder, x: Any) -> Any:
    raise node.error("the graph cannot be cut inside a loop")


@reads("NoOp", "Assert", "PrintV2", "ControlTrigger", anything=True)
def nothing(node: Node, b: Builder, *inputs: Any) -> list[Any]:
    return []


@reads("OptionalFromValue", "OptionalNone", "FakeParam", "StringFormat", anything=True)
def unused(node: Node, b: Builder, *inputs: Any) -> Opaque:
    """Results for the use of gradients and messages."""
    return Opaque(f"the result of {node.op}")


@reads("PartitionedCall", "StatefulPartitionedCall", anything=True)
def call(node: Node, b: Builder, *inputs: Any) -> list[Any]:
    function = called(node.source, "f")
    return by_port(node.wanted, node.importer.call(node, function, inputs, node.wanted))


@reads("ToBool")
def to_bool(node: Node, b: Builder, x: Any) -> Any:
    return regions.truth(node, x)


@reads("If", "StatelessIf", anything=True)
def if_(node: Node, b: Builder, condition: Any, *inputs: Any) -> list[Any]:
    def side(taken: bool) -> list[Any]:
        function = called(node.source, "then_branch" if taken else "else_branch")
        return node.importer.call(node, function, inputs, node.wanted)

    condition = regions.truth(node, node.importer.dereferenced(condition))
    return by_port(node.wanted, regions.branch(node, node.importer, condition, side))


@reads("Case", "StatelessCase", anything=True)
def case(node: Node, b: Builder, index: Any, *inputs: Any) -> list[Any]:
    (index,), branches = node.operands(index), node["branches"]

    def choose(number: int) -> list[Any]:
        def side(taken: bool) -> list[Any]:
            if taken:
                return node.importer.call(node, branches[number].name, inputs, node.wanted)
            return choose(number + 1)

        if number == len(branches) - 1:
            return side(True)
        return regions.branch(node, node.importer, b.equal(index, number), side)

    return by_port(node.wanted, choose(0))


@reads("While", "StatelessWhile", anything=True)
def while_(node: Node, b: Builder, *inputs: Any) -> list[Any]:
    importer, test, body = node.importer, called(node.source, "cond"), called(node.source, "body")
    moving = _moving(node, *map(importer.model.library.function, (test, body)))

    def merged(values: Sequence[Any]) -> list[Any]:
        changed = dict(zip(moving, values, strict=True))
        return [changed.get(i, item) for i, item in enumerate(inputs)]

    last = regions.loop(
        node,
        importer,
        [importer.dereferenced(inputs[i]) for i in moving],
        lambda values: importer.call(node, test, merged(values), [0])[0],
        lambda values: importer.call(node, body, merged(values), moving),
    )
    return merged(last)


def _moving(node: Node, test: SourceGraph, body: SourceGraph) -> list[int]:
    """What a loop has to carry. Weights only pass through, and what gradients need is not read."""

    def read_by(graph: SourceGraph, targets: Sequence[Ref]) -> set[int]:
        nodes = graph.upstream(targets, set(graph.params))
        refs = {*targets, *(ref for source in nodes for ref in source.inputs)}
        return {i for i, param in enumerate(graph.params) if param in refs}

    needed: set[int] = set()
    more = (
        {*node.wanted} | read_by(test, [*test.results, *test.effects]) | read_by(body, body.effects)
    )
    while more:
        needed |= more
        more = read_by(body, [body.results[i] for i in more]) - needed
    return [
        i for i in sorted(needed) if body.behind(body.results[i], ["Identity"]) != body.params[i]
    ]
