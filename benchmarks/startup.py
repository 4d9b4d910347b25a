"""A whole process, from a model's file to its first answer: its time and its peak memory."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.report import print_table, progress, threads_label
from tensorkiln.errors import KilnError

BEFORE = """
import sys
import numpy
model, threads, inputs = sys.argv[1], int(sys.argv[2]), dict(numpy.load(sys.argv[3]))
"""
TENSORKILN = """
import tensorkiln
tensorkiln.compile(model, threads=threads).run(inputs)
"""
ONNXRUNTIME = """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = threads
onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, inputs)
"""
# On Linux getrusage would count the memory of the parent before the exec.
AFTER = """
if sys.platform == "linux":
    print(1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
else:
    import resource
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
RUNS = {
    "tensorkiln, empty cache": TENSORKILN,
    "tensorkiln, warm cache": TENSORKILN,
    "onnxruntime": ONNXRUNTIME,
}


def run_process(code, case, threads, cache):
    """Its seconds, and its peak resident bytes."""
    environment = {name: text for name, text in os.environ.items() if not name.startswith("KILN_")}
    environment |= {"KILN_CACHE_DIR": cache, "ORT_DISABLE_TELEMETRY": "1"}
    arguments = [case.path, str(threads), case.path.with_suffix(".npz")]
    command = [sys.executable, "-c", BEFORE + code + AFTER, *arguments]
    start = time.perf_counter()
    process = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    if process.returncode:
        raise KilnError(f"a process that ran {case.path} failed")
    return time.perf_counter() - start, int(process.stdout)


def measure(case, options):
    threads, samples = max(options.threads), {name: [] for name in RUNS}
    for done in range(options.rounds):
        progress(f"starting {case.name}, round {done + 1} of {options.rounds}")
        with tempfile.TemporaryDirectory() as cache:
            for name, code in RUNS.items():
                samples[name].append(run_process(code, case, threads, cache))
    medians = {
        name: [statistics.median(column) for column in zip(*runs, strict=True)]
        for name, runs in samples.items()
    }
    peer_seconds, peer_bytes = medians["onnxruntime"]
    table = [["Process", "Seconds", "Of onnxruntime's", "Peak MB", "Of onnxruntime's"]]
    for name, (seconds, peak) in medians.items():
        time_cells = [f"{seconds:.2f}", f"{seconds / peer_seconds:.2f}x"]
        table.append([name, *time_cells, f"{peak / 1e6:.0f}", f"{peak / peer_bytes:.2f}x"])
    print_table(f"{case.name}, from file to first answer, {threads_label(threads)}", table)
    return [{"process": name, "seconds": s, "peak_bytes": b} for name, (s, b) in medians.items()]
