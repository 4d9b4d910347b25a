"""Fourier transforms, and what usually surrounds them. A complex tensor has a last axis of two."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from tensorkiln import ops
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.torch import tensors
from tensorkiln.formats.torch.call import (
    COMPLEX_RULES,
    RULES,
    Call,
    converted,
    example,
    number,
    reads,
)
from tensorkiln.formats.torch.rules import creation, views
from tensorkiln.ir import Dim, Value
from tensorkiln.ops import Builder

handles = functools.partial(reads, table=COMPLEX_RULES)
handles("view_as_real", "view_as_complex", "alias", "clone")(views.same)
handles("detach")(views.detach)
handles("sym_size.int")(views.size_of)
handles("_assert_tensor_metadata")(creation.settled_by_tracing)


def _parts(b: Builder, z: Value) -> list[Value]:
    return [b.squeeze(b.slice_axis(z, z.rank - 1, part, 1), [z.rank - 1]) for part in (0, 1)]


def _joined(b: Builder, *parts: Value) -> Value:
    shape = b.broadcast_shape(*(x.shape for x in parts))
    return b.stack([b.broadcast(x, shape) for x in parts], len(shape))


def _operands(call: Call, b: Builder, *operands: Any) -> list[Value]:
    """The real and imaginary parts of each."""
    dtype, parts = tensors.to_dtype(call.result.dtype.to_real()), []
    for x, traced in zip(operands, map(example, call.node.args), strict=False):
        if isinstance(traced, torch.Tensor) and traced.is_complex():
            parts += _parts(b, b.cast(x, dtype))
        else:
            pair = (x.real, x.imag) if isinstance(x, complex) else (x, 0)
            parts += [converted(b, part, dtype) for part in pair]
    return parts


@handles("complex")
def from_parts(call: Call, b: Builder, real: Value, imaginary: Value) -> Value:
    return _joined(b, real, imaginary)


@handles("_to_copy")
def convert(call: Call, b: Builder, z: Value, *_: Any) -> Value:
    if not call.result.is_complex():
        raise UnsupportedError("the imaginary part is dropped")
    return _joined(b, *_operands(call, b, z))


@handles("polar")
def polar(call: Call, b: Builder, length: Value, angle: Value) -> Value:
    return _joined(b, *(b.mul(length, b.apply(kind, angle)) for kind in (ops.cos, ops.sin)))


@handles("abs")
def magnitude(call: Call, b: Builder, z: Value) -> Value:
    return b.sqrt(b.reduce("sum", b.mul(z, z), [z.rank - 1]))


@handles("mul")
def multiply(call: Call, b: Builder, z: Any, w: Any) -> Value:
    p, q, r, s = _operands(call, b, z, w)
    return _joined(b, b.sub(b.mul(p, r), b.mul(q, s)), b.add(b.mul(p, s), b.mul(q, r)))


@handles("add", "sub")
def add(call: Call, b: Builder, z: Any, w: Any, alpha: Any) -> Value:
    p, q, r, s = _operands(call, b, z, w)
    factor = number(alpha) if call.name == "add" else -number(alpha)
    return _joined(b, b.add(p, b.mul(r, factor)), b.add(q, b.mul(s, factor)))


@handles("view.default", "_unsafe_view")
def view(call: Call, b: Builder, z: Value, shape: Sequence[Dim]) -> Value:
    return views.view(call, b, z, [*shape, 2])


@handles("permute", "transpose.int", "unsqueeze", "squeeze", "slice.Tensor", "select.int", "expand")
def part_by_part(call: Call, b: Builder, z: Value, *options: Any) -> Value:
    rule = RULES.get(call.name) or RULES[call.node.target.__name__]
    return _joined(b, *(rule(call, b, part, *options) for part in _parts(b, z)))


@handles("_fft_r2c", "_fft_c2r", "_fft_c2c")
def fourier(
    call: Call, b: Builder, z: Value, axes: Sequence[int], scaling: int, option: Any
) -> Value:
    """`option` is whether to keep one side, the length of a real result, or the direction."""
    kind = call.name[-3:]
    z = b.unsqueeze(z, [z.rank]) if kind == "r2c" else z
    inverse = kind == "c2r" or (kind == "c2c" and not option)
    count: Dim = 1
    for axis in axes if inverse else axes[::-1]:
        half = axis == axes[-1] and (kind == "c2r" or (kind == "r2c" and option))
        length = option if half and inverse else z.shape[axis]
        z = b.emit(ops.dft, z, axis=axis, length=length, inverse=inverse, onesided=bool(half))
        count *= length
    # `scaling` counts divisions by the root of the length. An inverse `dft` has made two.
    if exponent := inverse - scaling / 2:
        z = b.mul(z, b.pow(b.tensor(count, z.dtype), exponent))
    return b.squeeze(z, [z.rank - 1]) if kind == "c2r" else z
