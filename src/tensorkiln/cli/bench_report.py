"""How `kiln bench` prints its report."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorkiln.cli.display import note, print_table
from tensorkiln.ir.types import format_shape

_LATENCY = "{median_ms:.4g} ms (80% of {runs} runs took {p10_ms:.4g} to {p90_ms:.4g})"


def print_report(report: Mapping[str, Any]) -> None:
    shapes = ", ".join(name + format_shape(shape) for name, shape in report["inputs"].items())
    rows = [
        ["model", report["model"]],
        ["inputs", shapes or "none"],
        ["processor", "{processor}, threads: {threads}, {precision}".format(**report)],
        ["compile", f"{report['compile_seconds']:.2f} s"],
        ["host ops", str(len(report["host_ops"]))],
        ["latency", _LATENCY.format(**report)],
        ["rate", "{gflops:.1f} GFLOP/s, {share_of_peak:.0%} of {peak_gflops:.0f}".format(**report)],
    ]
    for name, peer in report["peers"].items():
        if "failure" in peer:
            rows.append([name, f"cannot run this model: {peer['failure']}"])
            continue
        rows.append(
            [name, f"{_LATENCY.format(**peer)}; tensorkiln is {peer['ratio']:.2f}x as fast"]
        )
        if peer["disagreement"]:
            note(f"warning: compared with {name}, {peer['disagreement']}")
    print_table(rows, "<<")
    if kernels := report.get("kernels"):
        print()
        cells = ["{ms:.4f}", "{share:.1%}", "{gflops:.1f}", "{kind}", "{kernel}", "{layer}"]
        table = [[cell.format(**kernel) for cell in cells] for kernel in kernels]
        print_table([["ms", "share", "GFLOP/s", "kind", "kernel", "layer"], *table], ">>><<<")
