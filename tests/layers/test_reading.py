"""The neural-network ops against ONNX Runtime."""

import numpy as np
import pytest
from layers.layer_cases import CASES, grid, integers
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnx_support import check_model, normal, op_model, run_ours

from tensorkiln.errors import KilnError


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnx_runtime(name):
    build, tolerance = CASES[name]
    check_model(*build(), tolerance)


BLOCK_FORMATS = (
    "q4_0 q4_1 q5_0 q5_1 q8_0 q8_1 q2_k q3_k q4_k q5_k q6_k q8_k iq4_nl iq4_xs tq2_0 mxfp4 "
    "tq1_0 nvfp4 q1_0 q2_0"
)
BLOCK_BYTES = [18, 20, 22, 24, 34, 36, 84, 110, 144, 176, 210, 292, 18, 136, 66, 17, 54, 36, 18, 18]


@pytest.mark.parametrize(
    ("name", "size"), list(zip(BLOCK_FORMATS.split(), BLOCK_BYTES, strict=True))
)
def test_packed_formats_agree_with_onnx_reference(name, size):
    data = np.random.default_rng(size).integers(0, 256, 600 * size, np.uint8)
    elements = {"nvfp4": 64, "q1_0": 128, "q2_0": 64}.get(name, 256 if size > 36 else 32)
    shape = [300, 2 * elements]
    model, feeds = op_model("DequantizePacked", data, format=f"gguf:{name}", shape=shape, opset=29)
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, feeds)
    np.testing.assert_allclose(run_ours(model, feeds)[0], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Conv", [(1, 3, 5, 5), (4, 2, 3, 3)], {}, "does not fit 3 channels"),
        ("Conv", [(1, 2, 5, 5), (4, 2, 3, 3)], {"strides": [1]}, "strides must hold 2 numbers"),
        ("Conv", [(1, 2, 5, 5), (4, 2, 3, 3)], {"kernel_shape": [2, 2]}, "does not match"),
        ("MaxPool", [(1, 2, 5)], {"kernel_shape": [2], "auto_pad": "SAME"}, "not one of"),
        ("Resize", [(1, 2, 5)], {}, "needs either scales or sizes"),
        ("Einsum", [(2, 3)], {"equation": "ij->ik"}, "that no input has"),
        ("Einsum", [(2, 3), (4, 2)], {"equation": "ij,jk"}, "must match"),
        ("RNN", [(1, 1, 2), (1, 3, 2), (1, 3, 3)], {"activations": ["Sine"]}, "'Sine'"),
    ],
)
def test_bad_nodes_are_named(op_type, inputs, attributes, message):
    model, feeds = op_model(op_type, *(normal(*shape) for shape in inputs), **attributes)
    with pytest.raises(KilnError, match=f"{op_type}.*{message}"):
        run_ours(model, feeds)


@pytest.mark.parametrize("since", [12, 13])
@pytest.mark.parametrize(("dtype", "zero"), [(np.uint8, 0), (np.int8, -128)])
def test_quantized_softmax(since, dtype, zero):
    operands = integers(dtype, 4, 3, 5), *grid(0.03, 7, dtype), *grid(1 / 256, zero, dtype)
    model, feeds = op_model("QLinearSoftmax", *operands, axis=1, domain="com.microsoft")
    model.graph.node[0].attribute.append(helper.make_attribute("opset", since))
    check_model(model, feeds)
