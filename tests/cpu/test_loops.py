import numpy as np
import pytest
from native_support import native, tensor, weights

from tensorkiln import ops
from tensorkiln.backends.cpu import entry
from tensorkiln.errors import InputError, RunError
from tensorkiln.ir.types import I64


def test_layer_norm_is_one_kernel(target):
    def build(b, x):
        scale, bias = (weights(b, 1, 1, 203) for _ in range(2))
        return b.emit(ops.layer_norm, x, scale, bias, axes=[2], epsilon=1e-5)

    program = native(build, tensor(2, "n", 203), target=target, threads=2).check(n=1).check(n=170)
    assert program.kinds == ["reduce"]


@pytest.mark.parametrize("combine", ["sum", "prod", "max", "min"])
@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_reductions_along_every_set_of_axes(target, combine, dtype):
    def build(b, x):
        return [
            b.reduce(combine, x, axes) for axes in ([0], [1], [2], [0, 2], [1, 2], [0, 1, 2], [])
        ]

    native(build, tensor(3, 2, 37, dtype=dtype), target=target).check()
    program = native(build, tensor("a", "b", "c", dtype=dtype), target=target, threads=2)
    for a, b, c in [(1, 1, 1), (2, 3, 19), (2, 0, 3), (3, 2, 0)]:
        program.check(a=a, b=b, c=c)


@pytest.mark.parametrize("dtype", ["float32", "uint8", "bool", "float64"])
@pytest.mark.parametrize("shape", [(8, 8), (9, 75), (300, 41)])
def test_transposing_a_square_at_a_time(target, dtype, shape):
    def build(b, x, y):
        return [
            b.transpose(x, [0, 2, 1]),
            b.transpose(b.select(b.less(y, 0), x, b.flip(x, 1)), [2, 0, 1]),
        ]

    types = tensor("n", *shape, dtype=dtype), tensor(1, 1, shape[1])
    native(build, *types, target=target, threads=2).check(n=0).check(n=3)


def test_nan_survives_max(target):
    program = native(
        lambda b, x: [b.reduce("max", x, [a]) for a in (0, 1)], tensor(9, 70), target=target
    )
    (x,) = program.inputs()
    x[0, 0] = x[4, 69] = x[8, 33] = np.nan
    program.check(x)


def test_long_sums_do_not_drift(target):
    def build(b, x):
        return [b.reduce("sum", x, [0]), b.reduce("sum", x, [0, 1])]

    native(build, tensor(300_000, 5), target=target).check(np.full((300_000, 5), 0.1, "float32"))


@pytest.mark.parametrize("channels", [1, 21])
def test_pooling(target, channels):
    geometry = {
        "window": (1, 3, 5, 1),
        "strides": (1, 2, 1, 1),
        "dilations": (1, 2, 1, 1),
        "pads": ((0, 0), (1, 2), (2, 0), (0, 0)),
    }

    def build(b, x):
        average = b.windowed(ops.average_pool, x, counted=((0, 0),) * 4, **geometry)
        return [b.reduce_window("max", x, **geometry), average]

    native(build, tensor(2, 9, 13, channels), target=target).check()
    native(build, tensor(1, "h", "w", channels), target=target, threads=2).check(h=4, w=3).check(
        h=40, w=57
    )


@pytest.mark.parametrize(("combine", "nothing"), [("sum", 0), ("max", -np.inf)])
def test_a_window_over_an_empty_axis_holds_only_padding(combine, nothing):
    def build(b, x):
        return b.reduce_window(combine, x, (1, 2), (1, 2), (1, 1), ((0, 0), (0, 2)))

    (got,) = native(build, tensor(3, 0))(np.zeros((3, 0), "float32"))
    assert got.tolist() == [[nothing]] * 3


def test_arithmetic_on_positions_wraps_before_it_is_compared():
    def build(b, x):
        scaled = b.mul(b.iota(x.shape[0]), 1103515245)
        return b.maximum(b.mul(scaled, scaled), 0)

    (got,) = native(build, tensor("n"))(np.zeros(9, "float32"))
    np.testing.assert_array_equal(got, np.maximum((np.arange(9) * 1103515245) ** 2, 0))


