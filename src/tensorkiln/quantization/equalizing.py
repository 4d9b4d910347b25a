"""Cross-layer equalisation: scaling up the channels that use little of their tensor's range.

A layer multiplies a channel by a factor, and the layers that read it divide by the same. The ops
between them must pass a positive factor through unchanged, as relu, pooling and sums do.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from tensorkiln import ops
from tensorkiln.ir import Array, Op, Region, Value
from tensorkiln.ir.types import F32
from tensorkiln.ops import Builder
from tensorkiln.passes.axes import long_axes, stretched_shape
from tensorkiln.passes.matching import scalar, uniform
from tensorkiln.quantization.observing import Ranges
from tensorkiln.quantization.placement import Placement, trained_grid
from tensorkiln.quantization.rounding import has_moments
from tensorkiln.quantization.units import Layer, Readers, Role, Unit, channel_axis

# Going only part of the way leaves weak channels room for data that calibration did not show,
# and spares the weights that read them.
STRENGTH = 0.5
LEAST_SHARE = 1 / 64


def _passes_factors(clamp: Op) -> bool:
    """A ceiling such as relu6's then cuts a channel no lower than the tensor's grid would."""
    bound = scalar(clamp.operands[1])
    return bound == 0 or (clamp.kind is ops.minimum and (bound or 0) > 0)


def _is_homogeneous(op: Op) -> bool:
    constants = [x for x in op.operands if x.constant is not None]
    if op.kind in (ops.mul, ops.div):
        return bool(constants)
    plain = op.kind.evaluate is not None and not any(
        x.producer(ops.dequantize) for x in op.operands
    )
    return plain and all(uniform(x) == 0 for x in constants)


def _axis_after(op: Op, axis: int) -> int | None:
    """Where the slices along `axis` are in the result, if the op treats each on its own."""
    x = op.operands[0]
    if op.kind is ops.transpose:
        return int(op.perm.index(axis))
    if op.kind is ops.reshape:
        own = tuple(size if at == axis else 1 for at, size in enumerate(x.shape))
        after = long_axes(stretched_shape(own, x.shape, op.shape) or ())
        return after[0] if len(after) == 1 else None
    if op.kind in (ops.mean, ops.reduce):
        dropped = 0 if op.keepdims else sum(other < axis for other in op.axes)
        return None if axis in op.axes else axis - dropped
    if op.kind in (ops.reduce_window, ops.average_pool):
        return (
            axis if (op.window[axis], op.strides[axis], op.pads[axis]) == (1, 1, (0, 0)) else None
        )
    if op.kind is ops.slice_ and op.steps[axis] != 1:
        return None
    if op.kind is ops.resize and (op.scales[axis] not in (None, 1) or op.crops[axis]):
        return None
    spatial = op.kind in (ops.slice_, ops.pad, ops.resize)
    return axis if spatial and op.result.shape[axis] == x.shape[axis] else None


class Channels:
    """Numbers the channels of tensors. Those with one number must take one factor.

    Number 0 is for the channels that cannot be scaled.
    """

    def __init__(self, placement: Placement) -> None:
        self.axes: dict[Value, int] = {}
        self.numbers: dict[Value, Array] = {}
        self.layers: list[Layer] = []
        self._parents = [0]
        for unit in placement.units:
            if not self._follow(unit, placement.readers):
                self.pin(unit.inputs)
        for x in self.numbers:
            inside = {op for unit in placement.users.get(x, ()) for op in unit.ops}
            if not inside.issuperset(placement.readers[x]) or trained_grid(x, placement.readers):
                self.pin([x])

    def _root(self, number: int) -> int:
        while (parent := self._parents[number]) != number:
            self._parents[number] = number = self._parents[parent]
        return number

    def _tie(self, first: Iterable[int], second: Iterable[int]) -> None:
        for a, b in zip(first, second, strict=True):
            low, high = sorted((self._root(a), self._root(b)))
            self._parents[high] = low

    def pin(self, values: Iterable[Value]) -> None:
        for x in values:
            if x in self.numbers:
                self._tie(self.numbers[x].tolist(), [0] * len(self.numbers[x]))

    def _enter(self, value: Value, axis: int | None, numbers: Array) -> bool:
        if axis is not None:
            self.axes[value], self.numbers[value] = axis, numbers
        return axis is not None

    def _follow(self, unit: Unit, readers: Readers) -> bool:
        if isinstance(unit, Layer):
            return self._layer(unit)
        first, known = unit.ops[0], [x for x in unit.inputs if x in self.numbers]
        if not known or unit.fixed or first.kind is ops.matmul:
            return False
        # Whatever else reads a link of a chain would get the scaled values.
        if any(op not in unit.ops for link in unit.ops[:-1] for op in readers[link.result]):
            return False
        x = known[0]
        axis, numbers = self.axes[x], self.numbers[x]
        if unit.role is Role.KEEPING or first.kind is ops.mean:
            return self._enter(unit.result, _axis_after(first, axis), numbers)
        if len(unit.inputs) == 1 and unit.role is Role.COMPUTING:
            return all(map(_is_homogeneous, unit.ops)) and self._enter(unit.result, axis, numbers)
        if not all(map(_passes_factors, unit.ops[1:])):
            return False
        if first.kind is ops.mul and x.shape == unit.result.shape:
            self.pin(unit.inputs[1:] if x is unit.inputs[0] else [])
            return self._enter(unit.result, axis, numbers)
        if first.kind is ops.mul or known != first.operands:
            return False
        if any(self.axes[other] != axis for other in known):
            return False
        if first.kind is ops.concat and first.axis == axis:
            return self._enter(unit.result, axis, np.concatenate([self.numbers[y] for y in known]))
        if any(len(self.numbers[other]) != len(numbers) for other in known):
            return False
        for other in known[1:]:
            self._tie(numbers.tolist(), self.numbers[other].tolist())
        return self._enter(unit.result, axis, numbers)

    def _layer(self, layer: Layer) -> bool:
        if not has_moments(layer.product):
            return False
        self.layers.append(layer)
        axis, clamps = channel_axis(layer.product), layer.ops[2 if layer.adding else 1 :]
        count = layer.result.shape[axis]
        if all(map(_passes_factors, clamps)) and (layer.bias is not None or not layer.adding):
            assert isinstance(count, int)
            numbers = np.arange(count) + len(self._parents)
            self._parents += numbers.tolist()
            self._enter(layer.result, axis, numbers)
        return self.axes.get(layer.inputs[0]) == axis

    def factors(self, ranges: Mapping[Value, Ranges]) -> dict[Value, Array]:
        """For each tensor that changes, in its rank. None is below one, and no range grows."""
        self.pin(x for x, found in ranges.items() if found.axis != self.axes.get(x))
        roots = np.array([self._root(number) for number in range(len(self._parents))])
        shares = np.full(len(roots), LEAST_SHARE)
        for x in (x for x in ranges if x in self.numbers):
            lows, highs, _ = ranges[x]
            for ends in (np.maximum(-lows, 0), np.maximum(highs, 0)):
                np.maximum.at(shares, roots[self.numbers[x]], ends / (ends.max() or 1))
        shares[0] = 1
        factors = (shares**-STRENGTH).astype(F32)[roots]
        return {
            x: factors[numbers].reshape([-1 if at == self.axes[x] else 1 for at in range(x.rank)])
            for x, numbers in self.numbers.items()
            if (factors[numbers] != 1).any()
        }

    def scale(self, region: Region, factors: Mapping[Value, Array]) -> None:
        """Changes the weights and biases of `region`."""
        b = Builder()
        for layer in self.layers:
            inward, outward = factors.get(layer.inputs[0]), factors.get(layer.result)
            weights, product = layer.weights, layer.product
            if weights is None or (inward is None and outward is None):
                continue
            inward, gain = (np.ones(1, F32) if f is None else f.ravel() for f in (inward, outward))
            if product.kind is ops.matmul:
                scaled = weights / inward[:, None] * gain
            else:
                grouped = weights.reshape(product.groups, -1, weights.shape[1], weights[0, 0].size)
                grouped = grouped / inward.reshape(min(product.groups, inward.size), 1, -1, 1)
                scaled = grouped.reshape(len(weights), -1) * gain[:, None]
            name = product.operands[1].name
            product.operands[1] = b.constant(scaled.reshape(weights.shape))
            product.operands[1].name = name
            if layer.adding and outward is not None:
                layer.adding.operands[1] = b.constant(layer.adding.operands[1].constant * outward)
        region.ops[:0] = b.region.ops
