"""Which units run on integers, and on which grids."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from tensorkiln import ops
from tensorkiln.ir import DType, Op, Region, Value
from tensorkiln.passes.matching import either_order, scalar
from tensorkiln.quantization.grids import Grid, Range, fixed_grid, union
from tensorkiln.quantization.units import Readers, Role, Unit, numbers_of

# A part with fewer than one in this many of a concatenation's levels has lost most of its bits.
_MOST_NARROWING = 16
_REARRANGING = (ops.reshape, ops.transpose, ops.pad)
_NORMALISING = (ops.softmax, ops.log_softmax)


def trained_grid(value: Value, readers: Readers) -> Grid | None:
    """The grid that the source itself puts `value` on."""
    if grid := Grid.of(value.producer(ops.dequantize)):
        return grid
    found = {Grid.of(op) if op and op.kind is ops.quantize else None for op in readers[value]}
    return found.pop() if len(found) == 1 else None


class Placement:
    """Layers run on integers. Another unit does if it lies between them, or if `thorough`.

    So a convolutional network is integer throughout, while the sums and activations around a
    transformer's float ops, where outliers live, are not rounded for nothing.
    """

    def __init__(
        self, region: Region, units: Sequence[Unit], readers: Readers, *, thorough: bool
    ) -> None:
        self.readers, self.thorough = readers, thorough
        self.inputs = set(region.params)
        self.units = self._leading_on(self._reached(units))
        self.makers = {unit.result: unit for unit in self.units}
        self.products = {unit.ops[0] for unit in self.units if unit.role is Role.LAYER}
        self.users: dict[Value, list[Unit]] = {}
        for unit in self.units:
            for x in unit.inputs:
                self.users.setdefault(x, []).append(unit)

    def _reached(self, units: Sequence[Unit]) -> list[Unit]:
        available = {x for unit in units if unit.role is Role.LAYER for x in unit.inputs}
        available |= self.inputs if self.thorough else set()
        makers = {unit.result: unit for unit in units}
        for x in list(available):
            # A model's input is rounded before it is rearranged, which is then cheaper.
            while (unit := makers.get(x)) and unit.ops[0].kind in _REARRANGING:
                (x,) = unit.inputs
            available |= {x} & self.inputs
        reached = []
        for unit in units:
            if all(x in available or self._is_dequantized(x) for x in unit.inputs):
                reached.append(unit)
                available.add(unit.result)
        return reached

    @staticmethod
    def _is_dequantized(value: Value) -> bool:
        return Grid.of(value.producer(ops.dequantize)) is not None

    def _leading_on(self, units: Sequence[Unit]) -> list[Unit]:
        wanted: set[Value] = set()
        kept = []
        for unit in reversed(units):
            needed = unit.result in wanted or self._leaves(unit.result)
            if needed or unit.role is Role.LAYER:
                kept.append(unit)
                wanted.update(unit.inputs)
        return kept[::-1]

    def _leaves(self, value: Value) -> bool:
        readers = self.readers[value]
        return self.thorough or any(op is None or op.kind is ops.quantize for op in readers)

    def rounds_result(self, unit: Unit) -> bool:
        """Runtimes have integer products with float results, but no such convolutions."""
        is_convolution = unit.role is Role.LAYER and unit.ops[0].kind is not ops.matmul
        return is_convolution or unit.result in self.users or self._leaves(unit.result)

    def measured(self) -> list[Value]:
        """The tensors whose ranges decide all the grids."""
        found = [x for unit in self.units for x in unit.inputs if x not in self.makers]
        found += [
            unit.result
            for unit in self.units
            if unit.role in (Role.LAYER, Role.COMPUTING)
            and not unit.fixed
            and self.rounds_result(unit)
        ]
        return [x for x in dict.fromkeys(found) if not trained_grid(x, self.readers)]

    def _ends(self, value: Value) -> Iterator[Op | None]:
        """The readers of `value`, and of all that it is moved into."""
        waiting, seen = [value], {value}
        while waiting:
            for op in self.readers[waiting.pop()]:
                unit = self.makers.get(op.results[0]) if op and op.results else None
                if unit is None or unit.role not in (Role.KEEPING, Role.JOINING):
                    yield op
                elif unit.result not in seen:
                    seen.add(unit.result)
                    waiting.append(unit.result)

    def is_output(self, value: Value) -> bool:
        """Also if it is scores that a softmax makes an output of."""
        return any(
            op is None or (op.kind in _NORMALISING and None in self._ends(op.result))
            for op in self._ends(value)
        )

    def rectified_addends(self) -> dict[Value, Value]:
        """Each tensor that is read only by `relu(x + y)`, with its `y`."""
        return {
            x: y
            for unit in self.units
            if [op.kind for op in unit.ops[:2]] == [ops.add, ops.maximum]
            and len(unit.inputs) == 2
            and scalar(unit.ops[1].operands[1]) == 0
            for x, y in either_order(unit.ops[0])
            if len(self.readers[x]) == 1 and x.shape == unit.result.shape
        }

    def only_feeds_layers(self, value: Value) -> bool:
        return self.products.issuperset(self._ends(value))


class Grids:
    """The grid of every tensor that integer units read or make, in either precision."""

    def __init__(self, placement: Placement, ranges: Mapping[Value, Range]) -> None:
        self.placement = placement
        self.ranges = dict(ranges)
        self.set: dict[Value, Grid] = {}
        self.fixed: dict[Value, Grid] = {}
        # The concatenations that would cost one of their parts too much.
        self.lossy: list[Unit] = []
        for unit in placement.units:
            for x in (*unit.inputs, unit.result):
                if grid := trained_grid(x, placement.readers):
                    self.set[x], self.ranges[x] = grid, grid.range
            if unit.result not in self.set:
                self._derive(unit)
        for unit in reversed(placement.units):
            if unit.role is Role.JOINING and unit.result not in self.set:
                self._share(unit)

    def _derive(self, unit: Unit) -> None:
        result, first = unit.result, unit.inputs[0]
        if unit.fixed:
            self.fixed[result], self.ranges[result] = unit.fixed, unit.fixed.range
        elif unit.role is Role.KEEPING:
            self._copy(first, result)
        elif unit.role is Role.JOINING:
            constants = [c for c in map(numbers_of, unit.ops[0].operands) if c is not None]
            parts = [self.ranges[x] for x in unit.inputs]
            extra = [Range(float(c.min(initial=0)), float(c.max(initial=0))) for c in constants]
            if len(set(parts)) == 1 and not extra:
                return self._copy(first, result)
            self.ranges[result] = whole = union(parts + extra)
            narrowest = min((part.width for part in parts if part.width), default=math.inf)
            is_lossy = narrowest * _MOST_NARROWING < whole.width
            # A layer would round the whole of it anyway.
            if is_lossy and not self.placement.only_feeds_layers(result):
                self.lossy.append(unit)
        return None

    def _copy(self, source: Value, target: Value) -> None:
        self.ranges[target] = self.ranges[source]
        for table in (self.set, self.fixed):
            if source in table:
                table[target] = table[source]

    def _share(self, unit: Unit) -> None:
        """A part that nothing else reads is made on the joint grid, and so rounded only once."""
        for x in unit.inputs:
            chain = [x]
            while (maker := self.placement.makers.get(chain[-1])) and maker.role is Role.KEEPING:
                chain.append(maker.inputs[0])
            private = all(len(self.placement.readers[link]) == 1 for link in chain)
            if private and not any(link in self.set or link in self.fixed for link in chain):
                self.ranges.update(dict.fromkeys(chain, self.ranges[unit.result]))

    def of(self, value: Value, dtype: DType) -> Grid:
        if value in self.set:
            return self.set[value]
        if value in self.fixed:
            return fixed_grid(self.fixed[value], dtype)
        return Grid.covering(self.ranges[value], dtype)
