"""Dynamic-range, weight-only and float16 graphs: small files that their runtimes agree with."""

from collections import Counter

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx_support import Const, Sym, make_model, normal, parse_model, run_ort
from quantized_writing.paired_models import Offset, Paired, Weights, run_litert, run_optimized

import tensorkiln as tk
from tensorkiln import ops
from tensorkiln.formats.tflite.targets.listing import Listing
from tensorkiln.ops.quantized import round_dynamically, unpack_half

ROWS = Sym(normal(2, 5, 256), "batch", "length", 256)
IMAGE = normal(2, 64, 6, 6)
TOKENS = Sym(np.array([[3, 0, 199], [-1, 7, 7]]), "batch", "length")
LAYERS = {
    "matmul": ("m = MatMul(x, w) y = Add(m, b)", ROWS, {"w": (256, 192), "b": (192,)}),
    "ragged": ("y = MatMul(x, w)", normal(3, 250), {"w": (250, 192)}),
    "gemm": ("y = Gemm<transB = 1>(x, w, b)", normal(3, 256), {"w": (192, 256), "b": (192,)}),
    "conv": (
        "c = Conv(x, w, b) r = Relu(c) y = Conv(r, v)",
        IMAGE,
        {"w": (64, 64, 3, 3), "b": (64,), "v": (64, 64, 1, 1)},
    ),
    "groups": ("y = Conv<group = 2>(x, w)", IMAGE, {"w": (128, 32, 3, 3)}),
    "transposed": ("y = ConvTranspose(x, w)", IMAGE, {"w": (64, 64, 3, 3)}),
    "table": ("y = Gather(w, x)", TOKENS, {"w": (200, 256)}),
}
# The options of `quantize`, and the file's largest size as a share of the float weights.
MODES = {
    "dynamic": ({"mode": "dynamic"}, 0.29),
    "int8": ({"mode": "weights"}, 0.29),
    "int4": ({"mode": "weights", "weights": "int4"}, 0.19),
    "float16": ({"mode": "float16"}, 0.52),
}


def float_model(body, x, shapes):
    stored = {name: Const(normal(*shape)) for name, shape in shapes.items()}
    nodes = list(parse_model(f"g () => (y) {{ {body} }}").graph.node)
    return make_model(nodes, {"x": x, **stored}, ["y"])


def quantized(layer, mode):
    model, feeds = float_model(*LAYERS[layer])
    graph = tk.quantize(tk.load(model), **MODES[mode][0])
    limit = MODES[mode][1] * model.ByteSize()
    if mode == "int4" and layer not in ("matmul", "gemm"):
        limit = MODES["int8"][1] * model.ByteSize()
    return graph, feeds, tk.compile(graph, backend="reference").run(feeds)["y"], limit


