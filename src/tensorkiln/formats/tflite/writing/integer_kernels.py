"""The builtins that have integer kernels, and what each asks of its tensors' grids."""

from __future__ import annotations

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from tensorkiln.formats.grids import grid_holding
from tensorkiln.formats.tflite.schema import LAYERS
from tensorkiln.formats.tflite.writing.graph import ACTIVATION, Operator, Quantization, Tensor
from tensorkiln.ir import Array, DType
from tensorkiln.ir.types import F32, F64, I8, I16, I32, I64, U8
from tensorkiln.quantization.grids import Grid

if TYPE_CHECKING:
    from tensorkiln.formats.tflite.writing.integer import Conversion

# An operator, or the tensor that holds its result already.
Made: TypeAlias = Operator | Tensor | None

_BOUNDS = {"NONE": (), "RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}
# Kernels fail, or end the process, if one step of an input is more than this many of the result.
_STEEPEST = 127
# The scale and zero point that the int8 kernel gives its result.
_FIXED = {
    **dict.fromkeys(("SOFTMAX", "LOGISTIC"), (1 / 256, -128)),
    **dict.fromkeys(("TANH", "L2_NORMALIZATION"), (1 / 128, 0)),
    "LOG_SOFTMAX": (1 / 16, 127),
}
_ARITHMETIC = {"ADD": np.add, "SUB": np.subtract, "MUL": np.multiply}


@dataclasses.dataclass
class Site:
    """A float operator that is to work in `dtype`, and the grid that its readers round to."""

    conversion: Conversion
    op: Operator
    dtype: DType
    wanted: Grid | None

    def grid(self, position: int) -> Grid | None:
        stored = self.conversion.stored.get(self.op.inputs[position])
        grid = stored.grid if stored else None
        return grid and grid.held_in(self.dtype)

    def constant(self, position: int) -> Array | None:
        """The contents of an operand that is a float constant."""
        tensor = self.op.inputs[position]
        return tensor.data if tensor else None

    def operand(self, position: int, grid: Grid) -> Tensor:
        tensor = self.op.inputs[position]
        assert tensor is not None
        if tensor.data is not None:
            return tensor.on(grid)
        return self.conversion.on(self.conversion.stored[tensor], grid)

    def operator(self, grids: Mapping[int, Grid], result: Grid, **options: Any) -> Operator:
        """The operator with these operands on these grids."""
        op = self.op
        inputs = [self.operand(i, grids[i]) if i in grids else x for i, x in enumerate(op.inputs)]
        outputs = [op.outputs[0].on(result)]
        return dataclasses.replace(op, inputs=inputs, outputs=outputs, options=op.options | options)

    def instead(self, name: str, constant: Array) -> Site:
        """The site of another builtin, on the first operand and this constant."""
        inputs = [self.op.inputs[0], Tensor(F32, constant.shape, data=constant.astype(F32))]
        return dataclasses.replace(self, op=dataclasses.replace(self.op, name=name, inputs=inputs))


class Kernel(NamedTuple):
    """One that `chooses` among its operands' elements can round before or after, all the same."""

    build: Callable[[Site], Made]
    dtypes: tuple[DType, ...] = (I8, U8, I16)
    chooses: bool = False


# Ops whose tensors all have one grid.


def _choosing(site: Site, positions: Sequence[int] | None = (0,)) -> Made:
    positions = range(len(site.op.inputs)) if positions is None else positions
    constants = [data for at in positions if (data := site.constant(at)) is not None]
    constants.append(_finite(_BOUNDS[site.op.options.get(ACTIVATION, "NONE")]))
    grids = {site.grid(at) for at in positions if site.constant(at) is None}
    if None in grids or not grids:
        return None
    grid = grids.pop()
    if grids or not grid or not all(map(grid.holds, constants)):
        grid = site.wanted
    if grid is None or any(np.isnan(data).any() for data in constants):
        return None
    return site.operator(dict.fromkeys(positions, grid), grid)


def _finite(bounds: Sequence[float]) -> Array:
    return np.array([bound for bound in bounds if math.isfinite(bound)])


def _extreme(site: Site) -> Made:
    """A bound at the end of the grid is kept by saturation alone."""
    made = _choosing(site, (0, 1))
    if isinstance(made, Operator):
        limits = np.iinfo(site.dtype)
        end = limits.min if made.name == "MAXIMUM" else limits.max
        for x, bound in (made.inputs, made.inputs[::-1]):
            idle = bound and bound.data is not None and bound.data.ravel().tolist() == [end]
            if idle and x and x.shape == made.outputs[0].shape:
                return x
    return made


def _clamp(site: Site) -> Made:
    own, bounds = site.grid(0), _BOUNDS[site.op.name]
    grid = site.wanted or (own if own and own.holds(_finite(bounds)) else None)
    if not own or not grid:
        return None
    limits = np.iinfo(site.dtype)
    if grid.levels(np.array(bounds)).tolist() == [limits.min, limits.max]:
        return site.operand(0, grid)
    return site.operator({0: own}, grid) if _gentle(own.scale, grid) else None


def _reading(site: Site) -> Made:
    """The result is of positions or sizes, whatever the grid."""
    if (grid := site.grid(0)) is None:
        return None
    return dataclasses.replace(site.op, inputs=[site.operand(0, grid), *site.op.inputs[1:]])


def _interpolating(site: Site) -> Made:
    """The kernel rounds to its input's grid, so that must not be much the coarser."""
    grid = site.grid(0)
    fits = grid and site.wanted and grid.scale <= 2 * site.wanted.scale
    return site.operator({0: grid}, grid) if grid and fits else None


def _average_pool(site: Site) -> Made:
    """To another grid, it is a depthwise convolution with filters of ones."""
    op, grid, wanted = site.op, site.grid(0), site.wanted
    options = dict(op.options)
    window = options.pop("filter_height"), options.pop("filter_width")
    channels = op.outputs[0].shape[-1]
    if not grid or not wanted or grid == wanted or options["padding"] != "VALID" or channels < 0:
        return _interpolating(site)
    ones = np.ones((1, *window, channels), I8)
    weights = _Weights(ones, np.array([1 / math.prod(window)], F32), 0, None)
    options |= {"depth_multiplier": 1, "dilation_h_factor": 1, "dilation_w_factor": 1}
    layer = dataclasses.replace(op, name="DEPTHWISE_CONV_2D", options=options)
    layer.inputs = [op.inputs[0], None, Tensor(F32, (channels,), data=np.zeros(channels, F32))]
    return _with_weights(dataclasses.replace(site, op=layer), weights) or _interpolating(site)


# Ops that rescale.


def _gentle(step: float, result: Grid) -> bool:
    return step <= _STEEPEST * result.scale


def _rescaling(site: Site) -> Made:
    grid, wanted = site.grid(0), site.wanted
    fits = grid and wanted and _gentle(grid.scale, wanted)
    return site.operator({0: grid}, wanted) if grid and wanted and fits else None


def _summing(site: Site) -> Made:
    (x, axes), result = site.op.inputs, site.op.outputs[0]
    assert x is not None and axes is not None and axes.data is not None
    # Over a free size, a sum of nothing is left unwritten, and 16-bit terms may overflow.
    free = any(x.shape[axis] < 0 for axis in axes.data)
    if free and (site.op.name == "SUM" or site.dtype == I16):
        return None
    count = math.prod(x.sample or x.shape) // max(math.prod(result.sample or result.shape), 1)
    return _rescaling(site) if count << (8 * site.dtype.itemsize) < 2**31 else None


def _fixed_grid(dtype: DType, scale: float, zero: int) -> Grid:
    return Grid(2.0**-15, 0, I16) if dtype == I16 else Grid(scale, zero, I8).held_in(dtype)


def _fixed_result(site: Site) -> Made:
    grid, wanted = site.grid(0), site.wanted
    result = _fixed_grid(site.dtype, *_FIXED[site.op.name])
    if not grid or not wanted or result.scale > 2 * wanted.scale:
        return None
    return site.operator({0: grid}, result)


def _binary(site: Site) -> Made:
    """A float constant is rounded too, if that moves no result by more than a step."""
    name, wanted = site.op.name, site.wanted
    own = [site.grid(at) for at in (0, 1)]
    grids = {}
    for at, grid in enumerate(own):
        data, other = site.constant(at), own[1 - at]
        if data is not None and other and wanted and np.isfinite(data).all():
            grid = grid_holding(data, site.dtype)
            error = np.abs(grid.real(grid.levels(data)) - data).max(initial=0)
            reach = 1 if name in ("ADD", "SUB") else other.reach
            reach = 2 * (reach + grid.reach) if name == "SQUARED_DIFFERENCE" else reach
            grid = grid if error * reach <= wanted.scale else None
        if grid is None or wanted is None:
            return None
        grids[at] = grid
    assert wanted is not None
    first, second = grids[0].scale, grids[1].scale
    largest = max(first, second)
    steps = {"MUL": first * second, "PRELU": first * max(second, 1)}
    if not _gentle((steps | {"SQUARED_DIFFERENCE": largest**2}).get(name, largest), wanted):
        return None
    general = {"pot_scale_int16": False} if site.dtype == I16 and name in ("ADD", "SUB") else {}
    return site.operator(grids, wanted, **general)


def natural_grid(site: Site) -> Grid | None:
    """A grid that holds every result of simple arithmetic, whatever the input."""
    name = site.op.name
    if name in ("LOGISTIC", "TANH"):
        return _fixed_grid(site.dtype, *_FIXED[name])
    if name not in _ARITHMETIC:
        return None
    ends = []
    for position in (0, 1):
        data, grid = site.constant(position), site.grid(position)
        if data is not None:
            ends.append([data])
        elif grid:
            ends.append(list(grid.real(grid.levels(np.array([-np.inf, np.inf])))))
        else:
            return None
    with np.errstate(all="ignore"):
        corners = np.array([_ARITHMETIC[name](x, y) for x in ends[0] for y in ends[1]])
    return grid_holding(corners, site.dtype) if np.isfinite(corners).all() else None


def _divide(site: Site) -> Made:
    divisor = site.constant(1)
    if divisor is None or not divisor.all():
        return None
    return _binary(site.instead("MUL", np.asarray(1 / divisor.astype(F64))))


def _batch_matmul(site: Site) -> Made:
    left, right, wanted = site.grid(0), site.grid(1), site.wanted
    if not left or not right or not wanted or not _gentle(left.scale * right.scale, wanted):
        return None
    return site.operator({0: left, 1: right}, wanted)


# Layers with weights.

# A factor that moves a tie up, and no other sum to another step.
_PAST_A_TIE = 1 + 2.0**-22


class _Weights(NamedTuple):
    steps: Array
    scales: Array
    zero: int
    name: str | None

    @classmethod
    def of(cls, op: Operator, stored: Mapping[Any, Tensor | None]) -> _Weights | None:
        tensor = stored.get(op.inputs[1]) if op.name in LAYERS else None
        if not tensor or tensor.data is None or not (grid := tensor.quantization):
            return None
        if tensor.dtype == I16 or (grid.scale.size > 1 and grid.axis != LAYERS[op.name][2]):
            return None
        return cls(tensor.data, grid.scale, int(grid.zero_point[0]), tensor.name)

    @property
    def fit_about_zero(self) -> bool:
        low, high = int(self.steps.min(initial=self.zero)), int(self.steps.max(initial=self.zero))
        return self.zero - low <= 128 and high - self.zero <= 127

    def tensor(self, axis: int) -> Tensor:
        count = self.scales.size
        grid = Quantization(self.scales, np.full(count, self.zero, I64), axis if count > 1 else 0)
        return Tensor(self.steps.dtype, self.steps.shape, self.name, self.steps, grid)

    def unsigned(self) -> _Weights:
        if self.steps.dtype == U8:
            return self
        return self._replace(steps=self.steps.view(U8) ^ 128, zero=self.zero + 128)

    def about_zero(self) -> _Weights:
        """Kernels for Arm add two products in 16 bits, which a weight of -128 could overflow."""
        if self.steps.dtype == I8 and not self.zero and self.steps.min(initial=0) > -128:
            return self
        steps = np.maximum(self.steps.astype(I16) - self.zero, -127).astype(I8)
        return self._replace(steps=steps, zero=0)

    def rounded_again(self, axis: int) -> _Weights:
        steps = self.steps.astype(F32) - self.zero
        others = tuple(at for at in range(steps.ndim) if at != axis)
        stretch = np.maximum(np.abs(steps).max(others, keepdims=True) / 127, 1)
        scales = (stretch.reshape(-1) * self.scales).astype(F32)
        return _Weights(np.rint(steps / stretch).astype(I8), scales, 0, self.name)


def needs_unsigned(op: Operator, stored: Mapping[Any, Tensor | None]) -> bool | None:
    """Only the uint8 kernels take weights with a zero point. None is for ops with no weights."""
    weights = _Weights.of(op, stored)
    return weights and not weights.fit_about_zero


def _layer(site: Site) -> Made:
    weights = _Weights.of(site.op, site.conversion.stored)
    if weights is None:
        return None
    if not site.wanted:
        return _hybrid(site, weights)
    if site.dtype != U8 and not weights.fit_about_zero:
        if not site.conversion.lacks_unsigned:
            return None
        warnings.warn(
            "the target has no uint8 kernels, so weights with a zero point are rounded again",
            stacklevel=1,
        )
        weights = weights.rounded_again(LAYERS[site.op.name][2])
    return _with_weights(site, weights)


def _hybrid(site: Site, weights: _Weights) -> Made:
    """With no grid for its result, a product can still be of bytes: the kernel rounds each row."""
    op = site.op
    if op.name != "FULLY_CONNECTED" or site.dtype != I8 or not site.grid(0):
        return None
    if not weights.fit_about_zero:
        return None
    inputs = [op.inputs[0], weights.about_zero().tensor(0), op.inputs[2]]
    options = op.options | {"asymmetric_quantize_inputs": True}
    return dataclasses.replace(op, inputs=inputs, options=options)


def _with_weights(site: Site, weights: _Weights) -> Operator | None:
    position, bias_position, axis = LAYERS[site.op.name]
    grid, wanted, bias = site.grid(position), site.wanted, site.op.inputs[bias_position]
    count = weights.scales.size
    if not grid or not wanted or not bias or bias.data is None or (site.dtype == U8 and count > 1):
        return None
    scales = (weights.scales.astype(F64) * grid.scale).astype(F32)
    if scales.min() < np.finfo(F32).tiny or not _gentle(float(scales.max()), wanted):
        return None
    sums, wide = np.rint(bias.data / scales.astype(F64)), I64 if site.dtype == I16 else I32
    # The 16-bit kernels multiply their sums by 16 bits more.
    if not (np.abs(sums) < (2**46 if site.dtype == I16 else 2**31)).all():
        return None
    weights = weights.unsigned() if site.dtype == U8 else weights.about_zero()
    rectified = site.op.options.get(ACTIVATION) in ("RELU", "RELU6")
    never_negative = rectified or wanted.zero_point == np.iinfo(wanted.dtype).min
    if never_negative and wanted.scale in site.conversion.ties_up:
        # Kernels round half to even. Ties are common only if the scales differ by a power of two.
        nudge = np.where(np.frexp(scales / np.float32(wanted.scale))[0] == 0.5, _PAST_A_TIE, 1)
        weights = weights._replace(scales=(weights.scales * nudge).astype(F32))
        scales = (scales * nudge).astype(F32)
    made = site.operator({position: grid}, wanted)
    made.inputs[1] = weights.tensor(axis)
    made.inputs[bias_position] = Tensor(
        wide, bias.shape, bias.name, sums.astype(wide), Quantization(scales, np.zeros(count, I64))
    )
    return made


def _moving(*positions: int, dtypes: tuple[DType, ...] = (I8, U8, I16)) -> Kernel:
    """With no `positions`, all operands are data."""
    return Kernel(functools.partial(_choosing, positions=positions or None), dtypes, chooses=True)


_BYTES = (I8, U8)
KERNELS: dict[str, Kernel] = {
    **dict.fromkeys(("RESHAPE", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "GATHER"), _moving(0)),
    **dict.fromkeys(("BROADCAST_TO", "PAD", "MIRROR_PAD", "RESIZE_NEAREST_NEIGHBOR"), _moving(0)),
    **dict.fromkeys(("MAX_POOL_2D", "REDUCE_MAX", "REDUCE_MIN"), _moving(0)),
    "CONCATENATION": _moving(),
    "PADV2": _moving(0, 2),
    "SELECT_V2": _moving(1, 2),
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), Kernel(_extreme, chooses=True)),
    **dict.fromkeys(("RELU", "RELU6"), Kernel(_clamp, chooses=True)),
    "RELU_N1_TO_1": Kernel(_clamp, _BYTES, chooses=True),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN"), Kernel(_reading, _BYTES)),
    "SHAPE": Kernel(_reading),
    "RESIZE_BILINEAR": Kernel(_interpolating),
    "AVERAGE_POOL_2D": Kernel(_average_pool),
    **dict.fromkeys(("MEAN", "SUM"), Kernel(_summing)),
    **dict.fromkeys(("SOFTMAX", "LOGISTIC", "TANH"), Kernel(_fixed_result)),
    **dict.fromkeys(("L2_NORMALIZATION", "LOG_SOFTMAX"), Kernel(_fixed_result, _BYTES)),
    "LEAKY_RELU": Kernel(_rescaling),
    **dict.fromkeys(("HARD_SWISH", "GELU"), Kernel(_rescaling, _BYTES)),
    **dict.fromkeys(("ABS", "EXP"), Kernel(_rescaling, (I8, I16))),
    # The 16-bit kernels of these interpolate a table, which is too coarse near zero.
    **dict.fromkeys(("ELU", "LOG", "SQRT", "RSQRT"), Kernel(_rescaling, (I8,))),
    **dict.fromkeys(("ADD", "SUB", "MUL"), Kernel(_binary)),
    "PRELU": Kernel(_binary, _BYTES),
    "SQUARED_DIFFERENCE": Kernel(_binary, (I8,)),
    "DIV": Kernel(_divide),
    "NEG": Kernel(lambda site: _binary(site.instead("MUL", np.array(-1)))),
    "BATCH_MATMUL": Kernel(_batch_matmul, (I8, I16)),
    **dict.fromkeys(LAYERS, Kernel(_layer)),
}
