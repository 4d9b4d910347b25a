"""Calling a program: what it accepts, what it refuses, and who owns the results."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx_support import assert_same, normal, parse_model, run_ort

import tensorkiln as tk
from tensorkiln.backends import program as program_module, versions
from tensorkiln.backends.host import HostModule

LOOKUP = parse_model("""
    g (float[n, 3] x, int64[n] ids) => (float[n, 3] y, float[n] z)
    <float[4] table = {10, 20, 30, 40}> {
        y = Relu(x)
        z = Gather(table, ids)
    }""")
X, IDS = normal(2, 3), np.array([3, 0])


@pytest.fixture(scope="module", params=["cpu", "reference"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def lookup(backend):
    return tk.compile(LOOKUP, backend=backend, threads=1)


def assert_agrees(program, model, feeds):
    assert_same(list(program.run(feeds).values()), run_ort(model, feeds))


def test_takes_inputs_by_position_or_by_name(lookup):
    expected = [np.maximum(X, 0), np.array([40, 10], np.float32)]
    results = lookup(X, IDS)
    assert isinstance(results, tuple)
    assert_same(results, expected)
    named = lookup.run({"ids": IDS, "x": X})
    assert list(named) == ["y", "z"]
    assert_same(list(named.values()), expected)
    assert [tuple(spec) for spec in lookup.inputs] == [
        ("x", np.float32, ("n", 3)),
        ("ids", np.int64, ("n",)),
    ]


def misaligned(array):
    moved = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


@pytest.mark.parametrize(
    ("x", "ids"),
    [
        (X.tolist(), IDS.tolist()),
        (X.astype(np.float64), IDS.astype(np.int32)),
        (np.asfortranarray(X), np.array([3, 9, 0])[::2]),
        (X.astype(">f4"), IDS.astype(np.uint64)),
        (misaligned(X), memoryview(IDS)),
        (np.ma.array(X), tuple(IDS)),
    ],
)
def test_converts_what_loses_nothing(lookup, x, ids):
    expected = lookup(X, IDS)
    for _ in range(2):
        assert_same(lookup(x, ids), expected, tolerance=0)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": X}, "no value was given for 'ids'; the inputs are 'x', 'ids'"),
        ({"x": X, "idz": IDS}, "no input 'idz', and no value was given for 'ids'"),
        ({"x": X.T, "ids": IDS}, r"'x' must have the shape \[n, 3\], not \[3, 2\]"),
        ({"x": X[0], "ids": IDS}, r"'x' must have the shape \[n, 3\], not \[3\]"),
        ({"x": X, "ids": IDS + 0.5}, "'ids' must be int64, not float64"),
        ({"x": X, "ids": np.array([2**63, 0], np.uint64)}, "change the value 9223372036854775808"),
        ({"x": np.full((2, 3), 2**24 + 1), "ids": IDS}, "change the value 16777217"),
        ({"x": np.full((2, 3), 1e300), "ids": IDS}, r"change the value 1e\+300"),
        ({"x": X * 1j, "ids": IDS}, "'x' must be float32, not complex64"),
        ({"x": [[1, 2, 3], [4]], "ids": IDS}, "'x' cannot be read as an array"),
        ({"x": None, "ids": IDS}, "'x' must be float32, not object"),
        ({"x": np.ma.masked_less(X, 9), "ids": IDS}, "'x' has masked elements"),
        ({"x": X, "ids": [0, 7]}, "Gather.*index 7 is out of range for an axis of size 4"),
        ([X, IDS], "run takes a dict"),
    ],
)
def test_refuses_with_one_clear_error(lookup, inputs, message):
    with pytest.raises(tk.KilnError, match=message):
        lookup.run(inputs)
    assert lookup(X, IDS)[1].tolist() == [40, 10]


def test_counts_positional_inputs(lookup):
    with pytest.raises(tk.KilnError, match=r"takes 2 inputs \('x', 'ids'\), not 1"):
        lookup(X)
    with pytest.raises(tk.KilnError, match=r"use program\.run"):
        lookup({"x": X, "ids": IDS})


def test_writes_into_given_buffers(lookup):
    y = np.full((2, 3), np.nan, np.float32)
    results = lookup.run({"x": X, "ids": IDS}, out={"y": y})
    assert results["y"] is y
    assert_same([y, results["z"]], lookup(X, IDS))


def test_refuses_unsafe_buffers(lookup):
    x, shared = X.copy(), np.zeros(7, np.float32)
    frozen = np.zeros((2, 3), np.float32)
    frozen.flags.writeable = False
    for out, message in [
        ({"w": shared}, "no output 'w'"),
        ({"y": np.zeros((3, 3), np.float32)}, r"must be float32\[2, 3\], not float32\[3, 3\]"),
        ({"y": np.zeros((2, 3))}, "not float64"),
        ({"y": np.zeros((3, 2), np.float32).T}, "C-contiguous"),
        ({"y": frozen}, "writable"),
        ({"y": x}, "shares memory with input 'x'"),
        ({"y": shared[:6].reshape(2, 3), "z": shared[5:]}, r"shares memory with out\['y'\]"),
    ]:
        with pytest.raises(tk.KilnError, match=message):
            lookup.run({"x": x, "ids": IDS}, out=out)
    assert np.array_equal(x, X) and not shared.any()


@pytest.mark.parametrize("host_op", ["Identity", "NonZero"])
def test_results_belong_to_the_caller(backend, host_op):
    model = parse_model(f"""
        g (float[2] x) => (same, fixed, a, b, other) <float[2] c = {{1, 2}}> {{
            same = Identity(x)
            fixed = Identity(c)
            a = Neg(x)
            b = Identity(a)
            other = {host_op}(x)
        }}""")
    program, x = tk.compile(model, backend=backend), np.array([3, 4], np.float32)
    first, second = program(x), program(x)
    for array in first:
        array[...] = 0
    assert x.tolist() == [3, 4]
    assert not np.shares_memory(second[2], second[3])
    for results in (second, program(x)):
        assert [array.tolist() for array in results[:4]] == [[3, 4], [1, 2], [-3, -4], [-3, -4]]


def test_scalars_and_empty_inputs(backend):
    model = parse_model("g (float[n] x, float s) => (y, t) { y = Mul(x, s) t = Neg(s) }")
    program = tk.compile(model, backend=backend)
    for scalar in (2, 2.0, np.float32(2), np.array(2, np.float32)):
        y, t = program([], scalar)
        assert (y.shape, t.shape, type(t), t.item()) == ((0,), (), np.ndarray, -2)


def test_sizes_that_break_an_assumption_get_a_specialisation(backend, monkeypatch):
    monkeypatch.setattr(versions, "KEPT_SPECIALISATIONS", 1)
    model = parse_model("g (float[n] a, float[m] b) => (y) { y = Add(a, b) }")
    program = tk.compile(model, backend=backend)
    for n, m, kept in [(3, 3, 0), (3, 1, 1), (5, 1, 1), (1, 4, 1), (3, 1, 1)]:
        assert_agrees(program, model, {"a": normal(n), "b": normal(m, seed=1)})
        assert len(program._versions.special) == kept
    assert program._versions.dropped == 2
    with pytest.raises(tk.KilnError, match=r"'a' has the shape \[n\] = \[3\]; .*\[m\] = \[2\]"):
        program(normal(3), normal(2))


def test_a_one_may_broadcast_inside_a_branch(backend):
    model = parse_model("""
        g (bool c, float[n] a, float[m] b) => (y) {
            y = If(c) <
                then_branch = yes () => (float[?] sum) { sum = Add(a, b) },
                else_branch = no () => (float[?] negative) { negative = Neg(a) }
            >
        }""")
    program = tk.compile(model, backend=backend)
    for c, n, m in [(False, 3, 1), (True, 3, 1), (True, 3, 1), (True, 5, 1), (True, 2, 2)]:
        assert_agrees(program, model, {"c": np.array(c), "a": normal(n), "b": normal(m, seed=1)})
    assert program(True, [1, 2], [3]).tolist() == [4, 5]
    with pytest.raises(tk.KilnError, match="does not broadcast"):
        program(True, normal(3), normal(2))
    assert len(program._versions.special) == 1


def test_one_name_for_two_sizes(lookup, backend):
    for count in (3, 4, 5):
        assert lookup(X, [1] * count)[1].tolist() == [20] * count
    assert len(lookup._versions.special) == 1
    model = parse_model("g (float[n] a, float[n] b) => (y) { y = Add(a, b) }")
    with pytest.raises(tk.KilnError, match=r"'b' has the shape \[2\].* n is 3 in input 'a'"):
        tk.compile(model, backend=backend)(normal(3), normal(2))


def test_unknown_ranks_and_axes_specialise_when_called(backend):
    model = parse_model("g (float[] x, int64[1] axes) => (y) { y = ReduceSum(x, axes) }")
    program = tk.compile(model, backend=backend)
    for shape, axis in [((2, 3), 0), ((2, 3), 1), ((4, 5), 1), ((2, 3, 4), -1), ((2, 3), 0)]:
        assert_agrees(program, model, {"x": normal(*shape), "axes": np.array([axis])})
    with pytest.raises(tk.KilnError, match="cannot take these inputs"):
        program(normal(2, 3), [5])


def test_sizes_read_from_an_input_need_no_host_op(backend):
    model = parse_model("g (float[1] x, int64[2] shape) => (y) { y = Expand(x, shape) }")
    program = tk.compile(model, backend=backend)
    assert backend == "reference" or program.host_ops == []
    for shape in ([2, 3], [3, 2], [2, 3]):
        assert_agrees(program, model, {"x": normal(1), "shape": np.array(shape)})
    for size in (2**25, 2**40):
        with pytest.raises(tk.KilnError, match="limit"):
            program(normal(1), [size, size])


def test_a_size_that_would_wrap_round_is_refused_though_nothing_stores_it(backend):
    text = "g (float[1] x, int64[2] s) => (y) { e = Expand(x, s) y = ReduceMax<keepdims=0>(e) }"
    program = tk.compile(parse_model(text), backend=backend)
    assert program([3], [2, 5]) == 3
    with pytest.raises(tk.KilnError, match="limit"):
        program([3], [2**32, 2**32])


def test_plans_are_bounded_and_threads_do_not_mix_them(lookup, monkeypatch):
    monkeypatch.setattr(program_module, "KEPT_PLANS", 4)
    lookup._plans.clear()

    def call(seed):
        x = normal(seed % 9, 3, seed=seed)
        return np.array_equal(lookup(x, np.zeros(len(x), np.int64))[0], np.maximum(x, 0))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(call, range(300)))
    assert len(lookup._plans) == 4


def test_lists_of_tensors_go_in_and_out(backend):
    model = parse_model("g (seq(float[2]) xs, float[2] x) => (ys) { ys = SequenceInsert(xs, x) }")
    x = normal(2)
    ys = tk.compile(model, backend=backend)([[1, 2]], x)
    assert [y.tolist() for y in ys] == [[1, 2], x.tolist()]
    assert not np.shares_memory(ys[1], x)


def test_a_pending_model_takes_lists_too():
    model = parse_model("g (seq(float[2]) xs, float[] x) => (ys) { ys = SequenceInsert(xs, x) }")
    ys = tk.compile(model, backend="reference")([[1, 2]], [3, 4])
    assert [y.tolist() for y in ys] == [[1, 2], [3, 4]]


DATA_DEPENDENT = parse_model("""
    g (float[n] x) => (y) <float[2, 1] w = {2, 3}> {
        kept = Relu(x)
        places = NonZero(kept)
        row = Cast<to = 1>(places)
        product = MatMul(w, row)
        y = Tanh(product)
    }""")


def test_layers_after_a_data_dependent_size_are_native(monkeypatch):
    program = tk.compile(DATA_DEPENDENT)
    monkeypatch.delattr("tensorkiln.backends.build.compile_region")
    assert len(program.host_ops) == 1 and "NonZero" in program.host_ops[0]
    for x in (normal(9), normal(30), -np.ones(4, np.float32)):
        assert_agrees(program, DATA_DEPENDENT, {"x": x})


def test_a_host_loop_runs_around_native_clusters():
    model = parse_model("""
        g (int64 steps, float[n] x) => (y) <bool yes = {1}> {
            y = Loop(steps, yes, x) <body = step (int64 i, bool go, float[?] a) => (bool on, float[?] b) {
                on = Identity(go)
                next = Sin(a)
                b = Concat<axis = 0>(a, next)
            }>
        }""")  # fmt: skip  # noqa: E501
    program = tk.compile(model)
    assert [op.split()[0] for op in program.host_ops] in (["while"], ["scan"])
    for steps in (0, 1, 3):
        assert_agrees(program, model, {"steps": np.array(steps), "x": normal(3)})


def test_fuel_moves_ops_to_the_host_without_changing_answers(monkeypatch):
    counts = []
    for fuel in ("0", "2", "2", "99"):
        monkeypatch.setenv("KILN_CLUSTER_FUEL", fuel)
        program = tk.compile(DATA_DEPENDENT)
        assert isinstance(program._versions.general, HostModule)
        assert_agrees(program, DATA_DEPENDENT, {"x": normal(9)})
        counts.append(len(program.host_ops))
    assert counts[0] - 2 == counts[1] == counts[2] and counts[3] == 1


def test_unknown_ops_load_and_are_refused_all_at_once(backend, tmp_path):
    graph = tk.load(parse_model("g (float[2] x) => (y) { a = local.Foo(x) y = local.Bar(a) }"))
    with pytest.raises(tk.KilnError, match=r"local::Bar, local::Foo\. Define them"):
        tk.compile(graph, backend=backend)
    with pytest.raises(tk.KilnError, match="Bar, local::Foo"):
        tk.save(graph, tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("loaded", [False, True])
def test_shapes_fix_a_named_size_on_every_input(loaded):
    source = tk.load(LOOKUP) if loaded else LOOKUP
    program = tk.compile(source, shapes={"x": (np.int64(2), 3)}, backend="reference")
    assert [spec.shape for spec in program.inputs] == [(2, 3), (2,)]
    with pytest.raises(tk.KilnError, match="'w', but the inputs are 'x', 'ids'"):
        tk.compile(source, shapes={"w": (1,)})


def test_no_call_changes_a_graph(tmp_path):
    model = parse_model("g (float[n] x) => (y) { a = Neg(x) b = Neg(x) y = Add(a, b) }")
    graph = tk.load(model)
    before = str(graph)
    optimized = tk.optimize(graph)
    tk.compile(graph, shapes={"x": (2,)})
    tk.save(graph, tmp_path / "out.onnx", opset=17)
    assert str(graph) == str(copy.deepcopy(graph)) == before != str(optimized)
    assert (optimized.inputs, optimized.outputs) == (graph.inputs, graph.outputs)
    saved, feeds = onnx.load(tmp_path / "out.onnx"), {"x": normal(5)}
    assert saved.opset_import[0].version == 17
    assert_same(run_ort(saved, feeds), run_ort(model, feeds))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tk.load("absent.onnx"), "absent.onnx: no such file"),
        (lambda: tk.load("."), "is a folder"),
        (lambda: tk.load(b"bytes"), "cannot load a model from bytes"),
        (lambda: tk.load("s3://bucket/model.onnx"), "download it first"),
        (lambda: tk.load("hf://owner/repo"), "name one file"),
        (lambda: tk.load(LOOKUP, outputs="y"), "must be a list of tensor names"),
        (lambda: tk.load(LOOKUP, shapes={"x": "1x3"}), "give sizes or names"),
        (lambda: tk.load(LOOKUP, shapes={"x": ("?0", 3)}), "choose another name"),
        (lambda: tk.optimize("model.onnx"), "call load first"),
        (lambda: tk.compile(LOOKUP, backend="gpu"), "'cpu', 'reference'"),
        (lambda: tk.compile(LOOKUP, threads=0), "threads must be a whole number"),
        (lambda: tk.compile(LOOKUP, precision="int8"), "'float32', 'bf16'"),
        (lambda: tk.save(tk.load(LOOKUP), "model.pt"), "must end in .onnx"),
        (
            lambda: tk.save(tk.load(parse_model("g (float[] x) => (y) { y = Neg(x) }")), "y.onnx"),
            "until the shape of 'x' is known",
        ),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(tk.KilnError, match=message):
        call()


def test_hub_sources_bring_their_external_weights(tmp_path, monkeypatch):
    model = onnx.ModelProto()
    model.CopyFrom(LOOKUP)
    table = onnx.numpy_helper.from_array(np.array([10, 20, 30, 40], np.float32), "table")
    model.graph.initializer[0].CopyFrom(table)
    remote, local = tmp_path / "remote", tmp_path / "snapshot" / "onnx"
    for folder in (remote, local):
        folder.mkdir(parents=True)
    external = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    onnx.save(model, remote / "m.onnx", **external)

    def download(repository, name, revision):
        """As the client does, it links a name in the snapshot to a file elsewhere."""
        assert (repository, revision) == ("owner/repo", "v1")
        (local.parent / name).symlink_to(remote / name.removeprefix("onnx/"))
        return str(local.parent / name)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    program = tk.compile("hf://owner/repo@v1/onnx/m.onnx", backend="reference")
    assert program(X, IDS)[1].tolist() == [40, 10]
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(tk.KilnError, match="the `hub` extra"):
        tk.load("hf://owner/repo/onnx/m.onnx")


def test_importing_the_package_imports_nothing_heavy():
    code = "import sys, tensorkiln; print({'numpy', 'onnx', 'llvmlite'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
    assert all(callable(getattr(tk, name)) for name in tk.__all__)
