"""Ops that rearrange, join and cut tensors. Strides matter only to `as_strided`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.torch import sizes, tensors
from tensorkiln.formats.torch.call import (
    Call,
    axis_of,
    converted,
    example,
    fixed,
    is_view,
    reads,
    resized,
)
from tensorkiln.ir import Dim, Value, dims
from tensorkiln.ir.types import I64
from tensorkiln.ops import Builder, derivatives
from tensorkiln.ops.emitter import Assumption
from tensorkiln.ops.movement import from_start, python_range
from tensorkiln.ops.resizing import positions

# Python's slices say "to the end" with the largest integer.
_FAR = 2**62


@reads("alias", "clone", "lift_fresh", "lift_fresh_copy", "_lazy_clone")
def same(call: Call, b: Builder, x: Value, *_: Any) -> Value:
    return x


@reads("detach")
def detach(call: Call, b: Builder, x: Value) -> Value:
    return derivatives.detached(b, x)


@reads("copy")
def copy(call: Call, b: Builder, x: Value, source: Any, _: bool) -> Value:
    source = converted(b, source, x.dtype)
    return b.broadcast(b.squeeze(source, range(source.rank - x.rank)), x.shape)


@reads("view.default", "_unsafe_view", "_reshape_alias")
def view(call: Call, b: Builder, x: Value, shape: Sequence[Dim], *_: Any) -> Value:
    given = dims.product(size for size in shape if size != -1)
    return b.reshape(x, [x.size // given if size == -1 else size for size in shape])


@reads("resize")
def resize(call: Call, b: Builder, x: Value, shape: Sequence[Dim], layout: Any) -> Value:
    traced = example(call.node.args[0])
    flat, size = (
        b.reshape(b.transpose(x, tensors.memory_order(traced)), [x.size]),
        dims.product(shape),
    )
    flat = b.slice_axis(b.pad(flat, [(0, dims.maximum(size - x.size, 0))]), 0, 0, size)
    return _from_memory(b, flat, shape, tensors.memory_order(call.result))


def _from_memory(b: Builder, flat: Value, shape: Sequence[Dim], order: Sequence[int]) -> Value:
    return b.transpose(b.reshape(flat, [shape[axis] for axis in order]), tensors.inverse(order))


@reads("squeeze")
def squeeze(call: Call, b: Builder, x: Value, axes: Any = None) -> Value:
    """The rank is the one that was traced, so an axis that stayed then must not be one now."""
    traced = example(call.node.args[0]).shape
    listed = range(x.rank) if axes is None else [axes] if isinstance(axes, int) else axes
    chosen = {axis_of(axis, x.rank) for axis in listed if x.rank}
    dropped = {axis for axis in chosen if sizes.traced_size(traced[axis], {}) == 1}
    for size in (x.shape[axis] for axis in sorted(chosen - dropped)):
        message = Assumption(
            f"it drops the axis of size {size} if that is 1, but kept it when traced: "
            "name only the axes that are to go"
        )
        b.require_equal(dims.equal(size, 1), 0, message)
    return b.squeeze(x, dropped)


@reads("unsqueeze")
def unsqueeze(call: Call, b: Builder, x: Value, axis: int) -> Value:
    return b.unsqueeze(x, [axis % (x.rank + 1)])


@reads("permute")
def permute(call: Call, b: Builder, x: Value, order: Sequence[int]) -> Value:
    return b.transpose(x, [axis % x.rank for axis in order])


@reads("transpose.int", "t")
def transpose(call: Call, b: Builder, x: Value, first: int = 0, second: int = -1) -> Value:
    return b.swap_axes(x, axis_of(first, x.rank), axis_of(second, x.rank))


@reads("expand")
def expand(call: Call, b: Builder, x: Value, shape: Sequence[Dim], _: bool) -> Value:
    x = b.unsqueeze(x, range(len(shape) - x.rank))
    return b.broadcast(
        x, [old if new == -1 else new for old, new in zip(x.shape, shape, strict=True)]
    )


@reads("repeat")
def repeat(call: Call, b: Builder, x: Value, counts: Sequence[Dim]) -> Value:
    pairs = list(zip(counts, (1,) * (len(counts) - x.rank) + x.shape, strict=True))
    x = b.reshape(x, [size for _, own in pairs for size in (1, own)])
    tiled = b.broadcast(x, [size for pair in pairs for size in pair])
    return b.reshape(tiled, [count * own for count, own in pairs])


@reads("flip")
def flip(call: Call, b: Builder, x: Value, axes: Sequence[int]) -> Value:
    for axis in axes if x.rank else ():
        x = b.flip(x, axis % x.rank)
    return x


@reads("cat")
def cat(call: Call, b: Builder, parts: Sequence[Value], axis: int) -> Value:
    # An empty vector may stand beside tensors of any rank.
    kept = [x for x in parts if x.shape != (0,)] or parts[:1]
    axis %= kept[0].rank
    kept = [x for x in kept if x.shape[axis] != 0] or kept[:1]
    return b.concat([b.cast(x, call.dtype) for x in kept], axis)


def _range(size: Dim, start: Dim | None, end: Dim | None, step: int) -> tuple[Dim, Dim]:
    def near(index: Dim | None) -> Dim | None:
        far = isinstance(index, int) and abs(index) >= _FAR
        return (size if dims.at_least(index or 0, 0) else 0) if far else index

    return python_range(size, near(start), near(end), step)


def _as_traced(
    call: Call, b: Builder, size: Dim, start: Dim | None, end: Dim | None, step: int, traced: Any
) -> tuple[Dim, Dim]:
    """PyTorch's formula for the count is simpler, since it knows the ranges of sizes."""
    first, count = _range(size, start, end, step)
    simple = sizes.traced_size(traced, call.importer.symbols)
    if simple is None or isinstance(count, int) or simple == count:
        return first, count
    b.require_equal(count, simple, f"the slice has {simple} elements for the sizes exported")
    if start is not None and dims.at_least(simple, 1):
        first = from_start(start, size) if dims.at_least(start, 0) else first
    return first, simple


