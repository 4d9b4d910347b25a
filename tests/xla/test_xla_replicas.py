"""Replicas and their collectives."""

import numpy as np
import pytest
from xla_support import (
    BACKENDS,
    assert_as_reference,
    assert_close,
    compiled,
    floats,
    normal,
    traced,
)

import tensorkiln as tk
from tensorkiln import array as xp, nn, ops, parallel, train
from tensorkiln.passes.space_to_depth import space_to_depth

W, HELD = normal(6, 6), floats(1, 2, 3, 4)
every_backend = pytest.mark.parametrize("backend", BACKENDS)


def on(n, function, x, backend="xla"):
    graph = traced(function, x, x=("rows", *x.shape[1:]))
    return compiled(tk.replicate(graph, n), backend)(x)


def region_of(graph):
    (op,) = (op for op in graph._module.body.ops if op.kind is ops.replicas.replicate)
    return op.regions[0]


def kinds(region):
    return [op.kind.name for op in region.ops if op.kind is not ops.constant]


@every_backend
def test_reductions_act_within_groups(backend):
    def function(x):
        ways = ("sum", "mean", "product", "min", "max")
        return *(
            parallel.all_reduce(x, op, groups=[[0, 1], [2, 3]]) for op in ways
        ), parallel.all_reduce(x)

    found = np.array(on(4, function, HELD, backend)).tolist()
    assert found == [
        [3, 3, 7, 7],
        [1.5, 1.5, 3.5, 3.5],
        [2, 2, 12, 12],
        [1, 1, 3, 3],
        [2, 2, 4, 4],
        [10] * 4,
    ]


@every_backend
def test_gather_permute_and_broadcast(backend):
    def function(x):
        groups = [[2, 0], [1, 3]]
        return (
            parallel.all_gather(x, groups=groups),
            parallel.permute(x, [(0, 1), (1, 2)]),
            parallel.broadcast(x, groups=groups),
            parallel.replica_id() * parallel.replica_count(),
            parallel.all_gather(x),
        )

    found = [x.tolist() for x in on(4, function, HELD, backend)]
    assert found == [
        [3, 1, 2, 4, 3, 1, 2, 4],
        [0, 1, 2, 0],
        [3, 2, 3, 2],
        [0, 4, 8, 12],
        [1, 2, 3, 4],
    ]


@every_backend
def test_reduce_scatter_and_all_to_all(backend):
    both = lambda x: (parallel.reduce_scatter(x), parallel.all_to_all(x))  # noqa: E731
    assert_close(on(2, both, floats(1, 2, 10, 20), backend), ([11, 22], [1, 10, 2, 20]))


@every_backend
def test_outside_replicas_there_is_one(backend):
    def function(x):
        return parallel.all_gather(
            parallel.all_reduce(x, "mean")
        ) + parallel.replica_id(), parallel.permute(x, [])

    wanted = HELD, 0 * HELD
    assert_close(compiled(traced(function, HELD), backend)(HELD), wanted)
    assert_close(function(xp.asarray(HELD)), wanted)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: parallel.all_reduce(x, groups=[[0, 1], [1, 2]]), "exactly once"),
        (lambda x: parallel.all_reduce(x, groups=[[0], [1, 2, 3]]), "differ in size"),
        (lambda x: parallel.all_reduce(x, groups=[[0], [1]]), "runs on 4 replicas"),
        (lambda x: parallel.all_reduce(x, groups=[0, 1]), "lists of replicas"),
        (lambda x: parallel.all_reduce(x, "median"), "op is one of"),
        (lambda x: parallel.permute(x, [(0, 1), (2, 1)]), "receive once"),
        (lambda x: parallel.permute(x, [(0, 4)]), "does not exist"),
        (lambda x: parallel.broadcast(x, 4), "not a position"),
        (lambda x: parallel.reduce_scatter(x), "evenly"),
        (lambda x: tk.cond(x[0] > 0, lambda: parallel.all_reduce(x), lambda: x), "condition"),
        (
            lambda x: tk.while_loop(
                lambda y: y[0] < 9, lambda y: x + parallel.all_reduce(y), HELD[:3]
            ),
            "condition",
        ),
        (lambda x: xp.sum(parallel.all_reduce(x[x > 0])), "size of its tensor"),
    ],
)
def test_a_mismatched_collective_is_refused(function, message):
    with pytest.raises(tk.KilnError, match=message):
        tk.replicate(traced(function, normal(3)), 4)


def test_replicas_that_agree_may_loop_and_branch():
    def function(x):
        def goes_on(y):
            return parallel.all_reduce(y[0], "max") < 20

        y = tk.while_loop(goes_on, lambda y: y + parallel.permute(y, [(0, 1), (1, 0)]), x)
        return tk.cond(x[0] > 1, lambda: -y, lambda: y)

    assert_close(on(2, function, floats(1, 2)), [24, -24])


