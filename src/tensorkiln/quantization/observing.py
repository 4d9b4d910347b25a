"""Running the float model on calibration data, to see the tensors inside it."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln import progress
from tensorkiln.errors import InputError
from tensorkiln.ir import Array, Module, Value, dims
from tensorkiln.ir.traverse import copy_region, remove_dead_ops
from tensorkiln.ops import Builder
from tensorkiln.passes.axes import nominal
from tensorkiln.quantization.batches import Batch, Batches, Inputs, Runtime, blaming
from tensorkiln.quantization.grids import Range

# A batch whose tensors have more elements than this is run in parts.
_MOST_ELEMENTS = 2**27
# This share of a tensor's channels may vary more than its headroom allows for.
_ERRATIC_CHANNELS = 0.1


class Ranges(NamedTuple):
    """One for each slice along `axis`, or a single one."""

    lows: Array
    highs: Array
    axis: int | None = None

    @property
    def whole(self) -> Range:
        return Range(float(self.lows.min()), float(self.highs.max()))


def _extremes(array: Array, axis: int | None) -> Ranges:
    if axis is None:
        return Ranges(np.asarray(array.min()), np.asarray(array.max()))
    # NumPy is slow on short rows, so several pixels are taken as one.
    count = array.shape[axis]
    rows = np.moveaxis(array, axis, -1).reshape(-1, count * math.gcd(array.size // count, 16))
    lows, highs = rows.min(0).reshape(-1, count), rows.max(0).reshape(-1, count)
    return Ranges(lows.min(0), highs.max(0), axis)


def _joined(a: Ranges, b: Ranges) -> Ranges:
    return Ranges(np.minimum(a.lows, b.lows), np.maximum(a.highs, b.highs), a.axis)


def _halves(array: Array, axis: int | None) -> list[Array]:
    along = (at for at, size in enumerate(array.shape) if size > 1 and axis not in (None, at))
    return next((np.array_split(array, 2, at) for at in along), [array])


def _with_headroom(halves: Sequence[Ranges]) -> Ranges:
    """Widens each channel, within its tensor's range, by how much two halves of the data differ.

    A late layer's channel may answer to one class, and be far larger on inputs that were not seen.
    """
    lows, highs, axis = both = _joined(halves[0], halves[-1])
    sizes = np.array([np.maximum(-half.lows, half.highs) for half in halves])
    if axis is None or not sizes.any():
        return both
    sizes = sizes[:, sizes.any(0)]
    least = np.quantile(sizes.min(0) / sizes.max(0), _ERRATIC_CHANNELS)
    room = 1 / max(least, 1e-3)
    low, high = both.whole
    return Ranges(
        np.clip(lows * room, low, lows).astype(lows.dtype),
        np.clip(highs * room, highs, high).astype(highs.dtype),
        axis,
    )


class Observer:
    """`axes` holds the tensors to watch, each with the axis of its channels, if that is known.

    A tensor in `addends` is added to another before a relu. It is seen no lower than it takes to
    cancel that one, since what lies below makes no difference.
    """

    def __init__(
        self,
        module: Module,
        axes: Mapping[Value, int | None],
        addends: Mapping[Value, Value],
        batches: Batches,
        runtime: Runtime,
    ) -> None:
        self.module, self.axes, self.batches = module, axes, batches
        copies: dict[Value, Value] = {}
        b = Builder(copy_region(module.body, copies))
        seen = {x: copies[x] for x in axes}
        for x in (x for x in axes if x in addends):
            seen[x] = b.maximum(seen[x], b.neg(b.maximum(copies[addends[x]], 0)))
        # Channels last is how the CPU back end holds them, so nothing is transposed.
        watched = [
            seen[x] if axis is None else b.move_axis(seen[x], axis, x.rank - 1)
            for x, axis in axes.items()
        ]
        outputs = len(module.outputs)
        b.region.results[:outputs] = watched
        remove_dead_ops(b.region)
        names = [f"watched {at}" for at in range(len(watched))] + module.output_names[outputs:]
        probe = dataclasses.replace(module, body=b.region, output_names=names, reread=None)
        self.run = runtime.compile(probe)

    def _parts(self, inputs: Inputs) -> Sequence[Inputs]:
        params = self.module.body.params
        firsts = {x.shape[:1] for x in (*params, *self.axes)}
        if self.module.state or len(firsts) != 1 or not params or not params[0].rank:
            return [inputs]
        if (rows := dims.as_symbol(params[0].shape[0])) is None:
            return [inputs]
        sizes: dict[dims.Symbol | None, dims.Dim] = {
            dims.as_symbol(size): actual
            for x, array in zip(params, inputs.values(), strict=True)
            for size, actual in zip(x.shape, array.shape, strict=True)
        }
        each = sum(nominal(dims.substitute(x.size, sizes | {rows: 1})) for x in self.axes)
        step, counts = max(_MOST_ELEMENTS // max(each, 1), 1), {len(x) for x in inputs.values()}
        if len(counts) != 1 or max(counts) <= step:
            return [inputs]
        starts = range(0, max(counts), step)
        return [{name: x[at : at + step] for name, x in inputs.items()} for at in starts]

    def tensors(self, stage: str) -> Iterator[tuple[Batch, float, Value, Array]]:
        """Each tensor of each batch, and about what share of all the data it is."""
        self.run.reset()
        for position in range(len(self.batches)):
            progress.report(stage, position / len(self.batches))
            batch = self.batches[position]
            parts = self._parts(batch.inputs)
            for inputs in parts:
                with blaming(batch.label):
                    arrays = self.run.run(inputs).values()
                for (x, axis), array in zip(self.axes.items(), arrays, strict=True):
                    if array.size:
                        array = array if axis is None else np.moveaxis(array, -1, axis)
                        yield batch, 1 / len(self.batches) / len(parts), x, array

    def extremes(self, by_channel: Mapping[Value, int]) -> dict[Value, Ranges]:
        found: dict[Value, dict[int, Ranges]] = {}
        turns = {x: itertools.cycle((0, 1)) for x in self.axes}
        for batch, share, x, array in self.tensors("Calibrating"):
            axis, halves = by_channel.get(x), found.setdefault(x, {})
            for part in _halves(array, axis) if share == 1 else [array]:
                seen, half = _extremes(part, axis), next(turns[x])
                if not (np.isfinite(seen.lows).all() and np.isfinite(seen.highs).all()):
                    raise InputError(
                        f"{batch.label}: the tensor {x.name!r} holds NaN or an infinity. Mend the "
                        "data, or exclude the layers on either side of that tensor"
                    )
                halves[half] = _joined(seen, halves.get(half, seen))
        if empty := [x for x in self.axes if x not in found and 0 not in x.shape]:
            raise InputError(f"the tensor {empty[0].name!r} is empty in all the calibration data")
        nothing = Ranges(np.zeros(()), np.zeros(()))
        return {
            x: _with_headroom([*found[x].values()]) if x in found else nothing for x in self.axes
        }
