"""The order in which a product's tiles are visited, and how threads share them."""

from __future__ import annotations

from tensorkiln.backends.cpu.codegen.function import Reg
from tensorkiln.backends.cpu.kernels.kernel import Context, Kernel, Launch, trips
from tensorkiln.backends.cpu.kernels.product import Constants, Product, Row, Tiles, tiles_for
from tensorkiln.backends.cpu.kernels.tiles import Prefetch, spread_prefetch
from tensorkiln.backends.cpu.plan.formula import all_indices, merge_loops
from tensorkiln.ir import Dim, dims
from tensorkiln.ir.types import BF16

# Up to this many rows, the time goes to reading the weights, and a full tile would only slow that.
_FEW_ROWS = 2
_USUAL_ROWS = 48
# Fewer row tiles than this cannot hide the fetching of the next panel.
_FEWEST_TILES_PER_BLOCK = 22
_TASKS_PER_THREAD = 8


def product_kernels(context: Context, product: Product) -> list[Launch]:
    """One launch, or two of which the number of rows picks one at run time."""
    rows = trips(product.rows)
    many, typical = dims.less(_FEW_ROWS, rows), context.typical(rows)
    if (
        isinstance(rows, int)
        or max(dims.terms(rows).values()) > _FEW_ROWS
        or product.kind == "conv"
    ):
        return [_Blocks(context, tiles_for(context, product, typical)).launch(1)]
    tiles = tiles_for(context, product, typical if typical > _FEW_ROWS else _USUAL_ROWS)
    single = type(tiles)(product, tiles.tile._replace(rows=1))
    return [_Blocks(context, tiles).launch(many), _Blocks(context, single).launch(1 - many)]


class _Blocks:
    """A task is a block of rows by a group of panels, both sized to stay in the level 2 cache."""

    def __init__(self, context: Context, tiles: Tiles) -> None:
        self.tiles, self.product = tiles, tiles.product
        product, height = tiles.product, tiles.tile.rows
        rows = dims.maximum(trips(product.rows), 4)
        work = trips([*product.outer, *product.depth]) * tiles.panels * tiles.columns * rows
        self.k = Kernel(context, cycles=work // (2 * tiles.tile.lanes))
        indices = [product.left.offset, *all_indices(product.result)]
        loops, self.fixed = merge_loops(product.rows, indices)
        # Tiles stay within the innermost run of rows unless that wastes too much at its end.
        width = loops[-1].stop if loops else 1
        flat = isinstance(width, int) and -width % height > width // 32
        self.lines, self.along = ([], loops) if flat else (loops[:-1], loops[-1:])
        self.tiles_per_line = dims.ceil_div(trips(self.along), height)
        self.row_tiles = trips(self.lines) * self.tiles_per_line

    def _blocking(self) -> tuple[Dim, int]:
        """The number of row blocks, and the panels in a group."""
        k, tiles, product = self.k, self.tiles, self.product
        step_bytes = max(k.typical(trips(product.depth)), 1) * tiles.dtype.itemsize
        panels, matrices = max(k.typical(tiles.panels), 1), max(k.typical(trips(product.outer)), 1)
        wanted = _TASKS_PER_THREAD * k.context.options.threads if k.parallel else 1
        panel_bytes, cache = step_bytes * tiles.columns, k.target.l2_bytes
        constant = isinstance(product.right, Constants)
        cached = constant and panels * panel_bytes <= cache // 4
        if cached and k.typical(self.row_tiles) * matrices >= wanted // 2:
            return dims.minimum(self.row_tiles, -(-wanted // matrices)), panels
        most = max(cache // 2 // (step_bytes * tiles.tile.rows), _FEWEST_TILES_PER_BLOCK)
        blocks = dims.ceil_div(self.row_tiles, most)
        if panels * matrices < wanted:
            more = -(-wanted // (panels * matrices))
            blocks = dims.maximum(blocks, dims.minimum(more, self.row_tiles // 8))
        if not constant:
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
            task, block = k.divide(task, k.index(blocks))
            k.unflatten(product.outer, task)
            first, last = k.share(k.index(self.row_tiles), block, k.index(blocks))
            start = which * group
            count = (
                group
                if tiles.panels % group == 0
                else k.minimum(k.index(tiles.panels) - start, group)
            )
            first_panel = tiles.panel(k, start)
            with k.loop(first, last) as row_tile:
                rows = self._rows(row_tile)
                with k.loop(0, count) as number:
                    panel = k.element(first_panel, tiles.dtype, number * k.index(tiles.panel_size))
                    ahead = None
                    if groups != 1 and isinstance(product.right, Constants):
                        ahead = self._prefetch(panel, group, row_tile - first, last - first)
                    tiles.compute(k, rows, start + number, panel, ahead)
        tasks = trips(product.outer) * blocks * groups
        return k.launch(product.kind, tasks * enabled, product.flops * enabled)

    def _prefetch(self, panel: Reg, group: int, turn: Reg, turns: Reg) -> Prefetch | None:
        k, tiles = self.k, self.tiles
        if tiles.tile.rows <= _FEW_ROWS:
            return None
        following = k.element(panel, tiles.dtype, k.index(tiles.panel_size * group))
        pair = 2 if tiles.dtype == BF16 else 1
        steps, itemsize = k.index(trips(self.product.depth) // pair), tiles.dtype.itemsize * pair
        return spread_prefetch(k, tiles.tile, following, itemsize, steps, turn, turns)

    def _rows(self, row_tile: Reg) -> list[Row]:
        if self.lines:
            line, row_tile = self.k.divide(row_tile, self.k.index(self.tiles_per_line))
            self.k.unflatten(self.lines, line)
        return self.tiles.rows(self.k, self.along, row_tile)
