"""Bringing a quantized module into the forms that ONNX Runtime runs exactly and fast.

On x86 processors without VNNI, it multiplies uint8 by int8 with an instruction that saturates. It
also fails to load some int8 graphs from opset 21 on. So activations and weights become uint8.
"""

from __future__ import annotations

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.grids import grid_of, move_real_numbers, moved_operands
from tensorkiln.formats.onnx.own_forms import PRODUCER, dynamic_product
from tensorkiln.formats.onnx.writing.quantized import joined_blocks
from tensorkiln.ir import Module, Op, Region, Value
from tensorkiln.ir.traverse import copy_module, remove_dead_ops
from tensorkiln.ir.types import F32, F64, I8, I16, I32, U8
from tensorkiln.ops import Builder
from tensorkiln.ops.quantized import round_dynamically
from tensorkiln.passes.axes import long_axes
from tensorkiln.passes.decompose import decompose
from tensorkiln.passes.matching import PRODUCTS, VIEWS, either_order
from tensorkiln.quantization.grids import Grid
from tensorkiln.rewrite import Rewriter, Rules

# Two products of a uint8 and a weight up to this fit in 16 bits.
_NEVER_SATURATES = 64


def prepared(module: Module) -> Module:
    """Pairs from another tool's ONNX file are meant for some runtime, and keep their types."""
    if not any(op.kind in (ops.dequantize, round_dynamically) for op in module.body.walk()):
        return module
    module = copy_module(module)
    body, facts = module.body, module.metadata
    foreign = facts.get("onnx", {}).get("producer_name", PRODUCER) != PRODUCER
    adapts = "quantized" in facts or not foreign
    rules = Rules()
    rules.rule(ops.matmul)(dynamic_product)
    rules.rule(ops.add)(_with_integer_bias if adapts else _with_vector_bias)
    if "tflite" not in facts or "quantized" in facts:
        rules.rule(*PRODUCTS)(_without_rounding)
    rules.sweep(body)
    remove_dead_ops(body)
    decompose(body, lambda op: op.kind is not round_dynamically)
    if adapts:
        _mark_lone_weights(body)
        _make_unsigned(body, {}, _safe_weights(body))
        remove_dead_ops(body)
    # Runtimes know int8 and int16 only in pairs, with each op that moves data between two.
    move_real_numbers(body, (I8, I16), paired=True)
    return module


def _without_rounding(op: Op, b: Rewriter) -> Value | None:
    """Where no fast kernel would follow, rounding the input only loses time and accuracy."""
    rounding = op.operands[0].producer(round_dynamically)
    return b.again(op, rounding.operands[0], op.operands[1]) if rounding else None


def _packed(value: Value) -> Op | None:
    op = value.producer(ops.dequantize)
    return op if op and all(x.constant is not None for x in op.operands) else None


def _with_vector_bias(op: Op, b: Rewriter) -> Value | None:
    """A Reshape after the bias's DequantizeLinear would keep the layer from being fused."""
    for sums, bias in either_order(op):
        packed = _packed(bias)
        if packed and sums.producer(*PRODUCTS) and len(long_axes(bias.shape)) <= 1 < bias.rank:
            flat = (b.reshape(x, [x.size] if x.rank else []) for x in packed.operands)
            return b.again(op, sums, b.reshape(b.again(packed, *flat), bias.shape))
    return None


def _with_integer_bias(op: Op, b: Rewriter) -> Value | None:
    """An integer layer adds its bias to the sums as they are, so it must be on their grid."""
    for sums, bias in either_order(op):
        product, packed = sums.producer(*PRODUCTS), _packed(bias)
        if not product or sums.shape != op.result.shape or (not packed and bias.constant is None):
            continue
        grid, weights = _input_grid(product), _packed(product.operands[1])
        axis = sums.rank - 1 if product.attrs.get("channels_last", True) else 1
        count = sums.shape[axis]
        if not grid or not weights or not bias.rank or set(long_axes(bias.shape)) - {axis}:
            continue
        features = {ops.conv: 0, ops.conv_transpose: 1}.get(product.kind, weights.result.rank - 1)
        scale = weights.operands[1]
        if (
            bias.size != count
            or scale.size not in (1, count)
            or set(long_axes(scale.shape)) - {features}
        ):
            continue
        real = np.asarray((b.decomposed(packed)[0] if packed else bias).constant, F64).reshape(-1)
        steps = np.float32(grid.scale) * np.asarray(scale.constant).reshape(-1)
        with np.errstate(all="ignore"):
            levels = np.rint(real / steps)
        if (np.abs(levels) < 2**31).all():
            parts = [b.constant(levels, I32), b.constant(steps), b.constant(0, I32)]
            parts[0].name = packed.operands[0].name if packed else bias.name
            return b.again(op, sums, b.reshape(b.emit(ops.dequantize, *parts), bias.shape))
    return _with_vector_bias(op, b)


