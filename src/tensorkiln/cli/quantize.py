"""`kiln quantize`."""

from __future__ import annotations

import enum
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from tensorkiln import pipeline
from tensorkiln.cli import display, options as o
from tensorkiln.formats.sources import local_path
from tensorkiln.formats.staging import check_target, staged

_LAYERS_SHOWN = 5

Mode = enum.StrEnum("Mode", "static dynamic weights float16")
Activations = enum.StrEnum("Activations", "int8 int16")
Weights = enum.StrEnum("Weights", "int8 int4")
Method = enum.StrEnum("Method", "least_error minmax percentile")
Ends = enum.StrEnum("Ends", "int8 uint8 int16")


def _layers(verb: str) -> Any:
    return typer.Option(metavar="NAME|OP|REGEX", help=f"{verb} these layers. May be repeated.")


def _file(text: str) -> Any:
    return typer.Option(metavar="FILE", help=text)


def quantize(
    model: o.Model,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The .onnx or .tflite to write.")
    ],
    calibration: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Typical inputs: images or .npz files.")
    ] = None,
    mode: Annotated[
        Mode | None, typer.Option(help="By default static, or dynamic if nothing gives ranges.")
    ] = None,
    samples: Annotated[int | None, typer.Option(min=1, help="Use only this many files.")] = None,
    activations: Annotated[Activations, typer.Option(help="In static mode.")] = Activations.int8,
    weights: Annotated[Weights, typer.Option(help="In weights mode.")] = Weights.int8,
    block_size: Annotated[int, typer.Option(min=2, help="Weights to each int4 scale.")] = 32,
    min_elements: Annotated[int, typer.Option(min=0, help="Fewer weights stay float.")] = 1024,
    method: Annotated[Method, typer.Option(help="How to choose ranges.")] = Method.least_error,
    percentile: Annotated[float, typer.Option(min=50, max=100, help="For that method.")] = 99.999,
    refine: Annotated[
        bool, typer.Option(help="Equalise channels, and compensate for the weights' errors.")
    ] = True,
    include: Annotated[list[str] | None, _layers("Quantize only")] = None,
    exclude: Annotated[list[str] | None, _layers("Leave in float")] = None,
    io: Annotated[Ends | None, typer.Option(help="Integer inputs and outputs.")] = None,
    max_error: Annotated[
        float | None,
        typer.Option(min=0, callback=o.finite, help="Undo the worst layers down to this error."),
    ] = None,
    statistics: Annotated[Path | None, _file("Read ranges from this JSON file.")] = None,
    save_statistics: Annotated[Path | None, _file("Write the ranges as JSON.")] = None,
    report: Annotated[Path | None, _file("Write the error that each layer adds, as JSON.")] = None,
    opset: Annotated[int | None, typer.Option(help="The ONNX opset to write.")] = None,
    channels_last: o.ChannelsLast = False,
    target: o.Target = None,
    shape: o.ShapeTexts = None,
    signature: o.Signature = None,
    cut_from: o.CutInputs = None,
    cut_to: o.CutOutputs = None,
    trust_code: o.TrustCode = False,
    plugin: o.Plugins = None,
    size: Annotated[
        str | None, typer.Option(metavar="HxW", help="For images: resize them to this.")
    ] = None,
    white: o.White = 1.0,
    mean: o.Mean = "0",
    std: o.Std = "1",
    bgr: o.Bgr = False,
    json: o.Json = False,
) -> None:
    """Quantize a model and write it. Tells how much smaller it is, and how far off."""
    from tensorkiln.formats.export import SUFFIXES, Request
    from tensorkiln.quantization.options import Options
    from tensorkiln.tools.calibration import CalibrationFiles
    from tensorkiln.tools.costs import stored_bytes
    from tensorkiln.tools.layer_errors import error_on_made_up_inputs
    from tensorkiln.transforms import quantize as transform

    shapes, recipe = o.parse_shapes(shape), o.parse_recipe(white, mean, std, bgr)
    image_size = _parse_size(size)
    check_target(output := output.expanduser(), SUFFIXES)
    request = Request(opset, channels_last, target=target)
    request.check(output)
    report = transform.json_target("--report", report)
    files = CalibrationFiles(calibration.expanduser(), samples) if calibration else None
    o.load_plugins(plugin)
    with display.showing_progress(), staged(output) as draft:
        source = local_path(model)
        graph = pipeline.Selection(signature, cut_from, cut_to, trust_code).load(source, shapes)
        has_ranges = files or statistics or transform.has_trained_ranges(graph)
        options = Options(
            mode=mode.value if mode else "static" if has_ranges else "dynamic",
            activations=activations.value,
            weights=weights.value,
            block_size=block_size,
            min_elements=min_elements,
            method=method.value,
            percentile=percentile,
            refine=refine,
            include=include or (),
            exclude=exclude or (),
            io=io and io.value,
            max_error=max_error,
            statistics=statistics and statistics.expanduser(),
            save_statistics=transform.json_target("--save-statistics", save_statistics),
        )
        batches = files.batches(graph.inputs, recipe, image_size) if files else None
        result = transform.quantize_with(
            graph, batches, options, measure=True, by_layer=bool(report)
        )
        small = pipeline.Graph(result.module)
        pipeline.export(small, draft, request)
        if files is None and not io:
            result.report["error"] = error_on_made_up_inputs(graph, small)
        transform.write_findings(result, options, report)
        written = sum(path.stat().st_size for path in draft.parent.iterdir())
        # The output may be about to replace the source.
        source_bytes = stored_bytes(source)
    for note in files.notes if files else ():
        display.note(note)
    summary = {
        "file": str(output),
        "bytes": written,
        "source_bytes": source_bytes,
        "calibration_files": len(files.paths) if files else 0,
        **result.report,
    }
    display.print_json(summary) if json else _print_summary(summary)


def _parse_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*([1-9]\d{0,4})\s*(?:[xX,*\u00d7]\s*([1-9]\d{0,4})\s*)?", text)
    if match is None:
        raise typer.BadParameter(f"{text!r} is not like 224 or 480x640", param_hint="--size")
    return int(match[1]), int(match[2] or match[1])


def _print_summary(summary: dict[str, Any]) -> None:
    after, before = summary["bytes"], summary["source_bytes"]
    print(
        f"Wrote {summary['file']}: {display.byte_size(after)}, "
        f"{after / before:.1%} of the source's {display.byte_size(before)}."
    )
    counts = ", ".join(f"{count} {name}" for name, count in summary["precisions"].items())
    print(f"Mode {summary['mode']}. Layers: {counts or 'none could be quantized'}.")
    if summary["error"] is not None:
        data = "the calibration data" if summary["calibration_files"] else "made-up inputs"
        print(f"The outputs' relative error is {summary['error']:.2%} on {data}.")
    for side in ("inputs", "outputs"):
        for name, grid in summary.get(side, {}).items():
            print("{}: {dtype}, scale {scale:.9g}, zero point {zero_point}".format(name, **grid))
    if measured := [layer for layer in summary["layers"] if layer["output_error"] is not None]:
        print("The layers that add most error:")
        rows = [
            [f"  {layer['name']}", layer["op"], layer["precision"], f"{layer['output_error']:.2%}"]
            for layer in measured[:_LAYERS_SHOWN]
        ]
        display.print_table(rows, "<<<>")
