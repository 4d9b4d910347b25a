"""Saves ONNX models as StableHLO, reads them back, and compares them with ONNX Runtime.

python -m benchmarks.stablehlo [--zoo FOLDER] [--folder FOLDER] [--xla] [NAME ...]
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import tensorkiln as tk
from benchmarks import cases
from benchmarks.report import cell, print_table
from tensorkiln.tools.compare import compare
from tensorkiln.tools.plugins import load_plugin
from tensorkiln.tools.runtimes.xla import execute


def expected_of(case, graph):
    """ONNX Runtime refuses ops that ONNX has dropped. There the source graph is the measure."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(case.path, options)
    except Exception:
        return tk.compile(graph, threads=1).run(case.inputs), "tensorkiln"
    names = [spec.name for spec in graph.outputs]
    return dict(zip(names, session.run(names, case.inputs), strict=True)), "onnxruntime"


def round_trip(case, path, xla):
    graph = tk.load(case.path)
    expected, oracle = expected_of(case, graph)
    start = time.perf_counter()
    tk.save(graph, path)
    saved = time.perf_counter()
    back = tk.load(path)
    row = {"name": case.name, "against": oracle, "megabytes": path.stat().st_size / 1e6}
    row |= {"save": saved - start, "load": time.perf_counter() - saved}
    results = {"read back": tk.compile(back, threads=1).run(case.inputs)}
    if xla:
        arrays = execute(path.read_bytes(), [case.inputs[spec.name] for spec in graph.inputs])
        results["xla"] = dict(zip(expected, arrays, strict=True))
    found = {name: compare(given, expected, case.tolerance) for name, given in results.items()}
    problems = [f"{name}: {x.problem}" for name, x in found.items() if x.problem]
    problems += ["the inputs differ"] * (back.inputs != graph.inputs)
    return row | {"errors": {name: x.error for name, x in found.items()}, "problems": problems}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="the models to check; all by default")
    parser.add_argument("--zoo", type=Path, help="the folder that holds the zoo")
    parser.add_argument("--folder", type=Path, help="ONNX models with an index.json")
    parser.add_argument("--xla", action="store_true", help="also compile and run each file in XLA")
    options = parser.parse_args()
    load_plugin(cases.LEGACY_OPS)
    given = cases.indexed(options.folder.resolve()) if options.folder else {}
    chosen = [cases.Case(path, inputs, 2e-3) for path, inputs in given.items()]
    chosen += cases.exported(options.zoo, cases.ZOO) if options.zoo else []
    chosen = [case for case in chosen if not options.names or case.name in options.names]
    if not chosen:
        parser.error("no model is chosen: give --zoo or --folder")
    table, problems = [["Model", "MB", "Save (s)", "Load (s)", "Read back", "XLA", "Against"]], []
    with tempfile.TemporaryDirectory() as folder:
        for case in chosen:
            row = round_trip(case, Path(folder, "model.mlir"), options.xla)
            print(row, file=sys.stderr)
            errors = [cell(row["errors"], name, "{:.1e}") for name in ("read back", "xla")]
            costs = (f"{row[key]:.1f}" for key in ("megabytes", "save", "load"))
            table.append([case.name, *costs, *errors, row["against"]])
            problems += [f"{case.name}, {problem}" for problem in row["problems"]]
    print_table("Largest error, as a share of the output's largest magnitude", table, problems)
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
