"""Statistics files, choosing layers, the report, the budget, and integer inputs and outputs."""

import json

import numpy as np
import pytest
from onnx_support import normal, run_ort
from quantization_support import Net, counts, grids, images, quantized_layers, residual_network, run

import tensorkiln as tk
from tensorkiln.quantization.statistics import Catalogue


@pytest.fixture
def statistics(tmp_path):
    def write(*entries, version=1):
        text = json.dumps({"version": version, "entries": entries}, indent=1)
        (tmp_path / "ranges.json").write_text(text, "utf-8-sig", newline="\r\n")
        return tmp_path / "ranges.json"

    return write


def entry(key, text, low=-1, high=1, **more):
    return {key: text, "min": low, "max": high, **more}


def ranges_from(path):
    net = Net(x=normal(1, 3, 4, 4))
    x = net.conv(net.conv(net.conv("x", 3, 3), 3, 4), 4, 4, name="deconv")
    first, _ = net("Split", x, name="split", outputs=2, axis=1, num_outputs=2)
    body = net.graph("split_out1", *net("TopK", first, np.array([1]), outputs=2))._module.body
    return {name: found.whole for name, found in Catalogue(body, body).read(path).items()}


def test_a_name_beats_a_pattern_and_the_first_pattern_wins(statistics):
    entries = entry("pattern", "^conv"), entry("name", "conv2", 0, 6), entry("pattern", "^c", 0, 9)
    assert ranges_from(statistics(*entries)) == {"conv1_out": (-1, 1), "conv2_out": (0, 6)}


def test_results_of_an_op(statistics):
    assert list(ranges_from(statistics(entry("name", "split:1")))) == ["split_out1"]
    assert list(ranges_from(statistics(entry("pattern", "^spl:0")))) == ["split_out"]
    assert list(ranges_from(statistics(entry("name", "split")))) == ["split_out", "split_out1"]
    assert list(ranges_from(statistics(entry("name", "topk1")))) == ["topk1_out"]


def test_ranges_along_an_axis(statistics):
    path = statistics(entry("name", "conv1", [-1, -8, 0], [1, 2, 5], axis=1))
    assert ranges_from(path) == {"conv1_out": (-8, 5)}


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (entry("name", "conv2", [-1, -8, 0], [1, 2, 5], axis=1), "3 ranges .* 'conv2_out'"),
        (entry("name", "split:2"), "'split' has no result 2"),
        (entry("name", "conv1", 2, 1), "'conv1' has a min above its max"),
        (entry("name", "conv9"), "'conv9' matches no op or tensor"),
        (entry("pattern", "^z"), "matches no op or tensor"),
        (entry("pattern", "("), "not a regular expression"),
        (entry("name", "conv1", float("nan")), "finite min and max"),
        (entry("name", "conv1", [0], [1]), "finite min and max"),
        (entry("name", "conv1", axes=1), "unknown key 'axes'"),
        (entry("name", "conv9", optional="yes"), "true or false"),
        ({"min": 0, "max": 1}, "either a name or a pattern"),
    ],
)
def test_bad_entries(statistics, item, message):
    with pytest.raises(tk.KilnError, match=f"ranges.json.*{message}"):
        ranges_from(statistics(item))