@reads("slice.Tensor")
def slice_(
    call: Call, b: Builder, x: Value, axis: int, start: Dim | None, end: Dim | None, step: int
) -> Value:
    axis, (step,) = axis % x.rank, fixed([step])
    first, count = _as_traced(call, b, x.shape[axis], start, end, step, call.result.shape[axis])
    return b.slice_axis(x, axis, first, count, step)


def _position(b: Builder, index: Dim, size: Dim) -> Dim:
    at, message = from_start(index, size), f"index {index} is out of range for a size of {size}"
    b.require_at_least(at, 0, message)
    b.require_at_least(size, at + 1, message)
    return at


@reads("select.int")
def select(call: Call, b: Builder, x: Value, axis: int, index: Dim) -> Value:
    axis %= x.rank
    return b.squeeze(b.slice_axis(x, axis, _position(b, index, x.shape[axis]), 1), [axis])


@reads("split_with_sizes")
def split(call: Call, b: Builder, x: Value, lengths: Sequence[Dim], axis: int) -> list[Value]:
    axis %= x.rank
    message = f"parts of {list(lengths)} do not add up to {x.shape[axis]}"
    b.require_equal(dims.total(lengths), x.shape[axis], message)
    for length in lengths:
        b.require_at_least(length, 0, message)
    starts = itertools.accumulate(lengths, initial=0)
    return [b.slice_axis(x, axis, at, n) for at, n in zip(starts, lengths, strict=False)]


def _replaced(b: Builder, x: Value, new: Value, axis: int, first: Dim, step: int) -> Value:
    size, count, new = x.shape[axis], new.shape[axis], b.cast(new, x.dtype)
    if step == 1:
        after = b.slice_axis(x, axis, first + count, size - first - count)
        parts = [b.slice_axis(x, axis, 0, first), new, after]
        joined = b.concat([part for part in parts if part.shape[axis] != 0] or [x], axis)
        return b.conform(joined, x.shape)
    places = b.along(b.add(b.mul(b.iota(count), step), first), axis, x.rank)
    return b.scatter_elements(x, b.broadcast(places, new.shape), new, axis)


