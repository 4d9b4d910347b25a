"""Reductions, products, windows and recurrences."""

import numpy as np
from fuzz.maker import step

from tensorkiln import ops
from tensorkiln.errors import ShapeError
from tensorkiln.ir import dims
from tensorkiln.ir.types import BOOL, F32, FLOATS, I8, U8
from tensorkiln.ops import resizing


@step(4)
def reduce(g, b, x):
    axes, keepdims, combine = g.axes(x), g.chance(0.6), g.combiner(x)
    if x.dtype in FLOATS and g.chance(0.3):
        return b.mean(x, axes, keepdims=keepdims)
    x = g.tamed(x) if combine == "prod" else x
    y = b.reduce(combine, x, axes, keepdims=keepdims)
    if keepdims and x.dtype in FLOATS and g.chance(0.5):
        return g.among(b.mul, b.sub)(x, b.tanh(y))
    return y


@step(1)
def cumulative(g, b, x):
    return b.emit(ops.cumulative, g.tamed(x), combine=g.combiner(x), axis=g.axis(x))


@step(4)
def normalise(g, b, x):
    x = g.floats(x)
    axes, epsilon = g.axes(x), g.among(0.5, 1e-5)
    along = g.among(axes, None, [min(1, x.rank - 1)])
    scale, bias, mean, variance = (g.parameter(x, low, along) for low in (-1, -1, -1, 0.5))
    window = {"size": g.among(2, 3, 5), "alpha": 0.5, "beta": 0.75, "bias": 1.0}
    return g.among(
        *[lambda: b.softmax(x, axes)] * 2,
        lambda: b.emit(ops.log_softmax, x, axes=axes),
        *[lambda: b.emit(ops.layer_norm, x, scale, bias, axes=axes, epsilon=epsilon)] * 2,
        lambda: b.emit(ops.rms_norm, x, scale, axes=axes, epsilon=epsilon),
        *[lambda: b.emit(ops.batch_norm, x, scale, bias, mean, variance, epsilon=epsilon)] * 2,
        lambda: b.emit(ops.response_norm, x, axis=axes[0], **window),
    )()


def _layer_weights(g, b, shape, dtype, depth, axis, quantize):
    """`axis` is that of the features, and `depth` the length of each sum."""
    if not quantize:
        reach = 1.5 / max(depth, 1) ** 0.5
        return g.weights(shape, dtype, -reach, reach)
    levels = np.random.default_rng(g.getrandbits(32)).integers(-127, 128, shape).astype(I8)
    step = 0.01 / max(depth, 1) ** 0.5
    along = g.among((), [size if i == axis else 1 for i, size in enumerate(shape)])
    scale, zero = g.weights(along, F32, step, 2 * step), b.constant(np.zeros(along, I8))
    return b.emit(ops.dequantize, b.constant(levels), scale, zero)


@step(4)
def matmul(g, b, x, quantize=False):
    x, depth = g.numbers(x), x.shape[-1]
    if not isinstance(depth, int) or g.chance(0.2):
        y = g.tamed(x)
        product = b.matmul(y, b.swap_axes(y, x.rank - 1, max(x.rank - 2, 0)))
        return product if g.is_small(product) else None
    if x.dtype in (I8, U8) and x.rank > 1 and g.chance(0.7):
        y = g.weights([depth, 5], g.among(I8, U8))
        return b.emit(ops.integer_matmul, x, y, *(g.weights((), z.dtype) for z in (x, y)))
    width = g.among(1, 4, 4, 20, 67)
    results = []
    for _ in range(g.among(1, 1, 2)):
        y = b.matmul(x, _layer_weights(g, b, [depth, width], x.dtype, depth, 1, quantize))
        results.append(b.add(y, g.weights([width], x.dtype)) if g.chance(0.5) else y)
    return results[0] if len(results) == 1 else b.mul(g.tamed(results[0]), results[1])


@step(2)
def attention(g, b, x):
    if x.rank < 2:
        return None
    x, rows = g.floats(x), x.rank - 2
    q = b.tanh(b.slice_axis(x, rows, 0, dims.minimum(g.among(1, 3, 999, 999), x.shape[rows])))
    k = b.tanh(b.flip(x, rows))
    queries, keys = (b.along(b.iota(y.shape[rows]), rows + i, x.rank) for i, y in enumerate((q, k)))
    if not g.is_small(b.less(queries, keys)) or not g.is_small(b.matmul(q, _turned(b, k))):
        return None
    by_key = _turned(b, b.reduce("sum", k, [x.rank - 1], keepdims=True))
    masks = g.sample([b.less_equal(keys, queries), b.less(by_key, 1), by_key], g.among(0, 1, 1, 2))
    options = {"scale": 0.5, "fill": g.among(-np.inf, -1e4), "nan_to_zero": g.chance(0.3)}
    if g.chance(0.6):
        return b.emit(ops.attention, q, k, x, *masks, **options)
    scores = b.mul(b.matmul(q, _turned(b, k)), 0.5)
    for mask in masks:
        scores = b.select(mask, scores, -1e4) if mask.dtype == BOOL else b.add(scores, mask)
    return b.matmul(b.softmax(scores, [x.rank - 1]), x)


def _turned(b, x):
    return b.swap_axes(x, x.rank - 2, x.rank - 1)


