"""Whole models: signatures, layout, targets, refusals and files."""

import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import flexbuffers
from onnx import helper
from onnx_support import Const, Sym, assert_same, make_model, normal, op_model, parse_model, run_ort
from tflite_writer.written import check, optimized, run_litert

import tensorkiln as tk
from tensorkiln.errors import KilnError, UnsupportedError
from tensorkiln.formats.onnx.read import read
from tensorkiln.formats.tflite.write import lower, serialize
from tensorkiln.formats.tflite.writing import flatbuffer

node = helper.make_node


def network(*shape):
    """A residual block, with a pool, a pad and a concat between its layers."""
    nodes = [
        node("Conv", ["x", "w1", "b1"], ["c1"], pads=[1] * 4, strides=[2, 2]),
        node("Relu", ["c1"], ["r1"]),
        node("MaxPool", ["r1"], ["p"], kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]),
        node("Conv", ["p", "w2", "b1"], ["c2"], pads=[1] * 4, group=4),
        node("Clip", ["c2", "zero", "six"], ["r2"]),
        node("Add", ["r2", "p"], ["sum"]),
        node("Relu", ["sum"], ["r3"]),
        node("Concat", ["r3", "p"], ["both"], axis=1),
        node("Conv", ["both", "w3"], ["map"]),
        node("ReduceMean", ["map", "axes"], ["scores"], keepdims=0),
    ]
    stored = {"w1": normal(4, 3, 3, 3), "b1": normal(4), "w2": normal(4, 1, 3, 3)}
    stored |= {"w3": normal(5, 8, 1, 1), "zero": 0.0, "six": 6.0, "axes": [2, 3]}
    x = normal(2, 3, 16, 12)
    inputs = {"x": Sym(x, *shape) if shape else x} | {k: Const(v) for k, v in stored.items()}
    return make_model(nodes, inputs, ["scores", "map"])


def parsed(lowered):
    return schema.ModelT.InitFromPackedBuf(serialize(lowered))


def test_activations_fuse_and_only_the_ends_are_transposed():
    counts = check(*network())
    assert counts == {
        "TRANSPOSE": 2,
        "PAD": 2,
        "CONV_2D": 2,
        "DEPTHWISE_CONV_2D": 1,
        "MAX_POOL_2D": 1,
        "ADD": 1,
        "CONCATENATION": 1,
        "MEAN": 1,
    }


def test_channels_last_moves_only_images():
    model, feeds = network()
    lowered = lower(optimized(model, feeds), channels_last=True)
    assert lowered.moved == {"x": (0, 2, 3, 1), "map": (0, 2, 3, 1)}
    assert all(op.name != "TRANSPOSE" for op in lowered.main.walk())
    scores, image = run_ort(model, feeds)
    given = {"x": feeds["x"].transpose(0, 2, 3, 1).copy()}
    assert_same(run_litert(lowered, given), [scores, image.transpose(0, 2, 3, 1)])


def test_written_as_onnx_again_there_is_no_transpose_between_layers(tmp_path):
    model, _ = network()
    tk.save(tk.load(model), tmp_path / "m.tflite", channels_last=True)
    tk.save(tk.load(tmp_path / "m.tflite"), tmp_path / "m.onnx")
    graph = onnx.load(tmp_path / "m.onnx").graph
    moves = [(n.input[0], n.output[0]) for n in graph.node if n.op_type == "Transpose"]
    assert len(moves) == 2
    assert (moves[0][0], moves[1][1]) == ("x", "map")


def test_one_file_serves_every_size():
    model, feeds = network("batch", 3, "height", "width")
    interpreter = Interpreter(model_content=serialize(lower(optimized(model, feeds))))
    interpreter.allocate_tensors()
    assert interpreter.get_input_details()[0]["shape_signature"].tolist() == [-1, 3, -1, -1]
    for shape in [(1, 3, 9, 20), (3, 3, 14, 7)]:
        given = {"x": normal(*shape)}
        found = interpreter.get_signature_runner()(**given)
        assert_same([found["scores"], found["map"]], run_ort(model, given))


def test_signature_keeps_names_and_order():
    model = parse_model("""g (float[2] z, float[2] unused, float[2] a) => (y, b, same, fixed) {
        y = Sub(z, a)
        b = Identity(y)
        same = Identity(z)
        fixed = Constant<value = float[1] {3}>()
    }""")
    feeds = {name: normal(2, seed=n) for n, name in enumerate(["z", "unused", "a"])}
    check(model, feeds)
    file = parsed(lower(optimized(model, feeds)))
    (signature,), (main,) = file.signatureDefs, file.subgraphs
    assert [x.name for x in signature.inputs] == [b"z", b"unused", b"a"]
    assert [x.name for x in signature.outputs] == [b"y", b"b", b"same", b"fixed"]
    assert [main.tensors[n].name for n in main.outputs] == [b"y", b"b", b"same", b"fixed"]


