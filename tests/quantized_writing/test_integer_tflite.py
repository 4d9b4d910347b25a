"""Quantized ONNX models as TFLite: in LiteRT, against ONNX Runtime on the source."""

import json

import numpy as np
import pytest
from onnx_support import Const, normal
from quantized_writing.paired_models import (
    ROWS,
    Offset,
    Paired,
    Weights,
    X,
    conv,
    in_float,
    network,
    run_litert,
    with_open_batch,
)
from targets.test_profiles import left_to_the_cpu
from tflite_reader import tflite_models as made
from tflite_reader.tflite_models import LiteRT

import tensorkiln as tk
from tensorkiln.formats.tflite.targets.listing import Listing
from tensorkiln.formats.tflite.targets.profile_file import load_profile

KERNELS = ("AUTO", "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "BUILTIN_REF")
OTHER = normal(2, 8, 6, 6, seed=1) * 3
POSITIVE = np.abs(X) + 0.5
CHANNELS = 1 + normal(8, 1, 1) / 4


def ints(*values):
    return Const(values, np.int64)


def one(op, x=X, **others):
    return f"y = {op}({', '.join(['x', *others])})", {"x": x, **others}


POOL = "<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>"
# The builtin that must run on integers, the model, and whether there is an int16 kernel.
CASES = {
    "conv": ("CONV_2D", conv("<pads = [1, 1, 1, 1]>"), True),
    "conv with one scale": ("CONV_2D", conv(axis=None), True),
    "conv with pads": ("PAD", conv("<pads = [1, 1, 1, 1], strides = [2, 2]>"), True),
    "conv with relu": ("CONV_2D", conv(then="Relu(c)"), True),
    "conv with relu6": ("CONV_2D", conv(then="Clip(c, zero, high)"), True),
    "conv with a clip": ("CONV_2D", conv(then="Clip(c, low, high)"), True),
    "conv with a bias of bytes": (
        "CONV_2D",
        one("Conv", w=Weights(normal(4, 8, 3, 3), 0), b=Offset(normal(4))),
        True,
    ),
    "conv in groups": ("CONV_2D", conv("<group = 2>", (4, 4, 3, 3)), True),
    "conv in 1-D": ("CONV_2D", conv(shape=(4, 8, 3), x=X[..., 0]), True),
    "conv of any batch": ("CONV_2D", conv(x=with_open_batch(X)), True),
    "depthwise": ("DEPTHWISE_CONV_2D", conv("<group = 8>", (16, 1, 3, 3)), True),
    "dilated": ("DEPTHWISE_CONV_2D", conv("<group = 8, dilations = [2, 2]>", (8, 1, 2, 2)), True),
    "transposed": (
        "TRANSPOSE_CONV",
        conv("<strides = [2, 2], pads = [1, 1, 1, 1]>", (8, 4, 3, 3), op="ConvTranspose", axis=1),
        True,
    ),
    "gemm": (
        "FULLY_CONNECTED",
        one("Gemm<transB = 1>", ROWS[0], w=Weights(normal(7, 64), 0), b=Const(normal(7))),
        True,
    ),
    "matmul": ("FULLY_CONNECTED", one("MatMul", ROWS, w=Weights(normal(64, 7), 1)), True),
    "batch matmul": ("BATCH_MATMUL", one("MatMul", X + 1, o=OTHER - 2), True),
    "add": ("ADD", one("Add", o=OTHER), True),
    "sub": ("SUB", one("Sub", o=OTHER[:, :, :1]), True),
    "mul": ("MUL", one("Mul", o=OTHER[:1, :, :1, :1]), True),
    "add a float constant": ("ADD", one("Add", c=Const(CHANNELS)), True),
    "mul by a stored constant": ("MUL", one("Mul", c=Offset(CHANNELS)), True),
    "div by a number": ("MUL", one("Div", c=Const(-3.0)), True),
    "neg": ("MUL", one("Neg"), True),
    "max": ("MAXIMUM", one("Max", o=OTHER), True),
    "squared difference": (
        "SQUARED_DIFFERENCE",
        ("d = Sub(x, o) y = Mul(d, d)", {"x": X, "o": OTHER}),
        False,
    ),
    "max pool": ("MAX_POOL_2D", one(f"MaxPool{POOL}", X - 1), True),
    "average pool": ("DEPTHWISE_CONV_2D", one("AveragePool<kernel_shape = [3, 3]>"), True),
    "global pool": ("MEAN", one("GlobalAveragePool"), True),
    "long mean": ("MEAN", one("GlobalAveragePool", normal(1, 2, 70, 70) + 1), True),
    "sum": ("SUM", one("ReduceSum", axes=ints(1)), True),
    "reduce max": ("REDUCE_MAX", one("ReduceMax", axes=ints(1)), True),
    "concat": ("CONCATENATION", one("Concat<axis = 1>", o=OTHER), True),
    "pad": ("PAD", one("Pad", pads=ints(0, 0, 1, 2, 0, 0, 2, 1)), True),
    "pad with a number": ("PADV2", one("Pad", p=ints(0, 0, 1, 2, 0, 0, 2, 1), c=Const(0.7)), True),
    "reflect": (
        "MIRROR_PAD",
        one('Pad<mode = "reflect">', pads=ints(0, 0, 1, 2, 0, 0, 2, 1)),
        True,
    ),
    "slice": ("STRIDED_SLICE", one("Slice", a=ints(0), e=ints(8), n=ints(1), s=ints(2)), True),
    "gather": ("GATHER", one("Gather<axis = 1>", i=ints(5, 0, 3)), True),
    "expand": ("BROADCAST_TO", one("Expand", X[:1], s=ints(3, 8, 6, 6)), True),
    "depth to space": ("TRANSPOSE", one("DepthToSpace<blocksize = 2>"), True),
    "nearest": (
        "RESIZE_NEAREST_NEIGHBOR",
        ("y = Resize(x, , s)", {"x": X, "s": Const([1.0, 1, 2, 2])}),
        True,
    ),
    "bilinear": (
        "RESIZE_BILINEAR",
        ('y = Resize<mode = "linear">(x, , s)', {"x": X, "s": Const([1.0, 1, 2, 2])}),
        True,
    ),
    "softmax": ("SOFTMAX", one("Softmax", OTHER), True),
    "log softmax": ("LOG_SOFTMAX", one("LogSoftmax", X * 2), False),
    "logistic": ("LOGISTIC", one("Sigmoid", OTHER), True),
    "tanh": ("TANH", one("Tanh"), True),
    "relu": ("QUANTIZE", one("Relu"), True),
    "leaky relu": ("LEAKY_RELU", one("LeakyRelu<alpha = 0.2>"), True),
    "prelu": ("PRELU", one("PRelu", s=Const(CHANNELS / 4)), False),
    "prelu with stored slopes": ("PRELU", one("PRelu", s=Offset(CHANNELS / 4)), False),
    "hard swish": ("HARD_SWISH", one("HardSwish", OTHER), False),
    "gelu": ("GELU", one("Gelu"), False),
    "elu": ("ELU", one("Elu"), False),
    "abs": ("ABS", one("Abs"), True),
    "exp": ("EXP", one("Exp", X / 2), True),
    "log": ("LOG", one("Log", POSITIVE), False),
    "sqrt": ("SQRT", one("Sqrt", POSITIVE), False),
    "rsqrt": ("RSQRT", ("r = Sqrt(x) y = Reciprocal(r)", {"x": POSITIVE}), False),
    "hard sigmoid": ("ADD", one("HardSigmoid", X * 1.5), True),
    "silu": ("LOGISTIC", ("s = Sigmoid(x) y = Mul(x, s)", {"x": X}), True),
    "scale and shift": (
        "MUL",
        ("m = Mul(x, c) y = Add(m, c)", {"x": X, "c": Const(CHANNELS)}),
        True,
    ),
}


def written(source, folder, **options):
    tk.save(tk.load(source.model), folder / "m.tflite", **options)
    return folder / "m.tflite", list(Listing(folder / "m.tflite").main().walk())


# From TFLite's 8-bit quantization specification.
ONE_GRID = """AVERAGE_POOL_2D CONCATENATION MAX_POOL_2D RESHAPE RESIZE_BILINEAR PAD PADV2 GATHER
    TRANSPOSE MAXIMUM MINIMUM SLICE"""
FIXED_GRIDS = {
    **dict.fromkeys(("L2_NORMALIZATION", "TANH"), (1 / 128, 0)),
    **dict.fromkeys(("LOGISTIC", "SOFTMAX"), (1 / 256, -128)),
    "LOG_SOFTMAX": (16 / 256, 127),
}
FEATURE_AXES = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0}


