"""Complex numbers, as pairs of real tensors, and Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tensorkiln import ops
from tensorkiln.formats.common.context import Complex
from tensorkiln.formats.stablehlo.importer import COMPLEX_RULES, Function, Importer, reads
from tensorkiln.formats.stablehlo.rules.elementwise import atan2
from tensorkiln.formats.stablehlo.rules.reductions import combiner
from tensorkiln.formats.stablehlo.source import Node
from tensorkiln.ir import Value


def on_complex(*names: str) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        COMPLEX_RULES.update(dict.fromkeys(names, function))
        return function

    return enter


def _parts(b: Importer, z: Value | Complex) -> Complex:
    return z if isinstance(z, Complex) else Complex(z, b.stretch(b.constant(0, z.dtype), z.shape))


@reads("complex", form="anything")
def complex_(node: Node, b: Importer, real: Value, imaginary: Value) -> Complex:
    return Complex(real, b.conform(imaginary, real.shape))


@reads("real", "imag", form="anything")
def part(node: Node, b: Importer, z: Value | Complex) -> Value:
    return _parts(b, z)[node.name == "imag"]


@reads("chlo.conj", form="anything")
def conjugate(node: Node, b: Importer, z: Value | Complex) -> Value | Complex:
    return Complex(z.real, b.neg(z.imaginary)) if isinstance(z, Complex) else z


@on_complex("add", "subtract", "negate", "select")
def linear(node: Node, b: Importer, *operands: Any) -> list[Any]:
    return b.on_parts(node, *operands)


@on_complex("reduce")
def total(node: Node, b: Importer, z: Complex, start: Complex, *more: Any) -> Complex:
    if more or combiner(node.blocks[0]) != "sum":
        raise b.unsupported("the only reduction of complex numbers is their sum")
    sums = (b.reduce("sum", b.cast(x, node.dtype), node["dimensions"]) for x in z)
    return Complex(*map(b.add, sums, (b.cast(x, node.dtype) for x in start)))


@on_complex("multiply", "dot", "dot_general", "convolution")
def bilinear(node: Node, b: Importer, z: Value | Complex, w: Value | Complex) -> Complex:
    ac, ad, bc, bd = (b.on_reals(node, x, y)[0] for x in _parts(b, z) for y in _parts(b, w))
    return Complex(b.sub(ac, bd), b.add(ad, bc))


@on_complex("divide")
def divide(node: Node, b: Importer, z: Complex, w: Complex) -> Complex:
    size = magnitude(node, b, w)
    # The direction of `w`, which a size of zero or infinity would make NaN.
    c, s = (b.select(b.equal(b.abs(x), size), b.apply(ops.sign, x), b.div(x, size)) for x in w)
    (p, q), c = z, b.select(b.equal(size, 0), b.apply(ops.sign, b.div(1, w.real)), c)
    parts = b.add(b.mul(p, c), b.mul(q, s)), b.sub(b.mul(q, c), b.mul(p, s))
    return Complex(*(b.div(x, size) for x in parts))


@on_complex("convert")
def convert(node: Node, b: Importer, z: Value | Complex) -> Value | Complex:
    result = Complex(*(b.cast(x, node.dtype) for x in _parts(b, z)))
    return result if node.types[0].is_complex else result.real


@on_complex("compare")
def compare(node: Node, b: Importer, z: Complex, w: Complex) -> Value:
    if node["comparison_direction"] not in ("EQ", "NE"):
        raise b.unsupported("complex numbers have no order")
    equal = b.and_(*map(b.equal, z, w))
    return equal if node["comparison_direction"] == "EQ" else b.not_(equal)


@on_complex("abs")
def magnitude(node: Node, b: Importer, z: Complex) -> Value:
    """Without squaring the larger part, which could overflow."""
    sizes = [b.abs(x) for x in z]
    small, large = b.minimum(*sizes), b.maximum(*sizes)
    ratio = b.select(b.equal(small, large), 1, b.div(small, large))
    result = b.mul(large, b.sqrt(b.add(b.mul(ratio, ratio), 1)))
    return b.select(b.or_(*(b.equal(x, math.inf) for x in sizes)), math.inf, result)


@on_complex("exponential")
def exponential(node: Node, b: Importer, z: Complex) -> Complex:
    """A part may be finite though the magnitude overflows: its root is then used twice."""
    size, root = b.exp(z.real), b.exp(b.mul(z.real, 0.5))
    real, imaginary = (
        b.select(b.equal(size, math.inf), b.mul(b.mul(root, x), root), b.mul(size, x))
        for x in (b.apply(kind, z.imaginary) for kind in (ops.cos, ops.sin))
    )
    return Complex(real, b.select(b.equal(z.imaginary, 0), z.imaginary, imaginary))


@on_complex("log")
def log(node: Node, b: Importer, z: Complex) -> Complex:
    return Complex(b.log(magnitude(node, b, z)), atan2(node, b, z.imaginary, z.real))


@reads("fft", form="anything")
def fft(node: Node, b: Importer, z: Value | Complex) -> Value | Complex:
    kind, lengths = node["fft_type"], node["fft_length"]
    parts = list(z) if isinstance(z, Complex) else [z]
    rank, inverse = parts[0].rank, kind.startswith("I")
    x = b.stack(parts, rank)
    # A real signal's transform along the last axis comes first, and its inverse last.
    for axis, length in list(enumerate(lengths, rank - len(lengths)))[:: 1 if inverse else -1]:
        onesided = kind.endswith("RFFT") and axis == rank - 1
        x = b.emit(ops.dft, x, axis=axis, length=length, inverse=inverse, onesided=onesided)
    parts = [b.squeeze(b.slice_axis(x, rank, i, 1), [rank]) for i in range(1 + (kind != "IRFFT"))]
    return parts[0] if kind == "IRFFT" else Complex(*parts)
