"""Inputs for a graph, the reference's answers, and whether other answers agree with those.

Rounding can flip a comparison, and a random graph can magnify it without bound. So answers that
differ are measured against how far the reference itself moves when noise is added to its ops.
"""

from typing import NamedTuple

import numpy as np

from tensorkiln import ops
from tensorkiln.errors import InputError, RunError
from tensorkiln.interpret import Interpreter
from tensorkiln.ir import dims
from tensorkiln.ir.types import BOOL, FLOATS, HALVES, INTEGERS

# The values of n, and of any other symbol.
SIZES = [(5, 3), (11, 18), (1, 2), (0, 5)]
# As a share of the output's largest magnitude.
TOLERANCE, HALF_TOLERANCE = 1e-4, 1e-2
_NOISE = {"float64": 1e-6, "float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3}
_NOISY_RUNS = 48
# Kernels and runtimes may flush smaller numbers to zero.
_SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)
_LARGEST = 1e15
_TO_GRIDS = (ops.quantize, ops.fake_quant, ops.round_dynamically)
_EXACT = {
    *(ops.constant, ops.reshape, ops.transpose, ops.broadcast, ops.slice_, ops.concat, ops.pad),
    *(ops.gather, ops.gather_elements, ops.gather_nd, ops.top_k, ops.select, ops.bitcast),
    *(ops.neg, ops.abs_, ops.sign, ops.floor, ops.ceil, ops.round_, ops.maximum, ops.minimum),
    *(ops.if_, ops.while_, ops.scan),
}


class Mismatch(AssertionError):
    pass


def _rounds(op, operands, result):
    if result.dtype not in FLOATS or op.kind in _EXACT:
        return False
    if op.kind is ops.cast:
        return not np.array_equal(result.astype(float), operands[0].astype(float), equal_nan=True)
    return op.attrs.get("combine") not in ("max", "min", "replace")


def _may_be_quantized(op, result):
    return result.dtype in FLOATS and op.kind is not ops.constant


def _magnitude(x):
    x = np.abs(x.astype(float))
    return x[np.isfinite(x)].max(initial=0)


class _Watching(Interpreter):
    """Notes what the run met that not every runtime handles."""

    def __init__(self):
        super().__init__()
        self.met, self.depth = set(), 0

    def execute(self, op, operands):
        # A composite may use infinities on the way.
        self.depth += bool(op.kind.decompose)
        results = super().execute(op, operands)
        self.depth -= bool(op.kind.decompose)
        if not self.depth:
            self.met.update(_oddities(op, operands, results))
        return results


def _oddities(op, operands, results):
    for x in (*operands, *results):
        if x.size == 0:
            yield "empty"
        if x.dtype in FLOATS and not np.isfinite(x).all():
            yield "undefined" if op.kind in _TO_GRIDS else "not finite"
    for x in results:
        if _rounds(op, operands, x) and (np.abs(x.astype(float)) > _LARGEST).any():
            yield "undefined"
    if "dilations" in op.attrs and 0 in results[0].shape[operands[0].size == 0 :]:
        yield "no window"
    if op.kind in (ops.softmax, ops.log_softmax) and 0 in (operands[0].shape[a] for a in op.axes):
        yield "empty softmax"
    if op.kind is ops.quantize and _magnitude(operands[0] / operands[1]) >= 2**31 - 2**16:
        yield "far off the grid"
    if op.kind in (ops.rnn, ops.gru, ops.lstm) and operands[0].size == 0:
        yield "empty recurrence"
    truncates = op.kind is ops.cast and operands[0].dtype in FLOATS and op.dtype in INTEGERS
    if truncates and (np.trunc(operands[0].astype(float)) != results[0]).any():
        yield "saturation"
    if op.kind is ops.reduce and op.combine == "prod" and results[0].dtype in INTEGERS:
        exact = operands[0].astype(float).prod(op.axes, keepdims=op.keepdims)
        if (exact != results[0]).any():
            yield "extremes"


