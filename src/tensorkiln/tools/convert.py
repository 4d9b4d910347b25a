"""Writing a model, and keeping the file only if it answers as its source does."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tensorkiln import ops, pipeline, progress
from tensorkiln.errors import InputError, KilnError, RunError
from tensorkiln.ir import Array
from tensorkiln.pipeline import Graph
from tensorkiln.tools.compare import compare
from tensorkiln.tools.files import staged
from tensorkiln.tools.samples import run_on_samples


class Verdict(NamedTuple):
    """`error` is the largest found, if values were compared. `caveat` says why they were not."""

    error: float | None = None
    caveat: str | None = None


def convert(
    graph: Graph,
    path: Path,
    *,
    opset: int | None,
    inputs: Mapping[str, Array],
    tolerance: float | None,
) -> Verdict:
    """A `tolerance` of None skips the check. Inputs that are not given are made up."""
    with staged(path) as draft:
        try:
            pipeline.save(graph, draft, opset=opset)
        except KilnError as error:
            raise KilnError(str(error).replace(str(draft), str(path))) from None
        if tolerance is None:
            return Verdict()
        progress.report("Checking")
        return _check(graph, draft, inputs, tolerance)


def _check(graph: Graph, draft: Path, given: Mapping[str, Array], tolerance: float) -> Verdict:
    # The reference back end runs each graph as it was read, so no pass takes part in its own check.
    source = pipeline.compile(graph, backend="reference")
    written = pipeline.compile(draft, backend="reference")
    random = any(op.kind.effect and op.kind is not ops.custom for op in graph._module.body.walk())
    # A second size shows that open sizes have stayed so.
    is_open = any(isinstance(size, str) for spec in graph.inputs for size in spec.shape or ())
    errors, refusals = [], []
    for batch, length in [(1, 128), (2, 64)] if is_open and not given else [(1, 128)]:
        try:
            inputs, expected = run_on_samples(
                source, given, batch=batch, length=length, varied=batch == 1
            )
        except (InputError, RunError) as refusal:
            if given:
                raise
            refusals.append(refusal)
            continue
        error, problem = compare(written.run(inputs), expected, math.inf if random else tolerance)
        if problem:
            raise KilnError(
                f"the converted model does not agree with its source, so it was not kept: "
                f"{problem}. --tolerance sets the limit, and --no-check skips the check"
            )
        errors.append(error)
    if not errors:
        return Verdict(caveat=f"the source refuses made-up inputs ({refusals[0]}): give --input")
    if random:
        return Verdict(caveat="it draws random numbers, so only its outputs' types were compared")
    return Verdict(max(errors))
