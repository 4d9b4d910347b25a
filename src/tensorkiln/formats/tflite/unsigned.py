"""A TFLite model's quantization in the forms that ONNX Runtime runs exactly.

ONNX Runtime multiplies by int8 weights with an instruction that saturates on x86 processors
without VNNI, and fails to load some int8 graphs from opset 21 on. So grids become uint8.
"""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.ir import Module, Op, Region, Value
from tensorkiln.ir.traverse import remove_dead_ops
from tensorkiln.ir.types import I8, I16, I32, U8
from tensorkiln.ops import Builder

_MOVEMENT = (ops.reshape, ops.transpose, ops.broadcast, ops.slice_, ops.concat, ops.pad, ops.gather)


def use_unsigned_grids(module: Module) -> None:
    """In place, and only for a module read from TFLite. Inputs and outputs keep their dtypes."""
    if "tflite" in module.metadata:
        _spell_out_inexact(module.body)
        _rewrite(module.body, {})
        remove_dead_ops(module.body)


def _spell_out_inexact(region: Region) -> None:
    """Beside a DequantizeLinear, ONNX Runtime rounds a product's other side to eight bits."""
    products = (op for op in region.walk() if op.kind is ops.matmul)
    lone = {op.operands[1] for op in products if not _on_fixed_byte_grid(op.operands[0])}
    for own in [region, *(nested for op in region.walk() for nested in op.regions)]:
        b, old, own.ops = Builder(own), own.ops, []
        for op in old:
            if op.kind is ops.dequantize and (op.result in lone or op.operands[0].dtype == I16):
                x, scale, zero_point = op.operands
                # Built by hand, because the builder would fold weights into four times the bytes.
                cast = Op(ops.cast, [x], {"dtype": scale.dtype}, origin=op.origin)
                cast.results = (Value(op.result.type, cast),)
                own.ops.append(cast)
                centred = b.sub(cast.result, b.cast(zero_point, scale.dtype))
                op.kind, op.operands = ops.mul, [centred, scale]
            own.ops.append(op)


def _on_fixed_byte_grid(x: Value) -> bool:
    op = x.producer(ops.dequantize)
    return bool(op and op.operands[0].dtype in (I8, U8) and op.operands[1].constant is not None)


def _shifted(b: Builder, x: Value) -> Value:
    if x.constant is not None:
        return b.constant(x.constant.view(U8) ^ 128)
    return b.cast(b.add(b.cast(x, I32), 128), U8)


def _rewrite(region: Region, twins: dict[Value, Value]) -> None:
    """`twins` gives the uint8 value that is 128 above an int8 one."""
    b, old, region.ops = Builder(region), region.ops, []

    def unsigned(x: Value) -> Value:
        if x.dtype == I8 and x not in twins:
            twins[x] = _shifted(b, x)
        return twins.get(x, x)

    def moves_twins(op: Op) -> bool:
        signed = [x for x in op.operands if x.dtype == I8]
        moves = op.kind in _MOVEMENT and op.result.dtype == I8
        indices = op.kind is ops.gather and len(signed) > 1
        return moves and not indices and any(x in twins for x in signed)

    for op in old:
        b.origin = op.origin
        for nested in op.regions:
            _rewrite(nested, dict(twins))
        if op.kind is ops.dequantize:
            op.operands = list(map(unsigned, op.operands))
        elif (op.kind is ops.quantize and op.result.dtype == I8) or moves_twins(op):
            twins[op.result] = twin = b.emit(op.kind, *map(unsigned, op.operands), **op.attrs)
            # The op becomes the way back, for whatever needs the signed integers.
            op.kind, op.attrs = ops.cast, {"dtype": I8}
            op.operands = [b.sub(b.cast(twin, I32), 128)]
        region.ops.append(op)
