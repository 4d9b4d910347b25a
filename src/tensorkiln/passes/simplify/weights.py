"""Folding constant scales, shifts and orders into the weights of products.

A product's bias stays a separate `add`. These rules round differently from the source, so they
leave sixteen-bit floats alone, and any weights that would stop being finite.
"""

from __future__ import annotations

import numpy as np

from tensorkiln import ops
from tensorkiln.ir import Array, Dim, Op, Value, dims
from tensorkiln.ir.types import F32, F64
from tensorkiln.passes.axes import inverse, long_axes, nominal
from tensorkiln.passes.matching import PRODUCTS
from tensorkiln.rewrite import Rewriter, Rules

rules = Rules()

# Larger shifts are there for their rounding or to mask, and must not be regrouped.
_LARGEST_SHIFT = 2.0**12
_SCALES = (2.0**-40, 2.0**40)
# Scaling a product's input is cheap, so it is not worth a copy of more weights than this.
_MOST_WEIGHTS_FOR_INPUT_SCALE = 2**20


def _channel_axis(product: Op) -> int:
    last = product.kind is ops.matmul or product.channels_last
    return product.result.rank - 1 if last else 1


def _per_channel(value: Value, axis: int, count: Dim) -> Array | None:
    """A constant that varies only along `axis`, as a vector."""
    array = value.constant
    if array is None or not isinstance(count, int) or not set(long_axes(array.shape)) <= {axis}:
        return None
    return np.broadcast_to(array.reshape(-1).astype(F64), count)


def _has_weights(product: Op) -> bool:
    weights = product.operands[1]
    matrix = product.kind is not ops.matmul or weights.rank == 2
    return matrix and weights.constant is not None and weights.dtype in (F32, F64)


def _affine(b: Rewriter, value: Value) -> tuple[Op, Value | None] | None:
    """The product with constant weights and the constant bias that make `value` and no more."""
    bias = None
    if (add := b.sole(value, ops.add)) and add.operands[1].constant is not None:
        value, bias = add.operands
        if value.shape != add.result.shape:
            return None
    product = b.sole(value, *PRODUCTS)
    return (product, bias) if product and _has_weights(product) else None


def _scaled_weights(product: Op, factors: Array, *, of_inputs: bool) -> Array | None:
    weights = product.operands[1].constant
    assert weights is not None
    sizes = np.abs(factors[factors != 0])
    if not weights.size or not ((sizes >= _SCALES[0]) & (sizes <= _SCALES[1])).all():
        return None
    factors = factors.astype(weights.dtype)
    if product.kind is ops.matmul:
        grouped, factors = weights, factors[:, None] if of_inputs else factors
    else:
        grouped = weights.reshape(product.groups, -1, *weights.shape[1:])
        leading = (product.kind is ops.conv) != of_inputs
        shape = (product.groups, -1, 1) if leading else (product.groups, 1, -1)
        factors = factors.reshape(shape + (1,) * (weights.ndim - 2))
    try:
        with np.errstate(all="ignore", over="raise"):
            scaled: Array = grouped * factors
    except FloatingPointError:
        return None
    return scaled.reshape(weights.shape)


def _scale_and_shift(
    b: Rewriter, product: Op, bias: Value | None, factors: Array, shifts: Array | None
) -> Value | None:
    weights = _scaled_weights(product, factors, of_inputs=False)
    if weights is None:
        return None
    result = b.again(product, product.operands[0], b.constant(weights))
    shape = [-1 if axis == _channel_axis(product) else 1 for axis in range(result.rank)]
    total = np.zeros(()) if shifts is None else shifts.reshape(shape)
    with np.errstate(all="ignore"):
        if bias is not None:
            total = total + bias.constant * factors.reshape(shape)
        total = np.asarray(total, result.dtype)
    return b.add(result, b.constant(total)) if np.isfinite(total).all() else None


def _parameters(product: Op, values: list[Value]) -> list[Array] | None:
    axis = _channel_axis(product)
    vectors = [_per_channel(value, axis, product.result.shape[axis]) for value in values]
    found = [vector for vector in vectors if vector is not None]
    return found if len(found) == len(values) else None


