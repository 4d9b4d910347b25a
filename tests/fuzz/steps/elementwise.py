"""Arithmetic, activations, comparisons and casts."""

import numpy as np
from fuzz.maker import step

from tensorkiln import ops
from tensorkiln.ir.types import BOOL, F64, FLOATS, INTEGERS


@step(6, scalars=True)
def binary(g, b, x):
    y = g.partner(x)
    kinds = [ops.maximum, ops.minimum]
    kinds += [ops.add, ops.add, ops.sub, ops.mul] * (x.dtype != BOOL)
    kinds += [ops.and_, ops.or_, ops.xor] * (x.dtype not in FLOATS)
    return b.apply(g.choice(kinds), *g.sample([x, y], 2))


@step(5, scalars=True)
def with_constant(g, b, x):
    x = g.numbers(x)
    numbers = [0, 1, 2, 6] + [-1] * (x.dtype.kind != "u") + [0.5] * (x.dtype in FLOATS)
    y = g.among(g.parameter(x), g.parameter(x), b.full(x.shape, g.choice(numbers), x.dtype))
    y = g.among(y, y, g.choice(numbers), g.among(0, *x.shape[:1]) if x.dtype.itemsize > 2 else 0)
    return g.among(b.add, b.sub, b.mul, b.minimum, b.maximum)(*g.sample([x, y], 2))


@step(2, scalars=True)
def divide(g, b, x):
    x = g.numbers(x)
    y = g.partner(x)
    y = b.add(b.abs(y), 0.5) if x.dtype in FLOATS else b.select(b.equal(y, 0), 3, y)
    return b.apply(g.among(ops.div, ops.div, ops.rem), x, g.among(y, g.parameter(x, 0.5), 2, 3))


_OF_ANY_FLOAT = "neg abs sign floor ceil round tanh tanh erf logistic sin cos atan asinh"
_OF_A_FRACTION = "exp expm1 log1p tan asin acos atanh sinh cosh"


@step(5, scalars=True)
def unary(g, b, x):
    if x.dtype == BOOL:
        return b.not_(x)
    if x.dtype in INTEGERS:
        return g.among(
            lambda: b.apply(g.among(ops.neg, ops.abs_, ops.sign, ops.not_), x),
            lambda: b.apply(g.among(ops.shift_left, ops.shift_right), x, g.parameter(x, 0.5)),
            lambda: b.pow(x, g.among(0, 1, 2, 3, g.parameter(x, 0.5))),
            lambda: b.emit(ops.bitcast, x, dtype=np.dtype(f"{g.choice('iu')}{x.dtype.itemsize}")),
        )()
    return g.among(
        *[lambda: b.apply(ops.KINDS[g.choice(_OF_ANY_FLOAT.split())], x)] * 3,
        lambda: b.apply(ops.KINDS[g.choice(_OF_A_FRACTION.split())], b.mul(b.tanh(x), 0.9)),
        lambda: b.apply(g.among(ops.sqrt, ops.log, ops.acosh), b.add(b.abs(x), 1.5)),
        lambda: b.pow(b.tanh(x), g.among(0, 1, 2, 3)),
        lambda: b.pow(b.add(b.abs(x), 0.5), g.among(0.5, -0.5, -1, b.tanh(g.partner(x)))),
    )()


@step(3, scalars=True)
def activation(g, b, x):
    x = g.floats(x)
    return g.among(
        lambda: b.maximum(x, 0),
        lambda: b.clamp(x, *g.among((0, 6), (-1, 1), (0.25, 0.75), (1, -1))),
        lambda: b.select(b.not_(b.less(x, 0)), x, b.mul(x, g.among(0.1, 2, g.parameter(x)))),
        lambda: b.mul(x, b.logistic(x)),
        lambda: b.div(b.mul(x, b.clamp(b.add(x, 3), 0, 6)), 6),
        lambda: b.emit(ops.gelu, x, approximate=g.chance(0.5)),
    )()


@step(2, scalars=True)
def compare(g, b, x):
    kind = g.among(ops.equal, ops.not_equal, ops.less, ops.less_equal)
    mask = b.apply(kind, *g.sample([x, g.among(g.partner(x), 0, 1)], 2))
    if g.mixed and g.chance(0.4):
        return mask
    return b.select(mask, *g.sample([x, g.among(g.partner(mask, x.dtype), 0)], 2))


@step(3, scalars=True)
def cast(g, b, x):
    return g.cast(g.cast(x, g.among(x.dtype, x.dtype, F64, g.dtype())), g.dtype())
