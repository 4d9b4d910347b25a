"""Written files give the right answers in XLA, and when they are read back."""

import ml_dtypes
import numpy as np
import pytest
from layers.layer_cases import CASES as LAYERS
from native_support import module_of, tensor
from onnx_support import complete, run_ort
from stablehlo.hlo_support import assert_agree, floats, ints, kinds, run, run_xla

import tensorkiln as tk
from tensorkiln import ops
from tensorkiln.formats.onnx.read import read as read_onnx
from tensorkiln.formats.stablehlo.write import write
from tensorkiln.formats.stablehlo.writing.writer import EXPANSIONS, FORMS
from tensorkiln.ir import ListType, dims
from tensorkiln.ops.custom import CustomCall, emit_custom

pytestmark = pytest.mark.usefixtures("quick_parsing")

X, CUBE = floats(4, 6), floats(3, 4, 5)
ODD = np.array([0, 0.5, -0.5, 1.5, 2.5, 1, -8, 300, np.inf, -np.inf, np.nan], np.float32)
TIES = np.array([[2, np.nan, -0.0, 0, 2, -np.inf, -np.nan], [1, 1, 3, 3, 0, -1, -1]], np.float32)


@pytest.fixture
def check(tmp_path):
    """The interpreter, which is tested against other runtimes, says what is expected."""

    def check(build, *arrays, shapes=None, xla=True):
        shapes = shapes or [x.shape for x in arrays]
        types = [tensor(*shape, dtype=x.dtype) for shape, x in zip(shapes, arrays, strict=True)]
        module = module_of(build, *types)
        expected = run(tk.Graph(module), arrays)
        write(module, path := tmp_path / "model.mlir")
        if xla:
            assert_agree(run_xla(path.read_text(), arrays), expected)
        graph = tk.load(path)
        assert graph.inputs == module.inputs
        assert_agree(run(graph, arrays), expected)
        return graph

    return check


def fixed_and_symbolic(*shapes):
    return pytest.mark.parametrize("shapes", [None, shapes], ids=["fixed", "symbolic"])


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "int32", "uint8", "bool"])
def test_elementwise_primitives(dtype, check):
    x = (ODD if "float" in dtype else ints(0, 1, 2, 3, -1, -7, 33, 63)).astype(dtype)

    def build(b, x):
        results = [b.cast(x, np.dtype(other)) for other in ("int8", "bool", "float16")]
        column, row = b.unsqueeze(x, [1]), b.unsqueeze(b.select(b.equal(x, 0), 1, x), [0])
        for kind in ops.KINDS.values():
            for operands in [(x,), (column, row)] if kind.elementwise and kind.evaluate else ():
                if kind not in (ops.cast, ops.bitcast, ops.select) and takes(kind, operands):
                    # XLA looks at only six bits of an integer exponent.
                    small = kind is ops.pow_ and dtype == "uint8"
                    results.append(
                        b.pow(column, b.and_(row, 63)) if small else b.emit(kind, *operands)
                    )
        if dtype != "bool":
            results.append(b.emit(ops.bitcast, x, dtype=np.dtype(f"u{x.dtype.itemsize}")))
        return results

    check(build, x)


def takes(kind, operands):
    try:
        ops.Builder().emit(kind, *operands)
    except tk.KilnError:
        return False
    return True


