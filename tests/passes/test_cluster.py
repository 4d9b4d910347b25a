"""Which ops share a cluster."""

import random

import numpy as np
import pytest

from tensorkiln import ops
from tensorkiln.interpret import Interpreter
from tensorkiln.ir import Effect, OpKind, TensorType
from tensorkiln.ir.traverse import copy_region
from tensorkiln.ir.types import BOOL, F32, I64
from tensorkiln.passes.cluster import cluster, form_clusters

VECTOR = TensorType(F32, (3,))


def kind(name, effect=Effect.NONE):
    return OpKind(name, lambda op: VECTOR, lambda op, *arrays: sum(arrays) + 1, effect=effect)


HOST, READ, WRITE = kind("host"), kind("read", Effect.READ), kind("write", Effect.WRITE)
UPDATE = kind("update", Effect.READ | Effect.WRITE)


def compilable(op):
    own = op.kind is not HOST and not op.defines
    return own and all(compilable(inner) for region in op.regions for inner in region.ops)


class Sketch(ops.Builder):
    """Each op's origin is its name in the test."""

    def __init__(self):
        super().__init__()
        self.x = self.parameter(VECTOR)

    def op(self, name, kind, *operands):
        self.origin = name
        return self.emit(kind, *operands)

    def relu(self, name, x):
        self.origin = name
        return self.maximum(x, 0)

    def clustered(self, *results, **limits):
        self.region.results = list(results)
        region = copy_region(self.region, {})
        form_clusters(region, compilable, **limits)
        return region

    def clusters(self, *results, **limits):
        return names(self.clustered(*results, **limits))


def names(region):
    bodies = [op.regions[0] for op in region.walk() if op.kind is cluster]
    return ["".join(op.origin for op in body.ops if op.operands) for body in bodies]


@pytest.mark.parametrize(("fuel", "expected"), [(None, ["abcdef"]), (5, ["abcde"]), (3, [])])
def test_fuel_and_minimum_size(fuel, expected):
    b = Sketch()
    y = b.x
    for name in "abcdef":
        y = b.relu(name, y)
    for _ in range(2):
        assert b.clusters(y, minimum_size=4, fuel=fuel) == expected


def test_no_cluster_spans_a_path_through_the_host():
    b = Sketch()
    a = b.relu("a", b.x)
    assert b.clusters(b.op("c", ops.add, a, b.op("b", HOST, a))) == ["a", "c"]


def test_an_early_op_joins_its_late_user():
    b = Sketch()
    early = b.relu("a", b.x)
    late = b.op("h", HOST, b.relu("b", b.x))
    assert b.clusters(b.op("c", ops.add, early, late)) == ["b", "ac"]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (READ, WRITE, ["abc"]),
        (READ, UPDATE, ["abc"]),
        (WRITE, WRITE, ["abc"]),
        (WRITE, READ, ["ab", "c"]),
        (UPDATE, UPDATE, ["ab", "c"]),
    ],
)
def test_a_cluster_never_reads_what_it_has_written(first, second, expected):
    b = Sketch()
    assert b.clusters(b.op("c", second, b.relu("b", b.op("a", first, b.x)))) == expected


def test_effects_are_edges():
    b = Sketch()
    b.op("a", WRITE, b.op("h", HOST, b.relu("r", b.x)))
    assert b.clusters(b.op("b", READ, b.x)) == ["r", "a", "b"]


def test_devices_do_not_mix():
    b = Sketch()
    y = b.x
    for name, device in zip("abcd", ["cpu", "cpu", "gpu", "cpu"], strict=True):
        b.device = device
        y = b.relu(name, y)
    assert b.clusters(y) == ["ab", "c", "d"]


def test_an_op_waits_for_its_sizes_and_for_the_checks_on_them():
    b = Sketch()
    lengths = b.parameter(TensorType(I64, ()))
    (n,), (m,) = b.to_sizes(b.op("a", ops.not_, lengths)), b.to_sizes(b.op("b", ops.sign, lengths))
    b.require_equal(n, m, "differ")
    b.origin = "c"
    region = b.clustered(b.broadcast(b.region.ops[0].result, [n]))
    assert names(region) == ["a", "b", "c"]
    assert [op.kind.name for op in region.ops][-2:] == ["read_sizes", "cluster"]


def test_control_flow_is_kept_whole_or_clustered_inside():
    def build(middle):
        b = Sketch()
        condition = b.parameter(TensorType(BOOL, ()))
        with b.nested() as then:
            then.results = [b.relu("b", b.op("m", middle, b.relu("a", b.x)))]
        with b.nested() as otherwise:
            otherwise.results = [b.x]
        b.origin = "i"
        return b, b.cond(condition, then, otherwise)[0]

    b, y = build(ops.neg)
    assert b.clusters(y, minimum_size=9) == ["i"]
    b, y = build(HOST)
    assert b.clusters(y) == ["a", "b"]


def test_each_cluster_has_its_own_constants():
    b = Sketch()
    weights = b.constant(np.ones(3, F32))
    y = b.op("b", ops.mul, b.op("h", HOST, b.op("a", ops.mul, b.x, weights)), weights)
    region = b.clustered(y)
    assert [op.kind for op in region.ops] == [cluster, HOST, cluster]
    assert [len(op.operands) for op in region.ops] == [1, 1, 1]


class Runner(Interpreter):
    def execute(self, op, operands):
        if op.kind is cluster:
            return Interpreter().run(op.regions[0], operands)
        return super().execute(op, operands)


def ancestors(region):
    found = {}
    for op in region.ops:
        parents = {value.op for value in op.operands if value.op}
        found[op] = parents.union(*(found[parent] for parent in parents))
    return found


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_keep_their_meaning_and_no_safe_merge_is_left(seed):
    choose, b = random.Random(seed), Sketch()
    values = [b.x]
    for _ in range(30):
        operands = choose.choices(values[-choose.choice([3, 30]) :], k=2)
        values.append(b.op("o", choose.choice([HOST, ops.add, ops.sub]), *operands))
    region = b.clustered(*values[1:])
    x = [np.array([1, 2, 3], F32)]
    assert np.array_equal(Runner().run(region, x), Interpreter().run(b.region, x))
    above = ancestors(region)
    for op in region.ops:
        for parent in {value.op for value in op.operands if value.op}:
            if op.kind is parent.kind is cluster:
                assert any(parent in above[other] for other in above[op])


def test_long_graphs_need_no_recursion():
    b = Sketch()
    y = shared = b.relu("s", b.x)
    for _ in range(3000):
        y = b.op("a", ops.add, b.op("h", HOST, y), shared)
    assert len(b.clusters(y)) == 3001
