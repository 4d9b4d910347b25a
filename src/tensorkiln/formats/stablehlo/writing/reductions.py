"""Forms of reductions, windows and sorts."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.stablehlo.rules.reductions import COMBINERS
from tensorkiln.formats.stablehlo.writing.movement import sliced
from tensorkiln.formats.stablehlo.writing.text import Tensor, is_fixed, member, sizes
from tensorkiln.formats.stablehlo.writing.writer import Body, Writer, expansion, form
from tensorkiln.ir import Dim, DType, Op, TensorType, Value
from tensorkiln.ir.types import FLOATS, HALVES, I64
from tensorkiln.ops import Builder
from tensorkiln.ops.reduction import identity

_NAMES = {combine: name for name, combine in COMBINERS.items()}


def _combining(w: Writer, combine: str) -> Callable[[Tensor, Tensor], list[Tensor]]:
    return lambda x, y: [y if combine == "replace" else w.same(_NAMES[combine], x, y)]


def combiner(w: Writer, combine: str, dtype: DType) -> Body:
    return w.region([TensorType(dtype, ())] * 2, _combining(w, combine), closed=True)


@expansion(ops.reduce, ops.cumulative, ops.reduce_window, ops.scatter_nd)
def widened(op: Op, b: Builder) -> Value | None:
    """XLA may round at each term, so that a sum of ones in bfloat16 stops at 256."""
    dtype = op.result.dtype
    if dtype not in HALVES or op.combine not in ("sum", "prod"):
        return None
    return b.cast(b.emit(op.kind, *map(b.widen, op.operands), **op.attrs), dtype)


def _without_axes(op: Op, x: Tensor) -> tuple[Dim, ...]:
    return tuple(size for axis, size in enumerate(x.shape) if axis not in op.axes)


@form(ops.reduce)
def reduce(op: Op, w: Writer, x: Tensor) -> Tensor:
    start, body = w.scalar(identity(op.combine, x.dtype), x.dtype), combiner(w, op.combine, x.dtype)
    like = TensorType(x.dtype, _without_axes(op, x))
    result = w.op("reduce", like, x, start, regions=[body], dimensions=sizes(op.axes))
    return w.reshape(result, op.result.shape)


@form(ops.arg_reduce)
def arg_reduce(op: Op, w: Writer, x: Tensor) -> Tensor:
    def better(a: Tensor, i: Tensor, b: Tensor, j: Tensor) -> list[Tensor]:
        wins, tie = w.compare("GT" if op.combine == "max" else "LT", a, b), w.compare("EQ", a, b)
        if x.dtype in FLOATS:
            odd, other = w.compare("NE", a, a), w.compare("NE", b, b)
            wins = w.same("or", wins, w.same("and", odd, w.same("not", other)))
            tie = w.same("or", tie, w.same("and", odd, other))
        wins = w.same("or", wins, w.same("and", tie, w.compare("GT" if op.last else "LT", i, j)))
        return [w.same("select", wins, a, b), w.same("select", wins, i, j)]

    places = w.shaped("iota", TensorType(I64, x.shape), iota_dimension=op.axes[0])
    starts = w.scalar(identity(op.combine, x.dtype), x.dtype), w.scalar(0)
    body = w.region([*starts, *starts], better, closed=True)
    likes = [TensorType(y.dtype, _without_axes(op, x)) for y in starts]
    _, place = w.ops("reduce", likes, x, places, *starts, regions=[body], dimensions=sizes(op.axes))
    return w.reshape(place, op.result.shape)


@form(ops.reduce_window)
def reduce_window(op: Op, w: Writer, x: Tensor) -> Tensor:
    return _windowed(op, w, x, op.window, op.strides, op.dilations, op.pads)


@form(ops.cumulative)
def cumulative(op: Op, w: Writer, x: Tensor) -> Tensor:
    window = [size if axis == op.axis else 1 for axis, size in enumerate(x.shape)]
    return _windowed(op, w, x, window, [1] * x.rank, [1] * x.rank, [(n - 1, 0) for n in window])


def _windowed(
    op: Op,
    w: Writer,
    x: Tensor,
    window: Sequence[Dim],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[tuple[Dim, Dim]],
) -> Tensor:
    start, flat = w.scalar(identity(op.combine, x.dtype), x.dtype), [n for p in pads for n in p]
    if is_fixed(*window, *flat):
        return w.op(
            "reduce_window",
            op.result,
            x,
            start,
            regions=[combiner(w, op.combine, x.dtype)],
            window_dimensions=sizes(window),
            window_strides=sizes(strides),
            window_dilations=sizes(dilations),
            padding=np.array(flat, I64).reshape(-1, 2),
        )
    # StableHLO has no op for this. Refining shapes turns JAX's custom call into the one above.
    body = w.function((op.combine, x.dtype), [start, start], _combining(w, op.combine))
    geometry = [*map(w.vector, (window, strides, [1] * x.rank, dilations))]
    geometry.append(w.reshape(w.vector(flat), [x.rank, 2]))
    target = "stablehlo.dynamic_reduce_window"
    return w.call(target, [op.result], x, start, *geometry, called_computations=[body])[0]


@form(ops.top_k)
def top_k(op: Op, w: Writer, x: Tensor) -> list[Tensor]:
    """A stable sort, since `chlo.top_k` orders zeros and NaNs by their signs."""

    def canonical(y: Tensor) -> Tensor:
        zero = w.scalar(0, y.dtype)
        merged = w.same("select", w.compare("EQ", y, zero), zero, y)
        return w.same("select", w.compare("NE", y, y), w.scalar(np.nan, y.dtype), merged)

    def goes_first(a: Tensor, b: Tensor, *places: Tensor) -> list[Tensor]:
        direction = "GT" if op.largest else "LT"
        if x.dtype not in FLOATS:
            return [w.compare(direction, a, b)]
        total = member("comparison_type", "TOTALORDER")
        return [w.compare(direction, canonical(a), canonical(b), compare_type=total)]

    places = w.shaped("iota", TensorType(I64, x.shape), iota_dimension=op.axis)
    body = w.region(
        [TensorType(y.dtype, ()) for y in (x, x, places, places)], goes_first, closed=True
    )
    both = w.ops("sort", [x, places], x, places, regions=[body], dimension=op.axis, is_stable=True)
    return [sliced(w, y, [0] * x.rank, op.results[0].shape, [1] * x.rank) for y in both]
