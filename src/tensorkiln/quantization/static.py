"""Static quantization: weights, and activations on grids that are fixed in advance."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln import ops, progress
from tensorkiln.errors import KilnError
from tensorkiln.ir import Array, DType, Module, TensorType, Value
from tensorkiln.ir.types import F32, FLOATS, I8, U8
from tensorkiln.ops import Builder
from tensorkiln.passes.matching import scalar
from tensorkiln.quantization.batches import Batches, Runtime
from tensorkiln.quantization.calibrating import calibrate
from tensorkiln.quantization.grids import (
    Grid,
    Rounded,
    round_bias,
    round_weights,
    scales_for_bias,
    weight_scales,
)
from tensorkiln.quantization.naming import Selection
from tensorkiln.quantization.observing import Ranges
from tensorkiln.quantization.options import Options
from tensorkiln.quantization.placement import Grids, Placement, trained_grid
from tensorkiln.quantization.sites import Copies, Site, again
from tensorkiln.quantization.units import (
    Layer,
    Role,
    Unit,
    channel_axis,
    feature_axis,
    find_units,
    is_real,
    readers_of,
)


class StaticPlan:
    """Changes `module`, which is optimized, into the equalised one that its sites belong to."""

    def __init__(
        self,
        module: Module,
        selection: Selection,
        given: Mapping[Value, Ranges],
        batches: Batches | None,
        options: Options,
        runtime: Runtime,
    ) -> None:
        self.module, self.options, body = module, options, module.body
        self.readers = readers_of(body)
        self.candidates = [
            unit
            for unit in find_units(body, self.readers, thorough=bool(options.io))
            if selection.allows(unit.ops, has_weights=unit.role is Role.LAYER)
        ]
        self.layers = [unit for unit in self.candidates if isinstance(unit, Layer)]
        ends = [*body.params[: len(module.inputs)], *body.results[: len(module.outputs)]]
        self.ends = [x for x in ends if options.io and is_real(x)]
        for name, dtype, _ in (*module.inputs, *module.outputs):
            if options.io and dtype in FLOATS and dtype != F32:
                raise KilnError(f"io needs float32 inputs and outputs, but {name!r} is {dtype}")
        known = {**self._through_clamps(given), **given}
        self._place()
        if batches is None:
            self._do_without_data(known)
        wanted = self._wanted()
        found = calibrate(module, self.placement, wanted, known, batches, options, runtime)
        self.statistics = found.statistics
        self.grids = Grids(self.placement, found.ranges)
        while self.grids.lossy and not options.io:
            self._place(without=self.grids.lossy)
            self.grids = Grids(self.placement, self.grids.ranges)

        self.weights: dict[Layer, tuple[Rounded, Array | None]] = {}
        layers = [unit for unit in self.placement.units if isinstance(unit, Layer)]
        for done, layer in enumerate(layers):
            progress.report("Rounding weights", done / len(layers))
            if (weights := layer.weights) is not None:
                scale, bias = weight_scales(weights, feature_axis(layer.product)), layer.bias
                moments = found.moments.pop(layer.product, None)
                if moments is None:
                    self.weights[layer] = round_weights(weights, scale), bias
                    continue
                rounded = moments.round(weights, scale, (-127, 127), centred=bias is not None)
                if bias is not None:
                    bias = bias + moments.mean_response(weights - rounded.real())
                self.weights[layer] = rounded, bias

    def _place(self, without: Sequence[Unit] = ()) -> None:
        self.candidates = [unit for unit in self.candidates if unit not in set(without)]
        thorough = bool(self.options.io)
        self.placement = Placement(
            self.module.body, self.candidates, self.readers, thorough=thorough
        )

    def _wanted(self) -> list[Value]:
        ends = (x for x in self.ends if x not in self.placement.makers)
        ends = (x for x in ends if not trained_grid(x, self.readers))
        return list(dict.fromkeys([*self.placement.measured(), *ends]))

    def _through_clamps(self, given: Mapping[Value, Ranges]) -> dict[Value, Ranges]:
        """A range for a convolution also serves the relu that is fused with it."""
        found = dict(given)
        for op in self.module.body.ops:
            if op.kind in (ops.maximum, ops.minimum) and op.result not in found:
                x, bound = op.operands[0], scalar(op.operands[1])
                if x in found and bound is not None:
                    clamp = np.maximum if op.kind is ops.maximum else np.minimum
                    lows, highs, axis = found[x]
                    found[op.result] = Ranges(clamp(lows, bound), clamp(highs, bound), axis)
        return found

    def _do_without_data(self, known: Mapping[Value, Ranges]) -> None:
        """What was trained in float stays so. Any other missing range is an error."""
        is_trained = any(Grid.of(op) for op in self.module.body.ops if op.kind is ops.quantize)
        while missing := [x for x in self._wanted() if x not in known]:
            lacking = [
                unit
                for unit in self.placement.units
                if not set(missing).isdisjoint([*unit.inputs, unit.result])
            ]
            if is_trained and lacking:
                self._place(without=lacking)
            elif self.options.statistics:
                raise KilnError(
                    f"{self.options.statistics} gives no range for the tensor {missing[0].name!r}"
                    + f" and {len(missing) - 1} more" * (len(missing) > 1)
                    + ": add an entry, give calibration data, or exclude the layer"
                )
            else:
                raise KilnError(
                    f"static quantization needs the range of the tensor {missing[0].name!r}: give "
                    "calibration data or statistics, or choose the mode 'dynamic' or 'weights'"
                )

    def sites(self) -> list[Site]:
        precisions = ("int8", "int16") if self.options.activations == "int8" else ("int16",)
        placement = self.placement
        sites = {
            unit: Site(unit.ops, precisions, functools.partial(self._build, unit))
            for unit in placement.units
        }
        movers = [unit for unit in placement.units if unit.role is Role.KEEPING]
        for unit in movers:
            maker = placement.makers.get(unit.inputs[0])
            if maker and (maker.role is not Role.KEEPING or sites[maker].leader):
                sites[unit].leader = sites[maker].leader or sites[maker]
        for unit in reversed(movers):
            if not sites[unit].leader and (users := placement.users.get(unit.result)):
                sites[unit].leader = sites[users[0]].leader or sites[users[0]]
        return list(sites.values())

    def _build(self, unit: Unit, b: Builder, copies: Copies, precision: str) -> list[Value]:
        dtype = np.dtype(precision)
        own = {x: self.grids.of(x, dtype).round(b, copies[x]) for x in unit.inputs}
        rest = unit.ops
        if isinstance(unit, Layer):
            rest = unit.ops[2 if unit.adding else 1 :]
            sums = (unit.adding or unit.product).result
            own[sums] = self._sums(unit, b, copies, own[unit.inputs[0]], dtype)
        for op in rest:
            own[op.result] = again(b, op, *(own.get(x) or copies[x] for x in op.operands))
        result = own[unit.result]
        if self.placement.rounds_result(unit):
            result = self.grids.of(unit.result, dtype).round(b, result)
        return [result]

    def _sums(self, layer: Layer, b: Builder, copies: Copies, x: Value, dtype: DType) -> Value:
        product, adding, weights = layer.product, layer.adding, layer.weights
        rounded, bias = self.weights.get(layer, (None, None))
        if weights is None or rounded is None or bias is None or adding is None:
            given = product.operands[1]
            sums = again(b, product, x, rounded.emit(b, given.name) if rounded else copies[given])
            return again(b, adding, sums, copies[adding.operands[1]]) if adding else sums

        # The groups of a transposed convolution share their scales.
        step, scale = self.grids.of(layer.inputs[0], dtype).scale, rounded.scale
        largest = np.abs(bias).reshape(-1, scale.size).max(0).reshape(scale.shape)
        others = tuple(axis for axis in range(weights.ndim) if axis != feature_axis(product))
        is_zero = np.asarray(~rounded.levels.any(others, keepdims=True))
        if ((fitting := scales_for_bias(scale, is_zero, largest, step)) != scale).any():
            levels = round_weights(weights, fitting).levels
            rounded = Rounded(np.where(fitting == scale, rounded.levels, levels), fitting)
        sums = again(b, product, x, rounded.emit(b, product.operands[1].name))
        shape = [-1 if axis == channel_axis(product) else 1 for axis in range(sums.rank)]
        by_channel = np.resize(rounded.scale, bias.shape).reshape(shape)
        return again(b, adding, sums, round_bias(bias.reshape(shape), by_channel, step).emit(b))

    def _end_grid(self, value: Value) -> Grid:
        dtype = np.dtype(self.options.io)
        if value not in self.grids.ranges and (trained := trained_grid(value, self.readers)):
            self.grids.set[value], self.grids.ranges[value] = trained, trained.range
        grid = self.grids.of(value, I8 if dtype == U8 else dtype)
        if {grid.dtype, dtype} == {I8, U8}:
            return grid.held_in(dtype)
        return grid if grid.dtype == dtype else Grid.covering(grid.range, dtype)

    def use_integer_ends(self, result: Module) -> dict[str, Any]:
        """Changes the float inputs and outputs of `result`, and gives their grids."""
        source, body = self.module.body, result.body
        start, end = Builder(), Builder(body)
        report: dict[str, Any] = {"inputs": {}, "outputs": {}}
        for side, olds, news, names in (
            ("inputs", source.params, body.params, result.input_names[: len(result.inputs)]),
            ("outputs", source.results, body.results, result.output_names[: len(result.outputs)]),
        ):
            for at, name in enumerate(names):
                if olds[at] not in self.ends:
                    continue
                grid, real = self._end_grid(olds[at]), news[at]
                report[side][name] = {
                    "dtype": grid.dtype.name,
                    "scale": grid.scale,
                    "zero_point": grid.zero_point,
                }
                if side == "outputs":
                    news[at] = grid.quantize(end, real)
                    continue
                news[at] = Value(TensorType(grid.dtype, real.shape), None, real.name)
                # The old parameter becomes the dequantized one, so its readers need no change.
                real.op, real.name = grid.dequantize(start, news[at]).op, None
                start.region.ops[-1].results = (real,)
        body.ops[:0] = start.region.ops
        return report
