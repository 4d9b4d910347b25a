"""Sources, names, shapes and errors, and the ops that JAX does not emit."""

import numpy as np
import pytest
from stablehlo.hlo_support import assert_agree, exported, floats, ints, kinds, run, run_xla

import tensorkiln as tk
from tensorkiln import pipeline

X = floats(2, 3)
T = "tensor<2x3xf32>"
TWO_FUNCTIONS = f"""
func.func @main(%x: {T} loc("x"), %y: {T} loc("y")) -> ({T}, {T}) {{
  %0 = stablehlo.exponential %x : {T} loc("grown")
  %1 = stablehlo.add %0, %y : {T}
  return %1, %0 : {T}, {T}
}}
func.func @other(%x: {T}) -> {T} {{
  %0 = stablehlo.negate %x : {T}
  return %0 : {T}
}}
"""


@pytest.fixture
def load(tmp_path, quick_parsing):
    def load(text, **options):
        (path := tmp_path / "model.mlir").write_bytes(
            text if type(text) is bytes else text.encode()
        )
        return tk.load(path, **options)

    return load


def main(body, *results, params=f"%x: {T}"):
    """`results` are the types of %0, %1 and so on."""
    names, types = ", ".join(f"%{i}" for i in range(len(results))), ", ".join(results)
    return f"func.func @main({params}) -> ({types}) {{\n{body}\nreturn {names} : {types}\n}}"


def test_names_and_sizes_of_an_export(jax, load):
    def function(params, x, *, scale):
        return {"y": x @ params["w"], "pair": (x * scale, x.sum(0))}

    b, n = jax.export.symbolic_shape("b, n")
    specs = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(n, 4), (b, n), (b, 1)]]
    export = jax.export.export(jax.jit(function))({"w": specs[0]}, specs[1], scale=specs[2])
    arrays = floats(3, 4), X, floats(2, 1)
    expected = jax.tree.leaves(function({"w": arrays[0]}, X, scale=arrays[2]))
    restored = jax.export.deserialize(export.serialize())
    for graph in (
        tk.load(restored),
        load(export.mlir_module()),
        load(export.mlir_module_serialized),
    ):
        assert [spec.name for spec in graph.inputs] == ["params['w']", "x", "scale"]
        assert [spec.name for spec in graph.outputs][1:] == ["result['pair'][1]", "result['y']"]
        assert graph.inputs[0].shape == ("n", 4) and graph.inputs[1].shape[0] == "b"
        assert_agree(run(graph, arrays), expected)
        with pytest.raises(tk.KilnError, match=r"\bb\b"):
            run(graph, (*arrays[:2], floats(5, 1)))
    assert tk.load(export, shapes={"x": (2, 3)}).outputs[2].shape == (2, 4)


def test_unused_arguments_stay_inputs(jax):
    key = jax.random.key(0)
    graph = tk.load(export := jax.export.export(jax.jit(lambda a, key, x: -x))(ints(1), key, X))
    assert list(map(str, graph.inputs)) == ["arg0: int32[1]", "arg1: uint32[2]", "x: float32[2, 3]"]
    arrays = ints(1), ints(0, 0, dtype="uint32"), X
    assert_agree(run(graph, arrays), [-X])
    assert_agree(run(tk.load(export, outputs=["arg0"]), arrays), arrays[:1])


def test_unused_arguments_have_the_types_of_used_ones(jax):
    def load_with(dtype):
        return tk.load(jax.export.export(jax.jit(lambda a, x: -x))(np.zeros(2, dtype), X))

    assert load_with(jax.dtypes.float0).inputs[0].dtype == bool
    with pytest.raises(tk.KilnError, match="'arg0' has the type complex64"):
        load_with("complex64")


def test_sizes_that_break_the_exports_rule_are_refused(jax):
    graph = tk.load(exported(lambda x: x.reshape(-1, 2), floats(4), sizes=("2 * b",)))
    assert run(graph, [floats(6)])[0].shape == (3, 2)
    with pytest.raises(tk.KilnError, match="Division had remainder"):
        run(graph, [floats(5)])


