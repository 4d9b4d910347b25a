"""Elementwise ops, reductions and products."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
from jax import lax, numpy as jnp

from tensorkiln import ops
from tensorkiln.backends.xla.lowering import Lowering, Tracer, rule, widened
from tensorkiln.errors import division_error
from tensorkiln.ir import Op, OpKind, TensorType
from tensorkiln.ir.types import BF16, BOOL, F32, FLOATS, HALVES, U8
from tensorkiln.ops.reduction import identity, window_counts


def _signed(x: Tracer) -> bool:
    return bool(x.dtype.kind != "u")


def _power(x: Tracer, y: Tracer) -> Tracer:
    if x.dtype in FLOATS:
        return lax.pow(x, y)
    # JAX's own looks at only six bits of the exponent.
    x, y = jnp.broadcast_arrays(x, y)

    def multiply_in(_: Tracer, carried: tuple[Tracer, ...]) -> tuple[Tracer, ...]:
        total, square, bits = carried
        return jnp.where(bits & 1, total * square, total), square * square, bits >> 1

    power = lax.fori_loop(0, 8 * x.dtype.itemsize, multiply_in, (jnp.ones_like(x), x, y))[0]
    return jnp.where((y < 0) & (jnp.abs(x) != 1), 0, power)


_SAME_NAMES = (
    "neg sign floor ceil sqrt exp expm1 log log1p tanh erf logistic sin cos tan asin acos atan "
    "sinh cosh asinh acosh atanh add sub mul shift_left"
)
ELEMENTWISE: dict[OpKind, Callable[..., Tracer]] = {
    **{ops.KINDS[name]: getattr(lax, name) for name in _SAME_NAMES.split()},
    ops.abs_: lambda x: lax.abs(x) if _signed(x) else x,
    ops.round_: lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    ops.pow_: _power,
    ops.maximum: lax.max,
    ops.minimum: lax.min,
    ops.not_: lax.bitwise_not,
    ops.and_: lax.bitwise_and,
    ops.or_: lax.bitwise_or,
    ops.xor: lax.bitwise_xor,
    ops.shift_right: lambda x, y: (
        lax.shift_right_arithmetic(x, y) if _signed(x) else lax.shift_right_logical(x, y)
    ),
    ops.equal: lax.eq,
    ops.not_equal: lax.ne,
    ops.less: lax.lt,
    ops.less_equal: lax.le,
}
COMBINERS = {"sum": lax.add, "prod": lax.mul, "max": lax.max, "min": lax.min}
_CUMULATIVE = {"sum": lax.cumsum, "prod": lax.cumprod, "max": lax.cummax, "min": lax.cummin}


@rule(*ELEMENTWISE)
def elementwise(low: Lowering, op: Op, *operands: Tracer) -> Tracer:
    return ELEMENTWISE[op.kind](*map(widened, operands))


@rule(ops.div, ops.rem)
def divide(low: Lowering, op: Op, x: Tracer, y: Tracer) -> Tracer:
    known = op.operands[1].constant
    if x.dtype not in FLOATS and (known is None or not known.all()):
        low.fail_if(jnp.any(y == 0), lambda _: division_error(op.label))
    x, y = widened(x), widened(y)
    if op.attrs.get("exact"):
        y = lax.optimization_barrier(jnp.broadcast_to(y, low.shape(op.result)))
    return (lax.div if op.kind is ops.div else lax.rem)(x, y)


@rule(ops.select)
def select(low: Lowering, op: Op, *operands: Tracer) -> Tracer:
    return lax.select(*(jnp.broadcast_to(x, low.shape(op.result)) for x in operands))


@rule(ops.cast)
def cast(low: Lowering, op: Op, x: Tracer) -> Tracer:
    return lax.convert_element_type(x, op.dtype)


@rule(ops.bitcast)
def bitcast(low: Lowering, op: Op, x: Tracer) -> Tracer:
    return lax.bitcast_convert_type(x, op.dtype)


def as_number(x: Tracer) -> Tracer:
    """In a dtype that every reduction and collective takes."""
    return lax.convert_element_type(x, U8) if x.dtype == BOOL else widened(x)


def reduced(combine: str, x: Tracer, axes: tuple[int, ...]) -> Tracer:
    x = as_number(x)
    return lax.reduce(x, np.array(identity(combine, x.dtype), x.dtype), COMBINERS[combine], axes)


@rule(ops.reduce)
def reduce(low: Lowering, op: Op, x: Tracer) -> Tracer:
    return lax.reshape(reduced(op.combine, x, op.axes), low.shape(op.result))


@rule(ops.cumulative)
def cumulative(low: Lowering, op: Op, x: Tracer) -> Tracer:
    return _CUMULATIVE[op.combine](as_number(x), op.axis)


@rule(ops.reduce_window)
def reduce_window(low: Lowering, op: Op, x: Tracer) -> Tracer:
    x = as_number(x)
    start = np.array(identity(op.combine, x.dtype), x.dtype)
    return lax.reduce_window(
        x, start, COMBINERS[op.combine], op.window, op.strides, op.pads, None, op.dilations
    )


def _product(low: Lowering, function: Callable[..., Tracer], a: Tracer, b: Tracer) -> Tracer:
    """Left to itself, a GPU rounds the operands of a float32 product to ten bits."""
    multiply = functools.partial(
        function,
        precision=lax.Precision.HIGHEST,
        preferred_element_type=F32 if a.dtype in HALVES else a.dtype,
    )
    if a.dtype == F32 and low.precision == "bf16":
        a, b = (lax.convert_element_type(x, BF16) for x in (a, b))
    return multiply(a, b)


@rule(ops.matmul)
def matmul(low: Lowering, op: Op, a: Tracer, b: Tracer) -> Tracer:
    batch = low.shape(op.result)[:-2]
    if set(b.shape[:-2]) <= {1}:
        b, axes = lax.reshape(b, b.shape[-2:]), ()
    else:
        a, b = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
        axes = tuple(range(len(batch)))  # type: ignore[assignment]
    numbers = ((a.ndim - 1,), (b.ndim - 2,)), (axes, axes)
    return _product(low, functools.partial(lax.dot_general, dimension_numbers=numbers), a, b)


def _window_first_type(op: Op) -> TensorType:
    x, filters = op.operands
    counts = window_counts(x.shape[1:-1], filters.shape[:-2], op.strides, op.dilations, op.pads)
    return TensorType(x.dtype, (x.shape[0], *counts, filters.shape[-1]))


# A channels-last `conv` whose filters are [*window, channels per group, features], as XLA's CPU
# kernels take them. Given any others it would transpose them on every call.
window_first_conv = OpKind("window_first_conv", _window_first_type)


@rule(ops.conv, window_first_conv)
def conv(low: Lowering, op: Op, x: Tracer, filters: Tracer) -> Tracer:
    if 0 in x.shape:
        return low.zeros(op.result)
    plain, last = tuple(range(x.ndim)), x.ndim - 1
    images = (0, last, *plain[1:-1]) if op.channels_last else plain
    taps = (last, last - 1, *plain[:-2]) if op.kind is window_first_conv else plain
    convolve = functools.partial(
        lax.conv_general_dilated,
        window_strides=op.strides,
        padding=op.pads,
        rhs_dilation=op.dilations,
        dimension_numbers=lax.ConvDimensionNumbers(images, taps, images),
        feature_group_count=op.groups,
    )
    return _product(low, convolve, x, filters)
