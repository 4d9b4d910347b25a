"""The inner tensors of a module: which there are, what they hold, and what that stands for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorkiln import pipeline
from tensorkiln.backends.signature import Signature, UnmetAssumption
from tensorkiln.formats.grids import grid_of, moved_operands
from tensorkiln.interpret import Interpreter
from tensorkiln.ir import Array, Module, Op, Region, TensorType, Value
from tensorkiln.ir.graph import Facts
from tensorkiln.ir.traverse import copy_module, reads
from tensorkiln.quantization.grids import Grid


class Seen(NamedTuple):
    name: str | None
    array: Array


def settled(module: Module, inputs: Mapping[str, Array]) -> Module:
    """The module itself if it takes these inputs, or else one that is read for them."""
    pipeline.refuse_unknown_ops(module)
    if not module.pending:
        with contextlib.suppress(UnmetAssumption):
            Signature.split_from(copy_module(module)).bind(arguments(module, inputs))
            return module
    shapes = {name: x.shape for name, x in inputs.items() if isinstance(x, np.ndarray)}
    values: dict[str, Array] = {}
    while module.reread:
        module = module.reread(Facts(shapes, values))
        if not module.pending or module.pending.needs.values <= values.keys():
            break
        values |= {name: inputs[name] for name in module.pending.needs.values}
    return module


def arguments(module: Module, inputs: Mapping[str, Array]) -> list[Array]:
    return [inputs[name] for name in module.input_names]


def downstream(region: Region, values: Iterable[Value], starts: Callable[[Op], bool]) -> set[Value]:
    """These values, the results of the ops that `starts` picks, and all that comes of them."""
    found = set(values)
    for op in region.ops:
        if starts(op) or not found.isdisjoint(reads(op)):
            found.update(op.results)
    return found


def varying(region: Region) -> set[Value]:
    """All but weights, and what is worked out from them and from shapes."""
    return downstream(region, region.params, lambda op: bool(op.effect or op.defines))


def computed(region: Region) -> list[Value]:
    """The varying tensors outside branches and loops, in the order that they are computed."""
    found = varying(region)
    results = (x for op in region.ops for x in op.results)
    return [x for x in results if x in found and isinstance(x.type, TensorType)]


def observe(
    module: Module, inputs: Mapping[str, Array], see: Callable[[Value, Array], None]
) -> None:
    """Shows each of the computed tensors, as real numbers."""
    wanted, grids = set(computed(module.body)), grids_of(module.body)

    def show(value: Value, array: Any) -> None:
        if value in wanted:
            see(value, real(array, grids.get(value)))

    Interpreter(show).call(module.body, arguments(module, inputs))


def recorded(module: Module, inputs: Mapping[str, Array]) -> list[Seen]:
    seen: list[Seen] = []
    observe(module, inputs, lambda value, array: seen.append(Seen(value.name, array)))
    return seen


def grids_of(region: Region) -> dict[Value, Grid]:
    """The grid that each tensor lies on, or is about to be rounded to."""
    grids: dict[Value, Grid] = {}
    for op in region.ops:
        if grid := grid_of(op):
            grids[op.result] = grid
            grids.setdefault(op.operands[0], grid)
        elif (moved := moved_operands(op)) and moved[0] in grids:
            grids[op.result] = grids[moved[0]]
    for op in reversed(region.ops):
        for x in moved_operands(op):
            if op.result in grids:
                grids.setdefault(x, grids[op.result])
    return grids


def real(array: Array, grid: Grid | None) -> Array:
    return grid.real(array) if grid and array.dtype == grid.dtype else array
