"""Branches, loops, lists and variables, as functional ops and as Switch and Merge."""

import numpy as np
import pytest
from tensorflow_support import (
    assert_agree,
    check,
    check_graph,
    ints,
    kinds,
    normal,
    raw,
    tf,
    traced,
    uniform,
    v1,
    version_1,
)

import tensorkiln as tk
from tensorkiln.formats.tensorflow.deadness import Liveness
from tensorkiln.formats.tensorflow.predicates import Predicates
from tensorkiln.formats.tensorflow.source import Ref, SourceModel
from tensorkiln.pipeline.graph import optimized

X, W = normal(4, 3), normal(3, 3)


def nested_branches(x, n):
    def inner():
        return tf.cond(n > 2, lambda: (x * 2, x[:1]), lambda: (x + 1, x[:2]))

    return tf.cond(n > 0, inner, lambda: (tf.zeros_like(x), x))


def constant_branches(x, n):
    return x + tf.cond(n > 0, lambda: tf.constant(1.0), lambda: tf.constant(2.0))


def cases(x, n):
    return tf.switch_case(n - 1, [lambda: x * 2, lambda: x + 5, lambda: -x])


def recurrence(x, n):
    count = tf.shape(x)[0]
    rows = tf.TensorArray("float32", count).unstack(x)

    def step(t, h, outputs):
        h = tf.tanh(rows.read(t) + tf.linalg.matvec(W, h))
        return t + 1, h, outputs.write(t, h)

    start = (0, tf.ones(3), tf.TensorArray("float32", count))
    t, h, outputs = tf.while_loop(lambda t, *_: t < count, step, start)
    return t, h, outputs.stack()


def partly_filled(x, n):
    start = (0, tf.TensorArray("float32", 5, element_shape=[3]))
    _, rows = tf.while_loop(lambda t, _: t < n, lambda t, a: (t + 1, a.write(t, x[t])), start)
    return rows.stack()


def backwards(x, n):
    start = (3, tf.TensorArray("float32", 4))
    _, rows = tf.while_loop(lambda t, _: t >= 0, lambda t, a: (t - 1, a.write(t, x[3 - t])), start)
    return rows.stack()


def reads_its_own_rows(x, n):
    first = tf.TensorArray("float32", 4, clear_after_read=False).write(0, x[0])

    def step(t, rows):
        return t + 1, rows.write(t, rows.read(t - 1) * x[t])

    return tf.while_loop(lambda t, _: t < 4, step, (1, first))[1].stack()


def ragged_rows(x, n):
    blank = tf.TensorArray("float32", 0, True, infer_shape=False, element_shape=[None, 3])

    def step(t, rows):
        return t + 1, rows.write(t, tf.boolean_mask(x, x[:, t % 3] > 0))

    rows = tf.while_loop(lambda t, _: t <= n, step, (0, blank))[1]
    return rows.concat(), rows.size()


def ragged_after_a_first_row(x, n):
    blank = tf.TensorArray("float32", 0, True, infer_shape=False, element_shape=[None, 3])
    start = (1, blank.write(0, x))
    _, rows = tf.while_loop(lambda t, _: t <= n, lambda t, a: (t + 1, a.write(t, x[:t])), start)
    return rows.concat()


def growing_tensor(x, n):
    shapes = (tf.TensorShape([]), tf.TensorShape([None, 3]))
    return tf.while_loop(
        lambda t, _: t < n, lambda t, y: (t + 1, tf.concat([y, y[-1:] * 2], 0)), (0, x), shapes
    )


def nested_loops(x, n):
    def outer(i, total):
        def inner(j, total):
            return j + 1, tf.cond(j % 2 > 0, lambda: total * 0.5, lambda: total + x[j])

        return i + 1, tf.while_loop(lambda j, _: j <= i, inner, (0, total))[1]

    return tf.while_loop(lambda i, _: i < n, outer, (0, tf.ones(3)))


def loop_in_a_branch(x, n):
    def halve():
        return tf.while_loop(lambda y: tf.reduce_max(y) > 0.1, lambda y: [y / 2], [x])

    return tf.cond(n > 0, lambda: tf.nest.flatten(halve())[0], lambda: x)


def written_in_a_branch(x, n):
    blank = tf.TensorArray("float32", 2, element_shape=[3])
    return tf.cond(n > 0, lambda: blank.write(0, x[0]), lambda: blank.write(1, x[1])).stack()


def mapped(x, n):
    scaled = tf.map_fn(lambda row: row * tf.reduce_sum(row), x)
    return scaled, tf.scan(lambda a, b: a * 0.5 + b, x, reverse=True)


def unrolled_array(x, n):
    array = (
        tf.TensorArray("float32", 3, clear_after_read=False).scatter([2, 0], x[:2]).write(1, x[3])
    )
    parts = tf.TensorArray("float32", 2, infer_shape=False).split(x, [1, 3])
    return array.gather([1, 2]), array.read(n % 3), array.stack(), parts.read(1)


def asserts(x, n):
    with tf.control_dependencies([tf.debugging.assert_less(n, 10)]):
        return x + 1


