import dataclasses
import math

import numpy as np
import pytest
from native_support import TARGETS, module_of, native, tensor

from tensorkiln import ops
from tensorkiln.errors import RunError, ShapeError
from tensorkiln.interpret import Interpreter
from tensorkiln.ir.types import BF16, BOOL, DTYPES, F16, F32, FLOATS

PRIMITIVES = [
    kind
    for kind in ops.KINDS.values()
    if kind.elementwise and kind.evaluate and kind not in (ops.cast, ops.bitcast, ops.select)
]
EDGES = [
    *(0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 3, 7, 100, -100, 1e-40, 1e-8, 6e-8, 65519, 65520),
    *(255.9, 256, -129, 3e9, -3e9, 1e19, 1e30, -1e30, np.inf, -np.inf, np.nan),
]
PLAIN_X86 = dataclasses.replace(TARGETS["neon"], cpu="x86-64", features="", registers=16)


def edge_values(dtype):
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            return np.array(EDGES).astype(dtype)
    if dtype == BOOL:
        return np.array([False, True])
    limits = np.iinfo(dtype)
    numbers = [0, 1, 2, 3, 7, 8, 31, 64, 100, -1, -2, -7, limits.min, limits.max, limits.max - 1]
    return np.array([n for n in numbers if n >= limits.min], dtype)


def applied(b, kind, x, y):
    for operands in ([x], [x, y]):
        try:
            if kind in (ops.div, ops.rem) and x.dtype.kind in "iu":
                operands[-1] = b.select(b.equal(y, 0), 1, y)
            return b.emit(kind, *operands)
        except ShapeError:
            continue
    return None


@pytest.mark.parametrize(
    "name", ["float32", "float64", "int8", "int64", "uint16", "uint64", "bool"]
)
def test_every_primitive_on_every_pair_of_edge_values(target, name):
    dtype = DTYPES[name]
    x, y = (part.ravel() for part in np.meshgrid(edge_values(dtype), edge_values(dtype)))

    def build(b, x, y):
        return [r for kind in PRIMITIVES if (r := applied(b, kind, x, y)) is not None]

    program = native(build, *[tensor(len(x), dtype=dtype)] * 2, target=target, lowered=False)
    results = program.module.body.results
    expected = Interpreter().call(program.module.body, [x, y])
    for value, got, wanted in zip(results, program(x, y), expected, strict=True):
        if wanted.dtype in FLOATS:
            rtol = 8 * np.finfo(dtype).eps
            np.testing.assert_allclose(got, wanted, rtol, 2e-38, err_msg=value.op.kind.name)
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=value.op.kind.name)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("name", sorted(DTYPES))
def test_every_cast(name, portable):
    target = TARGETS["avx2"]
    if portable and target.architecture == "x86_64":
        target = PLAIN_X86
    x = edge_values(DTYPES[name])

    def build(b, x):
        return [b.cast(x, dtype) for dtype in DTYPES.values()]

    program = native(build, tensor(len(x), dtype=x.dtype), target=target, lowered=False)
    for got, wanted in zip(program(x), Interpreter().call(program.module.body, [x]), strict=True):
        as_numbers = np.float64 if wanted.dtype in FLOATS else wanted.dtype
        np.testing.assert_array_equal(
            got.astype(as_numbers), wanted.astype(as_numbers), str(wanted.dtype)
        )


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_sixteen_bit_floats_round_as_numpy_does(dtype):
    target = PLAIN_X86 if TARGETS["neon"].architecture == "x86_64" else "neon"
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    singles = np.random.default_rng(0).integers(0, 2**20, 2**16, np.uint32) << 12
    program = native(
        lambda b, x, y: [b.cast(x, F32), b.cast(y, dtype)],
        tensor(2**16, dtype=dtype),
        tensor(2**16),
        target=target,
    )
    with np.errstate(all="ignore"):
        wide, narrow = program(every, singles.view(F32))
        np.testing.assert_array_equal(wide, every.astype(F32))
        np.testing.assert_array_equal(
            narrow.astype(F32), singles.view(F32).astype(dtype).astype(F32)
        )


# The largest error, in units of the last place, that docs/architecture.md states.
FUNCTIONS = [
    (ops.exp, np.exp, (-100, 88), 1.5),
    (ops.log, np.log, (1e-30, 4), 1.5),
    (ops.tanh, np.tanh, (-10, 10), 6),
    (ops.erf, np.vectorize(math.erf), (-5, 5), 7),
    (ops.logistic, lambda x: 1 / (1 + np.exp(-x)), (-87, 20), 5),
    (ops.sin, np.sin, (-3000, 3000), 2.5),
    (ops.cos, np.cos, (-3000, 3000), 2.5),
]


@pytest.mark.parametrize(
    ("kind", "exact", "span", "ulps"), FUNCTIONS, ids=[f[0].name for f in FUNCTIONS]
)
def test_error_of_polynomials(kind, exact, span, ulps):
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(*span, 100_000), rng.uniform(*span, 20_000) * 1e-3]).astype(F32)
    (got,) = native(lambda b, x: b.emit(kind, x), tensor(len(x)))(x)
    wanted = exact(x.astype(np.float64))
    assert (np.abs(got - wanted) / np.spacing(np.abs(wanted).astype(F32))).max() <= ulps


def test_integer_division_by_zero_is_an_error(target):
    program = native(lambda b, x, y: b.div(x, y), *[tensor("n", dtype="int32")] * 2, target=target)
    x = np.arange(1, 38, dtype=np.int32)
    program.check(x, x)
    with pytest.raises(RunError, match="division by zero"):
        program(x, x % 37)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_sixteen_bit_floats_are_computed_in_float32(dtype):
    def build(b, x):
        return b.sub(
            b.softmax(b.matmul(x, b.swap_axes(x, 0, 1)), [1]),
            b.cast(b.less(b.mean(x, [0, 1]), 9), dtype),
        )

    assert module_of(build, tensor(9, 5, dtype=dtype)).outputs[0].dtype == dtype
    native(build, tensor(9, 5, dtype=dtype)).check(tolerance=3e-2)


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_is_accurate_in_its_tails(approximate):
    x = np.concatenate([np.linspace(-20, 20, 40_001), EDGES]).astype(F32)
    (got,) = native(lambda b, x: b.emit(ops.gelu, x, approximate=approximate), tensor(len(x)))(x)
    wide = x.astype(np.float64)
    with np.errstate(all="ignore"):
        gate = np.vectorize(math.erfc)(-wide / math.sqrt(2)) / 2
        if approximate:
            gate = 1 / (1 + np.exp(-math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3)))
        np.testing.assert_allclose(got, wide * gate, rtol=3e-7, atol=1.2e-7)
        np.testing.assert_allclose(got[x > -3.5], (wide * gate)[x > -3.5], rtol=1e-4, atol=1e-37)
