"""Forms of matrix products and convolutions."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.stablehlo.writing.text import Raw, Tensor, is_fixed, member, record, sizes
from tensorkiln.formats.stablehlo.writing.writer import Writer, form
from tensorkiln.ir import Op, TensorType
from tensorkiln.ir.types import I64

# By default, accelerators round the operands of a float32 product.
_EXACT = [member("precision", "HIGHEST")] * 2


@form(ops.matmul)
def matmul(op: Op, w: Writer, x: Tensor, y: Tensor) -> Tensor:
    batch = range(y.rank - 2)
    if batch:
        x, y = (w.broadcast(z, op.result.shape[:-2] + z.shape[-2:]) for z in (x, y))
    numbers = record(
        "dot",
        lhs_batching_dimensions=batch,
        rhs_batching_dimensions=batch,
        lhs_contracting_dimensions=[x.rank - 1],
        rhs_contracting_dimensions=[y.rank - 2],
    )
    return w.op(
        "dot_general", op.result, x, y, dot_dimension_numbers=numbers, precision_config=_EXACT
    )


@form(ops.conv)
def conv(op: Op, w: Writer, x: Tensor, filters: Tensor) -> Tensor:
    return _convolution(op, w, x, filters, "o, i", op.pads, window_strides=sizes(op.strides))


@form(ops.conv_transpose)
def conv_transpose(op: Op, w: Writer, x: Tensor, filters: Tensor) -> Tensor:
    channels, features, *window = filters.shape
    filters = w.op("reverse", filters, filters, dimensions=sizes(range(2, x.rank)))
    if op.groups > 1:
        depth = channels // op.groups
        grouped = w.reshape(filters, [op.groups, depth, features, *window])
        like = TensorType(x.dtype, (depth, op.groups, features, *window))
        turned = w.op("transpose", like, grouped, permutation=sizes([1, 0, *range(2, x.rank + 1)]))
        filters = w.reshape(turned, [depth, op.groups * features, *window])
    reaches = [(k - 1) * dilation for k, dilation in zip(window, op.dilations, strict=True)]
    pads = [(n - low, n - high) for n, (low, high) in zip(reaches, op.pads, strict=True)]
    return _convolution(op, w, x, filters, "i, o", pads, lhs_dilation=sizes(op.strides))


def _convolution(
    op: Op, w: Writer, x: Tensor, filters: Tensor, features: str, pads: Any, **attrs: Any
) -> Tensor:
    spatial = ", ".join(map(str, range(x.rank - 2)))
    image = f"[b, {spatial}, f]" if op.channels_last else f"[b, f, {spatial}]"
    attrs |= {
        "dimension_numbers": Raw(f"#stablehlo.conv<{image}x[{features}, {spatial}]->{image}>"),
        "rhs_dilation": sizes(op.dilations),
        "feature_group_count": op.groups,
        "batch_group_count": 1,
        "precision_config": _EXACT,
    }
    flat = [count for pair in pads for count in pair]
    if is_fixed(*flat):
        return w.op("convolution", op.result, x, filters, padding=np.array(pads, I64), **attrs)
    counts = w.reshape(w.vector(flat), [len(pads), 2])
    return w.op("dynamic_conv", op.result, x, filters, counts, **attrs)
