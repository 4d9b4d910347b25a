"""`tensorkiln.array` against NumPy, on fixed and on symbolic sizes."""

import itertools

import numpy as np
import pytest
from onnx_support import assert_same, normal

import tensorkiln.array as xp
from tensorkiln import KilnError, ops
from tensorkiln.interpret import Interpreter
from tensorkiln.ir import Module, TensorType, dims
from tensorkiln.ir.verify import verify
from tensorkiln.tracing.context import tracing
from tensorkiln.tracing.operands import value_of

X = normal(3, 4, 5)
WHOLE = (X * 9).astype(np.int32)


def traced(function, array, symbolic):
    b = ops.Builder()
    shape = tuple(dims.symbol(f"n{at}") if symbolic else n for at, n in enumerate(array.shape))
    with tracing(b):
        x = xp.Tensor(b.parameter(TensorType(array.dtype, shape)))
        b.region.results = [value_of(function(x))]
    verify(Module(b.region, ["x"], ["y"]))
    return lambda array: Interpreter().call(b.region, [array])


def check(expression, array, symbolic):
    def function(space):
        return eval(f"lambda x: {expression}", {"xp": space})

    with np.errstate(all="ignore"):
        expected = np.asarray(function(np)(array))
    assert_same(traced(function(xp), array, symbolic)(array), [expected])


UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh exp expm1 floor isfinite isinf isnan
    log log1p log2 log10 logical_not negative reciprocal round sign sin sinh sqrt square tan tanh
    trunc""".split()  # noqa: SIM905
BINARY = """add subtract multiply divide floor_divide remainder pow equal not_equal less less_equal
    greater greater_equal maximum minimum logaddexp logical_and logical_or
    logical_xor""".split()  # noqa: SIM905
REDUCTIONS = ["sum", "prod", "max", "min", "mean", "var", "std", "any", "all", "argmax", "argmin"]
SPECIAL = np.array([0, -0.5, 1, 2.5, -3.25, np.inf, -np.inf, np.nan], np.float32)


@pytest.mark.parametrize("name", UNARY)
def test_unary(name):
    check(f"xp.{name}(x)", SPECIAL, symbolic=True)


@pytest.mark.parametrize("name", BINARY)
def test_binary(name):
    check(f"xp.{name}(x[:, None], x)", SPECIAL, symbolic=True)


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize("options", ["", "axis=-2", "keepdims=True", "axis=0, keepdims=True"])
def test_reductions(name, options):
    check(f"xp.{name}(x, {options})", X, symbolic=True)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    "expression",
    [
        "2 - x / 3 + -x * abs(x) ** 2",
        "(1 / x >= x) | ~(x < 0) & (x != 1) ^ (0 == x)",
        "x @ x.mT",
        "x[0, 0] @ x[1].T",
        "x * xp.asarray([1, 2], dtype=xp.float32)[0] / x.shape[1]",
        "x[1, ..., None, -2]",
        "x[x.shape[0] - 1, : x.shape[1] // 2]",
        "xp.where(x > 0, x, 0.5)",
        "xp.clip(x, -0.5, None) + xp.clip(x, max=x[0])",
        "xp.var(x, axis=(0, 2), correction=1)",
        "xp.sum(x > 0, axis=())",
        "xp.cumulative_sum(x, axis=1, include_initial=True)",
        "xp.cumulative_prod(x[0, 0])",
        "xp.sort(x, axis=1)",
        "xp.argsort(x)",
        "xp.reshape(x, (-1, x.shape[2]))",
        "xp.permute_dims(x, (2, 0, -2))",
        "xp.moveaxis(x, (0, 1), (-1, 0))",
        "xp.matrix_transpose(x)",
        "xp.squeeze(xp.expand_dims(x, axis=-1), axis=3)",
        "xp.concat([x, x[:, :1]], axis=1)",
        "xp.concat([x, x[0]], axis=None)",
        "xp.stack([x, -x], axis=-1)",
        "xp.unstack(xp.stack([x, -x]))[1]",
        "xp.flip(x, axis=(0, 2))",
        "xp.roll(x, (1, -7), axis=(0, 2))",
        "xp.roll(x, 3)",
        "xp.repeat(x, 2, axis=1)",
        "xp.tile(x, (2, 1, 3, 2))",
        "xp.tile(x, (2,))",
        "xp.pad(x, [(0, 1), (2, 0), (1, 1)], constant_values=4)",
        "xp.broadcast_to(x[0], (2, *x.shape))",
        "xp.broadcast_arrays(x, x[0, 0])[1]",
        "xp.take(x, xp.asarray([2, -1]), axis=1)",
        "xp.take_along_axis(x, xp.argsort(x[0], axis=0)[None], axis=1)",
        "xp.tril(x, k=1) + xp.triu(x)",
        "xp.eye(x.shape[0], x.shape[1], k=1, dtype=x.dtype)",
        "xp.arange(x.shape[2], -3, -2)",
        "xp.asarray(x.shape) * x.size * x.ndim",
        "xp.zeros_like(x) + xp.ones_like(x) + xp.full_like(x, 3)",
        "xp.full(x.shape, 7) + xp.zeros(1, dtype=xp.int8) + xp.ones((), dtype=xp.int16)",
        "xp.astype(x * 9, xp.int16)",
    ],
)
def test_expressions(expression, symbolic):
    check(expression, X, symbolic)


@pytest.mark.parametrize(
    "expression",
    [
        "x // 4",
        "x // -4",
        "x % 4",
        "x % -4",
        "(x << 2) ^ (x >> 1) & ~x",
        "xp.sum(x)",
        "xp.floor(x)",
    ],
)
def test_integers(expression):
    check(expression, WHOLE, symbolic=False)


def test_slices_clamp_as_in_python():
    ends = [None, -7, -2, 0, 1, 7]
    for key in itertools.starmap(slice, itertools.product(ends, ends, [1, 2, -1, -3])):
        run = traced(lambda x, key=key: x[key], X[0, 0], symbolic=True)
        for length in (0, 1, 5):
            assert_same(run(X[0, 0, :length]), [X[0, 0, :length][key]])


def test_tensors_decide_the_dtype():
    def dtype(function, array):
        return traced(function, array, symbolic=False)(array)[0].dtype

    assert dtype(lambda x: np.ones(5) * x, X) == np.float32
    assert dtype(lambda x: x * 0.5, WHOLE) == dtype(lambda x: x / x, WHOLE) == np.float32
    assert dtype(lambda x: x + xp.astype(x, xp.float64), X) == np.float64
    assert dtype(lambda x: x + 1, X.astype(np.float16)) == np.float16
    with pytest.raises(KilnError, match="out of range for int32"):
        dtype(lambda x: x + 2**40, WHOLE)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x[0, 0, 0] > 0 else -x, "not known until run time"),
        (lambda x: x if x.shape[0] == 3 else -x, "the size n0 is not known"),
        (lambda x: np.asarray(x), "not known until run time"),
        (lambda x: x[0, 0, 0, 0], "too many indices"),
        (lambda x: x[3], "index 3 is out of range"),
        (lambda x: x[x], "array of integers or bools"),
        (lambda x: xp.sum(x, axis=3), "no axis 3"),
    ],
)
def test_mistakes_are_errors(function, message):
    with pytest.raises(KilnError, match=message):
        traced(function, X, symbolic=True)(X)