def test_fixed_shapes_cannot_be_changed(load):
    with pytest.raises(tk.KilnError, match=r"fixes the shape of 'x' at \[2, 3\]"):
        load(TWO_FUNCTIONS, shapes={"x": (4, 3)})


def test_signatures_and_cuts(load):
    assert_agree(run(load(TWO_FUNCTIONS, signature="other"), [X]), [-X])
    assert_agree(run(load(TWO_FUNCTIONS, outputs=["grown"]), [X, X]), [np.exp(X)])
    graph = load(TWO_FUNCTIONS, inputs=["grown"], outputs=["result[0]"])
    assert [spec.name for spec in graph.inputs] == ["grown", "y"]
    assert_agree(run(graph, [X, X]), [X + X])
    with pytest.raises(tk.KilnError, match="no function 'third': choose one of 'main', 'other'"):
        load(TWO_FUNCTIONS, signature="third")
    with pytest.raises(tk.KilnError, match="no tensor 'nothing'"):
        load(TWO_FUNCTIONS, outputs=["nothing"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_as_an_editor_saves_it(encoding, load):
    graph = load(TWO_FUNCTIONS.replace("\n", "\r\n").encode(encoding))
    assert_agree(run(graph, [X, X]), [np.exp(X) + X, np.exp(X)])


def test_a_file_is_parsed_by_a_child_process(tmp_path, jax):
    weights = floats(3, 500)
    (path := tmp_path / "model.mlirbc").write_bytes(
        exported(lambda x: x @ weights, X).mlir_module_serialized
    )
    assert_agree(run(tk.load(path), [X]), [X @ weights])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (main(f"%0 = stablehlo.add %x, %nothing : {T}", T), "line 2: use of undeclared SSA value"),
        ("module attributes {a.b = " + "[" * 400_000, "MLIR's parser stopped"),
    ],
    ids=["invalid", "crashing"],
)
def test_bad_files_give_one_error_and_print_nothing(text, message, tmp_path, capfd):
    (path := tmp_path / "bad.mlir").write_text(text)
    with pytest.raises(tk.KilnError, match=f"bad.mlir: .*{message}"):
        tk.load(path)
    assert capfd.readouterr() == ("", "")


