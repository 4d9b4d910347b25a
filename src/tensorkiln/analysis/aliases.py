"""Which resources each handle may stand for."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from tensorkiln import ops
from tensorkiln.analysis.calls import components
from tensorkiln.ir import Op, Region, ResourceType, Value
from tensorkiln.ops import resources
from tensorkiln.ops.resources import Callee


class Named(NamedTuple):
    device: str
    container: str
    name: str


class Anonymous(NamedTuple):
    """Made by the last op of `path`, which the calls before it lead to."""

    path: tuple[Op, ...]


# A `Named`, an `Anonymous`, the parameter of a function that stands for its argument, or UNKNOWN.
Resource: TypeAlias = Hashable
Resources: TypeAlias = frozenset[Resource]

UNKNOWN: Resource = "unknown"
ANYTHING: Resources = frozenset([UNKNOWN])
NOTHING: Resources = frozenset()


def is_handle(value: Value) -> bool:
    return isinstance(value.type, ResourceType)


def union(sets: Iterable[Resources]) -> Resources:
    joined = NOTHING.union(*sets)
    return ANYTHING if UNKNOWN in joined else joined


def resource_of(op: Op) -> Resource:
    """What a `variable` op names."""
    return Anonymous((op,)) if op.name is None else Named(op.device or "", op.container, op.name)


class Aliases:
    """For a region and all that it calls. A callee's handles are in terms of its parameters."""

    def __init__(self, region: Region) -> None:
        self.components = components(region)
        self._sets: dict[Value, Resources] = {}
        self._summarised: set[Callee] = set()
        for component in self.components:
            for function in component:
                self._enter(function.body)
            self._summarised.update(component)
        self._enter(region)

    def of(self, handle: Value) -> Resources:
        if handle in self._sets:
            return self._sets[handle]
        # It comes from outside the region.
        op = handle.producer(resources.variable)
        return frozenset([resource_of(op)]) if op else ANYTHING

    def at_call(self, call: Op, inner: Resources) -> Resources:
        """A callee's resources as the caller sees them."""
        arguments = dict(zip(call.callee.body.params, call.operands, strict=True))

        def outer(resource: Resource) -> Resources:
            if isinstance(resource, Value):
                return self.of(arguments[resource])
            if isinstance(resource, Anonymous) and call not in resource.path:
                return frozenset([Anonymous((call, *resource.path))])
            return frozenset([resource])

        return union(map(outer, inner))

    def _enter(self, region: Region) -> None:
        self._sets.update((value, frozenset([value])) for value in filter(is_handle, region.params))
        self._visit(region)

    def _visit(self, region: Region) -> None:
        for op in region.ops:
            if op.kind in (ops.while_, ops.scan):
                self._visit_loop(op)
                continue
            for nested in op.regions:
                self._visit(nested)
            for at, result in enumerate(op.results):
                if is_handle(result):
                    self._sets[result] = self._of_result(op, at)

    def _of_result(self, op: Op, at: int) -> Resources:
        if op.kind is resources.variable:
            return frozenset([resource_of(op)])
        if op.kind is resources.after:
            return self.of(op.operands[0])
        if op.kind is ops.if_:
            return union(self.of(branch.results[at]) for branch in op.regions)
        if op.kind is resources.call and op.callee in self._summarised:
            return self.at_call(op, self.of(op.callee.body.results[at]))
        return ANYTHING

    def _visit_loop(self, op: Op) -> None:
        (body,), skip = op.regions, int(op.kind is ops.while_)
        sides: Sequence[Sequence[Value]]
        sides = op.operands[skip:], body.params[1 - skip :], body.results[skip:], op.results
        carried = [row for row in zip(*sides, strict=False) if is_handle(row[0])]
        sets = [self.of(first) for first, _, _, _ in carried]
        while True:
            for (_, param, _, result), own in zip(carried, sets, strict=True):
                self._sets[param] = self._sets[result] = own
            self._visit(body)
            grown = [union([self.of(param), self.of(last)]) for _, param, last, _ in carried]
            if grown == sets:
                return
            sets = grown
