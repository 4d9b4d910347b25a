"""Signatures, sizes, cuts, custom ops, ways of storing weights, and files that are broken."""

import contextlib
import sys

import numpy as np
import onnxruntime
import pytest
from flatbuffers import flexbuffers
from tflite_reader.tflite_cases import CASES
from tflite_reader.tflite_models import (
    LiteRT,
    T,
    assert_agree,
    check,
    const,
    fed,
    floats,
    graph,
    grid,
    model,
    op,
    packed,
    rng,
    run,
    schema,
    table,
    weights,
    write,
)

import tensorkiln as tk
from tensorkiln.formats.tflite.read import read
from tensorkiln.pipeline import CUSTOM_OPS


def names(specs):
    return [spec.name for spec in specs]


def saved(folder, made, tail=b""):
    (folder / "model.tflite").write_bytes(packed(made) + tail)
    return folder / "model.tflite"


def difference():
    x, y = (floats(1, 3, name=name, fields={"shapeSignature": [-1, 3]}) for name in "xy")
    middle = T(shape=(1, 3), name="middle", fields={"shapeSignature": [-1, 3]})
    return graph([op("SUB", [x, y], [middle], "Sub"), op("EXP", [middle], [T(name="out")])])


def signature(key, index, inputs, outputs):
    inputs, outputs = (
        [table("TensorMap", name=name, tensorIndex=at) for name, at in side.items()]
        for side in (inputs, outputs)
    )
    return table(
        "SignatureDef", signatureKey=key, subgraphIndex=index, inputs=inputs, outputs=outputs
    )


def test_signatures_give_names_and_subgraphs_give_order(tmp_path):
    made = model(difference(), graph([op("NEG", [floats(2)], [T()])]))
    made.signatureDefs = [
        signature("negate", 1, {"v": 0}, {"minus": 1, "again": 1}),
        signature("main", 0, {"a": 1, "b": 0}, {"result": 3}),
    ]
    path = saved(tmp_path, made)
    assert (names(tk.load(path).inputs), names(tk.load(path).outputs)) == (["b", "a"], ["result"])
    found = tk.compile(tk.load(path, signature="negate")).run({"v": [1, -2]})
    assert {name: x.tolist() for name, x in found.items()} == {"minus": [-1, 2], "again": [-1, 2]}
    with pytest.raises(tk.KilnError, match="no signature 'other': the model has 'negate', 'main'"):
        tk.load(path, signature="other")


def test_open_sizes_vary_and_broadcast(tmp_path):
    path = write(tmp_path, difference())
    program, oracle = tk.compile(path), LiteRT(path)
    assert [spec.shape for spec in program.inputs] == [("x_0", 3), ("y_0", 3)]
    for rows in [(4, 4), (1, 5), (2, 1)]:
        arrays = [floats(count, 3).data for count in rows]
        assert_agree(run(program, *arrays), oracle(*arrays))
    with pytest.raises(tk.KilnError, match="SUB 'middle'"):
        program(floats(2, 3).data, floats(3, 3).data)


@pytest.mark.parametrize(
    "key",
    [
        "CONV_2D-1",
        "DEPTHWISE_CONV_2D-3",
        "AVERAGE_POOL_2D-1",
        "RESIZE_NEAREST_NEIGHBOR-3",
        "RESIZE_BILINEAR-3",
    ],
)
def test_images_of_any_size(tmp_path, key):
    path = write(tmp_path, CASES[key][0])
    program = tk.compile(path, backend="reference", shapes={"t0": ("n", "h", "w", None)})
    for shape in [(1, 9, 4), (3, 6, 5)]:
        x = floats(*shape, program.inputs[0].shape[3]).data
        assert_agree(run(program, x), LiteRT(path)(x))


