"""Choosing among boxes. The results have fixed sizes, so the loop that finds them is native."""

from __future__ import annotations

import math
from collections.abc import Callable

from tensorkiln import ops
from tensorkiln.formats.tflite.node import Node, reads
from tensorkiln.ir import Dim, Value, dims
from tensorkiln.ir.types import F32, I32, I64
from tensorkiln.ops import Builder

# The score of a box that is out of the running.
_OUT = -math.inf


def _columns(b: Builder, boxes: Value) -> list[Value]:
    return [b.squeeze(b.slice_axis(boxes, 1, i, 1), [1]) for i in range(4)]


def _greedy(
    b: Builder,
    corners: list[Value],
    scores: Value,
    count: Dim,
    rescore: Callable[[Value, Value], Value],
) -> list[Value]:
    """The best box of each row of `scores`, `count` times: indices and scores, as [count, rows].

    After each choice, `rescore(scores, overlaps)` gives the scores of the others.
    """
    top, left, bottom, right = corners
    areas = b.mul(b.sub(bottom, top), b.sub(right, left))

    def body(_: Value, live: Value) -> list[Value]:
        best = b.emit(ops.arg_reduce, live, combine="max", axes=[1], keepdims=True, last=False)
        height, width = (
            b.sub(b.minimum(high, b.gather(high, best, 0)), b.maximum(low, b.gather(low, best, 0)))
            for low, high in ((top, bottom), (left, right))
        )
        shared, own = b.mul(b.maximum(height, 0), b.maximum(width, 0)), b.gather(areas, best, 0)
        overlaps = b.div(shared, b.sub(b.add(own, areas), shared))
        overlaps = b.select(b.less(0, b.minimum(own, areas)), overlaps, 0)
        rest = b.select(b.equal(b.iota(live.shape[1]), best), _OUT, rescore(live, overlaps))
        return [rest, b.squeeze(best, [1]), b.reduce("max", live, [1])]

    return list(b.scan(count, [scores], body)[1:])


@reads("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(
    node: Node, b: Builder, boxes: Value, scores: Value, *limits: Value
) -> list[Value]:
    most, overlap, least, *sigma = (b.reshape(x, ()) for x in limits)
    # A last box that is never chosen keeps the search defined where there are no others.
    scores = b.pad(b.conform(scores, boxes.shape[:1]), [(0, 1)], _OUT)
    y1, x1, y2, x2 = _columns(b, b.pad(boxes, [(0, 1), (0, 0)]))
    corners = [b.minimum(y1, y2), b.minimum(x1, x2), b.maximum(y1, y2), b.maximum(x1, x2)]

    def passing(x: Value) -> Value:
        return b.select(b.less(least, x), x, _OUT)

    def rescore(live: Value, overlaps: Value) -> Value:
        if sigma:
            rate = b.select(b.less(0, sigma[0]), b.div(-0.5, sigma[0]), 0)
            live = passing(b.mul(live, b.exp(b.mul(b.mul(rate, overlaps), overlaps))))
        return b.select(b.less(overlaps, overlap), live, _OUT)

    (count,) = node.sizes(most, signed=False)
    found = _greedy(b, corners, b.unsqueeze(passing(scores), [0]), count, rescore)
    indices, kept = (b.squeeze(x, [1]) for x in found)
    valid = b.less(_OUT, kept)
    indices, total = (
        b.select(valid, b.cast(indices, I32), 0),
        b.reduce("sum", b.cast(valid, I32), [0]),
    )
    return [indices, b.select(valid, kept, 0), total] if sigma else [indices, total]


def _decoded(node: Node, b: Builder, encodings: Value, anchors: Value) -> list[Value]:
    y, x, height, width = (
        b.div(column, node.attributes[f"{name}_scale"])
        for column, name in zip(_columns(b, encodings), "yxhw", strict=True)
    )
    at_y, at_x, tall, wide = _columns(b, b.conform(anchors, (encodings.shape[0], 4)))
    centres = b.add(b.mul(y, tall), at_y), b.add(b.mul(x, wide), at_x)
    halves = [b.mul(b.mul(b.exp(size), 0.5), own) for size, own in ((height, tall), (width, wide))]
    return [*map(b.sub, centres, halves), *map(b.add, centres, halves)]


@reads("TFLite_Detection_PostProcess", custom=True)
def detection_post_process(
    node: Node, b: Builder, encodings: Value, scores: Value, anchors: Value
) -> list[Value]:
    options = node.attributes
    most, classes = int(options["max_detections"]), int(options["num_classes"])
    per_box = int(options["max_classes_per_detection"])
    corners = _decoded(node, b, b.squeeze(encodings, [0]), anchors)
    scores = b.squeeze(scores, [0])
    columns = node.static_size(scores.shape[1])
    if columns - classes not in (0, 1) or min(most, classes, per_box) < 1:
        raise node.error(f"cannot find {most} boxes of {classes} classes in {scores.type}")
    scores = b.slice_axis(
        b.conform(scores, (corners[0].size, columns)), 1, columns - classes, classes
    )

    def search(rows: Value, count: int) -> list[Value]:
        def rescore(live: Value, overlaps: Value) -> Value:
            return b.select(b.less(options["nms_iou_threshold"], overlaps), _OUT, live)

        rows = b.select(b.less_equal(options["nms_score_threshold"], rows), rows, _OUT)
        return _greedy(b, corners, rows, count, rescore)

    if options.get("use_regular_nms"):
        each = min(int(options.get("detections_per_class", 100)), most)
        places, found = (
            b.reshape(b.transpose(x, (1, 0)), [x.size])
            for x in search(b.transpose(scores, (1, 0)), each)
        )
        best, order = b.top_k(found, min(most, classes * each), 0)
        chosen, labels = b.gather(places, order, 0), b.div(order, each)
        valid = b.less(_OUT, best)
        best, labels, slots = b.unsqueeze(best, [1]), b.unsqueeze(labels, [1]), 1
    else:
        highest = b.unsqueeze(b.reduce("max", scores, [1]), [0])
        chosen, found = (b.squeeze(x, [1]) for x in search(highest, most))
        best, labels = b.top_k(b.gather(scores, chosen, 0), min(per_box, classes), 1)
        valid, slots = b.less(_OUT, found), per_box

    def listed(x: Value) -> Value:
        """From [detections, labels, numbers] to one list, with zeros in the unused places."""
        x = b.select(b.along(valid, 0, 3), b.cast(x, F32), 0)
        x = b.pad(
            b.broadcast(x, (*best.shape, x.shape[2])), [(0, 0), (0, slots - best.shape[1]), (0, 0)]
        )
        rows = dims.product(x.shape[:2])
        return b.pad(
            b.reshape(x, [1, rows, x.shape[2]]), [(0, 0), (0, most * per_box - rows), (0, 0)]
        )

    boxes = listed(b.unsqueeze(b.gather(b.stack(corners, 1), b.cast(chosen, I64), 0), [1]))
    numbers = [b.squeeze(listed(b.unsqueeze(x, [2])), [2]) for x in (labels, best)]
    return [boxes, *numbers, b.reduce("sum", b.cast(valid, F32), [0], keepdims=True)]
