"""Building, running and comparing modules in tests of passes."""

import textwrap
from collections import Counter

import numpy as np

from tensorkiln import ops
from tensorkiln.interpret import Interpreter
from tensorkiln.ir import Module, TensorType, dims
from tensorkiln.ir.text import format_module
from tensorkiln.ir.text_parser import parse_module
from tensorkiln.ir.traverse import copy_module
from tensorkiln.ir.types import F32, FLOATS
from tensorkiln.ir.verify import verify


def parse(text):
    module = parse_module(textwrap.dedent(text), ops.KINDS)
    verify(module)
    return module


def tensor(*shape, dtype=F32):
    sizes = tuple(dims.symbol(size) if isinstance(size, str) else size for size in shape)
    return TensorType(np.dtype(dtype), sizes)


def weights(b, *shape, low=-1.0):
    rng = np.random.default_rng([len(b.region.ops), *shape])
    return b.constant(rng.uniform(low, 1, shape).astype(F32))


def build(function, *types):
    b = ops.Builder()
    results = function(b, *(b.parameter(type) for type in types))
    b.region.results = list(results) if isinstance(results, (list, tuple)) else [results]
    inputs = [f"x{i}" for i in range(len(types))]
    module = Module(b.region, inputs, [f"y{i}" for i in range(len(b.region.results))])
    verify(module)
    return module


def random_inputs(module, sizes=None, seed=0):
    rng, arrays = np.random.default_rng(seed), []
    for value in module.body.params:
        known = {symbol: (sizes or {}).get(symbol.name, 5) for symbol in dims.symbols(*value.shape)}
        shape = [dims.evaluate(size, known) for size in value.shape]
        array = rng.normal(size=shape) if value.dtype in FLOATS else rng.integers(0, 2, shape)
        arrays.append(np.asarray(array).astype(value.dtype))
    return arrays


def run(module, arrays):
    return Interpreter().call(module.body, arrays)


def assert_close(got, wanted, tolerance=1e-5):
    assert len(got) == len(wanted)
    for a, b in zip(got, wanted, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if a.dtype not in FLOATS:
            np.testing.assert_array_equal(a, b)
            continue
        a, b = a.astype(float), b.astype(float)
        scale = np.abs(b[np.isfinite(b)]).max(initial=1)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale)


def after(transform, module, arrays=None, tolerance=1e-5):
    """A transformed copy, which has been verified and seen to give the same answers."""
    arrays = random_inputs(module) if arrays is None else arrays
    copy = copy_module(module)
    transform(copy.body)
    verify(copy)
    assert_close(run(copy, arrays), run(module, arrays), tolerance)
    return copy


def kinds(module):
    return [op.kind.name for op in module.body.walk() if op.kind is not ops.constant]


def counts(module):
    return Counter(kinds(module))


def only(module, kind):
    (op,) = (op for op in module.body.walk() if op.kind is kind)
    return op


def assert_rewrites(transform, before, wanted):
    assert format_module(after(transform, parse(before))) == format_module(parse(wanted))