def test_shapes_and_cuts(tmp_path):
    path = write(tmp_path, difference())
    assert tk.load(path, shapes={"x": (7, None), "y": (7, 3)}).outputs[0].shape == (7, 3)
    head, tail = tk.load(path, outputs=["middle"]), tk.load(path, inputs=["middle"])
    assert (names(head.inputs), names(tail.inputs)) == (["x", "y"], ["middle"])
    arrays = floats(2, 3).data, floats(2, 3).data
    assert_agree([tk.compile(tail)(tk.compile(head)(*arrays))], LiteRT(path)(*arrays))
    for options, message in [
        ({"outputs": ["nowhere"]}, "no tensor 'nowhere'"),
        ({"shapes": {"z": (1,)}}, "the inputs are 'x', 'y'"),
        ({"shapes": {"x": (1,)}}, "has 2 axes"),
    ]:
        with pytest.raises(tk.KilnError, match=message):
            tk.load(path, **options)


def test_an_input_of_no_rank_takes_any_shape(tmp_path):
    path = write(tmp_path, graph([op("RELU", [floats(name="x")], [T()])]))
    assert tk.load(path).outputs[0].shape == ()
    assert tk.load(path, shapes={"x": (2, 3)}).outputs[0].shape == (2, 3)


def test_unknown_ops_load_and_are_refused_together(tmp_path):
    first, second, words = T(shape=(3,), name="first"), T(shape=(3,)), T("string")
    ops = [
        op("NEG", [floats(3)], [first]),
        op("Mystery", [first], [second]),
        op("SKIP_GRAM", [second], [words]),
        op("FlexLength", [words], [T("int32")]),
    ]
    path = write(tmp_path, graph(ops))
    with pytest.raises(tk.KilnError, match="FlexLength, Mystery, tflite::SKIP_GRAM"):
        tk.compile(tk.load(path))
    assert tk.compile(tk.load(path, outputs=["first"]))([1, 2, 3]).tolist() == [-1, -2, -3]


def test_a_custom_op_gets_its_options(tmp_path, request):
    request.addfinalizer(CUSTOM_OPS.clear)
    options = flexbuffers.Dumps({"factor": 3.0})
    loaded = tk.load(
        write(tmp_path, graph([op("Scale", [floats(2)], [T(shape=(2,))], custom=options)]))
    )

    @tk.custom_op("Scale")
    def scale(x, *, factor):
        return x * factor

    assert tk.compile(loaded)([1, 2]).tolist() == [3, 6]


def product(kernel):
    return graph([op("FULLY_CONNECTED", [floats(2, 8), kernel, None], [T()], "FullyConnected")])


def test_weights_after_the_flatbuffer_are_read_in_place(tmp_path):
    subgraph = product(kernel := weights(4, 8))
    x, made = subgraph[1][0].data, model(subgraph)
    made.buffers[1] = table("Buffer", offset=4096, size=kernel.data.nbytes)
    path = saved(tmp_path, made, bytes(4096 - len(packed(made))) + kernel.data.tobytes())
    assert_agree([tk.compile(path)(x)], [x @ kernel.data.T])
    (array,) = (item.value for item in read(path).body.ops if item.kind.name == "constant")
    while isinstance(array, np.ndarray):
        array = array.base
    assert array == path.read_bytes()
    path.write_bytes(array[:-1])
    with pytest.raises(tk.KilnError, match="truncated"):
        tk.load(path)


def test_sparse_weights(tmp_path):
    def vector(values):
        return table("Int32Vector", values=values)

    kind = schema.SparseIndexVector.Int32Vector
    rows = table("DimensionMetadata", format=1, arraySegmentsType=kind, arrayIndicesType=kind)
    rows.arraySegments, rows.arrayIndices = vector([0, 2, 2, 3, 4]), vector([0, 1, 1, 0])
    dense = table("DimensionMetadata", denseSize=4)
    levels = [dense, rows, dense]
    sparsity = table(
        "SparsityParameters", traversalOrder=[0, 1, 2], blockMap=[1], dimMetadata=levels
    )
    sparse = T(shape=(4, 8), data=weights(16).data, fields={"sparsity": sparsity})
    kernel = T(shape=(4, 8))
    check(tmp_path, graph([op("DENSIFY", [sparse], [kernel]), *product(kernel)[0]]))


