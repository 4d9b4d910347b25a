"""The profile format, and the built-in profiles against LiteRT itself."""

import re
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from onnx_support import Const, normal, op_model, parse_model
from targets.single_ops import single_op_models
from tflite_reader.tflite_models import T, floats, graph, model, op, packed, schema, table, write
from tflite_writer.written import check

import tensorkiln as tk
from tensorkiln.formats.tflite.targets.listing import Listing
from tensorkiln.formats.tflite.targets.profile_file import built_in_names, load_profile
from tensorkiln.formats.tflite.targets.report import Judgement
from tensorkiln.formats.tflite.write import lower, serialize, store
from tensorkiln.formats.tflite.writing.graph import Operator, Subgraph, Tensor

ADD = '[[accept]]\nops = ["ADD"]\n'


@pytest.fixture
def profile(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "npu.toml").write_bytes(text.encode(encoding))
        return load_profile(tmp_path / "npu.toml")

    return load


def tensor(dtype="float32", shape=(1, 4), data=None):
    return Tensor(np.dtype(dtype), shape, data=None if data is None else np.array(data))


@pytest.mark.parametrize("name", built_in_names())
def test_built_in_profiles_load(name):
    assert load_profile(name).accepts(Operator("ADD", [tensor(), tensor()], [tensor()]))


@pytest.mark.parametrize(
    ("key", "reason"),
    [
        ('dtypes = ["int16"]', "it has float32 tensors, not int16"),
        ('input_dtypes = { 1 = ["int32"] }', "input 1 is int8, not int32"),
        ("hybrid = false", "it has integer weights with float activations"),
        ("dynamic_shapes = false", "its shapes are not fixed"),
        ("max_rank = 1", "rank 2, above 1"),
        ("min_rank = 3", "rank 2, below 3"),
        ("input_ranks = { 0 = [3, 4] }", "input 0 has rank 2, not 3 or 4"),
        ("input_values = { 1 = [1] }", "input 1 is not a constant that holds only 1"),
        ("max_version = 2", "version 3 of the op, above 2"),
        ("max_inputs = 2", "3 inputs, above 2"),
        ("max_outputs = 0", "1 outputs, above 0"),
        ("constant_inputs = [0, 1, 2]", "input 0 is not a constant"),
        ("required_inputs = [2]", "input 2 is left out"),
        ('options = { fused_activation_function = ["RELU"] }', "is NONE, not RELU"),
    ],
)
def test_each_key_gives_its_reason(profile, key, reason):
    inputs = [tensor(shape=(-1, 4)), tensor("int8", data=[1, 2]), None]
    operator = Operator("FULLY_CONNECTED", inputs, [tensor()], version=3)
    rule = '[[accept]]\nops = ["FULLY_CONNECTED"]\n'
    rejection = profile(f"version = 1\n{rule}{key}").rejection(operator)
    assert reason in rejection and ";" not in rejection
    assert profile(f"version = 1\n[defaults]\n{key}\n{rule}").rejection(operator) == rejection
    assert profile(f"version = 1\n{rule}{key}\n{rule}").accepts(operator)


