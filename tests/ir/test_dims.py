import operator
import random

from tensorkiln.ir import dims
from tensorkiln.ir.dims import Symbol

n, m = dims.symbol("n"), dims.symbol("m")


OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dims.floor_div, operator.floordiv),
    (dims.floor_div, operator.floordiv),
    (dims.minimum, min),
    (dims.maximum, max),
    (dims.less, lambda a, b: int(a < b)),
]


def random_expression(rng, leaves, depth):
    """A dimension and the integer that Python's own arithmetic gives for it."""
    if depth == 0 or rng.random() < 0.15:
        number = rng.choice([-3, -1, 0, 1, 2, 2, 3, 4, 6, 8])
        return rng.choice([*leaves, (number, number), (number, number), (number, number)])
    symbolic, plain = rng.choice(OPERATIONS)
    (a, x), (b, y) = (random_expression(rng, leaves, depth - 1) for _ in range(2))
    if y == 0 and plain is operator.floordiv:
        return a, x
    return symbolic(a, b), plain(x, y)


def test_simplification_keeps_values_and_proofs_are_true():
    rng = random.Random(0)
    symbols = [Symbol("n"), Symbol("k", signed=True), Symbol("i", limit=n), Symbol("j", limit=4)]
    for _ in range(1000):
        size = rng.randint(1, 9)
        numbers = [size, rng.randint(-9, 9), rng.randrange(size), rng.randrange(4)]
        values = dict(zip(symbols, numbers, strict=True))
        leaves = [(symbol.dim, number) for symbol, number in values.items()]
        (a, x), (b, y) = (random_expression(rng, leaves, 3) for _ in range(2))
        assert dims.evaluate(a, values) == x, a
        low, high = dims.bounds(a)
        assert low <= x <= high, a
        assert x >= y or not dims.at_least(a, b), (a, b)


def test_equal_sizes_have_one_form():
    assert (n * m * 384) // (n * m * 32) == 12
    assert ((n + 1) * (m + 2)) // (m + 2) == n + 1
    assert (n // 2) // 2 == n // 4
    assert (n + 2 - 3) // 2 + 1 == (n + 1) // 2
    assert dims.minimum(dims.minimum(n, 512), n) == dims.minimum(n, 512)
    assert dims.equal(n, -1) == 0


def test_a_flat_index_comes_apart_again():
    row, column = Symbol("row", limit=m).dim, Symbol("column", limit=n).dim
    assert (row * n + column) // n == row
    assert (row * n + column) % n == column
    lane = Symbol("lane", limit=8).dim
    assert (row * 8 + lane) // 16 == row // 2
