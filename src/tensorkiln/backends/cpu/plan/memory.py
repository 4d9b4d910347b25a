"""The workspace: temporaries that are never needed together share memory.

The plan is not a list of offsets but an order, which says what each buffer lies above. It is chosen
for typical sizes and is safe for all, so a new input shape needs no new plan.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from tensorkiln.backends.cpu.kernels.kernel import Launch
from tensorkiln.backends.cpu.plan.steps import Branch, Repeat, Step, While
from tensorkiln.backends.cpu.plan.storage import Buffer, Weight
from tensorkiln.ir import Dim


class _Lifetimes:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.first: dict[Buffer, int] = {}
        self.last: dict[Buffer, int] = {}
        self._clock = 0
        self._loops: list[tuple[int, int, set[Buffer]]] = []
        self._visit(steps)
        # What crosses a loop's edge must outlast all of its rounds.
        for start, end, touched in self._loops:
            for buffer in touched:
                if self.first[buffer] < start or self.last[buffer] > end:
                    self.first[buffer] = min(self.first[buffer], start)
                    self.last[buffer] = max(self.last[buffer], end)

    def _visit(self, steps: Sequence[Step]) -> set[Buffer]:
        touched: set[Buffer] = set()
        for step in steps:
            self._clock += 1
            own = [step.condition.buffer] if isinstance(step, (Branch, While)) else []
            if isinstance(step, Launch):
                own = [argument for argument in step.arguments if isinstance(argument, Buffer)]
            for buffer in own:
                self.first.setdefault(buffer, self._clock)
                self.last[buffer] = self._clock
            touched.update(own)
            if isinstance(step, Branch):
                touched |= self._visit(step.then) | self._visit(step.otherwise)
            elif isinstance(step, (While, Repeat)):
                start = self._clock
                inside = self._visit(step.body) | set(own)
                self._loops.append((start, self._clock, inside))
                touched |= inside
        return touched


def plan_workspace(
    steps: Sequence[Step], callers: Collection[Buffer], typical: Callable[[Dim], int]
) -> dict[Buffer, list[Buffer]]:
    """Each temporary, after those that it lies above, and with them."""
    lives = _Lifetimes(steps)
    buffers = [b for b in lives.first if b not in callers and not isinstance(b, Weight)]
    rivals: dict[Buffer, list[Buffer]] = {buffer: [] for buffer in buffers}
    alive: list[Buffer] = []
    for buffer in sorted(buffers, key=lives.first.__getitem__):
        alive = [other for other in alive if lives.last[other] >= lives.first[buffer]]
        for other in alive:
            rivals[buffer].append(other)
            rivals[other].append(buffer)
        alive.append(buffer)

    sizes = {buffer: max(typical(buffer.bytes), 1) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    for buffer in sorted(buffers, key=lambda buffer: -sizes[buffer]):
        offset = 0
        for other in sorted((b for b in rivals[buffer] if b in offsets), key=offsets.__getitem__):
            if offsets[other] < offset + sizes[buffer]:
                offset = max(offset, offsets[other] + sizes[other])
        offsets[buffer] = offset
    return {
        buffer: [other for other in rivals[buffer] if offsets[other] < offsets[buffer]]
        for buffer in sorted(buffers, key=offsets.__getitem__)
    }
