"""Making tensors from shapes, and rearranging whole tensors, as TensorFlow and TFLite do."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops
from tensorkiln.formats.common.context import Context
from tensorkiln.ir import Dim, Value, dims
from tensorkiln.ir.types import FLOATS, I64
from tensorkiln.ops import Builder


def with_rest(sizes: Sequence[Dim], flags: Sequence[Dim], rest: Dim) -> list[Dim]:
    """`rest`, which may be negative, in place of the size that is flagged as -1."""
    return [dims.choose(flag, rest, size) for size, flag in zip(sizes, flags, strict=True)]


def stands_for_rest(size: Dim) -> Dim:
    """One if the size is -1. One that is worked out from shapes, as `n - 2` is, never is."""
    special = isinstance(size, int) or any(symbol.signed for symbol in size.symbols)
    return dims.less(size, 0) if special else 0


def reshape(node: Context, b: Builder, x: Value, sizes: Sequence[Dim]) -> Value:
    if sizes.count(-1) > 1:
        raise node.error("more than one size is -1")
    flags = [int(size == -1) if -1 in sizes else stands_for_rest(size) for size in sizes]

    def completed(rest: Dim) -> list[Dim]:
        # A maximum is one term. A choice is three, and a product of n choices has 3**n.
        return [
            dims.choose(flag, rest, size)
            if isinstance(flag, int)
            else dims.maximum(size, flag * rest)
            for size, flag in zip(sizes, flags, strict=True)
        ]

    if -1 in sizes and 0 in sizes and 0 in x.shape:
        # Zeros on both sides cancel.
        own, given = (
            dims.product(n for n in side if n not in (0, -1)) for side in (x.shape, sizes)
        )
        return b.reshape(x, completed(own // given))
    others = dims.product(completed(1))
    divisor = others if -1 in sizes and others != 0 else dims.maximum(others, 1)
    return b.reshape(x, completed(x.size // divisor))


def expand_dims(node: Context, b: Builder, x: Value, axis: Value) -> Value:
    return b.unsqueeze(x, [node.axis(node.static_int(axis), x.rank + 1)])


def transpose(node: Context, b: Builder, x: Value, perm: Value) -> Value:
    return b.transpose(x, [node.axis(axis, x.rank) for axis in node.static_ints(perm)])


def reverse(node: Context, b: Builder, x: Value, axes: Value) -> Value:
    for axis in node.axes(node.static_ints(axes), x.rank):
        x = b.flip(x, axis)
    return x


def tile(node: Context, b: Builder, x: Value, multiples: Value) -> Value:
    pairs = list(zip(node.sizes(multiples, signed=False), x.shape, strict=True))
    x = b.reshape(x, [size for _, own in pairs for size in (1, own)])
    tiled = b.broadcast(x, [size for pair in pairs for size in pair])
    return b.reshape(tiled, [count * own for count, own in pairs])


def broadcast_to(node: Context, b: Builder, x: Value, shape: Value) -> Value:
    return b.broadcast(x, node.sizes(shape, signed=False))


def broadcast_args(node: Context, b: Builder, *shapes: Value) -> Value:
    length = max(node.static_size(x.size) for x in shapes)
    first, second = (b.pad(x, [(length - x.size, 0)], 1) for x in shapes)
    return b.select(b.equal(first, 1), second, first)


def fill(node: Context, b: Builder, shape: Value, value: Value) -> Value:
    return b.broadcast(b.reshape(value, ()), node.sizes(shape, signed=False))


def range_(node: Context, b: Builder, *bounds: Value) -> Value:
    start, limit, delta = (b.reshape(x, ()) for x in bounds)
    if delta.constant == 0:
        raise node.error("its step is zero")
    if start.dtype in FLOATS:
        steps = b.cast(b.apply(ops.ceil, b.div(b.sub(limit, start), delta)), I64)
        (count,) = node.sizes(steps, signed=False)
    else:
        (first,), (last,), (step,) = map(node.sizes, (start, limit, delta))
        sign = 1 - 2 * dims.less(step, 0)
        b.require_at_least(step * sign, 1, "its step is zero")
        count = dims.ceil_div((last - first) * sign, dims.maximum(step * sign, 1))
    return b.add(b.mul(b.cast(b.iota(dims.maximum(count, 0)), start.dtype), delta), start)


def size_pairs(node: Context, table: Value) -> list[tuple[Dim, Dim]]:
    sizes = node.sizes(table, signed=False)
    return list(zip(sizes[::2], sizes[1::2], strict=True))


def space_to_depth(b: Builder, x: Value, k: int) -> Value:
    batch, height, width, depth = x.shape
    x = b.transpose(b.reshape(x, [batch, height // k, k, width // k, k, depth]), (0, 1, 3, 2, 4, 5))
    return b.reshape(x, [batch, height // k, width // k, k * k * depth])


def depth_to_space(b: Builder, x: Value, k: int) -> Value:
    batch, height, width, depth = x.shape
    x = b.transpose(b.reshape(x, [batch, height, width, k, k, depth // k**2]), (0, 1, 3, 2, 4, 5))
    return b.reshape(x, [batch, height * k, width * k, depth // k**2])


def space_to_batch(
    node: Context, b: Builder, x: Value, block_shape: Value, pads: Value, zero: Value
) -> Value:
    blocks = node.static_ints(block_shape)
    rest = x.shape[1 + len(blocks) :]
    x = b.pad(x, [(0, 0), *size_pairs(node, pads), *[(0, 0)] * len(rest)], zero)
    batch, *sizes = x.shape[: 1 + len(blocks)]
    pairs = [(size // k, k) for size, k in zip(sizes, blocks, strict=True)]
    x = b.reshape(x, [batch, *(size for pair in pairs for size in pair), dims.product(rest)])
    last = x.rank - 1
    x = b.transpose(x, [*range(2, last, 2), 0, *range(1, last, 2), last])
    return b.reshape(x, [batch * dims.product(blocks), *(size for size, _ in pairs), *rest])


def batch_to_space(node: Context, b: Builder, x: Value, block_shape: Value, crops: Value) -> Value:
    blocks = node.static_ints(block_shape)
    count = len(blocks)
    (stacked, *sizes), rest = x.shape[: 1 + count], x.shape[1 + count :]
    batch = stacked // dims.product(blocks)
    x = b.reshape(x, [*blocks, batch, *sizes, dims.product(rest)])
    pixels = (axis for i in range(count) for axis in (count + 1 + i, i))
    whole = [size * k for size, k in zip(sizes, blocks, strict=True)]
    x = b.reshape(b.transpose(x, [count, *pixels, x.rank - 1]), [batch, *whole, *rest])
    for axis, (size, (low, high)) in enumerate(zip(whole, size_pairs(node, crops), strict=True), 1):
        b.require_at_least(size, low + high, "the crops remove more than all of an axis")
        x = b.slice_axis(x, axis, low, size - low - high)
    return x


def _on_diagonal(b: Builder, rows: Dim, columns: Dim) -> Value:
    return b.equal(b.unsqueeze(b.iota(rows), [1]), b.iota(columns))


def matrix_diag(node: Context, b: Builder, x: Value) -> Value:
    return b.select(_on_diagonal(b, x.shape[-1], x.shape[-1]), b.unsqueeze(x, [x.rank]), 0)


def matrix_set_diag(node: Context, b: Builder, x: Value, diagonal: Value) -> Value:
    rows, columns = x.shape[-2:]
    column = b.pad(diagonal, [(0, 0)] * (x.rank - 2) + [(0, rows - diagonal.shape[-1])])
    return b.select(_on_diagonal(b, rows, columns), b.unsqueeze(column, [x.rank - 1]), x)
