"""Edges of the ops in `formats/common`, against TensorFlow."""

import numpy as np
import pytest
from tensorflow_support import check, ints, raw, tf

import tensorkiln as tk


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_the_angle_of_two_zeros_has_a_sign(backend):
    y, x = np.float32([[0, -0.0, 0, -0.0], [0, 0, -0.0, -0.0]])
    check(lambda y, x: 1 / tf.atan2(y, x), y, x, backend=backend)


def test_the_mean_of_uint64_is_unsigned():
    check(lambda x: tf.reduce_mean(x), np.uint64([2**63, 2**62, 5]))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_range_refuses_a_step_of_zero_when_it_runs(backend):
    def numbers(step):
        return raw.Range(start=7, limit=0, delta=step)

    program = check(numbers, ints(-2), backend=backend)
    with pytest.raises(tk.KilnError, match="step is zero"):
        program(ints(0))
