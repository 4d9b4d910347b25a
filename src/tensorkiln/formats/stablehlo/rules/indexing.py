"""Dynamic slices, gathers and scatters.

A slice that would reach outside a tensor is moved back in when it is read, and dropped when it is
scattered. The IR's ops fail on such an index, so they are given only valid ones.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorkiln.formats.stablehlo.importer import Importer, reads
from tensorkiln.formats.stablehlo.rules.movement import arranged, moves
from tensorkiln.formats.stablehlo.rules.reductions import body_op, combiner
from tensorkiln.formats.stablehlo.source import Block, Node
from tensorkiln.ir import Dim, Value, dims
from tensorkiln.ir.types import I32, I64, U64
from tensorkiln.ops.reduction import identity
from tensorkiln.ops.resizing import positions


def _signed(b: Importer, index: Value) -> Value:
    if index.dtype == U64:
        index = b.minimum(index, 2**62)
    return index if index.dtype == I32 else b.cast(index, I64)


def _clamped(b: Importer, start: Value, last: Dim) -> Value:
    # In a narrower counter, the places within a slice could wrap around.
    counts = start in b.counters and start.dtype in (I32, I64)
    if counts and dims.at_least(last + 1, b.counters[start]):
        return start
    return b.clamp(_signed(b, start), 0, last)


def _known_start(b: Importer, start: Value, last: Dim) -> Dim | None:
    known = 0 if last == 0 else b.size_in(start)
    return None if known is None else dims.clamp(known, 0, last)


def _require_fit(b: Importer, x: Value, sizes: Sequence[Dim]) -> None:
    for size, count in zip(x.shape, sizes, strict=True):
        b.require_at_least(size, count, f"a slice of {count} does not fit in {x.type}")


def _window(b: Importer, x: Value, starts: Sequence[Value | None], sizes: Sequence[Dim]) -> Value:
    for axis, (start, count) in enumerate(zip(starts, sizes, strict=True)):
        last = x.shape[axis] - count
        if start is None:
            x = b.slice_axis(x, axis, 0, count)
        elif (known := _known_start(b, start, last)) is not None:
            x = b.slice_axis(x, axis, known, count)
        else:
            first = b.reshape(_clamped(b, start, last), [1])
            places = first if count == 1 else b.add(first, positions(b, count, first.dtype))
            x = b.gather(x, places, axis)
    return x


@moves("dynamic_slice")
def dynamic_slice(node: Node, b: Importer, x: Value, *starts: Value) -> Value:
    _require_fit(b, x, node["slice_sizes"])
    return _window(b, x, starts, node["slice_sizes"])


@moves("dynamic_update_slice")
def dynamic_update_slice(node: Node, b: Importer, x: Value, new: Value, *starts: Value) -> Value:
    _require_fit(b, x, new.shape)
    result = _updated(b, x, new, starts)
    is_row = x.rank and new.shape == (1, *x.shape[1:]) and result not in (x, new)
    if is_row and b.counters.get(starts[0]) == x.shape[0]:
        b.row_updates[result] = x, starts[0], new
    return result


def _updated(b: Importer, x: Value, new: Value, starts: Sequence[Value]) -> Value:
    """One axis at a time: the slab that holds the update is taken out, changed and put back."""
    partial = [axis for axis in range(x.rank) if x.shape[axis] != new.shape[axis]]
    if not partial or new.size == 0:
        return x if partial else new
    axis = partial[0]
    count, last = new.shape[axis], x.shape[axis] - new.shape[axis]
    if len(partial) > 1:
        own = [start if other == axis else None for other, start in enumerate(starts)]
        slab = _window(b, x, own, [*x.shape[:axis], count, *x.shape[axis + 1 :]])
        new = _updated(b, slab, new, starts)
    if (known := _known_start(b, starts[axis], last)) is not None:
        before = b.slice_axis(x, axis, 0, known)
        after = b.slice_axis(x, axis, known + count, last - known)
        return b.concat([part for part in (before, new, after) if part.shape[axis] != 0], axis)
    first = _clamped(b, starts[axis], last)
    places = b.add(first, positions(b, count, first.dtype))
    if dims.product(x.shape[:axis]) != 1:
        return b.scatter_elements(
            x, b.broadcast(b.along(places, axis, x.rank), new.shape), new, axis
        )
    rows, new = (b.reshape(y, y.shape[axis:]) for y in (x, new))
    return b.reshape(b.scatter_nd(rows, b.unsqueeze(places, [1]), new), x.shape)


class _Indices(NamedTuple):
    """`starts` holds a tensor of the shape `batch` for each axis of the operand that is indexed.

    `shared` maps the operand's batching axes to those of `batch`.
    """

    batch: tuple[Dim, ...]
    starts: dict[int, Value]
    shared: dict[int, int]


def _indices(
    b: Importer, indices: Value, vector: int, axes: Sequence[int], own: Any, theirs: Any
) -> _Indices:
    if vector == indices.rank:
        indices = b.unsqueeze(indices, [vector])
    columns = (b.squeeze(b.slice_axis(indices, vector, k, 1), [vector]) for k in range(len(axes)))
    shared = {axis: other - (other > vector) for axis, other in zip(own, theirs, strict=True)}
    batch = indices.shape[:vector] + indices.shape[vector + 1 :]
    return _Indices(batch, dict(zip(axes, columns, strict=True)), shared)


def _coordinates(
    b: Importer, starts: dict[int, Value], batch: Sequence[Dim], sizes: Sequence[Dim]
) -> tuple[list[Value], list[int]]:
    """Where each element of each slice lies, and the operand's axes that add one to `batch`."""
    long = [axis for axis in starts if sizes[axis] != 1]
    shape, columns = [*batch, *(sizes[axis] for axis in long)], []
    for axis, start in starts.items():
        column = b.unsqueeze(start, range(len(batch), len(shape))) if start.rank else start
        if axis in long:
            steps = positions(b, sizes[axis], start.dtype)
            column = b.add(column, b.along(steps, len(batch) + long.index(axis), len(shape)))
        columns.append(b.broadcast(column, shape))
    return columns, long


