"""Attention and rotary embedding. Inside, tensors are [batch, heads, positions, depth]."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorkiln import ops
from tensorkiln.formats.onnx.node import Node, reads
from tensorkiln.formats.onnx.rules.normalization import stretching_to
from tensorkiln.ir import Dim, Value, dims
from tensorkiln.ir.types import BOOL, F32, F64, I64
from tensorkiln.ops import Builder


def split_heads(b: Builder, x: Value, heads: int) -> Value:
    batch, length, width = x.shape
    return b.swap_axes(b.reshape(x, [batch, length, heads, width // heads]), 1, 2)


def join_heads(b: Builder, x: Value) -> Value:
    batch, heads, length, depth = x.shape
    return b.reshape(b.swap_axes(x, 1, 2), [batch, length, heads * depth])


def score_scale(node: Node, depth: Dim) -> float:
    """Zero asks for the default, in LinearAttention and in Microsoft's ops."""
    scale = node.attr("scale", None)
    zero_is_default = node.op_type == "LinearAttention" or node.source.domain == "com.microsoft"
    if scale or (scale is not None and not zero_is_default):
        return float(scale)
    return 1 / math.sqrt(node.static_size(depth))


def distances(b: Builder, queries: Dim, keys: Dim, offset: Value | Dim) -> Value:
    """How far each key lies behind each query, when `offset` keys come before the first query."""
    if isinstance(offset, Value):
        offset = b.along(b.cast(offset, I64), 0, 4)
    return b.sub(b.add(b.along(b.iota(queries), 2, 4), offset), b.along(b.iota(keys), 3, 4))


