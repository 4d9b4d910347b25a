"""A strided first convolution as an unstrided one, over blocks of pixels.

The filter gains taps of zero, so an input that is not finite can reach a few more outputs.
Gradients are taken before this pass, so they are the source filter's, and need no unfolding.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tensorkiln import ops
from tensorkiln.ir import Dim, DType, Op, Region, Value, dims
from tensorkiln.ops.builder import Builder, Pads
from tensorkiln.ops.movement import padded
from tensorkiln.passes.axes import permuted
from tensorkiln.passes.matching import scalar
from tensorkiln.passes.simplify import TIDY
from tensorkiln.passes.simplify.views import added_pads
from tensorkiln.rewrite import Rewriter, Rules

_MOST_IMAGES = _MOST_CHANNELS = 8


def space_to_depth(region: Region, pays: Callable[[Op], bool]) -> None:
    """Rewrites the channels-last convolutions of `region`'s inputs that qualify and pay."""
    rules, inputs = Rules(optional=True), list(region.params)
    # All replicas run one region, so they change together or not at all.
    for op in region.ops:
        if op.kind is ops.replicas.replicate:
            fed = zip(op.operands, op.regions[0].params, strict=True)
            inputs += [param for x, param in fed if _is_input(x, region)]

    @rules.rule(ops.conv)
    def fold_strides_into_channels(op: Op, b: Rewriter) -> Value | None:
        block = op.strides[0]
        plain = op.channels_last and op.groups == 1 and op.dilations == (1, 1)
        if not plain or block == 1 or op.strides != (block, block):
            return None
        if (feed := _feed(b, op, inputs)) is None:
            return None
        x, dtypes, pads = feed
        batch, height, width, channels = x.shape
        small = dims.at_least(_MOST_IMAGES, batch) and dims.at_least(_MOST_CHANNELS, channels)
        fixed = not dims.symbols(*op.operands[1].shape, *(n for pair in pads for n in pair))
        if not (small and fixed and height % block == 0 and width % block == 0 and pays(op)):
            return None
        x = _blocks_as_channels(b, x, block)
        for dtype in dtypes:
            x = b.cast(x, dtype)
        filters = _fold_filters(b, op.operands[1], [low for low, _ in pads], block)
        new_pads = []
        for axis, (low, _) in enumerate(pads, 1):
            low = dims.ceil_div(low, block)
            high = op.result.shape[axis] - 1 + filters.shape[axis + 1] - x.shape[axis] - low
            if not isinstance(high, int) or not dims.at_least(x.shape[axis] + min(high, 0), 0):
                return None
            x = b.slice_axis(x, axis, 0, x.shape[axis] + min(high, 0))
            new_pads.append((low, max(high, 0)))
        return b.again(op, x, filters, strides=(1, 1), pads=new_pads)

    if rules.apply(region):
        TIDY.apply(region)


def _is_input(x: Value, region: Region) -> bool:
    """Or inputs that are only dealt out to replicas."""
    op = x.producer(ops.reshape, ops.concat, ops.sharding.sharded)
    return all(_is_input(part, region) for part in op.operands) if op else x in region.params


def _feed(b: Rewriter, conv: Op, inputs: Sequence[Value]) -> tuple[Value, list[DType], Pads] | None:
    """The input in the convolution's layout, the casts that follow it, and all of the padding."""
    x, dtypes = conv.operands[0], list[DType]()
    order = (0, 1, 2, 3)
    pads: Pads = [(0, 0), *conv.pads, (0, 0)]
    while op := b.sole(x, ops.cast, ops.pad, ops.transpose):
        if op.kind is ops.cast:
            dtypes.insert(0, op.dtype)
        elif op.kind is ops.transpose:
            order = permuted(op.perm, order)
        elif scalar(op.operands[1]) == 0:
            pads = added_pads(pads, permuted(op.pads, order))
        else:
            return None
        x = op.operands[0]
    if x not in inputs or b.uses(x) != 1 or pads[0] != (0, 0) or pads[3] != (0, 0):
        return None
    return b.transpose(x, order), dtypes, pads[1:3]


def _blocks_as_channels(b: Builder, x: Value, block: int) -> Value:
    batch, height, width, channels = x.shape
    rows, columns = height // block, width // block
    x = b.swap_axes(b.reshape(x, [batch, rows, block, columns, block, channels]), 2, 3)
    return b.reshape(x, [batch, rows, columns, block * block * channels])


def _fold_filters(b: Builder, filters: Value, low_pads: Sequence[Dim], block: int) -> Value:
    features, channels, *window = filters.shape
    leading = [-low % block for low in low_pads]
    zeros: Any = [(0, 0), (0, 0)]
    zeros += [(f, -(f + k) % block) for f, k in zip(leading, window, strict=True)]
    # The builder would not fold a constant that more than doubles.
    array = filters.constant
    filters = b.pad(filters, zeros) if array is None else b.constant(padded(array, zeros, 0))
    rows, columns = (size // block for size in filters.shape[2:])
    filters = b.reshape(filters, [features, channels, rows, block, columns, block])
    filters = b.transpose(filters, [0, 3, 5, 1, 2, 4])
    return b.reshape(filters, [features, block * block * channels, rows, columns])
