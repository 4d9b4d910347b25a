"""Quantized models: the zoo against each peer's own int8, and TFLite files against LiteRT."""

import functools
import importlib.metadata
import os
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import tensorkiln as tk
from benchmarks import cases, turns
from benchmarks.report import print_race, threads_label
from tensorkiln.formats.sources import TFLITE
from tensorkiln.tools import engines
from tensorkiln.tools.compare import TOLERANCE, compare, relative_error
from tensorkiln.tools.files import read_npz
from tensorkiln.tools.runtimes import RUNTIMES, Call, Workers

MODES = {
    "resnet50": "static",
    "mobilenetv2": "static",
    "minilm": "dynamic",
    "distilbert": "dynamic",
}
# Speed does not depend on how good the ranges are.
SAMPLES = 4
# tensorkiln may be this far from the float model, or else twice as far as the farthest peer.
LEAST_ERROR_LIMIT = 0.1
INTEGER_MARGIN = 3e-2
TFLITE_ENGINES = ("tensorkiln", "litert xnnpack")
FIGURES = {"Ratio": ("ratio", "{:.2f}x"), "Error": ("error", "{:.2g}")}


@dataclass(frozen=True)
class Setup(engines.Setup):
    """A worker that unpickles one imports this module, and so knows the engines below."""

    @property
    def mode(self):
        return MODES[self.model.stem]

    def calibration(self):
        """The model's sample input, and shuffles of it."""
        sample, random = read_npz(self.model.with_suffix(".npz")), np.random.default_rng(0)
        shuffled = (
            {name: random.permutation(x, axis=x.ndim - 1) for name, x in sample.items()}
            for _ in range(SAMPLES - 1)
        )
        return [sample, *({n: np.ascontiguousarray(x) for n, x in s.items()} for s in shuffled)]


def tensorkiln_int8(setup):
    calibration = {"calibration": setup.calibration()} if setup.mode == "static" else {}
    graph = tk.quantize(tk.load(setup.model), mode=setup.mode, **calibration)
    return tk.compile(graph, threads=setup.threads, shapes=setup.shapes).run


