"""Convolutions and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.onnx.windows import Pair, Window
from tensorkiln.formats.onnx.writing.graph import Tensor
from tensorkiln.formats.onnx.writing.movement import padded, reshaped, reshaped_directly
from tensorkiln.formats.onnx.writing.writer import Input, Writer, writes
from tensorkiln.ir import Dim, Op, Shape, Value, dims
from tensorkiln.ir.types import F32, FLOATS, I8, U8
from tensorkiln.ops.reduction import identity
from tensorkiln.passes.matching import either_order

_SLIDING = (ops.conv, ops.integer_conv, ops.reduce_window, ops.average_pool)
_WHOLE = Window(1, 1, 1, (0, 0))


def _listed(pads: Sequence[Pair]) -> list[int] | None:
    flat = [*(low for low, _ in pads), *(high for _, high in pads)]
    fixed = [amount for amount in flat if isinstance(amount, int)]
    return fixed if len(fixed) == len(flat) else None


def _sliding(axes: Sequence[Window]) -> dict[str, Any]:
    kernel, strides, dilations, _ = zip(*axes, strict=True)
    return {
        "kernel_shape": kernel if all(isinstance(size, int) for size in kernel) else None,
        "strides": strides,
        "dilations": dilations if set(dilations) != {1} else None,
    }


def _same(axes: Sequence[Window], lengths: Shape) -> dict[str, Any] | None:
    # Runtimes disagree on SAME for dilated windows, and for those that leave gaps.
    if all(axis.dilation == 1 and dims.at_least(axis.size, axis.stride) for axis in axes):
        for mode in ("SAME_UPPER", "SAME_LOWER"):
            if all(a.pads == a.same_pads(n, mode) for a, n in zip(axes, lengths, strict=True)):
                return {"auto_pad": mode}
    return None


@writes(*_SLIDING, ops.top_k, first=True, when=lambda op, opset: 0 in op.results[0].shape)
def nothing(w: Writer, op: Op) -> list[Tensor]:
    """Shape inference counts one window where none fits, and refuses to take the top zero."""
    return [w.node("Expand", w.constant(0, x.dtype), w.sizes.vector(x.shape)) for x in op.results]


def channels_first(w: Writer, op: Op) -> Tensor:
    x = op.operands[0]
    return w.transpose(x, [0, x.rank - 1, *range(1, x.rank - 1)] if op.channels_last else [])


def own_layout(w: Writer, op: Op, result: Tensor) -> Tensor:
    return w.transpose(result, [0, *range(2, op.result.rank), 1] if op.channels_last else [])


def conv_input(w: Writer, op: Op, fill: Tensor | None = None) -> tuple[Tensor, dict[str, Any]]:
    """The input as ONNX's convolutions take it, with their attributes."""
    x, filters = op.operands[:2]
    axes = list(map(Window, filters.shape[2:], op.strides, op.dilations, op.pads))
    attributes, tensor = _sliding(axes) | {"group": op.groups}, channels_first(w, op)
    if pads := _listed(op.pads):
        return tensor, attributes | {"pads": pads}
    if same := _same(axes, x.shape[1:-1] if op.channels_last else x.shape[2:]):
        return tensor, attributes | same
    return padded(w, tensor, [(0, 0), (0, 0), *op.pads], fill), attributes


def _has_conv_transpose(op: Op, opset: int) -> bool:
    if op.result.dtype not in FLOATS or _listed(op.pads) is None:
        return False
    pairs = zip(op.pads, op.strides, strict=True)
    return all(low >= 0 and high > -stride for (low, high), stride in pairs)


def _convolution(w: Writer, op: Op, bias: Input) -> Tensor:
    filters = op.operands[1]
    if op.kind is ops.conv:
        x, attributes = conv_input(w, op)
        return own_layout(w, op, w.compute("Conv", x, filters, bias, **attributes))
    attributes = _sliding(list(map(Window, filters.shape[2:], op.strides, op.dilations, op.pads)))
    extra = [max(-high, 0) for _, high in op.pads]
    attributes["pads"] = _listed([(low, max(high, 0)) for low, high in op.pads])
    attributes |= {"group": op.groups, "output_padding": extra if any(extra) else None}
    result = w.compute("ConvTranspose", channels_first(w, op), filters, bias, **attributes)
    return own_layout(w, op, result)


@writes(ops.conv)
@writes(ops.conv_transpose, when=_has_conv_transpose)
def convolution(w: Writer, op: Op) -> Tensor:
    return _convolution(w, op, None)


def as_vector(w: Writer, value: Value, axis: int, length: Dim) -> Tensor | None:
    """A parameter that varies along one axis at most, as a vector of this length."""
    if any(size != 1 for at, size in enumerate(value.shape) if at != axis):
        return None
    if value.constant is not None and isinstance(length, int):
        flat = value.constant.reshape(-1)
        return w.constant(flat if flat.size == length else np.repeat(flat, length), hint=value.name)
    return reshaped_directly(w, value, (length,)) if value.size == length else None


@writes(ops.add, first=True)
def convolution_with_bias(w: Writer, op: Op) -> Tensor | None:
    for sums, bias in either_order(op):
        inner = w.only(sums, ops.conv, ops.conv_transpose)
        if inner and sums.shape == op.result.shape and 0 not in sums.shape:
            axis = sums.rank - 1 if inner.channels_last else 1
            if vector := as_vector(w, bias, axis, sums.shape[axis]):
                return _convolution(w, inner, vector)
    return None


def _axes(op: Op) -> list[Window]:
    return list(map(Window, op.window, op.strides, op.dilations, op.pads))


