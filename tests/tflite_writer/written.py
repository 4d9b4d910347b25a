"""Writing ONNX models as TFLite, and running them in LiteRT."""

from collections import Counter

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from onnx_support import assert_same, complete, run_ort

from tensorkiln.formats.onnx.read import read
from tensorkiln.formats.tflite.write import lower, serialize
from tensorkiln.passes.order import optimize

KERNELS = ("AUTO", "BUILTIN_WITHOUT_DEFAULT_DELEGATES")


def optimized(model, feeds, **options):
    module = read(model, **options)
    if module.pending:
        module = complete(module, feeds)
    optimize(module)
    return module


def run_litert(model, feeds, kernels="AUTO"):
    interpreter = Interpreter(
        model_content=serialize(model), experimental_op_resolver_type=OpResolverType[kernels]
    )
    outputs = interpreter.get_signature_runner()(**{k: np.asarray(v) for k, v in feeds.items()})
    return [outputs[name] for name in model.output_names]


def check(model, feeds, tolerance=1e-5, **options):
    """Compares LiteRT, with and without XNNPACK, with ONNX Runtime. Counts the operators."""
    lowered, expected = lower(optimized(model, feeds), **options), run_ort(model, feeds)
    for kernels in KERNELS:
        assert_same(run_litert(lowered, feeds, kernels), expected, tolerance)
    return Counter(op.name for op in lowered.main.walk())
