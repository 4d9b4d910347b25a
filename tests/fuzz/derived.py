"""What must hold of the graphs that `gradients` and `quantize` make from any graph."""

import random
import warnings

import numpy as np
from fuzz import properties
from fuzz.judging import Mismatch
from fuzz.properties import Inapplicable, has, usable_trials
from pass_support import run

import tensorkiln as tk
from tensorkiln import ops
from tensorkiln.errors import UnsupportedError
from tensorkiln.ir import TensorType
from tensorkiln.ir.traverse import all_regions, copy_module
from tensorkiln.ir.types import F64, FLOATS
from tensorkiln.ir.verify import verify

_STEP, _SLOPE_TOLERANCE = 1e-6, 1e-3
# A few steps of an eight-bit grid.
_QUANTIZING_NOISE = 0.02
_QUANTIZE_OPTIONS = [
    *[{"mode": "static"}] * 3,
    {"mode": "static", "activations": "int16"},
    {"mode": "dynamic", "min_elements": 1},
    {"mode": "weights", "min_elements": 1},
    {"mode": "weights", "min_elements": 1, "weights": "int4"},
    {"mode": "float16", "min_elements": 1},
]


def _widened(item):
    """A type or an attribute, with float64 for every float."""
    if isinstance(item, tuple):
        return tuple(map(_widened, item))
    if isinstance(item, TensorType):
        return TensorType(_widened(item.dtype), item.shape)
    if isinstance(item, np.ndarray):
        return item.astype(_widened(item.dtype))
    return F64 if isinstance(item, np.dtype) and item in FLOATS else item


def _in_float64(module):
    wide = copy_module(module)
    for region in all_regions(wide.body):
        for x in (*region.params, *(x for op in region.ops for x in op.results)):
            x.type = _widened(x.type)
        for op in region.ops:
            op.attrs = {name: _widened(item) for name, item in op.attrs.items()}
    return wide


def _with_loss(module):
    """The plain sum of a softmax or a norm would not depend on its input."""
    floats = [x for x in module.body.results if x.dtype in FLOATS]
    if not floats or all(x.dtype not in FLOATS for x in module.body.params):
        raise Inapplicable("no floats")
    loss = copy_module(module)
    last = loss.body.results[module.body.results.index(floats[0])]
    loss.body.results, loss.output_names = [ops.Builder(loss.body).apply(ops.atan, last)], ["loss"]
    return loss


def _gradients_of(loss):
    wrt = [spec.name for spec in loss.inputs if spec.dtype in FLOATS]
    try:
        found = tk.gradients(tk.Graph(loss), of="loss", wrt=wrt)._module
    except UnsupportedError:
        raise Inapplicable("refused") from None
    verify(found)
    return found


def _check_slope(loss, derivative, arrays, rng):
    floats = [at for at, x in enumerate(arrays) if x.dtype in FLOATS]
    # The inputs of a trial have ties, at which there is no slope.
    start, direction = ({at: rng.normal(size=arrays[at].shape) for at in floats} for _ in range(2))

    def inputs(step):
        moved = {at: np.asarray(start[at] + step * direction[at]) for at in floats}
        return [moved.get(at, x) for at, x in enumerate(arrays)]

    try:
        before, here, after = (run(loss, inputs(step))[0] for step in (-_STEP, 0, _STEP))
    except tk.KilnError:
        return
    if not before.shape == here.shape == after.shape:
        return
    left, right = (here - before) / _STEP, (after - here) / _STEP
    margin = _SLOPE_TOLERANCE * (1e-3 * here.size**0.5 + np.linalg.norm(right))
    if not np.abs(left - right).sum() <= margin:
        return  # There is a kink or a jump nearby.
    found = zip(floats, run(derivative, inputs(0)), strict=True)
    slope, wanted = sum((direction[at] * x).sum() for at, x in found), right.sum()
    if not abs(slope - wanted) <= margin:
        raise Mismatch(f"gradients: wrong answer\nthe slope is {slope}, not {wanted}")


def gradients(module, seed):
    loss = _with_loss(module)
    # Gradients pass straight through a rounding to a grid, where the true slope is zero.
    if not has(loss, ops.quantize, ops.fake_quant):
        wide, rng = _in_float64(loss), np.random.default_rng(seed)
        derivative = _gradients_of(wide)
        for trial in usable_trials(wide, seed, {"not finite", "extremes"}):
            _check_slope(wide, derivative, trial.arrays, rng)
    random.Random(seed).choice([properties.native, properties.targets])(_gradients_of(loss), seed)


def quantized(module, seed):
    rng = random.Random(seed)
    cases = usable_trials(module, seed, {"not finite", "extremes", "empty"})
    options = rng.choice(_QUANTIZE_OPTIONS)
    feeds = [dict(zip(module.input_names, trial.arrays, strict=True)) for trial in cases]
    try:
        with warnings.catch_warnings(action="ignore"):
            graph = tk.quantize(tk.Graph(module), calibration=feeds, **options)
    except UnsupportedError:
        raise Inapplicable("refused") from None
    verify(small := graph._module)
    for trial in cases if options.get("weights") != "int4" else ():
        trial.check(run(small, trial.arrays), "quantize", steps=True, coarse=_QUANTIZING_NOISE)
    holds = rng.choice([properties.native, properties.native, properties.onnx, properties.tflite])
    holds(small, seed)
