"""`tensorkiln.train`: loaded weights as variables, and optimisers against PyTorch's."""

import copy
import pickle

import numpy as np
import pytest
from autodiff.test_graphs import tied_gradients, tied_model
from onnx import helper
from onnx_support import Const, Sym, assert_same, make_model, normal, parse_model, run_ort

import tensorkiln as tk
import tensorkiln.array as xp
from tensorkiln import nn, train

node = helper.make_node


def classifier(**changes):
    weights = {
        "body.weight": normal(4, 2, 3, 3) / 3,
        "body.bias": normal(4),
        **{f"norm.{name}": normal(4, seed=len(name)) for name in ("scale", "bias", "running_mean")},
        "norm.running_var": normal(4) ** 2 + 1,
        "gain": np.float32(0.5),
        "head.weight": normal(3, 16) / 4,
        "head.bias": normal(3),
        "mask": np.float32([0, 0, -1e9]),
    } | changes
    nodes = [
        node("Conv", ["x", "body.weight", "body.bias"], ["a"], "body"),
        node("BatchNormalization", ["a", *(n for n in weights if n.startswith("norm"))], ["b"]),
        node("Relu", ["b"], ["c"]),
        node("Flatten", ["c"], ["d"]),
        node("Mul", ["d", "gain"], ["e"]),
        node("Gemm", ["e", "head.weight", "head.bias"], ["logits"], "head", transB=1),
        node("Add", ["logits", "mask"], ["masked"]),
    ]
    inputs = {"x": Sym(normal(8, 2, 4, 4), "n", 2, 4, 4)} | {
        k: Const(x) for k, x in weights.items()
    }
    return make_model(nodes, inputs, ["logits", "masked"])


def test_parameters_are_chosen_and_statistics_scalars_and_masks_are_not():
    graph = tk.load(classifier()[0])
    shapes = {name: x.shape for name, x in train.Model(graph).variables.items()}
    assert shapes == {
        "body.weight": (4, 2, 3, 3),
        "body.bias": (4,),
        "norm.scale": (4,),
        "norm.bias": (4,),
        "head.weight": (3, 16),
        "head.bias": (3,),
    }
    assert set(train.Model(graph, "norm.*").variables) == {"norm.scale", "norm.bias"}
    assert set(train.Model(graph, ["gain", "head.w*"]).variables) == {"gain", "head.weight"}


@pytest.mark.parametrize("weight", ["float[1, 1] w = {2}", "float[1, 2] w = {1, 20000}"])
def test_the_weight_of_a_product_is_no_scalar_or_mask(weight):
    graph = tk.load(parse_model(f"f (float[n, 1] x) => (y) <{weight}> {{y = MatMul(x, w)}}"))
    assert list(train.Model(graph).variables) == ["w"]


def test_variables_with_one_value_stay_two_weights():
    start, x = xp.ones(2), np.float32([2, 3])
    gain, shift = tk.Variable(start, name="gain"), tk.Variable(start, name="shift")
    graph = tk.function(lambda x: x * gain + shift + x * x * start).graph(x)
    slopes = tk.gradients(graph, of="output", wrt=["gain", "shift"])
    assert_same(tk.compile(slopes, backend="reference")(x), [x, x / x])
    model = train.Model(graph, ["gain", "shift"])
    model.variables["shift"].assign(model.variables["gain"])
    assert train.Model(model.graph()).variables.keys() >= {"gain", "shift"}


def test_fine_tuning_is_native_and_saves_the_new_weights(tmp_path):
    source, feeds = classifier()
    graph, labels = tk.load(source), np.arange(8) % 3
    model = train.Model(graph, ["head.*", "body.bias"])
    untrained, optimizer = model.graph(), train.Adam(model.variables, 0.1)

    @tk.function(threads=1)
    def step(x, labels):
        return optimizer.minimize(lambda: nn.cross_entropy(model(x=x)[0], labels))

    losses = [float(step(feeds["x"], labels)) for _ in range(40)]
    assert losses[-1] < losses[0] / 2 and step.host_ops == []
    wanted = run_ort(*classifier(**{k: x.numpy() for k, x in model.variables.items()}))
    trained = model.graph()
    assert (trained.inputs, trained.outputs) == (graph.inputs, graph.outputs)
    assert_same([np.asarray(y) for y in model(feeds["x"])], wanted)
    step(feeds["x"], labels)
    tk.save(trained, tmp_path / "trained.onnx")
    assert_same(run_ort(tmp_path / "trained.onnx", feeds), wanted)
    fixed = tk.compile(trained, backend="reference", shapes={"x": (8, 2, 4, 4)})
    assert_same(fixed(feeds["x"]), wanted)
    for same in (graph, untrained):
        assert_same(tk.compile(same, backend="reference")(feeds["x"]), run_ort(source, feeds))
    assert train.Model(trained).variables.keys() == train.Model(graph).variables.keys()


