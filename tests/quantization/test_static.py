"""Static quantization: its arithmetic, where its grids go, and what it refuses."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx_support import Sym, normal, parse_model, run_ort
from quantization_support import (
    Net,
    counts,
    grids,
    images,
    of_kind,
    packed,
    quantized_layers,
    residual_network,
    run,
)

import tensorkiln as tk
from tensorkiln import ops
from tensorkiln.ir.types import I8
from tensorkiln.quantization import observing
from tensorkiln.quantization.grids import Grid, Range, round_away


def f32(*values):
    return np.array(values, np.float32)


def dense_layer(matrix, bias, data, **options):
    net = Net(x=data)
    net("Gemm", "x", f32(*matrix), f32(*bias), transB=1)
    graph = tk.quantize(net.graph(), calibration=[{"x": data}], **options)
    (product,), (adding,) = of_kind(graph, ops.matmul), of_kind(graph, ops.add)
    return graph, packed(product.operands[1]), packed(adding.operands[1])


@pytest.mark.parametrize(
    ("span", "scale", "zero_point"),
    [
        ((-1, 3), 4 / 255, -64),
        ((0.1, 63.85), 63.85 / 255, -128),
        ((-0.125, 63.625), 0.25, -128),
        ((-4, -1), 4 / 255, 127),
        ((0, 0), 1 / 255, -128),
    ],
)
def test_grid_of_a_range(span, scale, zero_point):
    assert Grid.covering(Range(*span), I8) == (pytest.approx(scale), zero_point, I8)


def test_ties_round_away_from_zero():
    below = np.nextafter(np.float32(0.5), 0)
    assert round_away(f32(0.5, -0.5, 2.5, -2.5, below)).tolist() == [1, -1, 3, -3, 0]


def test_weights_and_bias_of_the_worked_case():
    matrix, data = [[1.27, -0.5, 0.1], [0.02, -2.54, 1]], f32([0, 127.5, 1])
    _, (levels, scale), (bias, bias_scale) = dense_layer(matrix, [1, -0.25], data)
    assert levels.T.tolist() == [[127, -50, 10], [1, -127, 50]]
    np.testing.assert_allclose(scale.ravel(), [0.01, 0.02], 1e-6)
    assert (bias.dtype, bias.ravel().tolist()) == (np.int32, [200, -25])
    np.testing.assert_allclose(bias_scale, 0.5 * scale)


def test_a_large_bias_raises_its_weights_scale():
    matrix, data = [[127 * 2**-12], [1]], f32([0], [255 * 2**-10])
    _, (levels, scale), (bias, _) = dense_layer(matrix, [1024, 0.5], data)
    assert levels.tolist() == [[32, 127]]
    np.testing.assert_allclose(scale.ravel(), [2**-10, 1 / 127], 1e-6)
    assert bias[0, 0] == pytest.approx(2**30, rel=1e-6)


@pytest.mark.parametrize("weight", [0, 1e-30])
def test_a_dead_channel_keeps_its_bias(weight):
    _, (_, scale), (bias, step) = dense_layer([[weight], [90]], [0.003, 1], f32([0], [500]))
    assert (scale > 0).all()
    assert (bias * step)[0, 0] == pytest.approx(0.003, rel=1e-4)


@pytest.mark.parametrize(
    ("op_type", "scale", "zero_point"),
    [
        ("Softmax", 1 / 256, -128),
        ("Sigmoid", 1 / 256, -128),
        ("Tanh", 1 / 128, 0),
        ("LpNormalization", 1 / 128, 0),
        ("LogSoftmax", 1 / 16, 127),
    ],
)
def test_fixed_grids(op_type, scale, zero_point):
    data = {"x": normal(20, 8) / 4}
    net = Net(**data)
    net(op_type, net.dense("x", 8, 16))
    graph = tk.quantize(net.graph(), calibration=[data])
    assert grids(graph)[-1] == (scale, zero_point, I8)
    assert net.error(graph, data) < 0.04


def two_branches(gain):
    data = {"x": f32([-1, 0], [4, 0], [0, -3], [0, 2])}
    net = Net(**data)
    parts = [net("MatMul", "x", f32([1], [0])), net("MatMul", "x", f32([0], [gain]))]
    net("Concat", *parts, axis=1)
    return tk.quantize(net.graph(), calibration=[data])


def test_concat_takes_the_union_with_no_requantizing():
    graph = two_branches(1)
    assert grids(graph)[1:] == [(pytest.approx(7 / 255), -19, I8)] * 2
    assert of_kind(graph, ops.concat)[0].result.dtype == I8


def test_concat_of_unlike_ranges_stays_float():
    assert of_kind(two_branches(500), ops.concat)[0].result.dtype == np.float32


@pytest.mark.parametrize("op_type", ["Concat", "Pad"])
def test_a_joined_constant_that_is_quantized_already_keeps_its_range(op_type):
    data = {"x": normal(20, 8)}
    net = Net(**data)
    levels = np.full((20, 1) if op_type == "Concat" else (), 100, np.int8)
    x, constant = net.dense("x", 8, 4), net("DequantizeLinear", levels, 0.2, np.int8(0))
    if op_type == "Concat":
        net.dense(net("Concat", x, constant, axis=1), 5, 4)
    else:
        net.dense(net("Pad", x, np.array([0, 0, 0, 1]), constant), 5, 4)
    assert net.error(tk.quantize(net.graph(), calibration=[data]), data) < 0.02


def test_a_joined_infinity_takes_no_grid():
    data = {"x": normal(20, 8)}
    net = Net(**data)
    joined = net("Concat", net.dense("x", 8, 4), np.full((20, 1), np.inf, np.float32), axis=1)
    net("ReduceMin", joined, np.array([1]))
    graph = tk.quantize(net.graph(), calibration=[data], io="int8")
    assert max(grid.scale for grid in grids(graph)) < 0.1


def test_moves_keep_their_inputs_grid():
    net = Net(x=normal(2, 3, 8, 8))
    x = net("MaxPool", net.conv("x", 3, 4), kernel_shape=[2, 2])
    x = net("Pad", x, np.array([0, 0, 1, 0, 0, 0, 0, 1]))
    x = net("Slice", x, np.array([1]), np.array([7]), np.array([3]))
    x = net("Resize", x, "", f32(1, 1, 2, 2), mode="linear")
    net("Transpose", net("AveragePool", x, kernel_shape=[2, 2]), perm=[0, 2, 1, 3])
    graph = tk.quantize(net.graph(), calibration=images(2))
    assert len(set(grids(graph)[1:])) == 1
    moves = of_kind(graph, ops.reduce_window, ops.pad, ops.slice_, ops.transpose)
    assert {op.result.dtype for op in moves} == {I8}
    assert net.error(graph, images(1)[0]) < 0.02


@pytest.mark.parametrize(("activations", "limit"), [("int8", 0.02), ("int16", 0.006)])
def test_a_network_is_integer_throughout(activations, limit):
    net = residual_network()
    source = net.graph()
    text = str(source)
    graph = tk.quantize(source, calibration=images(20), activations=activations)
    assert (graph.inputs, graph.outputs, str(source)) == (source.inputs, source.outputs, text)
    # One for the input, and one for each of four layers, the sum and the mean.
    assert [grid.dtype.name for grid in grids(graph)] == [activations] * 7
    assert (counts(graph)["maximum"] == 0) == (activations == "int8")
    for backend in ("reference", "cpu"):
        assert net.error(graph, images(1, 5, 3, 8, 8, start=99)[0], backend) < limit


def test_a_chain_of_elementwise_ops_is_rounded_once():
    net = Net(x=normal(2, 3, 8, 8))
    net.conv(net("LeakyRelu", net("HardSwish", net.conv("x", 3, 4))), 4, 4)
    graph = tk.quantize(net.graph(), calibration=images(4))
    assert len(grids(graph)) == 4
    assert net.error(graph, images(1)[0]) < 0.03


def test_nothing_is_rounded_on_its_way_to_a_float_op():
    data = {"x": normal(40, 16)}
    net = Net(**data)
    total = net("Add", net.dense(net("Gelu", net.dense("x", 16, 32)), 32, 16), "x")
    net("LayerNormalization", total, normal(16))
    graph = tk.quantize(net.graph(), calibration=[data])
    assert len(grids(graph)) == 2
    assert net.error(graph, data) < 0.02


def test_a_float16_model_keeps_its_signature():
    data = {"x": normal(40, 16, dtype=np.float16)}
    net = Net(**data)
    net("Relu", net("MatMul", "x", normal(16, 8, dtype=np.float16)))
    graph = tk.quantize(net.graph(), calibration=[data])
    assert (graph.outputs, quantized_layers(graph)) == (net.graph().outputs, ["matmul1"])
    assert net.error(graph, data) < 0.02


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_weights_that_are_stored_as_float16(mode):
    net, data = Net(x=normal(40, 32)), images(1, 40, 32)
    net("MatMul", "x", net("Cast", normal(32, 32, dtype=np.float16), to=TensorProto.FLOAT))
    graph = tk.quantize(net.graph(), mode=mode, calibration=data)
    assert quantized_layers(graph) == ["matmul1"]
    assert net.error(graph, data[0]) < 0.02


def test_a_model_with_no_inputs():
    net = Net()
    net.dense(net("RandomNormal", shape=[2, 4], seed=1.0), 4, 4)
    assert quantized_layers(tk.quantize(net.graph(), calibration=[{}])) == ["matmul1"]


def test_a_sequence_cannot_be_calibrated():
    model = parse_model("""
        g (seq(float[1, 2]) s) => (y) <float[2, 1] w = {1, 2}, int64 i = {0}> {
            x = SequenceAt(s, i)
            y = MatMul(x, w)
        }""")
    with pytest.raises(tk.KilnError, match="'s' is a sequence"):
        tk.quantize(tk.load(model), calibration=[{"s": [normal(1, 2)]}])


def test_a_generator_is_read_once_and_may_reuse_its_buffer():
    def refilled():
        buffer = np.empty((2, 3, 8, 8), np.float32)
        for batch in images(5):
            buffer[...] = batch["x"]
            yield {"x": buffer}

    source = residual_network().graph()
    listed, streamed = (tk.quantize(source, calibration=data) for data in (images(5), refilled()))
    assert grids(listed) == grids(streamed)


def test_a_large_batch_is_run_in_parts(monkeypatch):
    source, data = residual_network().graph(), images(1, 9, 3, 8, 8)
    whole = tk.quantize(source, calibration=data, method="minmax")
    monkeypatch.setattr(observing, "_MOST_ELEMENTS", 2000)
    parts = tk.quantize(source, calibration=data, method="minmax")
    assert [g.scale for g in grids(parts)] == pytest.approx([g.scale for g in grids(whole)])


def test_shapes_can_be_fixed_afterwards():
    graph = tk.quantize(residual_network().graph(), calibration=images(2))
    program = tk.compile(graph, backend="reference", shapes={"x": (2, 3, 8, 8)})
    assert program.outputs[0].shape == (2, 10)
    np.testing.assert_array_equal(program(images(1)[0]["x"]), run(graph, images(1)[0])[0])
    with pytest.raises(tk.KilnError, match="'x' was quantized with the shape"):
        tk.compile(graph, shapes={"x": (2, 3, 9, 9)})


def test_an_unknown_rank_is_taken_from_the_data():
    net = Net(x=Sym(normal(4, 8), 4, 8))
    net.dense("x", 8, 4)
    model = net.model()
    model.graph.input[0].type.tensor_type.ClearField("shape")
    graph = tk.quantize(tk.load(model), calibration=images(3, 4, 8))
    assert net.error(graph, images(1, 4, 8)[0]) < 0.02


@pytest.mark.parametrize("name", ["quantize_concat_mixed_ranges", "quantize_dead_channels"])
def test_the_reported_faults(test_data, name):
    folder = test_data / "cases" / name
    inputs = dict(np.load(folder / "inputs.npz"))
    graph = tk.quantize(tk.load(folder / "model.onnx"), calibration=[inputs])
    (got,), (wanted,) = run(graph, inputs, "cpu"), run_ort(folder / "model.onnx", inputs)
    for group in filter(len, (range(4), range(4, wanted.shape[1]))):
        assert np.abs(got - wanted)[:, group].max() < 0.05 * np.ptp(wanted[:, group])


def spoilt(value):
    batch = images(1)[0]
    batch["x"][0, 0, 0, 0] = value
    return [*images(1), batch]


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        (None, "needs the range of the tensor 'x'"),
        ([], "calibration data is empty.*'x'"),
        (spoilt(np.nan), "batch 1: the input 'x' holds NaN"),
        (spoilt(np.inf), "batch 1: the tensor 'x' holds NaN or an infinity"),
        (images(1, 3, 8, 8), r"'x' has the shape \[3, 8, 8\], but .* \[batch, 3, 8, 8\]"),
        (images(1, 0, 3, 8, 8), "'x' is empty in all"),
        ([{"y": normal(1, 3, 8, 8)}], "batch 0: the model has no input 'y'"),
        ([normal(1, 3, 8, 8)], "batch 0 is a ndarray, not a dict"),
        (images(1)[0], "a list or generator of dicts"),
    ],
)
def test_bad_calibration_data(calibration, message):
    with pytest.raises(tk.KilnError, match=message):
        tk.quantize(residual_network().graph(), calibration=calibration)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "int8"}, "mode cannot be 'int8'"),
        ({"mode": "dynamic", "io": "int8"}, "io is for the mode static"),
        ({"mode": "float16", "custom_ops": {"Foo": [1]}}, "custom_ops is for the mode"),
        ({"percentile": 99}, "needs the method 'percentile'"),
        ({"exclude": "conv1"}, "must be a list"),
        ({"exclude": ["nothing"]}, "'nothing' matches no layer"),
        ({"include": ["*conv"]}, "not a regular expression"),
        ({"max_error": float("nan")}, "max_error must be a number"),
        ({"mode": "dynamic", "max_error": 0.1}, "max_error needs calibration"),
        ({"report": "missing/report.json"}, "there is no folder missing"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(tk.KilnError, match=message):
        tk.quantize(residual_network().graph(), **options)
