"""Attention."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.onnx.writing.elementwise import without_leading_ones
from tensorkiln.formats.onnx.writing.graph import Tensor
from tensorkiln.formats.onnx.writing.movement import reshaped
from tensorkiln.formats.onnx.writing.writer import Writer, writes
from tensorkiln.ir import Op, Shape, Value, dims
from tensorkiln.ir.types import BOOL, F16, F32, FLOATS

_SWAP = (0, 2, 1, 3)
_LOWEST = float(np.finfo(np.float32).min)
# Adding this to any score that a model computes gives this again.
_ABSORBING = -1e30
_COPYING = (
    ops.reshape,
    ops.transpose,
    ops.broadcast,
    ops.stretch,
    ops.slice_,
    ops.gather,
    ops.cast,
)


def _four_axes(shape: Shape) -> Shape:
    """As [batch, heads, positions, depth]. Groups of heads become heads."""
    batch = shape[:-2]
    return (dims.product(batch[:1]), dims.product(batch[1:]), *shape[-2:])


def _has_attention(op: Op, opset: int) -> bool:
    q, k, v, *masks = op.operands
    batch = op.result.shape[:-2]
    if opset < 23 or q.dtype not in (F32, F16) or not 0 < op.scale < math.inf:
        return False
    shared = k.shape[:-2] == batch or (len(batch) == 3 and k.shape[:-2] == (*batch[:2], 1))
    if not (shared and q.shape[:-2] == batch and v.shape[:-2] == k.shape[:-2]):
        return False
    for mask in masks:
        if mask.rank and mask.shape[1:-2] != batch[1:] and set(mask.shape[1:-2]) - {1}:
            return False
    # ONNX adds its mask, so a score can be replaced only by what absorbs it.
    replaces = any(mask.dtype == BOOL for mask in masks)
    if q.dtype == F16 and any(mask.dtype != BOOL for mask in masks):
        return False
    return not replaces or op.fill == -math.inf or (q.dtype == F32 and op.fill <= _ABSORBING)


def _mask(w: Writer, op: Op) -> Tensor | None:
    q, k, _, *masks = op.operands
    if not masks:
        return None
    tensors = [
        reshaped(w, mask, mask.shape, _four_axes(mask.shape))
        if mask.rank not in (0, 4)
        else without_leading_ones(w, mask)[0]
        for mask in masks
    ]
    if op.fill == -math.inf and all(mask.dtype == BOOL for mask in masks):
        total, *rest = tensors
        for tensor in rest:
            total = w.node("And", total, tensor)
    else:
        total = zero = w.constant(0, q.dtype)
        # ONNX Runtime takes the lowest float for minus infinity, and empties a row full of it.
        finite = w.constant(np.nextafter(np.float32(_LOWEST), np.float32(0)))
        for tensor in tensors:
            if tensor.dtype == BOOL:
                fill = finite if op.fill == _LOWEST else w.constant(op.fill, q.dtype)
                total = w.compute("Where", tensor, total, fill)
            else:
                total = tensor if total is zero else w.node("Add", total, tensor)
        if any(tensor.dtype != BOOL for tensor in tensors):
            lowest = w.node("Equal", total, w.constant(_LOWEST, F32), dtype=BOOL)
            total = w.compute("Where", lowest, finite, total)
    wanted = (q.shape[-2], k.shape[-2])
    spelled = [
        any(m.rank and m.shape[i - 2] == size for m in masks) for i, size in enumerate(wanted)
    ]
    if all(spelled) and 1 not in wanted:
        return total
    missing = [1 if known else size for known, size in zip(spelled, wanted, strict=True)]
    return w.node("Expand", total, w.sizes.vector(missing))


def _magnitude(x: Value, steps: int = 8) -> float:
    """A bound on a mask that is built from flags and constants. Integers are taken for flags."""
    if x.dtype not in FLOATS:
        return 1
    if x.constant is not None:
        return max(-float(x.constant.min(initial=0)), float(x.constant.max(initial=0)))
    if (op := x.op) is None or not steps:
        return math.inf
    parts = [_magnitude(y, steps - 1) for y in op.operands]
    if op.kind in (*_COPYING, ops.select, ops.concat, ops.maximum, ops.minimum):
        bound = max(parts)
    elif op.kind is ops.mul and math.inf not in parts:
        bound = math.prod(parts)
    elif op.kind in (ops.add, ops.sub):
        # One minus a flag is a flag.
        bound = 1 if op.kind is ops.sub and parts == [1, 1] else sum(parts)
    else:
        return math.inf
    return bound if bound <= -_LOWEST else math.inf


def _hides_a_row(op: Op, mask: Value) -> bool:
    if mask.constant is None or len(op.operands) > 4:
        return op.fill == -math.inf if mask.dtype == BOOL else _magnitude(mask) == math.inf
    hidden = np.where(mask.constant, 0, op.fill) if mask.dtype == BOOL else mask.constant
    return bool(np.atleast_1d(hidden == -math.inf).all(-1).any())


def _lost_rows(w: Writer, op: Op, mask: Tensor | None) -> Tensor | None:
    """NaN for each row of minus infinity, as Softmax has it. ONNX's Attention gives zeros there."""
    if mask is None or op.nan_to_zero or not any(_hides_a_row(op, x) for x in op.operands[3:]):
        return None
    dtype = op.result.dtype
    if mask.dtype == BOOL:
        mask = w.compute("Where", mask, w.constant(0, dtype), w.constant(-math.inf, dtype))
    largest = w.with_axes("ReduceMax", mask, [-1], keepdims=1)
    return w.node("Sub", largest, largest)


