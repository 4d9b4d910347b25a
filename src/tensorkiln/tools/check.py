"""The findings of `kiln check`."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorkiln import pipeline, progress
from tensorkiln.backends.arguments import quoted
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.ir import Array
from tensorkiln.ops.custom import unknown_ops
from tensorkiln.tools.bisection import Bisector
from tensorkiln.tools.divergence import Place
from tensorkiln.tools.judge import Judge, Output, Verdict, blank_note
from tensorkiln.tools.pairing import Pairing
from tensorkiln.tools.reduction import Case
from tensorkiln.tools.runners import Foreign, Model, Native, Reference, Runner
from tensorkiln.tools.runtimes import Arrays, Refusal, Workers
from tensorkiln.tools.trials import NoInputs, make_trials

_OUTPUT_FIELDS = (
    *("name", "other", "type", "other_type", "agrees", "error", "rms", "limit"),
    *("exact", "random", "rounding"),
)


@dataclasses.dataclass
class Check:
    """Inputs that are not `given` are made up. `runtimes` allows the formats' own."""

    given: Mapping[str, Array]
    tolerance: float | None = None
    seed: int = 0
    runtimes: bool = True
    notes: list[str] = dataclasses.field(default_factory=list)

    def of_one(
        self, model: Model, threads: int | None, reproduction: Path | None
    ) -> dict[str, Any]:
        """With a `reproduction` to write, a fault of native code is bisected."""
        pipeline.refuse_unknown_ops(model.module)
        reference = Reference(model)
        trials = self._trials(reference)
        judge = Judge(reference, Native(model, threads), trials, None, self.tolerance)
        verdict, place, bisection = judge.verdict(), None, None
        if verdict.problem:
            case = Case(model.settled(verdict.inputs).module, verdict.inputs)
            bisector = Bisector(case, threads, self.tolerance)
            place = judge.first_difference(verdict) or bisector.first_difference()
            bisection = reproduction and bisector.report(reproduction)
        comparisons = [self._described(judge, verdict, place)]
        with Workers() as workers:
            runtime = self._runner(model, workers, trials, "so it was left out")
            if runtime:
                # The reference stands for the reader, so a difference here is the reader's.
                judge = Judge(reference, runtime, trials, None, self.tolerance)
                comparisons.append(self._compared(judge))
        return self._report([model], trials, comparisons) | {"bisection": bisection}

    def of_two(self, first: Model, second: Model) -> dict[str, Any]:
        pairing, instead = Pairing(first, second), "so the reference back end ran it"
        with Workers() as workers:
            reference = Reference(first)
            # Only its own runtime can run a model with ops that are not known here.
            is_known = not unknown_ops(first.module)
            probe = None if is_known else self._runner(first, workers, (), instead)
            trials = self._trials(probe or reference, pairing)
            expected = probe or self._runner(first, workers, trials, instead) or reference
            theirs = list(map(pairing.for_second, trials))
            actual = self._runner(second, workers, theirs, instead)
            if actual is None:
                pipeline.refuse_unknown_ops(second.module)
            judge = Judge(expected, actual or Reference(second), trials, pairing, self.tolerance)
            comparison = self._compared(judge)
        self.notes += pairing.notes
        if judge.lossy and not comparison["agrees"] and not self.given:
            self.notes.append("a quantized model is fitted to real inputs: give some with --input")
        return self._report([first, second], trials, [comparison])

    def _trials(self, runner: Runner, pairing: Pairing | None = None) -> list[Arrays]:
        try:
            if pairing is None:
                return make_trials(runner, self.given, seed=self.seed)
            given, specs = {**self.given, **pairing.first_state()}, pairing.specs()
            return make_trials(runner, given, specs=specs, grids=pairing.grids(), seed=self.seed)
        except NoInputs as refusal:
            raise InputError(
                f"{runner.model.path} refuses made-up inputs ({refusal}): give them with --input, "
                "or their sizes with --shape"
            ) from None

    def _runner(
        self, model: Model, workers: Workers, trials: Sequence[Arrays], otherwise: str
    ) -> Foreign | None:
        """The model's own runtime, if that takes these inputs."""
        if not self.runtimes:
            return None
        try:
            runner = Foreign(model, workers, plain=True)
            progress.report(f"Running {runner.title}")
            for inputs in trials:
                runner.run(inputs)
        except UnsupportedError as reason:
            self.notes.append(f"{model.path}: {reason}, {otherwise}")
        except Refusal as refusal:
            self.notes.append(f"{model.path}: {runner.title} cannot run it, {otherwise}: {refusal}")
        else:
            return runner
        return None

    def _compared(self, judge: Judge) -> dict[str, Any]:
        verdict = judge.verdict()
        return self._described(
            judge, verdict, judge.first_difference(verdict) if verdict.problem else None
        )

    def _described(self, judge: Judge, verdict: Verdict, place: Place | None) -> dict[str, Any]:
        if random := [x.name for x in verdict.outputs if x.random]:
            self.notes.append(f"only the types of {quoted(random)} count, as they are random")
        if verdict.blanks:
            self.notes.append(blank_note(verdict.blanks))
        self.notes += [_rounding_note(x) for x in verdict.outputs if x.rounding and x.agrees]
        sides = {"expected": judge.expected, "actual": judge.actual}
        return {
            **{side: {"model": str(x.model.path), "run_in": x.title} for side, x in sides.items()},
            "agrees": not verdict.problem,
            "problem": verdict.problem,
            "outputs": [
                {field: getattr(output, field) for field in _OUTPUT_FIELDS}
                for output in verdict.outputs
            ],
            "first_difference": place and place._asdict(),
        }

    def _report(
        self, models: Sequence[Model], trials: Sequence[Arrays], comparisons: list[dict[str, Any]]
    ) -> dict[str, Any]:
        names = [spec.name for spec in models[0].graph.inputs]
        return {
            "models": [str(model.path) for model in models],
            "agrees": all(comparison["agrees"] for comparison in comparisons),
            "inputs": [{name: inputs[name].shape for name in names} for inputs in trials],
            "made_up": [name for name in names if name not in self.given],
            "seed": self.seed,
            "comparisons": comparisons,
            "notes": list(dict.fromkeys(self.notes)),
        }


def _rounding_note(output: Output) -> str:
    if output.rounding == math.inf:
        return (
            f"rounding alone changes the shape of the output {output.name!r} on these inputs, "
            "so only its dtype counts"
        )
    return (
        f"rounding alone moves the output {output.name!r} by {output.rounding:.2g} on these "
        "inputs, so its limit was raised"
    )


def load_second(path: Path, first: Model) -> Model:
    """The first model's signature and cuts apply where the second has what they name."""
    chosen = first.selection
    whole = chosen._replace(inputs=None, outputs=None)
    if chosen.signature:
        with contextlib.suppress(ModelError):
            return _cut_like(first, Model.load(path, whole))
    return _cut_like(first, Model.load(path, whole._replace(signature=None)))


def _cut_like(first: Model, second: Model) -> Model:
    """A conversion of a cut model has those ends already."""
    ends = [(x.module.input_names, x.module.output_names) for x in (first, second)]
    if first.selection.cuts and second.path and ends[0] != ends[1]:
        selection = first.selection._replace(signature=second.selection.signature)
        with contextlib.suppress(ModelError):
            return Model.load(second.path, selection)
    return second
