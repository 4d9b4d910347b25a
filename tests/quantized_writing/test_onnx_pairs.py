"""Quantized graphs as ONNX: fused by ONNX Runtime, exact in it, and the same when read back."""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnx_support import Const, make_model, normal, parse_model, run_ort
from quantized_writing.paired_models import (
    ROWS,
    Paired,
    Weights,
    X,
    conv,
    in_float,
    network,
    run_litert,
    run_optimized,
)

import tensorkiln as tk
from tensorkiln import ops
from tensorkiln.formats.tflite.targets.listing import Listing

FLOAT_LAYERS = {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "MatMulNBits"}


def written(source, folder, **options):
    """Through TFLite, since another tool's ONNX pairs would be kept as they are."""
    tk.save(tk.load(source.model), folder / "m.tflite")
    tk.save(tk.load(folder / "m.tflite"), folder / "m.onnx", **options)
    onnx.checker.check_model(folder / "m.onnx", full_check=True)
    return folder / "m.onnx"


@pytest.mark.parametrize("opset", [None, 13])
@pytest.mark.parametrize("integer_ends", [False, True])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_a_network_is_fused(tmp_path, dtype, integer_ends, opset):
    source = network(dtype, integer_ends=integer_ends)
    (found,), ran = run_optimized(written(source, tmp_path, opset=opset), source.feeds)
    assert source.steps_off(found) <= 1
    fused = {"QLinearConv": 2, "QLinearAdd": 1, "QLinearGlobalAveragePool": 1, "QGemm": 1}
    assert ran.items() >= fused.items()
    assert ran["QuantizeLinear"] <= 3 and not ran.keys() & {*FLOAT_LAYERS, "Cast"}


@pytest.mark.parametrize("layer", ["Conv(x, w)", "MatMul(x, w)"])
def test_large_products_do_not_saturate(tmp_path, layer):
    # Two neighbouring products of 255 and 127 overflow the 16 bits of AVX2's instruction.
    x = 1 - np.abs(normal(1, 32, 32, 32)) / 20
    w = 1 - np.abs(normal(32, 32, 1, 1)) / 20
    weights = Weights(w, 0) if "Conv" in layer else Weights(w[:, :, 0, 0], 1)
    source = Paired(f"y = {layer}", {"x": x, "w": weights})
    (found,), ran = run_optimized(written(source, tmp_path), source.feeds)
    assert source.steps_off(found) <= 1
    assert ran["QLinearConv"] + ran["QLinearMatMul"] + ran["QGemm"] == 1


@pytest.mark.parametrize("then", ["Relu(c)", "Clip(c, zero, high)", "Clip(c, low, high)"])
def test_a_clamp_within_the_grid_leaves_the_layer_fused(tmp_path, then):
    source = Paired(*conv(then=then), grids={"y": (np.float32(0.1), np.int8(0))})
    (found,), ran = run_optimized(written(source, tmp_path), source.feeds)
    assert source.steps_off(found) <= 1
    assert ran["QLinearConv"] == 1


@pytest.mark.parametrize("last", ["y = Add(m, b)", "a = Add(m, b) y = Sin(a)"])
def test_a_product_of_sequences_is_fused(tmp_path, last):
    inputs = {"x": ROWS, "w": Weights(normal(64, 16) / 8, 1), "b": Const(normal(16))}
    source = Paired(f"m = MatMul(x, w) {last}", inputs)
    source.model.producer_name = "tensorkiln"
    tk.save(tk.load(source.model), tmp_path / "m.onnx")
    (found,), ran = run_optimized(tmp_path / "m.onnx", source.feeds)
    assert source.steps_off(found) <= 1
    assert not ran.keys() & FLOAT_LAYERS


