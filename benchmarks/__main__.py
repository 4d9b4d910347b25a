"""Checks tensorkiln's answers and times it beside its peers.

  zoo        the seven reference models, exported on first use, in float32
  folder     the ONNX models of --folder
  startup    a whole process, from ResNet-50's file to its first answer
  decode     tokens per second of distilgpt2 with a key-value cache
  int8       the zoo quantized, beside each peer's own int8
  tflite     the TFLite models of --folder, beside LiteRT
  accuracy   what quantizing loses
  gradients  input gradients, against PyTorch's
  training   one training step, beside PyTorch
  pytorch    PyTorch models, beside eager mode and Inductor
  library    a C library, beside the JIT
  xla        the XLA back end, beside JAX written by hand
  scaling    compile time, against the number of nodes
  large      the peak memory of models of over 2 GB

Prints Markdown tables, and exits with 1 if tensorkiln fails or disagrees on any model.
"""

import argparse
import importlib.metadata
import json
import os
import sys
from pathlib import Path

from benchmarks import cases, decode, latency, startup
from tensorkiln.backends.cpu.peak import measure_peak
from tensorkiln.backends.cpu.system import processor_name
from tensorkiln.errors import KilnError
from tensorkiln.tools.bench import installed_peers

# Each of these is a module with a `measure(options)`, imported on use since some need PyTorch.
MODULES = (
    *("int8", "accuracy", "gradients", "training", "pytorch", "library", "xla"),
    *("scaling", "large"),
)
SUITES = ("zoo", "folder", "startup", "decode", "tflite", *MODULES)


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments():
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    zoo = cases.zoo_folder()
    add("suites", nargs="*", metavar="SUITE", help="by default, zoo, startup and decode")
    add("--zoo", type=Path, default=zoo, help="where the zoo is kept (BENCHMARK_ZOO; %(default)s)")
    add("--folder", type=Path, help="NAME.onnx with NAME.npz, or models listed in an index.json")
    add("--plugin", type=Path, action="append", default=[], help="custom ops for --folder")
    add("--models", type=lambda text: text.split(","), help="only these, as in resnet50,minilm")
    add("--threads", type=lambda text: list(map(positive, text.split(","))), default=[1, 2])
    add("--seconds", type=float, default=5, help="for each engine on each model (%(default)s)")
    add("--rounds", type=positive, default=5, help="turns to split that time into (%(default)s)")
    add("--fixed-shapes", action="store_true", help="tell every engine the inputs' exact shapes")
    add("--precision", choices=["float32", "bf16"], default="float32", help="tensorkiln's only")
    add("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {min(unknown)}: choose from {', '.join(SUITES)}")
    if not options.folder and (needy := {"folder", "tflite"} & set(options.suites)):
        parser.error(f"the suite {min(needy)} needs --folder")
    if not options.suites:
        whole = ["zoo"] if options.models else ["zoo", "startup", "decode"]
        options.suites = ["folder"] if options.folder else whole
    return options


def module(name):
    return importlib.import_module(f"benchmarks.{name}")


def main():
    options = parse_arguments()
    # For the engines' processes. This one has loaded NumPy already.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    engines = ["tensorkiln", *installed_peers(["all"])]
    versions = {name: importlib.metadata.version(name) for name in engines}
    peak = measure_peak()
    print(f"{processor_name()}, measured FMA peak {peak / 1e9:.0f} GFLOP/s a core.")
    print(", ".join(f"{name} {version}" for name, version in versions.items()), flush=True)
    suites = {
        "zoo": lambda: latency.measure("Zoo", cases.zoo(options), options, peak),
        "folder": lambda: latency.measure(
            options.folder.name, cases.folder(options), options, peak
        ),
        "startup": lambda: startup.measure(cases.exported(options.zoo, ["resnet50"])[0], options),
        "decode": lambda: decode.measure(
            cases.exported(options.zoo, ["distilgpt2_kv"])[0], options
        ),
        "tflite": lambda: module("int8").measure_tflite(options),
    }
    results = {
        name: module(name).measure(options) if name in MODULES else suites[name]()
        for name in options.suites
    }
    if options.json:
        machine = {"processor": processor_name(), "peak_flops": peak, "versions": versions}
        options.json.write_text(json.dumps(machine | results, indent=2))
    return any(row.get("problem") for rows in results.values() for row in rows)


if __name__ == "__main__":
    try:
        sys.exit(int(main()))
    except KilnError as error:
        sys.exit(f"error: {error}")
