"""The builder's broadcasting and checks, and the interpreter's regions and errors."""

import numpy as np
import pytest

from tensorkiln import ops
from tensorkiln.errors import InputError, RunError, ShapeError
from tensorkiln.interpret import Interpreter
from tensorkiln.ir import TensorType, dims
from tensorkiln.ir.traverse import copy_region, remove_dead_ops
from tensorkiln.ir.types import BOOL, F32, I8, I64
from tensorkiln.ops import resizing

N, M = dims.symbol("n"), dims.symbol("m")


def build(function, *types):
    b = ops.Builder()
    results = function(b, *(b.parameter(TensorType(*type)) for type in types))
    b.region.results = list(results) if isinstance(results, (list, tuple)) else [results]
    remove_dead_ops(b.region)
    region = copy_region(b.region, {})
    return lambda *arrays: [x.tolist() for x in Interpreter().call(region, list(arrays))]


def test_sizes_that_cannot_match_fail_at_once():
    with pytest.raises(ShapeError, match="does not broadcast"):
        build(ops.Builder.add, (F32, (N + 3,)), (F32, (2,)))


def test_sizes_that_may_match_are_checked_when_run():
    run = build(ops.Builder.add, (I64, (2, N)), (I64, (M,)))
    assert run(np.ones((2, 2), I64), np.arange(2)) == [[[1, 2], [1, 2]]]
    with pytest.raises(InputError, match="m = 3, n = 2"):
        run(np.ones((2, 2), I64), np.arange(3))


def test_data_that_makes_an_op_fail():
    gather = build(lambda b, x, i: b.gather(x, i, 0), (I64, (N,)), (I64, ()))
    assert gather(np.arange(3), np.array(-3)) == [0]
    with pytest.raises(RunError, match="index 3 is out of range for an axis of size 3"):
        gather(np.arange(3), np.array(3))
    divide = build(ops.Builder.div, (I64, ()), (I64, ()))
    assert divide(np.array(-7), np.array(2)) == [-3]
    with pytest.raises(RunError, match="division by zero"):
        divide(np.array(1), np.array(0))


def test_floats_saturate_into_integers():
    run = build(lambda b, x: b.cast(x, I8), (F32, (N,)))
    assert run(np.float32([-1.9, 300, -np.inf, np.nan])) == [[-1, 127, -128, 0]]


def test_resizing_an_empty_batch():
    def doubled(b, x):
        axes = [resizing.Axis(0), resizing.Axis(6)]
        return b.from_sizes(resizing.resized(b, x, axes, resizing.Method()).shape)

    assert build(doubled, (F32, (0, 3)))(np.zeros((0, 3), F32)) == [[0, 6]]


def test_a_scan_of_any_length():
    def totals(b, x):
        def body(step, total):
            total = b.add(total, b.gather(x, step, 0))
            return total, total

        return b.scan(N, [b.constant(0, I64)], body)

    run = build(totals, (I64, (N,)))
    assert run(np.array([1, 2, 4])) == [7, [1, 3, 7]]
    assert run(np.arange(0)) == [0, []]


def test_a_size_that_differs_between_branches_is_bound_after_them():
    def pick(b, flag, x):
        with b.nested() as then:
            then.results = [b.concat([x, x], 0)]
        with b.nested() as otherwise:
            otherwise.results = [x]
        return b.iota(b.cond(flag, then, otherwise)[0].shape[0])

    run = build(pick, (BOOL, ()), (I64, (N,)))
    assert run(np.array(True), np.arange(2)) == [[0, 1, 2, 3]]
    assert run(np.array(False), np.arange(2)) == [[0, 1]]


def test_a_scan_of_no_steps_still_refuses_rows_that_cannot_exist():
    def pooled(b, steps, x):
        def body(step):
            return [b.reduce_window("sum", x, [3], [1], [1], [(0, 0)])]

        return b.scan(steps.shape[0], [], body)

    run = build(pooled, (I64, (N,)), (I64, (M,)))
    assert run(np.arange(0), np.arange(4)) == [[]]
    with pytest.raises(InputError, match="negative size"):
        run(np.arange(0), np.arange(1))
