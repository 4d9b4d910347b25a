"""Ops that turn raw data into features: encoded images, and counts of n-grams."""

from __future__ import annotations

import itertools

import numpy as np

from tensorkiln.formats.onnx.node import Node, reads
from tensorkiln.ir import Value, dims
from tensorkiln.ir.types import F32, I64
from tensorkiln.ops import Builder, dynamic


@reads("ImageDecoder")
def image_decoder(node: Node, b: Builder, stream: Value) -> Value:
    channels = node.choice("pixel_format", {"RGB": 3, "BGR": 3, "Grayscale": 1}, "RGB")
    sizes = [b.fresh_symbol(), b.fresh_symbol()]
    pixels = b.emit(dynamic.decode_image, stream, channels=channels, defines=sizes)
    return b.flip(pixels, 2) if node.attr("pixel_format", "RGB") == "BGR" else pixels


@reads("TfIdfVectorizer")
def count_ngrams(node: Node, b: Builder, x: Value) -> Value:
    pool, places = np.array(node.attr("pool_int64s"), I64), np.array(node.attr("ngram_indexes"))
    tokens, width = b.unsqueeze(b.cast(x, I64), [x.rank]), int(places.max()) + 1
    batch, axis = x.shape[:-1], x.rank - 1
    counts, done = b.full([*batch, width], 0, F32), 0
    for n, span in enumerate(itertools.pairwise([*node.attr("ngram_counts"), len(pool)]), 1):
        grams = pool[slice(*span)].reshape(-1, n)
        targets = b.broadcast(b.constant(places[done : done + len(grams)]), [*batch, len(grams)])
        done += len(grams)
        if not node.attr("min_gram_length") <= n <= node.attr("max_gram_length"):
            continue
        for gap in range(1, 2 if n == 1 else node.attr("max_skip_count") + 2):
            starts = dims.maximum(x.shape[-1] - (n - 1) * gap, 0)
            found = b.constant(True)
            for i in range(n):
                seen = b.slice_axis(tokens, axis, i * gap, starts)
                found = b.and_(found, b.equal(seen, b.constant(grams[:, i])))
            hits = b.reduce("sum", b.cast(found, F32), [axis])
            counts = b.scatter_elements(counts, targets, hits, axis, "sum")
    binary, weighted = node.choice("mode", {"TF": (0, 0), "IDF": (1, 1), "TFIDF": (0, 1)})
    counts = b.minimum(counts, 1) if binary else counts
    if not weighted or "weights" not in node.attributes:
        return counts
    weights = np.zeros(width, F32)
    weights[places] = node.attr("weights")
    return b.mul(counts, b.constant(weights))
