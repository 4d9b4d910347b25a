"""One op at a time, with the options that change its meaning."""

import itertools

import numpy as np
from tflite_reader.tflite_models import (
    T,
    const,
    fed,
    floats,
    graph,
    grid,
    op,
    rng,
    variable,
    weights,
)

CASES = {}
SAME, VALID = 0, 1
RELU, RELU1, RELU6, TANH = 1, 2, 3, 4


def case(name, inputs, options=None, /, out="float32", limits=None, **fields):
    outputs = [T(x) if isinstance(x, str) else x for x in (out if type(out) is list else [out])]
    key = next(k for i in itertools.count() if (k := f"{name}-{i}") not in CASES)
    quantized = {"steps": 1} if outputs[0].scale is not None else {}
    CASES[key] = graph([op(name, inputs, outputs, options, **fields)]), quantized | (limits or {})


def ints(*shape, low=-9, high=10):
    return fed(rng.integers(low, high, shape))


def bools(*shape):
    return fed(rng.random(shape) < 0.5)


def positive(*shape):
    return fed(rng.uniform(0.1, 3, shape))


def on(dtype, scale, zero=0):
    return T(dtype, scale=scale, zero=zero)


def act(number):
    return {"fusedActivationFunction": number}


DEFAULT_KERNELS = {"kernels": "BUILTIN_WITHOUT_DEFAULT_DELEGATES"}

for name in ["ABS", "CEIL", "COS", "ELU", "EXP", "FLOOR", "HARD_SWISH", "LOGISTIC", "NEG", "RELU"]:
    case(name, [floats(3, 5)])
for name in ["RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "SIGN", "SIN", "SQUARE", "TANH", "ZEROS_LIKE"]:
    case(name, [floats(3, 5)], limits=DEFAULT_KERNELS)
for name in ["LOG", "SQRT", "RSQRT", "LOG_SOFTMAX"]:
    case(name, [positive(3, 5)])
case("ROUND", [fed(np.arange(-6, 6) / 2)])
for name, activation in zip(["ADD", "SUB", "MUL", "DIV"], [RELU, RELU1, RELU6, 0], strict=True):
    case(name, [floats(2, 1, 4), floats(3, 1)], name.title(), **act(activation))
    case(name, [ints(2, 4), fed([3, -2, 5, -4])], name.title(), out="int32")
for name in ["MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD", "PRELU"]:
    case(name, [floats(2, 3, 4), floats(4)])
for name in ["FLOOR_DIV", "FLOOR_MOD"]:
    case(name, [ints(6, 4), fed([3, -2, 5, -4])], out="int32")
for name in ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]:
    case(name, [ints(9, 4, low=0, high=3), ints(4, low=0, high=3)], out="bool")
for name in ["LOGICAL_AND", "LOGICAL_OR"]:
    case(name, [bools(3, 4), bools(4)], out="bool")
case("LOGICAL_NOT", [bools(5)], out="bool")
case("POW", [positive(3, 4), floats(4)])
case("ATAN2", [fed([1, -1, 1, -1, 0, 0, -0.0, 2, 0.3]), fed([2, 2, -2, -1, 0, -1, -1, 0, -0.0])])
case("ADD_N", [floats(4), floats(4), floats(4)])
case("BITWISE_XOR", [ints(5), ints(5)], out="int32")
case("RIGHT_SHIFT", [ints(5), ints(5, low=0, high=3)], out="int32")
for dtype in ("int8", "uint32"):
    case("RIGHT_SHIFT", [fed(np.int8([-100, 100, -1]), dtype), fed([1, 40, 33], dtype)], out=dtype)
