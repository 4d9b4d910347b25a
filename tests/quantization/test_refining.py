"""Clipping, equalisation and compensated rounding each lower the error that they are meant to."""

import numpy as np
import pytest
from onnx_support import normal, run_ort
from quantization_support import Net, grids, images, of_kind, packed, run

import tensorkiln as tk
from tensorkiln import ops
from tensorkiln.quantization import rounding
from tensorkiln.quantization.sites import FLOAT, quantized

GAINS = [1, 0.03, 0.1, 0.5, 0.02, 1, 0.05, 0.2]


def input_range(data, **options):
    net = Net(x=data)
    net.dense("x", data.shape[1], 2)
    return grids(tk.quantize(net.graph(), calibration=[{"x": data}], **options))[0].range


def test_methods_of_choosing_a_range():
    data = np.random.default_rng(0).uniform(-1, 1, (2**17, 8)).astype(np.float32)
    assert input_range(data) == pytest.approx((-1, 1), abs=0.01)
    data[0, 0] = 4
    assert input_range(data, method="minmax") == pytest.approx((-1, 4), abs=0.02)
    assert input_range(data, method="percentile", percentile=95) == pytest.approx(
        (-0.9, 0.9), abs=0.01
    )
    assert 1 < input_range(data).high < 3.8


def unequal_network():
    net = Net(x=normal(2, 3, 8, 8))
    x = net("Relu", net.conv("x", 3, 8, gains=GAINS))
    x = net("MaxPool", x, kernel_shape=[2, 2])
    net("Conv", x, normal(4, 8, 1, 1) / np.float32(GAINS).reshape(-1, 1, 1))
    return net


def test_equalisation_rescues_weak_channels():
    net, unseen = unequal_network(), images(1, start=99)[0]
    plain, refined = (
        net.error(tk.quantize(net.graph(), calibration=images(20), refine=refine), unseen)
        for refine in (False, True)
    )
    assert refined < plain / 2


