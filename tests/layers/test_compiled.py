"""The neural-network ops through the whole compiler, against ONNX Runtime."""

import pytest
from layers.layer_cases import CASES
from onnx_support import assert_same, run_ort

import tensorkiln as tk

# The other tests cover every variant's meaning. Compiling is slower, so this takes one of each op.
SAMPLE = {name.partition("-")[0]: name for name in CASES}


@pytest.mark.parametrize("name", SAMPLE.values())
def test_native_code_agrees(name):
    build, tolerance = CASES[name]
    model, feeds = build()
    program = tk.compile(model, threads=1)
    assert_same(list(program.run(feeds).values()), run_ort(model, feeds), tolerance)
    assert bool(program.host_ops) == name.startswith("NonMaxSuppression")