case("RIGHT_SHIFT", [fed([-100, 100]), fed([-1, -2])], out="int32")
case("FLOOR_DIV", [fed([1.0, -7.0]), fed([0.1, 2.0])])
case("LEAKY_RELU", [floats(9)], "LeakyRelu", alpha=1.5)
case("SELECT", [bools(3), floats(3, 3), floats(3, 3)])
case("SELECT_V2", [bools(3), floats(3, 3), floats(1)])
case("CAST", [floats(9)], out="int32")
case("CAST", [ints(9)], out="bool")
case("BITCAST", [floats(3)], out="uint8")
case("BITCAST", [fed([[1, 2], [65535, 7]], "uint16")], out="int32")
case("FAKE_QUANT", [floats(50)], "FakeQuant", min=-1.3, max=2.1, numBits=4)
case("BUCKETIZE", [ints(20)], "Bucketize", out="int32", boundaries=[-2.0, 0.5, 3.0])
for flag in (False, True):
    case("GELU", [floats(9)], "Gelu", approximate=flag)

for padding, stride, dilation in [(SAME, 1, 2), (SAME, 2, 1), (VALID, 3, 1), (SAME, 3, 2)]:
    steps = {"padding": padding, "strideH": stride, "strideW": 2}
    window = {**steps, "dilationHFactor": dilation, **act(RELU6)}
    case("CONV_2D", [floats(2, 8, 7, 4), weights(6, 3, 2, 4), weights(6)], "Conv2D", **window)
    inputs = [floats(2, 8, 7, 3), weights(1, 3, 2, 6), weights(6)]
    case("DEPTHWISE_CONV_2D", inputs, "DepthwiseConv2D", depthMultiplier=2, **window)
    inputs = [floats(1, 4, 8, 7, 2), weights(2, 3, 2, 2, 3), weights(3)]
    case("CONV_3D", inputs, "Conv3D", strideD=1, **window)
    for name in ["MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D"]:
        case(name, [floats(2, 8, 7, 3)], "Pool2D", filterHeight=3, filterWidth=2, **steps)
    height = 4 * stride + (padding == VALID)
    inputs = [const([1, height, 6, 5]), weights(5, 3, 2, 2), floats(1, 4, 3, 2), weights(5)]
    case("TRANSPOSE_CONV", inputs, "TransposeConv", **steps, **act(RELU))
unit = {"strideH": 1, "strideW": 1}
case("CONV_2D", [floats(1, 5, 5, 4), weights(6, 3, 3, 2), weights(6)], "Conv2D", **unit)
inputs = [const([1, 4, 3, 3, 4]), weights(3, 2, 2, 4, 2), floats(1, 2, 3, 3, 2), weights(4)]
case("CONV_3D_TRANSPOSE", inputs, "Conv3D", strideD=2, **unit)
case("FULLY_CONNECTED", [floats(2, 3, 4), weights(5, 6), weights(5)], "FullyConnected", **act(RELU))
case("FULLY_CONNECTED", [floats(2, 3, 4), weights(5, 4), None], "FullyConnected", keepNumDims=True)
for x, y in itertools.product((False, True), repeat=2):
    case("BATCH_MATMUL", [floats(2, 1, 4, 4), floats(3, 4, 4)], "BatchMatMul", adjX=x, adjY=y)
    case("CUMSUM", [floats(3, 4), const(-1)], "Cumsum", exclusive=x, reverse=y)
    for size in ([9, 3], [6, 14], [1, 21]):
        flags = {"alignCorners": x, "halfPixelCenters": y}
        inputs = [floats(1, 3, 7, 2), const(size)]
        case("RESIZE_NEAREST_NEIGHBOR", inputs, "ResizeNearestNeighbor", **flags)
        if not (x and y):
            case("RESIZE_BILINEAR", inputs, "ResizeBilinear", **flags)
case("SOFTMAX", [floats(2, 3, 5)], "Softmax", beta=0.7)
case("L2_NORMALIZATION", [fed([[0.0, 0, 0], [1, -2, 3]])], "L2Norm")
# LiteRT's reference kernel differs from its default one, which has the documented window.
terms = {"radius": 2, "bias": 1.5, "alpha": 0.3, "beta": 0.6}
case(
    "LOCAL_RESPONSE_NORMALIZATION",
    [floats(1, 2, 2, 7)],
    "LocalResponseNormalization",
    limits=DEFAULT_KERNELS,
    **terms,
)