CALL = "%0 = func.call @main(%x) : ({0}) -> {0}"
REFUSED = {
    "holds no function": "module {}",
    "not valid StableHLO: line 1": "\x00\x01 not a model",
    "not valid StableHLO: attempting to parse": b"ML\xefRxx",
    "line 2: number of output elements": main(
        f"%0 = stablehlo.reshape %x : ({T}) -> tensor<5xf32>", "tensor<5xf32>"
    ),
    "'main' is recursive": main(CALL.format(T), T),
    "'result' has the type complex<f32>": main(
        "%0 = stablehlo.complex %x, %x : tensor<2x3xcomplex<f32>>", "tensor<2x3xcomplex<f32>>"
    ),
    "f8E5M2 may be stored": main(
        f"%n = stablehlo.convert %x : ({T}) -> tensor<2x3xf8E5M2>\n"
        f"%0 = stablehlo.convert %n : (tensor<2x3xf8E5M2>) -> {T}",
        T,
    ),
    "weights '__elided__' were left out": main(
        f"%0 = stablehlo.constant dense_resource<__elided__> : {T}", T
    ),
    "custom_call on line 2: its attributes do not fit": main(
        f"%0 = stablehlo.custom_call @mhlo.topk(%x) : ({T}) -> {T}", T
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message, load, capfd):
    with pytest.raises(tk.KilnError, match=f"model.mlir: .*{message}"):
        load(REFUSED[message])
    assert capfd.readouterr() == ("", "")


UNKNOWN = main(
    f"""%a = stablehlo.custom_call @scale(%x)
      {{mhlo.backend_config = {{by = 3.0 : f32}}}} : ({T}) -> {T}
    %0 = "my.twice"(%a) : ({T}) -> {T}""",
    T,
)


def test_unknown_ops_load_and_are_refused_together(load):
    graph = load(UNKNOWN)
    assert kinds(graph) == {"custom": 2}
    with pytest.raises(tk.KilnError, match="does not know: my::twice, scale"):
        tk.compile(graph)
    pair = f"tuple<{T}>"
    text = f'%a = "my.pack"(%x) : ({T}) -> {pair}\n%0 = "my.unpack"(%a) : ({pair}) -> {T}'
    graph = load(main(text, T))
    with pytest.raises(tk.KilnError, match="does not know: my::pack, my::unpack"):
        tk.compile(graph)


def test_custom_ops_define_them(load, monkeypatch):
    graph = load(UNKNOWN)
    rules = {
        "scale": lambda b, call: b.mul(call.operands[0], call.attributes["by"]),
        "my::twice": lambda b, call: b.add(call.operands[0], call.operands[0]),
    }
    for name, rule in rules.items():
        monkeypatch.setitem(pipeline.CUSTOM_OPS, name, rule)
    assert_agree(run(graph, [X]), [X * 6])


V, S, B = "tensor<3xf32>", "tensor<f32>", "tensor<i1>"
ROW = f"%v = stablehlo.constant dense<[0.5, 1.0, 2.0]> : {V}\n"
FEATURES = "{epsilon = 0.001 : f32, feature_index = 1 : i64}"
BY_HAND = {
    "batch norms": main(
        f"""{ROW}%0, %1, %2 = "stablehlo.batch_norm_training"(%x, %v, %v) {FEATURES}
          : ({T}, {V}, {V}) -> ({T}, {V}, {V})
        %3 = "stablehlo.batch_norm_inference"(%x, %v, %1, %v, %2) {FEATURES}
          : ({T}, {V}, {V}, {V}, {V}) -> {T}
        %4, %5, %6 = "stablehlo.batch_norm_grad"(%x, %v, %1, %v, %3) {FEATURES}
          : ({T}, {V}, {V}, {V}, {T}) -> ({T}, {V}, {V})""",
        *(T, V, V, T, T, V, V),
    ),
    "map, tuple and chlo": main(
        f"""{ROW}%0 = "stablehlo.map"(%x, %x) ({{ ^bb0(%a: {S}, %b: {S}):
          %c = stablehlo.atan2 %a, %b : {S}
          stablehlo.return %c : {S} }}) {{dimensions = array<i64: 0, 1>}} : ({T}, {T}) -> {T}
        %t = stablehlo.tuple %x, %v : tuple<{T}, {V}>
        %1 = stablehlo.get_tuple_element %t[1] : (tuple<{T}, {V}>) -> {V}
        %2 = chlo.broadcast_subtract %x, %v : ({T}, {V}) -> {T}
        %3 = chlo.lgamma %2 : {T} -> {T}
        %4 = stablehlo.broadcast %v, sizes = [2] : ({V}) -> {T}
        %5 = stablehlo.dot %x, %v : ({T}, {V}) -> tensor<2xf32>""",
        *(T, V, T, T, T, "tensor<2xf32>"),
    ),
    "sorts by any comparator": main(
        f"""%0 = "stablehlo.sort"(%x) ({{ ^bb0(%a: {S}, %b: {S}):
          %d = stablehlo.subtract %a, %b : {S}
          %z = stablehlo.constant dense<0.0> : {S}
          %c = stablehlo.compare GT, %d, %z : ({S}, {S}) -> {B}
          stablehlo.return %c : {B} }}) {{dimension = 1 : i64}} : ({T}) -> {T}
        %1 = "stablehlo.sort"(%x) ({{ ^bb0(%a: {S}, %b: {S}):
          %p = stablehlo.abs %a : {S}
          %q = stablehlo.abs %b : {S}
          %c = stablehlo.compare LT, %q, %p, TOTALORDER : ({S}, {S}) -> {B}
          stablehlo.return %c : {B} }}) : ({T}) -> {T}""",
        *(T, T),
    ),
    "a stretched iota does not count": main(
        f"""%i = stablehlo.iota dim = 0 : tensor<1xi32>
        %j = stablehlo.broadcast_in_dim %i, dims = [1] : (tensor<1xi32>) -> tensor<2x3xi32>
        %0, %1 = "stablehlo.sort"(%x, %j) ({{
          ^bb0(%a: {S}, %b: {S}, %p: tensor<i32>, %q: tensor<i32>):
          %c = stablehlo.compare LT, %a, %b : ({S}, {S}) -> {B}
          stablehlo.return %c : {B} }}) : ({T}, tensor<2x3xi32>) -> ({T}, tensor<2x3xi32>)""",
        *(T, "tensor<2x3xi32>"),
    ),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_ops_that_jax_does_not_emit_agree_with_xla(name, load):
    assert_agree(run(load(BY_HAND[name]), [X]), run_xla(BY_HAND[name], [X]))


def test_a_complex_exponential_whose_magnitude_overflows(load):
    z = "tensor<3xcomplex<f32>>"
    text = f"""%z = stablehlo.complex %x, %y : {z}
    %e = stablehlo.exponential %z : {z}
    %0 = stablehlo.real %e : ({z}) -> {V}
    %1 = stablehlo.imag %e : ({z}) -> {V}"""
    text = main(text, V, V, params=f"%x: {V}, %y: {V}")
    arrays = np.float32([[200, 89, 1], [0, 1, 2]])
    np.testing.assert_allclose(run(load(text), arrays), run_xla(text, arrays), 1e-5)


def test_a_bounded_size_may_only_shrink(load):
    n, bounded = "tensor<i32>", "tensor<?x3xf32, #stablehlo.bounds<2, ?>>"
    text = f"""%a = stablehlo.set_dimension_size %x, %n, dim = 0 : ({T}, {n}) -> {bounded}
    %0 = stablehlo.set_dimension_size %a, %m, dim = 0 : ({bounded}, {n}) -> {bounded}"""
    graph = load(main(text, bounded, params=f"%x: {T}, %n: {n}, %m: {n}"))
    assert_agree(run(graph, [X, 2, 1]), [X[:1]])
    with pytest.raises(tk.KilnError, match="can shrink, but not grow"):
        run(graph, [X, 1, 2])


def test_top_k_may_take_the_smallest(load):
    types = "tensor<2x2xf32>", "tensor<2x2xi32>"
    text = f"""%0, %1 = stablehlo.custom_call @mhlo.topk(%x)
      {{mhlo.attributes = {{k = 2, largest = false}}}} : ({T}) -> ({", ".join(types)})"""
    expected = np.sort(X)[:, :2], np.argsort(X)[:, :2].astype("int32")
    assert_agree(run(load(main(text, *types)), [X]), expected)


def test_chlo_broadcasts(load):
    cube, row, matrix = "tensor<1x3x2xf32>", "tensor<?xf32>", "tensor<?x?xf32>"
    text = f"""%z = stablehlo.constant dense<0.0> : {cube}
    %0 = chlo.broadcast_add %z, %x {{broadcast_dimensions = array<i64: 2, 1>}}
      : ({cube}, {T}) -> {cube}
    %c = stablehlo.constant dense<true> : {B}
    %1 = chlo.broadcast_select %c, %v, %y : ({B}, {row}, {matrix}) -> {matrix}"""
    graph = load(main(text, cube, matrix, params=f"%x: {T}, %v: {row}, %y: {matrix}"))
    assert_agree(run(graph, [X, X[0], X]), [X.T[None], X[[0, 0]]])


def test_weights_in_a_resource(load):
    text = main(f"%0 = stablehlo.constant dense_resource<w> : {T}", T)
    blob = f'{{-# dialect_resources: {{ builtin: {{ w: "0x04000000{X.tobytes().hex()}" }} }} #-}}'
    assert_agree(run(load(text + blob), [X]), [X], 0)


def test_quantized_types(load):
    q, w = (
        "tensor<2x3x!quant.uniform<u8:f32, 0.5:10>>",
        "tensor<3x2x!quant.uniform<i8:f32:1, {0.25, 2.0}>>",
    )
    out = "tensor<2x2x!quant.uniform<i8<-5:127>:f32, 1.0:-1>>"
    text = f"""%q = stablehlo.uniform_quantize %x : ({T}) -> {q}
    %w = "stablehlo.constant"() {{value = dense<[[4, 1], [8, -3], [0, 1]]> : tensor<3x2xi8>}}
      : () -> {w}
    %f = stablehlo.uniform_dequantize %w : ({w}) -> tensor<3x2xf32>
    %1 = stablehlo.uniform_dequantize %q : ({q}) -> {T}
    %p = stablehlo.dot %1, %f : ({T}, tensor<3x2xf32>) -> tensor<2x2xf32>
    %r = stablehlo.uniform_quantize %p : (tensor<2x2xf32>) -> {out}
    %0 = stablehlo.add %r, %r : {out}"""
    x = np.float32([[1.1, 2, -9], [0.25, 0, 1]])
    stored, rounded = run(load(main(text, out, T)), [x])
    assert rounded.tolist() == [[1, 2, -5], [0, 0, 1]]
    assert stored.tolist() == [[9, -5], [-1, 3]]


def test_scales_that_mlir_prints_as_bits(load):
    q = "tensor<2x!quant.uniform<i8:f64:0, {16777217.0:1, 33554433.0}>>"
    text = f"%0 = stablehlo.uniform_dequantize %x : ({q}) -> tensor<2xf64>"
    (found,) = run(load(main(text, "tensor<2xf64>", params=f"%x: {q}")), [np.int8([3, -1])])
    assert found.tolist() == [2 * 16777217, -33554433]


def test_bodies_on_quantized_types(load):
    s = "tensor<!quant.uniform<i8:f32, 0.25:3>>"
    v = s.replace("<", "<4x", 1)
    text = f"""%0 = "stablehlo.sort"(%x) ({{ ^bb0(%a: {s}, %b: {s}):
      %c = stablehlo.compare LT, %a, %b : ({s}, {s}) -> {B}
      stablehlo.return %c : {B} }}) : ({v}) -> {v}"""
    for result, (name, start) in enumerate([("maximum", -128), ("add", 3)], 1):
        text += f"""
        %{name} = "stablehlo.constant"() {{value = dense<{start}> : tensor<i8>}} : () -> {s}
        %{result} = "stablehlo.reduce"(%x, %{name}) ({{ ^bb0(%a: {s}, %b: {s}):
          %c = stablehlo.{name} %a, %b : {s}
          stablehlo.return %c : {s} }}) {{dimensions = array<i64: 0>}} : ({v}, {s}) -> {s}"""
    found = run(load(main(text, v, s, s, params=f"%x: {v}")), [np.int8([9, -6, 8, 5])])
    assert [x.tolist() for x in found] == [[-6, 5, 8, 9], 9, 6 - 9 + 5 + 2 + 3]


def test_published_models_come_back(test_data, tmp_path, quick_parsing):
    from onnx_support import run_ort

    path, image = test_data / "models/onnx/mnist.onnx", floats(1, 1, 28, 28)
    graph = tk.load(path)
    tk.save(graph, written := tmp_path / "mnist.mlir")
    expected = run_ort(path, {graph.inputs[0].name: image})
    assert (tk.load(written).inputs, tk.load(written).outputs) == (graph.inputs, graph.outputs)
    assert_agree(run(tk.load(written), [image], "cpu"), expected)
    assert_agree(run_xla(written.read_text(), [image]), expected)
