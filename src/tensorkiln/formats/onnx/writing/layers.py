"""Resizing, sampling, recurrent layers, spectra and boxes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln import ops
from tensorkiln.formats.onnx.rules.images import scaled_size
from tensorkiln.formats.onnx.writing.graph import Tensor
from tensorkiln.formats.onnx.writing.movement import padded
from tensorkiln.formats.onnx.writing.windows import channels_first, own_layout
from tensorkiln.formats.onnx.writing.writer import Input, Writer, writes
from tensorkiln.ir import Op, Value, dims
from tensorkiln.ir.types import F16, F32, FLOATS, I32, I64
from tensorkiln.ops.recurrent import ACTIVATIONS
from tensorkiln.passes.matching import uniform


def _scales(op: Op) -> list[float] | None:
    """Scales that give the result's shape and the op's coordinates, if there are any."""
    found = []
    for old, new, scale in zip(op.operands[0].shape, op.shape, op.scales, strict=True):
        if scale is None:
            scale = 1 if new == old else new // old
        if not isinstance(scale, (int, float)) or scale <= 0 or scaled_size(old, scale) != new:
            return None
        found.append(scale)
    return found


def _has_resize(op: Op, opset: int) -> bool:
    (x,) = op.operands
    since = 19 if op.coordinates == "half_pixel_symmetric" else 18 if op.antialias else 11
    if opset < since or (op.coordinates == "tf_half_pixel_for_nn" and opset >= 13):
        return False
    # Runtimes interpolate along the inner axes only.
    own = zip(x.shape, op.shape, op.scales, op.crops, strict=True)
    changed = [axis for axis, (a, b, *more) in enumerate(own) if a != b or any(more)]
    # ONNX Runtime ignores the crop of an axis that keeps its size, and scales if all axes do.
    cropped = zip(x.shape, op.shape, op.crops, strict=True)
    if any(crop and not dims.differ(old, new) for old, new, crop in cropped):
        return False
    if changed and x.shape == op.shape:
        return False
    ranks = {"nearest": [x.rank], "linear": [2, 3, 4, 5], "cubic": [2, 4]}[op.mode]
    if x.rank not in ranks or (op.mode != "nearest" and x.rank > 3 and min(changed, default=2) < 2):
        return False
    if op.antialias and (op.mode == "nearest" or x.rank == 3):
        return False
    if x.dtype not in (F32, F16) and (op.mode != "nearest" or x.dtype.itemsize > 1):
        return False
    return x.dtype.kind != "b" and (_scales(op) is not None or not any(op.scales))


@writes(ops.resize, when=_has_resize)
def resize(w: Writer, op: Op) -> Tensor:
    absent = w.constant([], F32) if w.opset < 13 else None
    cropping, scales = op.coordinates == "tf_crop_and_resize", _scales(op)
    if any(op.crops) and not (op.antialias and any(op.scales)):
        # With scales, the specification shrinks the result by the crop, and runtimes do not.
        scales = None
    crops = [crop or (0, 1) for crop in op.crops]
    roi = w.constant([crop[end] for end in (0, 1) for crop in crops], F32) if cropping else absent
    target = [w.constant(scales, F32)] if scales else [absent, w.sizes.vector(op.shape)]
    return w.node(
        "Resize",
        op.operands[0],
        roi,
        *target,
        mode=op.mode,
        coordinate_transformation_mode=op.coordinates,
        nearest_mode=op.rounding if op.mode == "nearest" else None,
        cubic_coeff_a=op.cubic_a if op.mode == "cubic" else None,
        exclude_outside=1 if op.exclude_outside and (op.mode == "cubic" or op.antialias) else None,
        antialias=1 if op.antialias else None,
        extrapolation_value=op.fill if cropping else None,
    )


def _has_grid_sample(op: Op, opset: int) -> bool:
    x, grid = op.operands
    ranks = [4] if opset < 20 or op.mode == "cubic" else [4, 5]
    return opset >= 16 and x.rank in ranks and x.dtype == grid.dtype and x.dtype in (F32, F16)


@writes(ops.grid_sample, when=_has_grid_sample)
def grid_sample(w: Writer, op: Op) -> Tensor:
    mode = f"bi{op.mode}" if w.opset < 20 and op.mode != "nearest" else op.mode
    attributes = {"mode": mode, "padding_mode": op.padding, "align_corners": int(op.align_corners)}
    result = w.node("GridSample", channels_first(w, op), op.operands[1], **attributes)
    return own_layout(w, op, result)


@writes(ops.roi_align, when=lambda op, opset: opset >= 16 or not op.half_pixel)
def roi_align(w: Writer, op: Op) -> Tensor:
    x, boxes, owners = op.operands
    shift = "half_pixel" if op.half_pixel else "output_half_pixel"
    return w.node(
        "RoiAlign",
        x,
        boxes,
        w.cast(owners, I64),
        coordinate_transformation_mode=shift if w.opset >= 16 else None,
        mode="avg" if op.combine == "mean" else "max",
        output_height=op.bins[0],
        output_width=op.bins[1],
        sampling_ratio=op.samples,
        spatial_scale=op.scale,
    )


@writes(ops.non_max_suppression)
def non_max_suppression(w: Writer, op: Op) -> Tensor:
    inputs = [w.cast(x, F32 if x.dtype in FLOATS else I64) for x in op.operands]
    return w.node("NonMaxSuppression", *inputs, dtype=I64, center_point_box=int(op.centred))


def _unless_zero(value: Value) -> Value | None:
    return None if uniform(value) == 0 else value


def _has_recurrent(op: Op, opset: int) -> bool:
    return op.operands[0].dtype in (F32, F16) and isinstance(op.operands[2].shape[2], int)


@writes(ops.rnn, ops.gru, ops.lstm, when=_has_recurrent)
def recurrent(w: Writer, op: Op) -> Sequence[Tensor]:
    x, weights, recurrence, bias, *rest = op.operands
    lengths = w.cast(rest.pop(), I32) if op.ragged else None
    inputs: list[Input] = [x, weights, recurrence, _unless_zero(bias), lengths]
    # Each activation takes the next alpha and the next beta, if it has any use for them.
    alphas = [alpha for name, alpha, _ in op.activations if _takes(name) > 0]
    betas = [beta for name, _, beta in op.activations if _takes(name) > 1]
    return w.nodes(
        op.kind.name.upper(),
        [*inputs, *map(_unless_zero, rest)],
        [x.dtype] * len(op.results),
        hidden_size=recurrence.shape[2],
        direction=op.direction,
        activations=[name for name, _, _ in op.activations],
        activation_alpha=alphas or None,
        activation_beta=betas or None,
        clip=op.clip,
        input_forget=1 if op.attrs.get("input_forget") else None,
        linear_before_reset=1 if op.attrs.get("linear_before_reset") else None,
    )


def _takes(activation: str) -> int:
    return len(ACTIVATIONS[activation].defaults)


def _has_dft(op: Op, opset: int) -> bool:
    (x,) = op.operands
    halves_fit = not op.onesided or x.shape[-1] == 1 + op.inverse
    return opset >= 17 and halves_fit and x.rank > 2 and x.dtype.itemsize > 2


@writes(ops.dft, when=_has_dft)
def dft(w: Writer, op: Op) -> Tensor:
    x, shape = w.tensor(op.operands[0]), op.operands[0].shape
    to_real, given = op.inverse and op.onesided, shape[op.axis]
    if to_real and (missing := op.length // 2 + 1 - given) != 0:
        # ONNX Runtime neither cuts nor pads half a spectrum to fit the length.
        x = padded(w, x, [(0, missing if at == op.axis else 0) for at in range(len(shape))])
    length = w.sizes.scalar(op.length) if to_real or op.length != given else None
    attributes: dict[str, Any] = {"inverse": int(op.inverse), "onesided": int(op.onesided)}
    if w.opset < 20:
        return w.node("DFT", x, length, axis=op.axis, **attributes)
    return w.node("DFT", x, length, w.ints(op.axis), **attributes)


@writes(ops.stft, when=lambda op, opset: opset >= 17 and op.result.dtype.itemsize > 2)
def stft(w: Writer, op: Op) -> Tensor:
    x, window = op.operands
    step, length = w.sizes.scalar(op.step), w.sizes.scalar(window.shape[0])
    return w.node("STFT", x, step, window, length, onesided=int(op.onesided))