case("SHAPE", [floats(2, 3)], "Shape", out="int64", outType=4)
case("RANK", [floats(2, 3)], out="int32")
for make in (const, fed):
    case("RESHAPE", [floats(2, 3, 4), make([4, -1, 2])])
    case("TRANSPOSE", [floats(2, 3, 4), make([2, 0, -2])])
    case("EXPAND_DIMS", [floats(2, 3), make(-2)])
    case("TILE", [floats(2, 3), make([2, 3])])
    case("FILL", [make([2, 3]), fed(1.5)])
    case("BROADCAST_TO", [floats(3, 1), make([2, 3, 4])])
    case("RANGE", [make(9), make(-2), make(-3)], out="int32")
    case("RANGE", [make(0.5), make(3.0), make(0.75)])
    case("SLICE", [floats(4, 5), make([1, 2]), const([2, 3])])
    case("SLICE", [floats(4, 5), make([1, 2]), make([-1, 2])])
    case("PAD", [floats(2, 3), make([[1, 0], [2, 3]])])
    case(
        "SPLIT_V",
        [floats(2, 7), make([2, -1, 1]), const(1)],
        "SplitV",
        ["float32"] * 3,
        numSplits=3,
    )
    case("TOPK_V2", [ints(3, 9, low=0, high=4), make(4)], out=["int32", "int32"])
    for masks in (
        {},
        {"beginMask": 1, "endMask": 6},
        {"shrinkAxisMask": 5},
        {"ellipsisMask": 2},
        {"newAxisMask": 2, "ellipsisMask": 1},
    ):
        inputs = [floats(4, 5, 6, 3), make([1, -1, -2]), make([99, 0, 6]), const([1, -2, 1])]
        case("STRIDED_SLICE", inputs, "StridedSlice", **masks)
for make, *bounds in [(const, 2, 4, 1), (const, 5, -5, -1), (fed, -3, 3, 2)]:
    inputs = [floats(9), make(bounds[:1]), const(bounds[1:2]), const(bounds[2:])]
    case("STRIDED_SLICE", inputs, "StridedSlice", offset=True)
case("RESHAPE", [floats(2, 3)], "Reshape", newShape=[3, 2])
case("RESHAPE", [floats(2, 3), const([3, 2], "int64")], "Reshape", newShape=[6])
case("SQUEEZE", [floats(1, 3, 1)], "Squeeze")
case("SQUEEZE", [floats(1, 3, 1)], "Squeeze", squeezeDims=[-1])
case("REVERSE_V2", [floats(2, 3), const([1])])
case("CONCATENATION", [floats(2, 3), floats(2, 1)], "Concatenation", axis=-1)
case("PACK", [floats(2, 3), floats(2, 3)], "Pack", axis=-2, valuesCount=2)
case("UNPACK", [floats(3, 2)], "Unpack", ["float32"] * 2, axis=-1, num=2)
case("SPLIT", [const(-1), floats(2, 6)], "Split", ["float32"] * 3, numSplits=3)
case("BROADCAST_ARGS", [fed([3, 1, 1]), fed([4, 1])], out="int32")
case("SPACE_TO_DEPTH", [floats(1, 4, 6, 3)], "SpaceToDepth", blockSize=2)
case("DEPTH_TO_SPACE", [floats(1, 2, 3, 12)], "DepthToSpace", blockSize=2)
case("SPACE_TO_BATCH_ND", [floats(2, 5, 4, 2), const([2, 3]), const([[1, 0], [0, 2]])])
case("BATCH_TO_SPACE_ND", [floats(12, 3, 2, 2), const([2, 3]), const([[1, 0], [0, 2]])])
case("MATRIX_DIAG", [floats(2, 3)])
case("MATRIX_SET_DIAG", [floats(2, 4, 3), floats(2, 3)])
case("PADV2", [floats(2, 3), const([[1, 0], [2, 3]]), fed(7.0)])
case("DILATE", [floats(2, 3), const([2, 3]), const(7.0)], limits=DEFAULT_KERNELS)
for mode in (0, 1):
    case("MIRROR_PAD", [floats(3, 4), const([[2, 0], [1, 3]])], "MirrorPad", mode=mode)

