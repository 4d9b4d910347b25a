"""Ops at the ends of what ONNX's specification allows: huge numbers, zeros and rare dtypes."""

import itertools

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_support import Const, assert_same, check_model, normal, op_model, run_ort, run_ours

import tensorkiln as tk
from tensorkiln.errors import UnsupportedError

NANOSECONDS = 1_700_000_000 * 10**9


def check_with_reference(model, feeds, tolerance=1e-5):
    assert_same(run_ours(model, feeds), ReferenceEvaluator(model).run(None, feeds), tolerance)


@pytest.mark.parametrize("op_type", ["LeakyRelu", "Selu", "HardSigmoid"])
def test_default_coefficients_are_float32_in_a_float64_model(op_type):
    check_with_reference(*op_model(op_type, np.array([-2, 1.5, -0.3])), tolerance=1e-14)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(("dtype", "gap"), [(np.float32, 2**24), (np.float64, 2**53)])
def test_a_huge_integer_exponent_keeps_its_parity(dtype, gap, stored):
    bases = dtype([[-1], [1], [-np.inf], [-0.0]])
    exponents = np.int64([3, gap - 1, gap, gap + 1, gap + 2, -gap - 1, 2**63 - 1])
    (found,) = run_ours(*op_model("Pow", bases, Const(exponents) if stored else exponents))
    np.testing.assert_array_equal(np.signbit(found), np.signbit(bases) & (exponents % 2 == 1))
    np.testing.assert_array_equal(np.abs(found[:2]), 1)


def test_a_written_power_keeps_that_parity(tmp_path):
    model, feeds = op_model("Pow", np.float32([-1, 1, -1]), np.int32([2**24 + 1, 2**24 + 1, 2]))
    expected = check_model(model, feeds)
    tk.save(tk.load(model), path := tmp_path / "model.onnx")
    assert_same(run_ort(path, feeds), expected)


def test_ranges_between_huge_inputs(tmp_path):
    model, _ = op_model("Range", *np.int64([0, 0, 1]))
    program = tk.compile(model, threads=1)
    tk.save(tk.load(model), path := tmp_path / "model.onnx")
    huge = [
        (NANOSECONDS, NANOSECONDS + 35 * 10**8, 10**9),
        (-NANOSECONDS, -NANOSECONDS - 4, -1),
        (-(2**63), 2**63 - 1, 2**62),
        (2**63 - 1, -(2**63), 1),
    ]
    for bounds in [*huge, *itertools.product([-7, 0, 2, 5], [-6, -1, 2, 7], [-3, -1, 1, 4])]:
        feeds = {f"in{i}": np.array(bound, np.int64) for i, bound in enumerate(bounds)}
        assert program(*feeds.values()).tolist() == list(range(*bounds))
        if bounds in huge:
            assert run_ort(path, feeds)[0].tolist() == list(range(*bounds))


@pytest.mark.parametrize(("start", "delta"), [(NANOSECONDS - 3, 1), (0, 10**17)])
def test_a_range_to_a_huge_input(start, delta):
    (found,) = run_ours(*op_model("Range", Const(start), np.int64(NANOSECONDS), Const(delta)))
    assert found.tolist() == list(range(start, NANOSECONDS, delta))


def test_a_scattered_mean_does_not_overflow():
    x, updates = np.array([1e308, 5e-324, 1e308]), np.array([1e308, 1e308, -np.inf])
    model, feeds = op_model(
        "ScatterElements", x, np.int64([0, 2, 2]), updates, reduction="mean", opset=29
    )
    assert run_ours(model, feeds)[0].tolist() == [1e308, 5e-324, -np.inf]


def test_flex_attention_takes_a_scale_of_zero_as_it_is():
    q, kv = normal(1, 2, 3, 4), normal(1, 2, 5, 4)
    check_with_reference(*op_model("FlexAttention", q, kv, kv, scale=0.0, domain="ai.onnx.preview"))


def test_overlapping_blocks_of_bools_do_not_cancel():
    model, feeds = op_model("Col2Im", np.ones((1, 4, 4), bool), Const([3, 3]), Const([2, 2]))
    assert tk.compile(model, threads=1)(*feeds.values()).all()


def test_bools_are_not_interpolated():
    with pytest.raises(UnsupportedError, match="bools have no linear interpolation"):
        run_ours(*op_model("Resize", normal(4) > 0, None, Const([2.0]), mode="linear"))


def test_a_crop_is_written_with_sizes_on_which_all_readers_agree(tmp_path):
    options = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"}
    roi, scales = Const([0, 0.2, 1, 0.7]), Const([1, 2.2])
    model, feeds = op_model("Resize", normal(1, 4), roi, scales, **options)
    tk.save(tk.load(model), path := tmp_path / "model.onnx")
    (node,) = onnx.load(path).graph.node
    assert [bool(name) for name in node.input] == [True, True, False, True]
    assert_same(run_ort(path, feeds), run_ort(model, feeds))