def _stacked(b: Importer, columns: Sequence[Value]) -> Value:
    dtype = I32 if all(column.dtype == I32 for column in columns) else I64
    return b.stack([b.cast(column, dtype) for column in columns], columns[0].rank)


def _result_order(rank: int, window_places: Sequence[int], window_axes: Sequence[int]) -> list[Any]:
    """Labels: a number for an axis of the operand, and ("batch", n) for one of the indices."""
    windows, others = iter(window_axes), iter(range(rank))
    return [next(windows) if i in window_places else ("batch", next(others)) for i in range(rank)]


@moves("gather", "dynamic_gather")
def gather(node: Node, b: Importer, x: Value, indices: Value, *lengths: Value) -> Value:
    numbers = node["dimension_numbers"]
    sizes = list(b.to_sizes(lengths[0], signed=False) if lengths else node["slice_sizes"])
    batch, starts, shared = _indices(
        b,
        indices,
        numbers["index_vector_dim"],
        numbers["start_index_map"],
        numbers["operand_batching_dims"],
        numbers["start_indices_batching_dims"],
    )
    dropped = {*numbers["collapsed_slice_dims"], *shared}
    offsets = [axis for axis in range(x.rank) if axis not in dropped]
    order = _result_order(len(batch) + len(offsets), numbers["offset_dims"], offsets)
    x = b.conform(x, [batch[shared[i]] if i in shared else n for i, n in enumerate(x.shape)])
    sizes = [x.shape[i] if i in shared else 1 if i in dropped else n for i, n in enumerate(sizes)]
    # With no indices, as for a symbolic size of zero, an indexed axis may be empty too.
    any_row = dims.minimum(dims.product(batch), 1)
    _require_fit(b, x, [any_row if i in starts and n == 1 else n for i, n in enumerate(sizes)])
    starts = {axis: start for axis, start in starts.items() if sizes[axis] != x.shape[axis]}
    batch_labels = [("batch", axis) for axis in range(len(batch))]
    if dims.product(batch) == 1 or not starts:
        scalars = [b.reshape(starts[i], ()) if i in starts else None for i in range(x.rank)]
        labels: list[Any] = [("batch", shared[i]) if i in shared else i for i in range(x.rank)]
        result = arranged(b, _window(b, x, scalars, sizes), labels, order)
        return b.stretch(result, [sizes[k] if isinstance(k, int) else batch[k[1]] for k in order])

    starts = {i: _clamped(b, starts[i], x.shape[i] - sizes[i]) for i in sorted(starts)}
    x = b.slice(x, [0] * x.rank, [x.shape[i] if i in starts else n for i, n in enumerate(sizes)])
    columns, long = _coordinates(b, starts, batch, sizes)
    labels, first = [*batch_labels, *long], min(starts)
    plain = [axis for axis in range(x.rank) if axis not in starts and axis not in shared]
    if len(starts) == 1 and not shared:
        labels = [*plain[:first], *labels, *plain[first:]]
        return arranged(b, b.gather(x, columns[0], first), labels, order)
    in_place = columns[0].rank == x.rank and list(shared) == list(shared.values())
    if len(starts) == 1 and not plain and not long and in_place:
        return arranged(b, b.gather_elements(x, columns[0], first), labels, order)
    leading = [batch_labels[other] for other in shared.values()]
    moved = [*leading, *(label for label in labels if label not in leading)]
    points = _stacked(b, [arranged(b, column, labels, moved) for column in columns])
    result = b.gather_nd(b.transpose(x, [*shared, *starts, *plain]), points, len(shared))
    return arranged(b, result, [*moved, *plain], order)