@rules.rule(ops.mul, ops.div)
def scale_into_product(op: Op, b: Rewriter) -> Value | None:
    x, y = op.operands
    affine = _affine(b, x) if y.constant is not None and x.shape == op.result.shape else None
    if affine is None or (vectors := _parameters(affine[0], [y])) is None:
        return None
    with np.errstate(all="ignore"):
        factors = vectors[0] if op.kind is ops.mul else 1 / vectors[0]
    return _scale_and_shift(b, *affine, factors, None)


@rules.rule(ops.neg)
def negation_into_product(op: Op, b: Rewriter) -> Value | None:
    affine = _affine(b, op.operands[0])
    if affine is None or (vectors := _parameters(affine[0], [b.constant(-1.0)])) is None:
        return None
    return _scale_and_shift(b, *affine, vectors[0], None)


@rules.rule(ops.batch_norm)
def batch_norm_into_product(op: Op, b: Rewriter) -> Value | None:
    affine = _affine(b, op.operands[0])
    if affine is None or (vectors := _parameters(affine[0], op.operands[1:])) is None:
        return None
    scale, bias, mean, variance = vectors
    with np.errstate(all="ignore"):
        factors = scale / np.sqrt(variance + op.epsilon)
        shifts = bias - mean * factors
    return _scale_and_shift(b, *affine, factors, shifts)


@rules.rule(ops.add, ops.sub)
def shift_into_bias(op: Op, b: Rewriter) -> Value | None:
    x, shift = op.operands
    affine = _affine(b, x) if shift.constant is not None else None
    if affine is None:
        return None
    product, bias = affine
    if bias is None:
        return b.add(x, b.neg(shift)) if op.kind is ops.sub else None
    for term in (bias, shift):
        if term.constant is None or not (np.abs(term.constant) <= _LARGEST_SHIFT).all():
            return None
    total = b.emit(op.kind, bias, shift)
    return None if total.constant is None else b.add(product.result, total)


@rules.rule(*PRODUCTS)
def input_scale_into_product(op: Op, b: Rewriter) -> Value | None:
    scale = b.sole(op.operands[0], ops.mul, ops.div)
    if scale is None or not _has_weights(op) or scale.operands[0].shape != scale.result.shape:
        return None
    x, axis = scale.operands[0], _channel_axis(op)
    factors = _per_channel(scale.operands[1], axis, x.shape[axis])
    if factors is None or nominal(op.operands[1].size) > _MOST_WEIGHTS_FOR_INPUT_SCALE:
        return None
    with np.errstate(all="ignore"):
        factors = factors if scale.kind is ops.mul else 1 / factors
    weights = _scaled_weights(op, factors, of_inputs=True)
    return None if weights is None else b.again(op, x, b.constant(weights))


@rules.rule(ops.matmul)
def flattened_transpose_into_matrix(op: Op, b: Rewriter) -> Value | None:
    """The rows of the matrix can be put in any order that the flattened features come in."""
    flatten = op.operands[0].producer(ops.reshape)
    transpose = flatten.operands[0].producer(ops.transpose) if flatten else None
    matrix = op.operands[1]
    if flatten is None or transpose is None or matrix.constant is None or matrix.rank != 2:
        return None
    first = first_feature_axis(flatten)
    if first is None or transpose.perm[:first] != tuple(range(first)):
        return None
    rows = b.reshape(matrix, [*transpose.result.shape[first:], matrix.shape[1]])
    order = [axis - first for axis in inverse(transpose.perm)[first:]]
    matrix = b.reshape(b.transpose(rows, [*order, len(order)]), matrix.shape)
    return b.again(op, b.again(flatten, transpose.operands[0]), matrix)


def first_feature_axis(flatten: Op) -> int | None:
    """The axis from which on a reshape's operand, of fixed sizes there, becomes its last axis."""
    shape = flatten.operands[0].shape
    for axis in range(1, len(shape)):
        if flatten.shape and dims.product(shape[axis:]) == flatten.shape[-1] != 0:
            return axis if isinstance(flatten.shape[-1], int) else None
    return None
