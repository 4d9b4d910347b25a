"""Tensors in GGUF's block formats, but for those that need a large codebook."""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln import ops
from tensorkiln.formats.onnx.node import Node, reads
from tensorkiln.ir import DType, Value, dims
from tensorkiln.ir.types import F16, F32, I8, I32, U8, U16, U32
from tensorkiln.ops import Builder

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class _Blocks:
    """The fields of every block at once. Each result is [blocks, count]."""

    def __init__(self, b: Builder, data: Value) -> None:
        self.b, self.data, self.count = b, data, data.shape[0]

    def bytes(self, start: int, count: int, dtype: DType = U8) -> Value:
        field = self.b.slice_axis(self.data, 1, start, count)
        return field if dtype == U8 else self.b.emit(ops.bitcast, field, dtype=dtype)

    def number(self, start: int, dtype: DType = F16) -> Value:
        b, word = self.b, U16 if dtype == F16 else U32
        total = b.cast(self.bytes(start, 1), word)
        for at in range(1, word.itemsize):
            total = b.add(total, b.mul(b.cast(self.bytes(start + at, 1), word), 256**at))
        return b.widen(b.emit(ops.bitcast, total, dtype=dtype))

    def fields(self, start: int, count: int, bits: int, run: int) -> Value:
        """In each `run` of bytes, the lowest fields of all come first, then the next lowest."""
        b, runs = self.b, self.b.reshape(self.bytes(start, count), [self.count, count // run, run])
        planes = [b.apply(ops.shift_right, runs, shift) for shift in range(0, 8, bits)]
        return b.reshape(b.and_(b.stack(planes, 2), 2**bits - 1), [self.count, count * 8 // bits])

    def joined(self, low: Value, high: Value, bits: int = 4) -> Value:
        return self.b.add(low, self.b.mul(high, 2**bits))

    def less(self, steps: Value, middle: int) -> Value:
        return self.b.sub(self.b.cast(steps, F32), middle)

    def looked_up(self, table: tuple[float, ...], steps: Value) -> Value:
        return self.b.gather(self.b.constant(table, F32), self.b.cast(steps, I32), 0)

    def times(self, scales: Value, steps: Value, offsets: Value | None = None) -> Value:
        """Each scale and offset serves an equal share of the steps."""
        b, groups = self.b, scales.shape[1]
        grouped = b.reshape(b.cast(steps, F32), [self.count, groups, steps.shape[1] // groups])
        real = b.mul(b.unsqueeze(scales, [2]), grouped)
        return b.reshape(b.add(real, b.unsqueeze(offsets, [2])) if offsets else real, steps.shape)

    def five_bits(self, start: int) -> Value:
        return self.joined(self.fields(start + 4, 16, 4, 16), self.fields(start, 4, 1, 1))

    def with_minima(self, start: int, scales: Value, minima: Value, steps: Value) -> Value:
        offsets = self.b.neg(self.times(self.number(start + 2), minima))
        return self.times(self.times(self.number(start), scales), steps, offsets)

    def six_bit_groups(self, steps: Value) -> Value:
        b, nibbles, parts = self.b, self.fields(12, 4, 4, 4), []
        for start in (4, 8):
            own = self.bytes(start, 4)
            later = self.joined(b.slice_axis(nibbles, 1, start - 4, 4), b.div(own, 64))
            parts.append(b.concat([b.and_(own, 63), later], 1))
        return self.with_minima(0, parts[0], parts[1], steps)


def _q2_k(f: _Blocks) -> Value:
    packed = f.bytes(0, 16)
    return f.with_minima(80, f.b.and_(packed, 15), f.b.div(packed, 16), f.fields(16, 64, 2, 32))


def _q3_k(f: _Blocks) -> Value:
    scales = f.less(f.joined(f.fields(96, 8, 4, 8), f.fields(104, 4, 2, 4)), 32)
    steps = f.less(f.joined(f.fields(32, 64, 2, 32), f.fields(0, 32, 1, 32), 2), 4)
    return f.times(f.times(f.number(108), scales), steps)


def _q6_k(f: _Blocks) -> Value:
    steps = f.less(f.joined(f.fields(0, 128, 4, 64), f.fields(128, 64, 2, 32)), 32)
    return f.times(f.times(f.number(208), f.bytes(192, 16, I8)), steps)


def _iq4_xs(f: _Blocks) -> Value:
    scales = f.less(f.joined(f.fields(4, 4, 4, 1), f.fields(2, 2, 2, 1)), 32)
    return f.times(f.times(f.number(0), scales), f.looked_up(_NONLINEAR, f.fields(8, 128, 4, 16)))


def _mxfp4(f: _Blocks) -> Value:
    scales = f.looked_up(tuple(2.0 ** (power - 128) for power in range(256)), f.bytes(0, 1))
    return f.times(scales, f.looked_up(_DOUBLED_FP4, f.fields(1, 16, 4, 16)))


def _nvfp4(f: _Blocks) -> Value:
    # Each scale is a float of four exponent bits and three more, halved. Its NaN counts as zero.
    halves = [(m + 8 * (e > 0)) * 2.0 ** (max(e, 1) - 11) for e in range(16) for m in range(8)]
    scales = f.looked_up((*halves[:-1], 0, *halves), f.bytes(0, 4))
    return f.times(scales, f.looked_up(_DOUBLED_FP4, f.fields(4, 32, 4, 8)))


def _tq1_0(f: _Blocks) -> Value:
    """A byte is a fraction of 256, whose digits in base three are the steps."""
    b = f.b
    shifted = [
        b.and_(b.mul(b.cast(f.bytes(start, count), I32), 3**place), 255)
        for start, count, places in ((0, 32, 5), (32, 16, 5), (48, 4, 4))
        for place in range(places)
    ]
    return f.times(f.number(52), f.less(b.div(b.mul(b.concat(shifted, 1), 3), 256), 1))


# The elements and the bytes of a block, and how to decode it.
_FORMATS: dict[str, tuple[int, int, Callable[[_Blocks], Value]]] = {
    "q4_0": (32, 18, lambda f: f.times(f.number(0), f.less(f.fields(2, 16, 4, 16), 8))),
    "q4_1": (32, 20, lambda f: f.times(f.number(0), f.fields(4, 16, 4, 16), f.number(2))),
    "q5_0": (32, 22, lambda f: f.times(f.number(0), f.less(f.five_bits(2), 16))),
    "q5_1": (32, 24, lambda f: f.times(f.number(0), f.five_bits(4), f.number(2))),
    "q8_0": (32, 34, lambda f: f.times(f.number(0), f.bytes(2, 32, I8))),
    "q8_1": (32, 36, lambda f: f.times(f.number(0), f.bytes(4, 32, I8))),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda f: f.six_bit_groups(f.fields(16, 128, 4, 32))),
    "q5_k": (
        256,
        176,
        lambda f: f.six_bit_groups(f.joined(f.fields(48, 128, 4, 32), f.fields(16, 32, 1, 32))),
    ),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda f: f.times(f.number(0, F32), f.bytes(4, 256, I8))),
    "iq4_nl": (
        32,
        18,
        lambda f: f.times(f.number(0), f.looked_up(_NONLINEAR, f.fields(2, 16, 4, 16))),
    ),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda f: f.times(f.number(64), f.less(f.fields(0, 64, 2, 32), 1))),
    "mxfp4": (32, 17, _mxfp4),
    "nvfp4": (64, 36, _nvfp4),
    "q1_0": (128, 18, lambda f: f.times(f.number(0), f.looked_up((-1, 1), f.fields(2, 16, 1, 1)))),
    "q2_0": (64, 18, lambda f: f.times(f.number(0), f.less(f.fields(2, 16, 2, 1), 1))),
}


@reads("DequantizePacked")
def dequantize_packed(node: Node, b: Builder, x: Value) -> Value:
    family, _, name = node.attr("format").partition(":")
    if family != "gguf" or name not in _FORMATS:
        known = ", ".join(_FORMATS)
        raise node.unsupported(f"the format {node.attr('format')} is not one of gguf's {known}")
    (elements, size, decode), shape = _FORMATS[name], node.attr("shape")
    if x.dtype != U8 or shape[-1] % elements:
        raise node.error(f"needs bytes, and a last size that is a multiple of {elements}")
    blocks = _Blocks(b, b.reshape(x, [dims.product(shape) // elements, size]))
    return b.cast(b.reshape(decode(blocks), shape), node.dtype("output_dtype", F32))