@pytest.mark.parametrize("integer_ends", [False, True])
def test_sixteen_bits(tmp_path, integer_ends):
    source = network(np.int16, integer_ends=integer_ends)
    path = written(source, tmp_path)
    (found,), ran = run_optimized(path, source.feeds)
    assert source.steps_off(found) <= 4
    assert not ran["MatMulNBits"]
    assert onnx.TensorProto.INT16 in {x.data_type for x in onnx.load(path).graph.initializer}


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_another_tools_pairs_keep_their_types(tmp_path, dtype):
    source = network(dtype)
    tk.save(tk.load(source.model), tmp_path / "m.onnx")
    onnx.save(source.model, tmp_path / "source.onnx")
    assert source.steps_off(*run_ort(tmp_path / "m.onnx", source.feeds)) <= 1
    before, after = (
        run_optimized(tmp_path / f"{n}.onnx", source.feeds)[1] for n in ("source", "m")
    )
    assert after["QLinearConv"] >= before["QLinearConv"]
    graph = onnx.load(tmp_path / "m.onnx").graph
    stored = {x.name: onnx.numpy_helper.to_array(x).dtype for x in graph.initializer}
    zeros = {stored[node.input[2]] for node in graph.node if node.op_type == "QuantizeLinear"}
    assert zeros == {np.dtype(dtype)}
    assert all(stored.get(node.input[0]) != np.uint8 for node in graph.node)


def test_layers_are_read_back_with_signed_weights_and_integer_biases(tmp_path):
    source = network()
    graph = tk.optimize(tk.load(written(source, tmp_path)))
    packed = Counter(
        (op.operands[0].dtype.name, bool(op.operands[2].constant.any()))
        for op in graph._module.body.ops
        if op.kind is ops.dequantize and op.operands[0].constant is not None
    )
    assert packed == {("int8", False): 3, ("int32", False): 3}
    assert source.steps_off(tk.compile(graph, backend="reference")(X)) <= 1


@pytest.mark.parametrize("io", [None, "int8", "uint8"])
def test_what_quantize_makes_is_integer_in_both_formats(tmp_path, io):
    body = """
        a = Conv<pads = [1, 1, 1, 1]>(x, w, b) r = Relu(a) p = MaxPool<kernel_shape = [2, 2]>(r)
        c = Conv<pads = [1, 1, 1, 1]>(p, w, b) s = Add(c, p) g = GlobalAveragePool(s)
        f = Flatten(g) y = Gemm(f, m, b)
    """
    stored = {"w": normal(8, 8, 3, 3) / 8, "b": normal(8), "m": normal(8, 8)}
    nodes = list(parse_model(f"g () => (y) {{ {body} }}").graph.node)
    model, feeds = make_model(nodes, {"x": X} | {n: Const(x) for n, x in stored.items()}, ["y"])
    graph = tk.quantize(tk.load(model), calibration=[feeds], io=io)
    if io:
        feeds = {"x": (normal(*X.shape) * 30 + 128 * (io == "uint8")).astype(io)}
    expected = tk.compile(graph, backend="reference")(feeds["x"]).astype(float)
    for suffix in ("onnx", "tflite"):
        tk.save(graph, tmp_path / f"m.{suffix}")
    (by_ort,), ran = run_optimized(tmp_path / "m.onnx", feeds)
    (by_litert,) = run_litert(tmp_path / "m.tflite", feeds)
    for found in (by_ort, by_litert):
        assert found.dtype == (io or "float32")
        assert np.abs(found - expected).max() <= (2 if io else np.ptp(expected) / 100)
    assert not ran.keys() & FLOAT_LAYERS
    assert in_float(Listing(tmp_path / "m.tflite").main().walk()) in ([], ["TRANSPOSE"] * (not io))


@pytest.mark.parametrize(("layer", "shape"), [("Conv", (16, 16, 1, 1)), ("MatMul", (16, 16))])
def test_an_excluded_layer_stays_float_in_onnx_runtime(tmp_path, layer, shape):
    steps = f"a = {layer}(x, w0) [middle] b = {layer}(a, w1) y = {layer}(b, w2)"
    model = parse_model(f"g (float[1, 16, 8, 16] x) => (y) {{ {steps} }}")
    for i in range(3):
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(normal(*shape, seed=i), f"w{i}")
        )
    feeds = {"x": normal(1, 16, 8, 16)}
    graph = tk.quantize(tk.load(model), calibration=[feeds], exclude=["middle"])
    tk.save(graph, tmp_path / "m.onnx")
    (found,), ran = run_optimized(tmp_path / "m.onnx", feeds)
    assert sum(ran[name] for name in FLOAT_LAYERS) == 1
    wanted = tk.compile(graph, backend="reference")(feeds["x"])
    assert np.linalg.norm(found - wanted) <= 2e-3 * np.linalg.norm(wanted)


