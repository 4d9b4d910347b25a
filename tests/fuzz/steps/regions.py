"""Branches and loops."""

from fuzz.maker import step
from fuzz.steps.movement import slice_

from tensorkiln import ops
from tensorkiln.ir.types import I64


@step(2, scalars=True)
def branch(g, b, x):
    if g.depth > 1:
        return None
    count = g.count(g.choice(g.values))
    odd = b.equal(b.apply(ops.rem, g.among(count, count, b.tensor(x.size, I64)), 2), 1)
    regions = []
    for _ in range(2):
        with b.nested() as region:
            y = g.shaped_like(g.inside(x), x)
            region.results = [slice_(g, b, y) if x.rank and not g.depth and g.chance(0.15) else y]
        regions.append(region)
    return b.cond(odd, *regions)[0]


@step(2, scalars=True)
def scan(g, b, x):
    if g.depth > 1:
        return None

    def body(step, carried):
        seen = b.gather(x, step, 0) if over_rows else carried
        row = g.inside(seen, carried)
        return [g.shaped_like(row, x), row]

    over_rows = x.rank > 0 and len(str(x.shape[0])) == 1 and g.chance(0.4)
    return g.choice(b.scan(x.shape[0] if over_rows else g.among(0, 1, 2, 3, 3), [x], body))


@step(1, scalars=True)
def while_(g, b, x):
    if g.depth > 1:
        return None
    count = g.count(g.choice(g.values))
    limit, start = b.apply(ops.rem, count, 4), b.constant(0, I64)
    with b.nested() as region:
        done, carried = b.add(b.parameter(start.type), 1), b.parameter(x.type)
        region.results = [b.less(done, limit), done, g.shaped_like(g.inside(carried), x)]
    return b.emit_all(ops.while_, b.less(start, limit), start, x, regions=[region])[1]
