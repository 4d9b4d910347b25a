"""What JAX exports gives JAX's answers. A case takes `jax`, `jax.numpy` and `jax.lax`."""

import ml_dtypes
import numpy as np
import pytest
from stablehlo.hlo_support import check, floats, ints, kinds

X = floats(4, 6)
CUBE = floats(3, 4, 5)
ODD = np.array([0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 1, -8, np.inf, -np.inf, np.nan], np.float32)
WHOLE = ints(0, 1, -1, 7, -7, 31, 32, 40, 2**31 - 1, -(2**31))
TIES = np.array([[2, np.nan, -0.0, 0, 2, -np.inf, np.nan], [1, 1, 3, 3, 0, -1, -1]], np.float32)
BRAIN = X.astype(ml_dtypes.bfloat16)
CASES = {}


def case(*arrays, **options):
    def enter(function):
        CASES[function.__name__] = function, arrays, options

    return enter


@case(ODD)
def unary(jax, jnp, lax, x):
    names = "abs ceil floor sign cbrt rsqrt sqrt exp expm1 log log1p logistic tanh sin cos tan neg"
    more = "asin acos atan sinh cosh asinh acosh atanh erf is_finite square round"
    return [getattr(lax, name)(x) for name in f"{names} {more}".split()], jnp.round(x)


@case(ODD)
def binary(jax, jnp, lax, x):
    a, b = jnp.meshgrid(x, x)
    names = "add sub mul div max min atan2 eq ne lt le gt ge rem nextafter"
    return [getattr(lax, name)(a, b) for name in names.split()], lax.clamp(-1.0, a, 2.0)


@case(np.abs(X) + 0.1, tolerance=1e-4)
def special(jax, jnp, lax, x):
    far = jnp.log(lax.erfc(x + 4))
    return far, lax.lgamma(x), lax.digamma(x), lax.erf_inv(x / 4), lax.pow(x, x), lax.bessel_i1e(x)


@case(WHOLE)
def integers(jax, jnp, lax, x):
    names = "add mul div rem shift_left shift_right_logical shift_right_arithmetic bitwise_xor lt"
    grids = [jnp.meshgrid(y, y) for y in (x, x.astype("uint32"), x.astype("int8"))]
    results = [getattr(lax, name)(*grid) for name in names.split() for grid in grids]
    return results, lax.clz(x), lax.population_count(x), ~x, jnp.divmod(x, 3), lax.clz(grids[2][0])


@case(ODD, X)
def conversions(jax, jnp, lax, odd, x):
    bytes_ = lax.bitcast_convert_type(x, "uint8")
    lossy = [lax.reduce_precision(y, e, m) for y in (odd, x * 300) for e, m in [(4, 3), (8, 7)]]
    casts = [odd.astype(dtype) for dtype in ("int8", "uint32", "bool", "float16", "bfloat16")]
    return bytes_, lax.bitcast_convert_type(bytes_, "float32"), x.view("int32"), lossy, casts


@case(X)
def narrow_constants(jax, jnp, lax, x):
    rng = np.random.default_rng(0)
    dtypes = (ml_dtypes.bfloat16, ml_dtypes.int4, ml_dtypes.float8_e4m3fn)
    weights = [rng.uniform(-7, 7, (6, n)).astype(dtype) for dtype in dtypes for n in (2, 40)]
    return [x @ lax.convert_element_type(lax.optimization_barrier(w), "float32") for w in weights]


@case(CUBE)
def movement(jax, jnp, lax, x):
    pads = [lax.pad(x, 7.0, p) for p in ([(1, 2, 0), (0, 0, 2), (-1, -2, 1)], [(-4, 3, 0)] * 3)]
    turned = lax.broadcast_in_dim(x[0], (2, 4, 3, 5), (1, 3))
    return pads, turned, x[::-1, 1:, ::2], x.T.reshape(6, 10), jnp.concatenate([x, x[:1]]), x[:0]


@case(CUBE, ints(-9, 1, 2, 9))
def dynamic_slices(jax, jnp, lax, x, at):
    options = {"allow_negative_indices": False}
    starts = [(at[0], at[1], at[3]), (at[2], 0, 0), (0, at[2], 0), (1, 9, jnp.int32(-3))]
    shapes = [(2, 2, 3), (1, 4, 5), (3, 1, 5), (1, 2, 2)]
    pairs = list(zip(starts, shapes, strict=True))
    reads = [lax.dynamic_slice(x, start, shape, **options) for start, shape in pairs]
    return reads, [lax.dynamic_update_slice(x, jnp.ones(n), i, **options) for i, n in pairs]


