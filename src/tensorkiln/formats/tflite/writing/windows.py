"""Forms of convolutions, pools and resizes. TFLite's are channels-last, and mostly 2-D."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.grids import grid_behind
from tensorkiln.formats.tflite.writing.lowering import Built, Lowering, beside, form, held
from tensorkiln.formats.tflite.writing.reductions import COMBINE
from tensorkiln.formats.tflite.writing.weights import for_layer
from tensorkiln.ir import Dim, Op, TensorType, Value, dims
from tensorkiln.ir.types import F32
from tensorkiln.ops.reduction import identity

# The kernels hold strides and dilations in sixteen bits.
_LONGEST_STEP = 2**15 - 1


class _Slide(NamedTuple):
    """How a window moves along one axis."""

    size: Dim = 1
    window: Any = 1
    stride: int = 1
    dilation: int = 1
    pads: tuple[Dim, Dim] = (0, 0)

    @property
    def reach(self) -> Dim:
        reach: Dim = (self.window - 1) * self.dilation + 1
        return reach

    @property
    def count(self) -> Dim:  # type: ignore[override]
        return (self.size + self.pads[0] + self.pads[1] - self.reach) // self.stride + 1

    @property
    def idle(self) -> bool:
        return (self.window, self.stride, self.pads) == (1, 1, (0, 0))

    @property
    def valid(self) -> bool:
        return self.pads[0] == 0 and self.count == self._replace(pads=(0, 0)).count

    @property
    def same(self) -> bool:
        count = dims.ceil_div(self.size, self.stride)
        total = dims.maximum((count - 1) * self.stride + self.reach - self.size, 0)
        return self.count == count and self.pads[0] == total // 2


def _padding(slides: Sequence[_Slide]) -> str | None:
    if all(slide.valid for slide in slides):
        return "VALID"
    return "SAME" if all(slide.same for slide in slides) else None


def _padded(b: Lowering, x: Value, slides: Sequence[_Slide], fill: float = 0) -> Value:
    return b.pad(x, [(0, 0), *(slide.pads for slide in slides), (0, 0)], fill)


def _zeros(b: Lowering, count: Any) -> Value:
    return b.constant(np.zeros(count, F32))


# Convolutions.


@form(ops.conv, ops.conv_transpose)
def to_channels_last(op: Op, b: Lowering) -> Built:
    x, filters = op.operands
    if op.channels_last:
        return None
    attrs = {**op.attrs, "channels_last": True}
    return b.move_axis(
        b.emit(op.kind, b.move_axis(x, 1, x.rank - 1), filters, **attrs), x.rank - 1, 1
    )


@form(ops.conv, ops.conv_transpose)
def as_one_row(op: Op, b: Lowering) -> Built:
    x, filters = op.operands
    if not op.channels_last or x.rank != 3:
        return None
    row = {"strides": (1, *op.strides), "dilations": (1, *op.dilations), "pads": ((0, 0), *op.pads)}
    result = b.emit(op.kind, b.unsqueeze(x, [1]), b.unsqueeze(filters, [2]), **{**op.attrs, **row})
    return b.reshape(result, op.result.shape)


def _is_native(op: Op, *ranks: int) -> bool:
    x, filters = op.operands
    near = all(step <= _LONGEST_STEP for step in (*op.strides, *op.dilations))
    fits = near and not dims.symbols(*filters.shape)
    return op.channels_last and fits and x.rank in ranks and held(x.dtype) == F32


def _conv_slides(op: Op) -> list[_Slide]:
    x, filters = op.operands
    return list(map(_Slide, x.shape[1:-1], filters.shape[2:], op.strides, op.dilations, op.pads))


@form(ops.conv)
def conv(op: Op, b: Lowering) -> Built:
    x, filters = op.operands
    if not (_is_native(op, 4) or (_is_native(op, 5) and op.groups == 1)):
        return None
    slides = _conv_slides(op)
    padding = _padding(slides)
    options: dict[str, Any] = {"padding": padding or "VALID"}
    for letter, slide in zip("whd", reversed(slides), strict=False):
        options[f"stride_{letter}"] = slide.stride
        options[f"dilation_{letter}_factor"] = slide.dilation if slide.window > 1 else 1
    if x.rank == 5:
        name, perm = "CONV_3D", [2, 3, 4, 1, 0]
    elif op.groups > 1 and filters.shape[1] == 1:
        name, perm = "DEPTHWISE_CONV_2D", [1, 2, 3, 0]
        options["depth_multiplier"] = filters.shape[0] // op.groups
    else:
        name, perm = "CONV_2D", [0, 2, 3, 1]
    x = x if padding else _padded(b, x, slides)
    weights = b.transpose(filters, perm)
    weights = weights if x.rank == 5 else for_layer(b, op, weights, perm.index(0))
    return b.op(name, op.result, x, weights, _zeros(b, filters.shape[0]), **options)


@form(ops.conv)
def group_by_group(op: Op, b: Lowering) -> Built:
    x, filters = op.operands
    if not op.channels_last or op.groups == 1 or x.rank == 3:
        return None
    features, depth, parts = filters.shape[0] // op.groups, filters.shape[1], []
    for group in range(op.groups):
        own = b.slice_axis(x, x.rank - 1, group * depth, depth)
        weights = b.slice_axis(filters, 0, group * features, features)
        parts.append(b.emit(op.kind, own, weights, **{**op.attrs, "groups": 1}))
    return b.concat(parts, x.rank - 1)


@form(ops.conv)
def tap_by_tap(op: Op, b: Lowering) -> Built:
    """For integers, long steps, and more than three spatial axes."""
    x, filters = op.operands
    window: Any = filters.shape[2:]
    if not op.channels_last or op.groups > 1 or _is_native(op, 3, 4) or dims.symbols(*window):
        return None
    x, terms = _padded(b, x, _conv_slides(op)), []
    for tap in itertools.product(*map(range, window)):
        starts = [0, *(n * dilation for n, dilation in zip(tap, op.dilations, strict=True)), 0]
        seen = b.slice(x, starts, (*op.result.shape[:-1], x.shape[-1]), (1, *op.strides, 1))
        weights = b.slice(filters, [0, 0, *tap], [*filters.shape[:2], *[1] * len(tap)])
        terms.append(b.matmul(seen, b.transpose(b.reshape(weights, filters.shape[:2]), [1, 0])))
    return functools.reduce(b.add, terms)


@form(ops.conv_transpose)
def conv_transpose(op: Op, b: Lowering) -> Built:
    x, filters = op.operands
    if not _is_native(op, 4) or op.groups != 1 or set(op.dilations) != {1}:
        return None
    axes = list(zip(filters.shape[2:], op.strides, op.pads, strict=True))
    if any(dims.symbols(*pair) or k < stride for k, stride, pair in axes):
        return None
    same = all(pair == ((k - s) // 2, (k - s + 1) // 2) for k, s, pair in axes)
    cuts = [(0, 0), *([(0, 0)] * 2 if same else op.pads), (0, 0)]
    shape = tuple(n + low + high for n, (low, high) in zip(op.result.shape, cuts, strict=True))
    inputs = b.ints(shape), b.transpose(filters, [1, 2, 3, 0]), x, _zeros(b, shape[-1])
    options = {"stride_h": op.strides[0], "stride_w": op.strides[1]}
    like = TensorType(x.dtype, shape)
    full = b.op("TRANSPOSE_CONV", like, *inputs, padding="SAME" if same else "VALID", **options)
    grown = b.pad(full, [(max(-low, 0), max(-high, 0)) for low, high in cuts])
    return b.slice(grown, [max(low, 0) for low, _ in cuts], op.result.shape)


# Pools and resizes.


def _plane(rank: int, axes: Sequence[int]) -> tuple[int, int] | None:
    """The first and last of one or two neighbouring axes that cover these."""
    if rank == 4 and set(axes) <= {1, 2}:
        return 1, 2
    return (axes[0], axes[-1]) if axes and axes[-1] - axes[0] <= 1 else None


def _image(b: Lowering, x: Value, first: int, last: int) -> Value:
    view = b.around(x, first, last)
    return b.unsqueeze(view, [1]) if first == last else view


def _pool_slides(op: Op) -> list[_Slide]:
    return list(map(_Slide, op.operands[0].shape, op.window, op.strides, op.dilations, op.pads))


def _pool(b: Lowering, op: Op, name: str, *, implicit: bool, fill: float | None) -> Value | None:
    """Pads are the kernel's own, which take no part, if `implicit`; or else they hold `fill`."""
    (x,), slides = op.operands, _pool_slides(op)
    plane = _plane(x.rank, [axis for axis, slide in enumerate(slides) if not slide.idle])
    dense = all(slide.window == 1 or slide.dilation == 1 for slide in slides)
    if plane is None or not dense or held(x.dtype) != F32 or dims.symbols(*op.window):
        return None
    if set(op.window) == {1}:
        return None
    rows, columns = slides = [_Slide(), *slides[plane[0] : plane[1] + 1]][-2:]
    image, padding = _image(b, x, *plane), _padding(slides)
    if padding is None or (padding == "SAME" and not implicit):
        if fill is None:
            return None
        image, padding = _padded(b, image, slides, fill), "VALID"
    like = TensorType(x.dtype, (image.shape[0], rows.count, columns.count, image.shape[3]))
    options = {"filter_height": rows.window, "filter_width": columns.window, "padding": padding}
    pooled = b.op(name, like, image, stride_h=rows.stride, stride_w=columns.stride, **options)
    return b.reshape(pooled, op.result.shape)


