"""Changing the types of a whole module: float16 to float32, and open sizes to fixed ones."""

from __future__ import annotations

import dataclasses
import functools

from tensorkiln import ops
from tensorkiln.errors import ModelError
from tensorkiln.ir import Dim, Module, Op, Symbol, TensorType, Value, dims
from tensorkiln.ir.graph import Facts
from tensorkiln.ir.traverse import copy_region, reads
from tensorkiln.ir.types import F32, HALVES, format_shape
from tensorkiln.ops import Builder
from tensorkiln.rewrite import Rewriter, Rules


def compute_in_float32(module: Module) -> None:
    """In place. Integer kernels take float32 scales, and inputs and outputs keep their dtypes."""
    rules = Rules()
    wide: dict[Value, Value] = {}

    @rules.rule(ops.unpack_half)
    def unpack(op: Op, b: Rewriter) -> Value:
        return b.widen(op.operands[0])

    @rules.rule_where(lambda kind: kind not in (ops.cast, ops.bitcast, ops.custom, ops.unpack_half))
    def widen(op: Op, b: Rewriter) -> list[Value] | None:
        values = [*reads(op), *op.results]
        plain = all(isinstance(x.type, TensorType) for x in values)
        if op.regions or op.effect or not plain or not any(x.dtype in HALVES for x in op.operands):
            return None
        operands = [wide.get(x) or b.widen(x) for x in op.operands]
        results = []
        for old, new in zip(op.results, b.again_all(op, *operands), strict=True):
            results.append(b.cast(new, old.dtype))
            if new.dtype == F32 and old.dtype in HALVES:
                wide[results[-1]], new.name = new, old.name
        return results

    if any(x.dtype in HALVES for op in module.body.walk() for x in op.operands):
        rules.apply(module.body)


def with_sizes(module: Module, facts: Facts) -> Module:
    """What `reread` would give, for a module that only its calibration data could make again."""
    known: dict[Symbol, Dim] = {}
    for name, x in zip(module.input_names, module.body.params, strict=True):
        if (shape := facts.shapes.get(name)) is None:
            continue
        fits = len(shape) == x.rank
        for old, size in zip(x.shape, shape, strict=False):
            new = dims.symbol(size) if isinstance(size, str) else size
            if new is not None and (symbol := dims.as_symbol(old)):
                fits &= known.setdefault(symbol, new) == new
            elif isinstance(new, int):
                fits &= old == new
        if not fits:
            raise ModelError(
                f"the input {name!r} was quantized with the shape {format_shape(x.shape)}, so it "
                f"cannot have {format_shape(shape)}: give shapes= to load, before quantizing"
            )
    body = copy_region(module.body, {}, lambda dim: dims.substitute(dim, known))
    b = Builder()
    for check in body.checks:
        b.require_equal(*check)
    body.checks = b.region.checks
    result = dataclasses.replace(module, body=body)
    result.reread = functools.partial(with_sizes, result)
    return result
