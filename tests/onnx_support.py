"""Building small ONNX models, and comparing what we compute for them with ONNX Runtime."""

import os

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tensorkiln.errors import InputError
from tensorkiln.formats.onnx.read import read
from tensorkiln.interpret import Interpreter
from tensorkiln.ir.graph import Facts

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class Const:
    """An input that is stored in the model. Lists of Python floats become float32."""

    def __init__(self, value, dtype=None):
        self.array = np.asarray(value, dtype)
        if dtype is None and self.array.dtype == np.float64 and not hasattr(value, "dtype"):
            self.array = self.array.astype(np.float32)


class Sym:
    """An input that is declared with these sizes: names, numbers or None."""

    def __init__(self, array, *shape):
        self.array, self.shape = np.asarray(array), shape


def normal(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def info(name, dtype, shape):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


def make_model(nodes, inputs, outputs, opset=21):
    """`inputs` maps names to arrays, `Const` or `Sym`. Gives the model and its feeds."""
    declared, stored, feeds = [], [], {}
    for name, item in inputs.items():
        if isinstance(item, Const):
            stored.append(numpy_helper.from_array(item.array, name))
            continue
        feeds[name] = item.array if isinstance(item, Sym) else np.asarray(item)
        shape = item.shape if isinstance(item, Sym) else feeds[name].shape
        declared.append(info(name, feeds[name].dtype, shape))
    results = [onnx.ValueInfoProto(name=name) for name in outputs]
    graph = helper.make_graph(nodes, "test", declared, results, stored)
    domains = sorted({node.domain for node in nodes} - {""})
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(d, 1) for d in domains)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def op_model(op_type, *inputs, opset=21, outputs=1, domain="", **attributes):
    """One node. An input that is None is left out."""
    names = ["" if item is None else f"in{i}" for i, item in enumerate(inputs)]
    results = [f"out{i}" for i in range(outputs)]
    node = helper.make_node(op_type, names, results, domain=domain, **attributes)
    given = {name: item for name, item in zip(names, inputs, strict=True) if name}
    return make_model([node], given, results, opset)


def parse_model(text, opset=21):
    """A graph, and any functions after it, in ONNX's text form."""
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>\n{text}'
    )


def complete(module, feeds):
    """The module, read again with whatever it needs to know of these inputs."""
    shapes, values = {}, {}
    while module.pending:
        needs = module.pending.needs
        assert not needs.ops, f"unknown ops: {sorted(needs.ops)}"
        for name in needs.ranks | {name for name, _ in needs.sizes}:
            shapes.setdefault(name, (None,) * feeds[name].ndim)
        for name, axis in needs.sizes:
            shapes[name] = (
                *shapes[name][:axis],
                feeds[name].shape[axis],
                *shapes[name][axis + 1 :],
            )
        values |= {name: feeds[name] for name in needs.values}
        module = module.reread(Facts(shapes, values))
    return module


def interpret(module, feeds):
    return Interpreter().call(module.body, [feeds[name] for name in module.input_names])


def run_ours(model, feeds, *, reread=False):
    """With `reread`, inputs that fail a check are served as a program serves them."""
    module = complete(read(model), feeds)
    try:
        return interpret(module, feeds)
    except InputError:
        if not reread:
            raise
    shapes = {name: array.shape for name, array in feeds.items()}
    return interpret(complete(read(model, shapes=shapes), feeds), feeds)


def run_ort(model, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"]).run(None, feeds)


def assert_same(actual, expected, tolerance=1e-5):
    """Floats may differ by `tolerance` times the largest finite magnitude of their tensor."""
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, list):
            assert_same(ours, theirs, tolerance)
            continue
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.dtype.kind in "iub":
            np.testing.assert_array_equal(ours, theirs)
        else:
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)


def check_model(model, feeds, tolerance=1e-5, *, reread=False):
    """Asserts that the interpreter agrees with ONNX Runtime, and gives our results."""
    results = run_ours(model, feeds, reread=reread)
    assert_same(results, run_ort(model, feeds), tolerance)
    return results


def check_op(op_type, *inputs, tolerance=1e-5, reread=False, **options):
    """`check_op("Clip", x, None, Const(0.5), opset=13)`; other keywords are as for `op_model`."""
    return check_model(*op_model(op_type, *inputs, **options), tolerance, reread=reread)