@pytest.mark.parametrize("batches", [1, 8])
def test_erratic_channels_keep_room_for_unseen_inputs(batches):
    """Like a late layer's, each channel is large only on a rare kind of input."""
    net = Net(x=normal(8 // batches, 16))
    hidden = net("Relu", net("MatMul", "x", np.eye(16, dtype=np.float32)))
    net("MatMul", hidden, np.ones((16, 1), np.float32))
    seen = np.full((8, 16), 0.1, np.float32)
    seen[[0, 1, 4, 5, 6], range(5)] = 1
    unseen = np.eye(16, dtype=np.float32)[-8 // batches :]
    graph = tk.quantize(net.graph(), calibration=[{"x": x} for x in np.split(seen, batches)])
    # The sums' own range is as wide as 2.5.
    np.testing.assert_allclose(run(graph, {"x": unseen})[0], 1, atol=0.02)


def residual(net, x):
    return net("Relu", net("Add", net.conv(x, 8, 8, gains=GAINS), x))


def excited(net, x):
    return net("Mul", x, net("Sigmoid", net.conv(net("GlobalAveragePool", x), 8, 8, 1)))


def shuffled(net, x):
    x = net("Transpose", net("Reshape", x, np.array([2, 2, 4, 8, 8])), perm=[0, 2, 1, 3, 4])
    return net("Reshape", x, np.array([2, 8, 8, 8]))


def forked(net, x):
    """One chain of elementwise ops goes on to a layer, and a float op reads its middle."""
    middle = net("Mul", net("Abs", x), 0.5)
    return net("Add", net("Erf", middle), net.conv(net("LeakyRelu", net("Neg", middle)), 8, 8))


BETWEEN = {
    "forked": forked,
    "residual": residual,
    "excited": excited,
    "shuffled": shuffled,
    "grouped": lambda net, x: net.conv(x, 8, 8, group=2, gains=GAINS),
    "depthwise": lambda net, x: net.conv(x, 8, 8, group=8),
    "joined": lambda net, x: net("Concat", *(net.conv(x, 8, 4, gains=GAINS[:4]),) * 2, axis=1),
    "stacked": lambda net, x: net("Concat", x, net.conv(x, 8, 8), axis=2),
    "leaky": lambda net, x: net("LeakyRelu", net.conv(x, 8, 8, gains=GAINS)),
    "squared": lambda net, x: net("Mul", x, x),
    "gated": lambda net, x: net("Mul", x, net.conv(x, 8, 8, gains=GAINS)),
    "shifted": lambda net, x: net("Add", x, 0.5),
    "swish": lambda net, x: net("HardSwish", x),
    "transposed": lambda net, x: net("Transpose", x, perm=[0, 2, 1, 3]),
    "float": lambda net, x: net("Add", net("Erf", x), x),
    "reversed": lambda net, x: net("Slice", x, *np.array([[-1], [-9], [1], [-1]])),
}


@pytest.mark.parametrize("between", BETWEEN)
def test_equalisation_keeps_the_function(between, monkeypatch):
    net = Net(x=normal(2, 3, 8, 8))
    net.conv(BETWEEN[between](net, net("Relu", net.conv("x", 3, 8, gains=GAINS))), 8, 4)
    monkeypatch.setattr(
        "tensorkiln.quantization.driver.quantized",
        lambda module, sites, _: quantized(module, sites, dict.fromkeys(sites, FLOAT)),
    )
    graph = tk.quantize(net.graph(), calibration=images(2))
    assert not grids(graph)
    assert net.error(graph, images(1, start=9)[0]) < 1e-5


def smooth(count, start=0):
    """Like photos, these vary far less from pixel to pixel than overall, and have a mean."""
    return [
        {"x": 3 + normal(4, 6, 1, 1, seed=at) + normal(4, 6, 9, 9, seed=at) / 30}
        for at in range(start, start + count)
    ]


@pytest.mark.parametrize(
    "geometry", [{}, {"group": 2, "strides": [2, 1]}, {"group": 6, "dilations": [1, 2]}]
)
def test_rounding_errors_cancel_on_correlated_inputs(geometry, monkeypatch):
    monkeypatch.setattr(rounding, "LARGEST_BLOCK", 20)
    net = Net(**smooth(1)[0])
    net("Conv", "x", normal(12, 6 // geometry.get("group", 1), 3, 3), normal(12), **geometry)
    plain, refined = (
        net.error(
            tk.quantize(net.graph(), calibration=smooth(30), activations="int16", refine=refine),
            smooth(1, 99)[0],
        )
        for refine in (False, True)
    )
    assert refined < plain / 3


def test_rounding_does_not_depend_on_the_order_of_sums():
    """BLAS sums in an order that changes with its threads. So does shuffling the rows."""
    rows, weights = 30 + normal(2000, 8) @ normal(8, 512), normal(512, 512)
    rows[:, 1::50] = rows[:, :1]
    net = Net(x=rows)
    net("Gemm", "x", weights, normal(512))
    graphs = (tk.quantize(net.graph(), calibration=[{"x": x}]) for x in (rows, rows[::-1]))
    first, second = (packed(of_kind(graph, ops.matmul)[0].operands[1])[0] for graph in graphs)
    np.testing.assert_array_equal(first, second)


def test_the_bias_makes_up_for_the_mean_error():
    data = {"x": 10 + normal(4000, 16)}
    net = Net(**data)
    net.dense("x", 16, 8)
    (wanted,) = run_ort(net.model(), data)
    plain, refined = (
        np.abs((run(graph, data)[0] - wanted).mean(0)).max()
        for refine in (False, True)
        for graph in [
            tk.quantize(net.graph(), calibration=[data], activations="int16", refine=refine)
        ]
    )
    assert refined < plain / 20


def test_what_a_relu_will_discard_takes_no_range():
    data = {"x": np.abs(normal(200, 2))}
    net = Net(**data)
    branch = net("MatMul", "x", np.float32([[1, -50], [0, 0]]))
    net("MatMul", net("Relu", net("Add", branch, "x")), normal(2, 2))
    graph = tk.quantize(net.graph(), calibration=[data])
    assert grids(graph)[1].range.low > -1.05 * data["x"].max()
    assert net.error(graph, data) < 0.02


def test_calibration_improves_four_bit_weights():
    mixing = normal(6, 64)
    data = [{"x": normal(300, 6, seed=at) @ mixing + normal(300, 64, seed=at) / 9} for at in (0, 1)]
    net = Net(**data[0])
    net.dense("x", 64, 32)
    plain, refined = (
        tk.quantize(net.graph(), mode="weights", weights="int4", calibration=calibration)
        for calibration in (None, data[:1])
    )
    assert net.error(refined, data[1]) < net.error(plain, data[1]) / 2
    levels, _ = packed(of_kind(refined, ops.dequantize)[0].result)
    assert (levels.min(), levels.max()) == (-8, 7)