@fixed_and_symbolic(("a", "b", 5))
def test_movement(shapes, check):
    def build(b, x):
        a, n, _ = x.shape
        return [
            b.slice(x, [a - 1, 1, 4], [a, n // 2, 2], [-1, 2, -3]),
            b.slice(x, [a - 1, n - 3, 0], [1, 2, 5], [1, 2, 1]),
            b.pad(b.transpose(x, [2, 0, 1]), [(1, 0), (0, n), (a, 2)], -1),
            b.concat([x, b.broadcast(b.slice_axis(x, 1, 0, 1), x.shape)], 1),
            b.reshape(x, [5, a * n]),
            b.add(b.iota(dims.maximum(a, n)), (a - 8) // 3 + n // a),
            b.from_sizes([[a, 2], [dims.minimum(a, n), a * n - 1]], np.dtype("int32")),
            b.slice_axis(x, 2, 0, 0),
        ]

    check(build, CUBE, shapes=shapes)


@fixed_and_symbolic(("a", "b", 5), ("a", 2))
def test_indexing(shapes, check):
    def build(b, x, i):
        cube, rows = b.unsqueeze(i, [2]), b.slice(x, [0, 0, 0], [x.shape[0], 2, 1])
        slices = b.gather_nd(x, i)
        return [
            *(b.gather(x, i, axis) for axis in range(3)),
            b.gather(x, b.constant(-1), 1),
            b.gather_elements(x, cube, 1),
            b.gather_nd(x, cube, 1),
            *(b.scatter_elements(x, cube, rows, 2, how) for how in ("replace", "sum", "max")),
            *(b.scatter_nd(x, i, b.neg(slices), how) for how in ("replace", "prod", "min")),
        ]

    check(build, CUBE, ints([0, -1], [2, 1], [-3, -2], dtype=np.int8), shapes=shapes)


@fixed_and_symbolic(("a", "n"))
def test_reductions_and_sorts(shapes, check):
    def build(b, x):
        clean, n = b.select(b.less(b.abs(x), 9), x, 2), x.shape[1]
        extremes = [(how, last) for how in ("max", "min") for last in (False, True)]
        return [
            *(b.reduce(how, clean, [1], keepdims=True) for how in ("sum", "prod", "max", "min")),
            b.reduce("max", b.less(x, 0), [0, 1]),
            b.reduce("sum", b.cast(clean, np.dtype("float16")), [0]),
            b.emit(ops.cumulative, clean, combine="sum", axis=1),
            b.reduce_window("max", clean, [1, 2], [1, 2], [1, 2], [(0, 0), (n % 2, 1)]),
            *b.top_k(x, 3, 1),
            *b.top_k(x, n - 1, 1, largest=False),
            *(
                b.emit(ops.arg_reduce, x, combine=how, axes=[1], keepdims=False, last=last)
                for how, last in extremes
            ),
        ]

    assert kinds(check(build, TIES, shapes=shapes))["arg_reduce"] == 4


@fixed_and_symbolic(("a", 4, "n"))
def test_products(shapes, check):
    def build(b, x):
        filters, n = b.constant(floats(4, 2, 3)), x.shape[2]
        layout = {"groups": 2, "dilations": [2], "channels_last": False}
        return [
            b.matmul(x, b.slice_axis(b.swap_axes(x, 1, 2), 0, 0, 1)),
            b.matmul(b.swap_axes(x, 1, 2), b.constant(floats(4, 7))),
            b.conv(x, filters, strides=[2], pads=[(1, n % 2)], **layout),
            b.conv(b.swap_axes(x, 1, 2), filters, groups=2, channels_last=True),
            b.emit(ops.conv_transpose, x, filters, strides=[3], pads=[(5, -1)], **layout),
        ]

    assert kinds(check(build, CUBE, shapes=shapes))["conv_transpose"] == 1


@fixed_and_symbolic(("n", "m"))
def test_control_flow(shapes, check):
    def build(b, x):
        def step(index, total):
            row, branches = b.gather(x, index, 0), []
            for kind in (ops.exp, ops.neg):
                with b.nested() as branch:
                    branch.results = [b.apply(kind, row)]
                branches.append(branch)
            return [b.add(total, row), *b.cond(b.less(index, 2), *branches)]

        total, rows = b.scan(x.shape[0], [b.full(x.shape[1:], 0, x.dtype)], step)
        with b.nested() as body:
            doubled = b.mul(b.parameter(total.type), 2)
            body.results = [b.less(b.reduce("max", doubled, [0]), 100), doubled]
        (start,) = b.to_sizes(b.reduce("sum", b.cast(b.less(total, 0), np.dtype("i8")), [0]))
        picked = b.slice(x, [0, dims.clamp(start, 0, x.shape[1] - 2)], [1, 2])
        return [rows, picked, *b.emit_all(ops.while_, b.constant(True), total, regions=[body])]

    assert kinds(check(build, X, shapes=shapes))["scan"] == 1


def test_sizes_that_depend_on_data_are_read_back(check):
    def build(b, x, boxes, scores):
        sized, whole = ops.dynamic.emit_sized, b.cast(b.less(x, 0.5), np.dtype("int32"))
        limits = b.constant(3), b.constant(0.2, x.dtype), b.constant(-1, x.dtype)
        with b.nested() as body:
            short = b.parameter(tensor(b.fresh_symbol().dim, 6))
            longer = b.concat([short, b.slice_axis(x, 0, 0, 1)], 0)
            body.results = [b.less(b.from_sizes(longer.shape[0]), 7), longer]
        grows = {"regions": [body], "defines": [dims.as_symbol(short.shape[0])]}
        return [
            *sized(b, ops.dynamic.nonzero, b.less(x, 0)),
            *sized(b, ops.dynamic.unique, b.reshape(whole, [12, 2]), sorted=True),
            *sized(b, ops.dynamic.unique, b.reshape(b.floor(x), [24]), sorted=False),
            *b.emit_all(ops.while_, b.constant(True), x, **grows),
            b.emit(
                ops.non_max_suppression,
                *(boxes, scores, *limits),
                centred=False,
                defines=[b.fresh_symbol()],
            ),
        ]

    with pytest.warns(UserWarning, match="XLA cannot compile .* depend on the data"):
        check(build, X, floats(2, 9, 4), floats(2, 3, 9), xla=False)


def test_random_numbers_have_their_distributions(tmp_path):
    def build(b):
        kind = ops.random.random
        return [b.emit(kind, distribution=d, shape=[4000], seed=1) for d in ("uniform", "normal")]

    write(module_of(build), path := tmp_path / "model.mlir")
    for uniform, normal in (run_xla(path.read_text(), []), run(tk.load(path), [])):
        assert 0 <= uniform.min() < 0.01 < 0.99 < uniform.max() < 1
        assert abs(normal.mean()) < 0.15 and abs(normal.std() - 1) < 0.15


@fixed_and_symbolic(("n",), ())
def test_a_quotient_that_is_rounded_or_compared_is_exact(shapes, check):
    def build(b, x, y):
        mean = b.mean(b.broadcast(b.unsqueeze(b.floor(b.div(x, y)), [1]), [x.size, 41]), [1])
        return [b.floor(b.div(x, 41)), b.less(b.div(x, y), 1), b.cast(mean, np.dtype("int32"))]

    arrays = np.float32([41, 82]), np.array(41, "float32")
    found = run(check(build, *arrays, shapes=shapes), arrays)
    assert [x.tolist() for x in found] == [[1, 2], [False, False], [1, 2]]


def test_a_scatter_sums_halves_in_float32(check):
    def build(b, x, places, ones):
        return [b.scatter_nd(x, places, ones, "sum")]

    half = ml_dtypes.bfloat16
    arrays = np.zeros(2, half), np.zeros((1024, 1), "int32"), np.ones(1024, half)
    assert run(check(build, *arrays), arrays)[0].tolist() == [1024, 0]


def test_constants_are_exact(check):
    rng = np.random.default_rng(0)
    dtypes = ["f2", "f4", "f8", "i1", "i8", "u8", ml_dtypes.bfloat16]
    arrays = [
        np.frombuffer(rng.bytes(n * np.dtype(t).itemsize), t) for t in dtypes for n in (9, 200)
    ]
    arrays += [ODD, X.T, X > 0, X[0] > 0, np.full((3, 9), -0.0), np.array(np.iinfo("i8").min)]
    graph = check(lambda b: list(map(b.constant, arrays)))
    assert [x.tobytes() for x in run(graph, [])] == [x.tobytes() for x in arrays]


def test_quantized_weights_stay_quantized(check):
    def build(b, x):
        grid = b.constant(0.05, x.dtype), b.constant(3, np.dtype("int8"))
        scales = b.constant(np.full((1, 5), 0.1, "f4") * floats(5) ** 2)
        stored = b.constant((floats(6, 5) * 40).astype("int8"))
        weights = b.emit(ops.dequantize, stored, scales, b.constant(0, stored.dtype))
        return b.matmul(b.emit(ops.dequantize, b.emit(ops.quantize, x, *grid), *grid), weights)

    found = kinds(tk.optimize(check(build, X)))
    assert (found["quantize"], found["dequantize"]) == (1, 2)


def test_each_quantize_keeps_its_rule_for_ties(check):
    def build(b, x):
        grid = b.constant(1, x.dtype), b.constant(0, np.dtype("int8"))
        return [b.emit(ops.quantize, x, *grid), b.emit(ops.quantize, x, *grid, ties_up=True)]

    ties = np.float32([0.5, 1.5, 2.5])
    assert [x.tolist() for x in run(check(build, ties), [ties])] == [[0, 2, 2], [1, 2, 3]]


@pytest.mark.parametrize("name", list(LAYERS)[::12])
def test_onnx_layers_agree_with_onnx_runtime(name, tmp_path, recwarn):
    build, tolerance = LAYERS[name]
    model, feeds = build()
    graph, expected = tk.Graph(complete(read_onnx(model), feeds)), run_ort(model, feeds)
    tk.save(graph, path := tmp_path / "model.mlir")
    arrays = [feeds[spec.name] for spec in graph.inputs]
    assert_agree(run(tk.load(path), arrays), expected, tolerance)
    if any("XLA cannot compile" in str(warning.message) for warning in recwarn):
        with pytest.raises((ValueError, RuntimeError), match=r"refining shapes|translated to XLA"):
            run_xla(path.read_text(), arrays)
    else:
        assert_agree(run_xla(path.read_text(), arrays), expected, tolerance)


def test_odd_names_come_back(tmp_path):
    names = ['a"b\\', "", "é 名\n%0 {x}", "\udc80", "?"]
    module = module_of(lambda b, *xs: [*xs[:4], xs[0]], *(tensor(f'n {i}"', 2) for i in range(5)))
    module.input_names, module.output_names = names, names[::-1]
    tk.save(tk.Graph(module), path := tmp_path / "MODEL.MLIR")
    graph = tk.load(path)
    assert (graph.inputs, graph.outputs) == (module.inputs, module.outputs)
    assert_agree(run_xla(path.read_text(), [X[:, :2]] * 5), [X[:, :2]] * 5)


def test_sizes_that_must_match_are_asserted(tmp_path):
    write(
        module_of(lambda b, x, y: b.add(x, y), tensor("n"), tensor("m")),
        path := tmp_path / "m.mlir",
    )
    assert_agree(run_xla(path.read_text(), [X[0], X[1]]), [X[0] + X[1]])
    with pytest.raises(ValueError, match="refining shapes"):
        run_xla(path.read_text(), [X[0], X[0, :1]])
    with pytest.raises(tk.KilnError, match="does not broadcast"):
        run(tk.load(path), [X[0], X[0, :2]])


def test_unknown_op_passes_through(tmp_path):
    attributes = {"odd key": 'a"', ".n": 3, "rate": 0.25, "axes": (1, 2)}

    def build(b, x):
        return emit_custom(b, CustomCall("Foo", "my", [x], attributes, []), [(x.dtype, (None,))])

    with pytest.warns(UserWarning, match="XLA cannot compile"):
        tk.save(tk.Graph(module_of(build, tensor(3))), path := tmp_path / "model.mlir")
    (op,) = tk.load(path)._module.body.ops
    assert (op.domain, op.name, dict(op.attributes)) == ("my", "Foo", attributes)


def test_what_has_no_form_is_refused_and_leaves_no_file(tmp_path):
    def decode(b, x):
        sizes = [b.fresh_symbol(), b.fresh_symbol()]
        return b.neg(b.emit(ops.dynamic.decode_image, x, channels=1, defines=sizes))

    def labelled(b, x):
        call = CustomCall("Foo", "my", [x], {"labels": np.array(["a"], object)}, [])
        return emit_custom(b, call, [(x.dtype, x.shape)])

    refused = {
        "attribute of object has no StableHLO form": module_of(labelled, tensor(3)),
        "no StableHLO form: decode_image": module_of(decode, tensor(9, dtype="uint8")),
        "'x0' is not a tensor": module_of(lambda b, x: x, ListType(X.dtype, None)),
        "works on a list": module_of(
            lambda b, x: b.emit(ops.lists.list_length, b.emit(ops.lists.list_rows, x)), tensor(3)
        ),
    }
    for message, module in refused.items():
        with pytest.raises(tk.KilnError, match=f"cannot write .*model.mlir: .*{message}"):
            write(module, tmp_path / "model.mlir")
    assert not list(tmp_path.iterdir())


def test_every_primitive_on_tensors_has_a_form():
    modules = (ops.elementwise, ops.movement, ops.indexing, ops.reduction, ops.products)
    modules += (ops.sources, ops.control, ops.random, ops.dynamic, ops.detection)
    primitives = {
        x for module in modules for x in vars(module).values() if isinstance(x, type(ops.add))
    }
    assert primitives - FORMS.keys() - EXPANSIONS.keys() == {ops.dynamic.decode_image}
