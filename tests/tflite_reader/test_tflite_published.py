"""Published models against LiteRT's reference kernels, natively and after conversion to ONNX."""

import json

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from tflite_reader.tflite_models import LiteRT, run

import tensorkiln as tk

FLOAT = [
    "basic_pitch",
    "face_detection_short_range",
    "kws_ref_model_float32",
    "mnist_lstm_float",
    "resnet8_float",
]
QUANTIZED = [
    "ad01_int8",
    "dtln_quant_1",
    "hello_world_int8",
    "kws_int8",
    "mobilenet_v1_0.25_128_uint8",
    "mobilenet_v2_1.0_224_ptq",
    "vww_96_int8",
]


def sample(folder, spec, rng):
    dtype = np.dtype(spec["dtype"])
    if "photo" in spec:
        photo = Image.open(folder / "data/imagenet" / spec["photo"])
        return np.asarray(photo.resize(spec["shape"][2:0:-1]), dtype)[None]
    low, high = (0, 1) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return rng.uniform(low, high, spec["shape"]).astype(dtype)


def distance(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    return np.abs(found.astype(float) - expected).max() / np.abs(expected.astype(float)).max()


@pytest.mark.parametrize("name", FLOAT + QUANTIZED)
def test_published_model(test_data, tmp_path, name):
    key, rng = f"tflite/{name}.tflite", np.random.default_rng(0)
    specs = json.loads((test_data / "models/index.json").read_text())[key]["inputs"]
    path, arrays = test_data / "models" / key, [sample(test_data, s, rng) for s in specs.values()]
    expected = LiteRT(path)(*arrays)
    spreads = map(distance, LiteRT(path, "AUTO")(*arrays), expected)
    limits = [2e-3 if name in FLOAT else 2 * spread + 3e-2 for spread in spreads]

    graph = tk.load(path)
    program = tk.compile(graph, threads=1)
    tk.save(graph, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    state = [np.zeros(x.shape, np.float32) for x in session.get_inputs()[len(arrays) :]]
    feeds = {x.name: array for x, array in zip(session.get_inputs(), arrays + state, strict=True)}
    for results in (run(program, *arrays), session.run([x.name for x in graph.outputs], feeds)):
        assert np.less_equal(list(map(distance, results, expected)), limits).all()
    assert program.host_ops == []
