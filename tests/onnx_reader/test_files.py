"""How real files bend the format, and how broken ones are reported."""

import mmap

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_support import (
    Const,
    Sym,
    assert_same,
    check_model,
    complete,
    interpret,
    make_model,
    normal,
    op_model,
    parse_model,
    run_ort,
)

from tensorkiln import onnx_backend, ops
from tensorkiln.errors import InputError, KilnError, ModelError, UnsupportedError
from tensorkiln.formats.onnx.read import read
from tensorkiln.ops.custom import unknown_ops

X, W = normal(4, 3), normal(3, 500)
CHAIN = """g (float[n, 3] x, float[n, 3] y) => (float[wrong, 9] z) {
    a = Relu(x) b = Concat<axis = 0>(a, a) c = Concat<axis = 0>(y, y) z = Add(b, c) }"""


def shapes(specs):
    return {spec.name: spec.shape for spec in specs}


def kinds(module):
    return {op.kind for op in module.body.walk()}


def test_shapes_are_inferred_and_not_believed():
    assert shapes(read(parse_model(CHAIN)).outputs) == {"z": ("2*n", 3)}


def test_unnamed_sizes_get_names_of_their_own():
    model, _ = op_model("Neg", Sym(normal(1, 2, 3, 4), None, -1, "?", "in0_0"))
    assert shapes(read(model).inputs) == {"in0": ("in0_0_", "in0_1", "in0_2", "in0_0")}


def test_a_given_size_reaches_every_input_that_names_it():
    assert shapes(read(parse_model(CHAIN), shapes={"x": (5, 3)}).inputs)["y"] == (5, 3)
    with pytest.raises(ModelError, match="the inputs are 'x', 'y'"):
        read(parse_model(CHAIN), shapes={"q": (1,)})
    with pytest.raises(ModelError, match="has 2 axes"):
        read(parse_model(CHAIN), shapes={"x": (1,)})


def test_cutting():
    model = parse_model(CHAIN)
    module = read(model, inputs=["a"], outputs=["b"])
    assert shapes(module.inputs) == {"a": ("n", 3)}
    assert_same(interpret(module, {"a": X}), [np.concatenate([X, X])])
    assert shapes(read(model, inputs=["b"]).inputs) == {"b": ("b_0", 3), "y": ("n", 3)}
    with pytest.raises(ModelError, match="no tensor 'q'"):
        read(model, outputs=["q"])


def test_unsorted_nodes_and_initializers_listed_as_inputs():
    nodes = [helper.make_node("Neg", ["p:0"], ["0"]), helper.make_node("MatMul", "xw", ["p:0"])]
    model, feeds = make_model(nodes, {"x": X, "w": Const(W)}, ["0", "x"])
    model.graph.input.append(helper.make_tensor_value_info("w", 1, W.shape))
    module = read(model)
    assert module.input_names == ["x"]
    assert [(op.origin, op.result.name) for op in module.body.ops[1:]] == [
        ("MatMul 'p:0'", "p:0"),
        ("Neg '0'", "0"),
    ]
    check_model(model, feeds)


def test_names_that_are_not_utf8(tmp_path):
    data = parse_model("g (float[qq] qq) => (y) { y = Neg(qq) }").SerializeToString()
    (path := tmp_path / "model.onnx").write_bytes(data.replace(b"qq", b"q\xff"))
    assert shapes(read(path).inputs) == {r"q\xff": (r"q\xff",)}


def test_a_long_chain_needs_no_recursion():
    nodes = [helper.make_node("Neg", [f"t{i}"], [f"t{i + 1}"]) for i in range(3000)]
    model, feeds = make_model(nodes[::-1], {"t0": X}, ["t3000"])
    assert_same(interpret(read(model), feeds), [X])


def test_an_unknown_rank_and_then_an_axis_are_asked_for():
    model, feeds = op_model("ReduceSum", X, np.array([1]))
    model.graph.input[0].type.tensor_type.ClearField("shape")
    assert read(model).pending.needs.ranks == {"in0"}
    assert read(model, shapes={"in0": ("n", 3)}).pending.needs.values == {"in1"}
    check_model(model, feeds)


