import runpy
from pathlib import Path

import numpy as np
import pytest
from onnx_support import Sym, assert_same, normal, op_model, parse_model, run_ort

import tensorkiln as tk
import tensorkiln.array as xp

LEGACY_OPS = Path(__file__).parents[2] / "examples" / "legacy_ops.py"
X = normal(5)
FOO = parse_model("""
    g (float[n] x) => (y) { a = Neg(x) b = local.Foo<gain = 2.0>(a) y = Add(b, x) }""")


def test_a_decomposition_is_compiled_and_saved(tmp_path):
    graph = tk.load(FOO)

    @tk.custom_op("Foo", domain="local")
    def foo(x, *, gain):
        return xp.tanh(x) * gain

    program, expected = tk.compile(graph), [np.tanh(-X) * 2 + X]
    assert program.host_ops == []
    assert_same([program(X)], expected)
    tk.save(graph, tmp_path / "foo.onnx")
    assert_same(run_ort(tmp_path / "foo.onnx", {"x": X}), expected)


def test_a_numpy_function_runs_between_native_clusters():
    tk.custom_op("Foo", host=True)(lambda x, gain: np.sort(x).astype(float) * gain)
    program = tk.compile(FOO)
    assert len(program.host_ops) == 1 and "Foo" in program.host_ops[0]
    for x in (X, normal(9)):
        assert_same([program(x)], [np.sort(-x) * 2 + x])


def test_result_types_are_given_declared_or_found_by_running():
    def types(x, absent, scale):
        assert absent is None and float(scale) == 3
        return [(x.dtype, [2 * x.shape[0]]), (np.int64, [None])]

    @tk.custom_op("Pair", host=True, returns=types)
    def pair(x, absent, scale):
        return np.tile(x, 2) * scale, np.flatnonzero(x > 0)

    tk.custom_op("Count", host=True)(len)
    model = parse_model("""
        g (float[n] x) => (twice, places, int32 count) <float scale = {3}> {
            twice, found = local.Pair(x, "", scale)
            places = Neg(found)
            count = local.Count(found)
        }""")
    positive = np.flatnonzero(X > 0)
    expected = [np.tile(X, 2) * 3, -positive, np.array(len(positive), np.int32)]
    assert_same(tk.compile(model)(X), expected)


def test_effects_are_kept_and_in_order():
    seen = []
    tk.custom_op("Log", host=True)(lambda x, tag: seen.append(tag) or x)
    model = parse_model("""
        g (float[n] x) => (y) {
            deep = Exp(x)
            a = local.Log<tag = "a">(deep)
            b = local.Log<tag = "b">(x)
            c = local.Log<tag = "b">(x)
            y = Sum(a, b, c)
        }""")
    assert_same([tk.compile(model)(X)], [np.exp(X) + 2 * X])
    assert seen == ["a", "b", "b"]


@pytest.mark.parametrize(("pure", "calls"), [(False, 2), (True, 1)])
def test_only_a_pure_op_on_constants_is_folded(pure, calls):
    seen = []
    tk.custom_op("Log", host=True, pure=pure)(lambda x: seen.append(1) or x)
    text = "g (float[n] x) => (y) <float c = {2}> { a = local.Log(c) y = Mul(x, a) }"
    program = tk.compile(parse_model(text))
    assert_same([program(X), program(X)], [2 * X, 2 * X])
    assert len(seen) == calls


def test_only_the_named_op_is_replaced_and_only_once():
    model = parse_model("g (float[n] x) => (y) { a = Add(x, x) y = Neg(a) }")
    for _ in range(2):
        tk.custom_op("Add", host=True)(np.multiply)
    program = tk.compile(tk.optimize(tk.load(model)))
    assert len(program.host_ops) == 1
    assert_same([program(X)], [-X * X])


def scribble(x, gain):
    x[0] = 0


@pytest.mark.parametrize(
    ("host", "function", "message"),
    [
        (False, lambda x: x, "unexpected keyword argument 'gain'"),
        (False, lambda x, gain: None, "gives 0 results, but the node has 1"),
        (False, lambda x, gain: x if xp.any(x) else -x, "host=True"),
        (True, lambda x, gain: 1 / 0, "ZeroDivisionError"),
        (True, lambda x, gain: x[1:], r"gave float32\[4\], not float32\[5\].*returns="),
        (True, scribble, "read-only"),
    ],
)
def test_a_faulty_function_is_named(host, function, message):
    tk.custom_op("Foo", host=host)(function)
    with pytest.raises(tk.KilnError, match=f"the custom op Foo.*{message}"):
        tk.compile(FOO, backend="reference")(X)


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("Affine", {"alpha": 1.5, "beta": -2.0}),
        ("ImageScaler", {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
        ("Crop", {"border": [1, 2, 3, 0]}),
        ("Crop", {"border": [1, 2, 0, 0], "scale": [4, 3]}),
    ],
)
def test_the_example_plugin_agrees_with_onnx_runtime(name, attributes):
    runpy.run_path(LEGACY_OPS)
    model, feeds = op_model(name, Sym(normal(2, 3, 7, 8), "n", 3, "h", "w"), opset=7, **attributes)
    assert_same([tk.compile(model)(*feeds.values())], run_ort(model, feeds))


def test_style_candy(test_data):
    model = test_data / "models/onnx/style_candy.onnx"
    with pytest.raises(tk.KilnError, match="Affine, Crop, ImageScaler"):
        tk.compile(model)
    runpy.run_path(LEGACY_OPS)
    feeds = {"inputImage": np.abs(normal(1, 3, 720, 720)) * 80}
    program = tk.compile(model)
    assert program.host_ops == []
    assert_same([program(*feeds.values())], run_ort(model, feeds), tolerance=2e-3)
