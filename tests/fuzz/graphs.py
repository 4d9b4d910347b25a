"""Random well-typed graphs."""

from fuzz import steps as steps
from fuzz.maker import LARGEST_SIZE, MOST_ELEMENTS, SYMBOLS, Maker
from pass_support import build, tensor

from tensorkiln.ir import dims
from tensorkiln.ir.traverse import remove_dead_ops


def random_module(seed):
    g = Maker(seed)

    def function(b, x, y):
        g.b, g.values = b, [b.conform(y, x.shape), x]
        last = g.extend(g.randint(2, 12))
        return [last, *g.choices(g.values, k=g.among(0, 0, 1, 2))]

    shape = [g.size() for _ in range(g.among(1, 2, 2, 3, 3, 4, 4, 4, 5))]
    while dims.product(LARGEST_SIZE if n in SYMBOLS else n for n in shape) > MOST_ELEMENTS // 4:
        shape[g.randrange(len(shape))] = 2
    # Two names for one size give the graph a check.
    twin = ["also_n" if size == "n" else size for size in shape] if g.chance(0.3) else shape
    module = build(function, tensor(*shape, dtype=g.dtype()), tensor(*twin, dtype=g.dtype()))
    remove_dead_ops(module.body)
    return module
