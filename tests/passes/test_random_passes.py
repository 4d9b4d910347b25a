"""Every pass keeps the interpreter's answers on random graphs, NaN and empty sizes included."""

import os
import random
from functools import partial

import numpy as np
import pytest
from pass_support import assert_close, build, parse, random_inputs, run, tensor, weights

from tensorkiln import ops
from tensorkiln.ir import dims
from tensorkiln.ir.text import format_module
from tensorkiln.ir.types import BOOL, F32, F64, I64
from tensorkiln.ir.verify import verify
from tensorkiln.passes.decompose import decompose
from tensorkiln.passes.layout import assign_layout, minimise_transposes
from tensorkiln.passes.merge_products import merge_products
from tensorkiln.passes.narrow import narrow
from tensorkiln.passes.simplify import simplify
from tensorkiln.passes.simplify.equalities import use_checks_as_equalities

SEEDS = int(os.environ.get("TEST_GRAPHS", "200"))
SIZES = [1, 1, 2, 3, 4, 4, 6, 7, "n", "m"]


def parameter(b, rng, x, low=-1.0):
    shape = [s if isinstance(s, int) and rng.random() < 0.3 else 1 for s in x.shape]
    return weights(b, *shape, low=low)


def some_axes(rng, x):
    return sorted(rng.sample(range(x.rank), rng.randint(1, min(x.rank, 2))))


def binary(b, rng, x, others):
    def fits(y):
        pairs = zip(x.shape, y.shape, strict=False)
        return y.rank == x.rank and all(p == q or 1 in (p, q) for p, q in pairs)

    y = rng.choice([y for y in others if fits(y)])
    return rng.choice([b.add, b.sub, b.mul, b.maximum])(x, y)


def with_constant(b, rng, x, others):
    y = rng.choice([parameter(b, rng, x), b.full(x.shape, rng.choice([0, 1, 2]), F32), -1, 0.5])
    return rng.choice([b.add, b.sub, b.mul, b.minimum])(*rng.sample([x, y], 2))


def unary(b, rng, x, others):
    return rng.choice(
        [
            b.tanh,
            b.neg,
            lambda x: b.pow(b.tanh(x), rng.choice([1, 2, 3])),
            lambda x: b.div(x, parameter(b, rng, x, 0.5)),
            lambda x: b.cast(b.cast(x, F64), F32),
            lambda x: b.select(b.not_(b.less(x, 0)), x, b.mul(x, 0.1)),
            lambda x: b.emit(ops.gelu, x, approximate=rng.random() < 0.5),
        ]
    )(x)


def reduce(b, rng, x, others):
    axes, keep = some_axes(rng, x), rng.random() < 0.5
    if rng.random() < 0.5:
        return b.mean(x, axes, keepdims=keep)
    return b.tanh(b.reduce(rng.choice(["sum", "max"]), x, axes, keepdims=keep))


def normalise(b, rng, x, others):
    scale, bias, mean = (parameter(b, rng, x) for _ in range(3))
    variance, axes = parameter(b, rng, x, 0.5), some_axes(rng, x)
    return rng.choice(
        [
            lambda: b.softmax(x, axes),
            lambda: b.emit(ops.layer_norm, x, scale, bias, axes=axes, epsilon=0.5),
            lambda: b.emit(ops.rms_norm, x, scale, axes=axes, epsilon=0.5),
            lambda: b.emit(ops.batch_norm, x, scale, bias, mean, variance, epsilon=0.1),
            lambda: b.emit(ops.cumulative, x, combine="sum", axis=axes[0]),
        ]
    )()


