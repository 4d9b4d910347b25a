"""What a custom op's function may not give or use."""

import numpy as np
import pytest
from onnx_support import parse_model

import tensorkiln as tk

GAIN = tk.Variable(2.0, name="gain")


@pytest.mark.parametrize(
    ("function", "host", "message"),
    [
        (lambda x: (x * GAIN)[0], False, "uses the variable 'gain'"),
        (lambda x: [1.0, 2.0], False, "a list of numbers"),
        (lambda x: x.tolist(), True, "a list of numbers"),
    ],
)
def test_it_is_refused(function, host, message, monkeypatch):
    monkeypatch.setitem(tk.pipeline.CUSTOM_OPS, "Odd", None)
    tk.custom_op("Odd", host=host)(function)
    model = parse_model("f (float[2] x) => (float y) {y = Odd(x)}")
    with pytest.raises(tk.KilnError, match=message):
        tk.compile(model, backend="reference")(np.ones(2, np.float32))