def error(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    return np.abs(found - expected).max() / np.abs(expected).max()


def narrow_ops(graph):
    kinds = (ops.dequantize, ops.quantize, round_dynamically, unpack_half)
    body = tk.optimize(graph)._module.body
    return Counter((op.kind, op.operands[0].dtype) for op in body.ops if op.kind in kinds)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layer", LAYERS)
def test_onnx(tmp_path, layer, mode):
    graph, feeds, expected, limit = quantized(layer, mode)
    tk.save(graph, path := tmp_path / "m.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert path.stat().st_size < limit
    (found,), ran = run_optimized(path, feeds)
    # Rounding an input moves the result by about this much, and a runtime may do so or not.
    rounds = mode == "dynamic" or ran["MatMulNBits"]
    assert error(found, expected) < (2e-2 if rounds else 1e-5)
    if layer in ("matmul", "gemm"):
        fast = {"dynamic": ran["MatMulIntegerToFloat"] + ran["QGemm"], "int4": ran["MatMulNBits"]}
        assert fast.get(mode, not ran["DequantizeLinear"]) == 1
    back, wanted = tk.load(path), narrow_ops(graph)
    if layer in ("conv", "groups"):
        del wanted[round_dynamically, np.dtype("float32")]
    assert narrow_ops(back) == wanted or (layer, mode) == ("table", "float16")
    assert error(tk.compile(back, backend="reference").run(feeds)["y"], found) < 2e-2


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layer", LAYERS)
def test_tflite(tmp_path, layer, mode):
    graph, feeds, expected, limit = quantized(layer, mode)
    tk.save(graph, path := tmp_path / "m.tflite")
    assert path.stat().st_size < limit
    operators = list(Listing(path).main().walk())
    layers = [op for op in operators if "CONV" in op.name or op.name == "FULLY_CONNECTED"]
    hybrid = [op for op in layers if op.inputs[1].dtype == np.int8]
    for kernels in ("AUTO", "BUILTIN_WITHOUT_DEFAULT_DELEGATES"):
        assert error(*run_litert(path, feeds, kernels), expected) < (2e-2 if hybrid else 1e-3)
    if mode == "dynamic" and layer not in ("transposed", "table"):
        assert hybrid == layers != []
        assert sum(op.name == "TRANSPOSE" for op in operators) <= 2
    if mode == "int4" and layer in ("matmul", "gemm"):
        assert hybrid == layers != []
    if layer == "table" and mode != "float16":
        assert "EMBEDDING_LOOKUP" in [op.name for op in operators]
    assert error(tk.compile(path, backend="reference").run(feeds)["y"], expected) < 2e-2


@pytest.mark.parametrize("opset", [None, 13])
def test_an_outlier_costs_only_its_own_row(tmp_path, opset):
    model, feeds = float_model(*LAYERS["matmul"])
    feeds["x"] = feeds["x"].copy()
    feeds["x"][0, 0, 0], feeds["x"][1, 1] = 1000, 0
    tk.save(tk.quantize(tk.load(model), mode="dynamic"), tmp_path / "m.onnx", opset=opset)
    (found,), (expected,) = run_optimized(tmp_path / "m.onnx", feeds)[0], run_ort(model, feeds)
    assert error(found[1], expected[1]) < 2e-2


def test_a_symmetric_hybrid_layer_comes_back_from_onnx(tmp_path):
    graph, feeds, _, _ = quantized("matmul", "dynamic")
    (rounding,) = (op for op in graph._module.body.ops if op.kind is round_dynamically)
    rounding.attrs = {**rounding.attrs, "asymmetric": False}
    expected = tk.compile(graph, backend="reference").run(feeds)["y"]
    tk.save(graph, tmp_path / "m.onnx")
    assert error(run_optimized(tmp_path / "m.onnx", feeds)[0][0], expected) < 1e-5
    body = tk.load(tmp_path / "m.onnx")._module.body
    assert [op.asymmetric for op in body.ops if op.kind is round_dynamically] == [False]


@pytest.mark.parametrize("stored", [Weights, Offset])
def test_a_table_with_one_grid_is_gathered_as_bytes(tmp_path, stored):
    source = Paired("y = Gather(w, x)", {"x": TOKENS, "w": stored(normal(200, 256))}, None)
    tk.save(tk.load(source.model), path := tmp_path / "m.tflite")
    assert path.stat().st_size < 1.1 * 200 * 256
    assert error(*run_litert(path, source.feeds), source.expected) < 1e-6


@pytest.mark.parametrize(("layer", "block"), [("matmul", 16), ("matmul", 32), ("table", 32)])
def test_four_bit_blocks_of_another_tool_stay_small(tmp_path, layer, block):
    axis, use = (1, "Gather(w, x)") if layer == "table" else (0, "MatMul(x, w)")
    steps = np.random.default_rng(0).integers(-8, 8, (256, 256)).astype(ml_dtypes.int4)
    scales = np.abs(normal(256 // block, 256, dtype=np.float16)).astype(np.float32) + 1
    body = f"w = DequantizeLinear<axis = {axis}, block_size = {block}>(q, s) y = {use}"
    stored = {"q": Const(steps), "s": Const(scales.T if axis else scales)}
    nodes = list(parse_model(f"g () => (y) {{ {body} }}").graph.node)
    model, feeds = make_model(nodes, {"x": LAYERS[layer][1], **stored}, ["y"])
    (expected,) = run_ort(model, feeds)
    for name, run in (("m.onnx", run_ort), ("m.tflite", run_litert)):
        tk.save(tk.load(model), path := tmp_path / name)
        assert path.stat().st_size < 1.1 * model.ByteSize()
        native = name == "m.tflite" and block == 32
        assert error(*run(path, feeds), expected) < (2e-2 if native else 1e-5)


@pytest.mark.parametrize("features", [3, 4])
def test_four_bit_blocks_run_without_xnnpack(tmp_path, features):
    steps = np.random.default_rng(0).integers(-8, 8, (1024, features)).astype(ml_dtypes.int4)
    scales = np.abs(normal(32, features, dtype=np.float16)).astype(np.float32) + 1
    body = "w = DequantizeLinear<axis = 0, block_size = 32>(q, s) m = MatMul(x, w) y = Relu(m)"
    nodes = list(parse_model(f"g () => (y) {{ {body} }}").graph.node)
    stored = {"q": Const(steps), "s": Const(scales)}
    model, feeds = make_model(nodes, {"x": normal(5, 1024), **stored}, ["y"])
    tk.save(tk.load(model), path := tmp_path / "m.tflite")
    found = run_litert(path, feeds, "BUILTIN_WITHOUT_DEFAULT_DELEGATES")
    assert error(*found, *run_ort(model, feeds)) < 2e-2
    assert Listing(path).main().operators[-1].name == "RELU"


def test_zero_points_for_each_channel_stay_small(tmp_path):
    random = np.random.default_rng(0)
    steps, zeros = (random.integers(0, 256, shape, np.uint8) for shape in ((256, 192), 192))
    nodes = parse_model("g () => (y) { w = DequantizeLinear(q, s, z) y = MatMul(x, w) }").graph.node
    stored = {"q": Const(steps), "s": Const(np.abs(normal(192))), "z": Const(zeros)}
    model, feeds = make_model(list(nodes), {"x": ROWS, **stored}, ["y"])
    tk.save(tk.load(model), path := tmp_path / "m.tflite")
    assert path.stat().st_size < 1.1 * steps.size
    assert error(*run_litert(path, feeds), *run_ort(model, feeds)) < 1e-5


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layer", ["gemm", "conv"])
def test_micro_gets_float_weights_where_it_could_not_expand_them(tmp_path, layer, mode):
    graph, feeds, expected, _ = quantized(layer, mode)
    tk.save(graph, path := tmp_path / "m.tflite", target="micro")
    operands = [x for op in Listing(path).main().walk() for x in op.inputs]
    assert {x.dtype.name for x in operands} <= {"float32", "int32"}
    assert error(*run_litert(path, feeds), expected) < (2e-2 if mode == "dynamic" else 1e-5)