def test_a_profile_extends_a_built_in_one(profile):
    text = f'version = 1\r\nextends = "gpu"\r\nwithout = ["MUL"]\r\n{ADD}dtypes = ["int64"]'
    npu = profile(text, "utf-8-sig")

    def takes(name, dtype):
        return npu.accepts(Operator(name, [tensor(dtype)] * 2, [tensor(dtype)]))

    assert (npu.name, npu.device, npu.fallback) == ("npu", "GPU", True)
    assert takes("SUB", "float32") and takes("ADD", "int64")
    assert not (takes("MUL", "float32") or takes("ADD", "float32") or takes("SUB", "int8"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ADD, "must begin with version = 1"),
        ("version = 2\nnew_key = 1", "its version is 2"),
        ('version = "1"', "without quotes"),
        ("version = 1", "accepts nothing"),
        ("version = 1\nops = [", "not valid TOML"),
        ("version = 1\nfalback = true", "no key 'falback'. Did you mean 'fallback'?"),
        ('version = 1\nextends = "npu"', "'npu' is no built-in target"),
        ('version = 1\nextends = "gpu"\nwithout = ["IF"]', "'IF' is no op of the extended"),
        (f'version = 1\ndevice = "../x"\n{ADD}', "use letters and digits"),
        ('version = 1\n[accept]\nops = ["ADD"]', "headed [[accept]]"),
        ("version = 1\n[[accept]]\nmax_rank = 4", "names no ops"),
        ('version = 1\n[[accept]]\nops = ["conv2d"]', "Did you mean 'CONV_2D'?"),
        (f'version = 1\n{ADD}{ADD}max_rank = "4"', "number 2: max_rank must be a whole number"),
        (f'version = 1\n{ADD}dtypes = ["float"]', "'float' is no dtype"),
        (f"version = 1\n{ADD}options = {{ step = [1] }}", "'step' is no option"),
        (f'version = 1\n{ADD}options = {{ stride_w = ["1"] }}', "without quotes"),
        (f'version = 1\n{ADD}options = {{ padding = ["same"] }}', "Did you mean 'SAME'?"),
    ],
)
def test_a_mistake_is_named_with_its_file(profile, text, message):
    with pytest.raises(tk.KilnError, match=f"npu.toml.*{re.escape(message)}"):
        profile(text)


@pytest.mark.parametrize(
    ("setting", "types"), [("true", ["FLOAT", "HYBRID"]), ("false", ["FLOAT"])]
)
def test_a_profile_may_split_by_inference_type(profile, setting, types):
    x, middle, y = tensor(), tensor(), tensor()
    product = Operator("FULLY_CONNECTED", [middle, tensor("int8", data=[1])], [y])
    main = Subgraph([x], [y], [Operator("ABS", [x], [middle]), product])
    npu = profile(f'version = 1\nextends = "gpu"\nsplit_by_type = {setting}')
    names = [piece["name"] for piece in Judgement(main, npu).report()["pieces"]]
    assert names == [f"func_{at}_GPU_{kind}" for at, kind in enumerate(types)]


def test_the_documented_profile_loads(profile):
    page = (Path(__file__).parents[2] / "docs/targets.md").read_text("utf-8")
    assert profile(re.search(r"(?s)```toml\n(.*?)```", page)[1]).device == "NPU"


def test_litert_takes_the_versions_that_its_profile_says():
    def loads(name, version):
        made, number = model(([], [], [])), getattr(schema.BuiltinOperator, name)
        codes = {"builtinCode": number, "deprecatedBuiltinCode": min(number, 127)}
        made.operatorCodes = [table("OperatorCode", version=version, **codes)]
        try:
            return bool(Interpreter(model_content=packed(made)))
        except ValueError:
            return False

    newest = {name: rule.max_version for name, (rule,) in load_profile("litert").builtins.items()}
    assert [name for name, n in newest.items() if not loads(name, n) or loads(name, n + 1)] == []


@pytest.mark.parametrize(("setting", "accepted"), [('"INT64"', True), ("4", True), ("2", False)])
def test_an_option_is_judged_alike_in_a_file_and_in_a_conversion(
    profile, tmp_path, setting, accepted
):
    module = tk.load(parse_model("g (float[4] x) => (y) { y = ArgMax<keepdims = 0>(x) }"))._module
    store(lowered := lower(module), tmp_path / "m.tflite")
    rule = f'[[accept]]\nops = ["ARG_MAX"]\noptions = {{ output_type = [{setting}] }}'
    npu = profile(f"version = 1\n{rule}")
    for main in (lowered.main, Listing(tmp_path / "m.tflite").main()):
        assert list(map(npu.accepts, main.operators)) == [accepted]