FIRST_VERSION = """{"version": 1, "note": "caf\u00e9", "entries": [
  {"name": "conv1_out", "axis": -3, "min": [-1, -8, 0], "max": [1, 2, 5e0]},
  {"pattern": "^split:1", "min": 0, "max": 6},
  {"name": "relu#0", "min": 0, "max": 1, "optional": true}
]}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_the_first_version_opens_forever(tmp_path, encoding):
    (tmp_path / "old.json").write_text(FIRST_VERSION, encoding, newline="\r\n")
    assert ranges_from(tmp_path / "old.json") == {"conv1_out": (-8, 5), "split_out1": (0, 6)}


def test_only_the_sources_own_names_are_binding(tmp_path):
    net, path = Net(x=normal(2, 3, 8, 8)), tmp_path / "ranges.json"
    net("Gemm", net("Flatten", net.conv("x", 3, 4)), normal(256, 4), normal(4))
    net("Softmax", net("Einsum", "gemm1_out", normal(2, 2, 5), equation="ab,acd->dcb"))
    tk.quantize(net.graph(), calibration=images(2), save_statistics=path)
    known = {"x", *(name for node in net.nodes for name in node.output)}
    entries = json.loads(path.read_text())["entries"]
    assert {item["name"] in known for item in entries if "optional" in item} == {False}
    assert {item["name"] in known for item in entries if "optional" not in item} == {True}
    assert net.error(tk.quantize(net.graph(), statistics=path), images(1)[0]) < 0.1


def test_bad_files(statistics, tmp_path):
    graph = residual_network().graph()
    with pytest.raises(tk.KilnError, match="has the version 2"):
        tk.quantize(graph, statistics=statistics(version=2))
    with pytest.raises(tk.KilnError, match=r"ranges\.json is not a statistics file"):
        tk.quantize(graph, statistics=statistics(version="1"))
    with pytest.raises(tk.KilnError, match="gives no range for the tensor 'relu1_out'"):
        tk.quantize(graph, statistics=statistics(entry("name", "x")))
    with pytest.raises(tk.KilnError, match=r"cannot read the statistics .*absent\.json"):
        tk.quantize(graph, statistics=tmp_path / "absent.json")


def test_imported_ranges_override_measured_ones(statistics):
    path = statistics(entry("name", "x", -1, 3), entry("name", "conv1", -9, 5.1))
    graph = tk.quantize(residual_network().graph(), calibration=images(2), statistics=path)
    assert [grid[:2] for grid in grids(graph)[:2]] == [
        (pytest.approx(4 / 255), -64),
        (pytest.approx(0.02), -128),
    ]


@pytest.mark.parametrize("refine", [False, True])
def test_saved_statistics_replace_the_data(tmp_path, refine):
    net, path = residual_network(), tmp_path / "ranges.json"
    first = tk.quantize(net.graph(), calibration=images(9), refine=refine, save_statistics=path)
    second = tk.quantize(net.graph(), statistics=path, refine=refine)
    scales = [grid.scale for grid in grids(first)]
    assert [grid.scale for grid in grids(second)] == pytest.approx(scales, rel=0.02 * refine)
    assert net.error(second, images(1)[0]) < 0.02


@pytest.mark.parametrize(
    ("options", "layers"),
    [
        ({"exclude": ["conv2"]}, ["conv1", "conv3", "matmul1"]),
        ({"exclude": ["relu1_out"]}, ["conv2", "conv3", "matmul1"]),
        ({"exclude": ["Conv"]}, ["matmul1"]),
        ({"include": ["conv[13]"]}, ["conv1", "conv3"]),
        ({"include": ["conv"], "exclude": ["conv3"]}, ["conv1", "conv2"]),
        ({"mode": "dynamic", "min_elements": 1, "include": ["matmul"]}, ["matmul1"]),
    ],
)
def test_choosing_layers(options, layers):
    net = residual_network()
    graph = tk.quantize(net.graph(), calibration=images(4), **options)
    assert quantized_layers(graph) == layers
    assert net.error(graph, images(1)[0]) < 0.02


@pytest.mark.parametrize("mode", ["static", "dynamic", "weights"])
@pytest.mark.parametrize(
    ("options", "layers"),
    [
        ({"exclude": ["relu1_out"]}, ["conv2", "conv3"]),
        ({"exclude": ["conv2_out"]}, ["conv1", "conv3"]),
        ({"include": ["conv2_out"]}, ["conv2"]),
        ({"exclude": ["Add"]}, ["conv1", "conv2", "conv3"]),
    ],
)
def test_a_large_layer_is_chosen_by_any_of_its_tensors(mode, options, layers):
    net = Net(x=normal(2, 3, 8, 8))
    x = net("Relu", net.conv("x", 3, 40))
    net.conv(net("Add", net.conv(x, 40, 40, 1), x), 40, 4)
    data = images(1) if mode == "static" else None
    graph = tk.quantize(net.graph(), mode=mode, calibration=data, **options)
    assert quantized_layers(graph) == layers
    assert counts(graph)["round_dynamically"] == len(layers) * (mode == "dynamic")


def fragile_network():
    """Its second layer's results are tiny beside an offset that the third takes off again."""
    net = Net(x=normal(50, 8))
    x = net("Erf", net.dense("x", 8, 8, name="first"))
    x = net("Erf", net("Gemm", x, normal(8, 8) / 3, name="second"))
    x = net("Gemm", net("Add", x, 30.0), matrix := normal(8, 8), -30 * matrix.sum(0), name="frail")
    net.dense(net("Erf", net("Mul", x, 0.3)), 8, 8, name="last")
    return net, images(3, 50, 8)


