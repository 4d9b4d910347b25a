"""What a model keeps from call to call."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.ir import Array

if TYPE_CHECKING:
    from tensorkiln.backends.versions import Plan


class State:
    """Shared by all of a program's plans. `arrays` is None until a call has succeeded."""

    def __init__(self) -> None:
        self.arrays: tuple[Array, ...] | None = None
        self.lock = threading.Lock()

    def reset(self) -> None:
        with self.lock:
            self.arrays = None


class StatefulPlan:
    """Passes the state as a plan's last arguments, and keeps its last results.

    Calls take turns, and one that fails leaves the state as it was.
    """

    def __init__(self, plan: Plan, state: State, initial: Sequence[Array]) -> None:
        self.plan, self.state, self.initial = plan, state, tuple(initial)

    def _arguments(self, arrays: tuple[Any, ...]) -> tuple[Any, ...]:
        first = (np.require(array, requirements=["C", "A"]) for array in self.initial)
        return (*arrays, *(self.state.arrays or first))

    def _kept(self, results: tuple[Any, ...]) -> tuple[Any, ...]:
        self.state.arrays = results[-len(self.initial) :]
        return results[: -len(self.initial)]

    def run(self, arrays: tuple[Any, ...]) -> tuple[Any, ...]:
        with self.state.lock:
            return self._kept(self.plan.run(self._arguments(arrays)))

    def run_into(self, arrays: tuple[Any, ...], buffers: Sequence[Array | None]) -> tuple[Any, ...]:
        buffers = [*buffers, *[None] * len(self.initial)]
        with self.state.lock:
            return self._kept(self.plan.run_into(self._arguments(arrays), buffers))

    def profile(self, arrays: tuple[Any, ...]) -> list[Any]:
        return self.plan.profile(self._arguments(arrays))
