"""Each family of ops, written as TFLite, gives ONNX Runtime's answer in LiteRT."""

import numpy as np
import pytest
from layers.layer_cases import CASES
from onnx_support import Const, Sym, normal, op_model, parse_model
from tflite_writer.written import KERNELS, check, optimized, run_litert

from tensorkiln.formats.tflite.write import lower

IMAGE = normal(2, 4, 7, 8)
DEEP = normal(2, 3, 2, 3, 2, 3, 2)
POINTS = np.array([-20, -3, -0.6, -0.2, -1e-3, 0, 1e-3, 0.3, 0.9, 5], np.float32)


def weights(*shape):
    return Const(normal(*shape, seed=1))


def integers(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min + 1, limits.max, shape, dtype)


def check_op(*arguments, **options):
    return check(*op_model(*arguments, **options))


OWN_OPS = [
    ("CONV_2D", "Conv", [IMAGE, weights(6, 4, 3, 2), weights(6)], {"pads": [2, 0, 1, 1]}),
    ("CONV_2D", "Conv", [IMAGE, weights(6, 2, 3, 3)], {"group": 2, "dilations": [2, 1]}),
    ("CONV_2D", "Conv", [normal(2, 4, 9), weights(5, 4, 3), weights(5)], {"strides": [2]}),
    ("CONV_2D", "Conv", [IMAGE, normal(3, 4, 2, 2)], {}),
    ("CONV_3D", "Conv", [normal(1, 2, 4, 5, 6), weights(3, 2, 2, 3, 1)], {"strides": [1, 2, 3]}),
    ("DEPTHWISE_CONV_2D", "Conv", [IMAGE, weights(8, 1, 3, 3)], {"group": 4, "pads": [1] * 4}),
    (
        "TRANSPOSE_CONV",
        "ConvTranspose",
        [IMAGE, weights(4, 3, 4, 4), weights(3)],
        {"strides": [2, 2], "pads": [1] * 4},
    ),
    (
        "TRANSPOSE_CONV",
        "ConvTranspose",
        [IMAGE, weights(4, 3, 3, 3), weights(3)],
        {"strides": [2, 3], "pads": [1, 1, 0, 2]},
    ),
    (
        "MAX_POOL_2D",
        "MaxPool",
        [IMAGE],
        {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4},
    ),
    (
        "MAX_POOL_2D",
        "MaxPool",
        [normal(2, 3, 9)],
        {"kernel_shape": [2], "strides": [2], "ceil_mode": 1},
    ),
    ("AVERAGE_POOL_2D", "AveragePool", [IMAGE], {"kernel_shape": [3, 3], "pads": [1] * 4}),
    (
        "AVERAGE_POOL_2D",
        "AveragePool",
        [IMAGE],
        {"kernel_shape": [3, 3], "pads": [1] * 4, "count_include_pad": 1},
    ),
    ("MEAN", "GlobalAveragePool", [IMAGE], {}),
    ("FULLY_CONNECTED", "Gemm", [normal(3, 4), weights(5, 4), weights(5)], {"transB": 1}),
    ("FULLY_CONNECTED", "MatMul", [IMAGE, weights(8, 3)], {}),
    ("BATCH_MATMUL", "MatMul", [IMAGE, normal(1, 4, 8, 3)], {}),
    ("SOFTMAX", "Softmax", [IMAGE], {}),
    ("LOG_SOFTMAX", "LogSoftmax", [IMAGE], {}),
    ("GELU", "Gelu", [IMAGE], {}),
    ("GELU", "Gelu", [IMAGE], {"approximate": "tanh"}),
    ("HARD_SWISH", "HardSwish", [IMAGE * 3], {}),
    ("LEAKY_RELU", "LeakyRelu", [IMAGE], {"alpha": 0.3}),
    ("PRELU", "PRelu", [IMAGE, weights(4, 1, 1)], {}),
    ("ELU", "Elu", [IMAGE], {}),
    ("MIRROR_PAD", "Pad", [IMAGE, Const([0, 0, 2, 0, 0, 0, 3, 0])], {"mode": "reflect"}),
    ("RESIZE_BILINEAR", "Resize", [IMAGE, None, None, Const([2, 4, 5, 13])], {"mode": "linear"}),
    ("RESIZE_NEAREST_NEIGHBOR", "Resize", [IMAGE, None, Const([1, 1, 2.0, 7])], {}),
    ("ARG_MAX", "ArgMax", [IMAGE], {"axis": 1}),
    ("CUMSUM", "CumSum", [IMAGE, Const(2)], {}),
]


