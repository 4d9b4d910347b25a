"""Published models, and cases built from other converters' faults, written and run in LiteRT."""

import json
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_support import assert_same, run_ort
from published_support import MODELS, sample
from tflite_writer.written import check, optimized, run_litert

from tensorkiln import pipeline
from tensorkiln.formats.tflite.write import lower


def published(test_data, name):
    entry = json.loads((test_data / "models/index.json").read_text())[f"onnx/{name}.onnx"]
    feeds = {key: sample(spec) for key, spec in entry["inputs"].items()}
    return test_data / f"models/onnx/{name}.onnx", feeds


@pytest.mark.parametrize("name", MODELS)
def test_model(test_data, name):
    check(*published(test_data, name), 1e-2 if "fp16" in name else 2e-3)


def test_silero_at_its_other_sample_rate(test_data):
    shapes = {"input": (3, 288), "state": (2, 3, 128)}
    feeds = {name: sample({"shape": shape, "dtype": "float32"}) for name, shape in shapes.items()}
    check(test_data / "models/onnx/silero_vad.onnx", feeds | {"sr": np.array(8000)}, 2e-3)


def test_yunet(test_data):
    # On noise its scores are near 1e-5, where ONNX Runtime's sigmoid is 1% off. So the expected
    # scores are the exact sigmoid of ONNX Runtime's logits.
    path, feeds = published(test_data, "yunet_n_dynamic")
    lowered, model = lower(optimized(path, feeds)), onnx.load(path)
    last = [
        n
        for n in model.graph.node
        if n.op_type == "Sigmoid" and n.output[0] in lowered.output_names
    ]
    for node in last:
        node.op_type = "Identity"
    expected = dict(zip(lowered.output_names, run_ort(model, feeds), strict=True))
    for name in (node.output[0] for node in last):
        expected[name] = np.float32(1 / (1 + np.exp(-np.float64(expected[name]))))
    assert_same(run_litert(lowered, feeds), list(expected.values()), 2e-3)


def test_cases(test_data):
    folders = sorted((test_data / "cases").iterdir())
    assert folders
    for folder in folders:
        check(folder / "model.onnx", dict(np.load(folder / "inputs.npz")), 1e-4)


def test_style_candy(test_data):
    path, feeds = published(test_data, "style_candy")
    try:
        runpy.run_path(Path(__file__).parents[2] / "examples/legacy_ops.py")
        lowered = lower(optimized(path, feeds, custom=pipeline.CUSTOM_OPS))
    finally:
        pipeline.CUSTOM_OPS.clear()
    assert_same(run_litert(lowered, feeds), run_ort(path, feeds), 2e-3)
