"""Layout assignment: which order of axes each op runs in. Inputs and outputs keep theirs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from tensorkiln import ops
from tensorkiln.ir import Op, Region, Value
from tensorkiln.passes.axes import inverse
from tensorkiln.passes.layout.choice import Choice
from tensorkiln.passes.layout.passages import Passage, unchanged
from tensorkiln.passes.simplify import simplify, views
from tensorkiln.rewrite import Fuel, Rewriter, Rules

_HAVE_CHANNELS = (ops.conv, ops.conv_transpose, ops.integer_conv, ops.grid_sample)


def assign_layout(region: Region, fuel: Fuel | None = None, *, channels_last: bool) -> None:
    """Gives every convolution this layout, and the other ops the one that moves least data."""
    switches = {}
    for op in region.walk():
        if op.kind in _HAVE_CHANNELS and op.channels_last != channels_last:
            to_last = (0, *range(2, op.result.rank), 1)
            order = to_last if channels_last else inverse(to_last)
            orders = [order, *(unchanged(x.rank) for x in op.operands[1:])]
            switches[op] = Passage(orders, order, {"channels_last": channels_last})
    # A back end may rely on the layout that it asked for, so this takes no fuel.
    _reorder(region, switches)
    minimise_transposes(region, fuel)


def minimise_transposes(region: Region, fuel: Fuel | None = None) -> None:
    if not any(op.kind is ops.transpose for op in region.walk()):
        return
    _reorder(region, {})
    _move(region, Choice.sink, fuel)
    if _move(region, Choice.hoist, fuel):
        _move(region, Choice.sink, fuel)
    simplify(region, fuel, recognise=False)


def _move(
    region: Region, choose: Callable[[Choice], Mapping[Op, Passage]], fuel: Fuel | None
) -> bool:
    chosen = {op: p for each in _regions(region) for op, p in choose(Choice(each)).items()}
    if not chosen or (fuel and fuel.empty):
        return False
    # One unit for all: a part of the choice could move more data than none of it.
    if fuel:
        fuel.spend(f"{choose.__name__}_transposes", next(iter(chosen)))
    _reorder(region, chosen)
    return True


def _regions(region: Region) -> Iterator[Region]:
    yield region
    for op in region.walk():
        yield from op.regions


def _reorder(region: Region, chosen: Mapping[Op, Passage]) -> None:
    """Puts each chosen op between transposes, and merges those that meet."""
    rules = Rules(merge_duplicates=True)
    rules.rule(ops.transpose)(views.merge_transposes)

    @rules.rule()
    def change_order(op: Op, b: Rewriter) -> Sequence[Value] | None:
        if (passage := chosen.get(op)) is None:
            return None
        operands = map(b.transpose, op.operands, passage.operands)
        results = b.again_all(op, *operands, **passage.attrs)
        return [b.transpose(value, inverse(passage.result)) for value in results]

    rules.apply(region)
