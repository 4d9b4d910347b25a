"""Forms of the ops that work element by element."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.formats.stablehlo.rules.elementwise import COMPARISONS, SAME
from tensorkiln.formats.stablehlo.writing.text import Tensor, is_fixed
from tensorkiln.formats.stablehlo.writing.writer import Writer, expansion, form
from tensorkiln.ir import Op, Region, Value
from tensorkiln.ops import Builder
from tensorkiln.passes.xla_faults import BITWISE, bitwise_as_unsigned

_NAMES = {kind: name for name, kind in SAME.items()} | {
    ops.rem: "remainder",
    ops.sign: "sign",
    ops.select: "select",
    ops.cast: "convert",
    ops.bitcast: "bitcast_convert",
}
_DIRECTIONS = {kind: direction for direction, kind in COMPARISONS.items()}


def _stretched(op: Op, w: Writer, operands: tuple[Tensor, ...]) -> list[Tensor]:
    return [w.broadcast(x, op.result.shape) for x in operands]


@form(*_NAMES)
def same(op: Op, w: Writer, *operands: Tensor) -> Tensor:
    return w.op(_NAMES[op.kind], op.result, *_stretched(op, w, operands))


@form(ops.div)
def divide(op: Op, w: Writer, *operands: Tensor) -> Tensor:
    x, y = _stretched(op, w, operands)
    if op.result in w.stepped:
        y = w.same("optimization_barrier", y)
    return w.op("divide", op.result, x, y)


@form(*_DIRECTIONS)
def compare(op: Op, w: Writer, *operands: Tensor) -> Tensor:
    return w.compare(_DIRECTIONS[op.kind], *_stretched(op, w, operands))


@form(ops.shift_right)
def shift_right(op: Op, w: Writer, *operands: Tensor) -> Tensor:
    kind = "logical" if op.result.dtype.kind == "u" else "arithmetic"
    return w.same(f"shift_right_{kind}", *_stretched(op, w, operands))


expansion(*BITWISE)(bitwise_as_unsigned)


@expansion(ops.abs_, ops.sign)
def of_unsigned(op: Op, b: Builder) -> Value | None:
    (x,) = op.operands
    if x.dtype.kind != "u":
        return None
    return x if op.kind is ops.abs_ else b.minimum(x, 1)


@form(ops.quantize, ops.dequantize)
def composite(op: Op, w: Writer, *operands: Tensor) -> Tensor | None:
    """XLA inlines a composite, and tensorkiln gets its grids back. Refining shapes needs none."""
    if not is_fixed(*op.result.shape):
        return None

    def decomposition(*params: Tensor) -> list[Tensor]:
        b = Builder(Region([Value(x.type) for x in op.operands]))
        alone = Op(op.kind, b.region.params, op.attrs)
        alone.results = op.results
        b.region.results = list(b.decomposed(alone))
        return w.write(b.region, params)

    key = op.kind, *op.attrs.items(), *(x.type for x in operands)
    function = w.function(key, operands, decomposition)
    attrs = {"name": f"tensorkiln.{op.kind.name}", "composite_attributes": op.attrs}
    return w.op("composite", op.result, *operands, **attrs, decomposition=function)
