"""Attention that never stores the matrix of scores.

Queries lie along the vectors, so the softmax needs no step across lanes and keys need no
transposing. Keys come in blocks, under a running maximum and sum. A few queries would
leave the vectors empty, so a second kernel runs them along the depth.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.backends.cpu.codegen.code import Lanes
from tensorkiln.backends.cpu.codegen.elementary import exp_of_negative
from tensorkiln.backends.cpu.codegen.function import Index, Reg
from tensorkiln.backends.cpu.kernels.dots import FLOAT
from tensorkiln.backends.cpu.kernels.evaluate import Evaluator, vector_loop
from tensorkiln.backends.cpu.kernels.kernel import Context, Kernel, Launch, trips
from tensorkiln.backends.cpu.kernels.tiles import Depth, Tile, choose_tile, multiply
from tensorkiln.backends.cpu.plan.formula import Formula, Load, Loop
from tensorkiln.backends.cpu.target import Target
from tensorkiln.ir import Dim, dims
from tensorkiln.ir.types import BOOL, F32

_FEW_QUERIES = 3
_KEYS_PER_BLOCK = 96
_QUERIES_PER_TASK = 512
_VECTORS_AT_ONCE = 4
# The running maximum starts finite, so that a score of minus infinity gets a weight of zero.
_LOWEST = float(np.finfo(F32).min)
# Beside a score above the second of these, one at or below the first has a weight of exactly zero.
_MASKED, _UNMASKED = -1e30, -1e20
# Rows a power of two apart would share too few cache sets.
_SKEW = 16


@dataclass
class Attention:
    """The four tensors are loads of the first element of a row; rows are contiguous."""

    batch: list[Loop]
    query: Loop
    key: Loop
    depth: int
    value_depth: int
    queries: Load
    keys: Load
    values: Load
    out: Load
    masks: list[Formula]
    usual_queries: int
    scale: float
    fill: float
    nan_to_zero: bool

    @property
    def flops(self) -> Dim:
        return 2 * trips([*self.batch, self.query, self.key]) * (self.depth + self.value_depth)


def query_tile(target: Target, queries: int) -> Tile:
    return choose_tile(target, _KEYS_PER_BLOCK, max(queries, 16), narrow_last_panel=False)


def attention_kernels(context: Context, layer: Attention) -> list[Launch]:
    many = dims.less(_FEW_QUERIES, layer.query.stop)
    writers: list[tuple[type[_ManyQueries | _FewQueries], Dim]] = [
        (_ManyQueries, many),
        (_FewQueries, 1 - many),
    ]
    return [writer(context, layer).launch(enabled) for writer, enabled in writers if enabled != 0]


class _Writer:
    def __init__(self, context: Context, layer: Attention) -> None:
        self.layer = layer
        self.k = Kernel(context, cycles=layer.flops // (2 * context.options.target.lanes()))

    def row(self, tensor: Load, loop: Loop, position: Index) -> Reg:
        self.k.variables[loop.variable] = self.k.reg(position)
        return self.k.address(tensor.buffer, tensor.offset)

    def masked(self, scores: Reg, evaluator: Evaluator) -> Reg:
        for mask in map(evaluator.value, self.layer.masks):
            scores = (
                self.k.select(mask, scores, self.layer.fill)
                if mask.dtype == BOOL
                else scores + mask
            )
        return scores

    def normalised(self, weighted: Reg, total: Reg) -> Reg:
        k = self.k
        result = weighted * (1 / total)
        if self.layer.nan_to_zero:
            return k.select(total > 0, result, 0)
        return k.select(k.index(self.layer.key.stop) > 0, result, 0)


class _ManyQueries(_Writer):
    def __init__(self, context: Context, layer: Attention) -> None:
        super().__init__(context, layer)
        k = self.k
        self.tile = tile = query_tile(k.target, layer.usual_queries)
        self.block = _KEYS_PER_BLOCK // tile.rows * tile.rows
        self.panels = dims.ceil_div(layer.query.stop, tile.columns)
        most = max(_QUERIES_PER_TASK // tile.columns, 1)
        self.chunks = dims.ceil_div(self.panels, most)
        wanted = -(-4 * context.options.threads // max(k.typical(trips(layer.batch)), 1))
        if k.parallel:
            self.chunks = dims.maximum(self.chunks, dims.minimum(wanted, self.panels))
        # For each panel of queries: themselves, the weighted values, the maximum and the sum.
        self.state_rows = layer.depth + layer.value_depth + 2
        self.states = k.scratch(F32, most * self.state_rows * tile.columns)
        self.key_stride, self.value_stride = layer.depth + _SKEW, layer.value_depth + _SKEW
        self.keys = k.scratch(F32, self.block * self.key_stride)
        self.values = k.scratch(F32, self.block * self.value_stride)
        self.scores = k.scratch(F32, (self.block + 1) * tile.columns)

    def launch(self, enabled: Dim) -> Launch:
        k, layer = self.k, self.layer
        with k.tasks() as task:
            task, chunk = k.divide(task, k.index(self.chunks))
            k.unflatten(layer.batch, task)
            first, last = k.share(k.index(self.panels), chunk, k.index(self.chunks))

            def each_panel(step: Callable[[Reg, Reg], None]) -> None:
                with k.loop(first, last) as panel:
                    offset = (panel - first) * (self.state_rows * self.tile.columns)
                    step(panel * self.tile.columns, k.element(self.states, F32, offset))

            each_panel(self._begin)
            with k.loop(0, k.index(layer.key.stop), self.block) as start:
                count = k.minimum(k.index(layer.key.stop) - start, self.block)
                self._copy_block(start, count)
                each_panel(lambda query, state: self._attend(query, state, start, count))
            each_panel(self._end)
        return k.launch(
            "attention", trips(layer.batch) * self.chunks * enabled, layer.flops * enabled
        )

    def _load(self, panel: Reg, row: Index) -> list[Reg]:
        tile, start = self.tile, self.k.reg(row) * self.tile.columns
        return [
            self.k.load(panel, F32, tile.lanes, start + v * tile.lanes) for v in range(tile.vectors)
        ]

    def _store(self, vectors: Sequence[Reg], panel: Reg, row: Index) -> None:
        for vector, value in enumerate(vectors):
            self.k.store(
                value, panel, self.k.reg(row) * self.tile.columns + vector * self.tile.lanes
            )

    def _side(self, depth: int) -> int:
        """Of the squares in which rows of this depth are turned to lie along a panel, and back."""
        return 1 if depth % 4 or self.tile.columns % 4 else 4

    def _begin(self, query: Reg, state: Reg) -> None:
        """Queries past the end repeat the last, with a maximum that holds up no skipping."""
        k, layer, tile = self.k, self.layer, self.tile
        last, side = k.index(layer.query.stop - 1), self._side(layer.depth)
        with k.loop(0, tile.columns, side) as lane:
            rows = [
                self.row(layer.queries, layer.query, k.minimum(query + lane + i, last))
                for i in range(side)
            ]
            with k.loop(0, layer.depth, side) as d:
                square = k.transposed([k.load(row, F32, side, d) * layer.scale for row in rows])
                for i, column in enumerate(square):
                    k.store(column, state, (d + i) * tile.columns + lane)
        zeros = [k.constant(0, F32, tile.lanes)] * tile.vectors
        with k.loop(layer.depth, self.state_rows) as row:
            self._store(zeros, state, row)
        real = (
            k.first_lanes(tile.lanes, last - query + 1 - v * tile.lanes).mask
            for v in range(tile.vectors)
        )
        highest = [k.select(mask, _LOWEST, zeros[0]) for mask in real if mask is not None]
        self._store(highest, state, self.state_rows - 2)

    def _copy_block(self, start: Reg, count: Reg) -> None:
        """Keys past the end repeat the last, to fill a tile."""
        k, layer = self.k, self.layer
        with k.loop(
            0, k.quotient(count + (self.tile.rows - 1), self.tile.rows) * self.tile.rows
        ) as i:
            for tensor, width, copy in (
                (layer.keys, layer.depth, k.element(self.keys, F32, i * self.key_stride)),
                (
                    layer.values,
                    layer.value_depth,
                    k.element(self.values, F32, i * self.value_stride),
                ),
            ):
                row = self.row(tensor, layer.key, start + k.minimum(i, count - 1))
                _copy(k, row, copy, width)

    def _mask_at(self, query: Reg, vector: int, key: Reg) -> Evaluator:
        self.k.variables[self.layer.key.variable] = key
        first = query + vector * self.tile.lanes
        return Evaluator(self.k).across(self.layer.query.variable, first, Lanes(self.tile.lanes))

    def _keys_that_matter(self, query: Reg, highest: Sequence[Reg], start: Reg, count: Reg) -> Reg:
        """How many of the block's keys are left without the last ones that every query masks."""
        k, vectors = self.k, range(self.tile.vectors)
        if not self.layer.masks:
            return count
        zero = k.constant(0, F32, self.tile.lanes)

        def penalties(key: Reg) -> list[Reg]:
            return [self.masked(zero, self._mask_at(query, vector, key)) for vector in vectors]

        def anywhere(conditions: Sequence[Reg]) -> Reg:
            return k.any(
                conditions[0] if len(conditions) == 1 else anywhere(conditions[1:]) | conditions[0]
            )

        pairs = zip(highest, penalties(start), strict=True)
        state = [~anywhere([~(k.maximum(first, seen) > _UNMASKED) for seen, first in pairs]), count]
        with k.when(state[0], state):
            with k.repeat(state):
                masked = ~anywhere(
                    [~(penalty <= _MASKED) for penalty in penalties(start + state[1] - 1)]
                )
                left = k.select(masked, state[1] - 1, state[1])
                state[:] = [masked & (left > 0), left]
        return state[1]

    def _attend(self, query: Reg, state: Reg, start: Reg, count: Reg) -> None:
        k = self.k
        before = self._load(state, self.state_rows - 2)
        count = self._keys_that_matter(query, before, start, count)
        with k.when(count > 0):
            highest = self._score(query, state, start, count, list(before))
            decay = [
                exp_of_negative(k, old - new) for old, new in zip(before, highest, strict=True)
            ]
            totals = self._exponentiate(count, highest)
            self._store(highest, state, self.state_rows - 2)
            self._add_to(state, self.state_rows - 1, decay, totals)
            # The decay waits in memory, as the tile needs every register.
            self._store(decay, self.scores, self.block)
            self._weigh_values(state, count)

    def _exponentiate(self, count: Reg, highest: Sequence[Reg]) -> list[Reg]:
        """Turns the scores into weights, and sums those. Several keys at once hide the latency."""
        k, tile = self.k, self.tile
        totals = [k.constant(0, F32, tile.lanes)] * tile.vectors
        most = max(_VECTORS_AT_ONCE // tile.vectors, 1)
        whole = k.quotient(count, most) * most
        for keys, start, stop in [(most, k.reg(0), whole), (1, whole, count)][:most]:
            with k.loop(start, stop, keys, totals) as i:
                scores = k.load(self.scores, F32, keys * tile.columns, i * tile.columns)
                weights = exp_of_negative(k, scores - k.joined([*highest] * keys))
                k.store(weights, self.scores, i * tile.columns)
                for number, part in enumerate(k.split(weights, tile.lanes)):
                    totals[number % tile.vectors] += part
        return totals

    def _add_to(self, state: Reg, row: Index, decay: Sequence[Reg], sums: Sequence[Reg]) -> None:
        terms = zip(self._load(state, row), decay, sums, strict=True)
        self._store([self.k.multiply_add(*term) for term in terms], state, row)

    def _score(
        self, query: Reg, state: Reg, start: Reg, count: Reg, highest: list[Reg]
    ) -> list[Reg]:
        k, layer, tile = self.k, self.layer, self.tile
        with k.loop(0, count, tile.rows, None if layer.masks else highest) as first:
            rows = [
                k.element(self.keys, F32, (first + i) * self.key_stride) for i in range(tile.rows)
            ]
            sums = multiply(k, tile, FLOAT, rows, state, [Depth(layer.depth, 1)], tile.columns)
            for row, scores in enumerate(sums):
                self._store(scores, self.scores, first + row)
                if not layer.masks:
                    highest[:] = map(k.maximum, list(highest), scores)
        if not layer.masks:
            return highest
        with k.loop(0, count, carry=highest) as i:
            scores = self._load(self.scores, i)
            scores = [
                self.masked(s, self._mask_at(query, v, start + i)) for v, s in enumerate(scores)
            ]
            self._store(scores, self.scores, i)
            highest[:] = map(k.maximum, list(highest), scores)
        return highest

    def _weigh_values(self, state: Reg, count: Reg) -> None:
        k, layer, tile = self.k, self.layer, self.tile
        turns = -(-layer.value_depth // tile.rows)
        short, tall = divmod(layer.value_depth, turns)
        border = tall * (short + 1)
        for height, start, stop in ((short + 1, 0, border), (short, border, layer.value_depth)):
            if start == stop:
                continue
            with k.loop(start, stop, height) as first:
                rows = [k.element(self.values, F32, first + i) for i in range(height)]
                depth = [Depth(count, self.value_stride)]
                sums = multiply(
                    k, tile._replace(rows=height), FLOAT, rows, self.scores, depth, tile.columns
                )
                decay = self._load(self.scores, self.block)
                for i, row in enumerate(sums):
                    self._add_to(state, first + i + layer.depth, decay, row)

    def _end(self, query: Reg, state: Reg) -> None:
        k, layer, tile = self.k, self.layer, self.tile
        count = k.minimum(k.index(layer.query.stop) - query, tile.columns)
        side = self._side(layer.value_depth)
        with k.loop(0, count, side) as lane:
            total = k.load(state, F32, side, lane + (self.state_rows - 1) * tile.columns)
            # In reverse, so that a real query overwrites those past the end that repeat it.
            rows = [
                self.row(layer.out, layer.query, query + k.minimum(lane + i, count - 1))
                for i in range(side)
            ]
            with k.loop(0, layer.value_depth, side) as d:
                weighted = (
                    k.load(state, F32, side, (d + layer.depth + i) * tile.columns + lane)
                    for i in range(side)
                )
                square = k.transposed([self.normalised(column, total) for column in weighted])
                for row, values in reversed(list(zip(rows, square, strict=True))):
                    k.store(values, row, d)


class _FewQueries(_Writer):
    def launch(self, enabled: Dim) -> Launch:
        k, layer, lanes = self.k, self.layer, self.k.target.lanes()
        loops, keys = [*layer.batch, layer.query], k.index(layer.key.stop)
        scores = k.scratch(F32, layer.key.stop)
        with k.tasks() as task:
            k.unflatten(loops, task)
            query = k.address(layer.queries.buffer, layer.queries.offset)
            with k.loop(0, keys) as i:
                k.store(
                    self._dot(query, self.row(layer.keys, layer.key, i)) * layer.scale, scores, i
                )
            highest, total = [k.constant(_LOWEST, F32, lanes)], [k.constant(0, F32, lanes)]

            def mask(first: Reg, span: Lanes) -> None:
                evaluator = Evaluator(k).across(layer.key.variable, first, span)
                masked = self.masked(k.load(scores, F32, span, first), evaluator)
                k.store(masked, scores, first, span.mask)
                highest[0] = k.maximum(highest[0], k.filled(masked, span, _LOWEST, lanes))

            vector_loop(k, 0, keys, lanes, mask, highest)
            top = k.fold_lanes(highest[0], k.maximum)

            def weigh(first: Reg, span: Lanes) -> None:
                weights = exp_of_negative(k, k.load(scores, F32, span, first) - top)
                k.store(weights, scores, first, span.mask)
                total[0] = total[0] + k.filled(weights, span, 0, lanes)

            vector_loop(k, 0, keys, lanes, weigh, total)
            divisor = k.fold_lanes(total[0], lambda a, b: a + b)

            def gather_values(first: Reg, span: Lanes) -> None:
                sums = [k.constant(0, F32, span.width)]
                with k.loop(0, keys, carry=sums) as i:
                    value = k.load(self.row(layer.values, layer.key, i), F32, span, first)
                    sums[0] = k.multiply_add(k.load(scores, F32, 1, i), value, sums[0])
                out = k.address(layer.out.buffer, layer.out.offset)
                k.store(self.normalised(sums[0], divisor), out, first)

            vector_loop(k, 0, layer.value_depth, 8 * lanes, gather_values)
        return k.launch("attention", trips(loops) * enabled, layer.flops * enabled)

    def _dot(self, a: Reg, b: Reg) -> Reg:
        k, width = self.k, min(2 * self.k.target.lanes(), self.layer.depth)
        total = k.constant(0, F32, width)
        for first in range(0, self.layer.depth, width):
            span = Lanes(min(width, self.layer.depth - first))
            x, y = (k.filled(k.load(row, F32, span, first), span, 0, width) for row in (a, b))
            total = k.multiply_add(x, y, total)
        return k.fold_lanes(total, lambda x, y: x + y)


def _copy(k: Kernel, source: Reg, target: Reg, count: int) -> None:
    def vector(first: Reg, lanes: Lanes) -> None:
        k.store(k.load(source, F32, lanes, first), target, first)

    vector_loop(k, 0, count, 64, vector)
