"""Raising target subgraphs, custom ops and the op report, on graphs that are built by hand."""

import random

import numpy as np
import pytest
from flatbuffers import flexbuffers

from tensorkiln import KilnError
from tensorkiln.formats.tflite.targets.profile_file import load_profile
from tensorkiln.formats.tflite.targets.raising import CALL, Placement, raise_subgraphs
from tensorkiln.formats.tflite.targets.report import Judgement
from tensorkiln.formats.tflite.targets.wrapping import refuse_other_custom_ops, wrap_custom_ops
from tensorkiln.formats.tflite.writing.graph import Operator, Subgraph, Tensor

GPU, CPU = Placement("GPU", "FLOAT"), Placement("CPU", "FLOAT")


class Sketch:
    """Tensors by one-letter names, and a placement for each op."""

    def __init__(self):
        self.tensors, self.places = {}, {}

    def named(self, names):
        return [self.tensors.setdefault(n, Tensor(np.dtype("float32"), (2,), n)) for n in names]

    def op(self, name, inputs, outputs, place=None, **fields):
        if not name.isupper():
            name, fields = "CUSTOM", {"custom_code": name}
        operator = Operator(name, self.named(inputs), self.named(outputs), **fields)
        self.places[operator] = place
        return operator

    def block(self, inputs, outputs, *operators):
        return Subgraph(self.named(inputs), self.named(outputs), list(operators))

    def raised(self, block, **options):
        return raise_subgraphs(block, self.places.get, **options)


@pytest.fixture
def s():
    return Sketch()


def outline(block):
    def names(tensors):
        return "".join(tensor.name for tensor in tensors)

    return [
        f"{op.source if op.name == CALL else op.name}({names(op.inputs)}) {names(op.outputs)}"
        for op in block.operators
    ]


def test_ops_of_one_device_become_one_function(s):
    ops = [s.op("ADD", "ab", "p", GPU), s.op("MUL", "pc", "q", GPU), s.op("ADD", "ad", "r", GPU)]
    raised = s.raised(s.block("abcd", "y", *ops, s.op("PACK", "qr", "y", CPU)))
    assert outline(raised) == ["func_0_GPU_FLOAT(abcd) qr", "func_1_CPU_FLOAT(qr) y"]
    assert raised.operators[0].subgraphs[0].operators == ops


def test_a_chain_gives_three_functions_or_two_with_the_cpu_inline(s):
    ops = s.op("ABS", "a", "b", GPU), s.op("NEG", "b", "c", CPU), s.op("EXP", "c", "d", GPU)
    chain = s.block("a", "d", *ops)
    first = "func_0_GPU_FLOAT(a) b"
    assert outline(s.raised(chain)) == [first, "func_1_CPU_FLOAT(b) c", "func_2_GPU_FLOAT(c) d"]
    assert outline(s.raised(chain, inline_cpu=True)) == [first, "NEG(b) c", "func_1_GPU_FLOAT(c) d"]


def test_inference_types_part_functions_unless_ignored(s):
    int8 = Placement("GPU", "QUANTIZED_INT8")
    chain = s.block("a", "c", s.op("ABS", "a", "b", GPU), s.op("NEG", "b", "c", int8))
    assert outline(s.raised(chain)) == ["func_0_GPU_FLOAT(a) b", "func_1_GPU_QUANTIZED_INT8(b) c"]
    assert outline(s.raised(chain, ignore_type=True)) == ["func_0_GPU_FLOAT(a) c"]


def test_unannotated_ops_stay_and_part_nothing_without_need(s):
    ops = s.op("ABS", "a", "b", GPU), s.op("NEG", "a", "c"), s.op("ADD", "bc", "d", GPU)
    assert outline(s.raised(s.block("a", "d", *ops))) == ["NEG(a) c", "func_0_GPU_FLOAT(ac) d"]


def test_effects_keep_their_order(s):
    write, other = s.op("ASSIGN_VARIABLE", "va", "", GPU), s.op("ASSIGN_VARIABLE", "vb", "", CPU)
    block = s.block("vab", "c", write, other, s.op("READ_VARIABLE", "v", "c", GPU))
    assert [op.source[7:10] for op in s.raised(block).operators] == ["GPU", "CPU", "GPU"]


