"""Local response normalisation."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensorkiln.ir import Op, TensorType, Value
from tensorkiln.ir.types import FLOATS
from tensorkiln.ops.define import common_dtype, composite, expect, expect_axes

if TYPE_CHECKING:
    from tensorkiln.ops.builder import Builder


def _response_norm_type(op: Op) -> TensorType:
    (x,) = op.operands
    expect_axes([op.axis], x.rank)
    expect(op.size > 0, "the window is empty")
    return TensorType(common_dtype([x], FLOATS), x.shape)


@composite(_response_norm_type)
def response_norm(op: Op, b: Builder) -> Value:
    """`x / (bias + alpha * m) ** beta`, where `m` is the mean square of `size` along `axis`."""
    x = b.widen(op.operands[0])
    ones = [1] * x.rank
    window, pads = list(ones), [(0, 0)] * x.rank
    window[op.axis], pads[op.axis] = op.size, ((op.size - 1) // 2, op.size // 2)
    power = b.reduce_window("sum", b.mul(x, x), window, ones, ones, pads)
    scale = b.pow(b.add(b.mul(power, op.alpha / op.size), op.bias), -op.beta)
    return b.cast(b.mul(x, scale), op.result.dtype)
