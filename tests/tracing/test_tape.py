"""The gradient tape, eagerly and inside traced functions. Expected values are worked cases."""

import gc
import types
import weakref

import numpy as np
import pytest

import tensorkiln as tk
import tensorkiln.array as xp
from tensorkiln import nn


@pytest.fixture(params=["eager", "traced"])
def run(request):
    def call(function, *arguments, backend="cpu"):
        arrays = [np.array(x, np.float32) for x in arguments]
        if request.param == "eager":
            results = function(*map(xp.asarray, arrays))
        else:
            results = tk.function(function, threads=1, backend=backend)(*arrays)
        return [x if x is None else np.asarray(x).tolist() for x in results]

    return call


def derivatives(function, orders=1):
    def take(x):
        with tk.GradientTape() as tape:
            tape.watch(x)
            found = [function(x)] if orders == 1 else derivatives(function, orders - 1)(x)
        return [*found[orders == 1 :], tape.gradient(found[-1], x)]

    return take


def test_variables_are_watched_when_read(run):
    w, frozen = tk.Variable(np.array([1, 2, 3], "float32")), tk.Variable(2.0, trainable=False)

    def gradients():
        with tk.GradientTape() as tape:
            loss = xp.sum(w * w) + frozen
        assert [id(v) for v in tape.watched_variables()] == [id(w)]
        return tape.gradient(loss, [w, frozen])

    assert run(gradients) == [[2, 4, 6], None]


def test_only_a_persistent_tape_answers_twice(run):
    def gradients(x, persistent=True):
        with tk.GradientTape(persistent=persistent) as tape:
            tape.watch(x)
            y = x * x
            z = y * y
        return tape.gradient(z, x), tape.gradient(y, x), tape.gradient(z, y)

    assert run(gradients, 3) == [108, 6, 18]
    with pytest.raises(tk.KilnError, match="persistent=True"):
        run(lambda x: gradients(x, False), 3)


def test_nested_tapes_give_higher_orders(run):
    assert run(derivatives(lambda x: x * x * x, 3), 3) == [27, 18, 6]


def test_what_is_unwatched_or_not_a_float_is_not_recorded(run):
    def gradients(x):
        whole = xp.astype(x, xp.int32)
        with tk.GradientTape(persistent=True) as tape:
            tape.watch(whole)
            y, z = x * x, whole * whole
        assert tape._ops == []
        return (
            tape.gradient(y, x),
            tape.gradient(z, whole),
            tape.gradient(y, x, unconnected="zeros"),
        )

    assert run(gradients, [3, 4]) == [None, None, [0, 0]]


def test_structures_and_upstream_gradients(run):
    def gradients(a, b):
        with tk.GradientTape() as tape:
            tape.watch({"a": a, "b": b})
            y = a * b
        found = tape.gradient([y, y, a], {"a": a, "b": (b,)}, [[1, 10], None, 100])
        return found["a"], found["b"][0]

    assert run(gradients, [1, 2], 3) == [[106, 133], 24]


def test_constants_can_be_watched(run):
    outside = xp.asarray(2.0)
    square = derivatives(lambda x: x * x)
    assert run(lambda: square(xp.asarray(3.0)) + square(outside)) == [6, 4]


@pytest.mark.parametrize(("x", "expected"), [(2, [12, 12]), (-2, [-4, 2])])
def test_through_a_branch(run, x, expected):
    function = derivatives(lambda x: tk.cond(x > 0, lambda: x * x * x, lambda: x * x), 2)
    assert run(function, x) == expected


def test_through_a_loop_whose_length_depends_on_data(run):
    def power(x):
        return tk.while_loop(lambda y: y < 10, lambda y: y * x, [x])[0]

    assert run(derivatives(power), 2) == [32]
    assert run(derivatives(power, 2), 2, backend="reference") == [32, 48]