def test_regions_of_cpu_ops_are_searched_in_program_order(s):
    body = s.block("i", "j", s.op("ABS", "i", "j", GPU))
    loop = s.op("WHILE", "a", "b", CPU, subgraphs=(s.block("k", "k"), body))
    raised = s.raised(s.block("a", "c", loop, s.op("NEG", "b", "c", GPU)))
    names = [op.source for op in raised.walk() if op.name == CALL]
    assert names == ["func_0_CPU_FLOAT", "func_1_GPU_FLOAT", "func_2_GPU_FLOAT"]
    assert body.operators[0].name == "ABS"


def test_each_function_unpacks_its_own_weights(s):
    s.named("h")[0].data = np.ones(2, np.float16)
    ops = s.op("DEQUANTIZE", "h", "w", GPU), s.op("MUL", "aw", "b", CPU)
    raised = s.raised(s.block("a", "c", *ops, s.op("ADD", "bw", "c", GPU)))
    assert outline(raised) == ["func_0_CPU_FLOAT(a) b", "func_1_GPU_FLOAT(b) c"]
    assert [call.subgraphs[0].operators[0].name for call in raised.operators] == ["DEQUANTIZE"] * 2


@pytest.mark.parametrize("seed", range(20))
def test_every_op_runs_once_and_sees_only_what_it_is_given(s, seed):
    rng, names, ops = random.Random(seed), "abcdefghijklmnopqrstuvwxyz", []
    for at in range(1, len(names)):
        place = rng.choice([GPU, GPU, CPU, None])
        ops.append(s.op("ADD", rng.choices(names[:at], k=2), names[at], place))
    block, seen = s.block("a", "mz", *ops), []

    def run(block):
        known = set(block.inputs)
        for op in block.operators:
            assert known.issuperset(op.inputs)
            run(op.subgraphs[0]) if op.name == CALL else seen.append(op)
            known.update(op.outputs)
        assert known.issuperset(block.outputs)

    run(s.raised(block))
    assert sorted(seen, key=ops.index) == ops


def test_a_list_wraps_exactly_its_ops_and_only_once(s):
    options = {"fused_activation_function": "RELU"}
    add = s.op("ADD", "aa", "b", options=dict(options))
    block = s.block("a", "d", add, s.op("Foo", "b", "c"), s.op("ABS", "c", "d"))
    for _ in range(2):
        wrap_custom_ops(block, ["add"])
        assert [op.custom_code for op in block.operators] == ["ADD", "Foo", None]
        assert (add.name, flexbuffers.Loads(add.custom_options)) == ("CUSTOM", options)
    with pytest.raises(KilnError, match="no TFLite form: Foo"):
        refuse_other_custom_ops(block, ["add"])
    with pytest.raises(KilnError, match="no op 'Bar'"):
        wrap_custom_ops(block, ["Bar"])


def test_the_report_and_the_export_check_agree(s):
    branch = s.block("i", "k", s.op("Bar", "i", "j"), s.op("ABS", "j", "k"))
    choice = s.op("IF", "ab", "c", subgraphs=(branch, s.block("l", "m", s.op("ABS", "l", "m"))))
    rest = s.op("ADD", "cc", "d"), s.op("NEG", "d", "e"), s.op("ADD", "ee", "f")
    block = s.block("a", "f", s.op("Foo", "a", "b"), choice, *rest)
    judgement = Judgement(block, load_profile("litert"))
    report = judgement.report()
    assert (report["rejected_ops"], report["total_ops"], report["rejected_percent"]) == (2, 8, 25)
    assert [row["op"] for row in report["rejected"]] == ["Bar", "Foo"]
    assert report["ops"][0] == {"op": "ABS", "dtype": "float32", "count": 2}
    with pytest.raises(KilnError, match=r"(?s)2 of 8.*Bar.*Foo"):
        judgement.require_all()


def test_an_empty_graph_has_nothing_rejected():
    report = Judgement(Subgraph(), load_profile("micro")).report()
    assert (report["rejected_percent"], report["pieces"]) == (0, [])
