"""Each neural-network op, read and written again, gives ONNX Runtime its original answer."""

import onnx
import pytest
from layers.layer_cases import CASES
from onnx_support import assert_same, complete, run_ort

from tensorkiln.formats.onnx.read import read
from tensorkiln.formats.onnx.write import write

# Dilated sums, bitwise ops and scatters that add have no form at opset 11.
NEED_NEWER = ("AveragePool", "LpPool", "GatherBlockQuantized", "Col2Im")


@pytest.mark.parametrize("oldest", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_written_model_agrees(name, oldest, tmp_path):
    opset = None if not oldest else 19 if name.startswith(NEED_NEWER) else 11
    build, tolerance = CASES[name]
    model, feeds = build()
    write(complete(read(model), feeds), path := tmp_path / "model.onnx", opset=opset)
    onnx.checker.check_model(path, full_check=True)
    assert_same(run_ort(path, feeds), run_ort(model, feeds), tolerance)
