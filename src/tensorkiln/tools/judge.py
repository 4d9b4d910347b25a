"""Whether two runs agree, allowing for what two right implementations differ by."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tensorkiln import progress
from tensorkiln.backends.arguments import is_float, quoted
from tensorkiln.errors import KilnError
from tensorkiln.ir import Array
from tensorkiln.ir.types import F64, flattened, format_shape
from tensorkiln.quantization.errors import norm_error
from tensorkiln.tools import divergence
from tensorkiln.tools.compare import LEAST_TOLERANCE, TOLERANCE, Gap, distance, gap
from tensorkiln.tools.pairing import Pairing
from tensorkiln.tools.rounding import run_with_noise
from tensorkiln.tools.runners import Model, Runner
from tensorkiln.tools.runtimes import Arrays, Refusal

# Between two implementations of one quantized model, and between one and its float source.
QUANTIZED_TOLERANCE, LOSSY_TOLERANCE = 3e-2, 1e-1
_NOISY_RUNS = 3
# No further run would raise a limit by this factor.
_HOPELESS = 30

# The field of `Output` that has one model's names, and how far each output moved in a second run.
Spread = tuple[str, dict[str, Gap]]


@dataclass(frozen=True)
class Output:
    """`error` is a `distance`, and `rms` the norm of the difference over that of the output.

    `rounding` is how far rounding alone moves it, where that had to be measured. A `blank` one
    has no finite element, so that its agreement shows little.
    """

    name: str
    other: str
    type: str
    other_type: str
    exact: bool
    error: float
    rms: float | None
    limit: float
    gap: Gap
    random: bool
    mismatched: bool
    blank: bool
    rounding: float | None = None

    @property
    def agrees(self) -> bool:
        return not self.mismatched and (self.random or self.error <= self.limit)

    @property
    def problem(self) -> str:
        if self.mismatched:
            return f"the output {self.name!r} is {self.other_type}, not {self.type}"
        amount = f" by {self.error:.2g} of its largest magnitude" if self.error < math.inf else ""
        amount = f" in {100 * self.error:.3g}% of its elements" if self.exact else amount
        return f"the output {self.name!r} differs{amount}"


@dataclass(frozen=True)
class Verdict:
    """On one set of inputs. `failure` tells why there is nothing to compare."""

    inputs: Arrays
    outputs: list[Output] = field(default_factory=list)
    failure: str | None = None

    @property
    def problem(self) -> str | None:
        return self.failure or next((x.problem for x in self.outputs if not x.agrees), None)

    @property
    def error(self) -> float:
        return max((x.error for x in self.outputs if not x.random), default=0.0)

    @property
    def blanks(self) -> list[str]:
        return [x.name for x in self.outputs if x.blank and x.agrees]


def blank_note(names: Sequence[str]) -> str:
    return (
        f"these inputs leave {quoted(names)} empty or with no finite number, which shows little: "
        "give others with --input"
    )


class Judge:
    """Holds `actual` against `expected`. A `tolerance` takes the place of every allowance."""

    def __init__(
        self,
        expected: Runner,
        actual: Runner,
        trials: Sequence[Arrays],
        pairing: Pairing | None = None,
        tolerance: float | None = None,
    ) -> None:
        self.expected, self.actual, self.trials = expected, actual, trials
        self.tolerance = tolerance
        self.pairing = pairing or Pairing(expected.model, actual.model)
        first, second = expected.model, actual.model
        # Until it has its inputs, a pending model does not show which ops it has.
        with contextlib.suppress(KilnError):
            if first.module.pending:
                first = first.settled(trials[0])
        with contextlib.suppress(KilnError):
            if second.module.pending:
                second = second.settled(self.pairing.for_second(trials[0]))
        self.first, self.second = first, second
        self.quantized = first.is_quantized or second.is_quantized
        self.lossy = first.is_quantized != second.is_quantized and not self.pairing.strict
        halves = [LEAST_TOLERANCE[name] for name in first.halves | second.halves]
        rounded = LOSSY_TOLERANCE if self.lossy else QUANTIZED_TOLERANCE * self.quantized
        self.limit = max(TOLERANCE, rounded, *halves) if tolerance is None else tolerance

    def verdict(self) -> Verdict:
        """That of the first inputs on which the two differ, or else of the closest call."""
        verdicts = []
        for inputs in self.trials:
            verdicts.append(self._verdict(inputs))
            if verdicts[-1].problem:
                return verdicts[-1]
        return max(verdicts, key=lambda verdict: (-len(verdict.blanks), verdict.error))

    def _verdict(self, inputs: Arrays) -> Verdict:
        expected = flattened(self.expected.run(inputs))
        try:
            actual = flattened(self.actual.run(self.pairing.for_second(inputs)))
        except Refusal:
            raise
        except KilnError as error:
            return Verdict(inputs, failure=f"{self.actual.title} fails: {error}")
        outputs = list(self._outputs(expected, actual))
        if self.tolerance is None and self.quantized:
            outputs = _widened(outputs, self._other_modes(inputs), 2)
        if self.tolerance is None and not all(x.agrees for x in outputs):
            progress.report("Measuring the effect of rounding")
            measured, spreads = outputs, []
            for spread in self._noisy_runs(inputs):
                spreads.append(spread)
                outputs = _widened(measured, spreads, 3, noted=True)
                if not any(map(_may_yet_agree, outputs)):
                    break
        return Verdict(inputs, outputs, self.pairing.unpaired(expected, actual))

    def _outputs(self, expected: Arrays, actual: Arrays) -> Iterator[Output]:
        first, second = self.first, self.second
        pairs = self.pairing.outputs(expected, actual)
        for name in expected:
            if (other := pairs.get(name, name)) not in actual:
                continue
            ours, theirs = (
                x.dtype.name + format_shape(x.shape) for x in (expected[name], actual[other])
            )
            wanted, given = self.pairing.aligned(name, other, expected, actual)
            same_kind = self.pairing.strict or self.expected.model is self.actual.model
            mismatched = wanted.shape != given.shape or (same_kind and wanted.dtype != given.dtype)
            wanted, given = map(self._numbers, (wanted, given))
            exact = not (is_float(wanted.dtype) or is_float(given.dtype))
            limit = self.limit * (self.lossy or not exact)
            if self.tolerance is None:
                limit = max(limit, LEAST_TOLERANCE.get(expected[name].dtype.name, 0))
            grid = second.grids.get(other) or first.grids.get(name)
            if grid and self.tolerance is None and wanted.size:
                # A rounding may fall either way, however few steps the output spans.
                step = (
                    1 if wanted.dtype == F64 and expected[name].dtype.kind in "iu" else grid.scale
                )
                limit += step / max(float(np.abs(wanted).max()), step)
            rms = None if exact or mismatched else norm_error({"": wanted.astype(F64)}, {"": given})
            yield Output(
                *(name, other, ours, theirs, exact, distance(given, wanted), rms, limit),
                gap=gap(given, wanted),
                random=_are_random((first, name), (second, other)),
                mismatched=mismatched,
                blank=not np.isfinite(wanted).any(),
            )

    def _numbers(self, array: Array) -> Array:
        """In a quantized model, integers of 8 and 16 bits stand for real numbers."""
        is_scaled = self.quantized and array.dtype.kind in "iu" and array.itemsize <= 2
        return array.astype(F64) if is_scaled else array

    def _other_modes(self, inputs: Arrays) -> Iterator[Spread]:
        theirs = self.pairing.for_second(inputs)
        for runner, model, given, side in (
            (self.expected, self.first, inputs, "name"),
            (self.actual, self.second, theirs, "other"),
        ):
            with contextlib.suppress(Refusal):
                if model.is_quantized and (second := runner.in_other_mode(given)):
                    gaps = self._gaps(second, runner.run(given))
                    yield side, {name: x for name, x in gaps.items() if x.rest < math.inf}

    def _noisy_runs(self, inputs: Arrays) -> Iterator[Spread]:
        """A fault of the second model must not excuse itself, so only the first is run."""
        with contextlib.suppress(KilnError):
            module = self.expected.model.settled(inputs).module
            first = run_with_noise(module, inputs, 0)
            for seed in range(_NOISY_RUNS):
                gaps = self._gaps(run_with_noise(module, inputs, seed + 1), first)
                yield "name", {n: x for n, x in gaps.items() if not self.first.is_random(n)}

    def _gaps(self, actual: Arrays, expected: Arrays) -> dict[str, Gap]:
        given = flattened(actual)
        return {
            name: gap(self._numbers(given[name]), self._numbers(wanted))
            for name, wanted in flattened(expected).items()
            if name in given
        }

    def first_difference(self, verdict: Verdict) -> divergence.Place | None:
        progress.report("Looking for the first tensor that differs")
        with contextlib.suppress(KilnError):
            return divergence.first_difference(
                self.expected.model.settled(verdict.inputs).module,
                verdict.inputs,
                [x.name for x in verdict.outputs if not x.agrees],
                self.actual.inner_tensors(self.pairing.for_second(verdict.inputs)),
                self.limit,
                coarse=self.quantized,
            )
        return None


def _are_random(*outputs: tuple[Model, str]) -> bool:
    """In both models. One with ops that are not known here is taken to be like the other."""
    drawn = [model.is_random(name) for model, name in outputs if not model.module.pending]
    return bool(drawn) and all(drawn)


def _may_yet_agree(output: Output) -> bool:
    is_close = output.exact or output.mismatched or output.gap.rest <= _HOPELESS * output.limit
    return is_close and not output.agrees


def _widened(
    outputs: Sequence[Output],
    spreads: Iterable[Spread],
    factor: float,
    *,
    noted: bool = False,
) -> list[Output]:
    """With `factor` times the largest spread of each added to its limit."""
    found, widened = list(spreads), []
    for output in outputs:
        gaps = [by_name.get(getattr(output, side), Gap()) for side, by_name in found]
        if not gaps or (noted and output.agrees):
            widened.append(output)
            continue
        flipped, spread = map(max, zip(*gaps, strict=True))
        # Where rounding alone makes some NaN, as in the root of a difference, the rest still count.
        is_excused = 0 < output.gap.flipped <= factor * flipped and output.gap.flipped < 1
        # Where rounding alone changes a shape, as in a detector, no shape is the right one.
        dtypes = {type.partition("[")[0] for type in (output.type, output.other_type)}
        shape_is_open = spread == math.inf and len(dtypes) == 1
        widened.append(
            replace(
                output,
                error=output.gap.rest if is_excused else output.error,
                limit=output.limit + factor * spread,
                rounding=spread if noted else None,
                mismatched=output.mismatched and not shape_is_open,
            )
        )
    return widened
