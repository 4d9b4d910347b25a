"""Random graphs of fusable ops, which try the planner's every way of sharing and placing values."""

import os
import random

import pytest
from native_support import TARGETS, Native, module_of, tensor, weights

from tensorkiln import ops
from tensorkiln.ir import dims
from tensorkiln.ir.types import I64

SEEDS = int(os.environ.get("TEST_GRAPHS", "60"))
SIZES = [1, 1, 2, 3, 4, 6, 9, 20, "n", "m"]


def binary(b, rng, x, others):
    fitting = [
        y
        for y in others
        if y.rank == x.rank
        and all(p == q or 1 in (p, q) for p, q in zip(x.shape, y.shape, strict=True))
    ]
    return rng.choice([b.add, b.sub, b.mul, b.maximum])(x, rng.choice(fitting))


def reduce(b, rng, x, others):
    axes = [axis for axis in range(x.rank) if rng.random() < 0.4] or [x.rank - 1]
    return b.tanh(b.mul(b.reduce("sum", x, axes, keepdims=rng.random() < 0.7), 0.1))


def normalise(b, rng, x, others):
    return b.mul(x, b.tanh(b.reduce("max", x, range(rng.randrange(x.rank), x.rank), keepdims=True)))


def reshape(b, rng, x, others):
    axis, shape = rng.randrange(x.rank), list(x.shape)
    if shape[axis] % 2 == 0 and x.rank < 5:
        shape[axis : axis + 1] = rng.sample([2, shape[axis] // 2], 2)
    elif rng.random() < 0.3:
        rng.shuffle(shape)
    else:
        shape[axis : axis + 2] = [dims.product(shape[axis : axis + 2])]
    return b.reshape(x, shape)


def slice_(b, rng, x, others):
    axis, step = rng.randrange(x.rank), rng.choice([1, 1, 2, 3, 7])
    if rng.random() < 0.3:
        return b.flip(x, axis)
    start = dims.minimum(rng.randrange(2), x.shape[axis])
    return b.slice_axis(x, axis, start, dims.ceil_div(x.shape[axis] - start, step), step)


def concat(b, rng, x, others):
    axis = rng.randrange(x.rank)

    def rest(y):
        return y.rank, y.shape[:axis], y.shape[axis + 1 :]

    return b.concat(
        [x, *rng.choices([y for y in others if rest(y) == rest(x)], k=rng.randint(1, 2))], axis
    )


def matmul(b, rng, x, others):
    if x.rank < 2 or not isinstance(x.shape[-1], int) or rng.random() < 0.2:
        return b.tanh(b.mul(b.matmul(x, b.swap_axes(x, x.rank - 1, max(x.rank - 2, 0))), 0.1))
    return b.matmul(x, b.mul(weights(b, x.shape[-1], rng.choice([1, 4, 20])), 0.2))


def conv(b, rng, x, others):
    if x.rank < 3 or not isinstance(x.shape[-1], int) or x.shape[-1] == 0:
        return x
    channels, spatial, window = x.shape[-1], x.rank - 2, rng.choice([1, 3])
    groups = rng.choice([1, channels])
    shape = (
        channels if groups > 1 else rng.choice([2, 9, 20]),
        channels // groups,
        *[window] * spatial,
    )
    pads, strides = [(window // 2,) * 2] * spatial, [rng.choice([1, 1, 2])] * spatial
    return b.conv(
        x,
        b.mul(weights(b, *shape), 0.2),
        pads=pads,
        strides=strides,
        groups=groups,
        channels_last=True,
    )


def scatter(b, rng, x, others):
    if not dims.at_least(x.shape[0], 1):
        return x
    updates = b.tanh(b.slice_axis(x, 0, 0, 1))
    index = b.cast(b.less(b.reduce("sum", others[0], range(others[0].rank)), 1e9), I64)
    return b.scatter_nd(x, b.reshape(b.neg(index), (1, 1)), updates, rng.choice(["replace", "sum"]))


def loop(b, rng, x, others):
    def body(step, carried):
        row = rng.choice([reduce, slice_, concat])(b, rng, carried, [*others, carried])
        return [b.tanh(b.add(carried, x)), row]

    return rng.choice(b.scan(rng.randint(1, 3), [x], body))


STEPS = [
    *[binary, reduce, normalise, reshape, slice_, concat, matmul, conv] * 2,
    scatter,
    loop,
    lambda b, rng, x, others: b.tanh(x),
    lambda b, rng, x, others: b.transpose(x, rng.sample(range(x.rank), x.rank)),
    lambda b, rng, x, others: b.transpose(x, rng.sample(range(x.rank), x.rank)),
    lambda b, rng, x, others: b.pad(
        x, [(rng.randrange(2), rng.randrange(3)) for _ in x.shape], 0.5
    ),
    lambda b, rng, x, others: b.broadcast(x, [3 if size == 1 else size for size in x.shape]),
    lambda b, rng, x, others: b.gather(x, b.sub(-1, b.iota(x.shape[-1])), x.rank - 1),
    lambda b, rng, x, others: b.emit(ops.cumulative, x, combine="max", axis=rng.randrange(x.rank)),
]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_native_code_agrees_with_the_interpreter(seed):
    rng = random.Random(seed)
    sizes = {dims.Symbol("n"): 11, dims.Symbol("m"): 18}

    def build(b, *values):
        values = list(values)
        for _ in range(rng.randint(3, 12)):
            x = rng.choice(values[-3:])
            x = b.reshape(x, x.shape or [1])
            y = rng.choice(STEPS)(b, rng, x, [*values, x])
            if dims.evaluate(y.size, sizes) < 200_000:
                values.append(y)
        return [values[-1], *rng.choices(values, k=rng.randrange(3))]

    shape = rng.choices(SIZES, k=rng.randint(1, 4))
    module = module_of(build, tensor(*shape), tensor(*shape))
    program = Native(
        module,
        rng.choice(list(TARGETS)),
        rng.randint(1, 3),
        lowered=rng.random() < 0.3 or any(op.kind is ops.conv for op in module.body.walk()),
    )
    for n, m in [(11, 18), (1, 2), (0, 5)]:
        program.check(n=n, m=m, tolerance=2e-4)