def test_replicas_that_exchange_nothing_may_loop_apart():
    def function(x):
        def step(i, total):
            return i + 1, total + xp.asarray(HELD)[i + parallel.replica_id()]

        return tk.while_loop(lambda i, _: i < x[0], step, (0, floats(0)))[1]

    assert_close(on(2, function, np.array([1, 3])), [1, 2 + 3 + 4])


@every_backend
def test_a_fault_on_one_replica_stops_all(backend):
    def function(x):
        step = lambda i, y: (i + 1, parallel.all_reduce(y + xp.asarray(HELD)[x[0] + i]))  # noqa: E731
        return tk.while_loop(lambda i, y: i < 3, step, (0, floats(0)))[1]

    with pytest.raises(tk.KilnError, match="index 4 is out of range"):
        on(4, function, np.array([0, 0, 3, 0]), backend)


@pytest.mark.parametrize("rows", [4, "rows"])
def test_an_agreed_output_is_joined_only_if_it_has_the_rows(rows):
    def function(x):
        cube = xp.permute_dims(xp.reshape(x, (x.shape[0], 2, 2)), (0, 2, 1))
        picked = xp.take(x, xp.asarray([0, 0, 1, 1]), axis=0)
        return parallel.all_reduce((cube, xp.argmax(x, axis=0), xp.sum(x, axis=0), picked))

    graph = tk.replicate(traced(function, normal(4, 4), x=(rows, 4)), 2)
    found = compiled(graph, "reference")(normal(8, 4))
    assert [x.shape for x in found] == [(8, 2, 2), (4,), (4,), (4, 4)]


def test_collectives_need_equal_shares():
    with pytest.raises(tk.KilnError, match="same number of rows"):
        on(4, parallel.all_reduce, normal(6))


@every_backend
def test_a_region_takes_replicated_and_packed_inputs(backend):
    def function(a, b, p):
        return parallel.run_replicas(lambda x, p: (x + p, x * p), 2, [(a, b)], [p])

    arguments = np.float32(1), np.float32(2), np.float32(10)
    assert compiled(traced(function, *arguments), backend)(*arguments) == (11, 12, 10, 20)
    assert_close(function(*arguments), (11, 12, 10, 20))


@pytest.mark.parametrize(
    ("replicated", "devices", "message"),
    [
        ([(1, 2, 3)], None, "3 operands for 2 replicas"),
        ([(HELD, W)], None, "different dtypes or shapes"),
        ([(1, 2)], {"core": [0, 1, 2]}, "not 2 different devices"),
    ],
)
def test_a_region_has_one_of_everything_for_each_replica(replicated, devices, message):
    with pytest.raises(tk.KilnError, match=message):
        parallel.run_replicas(xp.negative, 2, replicated, devices=devices)


def test_invariant_work_is_hoisted():
    def function(xs, c):
        return parallel.run_replicas(lambda x: x + xp.exp(c * c) + x.shape[0], 2, [xs])

    graph = traced(function, normal(2, 4), HELD, xs=(2, "n"), c=("n",))
    assert kinds(region_of(graph)) == ["add", "add"]
    assert kinds(graph._module.body)[:2] == ["mul", "exp"]
    xs, c = normal(2, 3), normal(3)
    assert_close(compiled(graph)(xs, c), tuple(xs + np.exp(c * c) + 3))


def test_effects_collectives_and_aliased_ops_stay():
    def body(x, p):
        with tk.scope(device="core"):
            placed = xp.sin(p)
        tk.host_call(print, p, returns=())
        return placed, parallel.all_reduce(xp.cos(p)), parallel.replica_id()

    def function(xs, p):
        return parallel.run_replicas(body, 2, [xs], [p], devices={"core": [3, 1]})

    graph = traced(function, normal(2), HELD)
    assert kinds(region_of(graph)) == ["sin", "host_send", "all_reduce", "replica_id"]
    assert_as_reference(compiled(graph), graph, normal(2), HELD)


def test_a_tape_goes_through_replicas():
    w = tk.Variable(W)

    def function(xs):
        with tk.GradientTape() as tape:
            first, second = parallel.run_replicas(
                lambda x: parallel.all_reduce(x @ (w * w)), 2, [xs]
            )
            loss = xp.sum(first + 2 * second)
        return tape.gradient(loss, w)

    xs = normal(2, 6)
    assert_close(tk.function(function, backend="xla")(xs), 6 * W * xs.sum(0)[:, None])


def training_step(reduce):
    w = tk.Variable(W, name="w")
    optimizer = train.Adam([w], 0.1)

    def step(x):
        with tk.GradientTape() as tape:
            loss = xp.mean(xp.tanh(x @ w) ** 2)
        optimizer.apply(reduce(tape.gradient(loss, [w])))
        return parallel.all_reduce(loss, "mean"), w.read()

    return traced(step, normal(8, 6), x=("batch", 6))