@form(ops.average_pool)
def average_pool(op: Op, b: Lowering) -> Built:
    uncounted = all(pair == (0, 0) for pair in op.counted)
    fill = 0 if op.counted == op.pads else None
    return _pool(b, op, "AVERAGE_POOL_2D", implicit=uncounted, fill=fill)


@form(ops.reduce_window)
def pool(op: Op, b: Lowering) -> Built:
    if op.combine == "sum":
        mean = _pool(b, op, "AVERAGE_POOL_2D", implicit=False, fill=0)
        return mean and b.mul(mean, dims.product(op.window))
    if op.combine != "max":
        return None
    # After a ReLU zeros do as well as minus infinity, and more delegates take PAD than PADV2.
    touching = all(dims.at_least(s.window - 1, n) for s in _pool_slides(op) for n in s.pads)
    least = 0 if beside(op.operands[0].producer(ops.maximum), 0) else -np.inf
    if grid := grid_behind(op.operands[0]):
        least = float(grid.real(grid.levels(np.array(-np.inf))))
    return _pool(b, op, "MAX_POOL_2D", implicit=True, fill=least if touching else -np.inf)


@form(ops.reduce_window)
def pool_by_slices(op: Op, b: Lowering) -> Built:
    (x,) = op.operands
    if dims.symbols(*op.window):
        return None
    x = b.pad(x, op.pads, identity(op.combine, x.dtype))
    for axis, (_, window, stride, dilation, _) in enumerate(_pool_slides(op)):
        count = op.result.shape[axis]
        taps = [b.slice_axis(x, axis, tap * dilation, count, stride) for tap in range(window)]
        x = functools.reduce(functools.partial(b.apply, COMBINE[op.combine]), taps)
    return x


