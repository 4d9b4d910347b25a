"""Reading images at places that data chooses."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from tensorkiln.ir import Dim, Op, TensorType, Value, dims
from tensorkiln.ir.types import F32, F64, FLOATS, I64, INTEGERS
from tensorkiln.ops import control, elementwise as ew
from tensorkiln.ops.define import common_dtype, composite, expect
from tensorkiln.ops.resizing import SUPPORT, cubic_weight, positions, sum_all

if TYPE_CHECKING:
    from tensorkiln.ops.builder import Builder

PADDINGS = ("zeros", "border", "reflection")
_CUBIC_A = -0.75


class Tap(NamedTuple):
    """One neighbour along one axis. `place` is always valid; it counts only where `inside`."""

    place: Value
    weight: Value | None
    inside: Value | None


def _reflect(b: Builder, x: Value, size: Dim, *, corners: bool) -> Value:
    low, span = (0.0, dims.maximum(size - 1, 1)) if corners else (-0.5, size)
    folded = b.apply(ew.rem, b.abs(b.sub(x, low)), 2 * span)
    return b.add(b.minimum(folded, b.sub(2 * span, folded)), low)


def taps(
    b: Builder, x: Value, size: Dim, mode: str, padding: str, *, corners: bool = False
) -> list[Tap]:
    """The neighbours of the coordinates `x`, in pixels, on an axis of this size."""
    if padding == "reflection" and mode != "cubic":
        x = _reflect(b, x, size, corners=corners)
    if padding != "zeros" and mode != "cubic":
        x = b.clamp(x, 0, size - 1)
    places: list[tuple[Value, Value | None]] = []
    if mode == "nearest":
        places.append((b.apply(ew.round_, x), None))
    below = b.floor(x)
    for offset in range(1 - SUPPORT[mode], 1 + SUPPORT[mode]):
        place = b.add(below, offset) if offset else below
        distance = b.abs(b.sub(place, x))
        weight = b.sub(1, distance) if mode == "linear" else cubic_weight(b, distance, _CUBIC_A)
        places.append((place, weight))
    found = []
    for place, share in places:
        if padding == "reflection" and mode == "cubic":
            place = _reflect(b, place, size, corners=corners)
        held = b.clamp(place, 0, size - 1)
        inside = b.equal(held, place) if padding == "zeros" else None
        found.append(Tap(b.cast(held, I64), share, inside))
    return found


def weighted_pixels(
    b: Builder, images: Value, image: Value, axes: Sequence[Sequence[Tap]]
) -> list[Value]:
    """One term for each choice of neighbours, from `images` [count, *sizes, channels].

    `image` and the taps broadcast to one shape. Each term has it, and then the channels.
    """
    table = b.reshape(images, [dims.product(images.shape[:-1]), images.shape[-1]])
    terms = []
    for chosen in itertools.product(*axes):
        row = image
        weight: Value | None = None
        inside: Value | None = None
        for size, tap in zip(images.shape[1:-1], chosen, strict=True):
            row = b.add(b.mul(row, size), tap.place)
            weight = b.mul(weight, tap.weight) if weight and tap.weight else tap.weight
            inside = b.and_(inside, tap.inside) if inside and tap.inside else tap.inside
        term = b.gather(table, row, 0)
        if weight:
            term = b.mul(term, b.unsqueeze(b.cast(weight, term.dtype), [weight.rank]))
        terms.append(b.select(b.unsqueeze(inside, [inside.rank]), term, 0) if inside else term)
    return terms


def _grid_sample_type(op: Op) -> TensorType:
    x, grid = op.operands
    common_dtype([grid], FLOATS)
    fits = x.rank == grid.rank > 2 and (x.shape[0], x.rank - 2) == (grid.shape[0], grid.shape[-1])
    expect(fits, f"the grid {grid.type} does not fit {x.type}")
    expect(op.mode in SUPPORT, f"there is no mode {op.mode!r}")
    expect(op.padding in PADDINGS, f"there is no padding {op.padding!r}")
    sizes = grid.shape[1:-1]
    shape = (*sizes, x.shape[-1]) if op.channels_last else (x.shape[1], *sizes)
    return TensorType(x.dtype, (x.shape[0], *shape))


@composite(_grid_sample_type)
def grid_sample(op: Op, b: Builder) -> Value:
    """Of `(x, grid)`. The grid's last axis holds coordinates from -1 to 1, innermost axis first."""
    x, grid = op.operands[0], b.widen(op.operands[1])
    last = x.rank - 1
    x = x if op.channels_last else b.move_axis(x, 1, last)
    if op.mode != "nearest":
        x = b.cast(x, F64 if x.dtype == F64 else F32)
    axes = []
    for axis, size in enumerate(x.shape[1:-1]):
        unit = b.add(b.squeeze(b.slice_axis(grid, last, last - 2 - axis, 1), [last]), 1)
        if op.align_corners:
            pixel = b.mul(b.mul(unit, 0.5), size - 1)
        else:
            pixel = b.mul(b.sub(b.mul(unit, size), 1), 0.5)
        axes.append(taps(b, pixel, size, op.mode, op.padding, corners=op.align_corners))
    image = b.along(positions(b, x.shape[0], I64), 0, last)
    result = b.cast(sum_all(b, weighted_pixels(b, x, image, axes)), op.result.dtype)
    return result if op.channels_last else b.move_axis(result, last, 1)