for name in ["MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"]:
    case(name, [floats(2, 3, 4), const([0, -1, 2])], "Reducer", keepDims=name == "SUM")
for name in ["REDUCE_ANY", "REDUCE_ALL"]:
    case(name, [bools(9, 2), const(1)], "Reducer", out="bool")
case("MEAN", [ints(9, 4), const(1)], "Reducer", out="int32")
case("ARG_MAX", [ints(5, 6, low=0, high=3), const(1)], "ArgMax", out="int64", outputType=4)
case("ARG_MIN", [floats(5, 6), const(0)], "ArgMin", out="int32", outputType=2)
for axis, batch in [(1, 0), (1, 1), (2, 1), (-1, -1)]:
    inputs = [floats(2, 3, 4), ints(2, 5, low=0, high=3)]
    case("GATHER", inputs, "Gather", axis=axis, batchDims=batch)
case("GATHER_ND", [floats(3, 3, 2), ints(4, 2, low=0, high=3)])
case("EMBEDDING_LOOKUP", [fed([2, 0]), weights(3, 4)])
case("EMBEDDING_LOOKUP", [fed([2, 0]), grid("int8", (3, 4), [0.1, 0.2, 0.3], make=const)])
case("ONE_HOT", [fed([[0, 2], [-1, 5]]), const(3), const(2.0), const(-1.0)], "OneHot", axis=1)
case("SCATTER_ND", [fed([[1], [3], [1]]), floats(3, 2), const([4, 2])])
case(
    "SPARSE_TO_DENSE", [fed([[0, 1], [2, 0]]), const([3, 2]), floats(2), fed(9.0)], "SparseToDense"
)
for shape in [(2, 5, 3), (2, 2, 3), (4, 2, 1)]:
    case("DYNAMIC_UPDATE_SLICE", [floats(4, 5, 3), floats(*shape), fed([1, 9, -1])])
case("SEGMENT_SUM", [floats(4, 2), fed([0, 0, 1, 2])])
for kind in ["SUM", "PROD", "MAX", "MIN"]:
    case(f"UNSORTED_SEGMENT_{kind}", [ints(4, 2), fed([2, -1, 0, 2]), const(4)], out="int32")
case("REVERSE_SEQUENCE", [floats(3, 4, 2), fed([2, 4, 0])], "ReverseSequence", seqDim=1)
case("WHERE", [bools(3, 4)], out="int64")
case("UNIQUE", [ints(12, low=0, high=5)], "Unique", out=["int32", "int32"])
corners = rng.uniform(0, 1, (30, 4))
limits = [const(8), const(0.3), const(0.2)]
case("NON_MAX_SUPPRESSION_V4", [fed(corners), positive(30), *limits], out=["int32", "int32"])
for sigma in (0.0, 0.4):
    inputs = [fed(corners), positive(30), const(25), const(0.5), const(0.9), const(sigma)]
    case("NON_MAX_SUPPRESSION_V5", inputs, out=["int32", "float32", "int32"])

