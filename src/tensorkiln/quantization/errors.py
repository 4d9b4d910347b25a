"""How much error each site adds, and undoing the worst until a budget holds."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln import progress
from tensorkiln.errors import KilnError
from tensorkiln.ir import Module, TensorType, Value
from tensorkiln.ir.traverse import remove_dead_ops
from tensorkiln.ir.types import BOOL, F32, F64, FLOATS, flattened
from tensorkiln.ops import Builder
from tensorkiln.passes.simplify import simplify
from tensorkiln.quantization.batches import Batch, Batches, Inputs, Run, Runtime, blaming
from tensorkiln.quantization.options import Metric, Outputs
from tensorkiln.quantization.sites import FLOAT, Choice, Copies, Site, copy_with, quantized

# Each site costs a run for each of these batches.
_BATCHES_FOR_SITES = 4
_SWITCHES = "quantized sites"


def norm_error(expected: Outputs, actual: Outputs) -> float:
    """Of the worst output: the error's norm over the output's, or the share of wrong integers."""
    worst = 0.0
    for name, wanted in expected.items():
        given = actual.get(name)
        if given is None or given.shape != wanted.shape:
            error = 1.0
        elif wanted.dtype not in FLOATS:
            error = float((given != wanted).sum()) / max(wanted.size, 1)
        else:
            finite = np.isfinite(wanted)
            exact, rounded = wanted[finite].astype(F64), given[finite].astype(F64)
            error = float(np.linalg.norm(rounded - exact) / (np.linalg.norm(exact) or 1))
        worst = max(worst, math.inf if math.isnan(error) else error)
    return worst


def _outputs(program: Run, batch: Batch, extra: Inputs | None = None) -> Inputs:
    with blaming(batch.label):
        return flattened(program.run(batch.inputs | (extra or {})))


class Judge:
    """Compares modules with the float one, whose outputs it keeps in `answers`."""

    def __init__(
        self,
        source: Module,
        batches: Batches,
        most: int | None,
        answers: Batches,
        metric: Metric | None,
        runtime: Runtime,
    ) -> None:
        self.batches, self.answers, self.runtime = batches, answers, runtime
        self.metric, self.positions = metric or norm_error, batches.spread(most)
        program = runtime.compile(source)
        for done, position in enumerate(self.positions):
            progress.report("Running the float model", done / len(self.positions))
            answers.add(Batch("", _outputs(program, batches[position])))

    def error(self, module: Module) -> float:
        program, total = self.runtime.compile(module), 0.0
        for done, position in enumerate(self.positions):
            progress.report("Measuring the error", done / len(self.positions))
            actual = _outputs(program, self.batches[position])
            error = self.metric(self.answers[done].inputs, actual)
            try:
                total += float(error)
            except (TypeError, ValueError):
                raise KilnError(f"metric must give one number, not {error!r}") from None
        return total / len(self.positions)


class SiteError(NamedTuple):
    """With all other sites in float: the error of the site's result, and of the model's outputs."""

    own: float | None
    output: float


def _switchable(module: Module, sites: Sequence[Site]) -> tuple[Module, list[Site]]:
    """A module whose first input says which sites are quantized, so that one compile serves.

    Its first output has the squared error and the squared norm of the sites that are listed.
    """
    switches = Value(TensorType(BOOL, (len(sites),)), None, _SWITCHES)
    places, outermost = {site: at for at, site in enumerate(sites)}, set(module.body.ops)
    norms: dict[Site, Value] = {}

    def replace(b: Builder, copies: Copies, site: Site) -> list[Value]:
        exact = [copies[x] for x in site.ops[-1].results]
        rounded = site.build(b, copies, site.precisions[0])
        if site.ops[-1] in outermost and exact[0].dtype == F32:
            terms = (b.sub(rounded[0], exact[0]), exact[0])
            norms[site] = b.stack([b.reduce("sum", b.mul(x, x), range(x.rank)) for x in terms], 0)
        switch = b.reshape(b.slice_axis(switches, 0, places[site], 1), ())
        return [b.select(switch, *pair) for pair in zip(rounded, exact, strict=True)]

    result = copy_with(module, sites, replace)
    b = Builder(result.body)
    b.region.params.insert(0, switches)
    b.region.results.insert(0, b.stack([*norms.values(), b.constant([0, 0], F32)], 0))
    result.input_names = [_SWITCHES, *module.input_names]
    result.output_names, result.reread = [_SWITCHES, *module.output_names], None
    remove_dead_ops(result.body)
    return result, list(norms)


def site_errors(
    module: Module, sites: Sequence[Site], batches: Batches, runtime: Runtime
) -> dict[Site, SiteError]:
    """Worst first. A site with effects cannot be run twice, so it is not measured."""
    leading = [site for site in sites if not site.leader]
    measured = [site for site in leading if not (site.ops[-1].effect or site.ops[-1].defines)]
    switchable, normed = _switchable(module, measured)
    program, chosen = runtime.compile(switchable), batches.spread(_BATCHES_FOR_SITES)

    def run(place: int) -> list[Inputs]:
        program.reset()
        switches = {_SWITCHES: np.arange(len(measured)) == place}
        return [_outputs(program, batches[position], switches) for position in chosen]

    expected = run(-1)
    norms = np.sum([outputs.pop(_SWITCHES) for outputs in expected], 0, F64)[:-1].tolist()
    own = {site: math.sqrt(a / (b or 1)) for site, (a, b) in zip(normed, norms, strict=True)}
    errors = dict.fromkeys(leading, SiteError(None, math.nan))
    for place, site in enumerate(measured):
        progress.report("Measuring each layer", place / len(measured))
        output = np.mean(list(map(norm_error, expected, run(place))))
        errors[site] = SiteError(own.get(site), float(output))
    return dict(sorted(errors.items(), key=lambda item: -np.nan_to_num(item[1].output)))


def _fewest(most: int, holds: Callable[[int], bool]) -> int:
    """The least count that holds, given that `most` does. The worst few usually decide."""
    low, high = 0, most
    while low < high:
        middle = min((low + high) // 2, 2 * low)
        low, high = (low, middle) if holds(middle) else (middle + 1, high)
    return high


def within_budget(
    module: Module, sites: Sequence[Site], worst: Sequence[Site], judge: Judge, budget: float
) -> tuple[Choice, float]:
    """As few sites in float as will do, and then as few at their finer precision."""
    errors: dict[tuple[str, ...], float] = {}

    def choice(floats: int, finer: int) -> Choice:
        refined = {site: site.precisions[-1] for site in worst[floats : floats + finer]}
        return dict.fromkeys(worst[:floats], FLOAT) | refined

    def error(floats: int, finer: int) -> float:
        chosen = choice(floats, finer)
        key = tuple(chosen.get(site, site.precisions[0]) for site in worst)
        if key not in errors:
            candidate = quantized(module, sites, chosen)
            simplify(candidate.body, recognise=False)
            errors[key] = judge.error(candidate)
        return errors[key]

    count = len(worst)
    floats = _fewest(count, lambda n: error(n, count) <= budget)
    finer = _fewest(count - floats, lambda n: error(floats, n) <= budget)
    if not error(floats, finer) <= budget:
        raise KilnError(
            f"max_error is {budget:g}, but the error is {error(floats, finer):.3g} even with every "
            "layer in float: allow more"
        )
    return choice(floats, finer), error(floats, finer)
