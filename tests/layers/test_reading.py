"""The neural-network ops against ONNX Runtime."""

import pytest
from layers.layer_cases import CASES
from onnx_support import check_model


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnx_runtime(name):
    build, tolerance = CASES[name]
    check_model(*build(), tolerance)
