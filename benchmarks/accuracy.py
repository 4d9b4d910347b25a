"""What quantizing costs in accuracy: natively, as ONNX in ONNX Runtime, and as TFLite in LiteRT.

    python -m benchmarks.accuracy [MODEL ...] [--set 2] [--option refine=false]

KILN_TEST_DATA names the folder that holds data/imagenet, data/sst2 and models/tflite.
"""

import argparse
import csv
import json
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

import tensorkiln as tk
from benchmarks import cases
from benchmarks.report import print_table, progress
from tensorkiln.tools import engines

RUNTIMES = {"tensorkiln": None, "onnxruntime": ".onnx", "litert": ".tflite"}
SETS, SET_SIZE = (1, 2, 3), 100
SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@dataclass(frozen=True)
class Task:
    """`sample` gives the inputs that have the label at that position."""

    model: Path
    mode: str
    labels: np.ndarray
    sample: Callable[[int], dict]
    most_loss: float
    least_agreement: float = 0

    def splits(self, numbers):
        """For each set: its number, its positions, and the others. No two sets share a sample."""
        everything = np.arange(len(self.labels))
        if self.mode != "static":
            return [(1, (), everything)]
        # The photos are in the order of their classes, so the first set is all animals.
        order = [*everything[:SET_SIZE]]
        order += [*np.random.default_rng(0).permutation(everything[SET_SIZE:])]
        sets = {n: order[(n - 1) * SET_SIZE : n * SET_SIZE] for n in numbers}
        return [(n, chosen, np.setdiff1d(everything, chosen)) for n, chosen in sets.items()]


def photos(data):
    paths = sorted((data / "data" / "imagenet").glob("*.jpg"))
    pixels = [np.asarray(Image.open(path).convert("RGB")) for path in paths]
    return np.array([int(path.stem) for path in paths]), pixels


def resnet50(zoo, data, scratch):
    labels, pixels = photos(data)

    def sample(at):
        x = (pixels[at] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        return {"pixel_values": x.transpose(2, 0, 1)[None].astype(np.float32, order="C")}

    return Task(cases.exported(zoo, ["resnet50"])[0].path, "static", labels, sample, 1, 97)


def write_float_logits(source, path):
    """An integer TFLite classifier as a float one, less its conversions and its softmax.

    Each weight is moved at random within its step. Otherwise rounding it again would cost nothing.
    """
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    model = schema.ModelT.InitFromPackedBuf(source.read_bytes())
    (graph,), random = model.subgraphs, np.random.default_rng(0)
    stored = {schema.TensorType.INT8: np.int8, schema.TensorType.INT32: np.int32}
    for tensor in graph.tensors:
        grid, buffer = tensor.quantization, model.buffers[tensor.buffer]
        if grid is None or grid.scale is None:
            continue
        if buffer.data is not None:
            levels = buffer.data.view(stored[tensor.type]).reshape(tensor.shape)
            levels = levels + random.uniform(-0.5, 0.5, levels.shape)
            axis = grid.quantizedDimension if levels.ndim > 1 else 0
            real = (levels.swapaxes(axis, -1) * grid.scale).swapaxes(axis, -1)
            buffer.data = np.frombuffer(real.astype(np.float32).tobytes(), np.uint8)
        tensor.type, tensor.quantization = schema.TensorType.FLOAT32, None
    graph.operators = graph.operators[1:-2]
    graph.inputs, graph.outputs = graph.operators[0].inputs[:1], graph.operators[-1].outputs
    graph.tensors[graph.inputs[0]].name = b"pixels"
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())


def mobilenetv2(zoo, data, scratch):
    """The zoo's has seeded weights, so this takes the trained ones of a published int8 file."""
    labels, pixels = photos(data)
    path = scratch / "mobilenetv2.tflite"
    write_float_logits(data / "models" / "tflite" / "mobilenet_v2_1.0_224_ptq.tflite", path)

    def sample(at):
        return {"pixels": (pixels[at][None] / 127.5 - 1).astype(np.float32)}

    # Its first class is the background.
    return Task(path, "static", labels + 1, sample, 2)


def distilbert(zoo, data, scratch):
    from huggingface_hub import hf_hub_download
    from tokenizers import BertWordPieceTokenizer

    tokenizer = BertWordPieceTokenizer(hf_hub_download(SENTIMENT_MODEL, "vocab.txt"))
    with open(data / "data" / "sst2" / "dev.tsv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))

    def sample(at):
        ids = np.array([tokenizer.encode(rows[at]["sentence"]).ids], np.int64)
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}

    labels = np.array([int(row["label"]) for row in rows])
    return Task(cases.exported(zoo, ["distilbert"])[0].path, "dynamic", labels, sample, 0.5)


