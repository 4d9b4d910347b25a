"""Matrix products."""

from __future__ import annotations

from tensorkiln.formats.onnx.node import Node, reads
from tensorkiln.ir import Value
from tensorkiln.ir.types import F16, F64, INTEGERS
from tensorkiln.ops import Builder


@reads("MatMul")
def matmul(node: Node, b: Builder, x: Value, y: Value) -> Value:
    return b.matmul(x, y)


@reads("Gemm")
def gemm(node: Node, b: Builder, x: Value, y: Value, bias: Value | None = None) -> Value:
    if y.rank != 2:
        raise node.error(f"its second input is {y.type}, not a matrix")
    if node.attr("transA", 0) and x.rank > 1:
        x = b.swap_axes(x, x.rank - 2, x.rank - 1)
    alpha, beta, own = node.attr("alpha", 1.0), node.attr("beta", 1.0), x.dtype
    if own == y.dtype == F16 and abs(alpha) < 1:
        # The product may be too large for float16 until it is scaled.
        x, y = b.widen(x), b.widen(y)
    result = b.matmul(x, b.transpose(y, [1, 0]) if node.attr("transB", 0) else y)
    dtype = F64 if own in INTEGERS and (alpha % 1 or beta % 1) else x.dtype

    def scaled(term: Value, factor: float) -> Value:
        term = b.cast(term, dtype)
        return term if factor == 1 else b.mul(term, factor)

    total = scaled(result, alpha)
    if bias is not None and beta != 0:
        total = b.conform(b.add(total, scaled(bias, beta)), result.shape)
    return b.cast(total, own)