def test_an_eager_tape_sees_both_uses_of_a_tied_weight():
    source, feeds = tied_model()
    model = train.Model(tk.load(source))
    with tk.GradientTape() as tape:
        logits, _ = model(feeds)
    found = tape.gradient(logits, [model.variables[name] for name in ("table", "bias")])
    wanted = [np.float32(x) for x in tied_gradients(feeds["ids"])[:2]]
    assert_same(list(map(np.asarray, found)), wanted)


def test_weights_inside_a_branch_and_a_size_that_broadcasts():
    text = """f (float[n] x, float[m] y, bool c) => (z) {
        s = Mul(x, y)
        z = If(c) <then_branch = a () => (p) <float[3] w = {1, 2, 3}> {p = Mul(s, w)},
                   else_branch = b () => (q) {q = Neg(s)}>}"""
    model = train.Model(tk.load(parse_model(text)))
    optimizer = train.SGD(model.variables, 1.0)
    inputs = np.float32([2]), np.float32([1, 1, 4]), np.array(True)
    tk.function(lambda *xs: optimizer.minimize(model, *xs), backend="reference")(*inputs)
    np.testing.assert_array_equal(model.variables["w"], [-1, 0, -5])
    np.testing.assert_array_equal(
        tk.compile(model.graph(), backend="reference")(*inputs), [-2, 0, -40]
    )


def test_a_tflite_model_trains(tmp_path):
    source, feeds = classifier()
    tk.save(tk.load(source, shapes={"x": (8, 2, 4, 4)}, outputs=["logits"]), tmp_path / "m.tflite")
    model = train.Model(tk.load(tmp_path / "m.tflite"))
    assert sorted(x.size for x in model.variables.values()) == [3, 4, 48, 72]
    optimizer = train.Adam(model.variables, 0.03)

    @tk.function(backend="reference")
    def step(x):
        return optimizer.minimize(lambda: xp.mean(model(x) ** 2))

    losses = [float(step(feeds["x"])) for _ in range(20)]
    tk.save(model.graph(), tmp_path / "trained.tflite")
    after = tk.compile(tmp_path / "trained.tflite", backend="reference")(feeds["x"])
    assert np.mean(after**2) == pytest.approx(float(step(feeds["x"])), rel=1e-4)
    assert losses[-1] < losses[0] / 4


def test_a_model_with_state_starts_each_call_afresh():
    gain, total = tk.Variable([2.0, 3.0], name="gain"), tk.Variable([1.0, 1.0])
    x = np.float32([1, 10])
    model = train.Model(tk.function(lambda x: total.assign_add(x * gain)).graph(x))
    for _ in range(2):
        with tk.GradientTape() as tape:
            y = model(x)
        assert y.tolist() == [3, 31]
    assert tape.gradient(y, model.variables)["gain"].tolist() == [1, 10]
    model.variables["gain"].assign([5, 0])
    program = tk.compile(model.graph(), backend="reference")
    assert [program(x).tolist() for _ in range(2)] == [[6, 1], [11, 1]]


def test_a_traced_graph_keeps_the_names_and_shapes_of_its_variables():
    w = tk.Variable(normal(3, 2), name="w")
    graph = tk.function(lambda x: nn.linear(x, w)).graph(x := normal(4, 2))
    assert train.Model(graph).variables["w"].shape == (3, 2)
    found = tk.compile(tk.gradients(graph, of="output", wrt=["w"]), backend="reference")(x)
    assert_same([found], [np.tile(x.sum(0), (3, 1))])


@pytest.mark.parametrize(
    ("kind", "options", "wanted"),
    [
        (train.SGD, {}, [0.306537999624, -3.79818177127]),
        (train.SGD, {"momentum": 0.8, "weight_decay": 0.1}, [0.133041421384, -4.36329587503]),
        (train.SGD, {"momentum": 0.8, "nesterov": True}, [0.0910954229865, -4.8337432617]),
        (train.Adam, {"betas": (0.5, 0.9)}, [0.265286836139, -3.24767525456]),
        (train.Adam, {"weight_decay": 0.1}, [0.248804235737, -3.170316226]),
    ],
)
def test_optimisers_agree_with_pytorch(kind, options, wanted):
    """The figures are those of PyTorch 2.13's SGD, Adam and AdamW, which take long to import."""
    start = np.array([0.5, -3.0])
    w, idle = tk.Variable(start), tk.Variable(start)
    optimizer = kind([w, idle], **options)

    def step():
        return optimizer.minimize(lambda: xp.sin(w) * w)

    # Traced and eager steps share their state.
    for turn, call in enumerate([step, tk.function(step, backend="reference")] * 3):
        optimizer.learning_rate = 0.1 / (1 + turn)
        call()
    np.testing.assert_allclose(w.numpy(), wanted, rtol=1e-10)
    np.testing.assert_array_equal(idle, start)


