"""`kiln check A B`."""

import numpy as np
import onnx
import pytest
from checking.checked_models import difference, write, write_cnn
from onnx_support import normal, run_ort

import tensorkiln as tk

PLAIN = "--no-runtime --json"


def test_negated_weights_are_found_in_the_runtime(kiln):
    write_cnn("a.onnx")
    write_cnn("b.onnx", negated="v")
    outcome = kiln("check a.onnx b.onnx")
    assert outcome.code == 1 and "b.onnx in ONNX Runtime" in outcome.out
    assert "The first tensor that differs is 'c', from Conv 'c', by 2." in outcome.out


def test_the_error_is_that_of_onnx_runtime(kiln):
    write_cnn("a.onnx")
    write_cnn("b.onnx", negated="w")
    np.savez("in.npz", **(feeds := {"x": normal(1, 4, 9, 10)}))
    (a,), (b,) = run_ort("a.onnx", feeds), run_ort("b.onnx", feeds)
    report, found = difference(kiln(f"check a.onnx b.onnx -i in.npz {PLAIN}"))
    (output,) = found["outputs"]
    assert output["error"] == pytest.approx(np.abs(a - b).max() / np.abs(a).max(), 1e-4)
    assert output["rms"] == pytest.approx(np.linalg.norm(a - b) / np.linalg.norm(a), 1e-4)
    assert report["made_up"] == [] and found["first_difference"]["tensor"] == "a"
    assert kiln(f"check a.onnx b.onnx -i in.npz --tolerance 10 {PLAIN}").json["agrees"]


def test_tensors_are_found_by_their_values_where_names_differ(kiln):
    write_cnn("a.onnx")
    write_cnn("b.onnx", negated="v", prefix="other/")
    report, found = difference(kiln(f"check a.onnx b.onnx {PLAIN}"))
    assert found["first_difference"]["tensor"] == "c" and "'other/y'" in report["notes"][0]


def test_another_layout_is_followed(kiln):
    write_cnn("a.onnx")
    write_cnn("b.onnx", negated="v")
    for name in "ab":
        tk.save(tk.load(f"{name}.onnx"), f"{name}.tflite", channels_last=True)
    assert kiln(f"check a.onnx a.tflite {PLAIN}").json["agrees"]
    assert kiln(f"check a.tflite a.onnx {PLAIN}").json["agrees"]
    _, found = difference(kiln("check a.onnx b.tflite --json"))
    assert found["actual"]["run_in"] == "LiteRT" and found["first_difference"]["tensor"] == "c"


def test_a_harmless_difference_is_passed_over(kiln):
    text = (
        "(float[8] x) => (y) <float[1] k = {%d}> "
        "{ a = Mul(x, k) b = Div(a, k) c = %s(b) y = Exp(c) }"
    )
    write("a.onnx", text % (2, "Sin"))
    write("same.onnx", text % (4, "Sin"))
    write("b.onnx", text % (4, "Cos"))
    assert kiln(f"check a.onnx same.onnx {PLAIN}").json["agrees"]
    assert difference(kiln(f"check a.onnx b.onnx {PLAIN}"))[1]["first_difference"]["tensor"] == "c"


@pytest.mark.parametrize("fill", ["-1e4", "-3e38"])
@pytest.mark.parametrize("last", ["Softmax", "Identity"])
def test_a_mask_hides_no_difference(kiln, fill, last):
    text = (
        f"(float[4] x) => (y) <float[4] m = {{0, 0, 0, {fill}}}> "
        f"{{ a = %s(x) b = Add(a, m) y = {last}(b) }}"
    )
    write("a.onnx", text % "Sin")
    write("b.onnx", text % "Cos")
    assert difference(kiln(f"check a.onnx b.onnx {PLAIN}"))[1]["first_difference"]["tensor"] == "a"


@pytest.mark.parametrize("io", [None, "int8"])
def test_a_quantized_model_is_held_against_its_source(kiln, io):
    write_cnn("a.onnx")
    write_cnn("b.onnx", negated="v")
    batches = [{"x": normal(1, 4, 9, 10, seed=seed)} for seed in range(16)]
    np.savez("in.npz", **batches[0])
    for name in "ab":
        small = tk.quantize(tk.load(f"{name}.onnx"), calibration=batches, io=io, refine=False)
        tk.save(small, f"{name}.tflite")
    (output,) = kiln(f"check a.onnx a.tflite -i in.npz {PLAIN}").json["comparisons"][0]["outputs"]
    assert 1e-3 < output["error"] < 0.1 and output["other_type"].startswith(io or "float32")
    _, found = difference(kiln(f"check a.onnx b.tflite -i in.npz {PLAIN}"))
    assert found["first_difference"]["tensor"] == "c"


@pytest.mark.parametrize(
    ("second", "problem"),
    [
        ("(float[n] x) => (y, z) { y = Abs(x) z = Neg(x) }", "the outputs are 'y', 'z', not 'y'"),
        ("(float[n] x) => (y) { y = Concat<axis = 0>(x, x) }", "is float32[256], not float32[128]"),
        ("(float[n] x) => (y) { y = Relu(x) }", "the output 'y' differs"),
        (
            "(float[n] x) => (y) <int64[1] s = {128}> { t = Reshape(x, s) y = Abs(t) }",
            "the reference back end fails",
        ),
    ],
)
def test_each_kind_of_difference_is_told(kiln, second, problem):
    """The last two show only with negative inputs, and at a second size."""
    write("a.onnx", "(float[n] x) => (y) { y = Abs(x) }")
    write("b.onnx", second)
    assert problem in difference(kiln(f"check a.onnx b.onnx {PLAIN}"))[1]["problem"]