def _roi_align_type(op: Op) -> TensorType:
    x, boxes, owners = op.operands
    common_dtype([owners], INTEGERS)
    fits = x.rank == 4 and owners.rank == 1 and boxes.shape == (owners.shape[0], 4)
    expect(fits, f"cannot cut the boxes {boxes.type} of images {owners.type} from {x.type}")
    expect(op.combine in ("mean", "max"), f"cannot combine samples by {op.combine}")
    expect(len(op.bins) == 2 and min(op.bins) > 0, "needs a positive count of bins on two axes")
    return TensorType(common_dtype([x, boxes], FLOATS), (boxes.shape[0], x.shape[1], *op.bins))


def _pool_box(op: Op, b: Builder, images: Value, box: Value, owner: Value) -> Value:
    """[*bins, channels] for one box, by a loop over the samples in a bin."""
    edges = [b.squeeze(b.slice_axis(box, 0, i, 1), [0]) for i in range(4)]
    starts, steps, counts = [edges[1], edges[0]], [], []
    for start, end, bins in zip(starts, [edges[3], edges[2]], op.bins, strict=True):
        extent = b.sub(end, start) if op.half_pixel else b.maximum(b.sub(end, start), 1)
        steps.append(b.div(extent, bins))
        wanted = b.tensor(op.samples, box.dtype) if op.samples else b.apply(ew.ceil, steps[-1])
        counts.append(b.maximum(wanted, 0))
    total = b.mul(*counts)
    first = [b.constant(0, box.dtype), b.full([*op.bins, images.shape[-1]], 0, images.dtype)]
    with b.nested() as body:
        done, so_far = (b.parameter(value.type) for value in first)
        samples = [b.floor(b.div(done, counts[1])), b.apply(ew.rem, done, counts[1])]
        axes = []
        for axis, size in enumerate(images.shape[1:3]):
            corner = b.mul(b.along(positions(b, op.bins[axis], box.dtype), axis, 2), steps[axis])
            within = b.div(b.mul(b.add(samples[axis], 0.5), steps[axis]), counts[axis])
            pixel = b.add(b.add(starts[axis], corner), within)
            near = b.equal(b.clamp(pixel, -1, size), pixel)
            axes.append([t._replace(inside=near) for t in taps(b, pixel, size, "linear", "border")])
        terms = weighted_pixels(b, images, owner, axes)
        if op.combine == "mean":
            combined = sum_all(b, [so_far, *terms])
        else:
            # The specification takes the largest weighted neighbour, not the largest sample.
            best = b.maximum(b.maximum(*terms[:2]), b.maximum(*terms[2:]))
            combined = b.select(b.equal(done, 0), best, b.maximum(so_far, best))
        done = b.add(done, 1)
        # Past 2**24 a float32 counter would stand still.
        body.results = [b.less(done, b.minimum(total, 2**24)), done, combined]
    _, pooled = b.emit_all(control.while_, b.less(0, total), *first, regions=[body])
    return b.div(pooled, b.maximum(total, 1)) if op.combine == "mean" else pooled


@composite(_roi_align_type)
def roi_align(op: Op, b: Builder) -> Value:
    """Of `(x, boxes, owners)`: each box (x1, y1, x2, y2) times `scale`, pooled into `bins`.

    A bin has `samples` on each axis, or about one for each pixel where that is zero.
    """
    x, boxes, owners = map(b.widen, op.operands)
    images = b.move_axis(x, 1, 3)
    boxes = b.sub(b.mul(boxes, op.scale), 0.5 * op.half_pixel)
    owners = b.gather(positions(b, x.shape[0], I64), owners, 0)

    def pool(step: Value) -> list[Value]:
        return [_pool_box(op, b, images, b.gather(boxes, step, 0), b.gather(owners, step, 0))]

    (pooled,) = b.scan(boxes.shape[0], [], pool)
    return b.cast(b.move_axis(pooled, 3, 1), op.result.dtype)
