"""Writing a model, and keeping the file only if it answers as its source does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from tensorkiln import pipeline, progress
from tensorkiln.backends.arguments import quoted
from tensorkiln.errors import KilnError, UnsupportedError
from tensorkiln.formats.export import Request, Written
from tensorkiln.formats.staging import staged
from tensorkiln.ir import Array
from tensorkiln.ops.custom import unknown_ops
from tensorkiln.tools.judge import Judge, blank_note
from tensorkiln.tools.pairing import Pairing
from tensorkiln.tools.runners import Foreign, Model, Reference, Runner
from tensorkiln.tools.runtimes import Arrays, Call, Refusal, Workers
from tensorkiln.tools.trials import NoInputs, make_trials


class Outcome(NamedTuple):
    """`error` is the largest found, if values were compared. `caveat` says why they were not.

    `run_in` names what ran the new file, and `notes` tell what weakens the check.
    """

    error: float | None = None
    limit: float | None = None
    caveat: str | None = None
    run_in: str | None = None
    notes: Sequence[str] = ()


def convert(
    source: Model,
    path: Path,
    request: Request,
    *,
    inputs: Mapping[str, Array],
    check: bool,
    tolerance: float | None,
) -> tuple[Written, Outcome]:
    """Inputs that are not given are made up. Without a `tolerance`, the model's kind sets it."""
    with staged(path) as draft, Workers() as workers:
        written = pipeline.export(source.graph, draft, request)
        if not check:
            return written, Outcome()
        if foreign := written.foreign_ops or unknown_ops(source.module):
            return written, Outcome(caveat=f"there is no kernel here for {quoted(foreign)}")
        progress.report("Checking")
        return written, _checked(source, draft, written, workers, inputs, tolerance)


def _checked(
    source: Model,
    draft: Path,
    written: Written,
    workers: Workers,
    given: Mapping[str, Array],
    tolerance: float | None,
) -> Outcome:
    reference = Reference(source)
    try:
        trials = make_trials(reference, given)
        result = Model(pipeline.load(draft), draft)
    except NoInputs as refusal:
        return Outcome(caveat=f"the source refuses made-up inputs ({refusal}): give --input")
    except UnsupportedError as reason:
        return Outcome(caveat=str(reason))
    pairing, notes = Pairing(source, result, written.moved), list[str]()
    # The source's own runtime checks the reader too, unless it lacks one of the ops.
    try:
        expected: Runner = _Completed(reference, Foreign(source, workers, plain=True))
        for inputs in trials:
            expected.run(inputs)
    except (UnsupportedError, Refusal):
        expected = reference

    runners: dict[str, Runner] = {}
    try:
        runners["the converted model"] = own = Foreign(result, workers, plain=False)
        for inputs in trials:
            own.run(pairing.for_second(inputs))
    except UnsupportedError as reason:
        notes.append(f"{reason}, so the reference back end checked the file")
    except Refusal as refusal:
        if not refusal.is_a_lack:
            _fail(f"{own.title} cannot run the converted model, so it was not kept: {refusal}")
        notes.append(
            f"{own.title} cannot run the file, so the reference back end checked it: {refusal}"
        )
    if notes:
        runners["the converted model"] = Reference(result)
    if written.plan:
        runners["the chain of pieces"] = _Pieces(result, workers, written.plan)

    outputs = []
    for subject, runner in runners.items():
        judge = Judge(expected, runner, trials, pairing, tolerance)
        try:
            verdict = judge.verdict()
        except Refusal as refusal:
            _fail(f"{runner.title} cannot run {subject}, so it was not kept: {refusal}")
        if verdict.problem:
            place = None if isinstance(runner, _Pieces) else judge.first_difference(verdict)
            limit = next((x.limit for x in verdict.outputs if not x.agrees), judge.limit)
            _fail(
                f"{subject} does not agree with its source, so it was not kept: {verdict.problem}"
                + (f". The first tensor that differs is {place}" if place else "")
                + f". --tolerance sets the limit ({limit:.2g})"
            )
        outputs += verdict.outputs
    if verdict.blanks:
        notes.append(blank_note(verdict.blanks))
    if any(output.random for output in outputs):
        return Outcome(caveat="it draws random numbers, so only its outputs' types were compared")
    worst = max(outputs, key=lambda output: output.error, default=None)
    error, limit = (worst.error, worst.limit) if worst else (0.0, judge.limit)
    return Outcome(error, limit, None, runners["the converted model"].title, notes)


class _Completed(Runner):
    """A runtime's outputs, and from the reference the next state, which a written file shows."""

    def __init__(self, reference: Reference, runtime: Foreign) -> None:
        super().__init__(reference.model)
        self.reference, self.runtime, self.title = reference, runtime, runtime.title

    def _run(self, inputs: Arrays) -> Arrays:
        return self.reference.run(inputs) | self.runtime.run(inputs)

    def in_other_mode(self, inputs: Arrays) -> Arrays | None:
        return self.runtime.in_other_mode(inputs)


class _Pieces(Foreign):
    def __init__(self, whole: Model, workers: Workers, plan: Mapping[str, Any]) -> None:
        super().__init__(whole, workers, plain=False)
        self.plan = plan

    def _run(self, inputs: Arrays) -> Arrays:
        tensors = dict(inputs)
        for piece in self.plan["pieces"]:
            arguments = {name: tensors[name] for name in piece["inputs"]}
            call = Call(self.path.parent / piece["file"], arguments, ())
            tensors |= self.workers.run(self.runtime, call)
        return {name: tensors[tensor] for name, tensor in self.plan["outputs"].items()}


def _fail(message: str) -> NoReturn:
    raise KilnError(f"{message}. --no-check skips the check") from None
