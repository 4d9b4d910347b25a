"""Choosing among overlapping boxes."""

from __future__ import annotations

import numpy as np

from tensorkiln.ir import Array, Op, TensorType
from tensorkiln.ir.types import FLOATS, I64
from tensorkiln.ops.define import common_dtype, expect, primitive, widened


def _suppression_type(op: Op) -> TensorType:
    boxes, scores, limit, *thresholds = op.operands
    common_dtype([boxes, scores, *thresholds], FLOATS)
    common_dtype([limit], [I64])
    fits = scores.rank == 3 and boxes.shape == (scores.shape[0], scores.shape[2], 4)
    expect(fits, f"the boxes {boxes.type} do not fit the scores {scores.type}")
    scalars = len(thresholds) in (1, 2) and not any(x.rank for x in (limit, *thresholds))
    expect(scalars, "the limit and the thresholds must be scalars")
    (count,) = op.defines
    return TensorType(I64, (count.dim, 3))


def _survivors(low: Array, high: Array, order: Array, limit: int, overlap: Array) -> list[int]:
    areas = (high - low).prod(axis=1)
    kept: list[int] = []
    while order.size and len(kept) < limit:
        best, order = order[0], order[1:]
        kept.append(best)
        sides = np.minimum(high[best], high[order]) - np.maximum(low[best], low[order])
        shared = np.maximum(sides, 0).prod(axis=1)
        order = order[~(shared / (areas[best] + areas[order] - shared) > overlap)]
    return kept


@primitive(_suppression_type)
def non_max_suppression(
    op: Op, boxes: Array, scores: Array, limit: Array, overlap: Array, least: Array | None = None
) -> Array:
    """Rows of (image, class, box), best first in each class, at most `limit` for each.

    A box is two opposite corners, or its centre and its sides if `centred`. It must score above
    `least`, and share at most `overlap` of its union with any better one that is kept.
    """
    first, second = np.split(widened(boxes), 2, axis=-1)
    if op.centred:
        low, high = first - second / 2, first + second / 2
    else:
        low, high = np.minimum(first, second), np.maximum(first, second)
    rows = []
    for image, label in np.ndindex(scores.shape[:2]):
        own = widened(scores[image, label])
        order = np.arange(own.size) if least is None else np.flatnonzero(own > least)
        order = order[np.argsort(-own[order], kind="stable")]
        kept = _survivors(low[image], high[image], order, int(limit), overlap)
        rows += [(image, label, box) for box in kept]
    return np.array(rows, I64).reshape(-1, 3)