def assert_follows_specification(op):
    result = op.outputs[0].grid
    if op.name in ONE_GRID.split():
        assert {x.grid for x in op.inputs if x.dtype == np.int8} == {result}
    assert result[:2] == FIXED_GRIDS.get(op.name, result[:2])
    if op.name in FEATURE_AXES:
        x, weights, bias = op.inputs
        steps, sums = weights.quantization, bias.quantization
        assert (weights.dtype, bias.dtype) == (np.int8, np.int32) and weights.data.min() >= -127
        assert not steps.zero_point.any() and not sums.zero_point.any()
        assert steps.scale.size == 1 or steps.axis == FEATURE_AXES[op.name]
        np.testing.assert_allclose(sums.scale, x.grid.scale * steps.scale, rtol=1e-6)


def assert_agrees(source, path, steps):
    for op in Listing(path).main().walk():
        if op.outputs[0].dtype == np.int8 and op.outputs[0].quantization:
            assert_follows_specification(op)
    off = {k: source.steps_off(*run_litert(path, source.feeds, k)) for k in KERNELS}
    assert max(off.values()) <= steps, off


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
@pytest.mark.parametrize("name", CASES)
def test_op_runs_on_integers(tmp_path, name, dtype):
    builtin, model, has_int16 = CASES[name]
    # Of a float input, these would choose first and round afterwards.
    source = Paired(*model, dtype, integer_ends=name in ("slice", "gather"))
    path, operators = written(source, tmp_path)
    # The 16-bit kernels' tables and multipliers have fewer bits than their results.
    assert_agrees(source, path, 8 if dtype == np.int16 else 2)
    assert [load_profile("litert").rejection(op) for op in operators] == [None] * len(operators)
    if has_int16 or dtype != np.int16:
        assert builtin in [op.name for op in operators if op.outputs[0].quantization]
        assert in_float(operators) == []


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
def test_integer_ends_leave_no_float_tensor(tmp_path, dtype):
    source = network(dtype, integer_ends=True)
    path, operators = written(source, tmp_path, target="micro" if dtype != np.uint8 else None)
    assert_agrees(source, path, 4)
    assert all(x.dtype != np.float32 for op in operators for x in op.inputs + op.outputs)
    main = Listing(path).main()
    for tensor, name in ((main.inputs[0], "x"), (main.outputs[0], "y")):
        assert (tensor.dtype, *tensor.grid[:2]) == (dtype, *source.grids[name])
    sums = np.int64 if dtype == np.int16 else np.int32
    assert [op.inputs[2].dtype for op in operators if "CONV" in op.name] == [sums] * 2


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_weights_with_a_zero_point_take_the_unsigned_kernels(tmp_path, dtype):
    source = network(dtype, Offset)
    path, operators = written(source, tmp_path)
    assert_agrees(source, path, 2)
    assert {op.outputs[0].dtype.name for op in operators[:-1]} == {"uint8"}
    assert [op.name for op in operators].count("QUANTIZE") <= 2


