"""Indexing and the array API's functions against NumPy: eager, and traced for named sizes."""

import itertools
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorkiln as tk
import tensorkiln.array as xp

X = np.random.default_rng(0).standard_normal((3, 4, 5)).astype(np.float32)
EDGES = np.array([0, -0.0, 1, -2.5, np.inf, -np.inf, np.nan, 1e-45, 3e38, -1e-30], np.float32)


def ways(function, x, native=False):
    named = {"x": tuple(f"n{axis}" for axis in range(x.ndim))}
    yield function(xp.asarray(x))
    yield tk.function(function, shapes=named, backend="cpu" if native else "reference")(x)


def random_key(rng):
    choices = [
        lambda: rng.randrange(-3, 3),
        lambda: slice(rng.choice([None, 1, -2]), rng.choice([None, 2, 9]), rng.choice([1, 2, -1])),
        lambda: slice(None),
        lambda: None,
        lambda: ...,
        lambda: [rng.randrange(-3, 3) for _ in range(rng.choice([0, 1, 2, 2]))],
        lambda: np.array([[0], [2], [-1]], rng.choice([np.int8, np.int64])),
        lambda: np.array(1),
        lambda: X[tuple(rng.sample([0, np.s_[:], np.s_[:]], 3))] > 0,
        lambda: X[tuple(rng.sample([0, 0, np.s_[:]], 3))] > 0,
        lambda: rng.random() < 0.8,
    ]
    return tuple(rng.choice(choices)() for _ in range(rng.randint(0, 4)))


@pytest.mark.parametrize("seed", range(4))
def test_any_key_selects_and_updates_what_numpy_does(seed):
    rng, valid = random.Random(seed), 0
    for key in (random_key(rng) for _ in range(100)):
        try:
            selected = X[key]
        except IndexError:
            with pytest.raises(tk.KilnError):
                xp.asarray(X)[key]
            continue
        valid += 1
        new = np.arange(selected.size, dtype=np.float32).reshape(selected.shape)
        replaced, added = X.copy(), X.copy()
        replaced[key] = new
        np.add.at(added, key, 2)

        def function(x, key=key, new=new):
            return x[key], x.at[key].set(new), x.at[key].add(2)

        for found in ways(function, X):
            for ours, expected in zip(found, (selected, replaced, added), strict=True):
                assert_array_equal(np.asarray(ours), expected, strict=True, err_msg=str(key))
    assert valid > 40