def _input_grid(product: Op) -> Grid | None:
    return grid_of(product.operands[0].producer(ops.dequantize))


def _mark_lone_weights(body: Region) -> None:
    """Marks the weights of float products, which are written as arithmetic that runtimes fold.

    ONNX Runtime would repeat a DequantizeLinear at every call, or else round the other side.
    """
    for op in body.walk():
        grid = _input_grid(op) if op.kind in PRODUCTS else None
        if op.kind not in PRODUCTS or (grid and (grid.dtype != I16 or op.kind is not ops.matmul)):
            continue
        weights = op.operands[1]
        if op.kind is ops.matmul and weights.op and joined_blocks(weights.op):
            continue
        while view := weights.producer(*VIEWS):
            weights = view.operands[0]
        if (packed := _packed(weights)) and weights.dtype == F32:
            packed.attrs = {**packed.attrs, "by_arithmetic": True}


def _safe_weights(body: Region) -> set[Op]:
    """The dequantize ops of int8 constants that can stay signed, as the fastest kernels want."""
    safe, needed = set[Op](), set[Op]()
    for op in body.walk():
        for position, x in enumerate(op.operands):
            if (packed := _packed(x)) is None or (steps := packed.operands[0].constant) is None:
                continue
            if op.kind in PRODUCTS and position == 1:
                depthwise = op.kind is ops.conv and x.shape[:2] == (op.groups, 1) and op.groups > 1
                small = max(-int(steps.min(initial=0)), steps.max(initial=0)) <= _NEVER_SATURATES
                stays = depthwise or small
            else:
                stays = op.kind in VIEWS
            (safe if stays or "by_arithmetic" in packed.attrs else needed).add(packed)
    return safe - needed


def _shifted(b: Builder, x: Value) -> Value:
    if x.constant is None:
        return b.cast(b.add(b.cast(x, I32), 128), U8)
    shifted = b.constant(x.constant.view(U8) ^ np.uint8(128))
    shifted.name = x.name
    return shifted


def _changed_sign(b: Builder, x: Value, grid: Grid) -> Value:
    """Through real numbers, so that the file still says what the integers stand for."""
    return grid.held_in(U8 if x.dtype == I8 else I8).quantize(b, grid.dequantize(b, x))


def _make_unsigned(
    region: Region, twins: dict[Value, tuple[Value, Grid | None]], safe: set[Op]
) -> None:
    """`twins` gives the uint8 value that is 128 above an int8 one, and its grid if known."""
    b, old, region.ops = Builder(region), region.ops, []

    def unsigned(x: Value) -> Value:
        if x.dtype == I8 and x not in twins:
            twins[x] = _shifted(b, x), None
        return twins[x][0] if x in twins else x

    for op in old:
        b.origin = op.origin
        for nested in op.regions:
            _make_unsigned(nested, dict(twins), safe)
        moved, own = moved_operands(op), grid_of(op)
        if op.kind is ops.dequantize and op not in safe:
            x = op.operands[0]
            computed = x.dtype == I8 and x not in twins and x.constant is None
            if computed and own and not x.producer(ops.gather):
                twins[x] = _changed_sign(b, x, own), own.held_in(U8)
            if x in twins or not computed:
                op.operands = list(map(unsigned, op.operands))
        elif (op.kind is ops.quantize and op.result.dtype == I8) or any(
            x in twins and x.constant is None for x in moved
        ):
            data = moved or op.operands
            operands = (unsigned(x) if x in data else x for x in op.operands)
            twin = b.emit(op.kind, *operands, **op.attrs)
            known = (twins[x][1] for x in moved if x in twins and twins[x][1])
            grid = own.held_in(U8) if own else next(known, None)
            twins[op.result] = twin, grid
            # The op becomes the way back, for whatever needs the signed integers.
            back = (
                _changed_sign(b, twin, grid) if grid else b.cast(b.sub(b.cast(twin, I32), 128), I8)
            )
            assert back.op is region.ops[-1]
            last = region.ops.pop()
            op.kind, op.attrs, op.operands = last.kind, last.attrs, last.operands
        region.ops.append(op)
