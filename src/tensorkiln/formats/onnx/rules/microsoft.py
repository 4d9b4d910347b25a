"""The fused float ops that ONNX Runtime's optimisers write, other than attention."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tensorkiln import ops
from tensorkiln.formats.onnx.node import Node, reads
from tensorkiln.formats.onnx.rules.convolution import conv
from tensorkiln.formats.onnx.rules.normalization import group_normalised, normalised
from tensorkiln.formats.onnx.rules.products import gemm
from tensorkiln.ir import Value
from tensorkiln.ir.types import I32
from tensorkiln.ops import Builder
from tensorkiln.ops.recurrent import ACTIVATIONS

reads_microsoft = functools.partial(reads, domain="com.microsoft")
_EPSILON = 1e-12


def plus(b: Builder, x: Value, *terms: Value | None) -> Value:
    return functools.reduce(b.add, filter(None, terms), x)


@reads_microsoft("Gelu", "BiasGelu", "FastGelu")
def gelu(node: Node, b: Builder, x: Value, bias: Value | None = None) -> Value:
    return b.emit(ops.gelu, plus(b, x, bias), approximate=node.op_type == "FastGelu")


@reads_microsoft("QuickGelu")
def quick_gelu(node: Node, b: Builder, x: Value) -> Value:
    alpha = node.attr("alpha", 1.702)
    return b.mul(x, b.logistic(x if alpha == 1 else b.mul(x, alpha)))


@reads_microsoft("BiasSplitGelu")
def split_gelu(node: Node, b: Builder, x: Value, bias: Value) -> Value:
    x, half = b.add(x, bias), x.shape[-1] // 2
    value, gate = (b.slice_axis(x, x.rank - 1, start, half) for start in (0, half))
    return b.mul(value, b.emit(ops.gelu, gate, approximate=False))


@reads_microsoft("BiasAdd")
def bias_add(node: Node, b: Builder, x: Value, bias: Value, skip: Value) -> Value:
    return plus(b, x, bias, skip)


@reads_microsoft("SkipLayerNormalization")
def skip_layer_norm(
    node: Node,
    b: Builder,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
) -> list[Value | None]:
    x, epsilon = plus(b, x, bias, skip), node.attr("epsilon", _EPSILON)
    result = normalised(b, ops.layer_norm, x, scale, shift, axes=[x.rank - 1], epsilon=epsilon)
    return [result, None, None, x]


@reads_microsoft("SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    node: Node, b: Builder, x: Value, skip: Value, scale: Value, bias: Value | None = None
) -> list[Value | None]:
    x, epsilon = plus(b, x, bias, skip), node.attr("epsilon", _EPSILON)
    return [
        normalised(b, ops.rms_norm, x, scale, axes=[x.rank - 1], epsilon=epsilon),
        None,
        None,
        x,
    ]


@reads_microsoft("EmbedLayerNormalization")
def embed_layer_norm(
    node: Node,
    b: Builder,
    tokens: Value,
    segments: Value | None = None,
    words: Value | None = None,
    by_place: Value | None = None,
    by_segment: Value | None = None,
    scale: Value | None = None,
    shift: Value | None = None,
    mask: Value | None = None,
    places: Value | None = None,
) -> list[Value]:
    if not (words and by_place and scale) or bool(segments) != bool(by_segment):
        raise node.error("an embedding table, or the scale, is missing")
    total = plus(
        b,
        b.gather(words, tokens, 0),
        b.gather(by_place, places or b.iota(tokens.shape[1]), 0),
        b.gather(by_segment, segments, 0) if segments and by_segment else None,
    )
    epsilon = node.attr("epsilon", _EPSILON)
    result = normalised(b, ops.layer_norm, total, scale, shift, axes=[2], epsilon=epsilon)
    present = b.cast(b.equal(mask, 1), I32) if mask else b.full(tokens.shape, 0, I32)
    return [result, b.reduce("sum", present, [1]), total]


@reads_microsoft("GroupNorm")
def group_norm(node: Node, b: Builder, x: Value, scale: Value, bias: Value) -> Value:
    channels = x.rank - 1 if node.attr("channels_last", 1) else 1
    x = group_normalised(node, b, b.move_axis(x, channels, 1), node.attr("groups"), scale, bias)
    return b.move_axis(b.mul(x, b.logistic(x)) if node.attr("activation") else x, 1, channels)


def _activated(node: Node, b: Builder, x: Value, given: Sequence[float | None]) -> Value:
    if not (name := node.attr("activation", "")):
        return x
    if name == "Clip":
        low, high = (b.constant(bound, x.dtype) for bound in given)
        return b.clamp(x, low, high)
    if name == "HardSwish":
        return b.mul(x, ACTIVATIONS["HardSigmoid"].apply(b, x, 1 / 6, 0.5))
    if name not in ACTIVATIONS:
        raise node.unsupported(f"the activation {name!r} is not supported")
    usual = (*ACTIVATIONS[name].defaults, 0.0, 0.0)
    pairs = zip((*given, None, None), usual, strict=False)
    alpha, beta, *_ = (default if own is None else own for own, default in pairs)
    return ACTIVATIONS[name].apply(b, x, alpha, beta)


@reads_microsoft("FusedConv")
def fused_conv(
    node: Node,
    b: Builder,
    x: Value,
    filters: Value,
    bias: Value | None = None,
    skip: Value | None = None,
) -> Value:
    result = plus(b, conv(node, b, x, filters, bias), skip)
    return _activated(node, b, result, node.attr("activation_params", ()))


def oriented(node: Node, b: Builder, x: Value, side: str) -> Value:
    """An operand of a product, after the transposes that the node asks for."""
    if node.attr(f"transBatch{side}", 0):
        x = b.move_axis(x, 0, x.rank - 2)
    flipped = node.attr(f"trans{side}", 0) and x.rank > 1
    return b.swap_axes(x, x.rank - 2, x.rank - 1) if flipped else x


@reads_microsoft("FusedMatMul", "TransposeMatMul")
def fused_matmul(node: Node, b: Builder, x: Value, y: Value) -> Value:
    product = b.matmul(oriented(node, b, x, "A"), oriented(node, b, y, "B"))
    return product if node.attr("alpha", 1) == 1 else b.mul(product, node.attr("alpha"))


@reads_microsoft("FusedGemm")
def fused_gemm(node: Node, b: Builder, x: Value, y: Value, bias: Value | None = None) -> Value:
    given = [node.attr(name, None) for name in ("activation_alpha", "activation_beta")]
    return _activated(node, b, gemm(node, b, x, y, bias), given)
