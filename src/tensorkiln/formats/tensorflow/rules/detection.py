"""Non-maximum suppression."""

from __future__ import annotations

import math

from tensorkiln import ops
from tensorkiln.formats.tensorflow.node import Node, reads
from tensorkiln.ir import Value, dims
from tensorkiln.ir.types import F32, I32, I64
from tensorkiln.ops import Builder


def _kept(b: Builder, boxes: Value, scores: Value, limit: Value, *thresholds: Value) -> Value:
    """Rows of (image, class, box), for boxes [images, n, 4] and scores [images, classes, n]."""
    boxes = b.conform(boxes, [scores.shape[0], scores.shape[2], 4])
    options = [b.cast(limit, I64), *(b.cast(x, scores.dtype) for x in thresholds)]
    operands = [boxes, scores, *(b.reshape(x, ()) for x in options)]
    return b.emit(ops.non_max_suppression, *operands, centred=False, defines=[b.fresh_symbol()])


@reads("NonMaxSuppression", *(f"NonMaxSuppressionV{version}" for version in range(2, 6)))
def suppress(
    node: Node, b: Builder, boxes: Value, scores: Value, limit: Value, *thresholds: Value
) -> list[Value]:
    if thresholds[2:] and node.static(thresholds[2]) != 0:
        raise node.unsupported("soft suppression is not supported: set soft_nms_sigma to zero")
    overlap = thresholds[0] if thresholds else b.constant(node["iou_threshold"], scores.dtype)
    least = thresholds[1] if thresholds[1:] else b.constant(-math.inf, scores.dtype)
    rows = _kept(b, b.unsqueeze(boxes, [0]), b.unsqueeze(scores, [0, 1]), limit, overlap, least)
    chosen, count = b.squeeze(b.slice_axis(rows, 1, 2, 1), [1]), rows.shape[0]
    results = [b.cast(chosen, I32), *[b.gather(scores, chosen, 0)] * node.op.endswith("5")]
    if node.get("pad_to_max_output_size"):
        size = node.size(limit, signed=False)
        results = [b.pad(x, [(0, size - count)]) for x in results]
    return [*results, b.from_sizes(count, I32)]


@reads("CombinedNonMaxSuppression")
def suppress_by_class(
    node: Node, b: Builder, boxes: Value, scores: Value, each: Value, total: Value, *limits: Value
) -> list[Value]:
    (batch, count, classes), shared = scores.shape, node.static_size(boxes.shape[2]) == 1
    scores, boxes = b.swap_axes(scores, 1, 2), b.swap_axes(boxes, 1, 2)
    images = batch if shared else batch * classes
    scores = b.reshape(scores, [images, classes if shared else 1, count])
    rows = _kept(b, b.reshape(boxes, [images, count, 4]), scores, each, *limits)
    none = b.full(scores.shape, -math.inf, scores.dtype)
    kept = b.reshape(b.scatter_nd(none, rows, b.gather_nd(scores, rows)), [batch, classes * count])
    size = node.size(total, signed=False)
    if node["pad_per_class"]:
        size = dims.minimum(size, node.size(each, signed=False) * classes)
    kept = b.pad(kept, [(0, 0), (0, dims.maximum(size - classes * count, 0))], -math.inf)
    best, places = b.top_k(kept, size, 1)
    valid = b.less(-math.inf, best)
    places = b.select(valid, places, 0)
    # With no boxes at all, the results that are not valid still read one.
    divisor = dims.maximum(count, 1)
    own = b.apply(ops.rem, places, divisor) if shared else places
    boxes = b.reshape(boxes, [batch, boxes.shape[1] * count, 4])
    boxes = b.pad(boxes, [(0, 0), (0, divisor - count), (0, 0)])
    boxes = b.gather_nd(boxes, b.unsqueeze(own, [2]), 1)
    return [
        b.select(b.unsqueeze(valid, [2]), b.clamp(boxes, 0, 1) if node["clip_boxes"] else boxes, 0),
        b.select(valid, best, 0),
        b.cast(b.div(places, divisor), F32),
        b.reduce("sum", b.cast(valid, I32), [1]),
    ]
