"""The attention ops that ONNX Runtime's optimisers write, with the meanings of its CPU kernels."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.onnx.node import Node
from tensorkiln.formats.onnx.rules.attention import (
    Heads,
    distances,
    join_heads,
    rotated,
    rotated_heads,
    split_heads,
)
from tensorkiln.formats.onnx.rules.microsoft import plus, reads_microsoft
from tensorkiln.formats.onnx.rules.normalization import normalised
from tensorkiln.formats.onnx.rules.quantized import integer_product
from tensorkiln.ir import Dim, Value, dims
from tensorkiln.ir.types import F32, I64
from tensorkiln.ops import Builder

_LOWEST = float(np.finfo(np.float32).min)


def _refuse(node: Node, attributes: Sequence[str], **inputs: Value | None) -> None:
    used = [name for name in attributes if node.attr(name, 0) not in (0, "NONE")]
    if used := used + [name for name, value in inputs.items() if value]:
        raise node.unsupported(f"{used[0]} is not supported: use the model as it was exported")


def _pieces(b: Builder, x: Value, axis: int, widths: Sequence[Dim]) -> list[Value]:
    b.require_equal(dims.total(widths), x.shape[axis], f"{x.type} does not split into {widths}")
    starts = itertools.accumulate(widths, initial=0)
    return [b.slice_axis(x, axis, at, width) for at, width in zip(starts, widths, strict=False)]


def _unstacked(b: Builder, x: Value, axis: int, count: int) -> list[Value]:
    return [b.squeeze(part, [axis]) for part in _pieces(b, x, axis, [1] * count)]


def _visible(node: Node, b: Builder, mask: Value, batch: Dim, keys: Dim) -> Value:
    if mask.rank in (2, 3):
        return b.unsqueeze(b.less(0, mask), range(1, 5 - mask.rank))
    rows = mask.shape[0] // batch if mask.rank == 1 else 0
    rows = rows if isinstance(rows, int) else 1
    if rows not in (1, 2):
        raise node.unsupported(f"a mask of {mask.type} is not supported")
    bounds = _unstacked(b, b.reshape(b.cast(mask, I64), [rows, batch, 1, 1, 1]), 0, rows)
    before_end = b.less(b.iota(keys), bounds[0])
    return before_end if rows == 1 else b.and_(before_end, b.less_equal(bounds[1], b.iota(keys)))


def _attend(
    node: Node, b: Builder, qkv: Sequence[Value], past: Dim, mask: Value | None, bias: Value | None
) -> Value:
    """The first `past` keys are from a cache."""
    q, k, v = qkv
    (batch, _, queries, _), keys, masks = q.shape, k.shape[2], [bias] if bias else []
    if mask:
        hidden = b.constant(node.attr("mask_filter_value", -10000.0), q.dtype)
        masks.append(b.select(_visible(node, b, mask, batch, keys), 0, hidden))
    if node.attr("unidirectional", 0):
        seen = b.less_equal(0, distances(b, queries, keys, past))
        if keys != past + queries:
            # The last query sees every key, however many there are.
            seen = b.or_(seen, b.equal(b.along(b.iota(queries), 2, 4), queries - 1))
        masks.append(seen)
    return join_heads(b, Heads(node, b, q, k, v).attend(masks, fill=_LOWEST))


def _self_attention(
    node: Node, b: Builder, x: Value, mask: Value | None, past: Value | None, bias: Value | None
) -> list[Value | None]:
    _refuse(node, ["do_rotary", "past_present_share_buffer"])
    widths = node.attr("qkv_hidden_sizes", ()) or [x.shape[2] // 3] * 3
    q, k, v = (split_heads(b, part, node.attr("num_heads")) for part in _pieces(b, x, 2, widths))
    if past:
        k, v = (b.concat(pair, 2) for pair in zip(_unstacked(b, past, 0, 2), (k, v), strict=True))
    result = _attend(node, b, (q, k, v), k.shape[2] - q.shape[2], mask, bias)
    return [result, b.stack([k, v], 0) if node.wants(1) else None]


@reads_microsoft("Attention")
def attention(
    node: Node,
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    past_length: Value | None = None,
) -> list[Value | None]:
    return _self_attention(node, b, plus(b, b.matmul(x, weights), bias), mask, past, score_bias)


@reads_microsoft("QAttention")
def quantized_attention(
    node: Node,
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weights_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    past: Value | None = None,
) -> list[Value | None]:
    sums = b.cast(integer_product(b, x, weights, x_zero, weights_zero), F32)
    projected = b.cast(b.mul(sums, b.widen(b.mul(x_scale, weights_scale))), bias.dtype)
    return _self_attention(node, b, b.add(projected, bias), mask, past, None)


@reads_microsoft("MultiHeadAttention")
def multi_head_attention(
    node: Node,
    b: Builder,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_keys: Value | None = None,
    past_values: Value | None = None,
    past_length: Value | None = None,
    beams: Value | None = None,
) -> list[Value]:
    _refuse(node, [], past_sequence_length=past_length, cache_indirection=beams)
    count, parts = node.attr("num_heads"), []
    for x in filter(None, (q, k, v)):
        if x.rank == 5:
            packed = _unstacked(b, x, 3, node.static_size(x.shape[3]))
            parts += [b.reshape(p, [*p.shape[:2], dims.product(p.shape[2:])]) for p in packed]
        else:
            parts.append(x)
    if bias:
        # Keys and values that come as heads come from a cache, and have had their bias.
        widths = [x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3] for x in parts]
        pairs = zip(parts, _pieces(b, bias, 0, widths), strict=True)
        parts = [b.add(x, own) if x.rank == 3 else x for x, own in pairs]
    q, k, v = (split_heads(b, x, count) if x.rank == 3 else x for x in parts)
    new = k.shape[2]
    if past_keys and past_values:
        k, v = b.concat([past_keys, k], 2), b.concat([past_values, v], 2)
    return [_attend(node, b, (q, k, v), k.shape[2] - new, mask, score_bias), k, v]


def _places(b: Builder, given: Value, length: Dim) -> Value:
    """Positions for every token, where one number may stand for the first of them."""
    if given.rank == 2 and (given.size != 1 or length == 1):
        return given
    return b.unsqueeze(b.add(b.reshape(given, []), b.iota(length)), [0])


@reads_microsoft("RotaryEmbedding")
def rotary_embedding(
    node: Node, b: Builder, x: Value, places: Value, cos: Value, sin: Value
) -> Value:
    _refuse(node, ["is_packed_batching"])
    places = _places(b, places, x.shape[-2])
    heads = node.attr("num_heads", 0) or x.shape[-1] // (2 * cos.shape[1])
    return rotated_heads(node, b, x, [b.gather(table, places, 0) for table in (cos, sin)], heads)


def _appended(b: Builder, past: Value | None, new: Value, before: Value, room: Dim) -> Value:
    """A cache of `room` positions: the first `before` of the past, then the new, then zeros."""
    batch, heads, count, depth = new.shape
    place = b.sub(b.along(b.iota(room), 2, 3), b.along(before, 0, 3))
    held = b.clamp(place, 0, count - 1)
    rows = b.add(b.mul(b.reshape(b.iota(batch * heads), [batch, heads, 1]), count), held)
    fresh = b.gather(b.reshape(new, [batch * heads * count, depth]), rows, 0)
    cache = b.select(b.unsqueeze(b.equal(held, place), [3]), fresh, 0)
    if past is None:
        return cache
    longer = b.pad(past, [(0, 0), (0, 0), (0, room - past.shape[2]), (0, 0)])
    return b.select(b.unsqueeze(b.less(place, 0), [3]), longer, cache)


@reads_microsoft("GroupQueryAttention")
def group_query_attention(
    node: Node,
    b: Builder,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    past_keys: Value | None = None,
    past_values: Value | None = None,
    last: Value | None = None,
    total: Value | None = None,
    cos: Value | None = None,
    sin: Value | None = None,
    places: Value | None = None,
    score_bias: Value | None = None,
    sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm: Value | None = None,
    k_norm: Value | None = None,
    chunks: Value | None = None,
) -> list[Value]:
    unknown = ["sliding_window_cache", "k_quant_type", "v_quant_type"]
    _refuse(node, unknown, k_scale=k_scale, v_scale=v_scale, query_seqlens=chunks)
    if not (last and total):
        raise node.error("needs seqlens_k and total_sequence_length")
    if bool(q_norm) != bool(k_norm):
        raise node.error("q_norm_weight and k_norm_weight go together")
    asking, shared = node.attr("num_heads"), node.attr("kv_num_heads")
    if k and v:
        q, k, v = split_heads(b, q, asking), split_heads(b, k, shared), split_heads(b, v, shared)
    else:
        q, k, v = _pieces(b, split_heads(b, q, asking + 2 * shared), 1, [asking, shared, shared])
    (batch, _, count, _), longest = q.shape, node.size(total, signed=False)
    lengths = b.add(b.cast(b.reshape(last, [batch]), I64), 1)
    # A first prompt starts at zero in every row, however much of it is padding.
    continues = dims.less(count, longest)
    before = b.mul(b.maximum(b.sub(lengths, count), 0), continues)
    if q_norm and k_norm:
        usual = node.attr("qk_norm_epsilon", 1e-6)
        q, k = (
            normalised(b, ops.rms_norm, x, scale, axes=[3], epsilon=node.attr(name, usual))
            for x, scale, name in ((q, q_norm, "q_norm_epsilon"), (k, k_norm, "k_norm_epsilon"))
        )
    if node.attr("do_rotary", 0):
        if not (cos and sin):
            raise node.error("do_rotary needs cos_cache and sin_cache")
        own = b.add(b.unsqueeze(before, [1]), b.iota(count))
        if places:
            # A first prompt counts on from the first of the given positions, in every row.
            given = _places(b, b.cast(places, I64), count)
            counted = b.add(b.slice(given, [0, 0], [1, 1]), b.iota(count))
            own = b.select(b.equal(b.tensor(continues, I64), 0), counted, given)
        cos, sin = (b.unsqueeze(b.gather(table, own, 0), [1]) for table in (cos, sin))
        interleaved = node.attr("rotary_interleaved", 0)
        q, k = (rotated(b, x, cos, sin, interleaved=interleaved) for x in (q, k))
    room = dims.maximum(longest, past_keys.shape[2] if past_keys else 0)
    k, v = _appended(b, past_keys, k, before, room), _appended(b, past_values, v, before, room)
    behind = distances(b, count, room, before)
    seen = b.less(b.iota(room), b.along(lengths, 0, 4))
    if node.attr("causal", 1):
        seen = b.and_(seen, b.less_equal(0, behind))
    if (window := node.attr("local_window_size", -1)) >= 0:
        seen = b.and_(seen, b.less(behind, window))
    masks = [seen]
    if score_bias:
        masks.insert(0, b.pad(score_bias, [(0, 0)] * 3 + [(0, room - score_bias.shape[3])]))
    return [join_heads(b, _softened(node, b, Heads(node, b, q, k, v), masks, sink)), k, v]


def _softened(
    node: Node, b: Builder, heads: Heads, masks: Sequence[Value], sink: Value | None
) -> Value:
    """Attention with capped scores, or with an extra score that draws weight and adds nothing."""
    cap, sunk = node.attr("softcap", 0.0), sink or node.attr("smooth_softmax", 0) == 1
    if not (cap or sunk):
        return heads.attend(masks, fill=_LOWEST)
    scores = heads.masked(heads.capped(heads.scores(), cap), masks, _LOWEST)
    keys = scores.shape[3]
    if sunk:
        extra = b.along(b.cast(sink, scores.dtype), 1, 4) if sink else 0
        scores = b.concat([scores, b.full([*scores.shape[:3], 1], extra, scores.dtype)], 3)
    return heads.mixed(b.slice_axis(b.softmax(scores, [3]), 3, 0, keys))
