"""The operators of an existing TFLite file as they stand, for judging and not for writing."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from tensorkiln.formats.nesting import check_structure
from tensorkiln.formats.reading import naming
from tensorkiln.formats.tflite import source
from tensorkiln.formats.tflite.schema import named_options
from tensorkiln.formats.tflite.tensors import SourceTensor
from tensorkiln.formats.tflite.writing.graph import Operator, Quantization, Subgraph, Tensor

# NumPy has no such dtypes.
_STAND_INS = {"int4": "int8", "int2": "int8", "uint4": "uint8", "string": "bytes"}


class Listing:
    """Packed and sparse constants stay raw bytes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with naming(path):
            self._model = source.parse(path)
        self.signatures = list(self._model.signatures)

    def default_signature(self) -> str | None:
        return self._model.default_signature()

    def main(self, signature: str | None = None) -> Subgraph:
        with naming(self._path):
            graph = self._model.entry(signature).graph
            check_structure(graph.ops, self._model.bodies)
            return self._subgraph(graph)

    def _subgraph(self, graph: source.Subgraph) -> Subgraph:
        tensors = {x: _tensor(x) for x in graph.tensors}
        operators = [
            Operator(
                "CUSTOM" if op.is_custom else op.name,
                [None if x is None else tensors[x] for x in op.inputs],
                [tensors[x] for x in op.outputs],
                named_options(op.options),
                source=op.outputs[0].name if op.outputs else "",
                subgraphs=tuple(self._subgraph(self._model.subgraphs[at]) for at in op.subgraphs),
                version=op.version,
                custom_code=op.name if op.is_custom else None,
            )
            for op in graph.ops
        ]
        inputs, outputs = ([tensors[x] for x in side] for side in (graph.inputs, graph.outputs))
        return Subgraph(inputs, outputs, operators)


def _tensor(x: SourceTensor) -> Tensor:
    kind = _STAND_INS.get(x.type_name.lower(), x.type_name.lower())
    dtype = x.dtype if x.is_plain else np.dtype(kind if kind in np.sctypeDict else object)
    shape = tuple(-1 if size is None else size for size in x.open_shape)
    is_stored = x.data is not None or (x.table.buffer and x.is_constant)
    data = x.contents if is_stored and x.is_plain and x.table.sparsity is None else x.data
    scaled, quantization = x.table.quantization, None
    if scaled is not None and scaled.scale is not None and len(scaled.scale):
        quantization = Quantization(scaled.scale, scaled.zeroPoint, scaled.quantizedDimension)
    return Tensor(dtype, shape, x.name, data, quantization, packed=x.type_name == "INT4")
