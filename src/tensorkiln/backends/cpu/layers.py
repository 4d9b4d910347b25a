"""Ops that exist only between lowering and scheduling: layers in the form that a kernel takes.

Each decomposes to the op that it stands for, so the interpreter can run a lowered graph.
"""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.ir import Op, TensorType, Value
from tensorkiln.ops import Builder
from tensorkiln.ops.define import composite

# The attention kernel unrolls over the depth of a head.
MOST_HEAD_DEPTH = 1028


def _declared(op: Op) -> TensorType:
    return TensorType(op.operands[0].dtype, op.shape)


@composite(_declared)
def fused_attention(op: Op, b: Builder) -> Value:
    """Attention whose masks are [..., keys, queries], with room past the last query."""
    q, k, v, *masks = op.operands
    masks = [m if m.shape[-1] == 1 else b.slice_axis(m, m.rank - 1, 0, q.shape[-2]) for m in masks]
    masks = [b.swap_axes(mask, mask.rank - 2, mask.rank - 1) for mask in masks]
    attrs = {name: op.attrs[name] for name in ("scale", "fill", "nan_to_zero")}
    return b.emit(ops.attention, q, k, v, *masks, **attrs)


@composite(_declared)
def winograd_conv(op: Op, b: Builder) -> Value:
    """A 3x3 convolution of an input that is padded to whole tiles of `tile` by `tile` outputs."""
    x, filters = op.operands
    return b.slice(b.conv(x, filters, channels_last=True), [0] * 4, op.shape)


@composite(_declared)
def stacked_conv(op: Op, b: Builder) -> Value:
    """One unpadded channels-last convolution for each entry of both operands' first axis."""
    results = []
    for number in range(op.shape[0]):
        x, filters = (b.squeeze(b.slice_axis(y, 0, number, 1), [0]) for y in op.operands)
        results.append(
            b.conv(x, filters, strides=op.strides, dilations=op.dilations, channels_last=True)
        )
    return b.stack(results, 0)


WITH_EPILOGUE = (ops.matmul, ops.conv, winograd_conv, stacked_conv)