@pytest.mark.parametrize(
    ("case", "builtin", "version"),
    [
        (op_model("Add", np.arange(3), np.arange(3)), "ADD", 4),
        (op_model("Add", normal(3), normal(3)), "ADD", 1),
        (op_model("Conv", normal(1, 4, 5, 5), Const(normal(2, 2, 1, 1)), group=2), "CONV_2D", 6),
        (op_model("MatMul", normal(2, 3, 4), Const(normal(4, 2))), "FULLY_CONNECTED", 5),
        (op_model("Expand", normal(1, 3), Const([2, 3])), "BROADCAST_TO", 2),
    ],
)
def test_op_versions(case, builtin, version):
    codes = parsed(lower(optimized(*case))).operatorCodes
    assert {c.builtinCode: c.version for c in codes}[
        getattr(schema.BuiltinOperator, builtin)
    ] == version


@pytest.mark.parametrize(
    ("case", "rejected"),
    [
        (op_model("Gelu", normal(3, 4)), "GELU"),
        (op_model("HardSwish", normal(3, 4)), "HARD_SWISH"),
        (op_model("PRelu", normal(3, 4), Const(normal(4))), "PRELU"),
        (op_model("Softmax", normal(3, 4)), "SOFTMAX"),
        (op_model("Softmax", normal(3, 4), axis=0), "REDUCE_MAX"),
        (op_model("Expand", normal(1, 3), Const([2, 3])), "BROADCAST_TO"),
        (op_model("Pad", normal(2, 3), Const([1, 0, 0, 2]), Const(2.0)), "PADV2"),
        (op_model("Slice", normal(5), Const([1]), Const([3])), "SLICE"),
        (op_model("MatMul", normal(3, 4), Const(normal(4, 2))), "FULLY_CONNECTED"),
        (
            op_model("ConvTranspose", normal(1, 2, 3, 3), Const(normal(2, 2, 2, 2))),
            "TRANSPOSE_CONV",
        ),
        (op_model("GRU", normal(4, 1, 2), *[Const(normal(1, 6, 2))] * 2, hidden_size=2), "WHILE"),
    ],
)
def test_a_target_gets_another_form(case, rejected):
    assert check(*case)[rejected]
    assert not check(*case, accepts=lambda op: op.name != rejected)[rejected]


def test_a_target_without_groups_or_fused_activations():
    case = op_model("Conv", normal(1, 4, 5, 5), Const(normal(2, 2, 1, 1)), group=2)
    assert check(*case, accepts=lambda op: op.version == 1)["CONV_2D"] == 2
    assert (
        check(*network(), accepts=lambda op: "fused_activation_function" not in op.options)["RELU"]
        == 2
    )


def test_a_target_that_takes_nothing_gets_the_usual_forms():
    assert check(*op_model("Gelu", normal(3)), accepts=lambda op: False) == {"GELU": 1}


