"""Matrix products and convolutions, as blocks of register tiles with an epilogue.

A convolution is a product whose rows are output pixels and whose depth runs over the window and the
channels. Rows are read where they lie, so nothing like im2col is stored.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tensorkiln.backends.cpu.codegen.code import Lanes
from tensorkiln.backends.cpu.codegen.function import Reg
from tensorkiln.backends.cpu.kernels import packing
from tensorkiln.backends.cpu.kernels.evaluate import Evaluator, vector_loop
from tensorkiln.backends.cpu.kernels.kernel import Context, Kernel, Launch, trips
from tensorkiln.backends.cpu.kernels.tiles import (
    Depth,
    Prefetch,
    Tile,
    choose_tile,
    multiply,
    spread_prefetch,
)
from tensorkiln.backends.cpu.plan.formula import (
    Assignment,
    Formula,
    Load,
    Loop,
    all_indices,
    merge_loops,
    stride,
)
from tensorkiln.ir import Array, Dim, dims
from tensorkiln.ir.types import BF16

# Up to this many rows, the time goes to reading the weights, and a full tile would only slow that.
_FEW_ROWS = 2
# Fewer row tiles than this cannot hide the fetching of the next panel.
_FEWEST_TILES_PER_BLOCK = 22
_TASKS_PER_THREAD = 8


@dataclass
class Constants:
    """[*outer, *depth, columns]. `key` names them, for products that share their weights."""

    key: Hashable
    matrices: Array


@dataclass
class Product:
    """`outer` loops pick a right-hand matrix; `rows` do not."""

    kind: str
    outer: list[Loop]
    rows: list[Loop]
    depth: list[Loop]
    column: Loop
    left: Load
    right: Constants | Formula
    result: Assignment

    @property
    def flops(self) -> Dim:
        return 2 * trips([*self.outer, *self.rows, *self.depth, self.column])


def product_kernels(context: Context, product: Product) -> list[Launch]:
    """One launch, or two of which the number of rows picks one at run time."""
    rows = trips(product.rows)
    tile = tile_for(context, product, context.typical(rows))
    many = dims.less(_FEW_ROWS, rows)
    # A number of rows that is a multiple of a large constant is never a few.
    if isinstance(many, int) or min(dims.terms(rows).values()) != 1 or len(product.depth) > 1:
        return [ProductWriter(context, product, tile).launch(1)]
    if tile.rows <= _FEW_ROWS:
        tile = tile_for(context, product, 48)
    return [
        ProductWriter(context, product, tile).launch(many),
        ProductWriter(context, product, tile._replace(rows=1)).launch(1 - many),
    ]


def tile_for(context: Context, product: Product, rows: int) -> Tile:
    columns, depth = context.typical(product.column.stop), context.typical(trips(product.depth))
    itemsize = max(product.left.dtype.itemsize, 4 * (product.left.dtype == BF16))
    return choose_tile(context.options.target, max(rows, 1), max(columns, 1), depth, itemsize)


class Tiles:
    """Emits single tiles of a product into a kernel."""

    def __init__(self, k: Kernel, product: Product, tile: Tile) -> None:
        self.k, self.product, self.tile = k, product, tile
        self.dtype = product.left.dtype
        self.panels = dims.ceil_div(product.column.stop, tile.columns)
        self.panel_size = trips(product.depth) * tile.columns

    def weights(self) -> Reg:
        """The first panel of the matrix that the outer loops now pick."""
        right, outer = self.product.right, self.product.outer
        assert isinstance(right, Constants)
        columns = self.tile.columns
        buffer = self.k.context.weights.add(
            (right.key, columns, self.dtype),
            self.dtype,
            packing.packed_size(right.matrices, columns),
            lambda out: packing.pack(right.matrices, len(outer), columns, out),
        )
        matrix: Dim = 0
        for loop in outer:
            matrix = matrix * loop.stop + loop.variable.dim
        return self.k.address(buffer, matrix * self.panels * self.panel_size)

    def compute(
        self,
        rows: Sequence[dict[dims.Symbol, Reg]],
        number: Reg,
        panel: Reg,
        prefetch: Prefetch | None = None,
    ) -> None:
        """The tile of panel `number`, for rows given as values of the row variables."""
        k, tile, column = self.k, self.tile, self.product.column
        whole, rest = column.stop // tile.columns, column.stop % tile.columns
        if whole != 0:
            with k.when(True if rest == 0 else number < k.index(whole)):
                self._tile(rows, number, panel, [Lanes(tile.lanes)] * tile.vectors, prefetch)
        if rest != 0:
            with k.when(True if whole == 0 else number >= k.index(whole)):
                firsts = range(0, rest if isinstance(rest, int) else tile.columns, tile.lanes)
                spans = [
                    Lanes(min(tile.lanes, rest - first))
                    if isinstance(rest, int)
                    else k.first_lanes(tile.lanes, k.index(rest - first))
                    for first in firsts
                ]
                self._tile(rows, number, panel, spans, prefetch)

    def _tile(
        self,
        rows: Sequence[dict[dims.Symbol, Reg]],
        number: Reg,
        panel: Reg,
        spans: Sequence[Lanes],
        prefetch: Prefetch | None,
    ) -> None:
        k, product, left = self.k, self.product, self.product.left
        k.fix(loop.variable for loop in product.depth)
        pointers = []
        for row in rows:
            k.variables.update(row)
            pointers.append(k.address(left.buffer, left.offset))
        tile = Tile(len(rows), len(spans), self.tile.lanes)
        depth = self._depth()
        sums = multiply(k, tile, self.dtype, pointers, panel, depth, self.tile.columns, prefetch)
        variable = product.column.variable
        for vector, lanes in enumerate(spans):
            k.variables[variable] = number * self.tile.columns + vector * tile.lanes
            shared = Evaluator(k, variable, lanes)
            shared.hoist(product.result, product.rows)
            for row, totals in zip(rows, sums, strict=True):
                k.variables.update(row)
                total = k.shuffle(totals[vector], range(lanes.width))
                Evaluator(k, variable, lanes, shared.known, total).assign(product.result)

    def _depth(self) -> list[Depth]:
        offset, pair = self.product.left.offset, 2 if self.dtype == BF16 else 1
        loops, _ = merge_loops(self.product.depth, [offset])
        steps = [(loop.stop, stride(offset, loop.variable)) for loop in loops]
        depth = []
        for position, (length, step) in enumerate(steps):
            assert step is not None
            innermost = position == len(steps) - 1
            length, step = (length // pair, step) if innermost else (length, step // pair)
            depth.append(Depth(self.k.index(length), self.k.index(step)))
        return depth


class ProductWriter:
    """A task is a block of rows by a group of panels, both sized to stay in the level 2 cache."""

    def __init__(self, context: Context, product: Product, tile: Tile) -> None:
        self.product, self.tile = product, tile
        rows = dims.maximum(trips(product.rows), 4)
        work = trips([*product.outer, *product.depth, product.column]) * rows
        self.k = Kernel(context, cycles=work // (2 * tile.lanes))
        self.tiles = Tiles(self.k, product, tile)
        indices = [product.left.offset, *all_indices(product.result)]
        loops, self.fixed = merge_loops(product.rows, indices)
        # Tiles stay within the innermost run of rows unless that wastes too much at its end.
        width = loops[-1].stop if loops else 1
        flat = isinstance(width, int) and -width % tile.rows > width // 32
        flat = flat or (len(loops) > 1 and context.typical(width) < 4 * tile.rows)
        self.lines, self.along = ([], loops) if flat else (loops[:-1], loops[-1:])
        self.tiles_per_line = dims.ceil_div(trips(self.along), tile.rows)
        self.row_tiles = trips(self.lines) * self.tiles_per_line

    def _blocking(self) -> tuple[Dim, int]:
        """The number of row blocks, and the panels in a group."""
        k, tile, product = self.k, self.tile, self.product
        step_bytes = max(k.typical(trips(product.depth)), 1) * self.tiles.dtype.itemsize
        panels, threads = max(k.typical(self.tiles.panels), 1), k.context.options.threads
        wanted = _TASKS_PER_THREAD * threads if k.parallel else 1
        matrices = max(k.typical(trips(product.outer)), 1)
        panel_bytes, cache = step_bytes * tile.columns, k.target.l2_bytes
        if isinstance(product.right, Constants) and panels * panel_bytes <= cache // 4:
            if k.typical(self.row_tiles) * matrices >= wanted // 2:
                return dims.minimum(self.row_tiles, -(-wanted // matrices)), panels
        most = max(cache // 2 // (step_bytes * tile.rows), _FEWEST_TILES_PER_BLOCK)
        blocks = dims.ceil_div(self.row_tiles, most)
        if panels * matrices < wanted:
            more = -(-wanted // (panels * matrices))
            blocks = dims.maximum(blocks, dims.minimum(more, self.row_tiles // 8))
        if not isinstance(product.right, Constants):
            return blocks, 1
        others = matrices * k.typical(blocks)
        return blocks, max(min(cache // 16 // panel_bytes, panels * others // wanted), 1)

    def launch(self, enabled: Dim) -> Launch:
        k, product, tiles = self.k, self.product, self.tiles
        blocks, group = self._blocking()
        groups = dims.ceil_div(tiles.panels, group)
        k.fix(self.fixed)
        with k.tasks() as task:
            task, which = k.divide(task, k.index(groups))
            task, block = k.divide(task, k.index(blocks)) if product.outer else (k.reg(0), task)
            k.unflatten(product.outer, task)
            first, last = (
                k.quotient(k.index(self.row_tiles) * n, k.index(blocks)) for n in (block, block + 1)
            )
            start = k.reg(0) if groups == 1 else which * group
            stop = k.minimum(start + group, k.index(tiles.panels))
            packed = None if isinstance(product.right, Constants) else self._pack_panel(start)
            with k.loop(first, last) as row_tile:
                rows = self._rows(row_tile)
                if packed is not None:
                    tiles.compute(rows, start, packed)
                else:
                    with k.loop(start, stop) as number:
                        panel = k.element(
                            tiles.weights(), tiles.dtype, number * k.index(tiles.panel_size)
                        )
                        ahead = self._prefetch(panel, group, row_tile - first, last - first)
                        tiles.compute(rows, number, panel, ahead if groups != 1 else None)
        tasks = trips(product.outer) * blocks * groups
        return k.launch(product.kind, tasks * enabled, product.flops * enabled)

    def _prefetch(self, panel: Reg, group: int, turn: Reg, turns: Reg) -> Prefetch | None:
        k, tiles = self.k, self.tiles
        if self.tile.rows <= _FEW_ROWS:
            return None
        following = k.element(panel, tiles.dtype, k.index(tiles.panel_size * group))
        pair = 2 if tiles.dtype == BF16 else 1
        steps = k.index(trips(self.product.depth) // pair)
        return spread_prefetch(
            k, self.tile, following, tiles.dtype.itemsize * pair, steps, turn, turns
        )

    def _rows(self, row_tile: Reg) -> list[dict[dims.Symbol, Reg]]:
        """Rows past the end repeat the last one, and store the same result again."""
        k = self.k
        if self.lines:
            line, row_tile = k.divide(row_tile, k.index(self.tiles_per_line))
            k.unflatten(self.lines, line)
        count, rows = trips(self.along), []
        for row in range(self.tile.rows):
            position = row_tile * self.tile.rows + row
            if row and not dims.at_least((count - 1) % self.tile.rows, row):
                position = k.minimum(position, k.index(count - 1))
            k.unflatten(self.along, position)
            rows.append({loop.variable: k.variables[loop.variable] for loop in self.along})
        return rows

    def _pack_panel(self, number: Reg) -> Reg:
        """Copies a panel of a right-hand side that is not constant. Missing columns are zero."""
        k, product, columns = self.k, self.product, self.tile.columns
        right, panel = product.right, k.scratch(self.tiles.dtype, self.tiles.panel_size)
        assert isinstance(right, Formula)
        first = number * columns
        width: Reg | int = columns
        if product.column.stop % columns != 0:
            width = k.minimum(k.index(product.column.stop) - first, columns)
        with k.loop(0, k.index(trips(product.depth))) as step:
            k.unflatten(product.depth, step)
            if isinstance(width, Reg):
                k.store(k.constant(0, right.dtype, columns), panel, step * columns)

            def copy(offset: Reg, lanes: Lanes) -> None:
                values = Evaluator(k).across(product.column.variable, first + offset, lanes)
                item = k.splat(values.value(right), lanes.width)
                k.store(item, panel, step * columns + offset, lanes.mask)

            vector_loop(k, 0, width, self.tile.lanes, copy)
        return panel
