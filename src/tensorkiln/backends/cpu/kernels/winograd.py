"""Winograd's minimal filtering for 3x3 convolutions: 2.25 or 4 times fewer multiplications.

A task takes a block of tiles through the input transform, one product for each point of the tile,
and the output transform, so the transformed tensors never leave the cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.backends.cpu.codegen.code import Lanes
from tensorkiln.backends.cpu.codegen.function import Reg
from tensorkiln.backends.cpu.kernels import minimal, packing
from tensorkiln.backends.cpu.kernels.dots import FLOAT, dot_for, speed
from tensorkiln.backends.cpu.kernels.evaluate import Evaluator, vector_loop
from tensorkiln.backends.cpu.kernels.kernel import Context, Kernel, Launch, trips
from tensorkiln.backends.cpu.kernels.tiles import Depth, choose_tile, multiply, spread_prefetch
from tensorkiln.backends.cpu.plan.formula import Assignment, Loop
from tensorkiln.backends.cpu.plan.storage import View
from tensorkiln.backends.cpu.target import Target
from tensorkiln.ir import Array, DType, dims
from tensorkiln.ir.types import F32, I16, I32

_SKEW = 16


def best_tile(
    target: Target,
    result: Sequence[int],
    depth: int,
    dtype: DType,
    sizes: Sequence[int] = minimal.TILES,
    direct: DType | None = None,
) -> int | None:
    """The fastest size of tile by a model of arithmetic and weight traffic; None for none.

    `direct` is the dtype that the plain convolution would multiply, if that is another.
    """
    lanes, (batch, height, width, features) = target.lanes(), result
    if lanes == 1:
        return None  # A microcontroller has no room for the transformed filters.
    vectors_in, vectors_out = -(-depth // target.lanes(dtype.itemsize)), -(-features // lanes)

    def cycles(rows: int, points: int, dtype: DType) -> float:
        return max(
            rows * points * depth * vectors_out / (2 * speed(target, dtype)),
            dtype.itemsize * points * depth * features / target.streamed_bytes,
        )

    plain = cycles(batch * height * width, 9, dtype if direct is None else direct)
    costs: dict[int | None, float] = {None: 0.9 * plain}
    for tile in sizes:
        tiles, points = batch * -(-height // tile) * -(-width // tile), (tile + 2) ** 2
        costs[tile] = cycles(tiles, points, dtype) + 4 * tiles * points * (vectors_in + vectors_out)
    return min(costs, key=costs.__getitem__)


@dataclass
class Winograd:
    """`loops` are the result's batch, height, width and features."""

    size: int
    source: View
    key: Hashable
    filters: Array
    loops: list[Loop]
    result: Assignment