FUNCTIONS = [
    *(nested_branches, constant_branches, cases, recurrence, partly_filled, backwards),
    *(reads_its_own_rows, ragged_rows, ragged_after_a_first_row, growing_tensor, nested_loops),
    *(loop_in_a_branch, written_in_a_branch, mapped, unrolled_array, asserts),
]


@pytest.mark.parametrize("open_axes", [(), (0,)], ids=["fixed", "open"])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_functional_control_flow_agrees(function, open_axes):
    concrete = traced(function, [X, ints(0)], open_axes)
    program = tk.compile(concrete, backend="reference")
    for n in map(ints, (0, 1, 3)):
        assert_agree(program(X, n), concrete(tf.constant(X), tf.constant(n)))


def as_version_1(function):
    outputs = []

    def build():
        x, n = v1.placeholder("float32", [None, 3], "x"), v1.placeholder("int32", [], "n")
        outputs.extend(tf.identity(y).op.name for y in tf.nest.flatten(function(x, n)))

    return version_1(build), outputs


@pytest.mark.parametrize("function", FUNCTIONS)
def test_version_1_control_flow_agrees(function):
    check_graph(*as_version_1(function), *({"x": X, "n": ints(n)} for n in (0, 1, 3)))


def test_a_recurrence_over_a_tensor_array_is_one_native_scan():
    graph, program = check_graph(
        *as_version_1(recurrence), {"x": X}, {"x": normal(7, 3)}, backend="cpu"
    )
    assert program.host_ops == []
    assert [kind for kind in kinds(graph) if kind in ("scan", "while", "scatter_nd")] == ["scan"]


@pytest.mark.parametrize("function", [partly_filled, nested_loops, cases])
def test_control_flow_that_data_steers_is_native(function):
    concrete = traced(function, [X, ints(0)])
    program = tk.compile(concrete, threads=1)
    assert_agree(program(X, ints(3)), concrete(tf.constant(X), tf.constant(3)))
    assert program.host_ops == []


def test_an_array_still_grows_after_a_split():
    def grown(x, n):
        parts = tf.TensorArray("float32", 2, True, infer_shape=False).split(x, [1, 3])
        return parts.write(2, x).concat()

    check_graph(*as_version_1(grown), {"x": X})


def test_an_array_from_before_a_write_is_refused():
    def stale(x, n):
        array = tf.TensorArray("float32", 2, element_shape=[3])
        with tf.control_dependencies([array.write(0, x[0]).flow]):
            return array.write(1, x[1]).stack()

    graph, outputs = as_version_1(stale)
    with pytest.raises(tk.KilnError, match="use the array that the write returns"):
        tk.load(graph, outputs=outputs)


def test_list_ops_agree():
    def stack_machine(x):
        types = {"element_dtype": "float32", "element_shape": [3]}
        items = raw.EmptyTensorList(max_num_elements=-1, **types)
        for row in (x[0], x[2], x[1]):
            items = raw.TensorListPushBack(input_handle=items, tensor=row)
        items, last = raw.TensorListPopBack(input_handle=items, **types)
        longer = raw.TensorListResize(input_handle=items, size=3)
        shape = raw.TensorListElementShape(input_handle=items, shape_type="int32")
        return last, raw.TensorListStack(input_handle=longer, **types), shape

    check(stack_machine, X)


def test_a_function_that_was_differentiated_still_loads():
    function = tf.function(lambda x: recurrence(x, None)[1], autograph=False)
    x = tf.constant(X)

    def with_gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        tape.gradient(y, x)
        return y

    assert_agree(tk.compile(traced(with_gradient, [X]), backend="reference")(X), function(x))


def test_variables_that_change_are_state():
    total, steps, table = tf.Variable(np.ones(3, "f")), tf.Variable(0), tf.Variable(uniform(4, 3))

    def accumulate(x, n):
        tf.cond(n > 0, lambda: total.assign_add(x[0]), lambda: total.assign(total * 2))
        tf.while_loop(lambda i: i < n, lambda i: [i + 1 + 0 * steps.assign_add(2)], [0])
        table.scatter_nd_add([[1]], x[:1])
        table[2].assign(x[3])
        return total + tf.gather(table, n), steps + 0

    concrete = traced(accumulate, [X, ints(0)])
    program = tk.compile(concrete, backend="reference")
    expected = [concrete(tf.constant(X), tf.constant(n)) for n in (2, 0, 1)]
    for n, answer in zip((2, 0, 1), expected, strict=True):
        assert_agree(program(X, ints(n)), answer)
    program.reset()
    assert_agree(program(X, ints(2)), expected[0])


def test_a_write_that_only_a_control_edge_asks_for_is_kept(tmp_path):
    def build():
        n, count = v1.placeholder("int32", [], "n"), v1.Variable(5, use_resource=False)
        bump = tf.cond(n > 0, lambda: v1.assign_add(count, n).op, tf.no_op)
        with tf.control_dependencies([bump]):
            after = tf.identity(count._ref())
        with v1.Session() as session:
            session.run(count.initializer)
            v1.saved_model.simple_save(session, str(tmp_path / "m"), {"n": n}, {"count": after})

    version_1(build)
    program = tk.compile(tmp_path / "m", backend="reference")
    assert [int(program(ints(n))) for n in (2, -4, 1)] == [7, 7, 8]


