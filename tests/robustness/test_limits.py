"""Past a limit, the refusal is quick and says so. Each limit can be moved."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_support import parse_model
from robustness_support import (
    SUFFIXES,
    X,
    assert_refused,
    changed_graph_def,
    changed_tflite,
    mlir_function,
    onnx_model,
    tflite_weights,
    write_model,
)

import tensorkiln as tk
from tensorkiln.ops import folding

SIDE = 3_000_000
BACKENDS = ["cpu", "reference"]


def filled(side):
    return parse_model(f"""g (float[1] x) => (y) {{
        shape = Constant<value_ints = [{side}, {side}]>()
        huge = ConstantOfShape<value = float[1] {{2}}>(shape)
        sum = Add(huge, x)
        y = ReduceSum(sum)
    }}""")


def filled_onnx(path):
    onnx.save(filled(SIDE), path)


def stored_onnx(path):
    model = onnx_model()
    model.graph.initializer[0].dims[:] = [SIDE, SIDE]
    onnx.save(model, path)


def sparse_onnx(path):
    model = onnx_model()
    values = model.graph.initializer.pop()
    values.dims[:] = [12]
    indices = onnx.numpy_helper.from_array(np.arange(12))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [SIDE] * 2))
    onnx.save(model, path)


def declared_onnx(path):
    onnx.save(parse_model(f"g (float[{SIDE}, {SIDE}] x) => (y) {{ y = ReduceSum(x) }}"), path)


def stored_tflite(path):
    changed_tflite(path, lambda model: setattr(tflite_weights(model), "shape", [SIDE, SIDE]))


def filled_pb(path):
    def change(nodes):
        tensor = nodes["w"].attr["value"].tensor
        tensor.tensor_content, tensor.float_val[:] = b"", [1]
        for dim in tensor.tensor_shape.dim:
            dim.size = SIDE

    changed_graph_def(path, change)


def filled_mlir(path):
    huge = f"tensor<{SIDE}x{SIDE}xf32>"
    body = f"""%huge = stablehlo.constant dense<2.0> : {huge}
        %y = stablehlo.reduce(%huge init: %x) applies stablehlo.add across dimensions = [0, 1]
            : ({huge}, tensor<f32>) -> tensor<f32>"""
    path.write_text(mlir_function(body, type="tensor<f32>"))


def filled_pt2(path):
    torch = pytest.importorskip("torch")

    class Huge(torch.nn.Module):
        def forward(self, x):
            return (torch.ones(SIDE, SIDE) + x).sum()

    torch.export.save(torch.export.export(Huge(), (torch.ones(1),)), path)


@pytest.mark.parametrize(
    "write",
    [
        *(filled_onnx, stored_onnx, sparse_onnx, declared_onnx),
        *(stored_tflite, filled_pb, filled_mlir, filled_pt2),
    ],
)
def test_a_tensor_of_three_million_by_three_million(kiln, tmp_path, write):
    write(path := tmp_path / f"model.{write.__name__.partition('_')[2]}")
    assert_refused(kiln, path, "36,000,000,000,000 bytes.* limit .*KILN_MAX_TENSOR_BYTES")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_reader_obeys_the_variables(tmp_path, monkeypatch, suffix):
    options = write_model(path := tmp_path / f"model{suffix}")
    for variable, low, enough in [("TENSOR_BYTES", "47", "48B"), ("NODES", "1", "20")]:
        monkeypatch.setenv(f"KILN_MAX_{variable}", low)
        with pytest.raises(tk.KilnError, match=f"limit of {low}.*KILN_MAX_{variable}"):
            tk.load(path, **options)
        monkeypatch.setenv(f"KILN_MAX_{variable}", enough)
        tk.load(path, **options)


@pytest.mark.parametrize("variable", ["TENSOR_BYTES", "NODES", "NESTING"])
def test_a_variable_that_is_no_number(monkeypatch, variable):
    monkeypatch.setenv(f"KILN_MAX_{variable}", "-1")
    with pytest.raises(tk.KilnError, match=f"KILN_MAX_{variable} is '-1'"):
        tk.load(calls(2, 1))


def test_the_cache_does_not_get_round_a_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("KILN_CACHE_SIZE")
    write_model(path := tmp_path / "model.onnx")
    tk.compile(path)(X)
    monkeypatch.setenv("KILN_MAX_NODES", "1")
    with pytest.raises(tk.KilnError, match="limit"):
        tk.compile(path)


def calls(depth, width):
    """Each function calls the next `width` times."""
    names, opsets = ["x", *(f"t{i}" for i in range(1, width)), "y"], [helper.make_opsetid("", 18)]
    model = parse_model("g (float[3] x) => (y) { y = own.f0(x) }")
    for level in range(depth):
        callee, domain = ("Neg", "") if level == depth - 1 else (f"f{level + 1}", "own")
        nodes = [helper.make_node(callee, [names[i]], [names[i + 1]]) for i in range(width)]
        for node in nodes:
            node.domain = domain
        model.functions.append(helper.make_function("own", f"f{level}", "x", "y", nodes, opsets))
    return model


def test_functions_count_once_for_each_call(kiln, tmp_path):
    onnx.save(calls(40, 2), path := tmp_path / "model.onnx")
    assert_refused(kiln, path, f"{2**41 - 1:,} nodes.* limit .*KILN_MAX_NODES")

    call = "call @f{0}(%{1}) : (tensor<3xf32>) -> tensor<3xf32>".format
    bodies = [f"%z = {call(n + 1, 'x')}\n%y = {call(n + 1, 'z')}" for n in range(40)]
    bodies.append("%y = stablehlo.negate %x : tensor<3xf32>")
    names = ["main", *(f"f{n + 1}" for n in range(40))]
    (path := tmp_path / "model.mlir").write_text("".join(map(mlir_function, bodies, names)))
    with pytest.raises(tk.KilnError, match="KILN_MAX_NODES"):
        tk.load(path)


def test_nested_calls(monkeypatch):
    assert tk.compile(calls(48, 1))(X[0]).tolist() == (-X[0]).tolist()
    with pytest.raises(tk.KilnError, match=r"49 levels.* limit .*KILN_MAX_NESTING"):
        tk.load(calls(49, 1))
    monkeypatch.setenv("KILN_MAX_NESTING", "5000")
    tk.load(calls(49, 1))
    with pytest.raises(tk.KilnError, match="Python's recursion limit"):
        tk.load(calls(2000, 1))


def nested(kind, depth):
    """It is built from the outside in, since protobuf would refuse to copy it."""
    model = parse_model("g (float[3] x, bool c, int64 n) => (y) { y = Neg(x) }")
    graph, x = model.graph, "x"
    for level in range(depth):
        node, y = graph.node[0], f"y{level}"
        if kind == "If":
            node.CopyFrom(helper.make_node("If", ["c"], node.output))
            body = f"b () => (y{level}) {{ {y} = Neg({x}) }}"
            node.attribute.append(helper.make_attribute("else_branch", parse_model(body).graph))
        else:
            node.CopyFrom(helper.make_node("Loop", ["n", "", x], node.output))
            x, c = f"x{level}", f"c{level}"
            body = f"b (int64 i{level}, bool {c}, float[3] {x}) => ({c}, {y}) {{ {y} = Neg({x}) }}"
        name = "then_branch" if kind == "If" else "body"
        node.attribute.append(helper.make_attribute(name, parse_model(body).graph))
        graph = node.attribute[-1].g
    return model


@pytest.mark.parametrize("kind", ["If", "Loop"])
def test_nested_branches_and_loops(kiln, tmp_path, monkeypatch, kind):
    program = tk.compile(nested(kind, 24))
    assert program(X[0], True, 1).tolist() == (-X[0]).tolist()
    (path := tmp_path / "model.onnx").write_bytes(nested(kind, 60).SerializeToString())
    assert_refused(kiln, path, "limit")
    monkeypatch.setenv("KILN_MAX_NESTING", "2")
    for suffix in (".onnx", ".tflite", ".mlir"):
        tk.save(tk.load(nested(kind, 2)), path := tmp_path / f"model{suffix}")
        with monkeypatch.context() as lower, pytest.raises(tk.KilnError, match="KILN_MAX_NESTING"):
            lower.setenv("KILN_MAX_NESTING", "1")
            tk.load(path)


def test_folding_stops_before_a_constant_has_doubled_out_of_hand(monkeypatch):
    monkeypatch.setattr(folding, "_MOST_GROWTH", 2**12)

    def doubled(times):
        steps = " ".join(f"c{n + 1} = Concat<axis = 0>(c{n}, c{n})" for n in range(times))
        start = "c0 = Constant<value_floats = [1.0, 2.0]>()"
        return parse_model(f"g (float[1] x) => (y) {{ {start} {steps} y = Add(x, c{times}) }}")

    body = tk.optimize(tk.load(doubled(15)))._module.body
    assert max(op.value.size for op in body.ops if op.kind.name == "constant") <= 2**13
    assert tk.compile(doubled(15))([1.0]).tolist() == [2, 3] * 2**15
    with pytest.raises(tk.KilnError, match="limit"):
        tk.load(doubled(60))


@pytest.mark.parametrize("backend", BACKENDS)
def test_outputs_and_working_memory(monkeypatch, backend):
    outer = "g (float[n, 1] x) => (y) { t = Transpose(x) p = MatMul(x, t) "
    for ending in ("y = Neg(p) }", "q = MatMul(p, p) y = ReduceSum(q) }"):
        program = tk.compile(parse_model(outer + ending), backend=backend)
        with pytest.raises(tk.KilnError, match=r"bytes.* limit .*KILN_MAX_TENSOR_BYTES"):
            program(np.zeros((SIDE, 1), np.float32))
        with monkeypatch.context() as lower, pytest.raises(tk.KilnError, match="limit of 30,000"):
            lower.setenv("KILN_MAX_TENSOR_BYTES", "30kB")
            program(np.ones((100, 1), np.float32))
        assert np.abs(program(np.ones((100, 1), np.float32))).sum() in (100**2, 100**3)


CAPPED = """
import resource, sys
import numpy as np
import tensorkiln as tk

