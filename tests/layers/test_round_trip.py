"""Each neural-network op, read and written again, gives ONNX Runtime its original answer."""

import onnx
import pytest
from layers.layer_cases import CASES
from onnx_support import assert_same, complete, run_ort

from tensorkiln.formats.onnx.read import read
from tensorkiln.formats.onnx.write import write


@pytest.mark.parametrize("opset", [None, 17])
@pytest.mark.parametrize("name", CASES)
def test_written_model_agrees(name, opset, tmp_path):
    build, tolerance = CASES[name]
    model, feeds = build()
    write(complete(read(model), feeds), path := tmp_path / "model.onnx", opset=opset)
    onnx.checker.check_model(path, full_check=True)
    assert_same(run_ort(path, feeds), run_ort(model, feeds), tolerance)
