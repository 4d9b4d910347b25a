"""Single ops against ONNX Runtime, at old and new opsets and with symbolic sizes."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto
from onnx_support import (
    Const,
    Sym,
    assert_same,
    check_op,
    complete,
    interpret,
    normal,
    op_model,
    run_ort,
    run_ours,
)

from tensorkiln.errors import InputError, ModelError, RunError
from tensorkiln.formats.onnx.read import read

X = normal(3, 4, 5)
SX = Sym(X, "a", "b", "c")
INTS = np.array([[-7, -3, 0, 5], [9, 2, -8, 6]], np.int32)
FAR = 2**63 - 1


def ints(*items):
    return np.array(items, np.int64)


UNARY = """Abs Neg Sign Floor Ceil Round Exp Erf Sigmoid Sin Cos Tan Atan Sinh Cosh Tanh Asinh Relu
LeakyRelu Elu Celu Selu HardSigmoid HardSwish Softplus Softsign Mish Gelu Shrink ThresholdedRelu
Reciprocal Sqrt Log Asin Acos Acosh Atanh IsNaN IsInf Identity Softmax LogSoftmax Hardmax Shape Size
Flatten Transpose Trilu NonZero Dropout"""


@pytest.mark.parametrize("op", UNARY.split())
def test_one_input(op):
    check_op(op, Sym(2 * X, "a", "b", "c"))


@pytest.mark.parametrize("op", ["Softplus", "Mish", "Elu", "Sigmoid", "Softsign", "LogSoftmax"])
def test_large_inputs_do_not_overflow(op):
    check_op(op, np.array([[-200, -30, 0, 30, 200]], np.float32))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize(
    "op",
    [
        "Add",
        "Sub",
        "Mul",
        "Div",
        "Equal",
        "Less",
        "Greater",
        "LessOrEqual",
        "GreaterOrEqual",
        "Max",
        "Min",
        "PRelu",
    ],
)
def test_two_inputs_broadcast(op, dtype):
    dtype = np.float32 if op == "PRelu" else dtype
    check_op(op, Sym(INTS.astype(dtype), "n", "m"), np.array([2, -3, 4, 6], dtype))


MASK = X > 0
IMAGE = Sym(normal(2, 8, 4, 6), "n", 8, "h", "w")
PLACES = np.array([[1, -1, 0], [2, 0, 1]])
CASES = [
    ("Mod", [INTS, np.int32([3, -2, 4, -5])], {}),
    ("Mod", [X, np.float32(-0.7)], {"fmod": 1}),
    ("Pow", [X, ints(2, 3, 0, 1, -1)], {}),
    ("Pow", [INTS, np.float32(2)], {}),
    ("Mean", [X, X[0], X[:, :1]], {}),
    ("Sum", [X, X], {"opset": 7}),
    ("Xor", [MASK, MASK[0]], {}),
    ("BitwiseAnd", [INTS, INTS[0]], {}),
    ("BitwiseNot", [INTS], {}),
    ("BitShift", [np.uint8([1, 200]), np.uint8([3, 1])], {"direction": "LEFT"}),
    ("IsInf", [np.float32([np.inf, -np.inf, 1])], {"detect_positive": 0}),
    ("Where", [MASK[0], SX, np.float32(2)], {}),
    ("Cast", [X * 9], {"to": TensorProto.INT8}),
    ("Cast", [INTS], {"to": TensorProto.BOOL}),
    ("CastLike", [X, np.float16(0)], {}),
    ("Clip", [X], {"opset": 7, "min": -0.5}),
    ("Clip", [X, None, np.float32(0.5)], {}),
    ("Clip", [X, Const(1.0), Const(0.0)], {}),
    ("Gelu", [X], {"approximate": "tanh"}),
    ("Dropout", [X], {"opset": 12, "outputs": 2}),
    *[(op, [SX], {"opset": 11}) for op in ("Softmax", "LogSoftmax", "Hardmax")],
    ("Shape", [SX], {"start": -2, "end": 9}),
    ("Flatten", [SX], {"axis": 3}),
    ("Reshape", [SX, Const([0, -1])], {}),
    ("Reshape", [X[:0], Const([4, 0, 5])], {"allowzero": 1}),
    ("Squeeze", [Sym(X[:, :1], "a", 1, "c")], {}),
    ("Squeeze", [Sym(X[:, :1], "a", "b", 5)], {"opset": 11, "axes": [-2]}),
    ("Unsqueeze", [SX, ints(-1, 0)], {}),
    ("Expand", [Sym(X[:, :1], "a", 1, "c"), ints(2, 1, 7, 5)], {}),
    ("Expand", [Sym(X[:, :1], "a", "b", "c"), ints(3, 7, 1)], {}),
    ("Tile", [SX, ints(2, 0, 3)], {}),
    ("Tile", [SX, Const([2, 1, 3])], {}),
    ("Concat", [SX, X[:, :0], X], {"axis": -2}),
    ("Split", [SX], {"axis": 2, "num_outputs": 3, "outputs": 3}),
    ("Split", [SX], {"opset": 11, "axis": 1, "outputs": 2}),
    ("Split", [SX, ints(0, 2, 1)], {"outputs": 3}),
    ("Slice", [SX], {"opset": 9, "starts": [1, -3], "ends": [1000, -1]}),
    ("Pad", [SX], {"opset": 10, "pads": [0, 1, 2, 1, 0, -1], "value": 3.0}),
    ("DepthToSpace", [IMAGE], {"blocksize": 2}),
    ("DepthToSpace", [IMAGE], {"blocksize": 2, "mode": "CRD"}),
    ("SpaceToDepth", [IMAGE], {"blocksize": 2}),
    ("Gather", [SX, PLACES], {"axis": -1}),
    ("GatherElements", [X[0], PLACES], {"axis": 1}),
    ("GatherND", [SX, Sym(PLACES, "n", "k")], {}),
    ("GatherND", [X, ints([1], [0], [3])], {"batch_dims": 1}),
    ("Scatter", [X[0], np.abs(PLACES[:1]), X[1, :1, :3]], {"opset": 9}),
    *[
        ("ScatterElements", [X[0], PLACES * 0, X[1, :2, :3]], {"reduction": how})
        for how in ("add", "mul", "max", "min")
    ],
    ("ScatterND", [SX, PLACES[:, :2], X[0, :2]], {}),
    ("TensorScatter", [X, X[:, 1:3], ints(3, 0, 6)], {"opset": 24, "mode": "circular"}),
    ("ReverseSequence", [SX, ints(1, 3, 2, 3)], {}),
    ("ArgMax", [Sym(INTS // 9, "n", "m")], {"axis": 1, "select_last_index": 1, "keepdims": 0}),
    ("ArgMin", [SX], {"opset": 7}),
    ("CumSum", [SX, np.int64(-2)], {"exclusive": 1, "reverse": 1}),
    ("CumProd", [SX, Const(1)], {"opset": 26, "exclusive": 1}),
    ("TopK", [SX], {"opset": 9, "k": 2, "outputs": 2}),
    ("TopK", [SX, ints(3)], {"axis": 1, "largest": 0, "outputs": 2}),
    ("OneHot", [PLACES, np.int64(4), np.float32([-1, 5])], {"axis": 1}),
    ("Trilu", [SX, np.int64(-1)], {"upper": 0}),
    ("EyeLike", [Sym(X[0], "n", "m")], {"k": 1, "dtype": TensorProto.INT32}),
    ("ConstantOfShape", [ints(2, 0, 3)], {}),
    ("Constant", [], {"value_ints": [1, 2]}),
    ("Range", [np.int64(10), np.int64(3), np.int64(-3)], {}),
    ("Range", [np.int32(4), np.int32(3), np.int32(1)], {}),
    ("Range", [np.float32(0.5), np.float32(2), np.float32(0.4)], {}),
    ("MatMul", [X[0, 0], normal(2, 5, 3)], {}),
    ("MatMul", [SX, normal(2, 1, 5, 3)], {}),
    ("Gemm", [X[0], X[1], X[2, 0]], {"transA": 1, "alpha": 0.5, "beta": 2.0, "opset": 7}),
    ("Gemm", [Sym(X[0], "n", 5), Const(X[1])], {"transB": 1}),
    ("NonZero", [MASK], {}),
    ("Compress", [SX, np.array([True, False, True])], {"axis": -1}),
    ("Compress", [X, Const([False, True])], {}),
    ("Unique", [np.float32(INTS // 4)], {"sorted": 0, "outputs": 4}),
    ("Unique", [ints([2, 1, 2], [0, 5, 0])], {"axis": 1, "outputs": 4}),
    ("CenterCropPad", [X, ints(2, 7, 5)], {}),
    (
        "TfIdfVectorizer",
        [Sym(ints([1, 2, 3, 2, 3], [3, 1, 1, 2, 2]), "n", "m")],
        {
            "mode": "TFIDF",
            "min_gram_length": 1,
            "max_gram_length": 2,
            "max_skip_count": 1,
            "pool_int64s": [2, 3, 1, 2, 2, 3],
            "ngram_counts": [0, 2],
            "ngram_indexes": [2, 0, 1, 3],
            "weights": [0.5, 2.0, 3.0, 4.0],
        },
    ),
]


@pytest.mark.parametrize(("op", "inputs", "options"), CASES, ids=[case[0] for case in CASES])
def test_case(op, inputs, options):
    check_op(op, *inputs, **options)


@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize(
    "kind", ["Sum", "Prod", "Max", "Min", "Mean", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]
)
def test_reductions(kind, keepdims):
    x = Sym(np.abs(X), "a", "b", "c")
    check_op(f"Reduce{kind}", x, opset=11, axes=[-1, 0], keepdims=keepdims)
    check_op(f"Reduce{kind}", x, ints(1), keepdims=keepdims)
    check_op(f"Reduce{kind}", x, keepdims=keepdims)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_every_slice_of_every_short_vector(step):
    bounds = [-FAR, -7, -2, -1, 0, 1, 3, 7, FAR]
    tail = Const([0]), Const([step])
    from_data, _ = op_model("Slice", Sym(X[0, 0], "n"), ints(0), ints(0), *tail)
    general = read(from_data)
    for start, end in itertools.product(bounds, bounds):
        if step < 0 and end == FAR:
            continue  # ONNX Runtime reads this as "to the front", and the specification does not.
        fixed, _ = op_model("Slice", Sym(X[0, 0], "n"), Const([start]), Const([end]), *tail)
        for n in (0, 1, 5):
            feeds = {"in0": X[0, 0, :n], "in1": ints(start), "in2": ints(end)}
            expected = run_ort(from_data, feeds)
            assert_same(interpret(general, feeds), expected)
            assert_same(run_ours(fixed, {"in0": feeds["in0"]}, reread=True), expected)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("pads", [(0, 2, 1, 1, 0, 3), (1, -1, 0, 0, 1, -2)])
def test_pads(mode, pads):
    check_op("Pad", X, Const(pads), mode=mode)
    check_op("Pad", SX, ints(*pads), mode=mode)


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_pads_longer_than_the_axis_repeat_as_in_numpy(mode):
    (result,) = run_ours(*op_model("Pad", X[0, 0, :3], Const([7, 8]), mode=mode))
    np.testing.assert_array_equal(result, np.pad(X[0, 0, :3], (7, 8), mode))


def test_one_reading_serves_every_shape_that_data_asks_for():
    model, feeds = op_model("Reshape", SX, ints(0, 0, 0))
    module = read(model)
    for shape in [(0, -1, 2), (-1, 0, 1), (6, 2, 5), (1, 1, -1)]:
        feeds["in1"] = ints(*shape)
        assert_same(interpret(module, feeds), run_ort(model, feeds))
    for shape in [(-1, -1, 1), (7, 1, -1), (-2, 30, -1), (0, 0, 4)]:
        with pytest.raises(InputError, match="Reshape"):
            interpret(module, feeds | {"in1": ints(*shape)})


def test_integer_scatter_mean_rounds_down_without_overflow():
    inputs = ints(FAR, -4, 7), ints([0], [0], [1]), ints(FAR, FAR - 1, 1)
    (result,) = run_ours(*op_model("ScatterND", *inputs, opset=29, reduction="mean"))
    assert result.tolist() == [FAR - 1, -2, 7]


def test_a_seed_fixes_a_stream_that_goes_on_from_run_to_run():
    model, _ = op_model("RandomNormal", shape=[4000], mean=3.0, scale=2.0, seed=5.0)
    module = complete(read(model), {})
    (first,), (second,) = interpret(module, {}), interpret(module, {})
    assert (first.mean(), first.std()) == pytest.approx((3, 2), abs=0.1)
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(run_ours(model, {})[0], first)


def test_random_choices_follow_their_chances():
    chances = np.float32([[0.2, 0.0, 0.8]])
    logits = np.float32([[0, -np.inf, np.log(4)]])
    (picks,) = run_ours(*op_model("Multinomial", logits, sample_size=4000, seed=1.0))
    assert np.bincount(picks[0]) / 4000 == pytest.approx(chances[0], abs=0.03)
    (hits,) = run_ours(*op_model("Bernoulli", np.repeat(chances, 4000, 0), seed=1.0))
    assert hits.mean(0) == pytest.approx(chances[0], abs=0.03)
    inputs = np.ones(4000, np.float32), Const(0.75), Const(True)
    (dropped,) = run_ours(*op_model("Dropout", *inputs, seed=1))
    assert set(dropped) == {0, 4}
    assert dropped.mean() == pytest.approx(1, abs=0.1)


def test_images_decode():
    stream = np.frombuffer(b"P6 2 1 255\n" + bytes(range(6)), np.uint8)
    (pixels,) = run_ours(*op_model("ImageDecoder", stream, pixel_format="BGR"))
    assert pixels.tolist() == [[[2, 1, 0], [5, 4, 3]]]
    with pytest.raises(RunError, match="not an image"):
        run_ours(*op_model("ImageDecoder", stream[3:]))


@pytest.mark.parametrize(
    ("op", "inputs", "options", "message"),
    [
        ("Add", [X, X[:2]], {}, "does not broadcast"),
        ("Add", [X], {}, "needs 2 inputs"),
        ("Add", [X, INTS[0, 0]], {}, "mix float32 and int32"),
        ("Softmax", [X], {"axis": 3}, "axis 3 is out of range"),
        ("Concat", [X, X], {}, "'axis' is missing"),
        ("Reshape", [X, Const([7, -1])], {}, "cannot be reshaped"),
        ("Pad", [X, Const([0] * 6)], {"mode": "mirror"}, "mode is 'mirror'"),
        ("Split", [X, Const([1, 1])], {"outputs": 2}, "do not add up"),
    ],
)
def test_a_malformed_node_is_named(op, inputs, options, message):
    with pytest.raises(ModelError, match=f"{op} 'out0'.*{message}"):
        read(op_model(op, *inputs, **options)[0])
