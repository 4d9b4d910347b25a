"""Aliases, the order of effects, and what the clusterer and the state pass make of them."""

import random
from dataclasses import dataclass

import numpy as np
import pytest

from tensorkiln import KilnError, ops
from tensorkiln.analysis.aliases import ANYTHING, Aliases, union
from tensorkiln.analysis.effects import Effects
from tensorkiln.interpret import Interpreter
from tensorkiln.ir import Effect, Module, OpKind, Region, ResourceType, TensorType
from tensorkiln.ir.traverse import remove_dead_ops
from tensorkiln.ir.types import BOOL, F32
from tensorkiln.ir.verify import verify
from tensorkiln.ops import resources
from tensorkiln.passes.cluster import cluster, form_clusters
from tensorkiln.passes.state import thread_state

HANDLE, FLAG = ResourceType(F32, ()), TensorType(BOOL, ())
OPAQUE = OpKind("opaque", lambda op: [], effect=Effect.UNKNOWN)
MYSTERY = OpKind("mystery", lambda op: HANDLE)


@dataclass(eq=False)
class Function:
    body: Region


class Sketch(ops.Builder):
    def handles(self, count):
        return [self.parameter(HANDLE) for _ in range(count)]

    def variable(self, name=None, container=""):
        return self.emit(resources.variable, container=container, name=name, dtype=F32, shape=())

    def read(self, label, handle):
        self.origin = label
        return self.emit(resources.read_variable, handle)

    def write(self, label, handle, value=1):
        self.origin = label
        self.emit_all(resources.assign_variable, handle, self.tensor(value, F32))

    def call(self, function, *operands, results=0):
        return self.emit_all(resources.call, *operands, callee=function, types=[HANDLE] * results)

    def function(self, *results):
        self.region.results = list(results)
        return Function(self.region)

    def either(self, a, b):
        return self.cond(self.parameter(FLAG), Region(results=[a]), Region(results=[b]))[0]

    def order(self):
        found = Effects(self.region).predecessors(self.region)
        return {op.origin: [earlier.origin for earlier in before] for op, before in found.items()}


def test_a_returned_argument_aliases_the_callers_operand():
    f, g, b = Sketch(), Sketch(), Sketch()
    swap = f.function(*f.handles(2)[::-1])
    forward = g.function(*g.call(swap, *g.handles(2), results=2))
    u, v = b.handles(2)
    first, _ = b.call(forward, u, v, results=2)
    aliases = Aliases(b.region)
    assert aliases.of(first) == {v}


def test_an_if_unions_its_branches_and_an_identity_forwards():
    b = Sketch()
    u, v, _ = b.handles(3)
    chosen = b.emit(resources.after, b.either(u, v))
    aliases = Aliases(b.region)
    assert aliases.of(chosen) == {u, v}


def test_a_loop_unions_to_a_fixed_point():
    b = Sketch()
    flag, (u, v, w, kept) = b.parameter(FLAG), b.handles(4)
    with b.nested() as body:
        p, q, r, s = b.handles(4)
        body.results = [flag, q, r, p, s]
    results = b.emit_all(ops.while_, flag, u, v, w, kept, regions=[body])
    aliases = Aliases(b.region)
    assert [aliases.of(x) for x in results] == [{u, v, w}] * 3 + [{kept}]


def test_what_makes_two_handles_one_resource():
    b = Sketch()
    named, twin = b.variable("v"), b.variable("v")
    others = [b.variable("w"), b.variable("v", "other"), b.variable(), b.variable(), *b.handles(2)]
    b.device = "gpu:0"
    others.append(b.variable("v"))
    unknown = b.emit(MYSTERY)
    aliases = Aliases(b.region)
    assert aliases.of(named) == aliases.of(twin)
    assert len(union(map(aliases.of, [named, *others]))) == 1 + len(others)
    assert aliases.of(unknown) == ANYTHING


def test_each_call_makes_its_own_anonymous_resource():
    f, b = Sketch(), Sketch()
    make = f.function(f.variable(), f.variable("shared"))
    first, second = b.call(make, results=2), b.call(make, results=2)
    of = Aliases(b.region).of
    assert of(first[0]).isdisjoint(of(second[0])) and of(first[1]) == of(second[1])