programs = [tk.compile(sys.argv[1], backend=name, threads=1) for name in ("cpu", "reference")]
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28, used + 2**28))
attempts = [lambda p=p: p(np.ones((20_000, 1), "float32")) for p in programs]
for attempt in attempts + [lambda path=path: tk.compile(path) for path in sys.argv[2:]]:
    try:
        attempt()
    except tk.KilnError as error:
        print(error)
print(programs[0](np.ones((3, 1), "float32")).item())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce RLIMIT_AS")
def test_under_a_cap_on_memory(tmp_path):
    steps = "t = Transpose(x) p = MatMul(x, t) q = MatMul(p, p) y = ReduceSum(q)"
    onnx.save(parse_model(f"g (float[n, 1] x) => (y) {{ {steps} }}"), tmp_path / "outer.onnx")
    filled_onnx(tmp_path / "huge.onnx")
    # These are within the limits, and take no room on the disk.
    model = parse_model("g (float[1] x) => (y) { y = Add(x, w) }")
    weights = model.graph.initializer.add(name="w", dims=[2**28], data_type=1, data_location=1)
    weights.external_data.add(key="location", value="long.onnx")
    (tmp_path / "mapped.onnx").write_bytes(model.SerializeToString())
    with open(tmp_path / "long.onnx", "wb") as file:
        file.truncate(2**30)
    files = ["outer.onnx", "huge.onnx", "long.onnx", "mapped.onnx"]
    command = [sys.executable, "-c", CAPPED, *files]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    *refusals, answer = done.stdout.splitlines()
    assert (["limit" in line for line in refusals], answer) == ([True] * 5, "27.0")


def test_a_huge_resize_is_refused_before_its_tables_are_made():
    model = parse_model("""g (float[1, 1, 2, 2] x) => (y) {
        sizes = Constant<value_ints = [1, 1, 2000000000, 2000000000]>()
        y = Resize(x, , , sizes)
    }""")
    with pytest.raises(tk.KilnError, match="limit"):
        tk.load(model)


@pytest.mark.parametrize("axes", [64, 65])
def test_a_shape_from_data_may_be_as_long_as_numpy_allows(axes):
    model = parse_model(f"g (float[n] x, int64[{axes}] shape) => (y) {{ y = Reshape(x, shape) }}")
    if axes > 64:
        with pytest.raises(tk.KilnError, match="65 axes, which is over the limit"):
            tk.load(model)
    else:
        assert len(tk.load(model).outputs[0].shape) == axes