@case(CUBE, ints([0, -1, 7], [2, 2, -9]))
def gathers(jax, jnp, lax, x, i):
    windows = jax.vmap(lambda row, k: lax.dynamic_slice(row, (k, k), (2, 3)))(x, i[0])
    shared = jax.vmap(lambda k: lax.dynamic_slice(x, (0, k, 1), (2, 2, 4)))(i[1])
    along = [jnp.take_along_axis(x, jnp.argsort(x, axis), axis) for axis in range(3)]
    inner = jax.vmap(lambda plane, k: plane[k], (1, 0), 2)(x[:, :2], i)
    taken = jnp.take(x, i, axis=1), x[i, :, i], x[:, i, 1:3], x[i.astype("uint8")], x[1, i[0, 2]]
    return windows, shared, along, inner, taken


@case(CUBE, ints(0, 2, 2, 7, -1, -9))
def scatters(jax, jnp, lax, x, i):
    new = jnp.arange(90.0).reshape(3, 6, 5) / 50
    methods = ("add", "subtract", "multiply", "min", "max", "divide")
    rows = [getattr(x.at[:, i], method)(new + 1) for method in methods]
    distinct = ints(0, 3, 9)
    batched = jax.vmap(lambda plane, k: lax.dynamic_update_slice(plane, plane[:2, :2], (k, k)))
    numbers = lax.ScatterDimensionNumbers((1, 2, 3), (), (1, 2))
    windows = lax.scatter_add(x, i.reshape(3, 2), jnp.ones((3, 2, 2, 3)), numbers)
    others = x.at[i[0] + distinct, 1, distinct].set(5.0), x.at[i].apply(jnp.sin)
    return (
        rows,
        others,
        windows,
        batched(x, i[:3]),
        (x > 0).at[i].max(True),
        jnp.bincount(i, length=4),
    )


@case(CUBE, TIES, WHOLE)
def reductions(jax, jnp, lax, x, ties, n):
    plain = (
        x.sum((0, 2)),
        x.prod(1),
        x.max(),
        (x > 0).any(1),
        (x > -2).all(),
        x.var(1),
        x[:0].sum(0),
    )
    started = lax.reduce(x, 0.5, lax.max, (1,)), lax.reduce(n[:7], 0, lax.bitwise_xor, (0,))
    pair = lax.reduce((x, x), (0.0, 1.0), lambda a, b: (a[0] + b[0], a[1] * b[1]), (0, 2))
    places = [f(y, -1) for f in (jnp.argmax, jnp.argmin) for y in (ties, n, x > 0)]
    return plain, started, pair, places