def test_a_reread_does_not_see_later_edits():
    model, feeds = op_model("ReduceSum", X, np.array([1]))
    module, expected = read(model), run_ort(model, feeds)
    model.graph.node[0].op_type = "ReduceMax"
    assert_same(interpret(complete(module, feeds), feeds), expected)


@pytest.mark.parametrize(
    ("steps", "folds"),
    [
        ("q = Div(f, three) g = Ceil(q)", True),
        ("q = Mul(f, half) g = Floor(q)", True),
        ("q = Mul(f, half) r = Add(q, half) g = Mul(r, three)", True),
        ("g = Mul(f, tenth)", False),
    ],
)
def test_sizes_pass_through_float_arithmetic(steps, folds):
    model = parse_model(f"""g (float[n] x) => (y)
        <float three = {{3}}, float half = {{0.5}}, float tenth = {{0.7}}> {{
        s = Shape(x) f = Cast<to = 1>(s) {steps} k = Cast<to = 7>(g) y = ConstantOfShape(k) }}""")
    module = read(model)
    assert (ops.read_sizes not in kinds(module)) == folds
    for n in range(12):
        feeds = {"x": normal(n)}
        assert_same(interpret(module, feeds), run_ort(model, feeds))


def test_an_empty_cache_needs_no_reread():
    model = parse_model("""g (float[b, past, 4] k, float[b, n, 4] x) => (y)
        <int64[1] one = {1}, int64[1] last = {-1}, int64[1] far = {9223372036854775807},
         int64[4] heads = {0, 0, 2, -1}> {
        all = Concat<axis = 1>(k, x) split = Reshape(all, heads) y = Slice(split, last, far, one)
    }""")
    feeds = {"k": normal(2, 0, 4), "x": normal(2, 3, 4)}
    assert shapes(read(model).outputs) == {"y": ("b", 1, 2, 2)}
    check_model(model, feeds)


def test_a_symbolic_size_that_stretches_is_caught():
    model, feeds = op_model("Add", Sym(X, "n", 3), Sym(X[:1], "m", 3))
    with pytest.raises(InputError, match="does not broadcast"):
        interpret(read(model), feeds)
    check_model(model, feeds, reread=True)


def test_all_unknown_ops_are_listed_and_can_be_defined():
    nodes = [
        helper.make_node("Foo", "x", "a", k=2.0),
        helper.make_node("Bar", "a", "y", domain="d"),
    ]
    model, feeds = make_model(nodes, {"x": X}, ["y"])
    assert unknown_ops(read(model)) == ["Foo", "d::Bar"]
    model.graph.value_info.append(helper.make_tensor_value_info("a", 1, ["n", 3]))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, [4, 3]))
    assert read(model).pending is None
    assert unknown_ops(read(model)) == ["Foo", "d::Bar"]
    custom = {
        "Foo": lambda b, call: b.mul(call.operands[0], call.attributes["k"]),
        "d::Bar": lambda b, call: b.neg(call.operands[0]),
    }
    assert_same(interpret(read(model, custom=custom), feeds), [-2 * X])


def test_metadata_is_kept():
    model = parse_model(CHAIN)
    helper.set_model_props(model, {"labels": "cat,dog"})
    assert read(model).metadata["onnx"]["props"] == {"labels": "cat,dog"}


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "folder" / "model.onnx"
    path.parent.mkdir()
    model, _ = op_model("MatMul", X, Const(W))
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    return path


def test_external_weights_are_mapped(external):
    module = read(external)
    assert_same(interpret(module, {"in0": X}), [X @ W])
    array = module.body.ops[0].value
    while isinstance(array, np.ndarray):
        array = array.base
    assert isinstance(array.obj, mmap.mmap)
    assert module.metadata["external_files"] == [str(external.with_name("weights.bin"))]


def test_external_weights_that_are_missing_or_short(external):
    weights = external.with_name("weights.bin")
    with pytest.raises(ModelError, match="pass the model's path"):
        read(onnx.load(external, load_external_data=False))
    weights.write_bytes(b"1234")
    with pytest.raises(ModelError, match="cut short"):
        read(external)
    weights.unlink()
    with pytest.raises(ModelError, match=r"cannot read the weights in 'weights\.bin'"):
        read(external)