def _pooled_axes(op: Op) -> list[int]:
    axes = _axes(op)
    if len(axes) in (3, 4, 5) and axes[:2] == [_WHOLE] * 2:
        return list(range(2, len(axes)))
    return [at for at, axis in enumerate(axes) if axis != _WHOLE]


def _stated_pads(op: Op, stated: Sequence[Pair], opset: int) -> dict[str, Any] | None:
    """The attributes with which a pooling op has `stated` as its pads, and gives `op`'s result."""
    chosen, every = _pooled_axes(op), _axes(op)
    axes, lengths = [every[at] for at in chosen], tuple(op.operands[0].shape[at] for at in chosen)
    plain = [every[at]._replace(pads=stated[at]) for at in chosen]
    pads = _listed([axis.pads for axis in plain])
    if pads is None:
        return _same(axes, lengths) if plain == axes else None
    if not all(dims.at_least(axis.size - 1, amount) for axis in plain for amount in axis.pads):
        return None
    if plain == axes:
        return {"pads": pads}
    for own, axis, length in zip(plain, axes, lengths, strict=True):
        # `ceil_mode` adds only at the end.
        if own.pads[0] != axis.pads[0]:
            return None
        if own._replace(pads=own.ceiling_pads(length)).fits_in(length) != axis.fits_in(length):
            return None
        # Older shape inference also counts a window that starts in the padding.
        naive = own._replace(pads=(own.pads[0], own.pads[1] + own.stride - 1)).fits_in(length)
        if opset < 22 and isinstance(length, int) and naive != axis.fits_in(length):
            return None
    return {"pads": pads, "ceil_mode": 1}


def _pool(
    w: Writer, op: Op, op_type: str, x: Tensor, pads: dict[str, Any] | None, fill: float
) -> Tensor:
    """Pools over any axes, by moving them behind two others. Without `pads`, Pad comes first."""
    chosen, axes, shape = _pooled_axes(op), _axes(op), op.operands[0].shape
    if not chosen:
        return x
    attributes = _sliding([axes[at] for at in chosen]) | (pads or {})
    if attributes["kernel_shape"] is None:
        raise w.unsupported("ONNX's pooling needs a window of a fixed size: give shapes")
    if op_type == "AveragePool" and attributes["dilations"]:
        w.need(19, "a dilated AveragePool")
    if pads is None:
        x = padded(w, x, op.pads, w.constant(fill, x.dtype))
        shape = tuple(sum(pair, size) for size, pair in zip(shape, op.pads, strict=True))
    order = [at for at in range(len(shape)) if at not in chosen] + chosen
    before, after = (tuple(sizes[at] for at in order) for sizes in (shape, op.result.shape))
    rest = before[: -len(chosen)]
    planes = rest if len(rest) == 2 else (dims.product(rest), 1)
    x = reshaped(w, w.transpose(x, order), before, planes + before[len(rest) :])
    result = reshaped(w, w.compute(op_type, x, **attributes), planes + after[len(rest) :], after)
    return w.transpose(result, np.argsort(order).tolist())


@writes(ops.reduce_window, when=lambda op, opset: op.combine in ("max", "min"))
def max_pool(w: Writer, op: Op) -> Tensor:
    (x,) = op.operands
    fitting = [
        (low, dims.minimum(high, k - 1)) for (low, high), k in zip(op.pads, op.window, strict=True)
    ]
    pads = _stated_pads(op, op.pads, w.opset) or _stated_pads(op, fitting, w.opset)
    if op.combine == "max" and (x.dtype in FLOATS or (x.dtype in (I8, U8) and w.opset >= 12)):
        return _pool(w, op, "MaxPool", w.tensor(x), pads, identity("max", x.dtype))
    tensor = w.cast(x, F32) if x.dtype.itemsize <= 2 else w.tensor(x)
    if op.combine == "max":
        return w.cast(_pool(w, op, "MaxPool", tensor, pads, -np.inf), x.dtype)
    result = _pool(w, op, "MaxPool", w.node("Neg", tensor), pads, -np.inf)
    return w.cast(w.node("Neg", result), x.dtype)


def _counting_pads(w: Writer, op: Op) -> Tensor:
    pads = _stated_pads(op, op.pads, w.opset)
    x = w.tensor(op.operands[0])
    return _pool(w, op, "AveragePool", x, pads and pads | {"count_include_pad": 1}, 0)


@writes(ops.reduce_window, when=lambda op, opset: op.combine == "sum")
def sum_pool(w: Writer, op: Op) -> Tensor:
    means = _counting_pads(w, op)
    return w.compute("Mul", means, w.cast(w.sizes.scalar(dims.product(op.window)), means.dtype))


def _average_pads(op: Op, opset: int) -> dict[str, Any] | None:
    if all(pair == (0, 0) for pair in op.counted):
        return _stated_pads(op, op.pads, opset) or _stated_pads(op, op.counted, opset)
    pads = _stated_pads(op, op.counted, opset)
    return pads and pads | {"count_include_pad": 1}


def _has_average_pool(op: Op, opset: int) -> bool:
    # Before opset 19, runtimes counted what ceil_mode adds.
    pads = _average_pads(op, opset)
    doubtful = opset < 19 and pads and {"ceil_mode", "count_include_pad"} <= set(pads)
    return op.counted == op.pads or (pads is not None and not doubtful)


@writes(ops.average_pool, when=_has_average_pool)
def average_pool(w: Writer, op: Op) -> Tensor:
    if op.counted == op.pads:
        return _counting_pads(w, op)
    return _pool(w, op, "AveragePool", w.tensor(op.operands[0]), _average_pads(op, w.opset), 0)