@case(floats(2, 7, 6, 3))
def windows(jax, jnp, lax, x):
    pads = [(0, 0), (2, -1), (-1, 1), (0, 0)]
    geometry = (1, 2, 3, 1), (1, 2, 1, 1), pads, (1, 2, 1, 1), (1, 1, 2, 1)
    bodies = [(0.0, lax.add), (1.0, lax.add), (0.5, lax.max)]
    pools = [lax.reduce_window(x, *pair, *geometry) for pair in bodies]
    general = lax.reduce_window(x, -np.inf, jnp.logaddexp, (1, 2, 3, 1), (1, 2, 1, 1), "SAME")
    runs = (
        lax.cumsum(x, 1, reverse=True),
        lax.cumprod(x, 2),
        lax.cummax(x, 1),
        lax.cumlogsumexp(x, 1),
    )

    def pool(y):
        return lax.reduce_window(y, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")

    return (
        pools,
        general,
        runs,
        jax.grad(lambda y: (pool(y) ** 2).sum())(x),
        jax.jvp(pool, (x,), (-x,)),
    )


@case(CUBE, BRAIN)
def products(jax, jnp, lax, x, brain):
    formulas = "abc,abc-> abc,adc->abd abc,dbc->ad abc,abd->dca abc,def->fabcde abc,abc->b"
    sums = [jnp.einsum(formula, x, x[::-1]) for formula in formulas.split()]
    weights = floats(5, 3), floats(3, 5, 2)
    fixed = jnp.einsum("ca,abc->b", weights[0], x), jnp.einsum("acd,abc->abd", weights[1], x)
    small = (x[0] * 40).astype("int8")
    wide = [jnp.dot(y, y.T, preferred_element_type=t) for y, t in [(small, "i4"), (brain, "f4")]]
    return sums, fixed, wide, x[0, 0] @ x[0].T, (x[0] > 1) @ (x[0] > 1).T


@case(floats(4, 6, 7, 4), floats(3, 2, 2, 6))
def convolutions(jax, jnp, lax, x, w):
    def conv(*geometry, order=("NHWC", "HWIO", "NHWC"), x=x, **groups):
        return lax.conv_general_dilated(x, w, *geometry, dimension_numbers=order, **groups)

    two = {"feature_group_count": 2}
    return (
        conv((2, 1), "SAME", **two),
        conv((1, 2), [(-1, 2), (1, -2)], (1, 1), (2, 2), **two),
        conv((1, 1), [(2, 3), (0, -1)], (2, 3), (1, 2), **two),
        conv((2, 3), [(4, 0), (1, 1)], (3, 2), (2, 1), **two),
        conv((1, 1), "VALID", order=("CWHN", "OHIW", "WCNH"), x=x[:2]),
        conv((1, 1), "VALID", x=x[..., :2], batch_group_count=2),
        jnp.convolve(x[0, 0, :, 0], w[:, 0, 0, 0]),
        lax.conv_general_dilated(x[0, 0], x[0, 1], (), ()),
    )


@case(TIES, WHOLE, X)
def sorts(jax, jnp, lax, ties, n, x):
    orders = jnp.argsort(ties), jnp.argsort(ties, 0, descending=True), jnp.argsort(n > 0)
    keyed = lax.sort((ties[1], ties[0], n[:7]), num_keys=2)
    best = lax.top_k(x, 3), lax.top_k(n, 2), lax.approx_max_k(x, 2), lax.approx_min_k(x, 2, 0)
    return jnp.sort(ties), orders, keyed, best, jnp.median(x, 1), jnp.searchsorted(jnp.sort(n), n)


@case(X, ints(-1, 0, 1, 5))
def control_flow(jax, jnp, lax, x, k):
    branches = [jnp.sin, jnp.cos, lambda y: y * x]
    switched = [lax.switch(k[i], branches, x) for i in range(4)]
    chosen = [lax.cond(k[i] > 0, jnp.exp, jnp.negative, x) for i in (0, 2)]
    grown = lax.while_loop(lambda y: y.sum() < 500, lambda y: y * 2 + 1, jnp.abs(x))
    counted = [lax.fori_loop(low, k[3], lambda i, y: y + x[i], x[0]) for low in (2, 9)]
    scans = [
        lax.scan(lambda c, r: (c + r, (c * r, c[0])), x[0], x, reverse=r) for r in (False, True)
    ]
    nested = lax.fori_loop(1, 4, lambda i, y: lax.map(lambda row: row * i + y[0], y), x)
    return switched, chosen, grown, counted, scans, nested


@case(floats(300))
def odd_counters(jax, jnp, lax, x):
    options = {"allow_negative_indices": False}

    def loop(start, end, step, y):
        return lax.while_loop(lambda s: s[0] < end, lambda s: (s[0] + 1, step(*s)), (start, y))

    return (
        loop(np.uint8(0), 200, lambda i, _: lax.dynamic_slice(x, [i], [100], **options), x[:100]),
        loop(0, 1, lambda i, y: lax.dynamic_update_slice(y, y + 1, [i], **options), x[:1]),
    )


@case(ints(0, 1, 0, 2, 0, 0, 3))
def windows_whose_body_does_not_commute(jax, jnp, lax, x):
    def first(a, b):
        return lax.select(a != 0, a, b)

    return [lax.reduce_window(x, 0, first, [7], [1], [pads]) for pads in [(0, 6), (6, 0)]]


@case(ODD)
def zeros_and_infinities(jax, jnp, lax, x):
    quotient = lax.complex(1.0, 2.0) / lax.complex(x[:-1], jnp.zeros_like(x[:-1]))
    return 1 / lax.sign(x), 1 / lax.cbrt(x), jnp.ceil(lax.cbrt(x * 0 + 27)), quotient.real


@case(ints(3, 9, dtype=np.uint32))
def random_numbers(jax, jnp, lax, key):
    first, second = jax.random.split(key)
    draws = jax.random.normal(first, (5,)), jax.random.randint(second, (4,), 0, 9)
    return draws, jax.random.bernoulli(key, 0.3, (2, 3))


@case(ints(3, 9, 2**32 - 2, 2**32 - 1, dtype=np.uint32))
def random_bits(jax, jnp, lax, key):
    asked = [((3, 5), "uint32"), ((3, 2), "uint8"), ((), "uint32")]
    return [lax.rng_bit_generator(key, *x, how) for x in asked for how in lax.RandomAlgorithm]


@case(floats(3, 8), floats(3, 8, seed=1))
def complex_numbers(jax, jnp, lax, x, y):
    z, spectrum = lax.complex(x, y), jnp.fft.rfft(x)
    arithmetic = z * z.conj() / (z + 1j), jnp.exp(z), jnp.log(z), z @ z.T, z.sum(0), z[:, ::-2].T
    carried = lax.fori_loop(0, 3, lambda i, w: jnp.where(x > 0, w * np.array([1j, 2] * 4), -w), z)
    results = *arithmetic, carried, spectrum, jnp.fft.fft2(z), jnp.fft.ifft(z), jnp.fft.rfft2(x)
    inverses = jnp.fft.irfft(spectrum), jnp.fft.irfft2(jnp.fft.rfft2(x[:, :7]), (3, 7))
    return [(w.real, w.imag) for w in results], inverses, abs(spectrum), jnp.angle(z), z == x


@case(floats(2, 4, 4), platforms=["tpu"], tolerance=1e-4)
def linear_algebra(jax, jnp, lax, x):
    a = x @ x.mT + 4 * jnp.eye(4)
    flags = [(1, 1, 0, 0), (1, 0, 1, 0), (0, 1, 0, 1), (0, 1, 1, 0), (0, 0, 0, 0)]
    names = "left_side", "lower", "transpose_a", "unit_diagonal"
    options = [dict(zip(names, map(bool, row), strict=True)) for row in flags]
    return jnp.linalg.cholesky(a), [lax.linalg.triangular_solve(a, x, **o) for o in options]


@case(X, platforms=["cuda", "cpu"])
def several_platforms(jax, jnp, lax, x):
    return lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos)