TASKS = {task.__name__: task for task in (resnet50, mobilenetv2, distilbert)}


def logits(run, task, positions):
    return np.concatenate([next(iter(run(task.sample(at)).values())) for at in positions])


def scores(found, expected, labels):
    """In percent. The error is a share of the logits' spread, since their mean decides nothing."""
    answers, float_answers = found.argmax(1), expected.argmax(1)
    spread = np.linalg.norm(expected - expected.mean(1, keepdims=True))
    return {
        "float": 100 * float(np.mean(float_answers == labels)),
        "quantized": 100 * float(np.mean(answers == labels)),
        "agreement": 100 * float(np.mean(answers == float_answers)),
        "error": 100 * float(np.linalg.norm(found - expected) / spread),
    }


def task_rows(task, scratch, sets, runtimes, settings):
    """The float answers come from the source's own runtime."""
    name, source = task.model.stem, tk.load(task.model)
    own = next(runtime for runtime, suffix in RUNTIMES.items() if suffix == task.model.suffix)
    progress(f"{name}, float")
    run = engines.ENGINES[own](engines.Setup(task.model, 1))
    expected = logits(run, task, range(len(task.labels)))
    for number, chosen, others in task.splits(sets):
        data = map(task.sample, chosen) if len(chosen) else None
        graph = tk.quantize(source, calibration=data, **settings | {"mode": task.mode})
        for runtime in runtimes:
            progress(f"{name}, set {number}, {runtime}")
            row = {"model": name, "set": number, "runtime": runtime}
            if suffix := RUNTIMES[runtime]:
                tk.save(graph, path := scratch / f"quantized{suffix}")
                row["size"] = 100 * path.stat().st_size / task.model.stat().st_size
                run = engines.ENGINES[runtime](engines.Setup(path, 1))
            else:
                run = tk.compile(graph, threads=1).run
            row |= scores(logits(run, task, others), expected[others], task.labels[others])
            loss = round(row["float"] - row["quantized"], 6)
            if loss > task.most_loss or row["agreement"] < task.least_agreement:
                row["problem"] = (
                    f"it loses {loss:.2f} points, and agrees on {row['agreement']:.2f}%"
                )
            yield row


def measure(options, sets=SETS, runtimes=RUNTIMES, settings=None):
    """The suite "accuracy". `settings` are keywords for `quantize`."""
    if not (data := os.environ.get("KILN_TEST_DATA")):
        raise tk.KilnError("set KILN_TEST_DATA to the folder that holds data/imagenet")
    results, settings = [], settings or {}
    for name in (name for name in TASKS if not options.models or name in options.models):
        with tempfile.TemporaryDirectory() as scratch:
            task = TASKS[name](options.zoo, Path(data), Path(scratch))
            task = replace(task, mode=settings.get("mode", task.mode))
            rows = list(task_rows(task, Path(scratch), sets, runtimes, settings))
        print_rows(f"Accuracy of {name}", rows)
        results += rows
    return results


def print_rows(title, rows):
    figures = ["float", "quantized", "agreement", "error", "size"]
    table = [["Runtime", "Set", *(f"{figure.title()} %" for figure in figures)]]
    for row in rows:
        cells = (f"{row[figure]:.2f}" if figure in row else "" for figure in figures)
        table.append([row["runtime"], str(row["set"]), *cells])
    failed = (row for row in rows if "problem" in row)
    print_table(title, table, [f"Set {r['set']}, {r['runtime']}: {r['problem']}." for r in failed])


def setting(text):
    name, value = text.split("=", 1)
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy")
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=f"by default {', '.join(TASKS)}")
    add(
        "--zoo", type=Path, default=cases.zoo_folder(), help="where the zoo is kept (BENCHMARK_ZOO)"
    )
    add(
        "--set",
        type=int,
        choices=range(1, 6),
        action="append",
        help="to calibrate on; may be repeated",
    )
    add("--runtime", choices=RUNTIMES, action="append", help="may be repeated; by default all")
    add("--option", type=setting, action="append", default=[], help="for quantize: NAME=VALUE")
    options = parser.parse_args()
    if unknown := set(options.models) - set(TASKS):
        parser.error(f"there is no model {min(unknown)}: choose from {', '.join(TASKS)}")
    rows = measure(options, options.set or SETS, options.runtime or RUNTIMES, dict(options.option))
    return any("problem" in row for row in rows)


if __name__ == "__main__":
    try:
        sys.exit(int(main()))
    except tk.KilnError as error:
        sys.exit(f"error: {error}")