def test_weights_quantized_in_blocks(tmp_path):
    stored, scales = rng.integers(-127, 128, (4, 8)), rng.uniform(0.1, 1, (4, 2)).astype("float16")
    subgraph = product(const(stored, "int8"))
    made = model(graph([op("DEQUANTIZE", [const(scales)], [T()]), *subgraph[0]]))
    details = table("BlockwiseQuantization", scales=1, zeroPoints=-1, blockSize=4)
    kind = schema.QuantizationDetails.BlockwiseQuantization
    quantization = table("QuantizationParameters", detailsType=kind, details=details)
    made.subgraphs[0].tensors[3].quantization = quantization
    x, kernel = subgraph[1][0].data, stored * scales.astype(float).repeat(4, 1)
    assert_agree([tk.compile(saved(tmp_path, made))(x)], [(x @ kernel.T).astype("float32")])


def detection(scores, regular=False, per_box=1, threshold=0.3):
    options = {"max_detections": 10, "max_classes_per_detection": per_box, "num_classes": 3}
    options |= {"nms_score_threshold": threshold, "nms_iou_threshold": 0.3}
    options |= {"use_regular_nms": regular, "detections_per_class": 4}
    options |= {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}
    inputs = [floats(1, 60, 4), scores, const(rng.uniform(0.2, 0.8, (60, 4)))]
    custom = flexbuffers.Dumps(options)
    step = op("TFLite_Detection_PostProcess", inputs, [T() for _ in range(4)], custom=custom)
    return graph([step])


def test_detection_takes_quantized_scores_beside_float_boxes(tmp_path):
    scores = fed(rng.permutation(240).reshape(1, 60, 4), "uint8", scale=1 / 256)
    check(tmp_path, detection(scores))


@pytest.mark.parametrize("threshold", [0.3, 0.985, 2.0])
@pytest.mark.parametrize(("regular", "per_box"), [(False, 1), (False, 2), (True, 1)])
def test_detection_post_processing(tmp_path, regular, per_box, threshold):
    subgraph = detection(fed(rng.random((1, 60, 4))), regular, per_box, threshold)
    path, arrays = write(tmp_path, subgraph), [x.data for x in subgraph[1]]
    *lists, count = LiteRT(path)(*arrays)
    for listed in lists:
        listed[:, int(count[0]) * per_box :] = 0  # LiteRT leaves these as it finds them.
    program = tk.compile(path, backend="cpu" if threshold < 0.5 else "reference")
    assert_agree(run(program, *arrays), [*lists, count])
    assert threshold > 0.5 or program.host_ops == []
    tk.save(tk.load(path), tmp_path / "model.onnx")
    feeds = dict(zip(names(program.inputs), arrays, strict=True))
    assert_agree(
        onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feeds), [*lists, count]
    )


def with_filters(name, options, shape, *arguments, **fields):
    inputs = [grid("int8", (1, 5, 5, 4), 0.1), grid("int8", shape, *arguments, **fields), None]
    return [op(name, inputs, [T("int8", scale=0.1)], options, strideH=1, strideW=1)]


def integer_lstm(activation, intermediates=()):
    (((name, inputs, outputs, *_),), *_), _ = CASES["UNIDIRECTIONAL_SEQUENCE_LSTM-4"]
    options = "UnidirectionalSequenceLSTM"
    fields = {"intermediates": intermediates, "fusedActivationFunction": activation}
    return [op(name, inputs, outputs, options, **fields)]


def backwards(end, **fields):
    inputs = [floats(8), const([5]), const([end]), const([-1])]
    return [op("STRIDED_SLICE", inputs, [T()], "StridedSlice", **fields)]