def _ungrouped(w: Writer, x: Value) -> Tensor:
    source = op.operands[0] if x.rank != 4 and (op := x.producer(ops.reshape)) else x
    return reshaped(w, source, source.shape, _four_axes(x.shape))


@writes(ops.attention, when=_has_attention)
def attention(w: Writer, op: Op) -> Tensor:
    operands = [_ungrouped(w, x) for x in op.operands[:3]]
    result = w.node("Attention", *operands, mask := _mask(w, op), scale=op.scale)
    if lost := _lost_rows(w, op, mask):
        result = w.node("Add", result, lost)
    return reshaped(w, result, _four_axes(op.result.shape), op.result.shape)


def _before_heads(w: Writer, x: Value) -> Tensor | None:
    """[batch, positions, heads * depth], if `x` was split from that."""
    swap = x.producer(ops.transpose)
    split = swap.operands[0].producer(ops.reshape) if swap and swap.perm == _SWAP else None
    if split is None:
        return None
    (source,), (batch, heads, positions, depth) = split.operands, x.shape
    return reshaped(w, source, source.shape, (batch, positions, heads * depth))


@writes(ops.reshape, first=True)
def attention_with_heads(w: Writer, op: Op) -> Tensor | None:
    """ONNX's op can split the heads and join them itself."""
    swap = w.only(op.operands[0], ops.transpose)
    inner = w.only(swap.operands[0], ops.attention) if swap and swap.perm == _SWAP else None
    if inner is None:
        return None
    batch, heads, positions, depth = inner.result.shape
    operands = [_before_heads(w, x) for x in inner.operands[:3]]
    if not (all(operands) and isinstance(heads, int)):
        return None
    attributes = {"scale": inner.scale, "q_num_heads": heads, "kv_num_heads": heads}
    result = w.node("Attention", *operands, mask := _mask(w, inner), **attributes)
    if lost := _lost_rows(w, inner, mask):
        if any(x.rank and x.shape[1] != 1 for x in inner.operands[3:]):
            return None
        result = w.node(
            "Add", result, w.with_axes("Squeeze", w.node("Expand", lost, w.ints([1] * 4)), [1])
        )
    return reshaped(w, result, (batch, positions, heads * depth), op.shape)