STEPS = np.random.default_rng(0).integers(0, 256, (2, 4, 6, 6), np.uint8)
STORED = {
    "s": Const(0.03),
    "t": Const(0.02),
    "z": Const(np.uint8(128)),
    "middle": Const(np.int8(0)),
    "s4": Const([0.01, 0.02, 0.04, 0.03]),
    "z4": Const(np.uint8([128] * 4)),
    "s6": Const(np.float32(np.arange(1, 7) / 900)),
    "z6": Const(np.uint8([128] * 6)),
    "filters": Const(STEPS.reshape(8, 4, 3, 3)[:4]),
    "matrix": Const(STEPS[0, 0]),
    "matrices": Const(STEPS[0]),
    "small": Const(1e-3),
    "flags": STEPS[::-1] > 99,
    "huge4": Const([1e7, 1, -1e7, 0]),
    "huge6": Const([1e7, 1, -1e7, 0, 2, 3]),
}
ONE, EACH = "x = DequantizeLinear(q, s, z)", "x = DequantizeLinear(q, s4, z4)"
ONTO_ONE, ONTO_EACH = "y = QuantizeLinear(r, t, z)", "y = QuantizeLinear(r, s4, z4)"
FILTERS = "w = DequantizeLinear(filters, small, z)"
POOL = "AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]"
ANY_SCALES = [
    *("r = LeakyRelu(x)", "r = Sigmoid(x)", "r = Softmax(x)", "r = GlobalAveragePool(x)"),
    *(f"r = {POOL}>(x)", f"{FILTERS} r = Conv(x, w)"),
    "e = DequantizeLinear(q, t, z) r = Where(flags, x, e)",
    "a = Transpose<perm = [0, 1, 3, 2]>(x) r = Sigmoid(a)",
]
UNFUSABLE = [
    *(f"{EACH} {layer} {ONTO_ONE}" for layer in ANY_SCALES),
    *(f"{ONE} {layer} {ONTO_EACH}" for layer in ANY_SCALES),
    f"{ONE} r = {POOL}, dilations = [2, 1]>(x) {ONTO_ONE}",
    f"{ONE} r = {POOL}, ceil_mode = 1, count_include_pad = 1>(x) {ONTO_ONE}",
    f"{ONE} w = DequantizeLinear<axis = 1>(filters, s4, z4) r = Conv(x, w) {ONTO_ONE}",
    f"{ONE} w = DequantizeLinear<axis = 0>(matrix, s6, z6) y = MatMul(x, w)",
    f"{ONE} w = DequantizeLinear<axis = 2>(matrices, s6, z6) y = MatMul(x, w)",
    f"{EACH} y = MatMul(x, x)",
    f"{ONE} {FILTERS} r = Conv(x, w, huge4) {ONTO_ONE}",
    f"{ONE} w = DequantizeLinear(matrix, small, z) m = MatMul(x, w) r = Add(m, huge6) {ONTO_ONE}",
]


def assert_runs_optimized(body, steps, path):
    nodes = list(parse_model(f"g () => (y) {{ {body} }}").graph.node)
    used = {name for node in nodes for name in node.input}
    inputs = {name: item for name, item in STORED.items() if name in used}
    model, feeds = make_model(nodes, {"q": steps, **inputs}, ["y"])
    tk.save(tk.load(model), path)
    (found,), (expected,) = run_optimized(path, feeds)[0], run_ort(model, feeds)
    limit = 1 if found.dtype == np.uint8 else 1e-5 * np.abs(expected).max()
    assert np.abs(found.astype(float) - expected).max() <= limit


@pytest.mark.parametrize("body", UNFUSABLE)
def test_what_no_integer_kernel_computes_is_not_fused(tmp_path, body):
    assert_runs_optimized(body, STEPS, tmp_path / "m.onnx")


def test_an_int8_input_that_is_pooled_loads(tmp_path):
    body = "x = DequantizeLinear(q, s, middle) y = MaxPool<kernel_shape = [2, 2]>(x)"
    assert_runs_optimized(body, STEPS.view(np.int8), tmp_path / "m.onnx")
