"""Timing engines against each other: each in a process of its own, taking turns."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorkiln import progress
from tensorkiln.errors import KilnError
from tensorkiln.ir import Array
from tensorkiln.tools.child import Child, Crash
from tensorkiln.tools.engines import ENGINES, Run, Setup
from tensorkiln.tools.timing import count_flops, time_calls

Workload = Callable[[Run, Mapping[str, Array]], dict[str, Array]]

_CRASHED = "its process crashed"

# In a worker: the call that is timed.
_call: Callable[[], dict[str, Array]]


@dataclass
class Entrant:
    """An engine that could not run the model has a `failure`, and no `seconds`."""

    outputs: dict[str, Array] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)
    flops: int = 0
    failure: str | None = None


def race(
    engines: Sequence[str],
    setup: Setup,
    inputs: Mapping[str, Array],
    *,
    seconds: float,
    rounds: int = 5,
    workload: Workload | None = None,
) -> dict[str, Entrant]:
    """Each engine gets about `seconds` in all. `workload` is timed in place of a single run."""
    entrants = {engine: Entrant() for engine in engines}
    with contextlib.ExitStack() as stack:
        workers = {}
        for engine in engines:
            progress.report(f"Starting {engine}")
            child = stack.enter_context(contextlib.closing(Child()))
            try:
                entrants[engine] = child.call(_start, engine, setup, inputs, workload)
            except Crash:
                entrants[engine].failure = _CRASHED
            if not entrants[engine].failure:
                workers[engine] = child
        order = list(workers)
        for done in range(rounds):
            progress.report("Timing", done / rounds)
            for engine in order:
                try:
                    entrants[engine].seconds += workers[engine].call(_turn, seconds / rounds)
                except Crash:
                    entrants[engine] = Entrant(failure=_CRASHED)
            order = order[1:] + order[:1]
    return entrants


def _start(
    engine: str, setup: Setup, inputs: Mapping[str, Array], workload: Workload | None
) -> Entrant:
    global _call
    try:
        run: Any = ENGINES[engine](setup)
        _call = functools.partial(workload, run, inputs) if workload else lambda: run(inputs)
        entrant = Entrant(_call())
        if engine == "tensorkiln" and not workload:
            entrant.flops = count_flops(run.__self__, inputs)
    except Exception as error:  # Each peer has error classes of its own.
        kind = "" if isinstance(error, KilnError) else f"{type(error).__name__}: "
        entrant = Entrant(failure=kind + " ".join(str(error).split()))
    _wait_until_idle()
    return entrant


def _turn(seconds: float) -> list[float]:
    samples = time_calls(_call, seconds, at_least=1)
    _wait_until_idle()
    return samples


def _wait_until_idle() -> None:
    """Thread pools spin for a while after their last task, and would slow the next engine."""
    pause = 0.01
    for _ in range(500):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 10:
            return
