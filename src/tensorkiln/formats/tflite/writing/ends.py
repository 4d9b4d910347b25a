"""The inputs and outputs of a TFLite source keep their scales and zero points."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.formats.grids import grid_of
from tensorkiln.ir import Module, Value
from tensorkiln.ir.types import I16
from tensorkiln.ops import Builder
from tensorkiln.quantization.grids import Grid


def _source_grid(module: Module, side: str, name: str, x: Value) -> Grid | None:
    """None also where kernels would not take it, or float32 would not hold its numbers."""
    if (given := module.metadata.get("tflite", {}).get(side, {}).get(name)) is None:
        return None
    scale, zero_point = given
    fits = 2**-100 < scale < 2**100 and not (x.dtype == I16 and zero_point)
    return Grid(scale, zero_point, x.dtype) if fits else None


def _through(b: Builder, x: Value, grid: Grid) -> Value:
    return grid.quantize(b, grid.dequantize(b, x))


def mark_end_grids(module: Module) -> None:
    """Only a conversion gives a tensor its grid, so an end with none gets a pair that cancels."""
    body = module.body
    read = {(op.operands[0], grid_of(op)) for op in body.ops if op.kind is ops.dequantize}
    start, end = Builder(), Builder(body)
    for position, (name, old) in enumerate(zip(module.input_names, body.params, strict=True)):
        if (grid := _source_grid(module, "input_grids", name, old)) and (old, grid) not in read:
            body.params[position] = Value(old.type, None, old.name)
            # The old parameter becomes the pair's result, so its readers need no change.
            old.op, old.name = _through(start, body.params[position], grid).op, None
            assert old.op is not None
            old.op.results = (old,)
    body.ops[:0] = start.region.ops
    for position, (name, x) in enumerate(zip(module.output_names, body.results, strict=True)):
        grid = _source_grid(module, "output_grids", name, x)
        if grid and grid != grid_of(x.producer(ops.quantize)):
            body.results[position] = _through(end, x, grid)