channels = [0.002, 0.001, 0.003, 0.004]
for dtype, scale, zero, filters in [
    ("int8", 0.02, -5, {"dtype": "int8", "scale": channels}),
    ("uint8", 0.02, 120, {"dtype": "uint8", "scale": 0.002, "zero": 131}),
    ("int16", 1e-4, 0, {"dtype": "int8", "scale": channels}),
]:
    wide = "int64" if dtype == "int16" else "int32"
    bias = grid(wide, 4, np.multiply(filters["scale"], scale), make=const)
    x, out = grid(dtype, (1, 5, 5, 4), scale, zero), on(dtype, scale * 1.7, zero)
    own = grid(shape=(4, 3, 3, 4), make=const, **filters)
    case("CONV_2D", [x, own, bias], "Conv2D", out, **unit, **act(RELU6))
    case("TRANSPOSE_CONV", [const([1, 5, 5, 4]), own, x, bias], "TransposeConv", out, **unit)
    own = grid(shape=(1, 3, 3, 4), make=const, axis=3 * (dtype != "uint8"), **filters)
    case("DEPTHWISE_CONV_2D", [x, own, bias], "DepthwiseConv2D", out, depthMultiplier=1, **unit)
    own = grid(shape=(4, 20), make=const, **filters)
    case("FULLY_CONNECTED", [x, own, bias], "FullyConnected", out)
    for name in ["ADD", "MUL", "SUB"]:
        case(name, [x, grid(dtype, 4, scale * 0.6, zero)], name.title(), out)
    same = on(dtype, scale, zero)
    case("MEAN", [x, const([1, 2])], "Reducer", out)
    case("AVERAGE_POOL_2D", [x], "Pool2D", same, filterHeight=2, filterWidth=3, **unit)
    case("PAD", [x, const([[0, 0], [1, 2], [0, 1], [0, 0]])], out=same, limits={"steps": 0})
    case("DEQUANTIZE", [x])
    case("QUANTIZE", [floats(40)], out=same, limits={"steps": 0})
    case("QUANTIZE", [x], out=on("int8", 0.03, 7))
x = grid("int8", (4, 9), 0.05, 3)
case("SOFTMAX", [x], "Softmax", on("int8", 1 / 256, -128), beta=1.0)
case("LOGISTIC", [x], out=on("int8", 1 / 256, -128))
case("LESS", [x, grid("int8", 9, 0.031, -9)], out="bool")
parts = [grid("uint8", 9, 0.1, 100), grid("uint8", 9, 0.03, 7)]
case("CONCATENATION", parts, "Concatenation", on("uint8", 0.1, 100))
case("DEQUANTIZE", [const(rng.normal(size=5), "float16")])
nibbles = T("int4", (2, 4), np.array([0x7F, 0x18, 0xE3, 0x09], np.uint8), scale=0.5)
case("DEQUANTIZE", [nibbles])


def lstm_weights(inputs, cells, coupled=False, peepholes=False, projected=0):
    def gates(*shape):
        return [None if coupled else weights(*shape), *(weights(*shape) for _ in range(3))]

    looks = gates(cells)[:3] if peepholes else [None] * 3
    projection = [weights(projected, cells), weights(projected)] if projected else [None] * 2
    return [
        *gates(cells, inputs),
        *gates(cells, projected or cells),
        *looks,
        *gates(cells),
        *projection,
    ]


REPEATED = {"calls": 3}
for major, coupled, peepholes, projected, normed in [
    (False, False, False, 0, False),
    (True, True, True, 0, False),
    (False, False, True, 3, True),
    (True, True, False, 3, True),
]:
    own = lstm_weights(4, 5, coupled, peepholes, projected)
    own += [variable(2, projected or 5), variable(2, 5)]
    own += [x and weights(5) for x in own[:4]] if normed else []
    clips = {"cellClip": 0.9 * peepholes, "projClip": 0.6, "limits": REPEATED, **act(TANH)}
    x = floats(6, 2, 4) if major else floats(2, 6, 4)
    case(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        [x, *own],
        "UnidirectionalSequenceLSTM",
        timeMajor=major,
        **clips,
    )
    case("LSTM", [floats(2, 4), *own], "LSTM", **clips)
