"""A C library against the JIT on the zoo, and the bytes that small models take on a Cortex-M4."""

import ctypes
import os
import tempfile
from pathlib import Path

import numpy as np

import tensorkiln as tk
from benchmarks import cases, turns
from benchmarks.report import notes_of, print_table, progress, threads_label
from tensorkiln.backends.cpu.artifact import aligned_bytes
from tensorkiln.tools.compare import compare

TINY = ["kws_int8", "vww_96_int8"]


def address(array):
    return ctypes.c_void_p(array.ctypes.data)


def contest(case, threads, options, folder):
    """Both run in this process on the same inputs, in turns, and write to arrays that they keep."""
    progress(f"{case.name} as a library, {threads_label(threads)}")
    shapes = {name: x.shape for name, x in case.inputs.items() if options.fixed_shapes}
    graph = tk.load(case.path, shapes=shapes)
    settings = {"threads": threads, "precision": options.precision}
    program = tk.compile(graph, **settings)
    expected = program.run(case.inputs)
    # A process never loads one path twice.
    report = tk.compile_library(graph, Path(tempfile.mkdtemp(dir=folder), "net.so"), **settings)
    net = ctypes.CDLL(report["file"])
    net.net_workspace_bytes.restype = ctypes.c_size_t

    inputs = [np.ascontiguousarray(case.inputs[spec.name]) for spec in graph.inputs]
    known = {}
    for spec, array in zip(graph.inputs, inputs, strict=True):
        known.update(zip(spec.shape, array.shape, strict=True))
    sizes = [ctypes.c_int64(known[name]) for name in report["sizes"]]
    outputs = {name: np.empty_like(array) for name, array in expected.items()}
    context, workspace = map(
        aligned_bytes, (report["context_bytes"], net.net_workspace_bytes(*sizes))
    )
    arguments = [address(context), address(workspace), *sizes]
    arguments += map(address, [*inputs, *outputs.values()])
    calls = {
        "jit": lambda: program.run(case.inputs, out=expected),
        "library": lambda: net.net_run_with(*arguments),
    }
    status = net.net_open(address(context), 0, None, ctypes.c_size_t(0)) or calls["library"]()
    seconds = turns.in_this_process(calls, options)
    net.net_close(address(context))

    error, problem = compare(outputs, expected, case.tolerance)
    row = {"model": case.name, "threads": threads, "seconds": seconds, "error": error}
    row["problem"] = f"the library gave status {status}" if status else problem
    return row | {"ratio": seconds["jit"] / seconds["library"]}


def speed(options, folder):
    rows = [
        contest(case, n, options, folder) for case in cases.zoo(options) for n in options.threads
    ]
    table = [["Model", "Threads", "JIT, ms", "Library, ms", "JIT / library"]]
    for row in rows:
        times = [f"{1e3 * seconds:.2f}" for seconds in row["seconds"].values()]
        table.append([row["model"], str(row["threads"]), *times, f"{row['ratio']:.2f}x"])
    print_table("A shared library against the JIT", table, notes_of(rows))
    return rows


def microcontroller_bytes(folder):
    if not (data := os.environ.get("KILN_TEST_DATA")):
        progress("no Cortex-M4 table: KILN_TEST_DATA is not set")
        return []
    rows, table = [], [["Model", ".tflite", "Code", "Weights", "Workspace", "Input"]]
    for name in TINY:
        path = Path(data, "models", "tflite", f"{name}.tflite")
        (spec,) = tk.load(path).inputs
        shape = (1, *spec.shape[1:])
        report = tk.compile_library(
            path, folder / "net.o", cpu="cortex-m4", shapes={spec.name: shape}
        )
        counts = {"file_bytes": path.stat().st_size}
        counts |= {key: report[key] for key in ("code_bytes", "weight_bytes", "workspace_bytes")}
        counts["input_bytes"] = int(np.prod(shape)) * spec.dtype.itemsize
        rows.append({"model": name, "cpu": "cortex-m4", "problem": None, **counts})
        table.append([name, *(f"{count:,}" for count in counts.values())])
    print_table("Bytes on a Cortex-M4, for a batch of one", table)
    return rows


def measure(options):
    with tempfile.TemporaryDirectory() as folder:
        return speed(options, Path(folder)) + microcontroller_bytes(Path(folder))