def _windows(g, count):
    """Half of the time the usual square window, with the pads that keep the size."""
    if g.chance(0.5):
        k, stride = g.among(1, 3, 3, 5), g.among(1, 1, 2)
        return [k] * count, [stride] * count, [1] * count, [(k // 2, k // 2)] * count
    window = [g.among(1, 2, 3, 4) for _ in range(count)]
    strides, dilations = ([g.among(1, 1, 1, 2, 3) for _ in window] for _ in range(2))
    return window, strides, dilations, [(g.randrange(k), g.randrange(k)) for k in window]


def _if_it_fits(make):
    try:
        return make()
    except ShapeError as error:
        if "does not fit in" in str(error) or "the pads exceed" in str(error):
            return None
        raise


@step(7)
def conv(g, b, x, quantize=False):
    last = g.chance(0.4)
    channels = x.shape[-1 if last else 1] if 3 <= x.rank <= 5 else 0
    if not isinstance(channels, int) or not 0 < channels < 100:
        return None
    x = g.numbers(x) if g.chance(0.2) else g.floats(x)
    window, strides, dilations, pads = _windows(g, x.rank - 2)
    groups = g.among(1, 1, 1, channels, channels, 2 if channels % 2 == 0 else 1)
    each = g.among(1, 1, 2) if groups == channels > 1 else g.among(1, 2, 9, 20, 32)
    options = {"strides": strides, "dilations": dilations, "pads": pads, "groups": groups}
    options["channels_last"] = last
    kind, shape = ops.conv, [groups * each, channels // groups, *window]
    if not quantize and g.chance(0.2):
        kind, shape = ops.conv_transpose, [channels, each, *window]
    depth = dims.product([channels // groups, *window])
    filters = _layer_weights(g, b, shape, x.dtype, depth, 0, quantize)
    y = _if_it_fits(lambda: b.windowed(kind, x, filters, **options))
    if y is None or g.chance(0.5):
        return y
    return b.add(y, g.parameter(y, axes=[y.rank - 1 if last else 1]))


@step(3)
def pool(g, b, x):
    first = g.among(1, 2, 2) if x.rank > 2 and g.chance(0.8) else g.axis(x)
    count = x.rank - 2 if first in (1, 2) and x.rank > 2 else 1
    count = min(count, x.rank - first, 3)
    parts = zip(_windows(g, count), (1, 1, 1, (0, 0)), strict=True)
    whole = [[*[idle] * first, *own, *[idle] * (x.rank - first - count)] for own, idle in parts]
    options = dict(zip(("window", "strides", "dilations", "pads"), whole, strict=True))
    if x.dtype in FLOATS and g.chance(0.5):
        counted = g.among(options["pads"], [(0, 0)] * x.rank)
        return _if_it_fits(lambda: b.windowed(ops.average_pool, x, counted=counted, **options))
    combine = g.among("max", g.combiner(x))
    x = g.tamed(x) if combine == "prod" else x
    return _if_it_fits(lambda: b.reduce_window(combine, x, **options))


@step(1)
def resize(g, b, x):
    axes = g.among(range(2, x.rank), range(1, x.rank - 1), [g.axis(x)])
    x = g.filled(g.floats(x), axes)
    change = g.among(lambda n: 2 * n, lambda n: 2 * n, lambda n: dims.ceil_div(n, 2), lambda n: 5)
    shape = [change(size) if axis in axes else size for axis, size in enumerate(x.shape)]
    method = resizing.Method(
        g.choice(sorted(resizing.SUPPORT)),
        g.among("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"),
        g.choice(sorted(resizing.ROUNDINGS)),
    )
    unset = [None] * x.rank
    return b.emit(ops.resize, x, shape=shape, scales=unset, crops=unset, **method._asdict())


@step(1)
def grid_sample(g, b, x):
    if x.rank != 4:
        return None
    x = g.filled(g.floats(x), range(1, 4))
    grid = b.mul(b.tanh(b.slice(x, [0] * 4, [x.shape[0], 1, 1, 1])), 0.3)
    grid = b.add(grid, g.weights([1, 3, g.among(1, 4), 2], x.dtype, -1.2, 1.2))
    return b.emit(
        ops.grid_sample,
        x,
        grid,
        mode=g.choice(sorted(resizing.SUPPORT)),
        padding=g.choice(ops.sampling.PADDINGS),
        align_corners=g.chance(0.5),
        channels_last=g.chance(0.3),
    )


@step(1)
def dft(g, b, x):
    axis = g.axis(x)
    z = b.unsqueeze(g.filled(g.floats(x), [axis]), [x.rank])
    inverse, onesided = g.chance(0.4), g.chance(0.4)
    if inverse or (not onesided and g.chance(0.5)):
        z = b.concat([z, b.tanh(z)], x.rank)
    length = g.among(z.shape[axis], z.shape[axis], 4, 7)
    return b.emit(ops.dft, z, axis=axis, length=length, inverse=inverse, onesided=onesided)


@step(1)
def recurrent(g, b, x):
    if x.rank != 3 or not isinstance(x.shape[2], int):
        return None
    x, hidden = g.floats(x), g.among(1, 3, 8)
    direction = g.choice(sorted(ops.recurrent.DIRECTIONS))
    ways = len(ops.recurrent.DIRECTIONS[direction])
    kind, gates, states, functions, options = g.among(
        (ops.rnn, 1, 1, ["Tanh"], {}),
        (ops.gru, 3, 1, ["Sigmoid", "Tanh"], {"linear_before_reset": g.chance(0.5)}),
        (ops.lstm, 4, 2, ["Sigmoid", "Tanh", "Tanh"], {"input_forget": False, "peepholes": False}),
    )
    width = gates * hidden
    shapes = [(ways, width, x.shape[2]), (ways, width, hidden), (ways, 2 * width)]
    operands = [g.weights(shape, x.dtype, -0.4, 0.4) for shape in shapes]
    operands += [b.full([ways, x.shape[1], hidden], 0.25, x.dtype)] * states
    options |= {"direction": direction, "ragged": False, "clip": None}
    activations = [(name, 0.0, 0.0) for name in functions * ways]
    return g.choice(b.emit_all(kind, x, *operands, activations=activations, **options))