@reads("scatter")
def scatter(node: Node, b: Importer, *operands: Value) -> list[Value]:
    count, numbers = len(operands) // 2, node["scatter_dimension_numbers"]
    targets, updates = operands[:count], operands[count + 1 :]
    targets = tuple(b.cast(x, type.dtype) for x, type in zip(targets, node.types, strict=True))
    batch, starts, shared = _indices(
        b,
        operands[count],
        numbers["index_vector_dim"],
        numbers["scattered_dims_to_operand_dims"],
        numbers["input_batching_dims"],
        numbers["scatter_indices_batching_dims"],
    )
    x = targets[0]
    if 0 in (x.size, updates[0].size):
        return list(targets)
    windows = [i for i in range(x.rank) if i not in (*numbers["inserted_window_dims"], *shared)]
    labels = _result_order(updates[0].rank, numbers["update_window_dims"], windows)
    sizes = [updates[0].shape[labels.index(i)] if i in windows else 1 for i in range(x.rank)]
    any_update = dims.minimum(updates[0].size, 1)
    _require_fit(b, x, [n if i in windows else any_update for i, n in enumerate(sizes)])

    valid = b.constant(True)
    for axis, start in starts.items():
        starts[axis] = _clamped(b, start, x.shape[axis] - sizes[axis])
        if starts[axis] is not start:
            inside = b.equal(starts[axis], _signed(b, start))
            valid = inside if b.number(valid) else b.and_(valid, inside)
    for axis, other in shared.items():
        starts[axis] = b.along(b.iota(batch[other]), other, len(batch))
    for axis in range(x.rank):
        if axis not in starts and sizes[axis] != x.shape[axis]:
            starts[axis] = b.constant(0, I32)
    starts = dict(sorted(starts.items()))
    plain = [axis for axis in range(x.rank) if axis not in starts]
    columns, long = _coordinates(b, starts, batch, sizes)
    order = [*(("batch", axis) for axis in range(len(batch))), *long, *plain]
    perm = [*starts, *plain]
    olds = [b.transpose(target, perm) for target in targets]
    news = [
        b.cast(arranged(b, y, labels, order), x.dtype) for x, y in zip(olds, updates, strict=True)
    ]
    if not columns:
        olds, columns = [b.unsqueeze(old, [0]) for old in olds], [b.full(batch, 0, I32)]
    always = valid.constant is not None and valid.constant.all()
    results = _scattered(b, node, olds, columns, news, None if always else valid)
    shape = [x.shape[axis] for axis in perm]
    return [arranged(b, b.reshape(result, shape), perm, range(x.rank)) for result in results]


def _scattered(
    b: Importer,
    node: Node,
    olds: list[Value],
    columns: list[Value],
    news: list[Value],
    valid: Value | None,
) -> list[Value]:
    """Of whole slices along the leading axes, which `columns` index."""
    (body,) = node.blocks
    combine = combiner(body)
    if body_op(body) == ("subtract", body.params):
        combine, news = "sum", [b.neg(news[0])]

    def where_valid(x: Value, otherwise: Any) -> Value:
        if valid is None:
            return x
        return b.select(b.unsqueeze(valid, range(valid.rank, x.rank)), x, otherwise)

    if combine:
        neutral = where_valid(news[0], identity(combine, news[0].dtype))
        return [b.scatter_nd(olds[0], _stacked(b, columns), neutral, combine)]
    # Updates that are dropped go to a spare row.
    rows, spare = olds[0].shape[0], int(valid is not None)
    points = _stacked(b, [where_valid(columns[0], rows), *columns[1:]])
    olds = [b.pad(old, [(0, spare), *[(0, 0)] * (old.rank - 1)]) for old in olds]
    if body.results == body.params[len(olds) :]:
        results = [b.scatter_nd(old, points, new) for old, new in zip(olds, news, strict=True)]
    elif node.attrs.get("unique_indices"):
        results = _combined(b, body, points, news, *olds)
    else:
        results = _one_by_one(b, body, points, news, olds)
    return [b.slice_axis(result, 0, 0, rows) for result in results]


def _combined(
    b: Importer, body: Block, points: Value, news: Sequence[Value], *olds: Value
) -> list[Value]:
    merged = b.each(body, *(b.gather_nd(old, points) for old in olds), *news)
    return [b.scatter_nd(old, points, new) for old, new in zip(olds, merged, strict=True)]


def _one_by_one(
    b: Importer, body: Block, points: Value, news: Sequence[Value], olds: Sequence[Value]
) -> list[Value]:
    length, lead = dims.product(points.shape[:-1]), points.rank - 1
    flat = [b.reshape(x, [length, 1, *x.shape[lead:]]) for x in (points, *news)]

    def step(index: Value, *carried: Value) -> list[Value]:
        point, *rows = map(functools.partial(b.gather, indices=index, axis=0), flat)
        return _combined(b, body, point, rows, *carried)

    return list(b.scan(length, olds, step))
