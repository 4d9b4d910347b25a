"""Writing a model, and keeping the file only if it answers as its source does."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorkiln import ops, pipeline, progress
from tensorkiln.errors import InputError, KilnError, RunError
from tensorkiln.ir import Array
from tensorkiln.pipeline import Graph
from tensorkiln.tools.compare import compare
from tensorkiln.tools.files import staged
from tensorkiln.tools.samples import sample_inputs


def convert(
    graph: Graph,
    path: Path,
    *,
    opset: int | None,
    inputs: Mapping[str, Array],
    tolerance: float | None,
) -> float | None:
    """Gives the largest error found, or None if values were not compared.

    A `tolerance` of None skips the check. Inputs that are not given are made up.
    """
    with staged(path) as draft:
        try:
            pipeline.save(graph, draft, opset=opset)
        except KilnError as error:
            raise KilnError(str(error).replace(str(draft), str(path))) from None
        if tolerance is None:
            return None
        progress.report("Checking")
        return _check(graph, draft, inputs, tolerance)


def _trials(graph: Graph, given: Mapping[str, Array]) -> list[dict[str, Any]]:
    """A second size shows that dynamic dimensions have stayed so."""
    missing = [spec for spec in graph.inputs if spec.name not in given]
    trials = [sample_inputs(missing, varied=True) | dict(given)]
    if not given and any(isinstance(size, str) for spec in missing for size in spec.shape or ()):
        trials.append(sample_inputs(missing, batch=2, length=64))
    return trials


def _check(graph: Graph, draft: Path, given: Mapping[str, Array], tolerance: float) -> float | None:
    # The reference back end runs each graph as it was read, so no pass takes part in its own check.
    source = pipeline.compile(graph, backend="reference")
    written = pipeline.compile(draft, backend="reference")
    random = any(op.kind.effect and op.kind is not ops.custom for op in graph._module.body.walk())
    errors, refusals = [], []
    for inputs in _trials(graph, given):
        try:
            expected = source.run(inputs)
        except (InputError, RunError) as error:
            refusals.append(error)
            continue
        error_found, problem = compare(
            written.run(inputs), expected, math.inf if random else tolerance
        )
        if problem:
            raise KilnError(
                f"the converted model does not agree with its source, so it was not kept: "
                f"{problem}. --tolerance sets the limit, and --no-check skips the check"
            )
        errors.append(error_found)
    if not errors:
        raise KilnError(
            f"cannot check the result, as the source fails on {'these' if given else 'made-up'} "
            f"inputs: {refusals[0]}. Give inputs that work with --input, or use --no-check"
        )
    return None if random else max(errors)