@pytest.mark.parametrize("traced", [False, True])
def test_adam_counts_for_each_variable_the_steps_that_moved_it(traced):
    """The figures are those of PyTorch 2.13's AdamW."""
    always, seldom = tk.Variable(np.ones(1)), tk.Variable(np.ones(1))
    optimizer = train.Adam([always, seldom], 0.1)

    def step(both):
        optimizer.minimize(lambda: xp.sin(always) * (seldom if both else 1))

    step = tk.function(step, backend="reference") if traced else step
    for turn in range(6):
        step(turn % 3 == 2)
    np.testing.assert_allclose([always.item(), seldom.item()], [0.396507363094, 0.80298102888])


def test_adam_keeps_its_moments_of_half_floats_in_float32():
    w = tk.Variable(np.ones(2, np.float16))
    train.Adam([w], 0.25).apply([np.float16([1e-4, 0])])
    assert w.dtype == np.float16 and w.numpy().tolist() == [0.75, 1]


def test_gradients_by_name_may_come_in_any_order():
    variables = {"a": tk.Variable(np.zeros(1)), "b": tk.Variable(np.zeros(1))}
    train.SGD(variables, 1).apply({"b": [2.0], "a": [1.0]})
    assert [x.numpy().item() for x in variables.values()] == [-1, -2]


def test_a_pickled_optimiser_goes_on_where_it_was():
    optimizer = train.Adam([tk.Variable(normal(3))], 0.1)
    optimizer.apply([normal(3, seed=1)])
    twins = optimizer, pickle.loads(pickle.dumps(optimizer))
    for twin in twins:
        twin.apply([normal(3, seed=2)])
    np.testing.assert_array_equal(*(twin.variables[0].numpy() for twin in twins))


def test_a_variable_that_is_not_trainable_is_left_alone():
    w, frozen = tk.Variable(1.0), tk.Variable(1.0, trainable=False)
    train.SGD([w, frozen], 0.5).minimize(lambda: w * frozen)
    assert (w.item(), frozen.item()) == (0.5, 1)
    with pytest.raises(AttributeError):
        w.trainable = False


def test_a_learning_rate_that_was_read_stays_as_it_was():
    optimizer = train.SGD([variable()], 1.0)
    first = optimizer.learning_rate
    for _ in range(2):
        optimizer.learning_rate = first / 2
    optimizer.learning_rate *= 0.25
    assert (first.item(), optimizer.learning_rate.item()) == (1, 0.125)
    with pytest.raises(AttributeError):
        optimizer.lr = 0.1


def test_a_deep_copy_of_a_model_has_its_own_variables():
    source, feeds = classifier()
    model = train.Model(tk.load(source))
    best = copy.deepcopy(model)
    model.variables["head.bias"].assign_add(1)
    assert_same(tk.compile(best.graph(), backend="reference")(feeds["x"]), run_ort(source, feeds))


def variable():
    return tk.Variable(normal(2), name="w")


def loaded():
    return tk.load(classifier()[0])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: train.Model("model.onnx"), "call load first"),
        (lambda: train.Model(loaded(), "haed.weight"), "no weight matches.*'head.weight'"),
        (lambda: train.Model(loaded(), []), "trainable is empty"),
        (lambda: train.Model(loaded(), [3]), "list of names or patterns"),
        (
            lambda: train.Model(tk.load(parse_model("f (float[2] x) => (y) {y = Neg(x)}"))),
            "no float",
        ),
        (lambda: train.Model(loaded())(), "'x'"),
        (lambda: train.SGD([]), "at least one variable"),
        (lambda: train.SGD([normal(2)]), "float variables.*not ndarray"),
        (lambda: train.SGD([variable()], -1), "learning_rate must be"),
        (lambda: train.SGD([variable()], momentum=1), "momentum must be"),
        (lambda: train.SGD([variable()], nesterov=True), "needs a momentum"),
        (lambda: train.Adam([variable()], betas=0.9), "betas must be two"),
        (lambda: train.Adam([variable()]).apply([]), "0 gradients were given for 1"),
        (lambda: train.Adam([variable()]).apply([normal(3)]), "gradient of 'w' has the shape"),
        (lambda: train.Adam([variable()]).apply({"v": normal(2)}), "no variable 'v'"),
        (lambda: train.Adam([variable()]).minimize(variable()), "not the loss itself"),
        (lambda: train.Adam([variable()]).minimize(variable), "depends on none"),
        (lambda: train.SGD([w := variable()]).minimize(lambda: [w, w * w]), "first in a tuple"),
        (lambda: train.SGD([variable()]).apply(None), "a list or a dict of gradients"),
    ],
)
def test_mistakes_say_what_to_do(mistake, message):
    with pytest.raises(tk.KilnError, match=message):
        mistake()


def test_a_saved_function_can_be_trained_by_its_variables_names(tmp_path):
    weight, bias = (
        tk.Variable(normal(*shape), name=f"head.{name}")
        for name, shape in (("weight", (3, 4)), ("bias", (3,)))
    )
    tk.save(
        tk.function(lambda x: nn.linear(x, weight, bias)).graph(normal(2, 4)), tmp_path / "m.onnx"
    )
    model = train.Model(tk.load(tmp_path / "m.onnx"), ["head.*"])
    assert sorted(x.size for x in model.variables.values()) == [3, 12]
