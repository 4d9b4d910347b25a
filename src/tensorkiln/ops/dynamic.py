"""Primitives whose results have sizes that depend on data: the symbols in `defines`."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.errors import RunError
from tensorkiln.ir import Array, Op, OpKind, TensorType, Value
from tensorkiln.ir.types import BOOL, I64, U8
from tensorkiln.ops.define import common_dtype, expect, primitive, widened
from tensorkiln.ops.folding import run_primitive

if TYPE_CHECKING:
    from tensorkiln.ops.builder import Builder


def emit_sized(b: Builder, kind: OpKind, x: Value, **attrs: Any) -> Sequence[Value]:
    """One of these ops with a new symbol, or for a constant its results."""
    results = b.emit_all(kind, x, defines=[b.fresh_symbol()], **attrs)
    if x.constant is None:
        return results
    return [b.constant(array) for array in run_primitive(b.region.ops.pop(), [x.constant])]


def _nonzero_type(op: Op) -> TensorType:
    common_dtype(op.operands, [BOOL])
    expect(op.operands[0].rank > 0, "needs an axis")
    return TensorType(I64, (op.operands[0].rank, op.defines[0].dim))


@primitive(_nonzero_type)
def nonzero(op: Op, mask: Array) -> Array:
    """A row for each axis, and a column for each true element, in row-major order."""
    return np.stack(np.nonzero(mask))


def _unique_type(op: Op) -> list[TensorType]:
    expect(op.operands[0].rank > 0, "needs an axis")
    each = TensorType(I64, (op.defines[0].dim,))
    return [each, TensorType(I64, op.operands[0].shape[:1]), each]


@primitive(_unique_type)
def unique(op: Op, x: Array) -> list[Array]:
    """Of the distinct slices along the first axis: where each first is, which each is, how many.

    They are in ascending order if `sorted`, else in order of appearance.
    """
    rows = widened(x).reshape(len(x), math.prod(x.shape[1:]))
    keys = rows[:, 0] if rows.shape[1] == 1 else rows
    _, firsts, inverse, counts = np.unique(keys, True, True, True, axis=0)
    order = np.arange(len(firsts)) if op.sorted else np.argsort(firsts)
    return [firsts[order], np.argsort(order)[inverse.reshape(-1)], counts[order]]


def _image_type(op: Op) -> TensorType:
    height, width = op.defines
    return TensorType(common_dtype(op.operands, [U8]), (height.dim, width.dim, op.channels))


@primitive(_image_type)
def decode_image(op: Op, stream: Array) -> Array:
    """The pixels of an image file: grey if there is one of `channels`, else red, green and blue."""
    from PIL import Image

    formats = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")
    try:
        with Image.open(io.BytesIO(stream.tobytes()), formats=formats) as image:
            pixels = np.asarray(image.convert("L" if op.channels == 1 else "RGB"))
    except (OSError, ValueError, Image.DecompressionBombError):
        raise RunError(f"{op.label}: the bytes are not an image that can be decoded") from None
    return pixels.reshape(*pixels.shape[:2], op.channels)