def test_each_read_counts_and_an_assignment_passes_no_gradient(run):
    v = tk.Variable(1.0)

    def body(i, total):
        total = total + v * v
        tk.cond(i == 0, lambda: v.assign(v * 3), lambda: v.assign_add(1))
        return i + 1, total

    def gradients():
        early = v.read()
        with tk.GradientTape() as tape:
            _, total = tk.while_loop(lambda i, total: i < 3, body, (0, 0.0))
            total = total + early * v
        return total, tape.gradient(total, v), v

    # The loop reads 1, 3 and 4, and leaves 5.
    assert run(gradients) == [1 + 9 + 16 + 5, 2 + 6 + 8 + 1, 5]


def test_training_inside_a_loop(run):
    w = tk.Variable(8.0)

    def step(i):
        with tk.GradientTape() as tape:
            loss = w * w
        w.assign_sub(0.25 * tape.gradient(loss, w))
        return i + 1

    assert run(lambda: [*tk.while_loop(lambda i: i < 3, step, (0,)), w]) == [3, 1]


def test_through_indexing(run):
    def picked(x):
        return xp.sum(x[[0, 0, 2]]) + xp.sum(x[x > 2] * 10) + xp.sum(x.at[1].set(0) * 100)

    assert run(derivatives(picked), [1, 2, 3]) == [[102, 0, 111]]


def test_stopped_and_custom_gradients(run):
    limit, w = tk.Variable(2.0, trainable=False), tk.Variable(3.0)

    @nn.custom_gradient
    def scaled(x, factor):
        return x * factor, lambda u: (xp.minimum(u * factor, limit), 7 * u)

    def gradients(x):
        with tk.GradientTape() as tape:
            tape.watch(x)
            y = scaled(x, w) + x * nn.stop_gradient(x)
        return y, *tape.gradient(y, [x, w])

    assert run(gradients, 5) == [40, 2 + 5, 7]


def test_a_custom_gradient_has_higher_orders(run):
    @nn.custom_gradient
    def rounded(x):
        return xp.round(x), lambda u: u * x * x

    assert run(derivatives(rounded, 2), 1.5) == [2.25, 3]


W = tk.Variable(1.0, name="w")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x * W, lambda u: u), "reads the variable 'w'.*positional argument"),
        (lambda x: (x, lambda u: (u, u)), "takes 1 tensors.*returns 2"),
        (lambda x: (x, lambda u: xp.ones(3)), r"returns float32\[3\]"),
        (lambda x: x, "must return its results and a function"),
    ],
)
def test_a_faulty_custom_gradient_is_explained(run, function, message):
    with pytest.raises(tk.KilnError, match=message):
        run(derivatives(nn.custom_gradient(function)), [1, 2])


def test_an_eager_tape_follows_compiled_calls():
    w, calls = tk.Variable(2.0), tk.Variable(0)

    @tk.function
    def cube(x):
        calls.assign_add(1)
        return x * x * x * w

    x = xp.asarray(3.0)
    assert list(map(float, derivatives(cube, 2)(x))) == [54, 36]
    with tk.GradientTape() as tape:
        y = cube(np.float32(3))
    w.assign(100)
    assert (float(tape.gradient(y, w)), int(calls)) == (27, 2)


def test_an_eager_tape_follows_a_tensor_that_a_function_closes_over():
    gradient = derivatives(lambda x: tk.function(lambda: x * x)())(xp.asarray(3.0))
    assert float(*gradient) == 6


def test_misuse_is_explained():
    with tk.GradientTape() as tape:
        with pytest.raises(tk.KilnError, match="asarray"):
            tape.watch(np.ones(3))
        with pytest.raises(tk.KilnError, match="into or out of a traced function"):
            tk.function(tape.watch)(np.ones(3))
        with pytest.raises(tk.KilnError, match=r"cannot follow.*numpy\.cbrt"):
            np.cbrt(W)