@reads("slice_scatter")
def slice_scatter(
    call: Call, b: Builder, x: Value, new: Value, axis: int, start: Any, end: Any, step: int
) -> Value:
    axis, (step,) = axis % x.rank, fixed([step])
    traced = example(call.node.args[1]).shape[axis]
    first, count = _as_traced(call, b, x.shape[axis], start, end, step, traced)
    return _replaced(b, x, b.broadcast(new, resized(x.shape, axis, count)), axis, first, step)


@reads("select_scatter")
def select_scatter(call: Call, b: Builder, x: Value, new: Value, axis: int, index: Dim) -> Value:
    axis %= x.rank
    new = b.unsqueeze(b.broadcast(new, resized(x.shape, axis)), [axis])
    return _replaced(b, x, new, axis, _position(b, index, x.shape[axis]), 1)


def _strided(b: Builder, shape: Sequence[Dim], strides: Sequence[Dim], offset: Dim) -> Value:
    places = b.tensor(offset, I64)
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        places = b.add(places, b.along(b.mul(b.iota(size), stride), axis, len(shape)))
    return places


def _diagonal_places(b: Builder, rows: Dim, columns: Dim, offset: int) -> Value:
    count = dims.maximum(dims.minimum(rows + min(offset, 0), columns - max(offset, 0)), 0)
    return _strided(b, [count], [columns + 1], offset if offset >= 0 else -offset * columns)


def _matrices_last(x: Value, first: int, second: int) -> list[int]:
    pair = [first % x.rank, second % x.rank]
    return [axis for axis in range(x.rank) if axis not in pair] + pair


@reads("diagonal")
def diagonal(call: Call, b: Builder, x: Value, offset: int, first: int, second: int) -> Value:
    x = b.transpose(x, _matrices_last(x, first, second))
    *batch, rows, columns = x.shape
    flat = b.reshape(x, [*batch, rows * columns])
    return b.gather(flat, _diagonal_places(b, rows, columns, offset), len(batch))


@reads("diagonal_scatter")
def diagonal_scatter(
    call: Call, b: Builder, x: Value, new: Value, offset: int, first: int, second: int
) -> Value:
    x = b.transpose(x, order := _matrices_last(x, first, second))
    *batch, rows, columns = x.shape
    places = b.broadcast(_diagonal_places(b, rows, columns, offset), new.shape)
    flat = b.reshape(x, [*batch, rows * columns])
    flat = b.scatter_elements(flat, places, b.cast(new, x.dtype), len(batch))
    return b.transpose(b.reshape(flat, x.shape), tensors.inverse(order))


def windows_along(
    b: Builder, x: Value, axis: int, count: Dim, size: Dim, step: Dim, gap: int
) -> Value:
    """With [count, size] in place of the axis."""
    return b.gather(x, _strided(b, [count, size], [step, gap], 0), axis)


@reads("unfold")
def unfold(call: Call, b: Builder, x: Value, axis: int, size: Dim, step: Dim) -> Value:
    if not x.rank:
        return b.broadcast(x, [size])
    axis %= x.rank
    b.require_at_least(x.shape[axis], size, f"a window of {size} does not fit in {x.type}")
    count = (x.shape[axis] - size) // step + 1
    return b.move_axis(windows_along(b, x, axis, count, size, step, 1), axis + 1, x.rank)


def _offset(call: Call, given: Dim | None) -> Dim:
    traced = example(call.node.args[0]).storage_offset()
    offset = sizes.traced_size(traced, call.importer.symbols) if given is None else given
    if offset is None:
        raise UnsupportedError("the storage offset is not known")
    return offset


def _memory(call: Call, b: Builder, node: Any) -> Value:
    x = call.importer.values[node]
    if not isinstance(x, Value) or example(node).dtype != call.result.dtype:
        raise UnsupportedError("the storage has another dtype")
    if not tensors.is_dense(example(node)):
        raise UnsupportedError("the storage holds more than the tensor")
    return b.reshape(b.transpose(x, tensors.memory_order(example(node))), [x.size])


