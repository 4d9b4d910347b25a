"""Convolution, pooling and resizing, over any number of spatial axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from tensorkiln import ops
from tensorkiln.errors import KilnError, ShapeError
from tensorkiln.ir import Dim, Value, dims
from tensorkiln.ir.types import FLOATS
from tensorkiln.ops.resizing import Method
from tensorkiln.tracing.context import builder
from tensorkiln.tracing.operands import promoted, value_of
from tensorkiln.tracing.sizes import is_several, to_dim, to_int
from tensorkiln.tracing.tensor import Tensor

Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]
Pads: TypeAlias = list[tuple[Dim, Dim]]


def _spatial(x: Value, channels_last: bool) -> Sequence[Dim]:
    if x.rank < 3:
        raise ShapeError(
            f"{x.type} needs a batch axis, channels and a spatial axis: add one with None"
        )
    return x.shape[1:-1] if channels_last else x.shape[2:]


def _each(what: str, given: Any, count: int) -> list[Any]:
    items = list(given) if is_several(given) else [given] * count
    if len(items) != count:
        raise ShapeError(
            f"{what} is {given}: give one for all {count} spatial axes, or one for each"
        )
    return items


def _sizes(what: str, given: Any, count: int) -> list[Any]:
    return [to_dim(size) for size in _each(what, given, count)]


def _steps(what: str, given: Any, count: int) -> list[int]:
    steps = [to_int(size, what) for size in _each(what, given, count)]
    if min(steps) < 1:
        raise ShapeError(f"{what} must be positive, not {given}")
    return steps


def _spans(window: Sequence[Dim], dilations: Sequence[int]) -> list[Dim]:
    return [(size - 1) * step + 1 for size, step in zip(window, dilations, strict=True)]


def _pads(padding: Padding, same: Sequence[Dim]) -> Pads:
    """`same` holds the total that "same" means on each axis. An odd one is larger at the end."""
    if not isinstance(padding, str):
        pairs = (_sizes("padding", item, 2) for item in _each("padding", padding, len(same)))
        return [(low, high) for low, high in pairs]
    if padding.lower() not in ("same", "valid"):
        raise KilnError(f"padding is 'same', 'valid', a size, or sizes or pairs, not {padding!r}")
    totals = [dims.maximum(total, 0) if padding.lower() == "same" else 0 for total in same]
    return [(total // 2, total - total // 2) for total in totals]


def _to_cover(sizes: Sequence[Dim], spans: Sequence[Dim], strides: Sequence[int]) -> list[Dim]:
    """The padding with which each axis has a window for each stride."""
    rows = zip(sizes, spans, strides, strict=True)
    return [(dims.ceil_div(size, step) - 1) * step + span - size for size, span, step in rows]


def _with_filters(x: Any, weight: Any, form: str) -> list[Value]:
    values = promoted(x, weight)
    if values[0].rank != values[1].rank:
        raise ShapeError(
            f"cannot convolve {values[0].type} with {values[1].type}: the input is "
            f"[batch, channels, *sizes], and the weight {form}"
        )
    return values


def _fitting(x: Value, y: Value, channels_last: bool) -> Value:
    """`y`, which a window that is larger than the padded `x` would leave empty."""
    for size in _spatial(y, channels_last):
        message = f"the window does not fit in {x.type}: pad it, or use a larger input"
        builder().require_at_least(size, 1, message)
    return y


def _biased(y: Value, bias: Any, channels_last: bool) -> Tensor:
    if bias is None:
        return Tensor(y)
    b, axis = builder(), y.rank - 1 if channels_last else 1
    vector = b.conform(value_of(bias, y.dtype if y.dtype in FLOATS else None), [y.shape[axis]])
    return Tensor(y) + Tensor(b.along(vector, axis, y.rank))


def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> Tensor:
    """`weight` is [features, channels per group, *window], in either layout of `x`."""
    value, filters = _with_filters(x, weight, "[features, channels per group, *window]")
    sizes = _spatial(value, channels_last)
    strides, dilations = (
        _steps("stride", stride, len(sizes)),
        _steps("dilation", dilation, len(sizes)),
    )
    pads = _pads(padding, _to_cover(sizes, _spans(filters.shape[2:], dilations), strides))
    geometry: dict[str, Any] = {"strides": strides, "dilations": dilations, "pads": pads}
    groups = to_int(groups, "groups")
    y = builder().conv(value, filters, groups=groups, channels_last=channels_last, **geometry)
    return _biased(_fitting(value, y, channels_last), bias, channels_last)


def conv_transpose(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> Tensor:
    """`weight` is [channels, features per group, *window]. "same" multiplies sizes by strides."""
    value, filters = _with_filters(x, weight, "[channels, features per group, *window]")
    count = len(_spatial(value, channels_last))
    strides, dilations = _steps("stride", stride, count), _steps("dilation", dilation, count)
    spans = _spans(filters.shape[2:], dilations)
    excess = [span - step for span, step in zip(spans, strides, strict=True)]
    extras = _sizes("output_padding", output_padding, count)
    for extra in extras:
        builder().require_at_least(extra, 0, "output_padding is negative")
    if isinstance(padding, str) and padding.lower() == "same":
        extras = [
            extra + dims.maximum(-over, 0) for extra, over in zip(extras, excess, strict=True)
        ]
    pads = [(low, high - e) for (low, high), e in zip(_pads(padding, excess), extras, strict=True)]
    geometry: dict[str, Any] = {"strides": strides, "dilations": dilations, "pads": pads}
    b, shape, at = builder(), list(value.shape), -1 if channels_last else 1
    if not dims.differ(shape[at], filters.shape[0]):
        shape[at] = filters.shape[0]
        value = b.conform(value, shape)
    geometry |= {"groups": to_int(groups, "groups"), "channels_last": channels_last}
    y = b.emit(ops.conv_transpose, value, filters, **geometry)
    return _biased(y, bias, channels_last)


def _all_axes(spatial: Sequence[Any], other: Any, channels_last: bool) -> list[Any]:
    return [other, *spatial, other] if channels_last else [other, other, *spatial]


def _pooling(
    x: Value, window: Any, stride: Any, padding: Padding, dilation: Any, ceil: bool, last: bool
) -> tuple[dict[str, Any], Pads]:
    """The attributes, and the pads without what `ceil` adds."""
    sizes = _spatial(x, last)
    windows, dilations = (
        _sizes("window", window, len(sizes)),
        _steps("dilation", dilation, len(sizes)),
    )
    strides = _steps(*(("window", window) if stride is None else ("stride", stride)), len(sizes))
    spans = _spans(windows, dilations)
    asked, pads = _pads(padding, _to_cover(sizes, spans, strides)), []
    for size, span, step, (low, high) in zip(sizes, spans, strides, asked, strict=True):
        if ceil:
            # No window starts in the padding at the end.
            start = dims.minimum(
                dims.ceil_div(size + low + high - span, step), (size + low - 1) // step
            )
            high = dims.maximum(high, start * step + span - size - low)
        pads.append((low, high))
    given = {"window": windows, "strides": strides, "dilations": dilations}
    geometry = {name: _all_axes(items, 1, last) for name, items in given.items()}
    return {**geometry, "pads": _all_axes(pads, (0, 0), last)}, _all_axes(asked, (0, 0), last)


def max_pool(
    x: Any,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    channels_last: bool = False,
) -> Tensor:
    """`stride` is the window unless given."""
    value = value_of(x)
    geometry, _ = _pooling(value, window, stride, padding, dilation, ceil_mode, channels_last)
    y = builder().reduce_window("max", value, **geometry)
    return Tensor(_fitting(value, y, channels_last))


def average_pool(
    x: Any,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    channels_last: bool = False,
) -> Tensor:
    """`stride` is the window unless given."""
    (value,) = promoted(x, floating=True)
    geometry, asked = _pooling(value, window, stride, padding, 1, ceil_mode, channels_last)
    counted = asked if count_include_pad else [(0, 0)] * value.rank
    y = builder().windowed(ops.average_pool, value, counted=counted, **geometry)
    return Tensor(_fitting(value, y, channels_last))


def resize(
    x: Any,
    size: Sizes,
    *,
    mode: str = "linear",
    align_corners: bool = False,
    antialias: bool = False,
    channels_last: bool = False,
) -> Tensor:
    """PyTorch's `interpolate`, in the modes "nearest", "linear" and "cubic".

    The nearest pixel is found exactly, where PyTorch's float32 may round to the one before.
    """
    if mode not in ("nearest", "linear", "cubic"):
        raise KilnError(f"mode is 'nearest', 'linear' or 'cubic', not {mode!r}")
    if mode == "nearest" and (align_corners or antialias):
        raise KilnError("align_corners and antialias are for the modes 'linear' and 'cubic'")
    if align_corners and antialias:
        raise KilnError("antialias averages over pixels, not points: leave out align_corners")
    value = value_of(x)
    sizes = _sizes("size", size, len(_spatial(value, channels_last)))
    wanted = _all_axes(sizes, None, channels_last)
    shape = [old if new is None else new for old, new in zip(value.shape, wanted, strict=True)]
    method = Method(mode, "align_corners" if align_corners else "half_pixel")
    if mode == "nearest":
        method = Method(mode, "asymmetric", "floor")
    elif antialias:
        method = method._replace(cubic_a=-0.5, exclude_outside=True, antialias=True)
    nothing = [None] * value.rank
    fields = {"shape": shape, "scales": nothing, "crops": nothing, **method._asdict()}
    return Tensor(builder().emit(ops.resize, value, **fields))
