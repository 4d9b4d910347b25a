"""Eight-bit weights stay so in the file, behind a DEQUANTIZE that LiteRT runs once."""

from __future__ import annotations

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.tflite.writing.graph import Quantization
from tensorkiln.formats.tflite.writing.lowering import Built, Lowering, form
from tensorkiln.ir import Op, TensorType
from tensorkiln.ir.types import F32, I8, I64, U8
from tensorkiln.passes.axes import long_axes, stretched_shape


def is_stored(op: Op | None) -> bool:
    """Whether this dequantizes a constant on a grid that TFLite can describe."""
    if op is None or op.kind is not ops.dequantize or any(x.constant is None for x in op.operands):
        return False
    x, scale, zero_point = op.operands
    axes = {*long_axes(scale.shape), *long_axes(zero_point.shape)}
    assert scale.constant is not None and zero_point.constant is not None
    # Delegates take a scale for each channel only with signed weights about zero.
    per_channel = len(axes) == 1 and x.dtype == I8 and not zero_point.constant.any()
    fits = x.dtype in (I8, U8) and scale.dtype == F32 and bool((scale.constant > 0).all())
    return fits and x.rank > 1 and (not axes or per_channel)


@form(ops.dequantize)
def dequantize(op: Op, b: Lowering) -> Built:
    if not is_stored(op):
        return None
    x = op.operands[0]
    scale, zero_point = np.broadcast_arrays(*(np.asarray(y.constant) for y in op.operands[1:]))
    stored = b.fresh(TensorType(x.dtype, x.shape), x.dtype)
    tensor, axis = b.tensor_of(stored), max(long_axes(scale.shape), default=0)
    tensor.data, tensor.name = x.constant, x.name
    tensor.quantization = Quantization(scale.reshape(-1), zero_point.reshape(-1).astype(I64), axis)
    return b.op("DEQUANTIZE", op.result, stored)


@form(ops.transpose, ops.reshape, first=True)
def rearranged(op: Op, b: Lowering) -> Built:
    source = op.operands[0].op
    if source is None or not is_stored(source):
        return None
    moved = []
    for x in source.operands:
        if op.kind is ops.transpose:
            moved.append(b.transpose(x, op.perm) if x.rank else x)
        elif (shape := stretched_shape(x.shape, source.result.shape, op.shape)) is not None:
            moved.append(b.reshape(x, shape))
        else:
            return None
    return b.emit(ops.dequantize, *moved)
