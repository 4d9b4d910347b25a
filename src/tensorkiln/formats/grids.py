"""Tensors on one integer grid, and the ops that only move their elements, as writers see them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from tensorkiln import ops
from tensorkiln.ir import Array, DType, Op, Region, Value
from tensorkiln.ir.types import F32, I16
from tensorkiln.passes.matching import VIEWS
from tensorkiln.quantization.grids import Grid
from tensorkiln.rewrite import Rewriter, Rules


def grid_holding(numbers: Array, dtype: DType) -> Grid:
    """The finest one. Even zeros get a fine one, so that they do not coarsen a sum's kernel."""
    low, high = float(numbers.min(initial=0)), float(numbers.max(initial=0))
    step = max(-low, high) / 32767 if dtype == I16 else (high - low) / 255
    scale = float(np.float32(step)) if step >= np.finfo(F32).tiny else 2.0**-24
    return Grid(scale, 0 if dtype == I16 else np.iinfo(dtype).min - round(low / scale), dtype)


def grid_of(op: Op | None) -> Grid | None:
    """That of a quantize or dequantize, if other runtimes' integer kernels take it."""
    grid = Grid.of(op)
    if grid is None or not np.finfo(F32).tiny <= grid.scale < np.inf:
        return None
    return None if grid.dtype == I16 and grid.zero_point else grid


def grid_behind(value: Value) -> Grid | None:
    """The grid that these real numbers are known to lie on."""
    while op := value.producer(*VIEWS):
        value = op.operands[0]
    return grid_of(value.producer(ops.dequantize))


def moved_operands(op: Op) -> Sequence[Value]:
    """The operands among whose elements the op only chooses, if that is all it does."""
    if op.kind in (*VIEWS, ops.concat, ops.pad, ops.maximum, ops.minimum):
        return op.operands
    if op.kind is ops.select:
        return op.operands[1:]
    extreme = op.kind in (ops.reduce, ops.reduce_window) and op.combine in ("max", "min")
    nearest = op.kind is ops.resize and op.mode == "nearest" and not any(op.crops)
    return op.operands[:1] if extreme or nearest or op.kind is ops.gather else ()


def _moves_on_grids(body: Region, dtypes: Collection[DType]) -> dict[Op, Grid]:
    """The ops that move integers, where all that those come from and go to agree on one grid."""
    neighbours: dict[Value, list[Value]] = defaultdict(list)
    claims: dict[Value, set[Grid | None]] = defaultdict(set)
    for op in body.walk():
        if op.kind in (ops.quantize, ops.dequantize):
            claims[op.result if op.kind is ops.quantize else op.operands[0]].add(grid_of(op))
        for x in moved_operands(op):
            if x.dtype in dtypes:
                neighbours[op.result] += [x] if x.constant is None else []
                neighbours[x] += [op.result] if x.constant is None else []
    found, seen = {}, set[Value]()
    for start in neighbours:
        if start in seen:
            continue
        web = [start]
        seen.add(start)
        for value in web:
            web += (fresh := [x for x in dict.fromkeys(neighbours[value]) if x not in seen])
            seen.update(fresh)
        grids = {grid for value in web for grid in claims[value]}
        if len(grids) == 1 and (grid := grids.pop()):
            found.update({x.op: grid for x in web if x.op and moved_operands(x.op)})
    return found


def move_real_numbers(body: Region, dtypes: Collection[DType], *, paired: bool) -> None:
    """Moves the real numbers that integers of these dtypes stand for, in place of the integers.

    If `paired`, each such op is still followed by a quantize and a dequantize.
    """
    moves, rules = _moves_on_grids(body, dtypes), Rules(merge_duplicates=True)
    lies_on: dict[Value, Grid] = {}

    @rules.rule()
    def move_as_floats(op: Op, b: Rewriter) -> Value | None:
        if (grid := moves.get(op)) is None:
            return None
        parameters = grid.parameters(b)

        def real(x: Value) -> Value:
            if x.constant is not None and not x.rank:
                return b.constant(grid.real(x.constant))
            return b.emit(ops.dequantize, x, *parameters)

        data = range(len(op.operands))[op.kind is ops.select :][: len(moved_operands(op))]
        result = b.again(op, *(real(x) if at in data else x for at, x in enumerate(op.operands)))
        if not paired:
            lies_on[result] = grid
        return b.emit(ops.quantize, result, *parameters)

    @rules.rule(ops.dequantize)
    def skip_way_back(op: Op, b: Rewriter) -> Value | None:
        back = op.operands[0].producer(ops.quantize)
        grid = back and lies_on.get(back.operands[0])
        return back.operands[0] if back and grid and grid == grid_of(back) == grid_of(op) else None

    if moves:
        rules.sweep(body)