@pytest.mark.parametrize(("builtin", "op_type", "inputs", "attributes"), OWN_OPS)
def test_layers_become_their_own_ops(builtin, op_type, inputs, attributes):
    counts = check_op(op_type, *inputs, **attributes)
    assert counts[builtin] == 1
    assert set(counts) <= {builtin, "TRANSPOSE", "RESHAPE", "PAD", "PADV2", "SLICE"}


@pytest.mark.parametrize(
    "name",
    [
        *(name for name in CASES if name.split("-")[0] in ("Conv", "MaxPool", "AveragePool")),
        *(f"ConvTranspose-{n}" for n in range(0, 24, 5)),
        *(f"Resize-{n}" for n in (0, 1, 2, 5, 25, 36, 37, 48, 60, 72)),
        *(f"{layer}-{n}" for layer in ("LSTM", "GRU", "RNN") for n in (0, 3, 7)),
        *("Attention-1", "GroupNormalization-0", "LRN-0", "GridSample-0", "STFT-0"),
        *("QuantizeLinear-0", "DequantizeLinear-0", "QLinearConv-0", "MatMulInteger-0"),
    ],
)
def test_layers_agree(name):
    build, tolerance = CASES[name]
    check(*build(), tolerance)


@pytest.mark.parametrize(
    "op_type", ["Erf", "Tan", "Atan", "Asinh", "Softplus", "Selu", "Sign", "Round", "Sinh", "Cosh"]
)
def test_functions_agree(op_type):
    check_op(op_type, POINTS)
    check_op(op_type, POINTS[3:7] / 10)


@pytest.mark.parametrize("op_type", ["Asin", "Acos", "Atanh", "Acosh"])
def test_functions_with_a_domain_agree(op_type):
    check_op(op_type, np.abs(POINTS) + 1 if op_type == "Acosh" else POINTS[2:9])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint32, np.int32, np.int64])
@pytest.mark.parametrize("op_type", ["Add", "Mul", "Div", "Mod", "BitwiseAnd", "BitwiseOr", "Less"])
def test_integers_are_exact(op_type, dtype):
    right = integers(dtype, 40, seed=1) >> (np.arange(40) % 7 * np.dtype(dtype).itemsize).astype(
        dtype
    )
    check_op(op_type, integers(dtype, 3, 40), right | 1)


@pytest.mark.filterwarnings("error")
def test_a_mean_of_integers_is_exact():
    check_op("ReduceMean", np.arange(-9, 9, dtype=np.int32).repeat(41).reshape(-1, 41), Const([1]))
    check_op("ReduceMean", Sym(np.int32([2**30, 2**30, 5]), "n"))


def test_integers_that_need_float64_warn():
    with pytest.warns(UserWarning, match="Pow.* computes integers through float64"):
        check_op("Pow", np.int32([2, 4]), Const(np.float32([3, 0.5])))


@pytest.mark.parametrize("step", ["strides", "dilations"])
@pytest.mark.parametrize("groups", [1, 2])
def test_steps_of_over_sixteen_bits(step, groups):
    filters = weights(2, 2 // groups, 2)
    check_op("Conv", normal(1, 2, 40010), filters, group=groups, **{step: [40000]})


def test_float16_keeps_its_dtype():
    check(*op_model("Mul", IMAGE.astype(np.float16), IMAGE.astype(np.float16)), 1e-3)


def test_float64_keeps_its_dtype_and_warns_of_its_precision():
    with pytest.warns(UserWarning, match="float64 tensors in float32"):
        check(*op_model("Mul", IMAGE.astype(np.float64), IMAGE.astype(np.float64)), 1e-3)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Transpose", [DEEP], {"perm": [6, 4, 2, 0, 5, 3, 1]}),
        ("Transpose", [DEEP], {"perm": [0, 1, 4, 5, 2, 3, 6]}),
        ("Div", [DEEP, normal(2, 1, 2, 1, 2, 1, 2)], {}),
        ("Less", [DEEP, normal(2, 3, 2)], {}),
        ("Expand", [normal(2, 1, 2, 1, 2, 1, 2), Const(DEEP.shape)], {}),
        ("Slice", [DEEP, Const([1, -1]), Const([3, -9]), Const([1, 5]), Const([1, -2])], {}),
        ("Pad", [DEEP, Const([0, 1, 0, 0, 2, 0, 0] * 2), Const(1.5)], {}),
        ("Concat", [DEEP, DEEP], {"axis": 3}),
        ("ReduceMax", [DEEP, Const([0, 2, 5])], {"keepdims": 0}),
        ("Softmax", [DEEP], {"axis": 3}),
        ("MatMul", [DEEP, normal(3, 1, 3, 1, 2, 4)], {}),
        ("Gather", [DEEP, np.array([[2, -1]])], {"axis": 3}),
    ],
)
def test_high_ranks(op_type, inputs, attributes):
    check_op(op_type, *inputs, **attributes)


