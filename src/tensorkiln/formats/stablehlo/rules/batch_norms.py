"""Batch normalisation: inference, training and its gradient."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.formats.stablehlo.importer import Importer, reads
from tensorkiln.formats.stablehlo.source import Node
from tensorkiln.ir import Value


def _per_feature(node: Node, b: Importer, x: Value, *vectors: Value) -> list[Value]:
    return [b.along(vector, node["feature_index"], x.rank) for vector in vectors]


def _other_axes(node: Node, x: Value) -> list[int]:
    return [axis for axis in range(x.rank) if axis != node["feature_index"]]


@reads("batch_norm_inference")
def batch_norm(node: Node, b: Importer, x: Value, *parameters: Value) -> Value:
    lined_up = _per_feature(node, b, x, *parameters)
    return b.emit(ops.batch_norm, *b.align(x, *lined_up), epsilon=node["epsilon"])


@reads("batch_norm_training")
def batch_norm_training(node: Node, b: Importer, x: Value, *parameters: Value) -> list[Value]:
    mean = b.mean(x, _other_axes(node, x))
    centred = b.sub(x, *_per_feature(node, b, x, mean))
    variance = b.mean(b.mul(centred, centred), _other_axes(node, x))
    return [batch_norm(node, b, x, *parameters, mean, variance), mean, variance]


@reads("batch_norm_grad")
def batch_norm_grad(node: Node, b: Importer, x: Value, *operands: Value) -> list[Value]:
    scale, mean, variance = _per_feature(node, b, x, *operands[:3])
    gradient, axes = operands[3], _other_axes(node, x)
    deviation = b.sqrt(b.add(variance, node["epsilon"]))
    normal = b.div(b.sub(x, mean), deviation)
    weighted = b.mul(gradient, normal)
    shift, tilt = (b.mean(y, axes, keepdims=True) for y in (gradient, weighted))
    of_input = b.mul(b.div(scale, deviation), b.sub(b.sub(gradient, shift), b.mul(normal, tilt)))
    return [of_input, b.reduce("sum", weighted, axes), b.reduce("sum", gradient, axes)]
