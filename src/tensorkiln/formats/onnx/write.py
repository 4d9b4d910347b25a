"""Writing a module as an ONNX model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import onnx
from onnx import defs, helper

from tensorkiln import ops
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.grids import grid_of
from tensorkiln.formats.onnx.own_forms import PRODUCER
from tensorkiln.formats.onnx.source import NEWEST_OPSET
from tensorkiln.formats.onnx.writing import (  # noqa: F401  (each enters its rules)
    attention,
    control,
    elementwise,
    grids,
    guards,
    host,
    layers,
    movement,
    norms,
    quantized,
    reductions,
    windows,
)
from tensorkiln.formats.onnx.writing.fusions import prevent_wrong_fusions
from tensorkiln.formats.onnx.writing.graph import (
    DeclaredShape,
    Graph,
    Serializer,
    Tensor,
    value_info,
)
from tensorkiln.formats.onnx.writing.storage import store
from tensorkiln.formats.onnx.writing.writer import RULES, NeedsOpset, Writer
from tensorkiln.formats.reading import unique_name
from tensorkiln.ir import Module, Op, TensorType, Value, dims
from tensorkiln.ir.traverse import copy_region
from tensorkiln.ir.types import I8
from tensorkiln.passes.decompose import decompose

OLDEST_OPSET = 11
# The first with an op for every composite of a transformer.
DEFAULT_OPSET = 23
# ONNX Runtime 1.32 has no kernels for the later versions of these.
_RUN_UNTIL_21 = (ops.roi_align, ops.random.random)


def write(module: Module, path: Path, *, opset: int | None = None) -> None:
    """Without `opset`, the default is raised as far as the model's ops need."""
    newest = min(defs.onnx_opset_version(), NEWEST_OPSET)
    if opset is not None and (type(opset) is not int or not OLDEST_OPSET <= opset <= newest):
        raise UnsupportedError(
            f"cannot write {path} at opset {opset!r}: choose one from {OLDEST_OPSET} to {newest}"
        )
    module = grids.prepared(guards.with_fewer_assumptions(module))
    module = replace(module, output_names=_output_names(module))
    chosen = opset or _default_opset(list(module.body.walk()))
    while True:
        try:
            graph = _graph(module, chosen)
            break
        except UnsupportedError as error:
            if opset or not isinstance(error, NeedsOpset):
                raise UnsupportedError(f"cannot write {path} at opset {chosen}: {error}") from None
            chosen = error.opset
    ends = zip(graph.inputs + graph.outputs, module.input_names + module.output_names, strict=True)
    serializer = Serializer({tensor: name for (tensor, _), name in ends})
    source = module.metadata.get("onnx", {})
    model = _described(source, graph, chosen)
    serializer.fill(model.graph, graph)
    _declare_signature(model.graph, module, source.get("output_shapes", {}))
    store(model, serializer.initializers(), path)


def _output_names(module: Module) -> list[str]:
    """In ONNX an output with an input's name is that input. In a signature it need not be."""
    inputs = dict(zip(module.input_names, module.body.params, strict=True))
    names: list[str] = []
    for name, value in zip(module.output_names, module.body.results, strict=True):
        clashes = inputs.get(name, value) is not value
        names.append(
            unique_name(name, {*inputs, *module.output_names, *names}) if clashes else name
        )
    return names


def _default_opset(used: Sequence[Op]) -> int:
    # From opset 21, ONNX Runtime's optimizer breaks int8 activations as it turns them to uint8.
    if _has_signed_pairs(used):
        return 21 if any(map(quantized.needs_opset_21, used)) else 20
    return 21 if any(op.kind in _RUN_UNTIL_21 for op in used) else DEFAULT_OPSET


def _has_signed_pairs(used: Sequence[Op]) -> bool:
    """Whether it has int8 pairs, or may once ONNX Runtime has put one after each move."""
    read = {x for op in used if op.kind is not ops.quantize for x in op.operands}
    signed = [op for op in used if op.kind is ops.dequantize and op.operands[0].dtype == I8]
    return any(
        op.operands[0].producer(ops.quantize) or (op.result in read and grid_of(op))
        for op in signed
        if op.operands[0].constant is None
    )


def _graph(module: Module, opset: int) -> Graph:
    def has_form(op: Op) -> bool:
        return any(rule.when(op, opset) for rule in RULES.get(op.kind, ()))

    body = copy_region(module.body, {})
    decompose(body, has_form)
    w = Writer(body, opset)
    w.graph.inputs = [(Tensor(value.dtype), value.type) for value in body.params]
    inputs = dict(zip(module.input_names, w.graph.inputs, strict=True))
    w.define(body.params, [tensor for tensor, _ in w.graph.inputs], None)
    w.write_ops(body)
    named = list(zip(module.output_names, body.results, strict=True))
    results = [(w.tensor(x), x.type) for name, x in named if name not in inputs]
    control.add_outputs(w, guards.guarded(w, body, results))
    made = iter(w.graph.outputs)
    w.graph.outputs = [inputs.get(name) or next(made) for name, _ in named]
    w.graph.prune(set())
    prevent_wrong_fusions(w.graph)
    return w.graph


def _described(source: dict[str, Any], graph: Graph, opset: int) -> onnx.ModelProto:
    standard = helper.make_opsetid("", opset)
    model = onnx.ModelProto(opset_import=[standard])
    model.ir_version = helper.find_min_ir_version_for([standard])
    for domain in sorted({node.domain for node in graph.walk()} - {""}):
        model.opset_import.add(domain=domain, version=source.get("opsets", {}).get(domain, 1))
    model.producer_name, model.producer_version = PRODUCER, metadata.version("tensorkiln")
    for field in ("domain", "model_version", "doc_string"):
        if source.get(field):
            setattr(model, field, source[field])
    model.graph.name = source.get("graph_name") or "main"
    model.graph.doc_string = source.get("graph_doc_string", "")
    helper.set_model_props(model, source.get("props", {}))
    return model


def _declare_signature(graph: onnx.GraphProto, module: Module, declared: dict[str, Any]) -> None:
    """A size keeps the name that it has among the inputs, or else the one that the source gave."""
    tensors = [value for value in module.body.params if isinstance(value.type, TensorType)]
    known = {
        size: symbol.name for x in tensors for size in x.shape if (symbol := dims.as_symbol(size))
    }
    # Runtimes take equal names for equal sizes, so a name that the source reused must not be.
    meanings = {name: size for size, name in known.items()}

    def shape(name: str, value: Value) -> DeclaredShape:
        given = declared.get(name) or ()
        sizes: list[int | str | None] = []
        for axis, size in enumerate(value.shape):
            label = known.get(size) or (given[axis] if len(given) == value.rank else None)
            usable = isinstance(label, str) and not isinstance(size, int)
            named = label if usable and meanings.setdefault(str(label), size) == size else None
            sizes.append(size if isinstance(size, int) else named)
        return sizes

    values = module.body.params + module.body.results
    for info, value in zip([*graph.input, *graph.output], values, strict=True):
        if isinstance(value.type, TensorType):
            info.CopyFrom(value_info(info.name, value.type, shape(info.name, value)))
