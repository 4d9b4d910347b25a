"""The error that quantization adds, at each layer and in all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln import ops, pipeline
from tensorkiln.errors import InputError, KilnError, RunError, UnsupportedError
from tensorkiln.interpret import Interpreter
from tensorkiln.ir import Array, Op
from tensorkiln.ir.types import F32, flattened
from tensorkiln.pipeline import Graph
from tensorkiln.quantization.errors import norm_error
from tensorkiln.quantization.naming import node_of
from tensorkiln.quantization.options import Options
from tensorkiln.tools import tensors
from tensorkiln.tools.runners import Model
from tensorkiln.tools.runtimes import Arrays
from tensorkiln.tools.samples import run_on_samples
from tensorkiln.transforms.quantize import quantize_with

_ROUNDING = (ops.quantize, ops.fake_quant, ops.round_dynamically)


def error_on_made_up_inputs(source: Graph, quantized: Graph) -> float | None:
    try:
        inputs, expected = run_on_samples(pipeline.compile(source), {})
        return norm_error(flattened(expected), flattened(pipeline.compile(quantized).run(inputs)))
    except (InputError, RunError, UnsupportedError):
        return None


def layer_errors(model: Model, inputs: Arrays) -> dict[str, Any]:
    """A quantized model's own are "measured". A float one is quantized as a "trial"."""
    model = model.settled(inputs)
    if model.is_quantized:
        meter = _Meter(tensors.varying(model.module.body))
        meter.call(model.module.body, tensors.arguments(model.module, inputs))
        return {"kind": "measured", "error": None, "layers": meter.layers}
    # Refining on the very inputs that it is measured on would flatter it.
    options = Options(mode="static", refine=False)
    try:
        report = quantize_with(Graph(model.module), [inputs], options, by_layer=True).report
    except KilnError as error:
        return {"kind": "trial", "error": None, "layers": [], "failure": str(error)}
    return {"kind": "trial", "error": report["error"], "layers": report["layers"]}


class _Meter(Interpreter):
    def __init__(self, varying: set[Any]) -> None:
        super().__init__()
        self.varying = varying
        self.layers: list[dict[str, Any]] = []

    def execute(self, op: Op, operands: Sequence[Any]) -> list[Any]:
        results = super().execute(op, operands)
        if op.kind in _ROUNDING and op.result in self.varying and operands[0].size:
            self._measure(op, operands, results[0])
        return results

    def _measure(self, op: Op, operands: Sequence[Array], rounded: Array) -> None:
        exact, clipped, precision = operands[0].astype(F32), None, "int8"
        if op.kind is ops.quantize:
            scale, zero = (x.astype(F32) for x in operands[1:])
            limits, precision = np.iinfo(rounded.dtype), rounded.dtype.name
            low, high, rounded = ((x - zero) * scale for x in (limits.min, limits.max, rounded))
            # A grid that starts at zero stands in for a ReLU.
            exact = np.where(low == 0, np.maximum(exact, 0), exact)
            clipped = float(np.mean((exact < low - scale) | (exact > high + scale)))
        elif op.kind is ops.fake_quant:
            precision = f"{op.bits} bits"
        node = node_of(op.operands[0].op or op)
        self.layers.append(
            {
                "name": node.name,
                "op": node.type,
                "precision": precision,
                "error": norm_error({"": exact}, {"": rounded}),
                "clipped": clipped,
            }
        )