def test_every_op_without_a_form_is_named_and_no_file_changes(tmp_path):
    nodes = [
        node("Unique", ["x"], ["u"], name="first"),
        node("Add", ["big", "big"], ["y"], name="second"),
    ]
    case = make_model(nodes, {"x": normal(4), "big": np.ones(2, np.uint64)}, ["u", "y"])
    (path := tmp_path / "m.tflite").write_bytes(b"old")
    with pytest.raises(UnsupportedError, match=r"(?s)m\.tflite.*first.*second.*uint64"):
        tk.save(tk.load(case[0]), path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


@pytest.mark.parametrize("shape", ["3000000000", "2, 600000000"])
def test_an_axis_too_long_for_int32_is_refused(tmp_path, shape):
    model = parse_model(
        f"g (float[{shape}] x) => (y) <int64[1] s = {{-1}}> {{ y = Reshape(x, s) }}"
    )
    with pytest.raises(UnsupportedError, match="00000000 elements is too long"):
        tk.save(tk.load(model), tmp_path / "m.tflite")


def test_a_missing_folder_is_a_plain_error(tmp_path):
    with pytest.raises(KilnError, match="cannot write"):
        tk.save(tk.load(network()[0]), tmp_path / "nowhere" / "m.tflite")


def test_unknown_ops_pass_through_only_when_asked():
    module = read(
        parse_model("""g (float[3] x) => (float[3] y) {
        y = local.Warp<gain = 1.5, taps = [1, 2]>(x)
    }""")
    )
    with pytest.raises(UnsupportedError, match="Warp"):
        lower(module)
    file = parsed(lower(module, allow_custom_ops=True))
    (code,), (operator,) = file.operatorCodes, file.subgraphs[0].operators
    assert code.customCode == b"Warp"
    assert flexbuffers.Loads(bytes(operator.customOptions)) == {"gain": 1.5, "taps": [1, 2]}


def test_a_branch_fails_on_bad_sizes_only_if_it_is_taken():
    model = parse_model("""g (bool c, float[n] x) => (y) {
        y = If(c) <then_branch = a () => (t) {
                       k = Constant<value = float[3] {1, 2, 3}>()
                       t = Add(x, k) },
                   else_branch = b () => (e) { e = Neg(x) }>
    }""")
    feeds = {"c": np.array(False), "x": normal(4)}
    check(model, feeds)
    with pytest.raises(RuntimeError):
        run_litert(lower(optimized(model, feeds)), {**feeds, "c": np.array(True)})


def test_an_index_out_of_range_fails_and_does_not_read_the_next_row():
    model, feeds = op_model("GatherElements", normal(3, 2), np.array([[2]]), axis=1)
    with pytest.raises(RuntimeError):
        run_litert(lower(optimized(model, feeds)), feeds)


def test_weights_too_large_for_a_flatbuffer_follow_it(monkeypatch):
    monkeypatch.setattr(flatbuffer, "LARGEST_INLINE", 0)
    check(*network())
    buffers = parsed(lower(optimized(*network()))).buffers[1:]
    assert all(buffer.data is None and buffer.offset % 16 == 0 for buffer in buffers)


@pytest.mark.parametrize(
    ("layer", "x", "shape", "axis", "options"),
    [
        ("Conv", normal(1, 4, 5, 5), (6, 4, 3, 2), 0, {}),
        ("Conv", normal(1, 4, 5, 5), (4, 1, 3, 3), 0, {"group": 4}),
        ("Conv", normal(1, 4, 5), (6, 4, 3), 1, {}),
        ("MatMul", normal(3, 4), (4, 5), 1, {}),
        ("MatMul", normal(3, 4), (4, 5), 0, {}),
        ("MatMul", normal(3, 4), (4, 5), None, {}),
    ],
)
def test_eight_bit_weights_stay_so(layer, x, shape, axis, options):
    steps = (normal(*shape) * 30).astype(np.int8)
    scale = np.float32(0.1) if axis is None else np.abs(normal(shape[axis])) + 0.1
    zero = np.full(scale.shape, 3 if axis is None else 0, np.int8)
    nodes = [
        node("DequantizeLinear", ["q", "scale", "zero"], ["w"], axis=axis or 0),
        node(layer, ["x", "w"], ["y"], **options),
    ]
    inputs = {"x": x, "q": Const(steps), "scale": Const(scale), "zero": Const(zero)}
    counts = check(*make_model(nodes, inputs, ["y"]))
    assert counts["DEQUANTIZE"] == 1
    assert counts["TRANSPOSE"] == 2 * (layer == "Conv")
    assert not counts["BATCH_MATMUL"]


@pytest.mark.parametrize(
    ("step", "copies"), [("Mul(flat, x)", 1), ("Softmax(flat)", 1), ("Exp(flat)", 0)]
)
def test_a_reshaped_tensor_is_not_overwritten_while_it_is_needed(step, copies):
    model = parse_model(f"""g (float[6] x, float[2, 3] z) => (float[6] y, float[2, 3] again)
        <int64[1] six = {{6}}> {{
        first = Abs(z)
        kept = Add(first, z)
        flat = Reshape(kept, six)
        changed = {step}
        y = Sin(changed)
        again = Cos(kept)
    }}""")
    assert check(model, {"x": normal(6), "z": normal(2, 3)})["SLICE"] == copies


@pytest.mark.parametrize("rows", [2, 5])
def test_huge_numbers_in_sizes_stay_exact(rows):
    model = parse_model("""g (float[n] x) => (y, wide) {
        n = Shape(x)
        zero = Constant<value_ints = [0]>()
        three = Constant<value_ints = [3]>()
        far = Constant<value_ints = [4611686018427387903]>()
        big = Constant<value_ints = [1000000000007]>()
        long = Greater(n, three)
        fewer = Sub(n, three)
        end = Where(long, fewer, far)
        y = Slice(x, zero, end)
        wide = Mul(n, big)
    }""")
    check(model, {"x": normal(rows)})
