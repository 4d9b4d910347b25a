"""Published models, and cases built from other converters' faults, through the interpreter."""

import json

import numpy as np
import onnx
import pytest
from onnx_support import assert_same, check_model, run_ort, run_ours
from published_support import MODELS, sample

from tensorkiln.formats.onnx.read import read
from tensorkiln.ops.custom import unknown_ops


@pytest.mark.parametrize("name", MODELS)
def test_model(test_data, name):
    entry = json.loads((test_data / "models/index.json").read_text())[f"onnx/{name}.onnx"]
    feeds = {key: sample(spec) for key, spec in entry["inputs"].items()}
    check_model(test_data / f"models/onnx/{name}.onnx", feeds, 1e-2 if "fp16" in name else 2e-3)


@pytest.mark.parametrize("shape", [(1, 3, 320, 320), (2, 3, 64, 96)])
def test_yunet(test_data, shape):
    # On noise its scores are near 1e-5, where ONNX Runtime's sigmoid is 1% off. So the expected
    # scores are the exact sigmoid of ONNX Runtime's logits.
    model = onnx.load(test_data / "models/onnx/yunet_n_dynamic.onnx")
    feeds = {"input": sample({"shape": shape, "dtype": "float32"})}
    results, names = run_ours(model, feeds), [output.name for output in model.graph.output]
    last = [n for n in model.graph.node if n.op_type == "Sigmoid" and n.output[0] in names]
    for node in last:
        node.op_type = "Identity"
    expected = dict(zip(names, run_ort(model, feeds), strict=True))
    for name in (node.output[0] for node in last):
        expected[name] = np.float32(1 / (1 + np.exp(-np.float64(expected[name]))))
    assert_same(results, list(expected.values()), 2e-3)


def test_silero_at_its_other_sample_rate(test_data):
    shapes = {"input": (3, 288), "state": (2, 3, 128)}
    feeds = {name: sample({"shape": shape, "dtype": "float32"}) for name, shape in shapes.items()}
    check_model(test_data / "models/onnx/silero_vad.onnx", feeds | {"sr": np.array(8000)}, 2e-3)


def test_dropped_ops_are_listed(test_data):
    module = read(test_data / "models/onnx/style_candy.onnx")
    assert unknown_ops(module) == ["Affine", "Crop", "ImageScaler"]


def test_cases(test_data):
    folders = sorted((test_data / "cases").iterdir())
    assert folders
    for folder in folders:
        results = check_model(folder / "model.onnx", dict(np.load(folder / "inputs.npz")), 1e-4)
        expected, names = np.load(folder / "expected.npz"), read(folder / "model.onnx").output_names
        assert_same(results, [expected[name] for name in names], 1e-4)
