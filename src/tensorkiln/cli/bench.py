"""`kiln bench`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from tensorkiln import pipeline
from tensorkiln.backends.cpu.system import physical_cores
from tensorkiln.cli import display, options as o
from tensorkiln.formats.sources import local_path
from tensorkiln.ir.types import format_shape

_LATENCY = "{median_ms:.4g} ms (80% of {runs} runs took {p10_ms:.4g} to {p90_ms:.4g})"


def bench(
    model: o.Model,
    inputs: o.Inputs = None,
    shape: o.ShapeTexts = None,
    signature: o.Signature = None,
    cut_from: o.CutInputs = None,
    cut_to: o.CutOutputs = None,
    trust_code: o.TrustCode = False,
    threads: o.Threads = None,
    backend: o.Backend = None,
    replicas: o.Replicas = None,
    precision: o.Precision = o.PrecisionName.float32,
    seconds: Annotated[
        float, typer.Option(min=0, callback=o.finite, help="How long to time each engine.")
    ] = 2.0,
    profile: Annotated[bool, typer.Option("--profile", help="Time each kernel too.")] = False,
    against: Annotated[
        list[str] | None,
        typer.Option(metavar="PEER", help="onnxruntime, openvino, litert, or all that fit."),
    ] = None,
    plugin: o.Plugins = None,
    white: o.White = 1.0,
    mean: o.Mean = "0",
    std: o.Std = "1",
    bgr: o.Bgr = False,
    json: o.Json = False,
) -> None:
    """Time a model. Inputs that are not given are made up."""
    from tensorkiln.tools import bench as tool
    from tensorkiln.tools.engines import PEERS, TFLITE_PEERS, Setup

    shapes, recipe = o.parse_shapes(shape), o.parse_recipe(white, mean, std, bgr)
    selection = pipeline.Selection(signature, cut_from, cut_to, trust_code)
    names = [name.strip().lower() for text in against or () for name in text.split(",")]
    if unknown := set(names) - {*PEERS, *TFLITE_PEERS, "all"}:
        message = f"{min(unknown)!r} is not one of {', '.join(PEERS + TFLITE_PEERS)}, all"
        raise typer.BadParameter(message, param_hint="--against")
    path = local_path(model)
    peers = tool.installed_peers(names, path)
    if peers and selection.cuts:
        message = "peers run whole models: leave out --from and --to"
        raise typer.BadParameter(message, param_hint="--against")
    plugins = o.load_plugins(plugin)
    threads = threads or physical_cores()
    devices: dict[str, Any] = {"backend": o.chosen_backend(backend, replicas), "replicas": replicas}
    setup = Setup(path, threads, shapes, precision.value, plugins, selection=selection, **devices)
    with display.showing_progress():
        report = tool.bench(setup, inputs or (), recipe, seconds, peers, by_kernel=profile)
    report = {"model": model, **report}
    display.print_json(report) if json else _print_report(report)


def _print_report(report: Mapping[str, Any]) -> None:
    shapes = ", ".join(name + format_shape(shape) for name, shape in report["inputs"].items())
    engine, rate = "{processor}, threads: {threads}", "{gflops:.1f} GFLOP/s"
    if report["backend"] == "cpu":
        rate += ", {share_of_peak:.0%} of {peak_gflops:.0f}"
    else:
        engine = "{backend}, replicas: {replicas}"
    rows = [
        ["model", report["model"]],
        ["inputs", shapes or "none"],
        ["processor", (engine + ", {precision}").format(**report)],
        ["compile", f"{report['compile_seconds']:.2f} s"],
        ["host ops", str(len(report["host_ops"]))],
        ["latency", _LATENCY.format(**report)],
    ]
    # Only native kernels count their work.
    if report["gflops"]:
        rows.append(["rate", rate.format(**report)])
    for name, peer in report["peers"].items():
        if "failure" in peer:
            rows.append([name, f"cannot run this model: {peer['failure']}"])
            continue
        rows.append(
            [name, f"{_LATENCY.format(**peer)}; tensorkiln is {peer['ratio']:.2f}x as fast"]
        )
        if peer["disagreement"]:
            display.note(f"warning: compared with {name}, {peer['disagreement']}")
    display.print_table(rows, "<<")
    if kernels := report.get("kernels"):
        print()
        cells = ["{ms:.4f}", "{share:.1%}", "{gflops:.1f}", "{kind}", "{kernel}", "{layer}"]
        table = [[cell.format(**kernel) for cell in cells] for kernel in kernels]
        display.print_table(
            [["ms", "share", "GFLOP/s", "kind", "kernel", "layer"], *table], ">>><<<"
        )
