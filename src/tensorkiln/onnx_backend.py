"""ONNX's standard `Backend` interface: `prepare(model).run(inputs)`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

import tensorkiln as tk
from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.formats.onnx.source import NEWEST_OPSET

__all__ = [
    "Backend",
    "BackendRep",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]


class BackendRep(base.BackendRep):
    """A compiled model. `program` is what `tensorkiln.compile` gave."""

    def __init__(self, graph: tk.Graph, program: tk.Program, outputs: Sequence[str] = ()) -> None:
        self.program = program
        self._inputs = [spec.name for spec in graph.inputs]
        self._outputs = list(outputs) or [spec.name for spec in graph.outputs]
        self._results = base.namedtupledict("Outputs", self._outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list in the model's order, a dict, or one array. Results also go by name."""
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, (list, tuple)) else [inputs]
            if len(arrays) != len(self._inputs):
                raise InputError(f"the model takes the inputs {self._inputs}, not {len(arrays)}")
            inputs = dict(zip(self._inputs, arrays, strict=True))
        results = self.program.run(inputs)
        return self._results(*(results[name] for name in self._outputs))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """`backend`, `threads`, `precision` and `shapes` are as for `tensorkiln.compile`."""
        if not cls.supports_device(device):
            raise UnsupportedError(f"the device '{device}' is not supported: use 'CPU'")
        # ONNX's test runner passes its own settings, such as tolerances, along with these.
        options = {key: kwargs[key] for key in ("backend", "threads", "precision") if key in kwargs}
        graph = tk.load(model, shapes=kwargs.get("shapes"))
        # A model may list an output twice, and a graph has it once.
        listed = [x.name for x in model.graph.output] if isinstance(model, onnx.ModelProto) else []
        repeats = len(listed) > len(graph.outputs)
        return BackendRep(graph, tk.compile(graph, **options), listed if repeats else ())

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node, at `opset_version` or else the newest opset."""
        if not isinstance(inputs, Mapping):
            names = [name for name in node.input if name]
            if len(inputs) != len(names):
                raise InputError(f"the node takes the inputs {names}, not {len(inputs)}")
            inputs = dict(zip(names, inputs, strict=True))
        try:
            arrays = {name: np.asarray(array) for name, array in inputs.items()}
        except ValueError:
            raise InputError("run_node takes only tensors: give a sequence to a model") from None
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        standard = node.domain in ("", "ai.onnx")
        newest = min(onnx.defs.onnx_opset_version(), NEWEST_OPSET) if standard else 1
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", newest))
        graph = helper.make_graph([node], node.op_type, declared, results)
        model = helper.make_model(graph, opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(arrays)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
