"""Making, reshaping, cutting, joining and indexing tensors."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

from tensorkiln import ops
from tensorkiln.formats.onnx.writing.elementwise import clipped, without_leading_ones
from tensorkiln.formats.onnx.writing.graph import Tensor
from tensorkiln.formats.onnx.writing.writer import Writer, writes
from tensorkiln.ir import Dim, Op, Shape, Value, dims
from tensorkiln.ir.dims import Compound
from tensorkiln.ir.limits import LARGEST_SIZE
from tensorkiln.ir.types import BOOL, F32, HALVES, I64, U8

_END, _BEFORE_START = 2**63 - 1, -(2**63) + 1
_COMBINES = {"sum": ("add", 16), "prod": ("mul", 16), "max": ("max", 18), "min": ("min", 18)}


@writes(ops.constant)
def constant(w: Writer, op: Op) -> Tensor:
    return w.constant(op.value, hint=op.result.name)


@writes(ops.sizes)
def sizes(w: Writer, op: Op) -> Tensor:
    if not op.shape:
        return w.cast(w.sizes.scalar(op.values[0]), op.dtype)
    return w.cast(reshaped(w, w.sizes.vector(op.values), (len(op.values),), op.shape), op.dtype)


@writes(ops.iota)
def iota(w: Writer, op: Op) -> Tensor:
    return w.node("Range", w.ints(0), w.sizes.scalar(op.length), w.ints(1))


@writes(ops.read_sizes)
def read_sizes(w: Writer, op: Op) -> list[Tensor]:
    (x,), count = op.operands, len(op.defines)
    flat = w.cast(reshaped(w, x, x.shape, (count,)), I64)
    for at, symbol in enumerate(op.defines):
        own = flat if count == 1 else w.node("Gather", flat, w.ints([at]))
        low, high = w.ints(-LARGEST_SIZE if symbol.signed else 0), w.ints(LARGEST_SIZE)
        w.sizes.assign(symbol, clipped(w, own, low, high))
    return []


def _added_ones(short: Shape, long: Shape) -> list[int] | None:
    """Where `long` has axes of one that `short` lacks, if that is all that differs."""
    added: list[int] = []
    for axis, size in enumerate(long):
        if short[axis - len(added) :][:1] != (size,):
            added.append(axis)
    fits = all(long[axis] == 1 for axis in added) and len(long) - len(added) == len(short)
    return added if fits else None


def reshaped(w: Writer, x: Tensor | Value, old: Shape, new: Shape) -> Tensor:
    """With a constant target wherever 0 (as before) and -1 (the rest) can say the sizes."""
    renamed = [(a, b) for a, b in zip(old, new, strict=False) if a != b]
    if len(old) == len(new) and len(renamed) < (1 if 0 in new else 2):
        return w.tensor(x)
    if (array := w.tensor(x).array) is not None and not dims.symbols(*new):
        return w.constant(array.reshape(new), hint=w.tensor(x).hint)
    for op_type, short, long in (("Unsqueeze", old, new), ("Squeeze", new, old)):
        if axes := _added_ones(short, long):
            return w.with_axes(op_type, x, axes)
    unknown = [axis for axis, size in enumerate(new) if not isinstance(size, int)]
    if 0 not in new:
        if all(old[axis : axis + 1] == (new[axis],) for axis in unknown):
            return w.node("Reshape", x, w.ints([s if isinstance(s, int) else 0 for s in new]))
        if len(unknown) == 1:
            return w.node("Reshape", x, w.ints([s if isinstance(s, int) else -1 for s in new]))
    if 0 in new:
        w.need(14, "a Reshape to a size of zero")
    return w.node("Reshape", x, w.sizes.vector(new), allowzero=1 if w.opset >= 14 else None)


def reshaped_directly(w: Writer, value: Value, shape: Shape) -> Tensor:
    """In one step from the tensor that `value` is a reshape of, if there is one."""
    source = op.operands[0] if (op := value.producer(ops.reshape)) else value
    return reshaped(w, source, source.shape, shape)


@writes(ops.reshape)
def reshape(w: Writer, op: Op) -> Tensor:
    return reshaped(w, op.operands[0], op.operands[0].shape, op.shape)


@writes(ops.reshape, first=True)
def pick(w: Writer, op: Op) -> Tensor | None:
    """One position of an axis, with that axis dropped."""
    cut = w.only(op.operands[0], ops.slice_)
    if not cut or len(axes := _cut_axes(cut)) != 1 or cut.shape[axes[0]] != 1:
        return None
    (x,), (axis,) = cut.operands, axes
    if op.shape != x.shape[:axis] + x.shape[axis + 1 :]:
        return None
    start = _from_nearer_end(cut.starts[axis], x.shape[axis])
    return w.node("Gather", x, w.sizes.scalar(start), axis=axis)


@writes(ops.reshape, first=True)
def depth_to_space(w: Writer, op: Op) -> Tensor | None:
    swap = w.only(op.operands[0], ops.transpose)
    split = swap and w.only(swap.operands[0], ops.reshape)
    if not (swap and split and len(op.shape) == 4 == split.operands[0].rank):
        return None
    (x,), mode = (
        split.operands,
        {(0, 3, 4, 1, 5, 2): "DCR", (0, 1, 4, 2, 5, 3): "CRD"}.get(swap.perm),
    )
    (batch, _, height, width), channels, block = x.shape, op.shape[1], swap.result.shape[-1]
    fits = swap.result.shape == (batch, channels, height, block, width, block)
    if mode and fits and isinstance(block, int) and op.shape[2:] == (height * block, width * block):
        return (
            w.compute("DepthToSpace", x, blocksize=block, mode=mode)
            if x.dtype.kind == "f"
            else None
        )
    return None


@writes(ops.transpose)
def transpose(w: Writer, op: Op) -> Tensor:
    return w.transpose(op.operands[0], op.perm)


@writes(ops.broadcast)
def broadcast(w: Writer, op: Op) -> Tensor:
    (x,) = op.operands
    old = x.shape or (1,) * len(op.shape)
    stretched = [1 if own == size else size for own, size in zip(old, op.shape, strict=True)]
    return w.node("Expand", without_leading_ones(w, x)[0], w.sizes.vector(stretched))


@writes(ops.stretch)
def stretch(w: Writer, op: Op) -> Tensor:
    (x,) = op.operands
    if x.shape == op.shape:
        return w.tensor(x)
    wanted = [1 if own == size else size for own, size in zip(x.shape, op.shape, strict=True)]
    return w.node("Expand", x, w.sizes.vector(wanted))


def _cut_axes(op: Op) -> list[int]:
    ranges = zip(op.starts, op.steps, op.shape, op.operands[0].shape, strict=True)
    return [axis for axis, (*own, size) in enumerate(ranges) if own != [0, 1, size]]


def _from_nearer_end(index: Dim, size: Dim) -> Dim:
    """The same position, counted from the end where that makes it a number."""
    behind = index - size
    return (
        behind if not isinstance(index, int) and isinstance(behind, int) and behind < 0 else index
    )


def _unclamped(index: Dim, size: Dim) -> Dim:
    """The plainest bound for a forward Slice, which itself clamps to the axis."""
    atom = dims.as_atom(index)
    if isinstance(atom, Compound) and atom.kind == "min" and size in (atom.left, atom.right):
        return atom.right if atom.left == size else atom.left
    if isinstance(atom, Compound) and atom.kind == "max" and 0 in (atom.left, atom.right):
        behind = atom.left + atom.right - size
        return behind if isinstance(behind, int) and behind < 0 else index
    return _from_nearer_end(index, size)


def _slice(w: Writer, x: Tensor, ranges: Sequence[tuple[Dim, Dim, int, int]]) -> Tensor:
    if not ranges:
        return x
    starts, ends, axes, steps = zip(*ranges, strict=True)
    strided = w.ints(steps) if set(steps) != {1} else None
    return w.node("Slice", x, w.sizes.vector(starts), w.sizes.vector(ends), w.ints(axes), strided)


@writes(ops.slice_)
def slice_(w: Writer, op: Op) -> Tensor:
    (x,) = op.operands
    ranges: list[tuple[Dim, Dim, int, int]] = []
    flips: list[tuple[Dim, Dim, int, int]] = []
    for axis in _cut_axes(op):
        start, step, count, size = op.starts[axis], op.steps[axis], op.shape[axis], x.shape[axis]
        end = start + count * step
        if step > 0:
            end = _END if dims.at_least(end, size) else _unclamped(end, size)
            ranges.append((_unclamped(start, size), end, axis, step))
        elif start == size - 1 and dims.at_least(-1, end):
            ranges.append((-1, _BEFORE_START, axis, step))
        elif dims.at_least(count, 1) and (dims.at_least(end, 0) or dims.at_least(-1, end)):
            end = _from_nearer_end(end, size) if dims.at_least(end, 0) else _BEFORE_START
            ranges.append((_from_nearer_end(start, size), end, axis, step))
        else:
            # Going backwards, a bound of -1 would mean the far end.
            ranges.append((end - step, start + 1, axis, -step))
            flips.append((-1, _BEFORE_START, axis, -1))
    return _slice(w, _slice(w, w.tensor(x), ranges), flips)


def _piece(op: Op) -> tuple[int, int, int] | None:
    """The axis, start and end of a slice that Split could give."""
    if op.kind is not ops.slice_ or len(axes := _cut_axes(op)) != 1 or op.steps[axes[0]] != 1:
        return None
    (axis,) = axes
    start, count, size = op.starts[axis], op.shape[axis], op.operands[0].shape[axis]
    fixed = all(isinstance(number, int) for number in (start, count, size))
    return (axis, start, start + count) if fixed and count else None


@writes(ops.slice_, first=True)
def split(w: Writer, op: Op) -> Tensor | None:
    if (own := _piece(op)) is None:
        return None
    if w.region not in w.made:
        w.made[w.region] = defaultdict(set)
        for other in w.region.ops:
            if piece := _piece(other):
                w.made[w.region][other.operands[0], piece[0]].add(piece[1:])
    (x,), (axis, start, _) = op.operands, own
    pieces = sorted(w.made[w.region][x, axis])
    if len(pieces) < 2 or any(a[1] > b[0] for a, b in itertools.pairwise(pieces)):
        return None
    edges = sorted({0, dims.evaluate(x.shape[axis], {}), *itertools.chain(*pieces)})
    lengths = [b - a for a, b in itertools.pairwise(edges)]
    newer, older = (w.ints(lengths), None) if w.opset >= 13 else (None, lengths)
    parts = w.nodes("Split", [x, newer], [x.dtype] * len(lengths), axis=axis, split=older)
    return parts[edges.index(start)]


@writes(ops.concat)
def concat(w: Writer, op: Op) -> Tensor:
    return w.node("Concat", *op.operands, axis=op.axis)


def _mirrored(part: Value, x: Value, axis: int, start: Dim) -> bool:
    cut = part.producer(ops.slice_)
    if not cut or cut.operands[0] is not x or _cut_axes(cut) != [axis]:
        return False
    return bool(cut.starts[axis] == start and (cut.steps[axis] == -1 or cut.shape[axis] == 1))


def _reflection(op: Op) -> tuple[Value, Dim, Dim] | None:
    for at, x in enumerate(op.operands[:2]):
        before, after = op.operands[:at], op.operands[at + 1 :]
        low, high = (dims.total(part.shape[op.axis] for part in side) for side in (before, after))
        starts = [(part, low) for part in before] + [(p, x.shape[op.axis] - 2) for p in after]
        if len(after) < 2 and all(_mirrored(part, x, op.axis, start) for part, start in starts):
            return x, low, high
    return None


@writes(ops.concat, when=lambda op, opset: len(op.operands) > 1, first=True)
def reflect(w: Writer, op: Op) -> Tensor | None:
    pads: dict[int, tuple[Dim, Dim]] = {}
    inner: Op | None = op
    while inner and inner.axis not in pads and (found := _reflection(inner)):
        x, pads[inner.axis] = found[0], found[1:]
        inner = x.producer(ops.concat) if w.uses[x] == len(inner.operands) else None
    if not pads:
        return None
    return padded(w, x, [pads.get(axis, (0, 0)) for axis in range(x.rank)], mode="reflect")


def padded(
    w: Writer,
    x: Tensor | Value,
    pads: Sequence[tuple[Dim, Dim]],
    value: Tensor | None = None,
    mode: str | None = None,
) -> Tensor:
    amounts = w.sizes.vector([*(low for low, _ in pads), *(high for _, high in pads)])
    wide = w.usable_dtype("Pad", x.dtype)
    result = w.node("Pad", w.cast(x, wide), amounts, value and w.cast(value, wide), mode=mode)
    return w.cast(result, x.dtype)


@writes(ops.pad)
def pad(w: Writer, op: Op) -> Tensor:
    return padded(w, op.operands[0], op.pads, w.tensor(op.operands[1]))


def _indices(w: Writer, op: Op) -> Tensor:
    indices = op.operands[1]
    return (
        w.cast(indices, I64) if op.kind in (ops.gather_nd, ops.scatter_nd) else w.indices(indices)
    )


@writes(ops.gather, ops.gather_elements)
def gather(w: Writer, op: Op) -> Tensor:
    op_type = "Gather" if op.kind is ops.gather else "GatherElements"
    return w.node(op_type, op.operands[0], _indices(w, op), axis=op.axis)


@writes(ops.gather_nd)
def gather_nd(w: Writer, op: Op) -> Tensor:
    if op.batch_axes:
        w.need(12, "GatherND with batch axes")
    return w.node("GatherND", op.operands[0], _indices(w, op), batch_dims=op.batch_axes or None)


@writes(ops.scatter_elements, ops.scatter_nd)
def scatter(w: Writer, op: Op) -> Tensor:
    x, _, updates = op.operands
    reduction, since = _COMBINES.get(op.combine, (None, 0))
    w.need(since, f"a scatter that takes the {op.combine}")
    op_type = "ScatterND" if op.kind is ops.scatter_nd else "ScatterElements"
    axis = op.attrs.get("axis")
    # ONNX Runtime combines neither bools nor 16-bit floats.
    dtype = {BOOL: U8, **dict.fromkeys(HALVES, F32)}.get(x.dtype, x.dtype) if reduction else x.dtype
    inputs = w.cast(x, dtype), _indices(w, op), w.cast(updates, dtype)
    return w.cast(w.node(op_type, *inputs, axis=axis, reduction=reduction), x.dtype)
