"""Which nodes belong in a region, and in what order. Switch and Merge become branches and loops."""

from __future__ import annotations

import heapq
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.tensorflow import deadness
from tensorkiln.formats.tensorflow.deadness import Liveness, LoopVariable, Selects
from tensorkiln.formats.tensorflow.predicates import decisions
from tensorkiln.formats.tensorflow.source import CONTROL, Library, Ref, SourceGraph, SourceNode

# Ops that change a variable. Other ops that nothing reads, such as Assert and Print, are dropped.
_WRITES = re.compile(
    r"Assign|(Resource)?(Sparse)?Apply[A-Z]|ResourceScatter|(Resource)?StridedSliceAssign"
    r"|(Resource)?CountUpTo|Scatter(Nd)?(Add|Sub|Mul|Div|Min|Max|Update)$"
)
_ARRAY_WRITES = ("TensorArrayWriteV3", "TensorArrayScatterV3", "TensorArraySplitV3")


class Effects:
    """Knows which nodes change a variable, themselves or in a function that they call."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self._functions: dict[str, bool] = {}

    def __contains__(self, node: SourceNode) -> bool:
        own = node.op not in self.library and _WRITES.match(node.op)
        return bool(own) or any(map(self._in_function, self.library.callees(node)))

    def _in_function(self, name: str) -> bool:
        if name not in self._functions and name in self.library:
            self._functions[name] = False
            nodes = self.library.function(name).nodes.values()
            self._functions[name] = any(node in self for node in nodes)
        return self._functions.get(name, False)


class Frame:
    """As much of a version 1 loop as some of its exits depend on."""

    def __init__(self, graph: SourceGraph, exits: Sequence[SourceNode]) -> None:
        self.exits = exits
        self.ends = [deadness.loop_exit(graph, node)[0] for node in exits]
        self.test = deadness.loop_exit(graph, exits[0])[1]
        self.enters: list[SourceNode] = []
        self.variables: list[LoopVariable] = []
        self.nodes: list[SourceNode] = []
        seen: set[SourceNode] = set()
        stack = [ref for node in exits for ref in node.inputs + node.controls]
        while stack:
            if (node := graph.node(stack.pop())) in seen:
                continue
            seen.add(node)
            self.nodes.append(node)
            if node.op in deadness.ENTERS:
                self.enters.append(node)
            elif node.op in deadness.EXITS:
                if deadness.loop_exit(graph, node)[1] is self.test:
                    raise deadness.unstructured(node, "a loop reads its own result")
                inner = Frame(graph, [node])
                self.nodes += inner.nodes
                stack += inner.inputs
            else:
                stack += node.inputs + node.controls
                self.variables += filter(None, [deadness.loop_variable(graph, node)])
        self.variables.sort(key=lambda variable: variable.merge.position)

    @property
    def inputs(self) -> list[Ref]:
        return [ref for node in self.enters for ref in node.inputs + node.controls]

    @property
    def inside(self) -> dict[Hashable, bool]:
        return deadness.inside_loop(self.ends[0], self.test, proceeds=True)


class Branching(NamedTuple):
    """Merges that one `if` gives the values of."""

    selects: Selects
    merges: list[SourceNode]


class Schedule:
    """How to get `targets` from what is `given`, while the `assumed` atoms hold.

    Only nodes that are sure to be live belong here. The others are left to the branches of the
    Merge that they lead to, each of which has a schedule of its own.
    """

    def __init__(
        self,
        liveness: Liveness,
        effects: Effects,
        targets: Iterable[Ref],
        given: Container[Ref],
        assumed: Mapping[Hashable, bool],
    ) -> None:
        self.graph, self.liveness, self.assumed = liveness.graph, liveness, assumed
        self._sources: dict[SourceNode, list[Ref]] = {}
        self._users: dict[SourceNode, list[SourceNode]] = defaultdict(list)
        self._writers: list[SourceNode] = []
        wanted = [ref for ref in targets if ref not in given]
        stack = [ref for ref in wanted if self._may_live(ref)]
        while stack:
            if (node := self.graph.node(stack.pop())) not in self._sources:
                refs = self._dependencies(node, effects)
                self._sources[node] = [r for r in refs if r not in given and self._may_live(r)]
                for source in map(self.graph.node, self._sources[node]):
                    self._users[source].append(node)
                stack += self._sources[node]
        for ref in wanted:
            if ref.port != CONTROL and (live := liveness.of(ref, assumed)) is not True:
                when = "never" if live is False else "only in a branch or a loop"
                raise ModelError(f"the tensor '{ref}' is computed {when}, so it has no one value")
        self._require_newest_flows()
        # The ports that are read of each node that has to run.
        self.needed = self._needed(wanted)

    def live_inputs(self, merge: SourceNode) -> list[Ref]:
        return [ref for ref in merge.inputs if self._may_live(ref)]

    def steps(self) -> Iterator[SourceNode | Branching | Frame]:
        """Merges and exits wait for the others of their branch or loop, so that it is made once."""
        waiting = {node: len(refs) for node, refs in self._sources.items()}
        groups = {node: group for node in self.needed if (group := self._group(node))}
        sizes = Counter(groups.values())
        held: dict[Selects | SourceNode, list[SourceNode]] = {}
        ready = sorted((node.position, node.name) for node, count in waiting.items() if not count)
        while ready or held:
            if ready:
                done = [node := self.graph.nodes[heapq.heappop(ready)[1]]]
                if node in groups:
                    held.setdefault(groups[node], []).append(node)
                    continue
                if node in self.needed and self._is_sure(node):
                    yield node
            else:
                group = max(held, key=lambda group: len(held[group]) == sizes[group])
                done = held.pop(group)
                sizes[group] -= len(done)
                yield (
                    Branching(group, done)
                    if isinstance(group, Selects)
                    else Frame(self.graph, done)
                )
            for user in (user for node in done for user in self._users[node]):
                waiting[user] -= 1
                if not waiting[user]:
                    heapq.heappush(ready, (user.position, user.name))
        if stuck := [node for node, count in waiting.items() if count]:
            raise ModelError(f"{stuck[0].label} depends on a cycle that is not a loop")

    def _require_newest_flows(self) -> None:
        """A TensorArray's elements travel in its flow here, so an older flow would lack a write."""
        takers: dict[Ref, set[SourceNode]] = defaultdict(set)
        for node in self._sources:
            if node.op.startswith("TensorArray") and node.inputs[1:]:
                takers[node.inputs[-1]].add(node)
        for nodes in (nodes for nodes in takers.values() if len(nodes) > 1):
            stack = [x for node in nodes if node.op in _ARRAY_WRITES for x in self._users[node]]
            seen: set[SourceNode] = set()
            while stack:
                if (node := stack.pop()) in nodes:
                    raise UnsupportedError(
                        f"{node.label} follows a write to its TensorArray, but takes the array "
                        "from before it: use the array that the write returns"
                    )
                if node not in seen:
                    seen.add(node)
                    stack += self._users[node]

    def _may_live(self, ref: Ref) -> bool:
        return self.liveness.of(ref, self.assumed) is not False

    def _is_sure(self, node: SourceNode) -> bool:
        return self.liveness.of(Ref(node.name, CONTROL), self.assumed) is True

    def _selectors(self, merge: SourceNode) -> list[Selects]:
        tests = decisions(*(self.liveness.of(ref, self.assumed) for ref in merge.inputs))
        return [test.atom for test in tests if isinstance(test.atom, Selects)]

    def _dependencies(self, node: SourceNode, effects: Effects) -> list[Ref]:
        if node.op in deadness.EXITS:
            frame = Frame(self.graph, [node])
            if any(inner in effects for inner in frame.nodes):
                self._writers.append(node)
            return frame.inputs
        if node in effects:
            self._writers.append(node)
        if node.op in deadness.MERGES:
            return node.inputs + node.controls + [atom.ref for atom in self._selectors(node)]
        return node.inputs + node.controls

    def _needed(self, targets: Sequence[Ref]) -> dict[SourceNode, set[int]]:
        # A write in a branch needs the branch, even if nothing reads its results.
        needed: dict[SourceNode, set[int]] = {}
        roots, stack = set(), list(self._writers)
        while stack:
            if (node := stack.pop()) not in roots:
                roots.add(node)
                stack += [] if self._is_sure(node) else self._users[node]
        refs = [ref for ref in targets if ref.port != CONTROL]
        refs += [Ref(node.name, CONTROL) for node in roots]
        while refs:
            if (node := self.graph.node(ref := refs.pop())) not in needed:
                needed[node] = set()
                refs += [source for source in self._sources[node] if source.port != CONTROL]
            needed[node].add(ref.port)
        return needed

    def _group(self, node: SourceNode) -> Selects | SourceNode | None:
        """What a Merge branches on, or the LoopCond of an Exit."""
        if not self._is_sure(node):
            return None
        if node.op in deadness.EXITS:
            return deadness.loop_exit(self.graph, node)[1]
        if node.op not in deadness.MERGES or len(self.live_inputs(node)) == 1:
            return None
        lives = [self.liveness.of(ref, self.assumed) for ref in node.inputs]
        both = self.liveness.predicates.both
        if all(both(*pair) is False for pair in itertools.combinations(lives, 2)):
            for selects in self._selectors(node):
                if self.liveness.of(selects.ref, self.assumed) is True:
                    return selects
        raise deadness.unstructured(node, "several of its inputs can be live at once")
