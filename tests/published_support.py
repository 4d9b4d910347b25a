"""The published ONNX models that need no special handling, and inputs for them."""

import numpy as np

MODELS = [
    "basic_pitch",
    "gtcrn_stream",
    "magika_standard_v3_3",
    "mnist",
    "silero_vad",
    "squeezenet_fp16",
    "ultraface_rfb_320",
]


def sample(spec):
    if "value" in spec:
        return np.array(spec["value"], spec["dtype"])
    bounds = spec.get("low", 0), spec.get("high", 1)
    return np.random.default_rng(0).uniform(*bounds, spec["shape"]).astype(spec["dtype"])
