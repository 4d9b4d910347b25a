"""The form of each convolution that runs fastest on a target."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.backends.cpu import layers
from tensorkiln.backends.cpu.kernels.kernel import Typical
from tensorkiln.backends.cpu.kernels.winograd import best_tile
from tensorkiln.backends.cpu.options import Options
from tensorkiln.ir import Op, Region, Value, dims
from tensorkiln.ir.types import F32
from tensorkiln.rewrite import Rewriter, Rules

CHANNELS_LAST = Rules()


@CHANNELS_LAST.rule(ops.conv)
def put_channels_last(op: Op, b: Rewriter) -> Value | None:
    x, filters = op.operands
    if op.channels_last:
        return None
    result = b.again(op, b.move_axis(x, 1, x.rank - 1), filters, channels_last=True)
    return b.move_axis(result, x.rank - 1, 1)


def lower(region: Region, options: Options, typical: Typical) -> None:
    rules = Rules(merge_duplicates=True)

    @rules.rule(ops.conv)
    def repeat_channels_for_depthwise(op: Op, b: Rewriter) -> Value | None:
        """Several filters for each channel become one filter each for several copies of it."""
        x, filters = op.operands
        copies = filters.shape[0] // op.groups
        few = isinstance(copies, int) and 1 < copies < options.target.lanes()
        if op.groups == 1 or filters.shape[1] != 1 or not few:
            return None
        x = b.broadcast(b.unsqueeze(x, [x.rank]), (*x.shape, copies))
        x = b.reshape(x, (*x.shape[:-2], filters.shape[0]))
        return b.again(op, x, filters, groups=filters.shape[0])

    @rules.rule(ops.conv)
    def use_winograd(op: Op, b: Rewriter) -> Value | None:
        x, filters = op.operands
        plain = (op.strides, op.dilations, op.groups) == ((1, 1), (1, 1), 1)
        if not plain or filters.shape[2:] != (3, 3) or filters.constant is None:
            return None
        if x.dtype != F32 or options.bf16 or 0 in (*filters.shape, *op.result.shape):
            return None
        batch, height, width, features = map(typical, op.result.shape)
        tile = best_tile(options.target, batch, height, width, typical(x.shape[-1]), features)
        if tile is None:
            return None
        sizes = zip(op.result.shape[1:3], op.pads, strict=True)
        pads = [(low, high + dims.round_up(size, tile) - size) for size, (low, high) in sizes]
        x = b.pad(x, [(0, 0), *pads, (0, 0)])
        return b.emit(layers.winograd_conv, x, filters, tile=tile, shape=op.result.shape)

    @rules.rule(ops.conv)
    def pad_beforehand(op: Op, b: Rewriter) -> Value | None:
        """The layer before writes into the padded tensor, so kernels need no test for edges."""
        x, filters = op.operands
        if set(op.pads) == {(0, 0)}:
            return None
        x = b.pad(x, [(0, 0), *op.pads, (0, 0)])
        return b.again(op, x, filters, pads=[(0, 0)] * len(op.pads))

    rules.apply(region)