def test_a_target_without_unsigned_kernels_gets_weights_about_zero(tmp_path):
    source = network(np.int8, Offset)
    with pytest.warns(UserWarning, match="rounded again"):
        path, operators = written(source, tmp_path, target="micro")
    assert_agrees(source, path, 3)
    assert {op.outputs[0].dtype.name for op in operators[:-1]} == {"int8"}


def test_an_op_with_no_integer_kernel_is_a_float_island(tmp_path):
    body = "t0 = MatMul(x, w) t1 = Sin(t0) y = MatMul(t1, w)"
    source = Paired(body, {"x": ROWS, "w": Weights(normal(64, 64) / 8, 1)}, integer_ends=True)
    path, operators = written(source, tmp_path)
    assert_agrees(source, path, 2)
    names = ["FULLY_CONNECTED", "DEQUANTIZE", "SIN", "QUANTIZE", "FULLY_CONNECTED"]
    assert [op.name for op in operators] == names


def test_a_delegate_gets_the_float_op_that_it_takes(tmp_path):
    source = Paired(*CASES["hard swish"][1])
    path, operators = written(source, tmp_path, target="xnnpack")
    assert_agrees(source, path, 1)
    assert in_float(operators) == ["HARD_SWISH"]
    assert all(map(load_profile("xnnpack").accepts, operators))