class WinogradWriter:
    def __init__(self, context: Context, layer: Winograd) -> None:
        self.layer, self.side = layer, layer.size + 2
        self.points = self.side**2
        self.features, self.depth = layer.filters.shape[:2]
        batch, height, width = (loop.stop for loop in layer.loops[:3])
        self.grid = (dims.ceil_div(height, layer.size), dims.ceil_div(width, layer.size))
        self.count = batch * dims.product(self.grid)
        target, typical = context.options.target, max(context.typical(self.count), 1)
        self.dtype = layer.source.buffer.dtype
        self.dot = FLOAT if self.dtype == F32 else dot_for(target, I16, I16, I32)
        self.scheme = (minimal.Floats if self.dtype == F32 else minimal.Integers)(layer.size)
        work = self.count * self.points * self.depth * self.features
        self.k = Kernel(context, cycles=work // (2 * target.lanes()))
        self.tile = choose_tile(
            target, typical, self.features, self.dot, narrow_last_panel=False, uneven_rows=True
        )
        self.panels = -(-self.features // self.tile.columns)

        # Each block reads all the weights, so blocks are small only where the weights stay cached.
        tile_bytes, rows = self.dtype.itemsize * self.points * self.depth, self.tile.rows
        weight_bytes = tile_bytes * self.features
        least = 3 * rows if weight_bytes <= target.l2_bytes else 28
        self.block = -(-max(target.l2_bytes // 4 // tile_bytes, least) // rows) * rows
        self.blocks = dims.ceil_div(self.count, self.block)
        threads = context.options.threads if self.k.parallel else 1
        blocks = -(-typical // self.block)
        self.usual_turns = -(-typical // (blocks * rows))
        self.shares = (
            min(threads // math.gcd(blocks, threads), self.panels) if blocks < 4 * threads else 1
        )
        # Planes that lie a multiple of 4 KiB apart would fight over the same cache sets.
        self.input_plane = self.block * self.depth + _SKEW * 4 // self.dtype.itemsize
        self.output_plane = self.block * self.tile.columns + _SKEW

    def launch(self) -> Launch:
        k, layer = self.k, self.layer
        inputs = k.scratch(self.dtype, self.points * self.input_plane)
        outputs = k.scratch(self.dot.total, self.points * self.output_plane)
        panel_size = self.points * self.depth * self.tile.columns
        key = (layer.key, layer.size, self.tile.columns)
        weights = k.address(
            k.context.weights.add(key, self.dtype, self.panels * panel_size, self._pack)
        )
        with k.tasks() as task:
            share, block = (
                k.divide(task, k.index(self.blocks)) if self.shares > 1 else (k.reg(0), task)
            )
            first, last = k.share(k.index(self.count), block, k.index(self.blocks))
            with k.loop(first, last) as tile:
                self._transform_input(
                    tile, k.element(inputs, self.dtype, (tile - first) * self.depth)
                )
            start, stop = k.share(self.panels, share, self.shares)
            with k.loop(start, stop) as panel:
                self._multiply(
                    inputs,
                    k.element(weights, self.dtype, panel * panel_size),
                    outputs,
                    last - first,
                )
                with k.loop(first, last) as tile:
                    sums = k.element(outputs, self.dot.total, (tile - first) * self.tile.columns)
                    self._transform_output(tile, panel, sums)
        flops = 2 * 9 * self.depth * trips(layer.loops)
        return k.launch(f"winograd{layer.size}", self.blocks * self.shares, flops)

    def _pack(self, out: Array) -> None:
        columns, transform = self.tile.columns, self.scheme.filters()
        for number, panel in enumerate(out.reshape(self.panels, self.points, self.depth, columns)):
            part = self.layer.filters[number * columns : (number + 1) * columns]
            taps = part.transpose(2, 3, 1, 0).reshape(9, -1)
            # BLAS would round differently with each number of threads.
            points = np.einsum("pt,tn->pn", transform, taps).reshape(self.points, self.depth, -1)
            packing.pack(points, 1, columns, panel, self.dot.step)

    def _corner(self, tile: Reg) -> tuple[Reg, Reg, Reg]:
        k = self.k
        rest, across = k.divide(tile, k.index(self.grid[1]))
        image, down = k.divide(rest, k.index(self.grid[0]))
        return image, down * self.layer.size, across * self.layer.size

    def _transform_input(self, tile: Reg, out: Reg) -> None:
        k, source, side = self.k, self.layer.source, range(self.side)
        strides = [k.index(step) for step in source.strides[:3]]
        corner = k.address(source.buffer, source.offset)
        for position, step in zip(self._corner(tile), strides, strict=True):
            corner = k.element(corner, self.dtype, position * step)

        def channels(first: Reg, lanes: Lanes) -> None:
            here = k.element(corner, self.dtype, first)
            rows = [
                self.scheme.inputs(
                    k,
                    [
                        k.load(here, self.dtype, lanes, strides[1] * i + strides[2] * j)
                        for j in side
                    ],
                )
                for i in side
            ]
            for j in side:
                for i, value in enumerate(self.scheme.inputs(k, [row[j] for row in rows])):
                    k.store(value, out, first + (i * self.side + j) * self.input_plane)

        vector_loop(k, 0, self.depth, k.target.lanes(self.dtype.itemsize), channels)

    def _multiply(self, inputs: Reg, weights: Reg, outputs: Reg, count: Reg) -> None:
        """Tiles of two heights cover almost any number of rows exactly."""
        k, tile, step = self.k, self.tile, self.dot.step
        turns = k.quotient(count + (tile.rows - 1), tile.rows)
        tall = k.maximum(count - turns * (tile.rows - 1), 0)
        with k.loop(0, self.points) as point:
            panel = k.element(weights, self.dtype, point * (self.depth * tile.columns))
            following = k.element(panel, self.dtype, self.depth * tile.columns)
            for height, start, stop in ((tile.rows, k.reg(0), tall), (tile.rows - 1, tall, turns)):
                if height == 0:
                    continue
                with k.loop(start, stop) as turn:
                    first = turn * height + start
                    source = k.element(
                        inputs, self.dtype, point * self.input_plane + first * self.depth
                    )
                    rows = [
                        k.element(source, self.dtype, row * self.depth) for row in range(height)
                    ]
                    ahead = spread_prefetch(
                        k,
                        tile,
                        following,
                        self.dtype.itemsize * step,
                        self.depth // step,
                        turn,
                        turns,
                        self.usual_turns,
                    )
                    shape, depth = tile._replace(rows=height), [Depth(self.depth // step, step)]
                    sums = multiply(k, shape, self.dot, rows, panel, depth, tile.columns, ahead)
                    out = k.element(
                        outputs, self.dot.total, point * self.output_plane + first * tile.columns
                    )
                    for position, total in enumerate(total for row in sums for total in row):
                        k.store(total, out, position * tile.lanes)

    def _transform_output(self, tile: Reg, panel: Reg, sums: Reg) -> None:
        k, layer, side = self.k, self.layer, range(self.side)
        batch, height, width, feature = layer.loops
        k.variables[batch.variable], top, left = self._corner(tile)

        def inside(loop: Loop, position: Reg, offset: int) -> Reg | bool:
            k.variables[loop.variable] = position + offset
            certain = offset == 0 or dims.at_least((loop.stop - 1) % layer.size, offset)
            return certain or position + offset < k.index(loop.stop)

        def features(first: Reg, lanes: Lanes) -> None:
            k.variables[feature.variable] = panel * self.tile.columns + first
            here = k.element(sums, self.dot.total, first)
            columns = [
                self.scheme.outputs(
                    k,
                    [
                        k.load(
                            here,
                            self.dot.total,
                            lanes.width,
                            (i * self.side + j) * self.output_plane,
                        )
                        for i in side
                    ],
                )
                for j in side
            ]
            shared = Evaluator(k, feature.variable, lanes)
            shared.hoist(layer.result, [height, width])
            for i in range(layer.size):
                with k.when(inside(height, top, i)):
                    for j, value in enumerate(
                        self.scheme.outputs(k, [column[i] for column in columns])
                    ):
                        with k.when(inside(width, left, j)):
                            total = self.scheme.finished(value)
                            each = Evaluator(k, feature.variable, lanes, shared.known, total)
                            each.assign(layer.result)

        self._over_panel(panel, features)

    def _over_panel(self, panel: Reg, body: Callable[[Reg, Lanes], None]) -> None:
        k, tile = self.k, self.tile
        left = self.features - panel * tile.columns
        rest = self.features % tile.lanes
        whole = (
            tile.columns
            if self.features % tile.columns == 0
            else k.minimum(left - rest, tile.columns)
        )
        with k.loop(0, whole, tile.lanes) as first:
            body(first, Lanes(tile.lanes))
        if rest:
            with k.when(left < tile.columns):
                body(left - rest, Lanes(rest))
