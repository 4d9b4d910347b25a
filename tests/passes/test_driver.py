import pytest
from pass_support import after, build, kinds, only, parse, tensor

from tensorkiln import ops
from tensorkiln.passes.decompose import decompose
from tensorkiln.rewrite import Fuel, Rules


def chain(length):
    def function(b, x):
        for _ in range(length):
            x = b.neg(x)
        return x

    return build(function, tensor(3))


def negation_as_product():
    rules = Rules()

    @rules.rule(ops.neg)
    def times_minus_one(op, b):
        return b.mul(op.operands[0], -1)

    return rules


def test_names_origins_and_nested_regions():
    module = parse("""module(%x: float32[3]) {
      %y = scan(%x) {length=2} region(%i: int64[], %s: float32[3]) {
        %a "flipped" = neg(%s) from "Neg_1" on "gpu:1"
        return %a }
      return %y }""")
    op = only(after(negation_as_product().apply, module), ops.mul)
    assert (op.result.name, op.origin, op.device) == ("flipped", "Neg_1", "gpu:1")


def test_what_a_declining_rule_emitted_is_discarded():
    rules = Rules()

    @rules.rule(ops.neg)
    def declines(op, b):
        b.conform(b.exp(op.operands[0]), tensor("m").shape)

    result = after(Rules(rules, negation_as_product()).apply, chain(1))
    assert (kinds(result), result.body.checks) == (["mul"], [])


def test_fuel_counts_limits_and_names():
    fuel = Fuel(2)
    result = after(lambda region: negation_as_product().apply(region, fuel), chain(3))
    assert kinds(result) == ["mul", "mul", "neg"]
    assert (fuel.used, fuel.last) == (2, "times_minus_one on neg")


def test_uses_count_results_and_distrust_outer_values():
    module = parse("""module(%x: float32[3]) {
      %a = exp(%x)  %b = neg(%a)  %c = neg(%b)  %dead = neg(%b)
      %y = scan(%x) {length=2} region(%i: int64[], %s: float32[3]) { %d = neg(%c)  return %d }
      return %y, %a }""")
    rules, seen = Rules(), []
    rules.rule(ops.neg)(lambda op, b: seen.append(b.uses(op.operands[0])))
    rules.apply(module.body)
    assert seen == [2, 1, 2]


def test_work_is_linear_in_a_long_chain():
    rules, calls = Rules(), []

    @rules.rule(ops.neg)
    def cancel(op, b):
        calls.append(op)
        inner = b.sole(op.operands[0], ops.neg)
        return inner.operands[0] if inner else None

    assert kinds(after(rules.apply, chain(3001))) == ["neg"]
    assert len(calls) <= 2 * 3001


def test_rules_that_cycle_are_stopped():
    rules = Rules()
    rules.rule(ops.neg)(lambda op, b: b.neg(op.operands[0]))
    with pytest.raises(AssertionError, match="do not settle"):
        rules.apply(chain(1).body)


def test_decompose_keeps_what_the_consumer_knows():
    def function(b, x):
        one = b.constant(1, x.dtype)
        return b.softmax(b.emit(ops.rms_norm, x, one, axes=[0], epsilon=0.1), [0])

    module = build(function, tensor("n"))
    some = after(lambda region: decompose(region, lambda op: op.kind is ops.mean), module)
    assert [op.kind for op in some.body.ops if op.kind.decompose] == [ops.mean]
    none = after(lambda region: decompose(region, lambda op: False), module)
    assert not any(op.kind.decompose for op in none.body.ops)