HANDLE = T("resource")
PRODUCT = [floats(2, 8), weights(4, 8)]


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        ([op("QUANTIZE", [None], [T("int8", scale=0.1)])], "QUANTIZE 't0': its input 0 is missing"),
        ([op("DENSIFY", [None], [T()])], "its input 0 is missing"),
        ([op("ADD", [floats(2)], [T()])], "its input 1 is missing"),
        ([op("CONCATENATION", [floats(2), None], [T()])], "its input 1 is missing"),
        ([op("GELU", [floats(2), floats(2)], [T()])], "has 2 inputs, but takes at most 1"),
        ([op("VAR_HANDLE", [], [HANDLE]), op("EXP", [HANDLE], [T()])], "0 is not a tensor of real"),
        ([op("FULLY_CONNECTED", PRODUCT, [T()], "FullyConnected", quantSpec=[1])], "quant_spec"),
        (with_filters("DEPTHWISE_CONV_2D", "DepthwiseConv2D", (1, 3, 3, 4), 0.1, 9), "point of 0"),
        (with_filters("CONV_2D", "Conv2D", (4, 3, 3, 4), [1, 2, 3, 4], axis=3), "their axis 0"),
        ([op("RESHAPE", [floats(6), fed([1] * 9000)], [T()])], "9000 sizes or axes"),
        ([op("RESHAPE", [floats(1)], [T()], "Reshape", newShape=[1] * 65)], "65 sizes or axes"),
        ([op("EXP", [T(shape=(1,) * 65, fed=True)], [T()])], "has 65 axes"),
        ([op("GATHER", [T("int32", (1,) * 40, fed=True)] * 2, [T("int32")])], "has 79 axes"),
        (integer_lstm(1), "RELU is not supported"),
        (integer_lstm(4, [T() for _ in range(12)]), "with 8-bit gates"),
        ([op("NEG", [const([1.0], fields={"isVariable": True})], [T()])], "cannot have contents"),
        ([op("L2_NORMALIZATION", [floats(3)], [T()], "L2Norm", fusedActivationFunction=1)], "RELU"),
        ([op("SOFTMAX", [grid("uint8", 3, 0.1)], [T("uint8", scale=0.1, zero=9)])], "point of 0"),
        (backwards(-6, offset=True), "its offset ends before the start"),
        (backwards(4, shrinkAxisMask=1), "needs a positive step, not -1"),
    ],
)
def test_an_op_that_has_no_sound_meaning_is_named(tmp_path, ops, message):
    with pytest.raises(tk.KilnError, match=message):
        tk.load(write(tmp_path, graph(ops)))


@pytest.mark.parametrize("contents", [b"hello", b"\x08\x07" * 40, b"\xff\xff\xff\x7fTFL3"])
def test_a_foreign_file_is_named(tmp_path, contents):
    (path := tmp_path / "other.tflite").write_bytes(contents)
    with pytest.raises(tk.KilnError, match=r"other\.tflite: .*TFLite model"):
        tk.load(path)


def test_a_truncated_file_is_refused(tmp_path):
    data = (path := write(tmp_path, CASES["CONV_2D-5"][0])).read_bytes()
    for length in range(8, len(data) - 4, 7):
        path.write_bytes(data[:length])
        with pytest.raises(tk.KilnError, match=r"model\.tflite: .*truncated or corrupt"):
            tk.load(path)


@pytest.mark.parametrize("key", ["CONV_2D-5", "STRIDED_SLICE-3", "LSTM-2", "SPACE_TO_BATCH_ND-0"])
def test_damage_raises_only_kiln_errors(tmp_path, key):
    data = (path := write(tmp_path, CASES[key][0])).read_bytes()
    random, loaded = np.random.default_rng(1), 0
    for _ in range(150):
        damaged = bytearray(data)
        damaged[random.integers(len(data))] = random.choice([0, 1, 2, 127, 255])
        path.write_bytes(damaged)
        with contextlib.suppress(tk.KilnError):
            loaded += bool(tk.load(path).outputs)
    assert 0 < loaded < 150


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    path = write(tmp_path, difference())
    monkeypatch.setitem(sys.modules, "ai_edge_litert.schema_py_generated", None)
    with pytest.raises(tk.KilnError, match=r"`tflite` extra: pip install"):
        tk.load(path)


def test_nested_size_arithmetic_loads(tmp_path):
    """Each slice of an open size adds clamps, which must not swamp the prover."""
    x, ops = floats(40, fields={"shapeSignature": [-1]}), []
    for step in (1, -1, 2, 1, -1):
        bounds = [const([n]) for n in ((1, -1, step) if step > 0 else (-2, 0, step))]
        ops.append(
            op("STRIDED_SLICE", [ops[-1][2][0] if ops else x, *bounds], [T()], "StridedSlice")
        )
    check(tmp_path, graph(ops))
