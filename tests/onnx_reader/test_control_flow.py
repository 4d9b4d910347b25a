"""Branches, loops, sequences and functions against ONNX Runtime, and the forms that they take."""

import numpy as np
import pytest
from onnx_support import assert_same, check_model, complete, interpret, normal, parse_model, run_ort

import tensorkiln as tk
from tensorkiln import ops
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.formats.onnx.read import read
from tensorkiln.ir.verify import verify

X = normal(4, 3)
TRUE, FALSE = np.array(True), np.array(False)
NUMBERS = "<int64[1] zero = {0}, int64[1] one = {1}, int64 first = {0}, bool yes = {1}>"


def check(text, *all_feeds, opset=21, native=None):
    """Both back ends agree with ONNX Runtime. Gives the kinds of op in the module."""
    model = parse_model(text, opset)
    program = tk.compile(model, threads=1)
    for feeds in all_feeds:
        check_model(model, feeds)
        assert_same(list(program.run(feeds).values()), run_ort(model, feeds))
    assert native is None or native == (not program.host_ops), program.host_ops
    module = complete(read(model), all_feeds[0])
    verify(module)
    return {op.kind for op in module.body.walk()}


def counts(*trips):
    return [{"x": X, "m": np.array(m)} for m in trips]


def test_branches_capture_outer_values():
    text = """g (float[n, 3] x, bool c) => (float[n, 3] y) {
        y = If(c) <then_branch = t () => (a) { a = Neg(x) },
                   else_branch = e () => (b) { b = Mul(x, x) }> }"""
    assert ops.if_ in check(text, {"x": X, "c": TRUE}, {"x": X, "c": FALSE}, native=True)


def test_branches_of_different_sizes():
    text = """g (float[n, 3] x, bool c) => (y) {
        z = If(c) <then_branch = t () => (a) { a = Concat<axis = 0>(x, x) },
                   else_branch = e () => (b) { b = Identity(x) }>
        y = Exp(z) }"""
    check(text, {"x": X, "c": TRUE}, {"x": X, "c": FALSE})


BY_SHAPE = f"""g (float[%s, 3] x) => (y) {NUMBERS} {{
    n = Shape<end = 1>(x)
    c = Equal(n, one)
    y = If(c) <then_branch = t () => (a) {{ a = %s }},
               else_branch = e () => (b) {{ b = Neg(x) }}> }}"""


def test_a_branch_that_shapes_decide_folds():
    assert ops.if_ not in check(BY_SHAPE % (4, "Unsqueeze(x, zero)"), {"x": X})


def test_sizes_that_shapes_decide_stay_native():
    check(BY_SHAPE % ("n", "Concat<axis = 0>(x, x)"), {"x": X}, {"x": X[:1]}, native=True)


def test_branches_of_different_rank_ask_for_the_size_that_decides():
    text = BY_SHAPE % ("n", "Squeeze(x, zero)")
    assert read(parse_model(text)).pending.needs.sizes == {("x", 0)}
    check(text, {"x": X}, {"x": X[:1]})


def test_the_one_rank_that_later_ops_take_is_checked_and_not_asked_for():
    text = (BY_SHAPE % ("n", "Squeeze(x, zero)")).replace("y = If", "z = If")
    text = text.removesuffix("}") + "y = Transpose<perm = [0]>(z) }"
    module = read(parse_model(text))
    assert_same(interpret(module, {"x": X[:1]}), [X[0]])
    with pytest.raises(InputError, match="later ops cannot take"):
        interpret(module, {"x": X})


def test_ranks_that_data_decides_are_refused():
    text = """g (float[n, 3] x) => (y) {
        s = ReduceSum<keepdims = 0>(x)
        c = IsNaN(s)
        y = If(c) <then_branch = t () => (a) { a = Neg(x) },
                   else_branch = e () => (b) { b = Neg(s) }> }"""
    with pytest.raises(UnsupportedError, match="different ranks"):
        read(parse_model(text))


def test_a_branch_that_does_not_type_fails_only_if_taken():
    text = """g (float[4, 3] x, bool c) => (y) {
        y = If(c) <then_branch = t () => (a) { a = Neg(x) },
                   else_branch = e () => (b) { b = MatMul(x, x) }> }"""
    module = read(parse_model(text))
    assert_same(interpret(module, {"x": X, "c": TRUE}), [-X])
    with pytest.raises(InputError, match="MatMul 'b': cannot multiply"):
        interpret(module, {"x": X, "c": FALSE})


def loop(body, start="x", results="y", outputs="more, next", trip="m, yes", before="", after=""):
    return f"""g (float[n, 3] x, int64 m) => ({results}) {NUMBERS} {{
        {before}
        {"out" if after else results} = Loop({trip}, {start})
            <body = b (int64 i, bool go, v) => ({outputs}) {{ {body} }}>
        {after} }}"""


def test_a_counted_loop_is_a_scan():
    body = "more = Identity(go) next = Add(v, x) row = Tanh(v)"
    text = loop(body, results="y, rows", outputs="more, next, row")
    assert ops.scan in check(text, *counts(3, 1), native=True)


def test_a_loop_that_stops_itself():
    body = """next = Add(v, v) top = ReduceMax<keepdims = 0>(next)
        limit = Constant<value_float = 40.0>() more = Less(top, limit)"""
    check(loop(body), *counts(0, 2, 100), native=True)
    check(loop(body, trip='"", yes'), *counts(0), native=True)
    check(loop(body, results="y, tops", outputs="more, next, top"), *counts(2, 100))