def test_concatenation_and_padding_copy_nothing(target):
    def build(b, x):
        parts = [b.matmul(x, weights(b, 6, columns)) for columns in (5, 19)]
        return b.pad(b.concat([*parts, b.exp(x)], 1), [(1, 2), (0, 3)], 7)

    program = native(build, tensor("n", 6), target=target).check(n=11).check(n=0)
    assert program.kinds.count("map") == 1


GATHERS = {
    "rows": (lambda b, x, i: b.gather(x, i, 0), (7, 37), (2, "n")),
    "columns": (lambda b, x, i: b.gather(x, i, 1), (3, 7), ("n",)),
    "elements": (lambda b, x, i: b.gather_elements(x, i, 1), (3, 7), (2, "n")),
    "slices": (lambda b, x, i: b.gather_nd(x, i), (7, 7, 11), ("n", 2)),
    "batched": (lambda b, x, i: b.gather_nd(x, i, 1), (2, 7), (2, "n", 1)),
    "scattered rows": (
        lambda b, x, i: b.scatter_nd(x, i, b.exp(b.gather_nd(x, i)), "sum"),
        (7, 19),
        ("n", 1),
    ),
    "scattered elements": (
        lambda b, x, i: b.scatter_elements(
            b.neg(x), i, b.cast(b.broadcast(b.iota(i.shape[1]), i.shape), x.dtype), 1
        ),
        (3, 7),
        (2, "n"),
    ),
    "from a constant": (lambda b, x, i: b.gather(b.full([7], 2, x.dtype), i, 0), (1,), ("n",)),
}


@pytest.mark.parametrize("name", GATHERS)
def test_indices_are_followed_and_checked(target, name):
    build, data, indices = GATHERS[name]
    program = native(build, tensor(*data), tensor(*indices, dtype=I64), target=target, threads=2)
    for n in (0, 1, 43):
        program.check(n=n)
    for wrong in (7, -8, 2**62):
        x, i = program.inputs(n=43)
        i.flat[-1] = wrong
        with pytest.raises(RunError, match=f"index {wrong} is out of range for an axis of size 7"):
            program(x, i)


def test_a_scatter_checks_an_index_that_moves_nothing():
    def build(b, x, i, updates):
        return b.reshape(b.scatter_nd(x, i, updates), [4])

    program = native(build, tensor(1, 4), tensor(1, 1, dtype=I64), tensor(1, 4))
    x, _, updates = program.inputs()
    program.check(x, np.array([[-1]]), updates)
    with pytest.raises(RunError, match="index 5 is out of range for an axis of size 1"):
        program(x, np.array([[5]]), updates)


def test_gather_from_an_empty_axis_reads_nothing():
    program = native(lambda b, x, i: b.gather(x, i, 0), tensor("n", 3), tensor(1, dtype="int32"))
    with pytest.raises(RunError, match="size 0"):
        program(np.zeros((0, 3), "float32"), np.zeros(1, "int32"))


@pytest.mark.parametrize("axis", [0, 1])
def test_cumulative(target, axis):
    def build(b, x):
        return [b.emit(ops.cumulative, x, combine=combine, axis=axis) for combine in ("sum", "max")]

    native(build, tensor(13, "n"), target=target).check(n=29).check(n=1)


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_top_k_keeps_ties_in_order(largest, dtype):
    def build(b, x):
        return [r for k in (1, 5, x.shape[1]) for r in b.top_k(x, k, 1, largest=largest)]

    program = native(build, tensor(2, "n", 3, dtype=dtype), threads=2)
    for n in (5, 6, 300):
        (x,) = program.inputs(n=n)
        if dtype == "float32":
            x = x.round(1)
            x[0, ::4] = np.nan
        program.check(x)


