"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.onnx.writing.elementwise import without_leading_ones
from tensorkiln.formats.onnx.writing.graph import Tensor
from tensorkiln.formats.onnx.writing.movement import reshaped, reshaped_directly
from tensorkiln.formats.onnx.writing.windows import as_vector
from tensorkiln.formats.onnx.writing.writer import Writer, writes
from tensorkiln.ir import Op, Value
from tensorkiln.ir.types import F64
from tensorkiln.passes.matching import uniform


def _is_fixed(op: Op, axes: Sequence[int]) -> bool:
    # ONNX's norms take their statistics in float32.
    return op.result.dtype != F64 and all(isinstance(op.result.shape[at], int) for at in axes)


def _varies_within(value: Value, axes: Sequence[int]) -> bool:
    return all(size == 1 or axis in axes for axis, size in enumerate(value.shape))


def _spread(w: Writer, value: Value, x: Value, axes: Sequence[int]) -> Tensor:
    """A parameter that varies within `axes`, with all of their sizes and no other axis."""
    own = tuple(value.shape[axis] if value.rank else 1 for axis in axes)
    full = tuple(x.shape[axis] for axis in axes)
    if value.constant is not None:
        array = np.broadcast_to(value.constant.reshape(own), full)  # type: ignore[arg-type]
        return w.constant(array, hint=value.name)
    tensor = reshaped_directly(w, value, own)
    return tensor if own == full else w.node("Expand", tensor, w.sizes.vector(full))


def _parameters(w: Writer, op: Op, axes: Sequence[int]) -> tuple[list[Tensor], Sequence[Value]]:
    """Those for a node whose parameters vary within `axes`, and any that must follow it."""
    x, *given = op.operands
    if all(_varies_within(value, axes) for value in given):
        return [_spread(w, value, x, axes) for value in given], ()
    shape = [x.shape[axis] for axis in axes]
    return [w.constant(np.full(shape, fill), x.dtype) for fill in (1, 0)[: len(given)]], given


def _finished(w: Writer, result: Tensor, remaining: Sequence[Value]) -> Tensor:
    for op_type, value in zip(("Mul", "Add"), remaining, strict=False):
        result = w.compute(op_type, result, without_leading_ones(w, value)[0])
    return result


def _is_instance_norm(op: Op, opset: int) -> bool:
    x, *given = op.operands
    if x.rank < 3 or op.axes != tuple(range(2, x.rank)) or not _is_fixed(op, [1]):
        return False
    return not (_has_layer_norm(op, opset) and all(_varies_within(v, op.axes) for v in given))


@writes(ops.layer_norm, when=_is_instance_norm)
def instance_norm(w: Writer, op: Op) -> Tensor:
    parameters, remaining = _parameters(w, op, [1])
    result = w.compute("InstanceNormalization", op.operands[0], *parameters, epsilon=op.epsilon)
    return _finished(w, result, remaining)


def _has_layer_norm(op: Op, opset: int) -> bool:
    since = 17 if op.kind is ops.layer_norm else 23
    return opset >= since and bool(op.axes) and _is_fixed(op, op.axes)


@writes(ops.layer_norm, ops.rms_norm, when=_has_layer_norm)
def layer_norm(w: Writer, op: Op) -> Tensor:
    x = op.operands[0]
    order = [axis for axis in range(x.rank) if axis not in op.axes] + list(op.axes)
    parameters, remaining = _parameters(w, op, op.axes)
    if op.kind is ops.layer_norm and (remaining or uniform(op.operands[2]) == 0):
        parameters.pop()
    op_type = "LayerNormalization" if op.kind is ops.layer_norm else "RMSNormalization"
    attributes = {"axis": -len(op.axes), "epsilon": op.epsilon}
    result = w.compute(op_type, w.transpose(x, order), *parameters, **attributes)
    return _finished(w, w.transpose(result, np.argsort(order).tolist()), remaining)


@writes(ops.reshape, when=lambda op, opset: opset >= 21, first=True)
def group_norm(w: Writer, op: Op) -> Tensor | None:
    norm = w.only(op.operands[0], ops.layer_norm)
    if not norm or norm.result.rank < 4 or norm.axes != tuple(range(2, norm.result.rank)):
        return None
    grouped, *given = norm.operands
    batch, groups, members, *_ = grouped.shape
    fits = op.shape[:2] == (batch, groups * members) and len(op.shape) > 2
    if not (fits and _is_fixed(norm, [1, 2]) and all(_varies_within(v, [1, 2]) for v in given)):
        return None
    parameters = [
        reshaped(w, _spread(w, value, grouped, [1, 2]), (groups, members), op.shape[1:2])
        for value in given
    ]
    x = reshaped_directly(w, grouped, op.shape)
    return w.compute("GroupNormalization", x, *parameters, num_groups=groups, epsilon=norm.epsilon)


def _has_batch_norm(op: Op, opset: int) -> bool:
    x, *given = op.operands
    return x.rank > 1 and _is_fixed(op, [1]) and all(_varies_within(v, [1]) for v in given)


@writes(ops.batch_norm, when=_has_batch_norm)
def batch_norm(w: Writer, op: Op) -> Tensor:
    parameters, _ = _parameters(w, op, [1])
    return w.compute("BatchNormalization", op.operands[0], *parameters, epsilon=op.epsilon)


@writes(ops.add, when=lambda op, opset: op.result.rank > 2 and _is_fixed(op, [1]), first=True)
def scale_and_shift(w: Writer, op: Op) -> Tensor | None:
    """What is left of a batch norm with no convolution to fold into is still one node."""
    scaled, shift = op.operands
    product = w.only(scaled, ops.mul)
    if not product or shift.constant is None or shift.dtype.kind != "f" or shift.size == 1:
        return None
    (x, scale), channels = product.operands, op.result.shape[1]
    if scale.constant is None or x.shape != op.result.shape:
        return None
    vectors = [as_vector(w, value, 1, channels) for value in (scale, shift)]
    if not all(vectors):
        return None
    statistics = [w.constant(np.full(channels, fill), x.dtype) for fill in (0, 1)]
    return w.node("BatchNormalization", x, *vectors, *statistics, epsilon=0.0)


def _has_response_norm(op: Op, opset: int) -> bool:
    return (op.result.rank, op.axis, op.size % 2) == (4, 1, 1) and _is_fixed(op, [])


@writes(ops.response_norm, when=_has_response_norm)
def response_norm(w: Writer, op: Op) -> Tensor:
    attributes = {name: op.attrs[name] for name in ("size", "alpha", "beta", "bias")}
    return w.compute("LRN", *op.operands, **attributes)
