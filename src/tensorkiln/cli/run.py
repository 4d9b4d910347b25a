"""`kiln run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from tensorkiln import pipeline
from tensorkiln.cli import display, options as o
from tensorkiln.errors import KilnError
from tensorkiln.formats.staging import check_target
from tensorkiln.ir import Array
from tensorkiln.ir.types import F64, flattened, format_shape
from tensorkiln.tools import files
from tensorkiln.tools.programs import compile_model

_VALUES_SHOWN = 16


def run(
    model: o.Model,
    inputs: o.Inputs = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="An .npz or .npy to write."),
    ] = None,
    shape: o.ShapeTexts = None,
    signature: o.Signature = None,
    cut_from: o.CutInputs = None,
    cut_to: o.CutOutputs = None,
    trust_code: o.TrustCode = False,
    threads: o.Threads = None,
    backend: o.Backend = None,
    replicas: o.Replicas = None,
    precision: o.Precision = o.PrecisionName.float32,
    plugin: o.Plugins = None,
    white: o.White = 1.0,
    mean: o.Mean = "0",
    std: o.Std = "1",
    bgr: o.Bgr = False,
    json: o.Json = False,
) -> None:
    """Compile a model and run it once."""
    shapes, recipe = o.parse_shapes(shape), o.parse_recipe(white, mean, std, bgr)
    selection = pipeline.Selection(signature, cut_from, cut_to, trust_code)
    if output:
        check_target(output := output.expanduser(), [".npz", ".npy"])
    o.load_plugins(plugin)
    with display.showing_progress():
        program = compile_model(
            model,
            selection,
            shapes,
            replicas,
            backend=o.chosen_backend(backend, replicas),
            threads=threads,
            precision=precision.value,
        )
        if program.inputs and not inputs:
            wanted = ", ".join(map(str, program.inputs))
            raise KilnError(f"give the inputs with --input FILE.npz or --input NAME=FILE: {wanted}")
        arrays, notes = files.read_inputs(inputs or (), program.inputs, recipe)
        results = program.run(arrays)
    if output:
        files.write_outputs(output, results)
    for note in notes:
        display.note(note)
    summaries = [_summary(name, array) for name, array in flattened(results).items()]
    if json:
        file = output and str(output)
        display.print_json({"outputs": summaries, "host_ops": program.host_ops, "file": file})
    else:
        display.print_table([_summary_row(summary) for summary in summaries], "<<<")


def _summary(name: str, array: Array) -> dict[str, Any]:
    summary: dict[str, Any] = {"name": name, "dtype": array.dtype.name, "shape": array.shape}
    values = array if array.dtype.kind in "iub" else array.astype(F64)
    if array.size:
        with np.errstate(all="ignore"):
            summary["min"], summary["max"] = values.min().item(), values.max().item()
            summary["mean"] = values.mean().item()
        summary["argmax"] = [int(at) for at in np.unravel_index(values.argmax(), array.shape)]
    if array.size <= _VALUES_SHOWN:
        summary["values"] = values.tolist()
    return summary


def _summary_row(summary: dict[str, Any]) -> list[str]:
    if "values" in summary:
        flat = np.ravel(summary["values"]).tolist()
        contents = " ".join(
            f"{item:.6g}" if isinstance(item, float) else str(item) for item in flat
        )
    else:
        contents = "min {min:.6g}, mean {mean:.6g}, max {max:.6g} at {argmax}".format(**summary)
    return [summary["name"], summary["dtype"] + format_shape(summary["shape"]), contents]