def test_scan_carries_swaps_and_stacks(target):
    def build(b, rows, p, q):
        def body(step, p, q):
            mixed = b.tanh(b.add(b.matmul(p, weights(b, 9, 9)), b.gather(rows, step, 0)))
            return [q, mixed, mixed, step]

        return b.scan(rows.shape[0], [p, q], body)

    program = native(build, tensor("n", 2, 9), tensor(2, 9), tensor(2, 9), target=target)
    for n in (0, 1, 4):
        program.check(n=n)


def test_a_long_program_is_several_functions(monkeypatch):
    def build(b, rows, places, x):
        def body(step, x):
            for _ in range(5):
                row = b.gather(rows, b.gather(places, step, 0), 0)
                x = b.tanh(b.add(b.matmul(x, weights(b, 9, 9)), row))
            return [x, x]

        return b.scan(places.shape[0], [x], body)

    monkeypatch.setattr(entry, "_STEPS_PER_FUNCTION", 2)
    program = native(build, tensor(4, 2, 9), tensor("n", dtype=I64), tensor(2, 9))
    rows, _, x = program.inputs(n=3)
    program.check(rows, np.array([3, 0, 1]), x)
    with pytest.raises(RunError, match="index 4 is out of range"):
        program(rows, np.array([3, 4, 1]), x)


def test_while_around_a_branch_with_outer_values():
    def build(b, x, limit):
        doubled = b.add(x, x)
        with b.nested() as body:
            count, total = b.parameter(limit.type), b.parameter(x.type)
            with b.nested() as odd:
                odd.results = [b.add(total, doubled)]
            with b.nested() as even:
                even.results = [b.mul(total, 0.5)]
            (total,) = b.cond(b.equal(b.and_(count, 1), 1), odd, even)
            count = b.add(count, 1)
            body.results = [b.less(count, limit), count, total]
        start = b.constant(0, I64)
        return b.emit_all(ops.while_, b.less(start, limit), start, x, regions=[body])

    program = native(build, tensor(3, 11), tensor(dtype=I64))
    for limit in (0, 1, 6, 9000):
        program.check(program.inputs()[0], np.array(limit))


def test_a_check_in_a_branch_fails_only_when_taken():
    def build(b, flag, x, y):
        with b.nested() as then:
            then.results = [b.conform(b.add(x, y), x.shape)]
        with b.nested() as otherwise:
            otherwise.results = [x]
        return b.cond(flag, then, otherwise)

    program = native(build, tensor(dtype=bool), tensor("n"), tensor("m"))
    _, x, y = program.inputs(n=5, m=3)
    program.check(np.array(False), x, y).check(np.array(True), x, x)
    with pytest.raises(InputError, match="does not broadcast"):
        program(np.array(True), x, y)


@pytest.mark.parametrize("channels", [2, 3, 4])
@pytest.mark.parametrize("dtype", ["float32", "bool"])
def test_planes_woven_into_pixels(target, channels, dtype):
    def build(b, x):
        return b.move_axis(x, 1, 3)

    native(build, tensor(2, channels, 7, 7, dtype=dtype), target=target).check()
    program = native(build, tensor(1, channels, "h", "w", dtype=dtype), target=target, threads=2)
    program.check(h=1, w=1).check(h=5, w=7).check(h=201, w=203)


@pytest.mark.parametrize("name", ["#0", "# of rows", "derived 0", "step 0"])
def test_a_size_may_have_any_name(name):
    def build(b, x):
        half = b.slice_axis(x, 0, 0, x.shape[0] // 2)
        rows = b.scan(x.shape[0], [], lambda step: [b.neg(b.gather(x, step, 0))])
        return [b.exp(half), b.reduce("sum", x, [0]), *rows]

    native(build, tensor(name, 3)).check(**{name: 5})


def test_a_long_table_of_sizes():
    def build(b, x):
        return b.from_sizes([x.shape[0] * (at % 7) + at for at in range(700)])

    native(build, tensor("n")).check(n=3)
