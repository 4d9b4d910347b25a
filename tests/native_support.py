"""Runs graphs made with the builder natively, between guard pages, against the interpreter."""

import ctypes
import dataclasses
import mmap
import sys

import numpy as np

from tensorkiln import ops
from tensorkiln.backends.cpu.compiler import compile_region
from tensorkiln.backends.cpu.executable import Executable
from tensorkiln.backends.cpu.lower import is_native, lower
from tensorkiln.backends.cpu.options import Options
from tensorkiln.backends.cpu.target import host_target
from tensorkiln.interpret import Interpreter, bind_sizes
from tensorkiln.ir import Module, TensorType, dims
from tensorkiln.ir.traverse import copy_module
from tensorkiln.ir.types import F32, FLOATS

# LLVM splits vectors that are too wide, so this machine runs the tile shapes of all three.
TARGETS = {
    name: dataclasses.replace(host_target(), vector_bytes=width, registers=registers)
    for name, width, registers in [("avx512", 64, 32), ("avx2", 32, 16), ("neon", 16, 32)]
}


def tensor(*shape, dtype=F32):
    """Strings in the shape are symbols."""
    sizes = tuple(dims.symbol(size) if isinstance(size, str) else size for size in shape)
    return TensorType(np.dtype(dtype), sizes)


def random_array(rng, shape, dtype=F32):
    dtype = np.dtype(dtype)
    if dtype in FLOATS:
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    return np.asarray(
        rng.integers(0 if dtype.kind in "ub" else -4, 2 if dtype.kind == "b" else 5, shape), dtype
    )


def weights(b, *shape, dtype=F32):
    return b.constant(random_array(np.random.default_rng(len(b.region.ops)), shape, dtype))


def module_of(build, *types):
    b = ops.Builder()
    results = build(b, *map(b.parameter, types))
    b.region.results = list(results) if isinstance(results, (list, tuple)) else [results]
    names = [f"x{i}" for i in range(len(types))], [f"y{i}" for i in range(len(b.region.results))]
    return Module(b.region, *names)


def guarded(array, at_end):
    """A copy that touches an unreadable page, at its end or at its start."""
    if sys.platform == "win32":
        return array.copy()
    page = mmap.PAGESIZE
    inside = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    for offset in (0, page + inside):
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), page, 0) == 0
        )
    start = page + (inside - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class Native:
    def __init__(self, module, target="avx2", threads=1, precision="float32", lowered=True):
        self.module = module
        options = Options(TARGETS.get(target, target), threads, precision)
        self.lowered = copy_module(module)
        if lowered:
            lower(self.lowered, options)
        assert all(map(is_native, self.lowered.body.ops))
        self.artifact = compile_region(self.lowered.body, options)
        self.executable = Executable(self.artifact)

    @property
    def kinds(self):
        return [site[1] for site in self.artifact.manifest["sites"]]

    def __call__(self, *arrays, at_end=True):
        sizes = bind_sizes(self.module.body.params, arrays)
        results = [
            np.full([dims.evaluate(size, sizes) for size in value.shape], 1, value.dtype)
            for value in self.module.body.results
        ]
        tensors = tuple(guarded(np.asarray(array), at_end) for array in (*arrays, *results))
        call = self.executable.bind(tuple(sizes[dims.Symbol(n)] for n in self.artifact.symbols))
        # A workspace of exactly the size asked for, full of NaN, shows overruns and stale reads.
        self.executable.idle_frames.clear()
        frame = call._take_frame()
        size = call.workspace_bytes
        frame.workspace, frame.planned_for = guarded(np.full(size, 255, np.uint8), at_end), None
        self.executable.idle_frames.append(frame)
        call(tensors)
        return [array.copy() for array in tensors[len(arrays) :]]

    def inputs(self, seed=0, **sizes):
        rng, known = np.random.default_rng(seed), {dims.Symbol(k): v for k, v in sizes.items()}
        return [
            random_array(rng, [dims.evaluate(size, known) for size in value.shape], value.dtype)
            for value in self.module.body.params
        ]

    def check(self, *arrays, tolerance=2e-5, **sizes):
        arrays = arrays or self.inputs(**sizes)
        expected = Interpreter().call(self.module.body, arrays)
        for at_end in (True, False):
            for got, wanted in zip(self(*arrays, at_end=at_end), expected, strict=True):
                assert_agrees(got, wanted, tolerance)
        return self


def native(build, *types, **options):
    return Native(module_of(build, *types), **options)


def assert_agrees(got, wanted, tolerance):
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    if wanted.dtype not in FLOATS:
        np.testing.assert_array_equal(got, wanted)
        return
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * largest)