EXPRESSIONS = [
    "x[x > 0]",
    "x[xp.argmax(x[:, 0, 0]), :, xp.argsort(x[0, 0])]",
    "x[:, xp.argmax(x[0, :, 0]) :]",
    "xp.arange(xp.argmax(x[0, 0]) + 2)",
    "xp.asarray([x[0, 0], x[1, 1]])",
    "xp.positive(x) + xp.real(x) + xp.imag(x) + xp.conj(x)",
    "xp.linspace(0, 1, x.shape[2], dtype=xp.float32)",
    "xp.linspace(3, -1, 4, endpoint=False, dtype=xp.float64)",
    "xp.linspace(2, 5, 1, dtype=xp.float32)",
    "xp.linspace(x[0, 0], x[0], 5, dtype=xp.float32)",
    "xp.linspace(-5, 5, x.shape[2], dtype=xp.int32)",
    "xp.roll(x.transpose(np.array([2, 0, 1])), np.array([1, 2]), axis=(0, 2))",
    "xp.tril([[1, 2], [3, 4]]) + xp.roll([1, 2], 1)",
    "xp.argsort(x > 0, stable=True) * xp.sort(x > 0)",
    "x * x.shape[0] ** -1 + 2 ** -x.shape[1] + (x.shape[0] == 3.0) + (x.shape[1] > 4.5)",
    "xp.stack(xp.meshgrid(x[0, 0], x[1, :, 0], x[:, 0, 0]))",
    "xp.stack(xp.meshgrid(x[0, 0], x[1, :, 0], indexing='ij'))",
    "xp.zeros(xp.broadcast_shapes(x.shape[1:], (2, 1, 1), ()), dtype=xp.int8)",
    "xp.diff(x, n=2, axis=1, prepend=x[:, :1], append=x[0, 0, 0])",
    "xp.diff(x > 0)",
    "xp.tensordot(x, x, axes=([2, 0], [2, 0]))",
    "xp.tensordot(x, x[0])",
    "xp.tensordot(x[0, 0], x[0], axes=0)",
    "xp.tensordot(x, x, axes=np.array([[2, 0], [2, 0]]))",
    "xp.vecdot(x, x[0], axis=-2)",
    "xp.stack(xp.broadcast_arrays(x, x[0]) + xp.broadcast_arrays() + (x,))",
    "xp.stack(xp.nonzero(x > 0))",
    "xp.count_nonzero(xp.round(x), axis=(0, 2), keepdims=True)",
    "xp.searchsorted(xp.sort(xp.round(x[0, 0])), xp.round(x))",
    "xp.searchsorted(x[0, 0], x, side='right', sorter=xp.argsort(x[0, 0]))",
    "xp.searchsorted(x[0, 0, :0], x)",
    "xp.isin(xp.round(x), xp.round(x[0, :2, :2]))",
    "xp.isin(x > 0, x[0, 0, :1] > 0, invert=True)",
    "xp.repeat(x, [2, 0, 1], axis=0)",
    "xp.repeat(x, xp.argsort(x[0, 0]), axis=2)",
    "xp.concat([xp.reshape(part, (-1,)) for part in xp.unique_all(xp.argmax(x, axis=2))])",
    "xp.unique_counts(xp.round(x)).counts",
    "xp.unique_inverse(x > 0).inverse_indices",
    "xp.sort(xp.unique_values(xp.floor(x)))",
    "x.transpose(1, 0, 2).reshape(-1, 5).max(0) + x.sum() + x.std(ddof=1) + x.T.mean((0, 2))[1]",
    "np.exp(x) + np.float32(2) * np.maximum(x, 0) + np.sum(x, axis=0) + np.abs(x) ** 2",
    "x.swapaxes(0, -1)[:1].squeeze().flatten() + x[:, :, :1].squeeze(2).flatten()",
    "((x > 0) * (x < 1) + (x < -1)) > xp.minimum(x > 0.5, xp.abs(x < 2))",
    "xp.pad(x, 1) + xp.pad(x, (2, 0), constant_values=3) + xp.ones_like([1, 2])[0].astype('f')",
    "xp.tile(x, 2)",
    "xp.einsum('abc,dbc->ad', x, x) + xp.einsum('...ii', x[:, :2, :2])",
    "xp.linalg.cross(x, x[:, :1, ::-1], axis=-3)",
    "xp.linalg.diagonal(x, offset=2) + xp.linalg.diagonal(x, offset=-1)",
    "xp.linalg.trace(x) + xp.linalg.trace(x, offset=9)",
    "xp.linalg.outer(x[0, 0], x[:, 0, 0])",
    "xp.linalg.vector_norm(x, axis=(0, 2), keepdims=True)",
    "xp.stack([xp.linalg.vector_norm(x, axis=1, ord=p) for p in (0, 1, 3, -1, xp.inf, -xp.inf)])",
    "xp.stack([xp.linalg.matrix_norm(x, ord=p) for p in ('fro', 1, -1, xp.inf, -xp.inf)])",
    "xp.linalg.matrix_norm(x, ord=1, keepdims=True)",
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_functions_agree_with_numpy(expression):
    def function(space):
        return eval(f"lambda x: {expression}", {"xp": space, "np": np})

    expected = np.asarray(function(np)(X))
    for found in ways(function(xp), X, native="search" in expression or "isin" in expression):
        assert_allclose(np.asarray(found), expected, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", ["atan2", "copysign", "hypot", "nextafter"])
def test_functions_of_two_floats_at_their_edges(name):
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(EDGES[:, None], EDGES)
    for found in ways(lambda x: getattr(xp, name)(x[:, None], x), EDGES, native=True):
        assert_allclose(found, expected, rtol=0 if name == "nextafter" else 1e-6)
        numbers = ~np.isnan(expected)
        assert_array_equal(xp.signbit(found)[numbers], np.signbit(expected[numbers]))


@pytest.mark.parametrize("name", ["remainder", "floor_divide"])
def test_floor_division_gives_zeros_their_signs(name):
    values = np.float32([0, -0.0, 1, -1, 2, -2, 0.5, np.inf, -np.inf])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(values[:, None], values)
    for found in ways(lambda x: getattr(xp, name)(x[:, None], x), values, native=True):
        assert_array_equal(found, expected)
        zeros = expected == 0
        assert_array_equal(np.signbit(found.numpy()[zeros]), np.signbit(expected[zeros]))


def test_half_floats_overflow_only_if_the_result_does():
    assert xp.std(np.float16([0, 1000])).item() == 500
    assert xp.vecdot(np.float16([300, 300, 1]), np.float16([300, -300, 1])).item() == 1


def test_arange_counts_as_python_does():
    assert xp.arange(np.uint8(200), np.uint8(100), -50).tolist() == [200, 150]
    assert xp.arange(2**63 - 1, 2**63 + 1, dtype=xp.uint64).tolist() == [2**63 - 1, 2**63]


def test_nans_are_distinct_and_sort_last():
    x = np.array([np.nan, 1, np.inf, np.nan, 1], np.float32)
    values, counts = xp.unique_counts(x)
    assert_array_equal([values, counts], [[1, np.inf, np.nan, np.nan], [2, 1, 1, 1]])
    assert_array_equal(xp.searchsorted(np.sort(x), x), np.searchsorted(np.sort(x), x))


def test_dtype_functions():
    whole = [np.int8, np.uint8, np.int32, np.uint32, np.int64]
    for group in (whole, [np.float32, np.float64]):
        for a, b in itertools.product(group, group):
            assert xp.result_type(a, xp.zeros(1, dtype=b), 1) == np.result_type(a, b)
            assert xp.can_cast(a, b) == np.can_cast(a, b)
    kinds = ["bool", "integral", "unsigned integer", "real floating", ("numeric", "bool"), np.int8]
    for dtype, kind in itertools.product([*whole, np.bool, np.float16], kinds):
        assert xp.isdtype(dtype, kind) == np.isdtype(dtype, kind)
    assert xp.finfo(xp.ones(1)).eps == 2**-23 and xp.iinfo(xp.arange(1)).bits == 64
    assert xp.__array_namespace_info__().dtypes(kind="bool") == {"bool": np.bool}
    assert xp.exp(np.ones(2)).dtype == np.float64


def test_eager_tensors_meet_numpy_and_python():
    x = xp.asarray(X)
    assert_array_equal([xp.from_dlpack(X), np.from_dlpack(x), x.numpy()], [X] * 3)
    assert isinstance(X - x, xp.Tensor) and isinstance(np.cbrt(x), np.ndarray)
    assert np.allclose(x, X) and np.abs(x - X).max() == 0
    assert f"{x[0, 0, 0]:.2f} {xp.arange(2)}" == "0.13 Tensor([0, 1], dtype=int64)"
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(x, copy=False)[0] = 0
    with pytest.raises(tk.KilnError, match=r"at\[index\].set"):
        x[0] = 0
    with pytest.raises(tk.KilnError, match="cannot hold float32"):
        xp.arange(3).at[0].set(0.5)


@pytest.mark.parametrize(
    "expression",
    [
        "pixels - np.array([124, 116, 104])",
        "pixels * np.int32(3)",
        "pixels - [124, 116, 104]",
        "pixels + 100",
        "pixels.astype('float16') * np.float32([1e5, 1, 2])",
        "(pixels < 256) & (pixels != -1) & ~(pixels >= 2**70)",
        "xp.clip(pixels, -5, 300)",
        "xp.asarray([2**64 - 1, 1], dtype=xp.uint64) - pixels[1]",
        "xp.asarray([2**63 - 1, -(2**63)]) < 2**63",
        "xp.asarray([2**63 - 1, -1, 5])[:, None] < np.uint64([2**63, 2**63 - 1, 0])",
        "xp.asarray([2**53 + 1, -1, 5]) == np.uint64([2**53, 2**64 - 1, 5])",
        "pixels < pixels.shape[0] * 80 + 16",
    ],
)
def test_numpys_integers_and_narrow_floats_promote_as_in_numpy(expression):
    pixels = np.uint8([200, 3, 255])
    expected = eval(f"lambda pixels: {expression}", {"xp": np, "np": np})(pixels)
    for found in ways(eval(f"lambda x: (lambda pixels: {expression})(x)"), pixels):
        assert_array_equal(np.asarray(found), expected, strict=True)


def test_numpys_float64_yields_to_a_tensor():
    pixels, means = xp.asarray(np.uint8([200, 3])), np.array([0.5, 0.25])
    assert {x.dtype.name for x in (pixels - means, pixels / 255 * means[0])} == {"float32"}
    assert xp.clip(pixels, xp.asarray([4, 4]), 100).dtype == np.uint8


def test_what_cannot_be_a_tensor_equals_none():
    x = xp.arange(3)
    assert None not in [x, x] and x != "x"
    assert 2 in x and 3 not in x


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: xp.reshape(x, (7, -1)), r"to \[7, -1\]: the sizes must multiply to 60"),
        (lambda x: xp.concat([x, x[:, 1:]]), "same sizes but on axis 0: reshape, pad or"),
        (lambda x: xp.stack([x, x[0]]), r"float32\[4, 5\] cannot be joined.*same shape"),
        (lambda x: xp.concat([]), "at least one"),
        (lambda x: xp.squeeze(x, 1), "not of size 1: index or reduce"),
        (lambda x: xp.argmax(x[:0]), "is empty"),
        (lambda x: xp.max(x[:, :0], axis=1), "is empty"),
        (lambda x: xp.pad(x, [(1, 1)] * 2), "for each axis"),
        (lambda x: x.astype("uint8") + 300, "300 is out of range for uint8.*astype"),
        (lambda x: xp.linalg.matrix_norm(x, ord=2), "singular values"),
        (lambda x: x.astype("int32") ** -1, "no negative power: write -1.0"),
        (lambda x: x[: x.shape[0] / 2], "an integer, not 1.5"),
        (lambda x: xp.eye(-1), "-1 is negative"),
        (lambda x: xp.arange(0, 3, 0), "other than zero"),
        (lambda x: xp.moveaxis(x, (0, 1), 0), "a destination for each"),
        (lambda x: xp.asarray([1j], dtype=x.dtype), "cannot hold complex"),
        (lambda x: xp.Tensor([1, 2]), "asarray"),
        (lambda x: x + [[1], [1, 2]], "differ in length"),  # noqa: RUF005
        (lambda x: x.at[0][1].set(0), r"write x.at\[i, j\]"),
        (lambda x: xp.permute_dims(x, None), "an integer, not None"),
        (lambda x: xp.repeat(x, [1.5, 1, 1], axis=0), "integers, not float32"),
        (lambda x: xp.arange(xp.inf), "must be finite"),
        (lambda x: xp.tensordot(x, x, axes=-1), "axes is a count"),
        (lambda x: xp.linalg.matrix_norm(x, ord=None), "'fro', 1 or inf, not None"),
        (lambda x: x[x > 0].shape[0] % 0, "divided by zero"),
    ],
)
def test_mistakes_name_the_line_and_the_way_out(mistake, message):
    with pytest.raises(tk.KilnError, match=r"test_tensors.py:\d+: .*" + message):
        tk.function(mistake)(X)


