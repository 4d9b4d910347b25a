"""Views, joins and pads."""

from fuzz.maker import step

from tensorkiln.ir import dims


@step(5)
def reshape(g, b, x):
    axis, shape, choice = g.axis(x), list(x.shape), g.random()
    if choice < 0.4 and shape[axis] % 2 == 0:
        shape[axis : axis + 1] = g.sample([2, shape[axis] // 2], 2)
    elif choice < 0.55:
        shape.insert(g.randint(0, x.rank), 1)
    elif choice < 0.65:
        g.shuffle(shape)
    elif choice < 0.72:
        shape = [size for size in shape if size != 1]
    else:
        shape[axis : axis + 2] = [dims.product(shape[axis : axis + 2])]
    return b.reshape(x, shape)


@step(5)
def transpose(g, b, x):
    return b.transpose(x, g.sample(range(x.rank), x.rank))


@step(5)
def slice_(g, b, x):
    axis, stride = g.axis(x), g.among(1, 1, 1, 2, 3, 7)
    size = x.shape[axis]
    skipped = dims.minimum(g.randrange(3), size)
    most = 0 if g.chance(0.03) else g.among(1, 2, 3, 99, 99, 99)
    count = dims.minimum(dims.ceil_div(size - skipped, stride), most)
    if g.chance(0.2):
        return b.slice_axis(x, axis, size - 1 - skipped, count, -stride)
    return b.slice_axis(x, axis, skipped, count, stride)


@step(3)
def concat(g, b, x):
    axis = g.axis(x)

    def rest(y):
        return y.rank, y.shape[:axis], y.shape[axis + 1 :]

    parts = g.choices([y for y in (x, *g.values) if rest(y) == rest(x)], k=g.randint(1, 2))
    return b.concat([x, *(g.cast(y, x.dtype) for y in parts)], axis)


@step(2)
def pad(g, b, x):
    pads = [(g.randrange(2), g.randrange(3)) if g.chance(0.5) else (0, 0) for _ in x.shape]
    return b.pad(x, pads, g.among(0, 0, 1))


@step(1)
def broadcast(g, b, x):
    longer = [3, 3, *(size for size in x.shape if not isinstance(size, int))]
    return b.broadcast(x, [g.choice(longer) if n == 1 and g.chance(0.7) else n for n in x.shape])


@step(1)
def positions(g, b, x):
    axis = g.axis(x)
    places = b.along(b.iota(x.shape[axis]), axis, x.rank)
    x = g.numbers(x)
    return g.among(
        lambda: b.add(x, b.cast(places, x.dtype)),
        lambda: b.select(b.less(places, x.shape[g.axis(x)] // 2), x, 0),
    )()