def quantize_with_onnxruntime(setup, path):
    """Unsigned activations and signed weights: its fastest kernels, though they may saturate."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime import quantization as q

    class Samples(q.CalibrationDataReader):
        batches = iter(setup.calibration())

        def get_next(self):
            return next(self.batches, None)

    with tempfile.TemporaryDirectory() as folder:
        prepared = Path(folder, "prepared.onnx")
        # Its symbolic shape inference stops at ops that PyTorch's exporter writes.
        q.quant_pre_process(setup.model, prepared, skip_symbolic_shape=True)
        if setup.mode == "dynamic":
            q.quantize_dynamic(prepared, path, weight_type=q.QuantType.QInt8)
        else:
            types = {"activation_type": q.QuantType.QUInt8, "weight_type": q.QuantType.QInt8}
            q.quantize_static(prepared, path, Samples(), per_channel=True, **types)


def quantize_with_nncf(setup, path, *, calibrated):
    sys.modules["openvino_telemetry"] = None  # It would report usage.
    import nncf
    import openvino

    model = openvino.Core().read_model(setup.model)
    if calibrated:
        kind = nncf.ModelType.TRANSFORMER if setup.mode == "dynamic" else None
        samples, preset = nncf.Dataset(setup.calibration()), nncf.QuantizationPreset.PERFORMANCE
        model = nncf.quantize(model, samples, preset=preset, model_type=kind, subset_size=SAMPLES)
    else:
        # OpenVINO quantizes the activations of these weights' products at run time.
        model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM)
    openvino.save_model(model, path, compress_to_fp16=False)


def peer_int8(name, package, suffix, quantize, setup):
    """The peer on its own quantized file, which is kept beside the zoo."""
    version = importlib.metadata.version(package)
    folder = setup.model.parent / "int8" / f"{setup.model.stem}-{name.replace(' ', '-')}-{version}"
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        # The quantizers print to standard output, which is for the tables.
        os.dup2(2, 1)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            quantize(setup, draft / f"model{suffix}")
            draft.rename(folder)
    return engines.ENGINES[name.split()[0]](replace(setup, model=folder / f"model{suffix}"))


def litert_direct(setup):
    """Allocates once, and leaves out the signature runner, which costs more than a small model."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(setup.model), num_threads=setup.threads)
    sources = [details["index"] for details in interpreter.get_input_details()]
    results = [details["index"] for details in interpreter.get_output_details()]
    for index, shape in zip(sources, setup.shapes.values(), strict=True):
        interpreter.resize_tensor_input(index, shape)
    interpreter.allocate_tensors()
    names = [spec.name for spec in tk.load(setup.model).outputs]

    def run(inputs):
        for index, array in zip(sources, inputs.values(), strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return dict(zip(names, map(interpreter.get_tensor, results), strict=True))

    return run


QUANTIZERS = {
    "onnxruntime int8": ("onnxruntime", ".onnx", quantize_with_onnxruntime),
    "openvino static": ("nncf", ".xml", functools.partial(quantize_with_nncf, calibrated=True)),
    "openvino dynamic": ("nncf", ".xml", functools.partial(quantize_with_nncf, calibrated=False)),
}
engines.ENGINES.update(
    {name: functools.partial(peer_int8, name, *how) for name, how in QUANTIZERS.items()}
    | {"tensorkiln int8": tensorkiln_int8, "litert xnnpack": litert_direct}
)


def contest(names, setup, inputs, options):
    """A row of results, and each engine's outputs. The first engine is tensorkiln."""
    row, entrants = turns.in_own_processes(names, setup, inputs, options)
    return row, {name: entrants[name].outputs for name in row["seconds"]}


def largest_error(found, expected):
    pairs = zip(found.values(), expected.values(), strict=True)
    return max(relative_error(x, wanted.astype(np.float64)) for x, wanted in pairs)


def zoo_row(case, threads, options, expected):
    shapes = {name: x.shape for name, x in case.inputs.items() if options.fixed_shapes}
    setup = Setup(case.path, threads, shapes)
    peers = [name for name in QUANTIZERS if setup.mode == "dynamic" or name != "openvino dynamic"]
    row, outputs = contest(["tensorkiln int8", *peers], setup, case.inputs, options)
    row["errors"] = {name: largest_error(found, expected) for name, found in outputs.items()}
    others = {name: error for name, error in row["errors"].items() if name in peers}
    if others:
        listed = ", ".join(f"{name} {error:.2g}" for name, error in others.items())
        row["notes"].append(f"the peers' errors are {listed}")
    if not row["problem"]:
        row["error"] = row["errors"]["tensorkiln int8"]
        if row["error"] > max(LEAST_ERROR_LIMIT, 2 * max(others.values(), default=0)):
            row["problem"] = f"it is {row['error']:.2g} from the float model"
    return row


def measure(options):
    """The suite "int8". Errors are against ONNX Runtime on the float model."""
    chosen = cases.exported(options.zoo, cases.chosen(list(MODES), options))
    expected = [engines.ENGINES["onnxruntime"](Setup(c.path, 1))(c.inputs) for c in chosen]
    results = []
    for threads in options.threads:
        pairs = zip(chosen, expected, strict=True)
        rows = [zoo_row(case, threads, options, answer) for case, answer in pairs]
        names = ["tensorkiln int8", *QUANTIZERS]
        print_race(f"int8, {threads_label(threads)}", names, rows, FIGURES)
        results += rows
    return results


def is_quantized(path):
    from ai_edge_litert.interpreter import Interpreter

    tensors = Interpreter(str(path)).get_tensor_details()
    return any(details["quantization_parameters"]["scales"].size for details in tensors)


def tflite_row(path, arrays, threads, options):
    graph = tk.load(path)
    inputs = dict(zip((spec.name for spec in graph.inputs), arrays, strict=True))
    # LiteRT is always told the shapes, so tensorkiln is too.
    setup = Setup(path, threads, {name: x.shape for name, x in inputs.items()})
    row, outputs = contest(TFLITE_ENGINES, setup, inputs, options)
    if len(outputs) == 2:
        with Workers() as workers:
            call = Call(path, inputs, list(outputs["tensorkiln"]), plain=True)
            expected = workers.run(RUNTIMES[TFLITE], call)
        # Two correct integer implementations differ as LiteRT's own two do.
        spread = largest_error(outputs["litert xnnpack"], expected)
        limit = 2 * spread + INTEGER_MARGIN if is_quantized(path) else TOLERANCE
        row["error"], row["problem"] = compare(
            outputs["tensorkiln"], expected, limit, quantized=True
        )
    return row


def measure_tflite(options):
    """The suite "tflite". Errors are against LiteRT's reference kernels."""
    inputs = cases.indexed(options.folder.resolve(), ".tflite")
    names = cases.chosen([path.stem for path in inputs], options)
    results = []
    for threads in options.threads:
        rows = [
            tflite_row(path, given.values(), threads, options)
            for path, given in inputs.items()
            if path.stem in names
        ]
        print_race(f"TFLite, {threads_label(threads)}", TFLITE_ENGINES, rows, FIGURES)
        results += rows
    return results