def test_recursion_hides_results_but_not_effects():
    f, g, b = Sketch(), Sketch(), Sketch()
    ping, pong = Function(f.region), Function(g.region)
    f.function(*f.call(pong, *f.handles(2)[::-1], results=1))
    first, second = g.handles(2)
    g.write("w", first)
    g.function(*g.call(ping, second, first, results=1))
    u, v = b.handles(2)
    (result,) = b.call(ping, u, v, results=1)
    effects = Effects(b.region)
    assert [set(component) for component in effects.aliases.components] == [{ping, pong}]
    assert effects.aliases.of(result) == ANYTHING
    assert effects.of(result.op) == (set(), {v})


def test_only_direct_predecessors_are_listed():
    b = Sketch()
    u, v = b.handles(2)
    b.write("W1", u), b.read("R1", u), b.read("R2", u), b.write("W2", u), b.write("W3", v)
    b.origin = "U"
    b.emit_all(OPAQUE)
    b.read("R3", v)
    assert b.order() == {
        "W1": [],
        "R1": ["W1"],
        "R2": ["W1"],
        "W2": ["R1", "R2"],
        "W3": [],
        "U": ["W2", "W3"],
        "R3": ["U"],
    }


def test_calls_and_regions_carry_their_contents():
    f, b = Sketch(), Sketch()
    f.write("inner", f.handles(2)[1])
    u, v = b.handles(2)
    b.origin = "call"
    b.call(f.function(), u, v)
    b.read("Ru", u)
    with b.nested() as then:
        b.read("inner", v)
    b.origin = "if"
    b.cond(b.parameter(FLAG), then, Region())
    assert b.order() == {"call": [], "Ru": [], "if": ["call"]}


@pytest.mark.parametrize("seed", range(20))
def test_the_order_is_the_transitive_reduction_of_all_conflicts(seed):
    rng, b = random.Random(seed), Sketch()
    u, v, w = b.handles(3)
    choices = [(u, "u"), (v, "v"), (w, "w"), (b.either(u, v), "uv"), (b.emit(MYSTERY), "uvw")]
    steps = [(*rng.choice(choices), rng.random() < 0.4) for _ in range(25)]
    ancestors, expected = [], {}
    for at, (handle, touched, writes) in enumerate(steps):
        (b.write if writes else b.read)(str(at), handle)
        before = {i for i in range(at) if set(steps[i][1]) & set(touched) and writes | steps[i][2]}
        indirect = set().union(*(ancestors[i] for i in before))
        ancestors.append(before | indirect)
        expected[str(at)] = [str(i) for i in sorted(before - indirect)]
    assert b.order() == expected


def clusters(b, *results):
    b.region.results = list(results)
    form_clusters(b.region, lambda op: True)
    bodies = [op.regions[0] for op in b.region.ops if op.kind is cluster]
    return sorted("".join(op.origin for op in body.ops if op.operands) for body in bodies)


@pytest.mark.parametrize(("same", "expected"), [(True, ["aw", "rs"]), (False, ["awrs"])])
def test_only_a_dependent_read_leaves_the_cluster_of_a_write(same, expected):
    b = Sketch()
    u, v = b.handles(2)
    before = b.read("a", u)
    b.write("w", u, before)
    later = b.read("r", u if same else v)
    b.origin = "s"
    assert clusters(b, b.add(before, later)) == expected


def test_state_is_threaded_through_a_scan():
    b = Sketch()
    total = b.variable("total")

    def body(step, doubled):
        # A second handle to the same resource.
        b.write("w", b.variable("total"), b.add(b.read("r", total), doubled))
        return [b.mul(doubled, 2), b.read("r", total)]

    b.region.results = list(b.scan(3, [b.constant(1, F32)], body))
    written = thread_state(b.region, lambda handle: b.parameter(TensorType(F32, ())))
    b.region.results += written.values()
    remove_dead_ops(b.region)
    verify(Module(b.region, ["total"], ["doubled", "rows", "total_next"]))
    assert not any(op.effect for op in b.region.ops)
    results = Interpreter().call(b.region, [np.array(10, F32)])
    assert [x.tolist() for x in results] == [8, [11, 13, 17], 17]


def test_a_handle_that_is_chosen_at_run_time_is_refused():
    b = Sketch()
    b.read("the read", b.either(b.variable(), b.variable()))
    with pytest.raises(KilnError, match="the read: which variable"):
        thread_state(b.region, None)
