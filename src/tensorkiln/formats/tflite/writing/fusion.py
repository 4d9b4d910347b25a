"""Tidying a lowered graph: unused operators go, and biases and activations join their layers."""

from __future__ import annotations

import dataclasses
from collections import Counter

import numpy as np

from tensorkiln.formats.tflite.writing.control import GUARD
from tensorkiln.formats.tflite.writing.graph import ACTIVATION, Accepts, Operator, Subgraph, Tensor
from tensorkiln.formats.tflite.writing.versions import version

_ACTIVATIONS = ("RELU", "RELU6", "RELU_N1_TO_1")
_WITH_BIAS = ("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D", "TRANSPOSE_CONV", "FULLY_CONNECTED")
_WITH_ACTIVATION = (*_WITH_BIAS, "ADD", "SUB", "MUL", "DIV", "AVERAGE_POOL_2D", "MAX_POOL_2D")


def prune(graph: Subgraph) -> None:
    live: set[Tensor | None] = set(graph.outputs)
    kept = []
    for op in reversed(graph.operators):
        needed = op.name == "CUSTOM" or not op.outputs or op.outputs[0].name == GUARD
        if needed or not live.isdisjoint(op.outputs):
            for subgraph in op.subgraphs:
                prune(subgraph)
            live.update(op.inputs)
            kept.append(op)
    graph.operators = kept[::-1]


def fuse(graph: Subgraph, accepts: Accepts | None) -> None:
    uses = Counter([*graph.outputs, *(x for op in graph.operators for x in op.inputs)])
    makers: dict[Tensor | None, Operator] = {}

    def absorbed(op: Operator, x: Tensor | None, bias: Tensor | None) -> bool:
        """Looks for the layer behind any reshapes and slices, with which both commute."""
        views = []
        while uses[x] == 1 and x in makers and makers[x].name in ("RESHAPE", "SLICE"):
            views.append(makers[x])
            x = makers[x].inputs[0]
        if uses[x] != 1 or x not in makers:
            return False
        layer = makers[x]
        chain = [*views, layer]
        fused = _with_activation(layer, op) if bias is None else _with_bias(chain, op, bias)
        if fused is None or (accepts and accepts(layer) and not accepts(fused)):
            return False
        layer.inputs, layer.options, layer.version = fused.inputs, fused.options, fused.version
        for each in chain:
            each.outputs[0].name = None
        chain[0].outputs = op.outputs
        makers[op.outputs[0]] = chain[0]
        return True

    kept = []
    for op in graph.operators:
        for subgraph in op.subgraphs:
            fuse(subgraph, accepts)
        if op.name in _ACTIVATIONS and absorbed(op, op.inputs[0], None):
            continue
        if op.name == "ADD" and (absorbed(op, *op.inputs) or absorbed(op, *op.inputs[::-1])):
            continue
        makers.update(dict.fromkeys(op.outputs, op))
        kept.append(op)
    graph.operators = kept


def _with_activation(layer: Operator, op: Operator) -> Operator | None:
    if layer.name not in _WITH_ACTIVATION or ACTIVATION in layer.options:
        return None
    # LiteRT 2.1's kernel for weights in blocks leaves its activation out.
    if any(x and x.quantization and x.quantization.block for x in layer.inputs):
        return None
    fused = dataclasses.replace(layer, options={**layer.options, ACTIVATION: op.name})
    fused.version = version(fused)
    return fused


def _with_bias(chain: list[Operator], op: Operator, bias: Tensor) -> Operator | None:
    layer = chain[-1]
    if layer.name not in _WITH_BIAS or ACTIVATION in layer.options or bias.data is None:
        return None
    old, features = layer.inputs[-1], layer.outputs[0].shape[-1:]
    assert old is not None and old.data is not None
    along_features = bias.shape[-1:] == features == (bias.data.size,)
    aligned = along_features and all(each.outputs[0].shape[-1:] == features for each in chain)
    if chain[0].outputs[0].shape != op.outputs[0].shape or not (aligned or bias.data.size == 1):
        return None
    total = Tensor(old.dtype, old.shape, bias.name, old.data + np.reshape(bias.data, -1))
    return dataclasses.replace(layer, inputs=[*layer.inputs[:-1], total])