def reshape(b, rng, x, others):
    axis, shape, choice = rng.randrange(x.rank), list(x.shape), rng.random()
    if choice < 0.4 and shape[axis] % 2 == 0 and x.rank < 5:
        shape[axis : axis + 1] = rng.sample([2, shape[axis] // 2], 2)
    elif choice < 0.55 and x.rank < 5:
        shape.insert(axis, 1)
    elif choice < 0.65:
        rng.shuffle(shape)
    else:
        shape[axis : axis + 2] = [dims.product(shape[axis : axis + 2])]
    return b.reshape(x, shape)


def transpose(b, rng, x, others):
    return b.transpose(x, rng.sample(range(x.rank), x.rank))


def slice_(b, rng, x, others):
    axis, step = rng.randrange(x.rank), rng.choice([1, 1, 1, 2, 3])
    size = x.shape[axis]
    if rng.random() < 0.1:
        return b.flip(x, axis)
    start = dims.minimum(rng.randrange(3), size)
    count = dims.minimum(dims.ceil_div(size - start, step), rng.choice([0, 1, 1, 2, 2, 3, 99]))
    return b.slice_axis(x, axis, start, count, step)


def indices_into(rng, size):
    if rng.random() < 0.5:
        return [rng.randrange(-size, size) for _ in range(rng.randint(1, 3))]
    return list(range(rng.randrange(size), size, rng.randint(1, 2)))


def gather(b, rng, x, others):
    axis = rng.randrange(x.rank)
    if not isinstance(size := x.shape[axis], int) or not size:
        return b.gather(x, b.iota(size), axis)
    indices = np.array(indices_into(rng, size))
    return b.gather(x, b.constant(rng.choice([indices, indices[0], indices[None]]), I64), axis)


def scatter(b, rng, x, others):
    sizes = x.shape[: rng.randint(1, 2)]
    if not all(isinstance(size, int) and size for size in sizes):
        return x
    grid = np.meshgrid(*(indices_into(rng, size) for size in sizes), indexing="ij")
    indices = b.constant(np.stack(grid, -1), I64)
    updates = b.tanh(b.gather_nd(x, indices))
    return b.scatter_nd(x, indices, updates, rng.choice(["replace", "sum", "max"]))


def concat(b, rng, x, others):
    axis = rng.randrange(x.rank)

    def rest(y):
        return y.rank, y.shape[:axis], y.shape[axis + 1 :]

    parts = rng.choices([y for y in others if rest(y) == rest(x)], k=rng.randint(1, 2))
    return b.concat([x, *parts], axis)


def pad(b, rng, x, others):
    pads = [(rng.randrange(2), rng.randrange(3)) if rng.random() < 0.4 else (0, 0) for _ in x.shape]
    return b.pad(x, pads, rng.choice([0, 0, 0.5]))


def broadcast(b, rng, x, others):
    return b.broadcast(x, [3 if size == 1 and rng.random() < 0.7 else size for size in x.shape])


def matmul(b, rng, x, others):
    if not isinstance(x.shape[-1], int):
        return x
    results = [b.matmul(x, weights(b, x.shape[-1], 4)) for _ in range(rng.randint(1, 2))]
    results = [b.add(y, weights(b, 4)) if rng.random() < 0.5 else y for y in results]
    return results[0] if len(results) == 1 else b.mul(b.tanh(results[0]), results[1])


def attention(b, rng, x, others):
    if x.rank < 2:
        return x
    q = b.tanh(x)
    mask = b.less(b.slice_axis(q, x.rank - 1, 0, 1), 0.5) if dims.at_least(x.shape[-1], 1) else None
    masks = [b.constant(True, BOOL) if mask is None else mask][: rng.randrange(2)]
    guard = rng.random() < 0.5
    return b.emit(ops.attention, q, q, x, *masks, scale=0.5, fill=-np.inf, nan_to_zero=guard)


def windowed(b, rng, x, others):
    last = rng.random() < 0.3
    channels = x.shape[-1 if last else 1] if x.rank >= 3 else 0
    if not isinstance(channels, int) or not channels:
        return x
    spatial, k = x.rank - 2, rng.choice([1, 3])
    pads, strides = [(k // 2,) * 2] * spatial, [rng.choice([1, 1, 2])] * spatial
    if rng.random() < 0.2:
        ones = [1] * x.rank
        pads = [(0, 0), (0, 0), *pads]
        return b.reduce_window("max", x, [1, 1, *[k] * spatial], [1, 1, *strides], ones, pads)
    groups = rng.choice([1, 1, channels])
    filters = weights(b, 2 * groups, channels // groups, *[k] * spatial)
    return b.conv(x, filters, pads=pads, strides=strides, groups=groups, channels_last=last)


def control(b, rng, x, others):
    def step(value):
        return b.add(b.tanh(value), b.reduce("sum", b.tanh(x), some_axes(rng, x), keepdims=True))

    if rng.random() < 0.5:
        return b.scan(rng.randrange(3), [x], lambda _, carried: [step(carried)])[0]
    with b.nested() as then:
        then.results = [step(x)]
    with b.nested() as otherwise:
        otherwise.results = [slice_(b, rng, x, others)]
    data = b.less(b.reduce("sum", others[0], range(others[0].rank)), 0)
    return b.cond(rng.choice([data, b.constant(True), b.constant(False)]), then, otherwise)[0]


STEPS = [
    *[binary, with_constant, reshape, transpose, slice_, windowed] * 3,
    *[unary, matmul, normalise] * 2,
    *[reduce, gather, scatter, concat, pad, broadcast, attention, control],
]
PASSES = [
    use_checks_as_equalities,
    simplify,
    narrow,
    minimise_transposes,
    partial(assign_layout, channels_last=True),
    merge_products,
    partial(assign_layout, channels_last=False),
    partial(decompose, keep=lambda op: False),
    simplify,
]


def random_module(rng):
    def function(b, x, y):
        values = [b.conform(y, x.shape), x]
        for _ in range(rng.randint(3, 14)):
            x = rng.choice(values[-2:])
            x = b.reshape(x, x.shape or [1])
            y = rng.choice(STEPS)(b, rng, x, [*values, x])
            if dims.evaluate(y.size, dict.fromkeys(dims.symbols(*y.shape), 5)) < 5000:
                values.append(y)
        return [values[-1], *rng.choices(values, k=rng.choice([0, 0, 1, 2]))]

    shape = rng.choices(SIZES, k=rng.randint(1, 4))
    return build(function, tensor(*shape), tensor(*("also_n" if s == "n" else s for s in shape)))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_each_pass_keeps_the_answers(seed):
    rng = random.Random(seed)
    module = random_module(rng)
    cases = [random_inputs(module, {"n": n, "also_n": n, "m": m}) for n, m in [(5, 3), (0, 1)]]
    cases.append([array.copy() for array in cases[0]])
    cases[-1][0].flat[rng.randrange(cases[-1][0].size)] = np.nan
    wanted = [run(module, arrays) for arrays in cases]
    for transform in PASSES:
        transform(module.body)
        verify(module)
        for arrays, answers in zip(cases, wanted, strict=True):
            assert_close(run(module, arrays), answers, 1e-4)
    text = format_module(module, full=True)
    assert format_module(parse(text), full=True) == text
    assert_close(run(parse(text), cases[0]), wanted[0], 1e-4)
