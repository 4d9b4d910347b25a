"""The peak memory of a process that compiles and runs a model of over 2 GB."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from benchmarks import cases, startup
from benchmarks.report import notes_of, print_table, progress

MOST_MEMORY = 2
# The answers are known, so the process that is measured also checks them.
RUN = """
import tensorkiln
(y,) = tensorkiln.compile(model, threads=threads).run(inputs).values()
assert numpy.allclose(y, inputs["x"], atol=1e-2)
"""


def products():
    """Each layer moves the channels on by an equal step, and all of them by a whole turn."""
    layers, width = 32, 4352
    weights = np.roll(np.eye(width, dtype=np.float32), width // layers, 1)
    return "MatMul", {}, layers, weights, (8, width)


def convolutions():
    """Likewise. Winograd's form of such filters is several times their size."""
    layers, width = 64, 1024
    weights = np.zeros((width, width, 3, 3), np.float32)
    weights[..., 1, 1] = np.roll(np.eye(width), width // layers, 1)
    return "Conv", {"pads": [1] * 4}, layers, weights, (1, width, 28, 28)


def write(kind, path):
    """The layers' weights differ by factors that cancel, so that none can be shared."""
    op_type, attributes, layers, weights, shape = kind()
    names, nodes, tensors = ["x", *(f"t{at}" for at in range(layers))], [], []
    with open(path.with_suffix(".data"), "wb") as file:
        for at in range(layers):
            tensor = TensorProto(name=f"w{at}", dims=weights.shape, data_type=TensorProto.FLOAT)
            tensor.data_location = TensorProto.EXTERNAL
            place = {"location": Path(file.name).name, "offset": file.tell()}
            for key, value in (place | {"length": weights.nbytes}).items():
                tensor.external_data.add(key=key, value=str(value))
            file.write((weights * np.float32(1.001 ** (at - (layers - 1) / 2))).data)
            tensors.append(tensor)
            nodes += [
                helper.make_node(op_type, [names[at], tensor.name], [f"s{at}"], **attributes),
                helper.make_node("Relu", [f"s{at}"], [names[at + 1]]),
            ]
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, shape) for n in ("x", names[-1]))
    graph = helper.make_graph(nodes, "large", [x], [y], tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), path)
    inputs = {"x": np.random.default_rng(0).random(shape, np.float32)}
    np.savez(path.with_suffix(".npz"), **inputs)
    return cases.Case(path, inputs, 0), layers * weights.nbytes


def measure(options):
    rows, table = [], [["Model", "GB", "Cache", "Seconds", "Peak GB", "Of its size"]]
    for kind in (products, convolutions):
        with tempfile.TemporaryDirectory() as folder:
            case, size = write(kind, Path(folder, "model.onnx"))
            for cache in ("empty", "warm"):
                progress(f"{kind.__name__}, {cache} cache")
                seconds, peak = startup.run_process(RUN, case, max(options.threads), f"{folder}/c")
                problem = f"it took {peak / size:.1f} times" if peak > MOST_MEMORY * size else None
                row = {"model": kind.__name__, "bytes": size, "cache": cache, "seconds": seconds}
                rows.append(row | {"peak_bytes": peak, "problem": problem})
                figures = [f"{seconds:.1f}", f"{peak / 1e9:.2f}", f"{peak / size:.2f}x"]
                table.append([kind.__name__, f"{size / 1e9:.2f}", cache, *figures])
    print_table("A model of over 2 GB, from file to first answer", table, notes_of(rows))
    return rows
