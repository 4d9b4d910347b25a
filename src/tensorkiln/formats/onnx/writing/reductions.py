"""Reductions along axes, sorting, and matrix products."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import ops
from tensorkiln.formats.onnx.writing.elementwise import without_leading_ones
from tensorkiln.formats.onnx.writing.graph import Tensor
from tensorkiln.formats.onnx.writing.movement import reshaped
from tensorkiln.formats.onnx.writing.writer import Writer, writes
from tensorkiln.ir import Op, dims
from tensorkiln.ir.types import F16, F32, FLOATS, I64
from tensorkiln.ops.reduction import identity
from tensorkiln.passes.matching import either_order


@writes(ops.reduce)
@writes(ops.mean, when=lambda op, opset: op.result.dtype in FLOATS)
def reduce(w: Writer, op: Op) -> Tensor:
    (x,), combine = op.operands, op.attrs.get("combine", "mean")
    if not op.axes:
        return w.tensor(x)
    pools = {"mean": "GlobalAveragePool", "max": "GlobalMaxPool"}
    spatial = x.rank == 4 and op.axes == (2, 3) and op.keepdims and x.dtype in (F32, F16)
    if spatial and combine in pools:
        return w.node(pools[combine], x)
    op_type = f"Reduce{combine.title()}"
    wide = w.usable_dtype(op_type, x.dtype)
    result = w.with_axes(op_type, w.cast(x, wide), op.axes, keepdims=int(op.keepdims))
    may_be_empty = not all(dims.at_least(x.shape[axis], 1) for axis in op.axes)
    if may_be_empty and wide != x.dtype and wide not in FLOATS and combine in ("min", "max"):
        # The extreme of nothing is an end of the wider dtype, which would wrap.
        result = w.extreme(combine.title(), result, w.constant(identity(combine, x.dtype), wide))
    return w.cast(result, x.dtype)


@writes(ops.arg_reduce, when=lambda op, opset: opset >= 12 or not op.last)
def arg_reduce(w: Writer, op: Op) -> Tensor:
    attributes = {"axis": op.axes[0], "keepdims": int(op.keepdims)}
    last = 1 if op.last else None
    op_type = f"Arg{op.combine.title()}"
    return w.compute(op_type, *op.operands, dtype=I64, select_last_index=last, **attributes)


@writes(ops.cumulative, when=lambda op, opset: op.combine in ("sum", "prod"))
def cumulative(w: Writer, op: Op) -> Tensor:
    return w.compute(f"Cum{op.combine.title()}", *op.operands, w.ints(op.axis))


@writes(ops.top_k)
def top_k(w: Writer, op: Op) -> list[Tensor]:
    (x,) = op.operands
    wide = w.usable_dtype("TopK", x.dtype)
    inputs = [w.cast(x, wide), w.sizes.vector([op.k])]
    values, places = w.nodes("TopK", inputs, [wide, I64], axis=op.axis, largest=int(op.largest))
    return [w.cast(values, x.dtype), places]


def _are_trailing(axes: Sequence[int], rank: int) -> bool:
    return bool(axes) and tuple(axes) == tuple(range(rank - len(axes), rank))


def _has_softmax(op: Op, opset: int) -> bool:
    return _are_trailing(op.axes, op.result.rank) or (opset >= 13 and len(op.axes) == 1)


@writes(ops.softmax, ops.log_softmax, when=_has_softmax)
def softmax(w: Writer, op: Op) -> Tensor:
    (x,), axis = op.operands, op.axes[0]
    op_type = "Softmax" if op.kind is ops.softmax else "LogSoftmax"
    longer = [at for at in op.axes if x.shape[at] != 1] or [axis]
    if w.opset < 13 or len(longer) == 1:
        return w.compute(op_type, x, axis=axis if w.opset < 13 else longer[0])
    merged = (*x.shape[:axis], dims.product(x.shape[axis:]))
    result = w.compute(op_type, reshaped(w, x, x.shape, merged), axis=axis)
    return reshaped(w, result, merged, x.shape)


@writes(ops.matmul)
def matmul(w: Writer, op: Op) -> Tensor:
    flipped = any(w.only(x, ops.transpose) for x in op.operands)
    if flipped and op.result.rank == 2 and op.result.dtype in FLOATS:
        return _gemm(w, op, None)
    left, right = op.operands
    # Leading axes of one need not be spelled out, so long as a matrix is left.
    lean, rank = without_leading_ones(w, right)
    return w.compute("MatMul", left, lean if rank >= 2 else right)


def _gemm(w: Writer, op: Op, bias: Tensor | None) -> Tensor:
    flips = [x.producer(ops.transpose) for x in op.operands]
    left, right = (
        flip.operands[0] if flip else x for flip, x in zip(flips, op.operands, strict=True)
    )
    first, second = (1 if flip else None for flip in flips)
    return w.compute("Gemm", left, right, bias, transA=first, transB=second)


@writes(ops.add, when=lambda op, opset: op.result.rank == 2, first=True)
def gemm(w: Writer, op: Op) -> Tensor | None:
    for product, bias in either_order(op):
        inner = w.only(product, ops.matmul)
        if inner and product.shape == op.result.shape and product.dtype in FLOATS:
            return _gemm(w, inner, without_leading_ones(w, bias)[0])
    return None