def test_eager_results_keep_no_history_alive():
    gc.disable()
    try:
        with tk.GradientTape() as tape:
            middle = W * xp.ones(100)
            loss = xp.sum(middle * middle)
        alive = weakref.ref(middle._contents())
        del middle
        assert alive() is not None
        gradient = tape.gradient(loss, W)
        gc.collect()
        assert alive() is None and float(gradient) == 200
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "detour",
    [np.cbrt, np.linalg.norm, lambda x: np.dot(x, [1, 2]), lambda x: np.concatenate([x, x])],
)
def test_numpy_cannot_cut_a_gradient_off_unseen(detour):
    w = tk.Variable([1.0, 2.0])
    with tk.GradientTape() as tape:
        with pytest.raises(tk.KilnError, match=r"cannot follow this use of numpy\.\w+: use"):
            detour(w * 2)
        assert np.allclose(w, [1, 2]) and not np.zeros_like(w).any()
        assert detour(np.asarray(w)).all()
        loss = np.sum(np.transpose(w) ** 2)
    assert tape.gradient(loss, w).tolist() == [2, 4]
    assert detour(w).all()


def test_sources_may_be_any_mapping_or_its_values():
    weights = types.MappingProxyType({"a": tk.Variable(2.0), "b": tk.Variable(3.0)})
    with tk.GradientTape(persistent=True) as tape:
        product = weights["a"] * weights["b"]
    assert tape.gradient(product, weights) == {"a": 3, "b": 2}
    assert tape.gradient(product, weights.values()) == [3, 2]


def test_a_third_derivative_through_an_open_ended_loop_is_of_bounded_size():
    def fourth_power(x):
        return tk.while_loop(lambda y: y < 10, lambda y: y * x, x)

    third = tk.function(lambda x: derivatives(fourth_power, 3)(x)[-1])
    assert len(list(third.graph(np.float32(2))._module.body.walk())) < 10_000


def test_the_norm_has_no_gradient_of_nan_at_zero(run):
    def slopes(x):
        with tk.GradientTape() as tape:
            tape.watch(x)
            norms = xp.linalg.vector_norm(x, axis=1)
        return tape.gradient(norms, [x])

    assert run(slopes, [[0, 0], [0, -2]]) == [[[0, 0], [0, -1]]]


def test_ties_and_zero_lengths_have_pytorchs_gradients(run):
    assert run(derivatives(lambda x: xp.logaddexp(x, 0)), 0) == [0.5]
    assert run(derivatives(xp.std), [3, 3]) == [[0, 0]]
    assert run(derivatives(lambda x: xp.log2(x) * np.log(2)), 4) == [pytest.approx(0.25)]
    assert run(derivatives(lambda x: x % 2 + x % -2), [0, 2, -2]) == [[2, 2, 2]]
    assert run(derivatives(lambda x: xp.linalg.vector_norm(x, ord=0.5)), [0, 4]) == [[0, 1]]


def test_a_tape_does_not_take_what_it_cannot_see_in_a_branch_for_unconnected():
    def slope(x, inside):
        with tk.GradientTape() as tape:
            tape.watch(x)
            y = x * x
            return tk.cond(x > 0, lambda: tape.gradient(y * x if inside else y, x), lambda: x)

    compiled = tk.function(slope, backend="reference")
    assert compiled(np.float32(3), False) == 6
    with pytest.raises(tk.KilnError, match=r"inside a branch or loop.*make a tape there"):
        compiled(np.float32(3), True)


def test_a_custom_gradient_cannot_drop_a_tensor_that_it_closes_over(run):
    def scaled(x, factor):
        return nn.custom_gradient(lambda a: (a * factor, lambda u: u * factor))(x)

    with pytest.raises(tk.KilnError, match=r"watched tensor.*positional argument"):
        run(derivatives(lambda x: scaled(x, x * 2)), 3)
    assert run(derivatives(lambda x: scaled(x, nn.stop_gradient(x) * 2)), 3) == [6]


def test_a_tape_that_was_never_entered_is_refused():
    with pytest.raises(tk.KilnError, match="within `with tape:`"):
        tk.GradientTape().gradient(W * 2, W)


def test_an_eager_tape_sees_the_dropout_that_a_compiled_call_drew():
    x = xp.ones(64)
    with tk.GradientTape() as tape:
        tape.watch(x)
        y = tk.function(nn.dropout, backend="reference")(x)
    assert tape.gradient(y, x).tolist() == y.tolist() and set(y.tolist()) == {0, 2}
