"""The first seeds of each subject, and every case that has ever failed."""

import contextlib
from pathlib import Path

import pytest
from fuzz.properties import Inapplicable
from fuzz.subjects import SUBJECTS, kept_case

SEEDS = {
    "passes": 300,
    "text": 40,
    "native": 40,
    "targets": 60,
    "xla": 20,
    "gradients": 40,
    "quantized": 40,
    "onnx": 80,
    "tflite": 80,
    "stablehlo": 20,
    "damaged_text": 400,
    "damaged_tflite": 100,
}
FINDS = sorted(Path(__file__).with_name("finds").iterdir())


@pytest.mark.parametrize(
    ("name", "first"), [(name, first) for name in SUBJECTS for first in range(0, SEEDS[name], 20)]
)
def test_first_seeds(name, first):
    subject, checked = SUBJECTS[name], []
    for seed in range(first, first + 20):
        print("seed", seed)
        with contextlib.suppress(Inapplicable):
            subject.check(subject.make(seed), seed)
            checked.append(seed)
    assert len(checked) >= 10


@pytest.mark.parametrize("path", FINDS, ids=lambda path: path.stem)
def test_find_stays_fixed(path):
    name, data, seed = kept_case(path)
    SUBJECTS[name].check(data, seed)


@pytest.mark.parametrize("name", ["onnx", "tflite", "stablehlo"])
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint16", "uint32"])
def test_extremes_of_nothing_are_those_of_the_dtype(name, dtype):
    text = f"""module(%0 "x": {dtype}[3, 0]) -> ("low", "high") {{
      %1: {dtype}[3] = reduce(%0) {{axes=(1), combine="min", keepdims=false}}
      %2: {dtype}[3] = reduce(%0) {{axes=(1), combine="max", keepdims=false}}
      return %1, %2
    }}"""
    SUBJECTS[name].check(text.encode(), 201421)