@case(X)
def wrappers(jax, jnp, lax, x):
    doubled = lax.composite(lambda y, by: y * by, "my.scale")(x, by=2.0)
    mesh = jax.sharding.Mesh(jax.devices()[:1], ["d"])
    placed = lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P("d")))
    return doubled, placed, jax.grad(jax.checkpoint(lambda y: jnp.sin(y).sum()))(x)


@case(floats(3, 6, 4), ints(0, -1, 9), sizes=("b, 2 * n, _", "b"))
def symbolic_movement(jax, jnp, lax, x, i):
    b, n, _ = x.shape
    views = x.reshape(b * n // 2, 8), x[:, 1:], x[::-1, ::2], jnp.pad(x, [(0, b), (1, 0), (0, 0)])
    indexed = x[:, i], x.at[i].add(1.0), jnp.take_along_axis(x[:, :, 0], i[:, None], 1), x[:, -1]
    return views, indexed, jnp.arange(n) + (b - 5) // 2 + (b - 5) % 3, jnp.tril(x @ x.mT)


@case(floats(2, 9, 3), sizes=("b, n + 2, _",))
def symbolic_windows(jax, jnp, lax, x):
    w, order = floats(3, 3, 4), ("NWC", "WIO", "NWC")
    convs = [
        lax.conv_general_dilated(x, w, (2,), p, None, None, order) + 1 for p in ("SAME", "VALID")
    ]
    pool = lax.reduce_window(x, -np.inf, lax.max, (1, 3, 1), (1, 2, 1), "SAME")
    scan = lax.scan(lambda c, r: (c + r, c), x[:, 0], x.swapaxes(0, 1))
    bits = lax.reduce(x.view("int32"), 0, lax.bitwise_xor, (1,))
    others = x.cumsum(1), x.mean(1), x.argmax(1), jnp.sort(x, 1), lax.top_k(x.mT, x.shape[1] - 1)
    return convs, pool, scan, bits, others, lax.conv_transpose(x, w, (2,), "SAME")


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_jax(name, jax):
    function, arrays, options = CASES[name]
    check(lambda *xs: function(jax, jax.numpy, jax.lax, *xs), *arrays, **options)


def test_scan_comes_back_with_its_rows_and_weights(jax):
    weights = floats(6, 6)

    def recurrent(x):
        return jax.lax.scan(lambda h, row: (jax.numpy.tanh(h @ weights + row),) * 2, x[0], x)

    graph = check(recurrent, X, backend="cpu")
    (scan,) = (op for op in graph._module.body.ops if op.kind.name == "scan")
    assert len(scan.operands) == 1
    assert not {"scatter_nd", "while", "maximum"} & set(kinds(graph))


def test_indexing_and_argmax_become_plain_ops(jax):
    def function(x, i):
        return x.argmax(1), jax.numpy.argsort(x), x.at[i].add(1.0), x[:, i]

    found = kinds(check(function, X, ints(1, 3), backend="cpu"))
    assert [found[name] for name in ("arg_reduce", "top_k", "scatter_nd", "gather")] == [1] * 4
    assert not {"scan", "transpose", "gather_nd", "gather_elements"} & set(found)