def test_the_report_finds_the_worst_layer(tmp_path):
    net, data = fragile_network()
    graph = tk.quantize(net.graph(), calibration=data, report=tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    worst, *others = report["layers"]
    assert (worst["name"], worst["op"], worst["precision"]) == ("frail", "Gemm", "int8")
    for key in ("error", "output_error"):
        assert worst[key] > 2 * max(layer[key] for layer in others) > 0
    assert report["error"] == pytest.approx(np.mean([net.error(graph, x) for x in data]), 0.05)


@pytest.mark.parametrize(
    ("budget", "changed"),
    [(0.5, {}), (0.025, {"frail": "int16"}), (1e-5, dict.fromkeys(["frail", "last"], "float"))],
)
def test_the_budget_undoes_the_worst_layers(tmp_path, budget, changed):
    net, data = fragile_network()
    graph = tk.quantize(net.graph(), calibration=data, max_error=budget, report=tmp_path / "r.json")
    layers = json.loads((tmp_path / "r.json").read_text())["layers"]
    precisions = {layer["name"]: layer["precision"] for layer in layers}
    assert changed.items() <= precisions.items()
    assert ("int8" in precisions.values()) == (budget > 0.01)
    assert np.mean([net.error(graph, batch) for batch in data]) <= budget


def test_a_budget_in_the_users_own_metric():
    def largest(expected, actual):
        return max(np.abs(actual[name] - wanted).max() for name, wanted in expected.items())

    source, data = residual_network().graph(), images(1, 16, 3, 8, 8)
    graph = tk.quantize(source, calibration=data, max_error=0.006, metric=largest)
    assert np.abs(run(graph, data[0])[0] - run(source, data[0])[0]).max() <= 0.0061
    assert "int16" in {grid.dtype.name for grid in grids(graph)}


def test_a_metric_must_give_a_number():
    graph = residual_network().graph()
    with pytest.raises(tk.KilnError, match="metric must give one number, not None"):
        tk.quantize(graph, calibration=images(1), max_error=0.1, metric=lambda *_: None)


def test_the_budget_holds_for_a_sequence_of_outputs():
    net, data = Net(x=normal(4, 8)), images(1, 4, 8)
    net("SequenceConstruct", net.dense("x", 8, 4))
    graph = tk.quantize(net.graph(), calibration=data, max_error=1e-6)
    np.testing.assert_allclose(run(graph, data[0]), run_ort(net.model(), data[0]), atol=1e-5)


def test_float16_inputs_cannot_become_integers():
    net = Net(x=normal(4, 8, dtype=np.float16))
    net("MatMul", "x", normal(8, 4, dtype=np.float16))
    with pytest.raises(tk.KilnError, match=r"io needs float32 .* 'x' is float16"):
        tk.quantize(net.graph(), io="int8")


@pytest.mark.parametrize("io", ["int8", "uint8", "int16"])
def test_integer_inputs_and_outputs(tmp_path, io):
    net, data = residual_network(), images(4)
    net("Softmax", net.nodes[-1].output[0])
    graph = tk.quantize(net.graph(), calibration=data, io=io, report=tmp_path / "r.json")
    report = json.loads((tmp_path / "r.json").read_text())
    before, after = report["inputs"]["x"], report["outputs"]["softmax1_out"]
    assert [(spec.name, spec.dtype.name) for spec in (*graph.inputs, *graph.outputs)] == [
        ("x", io),
        ("softmax1_out", io),
    ]
    levels = np.rint(data[0]["x"] / before["scale"]) + before["zero_point"]
    (got,) = run(graph, {"x": levels.clip(np.iinfo(io).min, np.iinfo(io).max).astype(io)}, "cpu")
    real = (got.astype(int) - after["zero_point"]) * after["scale"]
    np.testing.assert_allclose(real, run(net.graph(), data[0])[0], atol=0.01)
