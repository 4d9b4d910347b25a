"""How the time to compile grows with the number of nodes, for graphs of several shapes."""

import os
import statistics
import time
from unittest import mock

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import tensorkiln as tk
from benchmarks.report import notes_of, print_table, progress

WIDTH = 16
NODES = 1000
MOST_GROWTH = 15


class Sketch:
    """An ONNX graph of one input, `x`. Every weight differs, so that no two nodes merge."""

    def __init__(self):
        self.nodes, self.weights, self.rng = [], [], np.random.default_rng(0)

    def node(self, op_type, *inputs, **attributes):
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape):
        return self.constant(self.rng.uniform(-0.3, 0.3, shape).astype(np.float32))

    def dense(self, x):
        return self.node("MatMul", x, self.weight(WIDTH, WIDTH))

    def model(self, outputs):
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", WIDTH])
        results = [helper.make_tensor_value_info(y, TensorProto.FLOAT, None) for y in outputs]
        graph = helper.make_graph(self.nodes, "scaling", [x], results, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


def elementwise_chain(g, count):
    x = "x"
    for _ in range(count // 2):
        x = g.node("Tanh", g.node("Add", x, g.weight(WIDTH)))
    return [x]


def residual_layers(g, count):
    x = "x"
    for _ in range(count // 4):
        normal = g.node("LayerNormalization", x, g.weight(WIDTH))
        x = g.node("Add", x, g.node("Relu", g.dense(normal)))
    return [x]


def convolutions(g, count):
    x = g.node("Reshape", "x", g.constant([-1, 4, 2, 2]))
    for _ in range(count // 3):
        y = g.node("Conv", x, g.weight(4, 4, 3, 3), pads=[1] * 4)
        x = g.node("Add", x, g.node("Relu", y))
    return [x]


def branches_summed(g, count):
    return [g.node("Sum", *(g.node("Tanh", g.dense("x")) for _ in range(count // 2)))]


def many_outputs(g, count):
    return [g.node("Tanh", g.node("Mul", "x", g.weight(WIDTH))) for _ in range(count // 2)]


def long_skips(g, count):
    """Every tensor of the first half is alive in the middle, as in a training graph."""
    kept = ["x"]
    for _ in range(count // 4):
        kept.append(g.node("Tanh", g.dense(kept[-1])))
    x = kept.pop()
    for skip in reversed(kept):
        x = g.node("Mul", g.dense(x), skip)
    return [x]


def slices_of_a_concat(g, count):
    parts = [g.node("Mul", "x", g.weight(WIDTH)) for _ in range(count // 4)]
    whole, axes, x = g.node("Concat", *parts, axis=1), g.constant([1]), "x"
    for start in range(WIDTH // 2, (len(parts) - 1) * WIDTH, WIDTH):
        part = g.node("Slice", whole, g.constant([start]), g.constant([start + WIDTH]), axes)
        x = g.node("Tanh", g.node("Add", x, part))
    return [x]


def unrolled_recurrence(g, count):
    shared, x, steps = g.weight(WIDTH, WIDTH), "x", []
    for _ in range(count // 3):
        x = g.node("Tanh", g.node("Add", g.node("MatMul", x, shared), "x"))
        steps.append(x)
    return [g.node("Concat", *steps, axis=1)]


def growing_concat(g, count):
    x = "x"
    for _ in range(count // 2):
        x = g.node("Concat", x, g.node("Mul", "x", g.weight(WIDTH)), axis=1)
    return [x]


def shape_arithmetic(g, count):
    x, squares = "x", g.constant([4, 4])
    for _ in range(count // 6):
        shape = g.node("Concat", g.node("Shape", x, end=1), squares, axis=0)
        turned = g.node("Transpose", g.node("Reshape", x, shape), perm=[0, 2, 1])
        x = g.node("Flatten", g.node("Mul", turned, g.weight(4)))
    return [x]


def conditionals(g, count):
    def branch(op_type, x):
        name = f"{op_type} of {x}"
        result = helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(op_type, [x], [name])], name, [], [result])

    x, zero = "x", g.constant(np.float32(0))
    for _ in range(count // 5):
        test = g.node("Less", g.node("ReduceSum", x, keepdims=0), zero)
        x = g.node("If", test, then_branch=branch("Neg", x), else_branch=branch("Sin", x))
    return [x]


def sizes_from_data(g, count):
    """Each `Compress` runs on the host, and gives a new size."""
    x, zero = g.node("Reshape", "x", g.constant([-1])), g.constant(np.float32(0))
    for _ in range(count // 4):
        kept = g.node("Compress", x, g.node("Less", zero, x))
        x = g.node("Exp", g.node("Mul", kept, g.weight()))
    return [x]


SHAPES = [
    elementwise_chain,
    residual_layers,
    convolutions,
    branches_summed,
    many_outputs,
    long_skips,
    slices_of_a_concat,
    unrolled_recurrence,
    growing_concat,
    shape_arithmetic,
    conditionals,
    sizes_from_data,
]


def model_of(shape, count):
    sketch = Sketch()
    return sketch.model(shape(sketch, count))


def compile_seconds(shape, count):
    """Processor time of all threads, from the ONNX message to a program, with the cache off."""
    model = model_of(shape, count)
    with mock.patch.dict(os.environ, KILN_CACHE_SIZE="0"):
        start = time.process_time()
        tk.compile(model, threads=1)
        return time.process_time() - start


def measure(options):
    rows, table = [], [["Graph", f"{NODES:,} nodes, s", f"{10 * NODES:,} nodes, s", "Growth"]]
    for shape in SHAPES:
        name = shape.__name__.replace("_", " ")
        progress(f"compiling {name}")
        compile_seconds(shape, 20)  # Imports are not counted.
        # A machine's speed drifts, so the short compile is repeated on both sides of the long one.
        times = [compile_seconds(shape, NODES * factor) for factor in (1, 1, 10, 1, 1)]
        large = times.pop(2)
        small = statistics.mean(times)
        problem = f"it grew {large / small:.1f} times" if large > MOST_GROWTH * small else None
        rows.append({"graph": name, "seconds": [small, large], "problem": problem})
        table.append([name, f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}x"])
    notes = notes_of([row | {"model": row["graph"]} for row in rows])
    print_table("Processor time to compile", table, notes)
    return rows
