"""Random graphs with free sizes: LiteRT on the written file agrees with the interpreter."""

import os
import random

import pytest
from pass_support import assert_close, random_inputs, run
from passes.test_random_passes import random_module
from tflite_writer.written import KERNELS, run_litert

from tensorkiln.formats.tflite.write import lower
from tensorkiln.ops import Builder
from tensorkiln.passes.order import optimize


@pytest.mark.parametrize("seed", range(int(os.environ.get("TEST_GRAPHS", "60"))))
def test_litert_agrees_with_the_interpreter(seed):
    module = random_module(random.Random(seed))
    cases = [random_inputs(module, {"n": n, "also_n": n, "m": m}) for n, m in [(5, 3), (1, 2)]]
    # LiteRT's Python runner cannot return a tensor with no elements, so each gets a rim.
    b = Builder(module.body)
    module.body.results = [b.pad(x, [(0, 1)] * x.rank) for x in module.body.results]
    wanted = [run(module, arrays) for arrays in cases]
    optimize(module)
    lowered = lower(module)
    for arrays, answers in zip(cases, wanted, strict=True):
        for kernels in KERNELS:
            feeds = dict(zip(module.input_names, arrays, strict=True))
            assert_close(run_litert(lowered, feeds, kernels), answers, 1e-4)
