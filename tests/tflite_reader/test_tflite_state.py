"""Control flow, variables, and the state that a program carries."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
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
    op,
    weights,
    write,
)

import tensorkiln as tk

backends = pytest.mark.parametrize("backend", ["reference", "cpu"])


def unary(name):
    x = T(shape=(3,))
    return graph([op(name, [x], [T(shape=(3,))])], inputs=[x])


@backends
@pytest.mark.parametrize("condition", [fed([True]), fed([False]), const([False])])
def test_if(tmp_path, backend, condition):
    branches = {"thenSubgraphIndex": 1, "elseSubgraphIndex": 2}
    main = graph([op("IF", [condition, floats(3)], [T(shape=(3,))], "If", **branches)])
    check(tmp_path, main, unary("EXP"), unary("NEG"), backend=backend)


def loop(steps, start, step):
    """Three subgraphs that carry a counter and a tensor, and pass weights through."""

    def params():
        return [T("int32"), T(shape=start.shape), T(shape=(3, 3))]

    seen, (count, x, w), following = params(), (inner := params()), T("int32")
    test = graph([op("LESS", [seen[0], const(steps)], [T("bool")])], inputs=seen)
    ops = [op("ADD", [count, const(1)], [following], "Add"), *step(x, w)]
    body = graph(ops, [following, *ops[-1][2], w], inner)
    indices = {"condSubgraphIndex": 1, "bodySubgraphIndex": 2}
    main = op("WHILE", [const(0), start, weights(3, 3)], params(), "While", **indices)
    return graph([main], main[2][:2]), test, body


@backends
@pytest.mark.parametrize("steps", [0, 1, 4])
def test_while(tmp_path, backend, steps):
    def step(x, w):
        return [op("FULLY_CONNECTED", [x, w, None], [T(shape=(2, 3))], "FullyConnected")]

    program = check(tmp_path, *loop(steps, floats(2, 3), step), backend=backend)
    assert backend != "cpu" or program.host_ops == []


@backends
def test_while_with_a_growing_tensor(tmp_path, backend):
    def step(x, w):
        return [op("CONCATENATION", [x, w], [T(shape=(5, 3))], "Concatenation")]

    check(tmp_path, *loop(3, floats(2, 3), step), backend=backend)


def handle():
    made = T("resource")
    return made, op("VAR_HANDLE", [], [made], "VarHandle", sharedName="total")


def add_to_total(x):
    (total, naming), old, new = handle(), T(shape=(3,)), T(shape=(3,))
    reading, adding = op("READ_VARIABLE", [total], [old]), op("ADD", [old, x], [new], "Add")
    return [naming, reading, adding, op("ASSIGN_VARIABLE", [total, new], [])], new


def initialised(ops, outputs):
    total, naming = handle()
    start = graph([naming, op("ASSIGN_VARIABLE", [total, const([1.0, 2.0, 0.0])], [])])
    return graph([op("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1), *ops], outputs), start


def accumulator():
    ops, total = add_to_total(floats(3))
    return initialised(ops, [total])


@backends
def test_variables_last_until_reset(tmp_path, backend):
    program = check(tmp_path, *accumulator(), backend=backend, calls=3)
    assert (len(program.inputs), len(program.outputs)) == (1, 1)
    program.reset()
    program([1, 1, 1])[:] = -1  # A result is the caller's, even if it equals the state.
    with pytest.raises(tk.KilnError):
        program([1, 1])
    out = {program.outputs[0].name: np.empty(3, np.float32)}
    (total,) = program.run({program.inputs[0].name: [1, 1, 1]}, out=out).values()
    assert total.tolist() == [3, 4, 2]


@backends
def test_a_branch_assigns_a_variable(tmp_path, backend):
    x, (total, naming), out = T(shape=(3,)), handle(), T(shape=(3,))
    ops, new = add_to_total(x)
    branches = {"thenSubgraphIndex": 2, "elseSubgraphIndex": 3}
    choice = op("IF", [fed([True]), floats(3)], [T(shape=(3,))], "If", **branches)
    main = initialised([choice, naming, op("READ_VARIABLE", [total], [out])], [out])
    check(tmp_path, *main, graph(ops, [new], [x]), unary("NEG"), backend=backend, calls=3)


@backends
def test_calls_take_turns(tmp_path, backend):
    program = tk.compile(write(tmp_path, *accumulator()), backend=backend)
    with ThreadPoolExecutor(4) as pool:
        totals = pool.map(lambda _: program(np.ones(3, np.float32))[2], range(400))
    assert sorted(totals) == list(range(1, 401))


def test_state_comes_through_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("KILN_CACHE_SIZE")
    # Editing a source file while the tests run would turn storing off.
    monkeypatch.setattr("tensorkiln.cache.keys.compiler_is_as_imported", lambda: True)
    path = write(tmp_path, *accumulator())
    first = tk.compile(path)
    first([5, 5, 5])
    monkeypatch.setattr("tensorkiln.formats.tflite.read.parse", None)
    second = tk.compile(path)
    assert (second.inputs, second.outputs) == (first.inputs, first.outputs)
    assert [second([1, 1, 1]).tolist() for _ in range(2)] == [[2, 3, 1], [3, 4, 2]]


def test_state_becomes_inputs_and_outputs_in_onnx(tmp_path):
    subgraph, _ = CASES["UNIDIRECTIONAL_SEQUENCE_LSTM-0"]
    path, x = write(tmp_path, subgraph), subgraph[1][0].data
    tk.save(tk.load(path), tmp_path / "model.onnx")
    session, oracle = onnxruntime.InferenceSession(tmp_path / "model.onnx"), LiteRT(path)
    names = [item.name for item in session.get_inputs()]
    assert [item.name for item in session.get_outputs()[1:]] == [f"{n}_next" for n in names[1:]]
    state = [np.zeros((2, 5), np.float32)] * 2
    for _ in range(3):
        found, *state = session.run(None, dict(zip(names, [x, *state], strict=True)))
        assert_agree([found], oracle(x))


def test_a_composite_is_its_decomposition(tmp_path):
    x, fields = floats(3), {"name": "test.exp", "decompositionSubgraphIndex": 1}
    main = graph([op("STABLEHLO_COMPOSITE", [x], [T()], "StableHLOComposite", **fields)])
    program = tk.compile(write(tmp_path, main, unary("EXP")), backend="reference")
    assert_agree([program(x.data)], [np.exp(x.data)])


def test_a_subgraph_that_calls_itself_is_refused(tmp_path):
    main = graph([op("STABLEHLO_COMPOSITE", [floats(3)], [T()], "StableHLOComposite")])
    with pytest.raises(tk.KilnError, match="calls itself"):
        tk.load(write(tmp_path, main))
