"""Matrix products."""

from __future__ import annotations

from tensorkiln.formats.onnx.node import Node, reads
from tensorkiln.ir import Value
from tensorkiln.ir.types import F64, INTEGERS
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
    result = b.matmul(x, b.transpose(y, [1, 0]) if node.attr("transB", 0) else y)
    alpha, beta = node.attr("alpha", 1.0), node.attr("beta", 1.0)
    dtype = F64 if x.dtype in INTEGERS and (alpha % 1 or beta % 1) else x.dtype

    def scaled(term: Value, factor: float) -> Value:
        term = b.cast(term, dtype)
        return term if factor == 1 else b.mul(term, factor)

    total = scaled(result, alpha)
    if bias is not None and beta != 0:
        total = b.conform(b.add(total, scaled(bias, beta)), result.shape)
    return b.cast(total, x.dtype)
