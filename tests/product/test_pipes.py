"""A model that can be read only once."""

import os
import threading

import pytest
from onnx_support import normal, op_model

import tensorkiln as tk


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes")
def test_a_named_pipe(tmp_path):
    model, _ = op_model("Relu", normal(3))
    os.mkfifo(pipe := tmp_path / "net.onnx")
    threading.Thread(target=pipe.write_bytes, args=[model.SerializeToString()], daemon=True).start()
    assert [spec.name for spec in tk.load(pipe).inputs] == ["in0"]
