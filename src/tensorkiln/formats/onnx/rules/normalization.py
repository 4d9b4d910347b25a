"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops
from tensorkiln.formats.onnx.node import Node, reads
from tensorkiln.ir import Dim, OpKind, Value, dims
from tensorkiln.ir.types import F32, F64
from tensorkiln.ops import Builder


def stretching_to(b: Builder, x: Value, shape: Sequence[Dim]) -> Value:
    """`x` with the rank of `shape`, and its sizes wherever they are not one."""
    x = b.unsqueeze(x, range(len(shape) - x.rank))
    if x.rank != len(shape):
        return b.conform(x, shape)
    return b.conform(x, [1 if own == 1 else size for own, size in zip(x.shape, shape, strict=True)])


def normalised(
    b: Builder, kind: OpKind, x: Value, *parameters: Value | None, **attrs: object
) -> Value:
    """Parameters broadcast to `x`, and may have other dtypes. One that is None is zero."""
    given = [x, *filter(None, parameters)]
    dtypes = {value.dtype for value in given}
    dtype = x.dtype if len(dtypes) == 1 else F64 if F64 in dtypes else F32
    # Going on with the parameters' sizes, which are more often numbers, saves later work.
    if all(value.rank <= x.rank for value in given):
        shape = b.broadcast_shape(*(value.shape for value in given))
        x = b.conform(
            x, [1 if own == 1 else size for own, size in zip(x.shape, shape, strict=True)]
        )
    operands = [
        stretching_to(b, b.cast(value, dtype), x.shape) if value else b.constant(0, dtype)
        for value in parameters
    ]
    return b.cast(b.emit(kind, b.cast(x, dtype), *operands, **attrs), x.dtype)


def _per_channel(b: Builder, x: Value, vector: Value) -> Value:
    """Before opset 9, statistics may be given for each element of an image."""
    return b.reshape(vector, [1, *vector.shape, *[1] * (x.rank - 1 - vector.rank)][-x.rank :])


def _moments(b: Builder, x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    mean = b.mean(x, axes, keepdims=True)
    centred = b.sub(x, mean)
    return mean, b.mean(b.mul(centred, centred), axes, keepdims=True)


@reads("BatchNormalization", since=6)
def batch_norm(
    node: Node, b: Builder, x: Value, scale: Value, bias: Value, mean: Value, variance: Value
) -> list[Value]:
    epsilon, momentum = node.attr("epsilon", 1e-5), node.attr("momentum", 0.9)
    stored = [mean, variance]
    parameters, running = [_per_channel(b, x, value) for value in (scale, bias, *stored)], []
    if node.attr("training_mode", 0) if node.opset >= 14 else any(node.source.outputs[1:]):
        axes = [0, *range(1 + mean.rank, x.rank)]
        parameters[2:] = _moments(b, b.widen(x), axes)
        for old, new in zip(stored, parameters[2:], strict=True):
            new = b.mul(b.reshape(new, old.shape), 1 - momentum)
            running.append(b.cast(b.add(b.mul(b.cast(old, new.dtype), momentum), new), old.dtype))
    return [normalised(b, ops.batch_norm, x, *parameters, epsilon=epsilon), *running]


@reads("LayerNormalization")
def layer_norm(
    node: Node, b: Builder, x: Value, scale: Value, bias: Value | None = None
) -> list[Value]:
    axes, epsilon = range(node.axis(default=-1), x.rank), node.attr("epsilon", 1e-5)
    results = [normalised(b, ops.layer_norm, x, scale, bias, axes=axes, epsilon=epsilon)]
    if node.wants(1) or node.wants(2):
        mean, variance = _moments(b, b.widen(x), axes)
        statistics = (mean, b.div(1, b.sqrt(b.add(variance, epsilon))))
        results += [b.cast(value, node.dtype("stash_type", F32)) for value in statistics]
    return results


@reads("RMSNormalization", "SimplifiedLayerNormalization")
@reads("SimplifiedLayerNormalization", domain="com.microsoft")
def rms_norm(node: Node, b: Builder, x: Value, scale: Value) -> list[Value]:
    axes, epsilon = range(node.axis(default=-1), x.rank), node.attr("epsilon", 1e-5)
    x = b.cast(x, F32) if x.dtype != scale.dtype and x.dtype != F64 else x
    result = normalised(b, ops.rms_norm, x, scale, axes=axes, epsilon=epsilon)
    results = [b.cast(result, scale.dtype)]
    if node.wants(1):
        power = b.mean(b.mul(b.widen(x), b.widen(x)), axes, keepdims=True)
        results.append(
            b.cast(b.div(1, b.sqrt(b.add(power, epsilon))), node.dtype("stash_type", F32))
        )
    return results


@reads("InstanceNormalization")
def instance_norm(node: Node, b: Builder, x: Value, scale: Value, bias: Value) -> Value:
    parameters = [b.along(value, 1, x.rank) for value in (scale, bias)]
    epsilon = node.attr("epsilon", 1e-5)
    return normalised(b, ops.layer_norm, x, *parameters, axes=range(2, x.rank), epsilon=epsilon)


def group_normalised(node: Node, b: Builder, x: Value, groups: int, *parameters: Value) -> Value:
    """Parameters are for each channel, or for each group."""
    grouped = b.reshape(x, [x.shape[0], groups, x.shape[1] // groups, dims.product(x.shape[2:])])
    shaped = [b.reshape(value, [1, groups, value.size // groups, 1]) for value in parameters]
    epsilon = node.attr("epsilon", 1e-5)
    result = normalised(b, ops.layer_norm, grouped, *shaped, axes=(2, 3), epsilon=epsilon)
    return b.reshape(result, x.shape)


@reads("GroupNormalization")
def group_norm(node: Node, b: Builder, x: Value, scale: Value, bias: Value) -> Value:
    return group_normalised(node, b, x, node.attr("num_groups"), scale, bias)


@reads("LRN")
def local_response_norm(node: Node, b: Builder, x: Value) -> Value:
    defaults = {"alpha": 1e-4, "beta": 0.75, "bias": 1.0}
    attrs = {name: node.attr(name, default) for name, default in defaults.items()}
    return b.emit(ops.response_norm, x, axis=1, size=node.attr("size"), **attrs)


@reads("LpNormalization")
def lp_norm(node: Node, b: Builder, x: Value) -> Value:
    axes, squares = [node.axis(default=-1)], node.choice("p", {1: False, 2: True}, 2)
    # Dividing by the largest first keeps the squares from overflowing or vanishing.
    largest = b.reduce("max", b.abs(b.widen(x)), axes, keepdims=True)
    usable = b.and_(b.less(0, largest), b.less(largest, float("inf")))
    unit = b.div(b.widen(x), b.select(usable, largest, 1))
    total = b.reduce("sum", b.mul(unit, unit) if squares else b.abs(unit), axes, keepdims=True)
    norm = b.sqrt(total) if squares else total
    return b.cast(b.div(unit, b.select(b.equal(norm, 0), 1, norm)), x.dtype)


@reads("MeanVarianceNormalization", since=9)
def mean_variance_norm(node: Node, b: Builder, x: Value) -> Value:
    mean, variance = _moments(
        b, b.widen(x), node.axes(node.attr("axes", (0, 2, 3)) or range(x.rank))
    )
    spread = b.add(b.sqrt(variance), node.attr("epsilon", 1e-9))
    return b.cast(b.div(b.sub(b.widen(x), mean), spread), x.dtype)
