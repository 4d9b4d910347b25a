"""Quantized layers against sums in int64, on every form of integer kernel."""

import dataclasses

import numpy as np
import pytest
from native_support import TARGETS, native, tensor

from tensorkiln import ops
from tensorkiln.backends.cpu import layers
from tensorkiln.backends.cpu.target import host_target
from tensorkiln.interpret import Interpreter
from tensorkiln.ir.types import F16, F32, I8, I16, I32, U8


def without_dot_products(target, **changes):
    return dataclasses.replace(target, **{"byte_products": False, "byte_pairs": False} | changes)


# Where the processor lacks an instruction, its portable twin runs.
FORMS = {
    "host": host_target(),
    "pairs": without_dot_products(TARGETS["avx2"]),
    "wide pairs": without_dot_products(TARGETS["avx512"]),
    "byte pairs": without_dot_products(TARGETS["avx2"], byte_pairs=True),
    "bytes": dataclasses.replace(TARGETS["neon"], byte_products=True),
    "scalar": without_dot_products(host_target(), vector_bytes=4, registers=12),
}
on_every_form = pytest.mark.parametrize("target", FORMS.values(), ids=FORMS)


def levels(shape, dtype, seed=0, extreme=False):
    rng, limits = np.random.default_rng(seed), np.iinfo(dtype)
    if extreme:
        return rng.choice([limits.min, limits.max], shape).astype(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def integer_conv(filters, x_zero, filters_zero, **attrs):
    def build(b, x):
        geometry = {"strides": (1, 1), "dilations": (1, 1), "pads": ((1, 1), (1, 1)), "groups": 1}
        zeros = b.constant(x_zero, x.dtype), b.constant(filters_zero, filters.dtype)
        operands = (x, b.constant(filters), *zeros)
        return b.emit(ops.integer_conv, *operands, channels_last=True, **(geometry | attrs))

    return build


CONVOLUTIONS = {
    "stem": ((1, 13, 14, 3), (10, 3, 7, 7), {"strides": (2, 2), "pads": ((3, 3), (3, 2))}),
    "one channel": ((2, 9, 7, 1), (9, 1, 4, 3), {}),
    "dilated": ((1, 9, 9, 5), (17, 5, 3, 3), {"dilations": (2, 2)}),
    "pointwise": ((1, 5, 7, 34), (37, 34, 1, 1), {"pads": ((0, 0), (0, 0))}),
    "winograd": ((1, 14, 15, 33), (20, 33, 3, 3), {}),
    "grouped": ((1, 6, 6, 12), (16, 6, 3, 3), {"groups": 2}),
    "oddly grouped": ((1, 6, 6, 6), (4, 3, 3, 3), {"groups": 2}),
    "depthwise": ((1, 9, 10, 19), (19, 1, 3, 3), {"groups": 19, "strides": (2, 1)}),
    "multiplied": ((1, 5, 5, 3), (6, 1, 3, 3), {"groups": 3}),
}


@on_every_form
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_are_exact(name, target):
    shape, window, attrs = CONVOLUTIONS[name]
    build = integer_conv(levels(window, I8, 1), -77, 0, **attrs)
    native(build, tensor(*shape, dtype=I8), target=target).check(levels(shape, I8))


@on_every_form
def test_unsigned_filters_with_a_zero_point(target):
    build = integer_conv(levels((12, 8, 3, 3), U8, 1), 3, 201)
    native(build, tensor(1, 8, 8, 8, dtype=U8), target=target).check(levels((1, 8, 8, 8), U8))


@pytest.mark.parametrize(("channels", "kind"), [(32, "winograd4"), (256, "winograd2")])
def test_winograd_is_exact_at_the_largest_sums(channels, kind):
    filters = levels((64, channels, 3, 3), I8, 1, extreme=True)
    filters[0], filters[1] = 127, -128
    shape = (1, 16, 16, channels)
    program = native(integer_conv(filters, 0, 0), tensor(*shape, dtype=U8), target=FORMS["pairs"])
    assert kind in program.kinds
    program.check(np.full(shape, 255, U8)).check(levels(shape, U8, extreme=True))


@on_every_form
@pytest.mark.parametrize(("rows", "depth"), [(1, 7), (40, 130), ("n", 4200)])
def test_products_do_not_saturate(rows, depth, target):
    matrix = levels((depth, 21), I8, 1, extreme=True)
    matrix[:, 0] = -128

    def build(b, x, zero):
        return b.emit(ops.integer_matmul, x, b.constant(matrix), zero, b.constant(0, I8))

    types = tensor(rows, depth, dtype=U8), tensor(rows, 1, dtype=U8)
    program = native(build, *types, target=target, threads=2)
    for count in (1, 19) if rows == "n" else (rows,):
        x, zero = levels((count, depth), U8, extreme=True), levels((count, 1), U8)
        x[0], zero[0] = 255, 0
        (sums,) = program(x, zero)
        np.testing.assert_array_equal(sums, (x.astype(np.int64) - zero) @ matrix)


def mostly_small(shape):
    """Weights of which a few neighbours are as large as can be."""
    rng = np.random.default_rng(2)
    large = rng.choice([-128, 127], shape) * (rng.random(shape) < 0.06)
    return np.where(large, large, rng.integers(0, 2, shape)).astype(I8)


@pytest.mark.parametrize("target", [TARGETS["neon"], TARGETS["avx2"], TARGETS["avx512"]])
@pytest.mark.parametrize(
    ("shape", "window", "attrs"),
    [
        ((1, 5, 7, 64), (37, 64, 1, 1), {}),
        ((2, 9, 8, 24), (20, 24, 3, 3), {"strides": (2, 2), "dilations": (1, 2)}),
        ((1, 6, 6, 32), (48, 16, 3, 2), {"groups": 2}),
        ((1, 2, 3, 16384), (33, 16384, 1, 1), {}),
    ],
)
def test_pairs_of_bytes_that_would_saturate_get_their_own_steps(shape, window, attrs, target):
    target = without_dot_products(target, byte_pairs=True)
    build = integer_conv(mostly_small(window), 9, 0, **attrs)
    program = native(build, tensor(*shape, dtype=U8), target=target)
    (conv,) = (op for op in program.lowered.body.ops if op.kind is layers.narrow_conv)
    assert conv.operands[0].dtype == U8
    program.check(np.full(shape, 255, U8)).check(levels(shape, U8))


class Network:
    """Builds layers as `quantize` leaves them."""

    def __init__(self, b, dtype):
        self.b, self.dtype, self.rng = b, dtype, np.random.default_rng(0)

    def grid(self, x, reach, zero):
        b, wide = self.b, self.dtype == I16
        zero = 0 if wide else zero + 128 * (self.dtype == U8)
        scale = b.constant(reach / (32767 if wide else 127), F32)
        return b.emit(ops.quantize, x, scale, b.constant(zero, self.dtype))

    def real(self, q):
        return self.b.emit(ops.dequantize, q, *q.op.operands[1:])

    def conv(self, q, features, window, zero=-128, groups=1):
        b, shape = self.b, (features, q.shape[-1] // groups, window, window)
        scale = (self.rng.uniform(0.5, 1.5, features) / 70 / np.prod(shape[1:]) ** 0.5).astype(F32)
        parts = levels(shape, I8, features), scale.reshape(-1, 1, 1, 1), np.int8(0)
        filters = b.emit(ops.dequantize, *map(b.constant, parts))
        bias = self.rng.integers(-2000, 2000, features, I32), scale * q.op.operands[1].constant
        bias = b.emit(ops.dequantize, *map(b.constant, bias), b.constant(0, I32))
        pads = [(window // 2, window // 2)] * 2
        sums = b.conv(self.real(q), filters, pads=pads, groups=groups, channels_last=True)
        return self.grid(b.add(sums, bias), 3, zero)


def residual_block(b, x, dtype):
    net = Network(b, dtype)
    start = net.grid(x, 4, 5)
    wide = net.conv(net.conv(start, 48, 1), 48, 3, groups=48)
    branch = net.conv(wide, 8, 1, zero=-9)
    return net.grid(b.add(net.real(branch), net.real(start)), 2 * np.pi, 11)


@on_every_form
@pytest.mark.parametrize("dtype", [I8, U8, I16], ids=str)
def test_a_quantized_block_rounds_as_the_reference_does(dtype, target):
    program = native(lambda b, x: residual_block(b, x, dtype), tensor(1, 40, 40, 8), target=target)
    x = program.inputs()
    (got,), (wanted,) = program(*x), Interpreter().call(program.module.body, x)
    # The reference sums in floats, so a value next to a tie may round the other way.
    distance = np.abs(got.astype(I32) - wanted)
    assert distance.max() <= 1
    assert distance.mean() < (0.02 if dtype == I16 else 0.001)
    assert not any(op.kind is ops.conv for op in program.lowered.body.ops)


@on_every_form
def test_requantization_runs_in_the_layers_own_kernels(target):
    program = native(lambda b, x: residual_block(b, x, I8), tensor(1, 8, 8, 8), target=target)
    assert program.kinds == ["map", "conv", "border", "depthwise", "conv"]


@on_every_form
@pytest.mark.parametrize("dtype", [I8, U8, I16], ids=str)
def test_quantizing_rounds_ties_to_even_and_saturates(dtype, target):
    def build(b, x):
        return b.emit(ops.quantize, x, b.constant(0.5, F32), b.constant(3, dtype))

    x = np.array([*np.arange(-9, 9) / 4, 1e30, -1e30, np.inf, -np.inf, 63.75, 16383], F32)
    native(build, tensor(len(x)), target=target).check(x)


@on_every_form
def test_levels_keep_their_meaning_through_pooling_joining_and_padding(target):
    def build(b, x):
        scale, zero = b.constant(2**-5, F32), b.constant(-20, I8)
        q = b.emit(ops.quantize, x, scale, zero)
        pooled = b.reduce_window(
            "max", q, (1, 3, 3, 1), (1,) * 4, (1,) * 4, ((0, 0), (1, 1), (1, 1), (0, 0))
        )
        joined = b.pad(b.concat([pooled, b.flip(q, 1)], 3), ((0, 0), (1, 0), (0, 2), (0, 0)), 7)
        return integer_conv(levels((5, 6, 3, 3), I8), -20, 0)(b, joined), q

    native(build, tensor(1, 6, 6, 3), target=target).check()


@on_every_form
@pytest.mark.parametrize("asymmetric", [False, True])
def test_dynamic_ranges(asymmetric, target):
    def build(b, x):
        parts = levels((70, 33), I8), np.linspace(0.01, 0.02, 33, dtype=F32)[None], np.int8(0)
        matrix = b.emit(ops.dequantize, *map(b.constant, parts))
        return b.matmul(
            b.emit(ops.round_dynamically, x, first_axis=2, asymmetric=asymmetric), matrix
        )

    program = native(build, tensor(2, "n", 70), target=target).check(n=1).check(n=23)
    assert not any(op.kind is ops.matmul for op in program.lowered.body.ops)


@pytest.mark.parametrize("dtype", [I8, F16], ids=str)
def test_packed_weights_stay_packed(dtype):
    values = levels((256, 250), I8).astype(dtype)

    def build(b, x):
        if dtype == F16:
            return b.matmul(x, b.emit(ops.unpack_half, b.constant(values)))
        parts = values, np.linspace(0.01, 0.02, 250, dtype=F32)[None], np.int8(0)
        return b.matmul(x, b.emit(ops.dequantize, *map(b.constant, parts)))

    program = native(build, tensor("n", 256)).check(n=1).check(n=50)
    assert program.artifact.weights.nbytes < 1.1 * values.nbytes


@pytest.mark.parametrize("target", [*TARGETS.values(), FORMS["scalar"]])
@pytest.mark.parametrize(
    ("low", "high", "zeros", "turned"),
    [(-8, 8, 0, False), (0, 16, 8, True), (0, 16, None, True), (0, 256, None, False)],
)
def test_blocks_of_weights_stay_packed(low, high, zeros, turned, target):
    rng, dtype, (count, length, width) = np.random.default_rng(0), I8 if low else U8, (6, 32, 203)
    grid = (count, 1, width)
    parts = [rng.integers(low, high, (count, length, width), dtype), rng.random(grid, F32) / high]
    parts.append(
        rng.integers(low, high, grid, dtype) if zeros is None else np.full(grid, zeros, dtype)
    )

    def build(b, x):
        blocks = (np.moveaxis(part, 2, 0) for part in parts) if turned else parts
        real = b.emit(ops.dequantize, *map(b.constant, blocks))
        if turned:
            return b.matmul(x, b.swap_axes(b.reshape(real, [width, count * length]), 0, 1))
        return b.matmul(x, b.reshape(real, [count * length, width]))

    program = native(build, tensor(1, "n", count * length), target=target, threads=2)
    program.check(n=1).check(n=2).check(n=29)
    assert program.artifact.weights.nbytes < (1.7 if high > 16 else 1) * parts[0].size


def test_int16_levels_may_be_read_with_another_zero_point():
    def build(b, x):
        one = b.constant(1, F32)
        stored = b.emit(ops.quantize, x, one, b.constant(1000, I16))
        real = b.emit(ops.dequantize, stored, one, b.constant(0, I16))
        matrix = b.emit(ops.dequantize, b.constant(levels((4, 3), I8)), one, b.constant(0, I8))
        return [b.matmul(real, matrix), real]

    native(build, tensor(1, 4)).check(np.array([[-40000, -33000, 5, 40000]], F32))


def test_a_bias_does_not_wrap_a_sum_that_has_no_bound():
    def build(b, x):
        def real(levels):
            return b.emit(ops.dequantize, levels, b.constant(0.5, F32), b.constant(0, I32))

        sums = b.matmul(x, b.constant([[1, 0], [1, 1]], I32))
        return b.add(real(sums), real(b.constant([[1000, 2000]], I32)))

    (got,) = native(build, tensor(1, 2, dtype=I32))(np.array([[0, 2**31 - 1]], I32))
    np.testing.assert_allclose(got, [[2**30 + 500, 2**30 + 1000]], rtol=1e-6)