def test_a_carried_size_grows():
    check(loop("more = Identity(go) next = Concat<axis = 0>(v, x)"), *counts(0, 3))


def test_a_carried_size_of_one_stretches():
    before = "s = ReduceSum(x)"
    check(loop("more = Identity(go) next = Add(v, x)", "s", before=before), *counts(0, 1, 3))


def test_a_carried_rank_that_changes_is_unrolled():
    check(loop("more = Identity(go) next = Unsqueeze(v, zero)"), *counts(2, 3))


def test_sizes_from_data_inside_a_loop():
    body = """more = Identity(go) top = ReduceMax(v) keep = Less(v, top)
        flat = Reshape(keep, all) next = Compress(v, flat)"""
    before = "all = Constant<value_ints = [-1]>() f = Reshape(x, all)"
    check(loop(body, "f", before=before), *counts(0, 5))


def test_slicing_by_the_counter_and_appending_to_a_sequence_are_native():
    before = "s = Shape(x) n = Gather(s, first) empty = SequenceEmpty()"
    body = """more = Identity(go) at = Unsqueeze(i, zero) end = Add(at, one)
        row = Slice(x, at, end, zero) e = Exp(row) next = SequenceInsert(v, e)"""
    after = "y = ConcatFromSequence<axis = 1>(out)"
    text = loop(body, "empty", trip="n, yes", before=before, after=after)
    check(text, *counts(0), {"x": X[:1], "m": np.array(0)}, native=True)


@pytest.mark.parametrize(
    "body",
    [
        "end = Unsqueeze(i, zero) part = Slice(x, zero, end, zero) next = SequenceInsert(v, part)",
        "k = SequenceLength(v) f = CastLike(k, x) p = Mul(x, f) next = SequenceInsert(v, p, first)",
    ],
)
def test_sequences_that_only_a_run_can_build(body):
    after = "y = ConcatFromSequence<axis = 0>(out)"
    text = loop(f"more = Identity(go) {body}", "e", before="e = SequenceEmpty()", after=after)
    check(text, *counts(2, 4))


def test_known_sequences_vanish():
    text = f"""g (float[4, 3] x, int64 m) => (y, k, z) {NUMBERS} {{
        rows = SplitToSequence<keepdims = 0>(x)
        row = SequenceAt(rows, m)
        fewer = SequenceErase(rows, first)
        more = SequenceInsert(fewer, row)
        k = SequenceLength(more)
        z = SequenceAt(more, m)
        mapped = SequenceMap(more, row)
            <body = b (float[3] p, float[3] q) => (float[3] r) {{ r = Mul(p, q) }}>
        y = ConcatFromSequence<axis = -1, new_axis = 1>(mapped) }}"""
    check(text, *counts(1, -1), native=True)


def test_sequences_as_inputs_and_outputs():
    text = f"""g (seq(float[k, 3]) s, float[n, 3] x, int64 m) => (y, z, parts) {NUMBERS} {{
        longer = SequenceInsert(s, x, first)
        y = SequenceErase(longer, m)
        z = SequenceAt(y, m)
        parts = SplitToSequence(z, m) }}"""
    check_model(parse_model(text), {"s": [X[:1], X[:3], X], "x": X, "m": np.array(2)})


def test_optionals():
    text = """g (float[4, 3] x) => (y, some, none) {
        o = Optional(x)
        e = Optional<type = float[4, 3]>()
        y = OptionalGetElement(o)
        some = OptionalHasElement(o)
        none = OptionalHasElement(e) }"""
    check(text, {"x": X}, opset=18, native=True)


def test_scan_axes_and_directions():
    text = """g (float[n] s, float[n, t] x) => (y, z) {
        y, z = Scan(s, x, x) <num_scan_inputs = 2, scan_input_axes = [1, -1],
            scan_input_directions = [0, 1], scan_output_axes = [1], scan_output_directions = [1],
            body = b (v, p, q) => (next, row) { next = Add(v, p) row = Mul(next, q) }> }"""
    check(text, {"s": X[:, 0], "x": X}, native=True)


def test_scan_with_the_batch_axis_of_opset_8():
    text = """g (int64[2] lengths, float[2, 3] s, float[2, 4, 3] x) => (y, z) {
        y, z = Scan(%s, s, x) <num_scan_inputs = 1, directions = [1],
            body = b (float[3] v, float[3] p) => (float[3] next, float[3] row)
                { next = Add(v, p) row = Neg(next) }> }"""
    feeds = {"lengths": np.array([4, 2]), "s": X[:2], "x": normal(2, 4, 3)}
    check(text % '""', feeds, opset=8)
    check(text % "lengths", feeds, opset=8)


FUNCTION = '<domain: "local", opset_import: ["": 21, "local": 1]>'


def test_functions_nest_and_pass_attributes():
    text = f"""g (float[n, 3] x) => (y) {{ a = local.Twice<slope = 0.5>(x) y = local.Leak(a) }}
        {FUNCTION} Twice <slope> (x) => (y) {{
            a = local.Leak<rate: float = @slope>(x) y = local.Leak<rate: float = @slope>(a) }}
        {FUNCTION} Leak <rate: float = 0.3> (x) => (y) {{ y = LeakyRelu<alpha: float = @rate>(x) }}
    """
    check(text, {"x": X}, native=True)


def test_a_function_that_calls_itself_is_an_error():
    text = f"""g (float[3] x) => (y) {{ y = local.F(x) }}
        {FUNCTION} F (x) => (y) {{ y = local.F(x) }}"""
    with pytest.raises(ModelError, match="calls itself"):
        read(parse_model(text))
