"""Finding the rewrite or fusion that makes native code wrong, and a small model that shows it."""

from __future__ import annotations

import bisect
import contextlib
import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tensorkiln import pipeline, progress
from tensorkiln.errors import KilnError
from tensorkiln.formats.staging import staged
from tensorkiln.pipeline import Graph
from tensorkiln.rewrite.fuel import Fuel, supplying
from tensorkiln.tools import divergence, files
from tensorkiln.tools.judge import Judge
from tensorkiln.tools.reduction import Case, Reducer
from tensorkiln.tools.runners import Model, Native, Reference


class Bisector:
    """Of a case on which native code and the reference differ."""

    def __init__(self, case: Case, threads: int | None, tolerance: float | None) -> None:
        self.case, self.threads, self.tolerance = case, threads, tolerance

    def _wrong(self, reference: Reference, case: Case, fuel: Fuel) -> Collection[str]:
        native = Native(reference.model, self.threads, fuel)
        with progress.muted():
            verdict = Judge(reference, native, [case.inputs], None, self.tolerance).verdict()
        if verdict.failure:
            return case.module.output_names
        return [output.name for output in verdict.outputs if not output.agrees]

    def _test(self, case: Case) -> Collection[str]:
        progress.report("Cutting the model down")
        with contextlib.suppress(KilnError):  # A cut that the reference refuses shows nothing.
            return self._wrong(Reference(Model(Graph(case.module))), case, Fuel())
        return ()

    @functools.cached_property
    def _reduced(self) -> tuple[Reducer, Case, divergence.Place | None]:
        reducer = Reducer(self.case, self._test)
        head, wrong = reducer.head()
        last = wrong[-1] if wrong else None
        place = divergence.Place(last.name, last.op.label) if last and last.op else None
        return reducer, head, place

    def first_difference(self) -> divergence.Place | None:
        """For a fault that hides when every tensor is kept."""
        return self._reduced[2]

    def culprit(self, case: Case) -> tuple[Fuel, int] | None:
        """The least fuel with which the case fails, and the most that it uses, if it fails."""
        reference, supplies = Reference(Model(Graph(case.module))), dict[int, Fuel]()
        if not self._wrong(reference, case, whole := Fuel()):
            return None

        def fails(limit: int) -> bool:
            progress.report("Bisecting", min(len(supplies) / whole.used.bit_length(), 1))
            return bool(self._wrong(reference, case, supplies.setdefault(limit, Fuel(limit))))

        least = bisect.bisect_left(range(whole.used), True, key=fails)
        return supplies.get(least, whole), whole.used

    def report(self, path: Path) -> dict[str, Any]:
        found = self.culprit(self.case)
        if found is None:
            return {"reproduced": False}
        fuel, steps = found
        report: dict[str, Any] = {"reproduced": True, "rewrite": fuel.rewrite, "op": fuel.place}
        report |= {"fuel": fuel.used, "steps": steps, "model": None, "inputs": None, "ops": None}
        reducer, head, place = self._reduced
        for case in (place and reducer.window(), head, self.case):
            with contextlib.suppress(_NotReproduced):
                if case:
                    return report | self._write(case, path, fuel.rewrite)
        return report

    def _write(self, case: Case, path: Path, rewrite: str | None) -> dict[str, Any]:
        """A writer has forms of its own, so the file is kept only if it has the same fault."""
        with staged(path) as draft:
            try:
                with supplying(Fuel(0)):
                    pipeline.save(Graph(case.module), draft)
                module = pipeline.load(draft)._module
                found = self.culprit(Case(module, case.inputs))
            except KilnError:
                found = None
            if found is None or found[0].rewrite != rewrite:
                raise _NotReproduced
            files.write_outputs(draft.with_suffix(".npz"), case.inputs)
        count = len({op.label for op in module.body.walk() if op.operands})
        return {"model": str(path), "inputs": str(path.with_suffix(".npz")), "ops": count}


class _NotReproduced(Exception):
    pass