@pytest.mark.parametrize("wrap", [np.array, Const])
def test_negative_indices(wrap):
    table = normal(5, 3)
    check_op("Gather", table, wrap([-1, 0, -5, 3]))
    check_op("Gather", Sym(table, "n", 3), wrap([-1, 0]))
    check_op("GatherElements", table, wrap([[-1, 0], [2, -3]]), axis=1)
    check_op("GatherND", table, wrap([[-1, -2], [2, 0]]))
    check_op("ScatterND", table, wrap([[-1], [2]]), normal(2, 3))
    check_op("ScatterElements", table, wrap([[-1, 2]]), normal(1, 2), axis=1, reduction="add")


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k(largest):
    check_op("TopK", IMAGE, Const([3]), axis=2, largest=largest, outputs=2)


def test_sizes_that_depend_on_data():
    check_op("NonZero", IMAGE > 1)
    check_op("Reshape", IMAGE, np.array([8, -1, 2]))
    corners = np.abs(normal(1, 30, 2))
    boxes = np.concatenate([corners, corners + 1], axis=2)
    check_op("NonMaxSuppression", boxes, normal(1, 2, 30), Const([9]), Const([0.4]), Const([-0.5]))


@pytest.mark.parametrize("taken", [False, True])
def test_branches_capture_values_and_sizes(taken):
    model = parse_model("""g (bool c, float[n, 3] x) => (y) {
        twice = Add(x, x)
        y = If(c) <then_branch = a () => (t) { t = Concat<axis = 0>(twice, x) },
                   else_branch = b () => (e) { e = Identity(x) }>
    }""")
    assert check(model, {"c": np.array(taken), "x": normal(4, 3)})["IF"] == 1


@pytest.mark.parametrize("limit", [5, 100])
def test_loop_whose_tensor_grows(limit):
    model = parse_model("""g (float[1] x, float limit) => (y) {
        go = Constant<value = bool {1}>()
        y = Loop("", go, x) <body = b (int64 i, bool c, float[m] v) => (more, w) {
            last = ReduceSum(v)
            w = Concat<axis = 0>(v, last)
            total = ReduceSum<keepdims = 0>(w)
            more = Less(total, limit)
        }>
    }""")
    feeds = {"x": np.ones(1, np.float32), "limit": np.array(limit, np.float32)}
    assert check(model, feeds)["WHILE"] == 1


def test_recurrence_over_any_number_of_steps():
    steps = Sym(normal(5, 2, 3), "steps", "batch", 3)
    options = {"hidden_size": 4, "direction": "bidirectional", "outputs": 3}
    assert check_op("LSTM", steps, weights(2, 16, 3), weights(2, 16, 4), **options)["WHILE"] == 2


@pytest.mark.parametrize("limit", [3, 50])
def test_loop_stacks_rows_until_it_stops(limit):
    model = parse_model("""g (float[2] x, float limit) => (y, rows) {
        go = Constant<value = bool {1}>()
        y, rows = Loop("", go, x) <body = b (int64 i, bool c, float[2] v) => (more, w, row) {
            w = Add(v, v)
            row = Neg(v)
            total = ReduceSum<keepdims = 0>(w)
            more = Less(total, limit)
        }>
    }""")
    check(model, {"x": np.ones(2, np.float32), "limit": np.array(limit, np.float32)})


@pytest.mark.parametrize("shape", [(1, 600, 600, 2), (360000, 2)])
def test_long_sums_do_not_drift(shape):
    x = 100.1 + normal(*shape) / 100
    model, feeds = op_model("ReduceMean", x, Const(list(range(x.ndim - 1))), keepdims=0)
    for kernels in KERNELS:
        (found,) = run_litert(lower(optimized(model, feeds)), feeds, kernels)
        np.testing.assert_allclose(found, x.reshape(-1, 2).mean(0, np.float64), rtol=1e-5)


def test_tensors_with_no_elements():
    model = parse_model("""g (float[n, 2] x) => (y) <int64[1] one = {1}> {
        none = Slice(x, one, one, one)
        weights = Softmax(none)
        y = ReduceSum(weights, one)
    }""")
    check(model, {"x": normal(3, 2)})
