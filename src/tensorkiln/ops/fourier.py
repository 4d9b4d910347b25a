"""Fourier transforms as matrix products. A last axis of two holds real and imaginary parts.

Short transforms are one product with a table. Long ones are split into two short ones (Cooley and
Tukey), and a long prime or symbolic length becomes a convolution that can be split (Bluestein).
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from tensorkiln.ir import Dim, DType, Op, TensorType, Value, dims
from tensorkiln.ir.types import F64, FLOATS, I64
from tensorkiln.ops import elementwise as ew
from tensorkiln.ops.define import common_dtype, composite, expect, expect_axes
from tensorkiln.ops.resizing import positions

if TYPE_CHECKING:
    from tensorkiln.ops.builder import Builder

# Up to this length the table stays in the second-level cache.
_LONGEST_DIRECT = 512
_CHIRP_ROW = 128


def _parts(b: Builder, z: Value) -> list[Value]:
    return [b.slice_axis(z, z.rank - 1, part, 1) for part in range(2)]


def _multiply(b: Builder, z: Value, w: Value) -> Value:
    if z.shape[-1] == 1:
        return b.mul(z, w)
    (p, q), (r, s) = _parts(b, z), _parts(b, w)
    parts = [b.sub(b.mul(p, r), b.mul(q, s)), b.add(b.mul(p, s), b.mul(q, r))]
    return b.concat(parts, parts[0].rank - 1)


def _roots(b: Builder, powers: Value, order: Dim, sign: int, dtype: DType) -> Value:
    """Powers of a root of unity. Reducing them as integers keeps the angles exact."""
    order = dims.maximum(order, 1)
    turns = b.div(b.cast(b.apply(ew.rem, powers, order), F64), order)
    angles = b.mul(turns, sign * math.tau)
    return b.stack([b.cast(b.apply(kind, angles), dtype) for kind in (ew.cos, ew.sin)], turns.rank)


def _table(b: Builder, rows: Dim, columns: Dim, order: Dim, sign: int, dtype: DType) -> Value:
    if isinstance(rows, int) and isinstance(columns, int):
        powers = b.constant(np.outer(np.arange(rows), np.arange(columns)), I64)
    else:
        powers = b.mul(b.unsqueeze(b.iota(rows), [1]), b.iota(columns))
    return _roots(b, powers, order, sign, dtype)


def _direct(b: Builder, z: Value, bins: Dim, sign: int) -> Value:
    *batch, length, parts = z.shape
    table = _table(b, length, bins, length, sign, z.dtype)
    if parts == 2:
        real, imaginary = _parts(b, table)
        table = b.stack([table, b.concat([b.neg(imaginary), real], 2)], 1)
    rows = b.reshape(z, [dims.product(batch), length * parts])
    return b.reshape(
        b.matmul(rows, b.reshape(table, [length * parts, bins * 2])), [*batch, bins, 2]
    )


def _split(b: Builder, z: Value, first: int, second: Dim, sign: int) -> Value:
    *batch, length, parts = z.shape
    outer, inner = len(batch), len(batch) + 1
    z = b.swap_axes(b.reshape(z, [*batch, first, second, parts]), outer, inner)
    z = _multiply(b, _transform(b, z, first, sign), _table(b, second, first, length, sign, z.dtype))
    step = _transform if isinstance(second, int) else _direct
    z = step(b, b.swap_axes(z, outer, inner), second, sign)
    return b.reshape(b.swap_axes(z, outer, inner), [*batch, length, 2])


def _fitted(b: Builder, z: Value, length: Dim) -> Value:
    """Cut, or padded with zeros."""
    axis, kept = z.rank - 2, dims.minimum(z.shape[-2], length)
    z = b.slice_axis(z, axis, 0, kept)
    return b.pad(z, [(0, length - kept if other == axis else 0) for other in range(z.rank)])


def _chirp(b: Builder, z: Value, sign: int) -> Value:
    length = z.shape[-2]
    rows = dims.maximum(dims.ceil_div(2 * length, _CHIRP_ROW), 1)
    padded = rows * _CHIRP_ROW
    index = positions(b, padded, I64)
    distance = b.minimum(index, b.sub(padded, index))
    kernel = _roots(b, b.mul(distance, distance), 2 * length, -sign, z.dtype)
    index = positions(b, length, I64)
    chirp = _roots(b, b.mul(index, index), 2 * length, sign, z.dtype)
    spread = _split(b, _fitted(b, _multiply(b, z, chirp), padded), _CHIRP_ROW, rows, -1)
    response = b.div(_split(b, kernel, _CHIRP_ROW, rows, -1), padded)
    convolved = _split(b, _multiply(b, spread, response), _CHIRP_ROW, rows, 1)
    return _multiply(b, b.slice_axis(convolved, z.rank - 2, 0, length), chirp)


def _transform(b: Builder, z: Value, bins: Dim, sign: int) -> Value:
    """The first `bins` of the unscaled transform of `z` [..., length, 1 or 2]."""
    length = z.shape[-2]
    if dims.at_least(_LONGEST_DIRECT, length):
        return _direct(b, z, bins, sign)
    divisors = range(math.isqrt(length), 1, -1) if isinstance(length, int) else ()
    first = next((divisor for divisor in divisors if length % divisor == 0), None)
    whole = _split(b, z, first, length // first, sign) if first else _chirp(b, z, sign)
    return b.slice_axis(whole, z.rank - 2, 0, bins)


def _expect_signal(op: Op) -> None:
    x = op.operands[0]
    common_dtype(op.operands, FLOATS)
    expect(
        x.rank > 1 and x.shape[-1] in (1, 2), f"the last axis of {x.type} must have 1 or 2 parts"
    )


def _dft_type(op: Op) -> TensorType:
    (x,) = op.operands
    _expect_signal(op)
    expect_axes([op.axis], x.rank - 1)
    expect(not dims.at_least(0, op.length), "the length must be positive")
    shape = [*x.shape[:-1], 1 if op.onesided and op.inverse else 2]
    shape[op.axis] = op.length // 2 + 1 if op.onesided and not op.inverse else op.length
    return TensorType(x.dtype, tuple(shape))


@composite(_dft_type)
def dft(op: Op, b: Builder) -> Value:
    """Of `length` samples along `axis`. A `onesided` spectrum is half of a real signal's."""
    z = b.widen(op.operands[0])
    axis, real_result = z.rank - 2, op.inverse and op.onesided
    z = b.move_axis(z, op.axis, axis)
    if real_result:
        # Each bin that has a mirror image stands for both.
        half = op.length // 2 + 1
        twice = b.mul(positions(b, half, I64), 2)
        alone = b.or_(b.equal(twice, 0), b.equal(twice, op.length))
        z = b.mul(_fitted(b, z, half), b.unsqueeze(b.sub(2, b.cast(alone, z.dtype)), [1]))
    z = _transform(b, _fitted(b, z, op.length), op.result.shape[op.axis], 1 if op.inverse else -1)
    if op.inverse:
        z = b.div(_parts(b, z)[0] if real_result else z, op.length)
    return b.cast(b.move_axis(z, axis, op.axis), op.result.dtype)


def _stft_type(op: Op) -> TensorType:
    x, window = op.operands
    _expect_signal(op)
    expect((x.rank, window.rank) == (3, 1), f"cannot cut {x.type} into frames of {window.type}")
    expect(not dims.at_least(0, op.step), "the step must be positive")
    (length,) = window.shape
    frames = (x.shape[1] - length) // op.step + 1
    expect(not dims.at_least(-1, frames), f"a frame of {length} does not fit in {x.type}")
    return TensorType(x.dtype, (x.shape[0], frames, length // 2 + 1 if op.onesided else length, 2))


@composite(_stft_type)
def stft(op: Op, b: Builder) -> Value:
    """Of `(signal [batch, samples, parts], window)`, with a frame at every `step`."""
    x, window = map(b.widen, op.operands)
    _, frames, bins, _ = op.result.shape
    places = b.add(b.unsqueeze(b.mul(b.iota(frames), op.step), [1]), b.iota(window.shape[0]))
    framed = b.mul(b.gather(x, places, 1), b.unsqueeze(window, [1]))
    return b.cast(_transform(b, framed, bins, -1), op.result.dtype)
