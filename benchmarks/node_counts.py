"""Writes models back as ONNX, checks them, and compares their node counts with onnxslim's.

    python -m benchmarks.node_counts FOLDER... [--opset N]

A folder holds NAME.onnx with NAME.npz, or NAME/model.onnx with NAME/inputs.npz, or models listed
in an index.json. Each model is written twice: at its own opset, which is what onnxslim keeps, and
at the default one. Both files must pass ONNX's full checker and agree with the source in ONNX
Runtime. Exits with 1 if one does not.
"""

import argparse
import os
import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import tensorkiln as tk
from benchmarks import cases
from tensorkiln.tools.files import read_npz

OLDEST_OPSET = 11


def models(folder):
    """By name: the file, its inputs, and the largest error as a share of an output's magnitude."""
    found = {path.stem: (path, feeds, 2e-3) for path, feeds in cases.indexed(folder).items()}
    for inputs in sorted(folder.glob("*.npz")):
        found[inputs.stem] = (inputs.with_suffix(".onnx"), read_npz(inputs), 1e-4)
    for inputs in sorted(folder.glob("*/inputs.npz")):
        found[inputs.parent.name] = (inputs.with_name("model.onnx"), read_npz(inputs), 1e-4)
    return found


def count_nodes(graph):
    """Nested nodes count. Constants do not: they are weights under another name."""
    nested = (a.g for node in graph.node for a in node.attribute if a.HasField("g"))
    return sum(node.op_type != "Constant" for node in graph.node) + sum(map(count_nodes, nested))


def answers(path, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def check(path, feeds, expected, tolerance):
    onnx.checker.check_model(path, full_check=True)
    actual = answers(path, feeds)
    assert list(actual) == list(expected), "the outputs have other names"
    for name, wanted in expected.items():
        got = actual[name]
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"{name} has another type"
        share = {"float16": 1e-2}.get(wanted.dtype.name, tolerance) * (wanted.dtype.kind == "f")
        limit = share * np.abs(wanted.astype(float)).max(initial=0)
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), 0, limit, err_msg=name)


def written_counts(path, feeds, tolerance, opsets):
    graph, expected = tk.optimize(tk.load(path)), answers(path, feeds)
    for opset in opsets:
        with tempfile.TemporaryDirectory() as folder:
            tk.save(graph, written := Path(folder, "model.onnx"), opset=opset)
            check(written, feeds, expected, tolerance)
            yield count_nodes(onnx.load(written, load_external_data=False).graph)


def slim_count(path):
    import onnxslim

    return count_nodes(onnxslim.slim(str(path)).graph)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--opset", type=int, help="in place of the default opset")
    parser.add_argument("--models", type=lambda text: text.split(","), help="only these")
    options = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    runpy.run_path(str(cases.LEGACY_OPS))
    last = f"Opset {options.opset}" if options.opset else "Default opset"
    print(f"| Model | Opset | Source | onnxslim | Same opset | {last} |\n|---|{'--:|' * 5}")
    failed = False
    for folder in options.folders:
        for name, (path, feeds, tolerance) in models(folder.resolve()).items():
            if options.models and name not in options.models:
                continue
            model = onnx.load(path, load_external_data=False)
            own = max(item.version for item in model.opset_import if item.domain in ("", "ai.onnx"))
            row, model = [name, own, count_nodes(model.graph), slim_count(path)], None
            try:
                row += written_counts(
                    path, feeds, tolerance, [max(own, OLDEST_OPSET), options.opset]
                )
            except Exception as error:
                print(f"{name}: {error}", file=sys.stderr)
                row, failed = [*row, "failed", "failed"][:6], True
            print("| " + " | ".join(map(str, row)) + " |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