def liveness(graph):
    model = SourceModel.of(graph.as_graph_def())
    found = Liveness(model.graph, map(Ref, model.graph.nodes), ())
    return lambda name: found.of(Ref.parse(name)), found.predicates


def switched():
    x, p = v1.placeholder("float32", [], "x"), v1.placeholder("bool", [], "p")
    off, on = raw.Switch(data=x, pred=p)
    raw.Merge(inputs=[off + 1, on * 2], name="merged")
    raw.Merge(inputs=[x, on], name="racing")
    tf.add(off, on, name="never")


def test_a_merge_of_both_sides_is_always_live_and_is_one_if():
    graph = version_1(switched)
    live, _ = liveness(graph)
    assert (live("merged"), live("never")) == (True, False)
    feeds = [{"x": np.float32(3), "p": np.array(p)} for p in (True, False)]
    loaded, _ = check_graph(graph, ["merged", "merged:1"], *feeds)
    assert kinds(loaded).count("if") == 1


@pytest.mark.parametrize(
    ("output", "message"),
    [("never", "computed never"), ("mul", "only in a branch"), ("racing", "no structured form")],
)
def test_values_with_no_structured_form_are_refused(output, message):
    with pytest.raises(tk.KilnError, match=message):
        tk.load(version_1(switched), outputs=[output])


def test_predicates_compare_by_meaning():
    p = Predicates()
    a, b, c = map(p.atom, "abc")
    assert p.both(p.either(a, b), c) is p.either(p.both(a, c), p.both(c, b))
    assert p.both(a, b) is not p.both(a, p.negated(b))
    assert p.either(p.both(a, b), p.both(a, p.negated(b))) is a


def three_ways(index):
    def build():
        x = v1.placeholder("float32", [], "x")
        i = v1.placeholder("int32", [], "i") if index is None else tf.constant(index)
        attrs = {"T": x.op.node_def.attr["dtype"], "num_outs": v1.AttrValue(i=3)}
        sides = x.graph._create_op_internal("_SwitchN", [x, i], name="s", attrs=attrs).outputs
        raw.Merge(inputs=[sides[0] + 1, sides[1] * 2, -sides[2]], name="y")

    return version_1(build)


def test_the_last_side_of_a_three_way_switch_takes_every_other_index():
    live, p = liveness(three_ways(None))
    assert p.both(live("s:0"), live("s:1")) is False
    assert live("s:2") is p.negated(p.either(live("s:0"), live("s:1")))
    feeds = [{"x": np.float32(3), "i": ints(i)} for i in (0, 1, 2, 7, -1)]
    check_graph(three_ways(None), ["y"], *feeds)
    live, _ = liveness(three_ways(7))
    assert [live(f"s:{port}") for port in range(3)] == [False, False, True]
    assert "if" not in kinds(check_graph(three_ways(7), ["y"], {"x": np.float32(3)})[0])


def test_variables_of_one_loop_are_live_together():
    def build():
        n = v1.placeholder("int32", [], "n")
        for name, limit in (("a", n), ("b", n * 2)):
            tf.while_loop(
                lambda i, j, k=limit: i < k, lambda i, j: (i + 1, j + i), (0, 0), name=name
            )

    live, _ = liveness(version_1(build))
    assert live("a/Merge") is live("a/Merge_1") and live("a/Identity") is live("a/Identity_1")
    assert live("a/Merge") is not live("b/Merge") and live("a/Identity") is not live("b/Identity")
    assert live("a/Merge") is not live("a/Identity") and live("a/Exit") is True


def test_a_training_branch_that_is_off_by_default_goes():
    def build():
        x = v1.placeholder("float32", [4, 3], "x")
        training = v1.placeholder_with_default(False, [], "training")
        tf.identity(tf.cond(training, lambda: tf.math.lgamma(x), lambda: x * 2), "y")

    graph, _ = check_graph(version_1(build), ["y"], {"x": X})
    assert [spec.name for spec in graph.inputs] == ["x"] and "if" not in kinds(graph)
    with pytest.raises(tk.KilnError, match="Lgamma"):
        tk.compile(tk.load(version_1(build), inputs=["x", "training"], outputs=["y"]))


def test_a_stopped_gradient_stays_stopped_and_hides_no_pattern():
    def function(x):
        mean, variance = tf.nn.moments(x, [1], keepdims=True)
        return tf.nn.batch_normalization(x, mean, variance, None, None, 0.1) * tf.stop_gradient(x)

    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(X))
        y = function(x)
    wanted, graph = tape.gradient(y, x), tk.load(traced(function, [X]))
    for source in (graph, tk.optimize(graph)):
        slope = tk.gradients(source, of=graph.outputs[0].name, wrt=[graph.inputs[0].name])
        assert_agree(tk.compile(slope, backend="reference")(X), wanted)
        assert "layer_norm" in kinds(tk.Graph(optimized(source._module)))