def test_integers_must_be_equal_but_for_ties(kiln):
    write("a.onnx", "(float[50, 9] x) => (y) { y = ArgMax<axis = 1>(x) }")
    write("b.onnx", "(float[50, 9] x) => (y) { y = ArgMin<axis = 1>(x) }")
    assert "100% of its elements" in difference(kiln(f"check a.onnx b.onnx {PLAIN}"))[1]["problem"]
    # Every column holds the same number, but for rounding.
    text = "(float[50, 9] x) => (y) { e = Exp(x) l = Log(e) t = %s y = ArgMax<axis = 1>(t) }"
    write("a.onnx", text % "Sub(l, x)")
    write("b.onnx", text % "Sub(x, l)")
    assert "rounding alone" in kiln(f"check a.onnx b.onnx {PLAIN}").json["notes"][0]
    difference(kiln(f"check a.onnx b.onnx --tolerance 0.01 {PLAIN}"))


def test_nan_that_rounding_makes_excuses_only_itself(kiln):
    text = "(float[99] x) => (y) { a = Exp(x) b = Log(a) d = %s r = Sqrt(d) y = %s }"
    write("a.onnx", text % ("Sub(b, x)", "Add(r, a)"))
    write("same.onnx", text % ("Sub(x, b)", "Add(r, a)"))
    assert kiln(f"check a.onnx same.onnx {PLAIN}").json["agrees"]
    for wrong in ("Sub(r, a)", "Acosh(r)"):
        write("b.onnx", text % ("Sub(b, x)", wrong))
        difference(kiln(f"check a.onnx b.onnx {PLAIN}"))


def test_a_tolerance_holds_for_float16_too(kiln):
    text = "(float16[50] x) => (y) <float k = {%s}> { h = Cast<to = 10>(k) y = Mul(x, h) }"
    write("a.onnx", text % "1")
    write("b.onnx", text % "1.005")
    assert kiln(f"check a.onnx b.onnx {PLAIN}").json["agrees"]
    difference(kiln(f"check a.onnx b.onnx --tolerance 0.001 {PLAIN}"))


@pytest.mark.parametrize("last", ["Sqrt(n)", "Compress(n, positive)"])
def test_outputs_with_no_numbers_get_a_note(kiln, last):
    steps = f"e = Exp(x) n = Neg(e) positive = Greater(n, e) y = {last}"
    write("a.onnx", f"(float[4] x) => (y) {{ {steps} }}")
    assert "leave 'y' empty or with no finite" in kiln(f"check a.onnx a.onnx {PLAIN}").out


def test_a_size_that_one_model_fixes_is_used(kiln):
    write("a.onnx", "(float[n] x, float[n] z) => (y) { y = Sub(x, z) }")
    write("b.onnx", "(float[3] p, float[3] q) => (r) { r = Sub(p, q) }")
    assert kiln(f"check a.onnx b.onnx {PLAIN}").json["inputs"][0] == {"x": [3], "z": [3]}


@pytest.mark.parametrize("shape", ["9", ""])
def test_only_outputs_that_are_random_in_both_go_unjudged(kiln, shape):
    text = f"(float[{shape}] x) => (y, z) {{ y = %s(x) z = %s(x) }}"
    write("a.onnx", text % ("RandomNormalLike", "Sin"))
    write("b.onnx", text % ("RandomNormalLike", "Cos"))
    write("fixed.onnx", text % ("Neg", "Sin"))
    for pair in ("a.onnx fixed.onnx", "fixed.onnx a.onnx"):
        assert "'y'" in difference(kiln(f"check {pair} {PLAIN}"))[1]["problem"]
    assert "random" in kiln(f"check a.onnx a.onnx {PLAIN}").json["notes"][0]
    assert "'z'" in difference(kiln(f"check a.onnx b.onnx {PLAIN}"))[1]["problem"]


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("a.onnx wide.onnx", 1, "inputs do not match: x: float32[2] and x: float32[3]"),
        ("a.onnx none.onnx", 1, "cannot read the model none.onnx"),
        ("a.onnx odd.onnx --no-runtime", 1, "local::Foo"),
        ("odd.onnx", 1, "local::Foo"),
        ("a.onnx a.onnx --bisect", 2, "one model"),
        ("a.onnx -o small.onnx", 2, "needs --bisect"),
    ],
)
def test_a_mistake_prints_no_report(kiln, line, code, message):
    write("a.onnx", "(float[2] x) => (y) { y = Abs(x) }")
    write("wide.onnx", "(float[3] x) => (y) { y = Abs(x) }")
    write("odd.onnx", "(float[2] x) => (float[2] y) { y = local.Foo(x) }")
    outcome = kiln(f"check {line}")
    assert (outcome.code, outcome.out) == (code, "") and message in outcome.err


def test_a_negated_convolution_of_ultraface_is_named(kiln, test_data):
    source = test_data / "models/onnx/ultraface_rfb_320.onnx"
    model = onnx.load(source)
    node = [node for node in model.graph.node if node.op_type == "Conv"][20]
    weights = next(x for x in model.graph.initializer if x.name == node.input[1])
    negated = -onnx.numpy_helper.to_array(weights)
    weights.CopyFrom(onnx.numpy_helper.from_array(negated, weights.name))
    onnx.save(model, "negated.onnx")
    _, found = difference(kiln("check --json", source, "negated.onnx"))
    assert found["first_difference"]["tensor"] == node.output[0]
