"""Whole programs on one device."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from native_support import module_of, tensor
from xla_support import assert_as_reference, assert_close, compiled, floats, normal, traced

import tensorkiln as tk
from tensorkiln import array as xp, nn, ops, parallel

W = normal(16, 8)


def layer(x):
    return nn.softmax(xp.tanh(x @ W)) * x.shape[0]


def test_sizes_share_one_copy_of_the_weights():
    graph = traced(layer, normal(1, 16), x=("batch", 16))
    program = compiled(graph)
    for rows in (3, 0, 5, 3):
        assert_as_reference(program, graph, normal(rows, 16))
    assert program.host_ops == []
    assert parallel.device_bytes(program) == [W.nbytes, 0, 0, 0]


def test_results_belong_to_the_caller():
    program, x = compiled(traced(lambda x: (x, x + 1, xp.asarray(W)), W)), normal(16, 8, seed=1)
    for result in program(x):
        result[...] = 0
    assert_close(program(x), (normal(16, 8, seed=1), x + 1, W))
    buffer = np.empty_like(x)
    assert program.run({"x": x}, out={"output_1": buffer})["output_1"] is buffer
    assert_close(buffer, x + 1)
    with pytest.raises(tk.KilnError, match="must be float32"):
        program.run({"x": x}, out={"output_1": np.empty(3, np.float32)})


def test_wide_types_stay_wide_and_jax_is_left_as_it_was():
    import jax

    before, big, fine = dict(jax.config.values), np.array([2**53 + 1]), np.array([1 + 2.0**-40])
    table = np.arange(100) + 2**60
    function = lambda n, x: (n + 2, x * 3, xp.take(xp.asarray(table), n % 7))  # noqa: E731
    n, x, taken = compiled(traced(function, big, fine))(big, fine)
    assert (n.tolist(), x.tolist(), taken) == ([2**53 + 3], [3 + 3 * 2.0**-40], table[big % 7])
    assert dict(jax.config.values) == before
    assert jax.numpy.arange(2).dtype == np.int32


def test_a_users_jax_settings_change_nothing():
    import jax

    graph = traced(lambda x, i: x.at[i].set(layer(x @ W.T)[i]), W, np.array([1, 1]))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_as_reference(compiled(graph), graph, W, np.array([3, -1]))


@pytest.mark.parametrize(("precision", "result"), [(None, 1 + 2**-20), ("bf16", 1)])
def test_products_round_only_on_request(precision, result):
    x, y = floats([1 + 2**-20, 0]), np.eye(2, dtype=np.float32)
    program = tk.compile(traced(xp.matmul, x, y), backend="xla", precision=precision)
    assert program(x, y)[0, 0] == result
    # This is what keeps a GPU from rounding.
    assert "highest" in program._prepare((x, y))[0].compiled.as_text().lower()


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_quotient_that_is_rounded_or_compared_is_exact(replicas):
    def function(x, y):
        return xp.floor(x / 41), xp.astype(x / y + 0.0, xp.int32), x / 47 >= 1

    x, y = floats([41, 82], [47, 94]), floats([41], [47])
    found = compiled(tk.replicate(traced(function, x, y), replicas))(x, y)
    assert [z.tolist() for z in found] == [z.tolist() for z in (x // 41, x // y, x >= 47)]


def test_state_lasts_until_reset_and_survives_a_failure():
    total = tk.Variable(np.zeros(100, np.float32))
    graph = traced(lambda x, i: total.assign_add(x[i])[0], floats(1, 2), np.array(0))
    program = compiled(graph)
    assert [program(floats(1, 2), at) for at in (0, 1)] == [1, 3]
    with pytest.raises(tk.KilnError, match="index 2 is out of range for an axis of size 2"):
        program(floats(1, 2), 2)
    assert program(floats(1, 2), 1) == 5
    assert parallel.device_bytes(program) == [400, 0, 0, 0]
    program.reset()
    assert program(floats(1, 2), 1) == 2


def test_a_function_trains_its_variables():
    def train(**options):
        w = tk.Variable(W)

        @tk.function(**options)
        def step(x):
            with tk.GradientTape() as tape:
                h = tk.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, xp.tanh(h * w)), (0, x))
                loss = xp.sum(h[1] ** 2)
            w.assign_sub(0.1 * tape.gradient(loss, w))

        for seed in range(3):
            step(normal(16, 8, seed=seed))
        return np.asarray(w)

    assert_close(train(backend="xla"), train(backend="reference"))


def test_a_fault_ends_a_loop_and_counts_only_where_it_is_reached():
    def function(go, x, d):
        endless = lambda: tk.while_loop(lambda i: i >= 0, lambda i: xp.abs(x[i] // d), 0)  # noqa: E731
        return tk.cond(go, endless, lambda: d)

    x = np.array([0, 1])
    program = compiled(traced(function, np.array(True), x, np.array(1)))
    assert program(False, x, 0) == 0
    with pytest.raises(tk.KilnError, match="division by zero"):
        program(True, x, 0)
    with pytest.raises(tk.KilnError, match="index 5 is out of range"):
        program(True, x + 5, 1)


def test_a_fault_in_one_step_of_a_scan_ends_the_loops_of_later_steps():
    def build(b, table):
        def step(index, start):
            with b.nested() as body:
                doubled = b.mul(b.parameter(start.type), 2)
                body.results = [b.less(doubled, 8), doubled]
            (grown,) = b.emit_all(ops.while_, b.less(start, 8), start, regions=[body])
            # The index is out of range, and the zero that it leaves would double for ever.
            return [b.gather(table, b.cast(grown, np.dtype("int64")), 0)]

        return b.scan(table.size, [b.constant(1, table.dtype)], step)

    program = compiled(tk.Graph(module_of(build, tensor(2))))
    with pytest.raises(tk.KilnError, match="index 8 is out of range"):
        program(floats(1, 0))


def test_sizes_that_suit_only_one_branch():
    def function(go, x):
        return tk.cond(
            go, lambda: xp.sum(xp.reshape(x, (2, 3)), axis=0), lambda: x[:1] + floats(0, 0, 0)
        )

    program = compiled(traced(function, np.array(True), normal(6), x=("n",)))
    assert_close(program(False, floats(1, 2)), floats(1, 1, 1))
    with pytest.raises(tk.KilnError, match="reshape"):
        program(True, floats(1, 2))


def test_sizes_that_depend_on_data():
    graph = traced(lambda x: xp.exp(xp.tanh(x)[x > 0]) * 2, normal(9))
    program = compiled(graph)
    for x in (normal(9), -np.abs(normal(9))):
        assert_as_reference(program, graph, x)
    assert [op.split()[0] for op in program.host_ops] == ["nonzero"]


def test_a_custom_op_is_called_from_the_device():
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21, "xla.test": 1]>'
        "g (double[n] x) => (double[n] y) { h = Neg(x) s = xla.test.Sorted(h) y = Neg(s) }"
    )
    tk.custom_op("Sorted", domain="xla.test", host=True)(np.sort)
    try:
        program = compiled(tk.load(model))
    finally:
        del tk.pipeline.CUSTOM_OPS["xla.test::Sorted"]
    assert program([1 + 2.0**-40, 3, 2]).tolist() == [3, 2, 1 + 2.0**-40]
    assert len(program.host_ops) == 1


def test_threads_share_a_program():
    graph = traced(lambda x: parallel.all_reduce(layer(x)), normal(1, 16))
    program, inputs = compiled(tk.replicate(graph, 4)), [normal(4, 16, seed=s) for s in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(tuple(pool.map(program, inputs)), tuple(map(program, inputs)))


def test_jax_is_needed_only_by_its_back_end():
    script = (
        "import sys; sys.modules['jax'] = None\n"
        "import tensorkiln as tk\n"
        "graph = tk.replicate(tk.function(lambda x: -x).graph(shapes={'x': (2,)}), 2)\n"
        "print(tk.compile(graph, backend='reference')([1, 2]))\n"
        "tk.compile(graph, backend='xla')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[-1. -2.]\n"
    assert "need the `xla` extra" in done.stderr


def test_an_array_that_jax_has_narrowed_stays_wide():
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    x = np.arange(1024).reshape(8, 128)
    rows = NamedSharding(Mesh(jax.devices()[:2], "batch"), PartitionSpec("batch"))
    theirs = jax.jit(lambda x: x * 2, in_shardings=(rows,))
    ours = compiled(tk.replicate(traced(lambda x: x * 2**40, x), 2))
    for _ in range(200):
        pending = theirs(x)
        np.testing.assert_array_equal(ours(x), x * 2**40)
        np.testing.assert_array_equal(pending, x * 2)
