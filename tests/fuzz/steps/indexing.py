"""Gathers, scatters and selections."""

import numpy as np
from fuzz.maker import step

from tensorkiln import ops
from tensorkiln.ir import dims
from tensorkiln.ir.types import I64


@step(3)
def gather(g, b, x):
    axis = g.axis(x)
    if g.chance(0.3):
        order = b.iota(x.shape[axis])
        return b.gather(x, g.among(order, b.sub(-1, order)), axis)
    x = g.filled(x, [axis])
    size = x.shape[axis]
    if isinstance(size, int) and g.chance(0.3):
        run = np.arange(g.randrange(size), size, g.randint(1, 2))
        return b.gather(x, b.constant(run, I64), axis)
    return b.gather(x, g.indices(g.among((), (1,), (3,), (2, 2), x.shape[:1]), size), axis)


def _element_indices(g, x, axis):
    shape = [dims.minimum(size, 2) if g.chance(0.2) else size for size in x.shape]
    shape[axis] = g.among(1, 2, x.shape[axis])
    return g.indices(shape, x.shape[axis])


@step(2)
def gather_points(g, b, x):
    if g.chance(0.5):
        axis = g.axis(x)
        x = g.filled(x, [axis])
        return b.gather_elements(x, _element_indices(g, x, axis), axis)
    batch = g.axis(x) if g.chance(0.3) else 0
    axes = range(batch, g.randint(batch + 1, min(x.rank, batch + 2)))
    x, lead = g.filled(x, axes), [*x.shape[:batch], *g.among((), (3,), (2, 2))]
    columns = [b.cast(g.indices([*lead, 1], x.shape[axis]), I64) for axis in axes]
    return b.gather_nd(x, b.concat(columns, len(lead)), batch)


@step(2)
def scatter(g, b, x):
    """Formats leave open which of two updates of one place wins, so those are made equal."""
    combine = g.among("replace", "replace", "replace", "sum", "sum", "prod", "max", "min")
    if g.chance(0.5):
        axis = g.axis(x)
        x = g.filled(x, [axis])
        indices = _element_indices(g, x, axis)
        updates = b.gather_elements(g.tamed(b.flip(x, axis)), indices, axis)
        return b.scatter_elements(x, indices, updates, axis, combine)
    axes, lead = range(g.randint(1, min(x.rank, 2))), g.among((), (1,), (3,), (2, 2))
    x = g.filled(x, axes)
    columns = [b.cast(g.indices([*lead, 1], x.shape[axis]), I64) for axis in axes]
    indices = b.concat(columns, len(lead))
    return b.scatter_nd(x, indices, b.gather_nd(g.tamed(b.flip(x, 0)), indices), combine)


@step(2)
def extremes(g, b, x):
    x, axis = g.numbers(x), g.axis(x)
    if g.chance(0.5):
        k = dims.minimum(g.among(1, 2, 99), x.shape[axis])
        return g.choice(b.top_k(x, k, axis, largest=g.chance(0.7))[: 1 + g.mixed])
    options = {"keepdims": g.chance(0.5), "last": g.chance(0.3), "combine": g.among("max", "min")}
    return g.cast(b.emit(ops.arg_reduce, g.filled(x, [axis]), axes=[axis], **options), g.dtype())


@step(1)
def compress(g, b, x):
    """The size of the result depends on data."""
    if g.depth or g.chance(0.5):
        return None
    axis = g.axis(x)
    others = [other for other in range(x.rank) if other != axis]
    kept = b.reduce(g.among("max", "min"), g.mask(x), others)
    (places,) = ops.dynamic.emit_sized(b, ops.dynamic.nonzero, kept)
    return b.gather(x, b.squeeze(places, [0]), axis)