def test_numpys_names_lead_to_the_standards():
    with pytest.raises(AttributeError, match="did you mean permute_dims"):
        xp.transpose  # noqa: B018


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_logarithm_of_a_power_of_the_base_is_whole(dtype):
    twos, tens = np.arange(-120, 120), np.arange(11)
    x = np.concatenate([2.0**twos, 10.0**tens]).astype(dtype)

    def exponents(x):
        return xp.concat([xp.log2(x[: twos.size]), xp.log10(x[twos.size :])])

    for found in ways(exponents, x, native=True):
        assert_array_equal(found, [*twos, *tens])


def test_narrow_integers_do_not_wrap_unseen():
    pixels = np.uint8([1, 2, 100])
    expected = np.logaddexp(pixels[:, None], pixels, dtype=np.float32)
    assert_allclose(xp.logaddexp(pixels[:, None], pixels), expected, rtol=1e-6)
    assert xp.clip(pixels, xp.asarray([256, 0, 300]), None).tolist() == [255, 2, 255]
    scaled = tk.function(lambda x: x * x.shape[0], shapes={"x": ("n",)}, backend="reference")
    assert_array_equal(scaled(pixels), pixels * 3)
    with pytest.raises(tk.KilnError, match="n is out of range for uint8"):
        scaled(np.resize(pixels, 256))