def test_layers_of_both_widths_meet(tmp_path):
    body = "t0 = MatMul(x, w) t1 = MatMul(t0, w) y = MatMul(t1, w)"
    grids = {"t0": (np.float32(2e-4), np.int16(0))}
    source = Paired(body, {"x": ROWS, "w": Weights(normal(64, 64) / 8, 1)}, grids=grids)
    path, operators = written(source, tmp_path)
    assert_agrees(source, path, 2)
    layers = [op.outputs[0].dtype.name for op in operators if op.name == "FULLY_CONNECTED"]
    assert layers == ["int16", "int16", "int8"]


@pytest.mark.parametrize("ratio", [1e-6, 1e-3, 0.02, 100, 1e4])
@pytest.mark.parametrize(
    "name", ["conv", "matmul", "add", "mul", "global pool", "relu", "hard swish", "leaky relu"]
)
def test_no_ratio_of_scales_breaks_a_kernel(tmp_path, name, ratio):
    scale, zero = Paired(*CASES[name][1]).grids["y"]
    source = Paired(*CASES[name][1], grids={"y": (np.float32(scale * ratio), zero)})
    assert_agrees(source, written(source, tmp_path)[0], 2)


@pytest.mark.parametrize(
    ("model", "stays"),
    [
        (one("Softmax", normal(2, 500) / 4), "SOFTMAX"),
        (one("Mul", POSITIVE, c=Const(CHANNELS)), None),
        (("a = Add(x, c) y = Relu(a)", {"x": X, "c": Const(np.float32([0.3, -1e4] * 3))}), "ADD"),
    ],
)
def test_an_op_stays_float_where_integers_would_lose_its_result(tmp_path, model, stays):
    source = Paired(*model)
    path, operators = written(source, tmp_path)
    assert_agrees(source, path, 1)
    assert in_float(operators) == [stays] * bool(stays)


def test_arg_max_reads_the_integers(tmp_path):
    source = Paired(*one("ArgMax<axis = 1, keepdims = 0>"))
    path, operators = written(source, tmp_path)
    assert_agrees(source, path, 0)
    assert [op.name for op in operators] == ["QUANTIZE", "ARG_MAX"]


def test_versions_follow_the_dtype(tmp_path):
    versions = {op.name: op.version for op in written(network(), tmp_path)[1]}
    expected = {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 4, "ADD": 2, "MEAN": 2}
    assert versions.items() >= (expected | {"QUANTIZE": 1, "DEQUANTIZE": 2}).items()


