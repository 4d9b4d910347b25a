"""A minimum cut of a directed graph."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable

SOURCE, SINK = "source", "sink"


class Network:
    """An edge costs its capacity if it leads from the source's side to the sink's."""

    def __init__(self) -> None:
        self.spare: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)

    def connect(self, tail: Hashable, head: Hashable, capacity: float = math.inf) -> None:
        self.spare[tail][head] = self.spare[tail].get(head, 0) + capacity
        self.spare[head].setdefault(tail, 0)

    def cut(self) -> tuple[set[Hashable], set[Hashable]]:
        """The nodes on the source's side of every cheapest cut, and those on the sink's."""
        while True:
            parents = self._search(SOURCE, lambda a, b: b != SINK and self.spare[a][b] > 0)
            # One search serves every path that it found, so separate parts advance together.
            ends = [node for node in parents if self.spare[node].get(SINK, 0) > 0]
            if not ends:
                return set(parents), set(self._search(SINK, lambda a, b: self.spare[b][a] > 0))
            for node in ends:
                self._augment(node, parents)

    def _search(
        self, start: Hashable, passable: Callable[[Hashable, Hashable], bool]
    ) -> dict[Hashable, Hashable]:
        parents: dict[Hashable, Hashable] = {start: start}
        queue = [start]
        for node in queue:
            for neighbour in self.spare[node]:
                if neighbour not in parents and passable(node, neighbour):
                    parents[neighbour] = node
                    queue.append(neighbour)
        return parents

    def _augment(self, end: Hashable, parents: dict[Hashable, Hashable]) -> None:
        path: list[tuple[Hashable, Hashable]] = [(end, SINK)]
        while (head := path[-1][0]) != SOURCE:
            if not self.spare[parents[head]][head]:
                return
            path.append((parents[head], head))
        flow = min(self.spare[tail][head] for tail, head in path)
        for tail, head in path:
            self.spare[tail][head] -= flow
            self.spare[head][tail] += flow
