"""Classification losses."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.formats.onnx.node import Node, reads
from tensorkiln.ir import Value
from tensorkiln.ir.types import BOOL, I64
from tensorkiln.ops import Builder


@reads("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    node: Node, b: Builder, x: Value, labels: Value, weights: Value | None = None
) -> Value:
    reduction = node.one_of("reduction", ("none", "sum", "mean"), "mean")
    labels = b.cast(b.conform(labels, [x.shape[0], *x.shape[2:]]), I64)
    counted = b.full(labels.shape, True, BOOL)
    if "ignore_index" in node.attributes:
        counted = b.not_equal(labels, node.attr("ignore_index"))
        labels = b.select(counted, labels, 0)
    losses = b.neg(b.widen(b.squeeze(b.gather_elements(x, b.unsqueeze(labels, [1]), 1), [1])))
    shares = b.widen(b.gather(weights, labels, 0)) if weights else b.constant(1, losses.dtype)
    losses = b.select(counted, b.mul(losses, shares), 0)
    if reduction != "none":
        losses = b.reduce("sum", losses, range(labels.rank))
    if reduction == "mean":
        losses = b.div(losses, b.reduce("sum", b.select(counted, shares, 0), range(labels.rank)))
    return b.cast(losses, x.dtype)


@reads("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    node: Node, b: Builder, x: Value, labels: Value, weights: Value | None = None
) -> list[Value]:
    logs = b.emit(ops.log_softmax, x, axes=[1])
    return [negative_log_likelihood(node, b, logs, labels, weights), logs]