class Heads:
    """Queries in groups that share their keys and values, which broadcast and are not copied."""

    def __init__(self, node: Node, b: Builder, q: Value, k: Value, v: Value) -> None:
        batch = b.broadcast_shape(*(x.shape[:1] for x in (q, k, v)))[0]
        heads, shared = q.shape[1], k.shape[1]
        if heads != shared:
            heads, shared = node.static_size(heads), node.static_size(shared)
            if not shared or heads % shared:
                raise node.error(f"{heads} query heads cannot share {shared} key heads")
        self.b, self.scale = b, score_scale(node, q.shape[3])
        self.scores_shape = (batch, heads, q.shape[2], k.shape[2])
        self.groups = None if heads == shared else (shared, heads // shared)
        self.q = self._grouped(b.conform(q, [batch, heads, *q.shape[2:]]))
        self.k = self._grouped(b.conform(k, [batch, shared, k.shape[2], q.shape[3]]))
        self.v = self._grouped(b.conform(v, [batch, shared, k.shape[2], v.shape[3]]))

    def _grouped(self, x: Value) -> Value:
        if self.groups is None:
            return x
        middle = self.groups if x.shape[1] == self.scores_shape[1] else (x.shape[1], 1)
        return self.b.reshape(x, [x.shape[0], *middle, *x.shape[2:]])

    def _merged(self, x: Value) -> Value:
        return self.b.reshape(x, [*self.scores_shape[:3], x.shape[-1]])

    def attend(self, masks: Sequence[Value], *, fill: float, nan_to_zero: bool = False) -> Value:
        b = self.b
        masks = [self._grouped(stretching_to(b, mask, self.scores_shape)) for mask in masks]
        dtype = self.q.dtype
        v, *masks = (x if x.dtype == BOOL else b.cast(x, dtype) for x in (self.v, *masks))
        attrs = {"scale": self.scale, "fill": fill, "nan_to_zero": nan_to_zero}
        return self._merged(b.emit(ops.attention, self.q, self.k, v, *masks, **attrs))

    # The steps of `attend`, for variants that change or return what lies between them.

    def scores(self) -> Value:
        b = self.b
        keys = b.swap_axes(b.widen(self.k), self.k.rank - 2, self.k.rank - 1)
        return self._merged(b.mul(b.matmul(b.widen(self.q), keys), self.scale))

    def capped(self, scores: Value, cap: float) -> Value:
        return self.b.mul(self.b.tanh(self.b.div(scores, cap)), cap) if cap > 0 else scores

    def masked(self, scores: Value, masks: Sequence[Value], fill: float) -> Value:
        b = self.b
        for mask in (stretching_to(b, mask, self.scores_shape) for mask in masks):
            if mask.dtype == BOOL:
                scores = b.select(mask, scores, fill)
            else:
                scores = b.add(scores, b.cast(mask, scores.dtype))
        return scores

    def mixed(self, weights: Value) -> Value:
        b, values = self.b, self.b.widen(self.v)
        mixture = b.matmul(self._grouped(b.cast(weights, values.dtype)), values)
        return b.cast(self._merged(mixture), self.q.dtype)


def _lengthened(b: Builder, mask: Value, keys: Dim) -> Value:
    """A short mask hides the keys beyond its end."""
    missing = dims.maximum(keys - mask.shape[-1], 0)
    pads: list[tuple[Dim, Dim]] = [(0, 0)] * (mask.rank - 1)
    mask = b.pad(mask, [*pads, (0, missing)], 0 if mask.dtype == BOOL else -math.inf)
    return b.conform(mask, [*mask.shape[:-1], keys])


@reads("Attention", since=23)
def attention(
    node: Node,
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_keys: Value | None = None,
    past_values: Value | None = None,
    lengths: Value | None = None,
) -> list[Value | None]:
    if packed := q.rank == 3:
        q = split_heads(b, q, node.attr("q_num_heads"))
        k, v = (split_heads(b, x, node.attr("kv_num_heads")) for x in (k, v))
    if bool(past_keys) != bool(past_values):
        raise node.error("past keys and past values go together")
    offset: Value | Dim = b.sub(lengths, q.shape[2]) if lengths else 0
    if past_keys and past_values:
        offset = past_keys.shape[2]
        k, v = b.concat([past_keys, k], 2), b.concat([past_values, v], 2)
    heads, keys, masks = Heads(node, b, q, k, v), k.shape[2], []
    if mask:
        mask = mask if mask.dtype == BOOL else b.cast(mask, q.dtype)
        # Before opset 24 a last axis of one stretches, and an open size may turn out to be one.
        width = mask.shape[-1] if mask.rank else None
        padded = width is not None and (node.opset >= 24 or (isinstance(width, int) and width != 1))
        masks.append(_lengthened(b, mask, keys) if padded else mask)
    behind = distances(b, q.shape[2], keys, offset)
    ahead = 0 if node.attr("is_causal", 0) else node.attr("right_window_size", -1)
    if ahead >= 0:
        masks.append(b.less_equal(-ahead, behind))
    if (reach := node.attr("left_window_size", -1)) >= 0:
        masks.append(b.less_equal(behind, reach))
    if lengths:
        masks.append(b.less(b.along(b.iota(keys), 3, 4), b.along(lengths, 0, 4)))
    can_hide_rows, shown = bool(mask or lengths or reach >= 0), None
    if node.wants(3) or node.attr("softcap", 0.0) > 0:
        stages = [heads.scores()]
        stages.append(heads.capped(stages[0], node.attr("softcap", 0.0)))
        stages.append(heads.masked(stages[1], masks, -math.inf))
        weights = b.softmax(stages[2], [3])
        stages.append(b.select(b.is_nan(weights), 0, weights) if can_hide_rows else weights)
        shown = b.cast(node.choice("qk_matmul_output_mode", dict(enumerate(stages)), 0), q.dtype)
        result = heads.mixed(stages[3])
    else:
        result = heads.attend(masks, fill=-math.inf, nan_to_zero=can_hide_rows)
    return [join_heads(b, result) if packed else result, k, v, shown]


@reads("FlexAttention", domain="ai.onnx.preview")
def flex_attention(node: Node, b: Builder, q: Value, k: Value, v: Value) -> Value:
    heads = Heads(node, b, q, k, v)
    if not {"score_mod", "prob_mod"} & set(node.attributes):
        return heads.attend([], fill=-math.inf)

    def modified(name: str, x: Value) -> Value:
        if graph := node.attr(name, None):
            (changed,) = node.importer.inline(node, graph, [x])
            assert isinstance(changed, Value)
            return b.conform(changed, x.shape)
        return x

    scores = b.cast(heads.scores(), node.dtype("softmax_precision", F64 if q.dtype == F64 else F32))
    return heads.mixed(modified("prob_mod", b.softmax(modified("score_mod", scores), [3])))


def rotated(b: Builder, x: Value, cos: Value, sin: Value, *, interleaved: bool) -> Value:
    """Turns pairs of features. The tables stretch to `x`, with one entry for each pair."""
    *outer, depth = x.shape
    last, half = x.rank - 1, cos.shape[-1]
    b.require_at_least(depth, 2 * half, f"cannot turn {2 * half} features of {x.type}")
    starts, step = ((0, 1), 2) if interleaved else ((0, half), 1)
    first, second = (b.widen(b.slice_axis(x, last, start, half, step)) for start in starts)
    cos, sin = (stretching_to(b, b.cast(table, first.dtype), first.shape) for table in (cos, sin))
    parts = [
        b.cast(b.sub(b.mul(first, cos), b.mul(second, sin)), x.dtype),
        b.cast(b.add(b.mul(first, sin), b.mul(second, cos)), x.dtype),
    ]
    if interleaved:
        parts = [b.reshape(b.stack(parts, x.rank), [*outer, 2 * half])]
    if depth != 2 * half:
        parts.append(b.slice_axis(x, last, 2 * half, depth - 2 * half))
    return b.concat(parts, last)


def rotated_heads(node: Node, b: Builder, x: Value, tables: Sequence[Value], heads: Dim) -> Value:
    """For `x` with or without an axis of heads, and tables of [batch, positions, pairs]."""
    shape = x.shape
    if x.rank == 3:
        x = b.reshape(x, [*shape[:2], heads, shape[2] // heads])
    if turned := node.attr("rotary_embedding_dim", 0):
        b.require_at_least(tables[0].shape[2], turned // 2, "the tables are too narrow")
        tables = [b.slice_axis(table, 2, 0, turned // 2) for table in tables]
    else:
        tables = [b.conform(table, [*table.shape[:2], x.shape[3] // 2]) for table in tables]
    cos, sin = (b.unsqueeze(table, [2 if len(shape) == 3 else 1]) for table in tables)
    return b.reshape(rotated(b, x, cos, sin, interleaved=node.attr("interleaved", 0)), shape)


@reads("RotaryEmbedding", since=23)
def rotary_embedding(
    node: Node, b: Builder, x: Value, cos: Value, sin: Value, places: Value | None = None
) -> Value:
    tables = [b.gather(table, places, 0) if places else table for table in (cos, sin)]
    return rotated_heads(node, b, x, tables, node.attr("num_heads") if x.rank == 3 else x.shape[1])


@reads("LinearAttention")
def linear_attention(
    node: Node,
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    past: Value | None = None,
    decay: Value | None = None,
    rate: Value | None = None,
) -> list[Value | None]:
    rules = {"linear": (0, 0), "gated": (1, 0), "delta": (0, 1), "gated_delta": (1, 1)}
    if node.choice("update_rule", rules, "gated_delta") != (bool(decay), bool(rate)):
        raise node.error("update_rule does not match the decay and beta that are given")
    (batch, steps, _), dtype, kept = q.shape, q.dtype, (past or q).dtype
    asking, keyed = node.attr("q_num_heads"), node.attr("kv_num_heads")
    heads, depth = node.attr("v_num_heads", 0) or keyed, q.shape[2] // asking
    width, repeats = v.shape[2] // heads, heads // keyed

    def by_head(x: Value, *shape: Dim) -> Value:
        """[steps, batch, key heads, state heads for each, ...]."""
        x = b.conform(b.cast(x, F32), [batch, steps, dims.product(shape)])
        return b.swap_axes(b.reshape(x, [batch, steps, *shape]), 0, 1)

    q, k = by_head(q, keyed, 1, asking // keyed, depth), by_head(k, keyed, 1, 1, depth)
    v = by_head(v, keyed, repeats, 1, width)
    if decay:
        decay = b.exp(by_head(decay, keyed, repeats, node.static_size(decay.shape[2]) // heads, 1))
    if rate:
        rate = by_head(rate, *((1, 1) if rate.shape[2] == 1 else (keyed, repeats)), 1, 1)
    shape = [batch, keyed, repeats, depth, width]
    start = b.reshape(b.cast(past, F32), shape) if past else b.full(shape, 0, F32)

    def advance(step: Value, state: Value) -> list[Value]:
        key, value = b.gather(k, step, 0), b.gather(v, step, 0)
        if decay:
            state = b.mul(state, b.gather(decay, step, 0))
        if rate:
            value = b.mul(b.gather(rate, step, 0), b.sub(value, b.matmul(key, state)))
        state = b.add(state, b.mul(b.swap_axes(key, 3, 4), value))
        return [state, b.matmul(b.gather(q, step, 0), state), *[state] * node.wants(2)]

    state, answers, *history = b.scan(steps, [start], advance)
    answers = b.mul(b.swap_axes(answers, 0, 1), score_scale(node, depth))
    results = [b.reshape(state, [batch, heads, depth, width])]
    results += [
        b.reshape(b.swap_axes(x, 0, 1), [batch, steps, heads, depth, width]) for x in history
    ]
    answers = b.reshape(answers, [batch, steps, dims.product(answers.shape[2:])])
    return [b.cast(answers, dtype), *(b.cast(x, kept) for x in results)]