# LiteRT's answers vary from run to run where a batch-major LSTM's outputs are merged.
for major, merged, linked in [(False, False, None), (True, True, True), (True, False, False)]:
    shape = (6, 2, 4) if major else (2, 6, 4)
    extra, out = None if linked is None else floats(*shape), ["float32"] * (2 - merged)
    fields = {"timeMajor": major, "mergeOutputs": merged, "limits": REPEATED, **act(TANH)}
    more = [weights(5, 4) if linked else None for _ in range(8)]
    own = [*lstm_weights(4, 5), *lstm_weights(4, 5), *(variable(2, 5) for _ in range(4))]
    inputs = [floats(*shape), *own, extra, *more]
    case("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, "BidirectionalSequenceLSTM", out, **fields)
    own = [x for _ in "fb" for x in (weights(5, 4), weights(5, 5), weights(5), variable(2, 5))]
    inputs = [floats(*shape), *own, extra, *more[:2]]
    case("BIDIRECTIONAL_SEQUENCE_RNN", inputs, "BidirectionalSequenceRNN", out, **fields)
fields = {"limits": REPEATED, **act(RELU)}
case("RNN", [floats(2, 4), *own[:4]], "RNN", **fields)
case("UNIDIRECTIONAL_SEQUENCE_RNN", [floats(2, 6, 4), *own[:4]], "SequenceRNN", **fields)
inputs = [floats(2, 4), weights(6, 4), weights(6, 3), weights(3), variable(2, 18)]
case("SVDF", inputs, "SVDF", rank=2, **fields)


def integer_lstm(gain=1, projected=0, normed=False, peepholes=False, clip=0.0, **grids):
    """`grids` are the scales and zero points of `hidden` and `result`, if not the state's."""
    state, cells = (1 / 128, 4), projected or 5
    own = [grid("int8", (5, n), 0.004 * gain, make=const) for n in [4] * 4 + [cells] * 4]
    own += [grid("int16", 5, 1e-5, make=const) if peepholes else None for _ in range(3)]
    # The kernel reads no scale of a bias.
    own += [const(rng.integers(-(10**6), 10**6, 5) // (1 if normed else 999)) for _ in range(4)]
    projection = [grid("int8", (cells, 5), 0.005, make=const), grid("int32", cells, 1, make=const)]
    own += projection if projected else [None] * 2
    own += [
        variable(2, cells, dtype="int8", scale=state[0], zero=state[1]),
        variable(2, 5, dtype="int16", scale=2**-12),
    ]
    own += [const([9000] * 5, "int16", scale=1e-4) if normed else None for _ in range(4)]
    case(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        [grid("int8", (2, 6, 4), 0.02, -3), *own],
        "UnidirectionalSequenceLSTM",
        on("int8", *grids.get("result", state)),
        REPEATED | {"calls": 3 if gain == 1 else 1},
        intermediates=[
            *(on("int16", 2**-12) for _ in range(4)),
            on("int8", *grids.get("hidden", state)),
        ],
        projClip=clip,
        **act(TANH),
    )


integer_lstm()
integer_lstm(gain=12, peepholes=True)
integer_lstm(gain=12, normed=True)
integer_lstm(projected=3, hidden=(1 / 1024, 0))
integer_lstm(projected=3, clip=0.1)
integer_lstm(hidden=(1 / 200, -9), result=(0.1, 30))

for scale, flag in itertools.product((0.002, channels), (False, True)):
    own = grid("int8", (4, 3, 3, 4), scale, make=const)
    case("CONV_2D", [floats(2, 5, 5, 4), own, weights(4)], "Conv2D", **unit)
    inputs = [floats(2, 3, 8), grid("int8", (4, 8), scale, make=const), weights(4)]
    case(
        "FULLY_CONNECTED", inputs, "FullyConnected", keepNumDims=True, asymmetricQuantizeInputs=flag
    )
    inputs = [floats(2, 3, 8), grid("int8", (8, 4), 0.002, make=const)]
    case("BATCH_MATMUL", inputs, "BatchMatMul", asymmetricQuantizeInputs=flag)
inputs = [floats(2, 5, 5, 4), grid("int8", (1, 3, 3, 4), channels, axis=3, make=const), weights(4)]
case("DEPTHWISE_CONV_2D", inputs, "DepthwiseConv2D", depthMultiplier=1, **unit)
for scale in (0.002, channels):
    inputs = [
        const([2, 4, 4, 4]),
        grid("int8", (4, 2, 2, 3), scale, make=const),
        floats(2, 2, 2, 3),
    ]
    case("TRANSPOSE_CONV", inputs, "TransposeConv", padding=VALID, strideH=2, strideW=2)
inputs = [floats(2, 8), grid("uint8", (4, 8), 0.002, make=const), weights(4)]
case("FULLY_CONNECTED", inputs, "FullyConnected")
case("EMBEDDING_LOOKUP", [fed([2, 0]), grid("uint8", (3, 4), 0.1, make=const)])

inputs = [grid("int8", (2, 4), 0.02, 3), grid("int8", (6, 4), 0.005, make=const)]
inputs += [grid("int16", (6, 3), 1e-5, make=const), const([10**8, -(10**8), 999], scale=1.0)]
inputs += [variable(2, 18, dtype="int16", scale=2e-4)]
case("SVDF", inputs, "SVDF", on("int8", 0.02, 5), rank=2, **fields)

# Files that bend the specification, where the kernels leave a scale unread.
x, out = grid("int8", (1, 5, 5, 4), 0.02, -5), on("int8", 0.03, 1)
for scale in (None, 4e-5, [1e-4] * 4):
    bias = const([3000, -9000, 20000, 1], scale=scale)
    own = grid("int8", (4, 3, 3, 4), channels, make=const)
    case("CONV_2D", [x, own, bias], "Conv2D", out, **unit)
    case("TRANSPOSE_CONV", [const([1, 5, 5, 4]), own, x, bias], "TransposeConv", out, **unit)
    own = grid("int8", (4, 20), 0.002, 30, make=const)
    case("FULLY_CONNECTED", [x, own, bias], "FullyConnected", out)
other = fed([20, 3, -7, 100], "int8", scale=0.05, zero=9)
for name in ["MAXIMUM", "MINIMUM", "FLOOR_DIV", "FLOOR_MOD"]:
    case(name, [x, other], out=out)
for name in ["MAX_POOL_2D", "AVERAGE_POOL_2D"]:
    case(name, [x], "Pool2D", out, filterHeight=2, filterWidth=2, **unit)
case("RESIZE_BILINEAR", [x, const([7, 7])], "ResizeBilinear", out)
case("SELECT_V2", [fed([True, False, True, False]), x, other], out=out)
case("NEG", [x], out=out)
case("MUL", [fed([3, 4], scale=0.5), fed([5, 7], scale=0.5)], "Mul", on("int32", 0.5))
case("SUM", [floats(3, 4), const([1], scale=0.5)], "Reducer")
own = [grid("uint8", (5, n), 0.002, make=const) for n in (4, 5)]
limits = {"share": 2e-2}  # The kernel also rounds its input.
case("RNN", [floats(2, 4), *own, weights(5), variable(2, 5)], "RNN", limits=limits)
inputs = [floats(2, 5, 5, 4), grid("int8", (4, 3, 3, 2), [0.002] * 4, make=const), weights(4)]
case("CONV_2D", inputs, "Conv2D", **unit)
inputs = [grid("int8", (1, 4, 4, 3), 0.1, -5)]
window = {"filterHeight": 2, "filterWidth": 2, **unit, **act(RELU6)}
case("MAX_POOL_2D", inputs, "Pool2D", on("int8", 0.2, 10), **window)
for scale in (None, 0.1):
    inputs = [grid("int8", (2, 3, 4), scale, 3), grid("int8", (4, 5), scale, 2)]
    case("BATCH_MATMUL", inputs, "BatchMatMul", on("int32", scale), {"steps": 0})