@reads("as_strided")
def as_strided(call: Call, b: Builder, x: Value, shape: Any, strides: Any, offset: Any) -> Value:
    base = call.node.args[0]
    while is_view(base) and base.args[0] in call.importer.values:
        base = base.args[0]
    traced, result = example(call.node.args[0]), call.result
    layouts = [
        [str(t.storage_offset()), str(t.shape), tensors.memory_order(t)] for t in (traced, result)
    ]
    if layouts[0] == layouts[1] and tensors.is_dense(traced) and tensors.is_dense(result):
        return x
    return b.gather(_memory(call, b, base), _strided(b, shape, strides, _offset(call, offset)), 0)


@reads("as_strided_scatter")
def as_strided_scatter(
    call: Call, b: Builder, x: Value, new: Value, shape: Any, strides: Any, offset: Any
) -> Value:
    base = call.node.args[0]
    places = b.reshape(_strided(b, shape, strides, _offset(call, offset)), [new.size])
    flat = b.scatter_elements(_memory(call, b, base), places, b.reshape(new, [new.size]), 0)
    return _from_memory(b, flat, x.shape, tensors.memory_order(example(base)))


def _pairs(x: Value, amounts: Sequence[Dim]) -> list[tuple[Dim, Dim]]:
    """PyTorch lists the last axis first."""
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    return [*[(0, 0)] * (x.rank - len(pairs)), *pairs]


@reads("constant_pad_nd")
def constant_pad(call: Call, b: Builder, x: Value, amounts: Sequence[Dim], value: Any) -> Value:
    pairs = _pairs(x, amounts)
    shape = [size + low + high for size, (low, high) in zip(x.shape, pairs, strict=True)]
    for size in shape:
        b.require_at_least(size, 0, f"the pads remove more than all of {x.type}")
    added = [(dims.maximum(low, 0), dims.maximum(high, 0)) for low, high in pairs]
    padded = b.pad(x, added, converted(b, value, x.dtype))
    return b.slice(padded, [dims.maximum(-low, 0) for low, _ in pairs], shape)


@reads(*(f"{mode}_pad{count}d" for mode in ("reflection", "replication") for count in (1, 2, 3)))
def pad_from_edges(call: Call, b: Builder, x: Value, amounts: Sequence[Dim]) -> Value:
    reflects = call.name.startswith("reflection")
    for axis, (low, high) in enumerate(_pairs(x, amounts)):
        if (low, high) == (0, 0):
            continue
        size = x.shape[axis]
        least = dims.maximum(low, high) + 1 if reflects else 1
        b.require_at_least(size, least, f"{x.type} is too small for its pads")
        if reflects and dims.at_least(dims.minimum(low, high), 0):
            ends = b.slice_axis(x, axis, low, low, -1), b.slice_axis(x, axis, size - 2, high, -1)
            x = b.concat([part for part in (ends[0], x, ends[1]) if part.shape[axis] != 0], axis)
            continue
        places = b.sub(positions(b, size + low + high, I64), low)
        mirrored = b.sub(size - 1, b.abs(b.sub(size - 1, b.abs(places))))
        x = b.gather(x, mirrored if reflects else b.clamp(places, 0, size - 1), axis)
    return x


@reads("sym_size.int")
def size_of(call: Call, b: Builder, x: Value, axis: int) -> Dim:
    rank: int = call.node.args[0].meta["val"].ndim
    return x.shape[axis % rank]


@reads("sym_numel")
def count_of(call: Call, b: Builder, x: Value) -> Dim:
    return x.size


@reads("sym_stride.int", "sym_storage_offset", "sym_is_contiguous")
def layout_of(call: Call, b: Builder, *_: Any) -> Dim:
    if (known := sizes.traced_size(call.result, call.importer.symbols)) is None:
        raise UnsupportedError("the layout is not known")
    return known
