"""Tensors and layers on integer grids."""

import numpy as np
from fuzz.maker import step
from fuzz.steps.elementwise import activation, binary
from fuzz.steps.layers import conv, matmul, pool, reduce
from fuzz.steps.movement import concat, pad, transpose

from tensorkiln import ops
from tensorkiln.ir.types import F32, I8, I16, U8


def _grid(g, b, x, dtype, axes=()):
    shape = [n if i in axes and isinstance(n, int) else 1 for i, n in enumerate(x.shape)]
    zero = 0 if axes or dtype == I16 else g.among(0, 3, 128 if dtype == U8 else -128)
    step = 1e-3 if dtype == I16 else 0.02
    scale = g.weights(shape if axes else (), F32, step, 2 * step)
    return scale, b.constant(np.full(scale.shape, zero, dtype))


def _on_grid(b, x, grid):
    return b.emit(ops.dequantize, b.emit(ops.quantize, x, *grid), *grid)


@step(2)
def quantized(g, b, x):
    """Often with a layer between two grids, as in a quantized model."""
    x, dtype = b.cast(x, F32), g.among(I8, I8, U8, U8, I16)
    if g.chance(0.15):
        ends = b.constant(-1.5, F32), b.constant(2, F32)
        return b.emit(ops.fake_quant, x, *ends, bits=g.among(4, 8), narrow_range=g.chance(0.5))
    x = _on_grid(b, x, _grid(g, b, x, dtype, [g.axis(x)] if g.chance(0.15) else ()))
    layer = g.among(matmul, conv, conv, pool, binary, activation, concat, transpose, reduce, pad)
    y = layer(g, b, x, quantize=True) if layer in (matmul, conv) else layer(g, b, x)
    if y is None or y.dtype != F32 or not g.is_small(y):
        return x
    return _on_grid(b, y, _grid(g, b, y, dtype)) if g.chance(0.8) else y