_BILINEAR = {
    "asymmetric": {},
    "align_corners": {"align_corners": True},
    "half_pixel": {"half_pixel_centers": True},
    "pytorch_half_pixel": {"half_pixel_centers": True},
}
# With these, enlarging by a whole factor repeats each element.
_REPEATING = {
    ("asymmetric", "floor"),
    *itertools.product(
        ("half_pixel", "pytorch_half_pixel"), ("round_prefer_floor", "round_prefer_ceil")
    ),
}


def _resizer(op: Op, pairs: Sequence[tuple[Dim, Dim]]) -> tuple[str, dict[str, bool]] | None:
    if op.mode == "linear" and op.coordinates in _BILINEAR and not op.antialias:
        # PyTorch reads a single output from the corner, and TFLite from the centre.
        several = all(dims.at_least(new, 2) or new == 2 * old for old, new in pairs)
        fits = several or op.coordinates != "pytorch_half_pixel"
        return ("RESIZE_BILINEAR", _BILINEAR[op.coordinates]) if fits else None
    if op.mode != "nearest" or (op.coordinates, op.rounding) not in _REPEATING:
        return None
    factors: Any = [new // old for old, new in pairs]
    if dims.symbols(*factors) or any(new % old != 0 for old, new in pairs):
        return None
    # From a pixel's corner, the float32 product with 1 / factor could round into its neighbour.
    inexact = any(factor & (factor - 1) for factor in factors)
    return "RESIZE_NEAREST_NEIGHBOR", {"half_pixel_centers": inexact}


@form(ops.resize)
def resize(op: Op, b: Lowering) -> Built:
    (x,) = op.operands
    for old, new, scale in zip(x.shape, op.shape, op.scales, strict=True):
        if scale is not None:
            above, below = float(scale).as_integer_ratio()
            if old * above != new * below:
                return None
    axes = [axis for axis in range(x.rank) if x.shape[axis] != op.shape[axis]]
    plane = _plane(x.rank, axes)
    chosen = _resizer(op, [(x.shape[axis], op.shape[axis]) for axis in axes])
    if not axes or plane is None or chosen is None or held(x.dtype) != F32:
        return None
    image, size = _image(b, x, *plane), (1, *op.shape[plane[0] : plane[1] + 1])[-2:]
    like = TensorType(x.dtype, (image.shape[0], *size, image.shape[3]))
    return b.reshape(b.op(chosen[0], like, image, b.ints(size), **chosen[1]), op.shape)
