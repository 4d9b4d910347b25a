"""A written file gives the source's answer at every size, or fails. It is never silently wrong."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_support import Sym, assert_same, interpret, make_model, normal, parse_model, run_ort

import tensorkiln as tk
from tensorkiln.formats.onnx.read import read


@pytest.fixture
def save(tmp_path):
    def save(model, opset=None):
        tk.save(tk.load(model), path := tmp_path / "model.onnx", opset=opset)
        onnx.checker.check_model(path, full_check=True)
        return onnx.load(path)

    return save


def graph(body, x="n, 4", y="m, 4", z="?, ?"):
    return parse_model(f"g (float[{x}] x, float[{y}] y) => (float[{z}] z) {{ {body} }}")


STRETCHING = {
    "sum": "z = Add(x, y)",
    "size of the sum": """s = Add(x, y) c = Shape<end = 1>(s) f = Cast<to = 1>(c)
        t = Mul(s, f) z = Concat<axis = 0>(t, x)""",
    "chain": "s = Sub(y, x) t = Mul(s, y) c = Less(t, x) z = Where(c, x, y)",
    "expand": "c = Shape(y) z = Expand(x, c)",
    "flattened": "s = Max(x, y) z = Flatten<axis = 0>(s)",
    "batches": """a = Constant<value_ints = [1]>() b = Constant<value_ints = [2]>()
        p = Unsqueeze(x, a) q = Unsqueeze(y, b) r = MatMul(p, q) z = Squeeze(r, a)""",
    "branch": """t = ReduceSumSquare<keepdims = 0>(x) c = Equal(t, t)
        z = If(c) <then_branch = a () => (float[?, ?] p) { s = Add(x, y) p = Flatten<axis = 0>(s) },
                   else_branch = b () => (float[?, ?] q) { q = Neg(x) }>""",
}


@pytest.mark.parametrize("opset", [14, None])
@pytest.mark.parametrize("body", STRETCHING.values(), ids=STRETCHING)
def test_open_sizes_still_broadcast(body, opset, save):
    written = save(model := graph(body), opset)
    for n, m in [(3, 3), (1, 3), (3, 1), (1, 1)]:
        feeds = {"x": normal(n, 4), "y": normal(m, 4, seed=1)}
        assert_same(run_ort(written, feeds), run_ort(model, feeds))


def test_broadcasting_costs_no_nodes_and_takes_empty_inputs(save):
    written = save(model := graph("s = Add(x, y) z = Mul(s, y)", y="m, k"))
    assert [node.op_type for node in written.graph.node] == ["Add", "Mul"]
    for n, m, k in [(0, 1, 4), (1, 0, 1), (2, 1, 1)]:
        feeds = {"x": normal(n, 4), "y": normal(m, k)}
        assert_same(run_ort(written, feeds), run_ort(model, feeds))


def test_an_upsampled_size_needs_no_guard(save):
    model = graph("p = Concat<axis = 0>(x, x) q = Concat<axis = 0>(x, y) z = Add(q, p)")
    written = save(model)
    assert len(written.graph.node) == 3
    for n, m in [(2, 2), (1, 0)]:
        feeds = {"x": normal(n, 4), "y": normal(m, 4, seed=1)}
        assert_same(run_ort(written, feeds), run_ort(model, feeds))


def test_a_size_stretches_to_its_own_double(save):
    model = graph("p = Concat<axis = 0>(x, x) z = Add(p, x)")
    feeds = {"x": normal(1, 4), "y": normal(1, 4)}
    assert_same(run_ort(save(model), feeds), run_ort(model, feeds))


def test_a_table_of_positions_needs_no_guard(save):
    body = "a = Constant<value_ints = [0]>() n = Shape<end = 1>(x) p = Slice(y, a, n) z = Add(x, p)"
    written = save(model := graph(body, y="8, 4"))
    assert "Reshape" not in [node.op_type for node in written.graph.node]
    for n in (0, 1, 8):
        feeds = {"x": normal(n, 4), "y": normal(8, 4, seed=1)}
        assert_same(run_ort(written, feeds), run_ort(model, feeds))


ASSUMING = {
    "squeeze": (graph("s = Squeeze(x) c = Shape(s) z = Cast<to = 1>(c)", z="?"), (2, 2), (1, 2)),
    "computed sizes": (
        graph("""a = Constant<value_ints = [1]>() b = Constant<value_ints = [99]>()
            c = Constant<value_ints = [0]>() p = Slice(x, a, b, c) q = Slice(y, a, b, c)
            s = Add(p, q) z = Flatten<axis = 0>(s)"""),
        (4, 4),
        (2, 4),
    ),
    "an axis is not empty": (
        graph(
            """a = Constant<value_ints = [0]>() b = Constant<value_ints = [1]>()
            p = Slice(x, a, b, a) c = Shape(p) z = Cast<to = 1>(c)""",
            z="?",
        ),
        (2, 2),
        (0, 2),
    ),
    "zero copies a size": (graph("c = Shape(y) r = Reshape(x, c) z = Neg(r)"), (2, 2), (2, 0)),
}


@pytest.mark.parametrize("opset", [11, None])
@pytest.mark.parametrize(("model", "usual", "odd"), ASSUMING.values(), ids=ASSUMING)
def test_a_broken_assumption_fails_in_the_runtime(model, usual, odd, opset, save):
    written = save(model, opset)
    usual, odd = ({"x": normal(n, 4), "y": normal(m, 4, seed=1)} for n, m in (usual, odd))
    assert_same(run_ort(written, usual), run_ort(model, usual))
    run_ort(model, odd)
    with pytest.raises(Exception, match="tensorkiln assumed sizes"):
        run_ort(written, odd)
    program = tk.compile(written, threads=1)
    assert_same(list(program.run(usual).values()), run_ort(model, usual))


def test_a_slice_of_one_row_stretches(save):
    model = graph("""a = Constant<value_ints = [1]>() b = Constant<value_ints = [2]>()
        c = Constant<value_ints = [0]>() p = Slice(x, a, b, c) s = Add(p, y)
        z = Flatten<axis = 0>(s)""")
    written, module = save(model), read(model)
    for n, m in [(5, 3), (2, 1), (3, 0)]:
        feeds = {"x": normal(n, 4), "y": normal(m, 4, seed=1)}
        assert_same(run_ort(written, feeds), run_ort(model, feeds))
        assert_same(interpret(module, feeds), run_ort(model, feeds))


def attention(mask, *, split_heads):
    node = helper.make_node
    shape = ("b", "s", 8) if split_heads else ("b", 2, "s", 4)
    sizes = [{"b": 2, "s": 3}.get(size, size) for size in shape]
    inputs = {name: Sym(normal(*sizes, seed=i), *shape) for i, name in enumerate("qkv")}
    nodes = [node("Constant", [], ["hidden"], value_float=-np.inf)]
    nodes += [node("Constant", [], ["apart"], value_ints=[0, 0, 2, 4])]
    nodes += [node("Constant", [], ["joined"], value_ints=[0, 0, 8])]
    for name in "qkv":
        if split_heads:
            nodes += [node("Reshape", [name, "apart"], [name + "1"])]
            nodes += [node("Transpose", [name + "1"], [name + "2"], perm=[0, 2, 1, 3])]
        else:
            nodes += [node("Identity", [name], [name + "2"])]
    nodes += [
        node("Transpose", ["k2"], ["k3"], perm=[0, 1, 3, 2]),
        node("MatMul", ["q2", "k3"], ["scores"]),
        node("Where", ["mask", "scores", "hidden"], ["masked"])
        if mask.array.dtype == bool
        else node("Add", ["scores", "mask"], ["masked"]),
        node("Softmax", ["masked"], ["weights"]),
        node("MatMul", ["weights", "v2"], ["mixed"]),
        node("Transpose", ["mixed"], ["back"], perm=[0, 2, 1, 3]),
        node("Reshape", ["back", "joined"], ["y"]),
    ]
    model, feeds = make_model(nodes, inputs | {"mask": mask}, ["y"])
    return model, feeds


@pytest.mark.parametrize(
    ("flags", "split_heads", "heads"), list(itertools.product([False, True], [False, True], [1, 2]))
)
def test_a_row_of_minus_infinity_stays_nan(flags, split_heads, heads, save):
    seen = np.tri(3, k=-1, dtype=bool) | (np.arange(2 * heads).reshape(2, heads, 1, 1) == 1)
    mask = seen if flags else np.where(seen, 0, -np.inf).astype(np.float32)
    model, feeds = attention(Sym(mask, "rows", heads, "queries", "keys"), split_heads=split_heads)
    written = save(model)
    assert "Attention" in [node.op_type for node in written.graph.node]
    for mask in (feeds["mask"], feeds["mask"][:1], feeds["mask"][:, :, :1]):
        (expected,) = run_ort(model, feeds | {"mask": mask})
        assert np.isnan(expected).any()
        assert_same(run_ort(written, feeds | {"mask": mask}), [expected])
