"""`kiln inspect`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from tensorkiln import pipeline
from tensorkiln.cli import display, options as o
from tensorkiln.formats.sources import local_path
from tensorkiln.formats.staging import check_target, staged
from tensorkiln.tools import files


def inspect(
    model: o.Model,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write a page with the graph, times and errors."),
    ] = None,
    compile: Annotated[
        bool, typer.Option(help="Compile and run it, for its FLOPs and workspace.")
    ] = True,
    target: o.Target = None,
    channels_last: o.ChannelsLast = False,
    inputs: o.Inputs = None,
    shape: o.ShapeTexts = None,
    signature: o.Signature = None,
    cut_from: o.CutInputs = None,
    cut_to: o.CutOutputs = None,
    trust_code: o.TrustCode = False,
    threads: o.Threads = None,
    plugin: o.Plugins = None,
    white: o.White = 1.0,
    mean: o.Mean = "0",
    std: o.Std = "1",
    bgr: o.Bgr = False,
    json: o.Json = False,
) -> None:
    """Show a model's signature, ops and costs, and what is native or a target rejects."""
    from tensorkiln.cli.model_report import print_model
    from tensorkiln.formats.export import Request
    from tensorkiln.tools import inspection
    from tensorkiln.tools.runners import Model, Native

    shapes, recipe = o.parse_shapes(shape), o.parse_recipe(white, mean, std, bgr)
    selection = pipeline.Selection(signature, cut_from, cut_to, trust_code)
    if channels_last and target is None:
        raise typer.BadParameter("it needs --target", param_hint="--channels-last")
    if html:
        check_target(html := html.expanduser(), [".html", ".htm"])
    request = Request(channels_last=channels_last, target=target)
    request.profile()
    o.load_plugins(plugin)
    with display.showing_progress():
        loaded = Model.load(local_path(model), selection, shapes)
        given, notes = files.read_inputs(inputs or (), loaded.graph.inputs, recipe)
        report = {"model": model, **inspection.describe(loaded, shapes, request)}
        native = Native(loaded, threads)
        measured, used = inspection.measure(native, given) if compile else ({}, None)
        report |= measured
        if html:
            from tensorkiln.tools import page

            text = page.render(display.for_json({"report": report, **page.contents(native, used)}))
            with staged(html) as draft:
                draft.write_bytes(text.encode())
            report["html"] = str(html)
    for note in notes:
        display.note(note)
    display.print_json(report) if json else print_model(report)
    if html and not json:
        print(f"\nWrote {html}.")