def test_a_coupled_lstm_with_integer_weights_is_hybrid():
    inputs = [tensor(), None, tensor("int8", data=[1])]
    operator = Operator("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [tensor()])
    assert "integer weights with float activations" in load_profile("micro").rejection(operator)


@pytest.mark.parametrize(
    ("source", "counts"),
    [
        (op_model("Gather", Const(normal(5, 3)), np.int32([4, -2, 0])), {"SELECT_V2": 0}),
        (op_model("Concat", *(normal(2, seed=n) for n in range(21)), axis=0), {"CONCATENATION": 3}),
    ],
)
def test_micro_gets_forms_that_its_kernels_have(source, counts):
    found = check(*source, accepts=load_profile("micro").accepts)
    assert {name: found[name] for name in counts} == counts


def test_a_composite_is_judged_with_its_decomposition(tmp_path):
    x, fields = T(shape=(3,)), {"name": "test.mystery", "decompositionSubgraphIndex": 1}
    main = graph([op("STABLEHLO_COMPOSITE", [floats(3)], [T()], "StableHLOComposite", **fields)])
    path = write(tmp_path, main, graph([op("Mystery", [x], [T()])], inputs=[x]))
    rejected = Judgement(Listing(path).main(), load_profile("litert")).rejected()
    assert [row["op"] for row in rejected] == ["Mystery"]


def left_to_the_cpu(path):
    """The positions of the ops that XNNPACK leaves: really, and by the profile."""
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    nodes = interpreter._get_ops_details()
    main = Listing(path).main()
    count = len(main.operators)
    producer = {int(x): node["index"] for node in nodes[:count] for x in node["outputs"]}
    taken = set()
    for delegate in nodes[count:]:
        stack, boundary = list(map(int, delegate["outputs"])), set(map(int, delegate["inputs"]))
        while stack:
            if (at := producer.get(stack.pop())) is not None and at not in taken:
                taken.add(at)
                stack += set(map(int, nodes[at]["inputs"])) - boundary
    # Weights are unpacked ahead of time, outside the delegate's node.
    judged = [
        at for at, op in enumerate(main.operators) if op.inputs[0].data is None or op.inputs[1:]
    ]
    reasons = Judgement(main, load_profile("xnnpack")).reasons
    return (
        [(at, main.operators[at].name) for at in judged if at not in taken],
        [(at, main.operators[at].name) for at in judged if main.operators[at] in reasons],
    )


@pytest.mark.parametrize(
    "body",
    [
        "t = Sigmoid(x) u = Softmax(t) y = Mul(u, x)",
        "t = Abs(x) u = Sign(t) y = Add(u, t)",
        "t = Cast<to = 6>(x) u = Add(t, t) v = Cast<to = 1>(u) y = Sin(v)",
        "t = Transpose<perm = [0, 1, 3, 2]>(x) y = MatMul(t, x)",
        "t = Neg(x) y = Concat<axis = 1>(t, x, t, x, t, x)",
        "t = Greater(x, x) u = Neg(x) y = Where(t, x, u)",
        "t = MaxPool<kernel_shape = [2, 2]>(x) y = GlobalAveragePool(t)",
    ],
)
def test_xnnpack_takes_what_its_profile_says(tmp_path, body):
    source = parse_model(f"g (float[1, 2, 4, 6] x) => (y) {{ {body} }}")
    tk.save(tk.load(source), tmp_path / "m.tflite")
    really, by_profile = left_to_the_cpu(tmp_path / "m.tflite")
    assert by_profile == really


def test_xnnpack_takes_what_its_profile_says_of_single_ops():
    xnnpack, agreed, wrong = load_profile("xnnpack"), 0, []
    for single in single_op_models():
        try:
            interpreter = Interpreter(model_content=bytes(serialize(single)))
            interpreter.allocate_tensors()
        except RuntimeError:
            continue  # LiteRT has no kernel for this dtype at all.
        (only,) = single.main.operators
        if xnnpack.accepts(only) == (len(interpreter._get_ops_details()) > 1):
            agreed += 1
        else:
            wrong.append((only.name, only.inputs[0].dtype.name))
    assert agreed > 300 and wrong == []


def test_xnnpack_takes_what_its_profile_says_of_published_models(test_data):
    paths = sorted((test_data / "models/tflite").glob("*.tflite"))
    found = {path.name: left_to_the_cpu(path) for path in paths}
    assert found and {name: pair for name, pair in found.items() if pair[0] != pair[1]} == {}
