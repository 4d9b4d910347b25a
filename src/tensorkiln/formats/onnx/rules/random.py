"""Random numbers, and Dropout."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.onnx.node import Node, reads
from tensorkiln.formats.onnx.rules.shapes import natural_sizes
from tensorkiln.ir import Dim, Value
from tensorkiln.ir.types import BOOL, F32, F64, I32, I64
from tensorkiln.ops import Builder
from tensorkiln.ops.random import random


def _draw(node: Node, b: Builder, shape: Sequence[Dim], distribution: str = "uniform") -> Value:
    seed = node.attr("seed", None)
    if seed is not None:
        seed = int(np.float32(seed).view(np.uint32) if seed % 1 else seed) % 2**32
    return b.emit(random, shape=shape, distribution=distribution, seed=seed)


@reads("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
def random_numbers(node: Node, b: Builder, like: Value | None = None) -> Value:
    shape = natural_sizes(b, node.attr("shape")) if like is None else like.shape
    if "Normal" in node.op_type:
        numbers = _draw(node, b, shape, "normal")
        offset, scale = node.attr("mean", 0.0), node.attr("scale", 1.0)
    else:
        numbers, offset = _draw(node, b, shape), node.attr("low", 0.0)
        scale = node.attr("high", 1.0) - offset
    dtype = node.dtype("dtype", F32 if like is None else like.dtype)
    return b.cast(b.add(b.mul(numbers, scale), offset), dtype)


@reads("Bernoulli")
def bernoulli(node: Node, b: Builder, chances: Value) -> Value:
    hits = b.less(_draw(node, b, chances.shape), b.cast(chances, F64))
    return b.cast(hits, node.dtype("dtype", chances.dtype))


@reads("Multinomial")
def multinomial(node: Node, b: Builder, logits: Value) -> Value:
    batch, classes = logits.shape
    edges = b.emit(ops.cumulative, b.softmax(b.cast(logits, F64), [1]), combine="sum", axis=1)
    draws = _draw(node, b, [batch, node.attr("sample_size", 1), 1])
    passed = b.less_equal(b.unsqueeze(b.slice_axis(edges, 1, 0, classes - 1), [1]), draws)
    return b.cast(b.reduce("sum", b.cast(passed, I64), [2]), node.dtype("dtype", I32))


@reads("Dropout")
def dropout(
    node: Node, b: Builder, x: Value, ratio: Value | None = None, training: Value | None = None
) -> list[Value]:
    trains = training is not None and node.static_int(training)
    if not trains or (ratio is not None and node.static(ratio) == 0):
        return [x, b.full(x.shape, 1, BOOL if node.opset >= 10 else x.dtype)]
    share = b.tensor(0.5, F64) if ratio is None else b.cast(b.reshape(ratio, ()), F64)
    kept = b.less_equal(share, _draw(node, b, x.shape))
    scale = b.cast(b.div(1, b.sub(1, share)), x.dtype)
    return [b.mul(b.mul(x, b.cast(kept, x.dtype)), scale), kept]
