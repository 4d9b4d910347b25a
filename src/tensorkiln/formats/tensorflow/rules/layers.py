"""Products, norms, the softmax family and fused recurrent cells."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln import ops
from tensorkiln.formats.common import einsum
from tensorkiln.formats.tensorflow.importer import by_port
from tensorkiln.formats.tensorflow.node import Node, reads
from tensorkiln.formats.tensorflow.rules.elementwise import FORMULAS
from tensorkiln.formats.tensorflow.rules.windows import conv
from tensorkiln.ir import Value, dims
from tensorkiln.ir.types import I64
from tensorkiln.ops import Builder


@reads("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def matmul(node: Node, b: Builder, x: Value, y: Value) -> Value:
    flags = ("adj_x", "adj_y") if node.op.startswith("Batch") else ("transpose_a", "transpose_b")
    x, y = (
        b.cast(
            b.swap_axes(z, z.rank - 2, z.rank - 1) if node[flag] else z, node.get("Tout", z.dtype)
        )
        for z, flag in zip((x, y), flags, strict=True)
    )
    return b.matmul(x, y)


@reads("Cross")
def cross(node: Node, b: Builder, x: Value, y: Value) -> Value:
    def turned(z: Value, steps: int) -> Value:
        return b.gather(z, b.constant([(i + steps) % 3 for i in range(3)], I64), z.rank - 1)

    return b.sub(b.mul(turned(x, 1), turned(y, 2)), b.mul(turned(x, 2), turned(y, 1)))


@reads("Einsum")
def einstein_sum(node: Node, b: Builder, *operands: Value) -> Value:
    return einsum.einsum(b, node["equation"], *operands)


def _per_channel(node: Node, vector: Value, x: Value) -> Value:
    return node.b.along(vector, x.rank - 1 if node.channels_last else 1, x.rank)


@reads("BiasAdd", "BiasAddV1")
def bias_add(node: Node, b: Builder, x: Value, bias: Value) -> Value:
    return b.add(x, _per_channel(node, bias, x))


def _normalised(node: Node, x: Value, parameters: Sequence[Value], epsilon: float) -> Value:
    """By a scale, an offset, a mean and a variance, which may be wider than `x`."""
    b, stretched = node.b, [_per_channel(node, vector, x) for vector in parameters]
    operands = b.align(b.cast(x, stretched[0].dtype), *stretched)
    return b.cast(b.emit(ops.batch_norm, *operands, epsilon=epsilon), x.dtype)


@reads("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def batch_norm(
    node: Node, b: Builder, x: Value, scale: Value, offset: Value, mean: Value, variance: Value
) -> list[Value]:
    if not node["is_training"]:
        return [
            _normalised(node, x, [scale, offset, mean, variance], node["epsilon"]),
            mean,
            variance,
        ]
    # Keras writes layer norm so: with the statistics of the batch, each row as a channel.
    axes = range(x.rank - 1) if node.channels_last else [0, *range(2, x.rank)]
    wide, count = b.cast(x, scale.dtype), dims.product(x.shape[axis] for axis in axes)
    gains = (_per_channel(node, vector, x) for vector in (scale, offset))
    result = b.emit(ops.layer_norm, *b.align(wide, *gains), axes=axes, epsilon=node["epsilon"])
    centred = b.sub(wide, b.mean(wide, axes, keepdims=True))
    unbiased = b.div(b.reduce("sum", b.mul(centred, centred), axes), dims.maximum(count - 1, 1))
    moments = [b.mean(wide, axes), unbiased]
    if (share := node["exponential_avg_factor"]) != 1:
        pairs = zip((mean, variance), moments, strict=True)
        moments = [b.add(b.mul(old, 1 - share), b.mul(new, share)) for old, new in pairs]
    return [b.cast(result, x.dtype), *moments]


@reads("BatchNormWithGlobalNormalization")
def oldest_batch_norm(
    node: Node, b: Builder, x: Value, mean: Value, variance: Value, offset: Value, scale: Value
) -> Value:
    scale = scale if node["scale_after_normalization"] else b.full(scale.shape, 1, scale.dtype)
    return _normalised(node, x, [scale, offset, mean, variance], node["variance_epsilon"])


@reads("_FusedConv2D", "_FusedMatMul", "_FusedDepthwiseConv2dNative")
def fused_layer(node: Node, b: Builder, x: Value, weights: Value, *others: Value) -> Value:
    """As Grappler writes a layer and the ops after it."""
    x, rest = (matmul if "MatMul" in node.op else conv)(node, b, x, weights), list(others)
    for name in node["fused_ops"]:
        if name in ("BiasAdd", "Add"):
            x = b.add(x, rest.pop(0)) if name == "Add" else bias_add(node, b, x, rest.pop(0))
        elif name == "FusedBatchNorm":
            x, rest = _normalised(node, x, rest[:4], node["epsilon"]), rest[4:]
        elif name == "LeakyRelu":
            x = b.leaky(x, node["leakyrelu_alpha"])
        elif name in ("Relu", "Relu6", "Elu"):
            x = FORMULAS[name](b, x)
        else:
            raise node.unsupported(f"a fused {name} is not supported")
    return x


@reads("Softmax", "LogSoftmax")
def softmax(node: Node, b: Builder, x: Value) -> Value:
    return b.emit(ops.softmax if node.op == "Softmax" else ops.log_softmax, x, axes=[x.rank - 1])


@reads("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits")
def cross_entropy(node: Node, b: Builder, logits: Value, labels: Value) -> list[Value]:
    sparse = node.op.startswith("Sparse")
    if not sparse:
        logits = b.broadcast(logits, b.broadcast_shape(logits.shape, labels.shape))
    logs = b.emit(ops.log_softmax, logits, axes=[1])
    if sparse:
        labels = b.unsqueeze(b.cast(labels, I64), [1])
        chosen = b.gather_elements(logs, labels, 1)
        labels = b.cast(b.equal(labels, b.iota(logs.shape[1])), logs.dtype)
    else:
        chosen = b.mul(logs, labels)
    return [b.neg(b.reduce("sum", chosen, [1])), b.sub(b.exp(logs), labels)]


@reads("LRN")
def response_norm(node: Node, b: Builder, x: Value) -> Value:
    size = 2 * node["depth_radius"] + 1
    terms = {"alpha": node["alpha"] * size, "beta": node["beta"], "bias": node["bias"]}
    return b.emit(ops.response_norm, x, axis=x.rank - 1, size=size, **terms)


def _gates(b: Builder, x: Value, h: Value, weights: Value, bias: Value, count: int) -> list[Value]:
    sums = b.add(b.matmul(b.concat([x, h], 1), weights), bias)
    return [b.slice_axis(sums, 1, i * h.shape[1], h.shape[1]) for i in range(count)]


@reads("LSTMBlockCell")
def lstm_cell(node: Node, b: Builder, x: Value, cell: Value, h: Value, *rest: Value) -> list[Value]:
    weights, input_peephole, forget_peephole, output_peephole, bias = rest
    admit, new, forget, output = _gates(b, x, h, weights, bias, 4)
    if node.op == "BlockLSTMV2":
        new, forget = forget, new

    def gate(total: Value, cell: Value, peephole: Value) -> Value:
        return b.logistic(b.add(total, b.mul(cell, peephole)) if node["use_peephole"] else total)

    admit, new = gate(admit, cell, input_peephole), b.tanh(new)
    forget = gate(b.add(forget, node.get("forget_bias", 0)), cell, forget_peephole)
    cell = b.add(b.mul(new, admit), b.mul(cell, forget))
    if (limit := node["cell_clip"]) > 0:
        cell = b.clamp(cell, -limit, limit)
    output, squashed = gate(output, cell, output_peephole), b.tanh(cell)
    return [admit, cell, forget, output, new, squashed, b.mul(squashed, output)]


@reads("BlockLSTM", "BlockLSTMV2")
def block_lstm(
    node: Node, b: Builder, length: Value, x: Value, cell: Value, h: Value, *rest: Value
) -> list[Any]:
    def step(time: Value, cell: Value, h: Value) -> list[Value]:
        row = b.gather(x, time, 0)
        results = lstm_cell(node, b, b.conform(row, [h.shape[0], row.shape[1]]), cell, h, *rest)
        rows = [b.select(b.less(time, length), results[port], 0) for port in node.wanted]
        return [b.conform(results[1], cell.shape), b.conform(results[6], h.shape), *rows]

    return by_port(node.wanted, b.scan(x.shape[0], [cell, h], step)[2:])


@reads("GRUBlockCell")
def gru_cell(node: Node, b: Builder, x: Value, h: Value, *rest: Value) -> list[Value]:
    gate_weights, new_weights, gate_bias, new_bias = rest
    reset, update = map(b.logistic, _gates(b, x, h, gate_weights, gate_bias, 2))
    new = b.tanh(_gates(b, x, b.mul(h, reset), new_weights, new_bias, 1)[0])
    return [reset, update, new, b.add(b.mul(update, b.sub(h, new)), new)]
