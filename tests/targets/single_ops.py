"""One-op TFLite graphs in each dtype, for asking LiteRT what it delegates."""

import numpy as np

from tensorkiln.formats.tflite.writing.graph import Model, Operator, Quantization, Subgraph, Tensor

DTYPES = ("float32", "float16", "int8", "uint8", "int16", "int32")
X = (1, 4, 4, 4)
POOL = {"filter_width": 2, "filter_height": 2, "stride_w": 2, "stride_h": 2, "padding": "VALID"}
UNARY = """ABS CEIL COS ELU EXP FLOOR GELU HARD_SWISH LOG LOGISTIC LOG_SOFTMAX NEG RELU
    RELU6 RELU_N1_TO_1 RELU_0_TO_1 ROUND RSQRT SIGN SIN SQRT SQUARE TANH L2_NORMALIZATION"""
BINARY = "ADD SUB MUL DIV MAXIMUM MINIMUM PRELU SQUARED_DIFFERENCE POW FLOOR_DIV BATCH_MATMUL"
REDUCING = "MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD"

# The name, the inputs (a tuple is a shape, and a list a constant), the result's shape and options.
CASES = [
    *((name, [X], X, {}) for name in UNARY.split()),
    *((name, [X, X], X, {}) for name in BINARY.split()),
    *((name, [X, [1, 3]], (1, 4), {}) for name in REDUCING.split()),
    *((name, [X], (1, 2, 2, 4), POOL) for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D")),
    *(("CONCATENATION", [X] * n, (n, 4, 4, 4), {}) for n in (2, 5, 6)),
    *(("STRIDED_SLICE", [(8,), [0], [4 * s], [s]], (4,), {}) for s in (1, 2)),
    *(("SOFTMAX", [X], X, {"beta": beta}) for beta in (1.0, 2.0)),
    *(("EXPAND_DIMS", [(4,), [axis]], (1, 4), {}) for axis in (0, -2)),
    *(
        (f"RESIZE_{kind}", [X, [8, 8]], (1, 8, 8, 4), {})
        for kind in ("BILINEAR", "NEAREST_NEIGHBOR")
    ),
    ("ADD", [X, X], X, {"fused_activation_function": "TANH"}),
    ("LEAKY_RELU", [X], X, {"alpha": 0.5}),
    ("SLICE", [(8,), [1], [4]], (4,), {}),
    ("RESHAPE", [X, [64]], (64,), {}),
    ("SQUEEZE", [X], (4, 4, 4), {}),
    ("TRANSPOSE", [X, [0, 3, 1, 2]], X, {}),
    ("PAD", [(4,), [[1, 1]]], (6,), {}),
    ("TILE", [(4,), [2]], (8,), {}),
    ("GATHER", [(4,), [2]], (1,), {}),
    ("DEPTH_TO_SPACE", [X], (1, 8, 8, 1), {"block_size": 2}),
    ("SPACE_TO_DEPTH", [X], (1, 2, 2, 16), {"block_size": 2}),
]


def single_op_models():
    for name, inputs, shape, options in CASES:
        for dtype in DTYPES:
            operands = [_operand(item, dtype) for item in inputs]
            yield _model(Operator(name, operands, [_operand(shape, dtype)], dict(options)))
    for dtype in DTYPES:
        yield _model(Operator("CAST", [_operand(X, dtype)], [_operand(X, "float32")]))
    for dtype in ("int8", "uint8", "int16"):
        yield _model(Operator("DEQUANTIZE", [_operand(X, dtype)], [_operand(X, "float32")]))
        for source in ("float32", "int8", "uint8", "int16"):
            yield _model(Operator("QUANTIZE", [_operand(X, source)], [_operand(X, dtype)]))


def _operand(item, dtype):
    if isinstance(item, list):
        return Tensor(np.dtype("int32"), np.shape(item), data=np.array(item, np.int32))
    if dtype not in ("int8", "uint8", "int16"):
        return Tensor(np.dtype(dtype), item)
    scaled = Quantization(np.array([1 / 256], np.float32), np.array([0]))
    return Tensor(np.dtype(dtype), item, quantization=scaled)


def _model(operator):
    inputs = [tensor for tensor in operator.inputs if tensor.data is None]
    names = [f"x{at}" for at in range(len(inputs))]
    return Model(Subgraph(inputs, operator.outputs, [operator]), names, ["y"])