def test_external_weights_outside_the_folder(external, tmp_path):
    moved = external.with_name("weights.bin").rename(tmp_path / "weights.bin")
    for location in ("../weights.bin", str(moved)):
        model = onnx.load(external, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        external.write_bytes(model.SerializeToString())
        with pytest.raises(ModelError, match="outside the model's folder"):
            read(external)


def short_data():
    model, _ = op_model("MatMul", X, Const(W))
    model.graph.initializer[0].raw_data = b"1234"
    return model.SerializeToString()


def graph_bytes(body):
    return parse_model(f"g (float[3] x) => (y) {{ {body} }}").SerializeToString()


BAD_FILES = {
    "cut short": graph_bytes("y = Neg(x)")[:30],
    "cycle through": graph_bytes("a = Add(x, y) y = Neg(a)"),
    "'q', which nothing computes": graph_bytes("y = Neg(q)"),
    "more than one node": graph_bytes("y = Neg(x) y = Abs(x)"),
    "does not match its shape": short_data(),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_named(tmp_path, message):
    (path := tmp_path / "bad.onnx").write_bytes(BAD_FILES[message])
    with pytest.raises(ModelError, match=rf"bad\.onnx: .*{message}"):
        read(path)


def test_strings_and_opsets_from_the_future_are_refused():
    with pytest.raises(UnsupportedError, match="'x' has the dtype string"):
        read(parse_model("g (string[3] x) => (y) { y = Identity(x) }"))
    with pytest.raises(UnsupportedError, match="opset 999"):
        read(parse_model(CHAIN, opset=999))


def test_the_backend_interface():
    model, feeds = op_model("Sub", X, X[0])
    prepared = onnx_backend.prepare(model)
    assert_same(prepared.run([X, X[0]]), [X - X[0]])
    assert_same([prepared.run(feeds)["out0"]], [X - X[0]])
    assert_same(onnx_backend.run_node(model.graph.node[0], [X, X]), [X - X])
    assert not onnx_backend.supports_device("CUDA")
    with pytest.raises(InputError, match="takes the inputs"):
        prepared.run([X])


def test_the_backend_gives_an_output_as_often_as_it_is_listed():
    model = parse_model("g (float[4, 3] x) => (y, y) { y = Neg(x) }")
    assert_same(onnx_backend.prepare(model, backend="reference").run([X]), [-X, -X])


def test_a_node_runs_at_the_newest_opset_under_either_name_of_the_domain():
    x, node = normal(2, 3, 4), helper.make_node("Softmax", ["x"], ["y"], domain="ai.onnx")
    found = onnx_backend.run_node(node, [x], backend="reference")
    assert_same(found, run_ort(*op_model("Softmax", x)))
    with pytest.raises(InputError, match="only tensors"):
        onnx_backend.run_node(node, [[x, X]])


def test_a_standard_op_needs_an_opset_that_is_known():
    model = parse_model("g (float[2] x) => (y) { y = Softmax(x) }")
    del model.opset_import[0]
    with pytest.raises(KilnError, match="which the model does not name"):
        read(model)
    model = parse_model("""g (float[2] x) => (y) { y = local.F(x) }
        <domain: "local", opset_import: ["": 99]> F (a) => (b) { b = Softmax(a) }""")
    with pytest.raises(KilnError, match="opset 99"):
        read(model)


def test_a_nested_sequence_is_not_taken_for_a_plain_one():
    with pytest.raises(KilnError, match="the input 'x'"):
        read(parse_model("g (seq(seq(float[2])) x) => (y) { y = Identity(x) }"))


def with_sparse_weights(values, indices):
    model = parse_model("g (float[2] x) => (float[2] y) { y = Add(x, w) }")
    sparse = model.graph.sparse_initializer.add(dims=[2])
    sparse.values.CopyFrom(helper.make_tensor("w", onnx.TensorProto.FLOAT, [len(values)], values))
    if indices:
        sparse.indices.CopyFrom(onnx.numpy_helper.from_array(np.array(indices)))
    return model


def test_a_sparse_tensor_of_zeros_needs_no_indices():
    onnx.checker.check_model(model := with_sparse_weights([], []))
    assert_same(interpret(read(model), {"x": normal(2)}), [normal(2)])


@pytest.mark.parametrize("indices", [[], [-1], [0, 1]])
def test_each_sparse_value_has_one_index(indices):
    with pytest.raises(KilnError, match="each value needs an index"):
        read(with_sparse_weights([1.0], indices))