class _Noisy(Interpreter):
    """Runs come in pairs of opposite noise, so that one of each pair tips a near tie."""

    def __init__(self, run, steps, coarse):
        super().__init__()
        self.coarse = coarse
        self.rng, self.sign, self.steps = np.random.default_rng(run // 2), (-1) ** run, steps
        self.per_tensor = run < 4
        # The share of elements that snap to a grid: ties may fall alike, or each its own way.
        self.snapped = 1 if run in (4, 5) else 0.5 if run >= _NOISY_RUNS // 2 else 0

    def execute(self, op, operands):
        return [self.moved(op, operands, x) for x in super().execute(op, operands)]

    def moved(self, op, operands, x):
        signs = self.sign * self.rng.choice([-1, 1], () if self.per_tensor else x.shape)
        if op.kind is ops.quantize and self.steps:
            limits = np.iinfo(x.dtype)
            return np.asarray(np.clip(x + signs, limits.min, limits.max), x.dtype)
        if not (_rounds(op, operands, x) or (self.coarse and _may_be_quantized(op, x))):
            return x
        # Terms that cancel leave the error that they had.
        terms = operands if op.kind in (ops.add, ops.sub, ops.reduce, ops.matmul, ops.conv) else ()
        size = max(map(_magnitude, (x, *terms))) * max(_NOISE[x.dtype.name], self.coarse)
        moved = x.astype(float) + size * signs
        if self.snapped and size:
            # Noise would step over an exact equality, such as that of a saturated tanh with one.
            grid = 2 ** np.ceil(np.log2(size) + 1 + self.sign)
            chosen = self.rng.random(x.shape) < self.snapped
            moved = np.where(chosen, np.round(x.astype(float) / grid) * grid, moved)
        return np.asarray(moved, x.dtype)


class Trial(NamedTuple):
    """`met` holds what `_oddities` found in the run, or "extremes" for such inputs."""

    module: object
    arrays: list
    wanted: list
    met: set

    def check(self, results, who, *, steps=False, coarse=0):
        """With `steps`, whatever is quantized may land a step away, as integer kernels do.

        With `coarse`, any float may be off by that share of its tensor's largest magnitude.
        """
        if len(results) != len(self.wanted):
            raise Mismatch(f"{who}: {len(results)} outputs, not {len(self.wanted)}")
        noisy = []
        for position, (got, wanted) in enumerate(zip(results, self.wanted, strict=True)):
            # A few runs usually excuse what is only rounding.
            while fault := _fault(got, wanted, [run[position] for run in noisy]):
                if len(noisy) == _NOISY_RUNS:
                    shapes = ", ".join(str(list(x.shape)) for x in self.arrays)
                    raise Mismatch(f"{who}: wrong answer\noutput {position} {fault}, for {shapes}")
                more = range(len(noisy), min(2 * len(noisy) + 2, _NOISY_RUNS))
                try:
                    for run in (_Noisy(number, steps, coarse) for number in more):
                        noisy.append(run.call(self.module.body, self.arrays))
                except (InputError, RunError):
                    return


def _distance(x, y):
    if x.dtype not in FLOATS:
        return np.abs(x.astype(object) - y.astype(object) if x.ndim else int(x) - int(y))
    x, y = x.astype(float), y.astype(float)
    same = (x == y) | (np.isnan(x) & np.isnan(y))
    return np.where(same, 0, np.nan_to_num(np.abs(x - y), nan=np.inf, posinf=np.inf))


def _fault(got, wanted, noisy):
    if any(x.shape != wanted.shape for x in noisy):
        return None
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"is {got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
    if np.array_equal(got, wanted):
        return None
    limit = np.zeros(wanted.shape)
    for x in noisy:
        limit = np.maximum(limit, 4 * np.asarray(_distance(x, wanted), float))
    if wanted.dtype in FLOATS:
        share = HALF_TOLERANCE if wanted.dtype in HALVES else TOLERANCE
        limit += max(share * _magnitude(wanted), _SMALLEST_NORMAL)
    elif limit.any():
        # A position or a bit pattern that moves at all may move anywhere.
        limit = np.where(limit > 0, np.inf, 0)
    wrong = np.asarray(_distance(got, wanted), float) > limit
    if not wrong.any():
        return None
    place = tuple(map(int, np.argwhere(wrong)[0]))
    return (
        f"has {got[place]} at {place}, not {wanted[place]} ({wrong.sum()} of {wrong.size} differ)"
    )


def _array(rng, shape, dtype, extremes):
    if dtype in FLOATS:
        x = rng.standard_normal(shape)
        # Halves make ties.
        x = np.where(rng.random(shape) < 0.2, np.round(2 * x) / 2 + 0.0, x)
        if extremes and x.size:
            x.flat[rng.integers(x.size)] = np.nan
        return x.astype(dtype)
    if extremes and dtype != BOOL:
        return np.asarray(
            rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
        )
    return np.asarray(
        rng.integers(-4 * (dtype.kind == "i"), 2 if dtype == BOOL else 5, shape), dtype
    )


def trials(module, seed):
    """The last has a NaN in each float input, and integers over their whole range.

    Inputs that the reference refuses are left out, and so are those that overflow or that quantize
    a NaN: there the answer depends on the order of the arithmetic.
    """
    rng, params = np.random.default_rng(seed), module.body.params
    symbols = dims.symbols(*(size for x in params for size in x.shape))
    for position, (n, other) in enumerate([*(SIZES if symbols else SIZES[:2]), SIZES[0]], 1):
        extremes = position > (len(SIZES) if symbols else 2)
        sizes = {symbol: n if symbol.name.endswith("n") else other for symbol in symbols}
        shapes = [[dims.evaluate(size, sizes) for size in x.shape] for x in params]
        if any(size < 0 for shape in shapes for size in shape):
            continue
        arrays = [_array(rng, s, x.dtype, extremes) for s, x in zip(shapes, params, strict=True)]
        watching = _Watching()
        try:
            wanted = watching.call(module.body, arrays)
        except (InputError, RunError):
            continue
        met = watching.met | ({"extremes"} if extremes else set())
        met |= {"empty" for x in arrays if x.size == 0}
        if "undefined" not in met:
            yield Trial(module, arrays, wanted, met)
