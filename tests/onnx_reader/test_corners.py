"""Corners of ONNX's specification, each read and then written again."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from onnx_support import (
    Const,
    Sym,
    assert_same,
    check_model,
    make_model,
    normal,
    op_model,
    parse_model,
    run_ort,
    run_ours,
)

import tensorkiln as tk
import tensorkiln.array as xp
from tensorkiln.formats.onnx.read import read
from tensorkiln.formats.onnx.write import write

Q, KV = normal(1, 2, 3, 4), normal(1, 2, 5, 4)


def stretched_mask():
    mask = Sym(normal(3, 1), 3, "keys")
    return op_model("Attention", Q, KV, KV, mask, opset=23)


CASES = {
    "an empty tensor reshaped by -1": lambda: op_model("Reshape", normal(0, 1, 3), Const([3, -1])),
    "an axis named twice": lambda: op_model("ReduceSum", normal(2, 3), Const([1, -1])),
    **{
        f"an open size of {size} scaled by 1.3": lambda size=size: op_model(
            "Resize", Sym(normal(1, 1, size), 1, 1, "n"), None, Const([1.0, 1.0, 1.3])
        )
        for size in (80, 90)
    },
    "activations that take different numbers": lambda: op_model(
        "LSTM",
        *(normal(3, 1, 2), Const(normal(1, 8, 2)), Const(normal(1, 8, 2, seed=1))),
        hidden_size=2,
        activations=["Sigmoid", "LeakyRelu", "HardSigmoid"],
        activation_alpha=[0.3, 0.1],
        activation_beta=[0.4],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnx_runtime(name, tmp_path):
    model, feeds = CASES[name]()
    expected = check_model(model, feeds)
    tk.save(tk.load(model), path := tmp_path / "model.onnx")
    assert_same(run_ort(path, feeds), expected)


def opened(*shapes):
    return [Sym(normal(*shape, seed=i), *[None] * len(shape)) for i, shape in enumerate(shapes)]


OPEN_WEIGHTS = {
    "CausalConvWithState": (opened((1, 4, 3), (4, 1, 2)), {"outputs": 2}),
    "LinearAttention": (
        [*opened(*[(1, 3, 8)] * 3), None, *opened((1, 3, 2))],
        {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "gated", "outputs": 2},
    ),
}


@pytest.mark.parametrize("op_type", OPEN_WEIGHTS)
def test_every_size_of_the_weights_may_be_open(op_type):
    inputs, options = OPEN_WEIGHTS[op_type]
    model, feeds = op_model(op_type, *inputs, opset=27, **options)
    assert_same(run_ours(model, feeds), ReferenceEvaluator(model).run(None, feeds))


def test_open_filters_of_a_transposed_convolution_may_be_in_groups():
    check_model(*op_model("ConvTranspose", *opened((1, 4, 3), (4, 1, 2)), group=2))


def test_a_scale_of_zero_attends_to_all_keys_alike():
    mean = np.broadcast_to(KV.mean(2, keepdims=True), Q.shape)
    assert_same(run_ours(*op_model("Attention", Q, KV, KV, opset=23, scale=0.0)), [mean])


def test_an_open_mask_stretches_before_opset_24():
    """A mask that is the same for all keys changes nothing."""
    found = run_ours(*stretched_mask(), reread=True)
    assert_same(found, run_ort(*op_model("Attention", Q, KV, KV, opset=23)))


def test_one_side_of_a_complex_spectrogram():
    signal = normal(1, 8, 2)
    (found,) = run_ours(*op_model("STFT", signal, Const(4), None, Const(4)))
    spectra = np.fft.fft(signal.view(np.complex64).reshape(1, 2, 4))[..., :3]
    assert_same([found], [np.float32(np.stack([spectra.real, spectra.imag], -1))])


def test_unsigned_numbers_are_written_in_their_own_order(tmp_path):
    model, feeds = op_model("Unique", np.array([2**63 + 1, 5, 2**63 + 1], np.uint64))
    tk.save(tk.load(model), path := tmp_path / "model.onnx")
    assert_same(run_ours(onnx.load(path), feeds), [np.unique(feeds["in0"])])


def test_slices_by_sizes_of_slices_load():
    steps = "".join(
        f"n{i} = Shape(x{i}) h{i} = Div(n{i}, nine) e{i} = Neg(h{i}) "
        f"x{i + 1} = Slice(x{i}, h{i}, e{i}) "
        for i in range(9)
    )
    model = parse_model(f"g (float[n] x0) => (float[m] x9) <int64[1] nine = {{9}}> {{ {steps} }}")
    check_model(model, {"x0": normal(500)})


def test_an_unknown_op_with_a_graph_is_not_saved_without_it(tmp_path):
    body = helper.make_graph([], "body", [], [])
    model, _ = make_model(
        [helper.make_node("Mystery", ["x"], ["y"], domain="my", body=body)], {"x": Q}, ["y"]
    )
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, Q.shape))
    with pytest.raises(tk.KilnError, match="Mystery"):
        tk.save(tk.load(model), tmp_path / "model.onnx")


def test_an_output_with_the_name_of_an_input_is_renamed(tmp_path):
    graph = tk.function(lambda x: {"x": -x}).graph(Q)
    tk.save(graph, path := tmp_path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert_same(run_ort(path, {"x": Q}), [-Q])


@pytest.mark.parametrize(("dtype", "opset"), [(np.float32, 12), (np.float16, 18)])
def test_an_opset_without_a_quantizer_gets_arithmetic(dtype, opset, tmp_path):
    model, feeds = op_model("QuantizeLinear", Q.astype(dtype), Const([1 / 8, 1 / 32], dtype))
    tk.save(tk.load(model), path := tmp_path / "model.onnx", opset=opset)
    assert_same(run_ort(path, feeds), run_ort(model, feeds))


def test_bfloat16_needs_opset_13(tmp_path):
    model, _ = op_model("Cast", Q, to=TensorProto.BFLOAT16)
    with pytest.raises(tk.KilnError, match="bfloat16 needs opset 13"):
        tk.save(tk.load(model), tmp_path / "model.onnx", opset=11)


def test_a_branch_that_gives_bfloat16_needs_opset_16(tmp_path):
    def choose(flag, x):
        return tk.cond(flag, lambda: x.astype(xp.bfloat16), lambda: (-x).astype(xp.bfloat16))

    graph = tk.function(choose).graph(np.array(True), Q)
    with pytest.raises(tk.KilnError, match="bfloat16 needs opset 16"):
        tk.save(graph, tmp_path / "model.onnx", opset=14)


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_signed_shifts_run_in_onnx_runtime(dtype, tmp_path):
    x, n = np.array([-128, -5, -1, 0, 5, 127], dtype), np.array([[0], [1], [7]], dtype)
    tk.save(tk.function(lambda x, n: x >> n).graph(x, n), path := tmp_path / "model.onnx")
    assert_same(run_ort(path, {"x": x, "n": n}), [x >> n])


@pytest.mark.parametrize("sizes", [[0, 2**40, 2**40], [0, -1]])
def test_an_empty_weight_of_impossible_sizes_is_refused(sizes):
    model, _ = op_model("Neg", Const(normal(0, 1)))
    model.graph.initializer[0].dims[:] = sizes
    with pytest.raises(tk.KilnError):
        tk.load(model)


def crop(sizes):
    roi, how = Const([0, 0, 0.2, 0.1, 1, 1, 0.7, 0.9]), "tf_crop_and_resize"
    return op_model(
        "Resize", KV, roi, None, Const(sizes), mode="linear", coordinate_transformation_mode=how
    )


def by_columns():
    x, y = np.arange(24, dtype=np.uint8).reshape(2, 3, 4) * 9
    grid = Const(0.1), Const(np.uint8(90))
    own = Const([2.0, 3.0, 0.9]), Const(np.uint8([5, 120, 60]))
    return op_model("QLinearMatMul", x, *grid, y.T.copy(), *grid, *own)


# ONNX Runtime gets the sources wrong, or refuses them.
BY_THE_SPECIFICATION = {
    "a crop that keeps the size": lambda: crop([1, 2, 5, 7]),
    "scales that keep all sizes": lambda: op_model(
        "Resize", KV, None, Const([1, 1, 1.1, 1.1]), mode="linear"
    ),
    **{
        f"five bins to {length} samples": lambda length=length: op_model(
            "DFT", normal(1, 5, 2), Const(length), inverse=1, onesided=1
        )
        for length in (4, 12)
    },
    "a grid for each column of a product": by_columns,
}


@pytest.mark.parametrize("name", BY_THE_SPECIFICATION)
def test_agrees_with_onnx_reference(name, tmp_path):
    model, feeds = BY_THE_SPECIFICATION[name]()
    expected = ReferenceEvaluator(model).run(None, feeds)
    assert_same(run_ours(model, feeds), expected)
    tk.save(tk.load(model), path := tmp_path / "model.onnx")
    assert_same(run_ort(path, feeds), expected)


@pytest.mark.parametrize("steps", [0, 3])
def test_a_written_loop_that_stops_itself_may_collect_no_rows(steps, tmp_path):
    model = parse_model("""g (float[3] x, int64 n, bool c) => (float[3] y, float[?, 3] z) {
        y, z = Loop(n, c, x) <body = b (int64 i, bool go, float[3] v)
            => (bool more, float[3] w, float[3] row) {
            more = Not(go) w = Add(v, x) row = Neg(v) }> }""")
    feeds = {"x": normal(3), "n": np.array(steps), "c": np.array(True)}
    tk.save(tk.load(model), path := tmp_path / "model.onnx")
    assert_same(run_ort(path, feeds), run_ort(model, feeds))


def test_four_bits_do_not_leave_a_branch_as_eight():
    model = parse_model("""g (float[4] x, bool c) => (y) <int4 z = {1}, float s = {0.1}> {
        q = If(c) <then_branch = t () => (int4 p) { p = Identity(z) },
                   else_branch = e () => (int4 r) { r = Identity(z) }>
        w = QuantizeLinear(x, s, q) y = DequantizeLinear(w, s, q) }""")
    with pytest.raises(tk.KilnError, match="dtype int4"):
        tk.load(model)


def test_a_whole_epsilon_is_written_as_a_float(tmp_path):
    model, feeds = op_model("LayerNormalization", Q, Const(normal(4)), epsilon=1.0)
    module = read(model)
    module.body.ops[-1].attrs = {**module.body.ops[-1].attrs, "epsilon": 1}
    write(module, path := tmp_path / "model.onnx")
    assert_same(run_ort(path, feeds), run_ort(model, feeds))


@pytest.mark.parametrize("length", [-1, 4])
@pytest.mark.parametrize("given", [Const, np.asarray])
def test_a_sequence_longer_than_the_input_or_negative_is_refused(given, length):
    weights, lengths = Const(normal(1, 8, 2)), given(np.array([3, length], np.int32))
    model, feeds = op_model("LSTM", normal(3, 2, 2), weights, weights, None, lengths, hidden_size=2)
    with pytest.raises(tk.KilnError, match="sequence_lens"):
        tk.compile(model, threads=1).run(feeds)


def test_alpha_brings_a_float16_product_back_into_range():
    x = np.full((2, 2), 300, np.float16)
    check_model(*op_model("Gemm", x, x, x, alpha=1 / 64), 1e-3)


def test_the_mean_of_long_integers_is_exact():
    rows = [
        [2**62, 2**62, 2**62 + 5],
        [-(2**63)] * 3,
        [6, -1, 0],
        [-6, 1, 0],
        [2, 2, 2],
        [3, -4, 0],
    ]
    expected = [abs(sum(row)) // 3 * (1 if sum(row) > 0 else -1) for row in rows]
    model, feeds = op_model("ReduceMean", np.array(rows), Const([1]), keepdims=0)
    assert tk.compile(model, threads=1)(*feeds.values()).tolist() == expected


def test_a_quantized_vector_meets_a_batch_of_column_grids():
    y = np.arange(12, dtype=np.uint8).reshape(2, 3, 2)
    plain, columns = (Const(1.0), Const(0, np.uint8)), y[:, :1]
    grid = Const(columns + 1, np.float32), Const(columns)
    check_model(*op_model("QLinearMatMul", y[0, :, 0], *plain, y, *grid, *plain))


@pytest.mark.parametrize(
    ("op_type", "inputs", "options", "message"),
    [
        ("Split", [], {"num_outputs": 2, "outputs": 3}, "num_outputs is 2"),
        ("QuantizeLinear", [Const(1.0), Const(0, np.int8)], {"output_dtype": 2}, "is uint8"),
    ],
)
def test_a_node_that_contradicts_itself_is_refused(op_type, inputs, options, message):
    with pytest.raises(tk.KilnError, match=message):
        read(op_model(op_type, normal(6), *inputs, **options)[0])
