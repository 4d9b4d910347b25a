"""Turning float operators between DEQUANTIZE and QUANTIZE into integer ones.

Each new operator is followed by a DEQUANTIZE that gives the old result, for the readers that stay
in float. Pruning then removes all the conversions that nothing needs.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorkiln.formats.tflite.writing.fusion import prune
from tensorkiln.formats.tflite.writing.graph import Accepts, Operator, Subgraph, Tensor
from tensorkiln.formats.tflite.writing.integer_kernels import (
    KERNELS,
    Site,
    natural_grid,
    needs_unsigned,
)
from tensorkiln.formats.tflite.writing.versions import version
from tensorkiln.ir import DType
from tensorkiln.ir.types import F32, I8, I16, U8
from tensorkiln.quantization.grids import Grid

# QUANTIZE has kernels between these dtypes. Other changes go through floats.
_REQUANTIZED = {(I8, I8), (I8, U8), (U8, I8), (U8, U8), (I16, I8), (I16, I16)}
# Beyond this ratio of scales, its fixed-point product overflows.
_STEEPEST = 2**14
# Ops that may round an operand which the graph does not, by up to half this many of their steps.
_CHAINED = ("ADD", "SUB", "MUL", "NEG", "RELU", "RELU6", "RELU_N1_TO_1", "MAXIMUM", "MINIMUM")
_SLACK = 4


def use_integer_kernels(graph: Subgraph, accepts: Accepts | None) -> None:
    for op in graph.operators:
        for subgraph in op.subgraphs:
            use_integer_kernels(subgraph, accepts)
    if any(op.name == "DEQUANTIZE" for op in graph.operators):
        Conversion(graph, accepts).run()
        prune(graph)


def _wanted_grids(graph: Subgraph) -> dict[Tensor | None, Grid | None]:
    """The grid, if there is one, that a float tensor can be rounded to with no reader noticing."""
    wanted: dict[Tensor | None, Grid | None] = dict.fromkeys(graph.outputs)
    for op in reversed(graph.operators):
        kernel = KERNELS.get(op.name)
        if op.name == "SHAPE":
            continue
        if op.name == "QUANTIZE":
            grid = op.outputs[0].grid
        else:
            grid = wanted.get(op.outputs[0]) if kernel and kernel.chooses else None
        for x in op.inputs:
            known = wanted.get(x, grid)
            wanted[x] = grid if grid and known and grid.matches(known) else None
    return wanted


def _allowed_steps(
    graph: Subgraph, wanted: Mapping[Tensor | None, Grid | None], reaches: Mapping[Any, float]
) -> dict[Tensor | None, float]:
    """For tensors inside a run of arithmetic, the coarsest grid that its end would hardly feel."""
    allowed: dict[Tensor | None, float] = dict.fromkeys(graph.outputs, 0.0)
    for op in reversed(graph.operators):
        result = op.outputs[0] if op.outputs else None
        grid = wanted.get(result)
        step = grid.scale * _SLACK if grid else allowed.get(result, 0.0)
        for position, x in enumerate(op.inputs):
            own = step if op.name in _CHAINED else 0.0
            if op.name == "MUL":
                other = op.inputs[1 - position]
                assert other is not None
                size = (
                    reaches.get(other) if other.data is None else np.abs(other.data).max(initial=0)
                )
                own = own / size if size else 0.0
            allowed[x] = min(own, allowed.get(x, math.inf))
    return allowed


class Conversion:
    def __init__(self, graph: Subgraph, accepts: Accepts | None) -> None:
        self.graph, self.accepts = graph, accepts
        self.wanted = _wanted_grids(graph)
        # The scales of the grids that round half up.
        self.ties_up = {
            grid.scale for op in graph.operators if op.ties_up and (grid := op.outputs[0].grid)
        }
        self._dequantized = {
            op.outputs[0]: op.inputs[0] for op in graph.operators if _is_reading(op)
        }
        reaches = {real: x.grid.reach for real, x in self._dequantized.items() if x and x.grid}
        self._allowed = _allowed_steps(graph, self.wanted, reaches)
        self.operators: list[Operator] = []
        # The integers that each float tensor is the dequantization of.
        self.stored: dict[Tensor | None, Tensor] = {}
        self._sources: dict[Tensor, Tensor] = {}
        self._copies: dict[tuple[Tensor, Grid], Tensor] = {}
        self._replaced: dict[Tensor | None, Tensor] = {}
        self._ends = {*graph.inputs, *graph.outputs}
        self._origin = ""
        # Whether the target refuses the kernels that take weights with a zero point.
        self.lacks_unsigned = False

    def run(self) -> None:
        graph = self.graph
        needs = {needs_unsigned(op, self._dequantized): op for op in graph.operators}
        self.lacks_unsigned = True in needs and not self._takes_unsigned(needs[True])
        # A change of signedness costs a pass over the tensor, so the layers choose for all ops.
        byte = (
            U8 if True in needs and not self.lacks_unsigned else I8 if {*needs} - {None} else None
        )
        for op in graph.operators:
            self._origin = op.source
            op.inputs = [self._replaced.get(x, x) for x in op.inputs]
            if op.name == "QUANTIZE":
                self._quantize(op)
            elif _is_reading(op):
                self._dequantize(op)
            elif op.name not in KERNELS or not self._convert(op, byte):
                self.operators.append(op)
        graph.outputs = [self._replaced.get(x, x) for x in graph.outputs]
        graph.operators = self.operators

    def _takes_unsigned(self, layer: Operator) -> bool:
        def unsigned(x: Tensor) -> Tensor:
            return (self._dequantized.get(x) or x).on(Grid(1, 0, U8))

        inputs = [x and unsigned(x) for x in layer.inputs]
        trial = dataclasses.replace(
            layer, inputs=inputs, outputs=list(map(unsigned, layer.outputs))
        )
        return not self.accepts or self.accepts(trial)

    def _emit(self, name: str, x: Tensor, result: Tensor) -> Tensor:
        op = Operator(name, [x], [result], source=self._origin)
        op.version = version(op)
        self.operators.append(op)
        return result

    def _requantize(self, x: Tensor, result: Tensor) -> Tensor:
        old, new = x.grid, result.grid
        self._sources[result] = x
        if old and new and ((old.dtype, new.dtype) not in _REQUANTIZED or _steep(old, new)):
            real = dataclasses.replace(x, dtype=F32, name=None, data=None, quantization=None)
            x = self._emit("DEQUANTIZE", x, real)
        return self._emit("QUANTIZE", x, result)

    def on(self, x: Tensor, grid: Grid) -> Tensor:
        """The numbers that the integers `x` stand for, rounded to this grid."""
        own = x.grid
        assert own is not None
        if own == grid:
            return x
        if x.data is not None:
            return x.on(grid)
        if own.matches(grid) and x in self._sources:
            x = self._sources[x]
        if x.grid == grid:
            return x
        if (x, grid) not in self._copies:
            self._copies[x, grid] = self._requantize(x, x.on(grid))
        return self._copies[x, grid]

    def _dequantize(self, op: Operator) -> None:
        (x,), (result,) = op.inputs, op.outputs
        assert x is not None
        source = self._sources.get(x, x)
        self.stored[result] = (
            source if source.grid and x.grid and source.grid.matches(x.grid) else x
        )
        self._emit("DEQUANTIZE", self.stored[result], result)

    def _quantize(self, op: Operator) -> None:
        (x,), (result,) = op.inputs, op.outputs
        assert x is not None
        source = self.stored.get(x, x)
        source = source if source.grid else x
        is_output = result in self._ends
        taken = is_output and (source in self._ends or source.data is not None)
        if source.grid != result.grid or taken:
            self._requantize(source, result)
            return
        self._replaced[result], source.name = source, source.name or result.name
        if is_output:
            self._ends.add(source)

    def _convert(self, op: Operator, byte: DType | None) -> bool:
        """Takes the first integer operator that the target accepts, or else a float one it does."""
        kernel = KERNELS[op.name]
        grids = [grid for x in op.inputs if x in self.stored and (grid := self.stored[x].grid)]
        if not grids:
            return False
        wanted = self.wanted.get(op.outputs[0])
        if any(grid.dtype == I16 for grid in (*grids, *filter(None, [wanted]))):
            dtypes = [I16]
        else:
            dtypes = [U8, I8] if (grids[0].dtype if byte is None else byte) == U8 else [I8, U8]
        refused: list[Operator] = []
        for dtype in (dtype for dtype in dtypes if dtype in kernel.dtypes):
            site = Site(self, op, dtype, wanted and wanted.held_in(dtype))
            if not wanted and (step := self._allowed.get(op.outputs[0])):
                natural = natural_grid(site)
                site.wanted = natural if natural and natural.scale <= step else None
            made = kernel.build(site)
            if isinstance(made, Operator):
                made.version = version(made)
                if self.accepts and not self.accepts(made):
                    refused.append(made)
                    continue
            if made is not None:
                self._commit(op, made)
                return True
        if refused and self.accepts and not self.accepts(op):
            self._commit(op, refused[0])
            return True
        return False

    def _commit(self, op: Operator, made: Operator | Tensor) -> None:
        if isinstance(made, Operator):
            self.operators.append(made)
            made = made.outputs[0]
        if made is not op.outputs[0]:
            self.stored[op.outputs[0]] = made
            self._emit("DEQUANTIZE", made, op.outputs[0])


def _is_reading(op: Operator) -> bool:
    return op.name == "DEQUANTIZE" and bool(op.inputs[0] and op.inputs[0].quantization)


def _steep(old: Grid, new: Grid) -> bool:
    return old.scale > new.scale * _STEEPEST
