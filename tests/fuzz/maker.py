"""The random choices from which a graph is made, and the table of its steps."""

import random

import numpy as np

from tensorkiln import ops
from tensorkiln.ir import dims
from tensorkiln.ir.types import BOOL, DTYPES, F32, FLOATS, I32, I64, INTEGERS

SIZES = [1, 1, 2, 3, 3, 4, 4, 6, 7, 9, 20]
SYMBOLS = ["n", "m"]
# Of elements, with every symbol at its largest.
LARGEST_SIZE, MOST_ELEMENTS = 18, 40_000

# Each step, as many times as its weight.
STEPS = []
ON_SCALARS = []


def step(weight, *, scalars=False):
    def enter(function):
        STEPS.extend([function] * weight)
        ON_SCALARS.extend([function] * scalars)
        return function

    return enter


class Maker(random.Random):
    """Half of all graphs keep to float32, in which most rewrites and kernels work."""

    def __init__(self, seed):
        super().__init__(seed)
        self.mixed, self.symbolic = self.chance(0.5), self.chance(0.5)
        self.b, self.values, self.depth = None, [], 0

    def chance(self, share):
        return self.random() < share

    def among(self, *options):
        return self.choice(options)

    def dtype(self):
        return self.choice([*map(DTYPES.get, sorted(DTYPES)), F32, I32, I64]) if self.mixed else F32

    def size(self):
        if self.symbolic and self.chance(0.3):
            return self.choice(SYMBOLS)
        return 0 if self.chance(0.02) else self.choice(SIZES)

    def axis(self, x):
        return self.randrange(x.rank)

    def axes(self, x):
        if self.chance(0.4):
            return list(range(self.axis(x), x.rank))
        return sorted(self.sample(range(x.rank), self.randint(1, min(x.rank, 2))))

    def weights(self, shape, dtype, low=-1.0, high=1.0):
        rng = np.random.default_rng(self.getrandbits(32))
        if dtype in FLOATS:
            return self.b.constant(rng.uniform(low, high, shape).astype(dtype))
        least = 1 if low > 0 else 0 if dtype.kind in "ub" else -3
        return self.b.constant(rng.integers(least, 2 if dtype == BOOL else 4, shape).astype(dtype))

    def parameter(self, x, low=-1.0, axes=None):
        """Weights that stretch to `x`."""
        axes = [axis for axis in range(x.rank) if self.chance(0.3)] if axes is None else axes
        shape = [n if i in axes and isinstance(n, int) else 1 for i, n in enumerate(x.shape)]
        return self.weights(shape, x.dtype, low)

    def partner(self, x, dtype=None):
        """An earlier value that broadcasts with `x`, in its dtype or in this one."""
        fitting = (
            y
            for y in (x, *self.values)
            if y.rank in (0, x.rank)
            and all(p == q or 1 in (p, q) for p, q in zip(x.shape, y.shape, strict=False))
        )
        return self.cast(self.choice(list(fitting)), x.dtype if dtype is None else dtype)

    def cast(self, x, dtype):
        """Formats leave open what a float becomes if the integer cannot hold it."""
        if x.dtype in FLOATS and dtype in INTEGERS and self.chance(0.8):
            x = self.b.clamp(self.b.mul(x, 3), 0 if dtype.kind == "u" else -100, 100)
        return self.b.cast(x, dtype)

    def floats(self, x):
        return x if x.dtype in FLOATS else self.b.cast(x, F32)

    def numbers(self, x):
        return self.b.cast(x, self.among(F32, I32)) if x.dtype == BOOL else x

    def tamed(self, x):
        return self.b.tanh(x) if x.dtype in FLOATS else x

    def mask(self, x):
        return x if x.dtype == BOOL else self.b.less(self.among(0, 0, 1), x)

    def count(self, x):
        """A whole number that depends on the data in `x`."""
        return self.b.reduce("sum", self.b.cast(self.mask(x), I64), range(x.rank))

    def combiner(self, x):
        return self.choice(["max", "min"] + ["sum", "sum", "prod"] * (x.dtype != BOOL))

    def indices(self, shape, size):
        """Into an axis that is not empty: constants, or a pattern that data shifts."""
        b, dtype = self.b, self.among(I32, I64)
        if isinstance(size, int) and not dims.symbols(*shape) and self.chance(0.6):
            chosen = [self.randrange(-size, size) for _ in range(dims.product(shape))]
            return b.constant(np.array(chosen, dtype).reshape(shape))
        shift = self.count(self.choice(self.values[:2]))
        pattern = b.mul(b.reshape(b.iota(dims.product(shape)), shape), self.among(1, 3, 5))
        places = b.apply(ops.rem, b.add(pattern, shift), size)
        return b.cast(b.sub(places, size) if self.chance(0.3) else places, dtype)

    def filled(self, x, axes):
        """With at least one element along `axes`."""
        short = [i in axes and not dims.at_least(size, 1) for i, size in enumerate(x.shape)]
        return self.b.pad(x, [(0, int(more)) for more in short], 1)

    def extend(self, count):
        """Gives the last value."""
        for _ in range(count):
            x = self.choice(self.values if self.chance(0.1) else self.values[-2:])
            x = self.b.reshape(x, x.shape or [1]) if self.chance(0.8) else x
            chosen = self.choice(STEPS if x.rank else ON_SCALARS)
            y = chosen(self, self.b, x)
            if y is not None and y.rank <= 6 and self.is_small(y):
                self.values.append(y)
        return self.values[-1]

    def is_small(self, x):
        largest = dict.fromkeys(dims.symbols(*x.shape), LARGEST_SIZE)
        sizes = [max(dims.evaluate(size, largest), 1) for size in x.shape]
        return dims.product(sizes) < MOST_ELEMENTS and len(str(x.type)) < 100

    def inside(self, *values):
        """A value made from `values` in the region that is being built."""
        outer, self.values = self.values, [*self.values, *values]
        self.depth += 1
        result = self.extend(self.randint(1, 3))
        self.values, self.depth = outer, self.depth - 1
        return result

    def shaped_like(self, y, x):
        """Of the type of `x`, and dependent on `y`."""
        b = self.b
        if y.shape != x.shape:
            total = b.reduce("sum", b.tanh(b.cast(y, F32)), range(y.rank))
            y = b.add(b.cast(x, F32), b.tanh(total))
        return self.cast(self.tamed(y), x.dtype)