@pytest.mark.parametrize(
    "name",
    [
        *("ad01_int8", "dtln_quant_1", "hello_world_int8", "kws_int8", "kws_ref_model_float32"),
        *("mobilenet_v1_0.25_128_uint8", "mobilenet_v2_1.0_224_ptq", "vww_96_int8"),
    ],
)
def test_published_model_comes_back_bit_for_bit(test_data, tmp_path, name):
    from tflite_reader.test_tflite_published import sample

    key, rng = f"tflite/{name}.tflite", np.random.default_rng(0)
    specs = json.loads((test_data / "models/index.json").read_text())[key]["inputs"]
    path, arrays = test_data / "models" / key, [sample(test_data, s, rng) for s in specs.values()]
    tk.save(tk.load(path), tmp_path / "m.tflite")
    assert (tmp_path / "m.tflite").stat().st_size < 1.05 * path.stat().st_size
    for found, expected in zip(
        *(LiteRT(file, "AUTO")(*arrays) for file in (tmp_path / "m.tflite", path)), strict=True
    ):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize(
    ("name", "operand", "scale"),
    [("RESHAPE", [3, 4], 0.5), ("TILE", [2, 1], 0.5), ("RESHAPE", [2, 6], 0.25)],
)
def test_integers_that_are_only_moved_keep_their_grids(tmp_path, dtype, name, operand, scale):
    zero = 0 if dtype == "int16" else 3
    x, y = made.grid(dtype, (2, 6), 0.5, zero), made.T(dtype, scale=scale, zero=zero)
    path = made.write(tmp_path, made.graph([made.op(name, [x, made.const(operand)], [y])]))
    tk.save(tk.load(path), tmp_path / "m.tflite")
    copy = LiteRT(tmp_path / "m.tflite")
    made.assert_agree(copy(x.data), LiteRT(path)(x.data))
    ends = copy.interpreter.get_input_details() + copy.interpreter.get_output_details()
    assert [end["quantization"] for end in ends] == [(0.5, zero), (scale, zero)]


def test_trained_ranges_become_integer_layers(test_data, tmp_path):
    path = test_data / "models/tensorflow/mobilenet_v1_0.5_cifar10_fakequant.pb"
    graph = tk.load(path, outputs=["MobilenetV1/Squeeze"])
    feeds = {"images": np.random.default_rng(0).random((1, 128, 128, 3), np.float32)}
    tk.save(graph, tmp_path / "m.tflite")
    expected = tk.compile(graph, backend="reference")(feeds["images"])
    (found,) = run_litert(tmp_path / "m.tflite", feeds)
    assert np.abs(found - expected).max() <= 5e-2 * np.abs(expected).max()
    # The graph has no range for its input.
    assert in_float(Listing(tmp_path / "m.tflite").main().walk()) == ["CONV_2D"]


def test_a_product_that_ends_in_float_is_hybrid(tmp_path):
    source = Paired("m = MatMul(x, w) y = Sin(m)", {"x": ROWS, "w": Weights(normal(64, 8) / 8, 1)})
    path, operators = written(source, tmp_path)
    assert_agrees(source, path, 3)
    assert [op.inputs[1].dtype for op in operators if op.name == "FULLY_CONNECTED"] == [np.int8]


def test_a_target_of_integers_only_gets_integer_layers(tmp_path):
    ops = (
        "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED ADD MEAN MAX_POOL_2D RESHAPE TRANSPOSE QUANTIZE"
    )
    profile = f'version = 1\n[[accept]]\nops = {ops.split()}\ndtypes = ["int8"]\n'
    (tmp_path / "npu.toml").write_text(profile)
    source = network(integer_ends=True)
    assert_agrees(source, written(source, tmp_path, target=tmp_path / "npu.toml")[0], 2)


@pytest.mark.parametrize("name", ["conv with pads", "batch matmul", "average pool", "softmax"])
def test_xnnpack_takes_what_its_profile_says(tmp_path, name):
    really, by_profile = left_to_the_cpu(written(Paired(*CASES[name][1]), tmp_path)[0])
    assert by_profile == really


def test_a_branch_holds_integer_layers(tmp_path):
    body = """
        y = If(c) <then_branch = a () => (float[2, 5, 8] p) {
            q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) w = DequantizeLinear(k, s, z)
            m = MatMul(d, w) r = QuantizeLinear(m, t, z) p = DequantizeLinear(r, t, z)
        }, else_branch = b () => (float[2, 5, 8] e) { f = Cast<to = 1>(k) e = MatMul(x, f) }>
    """
    stored = {"s": Const(0.03), "t": Const(0.3), "z": Const(np.int8(0))}
    stored["k"] = Const((normal(64, 8) * 30).astype(np.int8))
    source = Paired(body, {"x": ROWS, "c": np.array(True), **stored}, None)
    path, operators = written(source, tmp_path)
    assert_agrees(source, path, 0.31)
    assert [op.outputs[0].dtype.name for op in operators if op.name == "FULLY_CONNECTED"] == [
        "int8",
        "float32",
    ]