def test_data_parallel_training_gets_the_weights_of_one_device():
    graph = training_step(lambda gradients: parallel.all_reduce(gradients, "mean"))
    spread, alone = compiled(tk.replicate(graph, 4)), compiled(graph, "reference")
    for seed in range(3):
        assert_close(spread(normal(8, 6, seed=seed)), alone(normal(8, 6, seed=seed)))
    with pytest.raises(tk.KilnError, match="a value of their own"):
        tk.replicate(training_step(lambda gradients: gradients), 4)


def classifier(x, ids, scale):
    h = nn.softmax(xp.reshape(x, (-1, 6)) @ W) + xp.take(
        xp.asarray(W), xp.reshape(ids, (-1,)), axis=0
    )
    h = xp.reshape(h, (x.shape[0], 2, 6))
    return h[xp.arange(x.shape[0]), ids[:, 0] % 2] * scale, xp.permute_dims(h, (1, 0, 2))


@pytest.mark.parametrize(("n", "rows", "size"), [(2, 4, "b"), (4, 7, "b"), (4, 1, "b"), (3, 5, 5)])
def test_any_batch_gets_the_answer_of_one_device(n, rows, size):
    arrays = normal(rows, 12), np.arange(2 * rows).reshape(rows, 2) % 6, normal(6)
    graph = traced(classifier, *arrays, x=(size, 12), ids=(size, 2))
    spread = tk.replicate(graph, n)
    assert (spread.inputs, spread.outputs) == (graph.inputs, graph.outputs)
    assert_as_reference(compiled(spread), graph, *arrays)


def test_each_replica_computes_only_its_rows():
    graph, x = traced(lambda x: nn.softmax(x @ W), normal(8, 6)), normal(8, 6)
    text = compiled(tk.replicate(graph, 4))._prepare((x,))[0].compiled.as_text()
    assert "f32[2,6]" in text
    assert "f32[8,6]" not in text


@pytest.mark.parametrize("size", ["batch", 6])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - xp.mean(x, axis=0),
        lambda x: nn.softmax(x, axis=0),
        lambda x: x @ x.T,
        lambda x: x.T @ x,
        lambda x: xp.cumulative_sum(x, axis=0),
        lambda x: xp.flip(x, axis=0),
        lambda x: xp.roll(x, 1, axis=0),
        lambda x: x + x[0],
        lambda x: x[1:],
        lambda x: xp.concat([x, x]),
        lambda x: xp.sort(x, axis=0),
        lambda x: x[:, None] - x[None],
        lambda x: x[xp.argmax(x, axis=1)],
        lambda x: xp.take(x, x.shape[0] - 1 - xp.arange(x.shape[0]), axis=0),
        lambda x: xp.sum(xp.reshape(x, (2, -1)), axis=0),
        lambda x: x[x > 0],
        lambda x: tk.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y / xp.max(y)), (0, x))[1],
    ],
)
def test_a_graph_that_mixes_rows_is_refused(function, size):
    with pytest.raises(tk.KilnError, match="rows of the batch"):
        tk.replicate(traced(function, W, x=(size, 6)), 2)


def test_shared_inputs_are_not_split():
    graph = traced(lambda x, w: x @ w, W, W)
    with pytest.raises(tk.KilnError, match="shared="):
        tk.replicate(graph, 2)
    assert_close(compiled(tk.replicate(graph, 2, shared=["w"]))(W, W.T), W @ W.T)
    with pytest.raises(tk.KilnError, match="the inputs are 'x', 'w'"):
        tk.replicate(graph, 2, shared=["v"])


@pytest.mark.parametrize("n", [0, -1, 2.0, True, "2", None])
def test_the_count_is_a_whole_number(n):
    with pytest.raises(tk.KilnError, match="number of replicas"):
        tk.replicate(traced(xp.negative, W), n)


def test_too_few_devices():
    with pytest.raises(tk.KilnError, match=r"5 devices, but JAX has 4.*device_count=5"):
        compiled(tk.replicate(traced(xp.negative, W), 5))


def test_gradients_of_a_replicated_graph():
    graph = traced(lambda x: xp.tanh(x @ W), W, x=("batch", 6))
    plain, spread = (tk.gradients(g, of="output", wrt="x") for g in (graph, tk.replicate(graph, 4)))
    assert_as_reference(compiled(spread), plain, normal(5, 6))


@pytest.mark.parametrize(("other_use", "strides"), [(False, (1, 1)), (True, (2, 2))])
def test_space_to_depth_changes_every_replica_or_none(other_use, strides):
    def body(x):
        y = nn.conv(x, normal(4, 3, 4, 4), stride=2, channels_last=True)
        return y + xp.sum(x) if other_use else y

    xs = normal(2, 1, 8, 8, 3)
    graph = traced(lambda xs: parallel.run_replicas(body, 2, [xs]), xs)
    wanted = compiled(graph, "reference")(xs)
    space_to_depth(graph._module.body, lambda op: True)
    assert [op.strides for op in region_of(graph).ops if op.kind is ops.conv] == [strides]
    assert_close(compiled(graph)(xs), wanted)
